"""Turning what users hand in into checked tensors."""

import cmath
import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchznn.core.errors import InputError
from torchznn.core.jacobians import as_real, from_real


def own_dtype(value: Any) -> torch.dtype | None:
    """The precision (float32 or float64) that a value insists on. Numbers, lists and integers have none."""
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype):
        if dtype.kind not in "fc" or isinstance(value, np.generic):
            return None
        return torch.float32 if np.finfo(dtype).bits <= 32 else torch.float64
    if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex):
        return torch.promote_types(dtype.to_real(), torch.float32)
    return None


def placement(*values: Any) -> tuple[torch.dtype, torch.device]:
    """The real dtype and the device that tensors, arrays and signals share; float64 and the CPU by default."""
    dtypes = [dtype for dtype in map(own_dtype, values) if dtype is not None]
    devices = [value.device for value in values if isinstance(getattr(value, "device", None), torch.device)]
    return (
        functools.reduce(torch.promote_types, dtypes) if dtypes else torch.float64,
        next((device for device in devices if device.type != "cpu"), torch.device("cpu")),
    )


def cast(value: Tensor, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """Change the precision and the device; a complex value stays complex."""
    return value.to(device=device, dtype=dtype.to_complex() if value.is_complex() else dtype)


def irregular_like(y: Tensor) -> Tensor:
    """Fixed numbers from 0.5 to 1.5, shaped like y, in a direction that no system singles out."""
    places = torch.arange(1, y.numel() + 1, dtype=torch.float64, device=y.device)
    return (1 + 0.5 * places.square().sin()).to(y.real.dtype).view(y.shape)


def _stack(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.layout == torch.strided else value.to_dense()
    if isinstance(value, np.ma.MaskedArray):
        # What lies under a mask is a filler, such as -9999.
        return _stack(np.where(value.mask, np.nan, value.data) if np.ma.is_masked(value) else value.data)
    if isinstance(value, list | tuple) and _holds(value, (Tensor, np.ma.MaskedArray)):
        parts = [_stack(part) for part in value]
        device = placement(*parts)[1]
        return torch.stack([part.to(device) for part in parts])
    # A copy, since torch takes neither read-only arrays nor negative strides.
    return torch.from_numpy(np.array(value, order="C"))


def _holds(value: Any, kinds: tuple[type, ...]) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, kinds)
    # A long list of numbers has one or two types, and looking at those is quicker than looking at each number.
    found = set(map(type, value))
    if any(issubclass(kind, kinds) for kind in found):
        return True
    return any(issubclass(kind, list | tuple) for kind in found) and any(_holds(part, kinds) for part in value)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a value or in nested lists."""
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)] if holds_tensor(value) else []
    return [value] if isinstance(value, Tensor) else []


def holds_tensor(value: Any) -> bool:
    return _holds(value, (Tensor,))


def as_tensor(
    value: Any,
    name: str,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    *,
    finite: bool = True,
    real: bool = False,
) -> Tensor:
    """A floating or complex tensor from a tensor, an array, a number or nested lists. Gradients are kept."""
    try:
        tensor = _stack(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a number, or numbers in rows of equal length; got {value!r:.80}.") from error
    if real and tensor.is_complex():
        raise InputError(f"{name} must be real; got complex numbers.")
    tensor = cast(tensor, dtype or own_dtype(tensor) or torch.float64, device)
    if finite and not cmath.isfinite(tensor.sum().item()) and not (good := tensor.isfinite()).all():
        index = tuple((~good).nonzero()[0].tolist())
        where = f" at index {index}" if index else ""
        raise InputError(f"{name} must be finite; got {tensor[index].item()}{where}.")
    return tensor


def as_times(t: Any, name: str = "t") -> Tensor:
    """Strictly increasing times in float64, whatever the precision of the state."""
    times = as_tensor(t, name, torch.float64, real=True).detach()
    if times.ndim != 1 or not len(times):
        raise InputError(f"{name} must be a list of times, of shape (T,); got shape {tuple(times.shape)}.")
    if (backwards := times.diff() <= 0).any():
        i = int(backwards.nonzero()[0])
        raise InputError(
            f"{name} must increase strictly; {name}[{i}] = {times[i]:.10g} is followed by {times[i + 1]:.10g}."
        )
    return times


def time_list(breakpoints: Any) -> list[float]:
    """One time, several or none, as a list."""
    if isinstance(breakpoints, Iterable) and not isinstance(breakpoints, Tensor | np.ndarray):
        breakpoints = list(breakpoints)
    if breakpoints is None or (isinstance(breakpoints, list) and not breakpoints):
        return []
    return as_tensor(breakpoints, "breakpoints", torch.float64, real=True).flatten().tolist()


def positive(value: Any, name: str, *, zero: bool = False) -> float:
    """A finite number above zero, or at zero if that is allowed."""
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf or (value == 0 and not zero):
        kind = "zero or a positive number" if zero else "a positive number"
        raise InputError(f"{name} must be {kind}; got {value!r:.80}.")
    return float(value)


def count(value: Any, name: str, least: int = 1) -> int:
    """A whole number of at least `least`."""
    if not isinstance(value, numbers.Real) or not float(value).is_integer() or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}; got {value!r:.80}.")
    return int(float(value))


def choice(value: Any, name: str, options: Collection[str]) -> str:
    """One of the named options."""
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name} must be one of {', '.join(options)}; got {value!r:.80}.")
    return value


def broadcast_batches(**shapes: Sequence[int]) -> tuple[int, ...]:
    """The common batch shape of named inputs."""
    try:
        return np.broadcast_shapes(*map(tuple, shapes.values()))
    except ValueError:
        sizes = ", ".join(f"{name} has {tuple(shape)}" for name, shape in shapes.items() if len(shape))
        raise InputError(
            f"The batch dimensions do not broadcast: {sizes}. Make them equal, or 1 where a value is shared."
        ) from None


def keep(module: nn.Module, name: str, value: Tensor | None) -> None:
    """Store a tensor on a module: a Parameter as a parameter, any other as a buffer."""
    if isinstance(value, nn.Parameter):
        module.register_parameter(name, value)
    else:
        module.register_buffer(name, value)


class KeepsComplex(nn.Module):
    """A module on which `.to(dtype)` changes the precision alone; torch would drop imaginary parts."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(value: Tensor) -> Tensor:
            moved = fn(as_real(value))
            moved = moved.real.contiguous() if moved.is_complex() else moved
            return from_real(moved, value)

        return super()._apply(convert, recurse)


class Rows:
    """Collects blocks of rows along the time axis without holding the result twice."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.filled = 0
        self._store: Tensor | None = None
        self._stored = 0
        self._blocks: list[Tensor] = []

    def add(self, block: Tensor) -> None:
        # Writing into one tensor would make the backward pass quadratic in the number of blocks.
        if block.requires_grad or self._blocks:
            self._blocks.append(block)
        else:
            if self._store is None:
                self._store = block.new_empty(self.length, *block.shape[1:])
            self._store[self._stored : self._stored + len(block)] = block
            self._stored += len(block)
        self.filled += len(block)

    def result(self) -> Tensor:
        stored = [] if self._store is None else [self._store[: self._stored]]
        return torch.cat(stored + self._blocks) if self._blocks else stored[0]
