"""`tz.closed_loop`: a plant under a controller."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchznn.control.predictive.arguments import members, require_inputs, rows, sample
from torchznn.control.predictive.controller import PredictiveController
from torchznn.control.predictive.optimizer.shooting import to_array
from torchznn.control.predictive.results import ControlRun, Plan
from torchznn.core.errors import InputError, SolverError
from torchznn.core.tensors import broadcast_batches
from torchznn.learning.models.stepper import Stepper


class Loop:
    """A closed loop that is run one sample at a time, with the arguments of `closed_loop`."""

    def __init__(
        self,
        plant: Stepper,
        controller: PredictiveController,
        y0: Any,
        reference: Any,
        u_guess: Any = None,
        *,
        u_previous: Any = None,
        disturbance: Any = None,
        noise: Any = None,
    ) -> None:
        _require_match(plant, controller)
        self.controller, ny, nu = controller, plant.outputs, plant.inputs
        start, wanted = sample(y0, "y0", ny), rows(reference, "reference", ny)
        self.steps = steps = len(wanted) - 1
        if not steps:
            raise InputError(f"reference must have shape (T + 1, {ny}), a row for the start and for each of T steps.")
        if controller.started:
            controller.reset()
        series = {
            "reference": wanted,
            "u_guess": None if u_guess is None else _series(u_guess, "u_guess", steps, nu),
            "disturbance": _series(np.zeros(nu) if disturbance is None else disturbance, "disturbance", steps, nu),
            "noise": _series(np.zeros(ny) if noise is None else noise, "noise", steps + 1, ny),
        }
        values = y0, reference, u_guess, u_previous, disturbance, noise
        if u_previous is None:
            previous = controller._first_input(start, series["u_guess"], controller.model.placement(*values))
        else:
            previous = sample(u_previous, "u_previous", nu)
        given = {name: x for name, x in series.items() if x is not None}
        self.batch = batch = broadcast_batches(
            y0=start.shape[:-1], u_previous=previous.shape[:-1], **{name: x.shape[1:-1] for name, x in given.items()}
        )
        self._series = {name: members(x, name, batch) for name, x in given.items()}
        start, previous = (members(x[None], "y0", batch)[:, 0] for x in (start, previous))
        self._dynamics, self._history = controller._begin(plant, start, previous, batch, plant.placement(*values))
        self._y, self._u = [start], [previous]
        self._planned: ndarray | None = None
        self._notes: list[tuple[Any, ...]] = []

    def _tensor(self, array: ndarray) -> Tensor:
        """An array (B, n, ...) as a tensor (n, *batch, ...)."""
        shaped = array.swapaxes(0, 1).reshape(array.shape[1], *self.batch, *array.shape[2:])
        return torch.from_numpy(shaped.copy()).to(self._dynamics.device, self._dynamics.dtype)

    def advance(self) -> Plan:
        """Measure, plan, and apply the plan's first input for one sample."""
        k, d, series = len(self._notes), self._dynamics, self._series
        ahead = slice(k + 1, k + 1 + self.controller.horizon)
        measured = self._tensor(self._y[-1][:, None] + series["noise"][:, k : k + 1])[0]
        reference, previous = self._tensor(series["reference"][:, ahead]), self._tensor(self._u[-1][:, None])[0]
        guess = self._tensor(self._guess(k, len(reference))) if "u_guess" in series else None
        began = time.perf_counter()
        plan = self.controller.step(measured, reference, previous, guess=guess)
        seconds = time.perf_counter() - began
        self._planned = members(to_array(plan.u), "u", self.batch)
        u = self._planned[:, 0].copy()
        row = np.concatenate([u + series["disturbance"][:, k], self._y[-1]], 1)
        path = np.concatenate([self._history, row[:, None]], 1)
        with np.errstate(all="ignore"):
            d.roll_out(path, np.arange(len(path)), np.zeros(1))
        y = path[:, -1, d.nu :] = d.clamp(path[:, -1, d.nu :])
        if not np.isfinite(y).all():
            now = k * d.model.dt
            raise SolverError(
                f"The plant overflows, or meets a pole, after t = {now:.6g}: the controller has lost it. "
                "Try a longer horizon, wider bounds or a better model.",
                now,
                self.result() if k else None,
            )
        self._history = path[:, 1:]
        self._y.append(y)
        self._u.append(u)
        self._notes.append((to_array(plan.cost), plan.converged, plan.iterations, seconds))
        return plan

    def _guess(self, k: int, length: int) -> ndarray:
        """The last plan moved on by a sample, and continued by the move that `u_guess` makes there."""
        guess = self._series["u_guess"]
        if self._planned is None:
            return guess[:, :length]
        end = k + length - 1
        following = self._planned[:, -1] + guess[:, end] - guess[:, end - 1]
        return np.concatenate([self._planned[:, 1:], following[:, None]], 1)[:, :length]

    def _errors(self, y: ndarray, reference: ndarray) -> ndarray:
        return np.hypot.reduce((y - reference)[..., self.controller.objective.tracked], -1, initial=0.0)

    @property
    def progress(self) -> float:
        return len(self._notes) / self.steps

    @property
    def error(self) -> float:
        """The present tracking error of the worst member."""
        return float(self._errors(self._y[-1], self._series["reference"][:, len(self._notes)]).max())

    def result(self) -> ControlRun:
        """The run so far."""
        y, u = np.stack(self._y, 1), np.stack(self._u[1:], 1)
        reference, device = self._series["reference"][:, : y.shape[1]], self._dynamics.device
        cost, converged, iterations, seconds = zip(*self._notes, strict=True)
        return ControlRun(
            t=self._dynamics.model.dt * torch.arange(y.shape[1], dtype=torch.float64, device=device),
            y=self._tensor(y),
            u=self._tensor(u),
            reference=self._tensor(reference),
            error=self._tensor(self._errors(y, reference)),
            cost=self._tensor(np.stack(cost).reshape(len(cost), -1).T),
            converged=torch.stack([torch.as_tensor(x, device=device) for x in converged]),
            iterations=torch.stack([torch.as_tensor(x, device=device) for x in iterations]),
            seconds=torch.tensor(seconds, dtype=torch.float64, device=device),
        )


def closed_loop(
    plant: Stepper,
    controller: PredictiveController,
    y0: Any,
    reference: Any,
    u_guess: Any = None,
    *,
    u_previous: Any = None,
    disturbance: Any = None,
    noise: Any = None,
    progress: Callable[[float], None] | None = None,
) -> ControlRun:
    """Run y[k+1] = plant(y[k], u[k] + disturbance[k]), where the controller plans u[k] from y[k] + noise[k].

    The horizon shrinks as the reference comes to its end. A history that the controller has just been `reset` with
    holds for the plant too; otherwise both start afresh, from a steady state at `y0`.

    Args:
        plant: a `Plant` or a learned model, with the sizes and the dt of the controller's model.
        controller: a `PredictiveController`.
        y0: the start, (*batch, ny).
        reference: the wanted outputs from the start on, (T + 1, *batch, ny).
        u_guess: inputs (T, *batch, nu) that seed the plans. Its first row is the default `u_previous`.
        u_previous: the input before the start, (*batch, nu); by default as for `PredictiveController.step`.
        disturbance: what is added to the plant's inputs unknown to the controller, (nu,) or (T, *batch, nu).
        noise: what is added to the measurements, (ny,) or (T + 1, *batch, ny).
        progress: called with the share of the run that is done.

    Raises:
        SolverError: if the plant overflows, with the run so far as its `partial`.

    >>> plant = tz.Plant(lambda y, u: u - y, outputs=1, inputs=1, dt=0.2)
    >>> mpc = tz.PredictiveController(plant, horizon=10, bounds=(0, 2))
    >>> run = tz.closed_loop(plant, mpc, [0.0], torch.ones(21, 1))
    >>> run.y.shape, bool(run.error[-1] < 1e-3), bool(run.converged.all())
    (torch.Size([21, 1]), True, True)
    """
    loop = Loop(plant, controller, y0, reference, u_guess, u_previous=u_previous, disturbance=disturbance, noise=noise)
    for _ in range(loop.steps):
        loop.advance()
        if progress:
            progress(loop.progress)
    return loop.result()


def _require_match(plant: Stepper, controller: PredictiveController) -> None:
    require_inputs(plant, "plant")
    if not isinstance(controller, PredictiveController):
        raise InputError(f"The controller must be a tz.PredictiveController; got {controller!r:.80}.")
    model = controller.model
    if (plant.outputs, plant.inputs) != (model.outputs, model.inputs):
        raise InputError(
            f"The plant has {plant.outputs} outputs and {plant.inputs} inputs, and the controller's model has "
            f"{model.outputs} and {model.inputs}."
        )
    if not math.isclose(plant.dt, model.dt, rel_tol=1e-6):
        raise InputError(
            f"The plant's dt is {plant.dt:g}, and the controller's model steps by dt = {model.dt:g}. "
            "Sample the plant at the model's dt, or train the model at the plant's."
        )


def _series(value: Any, name: str, length: int, width: int) -> ndarray:
    """Rows (length, ..., width), from as many or from one that holds throughout."""
    values = rows(value, name, width)
    if len(values) not in (1, length):
        raise InputError(f"{name} must have {length} rows to match the reference, or one; got {len(values)}.")
    return np.broadcast_to(values, (length, *values.shape[1:]))
