"""The error function of the gradient network, which any problem has."""

from typing import Any

from torch import Tensor

from torchznn.zeroing.error_functions.base import ErrorFunction, Gram, Modes, States
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.laws.law import Drive
from torchznn.zeroing.problems.base import Problem


class Descent(ErrorFunction):
    """y' = law(∇), with ∇ the gradient of half the problem's squared residual."""

    zeroing = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.state_shape)
        self.problem = problem

    def error(self, c: Coefficients, states: States) -> Tensor:
        return self.problem.gradient(c, states["Y"])

    def prepare(self, c: Coefficients) -> tuple[Tensor | None, ...]:
        return c.t, *c.values.values()

    def _coefficients(self, frame: Any) -> Coefficients:
        return Coefficients(frame[0], dict(zip(self.problem.names, frame[1:], strict=True)))

    def rate(self, frame: Any, states: States, rates: States, drive: Drive) -> Tensor:
        return drive(self.error(self._coefficients(frame), states))

    def modes(self, frame: Any) -> Modes | Gram | None:
        return self.problem.modes(self._coefficients(frame))
