"""What a model at rest tells about the start of a run: its input, and whether that acts at once."""

import numpy as np
import torch
from numpy import ndarray

from torchznn.control.predictive.optimizer.shooting import to_array
from torchznn.learning.models.stepper import Stepper

# A fit leaves a small weight on u[k] even where the plant has none. A real one is at least this share of the largest.
_FEEDTHROUGH_SHARE = 0.2
_NEWTON_STEPS = 8

Placement = tuple[torch.dtype, torch.device]


def output_units(model: Stepper) -> ndarray:
    """The width of each output's training range, or 1 where there is none."""
    return _widths(_training_range(model, "output_range", model.outputs))


def acts_at_once(model: Stepper, y: ndarray, u: ndarray, where: Placement) -> bool:
    """Whether u[k] really moves y[k], judged at rest at y (B, ny) and u (B, nu)."""
    if not model.feedthrough or model.input_lags == 1:
        return model.feedthrough
    sizes = np.linalg.norm(_at_rest(model, y, u, where)[1], axis=(0, 1))
    return bool((sizes[-1] > _FEEDTHROUGH_SHARE * sizes.max(0)).any())


def idle_input(model: Stepper, y: ndarray, bounds: ndarray, where: Placement) -> ndarray:
    """The input (..., nu) that is taken to have led to y (..., ny), within `bounds` (2, nu).

    It is 0, unless that would put a false past into a lagged model or lie outside the training range. Then it is
    the input that comes nearest to holding the model at rest.
    """
    span = _training_range(model, "input_range", model.inputs)
    if model.history == 1 and (span[0] <= 0).all() and (span[1] >= 0).all():
        return np.clip(0.0, *bounds)
    units, allowed = _widths(span), np.clip(span, *bounds)
    middle = np.where(np.isfinite(span), span, 0).mean(0)
    best = trial = np.broadcast_to(np.clip(middle, *allowed), (*y.shape[:-1], model.inputs))
    least = np.full((*y.shape[:-1], 1), np.inf)
    for _ in range(_NEWTON_STEPS):
        drift, slopes = _at_rest(model, y, trial, where)
        size = np.linalg.norm(drift, axis=-1, keepdims=True)
        step = units * (np.linalg.pinv(np.nan_to_num(slopes.sum(-2) * units), 1e-6) @ drift[..., None])[..., 0]
        better = size < least
        best, least = np.where(better, trial, best), np.fmin(size, least)
        trial = np.where(better, np.clip(trial - step, *allowed), (trial + best) / 2)
    return best


def _at_rest(model: Stepper, y: ndarray, u: ndarray, where: Placement) -> tuple[ndarray, ndarray]:
    """The drift (..., ny) from a constant past, and its slopes (..., ny, M, nu) by the inputs, in `output_units`."""
    windows = (
        torch.from_numpy(np.repeat(x[..., None, :], lags, -2)).to(where[1], where[0])
        for x, lags in ((y, model.output_lags), (u, model.input_lags))
    )
    (value, jacobian), units = map(to_array, model.linearize(*windows)), output_units(model)
    slopes = jacobian[..., model.output_lags * model.outputs :] / units[:, None]
    return (value - y) / units, slopes.reshape(*y.shape, model.input_lags, model.inputs)


def _training_range(model: Stepper, name: str, size: int) -> ndarray:
    span = getattr(model, name, None)
    return np.full((2, size), np.inf) * [[-1], [1]] if span is None else to_array(span)


def _widths(span: ndarray) -> ndarray:
    width = span[1] - span[0]
    return np.where(np.isfinite(width) & (width > 0), width, 1.0)
