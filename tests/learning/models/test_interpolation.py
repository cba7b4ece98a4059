import math

import pytest
import torch

import torchznn as tz
from torchznn.learning import Pendulum


def driven(dt):
    return tz.Plant(lambda y, u: u - y, 1, 1, dt)


@pytest.mark.parametrize(("method", "order"), [("chord", 2), ("parabola", 3), ("hermite", 4)])
def test_order_between_samples(method, order):
    errors = []
    for dt in (0.1, 0.05):
        plant, u = driven(dt), torch.tensor([[2.0], [-1.0], [0.0]], dtype=torch.float64)
        y = plant.simulate([0.5], u)
        exact = -1 + (y[1].item() + 1) * math.exp(-0.25 * dt)
        errors.append(abs(tz.interpolate(plant, plant, y, [1.25 * dt], u, method).item() - exact) / (y[1].item() + 1))
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.15)


def test_the_parabola_is_the_papers():
    plant, dt = Pendulum(0.5), 0.5
    y = plant.simulate([[[0.5, 0.0], [0.1, 1.0]]], steps=3)
    mean, psi = (y[2] - y[1]) / dt, (plant.field(y[2], y[2, :, :0]) - plant.field(y[1], y[1, :, :0])) / dt
    t, t0, t1 = 0.7, 0.5, 1.0
    paper = psi / 2 * t**2 + (mean - (t0 + t1) / 2 * psi) * t + (t0 * t1 * psi - 2 * t0 * mean + 2 * y[1]) / 2
    found = tz.interpolate(plant, plant, y, [0.0, t, 1.5])
    torch.testing.assert_close(found, torch.stack([y[0], paper, y[3]]), atol=1e-5, rtol=0)
    lagged = tz.ETUNI(2, 0, dt, lags=2)
    torch.testing.assert_close(tz.interpolate(lagged, plant.field, y, [t])[0], paper)


def test_float32_keeps_its_digits_at_late_times():
    plant, y = Pendulum(0.1), torch.tensor([[0.5, 0.0], [0.475, -0.47]]).repeat(5001, 1)
    early, late = tz.interpolate(plant, plant, y, [0.03, 1000.03])
    assert late.dtype == torch.float32
    torch.testing.assert_close(early, late)


@pytest.mark.parametrize(
    ("field", "t", "u", "message"),
    [
        (driven(1), [2.5], [0, 0, 0], "between the first and the last"),
        (driven(1), [1], None, "give u"),
        (driven(1), [1], [0], "each interval"),
        (tz.ETUNI(1, 1), [1], [0, 0, 0], "instantaneous derivative"),
        (tz.RKNN(1, 1, lags=2), [1], [0, 0, 0], "lags=1"),
        (Pendulum(1), [1], [0, 0, 0], "unlike the model"),
    ],
)
def test_bad_input(field, t, u, message):
    with pytest.raises(tz.InputError, match=message):
        tz.interpolate(driven(1), field, [0, 1, 2], t, u)
