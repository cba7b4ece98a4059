"""The step under bounds: a quadratic programme, solved by a few unconstrained steps.

A bound on a term is a one-sided spring. A soft bound's stiffness is the user's. A hard bound's is `HARD` times the
cost's own curvature, and its stretch is then taken out. Unlike an equation, a spring stays solvable where bounds on
an input and on its rate say the same thing twice.
"""

from dataclasses import dataclass

import numpy as np
from numpy import count_nonzero, ndarray

from torchznn.control.predictive.optimizer.horizon import SIDES
from torchznn.control.predictive.optimizer.kalman_step import Step

HARD = 1e10
_ACTIVE_SET_TRIES, _CAUTIOUS_TRIES = 13, 9
# A crossed bound is taken in at once if it is crossed by this share of the worst one's excess.
_WORST_SHARE = 0.7
_INTERIOR_STEPS = 60


@dataclass
class Programme:
    """`step`'s quadratic, plus ½·stiffness·(SIDES·δ − room)² wherever that difference is positive.

    `room` (2, B, n) is the distance from each term down to its lower bound and up to its upper one. `stiffness`
    and `curvature` (B, n) belong to the springs and to the cost.
    """

    step: Step
    room: ndarray
    stiffness: ndarray
    curvature: ndarray

    def take(self, chosen: ndarray) -> "Programme":
        if count_nonzero(chosen) == len(chosen):
            return self
        arrays = self.room[:, chosen], self.stiffness[chosen], self.curvature[chosen]
        return Programme(self.step.take(chosen), *arrays)

    def solve(self) -> ndarray:
        """δ (B, n). The bounds that hold now are nearly always the right ones, or a few changes away."""
        change, unsettled = self._active_set(self.room <= self.step.bounds.margin, _ACTIVE_SET_TRIES)
        if count_nonzero(unsettled):
            rest = self.take(unsettled)
            inner, active = rest._interior_point()
            polished, failed = rest._active_set(active, 3)
            change[unsettled] = np.where(failed[:, None], inner, polished)
        return change

    def _with_springs(self, stiffness: ndarray, rest: ndarray) -> ndarray:
        pull = stiffness * rest
        return self.step.solve(self.step.gradient + (pull[0] - pull[1]), stiffness[0] + stiffness[1])

    def _active_set(self, active: ndarray, tries: int) -> tuple[ndarray, ndarray]:
        """Hold the active bounds, then drop those that pull and add those that are crossed, until none changes."""
        stiffness, held = active * self.stiffness, count_nonzero(active)
        change = self._with_springs(stiffness, self.room) if held else self.step.solve(self.step.gradient)
        stretch = SIDES * change - self.room
        following = (stretch >= self.step.bounds.margin) | (active & (stretch >= 0.0))
        changed = following != active
        unsettled = changed.any((0, 2)) if count_nonzero(changed) else np.zeros(len(change), bool)
        left = count_nonzero(unsettled)
        if held and left < len(change):
            self._refine(change, stiffness, stretch * active, unsettled)
        if left and tries > 1:
            # Holding the worst bounds frees many of the others, which would have to be dropped again.
            excess = stretch * ~active * np.sqrt(self.curvature)
            worst = excess.max((0, 2))[:, None]
            following &= active | (excess >= _WORST_SHARE * worst)
            if tries <= _CAUTIOUS_TRIES:
                # Adding and dropping at once can cycle, so the last tries drop only where nothing is crossed.
                following |= active & (following & ~active).any((0, 2))[:, None]
            chosen = unsettled.copy()
            change[chosen], unsettled[chosen] = self.take(chosen)._active_set(following[:, chosen], tries - 1)
        return change, unsettled

    def _refine(self, change: ndarray, stiffness: ndarray, stretch: ndarray, unsettled: ndarray) -> None:
        """Where it shows, take out the stretch of the hard springs and the digits that they cost a long step."""
        bounds = self.step.bounds
        stretched, long = stretch > bounds.stretch_limit, np.abs(change) > bounds.stride_limit
        if not count_nonzero(stretched) and not count_nonzero(long):
            return
        if count_nonzero(chosen := (stretched[0] | stretched[1] | long).any(1) & ~unsettled):
            step, stiffness = self.take(chosen).step, stiffness[:, chosen]
            # A hard spring's force counts twice: once as the multiplier that it has found, and once as a spring.
            force = stiffness * stretch[:, chosen] * (1 + bounds.hard)
            gradient = step.gradient + step.weigh(change[chosen]) + (force[1] - force[0])
            change[chosen] += step.respond(gradient, stiffness[0] + stiffness[1])

    def _interior_point(self) -> tuple[ndarray, ndarray]:
        """A primal-dual path-following method, which cannot cycle: δ, and the bounds that are active there."""

        def mean(values: ndarray) -> ndarray:
            return (values * bounded).sum((0, 2))[:, None] / count_nonzero(bounded)

        bounded = self.step.bounds.present
        room = self.room * bounded
        change = self.step.solve(self.step.gradient)
        pull = np.abs(self.step.gradient * change).sum(1, keepdims=True) / count_nonzero(bounded)
        gap = pull + mean(self.curvature * np.minimum(room, 0) ** 2) + 1e-200
        slack = np.maximum(room, np.sqrt(gap / self.curvature))
        force, centering, left = gap / slack, np.full_like(gap, 0.1), np.ones_like(gap)
        for _ in range(_INTERIOR_STEPS):
            running = (left > 1e-12) | (gap > 1e-14 * np.abs(self.step.gradient * change).sum(1, keepdims=True))
            if not count_nonzero(running):
                break
            stiffness = bounded / (slack / force + 1 / self.stiffness)
            reach = slack + centering * gap / force
            full = self._with_springs(stiffness, room - reach)
            more_force = bounded * (stiffness * (SIDES * full - room + reach) - force)
            more_slack = bounded * (reach - 2 * slack - slack / force * more_force)
            steepest = -np.minimum(more_force / force, more_slack / slack).min((0, 2))[:, None]
            share = running * 0.99 / np.maximum(steepest, 0.99)
            change, force, slack = (
                change + share * (full - change),
                force + share * more_force,
                slack + share * more_slack,
            )
            gap, centering, left = mean(force * slack), np.clip((1 - share) ** 2, 0.02, 0.5), left * (1 - share)
        return change, bounded & (force > self.curvature * slack)
