"""Weights read as whole numbers, so that no sign depends on rounding or on the order of a sum.

Runs, attractor maps and verdicts all work on this reading, and therefore agree exactly.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchznn.core.errors import InputError

EPS = torch.finfo(torch.float64).eps
#: Sums of whole numbers and halves below this are exact in float64, with room to double them.
ROOM = 2.0**50
ALL = slice(None)


class Rounded(NamedTuple):
    """Numbers in float64. Each is off by about `eps` times its `size`, the absolute sum of what it was made from."""

    value: Tensor
    size: Tensor
    eps: float

    @staticmethod
    def of(value: Tensor, eps: float = EPS) -> "Rounded":
        wide = value.detach().double()
        return Rounded(wide, wide.abs(), max(eps, torch.finfo(value.dtype).eps))

    def times(self, factor: float) -> "Rounded":
        return self if factor == 1 else Rounded(self.value * factor, self.size * abs(factor), self.eps)

    def plus(self, other: "Rounded") -> "Rounded":
        return Rounded(self.value + other.value, self.size + other.size, max(self.eps, other.eps))

    def rows(self, rows: slice) -> "Rounded":
        return Rounded(self.value[rows], self.size[rows], self.eps)

    def cleaned(self) -> "Rounded":
        """With zero for what is left of a cancellation, as in 0.1 + 0.2 - 0.3."""
        if _is_whole(self):
            return self._replace(size=self.value.abs())
        noise = self.value.abs() <= 2 * self.eps * self.size
        return Rounded(self.value.masked_fill(noise, 0), self.size.masked_fill(noise, 0), self.eps)


def _is_whole(numbers: Rounded) -> bool:
    return bool(numbers.size.max() <= 1 / numbers.eps) and torch.equal(numbers.value, numbers.value.round())


def _denominator(value: float, tolerance: float) -> int:
    """The denominator of the first convergent of the continued fraction that lies within `tolerance`."""
    top, bottom = value.as_integer_ratio()
    p, q, p_before, q_before = 1, 0, 0, 1
    while bottom:
        whole, rest = divmod(top, bottom)
        p, q, p_before, q_before = whole * p + p_before, whole * q + q_before, p, q
        top, bottom = bottom, rest
        if q > ROOM or abs(value - p / q) <= tolerance:
            break
    return q


def common_unit(weights: Rounded) -> float | None:
    """A number of which every entry is a whole multiple, up to rounding; None if there is none."""
    value = weights.value.abs()
    total = float(value.sum())
    if total < ROOM and _is_whole(weights):
        return 1.0
    noise = 4 * weights.eps * weights.size.amax(1, keepdim=True)
    top = float(value.masked_fill(value <= noise, 0).max())
    if not top:
        return max(float(noise.max()) * 2**20, 1e-300)
    parts = 1
    while parts < ROOM / (total / top) and parts * float(noise.max()) < top / 64 and top / parts > 1e-300:
        unit = top / parts
        multiples = value / unit
        off = (multiples - multiples.round()).abs_() > noise / unit
        if not off.any():
            return unit
        row, column = divmod(int(multiples.masked_fill(~off, math.inf).argmin()), value.shape[1])
        parts *= max(2, _denominator(float(multiples[row, column]), float(noise[row]) / unit))
    return None


@dataclass(frozen=True)
class Frame:
    """A constant network: the new state is the sign of `weights @ x + bias`, which is exact and never zero."""

    weights: Tensor
    bias: Tensor

    def signs(self, x: Tensor, rows: slice = ALL) -> Tensor:
        """The new values of some neurons, for states in the columns of `x`."""
        return torch.addmm(self.bias[rows], self.weights[rows], x.to(self.weights.dtype)).sign_()


class ExactWeights:
    """Rows of a weight matrix as `unit` times `whole`; `first` is the neuron of the first row.

    Multiples of a common unit (integers, decimals, Hebbian weights over n) are recovered exactly. Other weights are
    rounded to 50 bits of their row's absolute sum, and a field within its rounding error, `slack` units, of zero
    counts as a tie. Twice the slack is then added to the diagonal, so that a neuron flips only where it would in
    exact arithmetic with the weights `matrix()`: a proof about those holds for the rounded network too.
    """

    def __init__(self, weights: Rounded, first: int = 0) -> None:
        self.weights = weights
        size = weights.size.sum(1)
        if not size.sum().isfinite():
            raise InputError("The weights are so large that their sums overflow. Scale them down.")
        unit = common_unit(weights)
        self.exact = unit is not None
        if unit is None:
            self.unit = torch.exp2(torch.frexp(size).exponent.double() - 50).clamp(min=math.ulp(0.0))
            self.slack = ((weights.eps / 2 * (size / self.unit)).ceil() + weights.value.shape[1] + 2) * (size > 0)
        else:
            self.unit, self.slack = torch.full_like(size, unit), torch.zeros_like(size)
        whole = (weights.value / self.unit[:, None]).round_()
        whole.diagonal(first).add_(2 * self.slack)
        magnitudes = whole.abs()
        self._reach = magnitudes.sum(1) + 1
        # Up to 256, entries stay exact where float32 products are taken in bfloat16 or TF32.
        small = magnitudes.max() <= 256 and self._reach.max() < 2**20
        self.whole = whole.float() if small else whole
        self._unit_eps = 0.0 if unit == 1 else weights.eps

    def matrix(self) -> Tensor:
        """The square matrix, up to a positive factor, that conditions are checked on."""
        return self.whole.double() if self.exact else self.weights.value + torch.diag(self.slack * self.unit)

    def _levels(self, thresholds: Rounded, rows: slice) -> Tensor:
        """The thresholds in units; whole numbers where they are within rounding of one."""
        levels = thresholds.value / self.unit[rows]
        noise = 2 * (thresholds.eps + self._unit_eps) * thresholds.size / self.unit[rows]
        if not self.exact:
            return (levels - noise).where(levels.isfinite(), levels).masked_fill(noise > levels.abs(), 0)
        return torch.where((levels - levels.round()).abs() <= noise, levels.round(), levels)

    def frame(self, thresholds: Rounded, rows: slice = ALL) -> Frame:
        """The network of some rows, with the thresholds of those rows."""
        reach = self._reach[rows]
        levels = (self._levels(thresholds, rows) - 3 * self.slack[rows]).ceil().clamp(-reach, reach)
        return Frame(self.whole[rows], (0.5 - levels)[:, None].to(self.whole.dtype))

    @functools.cached_property
    def error(self) -> Tensor:
        """A bound on the absolute error of `fields`, (n, 1)."""
        return (4 * self.slack * self.unit)[:, None]

    def fields(self, x: Tensor, thresholds: Rounded, rows: slice = ALL) -> Tensor:
        """Wx − θ for some rows in float64, with exactly zero for a tie."""
        sums = (self.whole[rows] @ x.to(self.whole.dtype)).double()
        fields = (sums - self._levels(thresholds, rows)[:, None]) * self.unit[rows, None]
        if self.exact:
            return fields
        return fields.masked_fill(fields.abs() <= self.error[rows] + 4 * thresholds.eps * thresholds.size[:, None], 0)
