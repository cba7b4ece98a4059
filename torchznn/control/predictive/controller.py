"""`tz.PredictiveController`: measurements in, a plan out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torchznn.control.predictive.arguments import members, numbers, require_inputs, rows, sample
from torchznn.control.predictive.observer import Observer
from torchznn.control.predictive.optimizer.cost import Objective
from torchznn.control.predictive.optimizer.horizon import Horizon
from torchznn.control.predictive.optimizer.iteration import Optimizer, Status
from torchznn.control.predictive.optimizer.sensitivities import sensitivities
from torchznn.control.predictive.optimizer.shooting import Dynamics, dynamics_of
from torchznn.control.predictive.results import Plan
from torchznn.control.predictive.steady_state import Placement, acts_at_once, idle_input
from torchznn.control.predictive.training_range import RangeWatch
from torchznn.core.errors import InputError
from torchznn.core.tensors import broadcast_batches, count, positive
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.stepper import Stepper

MAX_HORIZON = 100_000
_VERDICTS = [status.name.lower().replace("_", " ") for status in Status]


@dataclass
class _Session:
    """What is carried from one step to the next."""

    observer: Observer
    watch: RangeWatch
    optimizer: Optimizer | None = None
    #: The last plan's rows (B, H, nu + ny).
    plan: ndarray | None = None
    #: Whether the last reference was one trajectory for all, which may shrink to as many rows as there are plants.
    shared: bool = False

    @property
    def applied(self) -> ndarray:
        """The last plan's first input, (*batch, nu)."""
        dynamics, plan = self.observer.dynamics, self.observer.history if self.plan is None else self.plan
        return plan[:, 0, : dynamics.nu].reshape(*dynamics.batch, -1)


class PredictiveController(nn.Module):
    """Receding-horizon control. Each `step` minimises, over the next `horizon` inputs,

        J = ½ Σ (reference − y)ᵀ·output_weight·(reference − y) + ½ Σ Δuᵀ·move_weight·Δu

    by damped Kalman-style steps, under which J never rises. The minimum is a local one. The model is evaluated on
    its own device and the optimiser runs on the CPU in float64; plans carry no gradients.

    Args:
        model: a learned model or a `Plant`. After changing its weights or its device, call `reset`.
        horizon: the number of samples that a plan covers.
        output_weight: a number, one for each output, or a matrix (ny, ny). Zeros are allowed.
        move_weight: the same for the moves Δu[j] = u[j] − u[j−1].
        terminal_weight: what takes the place of `output_weight` at the last sample of a plan.
        bounds: hard limits (low, high) on the inputs; each a number, one for each input, or None.
        rate_bounds: hard limits (down, up) on the moves, in input units a sample, with down ≤ 0 ≤ up.
        output_bounds: soft limits (low, high) on the outputs; J gains ½·violation_weight·excess² at each sample.
        violation_weight: a number or one for each output; 1,000 times the output's weight by default.
        adaptation: how fast a steady error of the model is learned and removed, from 0 (never) to 1.
        feedthrough: for a model that sees u[k], whether the plant's y[k] is measured after u[k] has acted. By
            default this is read from the model's weight on u[k].
        curvature: whether steps use the model's second derivatives in its input, where it has one input lag.
        tolerance: a plan has converged when a further step promises less than this share of J.
        max_iterations: the most trial steps for one plan.

    >>> plant = tz.Plant(lambda y, u: u - y, outputs=1, inputs=1, dt=0.2)
    >>> mpc = tz.PredictiveController(plant, horizon=10, move_weight=0.01, bounds=(0, 2))
    >>> plan = mpc.step([0.0], [1.0], u_previous=[0.0])
    >>> plan.converged, plan.u.shape, plan.u[0].item(), round(plan.y[-1].item(), 2)
    (True, torch.Size([10, 1]), 2.0, 1.0)
    """

    def __init__(
        self,
        model: Stepper,
        horizon: int,
        output_weight: Any = 1.0,
        move_weight: Any = 0.01,
        *,
        terminal_weight: Any = None,
        bounds: Any = None,
        rate_bounds: Any = None,
        output_bounds: Any = None,
        violation_weight: Any = None,
        adaptation: float = 0.2,
        feedthrough: bool | None = None,
        curvature: bool = True,
        tolerance: float = 1e-4,
        max_iterations: int = 100,
    ) -> None:
        super().__init__()
        require_inputs(model, "model")
        self.model, self.horizon = model, count(horizon, "horizon")
        if self.horizon > MAX_HORIZON:
            raise InputError(f"horizon may be at most {MAX_HORIZON:,} samples; got {self.horizon:,}.")
        if isinstance(model, NeuralIntegrator):
            delay = max(model.settings["delay"])
            if self.horizon <= delay - model.feedthrough:
                raise InputError(
                    f"The model has a dead time of {delay} samples, so within a horizon of {self.horizon} an input "
                    "has no effect. Choose a horizon that covers the dead time and most of the response."
                )
        weights = output_weight, move_weight, terminal_weight
        self.objective = Objective(
            model.inputs, model.outputs, *weights, bounds, rate_bounds, output_bounds, violation_weight
        )
        self.adaptation, self.tolerance = (
            positive(adaptation, "adaptation", zero=True),
            positive(tolerance, "tolerance"),
        )
        if self.adaptation > 1:
            raise InputError(f"adaptation must lie between 0 and 1; got {adaptation}.")
        self.feedthrough, self.curvature = feedthrough, bool(curvature)
        self.max_iterations = count(max_iterations, "max_iterations", 0)
        self.reset()

    def extra_repr(self) -> str:
        return f"horizon={self.horizon}"

    def reset(self, y_past: Any = None, u_past: Any = None) -> None:
        """Forget the last plan and what was learned of the model's error, and set the history of a lagged model.

        Args:
            y_past: the rows (n, *batch, ny) of the log before the measurement that the next `step` gets.
            u_past: the same rows (n, *batch, nu) of the inputs. Before the rows given, a steady state is assumed.
        """
        given = (y_past, "y_past", self.model.outputs), (u_past, "u_past", self.model.inputs)
        self.past = tuple(None if x is None else rows(x, name, width) for x, name, width in given)
        self._session: _Session | None = None

    @property
    def started(self) -> bool:
        """Whether it has made a step since the last `reset`."""
        return self._session is not None

    def step(
        self, y: Any, reference: Any, u_previous: Any = None, *, guess: Any = None, max_iterations: int | None = None
    ) -> Plan:
        """Plan from a new measurement. Call it once a sample, and apply `plan.u[0]`.

        Args:
            y: the measured outputs, (*batch, ny).
            reference: the wanted outputs from the next sample on, (n, *batch, ny) with n ≤ horizon; the plan
                covers n samples. A set point (ny,) holds over the whole horizon.
            u_previous: the input last applied, (*batch, nu). By default it is the first of the last plan or, at the
                start, the last of `u_past` or the first of `guess`. Without these it is the allowed value nearest
                to 0; for a model with lags or a training range without 0, the input that holds it at rest at `y`.
            guess: inputs (n, *batch, nu) to start from, in place of the last plan. A short guess is held.
            max_iterations: a cap for this step alone.
        """
        model, session = self.model, self._session
        limit = self.max_iterations if max_iterations is None else count(max_iterations, "max_iterations", 0)
        measured = sample(y, "y", model.outputs)
        wanted, shared = self._reference(reference, measured.shape)
        previous = None if u_previous is None else sample(u_previous, "u_previous", model.inputs)
        inputs = None if guess is None else rows(guess, "guess", model.inputs)
        if session is None:
            where = model.placement(y, reference, u_previous, guess)
            previous = self._first_input(measured, inputs, where) if previous is None else previous
            shapes = {"y": measured.shape[:-1], "u_previous": previous.shape[:-1]}
            series = {"reference": wanted, "guess": inputs, "y_past": self.past[0], "u_past": self.past[1]}
            batch = broadcast_batches(**shapes, **{name: x.shape[1:-1] for name, x in series.items() if x is not None})
        else:
            batch = session.observer.dynamics.batch
            previous = session.applied if previous is None else previous
        measured, wanted = members(measured[None], "y", batch)[:, 0], members(wanted, "reference", batch)
        inputs = None if inputs is None else members(inputs, "guess", batch)
        previous = members(previous[None], "u_previous", batch)[:, 0]
        self.objective.require_reachable(previous)
        with np.errstate(all="ignore"):
            if session is None:
                observer = Observer(*self._begin(model, measured, previous, batch, where), self.adaptation)
                session = self._session = _Session(observer, RangeWatch(model))
            else:
                session.observer.update(previous, measured)
            session.shared = shared
            return self._plan(session, wanted, inputs, limit, y)

    def _first_input(self, y: ndarray, guess: ndarray | None, where: Placement) -> ndarray:
        """The input (..., nu) that is taken to have been applied before the first step, when none is given."""
        if self.past[1] is not None:
            return self.past[1][-1]
        bounds = self.objective.inputs
        return idle_input(self.model, y, bounds, where) if guess is None else np.clip(guess[0], *bounds)

    def _begin(
        self, model: Stepper, y: ndarray, previous: ndarray, batch: tuple[int, ...], where: Placement
    ) -> tuple[Dynamics, ndarray]:
        """The evaluator of a model or a plant, and its history up to the measurement y (B, ny), from `past`."""
        at_once = acts_at_once(model, y, previous, where) if self.feedthrough is None else self.feedthrough
        dynamics = dynamics_of(model, at_once, batch, *where)
        y_past, u_past = (None if x is None else members(x, "the history", batch) for x in self.past)
        if u_past is not None and not (at_once and model.feedthrough):
            # The log's last input is the one that led to y, and `previous` stands for it.
            u_past = u_past[:, :-1]
        columns = []
        for past, newest in ((u_past, previous[:, None]), (y_past, y[:, None])):
            known = newest if past is None else np.concatenate([past, newest], 1)
            columns.append(known[:, np.maximum(np.arange(-dynamics.past, 0) + known.shape[1], 0)])
        return dynamics, np.concatenate(columns, 2)

    def _reference(self, reference: Any, shape: tuple[int, ...]) -> tuple[ndarray, bool]:
        """Its rows, and whether they were given as one trajectory for all."""
        ny, wanted = self.model.outputs, numbers(reference, "reference")
        if wanted.ndim < 2 and wanted.size == ny:
            return np.repeat(wanted.reshape(1, ny), self.horizon, 0), False
        if wanted.ndim < 2 or wanted.shape[-1] != ny or not wanted.size:
            wanted = rows(wanted, "reference", ny)
        per_member = "For a set point for each plant, give reference.expand(horizon, *reference.shape)"
        if len(wanted) > self.horizon:
            raise InputError(
                f"reference has {len(wanted)} rows, and the horizon is {self.horizon}; give the rows for the next "
                f"samples only. {per_member}."
            )
        if wanted.shape == shape and len(wanted) > 1 and not (self._session and self._session.shared):
            raise InputError(
                f"reference and y both have shape {shape}, so the rows of reference could be samples or plants. "
                f"{per_member}; for one trajectory for all, reference[:, None]."
            )
        return wanted, wanted.ndim == 2

    def _plan(self, session: _Session, wanted: ndarray, guess: ndarray | None, limit: int, like: Any) -> Plan:
        observer, (size, horizon, _) = session.observer, wanted.shape
        d, history = observer.dynamics, observer.history
        ahead = history[:, -1:] if session.plan is None else session.plan
        path = np.concatenate([history, ahead.take(np.arange(1, horizon + 1), 1, mode="clip")], 1)
        if guess is not None:
            path[:, d.past :, : d.nu] = guess.take(np.arange(horizon), 1, mode="clip")
        target = np.zeros((size, horizon, d.stage + d.nu))
        target[..., d.nu : d.stage] = wanted
        last = session.optimizer
        layout = last.stages if last and last.stages.horizon == horizon else Horizon(d, self.objective, horizon)
        arguments = observer.members, target.reshape(size, -1), observer.offset, self.tolerance, self.curvature
        warm = session.plan is not None and guess is None
        session.optimizer = optimizer = Optimizer(layout, *arguments)
        if last and warm:
            optimizer.follow(last)
        path, cost, status, trials = optimizer.run(path, limit, warm)
        worst = int(status.max()) if np.count_nonzero(status) else 0
        session.plan = stages = path[:, d.past :]
        outputs = d.clamp(stages[..., d.nu :])
        session.watch.check(
            stages[:, 0] if d.limits is None else np.concatenate([stages[:, 0, : d.nu], outputs[:, 0]], 1)
        )
        if worst == Status.OVERFLOW:
            session.plan = np.where(np.isfinite(stages), stages, history[:, -1:])
        dtype, device = (
            (like.dtype, like.device) if isinstance(like, Tensor) and like.is_floating_point() else (d.dtype, d.device)
        )
        u, y = (x.swapaxes(0, 1).reshape(horizon, *d.batch, -1).copy() for x in (stages[..., : d.nu], outputs))
        results = [torch.from_numpy(x) for x in (u, y, cost.reshape(d.batch))]
        if dtype is not torch.float64 or device.type != "cpu":
            results = [x.to(device, dtype) for x in results]
        inputs, predicted, costs = results
        verdict = _VERDICTS[worst]
        if not d.batch:
            return Plan(inputs, predicted, costs, not status[0], int(trials[0]), verdict)
        converged, iterations = (torch.from_numpy(x.reshape(d.batch)).to(device) for x in (status == 0, trials))
        return Plan(inputs, predicted, costs, converged, iterations, verdict)

    def sensitivities(self, y: Any, u: Any) -> Tensor:
        """∂y[i]/∂u[j], (n, ny, n, nu), along the model's response to n inputs.

        It takes the history that `reset` was given, and changes nothing.

        Args:
            y: the measured outputs, (ny,).
            u: the inputs, from the first that has not been applied yet.
        """
        model, inputs = self.model, rows(u, "u", self.model.inputs)
        start, where = sample(y, "y", model.outputs), model.placement(y, u)
        measured, previous = (members(x[None], "y", ())[:, 0] for x in (start, self._first_input(start, inputs, where)))
        d, history = self._begin(model, measured, previous, (), where)
        path = np.concatenate([history, np.pad(members(inputs, "u", ()), [(0, 0), (0, 0), (0, d.ny)])], 1)
        d.roll_out(path, np.arange(1), np.zeros(1))
        slopes = sensitivities(d, d.linearize(path, np.arange(1))[1])[0, d.past :, d.nu :]
        return torch.from_numpy(slopes.reshape(len(inputs), d.ny, *inputs.shape)).to(d.device, d.dtype)
