"""The search for jumps, poles and pulses, against times that are known in closed form."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchznn as tz
from torchznn.core.signals.survey import survey

TIMES = np.linspace(0, 10, 101)


def look(value, times=TIMES):
    signal = tz.as_signal(value)
    return survey([signal], [trace] if (trace := signal.trace()) else [], times)


def inside(times):
    return [time for time in times if 1e-9 < time < 10 - 1e-9]


@given(st.floats(-1, 3.3), st.floats(0.05, 0.95), st.booleans())
def test_any_number_of_jumps(decades, duty, written):
    frequency, level = 10**decades, math.cos(math.pi * duty)
    formula = f"step(cos(2*pi*{frequency}*t) - ({level}))"
    found = look(formula if written else lambda t: (torch.cos(2 * math.pi * frequency * t) >= level).double())
    edges = (np.arange(10 * frequency + 2)[:, None] + [-duty / 2, duty / 2]).ravel() / frequency
    assert found.surveyed
    np.testing.assert_allclose(inside(found.breakpoints), inside(edges), rtol=0, atol=1e-12)


def test_a_square_wave_that_is_constant_on_the_outputs():
    assert len(inside(look(lambda t: 1.0 if t * 50 % 1 < 0.5 else 0.0).breakpoints)) == 999


@pytest.mark.parametrize(
    ("formula", "jumps", "kinks"),
    [
        ("step(1e-9 - abs(t - pi))", [math.pi - 1e-9, math.pi + 1e-9], [math.pi]),
        ("step(sin(t/2) - cos(1e-4))", [math.pi - 2e-4, math.pi + 2e-4], []),
        ("floor(sqrt(t))", [1, 4, 9], []),
        ("sign(max(0, t - 3))", [3], [3]),
        ("min(t, 2) + abs(exp(i*t))", [], [2]),
        ("step(t - 2*floor(t/2) - 1)", range(1, 10), []),
        ("atan2(sin(t), cos(t))", [math.pi, 3 * math.pi], []),
    ],
)
def test_the_switches_of_formulas(formula, jumps, kinks):
    found = look(formula)
    assert inside(np.unique(np.round(found.breakpoints, 13))) == pytest.approx(list(jumps), abs=1e-11)
    assert inside(found.knots) == pytest.approx(kinks, abs=1e-13)


@given(st.floats(-12, 0), st.floats(0.5, 9.5))
def test_a_jump_in_a_small_entry_beside_a_large_one(decades, place):
    found = look(lambda t: torch.stack([t.sin(), 10**decades * (t.cos() + (t >= place))]))
    assert found.breakpoints == pytest.approx([place], abs=1e-13)


@pytest.mark.parametrize(
    "value",
    [
        "sin(300*t) + t^2",
        "1/(1 + t) + sqrt(1 + t)",
        lambda t: torch.sin(100 * t),
        lambda t: math.sin(t),
        lambda t: torch.sin(3 * t.float()),
        lambda t: torch.stack([t.sin() ** 2 + t.cos() ** 2 - 1, t.sin()]),
        lambda t: (1e9 + t.sin()) - 1e9,
        tz.Sampled(np.linspace(0, 10, 500), np.sin(np.linspace(0, 10, 500))),
    ],
)
def test_nothing_is_found_in_a_smooth_signal(value):
    found = look(value)
    assert (found.breakpoints, found.narrow, found.knots, found.poles, found.surveyed) == ((), (), (), (), True)


@pytest.mark.parametrize("value", ["tan(t/4)", "1/(t - 2*pi)^2", lambda t: 1 / (t - 2 * math.pi)])
def test_a_pole_is_no_jump(value):
    found = look(value)
    assert found.poles == pytest.approx([2 * math.pi], abs=1e-10) and not found.breakpoints


def test_a_tall_jump_is_no_pole():
    found = look(lambda t: 1 + 1e12 * (t >= 3.33))
    assert found.breakpoints == (3.33,) and not found.poles


def test_noisy_samples_give_their_knots_and_few_landings():
    found = look(tz.Sampled(TIMES, np.random.default_rng(0).normal(size=101)))
    assert found.knots == tuple(TIMES[1:-1]) and not found.narrow


@pytest.mark.parametrize("value", [lambda t: torch.sin(1e7 * t).sign(), lambda t: hash(float(t)) % 1009])
def test_a_search_that_runs_out_says_so(value):
    with pytest.warns(UserWarning, match="ran out"):
        found = look(value)
    assert not found.surveyed and set(TIMES) <= set(found.narrow)


def test_a_formula_with_too_many_switches_is_refused():
    with pytest.raises(tz.SolverError, match="too fast"):
        look("floor(1e9*t)")
