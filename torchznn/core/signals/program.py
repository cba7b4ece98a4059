"""Formulas as a short sequence of tensor operations, with their derivatives found symbolically.

Each distinct term is one row of a table over the times. Terms that apply the same operation at the same depth are
computed together, so the number of torch calls depends on how formulas are nested, not on how many there are.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchznn.core.modes import constant

#: A weighted sum of the terms with these numbers.
Linear = tuple[tuple[int, complex], ...]
_ONE, _TIME = 0, 1
_REAL_VALUED = ("abs", "real", "imag")
_FLAT_STRETCHES = ("sign", "floor", "ceil", "step", "min", "max", "abs")
_SAME = {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "ln": "log"}
# A dense product with the table is faster than a sparse one until it has this many times more entries.
_DENSE_RATIO = 64


class Term(NamedTuple):
    operation: str
    arguments: tuple[Linear, ...] = ()
    depth: int = 0
    is_complex: bool = False
    #: Whether it may be constant over a stretch of time.
    flattens: bool = False


def _number(value: complex) -> Linear:
    return ((_ONE, value),) if value else ()


def _value(formula: Linear) -> complex | None:
    return sum(weight for _, weight in formula) if all(term == _ONE for term, _ in formula) else None


def _sum(*weighted: tuple[complex, Linear]) -> Linear:
    weights: dict[int, complex] = defaultdict(float)
    for scale, formula in weighted:
        for term, weight in formula:
            weights[term] += scale * weight
    return tuple((term, weight) for term, weight in weights.items() if weight)


class Terms:
    """The distinct terms of some formulas and of their derivatives, numbered."""

    def __init__(self) -> None:
        self.terms = [Term("1"), Term("t")]
        self._numbers: dict[tuple, int] = {}
        self._rates: dict[int, Linear] = {_ONE: (), _TIME: _number(1.0)}
        self._parsed: dict[tuple, int] = {("1",): _ONE, ("t",): _TIME}

    def add(self, parsed: tuple) -> Linear:
        """The numbered form of a parsed formula."""
        result = []
        for term, weight in parsed:
            if (number := self._parsed.get(term)) is None:
                ((number, _),) = self.apply(_SAME.get(term[0], term[0]), *map(self.add, term[1:]))
                self._parsed[term] = number
            result.append((number, weight))
        return tuple(result)

    def is_complex(self, formula: Linear) -> bool:
        return any(isinstance(weight, complex) or self.terms[term].is_complex for term, weight in formula)

    def apply(self, operation: str, *arguments: Linear) -> Linear:
        if (key := (operation, arguments)) not in self._numbers:
            inner = [self.terms[term] for argument in arguments for term, _ in argument]
            depth = 1 + max((term.depth for term in inner), default=0)
            is_complex = operation not in _REAL_VALUED and any(map(self.is_complex, arguments))
            flattens = operation in _FLAT_STRETCHES or any(term.flattens for term in inner)
            self._numbers[key] = len(self.terms)
            self.terms.append(Term(operation, arguments, depth, is_complex, flattens))
        return ((self._numbers[key], 1.0),)

    def times(self, left: Linear, right: Linear) -> Linear:
        for factor, other in ((left, right), (right, left)):
            if (value := _value(factor)) is not None:
                return _sum((value, other))
        if len(left) == len(right) == 1:
            # With the weights outside, 2·sin(t)·cos(t) and cos(t)·sin(t) are one term.
            (first, a), (second, b) = sorted([left[0], right[0]], key=lambda part: part[0])
            return _sum((a * b, self.apply("*", ((first, 1.0),), ((second, 1.0),))))
        return self.apply("*", left, right)

    def rates(self, formulas: Sequence[Linear]) -> list[Linear]:
        """The derivatives by t of formulas that were added."""
        # A term's arguments have lower numbers, so this order needs no recursion.
        for number in range(_TIME + 1, len(self.terms)):
            self._rates[number] = self._term_rate(number)
        return [self._rate(formula) for formula in formulas]

    def _rate(self, formula: Linear) -> Linear:
        return _sum(*((weight, self._rates[term]) for term, weight in formula))

    def _term_rate(self, number: int) -> Linear:
        term = self.terms[number]
        rates = [self._rate(argument) for argument in term.arguments]
        if term.operation in ("real", "imag", "conj"):
            return self.apply(term.operation, rates[0])
        if term.operation == "abs" and self.is_complex(term.arguments[0]):
            direction = self.apply("conj", self.apply("sgn", term.arguments[0]))
            return self.apply("real", self.times(direction, rates[0]))
        parts = []
        for place, (argument, rate) in enumerate(zip(term.arguments, rates, strict=True)):
            if rate:
                slope = self._slope(term.operation, ((number, 1.0),), term.arguments, place)
                flat = any(self.terms[inner].flattens for inner, _ in argument) and _value(slope) is None
                parts.append((1.0, self.apply("chain", slope, rate) if flat else self.times(slope, rate)))
        return _sum(*parts)

    def _slope(self, operation: str, result: Linear, arguments: tuple[Linear, ...], place: int) -> Linear:
        """The derivative of an operation's `result` by the argument at `place`."""
        x, y, one, apply, times = arguments[0], arguments[-1], _number(1.0), self.apply, self.times

        def power(base: Linear, exponent: complex) -> Linear:
            return one if exponent == 0 else base if exponent == 1 else apply("^", base, _number(exponent))

        def quadratic(offset: float, weight: float, of: Linear = x) -> Linear:
            return _sum((offset, one), (weight, times(of, of)))

        match operation, place:
            case "*", _:
                return arguments[1 - place]
            case "/", 0:
                return apply("/", one, y)
            case "/", 1:
                return _sum((-1, apply("/", result, y)))
            case "^", 0 if (exponent := _value(y)) is not None:
                return _sum((exponent, power(x, exponent - 1))) if exponent else ()
            case "^", 0:
                return times(y, apply("^", x, _sum((1, y), (-1, one))))
            case "^", 1:
                base = _sum((1 + 0j, x)) if self.is_complex(y) else x
                return times(result, apply("log", base))
            case (("min" | "max"), _):
                side = 0.5 if (operation == "max") == (place == 0) else -0.5
                return _sum((0.5, one), (side, apply("sign", _sum((1, x), (-1, y)))))
            case "atan2", _:
                return apply("/", _sum((-1, x)) if place else y, _sum((1, times(x, x)), (1, times(y, y))))
        slopes: dict[str, Callable[[], Linear]] = {
            "sin": lambda: apply("cos", x),
            "cos": lambda: _sum((-1, apply("sin", x))),
            "tan": lambda: quadratic(1, 1, result),
            "asin": lambda: power(quadratic(1, -1), -0.5),
            "acos": lambda: _sum((-1, power(quadratic(1, -1), -0.5))),
            "atan": lambda: apply("/", one, quadratic(1, 1)),
            "sinh": lambda: apply("cosh", x),
            "cosh": lambda: apply("sinh", x),
            "tanh": lambda: quadratic(1, -1, result),
            "asinh": lambda: power(quadratic(1, 1), -0.5),
            "acosh": lambda: apply("/", one, apply("sinh", result)),
            "atanh": lambda: apply("/", one, quadratic(1, -1)),
            "exp": lambda: result,
            "log": lambda: apply("/", one, x),
            "log2": lambda: _sum((1 / math.log(2), apply("/", one, x))),
            "log10": lambda: _sum((1 / math.log(10), apply("/", one, x))),
            "sqrt": lambda: _sum((0.5, apply("/", one, result))),
            "abs": lambda: apply("sign", x),
            "erf": lambda: _sum((2 / math.sqrt(math.pi), apply("exp", quadratic(0, -1)))),
            "sigmoid": lambda: times(result, _sum((1, one), (-1, result))),
            **dict.fromkeys(("sign", "floor", "ceil", "step"), tuple),
        }
        return slopes[operation]()


def _chain(slope: Tensor, rate: Tensor) -> Tensor:
    """Their product, where a root of a flat stretch has the rate 0, not ∞·0."""
    return slope.where((rate != 0) | slope.isfinite(), 0) * rate


class _Arguments(NamedTuple):
    """One argument of K terms: offsets (K, 1) plus the table's `rows` (K, W) times `weights` (K, W, 1)."""

    rows: Any
    weights: Any
    offsets: Any
    is_complex: bool

    def of(self, table: Tensor) -> Tensor:
        if self.rows is None:
            return self.offsets
        value = table[self.rows]
        value = value.real if value.is_complex() and not self.is_complex else value
        value = value if self.weights is None else value * self.weights
        value = value.sum(1) if value.ndim == 3 else value
        return value if self.offsets is None else value + self.offsets


class _Output(NamedTuple):
    """N formulas from the table's `rows`: by dense `weights` (K, N), or by one weight and place for each row."""

    rows: Tensor
    weights: Tensor
    places: Tensor | None
    size: int

    def of(self, table: Tensor) -> Tensor:
        basis = table[self.rows].T
        basis = basis.real if basis.is_complex() and not self.weights.is_complex() else basis.to(self.weights.dtype)
        if self.places is None:
            return basis @ self.weights
        parts = basis * self.weights
        return parts.new_zeros(len(parts), self.size).index_add(1, self.places, parts)


class Program:
    """Evaluates lists of formulas on a device: times (T,) to one tensor (T, N) for each list.

    Unless `dense` is False, a term that is NaN may spread over all the formulas of its list.
    """

    def __init__(
        self,
        terms: Terms,
        outputs: Sequence[Sequence[Linear]],
        operations: Mapping[str, Callable[..., Tensor]],
        device: torch.device,
        dense: bool = True,
    ) -> None:
        self._terms, self._device = terms, device
        self._rows = {_ONE: 0, _TIME: 1}
        operations = {**operations, "chain": _chain, "sgn": torch.sgn}
        self._levels: list[list[tuple[Callable[..., Tensor], list[_Arguments]]]] = []
        for groups in self._grouped([formula for formulas in outputs for formula in formulas]):
            self._levels.append([])
            for numbers in groups:
                members = [terms.terms[number] for number in numbers]
                columns = zip(*(term.arguments for term in members), strict=True)
                self._levels[-1].append((operations[members[0].operation], list(map(self._arguments, columns))))
                self._rows.update({number: row for row, number in enumerate(numbers, len(self._rows))})
        is_complex = any(map(terms.is_complex, outputs[0]))
        self._outputs = [self._output(formulas, is_complex, dense) for formulas in outputs]

    def __call__(self, t: Tensor) -> list[Tensor]:
        table = torch.stack([torch.ones_like(t), t])
        for level in self._levels:
            rows = [operation(*(part.of(table) for part in arguments)) for operation, arguments in level]
            table = torch.cat([table, *(row if row.shape[1] == len(t) else row.expand(-1, len(t)) for row in rows)])
        return [output.of(table) for output in self._outputs]

    def _grouped(self, formulas: Sequence[Linear]) -> list[list[list[int]]]:
        """For each depth, the terms that the formulas need, in groups that one call can compute."""
        needed = {term for formula in formulas for term, _ in formula}
        levels: dict[int, dict[tuple, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number in range(len(self._terms.terms) - 1, _TIME, -1):
            if number in needed:
                term = self._terms.terms[number]
                needed.update(inner for argument in term.arguments for inner, _ in argument)
                # Sums are padded to one length, so only those of like length go together.
                lengths = [sum(inner != _ONE for inner, _ in argument) for argument in term.arguments]
                kinds = (length and 1 + length // 8 for length in lengths)
                key = term.operation, *kinds, *map(self._terms.is_complex, term.arguments)
                levels[term.depth][key].append(number)
        return [list(levels[depth].values()) for depth in sorted(levels)]

    def _tensor(self, values: Any, is_complex: bool | None = None) -> Tensor:
        dtype = torch.int64 if is_complex is None else torch.complex128 if is_complex else torch.float64
        return constant(values, dtype, self._device)

    def _arguments(self, formulas: Sequence[Linear]) -> _Arguments:
        is_complex = self._terms.is_complex(formulas[0])
        offsets = [[sum(weight for term, weight in formula if term == _ONE)] for formula in formulas]
        moving = [[(self._rows[term], weight) for term, weight in formula if term != _ONE] for formula in formulas]
        if not (width := max(map(len, moving))):
            return _Arguments(None, None, self._tensor(offsets, is_complex), is_complex)
        padded = [parts + [(0, 0.0)] * (width - len(parts)) for parts in moving]
        shape = (len(formulas), width) if width > 1 else (len(formulas),)
        rows, weights = (np.reshape([[part[i] for part in parts] for parts in padded], shape) for i in (0, 1))
        return _Arguments(
            self._tensor(rows),
            None if (weights == 1).all() and not is_complex else self._tensor(weights[..., None], is_complex),
            self._tensor(offsets, is_complex) if np.any(offsets) else None,
            is_complex,
        )

    def _output(self, formulas: Sequence[Linear], is_complex: bool, dense: bool) -> _Output:
        cells = [(self._rows[term], i, weight) for i, formula in enumerate(formulas) for term, weight in formula]
        rows, places, weights = map(np.array, zip(*cells or [(0, 0, 0.0)], strict=True))
        used, columns = np.unique(rows, return_inverse=True)
        if not dense or len(used) * len(formulas) > _DENSE_RATIO * len(rows):
            return _Output(self._tensor(rows), self._tensor(weights, is_complex), self._tensor(places), len(formulas))
        matrix = np.zeros((len(used), len(formulas)), weights.dtype)
        np.add.at(matrix, (columns, places), weights)
        return _Output(self._tensor(used), self._tensor(matrix, is_complex), None, len(formulas))
