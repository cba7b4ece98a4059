"""Damped Kalman-style iteration on a batch of plans, under which the cost never rises.

The outputs are unknowns beside the inputs, so the model is evaluated at all stages at once (multiple shooting).
After each step, Newton's method closes the gaps between the stages, so that the costs which are compared are those
of the model's true responses.
"""

import copy
import enum
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy import count_nonzero, ndarray

from torchznn.control.predictive.optimizer.bounded_step import HARD, Programme
from torchznn.control.predictive.optimizer.horizon import SIDES, Horizon, dot
from torchznn.control.predictive.optimizer.kalman_step import DENSE_LIMIT, BandedStep, DenseStep, Step, times
from torchznn.control.predictive.optimizer.sensitivities import Chain
from torchznn.learning.training.damping import adapt

_NEWTON_TRIES = 8
# The error of a predicted response, as a share of its distance from the reference: in a result, and at a warm start.
_EXACT, _ROUGH = 1e-6, 0.3
# It keeps the step defined where an input has neither an effect nor a weight.
_LEAST_DAMPING = 1e-14
# A pulse response whose second half holds this many times the energy of its first grows exponentially.
_UNSTABLE = 1e3
_LEAST_TRUST = 0.1
_HARDNESS = np.array([1.0, HARD]).reshape(2, 1, 1, 1)


class Status(enum.IntEnum):
    CONVERGED = 0
    ITERATION_LIMIT = 1
    STALLED = 2
    OVERFLOW = 3


@dataclass
class Point:
    """Paths on which the model holds, with what is known there. The cost of a path that overflows is infinite."""

    path: ndarray
    jacobians: ndarray
    bends: ndarray
    terms: ndarray
    gradient: ndarray
    cost: ndarray
    chain: Chain | None = None
    totals: ndarray | None = None

    @property
    def arrays(self) -> tuple[ndarray, ...]:
        return self.path, self.jacobians, self.bends, self.terms, self.gradient, self.cost

    def take(self, chosen: ndarray) -> "Point":
        return Point(*(array[chosen] for array in self.arrays))

    def merged(self, chosen: ndarray, other: "Point") -> "Point":
        """With the `chosen` members taken from `other`, which holds only those."""
        if len(other.cost) == len(self.cost):
            return other
        for mine, theirs in zip(self.arrays, other.arrays, strict=True):
            mine[chosen] = theirs
        self.chain = self.totals = None
        return self


def _trust(ratio: ndarray) -> ndarray:
    """A step that gains `ratio` > 1 times its promise shows a flatter cost than was thought, with a further minimum."""
    return np.square(np.fmin(np.fmax(2 - ratio, _LEAST_TRUST), 1.0))


class Optimizer:
    """One optimisation, of `members` of a batch, towards `target` terms, with an `offset` (B, 1, ny) on each step."""

    #: The curvature of the cost in each input, (B, 1, nu), and the square root of its rounding error, (B,).
    scale: ndarray
    noise: ndarray
    #: For the bounds: the same curvature and the springs' stiffness, for each term.
    curvature: ndarray
    stiffness: ndarray
    #: The damping, (B,), and whether an overflow has raised it.
    damping: ndarray
    blocked: ndarray

    def __init__(
        self, stages: Horizon, members: ndarray, target: ndarray, offset: ndarray, tolerance: float, curved: bool
    ) -> None:
        self.stages, self.dynamics, self.tolerance = stages, stages.dynamics, tolerance
        self.members, self.target, self.offset = members, target, offset
        o = stages.objective
        self.bounded = o.has_box or o.has_rates or o.has_soft
        # With lags, an input's curvature at one stage may cancel against its neighbours', and would mislead.
        self.curved = curved and self.dynamics.input_lags == 1
        #: Whether gaps are closed with the help of the inputs; the first path decides, unless they must be.
        self.steered: bool | None = None
        self.must_steer = False
        self.dense = self.routine = False
        #: The share of the remaining fall in cost that a step's promise is taken to be; damping lowers it.
        self.trust: ndarray | float = 1.0

    def follow(self, last: "Optimizer") -> None:
        """Take over the survey of the sample before, if its plans were short, stable, and found in one trial."""
        if last.stages is self.stages and last.dense and last.routine:
            self.steered, self.dense, self.scale = False, True, last.scale
            if self.bounded:
                self.curvature, self.stiffness = last.curvature, last.stiffness

    def take(self, chosen: ndarray) -> Self:
        if count_nonzero(chosen) == len(chosen):
            return self
        part = copy.copy(self)
        vars(part).update({name: x[chosen] for name, x in vars(self).items() if isinstance(x, ndarray)})
        return part

    def run(self, guess: ndarray, limit: int, warm: bool) -> tuple[ndarray, ...]:
        """From a guess of the paths: the paths, their costs, each `Status` and the numbers of trials.

        A `warm` guess is the last plan, which the first step nearly always replaces, so it is settled only roughly.
        """
        self.stages.confine(guess)
        results = self._iterate(guess, limit, warm)
        status, trials = results[2:]
        self.routine = not count_nonzero(status | (trials > 1))
        if not self.routine and count_nonzero(lost := (status == Status.OVERFLOW) | np.isnan(self.scale).any((1, 2))):
            retried = self._rescue(guess[lost], lost, limit)
            better = retried[1] < results[1][lost]
            for mine, theirs in zip(results, retried, strict=True):
                mine[lost.nonzero()[0][better]] = theirs[better]
        return results

    def _rescue(self, guess: ndarray, lost: ndarray, limit: int) -> tuple[ndarray, ...]:
        """Start anew from inputs that hold the present outputs, as the guess leads where the model fails."""
        d, own = self.dynamics, (self.members[lost], self.target[lost], self.offset[lost])
        guess[:, d.past :, d.nu :] = guess[:, d.past - 1, None, d.nu :]
        second = Optimizer(self.stages, *own, self.tolerance, self.curved)
        second.must_steer = True
        return second._iterate(guess, limit, False)

    def _iterate(self, guess: ndarray, limit: int, warm: bool) -> tuple[ndarray, ...]:
        self.damping, self.blocked = np.zeros(len(guess)), np.zeros(len(guess), bool)
        self.noise = 30 * self.dynamics.eps * np.sqrt(self._energy(guess))
        part, point = self, self._start(guess, _ROUGH if warm and limit else _EXACT)
        finished: list[tuple[ndarray, ...]] = []
        for trial in range(limit + 1):
            step, change, promise = part._propose(point)
            # The first step is always tried: it may gain little and still matter to the inputs.
            if trial or not limit:
                going = (promise > part._negligible(point)) & (trial < limit)
                if not part._retire(going, point, promise, trial, finished):
                    break
                if count_nonzero(going) < len(going):
                    part, point, step = part.take(going), point.take(going), step.take(going)
                    change, promise = change[going], promise[going]
            point, promise = part._try(point, step, change, promise, rough=warm and not trial)
            going = ~(promise <= part._negligible(point))
            if not part._retire(going, point, None, trial + 1, finished):
                break
            if count_nonzero(going) < len(going):
                part, point = part.take(going), point.take(going)
        if len(finished) == 1:
            return finished[0][1:]
        members, *results = map(np.concatenate, zip(*finished, strict=True))
        return tuple(x[members.argsort()] for x in results)

    def _negligible(self, point: Point) -> ndarray:
        return self.tolerance * self.trust * point.cost + self.noise * self.noise

    def _retire(self, going: ndarray, point: Point, promise: ndarray | None, trials: int, finished: list) -> int:
        """Note the results of the members that are not `going` on, and count those that are.

        Without a `promise`, the others are known to have converged.
        """
        size, left = len(going), int(count_nonzero(going))
        if left < size:
            status = self.blocked * Status.STALLED.value
            if promise is not None:
                negligible = self._negligible(point)
                status[~(promise >= -self.tolerance * point.cost - negligible)] = Status.STALLED.value
                status[promise > negligible] = Status.ITERATION_LIMIT.value
                status[np.isinf(point.cost)] = Status.OVERFLOW.value
            results = self.members, point.path, point.cost, status, np.array([trials] * size)
            finished.append(tuple(x[~going] for x in results) if left else results)
        return left

    def _start(self, guess: ndarray, accuracy: float) -> Point:
        point = self._settle(guess.copy(), accuracy)
        if not count_nonzero(lost := np.isinf(point.cost)):
            return point
        # Newton's method does not converge from this guess, so the stages are simulated one by one.
        part, path = self.take(lost), guess[lost]
        self.dynamics.roll_out(path, part.members, part.offset)
        _, jacobians, bends = self.dynamics.linearize(path, part.members, self.curved)
        return point.merged(lost, part._point(path, jacobians, bends))

    def _try(self, point: Point, step: Step, change: ndarray, promise: ndarray, rough: bool) -> tuple[Point, ndarray]:
        """The better of the old and the new point, and the most that a step from it can promise, or NaN."""
        d, size = self.dynamics, len(change)
        stages, move = change.reshape(size, self.stages.horizon, -1), np.zeros(point.path.shape)
        move[:, d.past :] = stages[..., : d.stage]
        path = point.path + move
        self.stages.confine(path)
        trial = self._settle(path, _EXACT, self._energy(move), np.sqrt(point.cost))
        ratio = (point.cost - trial.cost) / promise
        if isinstance(step, DenseStep):
            dense, through_outputs = self.stages.dense, self._totals(trial)[..., : d.nu].reshape(size, -1)
            gradient = through_outputs + trial.gradient.take(dense.own, 1).dot(dense.slopes)
            further = step.promise_after(stages[..., : d.nu].reshape(size, -1), gradient)
        else:
            further = np.full(size, np.nan)
        self.trust = _trust(ratio)
        if count_nonzero(self.damping):
            self.trust = np.where(self.damping, _LEAST_TRUST**2, self.trust)
            self.damping, self.blocked = adapt(self.damping, ratio), self.blocked & ~(ratio > 0.75)
        if count_nonzero(good := ratio > 0.25) == size:
            return trial, further
        if rough:
            point = point.merged(~good, self.take(~good)._start(point.path[~good], _EXACT))
        better, poor = trial.cost < point.cost, ~good & (promise > self._negligible(point))
        # Damping as large as the curvature along a poor step halves it.
        along = np.where(better, 0.6, 2.0) * promise / (self.scale * np.square(stages[..., : d.nu])).sum((1, 2))
        self.damping = np.where(poor, np.fmax(self.damping, along), self.damping)
        self.blocked = np.where(poor, np.isinf(trial.cost), self.blocked)
        self.trust = np.where(poor, _LEAST_TRUST**2, self.trust)
        return point.merged(better, trial.take(better)), np.where(good, further, np.nan)

    def _propose(self, point: Point) -> tuple[Step, ndarray, ndarray]:
        """The linearised problem, the change of the terms that solves it, and the fall in cost that this promises."""
        stages, nu = self.stages, self.dynamics.nu
        whole, bend = self._second_order(point) if self.curved and not self.steered else (None, None)
        arguments = stages, point.jacobians, self._damped(bend, self.damping), point.gradient
        step: Step
        if self.dense:
            dense, change = stages.dense, np.empty(point.terms.shape)
            step, slopes = DenseStep.condensed(*arguments)
            change[:, dense.own] = own = self._solve(step, point.terms.take(dense.own, 1))
            change[:, dense.outputs] = times(slopes, own.dot(dense.inputs))
        else:
            step = BandedStep(*arguments)
            change = self._solve(step, point.terms)
        promise = point.cost - stages.cost(point.terms + change, self.target)[0]
        if whole is not None and bend is not None:
            inputs = change.reshape(len(change), stages.horizon, -1)[..., :nu]
            squares = (inputs[..., None] * inputs[..., None, :]).reshape(len(bend), -1)
            promise -= 0.5 * dot(bend.reshape(squares.shape), squares)
            if isinstance(self.trust, ndarray):
                dropped = 0.5 * dot((bend - whole).reshape(squares.shape), squares)
                self.trust = np.fmin(self.trust, _trust(1 + dropped / promise))
        return step, change, promise

    def _totals(self, point: Point) -> ndarray:
        """The total derivative (B, H, nu + ny) of the outputs' cost by each entry of the path."""
        if point.totals is None:
            d, stages, gradient = self.dynamics, self.stages, point.gradient
            if stages.objective.has_soft:
                gradient = gradient + stages.soft * stages.violations(point.terms)
            partial = np.zeros(point.path.shape)
            partial[:, d.past :] = gradient.reshape(len(gradient), stages.horizon, -1)[..., : d.stage]
            point.totals = (point.chain or Chain(d, point.jacobians)).backward(partial)[:, d.past :]
        return point.totals

    def _damped(self, bend: ndarray | None, damping: ndarray) -> ndarray:
        size, nu = len(damping), self.dynamics.nu
        result = np.zeros((size, self.stages.horizon, nu, nu)) if bend is None else bend.copy()
        result.reshape(size, -1, nu * nu)[..., :: nu + 1] += (damping + _LEAST_DAMPING)[:, None, None] * self.scale
        return result

    def _solve(self, step: Step, terms: ndarray) -> ndarray:
        if not self.bounded:
            return step.solve(step.gradient)
        return Programme(step, step.bounds.edges - SIDES * terms, self.stiffness, self.curvature).solve()

    def _second_order(self, point: Point) -> tuple[ndarray, ndarray]:
        """The curvature (B, H, nu, nu) that the model's bend in its input adds to the cost, and its convex part.

        Where the reference is out of reach, this term outweighs the move weight, and without it steps overshoot.
        """
        nu = self.dynamics.nu
        blocks = (self._totals(point)[:, :, None, nu:] @ point.bends).reshape(len(point.cost), -1, nu, nu)
        if nu == 1:
            return blocks, np.maximum(blocks, 0.0)
        values, vectors = np.linalg.eigh(np.where(np.isfinite(blocks), blocks, 0.0))
        return blocks, vectors * np.maximum(values, 0)[..., None, :] @ vectors.swapaxes(-1, -2)

    def _settle(
        self, path: ndarray, accuracy: float, moved: ndarray | None = None, rival: ndarray | None = None, tries: int = 1
    ) -> Point:
        """Close the gaps in paths whose last change had the energy `moved`, or give them an infinite cost.

        A path whose root cost is plainly above its `rival` is settled only far enough to show that.
        """
        d = self.dynamics
        values, jacobians, bends = d.linearize(path, self.members, self.curved)
        gaps = np.zeros(path.shape)
        np.subtract(values + self.offset, path[:, d.past :, d.nu :], gaps[:, d.past :, d.nu :])
        chain = Chain(d, jacobians)
        if self.steered is None:
            self._survey(chain, path)
        correction = self._steer(path, jacobians, gaps[:, d.past :, d.nu :]) if self.steered else chain.forward(gaps)
        path += correction
        if self.steered:
            self.stages.confine(path)
        else:
            # Nothing depends on the last output, so its correction is exact.
            correction[:, -1] = 0
        point = self._point(path, jacobians, bends, chain)
        energy, norm = self._energy(correction), np.sqrt(point.cost)
        # Newton's corrections shrink quadratically, which tells what the next one would be.
        left = np.sqrt(energy) if moved is None else np.sqrt(energy) * np.fmin(energy / moved, 1.0)
        settled = left <= accuracy * norm + self.noise
        if count_nonzero(settled) == len(path):
            return point
        unsettled = ~settled if rival is None else ~settled & ~(left <= 0.1 * (norm - rival))
        point.cost[unsettled] = np.inf
        again = unsettled & (energy < (np.inf if moved is None or tries == 1 else moved))
        if tries == _NEWTON_TRIES or not count_nonzero(again):
            return point
        rival = None if rival is None else rival[again]
        return point.merged(again, self.take(again)._settle(path[again], accuracy, energy[again], rival, tries + 1))

    def _steer(self, path: ndarray, jacobians: ndarray, gaps: ndarray) -> ndarray:
        """Close the gaps with the help of the inputs, since an unstable plant would magnify them on its own."""
        d, terms = self.dynamics, self.stages.terms(path)
        step = BandedStep(self.stages, jacobians, self._damped(None, np.zeros(len(path))), np.zeros(terms.shape), gaps)
        change = self._solve(step, terms).reshape(*gaps.shape[:2], -1)
        return np.concatenate([0 * path[:, : d.past], change[..., : d.stage]], 1)

    def _point(self, path: ndarray, jacobians: ndarray, bends: ndarray, chain: Chain | None = None) -> Point:
        terms = self.stages.terms(path)
        cost, gradient = self.stages.cost(terms, self.target)
        return Point(path, jacobians, bends, terms, gradient, np.fmin(cost, np.inf), chain)

    def _survey(self, chain: Chain, path: ndarray) -> None:
        """Take the scales of the problem, and whether the plant is unstable, from its responses to a first pulse."""
        d, stages, size = self.dynamics, self.stages, len(path)
        energies = np.empty((size, stages.horizon, d.nu))
        for i in range(d.nu):
            pulse = np.zeros(path.shape)
            pulse[:, d.past, i] = 1
            energies[..., i] = np.square(chain.forward(pulse)).dot(stages.gauge[0])[:, d.past :]
        sums = np.add.accumulate(energies, 1)
        early = sums[:, (stages.horizon - 1) // 2]
        self.steered = self.must_steer or bool(count_nonzero(early[sums[:, -1] > _UNSTABLE * early]))
        scale = sums[:, : d.past + 3][:, -1:] if self.steered else sums[:, -1:]
        self.scale = scale + stages.objective.move_weight.diagonal()
        self.scale[self.scale == 0] = 1
        self.dense = stages.horizon * d.nu <= DENSE_LIMIT and not self.steered and not stages.objective.has_soft
        if self.bounded:
            row = np.empty((2, size, 1, 2 * d.nu if self.dense else d.stage + d.nu))
            row[..., : d.nu] = row[..., -d.nu :] = _HARDNESS * self.scale
            if not self.dense:
                row[..., d.nu : -d.nu] = stages.objective.violation_weight
            self.curvature, self.stiffness = row.repeat(stages.horizon, 2).reshape(2, size, -1)

    def _energy(self, change: ndarray) -> ndarray:
        return np.square(change).reshape(len(change), -1).dot(self.stages.gauge.ravel())
