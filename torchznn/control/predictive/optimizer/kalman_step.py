"""The Kalman-style step: the minimum of a quadratic in the stages' terms, under the linearised model.

A stage's terms are its input, its output and its move, (u, y, Δu). With the move penalty as a random-walk prior
and the reference as a measurement, the minimum is the Kalman smoother's estimate of the inputs. Both solvers find
it from the information form, which, unlike the covariance form, takes zero weights.
"""

import copy
import functools
from typing import Self

import numpy as np
import torch
from numpy import ndarray
from scipy.linalg.lapack import dgbsv, dposv

from torchznn.control.predictive.optimizer.horizon import Bounds, Horizon, dot
from torchznn.control.predictive.optimizer.sensitivities import sensitivities, strided
from torchznn.control.predictive.optimizer.shooting import pieces

#: Up to this many unknown inputs, the dense form is the faster.
DENSE_LIMIT = 32
# Up to this many members, a loop over LAPACK's calls is faster than torch's batched ones.
_LOOP_LIMIT = 24


class Step:
    """Minimises ½ δᵀ·weights·δ + gradientᵀ·δ over the changes δ (B, n) of some terms, as the model allows them."""

    stages: Horizon
    bounds: Bounds
    gradient: ndarray

    def take(self, chosen: ndarray) -> Self:
        """The same for some members."""
        part = copy.copy(self)
        vars(part).update({name: x[chosen] for name, x in vars(self).items() if isinstance(x, ndarray)})
        return part

    def weigh(self, change: ndarray) -> ndarray:
        """weights·δ."""
        raise NotImplementedError

    def solve(self, gradient: ndarray, springs: ndarray | None = None) -> ndarray:
        """δ, with `springs` added to the diagonal of the weights; NaN for a member that has no minimum."""
        raise NotImplementedError

    def respond(self, gradient: ndarray, springs: ndarray) -> ndarray:
        """What a further gradient adds to δ."""
        return self.solve(gradient, springs)


class DenseStep(Step):
    """Has only the inputs and the moves as its terms, with the outputs eliminated. It is cubic in the horizon."""

    def __init__(self, stages: Horizon, hessian: ndarray, gradient: ndarray) -> None:
        self.stages, self.bounds, self.hessian, self.gradient = stages, stages.dense.bounds, hessian, gradient
        self._factors: ndarray | None = None

    @classmethod
    def condensed(cls, stages: Horizon, jacobians: ndarray, bend: ndarray, gradient: ndarray) -> tuple[Self, ndarray]:
        """The step for a gradient by all terms and a `bend` (B, H, nu, nu) on the inputs, and ∂Y/∂U."""
        d, dense, size, columns = stages.dynamics, stages.dense, len(bend), stages.horizon * stages.dynamics.nu
        outputs, hessian = np.empty((*jacobians.shape[:3], columns)), np.empty((size, columns, columns))
        slopes = outputs.reshape(size, -1, columns)
        for own, by_stage, flat, square in pieces(columns**2, jacobians, outputs, slopes, hessian):
            by_stage[...] = sensitivities(d, own)[:, d.past :, d.nu :]
            weighted = stages.output_weights @ by_stage if dense.diagonal is None else dense.diagonal * flat
            np.matmul(flat.swapaxes(1, 2), weighted.reshape(flat.shape), square)
            square += dense.moves
        strided(hessian, 0, bend.shape, (columns**2, d.nu * (columns + 1), columns, 1))[...] += bend
        through_outputs = times(slopes.swapaxes(1, 2), gradient.take(dense.outputs, 1))
        return cls(stages, hessian, gradient.take(dense.own, 1) + through_outputs.dot(dense.inputs.T)), slopes

    def weigh(self, change: ndarray) -> ndarray:
        inputs = self.stages.dense.inputs
        return times(self.hessian, change.dot(inputs)).dot(inputs.T)

    def solve(self, gradient: ndarray, springs: ndarray | None = None) -> ndarray:
        dense = self.stages.dense
        return self._inverse(-gradient.dot(dense.slopes), springs).dot(dense.slopes.T)

    def _inverse(self, vectors: ndarray, springs: ndarray | None = None) -> ndarray:
        if springs is None:
            self._factors = _factorize(self.hessian) if self._factors is None else self._factors
            return _solve_positive(self.hessian, self._factors, vectors)
        hessian = springs.dot(self.stages.dense.squares).reshape(self.hessian.shape)
        hessian += self.hessian
        return _solve_positive(hessian, _factorize(hessian), vectors)

    def promise_after(self, inputs: ndarray, gradient: ndarray) -> ndarray:
        """A bound on what a further step can promise, after the change `inputs` (B, H·nu) that solved this one.

        `gradient` is the cost's true gradient by the inputs there. Only its difference from the quadratic's own
        can move the minimum, and bounds can only shorten that move.
        """
        surprise = gradient - self.gradient.dot(self.stages.dense.slopes) - times(self.hessian, inputs)
        return 0.5 * dot(surprise, self._inverse(surprise))


def times(matrices: ndarray, vectors: ndarray) -> ndarray:
    """Each member's matrix times its vector."""
    return (matrices @ vectors[..., None])[..., 0] if len(vectors) > 1 else vectors.dot(matrices[0].T)


def _factorize(matrices: ndarray) -> ndarray | None:
    """The Cholesky factors of a large batch, if they all exist."""
    if len(matrices) <= _LOOP_LIMIT:
        return None
    factors, failures = torch.linalg.cholesky_ex(torch.from_numpy(matrices).mT)
    return None if failures.any() else factors.numpy()


def _solve_positive(matrices: ndarray, factors: ndarray | None, vectors: ndarray) -> ndarray:
    if factors is not None:
        lower = torch.from_numpy(factors)
        half = torch.linalg.solve_triangular(lower, torch.from_numpy(vectors)[..., None], upper=False)
        return torch.linalg.solve_triangular(lower.mT, half, upper=True)[..., 0].numpy()
    results = vectors.copy()
    for i, matrix in enumerate(matrices.swapaxes(1, 2)):
        if dposv(matrix, results[i], 1, 0, 1)[2]:
            # Rounding has hidden a direction in which the cost is flat. Which one must not depend on the units.
            units = matrix.diagonal() ** -0.5
            balanced = units[:, None] * matrix * units
            solvable = np.isfinite(balanced).all()
            results[i] = units * np.linalg.lstsq(balanced, units * vectors[i], 1e-16)[0] if solvable else np.nan
    return results


class BandedStep(Step):
    """Keeps outputs and multipliers as unknowns, and factorises the band that their equations form.

    A stage's unknowns are (ν, u, λ, y): ν is the cost's slope in the move, and λ the multiplier of the model. It is
    linear in the horizon, stays accurate on unstable plants, and can close `defects` (B, H, ny), by which the
    model's outputs exceed the path's.
    """

    def __init__(
        self, stages: Horizon, jacobians: ndarray, bend: ndarray, gradient: ndarray, defects: ndarray | None = None
    ) -> None:
        self.stages, self.bounds, self.jacobians, self.bend = stages, stages.bounds, jacobians, bend
        self.gradient, self.defects = gradient, defects

    def weigh(self, change: ndarray) -> ndarray:
        result, nu = self.stages.weigh(change), self.bend.shape[-1]
        shape = *self.bend.shape[:2], -1
        result.reshape(shape)[..., :nu] += (self.bend @ change.reshape(shape)[..., :nu, None])[..., 0]
        return result

    def respond(self, gradient: ndarray, springs: ndarray) -> ndarray:
        return BandedStep(self.stages, self.jacobians, self.bend, gradient).solve(gradient, springs)

    def solve(self, gradient: ndarray, springs: ndarray | None = None) -> ndarray:
        d, (size, horizon, ny, _) = self.stages.dynamics, self.jacobians.shape
        nu, past, block = d.nu, d.past, 2 * d.stage
        band, places, equations, pattern = _band_layout(nu, ny, past, d.start)
        weights = np.repeat(self.stages.weights[None], size, 0)
        weights[..., :nu, :nu] = self.bend
        own = weights.reshape(size, horizon, -1)[..., :: weights.shape[-1] + 1]
        gradient = gradient.reshape(own.shape)
        if springs is not None:
            own += springs.reshape(own.shape)
        moves, constants = weights[..., -nu:, -nu:], pattern.repeat(size * horizon, 0).reshape(size, horizon, -1)
        parts = self.jacobians, self.jacobians, weights[..., :nu, :nu], weights[..., nu:-nu, nu:-nu], moves, -moves
        entries = np.concatenate([*(x.reshape(size, horizon, -1) for x in parts), constants], 2)
        defects = np.zeros((size, horizon, ny)) if self.defects is None else self.defects
        right = np.concatenate([gradient[..., -nu:], gradient[..., :nu], defects, gradient[..., nu:-nu]], 2)
        # Pivots are chosen by size, so the equations of what a hard bound holds are scaled down to the others.
        scale = np.ones((size, past + horizon, block))
        scale[:, past:, : 2 * nu] /= np.maximum(np.concatenate([own[..., -nu:], own[..., :nu]], 2), 1)
        entries *= strided(scale, 0, (size, horizon, (past + 1) * block), (scale[0].size, block, 1))[..., equations]
        right *= -scale[:, past:]
        rows = 3 * band + 1
        length = block * rows
        for member in range(size):
            # The history has columns to take the entries that fall there; LAPACK does not get to see them.
            matrix = np.zeros((past + horizon, length))
            strided(matrix, 0, (horizon, (past + 1) * length), (length, 1))[:, places] = entries[member]
            *_, solution, singular = dgbsv(band, band, matrix[past:].reshape(-1, rows).T, right[member].ravel(), 1, 1)
            right[member] = np.nan if singular else solution.reshape(horizon, -1)
        change = np.concatenate([right[..., nu : 2 * nu], right[..., -ny:], right[..., nu : 2 * nu]], 2)
        change[:, 1:, -nu:] -= change[:, :-1, :nu]
        return change.reshape(size, -1)


@functools.lru_cache(16)
def _band_layout(nu: int, ny: int, past: int, start: int) -> tuple[int, ndarray, ndarray, ndarray]:
    """The half width of the band, each of a stage's entries' place in LAPACK's storage and row, and the constants."""
    unknowns = np.arange((past + 1) * 2 * (nu + ny)).reshape(past + 1, -1)
    slopes, inputs, multipliers, outputs = np.split(unknowns, [nu, 2 * nu, 2 * nu + ny], 1)
    slope, u, before, multiplier, y = slopes[-1], inputs[-1], inputs[-2], multipliers[-1], outputs[-1]
    window = np.concatenate([inputs, outputs], 1).ravel()[start:-ny]
    model, *blocks = (
        np.meshgrid(*pair, indexing="ij")
        for pair in ((multiplier, window), (u, u), (y, y), (slope, u), (slope, before))
    )
    pairs = [model, model[::-1], *blocks, (u, slope), (slope, slope), (before, slope), (multiplier, y), (y, multiplier)]
    rows, columns = (np.concatenate([pair[side] for pair in pairs], None) for side in (0, 1))
    band = int(np.abs(rows - columns).max())
    return (
        band,
        columns * (3 * band + 1) + 2 * band + rows - columns,
        rows,
        np.repeat([[1.0, -1.0]], [nu, 2 * (nu + ny)], 1),
    )
