"""A controller's settings: what the user gave, checked, and read as tensors."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.tensors import as_tensor, count, positive
from torchznn.learning.models.stepper import Stepper

MAX_HORIZON = 100_000
WEIGHTS = "output_weight", "terminal_weight", "move_weight", "input_weight"
# The share of a weight matrix's largest entry that counts as rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Settings:
    """The arguments of `PredictiveController`. Tensors are the user's own, and all else cannot change in place."""

    horizon: int
    output_weight: Any
    move_weight: Any
    terminal_weight: Any
    input_weight: Any
    input_reference: Any
    bounds: Any
    rate_bounds: Any
    output_bounds: Any
    violation_weight: Any
    measured: tuple[int, ...]
    angles: tuple[int, ...]
    blocks: tuple[int, ...] | int | None
    adaptation: float | None
    feedthrough: bool | None
    curvature: bool
    tolerance: float
    max_iterations: int

    def tensors(self) -> list[Tensor]:
        return _tensors_in(tuple(vars(self).values()))

    @property
    def weights_given(self) -> bool:
        return any(getattr(self, name) is not None for name in (*WEIGHTS, "violation_weight"))


NAMES = frozenset(field.name for field in dataclasses.fields(Settings))


@dataclass(frozen=True)
class Channels:
    """The outputs or the inputs of a model. A setting for the inputs may leave out the `measured` ones."""

    size: int
    measured: tuple[int, ...] = ()

    @property
    def free(self) -> list[int]:
        return [i for i in range(self.size) if i not in self.measured]

    @property
    def lengths(self) -> str:
        return f"{self.size} (or {len(self.free)}, without the measured inputs)" if self.measured else f"{self.size}"

    def _widened(self, values: Tensor, rest: float) -> Tensor:
        """Values for all channels or for the free ones as (..., size), with `rest` for the measured ones."""
        if not self.measured:
            return values
        result = values.new_full((*values.shape[:-1], self.size), rest)
        result[..., self.free] = values[..., self.free] if values.shape[-1] == self.size else values
        return result

    def vector(self, value: Any, name: str, rest: float = 0.0) -> Tensor:
        values = as_tensor(value, name, torch.float64, finite=False, real=True)
        if values.shape not in ((), (self.size,), (len(self.free),)):
            raise InputError(
                f"{name} must be a number, or a list of {self.lengths}, one for each channel; got {value!r:.80}."
            )
        return self._widened(values if values.ndim else values.expand(self.size), rest)

    def matrix(self, value: Any, name: str) -> Tensor:
        """A weight (*batch, size, size)."""
        values = as_tensor(value, name, torch.float64, finite=False, real=True)
        if not any(values.shape[-2:] in ((), (n,), (n, n)) for n in (self.size, len(self.free))):
            raise InputError(
                f"{name} must be a number, a list of {self.lengths} (one for each channel) or a {self.size} x "
                f"{self.size} matrix; got shape {tuple(values.shape)}."
            )
        if values.ndim < 2:
            return self.vector(values, name).diag_embed()
        return self._widened(self._widened(values, 0.0).mT, 0.0).mT

    def ends(self, value: Any, name: str) -> list[Tensor]:
        """The lower and the upper ends, each (size,) and infinite where there is none."""
        try:
            low, high = (None, None) if value is None else value
        except (TypeError, ValueError):
            raise InputError(
                f"{name} must be a pair (low, high), each a number, a list of {self.lengths} or None; "
                f"got {value!r:.80}."
            ) from None
        return [self.vector(_filled(end, far), name, far) for end, far in ((low, -math.inf), (high, math.inf))]


def channels_of(name: str, settings: Settings, model: Stepper) -> Channels:
    """The channels that a setting is about."""
    if name.startswith(("output", "terminal", "violation")):
        return Channels(model.outputs)
    return Channels(model.inputs, settings.measured)


def checked(given: Settings, model: Stepper) -> Settings:
    """The settings in their stored form, or an `InputError`."""
    raw = Settings(**{name: _frozen(value) for name, value in vars(given).items()})
    settings = dataclasses.replace(
        raw,
        horizon=_horizon(raw.horizon, model),
        measured=indices(raw.measured, "measured", model.inputs, "inputs"),
        angles=indices(raw.angles, "angles", model.outputs, "outputs"),
        blocks=_blocks(raw.blocks),
        adaptation=_adaptation(raw.adaptation),
        feedthrough=None if raw.feedthrough is None else bool(raw.feedthrough),
        curvature=bool(raw.curvature),
        tolerance=positive(raw.tolerance, "tolerance"),
        max_iterations=count(raw.max_iterations, "max_iterations", 0),
    )
    if len(settings.measured) == model.inputs:
        raise InputError("measured names every input, which leaves the controller none to set.")
    with torch.no_grad():
        _check_cost(settings, model)
    return settings


def _check_cost(settings: Settings, model: Stepper) -> None:
    weights = {name: _checked_weight(name, settings, model) for name in WEIGHTS if getattr(settings, name) is not None}
    ends = {name: _checked_ends(name, settings, model) for name in ("bounds", "rate_bounds", "output_bounds")}
    down, up = ends["rate_bounds"]
    if (down > 0).any() or (up < 0).any():
        raise InputError(
            "rate_bounds must be (down, up) with down ≤ 0 ≤ up, so that an input may stay as it is; "
            f"got {settings.rate_bounds!r:.80}. A fall of at most 0.5 a sample is written -0.5."
        )
    aims = [weights[name] for name in weights if name != "move_weight"]
    if "output_weight" in weights and not any(map(np.any, aims)) and np.isinf(ends["output_bounds"]).all():
        raise InputError("output_weight is zero for every output, which leaves the controller nothing to do.")
    if settings.violation_weight is not None:
        price = Channels(model.outputs).vector(settings.violation_weight, "violation_weight")
        if not (price.isfinite() & (price > 0)).all():
            raise InputError(f"violation_weight must be positive and finite; got {settings.violation_weight!r:.80}.")
    if settings.input_reference is not None:
        inputs = Channels(model.inputs, settings.measured)
        as_tensor(inputs.vector(settings.input_reference, "input_reference"), "input_reference")


def _checked_weight(name: str, settings: Settings, model: Stepper) -> np.ndarray:
    value = as_tensor(getattr(settings, name), name, torch.float64, real=True)
    matrix = channels_of(name, settings, model).matrix(value, name).numpy(force=True)
    rounding = _ROUNDING * np.abs(matrix).max()
    if np.abs(matrix - matrix.swapaxes(-1, -2)).max() > rounding:
        raise InputError(f"{name} must be a symmetric matrix; got {matrix.tolist()!r:.80}.")
    least = np.linalg.eigvalsh(matrix).min()
    if least < -rounding or (matrix.diagonal(0, -2, -1) < 0).any():
        what = "an eigenvalue" if value.ndim >= 2 else "an entry"
        raise InputError(f"{name} must not be negative, or errors would be rewarded; it has {what} of {least:g}.")
    return matrix


def _checked_ends(name: str, settings: Settings, model: Stepper) -> np.ndarray:
    value = getattr(settings, name)
    ends = np.stack([end.numpy(force=True) for end in channels_of(name, settings, model).ends(value, name)])
    if np.isnan(ends).any():
        raise InputError(f"{name} must be a number or None at each end; got {value!r:.80}.")
    if (crossed := (ends[0] > ends[1]) | (ends[0] == np.inf) | (ends[1] == -np.inf)).any():
        i = int(crossed.argmax())
        raise InputError(
            f"{name} contradict each other: channel {i} must be at least {ends[0, i]:g} and at most {ends[1, i]:g}. "
            "Give them as (low, high)."
        )
    return ends


def _horizon(value: Any, model: Stepper) -> int:
    horizon = count(value, "horizon")
    if horizon > MAX_HORIZON:
        raise InputError(f"horizon may be at most {MAX_HORIZON:,} samples; got {horizon:,}.")
    delay = max(getattr(model, "settings", {}).get("delay", [0]))
    if horizon <= delay - model.feedthrough:
        raise InputError(
            f"The model has a dead time of {delay} samples, so within a horizon of {horizon} an input "
            "has no effect. Choose a horizon that covers the dead time and most of the response."
        )
    return horizon


def indices(value: Any, name: str, size: int, role: str) -> tuple[int, ...]:
    """The numbers of some channels, in the order given."""
    value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    items = () if value is None else tuple(value) if isinstance(value, list | tuple | range) else (value,)
    valid = all(isinstance(i, int | np.integer) and not isinstance(i, bool) and 0 <= i < size for i in items)
    if not valid or len(set(items)) < len(items):
        raise InputError(f"{name} must list numbers of {role}, from 0 to {size - 1} and each once; got {value!r:.80}.")
    return tuple(map(int, items))


def _blocks(value: Any) -> tuple[int, ...] | int | None:
    value = _frozen(value.tolist()) if isinstance(value, Tensor) else value
    if isinstance(value, tuple) and value:
        return tuple(count(length, "Each length in blocks") for length in value)
    return None if value is None else count(value, "blocks")


def _adaptation(value: Any) -> float | None:
    if value is None:
        return None
    if positive(value, "adaptation", zero=True) > 1:
        raise InputError(f"adaptation must lie between 0 and 1; got {value}.")
    return float(value)


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor | str | dict):
        return value
    if hasattr(value, "tolist"):
        return _frozen(value.tolist())
    return tuple(map(_frozen, value)) if hasattr(value, "__iter__") else value


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _filled(end: Any, far: float) -> Any:
    if isinstance(end, tuple):
        return [far if item is None else item for item in end]
    return far if end is None else end
