"""From the arguments of `tz.fit` to a fit at its start."""

import dataclasses
import functools
import inspect
from typing import Any

import torch

from torchznn.core.errors import InputError
from torchznn.learning.data import excitation
from torchznn.learning.data.glitches import without_glitches
from torchznn.learning.data.windows import Windows
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.model import Model
from torchznn.learning.models.one_step import ETUNI
from torchznn.learning.models.plants import Plant
from torchznn.learning.models.state_space import StateSpace
from torchznn.learning.search import integrators
from torchznn.learning.search.search import Search, can_search, template_for
from torchznn.learning.shooting.plant_training import PlantTraining
from torchznn.learning.shooting.state_space_training import StateSpaceTraining
from torchznn.learning.training.course import Training
from torchznn.learning.training.initialization import require_information, require_late_changes
from torchznn.learning.training.integrator_training import IntegratorTraining
from torchznn.learning.training.options import Options

_OPTIONS = [field.name for field in dataclasses.fields(Options)]
# Whoever changes one of these wants that very model or method, and not the best of it and others.
_USUAL = {"network": "mlp", "skip": True, "ahead": 1, "optimizer": "lm", "approach": "indirect", "windows": None}
_UNUSED_BY_SHOOTING = {"optimizer": "lm", "approach": "indirect", "field": None}
# The arguments that every candidate of a search takes.
_SHARED = ("dt", "feedthrough", "delay", "limits")

Data = tuple[Windows, Windows | None]


def prepare(data: Any, model: Any = None, validation: Any = None, **settings: Any) -> Training:
    """The fit that `tz.fit` would run, at its start, for an `IntegratorModule`. A search among models runs here.

    Args:
        data: a `Recording`, a list of them, or a pair (y, u).
        model: a model, a class to be sized from the data, or None for the best of several kinds.
        validation: data like `data`, on which the free run is judged.
        **settings: those of `tz.fit`.

    >>> training = tz.learning.prepare(tz.Recording(y=0.9 ** torch.arange(40.0), dt=1.0), lags=2)
    >>> training.model.history, training.finished
    (2, False)
    """
    if isinstance(model, functools.partial):
        model, settings = model.func, {**model.keywords, **settings}
    options = {name: settings.pop(name) for name in _OPTIONS if name in settings}
    options = {name: value for name, value in options.items() if value is not None or name == "rows"}
    checked = Options(**options)
    if checked.warm_start and not (isinstance(model, Model) and model.report):
        raise InputError("warm_start continues from a fitted model, and this one has not been fitted.")
    records, notes = _records(data, "data", checked)
    held_out, more = (None, []) if validation is None else _records(validation, "validation data", checked)
    if isinstance(model, Model):
        training = _of_built(model, (records, held_out), options, settings)
    else:
        training = _of_kind(model, (records, held_out), options, settings)
    cautions = [] if checked.warm_start else excitation.cautions(records)
    training.findings.notes += [*notes, *(f"In the validation data: {note}" for note in more), *cautions]
    return training


def _records(data: Any, name: str, options: Options) -> tuple[Windows, list[str]]:
    records = Windows.of(data, name, holes=True).without_long_holes()
    return (records, []) if options.keep_glitches else without_glitches(records)


def _require_shooting(options: dict[str, Any], kind: str, **unused: Any) -> None:
    for name, usual in (_UNUSED_BY_SHOOTING | unused).items():
        if options.get(name, usual) != usual:
            raise InputError(f"A {kind} is fitted by Levenberg-Marquardt on its free run; leave out {name}.")


def _of_built(model: Model, data: Data, options: dict[str, Any], settings: dict[str, Any]) -> Training:
    if settings:
        raise InputError(
            f"fit takes {', '.join(_OPTIONS)}; got {', '.join(settings)}. A model's structure is set where it is built."
        )
    if isinstance(model, Plant):
        _require_shooting(options, "Plant", members=1)
        return PlantTraining(model, *data, Options(**options))
    if isinstance(model, StateSpace):
        _require_shooting(options, "built StateSpace", members=1, windows=None)
        if options.get("warm_start"):
            return StateSpaceTraining.warm(model, *data, Options(**options))
        template = _template(data, {**model.settings, "limits": model.limits})
        training = Search(*data, options, template, model.states, model.hidden, exact=True).run()
        training.dtype = model.A.dtype
        return training
    assert isinstance(model, NeuralIntegrator)
    return _of_integrator(model, data, options)


def _template(data: Data, settings: dict[str, Any]) -> StateSpace:
    records, held_out = data
    require_information(records.complete(), 1, 4)
    template = template_for(records, settings)
    records.require_fit(template)
    if held_out is not None:
        held_out.require_fit(template, "validation data")
        if not held_out.complete().usable(template.history).any():
            raise InputError(f"The validation data need a gap-free piece of more than {template.history} rows.")
    return template


def _of_integrator(model: NeuralIntegrator, data: Data, options: dict[str, Any]) -> Training:
    training = IntegratorTraining(model, *data, Options(**options))
    if not options.get("warm_start"):
        require_late_changes(training.records, model)
    return training


def _given(kind: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a model of this kind that the user has set."""
    if not (isinstance(kind, type) and issubclass(kind, NeuralIntegrator | StateSpace)):
        raise InputError(
            "model must be an ETUNI, NARMAX, RKNN, ABNN, PCNN or StateSpace, one of these classes, or a Plant; "
            f"got {kind!r:.80}."
        )
    kinds = (kind,) if issubclass(kind, StateSpace) else (kind, NeuralIntegrator)
    known = {name for each in kinds for name in inspect.signature(each).parameters}
    known -= {"sizes", "structure", "outputs", "inputs"}
    if unknown := sorted(set(settings) - known):
        raise InputError(f"fit takes {', '.join([*_OPTIONS, *sorted(known)])}; got {', '.join(unknown)}.")
    return {name: value for name, value in settings.items() if value is not None}


def _of_kind(kind: Any, data: Data, options: dict[str, Any], settings: dict[str, Any]) -> Training:
    records, free = data[0], kind is None
    if free:
        kind = StateSpace if settings.get("states") is not None else ETUNI
    given = _given(kind, settings)
    shared = {name: given[name] for name in _SHARED if name in given}
    if issubclass(kind, StateSpace):
        _require_shooting(options, "StateSpace", windows=None)
        template = _template(data, {**_like(integrators.sized(ETUNI, records, shared), given), **given})
        states, hidden = (getattr(template, name) if name in given else None for name in ("states", "hidden"))
        return Search(*data, options, template, states, hidden, given=frozenset(given)).run()
    built = integrators.sized(kind, records, given)
    usual = all((options | given).get(name, value) == value for name, value in _USUAL.items())
    own = {name for name, value in given.items() if name not in _USUAL and (name, value) != ("integrating", False)}
    if free and usual and own <= set(_SHARED) and can_search(records):
        require_late_changes(records.complete(), built)
        template = _template(data, _like(built, given))
        return Search(*data, options, template, integrator=built, given=frozenset(given)).run()
    members = integrators.usual_members(built, options.get("optimizer", "lm"))
    training = _of_integrator(built, data, {"members": members, **options})
    training.findings.replaceable = kind is ETUNI and usual and own <= {"dt", *integrators.LINEAR_SETTINGS}
    return training


def _like(model: NeuralIntegrator, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a `StateSpace` with this model's channels, dead times and limits."""
    settings = {name: model.settings[name] for name in ("outputs", "inputs", "dt", "delay")}
    limits = None if model.limits is None else model.limits.to("cpu", torch.float64)
    return {**settings, "limits": limits, "feedthrough": given.get("feedthrough", True)}
