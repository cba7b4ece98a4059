"""The two point delays: where they reach back to, and where they make the trajectory lose smoothness."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.quadrature import like
from torchznn.clifford.timescale import WATERSHED, TimeScale
from torchznn.core.errors import InputError
from torchznn.core.results import to_numpy
from torchznn.core.signals import Signal

# Jumps in higher derivatives than this are left to the error control.
_SMOOTHEST = 3
_SEARCH_POINTS = 33
_MAX_KINKS = 200_000


class Delay:
    """A delay d(t) from 0 to `bound`, on a scale that reaches into the past."""

    def __init__(self, signal: Signal, bound: float, scale: TimeScale) -> None:
        self.signal, self.bound, self.scale = signal, bound, scale.with_past()
        self._dense = self.scale.is_real

    @property
    def reach(self) -> float:
        """The longest delay once a time in a gap has taken the nearest point."""
        if step := self.scale.step:
            return step * np.floor(self.bound / step + WATERSHED + 1e-6)
        return self.bound and self.bound + self.scale.max_graininess * (WATERSHED + 1e-6)

    def values(self, t: Tensor) -> Tensor:
        """d(t) in float64, checked."""
        values = self.signal.values(t.to(self.signal.device)).to(t)
        inside = values.clamp(0, self.bound)
        if torch.equal(inside, values):
            return values
        if (bad := ~((inside - values).abs() <= 2e-7 * self.bound)).any():
            value, time = values[bad][0].item(), t[bad][0].item()
            cause = f"above max_delay={self.bound:g}. Raise max_delay" if value > 0 else "but it must be 0 or more"
            raise InputError(f"{self.signal.name} is {value:.6g} at t = {time:.6g}, {cause}.")
        return inside

    def check(self, start: float, stop: float) -> None:
        """Look at d on the scale from `start` to `stop`, so that a bad delay is named before any work is done."""
        first, last = self.signal.span
        times = self.scale.locate(np.linspace(max(start, first), min(stop, last), 1 if self.signal.constant else 1009))
        with torch.no_grad():
            self.values(torch.from_numpy(times[1].clip(first, last)))

    def back(self, t: Tensor) -> Tensor:
        """The time of the scale nearest to t − d(t)."""
        times = t - self.values(t)
        if self._dense:
            return times
        if times.requires_grad:
            raise InputError(
                f"{self.signal.name} asks for a gradient, but on a scale with gaps the trajectory jumps with the "
                "delay. Detach it, or use the reals."
            )
        return like(self.scale.locate(to_numpy(times))[1], times)

    @torch.no_grad()
    def arrivals(self, sources: np.ndarray, start: float, stop: float) -> np.ndarray:
        """The times t from `start` to `stop` at which t − d(t) passes one of the `sources`."""

        def passed(t: np.ndarray, source: np.ndarray) -> np.ndarray:
            # The delay need not make sense in a gap.
            t = t if self._dense else self.scale.locate(t)[1]
            return t - to_numpy(self.values(torch.from_numpy(t.ravel()))).reshape(t.shape) > source

        if self.signal.constant:
            return sources + to_numpy(self.values(torch.from_numpy(sources)))
        grid = (sources[:, None] + np.linspace(0, 1.001 * self.bound, _SEARCH_POINTS)).clip(start, stop)
        side = passed(grid, sources[:, None])
        row, column = np.nonzero(side[:, :-1] != side[:, 1:])
        low, high, first = grid[row, column], grid[row, column + 1], side[row, column]
        for _ in range(48 if len(row) else 0):
            middle = (low + high) / 2
            same = passed(middle, sources[row]) == first
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        return high


def kinks(
    delays: Sequence[Delay], scale: TimeScale, start: float, stop: float, jumps: Sequence[tuple[float, int]]
) -> np.ndarray:
    """The times in the scale's intervals at which a low derivative of the state jumps.

    `jumps` holds the known (time, order), where order 0 is a jump of the state and 1 a jump of its rate.
    Each delay passes a jump on, one order smoother. A delayed value also jumps at the middle of a gap.
    """
    low, high = scale.pieces(start - max((delay.reach for delay in delays), default=0.0), stop)
    found = np.array([time for time, _ in jumps])
    known = np.array([order for _, order in jumps])
    sources = [found[known == order] for order in range(_SMOOTHEST + 1)]
    sources[0] = np.r_[sources[0], high[:-1] + WATERSHED * (low[1:] - high[:-1])]
    sources[1] = np.r_[sources[1], low[1:][(high > low)[1:]], high[:-1][(high > low)[:-1]]]
    for order in range(_SMOOTHEST):
        if 0 < len(sources[order]) < _MAX_KINKS:
            times = np.concatenate([[], *(delay.arrivals(sources[order], start, stop) for delay in delays)])
            piece = np.searchsorted(low, times, "right") - 1
            inside = (piece >= 0) & (times > start) & (times < high[piece])
            sources[order + 1] = np.unique(np.r_[sources[order + 1], times[inside]])
    return np.unique(np.concatenate(sources[1:]))
