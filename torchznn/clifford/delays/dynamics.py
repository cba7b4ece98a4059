"""The equations together with the past that they read."""

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.delays.convolution import Convolution
from torchznn.clifford.delays.equations import Field, Readings
from torchznn.clifford.delays.history import History, Reading, Span
from torchznn.clifford.delays.kernels import ExponentialKernel
from torchznn.clifford.delays.memory import ExponentialMemory
from torchznn.clifford.delays.point_delay import Lookback
from torchznn.clifford.delays.setup import Setup
from torchznn.core.ode.collocation.basis import Basis
from torchznn.core.ode.flow import Settings

# An activation's slope is taken over this share of the state's size.
_NUDGE = 1e-3
# The share of a delayed time that rounding can take.
_ROUNDING = 2e-15


class Dynamics:
    """It gives the field on a panel or at a point, and records what the run then finds. `basis` is on the host."""

    def __init__(self, setup: Setup, basis: Basis, settings: Settings) -> None:
        start, scale, kernel = setup.start, setup.past, setup.kernel
        self.equations, self.start, self.delays, self.basis = (
            setup.equations,
            start,
            (setup.leakage, setup.delay),
            basis,
        )
        self.history = History(start, setup.reach, basis)
        self.memory: ExponentialMemory | Convolution | None = None
        self._mass, self._on_points = 1.0, bool(scale.min_graininess)
        if isinstance(kernel, ExponentialKernel):
            self.memory = ExponentialMemory(kernel.rate, self._integrand, start, scale, basis, settings)
        elif kernel is not None:
            self.memory = Convolution(kernel.table, self._integrand, start, scale, basis, settings)
            self._mass = kernel.table.mass

    def _integrand(self, times: np.ndarray) -> Tensor:
        early = times.max() <= self.start.t0
        return self.equations.remembered(self.start(times) if early else self.history.read(Lookback(times)).known)

    def on_panel(self, times: np.ndarray, span: Span, own: Tensor | None) -> Field:
        """The field at the points of a panel that starts where the past ends."""
        leaked, lagged = (self.history.read(delay.back(times), span) if delay else None for delay in self.delays)
        readings = Readings(leaked, lagged, self.memory.reading(times, span) if self.memory else None)
        return Field(self.equations, times, self.equations.input(times, self.start.state), readings, own)

    def at_point(self, times: np.ndarray, known: Tensor, delayed: list[np.ndarray | None]) -> Field:
        """The field at the time (1,) where the past ends, given the input there and the `delayed` times (1, ...)."""
        leaked, lagged = (None if back is None else self._read(back) for back in delayed)
        readings = Readings(leaked, lagged, Reading(self.memory.at(times[0])) if self.memory else None)
        return Field(self.equations, times, known, readings, self.equations.own)

    def delayed(self, times: np.ndarray) -> list[np.ndarray | None]:
        """The times at which each delay looks. Rounding does not put one just before an impulse."""
        slack = 0.0 if self._on_points else _ROUNDING * (np.abs(times).max() + self.history.length)
        return [delay.back(times).times + slack if delay else None for delay in self.delays]

    def _read(self, times: np.ndarray) -> Reading:
        return Reading(self.history.point(times[0])) if times.ndim == 1 else self.history.read(Lookback(times))

    def add_panel(self, span: Span, X: Tensor, integral: Tensor | None) -> None:
        """Record the states and the kernel's integral at the points of a panel."""
        self.history.add(span, X)
        if self.memory is not None and integral is not None:
            self.memory.add_panel(span, integral)

    def add_point(self, time: float, gap: float, X: Tensor) -> None:
        """Record the state after a gap, or after an impulse as a gap of 0."""
        self.history.add(Span(time, time), X)
        if self.memory is not None and gap:
            self.memory.add_point(time, gap, self.equations.remembered(X))

    @torch.no_grad()
    def sensitivity(self, times: np.ndarray, X: Tensor, own: Tensor | None) -> float:
        """About the fastest rate at which a small change of the states X can grow or turn, under the damping `own`."""
        equations, nudge = self.equations, _NUDGE * (float(X.abs().max()) or 1.0)
        slope, delayed_slope = (
            float((equations.sense(f, X + nudge) - equations.sense(f, X)).abs().max()) / nudge
            for f in (equations.activation, equations.delayed_activation)
        )
        gains = [(own, 1.0), (equations.leak, 1.0), (equations.lag, 1.0), (equations.spread, self._mass)]
        weights = [(equations.C, 1.0), (equations.A, slope), (equations.B, delayed_slope)]
        weights.append((equations.G, delayed_slope * self._mass))
        total = sum(factor * float(gain.abs().max()) for gain, factor in gains if gain is not None)
        return total + sum(factor * weight.strength(times, X) for weight, factor in weights if weight is not None)
