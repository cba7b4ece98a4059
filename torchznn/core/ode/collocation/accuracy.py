"""How accurate a panel is, and how many nodes a tolerance calls for."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchznn.core.jacobians import as_real
from torchznn.core.ode.collocation.basis import Basis
from torchznn.core.ode.collocation.panels import combine

# Symmetry can make the last Legendre coefficient vanish, so the one before it counts too, with this weight.
_WEIGHT_BEFORE_LAST = 0.25
# No tolerance is taken below this many roundings, which is what the panel's own arithmetic leaves.
_LEAST_ROUNDINGS = 16


def degree_for(rtol: float) -> int:
    """The number of nodes with which a smooth solution costs least."""
    digits = -math.log10(max(rtol, 1e-16))
    return min(max(round(digits) + 3, 6), 12)


@dataclass(frozen=True)
class Tolerance:
    """The accuracy wanted of a state whose first `batch_dims` dimensions are independent members.

    `atol` is a number, or a tensor that broadcasts with the state.
    """

    rtol: float
    atol: float | Tensor
    batch_dims: int

    def allowance(self, values: Tensor) -> Tensor:
        """The error that each entry may have in each panel, (K, ...), for `values` (K, s + 1, ...)."""
        rtol = max(self.rtol, _LEAST_ROUNDINGS * torch.finfo(values.dtype).eps)
        return self.atol + rtol * values.abs().amax(1)

    def by_member(self, errors: Tensor, allowance: Tensor) -> Tensor:
        """The root mean square of `errors` (K, ...) over their allowance, (K, members). 1 is just good enough."""
        members = math.prod(errors.shape[1 : 1 + self.batch_dims])
        shares = (errors / allowance).reshape(len(errors), members, -1)
        return torch.linalg.vector_norm(shares, dim=2) / math.sqrt(shares.shape[2])

    def truncation(self, basis: Basis, values: Tensor) -> Tensor:
        """The error of each panel's polynomial, (K, members), judged by its last Legendre coefficients."""
        before_last, last = combine(basis.to_legendre[-2:], values - values[:, :1]).abs().unbind(1)
        return self.by_member(torch.maximum(last, _WEIGHT_BEFORE_LAST * before_last), self.allowance(values))


def real_size(state: Tensor, batch_dims: int) -> int:
    """How many real numbers one member holds."""
    return math.prod(as_real(state).shape[batch_dims:])
