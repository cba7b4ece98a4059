"""The integral of the distributed delay over all of the past."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.delays.history import Start
from torchznn.clifford.delays.kernels import Kernel
from torchznn.clifford.timescale import TimeScale
from torchznn.core import quadrature
from torchznn.core.ode.flow import Settings
from torchznn.core.quadrature import Panels, like

#: What the kernel integrates, (T, ...), at NumPy times (T,).
Integrand = Callable[[np.ndarray], Tensor]
# The most entries of a history that are evaluated at once for an exponential kernel.
_BLOCK = 2**20


def _intervals(start: Start, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The intervals among a history's pieces, cut at its jumps and short enough to show its features."""
    first, last, parts = low[0], high[-1], [low, high]
    if not start.constant:
        # A slow kernel looks far back, yet the features of a history tend to lie near its end.
        parts += [np.linspace(first, last, 65), last - (last - first) * np.geomspace(1e-4, 0.25, 96)]
    for signal in start.signals:
        parts.append(np.array(signal.breakpoints(first, last)))
        if signal.max_step < math.inf:
            parts.append(np.arange(max(first, signal.span[0]), last, signal.max_step))
    marks = np.unique(np.concatenate(parts).clip(first, last))
    inside = marks[:-1] < high[np.searchsorted(low, marks[:-1], "right") - 1]
    return marks[:-1][inside], marks[1:][inside]


def exponential_state(integrand: Integrand, start: Start, rate: Tensor, scale: TimeScale, settings: Settings) -> Tensor:
    """The integral of an exponential kernel over the whole history, divided by its rate."""
    total = integrand(np.array([start.t0]))[0]
    if start.constant:
        return total / rate
    speed, gap = float(rate.detach()), scale.max_graininess
    horizon = gap + 36 / (math.log1p(speed * gap) / gap if gap else speed)
    low, high = scale.pieces(start.t0 - horizon, start.t0)
    rate = rate.double()
    # Looking back, the weight that is left falls by exp(−rate·length) over an interval and 1 + rate·μ over a gap.
    gaps, lengths = like(low[1:] - high[:-1], rate), like(high - low, rate)
    losses = (rate * gaps).log1p() + rate * lengths[1:]
    left = torch.cat([losses.flip(0).cumsum(0).flip(0), losses.new_zeros(1)]).neg().exp()
    weights = left[1:] - left[:-1] - left[1:] * -(-rate * lengths[1:]).expm1()
    present, rows = total, math.ceil(_BLOCK / total.numel())
    for first in range(0, len(weights), rows):
        block = slice(first, first + rows)
        total = total + torch.tensordot(weights[block].to(total), integrand(low[1:][block]) - present, 1)
    a, b = _intervals(start, low, high)

    def weighted(times: np.ndarray) -> Tensor:
        piece = np.searchsorted(low, times, "right") - 1
        density = rate * left[piece] * (rate * like(times - high[piece], rate)).exp()
        return (integrand(times) - present) * density.to(total).view(-1, *[1] * total.ndim)

    if len(a):
        tolerances = settings.atol * speed, settings.rtol / speed / 10
        a, b, values = quadrature.resolve(weighted, a, b, *tolerances, "The history")
        total = total + torch.tensordot(like(quadrature.weights(a, b), values), values, 2)
    return total / rate.to(total)


class Convolution:
    """The integral of a general kernel, from the integrand as quartics on intervals and as values after gaps.

    The weights integrate the kernel's own quartics against those exactly, so a jump in either costs no accuracy.
    """

    def __init__(
        self, kernel: Kernel, integrand: Integrand, start: Start, scale: TimeScale, settings: Settings
    ) -> None:
        self.kernel, self.integrand, self.step = kernel, integrand, scale.step
        self._lattice = kernel.lattice(scale.step) if scale.step else np.empty(0)
        unit = float(kernel.table.integrate(0, kernel.support) / kernel.table(kernel.edges).max(initial=1e-300))
        self._tolerances = tuple(min(unit, kernel.support) * value for value in (settings.atol, settings.rtol))
        low, high = scale.pieces(start.t0 - kernel.support - 2 * scale.max_graininess, start.t0)
        values = integrand(low)
        self._shape = values.shape[1:]
        self._points, self._gaps, self._values = low[1:], low[1:] - high[:-1], values[1:].flatten(1)
        self._panels = Panels(low[:0], low[:0], values.new_empty(0, len(quadrature.NODES), values[0].numel()))
        self._known: tuple[bytes, Tensor] | None = None
        if (high > low).any():
            self._panels = self._resolve(*_intervals(start, low, high))

    def _resolve(self, low: np.ndarray, high: np.ndarray) -> Panels:
        atol, rtol = self._tolerances
        return quadrature.resolve(lambda t: self.integrand(t).flatten(1), low, high, atol, rtol, "The history")

    def add_interval(self, start: float, stop: float) -> None:
        old = np.searchsorted(self._panels.high, stop - self.kernel.support)
        recent = Panels(self._panels.low[old:], self._panels.high[old:], self._panels.values[old:])
        self._panels, self._known = quadrature.join(recent, self._resolve(np.array([start]), np.array([stop]))), None

    def add_point(self, time: float, gap: float, value: Tensor) -> None:
        old = np.searchsorted(self._points, time - self.kernel.support - gap)
        self._points, self._gaps = np.append(self._points[old:], time), np.append(self._gaps[old:], gap)
        self._values, self._known = torch.cat([self._values[old:], value.reshape(1, -1)]), None

    def __call__(self, times: np.ndarray, now: float) -> Tensor:
        """The integrals (T, ...) at times from `now` on. What lies beyond `now` is asked of the integrand."""
        if self._known is None or self._known[0] != times.tobytes():
            self._known = times.tobytes(), self._over_points(times, now) + self._over_panels(times, self._panels)
        total = self._known[1]
        if times.max() > now:
            total = total + self._over_panels(times, self._resolve(np.array([now]), times.max(keepdims=True)))
        return total.unflatten(1, self._shape)

    def _over_points(self, times: np.ndarray, now: float) -> Tensor:
        if self.step:
            return like(self._lattice[None, ::-1].copy(), self._values) @ self._values[-len(self._lattice) :]
        size = None if times.max() > now else 10 * (abs(now) + self.kernel.reach)
        weights = self.kernel.at_points(times[:, None] - self._points, size)
        return like(weights * self._gaps, self._values) @ self._values

    def _over_panels(self, times: np.ndarray, panels: Panels) -> Tensor | float:
        low, high, values = panels
        if not len(low):
            return 0.0
        edges = self.kernel.edges
        edges = edges[: np.searchsorted(edges, times.max() - low[0]) + 1]
        # Each row is cut at the lags of the panels' ends and at the kernel's edges.
        lags = (times[:, None] - np.union1d(low, high)).clip(0, edges[-1])
        cuts = np.sort(np.hstack([lags, np.broadcast_to(edges, (len(times), len(edges)))]))
        middles = times[:, None] - (cuts[:, :-1] + cuts[:, 1:]) / 2
        owners = np.searchsorted(low, middles) - 1
        row, column = np.nonzero((np.diff(cuts) > 0) & (owners >= 0) & (middles < high[owners]))
        a, b, owner = cuts[row, column], cuts[row, column + 1], owners[row, column]
        lags = quadrature.nodes(a, b)
        x = (((times[row] - low[owner])[:, None] - lags) / (high - low)[owner, None]).clip(0, 1)
        term, moments = self.kernel.table(lags) * quadrature.weights(a, b), []
        for _ in quadrature.NODES:
            moments.append(np.bincount(row * len(low) + owner, term @ np.ones(5), len(times) * len(low)))
            term = term * x
        weights = (np.stack(moments, 1) @ quadrature.TO_POWERS).reshape(len(times), -1)
        return like(weights, values) @ values.flatten(0, 1)
