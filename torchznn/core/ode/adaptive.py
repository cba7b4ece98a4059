"""Driving torchdiffeq's solvers so that they cannot fail silently."""

import bisect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchdiffeq._impl.odeint import SOLVERS
from torchdiffeq._impl.solvers import AdaptiveStepsizeODESolver

from torchznn.core.errors import InputError, SolverError
from torchznn.core.ode.adapter import Stages
from torchznn.core.ode.dopri5 import Dopri5
from torchznn.core.ode.fixed_step import integrate_fixed
from torchznn.core.ode.flow import Flow, Segment, Settings, Step, segments
from torchznn.core.tensors import Rows

STIFF_METHOD = "radau"
# The pace is judged over this many evaluations.
_WINDOW = 1500
# The relative tolerance in a transient that is forgotten before the next output.
_ROUGH = 1e-3
# The other methods interpolate less accurately than they step, so their steps land on the output times.
_DENSE = ("dopri5", STIFF_METHOD)


def integrate(flow: Flow, y0: Tensor, t: Tensor, settings: Settings) -> tuple[Tensor, dict[str, Any]]:
    """The states (T, ...) at the float64 times `t`, and statistics.

    It never evaluates outside `t`, starts afresh at each breakpoint, and controls the error of each member
    of a batch. A `SolverError` carries the states at the times reached as its `partial`.
    """
    method = "dopri5" if settings.method == "auto" else settings.method
    if not issubclass(SOLVERS[method], AdaptiveStepsizeODESolver):
        return integrate_fixed(flow, y0, t, settings)
    if settings.step_size is not None:
        raise InputError(
            f"step_size is for fixed-step methods such as rk4; method '{settings.method}' chooses its own steps. "
            "Use max_step to bound them."
        )
    run = _Run(flow, y0, t, settings, method)
    try:
        for segment in segments(run.times[0], run.times[-1], settings.breakpoints) if len(t) > 1 else ():
            run.cross(segment)
    except SolverError as error:
        # The place of a pole is known only to the tolerance, so an output that close to it may lie beyond it.
        trusted = bisect.bisect_left(run.times, run.now - 100 * settings.rtol * (run.now - run.times[0]))
        error.partial = run.rows.result()[: max(trusted, 1)]
        raise
    stats = {
        "method": run.method,
        "evaluations": run.evaluations,
        "steps": run.steps,
        "rejected": run.rejected,
    }
    return run.rows.result(), stats


class _Run:
    """One adaptive integration. torchdiffeq takes the steps; this decides where they must land and when to stop."""

    def __init__(self, flow: Flow, y0: Tensor, t: Tensor, settings: Settings, method: str) -> None:
        self.flow, self.y, self.t, self.settings, self.method = flow, y0, t, settings, method
        self.times: list[float] = t.tolist()
        self.now = self.times[0]
        self.rows = Rows(len(t))
        self.rows.add(y0[None])
        self.max_step = min(settings.max_step, (self.times[-1] - self.now) / max(settings.least_steps, 1))
        self.evaluations = self.steps = self.rejected = 0
        self._mark, self._pace, self._slow_windows, self._stiff_checks = (self.now, 0, 0), 0.0, 0, 0

    def cross(self, segment: Segment) -> None:
        stages = Stages(self.flow, segment, self.y.device)
        self.flow.restart(segment.first, self.y)
        solver = self._start(stages, 0.0)
        # The solver's clock starts at 0 in each segment, which keeps short steps exact at late times.
        length, reached = segment.stop - segment.start, 0.0
        while reached < length:
            state = solver.rk_state
            target = length
            if self.method not in _DENSE:
                target = min(length, self.times[self.rows.filled] - segment.start)
            proposed = float(state.dt.detach())
            dt = min(proposed, self.max_step, self.flow.max_step)
            if not dt > 1e-13 * reached + 1e-300:
                raise self._failure("the step has shrunk to nothing", _SINGULAR)
            lands = reached + 1.001 * dt >= target
            dt = target - reached if lands else dt
            first_output = min(self.times[self.rows.filled], segment.stop) - segment.start
            unseen = reached + dt < min(first_output - self.flow.transient, 2 * self.flow.transient)
            self.flow.slack = max(1.0, _ROUGH / max(self.settings.rtol, 1e-12)) if unseen else 1.0
            stages.prepare(reached, dt)
            trial = state._replace(t1=stages.clock(reached), dt=stages.clock(dt))
            state = solver._adaptive_step(trial)
            end = target if lands else reached + dt
            now = segment.stop if end == length else segment.start + end
            if lands and self.method not in _DENSE:
                now = min(segment.stop, self.times[self.rows.filled])
            step = Step(segment.start + reached, now, state.y1, state.interp_coeff)
            if state.y1 is trial.y1:
                self.rejected += 1
                if not state.dt > 0:  # the trial overflowed
                    state = state._replace(dt=stages.clock(dt / 10))
            elif not self.flow.approve(step):
                self.rejected += 1
                state = trial
            else:
                if lands and self.method not in _DENSE:
                    state = state._replace(dt=state.dt.clamp(min=proposed))
                self.now, reached = now, end
                if self.flow.accept(step):
                    state = state._replace(f1=stages.rate(stages.frames[-1], step.y))
                self._record(step, dt)
            solver.rk_state = state
            self._check_budget(self.evaluations + stages.evaluations)
            if self._turned_stiff(stages, dt) and reached < length:
                self.method = STIFF_METHOD
                solver = self._start(stages, reached)
        self.evaluations += stages.evaluations

    def _start(self, stages: Stages, clock: float) -> Any:
        kind = Dopri5 if self.method == "dopri5" else SOLVERS[self.method]
        stages.use(kind)
        # The tableaux are class attributes on the CPU; the solver moves its own copy to the state's device.
        solver = kind(
            stages, self.y, self.settings.rtol, self.settings.atol, norm=lambda x: self.flow.norm(x) / self.flow.slack
        )
        solver._before_integrate(stages.clock(clock)[None])
        if not solver.rk_state.f1.isfinite().all():
            raise self._failure("the rate of change is not finite", _SINGULAR)
        if not solver.rk_state.dt > 0:
            solver.rk_state = solver.rk_state._replace(dt=stages.clock(1e-6 * self.max_step))
        return solver

    def _record(self, step: Step, dt: float) -> None:
        self.y = step.y
        self.steps += 1
        done = self.rows.filled
        for rows in _blocks(done, bisect.bisect_right(self.times, step.end, done), self.y.numel()):
            x = ((self.t[rows] - step.start) / dt).clamp(0, 1).to(self.y.real.dtype).view(-1, *[1] * self.y.ndim)
            values = step.coefficients[-1]
            for coefficient in step.coefficients[-2::-1]:
                values = torch.addcmul(coefficient, values, x)
            self.rows.add(values)
        if self.settings.progress:
            self.settings.progress((self.now - self.times[0]) / (self.times[-1] - self.times[0]))

    def _check_budget(self, evaluations: int) -> None:
        """Stop when the budget is spent, or as soon as a steady crawl shows that it will be."""
        tried = self.steps + self.rejected
        budget = self.settings.max_steps
        if tried >= budget and self.now < self.times[-1]:
            raise self._failure(f"the budget of {budget:,} steps is spent", _SLOW)
        before, steps, work = self._mark
        if evaluations >= work + _WINDOW:
            pace, self._mark = (self.now - before) / (tried - steps), (self.now, tried, evaluations)
            hopeless = self.times[-1] - self.now > 3 * pace * (budget - tried) and pace <= 1.5 * self._pace
            self._slow_windows = self._slow_windows + 1 if hopeless else 0
            self._pace = pace
            if self._slow_windows >= 5:
                raise self._failure(f"steps of {pace:.1e} cannot reach the end within {budget:,} steps", _SLOW)

    def _turned_stiff(self, stages: Stages, dt: float) -> bool:
        if self.settings.method != "auto" or self.method == STIFF_METHOD or (self.steps + self.rejected) % 8:
            return False
        stiff = self.times[-1] - self.now > 1000 * dt and dt * stages.fastest_rate() > 0.5
        self._stiff_checks = self._stiff_checks + 1 if stiff else 0
        return self._stiff_checks >= 3 and self.flow.can_linearize(self.y)

    def _failure(self, cause: str, advice: str) -> SolverError:
        return SolverError(f"{self.method} stopped at t = {self.now:.6g}: {cause}. {advice}", self.now)


_SINGULAR = "The system has a pole there, or a coefficient or an activation overflows or is not finite."
_SLOW = (
    "The system is near a pole, chatters or is stiff there. Loosen rtol, raise max_steps, "
    f"or try method='{STIFF_METHOD}'."
)


def _blocks(start: int, stop: int, size: int) -> Iterator[slice]:
    rows = math.ceil(2**20 / max(size, 1))
    return (slice(first, min(first + rows, stop)) for first in range(start, stop, rows))
