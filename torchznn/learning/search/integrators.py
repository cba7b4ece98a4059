"""A neural integrator that is sized from its data, and its place among the candidates."""

import math
from typing import Any

import torch

from torchznn.core.errors import InputError, SolverError
from torchznn.learning.data.windows import Windows
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.one_step import ETUNI, OneShot
from torchznn.learning.search.candidates import Candidate
from torchznn.learning.search.folds import FOLDS, Folds
from torchznn.learning.training.course import Training
from torchznn.learning.training.initialization import require_information
from torchznn.learning.training.integrator_training import IntegratorTraining
from torchznn.learning.training.options import Options
from torchznn.learning.training.structure_search import suggest

LINEAR_SETTINGS = ("lags", "input_lags", "feedthrough", "delay", "integrating")
_MEMBERS, _USUAL_WEIGHTS = 8, 300
# The errors and the epochs in a stage: for a fold, and for a fold and the last fit of a network above the usual size.
_FOLD_EFFORT = {"rows": 6000, "epochs": 25}
_LARGE_FOLD_EFFORT, _LARGE_EFFORT = {"rows": 3000, "epochs": 12}, {"rows": 6000, "epochs": 25}
# After each fold, the ratio of errors that decides.
_DECIDING = (5.0, 2.0, 1.3, 1.0)


def sized(kind: type[NeuralIntegrator], records: Windows, given: dict[str, Any]) -> NeuralIntegrator:
    """A model of this kind with the `given` arguments, and the others from the data."""
    given, records = dict(given), records.complete()
    dt = given.pop("dt", records.dt)
    if dt is None:
        raise InputError("A pair (y, u) has no time step; give dt=, or a model that is already built.")
    require_information(records, 1, 4)
    sizes = records.y.shape[1], records.u.shape[1], dt
    # A derivative is worth its cost where it is one: a function of the present state alone.
    if not issubclass(kind, OneShot):
        given = {"lags": 1, "feedthrough": False, "delay": 0, **given}
    exact = records.to(torch.float64, records.y.device)
    structure = suggest(exact, given, lambda *tried: quick_fit(sizes, exact, *tried).state.best_scores[0])
    return kind(*sizes, **structure).to(records.y.device, records.y.dtype)


def usual_members(model: NeuralIntegrator, optimizer: str) -> int:
    """The fits to average. The work of one grows with the square of its weights."""
    if not (isinstance(model, OneShot) and model.shallow and model.settings["hidden"] != [0] and optimizer == "lm"):
        return 1
    return max(2, min(_MEMBERS, round(_MEMBERS * (_USUAL_WEIGHTS / _size(model)) ** 2)))


def _size(model: NeuralIntegrator) -> int:
    return sum(weight.numel() for weight in model.network.weights())


def winners_options(model: NeuralIntegrator, given: dict[str, Any]) -> Options:
    """Those of the last fit of a search, which has used some of the time already."""
    options = Options(**{"members": usual_members(model, "lm"), **given})
    if _size(model) > _USUAL_WEIGHTS:
        options.epochs = options.epochs or _LARGE_EFFORT["epochs"]
        options.rows = _LARGE_EFFORT["rows"] if options.rows == Options.rows else options.rows
    return options


def finish(training: Training) -> None:
    """Take a fit to its end, without a word."""
    optimizer = training.build_optimizer()
    while not training.finished:
        training.epoch(optimizer)


def quick_fit(
    sizes: tuple[int, int, float], records: Windows, settings: dict[str, Any], hidden: int
) -> IntegratorTraining:
    """A short fit with the lags of `settings`; without neurons, a linear baseline."""
    model = ETUNI(*sizes, hidden, **{name: settings[name] for name in LINEAR_SETTINGS if name in settings})
    options = Options(rows=4000, regularize=hidden > 0, tolerance=0.02, epochs=20)
    training = IntegratorTraining(model, records, None, options)
    finish(training)
    return training


def judged(model: NeuralIntegrator, folds: Folds, rival: Candidate, variance: torch.Tensor, seed: int) -> Candidate:
    """The model's errors on one fold after the other, until it is clearly better or worse than the rival."""
    name = f"E-TUNI, {model.lags} lag{'s' * (model.lags > 1)}, {model.settings['hidden'][0]} neurons"
    effort = _LARGE_FOLD_EFFORT if _size(model) > _USUAL_WEIGHTS else _FOLD_EFFORT
    errors = variance.new_empty(0, len(variance))
    for fold in range(min(usual_members(model, "lm"), FOLDS)):
        options = Options(seed=seed + fold, tolerance=0.01, rows=effort["rows"], epochs=effort["epochs"])
        try:
            training = IntegratorTraining(model, folds.training_part(fold), None, options)
            finish(training)
            squares = folds.mean_square_errors(training.best_model(), fold) / variance
        except (InputError, SolverError):
            squares = torch.full_like(variance, torch.inf)
        errors = torch.cat([errors, squares[None]])
        if abs(Candidate(name, errors).against(rival).mean()) > math.log(_DECIDING[fold]):
            break
    return Candidate(name + f" ({len(errors)} of {FOLDS} folds)" * (len(errors) < FOLDS), errors)
