"""Running the equations along a time scale: the solver on intervals, the exact recursion across gaps."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.delays.breakpoints import kinks
from torchznn.clifford.delays.convolution import Convolution, exponential_state
from torchznn.clifford.delays.equations import Equations
from torchznn.clifford.delays.history import History, Start
from torchznn.clifford.delays.kernels import ExponentialKernel, Kernel
from torchznn.clifford.delays.point_delay import Delay
from torchznn.clifford.timescale import TimeScale
from torchznn.core.errors import InputError, SolverError
from torchznn.core.ode.adaptive import integrate
from torchznn.core.ode.flow import Flow, Linearization, Settings, Step
from torchznn.core.results.base import to_numpy
from torchznn.core.signals.base import Signal
from torchznn.core.tensors import Rows

# Pieces of the scale whose delays and inputs are evaluated at once.
_CHUNK = 256
_TRIES = 3
# A history that a delay reads takes this many steps at least, so that its features are not stepped over.
_HISTORY_STEPS = 32


class Simulation(Flow):
    """One run. Its state y (parts, copies, *batch, n) is X, then an exponential kernel's integral divided by its rate.

    A frame holds every term that is known before the step: the input and all that the history gives.
    """

    def __init__(
        self,
        equations: Equations,
        start: Start,
        scale: TimeScale,
        leakage: Delay | None,
        delay: Delay | None,
        kernel: ExponentialKernel | Kernel | None,
        forcing: Signal | None,
        settings: Settings,
    ) -> None:
        super().__init__(self._rate)
        if settings.method not in ("auto", "dopri5", "radau") or settings.step_size is not None:
            raise InputError(
                f"A delayed network needs a method whose steps can be interpolated to full accuracy; got "
                f"method='{settings.method}', step_size={settings.step_size}. Use 'auto', 'dopri5' or 'radau' "
                "without a step_size; for Euler's steps, use TimeScale.discrete."
            )
        self.equations, self.scale, self.forcing, self.settings = equations, scale, forcing, settings
        self.past = scale.with_past()
        pairs = ((leakage, equations.add_leak), (delay, equations.add_delayed))
        self.delays = [(lag, add) for lag, add in pairs if lag is not None]
        self.history = History(start, max((lag.reach for lag, _ in self.delays), default=0.0))
        self.y = start.state[None]
        self._zero = self.y.new_zeros(()).expand(start.state.shape)
        self.decay: Tensor | None = None
        self.convolution: Convolution | None = None
        if isinstance(kernel, ExponentialKernel):
            self.decay = kernel.rate.to(self.y)
            memory = exponential_state(self._integrand, start, self.decay, self.past, settings)
            self.y = torch.stack([start.state, memory])
        elif kernel is not None:
            self.convolution = Convolution(kernel, self._integrand, start, self.past, settings)
        self._guessed: tuple[Tensor, Tensor] | None = None
        self._sensed: Tensor | None = None
        self._tries, self._retry_step = 0, math.inf
        self._limit_step()
        self.stats: dict[str, Any] = {"method": "recursion", "evaluations": 0, "steps": 0, "rejected": 0, "gaps": 0}

    def _times(self, times: np.ndarray) -> Tensor:
        return torch.from_numpy(times).to(self.y.device)

    def _integrand(self, times: np.ndarray) -> Tensor:
        source = self.history.start if times.max() <= self.history.start.t0 else self.history
        X = source(self._times(times))
        return self.equations.add_remembered(self._zero.expand_as(X), X, self.equations.sense(X))

    def _limit_step(self) -> None:
        start, length = self.history.start, self.history.length
        reading = not start.constant and self.history.now < start.t0 + length
        self.max_step = min(self._retry_step, start.max_step, length / _HISTORY_STEPS) if reading else self._retry_step

    def _input(self, t: Tensor) -> Tensor:
        total = self._zero.expand(len(t), *self._zero.shape)
        if self.forcing is None:
            return total
        values = self.forcing.values(t.to(self.forcing.device))
        if not self.forcing.constant:
            self.forcing.require_finite(t, values)
        values = values.to(total).flatten(-2)
        values = values.reshape(len(t), *[1] * (total.ndim - values.ndim), *values.shape[1:]).expand_as(total[:, :1])
        # Drive and response share the input, so the error has none.
        return values if self.equations.copies == 1 else torch.cat([values, total[:, 1:]], 1)

    def _known(self, t: Tensor) -> tuple[Tensor, bool]:
        """The frames at times `t`, and whether they rest on a guess at the step in hand."""
        total, guessed = self._input(t), False
        for delay, add in self.delays:
            times = delay.back(t)
            guessed = guessed or max(times.tolist()) > self.history.now
            total = add(total, self.history(times))
        if self.convolution is not None:
            total, guessed = total + self.convolution(to_numpy(t), self.history.now), True
        return total, guessed

    def frames(self, t: Tensor) -> Sequence[Tensor]:
        known, guessed = self._known(t)
        self._guessed = (t, known) if guessed else None
        return known.unbind()

    def _rate(self, frame: Tensor, y: Tensor) -> Tensor:
        equations = self.equations
        if self.decay is None:
            return equations.add_present(frame[None], y, equations.sense(y))
        X, memory = y.unbind()
        F, integral = equations.sense(X), self.decay * memory
        return torch.stack([equations.add_present(frame + integral, X, F), equations.add_remembered(-integral, X, F)])

    def norm(self, x: Tensor) -> Tensor:
        members = torch.linalg.vector_norm(torch.linalg.vector_norm(x.detach(), dim=-1), dim=(0, 1))
        return members.max() / math.sqrt(x.shape[0] * x.shape[1] * x.shape[-1])

    def _damping(self) -> tuple[Tensor, Tensor]:
        """The parts of the Jacobian that can be stiff: the gains on the present, and the kernel's rate."""
        own, decay = (self._zero if term is None else term.detach() for term in (self.equations.own, self.decay))
        return own, decay

    def linearize(self, frames: Sequence[Tensor], points: Tensor, cautious: bool) -> Sequence[Linearization]:
        own, decay = self._damping()

        def solve(shift: float, b: Tensor) -> Tensor:
            memory = b[1:] / (shift + decay)
            return torch.cat([(b[:1] + decay * memory.sum(0)) / (shift + own), memory])

        return [lambda shift: lambda b: solve(shift, b)] * len(frames)

    def can_linearize(self, y: Tensor) -> bool:
        coupling = sum(w.detach().abs().sum(-2).max() for w in (self.equations.A, self.equations.G) if w is not None)
        return any(term.max() > 20 * coupling for term in self._damping())

    def approve(self, step: Step) -> bool:
        """A step that reached into itself stands only if its own polynomial gives the frames that it used."""
        if self._guessed is None:
            return True
        t, used = self._guessed
        self.history.add_step(step, on_trial=True)
        with torch.no_grad():
            drift = (self._known(t)[0] - used).abs().amax(0) * (step.end - step.start)
            allowed = self.settings.atol + self.settings.rtol * step.y[:1].abs()
            if self.norm(drift / allowed) <= 0.5:
                return True
        self._tries += 1
        if self._tries % _TRIES == 0:
            self._retry_step = (step.end - step.start) / 2
            self._limit_step()
        return False

    def accept(self, step: Step) -> None:
        self.y, self._sensed, self._tries = step.y, None, 0
        self._retry_step *= 1.2
        self.history.add_step(step)
        self._limit_step()
        if self.convolution is not None and step.end > step.start:
            self.convolution.add_interval(step.start, step.end)
        if self.settings.progress:
            self.settings.progress((step.end - self._first) / (self._last - self._first))

    def run(self, times: np.ndarray) -> Tensor:
        """X (T, copies, *batch, n) at times of the scale. A `SolverError` carries the rows so far."""
        self._first, self._last = float(times[0]), float(times[-1])
        rows = Rows(len(times))
        pieces = len(self.scale.numbers(self._first, self._last))
        breaks = times[:0] if self.scale.min_graininess else self._breakpoints()
        try:
            for first in range(0, pieces, _CHUNK):
                low, high = self.scale.pieces(self._first, self._last, slice(first, first + _CHUNK + 1))
                self._cross(low[:_CHUNK], high[:_CHUNK], low[1:], times, breaks, rows)
        except SolverError as error:
            error.partial = rows.result()
            raise
        return rows.result()

    def _breakpoints(self) -> np.ndarray:
        delays = [delay for delay, _ in self.delays]
        past = self._first - self.history.length, self._first
        jumps = [time for signal in self.history.start.signals for time in signal.breakpoints(*past)]
        turns = [self._first, *self.settings.breakpoints]
        if self.convolution is not None:
            kernel = self.convolution.kernel
            ends = np.unique(np.r_[self._first, *self.past.pieces(self._first - kernel.reach, self._last)][:-1])
            turns += (ends[:, None] + kernel.jumps).ravel().tolist()
        return kinks(delays, self.past, self._first, self._last, jumps, turns)

    def _cross(
        self,
        low: np.ndarray,
        high: np.ndarray,
        following: np.ndarray,
        times: np.ndarray,
        breaks: np.ndarray,
        rows: Rows,
    ) -> None:
        """Go through the pieces from `low` to `high`, and across the gap to each `following` time."""
        ends = self._times(high)
        inputs, sources = self._input(ends), [delay.back(ends).tolist() for delay, _ in self.delays]
        filled = np.searchsorted(times, high, "right").tolist()
        for index, (start, stop) in enumerate(zip(low.tolist(), high.tolist(), strict=True)):
            if stop > start:
                near = slice(*np.searchsorted(breaks, np.array([start, stop]) + np.array([-1, 1]) * 1e-12 * abs(stop)))
                self._integrate(start, stop, times[rows.filled : filled[index]], breaks[near], rows)
            else:
                if not math.isfinite(self.y.detach().sum()):
                    raise SolverError(f"The state overflows at t = {start:.6g}: the network diverges.", start)
                for _ in range(filled[index] - rows.filled):
                    rows.add(self.y[:1])
            if index < len(following):
                self._jump(stop, float(following[index]), inputs[index], [source[index] for source in sources])
        if self.settings.progress and self._last > self._first:
            self.settings.progress((high[-1] - self._first) / (self._last - self._first))

    def _integrate(self, start: float, stop: float, outputs: np.ndarray, breaks: np.ndarray, rows: Rows) -> None:
        t = np.unique(np.r_[start, outputs, stop])
        wanted, stats = np.searchsorted(t, outputs), self.stats
        settings = dataclasses.replace(
            self.settings,
            max_steps=max(self.settings.max_steps - stats["steps"] - stats["rejected"], 1),
            least_steps=math.ceil(self.settings.least_steps * (stop - start) / (self._last - self._first)),
            breakpoints=tuple(breaks.tolist()),
            progress=None,
        )
        try:
            states, work = integrate(self, self.y, self._times(t), settings)
        except SolverError as error:
            rows.add(error.partial[wanted[wanted < len(error.partial)], 0])
            raise
        rows.add(states[wanted, 0])
        stats.update({name: stats[name] + work[name] for name in ("evaluations", "steps", "rejected")})
        stats["method"] = work["method"]

    def _jump(self, now: float, following: float, rate: Tensor, sources: list[float]) -> None:
        equations, gap = self.equations, self.scale.step or following - now
        X = self.y[0]
        for (_, add), source in zip(self.delays, sources, strict=True):
            rate = add(rate, self.history.at(source))
        if self.convolution is not None:
            rate = rate + self.convolution(np.array([now]), now)[0]
        elif self.decay is not None:
            rate = torch.addcmul(rate, self.decay, self.y[1])
        F = equations.sense(X) if self._sensed is None else self._sensed
        X = X.add(equations.add_present(rate, X, F), alpha=gap)
        self._sensed = F = equations.sense(X)
        self.history.add_point(following, X)
        if self.convolution is not None:
            self.convolution.add_point(following, gap, equations.add_remembered(self._zero, X, F))
        if self.decay is None:
            self.y = X[None]
        else:
            memory = self.y[1].add(equations.add_remembered(self._zero, X, F), alpha=gap)
            self.y = torch.stack([X, memory / (1 + gap * self.decay)])
        self.stats["gaps"] += 1
        self.stats["evaluations"] += 1
