"""The energy −½xᵀWx + θᵀx of states, and along a run."""

import torch
from torch import Tensor

from torchznn.core.signals.base import Signal
from torchznn.hopfield.dynamics.history import Stretch


def energy(weights: Tensor, thresholds: Tensor, x: Tensor) -> Tensor:
    return ((thresholds - x @ weights.T / 2) * x).sum(-1)


def energy_along(weights: Signal, thresholds: Signal, t0: int, start: Tensor, stretches: list[Stretch]) -> Tensor:
    """The energy (steps + 1, B) of a run from the states (n, B), each with the weights of its own time."""

    def at(t: int) -> tuple[Tensor, Tensor]:
        times = torch.full((1,), t, dtype=torch.float64, device=start.device)
        for signal in (weights, thresholds):
            signal.require_span(t, t)
        return weights.values(times)[0].double(), thresholds.values(times)[0].double().expand(len(start))

    before, t = start.double(), t0
    W, theta = at(t0)
    rows = [energy(W, theta, before.T)[None]]
    for stretch in stretches:
        after = stretch.state.double()
        if not (weights.constant and thresholds.constant):
            for state in stretch.unfold(before):
                t += 1
                rows.append(energy(*at(t), state.double())[None])
        elif stretch.neurons is None:
            rows.append(energy(W, theta, after.T)[None])
        else:
            changes = _serial_changes(W, theta, stretch.neurons.to(start.device), before, after)
            rows.append(rows[-1][-1] + changes.cumsum(0))
        before = after
    return torch.cat(rows)


def _serial_changes(W: Tensor, theta: Tensor, neurons: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """The change of energy (steps, B) at each step of a stretch, from two products for all of them.

    With S = (W + Wᵀ)/2, a change d of neuron i changes the energy by d·(θ_i − (Sx)_i), where x lies halfway through
    that change. So x holds the earlier changes of the stretch in full, and half of this one.
    """
    S = (W[neurons] + W.T[neurons]) / 2
    changes = (after - before)[neurons]
    among = S[:, neurons]
    fields = S @ before + among.tril() @ changes - among.diagonal()[:, None] * changes / 2
    return changes * (theta[neurons, None] - fields)
