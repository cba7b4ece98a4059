"""Bounds on a network's fields that hold at all times from some start on."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchznn.hopfield.weights.asymptotics import Range, Term, enclose, range_of
from torchznn.hopfield.weights.exact import ALL, ExactWeights, Frame, Rounded
from torchznn.hopfield.weights.schedules import Terms


@dataclass
class _Part:
    """f(t)·(Wx − θ), with f known by its range."""

    term: Term
    weights: Rounded
    thresholds: Rounded

    @functools.cached_property
    def factor(self) -> Range:
        return range_of(self.term)

    @functools.cached_property
    def exact_weights(self) -> ExactWeights:
        return ExactWeights(self.weights)

    @property
    def eps(self) -> float:
        return max(self.weights.eps, self.thresholds.eps)

    def joined(self) -> Tensor:
        return torch.cat([self.weights.value, self.thresholds.value[:, None]], 1)

    def ratio(self, other: "_Part") -> float | None:
        """The number r with self = r·other, if there is one."""
        mine, theirs = self.joined().flatten(), other.joined().flatten()
        largest = theirs.abs().argmax()
        ratio = float(mine[largest] / theirs[largest])
        return ratio if ((mine - ratio * theirs).abs() <= 4 * max(self.eps, other.eps) * mine.abs()).all() else None


class FieldBounds:
    """The fields at all t ≥ start, as a sum of parts for even times and one for odd times.

    Attributes:
        phases: 2 if the two sums differ, else 1.
        frame: the constant network that acts alike, if the fields are a positive multiple of one; `grid` is its grid.
        declared: whether this rests on the user's word.
    """

    def __init__(self, start: int, sums: list[tuple[Terms, Terms]], zero: Rounded, declared: bool) -> None:
        self.start, self.declared, self._zero = start, declared, zero
        self._parts = [self._gather(*terms) for terms in sums]
        if len(sums) == 2 and _same(*self._parts):
            del self._parts[1]
        self.phases = len(self._parts)
        self.frame: Frame | None = None
        self.exact_weights: ExactWeights | None = None
        if (steady := self._steady()) is not None:
            self.phases, self.exact_weights, self.frame = (
                1,
                steady.exact_weights,
                steady.exact_weights.frame(steady.thresholds),
            )

    def _blank(self) -> Rounded:
        square = self._zero.value.expand(len(self._zero.value), -1)
        return self._zero._replace(value=square, size=square)

    def _gather(self, weights: Terms, thresholds: Terms) -> list[_Part]:
        parts = [
            _Part(term, weights.get(term, self._blank()), thresholds.get(term, self._zero))
            for term in weights | thresholds
        ]
        return sorted(parts, key=lambda part: (-part.factor.power, repr(part.term)))

    def _steady(self) -> _Part | None:
        if not any(self._parts):
            return _Part((0.0, ()), self._blank(), self._zero)
        first, signs = next(parts[0] for parts in self._parts if parts), set()
        for parts in self._parts:
            scale = {}
            for part in parts:
                if (ratio := 1.0 if part is first else part.ratio(first)) is None:
                    return None
                scale[part.term] = ratio
            signs.add(enclose(scale, self.start).sign)
        if signs not in ({1}, {-1}):
            return None
        (sign,) = signs
        return _Part(first.term, first.weights.times(sign), first.thresholds.times(sign))

    def signs(self, x: Tensor, t: int, rows: slice = ALL) -> Tensor:
        """The new values of some neurons at every time of t's phase, or 0 where the bounds leave that open."""
        if self.frame is not None:
            return self.frame.signs(x, rows)
        low = high = torch.zeros_like(x[rows], dtype=torch.float64)
        lead, negative = torch.full_like(low, -math.inf), torch.zeros_like(low, dtype=torch.bool)
        for part in self._parts[t % self.phases]:
            fields, factor = part.exact_weights.fields(x, part.thresholds.rows(rows), rows), part.factor
            tied, negative = fields == 0, negative | (fields * factor.sign < 0)
            # Each field is divided by the highest power of t that it has; lower powers then fade towards zero.
            lead = lead.where(tied, lead.clamp(min=factor.power))
            fading = lead > factor.power
            share = (self.start ** (factor.power - lead)).clamp(min=1e-100)
            a, b = fields * factor.low * share, fields * factor.high * share
            least, most = torch.minimum(a, b), torch.maximum(a, b)
            doubt = 1e-9 + 16 * part.eps + part.exact_weights.error[rows] / fields.abs()
            least, most = least - doubt * least.abs(), most + doubt * most.abs()
            low = low + least.masked_fill(tied | (fading & (least > 0)), 0)
            high = high + most.masked_fill(tied | (fading & (most < 0)), 0)
        # A part such as −exp(−t) comes arbitrarily close to zero, and is negative all the same.
        negative = (high < 0) | (negative & (high == 0))
        return (low >= 0).to(x.dtype).masked_fill(negative, -1)

    def reduced(self) -> Tensor | None:
        """W̄ − diag(ε), where each field over its row's highest power of t stays within ε of a constant network's."""
        everything = [part for parts in self._parts for part in parts]
        lead = torch.full_like(self._zero.value, -math.inf)
        for part in everything:
            lead = torch.where(part.joined().any(1), lead.clamp(min=part.factor.power), lead)
        centres, radii = [], []
        for parts in self._parts:
            centre, radius = torch.zeros_like(everything[0].joined()), torch.zeros_like(lead)
            for part in parts:
                joined = part.joined()
                for power in lead[joined.any(1)].unique().tolist():
                    rows, (_, low, high, *_) = lead == power, part.factor.relative_to(power, self.start)
                    centre[rows] += (low + high) / 2 * joined[rows]
                    doubt = (1e-9 + 16 * part.eps) * max(-low, high)
                    radius[rows] += ((high - low) / 2 + doubt) * joined[rows].abs().sum(1)
            centres.append(centre)
            radii.append(radius)
        middle = (centres[0] + centres[-1]) / 2
        margin = torch.maximum(radii[0], radii[-1]) + (centres[0] - middle).abs().sum(1)
        reduced = middle[:, :-1] - torch.diag(margin)
        return reduced if reduced.isfinite().all() else None


def _same(even: list[_Part], odd: list[_Part]) -> bool:
    return len(even) == len(odd) and all(
        a.term == b.term and torch.equal(a.joined(), b.joined()) for a, b in zip(even, odd, strict=True)
    )
