"""The Kalman-style step: the minimum of a quadratic in the stages' terms, under the linearised model.

A stage's terms are its input, its output and its move, (u, y, Δu). With the move penalty as a random-walk prior
and the reference as a measurement, the minimum is the Kalman smoother's estimate of the inputs. Both solvers find
it from the information form, which, unlike the covariance form, takes zero weights.
"""

import functools

import numpy as np
from numpy import ndarray
from scipy.linalg.lapack import dgbsv

from torchznn.control.predictive.chain import sensitivities, strided
from torchznn.control.predictive.dynamics import Dynamics

#: Up to this many unknown inputs, the dense form is the faster.
DENSE_LIMIT = 32


def terms_of(path: ndarray, past: int, nu: int) -> ndarray:
    """The terms (B, H, 2·nu + ny, ...) of a path, or of its derivatives."""
    return np.concatenate([path[:, past:], path[:, past:, :nu] - path[:, past - 1 : -1, :nu]], 2)


class Step:
    """Minimises Σ ½ δᵀ·weights·δ + gradientᵀ·δ over the changes δ (B, H, K) of the terms that the model allows."""

    def __init__(self, dynamics: Dynamics, jacobians: ndarray, defects: ndarray | None = None) -> None:
        self.dynamics, self.jacobians, self.defects = dynamics, jacobians, defects

    def take(self, chosen: ndarray) -> "Step":
        """The same for some members."""
        return type(self)(self.dynamics, self.jacobians[chosen], None if self.defects is None else self.defects[chosen])

    def solve(self, weights: ndarray, gradient: ndarray) -> ndarray:
        """δ, for weights (B, H, K, K) and a gradient (B, H, K); NaN for a member that has no minimum."""
        raise NotImplementedError


class DenseStep(Step):
    """Eliminates the outputs by their sensitivities. It is cubic in the horizon, and needs a path without defects."""

    @functools.cached_property
    def slopes(self) -> ndarray:
        return terms_of(sensitivities(self.dynamics, self.jacobians), self.dynamics.past, self.dynamics.nu)

    def solve(self, weights: ndarray, gradient: ndarray) -> ndarray:
        size, columns = len(gradient), self.slopes.shape[-1]
        slopes = self.slopes.reshape(size, -1, columns)
        hessian = slopes.swapaxes(1, 2) @ (weights @ self.slopes).reshape(slopes.shape)
        right = (gradient.reshape(size, 1, -1) @ slopes).swapaxes(1, 2)
        try:
            inputs = np.linalg.solve(hessian, right)
        except np.linalg.LinAlgError:
            return BandedStep(self.dynamics, self.jacobians).solve(weights, gradient)
        return (slopes @ -inputs).reshape(gradient.shape)


class BandedStep(Step):
    """Keeps outputs and multipliers as unknowns, and factorises the band that their equations form.

    A stage's unknowns are (ν, u, λ, y): ν is the cost's slope in the move, and λ the multiplier of the model. It is
    linear in the horizon, stays accurate on unstable plants, and can close `defects` (B, H, ny), by which the
    model's outputs exceed the path's.
    """

    def solve(self, weights: ndarray, gradient: ndarray) -> ndarray:
        d, (size, horizon, _) = self.dynamics, gradient.shape
        nu, ny, past = d.nu, d.ny, d.past
        band, places, equations, pattern = _band_layout(nu, ny, past, d.start)
        block, rows, moves = 2 * d.stage, 3 * band + 1, weights[..., -nu:, -nu:]
        parts = self.jacobians, self.jacobians, weights[..., :nu, :nu], weights[..., nu:-nu, nu:-nu], moves, -moves
        constants = np.broadcast_to(pattern, (size, horizon, len(pattern)))
        entries = np.concatenate([*(x.reshape(size, horizon, -1) for x in parts), constants], 2)
        defects = np.zeros((size, horizon, ny)) if self.defects is None else self.defects
        right = np.concatenate([gradient[..., -nu:], gradient[..., :nu], defects, gradient[..., nu:-nu]], 2)
        # Pivots are chosen by size, so the equations of what a hard bound holds are scaled down to the others.
        own, scale = weights.diagonal(0, 2, 3), np.ones((size, past + horizon, block))
        scale[:, past:, : 2 * nu] /= np.maximum(np.concatenate([own[..., -nu:], own[..., :nu]], 2), 1)
        entries *= strided(scale, 0, (size, horizon, (past + 1) * block), (scale[0].size, block, 1))[..., equations]
        right *= -scale[:, past:]
        length = block * rows
        for member in range(size):
            # The history has columns to take the entries that fall there; LAPACK does not get to see them.
            matrix = np.zeros((past + horizon, length))
            strided(matrix, 0, (horizon, (past + 1) * length), (length, 1))[:, places] = entries[member]
            *_, solution, singular = dgbsv(band, band, matrix[past:].reshape(-1, rows).T, right[member].ravel(), 1, 1)
            right[member] = np.nan if singular else solution.reshape(horizon, -1)
        change = np.concatenate([right[..., nu : 2 * nu], right[..., -ny:], right[..., nu : 2 * nu]], 2)
        change[:, 1:, -nu:] -= change[:, :-1, :nu]
        return change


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
    return band, columns * (3 * band + 1) + 2 * band + rows - columns, rows, np.repeat([1.0, -1.0], [nu, 2 * (nu + ny)])
