"""One door from everything that users write as a signal to `Signal`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from torchznn.core.errors import InputError
from torchznn.core.signals.base import Constant, Signal
from torchznn.core.signals.formula import Formula
from torchznn.core.signals.function import Function
from torchznn.core.tensors import time_list


def _has_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "UO"
    return isinstance(value, str) or (isinstance(value, list | tuple) and any(map(_has_text, value)))


def as_signal(value: Any, name: str = "The signal", breakpoints: Iterable[float] = ()) -> Signal:
    """The signal s(t) for a constant, a function of time, or formulas.

    Args:
        value: a tensor, an array, a number or nested lists of numbers; a function of a 0-dim time tensor;
            a formula or nested lists of formulas and numbers; or a `Signal`, which is returned as it is.
        name: what messages call the signal.
        breakpoints: times at which it jumps. Solvers stop there and start afresh.

    >>> pulse = tz.as_signal(lambda t: 1.0 if 2 <= t < 2.01 else 0.0, breakpoints=[2, 2.01])
    >>> pulse([1.0, 2.005]).tolist()
    [0.0, 1.0]
    """
    breakpoints = list(breakpoints) if isinstance(breakpoints, Iterator) else breakpoints
    if isinstance(value, Signal):
        if time_list(breakpoints):
            raise InputError(f"{name} is a Signal already; give its breakpoints where it is built.")
        if value.name == "The signal":
            value.name = name
        return value
    if callable(value):
        return Function(value, name, breakpoints)
    if _has_text(value):
        return Formula(value, name, breakpoints)
    return Constant(value, name)
