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
from numpy import ndarray

from torchznn.control.predictive.chain import Chain
from torchznn.control.predictive.constraints import HARD, SIDES, Programme, diagonal
from torchznn.control.predictive.dynamics import Dynamics
from torchznn.control.predictive.objective import Objective, dot
from torchznn.control.predictive.steps import DENSE_LIMIT, BandedStep, DenseStep, Step, terms_of
from torchznn.learning.damping import adapt

_NEWTON_TRIES = 8
# It keeps the step defined where an input has neither an effect nor a weight.
_LEAST_DAMPING = 1e-14
# A pulse response whose second half holds this many times the energy of its first grows exponentially.
_UNSTABLE = 1e3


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

    def take(self, chosen: ndarray) -> "Point":
        return Point(*(array[chosen] for array in vars(self).values()))

    def merged(self, chosen: ndarray, other: "Point") -> "Point":
        """With the `chosen` members taken from `other`, which holds only those."""
        if len(other.cost) == len(self.cost):
            return other
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            mine[chosen] = theirs
        return self


class Optimizer:
    """One optimisation, towards the `target` terms (B, H, K), with a constant `offset` (B, 1, ny) on each step."""

    #: The curvature of the cost in each term, (B, 1, K), and the cost's rounding error as a norm, (B,).
    curvature: ndarray
    noise: ndarray

    def __init__(
        self, dynamics: Dynamics, objective: Objective, target: ndarray, offset: ndarray, tolerance: float, curved: bool
    ) -> None:
        self.dynamics, self.objective, self.target, self.offset = dynamics, objective, target, offset
        self.tolerance, self.members = tolerance, np.arange(len(target))
        # With lags, an input's curvature at one stage may cancel against its neighbours', and would mislead.
        self.curved = curved and dynamics.input_lags == 1
        self.unstable: bool | None = None
        horizon = target.shape[1]
        self.gauge = np.repeat(objective.gauge[None], dynamics.past + horizon, 0).ravel()
        self.weights = np.repeat(objective.weights[None, None], horizon, 1)
        self.weights[0, -1] = objective.last_weights

    def take(self, chosen: ndarray) -> Self:
        if chosen.all():
            return self
        part = copy.copy(self)
        for name in ("target", "offset", "members", "curvature", "noise"):
            setattr(part, name, getattr(self, name)[chosen])
        return part

    def run(self, guess: ndarray, limit: int) -> tuple[ndarray, ndarray, ndarray, ndarray]:
        """From a guess of the paths: the paths, their costs, each `Status` and the numbers of trials."""
        size = len(guess)
        self._confine(guess)
        point = self._settle(guess.copy(), None, np.full(size, np.inf), _NEWTON_TRIES)
        if (lost := np.isinf(point.cost)).any():
            point = point.merged(lost, self.take(lost)._roll_out(guess[lost]))
        paths, costs, status, trials = np.empty_like(guess), np.empty(size), np.empty(size, int), np.empty(size, int)
        part, damping, blocked = self, np.zeros(size), np.zeros(size, bool)
        for trial in range(limit + 1):
            change, promise = part._propose(point, damping)
            negligible = part.tolerance * point.cost + part.noise**2
            # The first step is always tried: from a warm start it may gain little and still matter to the inputs.
            going = promise > (negligible if trial or not limit else 0.0)
            if trial == limit or not going.all():
                done = ~going | (trial == limit)
                verdict = np.where(
                    going, Status.ITERATION_LIMIT, Status.STALLED * (blocked | ~(promise >= -negligible))
                )
                verdict[np.isinf(point.cost)] = Status.OVERFLOW
                index = part.members[done]
                paths[index], costs[index], status[index] = point.path[done], point.cost[done], verdict[done]
                trials[index] = trial
                if done.all():
                    break
                part, point, change = part.take(going), point.take(going), change[going]
                promise, damping, blocked = promise[going], damping[going], blocked[going]
            point, damping, blocked = part._try(point, change, promise, damping, blocked)
        return paths, costs, status, trials

    def _try(
        self, point: Point, change: ndarray, promise: ndarray, damping: ndarray, blocked: ndarray
    ) -> tuple[Point, ndarray, ndarray]:
        """The better of the old and the new point, the next damping, and whether an overflow caused that damping."""
        d = self.dynamics
        move = np.zeros(point.path.shape)
        move[:, d.past :] = change[..., : d.stage]
        path = point.path + move
        self._confine(path)
        trial = self._settle(path, self._energy(move), point.cost, _NEWTON_TRIES)
        ratio = (point.cost - trial.cost) / promise
        if damping.any():
            damping = adapt(damping, ratio)
        if (ratio > 0.25).all():
            return trial, damping, blocked & (ratio < 0.75)
        # Damping as large as the curvature along a poor step halves it.
        inputs = change[..., : d.nu]
        along = 2 * promise / dot(inputs, self.curvature[..., : d.nu] * inputs)
        damping = np.where(ratio > 0.25, damping, np.fmax(damping, np.where(ratio > 0, 0.3, 1.0) * along))
        better = ratio > 0
        return point.merged(better, trial.take(better)), damping, np.isinf(trial.cost)

    def _propose(self, point: Point, damping: ndarray) -> tuple[ndarray, ndarray]:
        """The change of the terms, and the fall in cost that it promises."""
        d, objective = self.dynamics, self.objective
        weights = np.repeat(self.weights, len(damping), 0)
        if self.curved and not self.unstable:
            weights[..., : d.nu, : d.nu] = self._second_order(point)
        dense = not self.unstable and weights.shape[1] * d.nu <= DENSE_LIMIT
        step = (DenseStep if dense else BandedStep)(d, point.jacobians)
        change, restraint = self._solve(step, weights, point.gradient, point.terms, damping)
        pushed = (weights @ change[..., None])[..., 0]
        pushed[..., : d.nu] -= restraint * change[..., : d.nu]
        promise = -dot(change, point.gradient + 0.5 * pushed)
        if objective.has_soft:
            promise += objective.violation_cost(point.terms) - objective.violation_cost(point.terms + change)
        return change, np.where(np.isinf(point.cost), np.nan, promise)

    def _solve(
        self, step: Step, weights: ndarray, gradient: ndarray, terms: ndarray, damping: ndarray
    ) -> tuple[ndarray, ndarray]:
        """The step inside the bounds, and what the damping has added to the weights of the inputs."""
        objective, nu = self.objective, self.dynamics.nu
        restraint = (damping + _LEAST_DAMPING)[:, None, None] * self.curvature[..., :nu]
        diagonal(weights)[..., :nu] += restraint
        if not objective.bounded:
            return step.solve(weights, gradient), restraint
        stiffness = np.where(objective.soft, objective.soft, HARD * self.curvature)
        room = objective.edges - SIDES * terms
        return Programme(step, weights, gradient, room, stiffness, self.curvature, objective.margin).solve(), restraint

    def _second_order(self, point: Point) -> ndarray:
        """The convex part of the curvature (B, H, nu, nu) that the model's bend in its input adds to the cost.

        Where the reference is out of reach, this term outweighs the move weight, and without it steps overshoot.
        """
        d, objective, gradient = self.dynamics, self.objective, point.gradient
        if objective.has_soft:
            gradient = gradient + objective.soft * objective.violations(point.terms)
        partial = np.zeros(point.path.shape)
        partial[:, d.past :] = gradient[..., : d.stage]
        multipliers = Chain(d, point.jacobians).backward(partial)[:, d.past :, None, d.nu :]
        blocks = (multipliers @ point.bends).reshape(*gradient.shape[:2], d.nu, d.nu)
        if d.nu == 1:
            return np.maximum(blocks, 0)
        values, vectors = np.linalg.eigh(np.nan_to_num(blocks, posinf=0, neginf=0))
        return vectors * np.maximum(values, 0)[..., None, :] @ vectors.swapaxes(-1, -2)

    def _settle(self, path: ndarray, moved: ndarray | None, rival: ndarray, tries: int) -> Point:
        """Close the gaps in paths whose last change had the energy `moved`, or give them an infinite cost.

        A path that is plainly worse than the `rival` cost is settled only far enough to show that.
        """
        d = self.dynamics
        values, jacobians, bends = d.linearize(path, self.members, self.curved)
        gaps = np.zeros(path.shape)
        np.subtract(values + self.offset, path[:, d.past :, d.nu :], gaps[:, d.past :, d.nu :])
        chain = Chain(d, jacobians)
        if self.unstable is None:
            self._survey(chain, path)
        if self.unstable:
            correction = self._steer(path, jacobians, gaps[:, d.past :, d.nu :])
            path += correction
            self._confine(path)
        else:
            correction = chain.forward(gaps)
            path += correction
        point = self._point(path, jacobians, bends)
        energy = self._energy(correction)
        # Newton's corrections shrink quadratically, which tells what the next one would be.
        left = np.sqrt(energy) * (1.0 if moved is None else np.fmin(energy / moved, 1.0))
        norm = np.sqrt(point.cost)
        unsettled = ~(left <= np.maximum(self.tolerance * norm, 0.1 * (norm - np.sqrt(rival))) + self.noise)
        if unsettled.any():
            point.cost[unsettled] = np.inf
            again = unsettled & (energy < (moved if moved is not None and tries < _NEWTON_TRIES else np.inf))
            if tries > 1 and again.any():
                return point.merged(
                    again, self.take(again)._settle(path[again], energy[again], rival[again], tries - 1)
                )
        return point

    def _steer(self, path: ndarray, jacobians: ndarray, gaps: ndarray) -> ndarray:
        """Close the gaps with the help of the inputs, since an unstable plant would magnify them on its own."""
        d, size = self.dynamics, len(path)
        terms, weights = terms_of(path, d.past, d.nu), np.repeat(self.weights, size, 0)
        change, _ = self._solve(BandedStep(d, jacobians, gaps), weights, 0 * terms, terms, np.zeros(size))
        return np.concatenate([0 * path[:, : d.past], change[..., : d.stage]], 1)

    def _roll_out(self, path: ndarray) -> Point:
        """Simulate stage by stage, for a guess from which Newton's method does not converge."""
        d = self.dynamics
        d.roll_out(path, self.members, self.offset)
        _, jacobians, bends = d.linearize(path, self.members, self.curved)
        return self._point(path, jacobians, bends)

    def _point(self, path: ndarray, jacobians: ndarray, bends: ndarray) -> Point:
        terms = terms_of(path, self.dynamics.past, self.dynamics.nu)
        cost, gradient = self.objective.cost(terms, self.target)
        return Point(path, jacobians, bends, terms, gradient, np.fmin(cost, np.inf))

    def _survey(self, chain: Chain, path: ndarray) -> None:
        """Take the scales of the problem, and whether the plant is unstable, from its responses to a first pulse."""
        d, objective, size = self.dynamics, self.objective, len(path)
        energies = np.empty((size, path.shape[1] - d.past, d.nu))
        for i in range(d.nu):
            pulse = np.zeros(path.shape)
            pulse[:, d.past, i] = 1
            energies[..., i] = np.square(chain.forward(pulse)[:, d.past :]) @ objective.gauge
        early, total = energies[:, : (energies.shape[1] + 1) // 2].sum(1), energies.sum(1)
        self.unstable = bool(((total > _UNSTABLE * early) & (early > 0) | np.isinf(total)).any())
        if self.unstable:
            total = energies[:, : d.past + 3].sum(1)
        total += objective.weights.diagonal()[-d.nu :]
        total = np.where(total > 0, total, 1.0)
        self.curvature = np.empty((size, 1, d.stage + d.nu))
        self.curvature[:, 0, : d.nu] = self.curvature[:, 0, d.stage :] = total
        self.curvature[..., d.nu : d.stage] = np.where(objective.gauge, objective.gauge, 1.0)[d.nu :]
        self.noise = 30 * d.eps * np.sqrt(self._energy(path))

    def _energy(self, change: ndarray) -> ndarray:
        return np.square(change).reshape(len(change), -1).dot(self.gauge)

    def _confine(self, path: ndarray) -> None:
        self.objective.confine(path[:, self.dynamics.past - 1 :, : self.dynamics.nu])
