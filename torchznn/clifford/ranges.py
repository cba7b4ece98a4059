"""Bounds on a signal over whole stretches of time, by interval arithmetic. They rest on no samples.

A range is a pair (least, most) of arrays. Where nothing is known it is (−∞, ∞); within a formula, NaN.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from torchznn.core.modes import to_numpy
from torchznn.core.signals.base import Signal
from torchznn.core.signals.formula import FUNCTIONS, ONE, TIME, Formula, Sum
from torchznn.core.signals.sampled import Sampled

Range = tuple[np.ndarray, np.ndarray]

_RISING = "asin arcsin atan arctan sinh tanh asinh acosh atanh exp log ln log2 log10 sqrt erf sigmoid"
_STAIRS = "sign floor ceil step real conj"
# Each operation widens its result by this share, which covers its rounding.
_ROUNDING = 1e-15


def has_ranges(signal: Signal) -> bool:
    """Whether a signal is open to inspection, as a Python function is not."""
    return signal.constant or isinstance(signal, Formula | Sampled)


def ranges(signal: Signal, low: np.ndarray, high: np.ndarray) -> Range:
    """The range (P, *shape) of a real signal on each of the closed intervals from `low` (P,) to `high`."""
    if signal.constant:
        values = to_numpy(signal(low.clip(0, 0))).astype(float)
        return values, values
    if isinstance(signal, Sampled):
        return _of_samples(signal, low, high)
    assert isinstance(signal, Formula)
    with np.errstate(all="ignore"):
        known = {ONE: (np.ones_like(low),) * 2, TIME: (low, high)}
        entries = np.array([_of_sum(formula, known) for formula in signal.formulas])
    least, most = np.moveaxis(entries, 0, -1).reshape(2, len(low), *signal.shape)
    return np.where(np.isnan(least), -np.inf, least), np.where(np.isnan(most), np.inf, most)


def _of_samples(signal: Sampled, low: np.ndarray, high: np.ndarray) -> Range:
    """A spline lies between the least and the most of its coefficients, and so does its slope."""
    spline = signal.spline()
    count, column = len(spline.t) - spline.k - 1, (-1, *[1] * len(signal.shape))
    low, high = low.clip(*signal.span), high.clip(*signal.span)
    widths = (spline.t[spline.k + 1 : count + spline.k] - spline.t[1:count]).reshape(column)
    slope = (spline.k * np.abs(np.diff(spline.c, axis=0)) / np.where(widths > 0, widths, np.inf)).max(0)
    ends, spread = np.stack([spline(low), spline(high)]), slope * (high - low).reshape(column) / 2
    # Between two declared jumps the ends say nothing.
    jumps = np.sort(signal.declared)
    spread[np.searchsorted(jumps, high, "right") - np.searchsorted(jumps, low) > 0] = np.inf
    return _widened(
        np.maximum(ends.min(0) - spread, spline.c.min(0)), np.minimum(ends.max(0) + spread, spline.c.max(0))
    )


def _widened(least: np.ndarray, most: np.ndarray) -> Range:
    return least * (1 - _ROUNDING * np.sign(least)), most * (1 + _ROUNDING * np.sign(most))


def _hull(*values: np.ndarray) -> Range:
    """The range of some values. One that is NaN, as ∞ − ∞ or 0·∞ is, leaves it unknown."""
    return _widened(functools.reduce(np.minimum, values), functools.reduce(np.maximum, values))


def _of_sum(formula: Sum, known: dict[tuple, Range]) -> Range:
    least = most = np.zeros_like(known[ONE][0])
    for term, weight in formula:
        if isinstance(weight, complex):
            return _hull(least * np.nan)
        if term not in known:
            arguments = [_of_sum(argument, known) for argument in term[1:]]
            # An operation such as step would turn an undefined argument into a number.
            undefined = np.where(np.isnan(arguments).any((0, 1)), np.nan, 0.0)
            low, high = _of_term(term[0], *arguments)
            known[term] = low + undefined, high + undefined
        if weight:
            ends = weight * known[term][0], weight * known[term][1]
            # Rounding is monotone, so a sum of the ends bounds the sum as it is computed.
            least, most = least + ends[weight < 0], most + ends[weight > 0]
    return least, most


def _of_term(name: str, a: Range, b: Range | None = None) -> Range:
    if b is not None:
        return _BINARY[name](a, b)
    if name in ("sin", "cos"):
        return _of_wave(getattr(np, name), a, crest=math.pi / 2 if name == "sin" else 0.0)
    if name in ("abs", "cosh"):
        a = _size(a)
    elif name not in f"{_RISING} {_STAIRS} acos arccos".split():
        return _hull(a[0] * np.nan)
    return _hull(*(to_numpy(FUNCTIONS[name](torch.from_numpy(end))) for end in a))


def _size(a: Range) -> Range:
    return np.maximum(np.maximum(a[0], -a[1]), 0.0), np.maximum(-a[0], a[1])


def _of_wave(wave: Callable[[np.ndarray], np.ndarray], a: Range, crest: float) -> Range:
    def holds(phase: float) -> np.ndarray:
        first, last = _widened(*((end - phase) / math.tau for end in a))
        return np.floor(last + 1e-12) >= np.ceil(first - 1e-12)

    least, most = _hull(wave(a[0]), wave(a[1]))
    return np.where(holds(crest + math.pi), -1.0, least), np.where(holds(crest), 1.0, most)


def _product(a: Range, b: Range) -> Range:
    def times(x: np.ndarray, y: np.ndarray, x_is_zero: np.ndarray, y_is_zero: np.ndarray) -> np.ndarray:
        # An end at 0 beside an open end adds nothing. A range that is all 0 may have underflowed, and says nothing.
        return np.where(((x == 0) & ~x_is_zero) | ((y == 0) & ~y_is_zero), 0.0, x * y)

    zeros = _size(a)[1] == 0, _size(b)[1] == 0
    return _hull(*(times(x, y, *zeros) for x in a for y in b))


def _quotient(a: Range, b: Range) -> Range:
    pole = np.where(_size(b)[0] > 0, 0.0, np.nan)
    return _product(a, _hull(1 / b[0] + pole, 1 / b[1] + pole))


def _power(a: Range, b: Range) -> Range:
    """x^y is monotone in x and in y for x ≥ 0. A base below 0 needs a fixed whole exponent."""
    whole = (b[0] == b[1]) & (b[0] == np.round(b[0]))
    even = whole & (b[0] % 2 == 0)
    a = np.where(even, _size(a)[0], a[0]), np.where(even, _size(a)[1], a[1])
    monotone = (a[0] >= 0) | (whole & ((b[0] > 0) | (a[1] < 0)))
    return _hull(*(np.where(monotone, x**y, np.nan) for x in a for y in b))


_BINARY: dict[str, Callable[[Range, Range], Range]] = {
    "*": _product,
    "/": _quotient,
    "^": _power,
    "min": lambda a, b: (np.minimum(a[0], b[0]), np.minimum(a[1], b[1])),
    "max": lambda a, b: (np.maximum(a[0], b[0]), np.maximum(a[1], b[1])),
    "atan2": lambda a, b: (np.full_like(a[0], -math.pi), np.full_like(a[0], math.pi)),
}
