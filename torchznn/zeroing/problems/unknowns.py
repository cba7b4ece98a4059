"""Several named unknowns as one vector, and several errors as one."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchznn.core.errors import InputError
from torchznn.core.signals.base import Constant
from torchznn.core.tensors import as_tensor, broadcast_batches, count, own_dtype, placement

_RESERVED = ("integral", "double_integral")


def checked_shape(shape: Any, name: str = "shape") -> tuple[int, ...]:
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    return tuple(count(size, f"Each size in {name}") for size in sizes)


def plain_start(shape: tuple[int, ...]) -> Tensor:
    """The identity for a square matrix, and ones otherwise; as integers, which insist on no precision."""
    square = len(shape) == 2 and shape[0] == shape[1]
    return (torch.eye(shape[0], device="cpu") if square else torch.ones(shape, device="cpu")).long()


def joined(errors: Any) -> Any:
    """The entries of a tuple of errors, or of a list of unlike ones, in one tensor. Anything else stays as it is."""
    ragged = isinstance(errors, list) and len({part.shape for part in errors if isinstance(part, Tensor)}) > 1
    if not isinstance(errors, tuple) and not ragged:
        return errors
    parts = [part if isinstance(part, Tensor) else as_tensor(part, "The error", finite=False) for part in errors]
    if len({part.shape for part in parts}) == 1:
        return torch.stack(parts)
    return torch.cat([part.reshape(-1) for part in parts])


class Unknowns:
    """Where each named unknown lies in the vector of them all."""

    def __init__(self, shapes: Mapping[str, Sequence[int] | int]) -> None:
        if not isinstance(shapes, Mapping) or not shapes or not all(isinstance(name, str) for name in shapes):
            raise InputError(f'unknowns gives each name a shape, as in {{"Q": (3, 3), "r": 3}}; got {shapes!r:.80}.')
        if taken := set(shapes) & set(_RESERVED):
            raise InputError(f"{sorted(taken)} is the name of a law's state. Call the unknown something else.")
        self.shapes = {name: checked_shape(shape, f"the shape of {name}") for name, shape in shapes.items()}
        self.size = sum(map(math.prod, self.shapes.values()))

    def parts(self, y: Any) -> dict[str, Any]:
        """The unknowns (…, *shape) in a tensor or an array (…, size)."""
        found, first = {}, 0
        for name, shape in self.shapes.items():
            last = first + math.prod(shape)
            found[name], first = y[..., first:last].reshape((*y.shape[:-1], *shape)), last
        return found

    def vector(self, given: Any, name: str, default: Constant | None = None) -> Any:
        """The vector for values by name or in a tuple; the missing ones come from `default`. A vector stays one."""
        if isinstance(given, tuple) and len(given) == len(self.shapes):
            given = dict(zip(self.shapes, given, strict=True))
        if not isinstance(given, Mapping):
            return given
        if strange := set(given) - set(self.shapes):
            raise InputError(f"{name} names {sorted(strange)}, but the unknowns are {list(self.shapes)}.")
        defaults = {} if default is None else self.parts(default.value)
        values, batches = {}, {}
        for key, shape in self.shapes.items():
            value = given[key] if key in given else defaults.get(key, plain_start(shape))
            values[key] = value = as_tensor(value, f"{name}[{key!r}]")
            if value.shape[max(value.ndim - len(shape), 0) :] != shape:
                raise InputError(
                    f"{name}[{key!r}] must have shape {shape}, after any batch dimensions; got {tuple(value.shape)}."
                )
            batches[key] = value.shape[: value.ndim - len(shape)]
        batch, (dtype, device) = broadcast_batches(**batches), placement(*given.values(), default)
        flat = [value.to(device).reshape(*batches[key], -1).expand(*batch, -1) for key, value in values.items()]
        vector = torch.cat(flat, -1)
        vector = vector.to(dtype.to_complex() if vector.is_complex() else dtype)
        # Plain numbers insist on no precision, which only a list can say.
        plain = not any(map(own_dtype, [*given.values(), default])) and device.type == "cpu"
        return vector.tolist() if plain else vector


class OfOneVector:
    """A user's error function as a function of one unknown that returns one tensor."""

    def __init__(self, function: Callable[..., Any], unknowns: Unknowns | None) -> None:
        self.function, self.unknowns = function, unknowns
        self.order = _argument_order(function, list(unknowns.shapes)) if unknowns else []

    def __call__(self, t: Any, y: Any) -> Any:
        if self.unknowns is None:
            return joined(self.function(t, y))
        parts = self.unknowns.parts(y)
        return joined(self.function(t, *(parts[name] for name in self.order)))


def _argument_order(function: Callable[..., Any], names: list[str]) -> list[str]:
    """The unknowns in the order of the function's arguments, if it calls them by these names."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (TypeError, ValueError):
        return names
    arguments = list(signature.parameters)[1 : 1 + len(names)]
    return arguments if set(arguments) == set(names) else names
