"""Linear inequalities."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchznn.core.errors import InputError
from torchznn.core.signals.convert import as_signal
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.problems.base import Problem, size_of
from torchznn.zeroing.problems.bounds import as_bound
from torchznn.zeroing.problems.quadratic_program import QuadraticProgram


class Inequality(QuadraticProgram):
    """A(t) x ≤ b(t), for any number of rows. Its residual is the violation ‖max(0, Ax − b)‖.

    Its `solution` is the feasible point of least norm, and `tz.ZNN` tends to that point by zeroing its optimality
    conditions. Under the linear law each row's violation stays below twice its first times exp(−γt), so a feasible
    start stays feasible. `tz.GNN` descends the violation alone. The default start is 0.

    Args:
        A: a real signal, (*batch, m, n).
        b: (*batch, m); an entry of +∞ is no bound.

    >>> problem = tz.Inequality([[-1.0], [1.0]], ["-t", "t + 1"])  # t ≤ x ≤ t + 1
    >>> sol = tz.solve(tz.ZNN(problem), [-3.0], [0.0, 4.0])
    >>> sol.residual.round(decimals=6).tolist(), round(sol.y[-1].item(), 6)
    ([3.0, 0.0], 4.0)
    """

    def __init__(self, A: Any, b: Any) -> None:
        A, b = as_signal(A, "A"), as_bound(b, "b")
        if len(A.shape) < 2 or b.shape[-1:] != A.shape[-2:-1]:
            raise InputError(
                f"A x ≤ b needs a matrix A and a vector b with an entry for each of its rows; A is {size_of(A)} and b "
                f"has shape {b.shape}."
            )
        if A.is_complex or b.is_complex:
            raise InputError("An inequality must be real; A or b is complex.")
        eye = torch.eye(A.shape[-1], dtype=torch.int64, device=A.device)
        super().__init__(eye, 0 * eye[0], C=A, d=b)
        self._conditions.is_residual = False

    def _rows(self, c: Coefficients) -> Tensor:
        return c["A"][..., self.shape[0] :, : self.shape[0]]

    def mismatch(self, c: Coefficients, y: Tensor) -> Tensor:
        size = self.shape[0]
        return (self._rows(c) @ y[..., :size, :] - c["B"][..., size:, :]).clamp(min=0)

    def gradient(self, c: Coefficients, y: Tensor) -> Tensor:
        return self.pull_back(c, y, self.mismatch(c, y))

    def equations(self, c: Coefficients, y: Tensor) -> Tensor:
        return self.mismatch(c, y)

    @property
    def equation_shape(self) -> tuple[int, ...]:
        return (self.counts.inequalities,)

    def pull_back(self, c: Coefficients, y: Tensor, weights: Tensor) -> Tensor:
        return pad(self._rows(c).mT @ weights, (0, 0, 0, self.counts.inequalities))

    def residual(self, t: Any, y: Any) -> Tensor:
        return Problem.residual(self, t, y)
