"""A system's own `forward` as a flow: calling it with times that keep their precision, and looking inside it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.boundary_layer import LAYER, Layer, boundary_layer
from torchznn.core.errors import InputError
from torchznn.core.ode.flow import Flow, Linearization, Step
from torchznn.core.signals.trace import Trace
from torchznn.core.tensors import cast

Field = Callable[[Tensor, Tensor], Tensor]

_NUDGE = 1e-3
# The boundary layer widens by this factor whenever Newton's method has struggled this many times.
_WIDENING, _PATIENCE = 10, 15
# A field that takes only float32 times is refused if they are rounded by more than this share of the run.
_TIME_ROUNDING = 1e-4


def irregular_like(y: Tensor) -> Tensor:
    """Fixed numbers from 0.5 to 1.5, shaped like y, in a direction that no system singles out."""
    places = torch.arange(1, y.numel() + 1, dtype=torch.float64, device=y.device)
    return (1 + 0.5 * places.square().sin()).to(y.real.dtype).view(y.shape)


def nudged(y: Tensor) -> Tensor:
    """A state near y with no entry at zero, so that no term of a field happens to vanish there."""
    y = y.detach()
    largest = y.abs().max()
    return y + _NUDGE * irregular_like(y) * y.where(y != 0, largest.where(largest > 0, 1).to(y.dtype))


def generic_state(field: Field, t: Tensor, y: Tensor) -> Tensor:
    """`nudged(y)`, unless that lies outside the field's domain."""
    with contextlib.suppress(ValueError, ArithmeticError), torch.no_grad(), np.errstate(all="ignore"):
        if field(t, point := nudged(y)).isfinite().all():
            return point
    return y.detach()


class FullTime:
    """A field that gets float64 times whatever the precision of its state, and gives rates in that precision.

    If it refuses that mix, it gets the state in float64 too. Only if it holds float32 matrices, and multiplies them
    by the time, does it get the time in float32.
    """

    def __init__(self, field: Field) -> None:
        self.field = field
        self._forms = [(torch.float64, torch.float32), (torch.float64, torch.float64), (torch.float32, torch.float32)]

    @property
    def rounds_time(self) -> bool:
        return self._forms[0][0] == torch.float32

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        if y.real.dtype == torch.float64:
            return self.field(t, y)
        failures = []
        for index, (time, state) in enumerate(self._forms):
            try:
                rate = self.field(t.to(time), cast(y, state))
            except (RuntimeError, TypeError) as error:
                failures.append(error)
            else:
                del self._forms[:index]
                return cast(rate, torch.float32)
        raise failures[-1]

    def as_settled(self, t: Tensor, y: Tensor) -> Tensor:
        """The field in the form that worked last, without trying others."""
        time, state = self._forms[0]
        return self.field(t, y) if y.real.dtype == torch.float64 else self.field(t.to(time), cast(y, state))

    def require_resolution(self, start: float, stop: float) -> None:
        rounding = torch.finfo(torch.float32).eps * max(abs(start), abs(stop))
        if self.rounds_time and rounding > _TIME_ROUNDING * (stop - start) > 0:
            raise InputError(
                f"The field takes its time only in float32, which rounds times near {stop:.6g} by {rounding:.1g}. "
                "Start the times at 0, or work in float64."
            )


def at_many(field: Field, t: Tensor, y: Tensor, batched: bool) -> Tensor:
    """The field at times (T,) and states (T, ...)."""
    if batched:
        return torch.vmap(field)(t, y)
    return torch.stack([field(time, state) for time, state in zip(t.unbind(), y.unbind(), strict=True)])


def field_traces(field: FullTime, y: Tensor, start: float) -> list[Trace]:
    """How a field depends on time near the state y; nothing if torch can tell that it does not."""
    t = torch.full((2,), start, dtype=torch.float64, device=y.device)
    with torch.no_grad(), np.errstate(all="ignore"):
        point = generic_state(field, t[0], y)
        eps = torch.finfo(y.dtype).eps

        def mapped(t: Tensor) -> Tensor:
            return torch.vmap(field.as_settled, (0, None))(t, point)

        # Whatever goes wrong under vmap, the field is merely not pure torch.
        with contextlib.suppress(Exception):
            autonomous = mapped(t).stride(0) == 0
            return [] if autonomous else [Trace(mapped, eps, y.numel(), True, y.device)]
    return [Trace(lambda t: at_many(field, t, point.expand(len(t), *y.shape), False), eps, y.numel(), False, y.device)]


class FieldFlow(Flow):
    """A field, with a record of how large each entry of the state and its error have been."""

    #: How wide the boundary layer may grow, as a share of the largest entry.
    layer_share = 0.0

    def __init__(self, field: Field, batch_dims: int, y0: Tensor) -> None:
        super().__init__(field, batch_dims)
        self.peak, self._struggles = y0.detach().abs(), 0
        #: As a share of the tolerance; None under a method that does not tell.
        self.worst_error: Tensor | None = None

    def linearize(self, frames: Sequence[Any], points: Tensor, cautious: bool) -> Sequence[Linearization]:
        layer = LAYER.get()
        self._struggles += cautious
        if layer is not None and cautious and self._struggles % _PATIENCE == 0:
            # A layer that is narrower than the tolerance of the states that meet in it makes the steps crawl.
            widest = max(layer.width, self.layer_share * float(self.peak.max()))
            LAYER.set(layer := Layer(min(_WIDENING * layer.width, widest)))
        with boundary_layer(layer and layer._replace(secant=cautious)):
            return super().linearize(frames, points, cautious)

    def accept(self, step: Step) -> None:
        self.peak = torch.maximum(self.peak, step.y.detach().abs())
        if step.error is not None:
            error = step.error.abs()
            self.worst_error = error if self.worst_error is None else torch.maximum(self.worst_error, error)
