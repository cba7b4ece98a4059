import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import torchznn as tz
from torchznn.learning.data import excitation, time_scales
from torchznn.learning.data.glitches import without_glitches
from torchznn.learning.data.windows import Windows


def tank(rows, seed, noise=0.005):
    random = np.random.default_rng(seed)
    u, y = np.repeat(random.uniform(0.5, 4.5, rows // 10), 10), np.full(rows, 2.0)
    for k in range(1, rows):
        y[k] = y[k - 1] + 0.1 * u[k - 1] - 0.15 * y[k - 1] ** 0.5
    return y + noise * random.normal(size=rows), u


def found(y, u):
    cleaned, notes = without_glitches(Windows.of(tz.Recording(y, u, 1.0)))
    return sorted(set(range(len(y))) - set(cleaned.complete().t.long().tolist())), notes


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("rows", "value"),
    [
        ([300], -9999),
        (range(300, 304), 0),
        (range(200, 240), 0),
        ([0], -9999),
        ([598, 599], 32767),
        ([50, 51, 170, 400, 403], 0),
    ],
)
def test_just_the_bad_rows_are_left_out(rows, value, seed):
    y, u = tank(600, seed)
    y[list(rows)] = value
    left_out, (note,) = found(y, u)
    assert left_out == list(rows) and f"t = {rows[0]}" in note


def test_a_spike_among_large_steps_and_a_glitch_of_an_input():
    u = np.random.default_rng(0).normal(size=600)
    y = lfilter([0, 1, 0.5], [1, -0.3], u)
    y[200] += 6
    u[400] = -9999
    left_out, notes = found(y, u)
    assert left_out == [200, 400] and "input u" in notes[0] and "output y" in notes[1]


@pytest.mark.parametrize("delay", [0, 12])
@pytest.mark.parametrize("pole", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("width", [1, 5])
def test_answers_to_pulses_are_no_glitches(delay, pole, width):
    u = 1.0 * ((np.arange(600) + 50) % 200 < width)
    y = lfilter([0] * delay + [0, 1], [1, -pole], u) + 0.01 * np.random.default_rng(0).normal(size=600)
    assert found(y, u) == ([], [])


def test_switching_coarse_and_decaying_outputs_have_no_glitches():
    random = np.random.default_rng(0)
    u = lfilter([0.1], [1, -1.6, 0.66], random.normal(size=2000))
    for y in (np.sign(u - 0.5), np.tanh(30 * u), (u / 2).round(), 0.5 ** np.arange(2000.0), np.exp(3 * u)):
        assert found(y, u) == ([], [])


@pytest.mark.parametrize(("rows", "value"), [(range(300, 304), 0), ([300], -9999)])
def test_a_dropout_does_not_spoil_a_fit(rows, value):
    y, u = tank(600, 0)
    y[list(rows)] = value
    model = tz.fit(tz.Recording(y, u, 5.0), lags=1, delay=0, members=1, progress=False)
    assert model.predict(tz.Recording(*tank(400, 1, 0), 5.0)).rmse < 0.005
    assert "1 glitch, at t = 1500" in str(model.report)
    kept = tz.fit(tz.Recording(y, u, 5.0), hidden=0, delay=0, keep_glitches=True, progress=False)
    assert "glitch" not in str(kept.report) and kept.report.rmse["training"] > 0.1


def cautions(*inputs):
    u = np.stack(inputs, 1)
    return " ".join(excitation.cautions(Windows.of(tz.Recording(u[:, 0], u, 1.0))))


@pytest.mark.parametrize("rows", [300, 20_000])
def test_poor_inputs_get_a_caution_at_any_rate(rows):
    t, random = np.linspace(0, 1, rows), np.random.default_rng(0)
    for u in (np.sin(75 * t), np.sin(9 * t) + np.sin(31 * t), t, np.sin(75 * t) + 0.01 * random.normal(size=rows)):
        assert "hardly excites" in cautions(u)
    multisine = sum(np.sin(w * t + w**2) for w in (10, 25, 47, 80, 130))
    for u in (multisine, 1.0 * (t > 0.1), np.sign(np.sin(40 * t)), random.normal(size=rows)):
        assert not cautions(u)
    assert "move together" in cautions(multisine, 3 - 2 * multisine)


def test_the_report_has_the_caution():
    u = 4 * np.sin(0.25 * np.arange(300))
    y = lfilter([0, 1, -1], [1, 0.5, 0.3], u) + 0.003 * np.random.default_rng(0).normal(size=300)
    assert "excit" in str(tz.fit(tz.Recording(y, u, 1.0), hidden=0, progress=False).report)


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_time_scales_follow_the_period_and_not_the_noise(noise):
    # A mean over q samples takes (πq/period)²/6 from a sine: 3% for 27 of 200, and 25% for 81.
    y = torch.sin(2 * torch.pi * torch.arange(30_000.0) / 200).double() + noise * torch.randn(30_000)
    assert time_scales.factors(Windows.of(tz.Recording(y, dt=1.0)), 3) == [1, 3, 9, 27]
