"""The fit of a neural integrator: for each member, windows of growing length, judged by the free run."""

import copy
import math

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from torchznn.core.errors import InputError, SolverError
from torchznn.learning.data.windows import Windows
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.one_step import OneShot
from torchznn.learning.training import evidence, scoring
from torchznn.learning.training.course import Step, Training
from torchznn.learning.training.ensemble import merged, sound
from torchznn.learning.training.epochs import penalized_step, small_steps
from torchznn.learning.training.initialization import balanced, calibrate, require_information, set_ranges
from torchznn.learning.training.objectives import Direct, Indirect, Objective, alone
from torchznn.learning.training.optimizers import assign
from torchznn.learning.training.options import Options
from torchznn.learning.training.rehearsal import firmness, rehearsal
from torchznn.learning.training.schedule import Schedule, State

# The linearisation is exact in the weights that the output is linear in, so short stages damp them less and
# get further. One long stage, as on exact steps of a known plant, ends lower with even damping.
_LINEAR_DAMPING = 0.01
_REHEARSED_ROWS = 3000


class IntegratorTraining(Training):
    """`Schedule` says what comes next, `epochs` takes the steps, and `ensemble` averages the members."""

    model: NeuralIntegrator
    state: State

    def __init__(self, model: NeuralIntegrator, records: Windows, validation: Windows | None, options: Options) -> None:
        super().__init__(records.complete(), validation and validation.complete(), options, model.scale.dtype)
        records.require_fit(model)
        options.require_fit(model)
        if not options.warm_start:
            require_information(self.records, model.history, 2 * (model.features.size + 1))
        for name, data in (("data", self.records), ("validation data", self.validation)):
            if data is not None:
                data.require_fit(model, name)
                if not data.usable(model.history).any():
                    raise InputError(f"The {name} need a gap-free piece of more than {model.history} rows.")
        self.model = model = copy.deepcopy(model).to(records.y.device, torch.float64)
        self.state, self.first = State(), parameters_to_vector(self.weights).detach()
        self.place(records.y.device)
        for weight in self.weights:
            weight.requires_grad_()
        self.rehearsed = rehearsal(model, self.records) if options.warm_start else None
        self.firmness = firmness(model, self.records) if options.warm_start else None
        self.sample = None if options.warm_start else calibrate(model, self.records, options.field)
        set_ranges(model, self.records, options.warm_start)
        if model.integrating:
            model.output_range += model.scale.new_tensor([[-math.inf], [math.inf]])
        self.first = parameters_to_vector(self.weights).detach()
        self.schedule = Schedule(model, self.records, options)

    def place(self, device: torch.device) -> None:
        super().place(device)
        self.first = self.first.to(device)
        self._stage: tuple[Objective, evidence.Prior] | None = None

    @property
    def weights(self) -> list[torch.nn.Parameter]:
        return self.model.network.weights()

    @property
    def finished(self) -> bool:
        return self.state.member >= self.options.members

    @property
    def progress(self) -> float:
        stages = self.state.stage + len(self.state.losses) / self.schedule.epochs
        return (self.state.member + stages / len(self.schedule.lengths)) / self.options.members

    def build_optimizer(self) -> torch.optim.Optimizer:
        return self.options.build(self.weights)

    def _objective(self, starts: Tensor, records: Windows | None = None) -> Objective:
        """This stage's objective on this process's share of these windows, or on all these of other records."""
        model, length = self.model, self.schedule.lengths[self.state.stage]
        if records is None:
            data = self.records, starts[self.rank :: self.processes], length, self.reduce
        else:
            data = records, starts, length, alone
        direct = self.options.approach == "direct" or (isinstance(model, OneShot) and length == model.ahead)
        objective = Direct(model, *data, field=self.options.field) if direct else Indirect(model, *data)
        if self.state.weight is not None:
            objective.weight = self.state.weight
        return objective

    def _prior(self) -> evidence.Prior:
        model = self.model
        if self.rehearsed is None or self.firmness is None or self.options.optimizer != "lm":
            return evidence.Prior(model.network.groups(model.features.sources))
        rehearsed, now = self.rehearsed.to(torch.float64, self.first.device), parameters_to_vector(self.weights)
        starts = rehearsed.starts(model.history, self.schedule.lengths[self.state.stage], _REHEARSED_ROWS)
        assign(self.weights, self.first)
        objective = self._objective(starts, rehearsed)
        objective.weight = objective.weight * self.firmness.to(now).repeat(model.ahead)
        metric = objective.normal()[1]
        assign(self.weights, now)
        return evidence.Anchor(self.first, metric, model.network.hidden_weights())

    def _begin_member(self) -> None:
        state, network = self.state, self.model.network
        assign(self.weights, self.first)
        state.earlier = math.inf
        if self.sample is None:
            state.precision = torch.full_like(self.first, evidence.ANCHOR_PRECISION)
            return
        network.reset(self.schedule.generator(state, 0), self.sample)
        groups, samples = network.groups(self.model.features.sources), self.schedule.usable * self.model.outputs
        state.precision = evidence.first_precision(network.hidden_weights(), groups, samples)

    def _begin_stage(self, optimizer: torch.optim.Optimizer) -> None:
        state = self.state
        if state.stage == 0:
            self._begin_member()
        optimizer.state.clear()
        optimizer.param_groups[0].update(optimizer.defaults)
        state.weight, state.noise = None, 0.0
        objective = self._objective(self.schedule.starts(self.records, state))
        spread = self.spread.repeat(objective.width // len(self.spread))
        state.weight = objective.weight = 1 / balanced(objective.squares().sqrt(), spread)
        self._stage = objective, self._prior()

    @torch.no_grad()
    def epoch(self, optimizer: torch.optim.Optimizer, step: Step | None = None) -> dict[str, float]:
        state = self.state
        if not state.losses:
            self._begin_stage(optimizer)
        self._stage = self._stage or (self._objective(self.schedule.starts(self.records, state)), self._prior())
        objective, prior = self._stage
        if not objective.weight.min() > 0:
            state.losses.append(math.inf)
        else:
            if self.options.optimizer == "lm":
                self._full_step(objective, prior, step or optimizer.step)
            else:
                self._small_steps(optimizer, step or optimizer.step)
            state.losses.append(objective.loss())
        error = float((objective.squares() / self.spread.repeat(self.model.ahead).square()).mean().sqrt())
        if isinstance(objective, Direct):
            error *= self.model.gain if isinstance(self.model, OneShot) else self.model.dt
        metrics = {"train/error": error, "train/window": objective.length, "train/member": state.member}
        if self.validation is not None:
            self._judge()
        if self.schedule.stage_is_over(state):
            if self.validation is None:
                metrics["train/free_run"] = self._judge()
            self.state, self._stage = self.schedule.after_stage(state, error, self._own_free_run), None
        return metrics

    def _full_step(self, objective: Objective, prior: evidence.Prior, step: Step) -> None:
        state, done = self.state, len(self.state.losses)
        assert state.precision is not None
        share = _LINEAR_DAMPING if len(self.schedule.lengths) > 1 else 1.0
        due = self.options.regularize and done % prior.period == 0
        state.precision, state.noise = penalized_step(
            objective,
            step,
            prior,
            state.precision,
            state.noise,
            self.model.network.hidden_weights().double().clamp_min(share),
            distinct_rows=self.schedule.usable if due else None,
            hold_precision=not state.stage and done <= prior.wait,
        )

    def _small_steps(self, optimizer: torch.optim.Optimizer, step: Step) -> None:
        state, schedule = self.state, self.schedule
        starts, length, done = schedule.starts(self.records, state), schedule.lengths[state.stage], len(state.losses)
        order = torch.randperm(len(starts), generator=schedule.generator(state, 2, state.stage, done), device="cpu")
        if self.options.optimizer == "adam":
            decay = (1 + math.cos(math.pi * done / schedule.epochs)) / 2
            # A weight acts at every step of a window, so a longer one needs shorter strides.
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * decay / length
        batches = order.split(max(self.options.batch_size // length, 4))
        small_steps((self._objective(starts[batch]) for batch in batches), step, self.options.optimizer == "ekf")

    def _own_free_run(self) -> float:
        if self.validation is None:
            return self.state.scores[-1]
        return scoring.free_run(self.model, self.records, self.spread)

    def _score(self, model: NeuralIntegrator) -> float:
        return scoring.score(model, self.validation or self.records, self.spread)

    def _judge(self) -> float:
        """Score the weights as they are, and keep them if they are this member's best."""
        state, score = self.state, self._score(self.model)
        state.scores.append(score)
        if len(state.best) == state.member or score < state.best_scores[-1]:
            state.best[state.member :] = [parameters_to_vector(self.weights)]
            state.best_scores[state.member :], state.best_stage = [score], state.stage
        return score

    def best_model(self) -> NeuralIntegrator:
        """The mean of the sound members that are complete, or else the first one's best weights."""
        state, members = self.state, [parameters_to_vector(self.weights)]
        if state.best:
            complete = max(state.member, 1)
            members = sound(self.model, state.best[:complete], state.best_scores[:complete], self._score)
        if self.finished and not math.isfinite(min(state.best_scores)):
            raise SolverError(
                "The fit diverged: its free run overflows after every stage. Check the data for outliers, or try "
                "more lags, output limits, or the default optimiser."
            )
        model = merged(self.model, members).requires_grad_(False)
        model.report = None
        return model
