"""Finding where a function of time jumps."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchznn.core.jacobians import as_real

# A function counts as smooth where nine neighbouring values lie this close, for its range, to a polynomial.
_SMOOTH = 1e-7
_ORDER = 8
_EIGHTH_DIFFERENCE = np.diff(np.eye(_ORDER + 1), _ORDER)[:, 0] / 2**_ORDER
# A function that these many values do not resolve is noise, or too fast for any solver.
_BUDGET = 200_000


def fingerprint(values: Tensor) -> Tensor:
    """One real number for each time of `values` (T, ...), which almost surely moves if any entry does."""
    flat = as_real(values.detach()).reshape(values.shape[0], -1)
    return flat @ _weights(flat.shape[1], flat.dtype, flat.device)


@functools.lru_cache(maxsize=16)
def _weights(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(size, dtype=dtype, device=device).mul_(2.399963).sin_().add_(1.5)


def _roughness(t: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each nine neighbours, their eighth divided difference over that of a sequence of ±1."""
    table = np.stack([values, 1 - 2 * (np.arange(len(t)) % 2)])
    t = (t - t[0]) / (t[-1] - t[0])
    for order in range(1, _ORDER + 1):
        table = (table[:, 1:] - table[:, :-1]) / (t[order:] - t[:-order])
    return np.abs(table[0] / table[1])


def locate_jumps(
    function: Callable[[np.ndarray], np.ndarray], t: np.ndarray, values: np.ndarray, eps: float = 2.3e-16
) -> tuple[list[float], list[float]]:
    """The jumps and the poles of a scalar function, given its `values` on a grid, with rounding error `eps`.

    Intervals are halved until the function is smooth on them. Only a jump or a pole stays rough down to rounding error.
    """
    if len(t) <= _ORDER:
        return [], []
    level = np.sort(values)[[len(values) // 20, -1 - len(values) // 20]]
    floor = _SMOOTH * (level[1] - level[0]) + 30 * eps * np.abs(level).max()
    rough = _roughness(t, values) > floor
    if not rough.any():
        return [], []
    suspects = np.flatnonzero(np.convolve(rough, np.ones(_ORDER)))
    points = t[suspects, None] + np.diff(t)[suspects, None] * np.linspace(0, 1, _ORDER + 1)
    points[:, -1] = t[suspects + 1]
    samples = np.nan_to_num(function(points.ravel())).reshape(points.shape)
    finest, spent = 8e-15 * max(np.abs(t[[0, -1]]).max(), t[-1] - t[0]), 0
    jumps: list[float] = []
    poles: list[float] = []
    while spent < _BUDGET:
        size = np.abs(samples).max(1)
        # Near a pole, rounding the time is enough to make the values rough.
        blur = 30 * eps * size + np.median(np.abs(np.diff(samples) / np.diff(points)), axis=1) * finest
        rough = np.abs(samples @ _EIGHTH_DIFFERENCE) > floor + blur
        wide = points[:, -1] - points[:, 0] > finest
        soaring = size > 1e7 * (np.abs(level).max() or np.inf)
        for row in np.flatnonzero(rough & ~wide):
            jumps.append(float(points[row, 1 + np.abs(np.diff(samples[row])).argmax()]))
        for row in np.flatnonzero(soaring & (size > 4 * np.abs(samples).min(1)) & (np.ptp(points, 1) < 1e4 * finest)):
            poles.append(float(points[row, np.abs(samples[row]).argmax()]))
        points, samples = points[rough & wide], samples[rough & wide]
        if not len(points):
            break
        middles = (points[:, 1:] + points[:, :-1]) / 2
        spent += middles.size
        points, samples = _halves(points, middles), _halves(samples, np.nan_to_num(function(middles.ravel())))
    return jumps, poles


def _halves(rows: np.ndarray, middles: np.ndarray) -> np.ndarray:
    """Rows of nine with the values between them, as twice as many rows of nine."""
    merged = np.insert(rows, np.arange(1, _ORDER + 1), middles.reshape(len(rows), _ORDER), axis=1)
    return np.concatenate([merged[:, : _ORDER + 1], merged[:, _ORDER:]])
