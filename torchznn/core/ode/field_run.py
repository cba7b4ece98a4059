"""Running a field, and running it again if the first run shows that it was too coarse."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.guards import first_order_only, is_differentiated
from torchznn.core.modes import may_differentiate
from torchznn.core.ode.adaptive import STIFF_METHOD, integrate
from torchznn.core.ode.audit import PulseAudit, SwitchAudit
from torchznn.core.ode.failures import Failures
from torchznn.core.ode.field import FieldFlow, FullTime, generic_state
from torchznn.core.ode.flow import Settings
from torchznn.core.ode.units import finer_units, starting_units
from torchznn.core.signals.trace import Trace

_MOST_REPEATS = 6
# A run from rest is repeated if one from nearby takes this many times its steps.
_MORE_STEPS = 1.2
# That run gives the steps for a gradient, which is its distance from rest, so it is this much tighter.
_TIGHTER = 1e-2
_SMOOTH_THE_KINK = "For a second one, smooth the kink, as softplus smooths relu."


@dataclass(frozen=True)
class Run:
    """One integration of a field. After an `error` the states end early.

    Attributes:
        missed: output times inside pulses that the steps passed over.
        movers: the tensors by which it has no derivative, since they move a jump of the field.
    """

    flow: FieldFlow
    states: Tensor
    stats: dict[str, Any]
    failures: Failures
    error: SolverError | None
    missed: Sequence[float]
    movers: Sequence[Tensor]

    @property
    def lost(self) -> int:
        """How many members did not reach the end."""
        return self.failures.mask.size if self.error else int(self.failures.mask.sum())


@dataclass(frozen=True)
class _Problem:
    field: FullTime
    y0: Tensor
    batch_dims: int
    t: Tensor
    settings: Settings
    #: How the field depends on time; empty if it does not, or only through signals.
    traces: Sequence[Trace]
    units: Tensor | None = None

    def flow(self) -> FieldFlow:
        flow = FieldFlow(self.field, self.batch_dims, self.y0)
        flow.units = self.units
        return flow

    def landing_on(self, times: Sequence[float]) -> "_Problem":
        settings = dataclasses.replace(self.settings, narrow=tuple(sorted({*self.settings.narrow, *times})))
        return dataclasses.replace(self, settings=settings)

    def run(self) -> Run:
        flow, failures, error = self.flow(), Failures(self.y0.shape[: self.batch_dims]), None
        pulses = PulseAudit(self.field, flow, self.t, self.settings, all(trace.batched for trace in self.traces))
        switches = SwitchAudit(flow)
        flow.observers = [pulses] if self.traces else []
        flow.observers += [switches] if may_differentiate() else []
        try:
            states, stats = integrate(flow, self.y0, self.t, self.settings, failures)
        except SolverError as raised:
            states, stats, error = raised.partial, {"method": self.settings.method}, raised
        switches.follow(self.t[: len(states)], states)
        if switches.has_kinks():
            # Autograd does not see that a kink moves, which only the second derivative feels.
            states = first_order_only(states, "A run through a kink, such as relu, abs or clamp,", _SMOOTH_THE_KINK)
        return Run(flow, states, stats, failures, error, pulses.missed(), switches.movers())


def run_field(
    field: FullTime, y0: Tensor, batch_dims: int, t: Tensor, settings: Settings, traces: Sequence[Trace]
) -> Run:
    """Integrate a field until no pulse is missed, its small entries are accurate, and so is its gradient."""
    problem = _Problem(field, y0, batch_dims, t, settings, traces)
    problem, run = _in_own_units(problem)
    if run.error is None and is_differentiated(run.states) and run.flow.rests:
        run = _with_steps_for_gradient(problem, run)
    return run


def _feeling_pulses(problem: _Problem) -> tuple[_Problem, Run]:
    """One pulse can bring the state to where the next acts, so after a few runs every output is landed on."""
    for _ in range(_MOST_REPEATS):
        run = problem.run()
        if not run.missed:
            return problem, run
        problem = problem.landing_on(run.missed)
    problem = problem.landing_on(problem.t.tolist())
    return problem, problem.run()


def _in_own_units(problem: _Problem) -> tuple[_Problem, Run]:
    units = starting_units(problem.flow(), problem.t, problem.y0, problem.settings)
    problem, run = _feeling_pulses(dataclasses.replace(problem, units=units))
    if run.lost and units is not None:
        plain = _feeling_pulses(dataclasses.replace(problem, units=None))
        if plain[1].lost >= run.lost:
            return problem, run
        problem, run = plain
    else:
        for _ in range(_MOST_REPEATS):
            if run.error or (units := finer_units(run.flow, problem.t, run.states, problem.settings)) is None:
                return problem, run
            finer = _feeling_pulses(dataclasses.replace(problem, units=units))
            if finer[1].lost > run.lost:
                break
            problem, run = finer
    warnings.warn(
        "Some entries of the state are too small to be followed to rtol; they may be rounding error. "
        f"Their error is only within atol, {problem.settings.atol:g}. Give atol to choose another.",
        stacklevel=7,
    )
    return problem, run


def _with_steps_for_gradient(problem: _Problem, run: Run) -> Run:
    """A state at rest lets steps grow beyond what its gradient allows. A run from nearby shows the steps for that."""
    settings, ends = problem.settings, []
    tighter = dataclasses.replace(settings, atol=_TIGHTER * settings.atol, progress=None)
    with torch.no_grad():
        flow, failures = problem.flow(), Failures(run.failures.times.shape)
        flow.observers = [lambda step: ends.append(step.end)]
        try:
            nearby = generic_state(problem.field, problem.t[0], problem.y0)
            stiff = integrate(flow, nearby, problem.t, tighter, failures)[1]["method"] == STIFF_METHOD
        except SolverError:
            # Near an unstable rest the state may leave for a pole. The steps up to there still serve.
            stiff = False
    if len(ends) <= _MORE_STEPS * run.stats["steps"]:
        return run
    method = STIFF_METHOD if stiff else settings.method
    return dataclasses.replace(problem, settings=dataclasses.replace(settings, method=method)).landing_on(ends).run()
