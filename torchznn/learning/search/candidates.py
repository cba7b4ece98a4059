"""What a search tried, and the rule that chooses among it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchznn.learning.models.state_space import StateSpace
from torchznn.learning.shooting.network import Network
from torchznn.learning.shooting.stages import Members

# An error below this share of an output's deviation counts as none.
_EXACT = 1e-6
# A simpler model is chosen unless the best beats it by the standard error of their difference, within these shares.
# An integrator gets more: it has one try, and the best model with hidden states is the luckiest of several.
_LINEAR_MARGINS, _INTEGRATOR_MARGINS = (0.005, 0.1), (0.02, 0.25)


@dataclass
class Candidate:
    """A kind of model, with the mean squared errors (folds, ny) of its fits, as shares of the outputs' variances.

    One with hidden states brings its `members`, which were first fitted on means of `scale` samples, and the
    `template` that has their units.
    """

    name: str
    errors: Tensor
    network: Network | None = None
    members: Members | None = None
    scale: int = 1
    template: StateSpace | None = None

    @property
    def linear(self) -> bool:
        return self.network is not None and not self.network.hidden

    @property
    def log_errors(self) -> Tensor:
        """For each fold, the mean over the outputs, so that each output and each fold counts by its ratios."""
        return self.errors.clamp_min(_EXACT**2).log().mean(1) / 2

    @property
    def score(self) -> float:
        return math.exp(float(self.log_errors.mean()))

    def against(self, other: "Candidate") -> Tensor:
        """The logarithm of its error over the other's, on each fold that both were fitted on."""
        folds = min(len(self.errors), len(other.errors))
        return (self.log_errors[:folds] - other.log_errors[:folds]).nan_to_num(0, math.inf, -math.inf)

    def row(self, spread: Tensor, chosen: bool) -> dict[str, Any]:
        """Its line in the report."""
        rmse = (self.errors.clamp_min(torch.finfo(spread.dtype).tiny).log().mean(0) / 2).exp() * spread
        outcome = "chosen" if chosen else "" if math.isfinite(self.score) else "training failed"
        return {"name": self.name, "rmse": rmse.tolist(), "outcome": outcome}


def best_of(candidates: list[Candidate]) -> Candidate:
    best = candidates[0]
    for other in candidates[1:]:
        if not math.isfinite(best.score) or other.against(best).mean() < 0:
            best = other
    return best


def choose(candidates: list[Candidate]) -> Candidate:
    """The best one or, where that is not clearly better, a simpler one: an integrator, and then a linear model."""
    best = best_of(candidates)
    integrators = [candidate for candidate in candidates if candidate.network is None]
    linear = [candidate for candidate in candidates if candidate.linear]
    if integrators and not best.linear and _about_as_good(integrators[0], best, _INTEGRATOR_MARGINS):
        best = integrators[0]
    return best_of(linear) if linear and _about_as_good(best_of(linear), best, _LINEAR_MARGINS) else best


def _about_as_good(simple: Candidate, best: Candidate, margins: tuple[float, float]) -> bool:
    gaps = simple.against(best)
    standard_error = gaps.std(correction=int(len(gaps) > 1)) / len(gaps) ** 0.5
    return bool(gaps.mean() <= standard_error.nan_to_num(0).clamp(*margins))
