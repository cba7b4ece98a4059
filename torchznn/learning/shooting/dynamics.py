"""What multiple shooting needs of a model, and the forward sensitivities of its runs."""

import math
from typing import Protocol

import torch
from torch import Tensor


class Dynamics(Protocol):
    """x[k+1] = f(x[k], u[k]) and y[k] = g(x[k], u[k]) for M members at once, with x and y of about unit size."""

    states: int
    #: For each weight, the number of the penalty that it shares with others, or `FREE`.
    groups: Tensor
    #: Which weights lie inside a nonlinearity of a network.
    inner: Tensor
    #: Whether the weights have units of their own, so that each is damped by its own curvature.
    physical: bool

    def run(self, weights: Tensor, first: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """The states (M, B, T, n) and outputs (M, B, T, ny), from weights (M, P), x[0] (M, B, n) and u (B, T, nu)."""
        ...

    def slopes(self, weights: Tensor, x: Tensor, u: Tensor, by_weights: bool) -> tuple[Tensor, Tensor]:
        """The Jacobians (M, R, n + ny, ·) of (f, g) at x (M, R, n) and u (R, nu): by x, and by all weights or none."""
        ...

    def admissible(self, weights: Tensor) -> Tensor:
        """The nearest weights that a step may end at."""
        ...


def sensitivities(dynamics: Dynamics, weights: Tensor, x: Tensor, u: Tensor, by_weights: bool) -> Tensor:
    """The Jacobian (M, B, T, ny, n + P) of the outputs along the runs x: by the first state, then by the weights.

    The recursion runs within all blocks of steps at once, and then from block to block, so that it takes about √T
    calls and not T.
    """
    members, windows, steps, n = x.shape
    span = max(math.isqrt(steps) // 2, 1)
    blocks = -(-steps // span)
    rows = torch.arange(blocks * span, device=x.device).clamp_max(steps - 1).view(blocks, span).T
    unit = torch.eye(n, dtype=x.dtype, device=x.device)
    # Within a block: the derivatives by the state at its start, and by the weights with that state held.
    transition, local = unit, None
    by_start, by_own = [], []
    for row in rows:
        slope, direct = dynamics.slopes(weights, x[:, :, row].flatten(1, 2), u[:, row].flatten(0, 1), by_weights)
        slope, direct = slope.flatten(0, 1), direct.flatten(0, 1)
        if local is not None and by_weights:
            direct.baddbmm_(slope, local)
        carried = slope @ transition
        transition, local = carried[:, :n], direct[:, :n]
        by_start.append(carried[:, n:])
        by_own.append(direct[:, n:].clone())
    assert local is not None
    runs, size = members * windows, local.shape[-1]
    transition = transition.unflatten(0, (runs, blocks))
    local = torch.nn.functional.pad(local, (n, 0)).unflatten(0, (runs, blocks))
    starts = [torch.nn.functional.pad(unit, (0, size)).expand(runs, -1, -1)]
    for block in range(blocks - 1):
        starts.append(torch.baddbmm(local[:, block], transition[:, block], starts[-1]))
    jacobian = torch.cat(by_start, 1) @ torch.stack(starts, 1).flatten(0, 1)
    for part, own in zip(jacobian.chunk(span, 1), by_own, strict=True):
        part[..., n:] += own
    return jacobian.view(members, windows, blocks * span, -1, n + size)[:, :, :steps]
