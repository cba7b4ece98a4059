"""The errors for A Y C = B that use the states X ≈ A† and Z ≈ C† in place of inverses."""

from typing import Any

from torch import Tensor

from torchznn.core.linalg import Factor, sandwich
from torchznn.zeroing.error_functions.base import ErrorFunction, Modes, States
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.error_functions.weighted import Weighted, Weighting, mismatch, mismatch_and_drift, with_rates
from torchznn.zeroing.laws.law import Drive


def _product_rate(middle: Tensor, middle_rate: Tensor, states: States, rates: States) -> Tensor:
    """(X M Z)'."""
    rate = sandwich(None, rates["X"] @ middle + states["X"] @ middle_rate, states.get("Z"))
    return rate + states["X"] @ middle @ rates["Z"] if "Z" in states else rate


class Direct(ErrorFunction):
    """E = Y − X B Z."""

    def error(self, c: Coefficients, states: States) -> Tensor:
        return states["Y"] - self.recover(c, states, None)

    def prepare(self, c: Coefficients) -> tuple[Tensor | None, ...]:
        return c["B"], c.rates["B"]

    def rate(self, frame: Any, states: States, rates: States, drive: Drive) -> Tensor:
        B, dB = frame
        return drive(states["Y"] - sandwich(states["X"], B, states.get("Z"))) + _product_rate(B, dB, states, rates)

    def invertible(self, c: Coefficients, states: States) -> bool:
        return True

    def recover(self, c: Coefficients, states: States, error: Tensor | None) -> Tensor:
        product = sandwich(states["X"], c["B"], states.get("Z"))
        return product if error is None else product + error

    def modes(self, frame: Any) -> Modes:
        return Modes(None, frame[0].real.new_ones(1, 1), None)


class Preconditioned(Weighted):
    """E = X (A Y C − B) Z. It has a pole wherever XA or CZ loses rank."""

    nested = True

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape, Weighting())

    def error(self, c: Coefficients, states: States) -> Tensor:
        return sandwich(states["X"], mismatch(c["A"], states["Y"], c["C"], c["B"]), states.get("Z"))

    def prepare(self, c: Coefficients) -> tuple[Tensor | None, ...]:
        return *with_rates(c), c.pinv("A"), c.pinv("C"), *(c.factor(x).rank if x in c.values else None for x in "AC")

    def rate(self, frame: Any, states: States, rates: States, drive: Drive) -> Tensor:
        A, C, X, Z = frame[0], frame[2], states["X"], states.get("Z")
        residual, drift = mismatch_and_drift(frame, states["Y"])
        push = drive(sandwich(X, residual, Z)) - _product_rate(residual, drift, states, rates)
        return sandwich(Factor(X @ A, frame[8]).pinv, push, None if Z is None else Factor(C @ Z, frame[9]).pinv)

    def recover(self, c: Coefficients, states: States, error: Tensor | None) -> Tensor:
        X, Z = states["X"], states.get("Z")
        target = sandwich(X, c["B"], Z)
        left = c.factor("XA", X @ c["A"], c.factor("A").rank).pinv
        right = None if Z is None else c.factor("CZ", c["C"] @ Z, c.factor("C").rank).pinv
        return sandwich(left, target if error is None else target + error, right)
