"""Seeing a user's function switch on something that is being differentiated.

Autograd gives a comparison no derivative. So where `t > q` or `sign(y)` makes a field jump, the gradient lacks the
part that comes from moving the jump, and must be refused.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchznn.core.guards import is_differentiated
from torchznn.core.modes import to_numpy, unbatched

# Operations whose result tells which branch they are on, and those whose difference from their argument does.
_STEPS = frozenset(
    "gt lt ge le greater less greater_equal less_equal sign sgn signbit heaviside floor ceil round trunc fix "  # noqa: SIM905
    "floor_divide floordiv rfloordiv bucketize searchsorted argmax argmin int long".split()
)
_SAWTEETH = frozenset(["frac", "remainder", "fmod", "mod"])
_KINKS = frozenset(
    "abs absolute relu relu6 leaky_relu hardtanh clamp clamp_min clamp_max clip maximum minimum max min".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Switch:
    """One call of an operation that is not smooth: its differentiated operands, and the branch of each entry."""

    operands: list[Tensor]
    branch: np.ndarray


class _Watcher(TorchFunctionMode):
    def __init__(self, kinks: bool) -> None:
        super().__init__()
        self.names = _STEPS | _SAWTEETH | (_KINKS if kinks else frozenset())
        self.switches: list[Switch] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name in self.names:
            tensors = [unbatched(x) for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
            if operands := [x for x in tensors if is_differentiated(x)]:
                self.switches.append(Switch(operands, _branch(name, args, result)))
        return result


def _branch(name: str, args: Any, result: Any) -> np.ndarray:
    if name in _STEPS:
        return to_numpy(result) if isinstance(result, Tensor) else np.asarray(result)
    if not isinstance(result, Tensor) or result.is_complex():
        return np.zeros(())
    if name in _SAWTEETH:
        return to_numpy(((args[0] - result) / (args[1] if len(args) > 1 else 1)).round())
    return to_numpy(result == args[0])


def switches_in(call: Callable[[], Any], kinks: bool = False) -> list[Switch]:
    """The jumps, and with `kinks` also the kinks, that a call takes on differentiated tensors, until it fails."""
    with _Watcher(kinks) as watcher, contextlib.suppress(Exception), np.errstate(all="ignore"):
        call()
    return watcher.switches


def flipped(before: list[Switch], after: list[Switch]) -> list[Tensor]:
    """The operands of the switches that are on another branch in a second call."""
    pairs = zip(before, after, strict=False)
    return [operand for a, b in pairs if not np.array_equal(a.branch, b.branch) for operand in a.operands]
