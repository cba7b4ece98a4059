"""Users' functions of time, however they are written."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchznn.core.derivatives import difference_rate, time_scale
from torchznn.core.errors import InputError, OutsideSamples, TorchZNNError
from torchznn.core.guards import is_differentiated
from torchznn.core.modes import no_autocast
from torchznn.core.signals.base import Signal, signals_called, values_of
from torchznn.core.tensors import as_tensor, cast, holds_tensor, own_dtype

# The first of these at which a function has a value tells its shape.
_PROBE_TIMES = (0.0, 1.0, 0.37, 10.0, 100.0, 1e4, -1.0)
_FACTORIES = {torch.eye, torch.ones, torch.zeros, torch.full, torch.linspace, torch.arange, torch.empty}


def probe_times(failures: list[Exception]) -> Iterator[tuple[float, float]]:
    """Times at which to try a function, each with the width around it that may be used.

    If the `failures` so far show that it reads samples, the middle of those comes next.
    """
    for time in _PROBE_TIMES:
        yield time, 1.0
        if spans := [error.span for error in failures if isinstance(error, OutsideSamples)]:
            first, last = max(span[0] for span in spans), min(span[1] for span in spans)
            yield (first + last) / 2, min(last - first, 1.0)


def devices() -> Iterator[torch.device]:
    """The CPU, then each accelerator, on which a user's function may hold tensors of its own."""
    yield torch.device("cpu")
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        yield from (torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count()))


class FullPrecision(TorchFunctionMode):
    """Within it, tensors made from plain numbers are float64, and those made from tensors keep their gradients.

    `torch.tensor([[math.sin(t)]])` would otherwise lose half the digits that its derivative needs, and
    `torch.tensor([[x * t]])` would cut x off.
    """

    stacked = cut = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.__float__, Tensor.item) and args[0].requires_grad:
            # Detached, so that torch does not warn of what the caller will.
            self.cut, args = True, (args[0].detach(),)
        if (
            func in (torch.tensor, torch.as_tensor)
            and args
            and isinstance(args[0], list | tuple)
            and holds_tensor(args[0])
        ):
            self.stacked = True
            data = as_tensor(args[0], "torch.tensor's data", finite=False)
            return data.to(dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        result = func(*args, **kwargs)
        literal = func in (torch.tensor, torch.as_tensor) and args and own_dtype(args[0]) is None
        if (literal or func in _FACTORIES) and kwargs.get("dtype") is None and own_dtype(result) == torch.float32:
            wide = torch.complex128 if result.is_complex() else torch.float64
            return func(*args, **{**kwargs, "dtype": wide})
        return result


def mode_matters(call: Callable[[], Tensor]) -> bool:
    """Whether a call needs `FullPrecision`, which slows every operation."""
    with FullPrecision() as mode:
        wide = call()
    return mode.stacked or not torch.equal(wide.nan_to_num(), call().nan_to_num())


class Function(Signal):
    """A function of a 0-dim time tensor.

    One that `torch.vmap` accepts is pure torch: it is evaluated for many times at once and differentiated
    exactly. Any other (math, NumPy, `if t > 1`) hides t from autograd, and is
    called time by time and differentiated by differences.
    """

    @no_autocast
    def __init__(
        self, function: Callable[[Tensor], Any], name: str = "The signal", breakpoints: Iterable[float] = ()
    ) -> None:
        super().__init__((), breakpoints=breakpoints, name=name)
        self.function, self._is_module = function, isinstance(function, nn.Module)
        self._home = torch.device("cpu")
        self._clock: Any = torch.float64
        self._widen = False
        with signals_called() as self.inner, np.errstate(all="ignore"), torch.no_grad():
            time, width, sample = self._probe()
        with contextlib.suppress(Exception), np.errstate(all="ignore"), FullPrecision() as mode:
            self._call(torch.tensor(time, dtype=torch.float64, device=self._home))
        if mode.cut:
            warnings.warn(f"{name} turns a tensor that needs gradients into a number; they stop there.", stacklevel=4)
        self.shape = tuple(sample.shape)
        self.is_complex = sample.is_complex()
        self.eps = torch.finfo(torch.float32 if self._clock == torch.float32 else sample.dtype).eps
        self._home = sample.device
        self._like = sample.real.new_empty(0)
        self.adaptable = self._tensor() is None and (self._widen or self._follows_time(time))
        self.vectorised = self._clock is not float
        times = torch.tensor([time + 0.0137 * width, time + 0.291 * width], dtype=torch.float64, device=self._home)
        self.vectorised = self.vectorised and self._works(lambda: self.values(times) is not None)
        if self._works(lambda: self._is_coarse(times)):
            self.eps = torch.finfo(torch.float32).eps
        self._step: float | None = None
        with contextlib.suppress(Exception), torch.no_grad():
            self._step = time_scale(self._nearby, times, self.eps)
        self.traceable = self.vectorised and self._works(lambda: self._derivative_is_exact(times))

    def _probe(self) -> tuple[float, float, Tensor]:
        """Find a time, and a form of it, that the function takes."""
        failures: list[Exception] = []
        clocks = (torch.float64, torch.float32, float)
        trials = ((place, device, clock) for place in probe_times(failures) for device in devices() for clock in clocks)
        for (time, width), self._home, self._clock in trials:
            try:
                t = torch.tensor(time, dtype=torch.float64, device=self._home)
                sample = self._call(t)
            except Exception as error:
                failures.append(error)
                continue
            if own_dtype(sample) == torch.float32 or self._clock == torch.float32:
                clock, self._clock, self._widen = self._clock, torch.float64, True
                if not self._works(lambda: own_dtype(self._call(t)) == torch.float64):  # noqa: B023
                    self._clock, self._widen = clock, False
            elif self._clock == torch.float64:
                # A float32 literal inside a float64 result is rounded all the same.
                self._widen = True
                probe = t + 0.0137 * width
                self._widen = self._works(lambda: self._widening_matters(probe))  # noqa: B023
            return time, width, self._call(t)
        failure = failures[0]
        if isinstance(failure, TorchZNNError):
            raise failure
        raise InputError(f"{self.name} is a function that fails when called with a time: {failure!r}") from failure

    def _follows_time(self, time: float) -> bool:
        """Whether the precision of the values comes from the time alone, not from tensors of the function's own."""
        t = torch.tensor(time, dtype=torch.float32, device=self._home)
        return self._works(lambda: own_dtype(self.function(t)) != torch.float64)

    def _widening_matters(self, t: Tensor) -> bool:
        self._widen = False
        return mode_matters(lambda: self._call(t))

    @staticmethod
    def _works(attempt: Callable[[], bool]) -> bool:
        try:
            return attempt()
        except Exception:
            return False

    def _is_coarse(self, t: Tensor) -> bool:
        """Whether the values carry float32's rounding error, as they do when any part of the function has it."""
        offsets = torch.arange(8, dtype=t.dtype, device=t.device)[:, None] * t.new_tensor([3e-7, 7e-6])
        values = self.values((offsets[..., None] + t).flatten()).detach().reshape(8, 2, -1)
        # Unlike curvature, rounding error does not shrink with the spacing.
        near, far = values.diff(4, dim=0).abs().amax((0, 2))
        return bool(1e-10 < near / values.abs().max() < 1e-4 and near > 0.02 * far)

    def _derivative_is_exact(self, t: Tensor) -> bool:
        """`detach`, `no_grad` and operations without a second derivative pass vmap; differences expose them."""
        with torch.no_grad():
            exact = super().jet(t)[1]
            rough = difference_rate(self._nearby, t, self.eps, self._step)
            scale = rough.abs().max() + self.values(t).abs().max()
            return not ((exact - rough).abs().max() > self.eps**0.4 * scale)

    def _tensor(self) -> Tensor | None:
        if not isinstance(self.function, nn.Module):
            return None
        tensors = itertools.chain(self.function.parameters(), self.function.buffers())
        return next((tensor for tensor in tensors if own_dtype(tensor)), None)

    def _call(self, t: Tensor) -> Tensor:
        if self._clock is t.dtype and not self._widen and not self._is_module and t.device == self._home:
            value = self.function(t)
            return value if isinstance(value, Tensor) and value.is_floating_point() else self._as_value(value)
        if self._clock is float:
            time: Any = float(t)
        elif (tensor := self._tensor()) is not None:
            time = t.to(tensor.device, own_dtype(tensor))
        else:
            time = t.to(self._home, self._clock)
        with FullPrecision() if self._widen else contextlib.nullcontext():
            return self._as_value(self.function(time))

    def _as_value(self, value: Any) -> Tensor:
        if isinstance(value, Tensor) and own_dtype(value):
            return value
        return as_tensor(value, f"The value of {self.name}", finite=False)

    def _call_checked(self, t: Tensor) -> Tensor:
        try:
            value = self._call(t)
        except TorchZNNError:
            raise
        except (ValueError, ArithmeticError, LookupError) as error:
            raise InputError(f"{self.name} is a function that fails at t = {t:.6g}: {error!r}") from error
        if value.shape != self.shape:
            raise InputError(f"{self.name} has shape {self.shape} at first, but {tuple(value.shape)} at t = {t:.6g}.")
        if value.is_complex() and not self.is_complex:
            raise InputError(f"{self.name} is real at first, but complex at t = {t:.6g}. Make it complex throughout.")
        return value

    def _call_or_nan(self, t: Tensor) -> Tensor:
        try:
            return self._call_checked(t)
        except InputError:
            return self._like.new_full(self.shape, torch.nan, device=self._home)

    @property
    def at_one_time(self) -> Callable[[Tensor], Tensor] | None:
        return self._call if self.vectorised else None

    def values(self, t: Tensor) -> Tensor:
        if self.vectorised:
            return values_of([self], t)[0]
        return torch.stack([self._call_checked(time) for time in t.detach().to(self._home).unbind()]).to(t.device)

    def _nearby(self, t: Tensor) -> Tensor:
        """The values in float64, and NaN where the function has none."""
        if self.vectorised:
            with contextlib.suppress(OutsideSamples):
                return cast(self.values(t), torch.float64)
        with np.errstate(all="ignore"):
            values = torch.stack([self._call_or_nan(time) for time in t.to(self._home).unbind()])
        return cast(values, torch.float64, t.device)

    def jet(self, t: Tensor) -> tuple[Tensor, Tensor]:
        if self.traceable:
            return super().jet(t)
        if is_differentiated(t):
            raise InputError(f"{self.name} hides t from torch, so it has no gradient by t. Write it in torch alone.")
        values = self.values(t)
        return values, difference_rate(self._nearby, t.detach(), self.eps, self._step).to(values.dtype)
