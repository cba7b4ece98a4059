"""One epoch of each optimiser on an objective."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from torchznn.learning.training.course import Step
from torchznn.learning.training.evidence import Prior, correlation_time
from torchznn.learning.training.objectives import Objective
from torchznn.learning.training.optimizers import LeastSquares


def penalized_step(
    objective: Objective,
    step: Step,
    prior: Prior,
    precision: Tensor,
    noise: float,
    metric: Tensor,
    *,
    distinct_rows: int | None,
    hold_precision: bool,
) -> tuple[Tensor, float]:
    """One step of Levenberg-Marquardt. Returns the precisions and the noise.

    These are estimated anew if the number of `distinct_rows` among the windows is given.
    """
    loss, curvature, gradient, power = objective.normal(distinct_rows is not None)
    weights = parameters_to_vector(objective.weights)
    if distinct_rows is not None and 0 < loss < torch.inf:
        samples = min(objective.rows, distinct_rows) * objective.width / correlation_time(power)
        before = weights.new_tensor(noise) if noise else loss / samples
        wanted, after = prior.reestimate(precision, weights, curvature, weights.new_tensor(loss), samples, before)
        precision, noise = precision if hold_precision else wanted, float(after)
    strength = noise * precision

    def evaluate() -> float:
        return objective.loss() + float(prior.cost(parameters_to_vector(objective.weights), strength))

    model = LeastSquares(
        loss + float(prior.cost(weights, strength)),
        curvature + prior.curvature(strength),
        gradient + prior.gradient(weights, strength),
        evaluate,
        metric,
    )
    step(closure=lambda: model)
    return precision, noise


def small_steps(parts: Iterable[Objective], step: Step, second_order: bool) -> None:
    """A step of the Kalman filter, or else of Adam, on each part."""
    for part in parts:
        if not part.rows:
            continue
        if second_order:
            model = LeastSquares(*part.normal()[:3], part.loss)
            step(closure=lambda model=model: model)
        else:
            step(closure=part.backward)
