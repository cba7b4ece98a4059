"""The weights and the bounds of a controller: checked once, and laid out over a stage's terms (u, y, Δu)."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from scipy.linalg import block_diag

from torchznn.control.predictive.constraints import SIDES
from torchznn.control.predictive.dynamics import to_array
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
        self.nu = nu
        outputs, moves = _matrix(output_weight, "output_weight", ny), _matrix(move_weight, "move_weight", nu)
        terminal = outputs if terminal_weight is None else _matrix(terminal_weight, "terminal_weight", ny)
        self.weights, self.last_weights = (block_diag(np.zeros((nu, nu)), x, moves) for x in (outputs, terminal))
        self.has_terminal = terminal_weight is not None
        self.inputs, self.rates = _bounds(bounds, "bounds", nu), _bounds(rate_bounds, "rate_bounds", nu)
        if (self.rates[0] > 0).any() or (self.rates[1] < 0).any():
            raise InputError(
                "rate_bounds must be (down, up) with down ≤ 0 ≤ up, so that an input may stay as it is; "
                f"got {rate_bounds!r:.80}. A fall of at most 0.5 a sample is written -0.5."
            )
        limits = _bounds(output_bounds, "output_bounds", ny)
        softened = np.isfinite(limits).any(0)
        tracked = np.maximum(outputs.diagonal(), terminal.diagonal())
        self.tracked = tracked > 0
        if not tracked.any() and not softened.any():
            raise InputError("output_weight is zero for every output, which leaves the controller nothing to do.")
        violation = _VIOLATION_FACTOR * np.where(tracked > 0, tracked, tracked.max() or 1.0)
        if violation_weight is not None:
            violation = _channels(violation_weight, "violation_weight", ny)
            if not (np.isfinite(violation) & (violation > 0)).all():
                raise InputError(f"violation_weight must be positive and finite; got {violation_weight!r:.80}.")
        ends = np.concatenate([self.inputs, limits, self.rates], 1)
        #: The bounds times `SIDES`, (2, 1, 1, K).
        self.edges = SIDES * ends[:, None, None]
        self.bounded, self.has_soft = bool(np.isfinite(ends).any()), bool(softened.any())
        self.soft = np.concatenate([np.zeros(nu), violation, np.zeros(nu)])
        self.margin = 1e-9 * np.abs(np.where(np.isfinite(ends), ends, 0)).max(0) + 1e-300
        #: The weight of each entry of a stage (u, y) when the size of a change in the outputs is measured.
        self.gauge = np.concatenate(
            [np.zeros(nu), np.where(tracked > 0, tracked, softened * violation / _VIOLATION_FACTOR)]
        )
        self._boxed = bool(np.isfinite(self.inputs).any())
        self._ramps = [
            (side, np.isfinite(rate), rate) for side, rate in enumerate(self.rates) if np.isfinite(rate).any()
        ]

    def cost(self, terms: ndarray, target: ndarray) -> tuple[ndarray, ndarray]:
        """The cost (B,) of terms (B, H, K), and its gradient without the soft bounds' share."""
        errors = terms - target
        gradient = errors.reshape(-1, terms.shape[-1]).dot(self.weights).reshape(terms.shape)
        if self.has_terminal:
            gradient[:, -1] = errors[:, -1].dot(self.last_weights)
        cost = 0.5 * dot(errors, gradient)
        return cost + self.violation_cost(terms) if self.has_soft else cost, gradient

    def violations(self, terms: ndarray) -> ndarray:
        return terms - np.minimum(np.maximum(terms, -self.edges[0]), self.edges[1])

    def violation_cost(self, terms: ndarray) -> ndarray:
        excess = self.violations(terms)
        return 0.5 * dot(excess, self.soft * excess)

    def require_reachable(self, previous: ndarray) -> None:
        """Refuse inputs (B, nu) from which no move that is allowed gets inside the bounds."""
        if self._boxed and self._ramps:
            reach = previous + self.rates[:, None]
            slack = 1e-6 * np.abs(previous)
            if (stuck := (reach[0] > self.inputs[1] + slack) | (reach[1] < self.inputs[0] - slack)).any():
                member, i = np.argwhere(stuck)[0]
                raise InputError(
                    f"bounds and rate_bounds contradict each other: input {i} stands at {previous[member, i]:g}, and "
                    f"no move within [{self.rates[0, i]:g}, {self.rates[1, i]:g}] brings it into "
                    f"[{self.inputs[0, i]:g}, {self.inputs[1, i]:g}]. Check u_previous, or widen either."
                )

    def confine(self, inputs: ndarray) -> None:
        """Bring inputs (B, 1 + H, nu), of which the first is the one last applied, inside the hard bounds, in place.

        This makes a guess feasible, and takes the rounding error off a step.
        """
        self._box(inputs[:, 1:])
        for side, limited, rate in self._ramps:
            ramp = np.arange(inputs.shape[1])[:, None] * rate[limited]
            envelope = (np.minimum if side else np.maximum).accumulate(inputs[..., limited] - ramp, 1)
            inputs[:, 1:, limited] = (envelope + ramp)[:, 1:]
        if self._ramps:
            self._box(inputs[:, 1:])

    def _box(self, inputs: ndarray) -> None:
        if self._boxed:
            np.minimum(np.maximum(inputs, self.inputs[0]), self.inputs[1], out=inputs)


def dot(a: ndarray, b: ndarray) -> ndarray:
    """The inner product of each member's entries, (B,)."""
    return (a.reshape(len(a), 1, -1) @ b.reshape(len(b), -1, 1)).ravel()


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
