"""The algebraic test: each coefficient's own feedback outweighs all that can push it, given weights v > 0."""

import numpy as np

from torchznn.clifford.stability.error_system import ErrorSystem
from torchznn.clifford.stability.halanay import MARGIN

_REFINEMENTS = 6


class Comparison:
    """The linear system that bounds |z| entry by entry. Absolute values are taken on the real form."""

    def __init__(self, system: ErrorSystem) -> None:
        self.lags, self.gains = system.lags, np.abs(system.gains.numpy())
        self.weights = [None if weight is None else np.abs(weight) for weight in system.sloped()]
        k1, gap = system.k1.numpy(), system.lags.max_graininess
        # Across a gap μ, a gain above 1/μ overshoots.
        self.own = (np.minimum(k1, 2 / gap - k1) if gap else k1) - MARGIN * np.abs(k1)

    def rows(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients of the Halanay inequality for each |z_i|/v_i: (n,) of the present, (3, n) of the past."""
        A, B, G = (0 * v if weight is None else weight @ v / v for weight in self.weights)
        return self.own - A * (1 + MARGIN), self.gains + np.stack([0 * v, B, G])

    def push(self, decay: float) -> np.ndarray:
        """The matrix of all that acts against the own feedback, for errors that fall as e^(−decay·t)."""
        factors = self.lags.factors(decay)
        total = np.diag(self.lags.slope(decay) + factors @ self.gains)
        for factor, weight in zip([1.0, *factors[1:]], self.weights, strict=True):
            if weight is not None:
                total += factor * weight
        return total

    def holds(self, v: np.ndarray, decay: float) -> bool:
        return bool((v > 0).all()) and self.lags.allow(decay, *self.rows(v))

    def search(self, decay: float = 0.0) -> np.ndarray | None:
        """Weights v faster than `decay`. S v = 1 has a positive solution just when S is a nonsingular M-matrix."""
        best = None
        for _ in range(_REFINEMENTS if np.isfinite(self.lags.factors(decay)).all() else 0):
            try:
                v = np.linalg.solve(np.diag(self.own) - self.push(decay), np.ones(len(self.own)))
            except np.linalg.LinAlgError:
                break
            # A little more rate is not worth a wider envelope.
            if not (v > 0).all() or (rate := self.lags.fastest(*self.rows(v))) <= decay * (1 if best is None else 1.02):
                break
            best, decay = v / v.max(), rate
        return best


def overshoot(v: np.ndarray) -> float:
    """What takes the bound on max |z_i|/v_i to one on the Euclidean norm."""
    return float(np.linalg.norm(v) / v.min()) * (1 + MARGIN)
