"""The course of a fit, one epoch at a time: for each member, windows of growing length, judged by the free run."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from torchznn.core.errors import InputError, SolverError
from torchznn.learning.data.windows import Windows
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.one_step import OneShot
from torchznn.learning.models.report import Report
from torchznn.learning.training import evidence, scoring
from torchznn.learning.training.ensemble import merged, sound
from torchznn.learning.training.initialization import balanced, calibrate, require_information
from torchznn.learning.training.objectives import Direct, Indirect, Objective, Reduce, alone
from torchznn.learning.training.optimizers import LeastSquares, assign
from torchznn.learning.training.options import Options

#: `optimizer.step`, or Lightning's wrapper around it.
Step = Callable[..., Any]

_OVERLAP = 4
# The linearisation is exact in the weights that the output is linear in, so short stages damp them less and
# get further. One long stage, as on exact steps of a known plant, ends lower with even damping.
_LINEAR_DAMPING = 0.01
# Shorter windows only prepare for the longer ones, so they take fewer rows and never end a fit.
_FIRST_TO_COUNT = 16
_JUDGE_EVERY = 10
_LOOK_BACK = 6


@dataclass
class State:
    """Where a fit stands. It is plain data, so that a checkpoint can hold it."""

    member: int = 0
    stage: int = 0
    #: The loss after each epoch of this stage, and the free runs within it.
    losses: list[float] = dataclasses.field(default_factory=list)
    scores: list[float] = dataclasses.field(default_factory=list)
    #: This stage's weight on each output.
    weight: Tensor | None = None
    precision: Tensor | None = None
    noise: float = 0.0
    #: The best weights of each member so far, their free run, and the stage that gave the current member's.
    best: list[Tensor] = dataclasses.field(default_factory=list)
    best_scores: list[float] = dataclasses.field(default_factory=list)
    best_stage: int = 0
    #: The current member's best free run before this stage.
    earlier: float = math.inf


class Training:
    """A fit of `model` in float64. `epoch` advances it until `finished`, and `result` is the best model so far."""

    def __init__(self, model: NeuralIntegrator, records: Windows, validation: Windows | None, options: Options) -> None:
        self.options, self.dtype = options, model.scale.dtype
        self.model = copy.deepcopy(model).to(records.y.device, torch.float64)
        self.state = State()
        #: Whether the user left the network to the data, so that the linear baseline may take its place.
        self.replaceable = False
        self.rank, self.processes = 0, 1
        self.reduce: Reduce = alone
        self._objective: Objective | None = None
        records.require_fit(model)
        options.require_fit(model)
        require_information(records, model.history, 2 * (model.features.size + 1))
        if validation is not None:
            validation.require_fit(model, "validation data")
            if not validation.usable(model.history).any():
                raise InputError(f"The validation data need a gap-free piece of more than {model.history} rows.")
        self.place(records, validation, records.y.device)
        model, records = self.model, self.records
        for weight in self.weights:
            weight.requires_grad_()
        ranges = [torch.stack([x.amin(0), x.amax(0)]) for x in (records.y, records.u)]
        if options.warm_start:
            if model.report is None:
                raise InputError("warm_start continues from a fitted model, and this one has not been fitted.")
            ranges = [torch.cat(both) for both in zip(ranges, (model.output_range, model.input_range), strict=True)]
            self.sample = None
        else:
            self.sample = calibrate(model, records, options.field)
        model.output_range, model.input_range = (torch.stack([x.amin(0), x.amax(0)]) for x in ranges)
        if model.integrating:
            model.output_range += model.scale.new_tensor([[-math.inf], [math.inf]])
        self.first = parameters_to_vector(self.weights).detach()
        self.lengths = self._window_lengths()
        self.epochs = options.epochs_for(len(self.lengths))

    def place(self, records: Windows, validation: Windows | None, device: torch.device) -> None:
        """Put the data and the state on the device, after the model has moved there."""
        self.records = records.to(torch.float64, device)
        self.validation = validation and validation.to(torch.float64, device)
        self.spread = self.records.y.std(0)
        self._objective = None
        self.state = State(**{name: _moved(value, device) for name, value in vars(self.state).items()})

    @property
    def weights(self) -> list[torch.nn.Parameter]:
        return self.model.network.weights()

    @property
    def finished(self) -> bool:
        return self.state.member >= self.options.members

    @property
    def progress(self) -> float:
        """The share of the longest possible fit that is behind."""
        stages = self.state.stage + len(self.state.losses) / self.epochs
        return (self.state.member + stages / len(self.lengths)) / self.options.members

    def _window_lengths(self) -> list[int]:
        model, options = self.model, self.options
        if options.approach == "direct" or model.ahead > 1:
            return [model.ahead]
        typical = self.records.typical_length(model.history)
        if options.windows is not None:
            return [min(length, typical) for length in options.windows]
        # A window needs others beside it: half of a single record, or all of one among many.
        longest = min(typical, int(self.records.usable(model.history).sum()) // 2, scoring.LONGEST_RUN)
        powers = [4**i for i in range(7) if 1.5 * 4**i <= longest]
        return [*powers, longest]

    def _groups(self) -> Tensor:
        return self.model.network.groups(self.model.features.sources)

    def _generator(self, *key: int) -> torch.Generator:
        seed = np.random.SeedSequence([self.options.seed, self.state.member, *key]).generate_state(1)[0]
        return torch.Generator().manual_seed(int(seed))

    def _on(self, starts: Tensor) -> Objective:
        """This stage's objective on this process's share of these windows."""
        model, length = self.model, self.lengths[self.state.stage]
        data = self.records, starts[self.rank :: self.processes], length, self.reduce
        direct = self.options.approach == "direct" or (isinstance(model, OneShot) and length == model.ahead)
        objective = Direct(model, *data, field=self.options.field) if direct else Indirect(model, *data)
        if self.state.weight is not None:
            objective.weight = self.state.weight
        return objective

    @functools.cached_property
    def _usable(self) -> int:
        return int(self.records.usable(self.model.history).sum())

    def _starts(self) -> Tensor:
        length = self.lengths[self.state.stage]
        wanted = self._usable if self.options.rows is None else self.options.rows // self.model.outputs
        if self.options.windows is None and length < min(_FIRST_TO_COUNT, self.lengths[-1]):
            wanted //= 3
        rows = max(min(wanted, _OVERLAP * self._usable), 4 * length)
        # Peaks would only bias a linear model, which cannot bend to them.
        peaks = 1.5 * rows < self._usable and self.model.settings["hidden"] != [0]
        draw = self.records.starts_with_peaks if peaks else self.records.starts
        return draw(self.model.history, length, rows, self._generator(1, self.state.stage))

    def _begin_stage(self, optimizer: torch.optim.Optimizer) -> None:
        state, network = self.state, self.model.network
        if state.stage == 0:
            assign(self.weights, self.first)
            if self.sample is not None:
                network.reset(self._generator(0), self.sample)
            state.earlier, samples = math.inf, self._usable * self.model.outputs
            state.precision = evidence.first_precision(network.hidden_weights(), self._groups(), samples)
        optimizer.state.clear()
        optimizer.param_groups[0].update(optimizer.defaults)
        state.weight = None
        objective = self._objective = self._on(self._starts())
        spread = self.spread.repeat(objective.width // len(self.spread))
        state.weight = objective.weight = 1 / balanced(objective.squares().sqrt(), spread)
        state.noise = 0.0

    @torch.no_grad()
    def epoch(self, optimizer: torch.optim.Optimizer, step: Step | None = None) -> dict[str, float]:
        """One step of Levenberg-Marquardt, or one pass of another optimiser over the windows; returns what to log."""
        state = self.state
        if not state.losses:
            self._begin_stage(optimizer)
        objective = self._objective = self._objective or self._on(self._starts())
        if not objective.weight.min() > 0:
            loss = math.inf
        elif self.options.optimizer == "lm":
            loss = self._full_step(objective, step or optimizer.step)
        else:
            loss = self._small_steps(objective, optimizer, step or optimizer.step)
        state.losses.append(loss)
        error = float((objective.squares() / self.spread.repeat(self.model.ahead).square()).mean().sqrt())
        if isinstance(objective, Direct):
            error *= self.model.gain if isinstance(self.model, OneShot) else self.model.dt
        metrics = {"train/error": error, "train/window": objective.length, "train/member": state.member}
        over = len(state.losses) >= self.epochs or not math.isfinite(loss) or self._converged()
        if over or (self.validation is not None and len(state.losses) % _JUDGE_EVERY == 0):
            metrics["train/free_run" if self.validation is None else "validation/free_run"] = self._judge()
            waited = len(state.scores) - 1 - state.scores.index(min(state.scores))
            if over or waited >= self.options.patience:
                self._end_stage(error)
        return metrics

    def _full_step(self, objective: Objective, step: Step) -> float:
        state, regularized = self.state, self.options.regularize
        update = regularized and len(state.losses) % 3 == 0
        loss, curvature, gradient, power = objective.normal(update)
        weights = parameters_to_vector(self.weights)
        assert state.precision is not None
        if update and 0 < loss < math.inf:
            samples = min(objective.rows, self._usable) * objective.width / evidence.correlation_time(power)
            groups, noise = self._groups(), state.noise or loss / samples
            precision, state.noise = evidence.reestimate(
                state.precision, groups, weights, curvature, loss, samples, noise
            )
            # Until the neurons have grown from 0, the data seem to say nothing about them.
            if state.stage or len(state.losses) > _LOOK_BACK:
                state.precision = precision
        penalty = state.noise * state.precision
        curvature.diagonal().add_(penalty)

        def evaluate() -> float:
            return objective.loss() + float(penalty @ parameters_to_vector(self.weights).square())

        share = _LINEAR_DAMPING if len(self.lengths) > 1 else 1.0
        metric = self.model.network.hidden_weights().double().clamp_min(share)
        loss += float(penalty @ weights.square())
        model = LeastSquares(loss, curvature, gradient + penalty * weights, evaluate, metric)
        step(closure=lambda: model)
        return objective.loss()

    def _small_steps(self, objective: Objective, optimizer: torch.optim.Optimizer, step: Step) -> float:
        state, starts = self.state, self._starts()
        order = torch.randperm(len(starts), generator=self._generator(2, state.stage, len(state.losses)), device="cpu")
        if self.options.optimizer == "adam":
            decay = (1 + math.cos(math.pi * len(state.losses) / self.epochs)) / 2
            # A weight acts at every step of a window, so a longer one needs shorter strides.
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * decay / objective.length
        for chosen in order.split(max(self.options.batch_size // objective.length, 4)):
            part = self._on(starts[chosen])
            if not part.rows:
                continue
            if self.options.optimizer == "adam":
                step(closure=part.backward)
            else:
                model = LeastSquares(*part.normal()[:3], part.loss)
                step(closure=lambda model=model: model)
        return objective.loss()

    def _converged(self) -> bool:
        # A lone stage has no later one to get it off a plateau.
        losses, span = self.state.losses, _LOOK_BACK * (1 if len(self.lengths) > 1 else 5)
        if self.options.optimizer != "lm" or len(losses) <= (1 if self.state.stage else 2) * span:
            return False
        recent = losses[-span:]
        return max(recent) - min(recent) <= self.options.tolerance * losses[-1]

    def _score(self, model: NeuralIntegrator) -> float:
        return scoring.score(model, self.validation or self.records, self.spread)

    def _judge(self) -> float:
        state, score = self.state, self._score(self.model)
        state.scores.append(score)
        if len(state.best) == state.member or score < state.best_scores[-1]:
            state.best[state.member :] = [parameters_to_vector(self.weights)]
            state.best_scores[state.member :], state.best_stage = [score], state.stage
        return score

    def _end_stage(self, error: float) -> None:
        state = self.state
        done = state.stage + 1 == len(self.lengths) or not math.isfinite(error)
        if self.options.windows is None and not done and self.lengths[state.stage] >= _FIRST_TO_COUNT:
            own = (
                state.scores[-1] if self.validation is None else scoring.free_run(self.model, self.records, self.spread)
            )
            # Longer windows have nothing more to show, or have twice made things worse.
            settled = own < 1.25 * error and state.best_scores[-1] > 0.9 * state.earlier
            done = settled or state.stage >= max(state.best_stage, 2) + 2
        state.earlier = state.best_scores[-1]
        state.member, state.stage = (state.member + 1, 0) if done else (state.member, state.stage + 1)
        state.losses, state.scores, self._objective = [], [], None

    @torch.no_grad()
    def result(self) -> NeuralIntegrator:
        """The mean of the sound members so far, in the precision that the model came in."""
        state, members = self.state, [parameters_to_vector(self.weights)]
        if state.best:
            complete = max(state.member, 1)
            members = sound(self.model, state.best[:complete], state.best_scores[:complete], self._score)
        if self.finished and not math.isfinite(min(state.best_scores)):
            raise SolverError(
                "The fit diverged: its free run overflows after every stage. Check the data for outliers, or try "
                "more lags, output limits, or the default optimiser."
            )
        model = merged(self.model, members).to(self.dtype).requires_grad_(False)
        model.report = Report(self.records.output_names, self.records.input_names, {}, {}, [])
        return model


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value
