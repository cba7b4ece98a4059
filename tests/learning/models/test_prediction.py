import math

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import torchznn as tz


def first_order(pole=0.8, gain=0.5):
    model = tz.ETUNI(1, 1, 1.0, 0).requires_grad_(False)
    model.network.linear.copy_(torch.tensor([[pole - 1, gain, 0.0]], dtype=torch.float64))
    return model


def log(rows=100, disturbance=0.0, seed=0):
    random = np.random.default_rng(seed)
    u = random.normal(size=rows)
    y = lfilter([0, 0.5], [1, -0.8], u) + lfilter([disturbance], [1, -0.8], random.normal(size=rows))
    return tz.Recording(y, u, 1.0)


MODELS = [first_order(), tz.StateSpace.from_matrices([[0.8]], [[0.5]], [[1.0]])]


@pytest.mark.parametrize("model", MODELS, ids=type)
@pytest.mark.parametrize("ahead", [None, 3])
@pytest.mark.parametrize("empty", [slice(60, None), slice(4, None), slice(30, 40)])
def test_rows_without_outputs_are_forecast(model, ahead, empty):
    data, truth = log(), log().y
    data.y[empty] = math.nan
    prediction = model.predict(data, 4, ahead)
    assert len(prediction.y) == 100 and prediction.measured[empty].isnan().all()
    torch.testing.assert_close(prediction.y[empty][2:], truth[empty][2:], rtol=0, atol=1e-5)
    assert prediction.rmse.isnan() if empty.start == 4 else prediction.rmse < 1e-5


def test_nothing_is_forecast_across_a_missing_input_or_a_gap_in_time():
    data = log()
    data.u[50], data.y[50:60] = math.nan, math.nan
    assert first_order().predict(data).y[50:60].isnan().all()
    decay = tz.Recording([1.0, 0.5, math.nan, 8.0, 4.0, math.nan], dt=1.0, t=[0, 1, 2, 50, 51, 52])
    model = tz.StateSpace.from_matrices([[0.5]], np.zeros((1, 0)), [[1.0]])
    prediction = model.predict(decay, 2)
    assert prediction.t.tolist() == [0, 1, 50, 51, 52] and prediction.y[-1].item() == pytest.approx(2, rel=1e-3)


def test_a_prediction_ahead_equals_a_simulation_from_each_row():
    model, data = tz.ETUNI(1, 1, 1.0, 3, lags=2, delay=1, feedthrough=True).requires_grad_(False), log(30)
    found = model.predict(data, ahead=4).y
    for row in range(model.history + 3, 30):
        torch.testing.assert_close(found[row], model.simulate(data.y[: row - 3], data.u[: row + 1])[-1])
    assert found[: model.history + 3].isnan().all()


def test_hidden_states_follow_the_measurements():
    model, data = tz.StateSpace.from_matrices([[0.8]], [[0.5]], [[1.0]]), log(300, 0.2)
    model.statistics.covariance.fill_(1.0)
    model.statistics.autocovariance[:, 0] = 0.11 * 0.8 ** torch.arange(200.0)
    errors = [model.predict(data, ahead=ahead).rmse.item() for ahead in (1, 3, None)]
    assert errors == sorted(errors) and errors[0] < 0.23


def test_residuals_leave_their_bands_only_for_a_wrong_model():
    data = log(2000, 0.1)
    right, wrong = first_order().residuals(data), first_order(gain=0.45).residuals(data)
    errors = (data.y[1:] - 0.8 * data.y[:-1] - 0.45 * data.u[:-1])[:, 0]
    assert wrong.cross_correlation[26].item() == pytest.approx(np.corrcoef(errors, data.u[:-1, 0])[0, 1], abs=0.005)
    assert wrong.cross_correlation[26] > 3 * wrong.cross_correlation_band
    assert (right.cross_correlation.abs() > right.cross_correlation_band).sum() <= 2
    assert (right.autocorrelation[26:].abs() > right.autocorrelation_band).sum() <= 1
    assert right.plot().axes and right.to_pandas().shape == (51, 2)
    right.save("residuals.npz")
    assert torch.equal(tz.load("residuals.npz").lags, right.lags)


def test_the_band_widens_for_coloured_errors_and_inputs():
    outside = []
    for seed in range(30):
        u, y = lfilter([1], [1, -0.9], np.random.default_rng(seed).normal(size=(2, 1500)))
        found = first_order(0.0, 0.0).residuals(tz.Recording(y, u, 1.0))
        outside.append((found.cross_correlation.abs() > found.cross_correlation_band).double().mean())
    assert np.mean(outside) < 0.04
