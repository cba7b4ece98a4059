"""No jump is lost, and no pulse that covers an output time is missed."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchznn as tz

T = torch.linspace(0, 10, 201, dtype=torch.float64)


def forms(centre, width):
    """Pulses around `centre`, each with the area `width`."""
    return {
        "python": lambda t: 1.0 if abs(t - centre) < width / 2 else 0.0,
        "torch": lambda t: ((t - centre).abs() < width / 2).double(),
        "bell": lambda t: torch.exp(-math.pi * ((t - centre) / width) ** 2),
        "triangle": lambda t: max(0.0, 1 - abs(float(t) - centre) / width),
        "formula": tz.as_signal(f"step({width / 2} - abs(t - {centre}))"),
        "bell formula": tz.as_signal(f"exp(-pi*((t - {centre})/{width})^2)"),
    }


@pytest.mark.parametrize("form", forms(0, 1))
@settings(max_examples=3)
@given(st.integers(20, 180), st.floats(-5, -1.5), st.floats(-0.45, 0.45), st.sampled_from(["auto", "radau"]))
def test_a_pulse_that_covers_an_output_time(form, row, decades, offset, method):
    width = 10**decades
    pulse = forms(T[row].item() + offset * width, width)[form]
    sol = tz.solve(lambda t, y: pulse(t) / width + torch.cos(t) + 0 * y, [0.0], T, method=method, rtol=1e-6)
    assert sol.y[-1].item() == pytest.approx(1 + math.sin(10), abs=1e-3)


@pytest.mark.parametrize(
    ("form", "method"), [("python", "rk4"), ("python", "bosh3"), ("bell", "dopri8"), ("bell", "scipy_solver")]
)
def test_a_pulse_under_other_methods(form, method):
    pulse = forms(3.001, 0.004)[form]
    sol = tz.solve(lambda t, y: pulse(t) / 0.004 + 0 * y, [0.0], T[::4], method=method, rtol=1e-4)
    assert sol.y[-1].item() == pytest.approx(1, abs=2e-3)


def test_a_pulse_among_many_outputs_and_a_state_at_zero():
    bell = forms(3.0, 0.01)["bell"]
    sol = tz.solve(lambda t, y: torch.stack([100 * bell(t) * y[1], 1 + 0 * y[1]]), [0, 0], np.linspace(0, 10, 50_001))
    assert sol.y[-1, 0].item() == pytest.approx(3.0, abs=1e-6)


@pytest.mark.parametrize("samples", [1, 5, 200])
def test_a_small_pulse_in_samples(samples):
    times = np.linspace(0, 10, 20_001)
    bump = 1e-3 * np.exp(-math.pi * ((times - 3) / (samples * 5e-4)) ** 2)
    signal = tz.Sampled(times, np.sin(times) + bump)
    end = tz.solve(lambda t, y: signal(t) - torch.sin(t) + 0 * y, [1.0], T, rtol=1e-10).y[-1].item()
    assert end - 1 == pytest.approx(bump.sum() * 5e-4, rel=0.05)


def test_a_pulse_in_a_hopfield_network():
    network = tz.ContinuousHopfield([[0.0]], bias=lambda t: [1.0 if 3 <= t < 3.05 else 0.0])
    assert tz.solve(network, [0.0], T).y.max().item() == pytest.approx(1 - math.exp(-0.05), abs=1e-8)


def test_jumps_do_not_count_against_the_budget():
    sol = tz.solve(lambda t, y: torch.floor(30 * t) + 0 * y, [0.0], [0.0, 10.0], max_steps=100)
    assert sol.y[-1].item() == pytest.approx(sum(range(300)) / 30, rel=1e-10)


@pytest.mark.parametrize(("form", "method"), [("python", "auto"), ("bell", "auto"), ("torch", "radau")])
def test_a_pulse_that_acts_only_on_states_far_from_the_start(form, method):
    pulse = forms(7.0001, 1e-3)[form]
    field = lambda t, y: torch.stack([1 + 0 * y[0], 1e3 * pulse(t) * torch.relu(y[0] - 5)])  # noqa: E731
    assert tz.solve(field, [0.0, 0.0], T, method=method, rtol=1e-6).y[-1, 1].item() == pytest.approx(2.0001, abs=1e-3)


def test_a_tiny_pulse_that_acts_only_on_later_states():
    def field(t, y):
        pulse = 100.0 * ((t >= 6.995) & (t < 7.005))
        return torch.stack([1e-12 * torch.relu(y[1] - 5) * pulse, torch.ones_like(y[1])])

    assert tz.solve(field, [0.0, 0.0], torch.arange(11.0)).y[-1, 0].item() == pytest.approx(2e-12, rel=1e-4, abs=0)
