"""Jumps of the state at given times."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchznn.clifford.activation import as_activation
from torchznn.clifford.shapes import Layout, aligned
from torchznn.clifford.timescale import MAX_POINTS, TimeScale
from torchznn.clifford.weights import StateFunction, signal_of_time, takes_state
from torchznn.core.errors import InputError
from torchznn.core.io.named import pick
from torchznn.core.modes import to_numpy
from torchznn.core.tensors import as_tensor, own_dtype, positive

# The share of a time that rounding can take, in a sum of float64 steps and in float32.
_ROUNDING, _FLOAT32 = 1e-13, 1.2e-7
_OF_STATE = "An impulse that depends on the state is given as function=lambda t, x: ..., or as a formula in x there."


class Impulses(nn.Module):
    """At each of the `times` the state jumps by Δx = gain·x + shift + function(t, x), with x as it was just before.

    An output at such a time is the state after the jump. One at the first time of a run has already happened.

    Args:
        times: when, in any order.
        gain: a real number, or (*batch, N) with one for each neuron; or any signal of such.
        shift: a number, a state, or any signal of such.
        function: of one time and one state, which returns a state; or a formula in x, for each coefficient.
        period: repeats the times from then on.

    >>> halve = tz.clifford.Impulses(1.0, gain=-0.5, period=1.0)
    >>> net = tz.CliffordHopfield(tz.Clifford(0, 0), C=0.0, impulses=halve)
    >>> tz.solve(net, [8.0], [0.0, 0.5, 1.0, 3.5]).y.flatten().round().tolist()
    [8.0, 8.0, 4.0, 1.0]
    """

    def __init__(
        self, times: Any, gain: Any = 0.0, shift: Any = 0.0, function: Any = None, period: float | None = None
    ) -> None:
        super().__init__()
        given = as_tensor(times, "The impulses' times", torch.float64, real=True)
        if given.requires_grad:
            raise InputError("The impulses' times take no gradients; detach them.")
        self.times = np.sort(to_numpy(given).ravel())
        if not len(self.times) or (np.diff(self.times) == 0).any():
            raise InputError(f"Impulses need at least one time, and no time twice; got {times!r:.80}.")
        self.period = None if period is None else positive(period, "period")
        self._single = torch.float32 in (own_dtype(times), own_dtype(period))
        if self.period and np.ptp(self.times) >= self.period * (1 - 1e-12):
            raise InputError(f"period={self.period:g} must exceed the {np.ptp(self.times):g} that the times span.")
        if isinstance(function, str):
            function = _each_coefficient(function)
        if not (function is None or takes_state(function)):
            raise InputError(_OF_STATE)
        self.gain = signal_of_time(gain, "The impulses' gain", _OF_STATE)
        self.shift = signal_of_time(shift, "The impulses' shift", _OF_STATE)
        if self.gain.is_complex or self.shift.is_complex:
            raise InputError("The impulses' gain and shift must be real.")
        self.function = None if function is None else StateFunction(function, "The impulse")

    @classmethod
    def of(cls, value: Any, state: Tensor) -> "Impulses | None":
        """What a user gave for the impulses of a network with states like `state`."""
        if isinstance(value, Mapping):
            names = list(inspect.signature(cls).parameters)
            value = cls(**pick(value, names, "impulses", needed=["times"]))
        if not isinstance(value, Impulses | None):
            raise InputError(f"impulses must be a tz.clifford.Impulses(times, gain=...); got {value!r:.80}.")
        if value is not None and value.function is not None:
            value.function.probe(state)
            if math.prod(value.function.shape) != state.numel():
                raise InputError(f"The impulse must return a state, {tuple(state.shape)}; got {value.function.shape}.")
        return value

    def _between(self, start: float, stop: float) -> np.ndarray:
        """The times from `start` to `stop`, and perhaps a few beyond either."""
        if not self.period:
            return self.times
        first = max(math.floor((start - self.times[-1]) / self.period), 0)
        last = math.ceil((stop - self.times[0]) / self.period)
        if (last - first) * len(self.times) > MAX_POINTS:
            raise InputError(f"There are more than {MAX_POINTS:,} impulses from {start:g} to {stop:g}, the limit.")
        return (self.period * np.arange(first, last + 1)[:, None] + self.times).ravel()

    def schedule(self, scale: TimeScale, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The impulses of a run, and its `outputs`, of which those that miss one by rounding are moved onto it."""
        first, last = outputs[0], outputs[-1]
        single = np.minimum(_FLOAT32 * np.abs(outputs), 1e-3 * (last - first) / len(outputs))
        rounded = self._single | (outputs.astype(np.float32) == outputs)
        slack = np.maximum(single * rounded, _ROUNDING * np.abs(outputs).max())
        times = self._between(first, last)
        times = times[(times > first + slack[0]) & (times <= last + slack[-1])]
        if not len(times):
            return times, outputs
        times = scale.snap(np.where(times >= last - slack[-1], last, times), "The impulses' list of times")[1]
        nearest = times[times.searchsorted(outputs - slack).clip(None, len(times) - 1)]
        return times, np.where(np.abs(nearest - outputs) <= slack, nearest, outputs)

    def crowding(self) -> tuple[float, float]:
        """(burst, frequency) such that no stretch of time T holds more than burst + frequency·T impulses."""
        count, length = len(self.times), float(np.ptp(self.times))
        frequency = count / self.period if self.period else (count - 1) / length if length else 0.0
        return 1 + float(np.ptp(np.arange(count) - frequency * (self.times - self.times[0]))), frequency

    def batches(self, layout: Layout) -> dict[str, tuple[int, ...]]:
        """The batch dimensions of the gain and of the shift."""
        layout.refuse_column(self.gain.name, self.gain.shape)
        shift = layout.batch(self.shift.name, self.shift.shape) if self.shift.shape else ()
        return {"gain": layout.rate_batch(self.gain.name, self.gain.shape), "shift": shift}

    def jump(self, time: float, x: Tensor, layout: Layout) -> Tensor:
        """Δx for states (1, copies, *batch, n)."""

        def value(signal: Any) -> Tensor:
            t = torch.full((1,), time, dtype=torch.float64, device=signal.device)
            signal.require_finite(t, values := signal.values(t))
            return values.to(x)

        gain = layout.each_coefficient(layout.rates(self.gain.name, value(self.gain), leading=1))
        shift = value(self.shift)
        if self.shift.shape:
            shift = aligned(layout.full(self.shift.name, shift, leading=1).flatten(-2), x.ndim - 3)
        total = aligned(gain, x.ndim - 3) * x + shift
        if self.function is None:
            return total
        states = x.reshape(-1, *layout.written)
        return total + self.function(x.new_full((len(states),), time, dtype=torch.float64), states).reshape(x.shape)

    def extra_repr(self) -> str:
        return f"times={np.array2string(self.times, threshold=6, separator=', ')}, period={self.period}"


def _each_coefficient(formula: str) -> Callable[[Tensor, Tensor], Tensor]:
    if re.search(r"\bt\b", formula):
        raise InputError(
            f"The impulses' function {formula!r:.80} must depend on x alone. What varies with the time t belongs in "
            "the gain or the shift."
        )
    written = as_activation(formula, "function")
    return lambda t, x: written(x)
