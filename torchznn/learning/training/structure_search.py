"""The structure that a model gets from its data when the user does not give one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchznn.core.tensors import count
from torchznn.learning.data.windows import Windows
from torchznn.learning.models.regressors import with_one
from torchznn.learning.training.optimizers import gram

LONGEST_DELAY = 60
_SATURATED_SHARE = 0.01
_EXCITATION = 1e-4
# Limits this many ranges away keep a run that has lost its way finite, and touch no other.
_FAR = 3.0

#: The free-run error of a quick fit with these arguments and this many neurons.
Trial = Callable[[dict[str, Any], int], float]


def suggest(records: Windows, given: dict[str, Any], trial: Trial) -> dict[str, Any]:
    """The model's arguments: those `given`, and the others from the data."""
    outputs, inputs = records.y.shape[1], records.u.shape[1]
    typical, rows = records.typical_length(0), len(records.y)
    lags = min(max(math.ceil(5 / outputs), 2), typical // 4, rows // (10 * (outputs + inputs)))
    wanted = count(given.get("lags", max(lags, 1)), "lags")
    # With as many weights as values, a network runs through the noise, and the penalties then fade away.
    terms = wanted * (outputs + inputs) + inputs + 1
    neurons = max(min(4 + 4 * outputs, 24, (rows // 2 - terms) * outputs // (terms + outputs)), 2)
    found: dict[str, Any] = {"hidden": neurons, "lags": max(lags, 1), "feedthrough": lags > 0}
    if not given.get("integrating"):
        found["limits"] = limits(records)
    most = min(wanted, lags) + 1
    if inputs and lags > 1 and "input_lags" not in given and (excited := excited_rows(records, most)) < most:
        found |= {"input_lags": excited, "feedthrough": False}
    found |= given
    if inputs and "delay" not in given and (longest := min(LONGEST_DELAY, typical // 8, rows // (10 * inputs))) > 5:
        found["delay"] = _dead_time(delays(records, longest), lambda d, n: trial({**found, "delay": d}, n), neurons)
    return found


def _dead_time(candidates: list[list[int]], error: Callable[[list[int], int], float], neurons: int) -> list[int]:
    """The candidate that lowers the error by a fifth, or else no dead time."""
    if not candidates:
        return [0]
    without, errors = error([0], 0), [error(delay, 0) for delay in candidates]
    best = candidates[errors.index(min(errors))]
    if min(errors) < 0.8 * without:
        return best
    # On a nonlinear plant most of a linear model's error remains at any dead time, so a network decides.
    if min(errors) < 0.98 * without and error(best, neurons) < 0.8 * error([0], neurons):
        return best
    return [0]


def excited_rows(records: Windows, most: int) -> int:
    """The longest window, up to `most` rows, in which some input varies in every direction.

    A smooth input says nothing about the other directions. A model that sees them fits the log, and then answers a
    step, such as a controller makes, with a jump that the plant would not make.
    """
    u = records.cut(records.starts(most, 1, 10_000), 1, 1, most, False).u.permute(2, 1, 0)
    u = u - u.mean(2, keepdim=True)
    moments = u @ u.mT
    for rows in range(most, 2, -1):
        values = torch.linalg.eigvalsh(moments[:, :rows, :rows])
        if (values[:, 0] >= _EXCITATION * values[:, -1]).any():
            return rows
    return 2


def limits(records: Windows) -> Tensor:
    """(2, ny): an output's extreme where it saturates there, else a value far outside its range."""
    low, high = records.y.amin(0), records.y.amax(0)
    ends = torch.stack([low - _FAR * (high - low), high + _FAR * (high - low)])
    for i, y in enumerate(records.y.T):
        for side, extreme in enumerate((low[i], high[i])):
            if _saturates(y, y == extreme, records.lengths):
                ends[side, i] = extreme
    return ends


def _saturates(y: Tensor, there: Tensor, lengths: Tensor) -> bool:
    """Whether the output stays at an extreme that it runs into. One that starts at rest there or settles does not."""
    if there.sum() < max(_SATURATED_SHARE * len(y), 3):
        return False
    # Noise touches the top step of a coarse sensor often, and does not stay there.
    if (there[1:] & there[:-1]).sum() < there.sum() / 3:
        return False
    inside = torch.ones_like(there)
    inside[lengths.cumsum(0) - 1] = False
    inside = inside[:-2] & inside[1:-1]
    moves, steps = (y[2:] - y[:-2]).abs(), y.diff().abs()
    arrivals = moves[inside & there[2:] & ~there[1:-1]]
    if not len(arrivals):
        return False
    resolution = steps[steps > 0].min()
    return bool(arrivals.median() > max(0.25 * moves[inside].median(), 2.5 * resolution, 1e-3 * (y.max() - y.min())))


def delays(records: Windows, longest: int) -> list[list[int]]:
    """Dead times worth trying, from a linear regression on all inputs up to `longest` samples back.

    For each input, one guess is the newest sample that the regression misses when it is left out, and the other is
    the start of the few samples that do best alone.
    """
    inputs, lags, few = records.u.shape[1], 5, 4
    batch = records.cut(records.starts(longest, 1, 10_000), 1, lags, longest + 1, True)
    u = batch.u
    if (u[:, -1] == u[0, -1]).all(0).any():
        # A step test that steps early has its answer in the first rows. Before them, the inputs count as held.
        starts = records.starts(lags, 1, 10_000)
        back = torch.arange(longest, -1, -1, device=starts.device).minimum(records.places(starts[:, :1]))
        batch, u = records.cut(starts, 1, lags, 1, True), records.u[starts[:, :1] - back]
    x = torch.cat([u.flip(1).mT.flatten(1), batch.past.flatten(1), batch.y[:, 0]], 1)
    # A constant column has only the rounding of its mean left, which must not be blown up.
    x = with_one((x - x.mean(0)) / x.std(0).maximum(1e-9 * x.abs().amax(0)).clamp_min(1e-300))
    moments = gram(x) / len(x)
    moments.diagonal().add_(1e-10)
    columns = torch.arange(x.shape[1], device=x.device)
    targets, always = columns[-1 - batch.y.shape[2] : -1], columns[(longest + 1) * inputs : -1 - batch.y.shape[2]]

    def misfit(own: Tensor, others: Tensor) -> float:
        order = torch.cat([own, others, always, targets])
        return (
            2 * len(x) * float(torch.linalg.cholesky(moments[order][:, order]).diagonal()[-len(targets) :].log().sum())
        )

    first, best = [], []
    for i in range(inputs):
        taps = columns[: (longest + 1) * inputs].view(inputs, -1)
        own, others = taps[i], torch.cat([taps[:i], taps[i + 1 :]]).flatten()
        options = range(longest - few)
        price = 4 * len(targets)
        first.append(min(options, key=lambda d: misfit(own[d:], others) - price * d))
        best.append(min(options, key=lambda d: misfit(own[d : d + few], others)))
    # The window of inputs holds several samples, so it covers a short dead time and may start early on a long one.
    guesses = {tuple(d - 1 if d > 2 else 0 for d in guess) for guess in (first, best)}
    return [list(guess) for guess in sorted(guesses) if any(guess)]
