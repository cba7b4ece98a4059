"""What a finished fit is worth beside its linear baseline, and what its user should know."""

import torch
from torch import Tensor

from torchznn.learning.data.windows import Windows
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.training.evidence import correlation_time
from torchznn.learning.training.schedule import Training
from torchznn.learning.training.scoring import LONGEST_RUN

#: The free-run error of each output, by the name of the data.
Errors = dict[str, Tensor]

# An error below this share of an output's deviation counts as none.
_EXACT = 1e-6
_FEWEST_INDEPENDENT = 60
# A glitch stands out from both its neighbours by this many of the output's large steps.
_GLITCH = 5.0


def needless(training: Training, baseline: NeuralIntegrator, rmse: Errors, linear: Errors) -> bool:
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


def notes_on(training: Training, model: NeuralIntegrator, rmse: Tensor, linear: Tensor) -> list[str]:
    records, notes = training.records, []
    if not training.finished:
        notes.append(f"Training was stopped at {training.progress:.0%}; this is the best model up to there.")
    for name, delay in zip(records.input_names, model.settings["delay"], strict=True):
        if delay:
            notes.append(f"The input {name} acts after a dead time; the model skips its newest {delay} samples.")
    for i, name in enumerate(records.output_names):
        for limit in () if model.limits is None else model.limits[:, i]:
            if model.output_range[0, i] <= limit <= model.output_range[1, i]:
                notes.append(f"The output {name} is clamped at {limit:g}.")
        if times := _glitches(records, i, float(rmse[i])):
            notes.append(
                f"Most of the error of {name} comes from {len(times)} lone samples, the first at t = {times[0]:g}. "
                "If they are glitches, they spoil the fit; make them NaN or empty cells, and fit again."
            )
        elif rmse[i] > 0.9 * training.spread[i]:
            notes.append(
                f"The free run of {name} is no better than its mean. The plant may be chaotic or unstable, or an input "
                "may be missing; trust this model over short times at most."
            )
        elif rmse[i] > max(1.1 * linear[i], _EXACT * training.spread[i]):
            notes.append(f"The linear model, model.report.baseline, simulates {name} better.")
    return notes


def _glitches(records: Windows, output: int, rmse: float) -> list[float]:
    """The times of the lone samples that the model misses, if they make up most of its error."""
    y = records.y[:, output]
    some = slice(None, None, 1 + len(y) // 50_000)
    steps = (y[1:][some] - y[:-1][some]).abs()
    # How far each sample lies outside the range of its two neighbours.
    excess = y[1:-1].clamp(min=y[:-2].minimum(y[2:])).clamp_(max=y[:-2].maximum(y[2:])).sub_(y[1:-1]).abs_()
    lone = (excess > _GLITCH * steps.kthvalue(int(0.95 * len(steps))).values) & records.past(2)[2:]
    # A model that follows these samples, as after a pulse of an input, has far less error than they would make.
    share = float(excess[lone].square().sum()) / max(len(y) * rmse**2, 1e-300)
    return records.t[1:-1][lone].tolist() if 0.5 < share < 2 and 50 * lone.sum() < len(y) else []
