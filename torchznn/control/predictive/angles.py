"""Outputs that are angles in radians, for which whole turns make no difference."""

import math

import numpy as np

from torchznn.control.predictive.backend import Array, Backend
from torchznn.control.predictive.scales import training_range
from torchznn.learning.models.stepper import Stepper


class Angles:
    def __init__(self, xp: Backend, model: Stepper, angles: tuple[int, ...]) -> None:
        self.xp = xp
        self._turn = xp.asarray(math.tau * np.isin(np.arange(model.outputs), angles))
        known = training_range(xp, model, "output")
        self._trained = xp.isfinite(known).all(0)
        self._middle = xp.where(self._trained, known, 0.0).mean(0)

    def turns(self, difference: Array) -> Array:
        """The whole turns that are nearest to a difference (..., ny) of the outputs; 0 for those that are no angles."""
        return self._turn * self.xp.round(difference / math.tau)

    def for_model(self, y: Array) -> Array:
        """The outputs on the turn that the model was trained on, if it was."""
        return y - self._trained * self.turns(y - self._middle)

    def unwrapped(self, rows: Array, start: Array) -> Array:
        """Rows (B, n, ny), each reached the short way from the one before, and the first from `start` (B, ny)."""
        before = self.xp.concat([start[:, None], rows[:, :-1]], 1)
        return rows - self.turns(rows - before).cumsum(1)

    def leading_to(self, rows: Array, end: Array) -> Array:
        """The same backwards, for rows that come before `end`."""
        after = self.xp.concat([rows[:, 1:], end[:, None]], 1)
        jumps = self.turns(after - rows)
        return rows + jumps.sum(1)[:, None] - jumps.cumsum(1) + jumps
