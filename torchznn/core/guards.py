"""Making a derivative raise where it would be wrong."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchznn.core.errors import InputError
from torchznn.core.modes import forward_depth, in_forward_mode, transforming


class _Refuse(torch.autograd.Function):
    """A zero that depends on a tensor, and raises when it is differentiated by it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, message: str) -> Tensor:
        return source.real.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise InputError(ctx.message)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        raise InputError(ctx.message)


class _FirstOrder(torch.autograd.Function):
    """The identity. Its derivative depends on the input through `_Refuse`, which a second derivative must pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, message: str) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return no_derivative_by(grads[0], ctx.saved_tensors, ctx.message), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return no_derivative_by(tangents[0].clone(), ctx.saved_tensors, ctx.message)


def is_differentiated(value: Any) -> bool:
    """Whether a derivative may be taken through a value, in reverse mode, in forward mode or by `torch.func`."""
    if not isinstance(value, Tensor):
        return False
    if value.requires_grad and torch.is_grad_enabled():
        return True
    if in_forward_mode() and forward_ad.unpack_dual(value).tangent is not None:
        return True
    if not transforming():
        return False
    # An outer transform sees what lies inside the wrapper of an inner one.
    inner = torch.func.debug_unwrap(value, recurse=False)
    return inner is not value and (inner.requires_grad or torch.func.debug_unwrap(inner, recurse=False) is not inner)


def no_derivative_by(value: Tensor, sources: Iterable[Any], message: str) -> Tensor:
    """The same value. Its derivative by any of the `sources` raises `InputError`; all others are as they were."""
    zeros = [_Refuse.apply(source, message).to(value.device) for source in sources if is_differentiated(source)]
    return value + torch.stack(zeros).sum().to(value.real.dtype) if zeros else value


def no_derivative(value: Tensor, message: str) -> Tensor:
    """The same value. Any derivative through it raises `InputError`."""
    return no_derivative_by(value, [value], message)


def first_order_only(
    value: Tensor, what: str = "This result", advice: str = "For a second one, solve with method='dopri5'."
) -> Tensor:
    """The same value, for a computation whose first derivative alone is right. A second one raises `InputError`."""
    if not is_differentiated(value):
        return value
    message = f"{what} has a first derivative only. {advice}"
    # torch drops the outer tangent in the rule of a custom function, so that case is refused here.
    if forward_depth() > 1:
        raise InputError(message)
    return _FirstOrder.apply(value, message)
