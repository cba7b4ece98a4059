"""Time derivatives of signals: exact where torch can see the function, by differences where it cannot."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Where the time lies in a stencil of seven points: in the middle, first or last.
_CENTRES = (3, 0, 6)
_FIRST_STEP = 2.0**-7
_REFINEMENTS = 10


def has_other_leaves(values: Sequence[Tensor], own: Sequence[Tensor]) -> bool:
    """Whether gradients can flow from `values` to any tensor but those in `own`."""
    known = set(map(id, own))
    if any(value.requires_grad and value.is_leaf and id(value) not in known for value in values):
        return True
    pending: list = [value.grad_fn for value in values]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and id(node.variable) not in known:
                return True
            pending += [child for child, _ in node.next_functions]
    return False


def exact_jets(functions: Callable[[Tensor], Sequence[Tensor]], t: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Values and derivatives at times `t` (T,) of a function that returns several tensors (T, ...).

    Two reverse passes give the derivative. Forward mode is slower, takes a second to start, and is
    wrong through some of `torch.linalg`.
    """
    wanted = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        time = t.detach().clone().requires_grad_()
        values = functions(time)
        wanted = wanted and has_other_leaves(values, [time])
        probes = [torch.zeros_like(value, requires_grad=True) for value in values]
        moving = [index for index, value in enumerate(values) if value.requires_grad]
        total: Any = sum(torch.vdot(values[i].reshape(-1), probes[i].reshape(-1)).real for i in moving)
        pulled = torch.autograd.grad(total, time, create_graph=True, allow_unused=True)[0] if moving else None
        rates: Sequence[Tensor | None] = [None] * len(values)
        if pulled is not None and pulled.requires_grad:
            rates = torch.autograd.grad(pulled.sum(), probes, create_graph=wanted, allow_unused=True)
    return [
        (value if wanted else value.detach(), torch.zeros_like(value) if rate is None else rate)
        for value, rate in zip(values, rates, strict=True)
    ]


@functools.cache
def _weights(centre: int) -> Tensor:
    """Rows over the stencil: the derivative to sixth order, its distance from the fourth-order one, and roughness.

    The last is the sixth difference, which alone sees a kink in the middle of the stencil.
    """
    offsets = np.arange(7.0) - centre
    rows = np.zeros((2, 7))
    for row, size in zip(rows, (7, 5), strict=True):
        nearest = np.argsort(np.abs(offsets))[:size]
        row[nearest] = np.linalg.solve(np.vander(offsets[nearest], increasing=True).T, np.eye(size)[1])
    return torch.from_numpy(np.stack([rows[0], rows[0] - rows[1], np.diff(np.eye(7), 6)[:, 0] / 64]))


def difference_rate(function: Callable[[Tensor], Tensor], t: Tensor, eps: float) -> Tensor:
    """The derivative at times `t` (T,) of a function whose values (T, ...) carry a rounding error `eps`.

    The step shrinks until two orders agree. One-sided stencils take over beside a jump or a kink, and
    at the end of the function's domain, where it must return NaN.
    """
    pending = torch.arange(len(t), device=t.device)
    best_error = torch.full_like(t, torch.inf)
    best: Tensor | None = None
    first = _FIRST_STEP * (8 if eps > 1e-10 else 1)
    for level in range(_REFINEMENTS):
        step = first / 4**level
        for centre in _CENTRES:
            offsets = torch.arange(-centre, 7 - centre, dtype=t.dtype, device=t.device) * step
            values = function((offsets[:, None] + t[pending]).flatten())
            flat = values.reshape(7, -1)
            rate, *gaps = (_weights(centre).to(flat) @ (flat - flat[centre]) / step).view(3, len(pending), -1)
            if best is None:
                best = rate.new_full((len(t), rate.shape[1]), torch.nan)
            with torch.no_grad():
                size = flat[centre].view_as(rate).abs().amax(1)
                noise = (2 if centre == 3 else 30) * eps * size / step
                error = torch.cat(gaps, 1).abs().amax(1) + noise
                better = error < best_error[pending]
                best_error[pending[better]] = error[better].to(t.dtype)
                # The gap is the error of the lower order; that of the higher is about its power 1.5.
                settled = error <= 4 * noise + eps**0.5 * rate.abs().amax(1)
            best = best.index_put((pending[better],), rate[better])
            pending = pending[~settled]
            if not len(pending):
                return best.view(len(t), *values.shape[1:])
    assert best is not None
    return best.view(len(t), *values.shape[1:])
