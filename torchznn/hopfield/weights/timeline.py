"""A network's weights and thresholds together: the network of each moment, and the bounds on later fields."""

import functools
import math

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.signals.base import Constant
from torchznn.core.tensors import as_tensor, count
from torchznn.hopfield.weights.asymptotics import CONSTANT, Range, Term
from torchznn.hopfield.weights.exact import ALL, EPS, ExactWeights, Frame, Rounded
from torchznn.hopfield.weights.field_bounds import FieldBounds
from torchznn.hopfield.weights.schedules import Schedule, merge, schedule, spot_checks
from torchznn.hopfield.weights.signals import Tail

_DEVIATION: Term = (0.0, (("deviation", Range(0.0, -1.0, 1.0, steady=False)),))


class Timeline:
    """Everything here is derived from the signals as they are when it is made."""

    def __init__(self, weights: Schedule, thresholds: Schedule, tail: Tail | None) -> None:
        self.weights, self.thresholds, self.tail = weights, thresholds, tail
        self.neurons, self.device = weights.signal.shape[0], weights.signal.device
        self.constant = weights.signal.constant and thresholds.signal.constant
        #: The last time at which the network is defined.
        self.end = min(weights.signal.span[1], thresholds.signal.span[1])
        self._zero = Rounded.of(torch.zeros(self.neurons, dtype=torch.float64, device=self.device))
        self._exact_weights: dict[tuple[int, int], ExactWeights] = {}
        self._outlook: FieldBounds | None = None

    def until(self, t: int) -> float:
        """The first time after t at which the network may differ."""
        return min(self.weights.until(t), self.thresholds.until(t))

    def frame(self, t: int, rows: slice = ALL) -> Frame:
        """Some rows of the network at time t."""
        thresholds = self.thresholds.at(t, rows)
        if (factored := self.weights.factored(t)) is None:
            return ExactWeights(self.weights.at(t, rows), rows.start or 0).frame(thresholds)
        index, factor = factored
        sign = (factor > 0) - (factor < 0)
        if (index, sign) not in self._exact_weights:
            self._exact_weights = {
                key: exact_weights for key, exact_weights in self._exact_weights.items() if key[0] == index
            }
            self._exact_weights[index, sign] = ExactWeights(self.weights.base(index).times(sign))
        if sign and factor != sign:
            thresholds = Rounded(thresholds.value / abs(factor), thresholds.size / abs(factor), thresholds.eps)
        return self._exact_weights[index, sign].frame(thresholds, rows)

    def frozen(self, t: int) -> "Timeline":
        """The constant network of time t."""
        weights, thresholds = self.weights.at(t), self.thresholds.at(t)
        return Timeline(
            schedule(Constant(weights.value), weights.eps), schedule(Constant(thresholds.value), thresholds.eps), None
        )

    def bounds(self, t: int) -> FieldBounds | None:
        """What holds from time t on, or from the first time of which anything is known; None if there is none."""
        if self.tail is not None:
            return self._declared
        if self.weights.known_from is None or self.thresholds.known_from is None or math.isfinite(self.end):
            return None
        if self._outlook is None or self._outlook.start != self._start(t):
            start = self._start(t)
            parities = range(2 if math.isfinite(self.until(start)) else 1)
            sums = [(self.weights.terms(start, parity), self.thresholds.terms(start, parity)) for parity in parities]
            self._outlook = FieldBounds(start, sums, self._zero, self.weights.declared or self.thresholds.declared)
        return self._outlook

    def _start(self, t: int) -> int:
        known = max(self.weights.known_from or 0, self.thresholds.known_from or 0)
        return known if math.isinf(self.until(known)) else max(known, t, 1)

    @functools.cached_property
    def _declared(self) -> FieldBounds:
        assert self.tail is not None
        tail, n = self.tail, self.neurons
        start = count(tail.start, "The tail's start", 0)
        weights = self.weights.at(start) if tail.weights is None else self._given(tail.weights, "weights", (n, n))
        thresholds = (
            self.thresholds.at(start) if tail.thresholds is None else self._given(tail.thresholds, "thresholds", (n,))
        )
        margin = self._given(tail.margin, "margin", (n,))
        for t in spot_checks(start):
            gap, shift = self.weights.at(t).plus(weights.times(-1)), self.thresholds.at(t).plus(thresholds.times(-1))
            distance = gap.value.abs().sum(1) + shift.value.abs()
            noise = 2 * max(gap.eps, shift.eps, EPS) * (gap.size.sum(1) + shift.size)
            if (beyond := distance > margin.value + noise).any():
                i = int(beyond.nonzero()[0])
                raise InputError(
                    f"The declared tail does not hold: at t = {t}, neuron {i} is {distance[i]:.6g} away from it, "
                    f"and its margin is {margin.value[i]:.6g}. Give a later start or a wider margin."
                )
        terms = merge([(CONSTANT, weights)]), merge([(CONSTANT, thresholds), (_DEVIATION, margin)])
        return FieldBounds(start, [terms], self._zero, True)

    def _given(self, value: object, name: str, shape: tuple[int, ...]) -> Rounded:
        tensor: Tensor = as_tensor(value, f"The tail's {name}", device=self.device, real=True)
        if tensor.shape != shape and (tensor.ndim or len(shape) == 2):
            raise InputError(f"The tail's {name} must have shape {shape}; got {tuple(tensor.shape)}.")
        return Rounded.of(tensor.expand(shape))
