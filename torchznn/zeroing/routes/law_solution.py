"""A law solved on its own: E(t) from E at the start, with no linear algebra in it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchznn.core.jacobians import as_real, from_real
from torchznn.core.ode.adaptive import integrate
from torchznn.core.ode.flow import Flow, Linearization, Settings
from torchznn.zeroing.laws.law import Drive, Law, Moment, layer_width, newton_slopes
from torchznn.zeroing.routes.law_flow import TimeMap

Moments = Callable[[Tensor], Sequence[Moment]]


class _Cursor:
    """An integration that goes on from where it was last asked, so that chunks of times cost one pass."""

    def __init__(self, flow: Flow, state: Tensor, start: Tensor, settings: Settings) -> None:
        self.flow, self.origin, self.settings = flow, (start, state), settings
        self.time, self.state = self.origin
        self.evaluations = 0

    def __call__(self, t: Tensor) -> Tensor:
        if t[0] < self.time:
            self.time, self.state = self.origin
        later = t[t > self.time]
        states, stats = integrate(self.flow, self.state, torch.cat([self.time[None], later]), self.settings)
        self.evaluations += stats["evaluations"]
        self.time, self.state = t[-1].maximum(self.time), states[-1]
        return torch.cat([states[:1].expand(len(t) - len(later), *self.state.shape), states[1:]])


class _LawFlow(Flow):
    """The law on states (*batch, r, c, 1 + order): each entry with its integrals is a member of its own."""

    def __init__(self, law: Law, moments: Moments, dims: int, layer: float) -> None:
        super().__init__(self._rate, dims)
        self.law, self.moments, self.layer = law, moments, layer

    def frames(self, t: Tensor) -> Sequence[Moment]:
        return self.moments(t)

    def _rate(self, moment: Moment, state: Tensor, slopes: str = "exact") -> Tensor:
        error, *integrals = state.unbind(-1)
        drive = Drive(self.law, moment, integrals, self.layer, slopes=slopes)
        return torch.stack([drive(error), *drive.state_rates], -1)

    def linearize(self, frames: Sequence[Moment], points: Tensor, cautious: bool) -> Sequence[Linearization]:
        return self.jacobians(functools.partial(self._rate, slopes=newton_slopes(cautious)), frames, points)


class _ClockFlow(Flow):
    """τ' = γ(t), the clock on which a law with a changing gain runs at gain 1."""

    def __init__(self, moments: Moments, rate: Callable[[Moment, Tensor], Tensor], dims: int) -> None:
        super().__init__(rate, dims)
        self.moments = moments

    def frames(self, t: Tensor) -> Sequence[Moment]:
        return self.moments(t)

    def can_linearize(self, y: Tensor) -> bool:
        return False


class ErrorPath:
    """E(t) and its integrals, for errors (*batch, r, c).

    Args:
        law: the law.
        moments: its gain and noise at given times.
        start: the error and its integrals at the time `origin`.
        origin: a 0-dim float64 tensor.
        settings: called only if the law has to be integrated, for tolerances that apply to E.
    """

    def __init__(
        self, law: Law, moments: Moments, start: Sequence[Tensor], origin: Tensor, settings: Callable[[], Settings]
    ) -> None:
        self.law, self.start, self.origin = law, start[0], origin
        self._map = TimeMap(law.activate, as_real(self.start)) if law.pure and not law.linear else None
        self._explicit = law.pure and (self._map is None or self._map.valid)
        self._cursor: _Cursor | None = None
        if not self._explicit:
            chosen = settings()
            flow = _LawFlow(law, moments, self.start.ndim - (0 if law.elementwise else 2), layer_width(chosen))
            self._cursor = _Cursor(flow, torch.stack(list(start), -1), origin, chosen)
        elif not law.steady:
            clock = self.start.new_zeros(*self.start.shape[:-2], 1, 1, dtype=torch.float64)
            chosen = settings()
            # An absolute error in τ is a relative one in E.
            chosen = dataclasses.replace(chosen, rtol=chosen.rtol / 100, atol=chosen.rtol / 100)
            self._cursor = _Cursor(_ClockFlow(moments, self._pace, clock.ndim), clock, origin, chosen)

    @property
    def evaluations(self) -> int:
        return self._cursor.evaluations if self._cursor else 0

    def _pace(self, moment: Moment, clock: Tensor) -> Tensor:
        gain: Any = self.law.adapt(moment.t, self._after(clock)) if self.law.adaptive else moment.gain
        return gain.double().expand_as(clock)

    def _after(self, clock: Tensor) -> Tensor:
        if self._map is None:
            decay = torch.exp(-clock).to(self.start.real.dtype)
            # Products with numbers near underflow are very slow, and these are far below any tolerance.
            return decay.where(decay > torch.finfo(decay.dtype).tiny ** 0.5, 0) * self.start
        real = self._map(clock[..., None] if self.start.is_complex() else clock)
        return from_real(real.to(self.start.real.dtype), self.start)

    def __call__(self, t: Tensor) -> Sequence[Tensor]:
        """The error and its integrals at increasing times (T,), each (T, *batch, r, c)."""
        if self._cursor is None:
            elapsed = (t - self.origin).clamp(min=0).view(-1, *[1] * self.start.ndim)
            return [self._after(elapsed * self.law.gain.to(elapsed)[..., None, None])]
        return [self._after(self._cursor(t))] if self._explicit else self._cursor(t).unbind(-1)
