"""Signals that arrive one sample at a time."""

from typing import Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.signals.base import Signal
from torchznn.core.tensors import as_tensor, own_dtype
from torchznn.zeroing.discrete.formulas import backward_weights


class Stream(Signal):
    """A signal that `Discrete.step` is given sample by sample. Call it with t inside an error function.

    Its value is the newest sample, and its derivative comes from that and earlier ones.

    Args:
        example: a typical sample, which sets the shape and the dtype.
        name: the keyword under which `step` takes its samples.

    >>> area = tz.Stream([1.0], "area")
    >>> net = tz.Discrete(tz.ZNN(tz.Equation(lambda t, x: x**2 - area(t), 1), gain=50.0), dt=0.01)
    >>> round([net.step(area=[1 + 0.01 * k]) for k in range(300)][-1].item(), 5)
    2.0
    """

    smooth = True
    value: Tensor
    rate: Tensor
    time: Tensor

    def __init__(self, example: Any, name: str) -> None:
        value = as_tensor(example, name).detach()
        super().__init__(value.shape, own_dtype(example), value.device, is_complex=value.is_complex(), name=name)
        self.register_buffer("value", value, persistent=False)
        self.register_buffer("rate", torch.zeros_like(value), persistent=False)
        self.time = torch.zeros((), dtype=torch.float64, device="cpu")

    def checked(self, sample: Any) -> Tensor:
        value = as_tensor(sample, self.name, self.value.real.dtype, self.value.device)
        if value.shape != self.shape:
            raise InputError(f"A sample of {self.name} must have shape {self.shape}; got {tuple(value.shape)}.")
        if value.is_complex() and not self.is_complex:
            raise InputError(f"{self.name} was real at first, but this sample is complex. Make it complex throughout.")
        # A copy, since drivers refill one buffer.
        return value.to(self.value.dtype, copy=True)

    def show(self, samples: list[Tensor], time: float, dt: float) -> None:
        """Take the value and the derivative at `time` from samples, the newest first."""
        self.value, self.time = samples[0], torch.tensor(time, dtype=torch.float64, device="cpu")
        weights = backward_weights(len(samples) - 1)
        changes = [weight * (sample - self.value) for weight, sample in zip(weights[1:], samples[1:], strict=True)]
        self.rate = sum(changes, torch.zeros_like(self.value)) / dt

    def values(self, t: Tensor) -> Tensor:
        elapsed = (t - self.time).to(self.value.real.dtype)
        return self.value + self.rate * elapsed.view(-1, *[1] * len(self.shape))

    def breakpoints(self, start: float, stop: float) -> list[float]:
        raise InputError(f"{self.name} is a Stream, which only Discrete.step can feed. For a recording use tz.Sampled.")
