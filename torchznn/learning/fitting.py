"""`tz.fit`: from data to a trained model."""

import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torchznn.core.errors import InputError, SolverError
from torchznn.learning.data.windows import Windows
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.one_step import ETUNI, OneShot
from torchznn.learning.models.prediction import free_run_rmse
from torchznn.learning.models.report import Report
from torchznn.learning.training.diagnostics import needless, notes_on
from torchznn.learning.training.initialization import require_information, require_late_changes
from torchznn.learning.training.options import Options
from torchznn.learning.training.schedule import Training
from torchznn.learning.training.scoring import LOST
from torchznn.learning.training.structure_search import suggest

if TYPE_CHECKING:
    import lightning

MEMBERS = 8
_LINEAR_SETTINGS = ("lags", "input_lags", "feedthrough", "delay", "integrating")
# Whoever changes one of these wants that very model or method, and not the best of it and the baseline.
_USUAL = {"network": "mlp", "skip": True, "ahead": 1, "optimizer": "lm", "approach": "indirect", "windows": None}
_OPTIONS = [field.name for field in dataclasses.fields(Options)]


def fit(
    data: Any,
    model: NeuralIntegrator | Callable[..., NeuralIntegrator] = ETUNI,
    *,
    validation: Any = None,
    progress: bool = True,
    trainer: "lightning.Trainer | None" = None,
    resume: Any = None,
    **settings: Any,
) -> NeuralIntegrator:
    """Learn a plant: minimise the mean squared simulation error over windows of 1, 4, 16, … samples.

    The weights with the best free run are kept, and `model.report` has its error beside a linear model's. The
    model comes back with its weights frozen.

    Args:
        data: a `Recording`, a list of them, or a pair (y, u) of records (T, *batch, n), as `Plant.sample` gives.
        model: a model, which is trained as it is built, in place. Or a class, to be sized from the data: its lags,
            dead time, limits and neurons, and for an `ETUNI` or a `NARMAX` the mean of several fits. Where the
            default network gains nothing over a linear model, that is what comes back.
        validation: data like `data`, on which the free run is judged and training stops early.
        progress: show a bar on a terminal, and the report at the end, on standard error.
        trainer: a `lightning.Trainer` to run under, for logs, checkpoints or several processes.
        resume: a checkpoint of that trainer, from the same data and settings.
        **settings: with a class, any argument of `NeuralIntegrator`, such as `lags=2`. And these:

            - seed: fixes the first weights and the windows (0).
            - optimizer: "lm" (Levenberg-Marquardt), "ekf" (extended Kalman filter) or "adam".
            - approach: "indirect" fits through the stepping rule; "direct" fits the network to derivatives.
            - field: for the direct approach, a known dy/dt(y, u) that gives the targets.
            - windows: the window length of each stage; [1] is training on the one-step error.
            - epochs: the most in a stage. An epoch is one step of "lm", or one pass of the others.
            - members: the number of fits to average, in a network that many times as wide.
            - rows: the errors in a stage, drawn from all over the data (12,000); None takes all.
            - regularize: whether "lm" penalises weights by the evidence (True).
            - tolerance: a stage of "lm" ends when 6 steps, or 30 of a lone stage, change the loss by less (0.005).
            - patience: a stage ends after this many validations, ten epochs apart, without a better one (5).
            - learning_rate: for "adam" (0.02).
            - batch_size: the rows in a batch of "ekf" or "adam" (64).
            - warm_start: continue from a fitted model's weights and normalisation (False).

    >>> plant = tz.Plant(lambda y, u: u - y - y**3, outputs=1, inputs=1, dt=0.2)
    >>> u = torch.randn(30, 1, dtype=torch.float64).repeat_interleave(4, 0)
    >>> data = tz.Recording(y=plant.simulate([[0.0]], u), u=u, dt=0.2)
    >>> report = tz.fit(data, lags=1, members=1, progress=False).report
    >>> bool(report.rmse["training"] < report.linear_rmse["training"] / 10)
    True
    """
    training = prepare(data, model, validation, **settings)
    if trainer is not None:
        from torchznn.learning.training.lightning_module import IntegratorModule

        IntegratorModule(training).run(trainer, resume)
    elif resume is not None:
        raise InputError("resume takes the checkpoint of a trainer; give trainer=lightning.Trainer(...) too.")
    else:
        _run(training, progress)
    fitted = conclude(training)
    if progress:
        sys.stderr.write(f"{fitted.report}\n")
    if not isinstance(model, NeuralIntegrator):
        return fitted
    if model.settings["network"] == "custom":
        # The user's module stays the one in the model.
        model.network.to(fitted.scale.device).load_state_dict(fitted.network.state_dict())
        fitted.network = model.network
    vars(model).update(vars(fitted))
    return model.requires_grad_(False)


def prepare(data: Any, model: Any = ETUNI, validation: Any = None, **settings: Any) -> Training:
    """The fit that `tz.fit` would run, at its start, for an `IntegratorModule`.

    Args:
        data: a `Recording`, a list of them, or a pair (y, u).
        model: a model, or a class to be sized from the data.
        validation: data like `data`, on which the free run is judged.
        **settings: those of `tz.fit`.

    >>> training = tz.learning.prepare(tz.Recording(y=0.9 ** torch.arange(40.0), dt=1.0), lags=2)
    >>> training.model.history, training.finished
    (2, False)
    """
    records = Windows.of(data)
    held_out = None if validation is None else Windows.of(validation, "validation data")
    options = {name: settings.pop(name) for name in _OPTIONS if name in settings}
    options = {name: value for name, value in options.items() if value is not None or name == "rows"}
    if isinstance(model, NeuralIntegrator):
        if settings:
            raise InputError(
                f"fit takes {', '.join(_OPTIONS)}; got {', '.join(settings)}. "
                "A model's structure is set where it is built."
            )
        return _started(model, records, held_out, options)
    if isinstance(model, functools.partial):
        model, settings = model.func, {**model.keywords, **settings}
    if not (isinstance(model, type) and issubclass(model, NeuralIntegrator)):
        raise InputError(
            f"model must be an ETUNI, NARMAX, RKNN, ABNN or PCNN, or one of these classes; got {model!r:.80}."
        )
    known = {name for kind in (model, NeuralIntegrator) for name in inspect.signature(kind).parameters}
    known -= {"sizes", "structure", "outputs", "inputs"}
    if unknown := sorted(set(settings) - known):
        raise InputError(f"fit takes {', '.join([*_OPTIONS, *sorted(known)])}; got {', '.join(unknown)}.")
    Options(**options)
    given = {name: value for name, value in settings.items() if value is not None}
    built = _sized(model, records, dict(given))
    if (
        isinstance(built, OneShot)
        and built.shallow
        and built.settings["hidden"] != [0]
        and not options.get("warm_start")
    ):
        # The work of a member grows with the square of its weights.
        size = sum(weight.numel() for weight in built.network.weights())
        affordable = max(2, min(MEMBERS, round(MEMBERS * (300 / size) ** 2)))
        options.setdefault("members", affordable if options.get("optimizer", "lm") == "lm" else 1)
    training = _started(built, records, held_out, options)
    usual = all((options | given).get(name, value) == value for name, value in _USUAL.items())
    training.replaceable = model is ETUNI and usual and set(given) <= {"dt", *_LINEAR_SETTINGS, *_USUAL}
    return training


def _started(model: NeuralIntegrator, records: Windows, held_out: Windows | None, options: dict[str, Any]) -> Training:
    training = Training(model, records, held_out, Options(**options))
    require_late_changes(records, model)
    return training


def _sized(kind: type[NeuralIntegrator], records: Windows, given: dict[str, Any]) -> NeuralIntegrator:
    dt = given.pop("dt", records.dt)
    if dt is None:
        raise InputError("A pair (y, u) has no time step; give dt=, or a model that is already built.")
    require_information(records, 1, 4)
    sizes = records.y.shape[1], records.u.shape[1], dt
    # A derivative is worth its cost where it is one: a function of the present state alone.
    if not issubclass(kind, OneShot):
        given = {"lags": 1, "feedthrough": False, "delay": 0, **given}
    exact = records.to(torch.float64, records.y.device)
    structure = suggest(exact, given, lambda *tried: _quick(sizes, exact, *tried).state.best_scores[0])
    return kind(*sizes, **structure).to(records.y.device, records.y.dtype)


def _quick(sizes: tuple[int, int, float], records: Windows, settings: dict[str, Any], hidden: int) -> Training:
    """A short fit with the lags of `settings`; without neurons, the linear baseline."""
    model = ETUNI(*sizes, hidden, **{name: settings[name] for name in _LINEAR_SETTINGS if name in settings})
    training = Training(model, records, None, Options(rows=4000, regularize=hidden > 0, tolerance=0.02, epochs=20))
    _run(training, False)
    return training


def _run(training: Training, progress: bool) -> None:
    from rich.console import Console
    from rich.progress import Progress

    optimizer = training.options.build(training.weights)
    with Progress(console=Console(stderr=True), transient=True, disable=not (progress and sys.stderr.isatty())) as bar:
        task = bar.add_task("Fitting", total=1.0)
        while not training.finished:
            training.epoch(optimizer)
            bar.update(task, completed=training.progress)


def conclude(training: Training) -> NeuralIntegrator:
    """The trained model, with its report."""
    model, records = training.result(), training.records
    linear = _quick((model.outputs, model.inputs, model.dt), records, model.settings, 0)
    baseline = linear.result() if linear.state.best_scores[0] < torch.inf else linear.model.requires_grad_(False)
    sets = {"training": records} | ({} if training.validation is None else {"validation": training.validation})
    rmse, linear_rmse = (
        {name: free_run_rmse(candidate, data, model.history).cpu() for name, data in sets.items()}
        for candidate in (model, baseline)
    )
    notes = []
    rival = training.replaceable and training.finished and linear.state.best_scores[0] < LOST
    if rival and needless(training, baseline, rmse, linear_rmse):
        model, rmse = copy.deepcopy(baseline).to(training.dtype), dict(linear_rmse)
        notes.append("The network gained nothing over a linear model, so this model is linear.")
    notes += notes_on(training, model, rmse["training"], linear_rmse["training"])
    model.report = Report(records.output_names, records.input_names, rmse, linear_rmse, notes, baseline)
    if not rmse["training"].isfinite().all() and training.finished:
        raise SolverError(
            "The fit diverged: its free run over the training data overflows. Try more lags or output limits. "
            "If the plant itself is unstable, the model may still predict well over short times.",
            partial=model,
        )
    return model
