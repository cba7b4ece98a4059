"""The chain rule along a path: how a change at one stage carries to the later ones."""

import math

import numpy as np
from numpy import ndarray
from scipy.linalg.blas import dtbsv

from torchznn.control.predictive.optimizer.shooting import Dynamics


def strided(array: ndarray, offset: int, shape: tuple[int, ...], steps: tuple[int, ...]) -> ndarray:
    """A view of a contiguous float64 array, with the offset and the steps counted in entries."""
    return ndarray(shape, np.float64, array, 8 * offset, [8 * step for step in steps])


class Chain:
    """The recursion δy[t+1] = J[t]·δwindow[t] + source[t] of all members, as one banded triangular matrix."""

    def __init__(self, dynamics: Dynamics, jacobians: ndarray) -> None:
        size, horizon, ny, width = jacobians.shape
        self.past, stage, band = dynamics.past, dynamics.stage, width + ny
        self.shape = size, self.past + horizon, stage
        self.rows = np.zeros((size, self.shape[1] * stage, band))
        first = (self.past * stage + dynamics.nu) * band + ny - 1
        steps = self.rows.size // size, stage * band, band - 1, 1
        np.negative(jacobians, strided(self.rows, first, jacobians.shape, steps))

    def forward(self, sources: ndarray) -> ndarray:
        """The change of the path (B, P + H, nu + ny) under changes of the inputs and pushes on the outputs."""
        return self._solve(sources, 1)

    def backward(self, gradient: ndarray) -> ndarray:
        """The total derivative of a cost by each entry of the path, from its partial derivatives."""
        return self._solve(gradient, 0)

    def _solve(self, right: ndarray, transposed: int) -> ndarray:
        def solve(rows: ndarray, right: ndarray) -> ndarray:
            return dtbsv(band - 1, rows.reshape(-1, band).T, right.ravel(), 1, 0, 0, transposed, 1)

        band = self.rows.shape[-1]
        result = solve(self.rows, right)
        if len(right) > 1 and not math.isfinite(result.dot(result)):
            # Zero times NaN would carry one member's overflow to its neighbours.
            result = np.stack([solve(*member) for member in zip(self.rows, right, strict=True)])
        return result.reshape(self.shape)


def sensitivities(dynamics: Dynamics, jacobians: ndarray) -> ndarray:
    """∂path/∂U, (B, P + H, nu + ny, H·nu), by the paper's (11) to (14) with the carried term that (12) drops."""
    size, horizon, _, width = jacobians.shape
    nu, stage, columns = dynamics.nu, dynamics.stage, horizon * dynamics.nu
    result = np.zeros((size, dynamics.past + horizon, stage, columns))
    member, row = result[0].size, stage * columns
    strided(result, dynamics.past * row, (size, horizon, nu), (member, row + nu, columns + 1)).fill(1)
    windows = strided(result, dynamics.start * columns, (horizon, size, width, columns), (row, member, columns, 1))
    stages = jacobians.swapaxes(0, 1), windows, result[:, dynamics.past :, nu:].swapaxes(0, 1)
    # For one member, plain matrices take a third of the time.
    multiply = np.matmul if size > 1 else np.dot
    for arguments in zip(*(stages if size > 1 else (x[:, 0] for x in stages)), strict=True):
        multiply(*arguments)
    return result
