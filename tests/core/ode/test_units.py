"""Units decide nothing."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchznn as tz

T = torch.linspace(0, 10, 11, dtype=torch.float64)


@settings(max_examples=8)
@given(st.floats(-30, 10), st.floats(-9, 9), st.sampled_from(["auto", "radau"]))
def test_the_scale_of_the_state_and_of_time(size, duration, method):
    size, duration = 10**size, 10**duration
    sol = tz.solve(lambda t, y: torch.stack([y[1], -y[0]]) / duration, [size, 0.0], duration * T, method=method)
    assert (sol.y[:, 0] / size - T.cos()).abs().max() < 1e-6


@settings(max_examples=6)
@given(st.floats(-12, 0))
def test_a_small_entry_that_starts_at_zero_beside_a_large_one(decades):
    size = 10**decades
    sol = tz.solve(lambda t, y: torch.stack([-y[0] / 10, 5 * size * torch.cos(5 * t)]), [1.0, 0.0], T)
    assert (sol.y[:, 1] / size - (5 * T).sin()).abs().max() < 1e-6


@pytest.mark.parametrize("method", ["auto", "rk4", "dopri8"])
def test_a_small_input_from_rest(method):
    sol = tz.solve(lambda t, y: 5e-15 * torch.cos(5 * t) + 0 * y, [0.0], T, method=method, rtol=1e-6)
    assert (sol.y[:, 0] / 1e-15 - (5 * T).sin()).abs().max() < 1e-4


def test_a_small_member_of_a_batch_and_a_small_seed_that_grows():
    class Logistic(tz.System):
        def forward(self, t, y):
            return 4 * y * (1 - y)

    start = torch.tensor([[1e-12], [1.0]], dtype=torch.float64)
    exact = 1 / (1 + (1 / start - 1) * torch.exp(-4 * T[:, None, None]))
    assert (tz.solve(Logistic(), start, T).y / exact - 1).abs().max() < 1e-6


@pytest.mark.parametrize("start", [0.0, 1e-17])
def test_an_entry_that_is_rounding_error_costs_little(start):
    field = lambda t, y: torch.stack([y[1], -y[0], (y[0] + y[1]) - y[1] - y[0]])  # noqa: E731
    assert tz.solve(field, [1.0, 0.0, start], T).stats["steps"] < 300


@pytest.mark.parametrize("method", ["auto", "radau", "bosh3", "rk4"])
def test_a_float32_state_does_not_round_the_time(method):
    turn = lambda t: torch.cos(t - 1.7e9).view(1, 1)  # noqa: E731
    for field in (lambda t, y: turn(t)[0] * y, lambda t, y: turn(t) @ y):
        sol = tz.solve(field, torch.ones(1), 1.7e9 + T, method=method)
        assert sol.y.dtype == torch.float32
        assert sol.y[-1].item() == pytest.approx(math.exp(math.sin(10)), abs=1e-3)


def test_a_field_that_needs_a_float32_time_gets_it_unless_that_is_too_coarse():
    weights = torch.tensor([[0.0, 1.0]])
    field = lambda t, y: weights @ torch.cat([y, t[None]])  # noqa: E731
    assert tz.solve(field, torch.zeros(1), T).y[-1].item() == pytest.approx(50, rel=1e-5)
    with pytest.raises(tz.InputError, match="Start the times at 0"):
        tz.solve(field, torch.zeros(1), 1.7e9 + T)


def test_autocast_changes_no_result():
    def run():
        matrix = torch.tensor([[-0.3, 1.1], [-1.1, -0.3]])
        drive = tz.as_signal(lambda t: matrix @ torch.ones(2) * t.float().sin())
        return tz.solve(lambda t, y: matrix @ y + drive(t), torch.ones(2), T).y

    with torch.autocast("cpu"):
        y = run()
    assert torch.equal(y, run())


def test_a_device_takes_plain_numbers_and_functions_that_hold_its_tensors(accelerator):
    offset = torch.ones(2, dtype=torch.float64, device=accelerator)
    signal = tz.as_signal(lambda t: offset + torch.stack([t.sin(), t.cos()]))
    assert signal.derivative(0.0).tolist() == [1, 0]
    sol = tz.solve(lambda t, y: [1.0, math.cos(t)], 0 * offset, [0.0, 1.0], rtol=1e-6)
    assert sol.y.device == offset.device
    assert sol.y[-1].tolist() == pytest.approx([1, math.sin(1)], abs=1e-5)
