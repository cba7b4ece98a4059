"""The step under bounds: a quadratic programme, solved by a few unconstrained steps.

A bound on a term is a one-sided spring. A soft bound's stiffness is the user's. A hard bound's is `HARD` times the
cost's own curvature, and its stretch is then taken out. Unlike an equation, a spring stays solvable where bounds on
an input and on its rate say the same thing twice.
"""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from torchznn.control.predictive.steps import Step

HARD = 1e10
_ACTIVE_SET_TRIES = 8
_INTERIOR_STEPS = 60
SIDES = np.array([-1.0, 1.0]).reshape(2, 1, 1, 1)


def diagonal(weights: ndarray) -> ndarray:
    """A writable view of the diagonals of contiguous matrices (B, H, K, K)."""
    return weights.reshape(*weights.shape[:2], -1)[..., :: weights.shape[-1] + 1]


@dataclass
class Programme:
    """`step`'s quadratic, plus ½·stiffness·(SIDES·δ − room)² wherever that difference is positive.

    `room` (2, B, H, K) is the distance from each term down to its lower bound and up to its upper one. `stiffness`
    and `curvature` (B, 1, K) belong to the springs and to the cost; `margin` (K,) is a distance too small to matter.
    """

    step: Step
    weights: ndarray
    gradient: ndarray
    room: ndarray
    stiffness: ndarray
    curvature: ndarray
    margin: ndarray

    def take(self, chosen: ndarray) -> "Programme":
        if chosen.all():
            return self
        arrays = self.weights[chosen], self.gradient[chosen], self.room[:, chosen], self.stiffness[chosen]
        return Programme(self.step.take(chosen), *arrays, self.curvature[chosen], self.margin)

    def solve(self) -> ndarray:
        """δ (B, H, K). The bounds that hold now are nearly always the right ones, or a few changes away."""
        change, unsettled = self._active_set(self.room <= self.margin, _ACTIVE_SET_TRIES)
        if unsettled.any():
            rest = self.take(unsettled)
            inner, active = rest._interior_point()
            polished, failed = rest._active_set(active, 3)
            change[unsettled] = np.where(failed[:, None, None], inner, polished)
        return change

    def _with_springs(self, stiffness: ndarray, rest: ndarray, gradient: ndarray | None = None) -> ndarray:
        weights, pull = self.weights.copy(), stiffness * rest
        diagonal(weights)[...] += stiffness[0] + stiffness[1]
        return self.step.solve(weights, (self.gradient if gradient is None else gradient) + (pull[0] - pull[1]))

    def _active_set(self, active: ndarray, tries: int) -> tuple[ndarray, ndarray]:
        """Hold the active bounds, then drop those that pull and add those that are crossed, until none changes."""
        stiffness = active * self.stiffness
        change = self._with_springs(stiffness, np.where(active, self.room, 0.0))
        stretch = SIDES * change - self.room
        following = stretch >= np.where(active, 0.0, self.margin)
        unsettled = (following != active).any((0, 2, 3))
        if self.step.defects is None and not unsettled.all():
            change = self._refined(change, stiffness, np.where(active, stretch, 0.0))
        if tries > 1 and unsettled.any():
            chosen = unsettled.copy()
            change[chosen], unsettled[chosen] = self.take(chosen)._active_set(following[:, chosen], tries - 1)
        return change, unsettled

    def _refined(self, change: ndarray, stiffness: ndarray, stretch: ndarray) -> ndarray:
        """Take the stretch out of the hard springs, and the digits that those on rates cost, by one more solve."""
        nu, hard = self.step.dynamics.nu, stretch.copy()
        hard[..., nu:-nu] = 0
        if not stiffness[..., -nu:].any() and (hard <= 0.01 * self.margin).all():
            return change
        force = stiffness * stretch
        gradient = self.gradient + (self.weights @ change[..., None])[..., 0] + (force[1] - force[0])
        return change + self._with_springs(stiffness, -hard, gradient)

    def _interior_point(self) -> tuple[ndarray, ndarray]:
        """A primal-dual path-following method, which cannot cycle: δ, and the bounds that are active there."""

        def mean(values: ndarray) -> ndarray:
            return (values * bounded).sum((0, 2, 3))[:, None, None] / bounded[:, 0].sum()

        bounded = np.isfinite(self.room)
        room = np.where(bounded, self.room, 0.0)
        change = self.step.solve(self.weights, self.gradient)
        pull = np.abs(self.gradient * change).sum((1, 2), keepdims=True) / bounded[:, 0].sum()
        gap = pull + mean(self.curvature * np.minimum(room, 0) ** 2) + 1e-200
        slack = np.maximum(room, np.sqrt(gap / self.curvature))
        force, centering, left = gap / slack, np.full_like(gap, 0.1), np.ones_like(gap)
        for _ in range(_INTERIOR_STEPS):
            stiffness = bounded / (slack / force + 1 / self.stiffness)
            reach = slack + centering * gap / force
            full = self._with_springs(stiffness, room - reach)
            more_force = bounded * (stiffness * (SIDES * full - room + reach) - force)
            more_slack = bounded * (reach - 2 * slack - slack / force * more_force)
            steepest = np.maximum(-more_force / force, -more_slack / slack).max((0, 2, 3))[:, None, None]
            size = np.abs(self.gradient * change).sum((1, 2), keepdims=True)
            running = (left > 1e-12) | (gap > 1e-14 * size)
            if not running.any():
                break
            share = running * np.nan_to_num(0.99 / np.maximum(steepest, 0.99))
            change = np.where(share > 0, change + share * (full - change), change)
            force, slack = force + share * more_force, slack + share * more_slack
            gap, centering, left = mean(force * slack), np.clip((1 - share) ** 2, 0.02, 0.5), left * (1 - share)
        return change, bounded & (force > self.curvature * slack)
