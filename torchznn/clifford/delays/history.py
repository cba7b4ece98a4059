"""The recent past of a trajectory."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchznn.core.ode.flow import Step
from torchznn.core.signals.base import Signal


class Start:
    """The states X up to the time `t0`, from the drive's history and perhaps the response's."""

    def __init__(self, signals: Sequence[Signal], batch: tuple[int, ...], t0: float, like: Tensor) -> None:
        self.signals, self.batch, self.t0, self.like = signals, batch, t0, like
        self.constant = all(signal.constant for signal in signals)
        self.max_step = min(signal.max_step for signal in signals)
        self.state = self._evaluate(torch.full((1,), t0, dtype=torch.float64, device=like.device))[0]

    def __call__(self, t: Tensor) -> Tensor:
        return self.state.expand(len(t), *self.state.shape) if self.constant else self._evaluate(t)

    def _evaluate(self, t: Tensor) -> Tensor:
        parts = []
        for signal in self.signals:
            # The first sample of a sampled history stands for all that came before it.
            values = signal.values(t.clamp(min=signal.span[0]).to(signal.device))
            signal.require_finite(t, values)
            values = values.to(self.like).flatten(-2)
            values = values.reshape(len(t), *[1] * (len(self.batch) + 2 - values.ndim), *values.shape[1:])
            parts.append(values.expand(len(t), *self.batch, -1))
        return torch.stack([parts[0], *(part - parts[0] for part in parts[1:])], 1)


class _Record(NamedTuple):
    start: float
    width: float
    #: X, flattened, is Σ coefficients[i]·xⁱ with x = (t − start)/width; an isolated point has just one.
    coefficients: Tensor


class History:
    """X on the last `length` units of time, as the polynomials of the solver's steps and as isolated points.

    Beyond `now` it gives a guess: the step on trial, or else the last record carried on.
    """

    def __init__(self, start: Start, length: float) -> None:
        self.start, self.length = start, length
        self._times: list[float] = []
        self._records: list[_Record] = []
        self._on_trial = False
        self.add_point(start.t0, start.state)

    def add_point(self, time: float, X: Tensor) -> None:
        self._add(_Record(time, 1.0, X.reshape(1, -1)), time)

    def add_step(self, step: Step, on_trial: bool = False) -> None:
        coefficients = torch.cat([coefficient[:1] for coefficient in step.coefficients]).flatten(1)
        self._add(_Record(step.start, step.end - step.start or 1.0, coefficients), step.start if on_trial else step.end)
        self._on_trial = on_trial

    def _add(self, record: _Record, now: float) -> None:
        if self._on_trial:
            del self._times[-1], self._records[-1]
        self._times.append(record.start)
        self._records.append(record)
        self.now, self._on_trial = now, False
        old = bisect.bisect_right(self._times, min(now - self.length, record.start)) - 2
        if old > 0:
            del self._times[:old], self._records[:old]

    def _index(self, time: float) -> int:
        return -1 if time < self.start.t0 else max(bisect.bisect_right(self._times, time) - 1, 0)

    def at(self, time: float) -> Tensor:
        """X at one time of the scale."""
        index = self._index(time)
        if index < 0 and self.start.constant:
            return self.start.state
        if index >= 0 and self._records[index].coefficients.shape[0] == 1:
            return self._records[index].coefficients.view_as(self.start.state)
        return self(self.start.state.new_full((1,), time, dtype=torch.float64))[0]

    def __call__(self, t: Tensor) -> Tensor:
        """X (T, ...) at float64 times (T,) of the scale. Gradients reach the times too."""
        times, blocks, first = t.tolist(), [], 0
        for index, group in itertools.groupby(map(self._index, times)):
            rows = slice(first, first := first + len(list(group)))
            if index < 0:
                blocks.append(self.start(t[rows]).flatten(1))
                continue
            origin, width, coefficients = self._records[index]
            terms = range(coefficients.shape[0])
            if t.requires_grad:
                powers = torch.stack([((t[rows] - origin) / width) ** i for i in terms], 1).to(coefficients)
            else:
                powers = coefficients.new_tensor([[((s - origin) / width) ** i for i in terms] for s in times[rows]])
            blocks.append(powers @ coefficients)
        return (torch.cat(blocks) if len(blocks) > 1 else blocks[0]).view(-1, *self.start.state.shape)
