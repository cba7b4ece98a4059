import numpy as np
import pytest
from pytest import approx

import torchznn as tz
from torchznn.clifford.ranges import ranges
from torchznn.core.signals.formula import FUNCTIONS

UNARY = sorted(set(FUNCTIONS) - {"min", "max", "atan2"})


def formula(random, depth):
    if not depth:
        return f"({random.normal():.2f} * t + {random.normal():.2f})"
    a, b = formula(random, depth - 1), formula(random, random.integers(depth))
    forms = [f"{random.choice(UNARY)}({a})"] * 4 + [f"({a} {sign} {b})" for sign in "+-*/^"]
    forms += [f"({a})^{random.integers(-3, 4)}", f"{random.choice(['min', 'max', 'atan2'])}({a}, {b})"]
    return random.choice(forms)


def test_no_value_of_a_random_formula_lies_outside_its_range():
    random, bounded = np.random.default_rng(0), 0
    for _ in range(400):
        signal = tz.as_signal(text := str(formula(random, 3)))
        low = random.normal(size=20) * 3
        high = low + 10 ** random.uniform(-3, 1, 20)
        least, most = ranges(signal, low, high)
        values = signal(np.linspace(low, high, 101)).numpy()
        assert not ((values < least - 1e-12) | (values > most + 1e-12)).any(), text
        bounded += (np.isfinite(most) & np.isfinite(least)).sum()
    assert bounded > 4000


def test_ranges_for_all_times():
    signal = tz.as_signal(["2 + sin(t)", "1 / (1 + t^2)", "tanh(t) * cos(t)^2", "t", "exp(-abs(t))"])
    least, most = ranges(signal, np.array([-np.inf]), np.array([np.inf]))
    assert least[0] == approx([1, 0, -1, -np.inf, 0]) and most[0] == approx([3, 1, 1, np.inf, 1])


@pytest.mark.parametrize("breakpoints", [(), (4.5,)])
def test_a_spline_stays_within_its_range(breakpoints):
    signal = tz.Sampled(np.arange(10.0), np.random.default_rng(0).normal(size=(10, 2)), breakpoints)
    edges = np.linspace(0, 9, 302)
    least, most = ranges(signal, edges[:-1], edges[1:])
    values = signal(np.linspace(edges[:-1], edges[1:], 31)).numpy()
    assert (least <= values).all() and (values <= most).all() and np.median(most - least) < 0.5
