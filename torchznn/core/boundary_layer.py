"""The width within which a solver cannot tell a number from zero.

A root such as sign(e)·|e|^r has an infinite slope at zero, around which an adaptive solver chatters without end. While
a solver runs, such functions turn into a straight line inside this layer.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class Layer(NamedTuple):
    width: float
    #: Whether autograd sees F(e)/e as the slope, with which Newton's method does not circle around the zero.
    secant: bool = False

    def size(self, e: Tensor) -> Tensor:
        """|e|, rounded off to `width` at zero."""
        e = e.detach() if self.secant else e
        return (e * e + self.width**2).sqrt()


LAYER: contextvars.ContextVar[Layer | None] = contextvars.ContextVar("layer", default=None)


@contextlib.contextmanager
def boundary_layer(layer: Layer | None) -> Iterator[None]:
    token = LAYER.set(layer)
    try:
        yield
    finally:
        LAYER.reset(token)
