"""How large each family's work is, for `device=auto`. The counts are right to a factor of a few."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

#: What a fit is taken to choose where the settings leave it the choice.
USUAL_NEURONS, USUAL_LAGS, USUAL_EPOCHS, USUAL_BATCH = 16, 4, 100, 64
#: Steps that follow one another in an epoch, most of them along the windows.
STEPS_IN_AN_EPOCH = 100
#: Evaluations of a delayed network's field in a unit of time.
EVALUATIONS_IN_UNIT_TIME = 200
#: Sweeps in which a Hopfield network usually comes to rest.
USUAL_SWEEPS = 10


class Work(NamedTuple):
    """The arguments of `Run.device_for`."""

    operations: float
    steps: float


def matrix_equation(shapes: Iterable[Sequence[int]], times: int) -> Work:
    """A factorisation and a few products with each coefficient (*batch, m, n), at each time."""
    at_one_time = sum(math.prod(shape) * min(shape[-2:], default=1) for shape in shapes)
    return Work(5 * at_one_time * times, times)


def fit(model: Mapping[str, Any], options: Mapping[str, Any], samples: int, inputs: int, outputs: int) -> Work:
    """A fit with these settings of the model and of `tz.fit`. They are not yet checked."""
    hidden = model.get("hidden")
    layers = [_number(size, USUAL_NEURONS) for size in (hidden if isinstance(hidden, list) else [hidden])]
    widths = [(inputs + outputs) * _number(model.get("lags"), USUAL_LAGS), *layers, outputs]
    weights = sum(before * after for before, after in itertools.pairwise(widths))
    errors = min(samples * outputs, _number(options.get("rows"), math.inf))
    epochs = _number(options.get("epochs"), USUAL_EPOCHS)
    optimizer = options.get("optimizer") or "lm"
    # Adam needs the gradient, and the others JᵀJ or a covariance.
    for_one_error = 6 * weights if optimizer == "adam" else 2 * weights**2
    batches = 1 if optimizer == "lm" else errors / _number(options.get("batch_size"), USUAL_BATCH)
    operations = for_one_error * errors * _number(options.get("members"), 1) * epochs
    return Work(operations, epochs * max(STEPS_IN_AN_EPOCH, batches))


def hopfield(neurons: int, starts: int, mode: str) -> Work:
    """Runs from many starts at once. Serial updates take a step for each neuron."""
    steps_in_a_sweep = 1 if mode == "parallel" else neurons
    return Work(2 * neurons**2 * starts * USUAL_SWEEPS, steps_in_a_sweep * USUAL_SWEEPS)


def delayed_networks(states: int, duration: float) -> Work:
    """A drive and a response network, each with three weight matrices on `states` real numbers."""
    evaluations = EVALUATIONS_IN_UNIT_TIME * duration
    return Work(12 * states**2 * evaluations, evaluations)


def _number(setting: Any, usual: float) -> float:
    return setting if isinstance(setting, int | float) and setting > 0 else usual
