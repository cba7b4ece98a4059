"""Bounds on formulas against their values."""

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
    for _ in range(100):
        text, start = formula(rng, 3), rng.choice([1, 3, 10])
        signal, t = Formula(text), torch.arange(start, start + 200, 2, dtype=torch.float64)
        bounds = enclose(expand(signal.formulas[0], start, start % 2), start)
        values = signal(t) / t**bounds.power
        values = values[values.isfinite()]
        slack = 1e-6 * (1 + values.abs())
        assert ((values >= bounds.low - slack) & (values <= bounds.high + slack)).all(), text
