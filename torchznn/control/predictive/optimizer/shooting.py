"""A model as the optimiser sees it: all stages of all plans at once, in NumPy.

A path (B, P + H, nu + ny) has a row for each stage: the input, and the output that follows it. P rows of history
come first. Whatever the lags, a stage then depends on one unbroken window of the flattened path, which ends at its
own input. At a controller's sizes the calls are most of the cost, and NumPy's cost a third of torch's.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from scipy.special import expit
from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.results.base import to_numpy
from torchznn.learning.models.one_step import OneShot
from torchznn.learning.models.plants import Plant
from torchznn.learning.models.stepper import Stepper

# From this many values on, torch's sigmoid, which is faster than SciPy's, repays its call.
_LARGE = 3000
# Scratch arrays of this many values stay in the processor's cache.
_PIECE = 24_000


def to_array(value: Tensor) -> ndarray:
    return to_numpy(value if value.dtype is torch.float64 else value.double())


def pieces(scratch: int, *arrays: ndarray) -> list[tuple[ndarray, ...]]:
    """The arrays, cut into a few rows at a time, for work that needs `scratch` values for each row."""
    size, rows = max(_PIECE // max(scratch, 1), 1), len(arrays[0])
    if rows <= 2 * size:
        return [arrays]
    return [tuple(x[start : start + size] for x in arrays) for start in range(0, rows, size)]


class Dynamics:
    """Evaluates `model` on windows of paths.

    If the model has feedthrough and `at_once` is false, the plant's output was logged before the input of the same
    row could act. The held input then fills both of the newest places in the model's window.
    """

    def __init__(
        self, model: Stepper, at_once: bool, batch: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.model, self.batch, self.dtype, self.device = model, batch, dtype, device
        self.nu, self.ny = nu, ny = model.inputs, model.outputs
        self.stage = stage = nu + ny
        held = model.feedthrough and not at_once and model.input_lags > 1
        lags, self.input_lags = model.output_lags, model.input_lags - held
        self.past = max(lags, self.input_lags - 1)
        places = np.arange((self.past + 1) * stage).reshape(-1, stage)
        inputs = places[-self.input_lags :, :nu]
        columns = np.concatenate([places[-lags - 1 : -1, nu:], inputs, inputs[-1:][:held]], None)
        #: Where the first stage's window starts in the flattened path, and its length.
        self.start = int(columns.min())
        self.width = self.past * stage + nu - self.start
        self._columns = columns - self.start
        self._spread = np.eye(self.width)[self._columns]
        #: The rounding error of one evaluation.
        self.eps = torch.finfo(dtype).eps
        self.limits = None if model.limits is None else to_array(model.limits)
        if self.limits is not None:
            rows = np.concatenate([np.full((2, nu), np.inf) * [[-1], [1]], self.limits], 1)
            self._low, self._high = np.tile(rows, self.past + 1)[:, self.start : self.start + self.width]

    def clamp(self, y: ndarray) -> ndarray:
        return y if self.limits is None else np.minimum(np.maximum(y, self.limits[0]), self.limits[1])

    def windows(self, path: ndarray) -> ndarray:
        """The windows (B, H, width) of all stages."""
        places = _window_places(self.start, self.width, self.stage, path.shape[1] - self.past)
        return path.reshape(len(path), -1).take(places, 1)

    def advance(self, path: ndarray, members: ndarray) -> ndarray:
        """The outputs (B, H, ny) before the clamp. `members` says which of the batch these B are."""
        return self._advance(self._clamped(self.windows(path)), members)

    def roll_out(self, path: ndarray, members: ndarray, offset: ndarray) -> None:
        """Fill in the outputs stage by stage, with NaN from where a plant cannot be integrated."""
        path[:, self.past :, self.nu :] = np.nan
        for row in range(self.past, path.shape[1]):
            path[:, row : row + 1, self.nu :] = self.advance(path[:, row - self.past : row + 1], members) + offset

    def linearize(self, path: ndarray, members: ndarray, curved: bool = False) -> tuple[ndarray, ...]:
        """`advance`, its Jacobians (B, H, ny, width), and its second derivatives (B, H, ny, nu²) by the input.

        The last have no columns unless `curved`. Outputs are clamped where they are fed back but not where they are
        predicted, so that a plan still has a slope to follow out of saturation.
        """
        windows = self.windows(path)
        inside = self._clamped(windows)
        values, jacobians, bends = self._linearize(inside, members, curved)
        if inside is not windows and (outside := inside != windows).any():
            jacobians *= ~outside[:, :, None]
        return values, jacobians, bends

    def _clamped(self, windows: ndarray) -> ndarray:
        return windows if self.limits is None else np.minimum(np.maximum(windows, self._low), self._high)

    def _advance(self, windows: ndarray, members: ndarray) -> ndarray:
        with torch.no_grad():
            return self._evaluate(lambda y, u: self.model.advance(y, u)[..., None], 1, windows, members)[..., 0]

    def _linearize(self, windows: ndarray, members: ndarray, curved: bool) -> tuple[ndarray, ...]:
        (size, horizon, _), nu, ny = windows.shape, self.nu, self.ny
        nudges = math.sqrt(self.eps) * (1 + np.abs(windows[..., -nu:]))
        copies = np.repeat(windows[:, None], 1 + nu * curved, 1)
        for i in range(nu * curved):
            copies[:, 1 + i, :, i - nu] += nudges[..., i]
        both = self._evaluate(self._jet, 1 + len(self._columns), copies.reshape(size, -1, self.width), members)
        values, jacobians = both[..., 0], both[..., 1:]
        jacobians = (jacobians @ self._spread).reshape(size, -1, horizon, ny, self.width)
        changes = np.moveaxis(jacobians[:, 1:, ..., -nu:] - jacobians[:, :1, ..., -nu:], 1, -1)
        bends = changes / nudges[:, :, None, None, : nu * curved]
        return (
            values[:, :horizon],
            jacobians[:, 0],
            np.nan_to_num(bends, posinf=0, neginf=0).reshape(size, horizon, ny, -1),
        )

    def _jet(self, y: Tensor, u: Tensor) -> Tensor:
        value, jacobian = self.model.linearize(y, u)
        return torch.cat([value[..., None], jacobian], -1)

    def _evaluate(self, function: Callable[..., Tensor], columns: int, windows: ndarray, members: ndarray) -> ndarray:
        """`function` of the windows, (B, H, ny, columns), with NaN for a member whose plant cannot be integrated.

        A trial plan may lead there. That rejects the trial, and must not touch the other members.
        """
        sound = np.isfinite(windows).all((1, 2))
        if sound.all():
            with contextlib.suppress(SolverError):
                return self._returned(function(*self._arguments(windows, members)), members)
        result = np.full((*windows.shape[:2], self.ny, columns), np.nan)
        if len(members) > 1:
            for part in filter(len, np.array_split(sound.nonzero()[0], 2)):
                result[part] = self._evaluate(function, columns, windows[part], members[part])
        return result

    @property
    def _whole(self) -> bool:
        # A plant's field may hold a parameter for each member, so it always gets the whole batch in its shape.
        return isinstance(self.model, Plant)

    def _arguments(self, windows: ndarray, members: ndarray) -> tuple[Tensor, Tensor]:
        x = windows[..., self._columns].swapaxes(0, 1)
        if self._whole:
            whole = np.repeat(x[:, :1], math.prod(self.batch), 1)
            whole[:, members] = x
            x = whole.reshape(len(x), *self.batch, -1)
        flat, split = torch.from_numpy(x).to(self.device, self.dtype), self.model.output_lags * self.ny
        return flat[..., :split].unflatten(-1, (-1, self.ny)), flat[..., split:].unflatten(-1, (-1, self.nu))

    def _returned(self, result: Tensor, members: ndarray) -> ndarray:
        array = to_array(result)
        if self._whole:
            array = array.reshape(len(array), -1, *array.shape[1 + len(self.batch) :])[:, members]
        return array.swapaxes(0, 1)


class FoldedDynamics(Dynamics):
    """For a step V tanh(W x + b) + A x + c, each derivative is one product with a constant matrix.

    It works on s = sigmoid(2(W x + b)), which is the faster to compute: tanh = 2s − 1, and tanh' = 4s(1 − s).
    """

    def __init__(self, weights: tuple[Tensor, ...], *arguments: Any) -> None:
        super().__init__(*arguments)
        W, b, V, A, c = map(to_array, weights)
        # A last neuron without weights has s = 1/2, and so carries the constant terms through the same products.
        W, A, V = np.pad(W @ self._spread, [(0, 1), (0, 0)]), A @ self._spread, np.c_[V, c - V.sum(1)]
        self._W, self._b, self._V, self._A, neurons = (
            2 * W.T.copy(),
            2 * np.r_[b, 0],
            2 * V.T.copy(),
            A.T.copy(),
            len(W),
        )
        self._slopes = 4 * (V.T[:, :, None] * W[:, None]).reshape(neurons, A.size)
        self._slopes[-1] = 4 * A.ravel()
        by_input = W[:, -self.nu :]
        self._bends = 16 * np.einsum("ih,hj,hk->hijk", V, by_input, by_input).reshape(neurons, self.ny * self.nu**2)
        self.eps = float(np.finfo(np.float64).eps)

    def _layers(self, x: ndarray, values: ndarray) -> ndarray:
        hidden = x.dot(self._W)
        hidden += self._b
        if hidden.size < _LARGE:
            expit(hidden, hidden)
        else:
            torch.from_numpy(hidden).sigmoid_()
        np.add(hidden.dot(self._V), x.dot(self._A), values)
        return hidden

    def _advance(self, windows: ndarray, members: ndarray) -> ndarray:
        values = np.empty((*windows.shape[:2], self.ny))
        self._layers(windows.reshape(-1, self.width), values.reshape(-1, self.ny))
        return values

    def _linearize(self, windows: ndarray, members: ndarray, curved: bool) -> tuple[ndarray, ...]:
        flat, shape = windows.reshape(-1, self.width), (*windows.shape[:2], self.ny)
        results = [np.empty((len(flat), self.ny * size)) for size in (1, self.width, curved * self.nu**2)]
        for x, values, jacobians, bends in pieces(len(self._b), flat, *results):
            hidden = self._layers(x, values)
            slope = 1 - hidden
            slope *= hidden
            slope.dot(self._slopes, jacobians)
            if curved:
                slope *= np.subtract(0.5, hidden, hidden)
                slope.dot(self._bends, bends)
        return results[0].reshape(shape), results[1].reshape(*shape, -1), results[2].reshape(*shape, -1)


def dynamics_of(
    model: Stepper, at_once: bool, batch: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Dynamics:
    """The fastest evaluator for the model."""
    weights = model.folded() if isinstance(model, OneShot) else None
    arguments = model, at_once, batch, dtype, device
    return Dynamics(*arguments) if weights is None else FoldedDynamics(weights, *arguments)


@functools.lru_cache(16)
def _window_places(start: int, width: int, stage: int, horizon: int) -> ndarray:
    return start + stage * np.arange(horizon)[:, None] + np.arange(width)
