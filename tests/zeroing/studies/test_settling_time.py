import math

import pytest
import torch

from torchznn.zeroing.studies.metrics import SETTLED, settling_time

T = torch.linspace(0, 10, 201, dtype=torch.float64)


@pytest.mark.parametrize("rate", [0.9, 2.0, 50.0])
def test_a_decay_settles_when_it_crosses_the_level(rate):
    crossing = -math.log(SETTLED) / rate
    assert crossing <= settling_time(T, torch.exp(-rate * T)) < crossing + 0.05


@pytest.mark.parametrize("amplitude", [1.01e-3, 2e-3, 1e-2, 1.0])
@pytest.mark.parametrize("frequency", [0.5, 1.0, 3.0])
@pytest.mark.parametrize("phase", [0.0, 0.3, -0.3])
def test_an_error_that_only_dips_at_the_end_has_not_settled(amplitude, frequency, phase):
    lag = amplitude * torch.sin(frequency * (T - 10) + phase * SETTLED / amplitude).abs()
    assert lag[-1] < SETTLED and math.isnan(settling_time(T, lag + torch.exp(-10 * T)))


def test_the_slowest_member_counts():
    gaps = torch.exp(-T[:, None] * torch.tensor([5.0, 1.0]))
    assert settling_time(T, gaps) == settling_time(T, gaps[:, 1]) == pytest.approx(6.95)
