"""What a finished fit is worth beside its linear baseline, and what its user should know."""

import torch
from torch import Tensor

from torchznn.learning.models.model import Model
from torchznn.learning.training.course import Training
from torchznn.learning.training.evidence import correlation_time
from torchznn.learning.training.scoring import LONGEST_RUN

#: The free-run error of each output, by the name of the data.
Errors = dict[str, Tensor]

# An error below this share of an output's deviation counts as none.
_EXACT = 1e-6
_FEWEST_INDEPENDENT = 60
_FAILED = 1.2


def failed(training: Training, rmse: Tensor, linear: Tensor) -> bool:
    """Whether the network, which holds a linear model, follows even its training data much worse than one."""
    bound = _FAILED * linear.maximum(_EXACT * training.spread.cpu())
    return bool(not rmse.isfinite().all() or (rmse > bound).all())


def needless(training: Training, baseline: Model, rmse: Errors, linear: Errors) -> bool:
    """Whether the network is no better on the validation data or, without any, gains less than two neurons cost.

    A network always follows a little of the training noise. Akaike's criterion prices that at 2 for each weight.
    """
    model, name = training.model, "training" if training.validation is None else "validation"
    exact = _EXACT * training.spread.cpu()
    gain = 2 * float((linear[name].maximum(exact) / rmse[name].maximum(exact)).log().sum())
    if training.validation is not None or not gain > 0:
        return gain <= 0
    samples, cost = int(training.records.usable(model.history).sum()), 4 * (model.features.size + 1 + model.outputs)
    if gain * min(samples, _FEWEST_INDEPENDENT) >= cost:
        return False
    # A slow drift is one disturbance, however many samples it lasts.
    run = baseline.predict(training.records)
    errors = ((run.y - run.measured) / run.rmse.maximum(exact.to(run.rmse))).nan_to_num()[: 16 * LONGEST_RUN]
    power = torch.fft.rfft(errors, 2 * len(errors), 0).abs().square().sum(1)
    return gain * samples / correlation_time(power) < cost


def notes_on(training: Training, model: Model, rmse: Tensor, linear: Tensor) -> list[str]:
    records, notes = training.records, []
    if not training.finished:
        notes.append(f"Training was stopped at {training.progress:.0%}; this is the best model up to there.")
    for name, delay in zip(records.input_names, model.dead_time, strict=True):
        if delay:
            notes.append(f"The input {name} acts after a dead time; the model skips its newest {delay} samples.")
    for i, name in enumerate(records.output_names):
        for limit in () if model.limits is None else model.limits[:, i]:
            if model.output_range is not None and model.output_range[0, i] <= limit <= model.output_range[1, i]:
                notes.append(f"The output {name} is clamped at {limit:g}.")
        if rmse[i] > 0.9 * training.spread[i]:
            notes.append(
                f"The free run of {name} is no better than its mean. The plant may be chaotic or unstable, or an input "
                "may be missing; trust this model over short times at most."
            )
        elif rmse[i] > max(1.1 * linear[i], _EXACT * training.spread[i]):
            notes.append(f"The linear model, model.report.baseline, simulates {name} better.")
    return notes
