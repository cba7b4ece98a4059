"""Running the equations along a time scale: collocation on intervals, the exact recursion across gaps."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.delays.breakpoints import branches_for, kinks
from torchznn.clifford.delays.coupling import actual, relative
from torchznn.clifford.delays.dynamics import Dynamics
from torchznn.clifford.delays.equations import Equations
from torchznn.clifford.delays.gradients import jumps_within
from torchznn.clifford.delays.history import Span, Start, mix
from torchznn.clifford.delays.kernels import ExponentialKernel, Kernel
from torchznn.clifford.delays.landmarks import panel_ends, survey_history
from torchznn.clifford.delays.marching import Marcher, degree_for
from torchznn.clifford.delays.panel import Panel, PanelSolver
from torchznn.clifford.delays.point_delay import Delay
from torchznn.clifford.delays.switching import Switches
from torchznn.clifford.impulses import Impulses
from torchznn.clifford.timescale import TimeScale
from torchznn.clifford.weights import StateFunction
from torchznn.core.errors import InputError, SolverError
from torchznn.core.guards import is_differentiated, no_derivative
from torchznn.core.modes import to_numpy
from torchznn.core.ode.collocation.basis import radau_basis
from torchznn.core.ode.failures import Failures, indices
from torchznn.core.ode.flow import Settings
from torchznn.core.tensors import Rows

_METHODS = ("auto", "collocation", "radau", "dopri5")
# Pieces of the scale whose delays and inputs are evaluated at once, unless that makes more than `_BLOCK` numbers.
_CHUNK = 256
_BLOCK = 2**20
# A number that is gathered from the past costs as much as this many of the state.
_GATHER = 4
# A switch is followed through the delays up to this derivative.
_SWITCH_ORDERS = 3

_CROSSED_A_JUMP = (
    "The state crosses a jump of an activation or of a weight near t = {:.6g}, and the derivative would miss how "
    "that time moves. Smooth the jump, write the weight as tz.clifford.Memristive, or use TimeScale.discrete."
)


class Simulation:
    """One run through the `times` of a scale. Its state X is (1, copies, *batch, n)."""

    def __init__(
        self,
        equations: Equations,
        start: Start,
        scale: TimeScale,
        delays: tuple[Delay | None, Delay | None],
        kernel: ExponentialKernel | Kernel | None,
        impulses: Impulses | None,
        times: np.ndarray,
        settings: Settings,
    ) -> None:
        if settings.method not in _METHODS or settings.step_size is not None:
            raise InputError(
                f"A delayed network needs steps that can be interpolated to full accuracy, so it is solved by "
                f"collocation; got method='{settings.method}', step_size={settings.step_size}. Leave both out; for "
                "Euler's steps, use TimeScale.discrete."
            )
        self.equations, self.scale, self.impulses, self.settings = equations, scale, impulses, settings
        self.past, self.delays = scale.with_past(), [delay for delay in delays if delay]
        self.first, self.last = float(times[0]), float(times[-1])
        self.kicks, self.times = impulses.schedule(scale, times) if impulses else (times[:0], times)
        self.failures = Failures(start.batch)
        self._alive: Tensor | None = None
        self._kick_set = set(self.kicks.tolist())
        self.X, self.rows, self.gaps = start.state, Rows(len(times)), 0
        if isinstance(kernel, Kernel):
            kernel.look_at(times - self.first)
        survey_history(start, self.delays, kernel, self.past, times)
        for delay in self.delays:
            if len(self.kicks) or (start.jumps >= self.first - delay.reach).any():
                delay.refusal = (
                    f"{delay.signal.name} takes no gradient where it reads an impulse or a jump of the history."
                )
        numbers = self.X.numel() * max((_GATHER * delay.shape[-2] for delay in self.delays if delay.shape), default=1)
        self.basis = radau_basis(degree_for(numbers, settings.rtol), torch.float64, torch.device("cpu"))
        self.dynamics = Dynamics(equations, start, self.past, delays, kernel, self.basis, settings)
        self.switches: Switches | None = None
        if equations.threshold is not None:
            self.switches = Switches(equations.threshold, equations.layout, self.basis, self.X, settings.rtol)
        stops = times[:0]
        if not scale.min_graininess:
            differentiated = is_differentiated(self.X) or any(delay.learned for delay in self.delays)
            branches = branches_for(settings.rtol, differentiated)
            stops = panel_ends(start, self.delays, kernel, self.past, self.kicks, self.last, settings, branches)
        solver = PanelSolver(self.dynamics, self.switches, settings)
        self.marcher = Marcher(solver, settings, self.first, self.last, stops)

    @property
    def stats(self) -> dict[str, Any]:
        marcher = self.marcher
        return {
            "method": "collocation" if marcher.steps else "recursion",
            "evaluations": marcher.evaluations + self.gaps,
            "steps": marcher.steps,
            "rejected": marcher.rejected,
            "gaps": self.gaps,
        }

    def run(self) -> Tensor:
        """X (T, copies, *batch, n). A `SolverError` carries the rows so far."""
        pieces = len(self.scale.numbers(self.first, self.last))
        chunk = min(_CHUNK, math.ceil(_BLOCK / max([self.X.numel(), *(delay.bounds.size for delay in self.delays)])))
        try:
            for first in range(0, pieces, chunk):
                low, high = self.scale.pieces(self.first, self.last, slice(first, first + chunk + 1))
                self._cross(low[:chunk], high[:chunk], low[1:])
        except SolverError as error:
            error.partial = self.rows.result()
            raise
        return self.rows.result()

    def _cross(self, low: np.ndarray, high: np.ndarray, following: np.ndarray) -> None:
        """Go through the pieces from `low` to `high`, and across the gap to each `following` time."""
        if len(following):
            inputs = self.equations.input(high[: len(following)], self.X).split(1)
            delayed = self.dynamics.delayed(high[: len(following)])
        for index, (start, stop) in enumerate(zip(low.tolist(), high.tolist(), strict=True)):
            self._output_at(start)
            if stop > start:
                kicks = self.kicks[slice(*self.kicks.searchsorted((start, stop), "right"))].tolist()
                for end in sorted({*kicks, stop}):
                    self._flow(start, end)
                    self._arrive(start := end, 0.0)
                    self._output_at(end)
            if index < len(following):
                row, gap = slice(index, index + 1), self.scale.step or float(following[index]) - stop
                field = self.dynamics.at_point(high[row], inputs[index], [t if t is None else t[row] for t in delayed])
                self.X = self.X.add(field(self.X, self.X, self._share()), alpha=gap)
                self._arrive(float(following[index]), gap)
                self.gaps += 1
        self._report(float(high[-1]))

    def _share(self) -> Tensor | None:
        if self.switches is None:
            return None
        self.switches.reset(self.X)
        return self.switches.share()

    def _arrive(self, time: float, gap: float) -> None:
        """Apply the impulse at this time, if there is one, and record a state that has jumped."""
        kicked = time in self._kick_set
        if kicked and self.impulses is not None:
            self.X = self.X + relative(self.impulses.jump(time, actual(self.X), self.equations.layout))
        if self._alive is not None:
            self.X = self.X.where(self._alive, 0.0)
        if kicked or gap:
            self.dynamics.add_point(time, gap, self.X)

    def _output_at(self, time: float) -> None:
        if not math.isfinite(self.X.detach().sum()):
            members = indices(~self.X.detach().sum((0, 1, -1)).isfinite()) or None
            message = f"The state overflows at t = {time:.6g}: the network diverges."
            self._drop(SolverError(message, time, members=members), time)
        while self.rows.filled < len(self.times) and self.times[self.rows.filled] <= time:
            self.rows.add(self.X)

    def _drop(self, error: SolverError, now: float) -> None:
        """Go on without the members that an error blames, unless none would be left."""
        blamed = self.failures.mask_of(error.members)
        if (blamed | self.failures.mask).all() or not (blamed & ~self.failures.mask).any():
            raise error
        self.failures.add(blamed, now, str(error))
        self._alive = torch.from_numpy(~self.failures.mask).to(self.X.device)[..., None]
        self.X = self.X.where(self._alive, 0.0)
        self.marcher.solver.drop(self._alive)
        self.marcher.restart(now)
        self._share()

    def _output_within(self, span: Span, X: Tensor) -> None:
        """The outputs before the end of a panel; one at its end belongs to what follows."""
        places = (self.times[self.rows.filled : self.times.searchsorted(span.stop)] - span.start) / span.width
        rows = math.ceil(_BLOCK / self.X.numel())
        for first in range(0, len(places), rows):
            self.rows.add(self._within(X, places[first : first + rows]))

    def _within(self, X: Tensor, places: np.ndarray) -> Tensor:
        return mix(self.basis.weights(torch.from_numpy(places)).to(X), X)

    def _flow(self, now: float, stop: float) -> None:
        """Follow the differential equation from `now` to `stop`."""
        self._share()
        while now < stop:
            if self.switches is not None:
                self._choose_modes(self.switches, now, stop)
            try:
                panel = self.marcher.next(now, self.X, stop)
            except SolverError as error:
                self._drop(error, now)
                continue
            span, X, integral = panel.span, self._guarded(panel), panel.field.integral
            if self.switches is not None and (end := self.switches.first_end(X)) is not None and end < 1:
                span = Span(now, max(now + end * span.width, math.nextafter(now, stop)))
                places = span.width / panel.span.width * to_numpy(self.basis.points)
                X, integral = self._within(X, places), None if integral is None else self._within(integral, places)
            self.dynamics.add_panel(span, X, integral)
            self._output_within(span, X)
            now, self.X = span.stop, X[-1:]
            if self.switches is not None:
                self.switches.moved()
            self._report(now)

    def _choose_modes(self, switches: Switches, now: float, stop: float) -> None:
        if not (near := switches.near(self.X)).any():
            return
        # Just after `now`, since an input or a delayed state may jump here.
        times = np.array([min(now + self.marcher.blur(now, stop), stop)])
        field = self.dynamics.at_point(times, self.equations.input(times, self.X), self.dynamics.delayed(times))
        self.X, changed = switches.choose(field, self.X, near)
        if changed and self.delays:
            known = [times[:0], np.array([now])]
            branches = branches_for(self.settings.rtol, is_differentiated(self.X))[:_SWITCH_ORDERS]
            later = kinks(self.delays, self.past, now, self.last, known, branches)
            self.marcher.stops = np.union1d(self.marcher.stops, later)

    def _guarded(self, panel: Panel) -> Tensor:
        """A panel's states. If they cross a jump of a user's function, a derivative through them raises."""
        equations, span, X = self.equations, panel.span, panel.X
        functions = [coupling for coupling in equations.couplings if isinstance(coupling.weight, StateFunction)]
        if not (functions or equations.may_jump) or not is_differentiated(X):
            return X

        def values(places: np.ndarray) -> Tensor:
            states, times = self._within(X, places), np.full(len(places), panel.times[1])
            parts = [actual(equations.sense(activation, states)) for activation in equations.may_jump]
            return torch.cat([part.flatten(1) for part in (*parts, *(f.forms(times, states) for f in functions))], 1)

        crossed = jumps_within(values, to_numpy(self.basis.points))
        return no_derivative(X, _CROSSED_A_JUMP.format(span.start)) if crossed else X

    def _report(self, now: float) -> None:
        if self.settings.progress and self.last > self.first:
            self.settings.progress((now - self.first) / (self.last - self.first))
