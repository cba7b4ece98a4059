"""Judging an adaptive run as it goes: whether it will reach its end, and what has made its step collapse."""

import collections
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.modes import to_numpy
from torchznn.core.ode.flow import Flow
from torchznn.core.ode.stepper import Accuracy, Evaluator, Trial
from torchznn.core.tensors import irregular_like

# The pace is judged over the work of this many evaluations, and over at least so many steps.
_WINDOW = 1500
_WINDOW_STEPS = 20
# A run is hopeless if it needs so many times its budget for so many windows in a row, without gaining speed,
# and with a pace that varies by less than the third number. One that keeps falling is a transient or a pole.
_HOPELESS = ((3.0, 5, 30.0), (1.2, 12, 1e3), (1.2, 40, math.inf))
_GAINING = 1.5
# Chatter shows sooner: in so many steps in a row, this share is rejected, and the second half gets about as far.
_CHATTER_STEPS = 400
_CHATTER_REJECTIONS = 0.48
_CHATTER_SPREAD = 30
# It may take this share of the budget that is left.
_CHATTER_BUDGET = 0.2
# The members' errors are compared over this many steps before the budget ends.
_LAST_STEPS = 32
# A member whose error is this share of the worst needs steps nearly as short.
_AS_BAD = 0.03
# Below this share of the tolerance, errors are not what limits the step.
_IDLE = 1e-3

# A step is near the resolution of time below this share of the time elapsed, or this many roundings of the time.
_SHORT = 1e-13
_ROUNDINGS = 64
# No finite solution is followed with steps below this share of the time elapsed.
_VANISHING = 1e-20
# What shortened a step lies within so many resolutions; so many of those further on, a pole has fallen off.
_NEAR = 64
_POLE_HEIGHT = 3.0
_VANISHED = 30
# A switch is this many times the change of the field on either side of it.
_STEADY = 1e4


def resolution(elapsed: float, now: float) -> float:
    """The step below which the rounding of time can matter."""
    return max(_SHORT * elapsed, _ROUNDINGS * math.ulp(now))


def vanishes(dt: float, elapsed: float) -> bool:
    return not dt > _VANISHING * elapsed + 1e-300


def member_errors(flow: Flow, error: Tensor) -> np.ndarray:
    """Each member's error as a share of its tolerance; infinite if it is not a number."""
    return np.nan_to_num(to_numpy(flow.member_norms(error)), nan=math.inf, posinf=math.inf)


def to_blame(errors: np.ndarray) -> np.ndarray:
    """The members that keep the steps short."""
    worst = errors.max()
    return np.asarray(errors >= (_AS_BAD * worst if worst > _IDLE else 0.0))


class Pace:
    """The budget of steps, and whether a steady crawl shows already that it will be spent.

    Attributes:
        spent: the steps tried so far that count against the budget.
        step: the mean advance of a step in the last window.
        rejections: the share of those steps that were rejected.
        errors: each member's largest error while the run has been in doubt.
    """

    def __init__(self, budget: int, start: float, stop: float, horizon: float) -> None:
        self.budget = budget
        self.horizon = max(stop, horizon)
        self.stop = stop
        self.spent = 0
        self.step = 0.0
        self.rejections = 0.0
        self.errors: Any = 0.0
        self._needs: list[float] = []
        self._recent: collections.deque[tuple[float, bool]] = collections.deque(maxlen=_CHATTER_STEPS)
        self._chatter = 0
        self._open(start, 0)

    def _open(self, now: float, evaluations: int) -> None:
        self._since, self._work = now, evaluations
        self._tried = self._rejected = 0

    @property
    def in_doubt(self) -> bool:
        return bool(self._needs or self._chatter) or self.budget - self.spent <= _LAST_STEPS

    @property
    def hopeless(self) -> bool:
        for need, count, spread in _HOPELESS:
            recent = self._needs[-count:]
            if len(recent) == count and need < min(recent) and max(recent) < spread * min(recent):
                return True
        return False

    def count(self, now: float, evaluations: int, passed: bool) -> None:
        """Count a step that has left the run at the time `now`."""
        self.spent += 1
        self._tried += 1
        self._rejected += not passed
        self._recent.append((now, passed))
        if self._chatter or self.spent % _LAST_STEPS == 0:
            self._chatter = self._chatter + 1 if self._chatters() else 0
        if evaluations < self._work + _WINDOW or self._tried < _WINDOW_STEPS:
            return
        step = (now - self._since) / self._tried
        need = (self.stop - now) / max(step * (self.budget - self.spent), 1e-300)
        if need > 1 and step <= _GAINING * self.step:
            self._needs.append(need)
        elif not self._chatter:
            self._needs, self.errors = [], 0.0
        self.step, self.rejections = step, self._rejected / self._tried
        self._open(now, evaluations)

    def _chatters(self) -> bool:
        if len(self._recent) < _CHATTER_STEPS:
            return False
        rejections = sum(not passed for _, passed in self._recent) / _CHATTER_STEPS
        first, middle, now = (self._recent[index][0] for index in (0, _CHATTER_STEPS // 2, -1))
        step = (now - first) / _CHATTER_STEPS
        steady = (middle - first) / _CHATTER_SPREAD <= now - middle <= _CHATTER_SPREAD * (middle - first)
        slow = self.horizon - now > _CHATTER_BUDGET * step * (self.budget - self.spent)
        if chatters := steady and slow and rejections > _CHATTER_REJECTIONS:
            self.step, self.rejections = step, rejections
        return chatters

    @property
    def chatters(self) -> bool:
        return self._chatter > _LAST_STEPS

    def forgive(self, errors: np.ndarray, failed: np.ndarray, order: int) -> None:
        """Charge the members that go on only with the steps that they would have needed alone."""
        rest = np.where(failed, 0.0, errors).max()
        self.spent = int(self.spent * min(rest, 1.0) ** (1 / order))
        self._recent.clear()
        self._chatter = 0
        self._needs, self.errors = [], 0.0


@dataclass(frozen=True)
class Obstacle:
    """What the field does as a function of time, just ahead of a step that has collapsed.

    Attributes:
        until: the time up to which this holds.
        poles: the members whose rate is unbounded or not finite there, (*batch).
        before_jump, jump: the last time before a jump and the first after it; the latter is None if there is none.
    """

    until: float
    poles: np.ndarray
    before_jump: float
    jump: float | None


@torch.no_grad()
def look_ahead(evaluator: Evaluator, accuracy: Accuracy, y: Tensor, now: float, reach: float) -> Obstacle:
    """Tell a jump in time from a pole, and both from a state that is merely fast, by holding the state still."""
    flow, segment, scale = evaluator.flow, evaluator.segment, accuracy.scale(y, y)

    def rate(time: float, state: Tensor = y) -> Tensor:
        frame = flow.frames(torch.full((1,), time, dtype=torch.float64, device=y.device))[0]
        return evaluator.rate(frame, state) / scale

    def distance(a: Tensor, b: Tensor) -> float:
        return float(member_errors(flow, a - b).max())

    low = min(max(now, segment.first), segment.last)
    until = now + _NEAR * reach
    high = min(max(until, low), segment.last)
    before, after = rate(low), rate(high)
    change = distance(before, after)
    while change > 0 and low < (middle := (low + high) / 2) < high and high - low > reach / _NEAR**2:
        between = rate(middle)
        if distance(before, between) >= distance(between, after):
            high, after = middle, between
        else:
            low, before = middle, between
    # A side that lies outside the segment says nothing.
    sides = [(before, low - _NEAR**2 * reach), (after, high + _NEAR**2 * reach)]
    sides = [(near, time) for near, time in sides if segment.first <= time <= segment.last]
    poles = ~np.isfinite(member_errors(flow, before))
    if sides:
        height = np.max([member_errors(flow, near) for near, _ in sides], 0)
        surroundings = np.max([member_errors(flow, rate(time)) for _, time in sides], 0)
        # The pole of a gain is none if the error that it multiplies has vanished to within the tolerance.
        nearby = y + scale * irregular_like(y)
        doubt = np.max(
            [member_errors(flow, rate(time, nearby) - near) for near, time in ((before, low), (after, high))], 0
        )
        poles |= ~np.isfinite(height) | (height > _POLE_HEIGHT * surroundings + _VANISHED * doubt)
    jumps = distance(before, after) >= change / 2 > 0 and distance(before, after) * reach > _IDLE
    return Obstacle(until, np.asarray(poles), low, high if jumps else None)


def across_switch(evaluator: Evaluator, accuracy: Accuracy, y: Tensor, slope: Tensor, clock: float, dt: float) -> Trial:
    """Euler's step, which passes if the field switches with the state within it, and is steady on both sides.

    No step can place such a switch more closely than the rounding of the state allows, whatever the tolerance.
    """
    frame, scale = evaluator.frame(clock), accuracy.scale(y, y)
    end = y + dt * slope
    after = evaluator.rate(frame, end)
    with torch.no_grad():
        before = evaluator.rate(frame, y)
        drifts = (evaluator.rate(frame, y - dt * before) - before, evaluator.rate(frame, end + dt * after) - after)
        jump, *drift = (float(evaluator.flow.norm(change / scale)) for change in (after - before, *drifts))
    passed = math.inf > jump > _STEADY * sum(drift) and jump * dt > 1
    return Trial(passed, end, after, [y, dt * slope], torch.zeros_like(scale), dt)
