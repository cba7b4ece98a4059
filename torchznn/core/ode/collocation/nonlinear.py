"""Collocation for any field, by Newton's method with dense Jacobians."""

import torch
from torch import Tensor

from torchznn.core.jacobians import as_real, dense_jacobian, from_real
from torchznn.core.ode.collocation.accuracy import Tolerance, real_size
from torchznn.core.ode.collocation.basis import Basis
from torchznn.core.ode.collocation.dense import DenseSolver, LinearSolver
from torchznn.core.ode.collocation.iteration import Rate, correct, first_guess, is_tracked, with_gradient
from torchznn.core.ode.collocation.panels import Panels, Piecewise
from torchznn.core.ode.collocation.structured import Reshaped
from torchznn.core.ode.collocation.windows import Attempt, window_for

#: The most real numbers in a member for which a panel's dense matrix is formed.
MOST_UNKNOWNS = 256


def dense_window(state: Tensor, batch_dims: int, basis: Basis) -> int:
    """How many panels to solve together with a dense matrix for each member."""
    return window_for(basis.degree**2 * real_size(state, batch_dims) * as_real(state).numel())


def solve_nonlinear(
    panels: Panels, rate: Rate, start: Tensor, guess: Piecewise | None, tolerance: Tolerance, affine: bool = False
) -> Attempt:
    """Solve y' = rate(y) from `start`. An `affine` rate is linearised once."""
    member = as_real(start).shape[tolerance.batch_dims :]

    def as_column(y: Tensor) -> Tensor:
        real = as_real(y)
        return real.reshape(*real.shape[: real.ndim - len(member)], -1, 1)

    def as_state(column: Tensor) -> Tensor:
        return from_real(column.reshape((*column.shape[:-2], *member)), start)

    def linearize(nodes: Tensor) -> LinearSolver:
        jacobians = dense_jacobian(rate, nodes, 2 + tolerance.batch_dims)
        return Reshaped(DenseSolver(panels.basis, panels.widths, jacobians), as_column, as_state)

    values = first_guess(panels, start.detach(), guess)
    fixed = linearize(values[:, 1:]) if affine else None
    with torch.no_grad():
        values, solved = correct(panels, values, lambda y: rate(y).detach(), fixed or linearize, tolerance)
    if solved and is_tracked(start, rates := rate(values[:, 1:])):
        values = with_gradient(values, rates, start, fixed or linearize(values[:, 1:]))
    return Attempt(values, solved)
