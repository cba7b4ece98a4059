"""Giving networks of different kinds the same rate, since an equal gain is no fair comparison."""

from typing import Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.jacobians import as_real, dense_jacobian
from torchznn.core.ode.flow import MAX_DENSE_SIZE
from torchznn.zeroing.base import Network
from torchznn.zeroing.laws.law import Law
from torchznn.zeroing.routes.vector_field import NetworkFlow


@torch.no_grad()
def fastest_rate(model: Network, y0: Any, t0: float) -> float:
    """The fastest rate at which the network forgets its start under the linear law at gain 1.

    It is measured at the first time and the first start, and for a batch of problems it is that of the fastest.
    """
    slow, fast = (model.with_law(Law(gain)) for gain in (1.0, 2.0))
    y = slow.assembly.pack(slow._held(slow.initial_state(y0, t0)))
    y = y[(0,) * (y.ndim - 2 - len(model.problem.batch_shape))]
    if as_real(y).numel() > MAX_DENSE_SIZE * max(torch.Size(y.shape[:-2]).numel(), 1):
        raise InputError(f"Rates are matched for at most {MAX_DENSE_SIZE:,} states; set the gains yourself.")
    flows = [NetworkFlow(each.assembly, y) for each in (slow, fast)]
    frames = [flow.frames(torch.full((1,), t0, dtype=torch.float64, device=y.device))[0] for flow in flows]

    def feedback(state: Tensor) -> Tensor:
        """The part of the field that the gain multiplies."""
        return flows[1].rate(frames[1], state) - flows[0].rate(frames[0], state)

    return float(torch.linalg.eigvals(dense_jacobian(feedback, y, y.ndim - 2)).abs().max())


def at_rate(model: Network, rate: float, y0: Any, t0: float) -> Network:
    """The network with the gain at which its `fastest_rate` is `rate`."""
    own = fastest_rate(model, y0, t0)
    if not own > 0:
        raise InputError("It does not move at the start, so it has no rate to match.")
    return model.with_law(model.law.with_gain(torch.tensor(rate / own, dtype=torch.float64)))
