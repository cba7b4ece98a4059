"""Driving the methods so that they cannot fail silently."""

import bisect
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import InputError, SolverError
from torchznn.core.ode import step_control
from torchznn.core.ode.adapter import WHOLE_RUN_METHODS, TorchdiffeqStepper, first_step, is_adaptive
from torchznn.core.ode.dopri5 import Dopri5
from torchznn.core.ode.failures import Failures, indices
from torchznn.core.ode.fixed_step import integrate_fixed
from torchznn.core.ode.flow import Flow, Segment, Settings, Step, segments
from torchznn.core.ode.radau import Radau
from torchznn.core.ode.step_control import Pace, member_errors, to_blame
from torchznn.core.ode.stepper import Accuracy, Evaluator, Stepper, Trial
from torchznn.core.tensors import Rows

STIFF_METHOD = "radau"
_STEPPERS: dict[str, type[Stepper]] = {"dopri5": Dopri5, STIFF_METHOD: Radau}
# The relative tolerance in a transient that is forgotten before the next output.
_ROUGH = 1e-3
# A step is stretched by this factor rather than leave a sliver before the time that it must land on.
_STRETCH = 1.001
# The place of a pole is known only to this many relative tolerances, so an output that close may lie beyond it.
_POLE_BLUR = 100
# Every so many steps, a run is stiff if step × fastest rate exceeds the second number and so many steps remain.
_STIFF_EVERY = 8
_STIFF_PRODUCT = 0.5
_STIFF_REMAINING = 1000
_STIFF_CHECKS = 3
# A step across a switch of the state is this many resolutions of time long.
_SWITCH_STEP = 8
# A smooth solution has fewer of its steps rejected than this share.
_CHATTER = 0.2
# Steps below this share of the time are those of a solution that has run into a pole.
_ROUNDING_OF_TIME = 1e-14

_SINGULAR = "The system has a pole there, or a coefficient or an activation overflows or is not finite."


def integrate(
    flow: Flow, y0: Tensor, t: Tensor, settings: Settings, failures: Failures | None = None
) -> tuple[Tensor, dict[str, Any]]:
    """The states (T, ...) at the float64 times `t`, and statistics.

    It never evaluates outside `t`, starts afresh at each breakpoint, and controls the error of each member
    of a batch. A `SolverError` carries the states at the times reached as its `partial`. With `failures`, a member
    that fails is entered there and stands still while the others go on, until none is left.
    """
    if failures is not None:
        flow.freeze(failures.mask, y0.device)
    method = "dopri5" if settings.method == "auto" else settings.method
    if method not in WHOLE_RUN_METHODS and not is_adaptive(method):
        return integrate_fixed(flow, y0, t, settings, failures)
    if settings.step_size is not None:
        raise InputError(
            f"step_size is for fixed-step methods such as rk4; method '{settings.method}' chooses its own steps. "
            "Use max_step to bound them."
        )
    if method in WHOLE_RUN_METHODS:
        return _whole_run(flow, y0, t, settings, failures)
    run = _Run(flow, y0, t, settings, method, failures)
    try:
        for whole in segments(run.times[0], run.times[-1], settings.breakpoints) if len(t) > 1 else ():
            segment: Segment | None = whole
            while segment is not None:
                segment = run.cross(segment)
    except SolverError as error:
        trusted = bisect.bisect_left(run.times, run.now - run.blur)
        error.partial = run.rows.result()[: max(trusted, 1)]
        raise
    stats = {
        "method": run.method,
        "evaluations": run.evaluator.evaluations,
        "steps": run.steps,
        "rejected": run.rejected,
    }
    return run.rows.result(), stats


def _whole_run(
    flow: Flow, y0: Tensor, t: Tensor, settings: Settings, failures: Failures | None
) -> tuple[Tensor, dict[str, Any]]:
    evaluator = Evaluator(flow, y0)

    def field(time: Tensor, y: Tensor) -> Tensor:
        return evaluator.rate(flow.frames(time[None])[0], y)

    stats: dict[str, Any] = {}
    options = {"flow": flow, "settings": settings, "failures": failures, "stats": stats}
    atol = settings.atol if flow.units is None else settings.atol * float(flow.units.min())
    try:
        states = WHOLE_RUN_METHODS[settings.method](field, y0, t, settings.rtol, atol, options)
    except SolverError as error:
        error.partial = y0[None] if error.partial is None else error.partial
        raise
    return states, {"method": settings.method, "evaluations": evaluator.evaluations, **stats}


class _Run:
    """One adaptive integration. A stepper takes the steps; this decides where they must land and when to stop.

    Its clock starts at 0 in each segment, which keeps short steps exact at late times. `carry` is what rounding
    has left out of the clock, so that steps may be shorter even than its resolution.
    """

    def __init__(
        self, flow: Flow, y0: Tensor, t: Tensor, settings: Settings, method: str, failures: Failures | None
    ) -> None:
        self.flow = flow
        self.t = t
        self.times: list[float] = t.tolist()
        self.settings = settings
        self.failures = failures
        self.now = self.times[0]
        self.clock = self.carry = 0.0
        self.y = self.slope = y0
        self.dt = math.nan
        self.max_step = min(settings.max_step, (self.times[-1] - self.now) / max(settings.least_steps, 1))
        self.rows = Rows(len(t))
        self.rows.add(y0[None])
        self.steps = self.rejected = 0
        self.pace = Pace(settings.max_steps, self.now, self.times[-1], settings.horizon)
        self.evaluator = Evaluator(flow, y0)
        atol = settings.atol if flow.units is None else settings.atol * flow.units
        self.accuracy = Accuracy(settings.rtol, atol, self._norm)
        self._use(method)
        self._error = torch.zeros_like(y0)
        self._stiff_checks = 0
        self._looked_until = -math.inf
        self._rest: Segment | None = None

    @property
    def blur(self) -> float:
        return _POLE_BLUR * self.settings.rtol * (self.now - self.times[0])

    def _norm(self, x: Tensor) -> Tensor:
        norm = self.flow.norm(x)
        return norm if self.flow.slack == 1 else norm / self.flow.slack

    def _use(self, method: str) -> None:
        self.method = method
        if method in _STEPPERS:
            self.stepper = _STEPPERS[method](self.evaluator, self.accuracy)
        else:
            self.stepper = TorchdiffeqStepper(method, self.evaluator, self.accuracy)
        # A step that passed over a pole could have a small error by luck.
        landings = {*self.settings.narrow, *self.settings.poles}
        self.landings = sorted(landings if self.stepper.dense else landings.union(self.times))

    def cross(self, segment: Segment) -> Segment | None:
        """Go to the segment's end, or to a jump that turns up on the way. Then the rest of it is returned."""
        self.evaluator.segment = segment
        self.clock = self.carry = 0.0
        self._rest = None
        self.flow.restart(segment.first, self.y)
        self._start()
        while self.now < self.evaluator.segment.stop:
            dt = min(self.dt, self.max_step, self.flow.max_step)
            if dt < step_control.resolution(self.clock, self.now) and self._blocked(dt):
                continue
            self._step(dt)
            if self.now < self.times[-1]:
                self._check_pace()
                self._check_stiffness(dt)
        return self._rest

    def _start(self, keep_step: bool = True) -> None:
        """Take the slope afresh, as is needed at the start and wherever the field has changed."""
        self.stepper.forget()
        self.slope = self.evaluator.rate(self.evaluator.frame(self.clock), self.y)
        if not self.slope.isfinite().all():
            errors = member_errors(self.flow, 0 * self.slope)
            self._fail(errors > 0, f"the rate of change is not finite. {_SINGULAR}", errors)
        elif not (keep_step and self.dt > 0):
            self.dt = first_step(self.stepper, self.y, self.slope, self.clock)
            self.dt = self.dt if self.dt > 0 else 1e-6 * self.max_step

    def _step(self, dt: float, switching: bool = False) -> None:
        segment = self.evaluator.segment
        following = bisect.bisect_right(self.landings, self.now)
        target = min([segment.stop, *self.landings[following : following + 1]])
        remaining = target - segment.start - self.clock - self.carry
        lands = _STRETCH * dt >= remaining
        dt = max(remaining, math.ulp(self.clock) / 2, 1e-300) if lands else dt
        self._loosen(dt)
        if switching:
            trial = step_control.across_switch(self.evaluator, self.accuracy, self.y, self.slope, self.clock, dt)
            if not trial.passed:
                return
            self.stepper.forget()
        else:
            trial = self.stepper.attempt(self.y, self.slope, self.clock, dt)
        self._error = trial.error
        end = (
            target
            if lands
            else min(segment.start + (self.clock + (self.carry + dt)), math.nextafter(target, -math.inf))
        )
        step = Step(self.now, end, trial.y, trial.coefficients, trial.error)
        passed = trial.passed and self.flow.approve(step) and self._accept(step, trial, dt)
        if passed:
            # A step that was cut short says nothing against the one that was proposed.
            self.dt = max(trial.next_dt, self.dt) if lands and trial.next_dt >= dt else trial.next_dt
        else:
            self.rejected += 1
            self.dt = self.dt if trial.passed else trial.next_dt
        # Any number of jumps and pulses is allowed, so the steps that land on them are free.
        if not (passed and lands):
            self.pace.count(self.now, self.evaluator.work, passed)

    def _loosen(self, dt: float) -> None:
        """Cross the start of a transient roughly if the system forgets it before the next output."""
        segment, transient = self.evaluator.segment, self.flow.transient
        first_output = min(self.times[self.rows.filled], segment.stop) - segment.start
        unseen = self.clock + dt < min(first_output - transient, 2 * transient)
        self.flow.slack = max(1.0, _ROUGH / max(self.settings.rtol, 1e-12)) if unseen else 1.0

    def _accept(self, step: Step, trial: Trial, dt: float) -> bool:
        try:
            changed = self.flow.accept(step)
        except SolverError as error:
            if error.members is None or self.failures is None:
                self.now = step.end
                raise
            self._drop(self.failures.mask_of(error.members), error)
            return False
        self._record(step, dt)
        total = self.clock + (self.carry + dt)
        self.carry += dt - (total - self.clock)
        self.clock, self.now = total, step.end
        self.y, self.slope = trial.y, trial.slope
        self.steps += 1
        if changed:
            self.slope = self.evaluator.rate(self.evaluator.frame(self.clock), self.y)
        if self.settings.progress:
            self.settings.progress((self.now - self.times[0]) / (self.times[-1] - self.times[0]))
        return True

    def _record(self, step: Step, dt: float) -> None:
        done = self.rows.filled
        for rows in _blocks(done, bisect.bisect_right(self.times, step.end, done), self.y.numel()):
            x = (self.t[rows] - self.evaluator.segment.start - self.clock) / dt
            x = x.clamp(0, 1).to(self.y.real.dtype).view(-1, *[1] * self.y.ndim)
            values = step.coefficients[-1]
            for coefficient in step.coefficients[-2::-1]:
                values = torch.addcmul(coefficient, values, x)
            self.rows.add(values)

    def _blocked(self, dt: float) -> bool:
        """Deal with a step near the resolution of time. True if it is not to be taken as it is."""
        cause = f"the step has shrunk to nothing. {_SINGULAR}"
        if step_control.vanishes(dt, self.clock):
            errors = member_errors(self.flow, self._error)
            self._fail(to_blame(errors), cause, errors)
            return True
        if self.now <= self._looked_until or not self.clock:
            return False
        reach = step_control.resolution(self.clock, self.now)
        obstacle = step_control.look_ahead(self.evaluator, self.accuracy, self.y, self.now, reach)
        if obstacle.poles.any():
            self._fail(obstacle.poles, cause, member_errors(self.flow, self._error))
            return True
        self._looked_until = obstacle.until
        if obstacle.jump is None:
            self._step(_SWITCH_STEP * reach, switching=True)
            return True
        segment = self.evaluator.segment
        if obstacle.jump < segment.stop and self._rest is None:
            self._rest = dataclasses.replace(segment, start=obstacle.jump, first=obstacle.jump)
        self.evaluator.segment = dataclasses.replace(segment, stop=obstacle.jump, last=obstacle.before_jump)
        self.dt = self.max_step
        return True

    def _check_pace(self) -> None:
        """Stop the slow members when the budget is spent, or as soon as a steady crawl shows that it will be."""
        pace = self.pace
        if pace.in_doubt:
            pace.errors = np.maximum(pace.errors, np.minimum(member_errors(self.flow, self._error), 1.0))
        budget = pace.budget + self.settings.steps_before
        if pace.spent >= pace.budget:
            cause = f"the budget of {budget:,} steps is spent"
        elif pace.hopeless:
            cause = f"steps of {pace.step:.1e} cannot reach the end within {budget:,} steps"
        elif pace.chatters:
            cause = f"every other step fails, and at {pace.step:.1e} a step the run would take much of max_steps"
        else:
            return
        errors = np.broadcast_to(pace.errors, self.y.shape[: self.flow.batch_dims])
        self._fail(to_blame(errors), f"{cause}. {self._why_slow()}", errors)

    def _why_slow(self) -> str:
        if self.dt >= (longest := min(self.max_step, self.flow.max_step)) and self.pace.rejections <= _CHATTER:
            return f"Steps are held to {longest:.1e} by max_step or by the spacing of samples. Raise max_steps."
        if self.pace.step < _ROUNDING_OF_TIME * abs(self.now):
            return "The steps are as short as the rounding of the time, so the system has a pole there."
        if self.pace.rejections > _CHATTER and self._stiff_checks < _STIFF_CHECKS:
            return (
                "The field chatters or is noisy there, as one does that switches with the sign of the state. "
                "Smooth the switch, as tanh(x / 1e-3) smooths sign(x), or loosen rtol and atol."
            )
        if self._stiff_checks >= _STIFF_CHECKS and self.settings.method == "auto":
            return (
                f"The system is stiff there, and too large for method='auto' to form its Jacobian. Raise max_steps, "
                f"or ask for method='{STIFF_METHOD}' if that matrix fits in memory."
            )
        if self._stiff_checks >= _STIFF_CHECKS:
            return f"The system is stiff there. Use method='{STIFF_METHOD}' or 'auto'."
        stiff = "" if self.method in _STEPPERS else f" If it is stiff, use method='{STIFF_METHOD}'."
        return f"The solution changes very fast there, or nears a pole. Loosen rtol or raise max_steps.{stiff}"

    def _check_stiffness(self, dt: float) -> None:
        if (self.steps + self.rejected) % _STIFF_EVERY or self.method == STIFF_METHOD:
            return
        far = self.times[-1] - self.now > _STIFF_REMAINING * dt
        stiff = far and dt * self.stepper.fastest_rate() > _STIFF_PRODUCT
        self._stiff_checks = self._stiff_checks + 1 if stiff else 0
        if self._stiff_checks >= _STIFF_CHECKS and self.settings.method == "auto" and self.flow.can_linearize(self.y):
            self._stiff_checks = 0
            self._use(STIFF_METHOD)
            self._start(keep_step=False)

    def _fail(self, members: np.ndarray, cause: str, errors: np.ndarray) -> None:
        """Give up some members, whose `errors` have limited the steps."""
        error = SolverError(f"{self.method} stopped at t = {self.now:.6g}: {cause}", self.now)
        error.members = indices(members) if self.flow.batch_dims else None
        self.pace.forgive(errors, members, self.stepper.order)
        self._drop(members, error)

    def _drop(self, members: np.ndarray, error: SolverError) -> None:
        """Go on without some members, or raise their error if that cannot be done."""
        if self.failures is None or not (members & ~self.failures.mask).any():
            raise error
        self.failures.add(members, self.now if error.time is None else error.time, str(error), self.blur)
        if self.failures.mask.all():
            raise error
        self.flow.freeze(self.failures.mask, self.y.device)
        self._start(keep_step=False)


def _blocks(start: int, stop: int, size: int) -> Iterator[slice]:
    rows = math.ceil(2**20 / max(size, 1))
    return (slice(first, min(first + rows, stop)) for first in range(start, stop, rows))
