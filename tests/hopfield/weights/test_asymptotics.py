"""Bounds on formulas against their values."""

import math
import random

import pytest
import torch

from torchznn.core.signals.formula import Formula
from torchznn.hopfield.weights.asymptotics import enclose, expand

# The offset keeps step away from an exact zero, where rounding would decide the sampled value.
FORMS = "({}+{}) ({}-{}) ({}*{}) ({}/{}) {}^2 {}^-1 sqrt({}) sin({}) tanh({}) exp(-{}) abs({}) step({}-.013)"
FORMS += " min({},{})"


def formula(rng, depth):
    if not depth:
        return rng.choice(["t", "(t-4.5)", "(3*t+2)", "(0.3-t)", "((-1)^t)", "(2+1/t)", "cos(pi*t)"])
    return "(" + rng.choice(FORMS.split()).format(formula(rng, depth - 1), formula(rng, rng.randrange(depth))) + ")"


@pytest.mark.parametrize("seed", range(8))
def test_bounds_enclose_the_values(seed):
    rng = random.Random(seed)
    finite = signed = 0
    for _ in range(100):
        text, start = formula(rng, 3), rng.choice([1, 3, 10])
        signal, t = Formula(text), torch.arange(start, start + 200, 2, dtype=torch.float64)
        bounds = enclose(expand(signal.formulas[0], start, start % 2), start)
        values = signal(t) / t**bounds.power
        values = values[values.isfinite()]
        slack = 1e-6 * (1 + values.abs())
        assert ((values >= bounds.low - slack) & (values <= bounds.high + slack)).all(), text
        assert not bounds.sign or (bounds.sign * values >= 0).all(), text
        finite += math.isfinite(bounds.high - bounds.low)
        signed += bool(bounds.sign)
    # The whole line would enclose anything. Many of these formulas do change sign, or have a pole or no value.
    assert finite >= 55 and signed >= 35


@pytest.mark.parametrize(
    ("text", "power", "low", "high"),
    [
        ("3*t^2 + t", 2, 3, 3.1),
        ("(t + 1)^2 - t^2", 1, 2, 2.1),
        ("1/(t + 10)", -1, 0.5, 1),
        ("t*(2 + sin(t))", 1, 1, 3),
        ("sqrt(4*t + 50)", 0.5, 2, 3),
        ("abs(4 - t)", 1, 0.6, 1),
        ("max(5, t/2 + 1)", 1, 0.5, 0.6),
        ("step(t - 9)*(-1)^t - cos(pi*t)/4", 0, 0.75, 0.75),
        ("-0.5^t", 0, -(0.5**10), 0),
        ("tanh(t/10)", 0, math.tanh(1), 1),
    ],
)
def test_bounds_are_tight(text, power, low, high):
    """At the even times from 10 on."""
    bounds = enclose(expand(Formula(text).formulas[0], 10, 0), 10)
    assert bounds[:3] == pytest.approx((power, low, high), abs=1e-9)
    assert bounds.sign == math.copysign(1, low)
