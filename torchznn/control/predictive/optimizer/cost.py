"""The weights and the bounds of a controller: checked once."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray

from torchznn.control.predictive.optimizer.shooting import to_array
from torchznn.core.errors import InputError
from torchznn.core.tensors import as_tensor

# Unless the user says otherwise, crossing an output's bound costs this many times more than missing its reference.
_VIOLATION_FACTOR = 1e3


class Objective:
    """The cost and the feasible inputs, with the arguments of `PredictiveController`."""

    def __init__(
        self,
        nu: int,
        ny: int,
        output_weight: Any,
        move_weight: Any,
        terminal_weight: Any,
        bounds: Any,
        rate_bounds: Any,
        output_bounds: Any,
        violation_weight: Any,
    ) -> None:
        self.output_weight = outputs = _matrix(output_weight, "output_weight", ny)
        self.move_weight = _matrix(move_weight, "move_weight", nu)
        self.terminal_weight = outputs if terminal_weight is None else _matrix(terminal_weight, "terminal_weight", ny)
        self.inputs, self.rates = _bounds(bounds, "bounds", nu), _bounds(rate_bounds, "rate_bounds", nu)
        if (self.rates[0] > 0).any() or (self.rates[1] < 0).any():
            raise InputError(
                "rate_bounds must be (down, up) with down ≤ 0 ≤ up, so that an input may stay as it is; "
                f"got {rate_bounds!r:.80}. A fall of at most 0.5 a sample is written -0.5."
            )
        limits = _bounds(output_bounds, "output_bounds", ny)
        softened = np.isfinite(limits).any(0)
        tracked = np.maximum(outputs.diagonal(), self.terminal_weight.diagonal())
        self.tracked = tracked > 0
        if not tracked.any() and not softened.any():
            raise InputError("output_weight is zero for every output, which leaves the controller nothing to do.")
        violation = _VIOLATION_FACTOR * np.where(tracked > 0, tracked, tracked.max() or 1.0)
        if violation_weight is not None:
            violation = _channels(violation_weight, "violation_weight", ny)
            if not (np.isfinite(violation) & (violation > 0)).all():
                raise InputError(f"violation_weight must be positive and finite; got {violation_weight!r:.80}.")
        self.outputs, self.violation_weight = limits, violation
        self.has_box, self.has_rates, self.has_soft = (
            bool(np.isfinite(x).any()) for x in (self.inputs, self.rates, limits)
        )
        #: The weight of each output when the size of a change is measured.
        self.gauge = np.where(self.tracked, tracked, softened * violation / _VIOLATION_FACTOR)

    def require_reachable(self, previous: ndarray) -> None:
        """Refuse inputs (B, nu) from which no move that is allowed gets inside the bounds."""
        if (
            self.has_box
            and self.has_rates
            and np.count_nonzero((previous < self.inputs[0]) | (previous > self.inputs[1]))
        ):
            reach = previous + self.rates[:, None]
            slack = 1e-6 * np.abs(previous)
            if (stuck := (reach[0] > self.inputs[1] + slack) | (reach[1] < self.inputs[0] - slack)).any():
                member, i = np.argwhere(stuck)[0]
                raise InputError(
                    f"bounds and rate_bounds contradict each other: input {i} stands at {previous[member, i]:g}, and "
                    f"no move within [{self.rates[0, i]:g}, {self.rates[1, i]:g}] brings it into "
                    f"[{self.inputs[0, i]:g}, {self.inputs[1, i]:g}]. Check u_previous, or widen either."
                )


def _channels(value: Any, name: str, size: int) -> ndarray:
    array = to_array(as_tensor(value, name, torch.float64, finite=False, real=True))
    if array.shape not in ((), (size,)) or np.isnan(array).any():
        raise InputError(f"{name} must be a number, or a list of {size}, one for each channel; got {value!r:.80}.")
    return np.broadcast_to(array, size).copy()


def _matrix(value: Any, name: str, size: int) -> ndarray:
    array = to_array(as_tensor(value, name, torch.float64, real=True))
    if array.shape not in ((), (size,), (size, size)):
        raise InputError(
            f"{name} must be a number, a list of {size} (one for each channel) or a {size} x {size} matrix; "
            f"got shape {array.shape}."
        )
    matrix = array if array.ndim == 2 else np.diag(np.broadcast_to(array, size))
    rounding = 1e-6 * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > rounding:
        raise InputError(f"{name} must be a symmetric matrix; got {matrix.tolist()!r:.80}.")
    least = np.linalg.eigvalsh(matrix)[0]
    if least < -rounding or (matrix.diagonal() < 0).any():
        what = "an eigenvalue" if array.ndim == 2 else "an entry"
        raise InputError(f"{name} must not be negative, or errors would be rewarded; it has {what} of {least:g}.")
    return (matrix + matrix.T) / 2


def _bounds(value: Any, name: str, size: int) -> ndarray:
    try:
        low, high = (None, None) if value is None else value
    except (TypeError, ValueError):
        raise InputError(
            f"{name} must be a pair (low, high), each a number, a list of {size} or None; got {value!r:.80}."
        ) from None
    ends = np.stack([_channels(_fill(end, free), name, size) for end, free in ((low, -np.inf), (high, np.inf))])
    if (crossed := (ends[0] > ends[1]) | (ends[0] == np.inf) | (ends[1] == -np.inf)).any():
        i = int(crossed.argmax())
        raise InputError(
            f"{name} contradict each other: channel {i} must be at least {ends[0, i]:g} and at most {ends[1, i]:g}. "
            "Give them as (low, high)."
        )
    return ends


def _fill(end: Any, free: float) -> Any:
    if isinstance(end, list | tuple):
        return [free if item is None else item for item in end]
    return free if end is None else end
