"""From a network's weights and a controller's gains to the equations of one run."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchznn.clifford.delays.coupling import Coupling, Leak
from torchznn.clifford.delays.equations import Equations
from torchznn.clifford.delays.point_delay import Delay
from torchznn.clifford.weights import Weight
from torchznn.core.guards import is_differentiated


def _plus(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _matters(term: Weight | None) -> bool:
    return term is not None and (not isinstance(term, Tensor) or is_differentiated(term) or bool(term.any()))


def assemble(
    bare: Equations,
    weights: Mapping[str, Weight],
    gains: Sequence[Tensor],
    delays: tuple[Delay, Delay],
    state: Tensor,
    has_kernel: bool,
) -> Equations:
    """The equations `bare` with all their terms, for states like `state` (1, copies, *batch, n).

    A term that is 0 is left out, and one whose delay is 0 joins those of the present.
    """
    layout, batch_dims = bare.layout, state.ndim - 3
    weights = {name: weight for name, weight in weights.items() if _matters(weight)}
    leakage, delay = delays

    def diagonal(drive: Tensor, error: Tensor) -> Tensor | None:
        copies = [layout.each_coefficient(rates).expand(state.shape[2:]) for rates in (drive, error)[: state.shape[1]]]
        return stacked if _matters(stacked := torch.stack(copies)) else None

    zero = C = state.new_zeros(layout.neurons)
    if isinstance(given := weights.get("C"), Tensor):
        C = layout.rates("C", given.to(state))
        del weights["C"]
    own = lag = spread = None
    k2 = zero
    if gains:
        k1, k2, k3, k4 = (gain.to(state) for gain in gains)
        own, lag, spread = diagonal(zero, k1), diagonal(zero, k3), diagonal(zero, k4) if has_kernel else None
    leak = diagonal(C, C + k2)
    if leakage.vanishes:
        own, leak = _plus(own, leak), None
    if delay.vanishes:
        own, lag = _plus(own, lag), None
    couplings = {
        name: (Leak if name == "C" else Coupling)(name, weight, layout, batch_dims, state)
        for name, weight in weights.items()
    }
    varying, A, B, G = map(couplings.get, "CABG")
    return dataclasses.replace(bare, own=own, leak=leak, lag=lag, spread=spread, C=varying, A=A, B=B, G=G)
