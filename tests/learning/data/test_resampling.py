import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchznn as tz

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
seeded = settings(derandomize=True, deadline=None, max_examples=30)


def read(t, u, y, dt):
    return tz.Recording.read(pd.DataFrame({"t": t, "u": u, "y": y}), "u", "y", "t", dt)


@seeded
@given(st.floats(1.5, 100), st.floats(0, 1), st.floats(0, 6), st.sampled_from([1e-6, 1, 1e4]))
def test_a_hum_is_removed_and_a_slow_wave_is_neither_damped_nor_delayed(ratio, pitch, phase, unit):
    k = np.arange(int(200 * ratio))
    # Between the new and the old Nyquist frequency, in cycles per old step.
    frequency = (0.52 / ratio) ** (1 - pitch) * 0.49**pitch
    hum = np.sin(2 * np.pi * frequency * k + phase)
    slow = 300 + 0.01 * k / ratio + np.sin(0.3 * k / ratio)
    data = read(unit * k, hum, slow + hum, unit * ratio)
    rows = np.arange(len(data))
    error = np.abs(data.y[:, 0].numpy() - (300 + 0.01 * rows + np.sin(0.3 * rows)))
    assert error[20:-20].max() < 0.01 and data.u[20:-20].abs().max() < 0.01
    assert "would alias" in data.notes[0]


@pytest.mark.parametrize("jitter", [0, 0.2])
def test_mains_hum_is_gone_up_to_the_ends(jitter):
    t = (np.arange(20_000) + np.random.default_rng(0).uniform(-jitter, jitter, 20_000)) / 1000
    assert read(t, 0 * t, np.cos(2 * np.pi * 49.9 * t), 0.1).y.abs().max() < 0.02


def test_an_input_that_moves_in_steps_stays_as_applied():
    levels = np.random.default_rng(0).integers(2, size=50)
    t = np.arange(500) / 10
    assert read(t, levels.repeat(10), t, 1).u[:, 0].tolist() == pytest.approx(levels.tolist())


def test_nothing_is_filtered_across_a_gap():
    y = np.repeat([1.0, np.nan, 5.0, np.nan, 7.0], [100, 1, 100, 1, 3])
    pieces = read(np.arange(len(y)), 1.0, y, 10).pieces()
    assert [piece.y.unique().tolist() for piece in pieces] == [[1], [5], [7]]
