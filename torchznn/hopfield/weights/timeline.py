"""A network's weights and thresholds together: the network of each moment, and the bounds on later fields."""

import functools
import math

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.signals.base import Constant
from torchznn.core.tensors import as_tensor, count
from torchznn.hopfield.weights.asymptotics import CONSTANT, Term
from torchznn.hopfield.weights.exact import ALL, CANCELLED, EPS, ExactWeights, Frame, Rounded
from torchznn.hopfield.weights.field_bounds import FieldBounds
from torchznn.hopfield.weights.ranges import WITHIN_ONE
from torchznn.hopfield.weights.schedules import Schedule, merge, schedule, spot_checks
from torchznn.hopfield.weights.signals import Tail

# A declared margin acts like a threshold that wanders anywhere within it.
_DEVIATION = Term.opaque("deviation", WITHIN_ONE)


class Timeline:
    """What a run or a proof asks of a network. It is derived from the signals as they are when it is made."""

    def __init__(self, weights: Schedule, thresholds: Schedule, tail: Tail | None) -> None:
        self.weights = weights
        self.thresholds = thresholds
        self.tail = tail
        self.neurons = weights.signal.shape[0]
        self.device = weights.signal.device
        self.constant = weights.signal.constant and thresholds.signal.constant
        #: The last time at which the network is defined.
        self.end = min(weights.signal.span[1], thresholds.signal.span[1])
        self._zero = Rounded.of(torch.zeros(self.neurons, dtype=torch.float64, device=self.device))
        self._bases: dict[tuple[int, int], ExactWeights] = {}
        self._bounds: FieldBounds | None = None

    def until(self, t: int) -> float:
        """The first time after t at which the network may differ."""
        return min(self.weights.until(t), self.thresholds.until(t))

    def frame(self, t: int, rows: slice = ALL) -> Frame:
        """Some rows of the network at time t."""
        thresholds = self.thresholds.at(t, rows)
        if (factored := self.weights.factored(t)) is None:
            return ExactWeights(self.weights.at(t, rows), rows.start or 0).frame(thresholds)
        index, factor = factored
        # Dividing a field by |factor| keeps its sign, and lets all times share one reading of the weights.
        sign = (factor > 0) - (factor < 0)
        if sign and factor != sign:
            thresholds = thresholds.over(abs(factor))
        return self._signed_base(index, sign).frame(thresholds, rows)

    def _signed_base(self, index: int, sign: int) -> ExactWeights:
        """The weights' base matrix times −1, 0 or +1. Only those of the latest index are kept."""
        if (index, sign) not in self._bases:
            self._bases = {key: base for key, base in self._bases.items() if key[0] == index}
            self._bases[index, sign] = ExactWeights(self.weights.base(index).times(sign))
        return self._bases[index, sign]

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
        start = self._start(t)
        if self._bounds is None or self._bounds.start != start:
            parities = range(2 if math.isfinite(self.until(start)) else 1)
            sums = [(self.weights.terms(start, parity), self.thresholds.terms(start, parity)) for parity in parities]
            self._bounds = FieldBounds(start, sums, self._zero, self.weights.declared or self.thresholds.declared)
        return self._bounds

    def _start(self, t: int) -> int:
        """Bounds on what still moves get tighter with a later start. Those on what has come to rest do not."""
        known = max(self.weights.known_from or 0, self.thresholds.known_from or 0)
        return known if math.isinf(self.until(known)) else max(known, t, 1)

    @functools.cached_property
    def _declared(self) -> FieldBounds:
        """The bounds that the user's `Tail` gives."""
        assert self.tail is not None
        tail, n = self.tail, self.neurons
        start = count(tail.start, "The tail's start", 0)
        weights = self.weights.at(start) if tail.weights is None else self._given(tail.weights, "weights", (n, n))
        thresholds = (
            self.thresholds.at(start) if tail.thresholds is None else self._given(tail.thresholds, "thresholds", (n,))
        )
        margin = self._given(tail.margin, "margin", (n,))
        for t in spot_checks(start):
            self._require_within(t, weights, thresholds, margin.value)
        weight_terms = merge([(CONSTANT, weights)])
        threshold_terms = merge([(CONSTANT, thresholds), (_DEVIATION, margin)])
        return FieldBounds(start, [(weight_terms, threshold_terms)], self._zero, declared=True)

    def _require_within(self, t: int, weights: Rounded, thresholds: Rounded, margin: Tensor) -> None:
        weight_gap = self.weights.at(t).minus(weights)
        threshold_gap = self.thresholds.at(t).minus(thresholds)
        distance = weight_gap.value.abs().sum(1) + threshold_gap.value.abs()
        eps = max(weight_gap.eps, threshold_gap.eps, EPS)
        noise = CANCELLED * eps * (weight_gap.size.sum(1) + threshold_gap.size)
        if (beyond := distance > margin + noise).any():
            i = int(beyond.nonzero()[0])
            raise InputError(
                f"The declared tail does not hold: at t = {t}, neuron {i} is {distance[i]:.6g} away from it, "
                f"and its margin is {margin[i]:.6g}. Give a later start or a wider margin."
            )

    def _given(self, value: object, name: str, shape: tuple[int, ...]) -> Rounded:
        tensor: Tensor = as_tensor(value, f"The tail's {name}", device=self.device, real=True)
        if tensor.shape != shape and (tensor.ndim or len(shape) == 2):
            raise InputError(f"The tail's {name} must have shape {shape}; got {tuple(tensor.shape)}.")
        return Rounded.of(tensor.expand(shape))
