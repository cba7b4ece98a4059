"""What a formula does at all whole times from some start on, by interval arithmetic with powers of t."""

import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch

from torchznn.core.signals.formula import FUNCTIONS, ONE, TIME, Sum
from torchznn.hopfield.weights.exact import EPS

MAX_PRODUCTS = 256
_WIDENING = 1e-12
_STEPS = {"sign", "floor", "ceil", "step"}
_KEEP_SIGN = {"tanh", "atan", "arctan", "erf", "sinh", "asinh"}
_POSITIVE = {"exp", "sigmoid"}
_INCREASING = {"log", "ln", "log2", "log10", *_STEPS, *_KEEP_SIGN, *_POSITIVE}


class Range(NamedTuple):
    """f(t) lies in t^power·[low, high]. `nonzero`: it never vanishes. `steady`: it is monotone in the end."""

    power: float
    low: float
    high: float
    nonzero: bool = False
    steady: bool = True

    @property
    def sign(self) -> int:
        """+1 or -1 if the value always has that sign; else 0."""
        if self.low > 0 or (self.low == 0 and self.nonzero):
            return 1
        return -1 if self.high < 0 or (self.high == 0 and self.nonzero) else 0

    @property
    def converges(self) -> bool:
        bounded = math.isfinite(self.low) and math.isfinite(self.high)
        return bounded and (self.power < 0 or (self.power == 0 and self.steady))

    def times(self, other: "Range") -> "Range":
        ends = [a * b if a and b else 0.0 for a in (self.low, self.high) for b in (other.low, other.high)]
        nonzero = bool(self.sign and other.sign)
        return _range(self.power + other.power, min(ends), max(ends), nonzero, self.steady and other.steady)

    def relative_to(self, power: float, start: int) -> "Range":
        """The same function, written with another power of t."""
        if power == self.power:
            return self
        edge = _raise(start, self.power - power)
        low, high = (edge, math.inf) if self.power > power else (0.0, max(edge, 1e-100))
        return self.times(Range(0.0, low, high, True))._replace(power=power)


ANY = Range(0.0, -math.inf, math.inf, steady=False)
POSITIVE = Range(0.0, 0.0, math.inf, True, False)

#: t^power times functions that are known only by their ranges.
Term = tuple[float, tuple[tuple[str, Range], ...]]
Expansion = dict[Term, float]
CONSTANT: Term = (0.0, ())


@functools.lru_cache(maxsize=1024)
def _snap(power: float) -> float:
    """The simple fraction within rounding of a power of t, so that three cube roots of t make exactly t."""
    simple = float(Fraction(power).limit_denominator(10**6)) if math.isfinite(power) else power
    return simple if abs(simple - power) <= 16 * EPS * max(abs(power), 1) else power


def _range(power: float, low: float, high: float, nonzero: bool, steady: bool) -> Range:
    if math.isnan(low) or math.isnan(high):
        return ANY
    return Range(_snap(power), min(low, 1e100), max(high, -1e100), nonzero, steady)


def _raise(base: float, exponent: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float64(base) ** exponent)


def _widen(low: float, high: float) -> tuple[float, float]:
    low, high = min(low, 1e100), max(high, -1e100)
    return low - _WIDENING * abs(low), high + _WIDENING * abs(high)


def range_of(term: Term) -> Range:
    return functools.reduce(Range.times, (factor for _, factor in term[1]), Range(term[0], 1.0, 1.0))


def enclose(expansion: Expansion, start: int) -> Range:
    """The range of a sum of terms at all t ≥ start ≥ 1."""
    parts = [range_of(term).times(Range(0.0, weight, weight)) for term, weight in expansion.items()]
    if len(parts) <= 1:
        return parts[0] if parts else Range(0.0, 0.0, 0.0)
    power = max(part.power for part in parts)
    parts = [part.relative_to(power, start) for part in parts]
    lows, highs = zip(*(_widen(part.low, part.high) for part in parts), strict=True)
    nonzero = (min(lows) >= 0 or max(highs) <= 0) and any(part.sign for part in parts)
    return _range(power, sum(lows), sum(highs), nonzero, all(part.steady for part in parts))


def _collect(items: Iterable[tuple[Term, float]]) -> Expansion:
    groups: dict[Term, list[float]] = {}
    for term, weight in items:
        groups.setdefault(term, []).append(weight)
    return {term: sum(group) for term, group in groups.items() if not abs(sum(group)) < _noise(group)}


def _noise(weights: list[float]) -> float:
    return 2 * EPS * sum(map(abs, weights)) + math.ulp(0.0)


def _multiply(a: Expansion, b: Expansion) -> Expansion:
    return _collect(((_snap(p + q), tuple(sorted(f + g))), u * v) for (p, f), u in a.items() for (q, g), v in b.items())


def _number(expansion: Expansion) -> float | None:
    return expansion.get(CONSTANT, 0.0) if set(expansion) <= {CONSTANT} else None


def _opaque(name: object, values: Range) -> Expansion:
    return {(0.0, ((repr(name), values),)): 1.0}


def _alternation(argument: Expansion, parity: int, unit: float = 1.0) -> float | None:
    """(−1)^(argument / unit), if that exponent is at + b with whole a and b."""
    a, b = argument.get((1.0, ()), 0.0) / unit, argument.get(CONSTANT, 0.0) / unit
    if set(argument) <= {CONSTANT, (1.0, ())} and a.is_integer() and b.is_integer():
        return -1.0 if (int(a) * parity + int(b)) % 2 else 1.0
    return None


def _power(base: Expansion, exponent: float, start: int) -> Expansion:
    if len(base) == 1:
        (((power, factors), weight),) = base.items()
        if not factors and 0 < abs(scale := _raise(weight, exponent)) < math.inf:
            return {(_snap(power * exponent), ()): scale}
    if exponent.is_integer() and 0 <= exponent <= 16 and len(base) ** exponent <= MAX_PRODUCTS:
        return functools.reduce(_multiply, [base] * int(exponent), {CONSTANT: 1.0})
    inner, values = enclose(base, start), ANY
    if inner.sign > 0 or (inner.sign < 0 and exponent.is_integer()):
        low, high = _widen(*sorted(_raise(abs(end), exponent) for end in (inner.low, inner.high)))
        sign = _raise(inner.sign, exponent)
        values = _range(inner.power * exponent, low, max(high, 1e-100), True, inner.steady)
        values = values.times(Range(0.0, sign, sign))
    return _opaque(("^", base, exponent), values)


def _function(name: str, arguments: list[Expansion], start: int) -> Expansion:
    whole = enclose(arguments[0], start)
    if name == "abs" and whole.sign:
        return _multiply(arguments[0], {CONSTANT: float(whole.sign)})
    if name in ("min", "max"):
        gap = enclose(_collect([*arguments[0].items(), *((k, -v) for k, v in arguments[1].items())]), start)
        if gap.sign:
            return arguments[(gap.sign > 0) == (name == "min")]
    inner, values = whole.relative_to(0.0, start), ANY
    if name in ("sin", "cos"):
        values = Range(0.0, -1.0, 1.0, steady=False)
    elif name == "abs":
        values = Range(whole.power, 0.0, max(-whole.low, whole.high), steady=whole.steady)
    elif name in _INCREASING:
        ends = torch.tensor(_widen(inner.low, inner.high), dtype=torch.float64, device="cpu")
        low, high = FUNCTIONS[name](ends).tolist()
        if name in _STEPS and low == high and abs(low) < 1e15:
            return _collect([(CONSTANT, low)])
        nonzero = name in _POSITIVE or (name in _KEEP_SIGN and bool(inner.sign))
        low, high = _widen(low, max(high, 1e-100) if name in _POSITIVE else high)
        values = _range(0.0, low, high, nonzero, inner.steady and name not in ("floor", "ceil"))
    return _opaque((name, arguments), values)


def _expand_term(term: tuple, start: int, parity: int, shift: int) -> Expansion:
    if term == ONE:
        return {CONSTANT: 1.0}
    if term == TIME:
        return _collect([((1.0, ()), 1.0), (CONSTANT, float(shift))])
    name, arguments = term[0], [expand(argument, start, parity, shift) for argument in term[1:]]
    first, last = arguments[0], arguments[-1]
    if name in ("*", "/"):
        last = last if name == "*" else _power(last, -1.0, start)
        if len(first) * len(last) <= MAX_PRODUCTS:
            return _multiply(first, last)
        return _opaque(("*", first, last), enclose(first, start).times(enclose(last, start)))
    if name == "sqrt":
        return _power(first, 0.5, start)
    if name == "^" and (exponent := _number(last)) is not None:
        return _power(first, exponent, start)
    if name == "^" and (base := _number(first)) and (sign := 1.0 if base > 0 else _alternation(last, parity)):
        if abs(base) == 1:
            return {CONSTANT: sign}
        return _multiply({CONSTANT: sign}, _function("exp", [_multiply(last, {CONSTANT: math.log(abs(base))})], start))
    if name in ("sin", "cos") and (sign := _alternation(first, parity, math.pi)):
        return {CONSTANT: sign} if name == "cos" else {}
    return _function(name, arguments, start)


def expand(formula: Sum, start: int, parity: int, shift: int = 0) -> Expansion:
    """The formula at t + shift as a sum of terms, for all t ≥ start ≥ 1 with t mod 2 = parity."""
    if any(isinstance(weight, complex) for _, weight in formula):
        return _opaque((formula, shift), ANY)
    expansion = _collect(
        (part, weight.real * share)
        for term, weight in formula
        for part, share in _expand_term(term, start, parity, shift).items()
    )
    return expansion if all(map(math.isfinite, expansion.values())) else _opaque((formula, shift), ANY)
