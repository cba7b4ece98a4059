"""The objective laid out over the stages of one horizon, as flat vectors of their terms (u, y, Δu)."""

import functools
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torchznn.control.predictive.optimizer.cost import Objective
from torchznn.control.predictive.optimizer.shooting import Dynamics

#: The directions in which a term meets its lower and its upper bound.
SIDES = np.array([-1.0, 1.0]).reshape(2, 1, 1)
# It stands for no bound, and unlike infinity it can be multiplied by zero.
_FAR = 1e150


def dot(a: ndarray, b: ndarray) -> ndarray:
    """The inner product (B,) of each member's rows."""
    return (a[:, None] @ b[..., None]).ravel() if len(a) > 1 else a.dot(b[0])


class Bounds(NamedTuple):
    """The bounds on a vector of terms. Each array has that vector's length last."""

    #: Where there is a lower and an upper bound, and the bounds times `SIDES`.
    present: ndarray
    edges: ndarray
    hard: ndarray
    #: A distance from a bound that is too small to matter.
    margin: ndarray
    #: The stretch of a bound, and the change of its term, beyond which a step is refined.
    stretch_limit: ndarray
    stride_limit: ndarray


class Dense(NamedTuple):
    """How the inputs and the moves depend on the H·nu inputs U."""

    #: The places of the inputs and moves among the terms, and those of the outputs.
    own: ndarray
    outputs: ndarray
    bounds: Bounds
    #: ∂(inputs and moves)/∂U, and the same for the inputs alone.
    slopes: ndarray
    inputs: ndarray
    #: What a unit weight on each input and each move adds to the flattened Hessian.
    squares: ndarray
    #: The Hessian of the move penalty.
    moves: ndarray
    #: Where the output weights are diagonal, the weight of each entry of ∂Y/∂U.
    diagonal: ndarray | None


class Horizon:
    """What stays the same from one plan to the next, as long as the horizon does."""

    def __init__(self, dynamics: Dynamics, objective: Objective, horizon: int) -> None:
        def over_stages(inputs: ndarray | float, outputs: ndarray | float, moves: ndarray | float) -> ndarray:
            row = np.empty((1, 2 * nu + ny))
            row[:, :nu], row[:, nu:-nu], row[:, -nu:] = inputs, outputs, moves
            return row.repeat(horizon, 0).ravel()

        self.dynamics, self.objective, self.horizon = dynamics, objective, horizon
        o, nu, ny = objective, dynamics.nu, dynamics.ny
        #: (H, K, K).
        self.weights = np.zeros((horizon, 2 * nu + ny, 2 * nu + ny))
        self.output_weights = self.weights[:, nu:-nu, nu:-nu]
        self.output_weights[:], self.output_weights[-1] = o.output_weight, o.terminal_weight
        self.weights[:, -nu:, -nu:] = o.move_weight
        self._uniform = o.terminal_weight is o.output_weight
        ends = np.stack([over_stages(o.inputs[side], o.outputs[side], o.rates[side]) for side in (0, 1)])[:, None]
        self.soft = over_stages(0, o.violation_weight, 0)
        present, hard = np.isfinite(ends), self.soft == 0
        size = np.abs(np.where(present, ends, 0)).max(0)
        margin, stride = 1e-9 * size + 1e-300, over_stages(0.1, 0, 1) * size
        limits = (np.where(hard & present.any(0), x, _FAR) for x in (margin, stride))
        self.bounds = Bounds(present, np.minimum(SIDES * ends, _FAR), hard, margin, *limits)
        #: The weight of each entry of a path when the size of a change is measured.
        self.gauge = np.zeros((dynamics.past + horizon, nu + ny))
        self.gauge[:, nu:] = o.gauge
        self._low, self._high = o.inputs
        # A move that lies on its bound comes out a few roundings off.
        self._down, self._up = o.rates * (1 + 1e-13)
        self._ramps = [
            (envelope, slice(None) if limited.all() else limited, np.arange(horizon + 1)[:, None] * rate[limited])
            for envelope, rate in zip((np.maximum, np.minimum), o.rates, strict=True)
            if (limited := np.isfinite(rate)).any()
        ]

    @functools.cached_property
    def dense(self) -> Dense:
        nu, columns = self.dynamics.nu, self.horizon * self.dynamics.nu
        inputs = np.eye(columns).reshape(-1, nu, columns)
        moves = np.diff(inputs, axis=0, prepend=0)
        slopes, alone = (np.concatenate([inputs, x], 1).reshape(-1, columns) for x in (moves, 0 * moves))
        (own,), (outputs,) = self.bounds.hard.nonzero(), self.soft.nonzero()
        penalty = moves.reshape(-1, columns).T @ (self.objective.move_weight @ moves).reshape(-1, columns)
        bounds = Bounds(*(x[..., own].copy() for x in self.bounds))
        squares = (slopes[:, :, None] * slopes[:, None]).reshape(len(slopes), -1)
        weights = self.output_weights.diagonal(0, 1, 2).reshape(-1, 1)
        diagonal = (
            weights.repeat(columns, 1) if np.count_nonzero(weights) == np.count_nonzero(self.output_weights) else None
        )
        return Dense(own, outputs, bounds, slopes, alone, squares, penalty, diagonal)

    def terms(self, path: ndarray) -> ndarray:
        past, nu = self.dynamics.past, self.dynamics.nu
        moves = path[:, past:, :nu] - path[:, past - 1 : -1, :nu]
        return np.concatenate([path[:, past:], moves], 2).reshape(len(path), -1)

    def weigh(self, terms: ndarray) -> ndarray:
        width = self.weights.shape[-1]
        result = terms.reshape(-1, width).dot(self.weights[0]).reshape(terms.shape)
        if not self._uniform:
            result[:, -width:] = terms[:, -width:].dot(self.weights[-1])
        return result

    def cost(self, terms: ndarray, target: ndarray) -> tuple[ndarray, ndarray]:
        """The cost (B,), and its gradient without the soft bounds' share."""
        errors = terms - target
        gradient = self.weigh(errors)
        total = dot(errors, gradient)
        if self.objective.has_soft:
            total += np.square(self.violations(terms)).dot(self.soft)
        return 0.5 * total, gradient

    def violations(self, terms: ndarray) -> ndarray:
        return terms - np.minimum(np.maximum(terms, -self.bounds.edges[0]), self.bounds.edges[1])

    def confine(self, path: ndarray) -> None:
        """Bring a path's inputs inside the hard bounds: it makes a guess feasible, and takes rounding off a step."""
        inputs = path[:, self.dynamics.past - 1 :, : self.dynamics.nu]
        self._box(inputs[:, 1:])
        if not self._ramps:
            return
        moves = inputs[:, 1:] - inputs[:, :-1]
        if np.count_nonzero((moves < self._down) | (moves > self._up)):
            for envelope, limited, ramp in self._ramps:
                level = inputs[..., limited] - ramp
                inputs[..., limited] += envelope.accumulate(level, 1) - level
            self._box(inputs[:, 1:])

    def _box(self, inputs: ndarray) -> None:
        if self.objective.has_box:
            np.minimum(np.maximum(inputs, self._low), self._high, out=inputs)
