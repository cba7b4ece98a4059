"""Signals for upper bounds, in which +∞ means that there is none. They hold it as `FAR`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.signals.base import Constant, Signal
from torchznn.core.signals.convert import as_signal
from torchznn.core.signals.function import Function
from torchznn.core.tensors import as_tensor, holds_tensor, keep, own_dtype
from torchznn.zeroing.problems.equilibration import FAR

_INFINITY = ("inf", "+inf", ".inf", "infinity", "∞")


def _capped(value: Tensor) -> Tensor:
    return value if value.is_complex() else value.clamp(max=FAR)


class _ConstantBound(Constant):
    """Keeps the user's own tensor, so that a Parameter stays one."""

    def __init__(self, value: Any, name: str) -> None:
        tensor = as_tensor(value, name, finite=False)
        super().__init__(_capped(tensor), name)
        self.adaptable = own_dtype(value) is None
        keep(self, "value", tensor)

    def values(self, t: Tensor) -> Tensor:
        return _capped(super().values(t))


class _FunctionBound(Function):
    def _call(self, t: Tensor) -> Tensor:
        return _capped(super()._call(t))


def _without_infinity(entries: Any) -> Any:
    if isinstance(entries, list | tuple):
        return [_without_infinity(entry) for entry in entries]
    infinite = entries.strip().lower() in _INFINITY if isinstance(entries, str) else entries == math.inf
    return FAR if infinite else entries


def as_bound(value: Any, name: str) -> Signal:
    """As `as_signal`, but numbers and the values of functions may be +∞."""
    if isinstance(value, Signal):
        return as_signal(value, name)
    if callable(value):
        return _FunctionBound(value, name)
    if holds_tensor(value) or own_dtype(value) in (torch.float32, torch.float64):
        return _ConstantBound(value, name)
    return as_signal(_without_infinity(value.tolist() if isinstance(value, np.ndarray) else value), name)
