"""Working under torch's ambient modes: the transforms of `torch.func`, forward mode and inference mode."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


_PURE = contextvars.ContextVar("pure", default=False)


@contextlib.contextmanager
def pure_mode(active: bool = True) -> Iterator[None]:
    """Within it nothing is read back to the host: checks on values are left out, and no method is chosen by them."""
    token = _PURE.set(active)
    try:
        yield
    finally:
        _PURE.reset(token)


def is_pure() -> bool:
    return _PURE.get()


def transforming() -> bool:
    """Whether the caller runs under `torch.vmap`, `torch.func.grad` or their kin, which forbid `requires_grad_`."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as they do under `torch.func.jvp` and `jacfwd`."""
    return forward_ad._current_level >= 0


def forward_depth() -> int:
    """How many calls of `torch.func.jvp` or `jacfwd` are nested around the caller."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return sum(level.key() == torch._C._functorch.TransformType.Jvp for level in levels)


def no_autocast(function: Callable[_Arguments, _Value]) -> Callable[_Arguments, _Value]:
    """A decorator under which autocast is off, since half precision would spoil every tolerance."""

    @functools.wraps(function)
    def exact(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        if not torch._C._is_any_autocast_enabled():
            return function(*args, **kwargs)
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    return exact


def unbatched(value: Tensor) -> Tensor:
    """What lies under the wrappers of `torch.vmap`, which do not tell whether it needs gradients."""
    while torch._C._functorch.is_batchedtensor(value):
        value = torch.func.debug_unwrap(value, recurse=False)
    return value


def may_differentiate() -> bool:
    """Whether any derivative can be taken of what is computed now."""
    return torch.is_grad_enabled() or in_forward_mode()


def to_numpy(value: Tensor) -> np.ndarray:
    """The values on the host, also of a tensor that `torch.func.grad` has wrapped."""
    if not transforming():
        return value.numpy(force=True)
    with torch._C._DisableFuncTorch():
        return torch.func.debug_unwrap(value).numpy(force=True)


def constant(values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that may be cached: it belongs to no mode that happens to be active."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        return torch.tensor(values, dtype=dtype, device=device)


def is_transformed(value: Tensor) -> bool:
    """Whether a tensor belongs to a transform or carries a tangent, so that nothing made from it may be cached."""
    return torch.func.debug_unwrap(value) is not value or forward_ad.unpack_dual(value).tangent is not None


def outside_transforms() -> AbstractContextManager:
    """Within it, work on plain tensors gives plain tensors."""
    return temporarily_clear_interpreter_stack()
