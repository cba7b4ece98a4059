"""The two point delays: their bounds, and where they reach back to."""

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.timescale import WATERSHED, TimeScale
from torchznn.core.errors import InputError
from torchznn.core.quadrature import like
from torchznn.core.results.base import to_numpy
from torchznn.core.signals.base import Signal


class Delay:
    """A delay d(t) from 0 to `bound`, on a scale that reaches into the past."""

    def __init__(self, signal: Signal, bound: float, scale: TimeScale) -> None:
        self.signal, self.bound, self.scale = signal, bound, scale.with_past()
        self._dense = self.scale.is_real
        self._fixed: Tensor | None = None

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
        if self._fixed is None:
            times = t - (values := self.values(t))
            self._fixed = values[0] if self.signal.constant else None
        else:
            times = t - self._fixed
        if self._dense:
            return times
        if times.requires_grad:
            raise InputError(
                f"{self.signal.name} asks for a gradient, but on a scale with gaps the trajectory jumps with the "
                "delay. Detach it, or use the reals."
            )
        return like(self.scale.locate(to_numpy(times))[1], times)
