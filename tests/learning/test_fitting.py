import math
import warnings

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch import nn

import torchznn as tz
from torchznn.learning import OrbitTransfer, Pendulum, RangeWarning, prepare
from torchznn.learning.data.windows import Windows
from torchznn.learning.training import structure_search
from torchznn.learning.training.ensemble import merged

pytestmark = pytest.mark.filterwarnings("ignore::torchznn.learning.RangeWarning")


def fit(*arguments, **settings):
    return tz.fit(*arguments, progress=False, **({} if arguments[1:] else {"model": tz.ETUNI}) | settings)


def hammerstein(seed, rows=600, noise=0.0, delay=0):
    """A second-order plant behind a tanh and a dead time, with noise on its output."""
    random = np.random.default_rng(seed)
    u = random.uniform(-2, 2, rows // 4).repeat(4)
    y = lfilter([0] * (1 + delay) + [0.1, 0.08], [1, -1.4, 0.58], np.tanh(u))
    return tz.Recording(y + noise * random.normal(size=rows), u, 0.5)


def fresh_mse(model, plant):
    y, u = plant.sample(500, model.history, seed=1)
    return float((model.predict((y, u)).rmse / plant.dt).square().mean())


def test_defaults_find_the_dead_time_and_see_through_noise(capsys):
    model = tz.fit(hammerstein(0, noise=0.02, delay=12), tz.ETUNI, members=2, rows=1500)
    test = hammerstein(1, delay=12)
    error, linear = model.predict(test).rmse, model.report.baseline.predict(test).rmse
    assert 9 <= model.settings["delay"][0] <= 13
    assert error < 0.015 and error < linear / 6
    assert "training, linear" in capsys.readouterr().err and "dead time" in str(model.report)
    assert not any(weight.requires_grad for weight in model.parameters())


def linear(seed, rows, noise=0.0):
    random = np.random.default_rng(seed)
    u = random.uniform(-2, 2, rows // 4).repeat(4)
    return tz.Recording(lfilter([0, 0.1, 0.08], [1, -1.4, 0.58], u) + noise * random.normal(size=rows), u, 0.5)


def step_test(at, delay=0, height=1.0):
    u = height * (np.arange(400) >= at)
    y = 20 + lfilter([0] * delay + [0, 0.02], [1, -0.98], u)
    return tz.Recording(y + 0.005 * np.random.default_rng(0).normal(size=400), u, 1.0)


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_the_penalties_spare_a_nearly_exact_linear_term(noise):
    assert fit(linear(0, 60, noise), hidden=8, members=1).predict(linear(1, 200)).rmse < 1e-4


def test_a_network_that_only_follows_the_noise_gives_way_to_the_linear_model():
    data, test = linear(0, 100, 0.1), linear(1, 400)
    model, network = fit(data, members=2), fit(data, members=1, hidden=2)
    assert "is linear" in str(model.report) and network.settings["hidden"] != [0]
    assert model.predict(test).rmse == model.report.baseline.predict(test).rmse < 0.1
    assert model.report.rmse["training"] == model.predict(data).rmse


def test_a_short_log_gets_too_few_weights_to_run_through_its_noise():
    model = fit(hammerstein(0, 100, noise=0.05), members=2)
    assert model.report.rmse["training"] > 0.03 and model.predict(hammerstein(1)).rmse < 0.08


def test_a_clean_log_in_float32():
    data, test = (tz.Recording(x.y.float(), x.u.float(), x.dt) for x in (linear(0, 100), linear(1, 100)))
    error = fit(data, members=1).predict(test).rmse
    assert error.dtype == torch.float32 and error < 1e-4


def test_lags_are_checked_before_they_size_the_model():
    with pytest.raises(tz.InputError, match="lags must be a whole number"):
        fit(linear(0, 100), lags="many")


@pytest.mark.parametrize(("delay", "height"), [(0, 0.7), (0, 0.9), (20, 0.83)])
def test_a_single_early_step(delay, height):
    model = fit(step_test(10, delay, height), members=1)
    assert delay - 4 <= model.settings["delay"][0] <= delay + 1
    assert model.predict(step_test(100, delay, 0.5)).rmse < 0.05


def test_a_step_within_the_starting_rows_is_refused():
    with pytest.raises(tz.InputError, match="changes only within the first"):
        fit(step_test(1), delay=0)


def test_dead_time_behind_a_strong_nonlinearity():
    random = np.random.default_rng(0)
    u = random.uniform(0, 1, 1000).repeat(random.integers(10, 61, 1000))[:1000]
    y = lfilter([0] * 18 + [0.06], [1, -0.94], u**2) + 0.01 * random.normal(size=1000)
    assert 13 <= prepare(tz.Recording(y, u, 1.0), tz.ETUNI).model.settings["delay"][0] <= 17


@pytest.mark.parametrize(
    ("model", "settings"), [(tz.ETUNI(1, 1, 0.5, 3), {"members": 2}), (tz.StateSpace(1, 1, 0.5, 3, states=2), {})]
)
def test_in_place_keeps_the_parameters(model, settings):
    data, weights = hammerstein(0, 200), list(model.parameters())
    assert fit(data, model, epochs=3, **settings) is model
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    model.save("model.pt")
    assert tz.load("model.pt").predict(data).rmse == model.report.rmse["training"] < 0.6 * data.y.std()


def test_simulation_error_beats_one_step_error_under_noise():
    data, test = hammerstein(0, noise=0.1), hammerstein(1)
    errors = [fit(data, lags=2, members=1, rows=1500, windows=w).predict(test).rmse for w in ([1], None)]
    assert errors[1] < errors[0] / 1.5


def test_several_channels_in_any_units_and_several_recordings():
    def field(y, u):
        return torch.stack([u[..., 0] - y[..., 0] * (1 + y[..., 1] ** 2), u[..., 1] - y[..., 1] + y[..., 0]], -1)

    u = (2 * torch.rand(50, 3, 2).double() - 1).repeat_interleave(5, 0)
    y = tz.Plant(field, 2, 2, 0.3).simulate([0, 0], u) * torch.tensor([1e-4, 1e3]) + torch.tensor([0, 1e5])
    *data, test = (tz.Recording(y[:, i], u[:, i] * 50, 0.3) for i in range(3))
    model = fit(data, lags=1, members=1, rows=1500, epochs=25)
    assert (model.predict(test).rmse < 0.01 * test.y.std(0)).all()


def test_an_integrating_model_leaves_its_training_range():
    def record(seed, push):
        u = np.random.default_rng(seed).uniform(-1, 1, 100).repeat(4) * 0.8 + push
        return tz.Recording(lfilter([0, 0.1], [1, -1.8, 0.8], np.tanh(2 * u)), u, 1.0)

    data, test = record(0, 0.0), record(1, 0.0)
    test.y += 1000
    prediction = fit(data, lags=2, integrating=True, members=1, rows=1000, windows=[1, 16]).predict(test)
    assert prediction.rmse < 0.02 * test.y.std()
    assert not any("output" in note for note in prediction.notes)


def test_a_chaotic_plant_gives_a_good_step_and_a_warning():
    y = [0.3]
    for _ in range(400):
        y.append(3.9 * y[-1] * (1 - y[-1]))
    model = fit(tz.Recording(y, dt=1.0), lags=1, members=1, epochs=20)
    assert model.simulate([0.4], steps=1)[1].item() == pytest.approx(3.9 * 0.24, abs=1e-3)
    assert "no better than its mean" in str(model.report)


def test_a_model_from_a_smooth_input_answers_a_step():
    def record(u):
        return tz.Recording(lfilter([0, 0.01, 0.01], [1, -1.7, 0.72], u), u, 1.0)

    k = np.arange(600)
    data = record(sum(np.sin(k * w + 50 * w) for w in (0.013, 0.03, 0.055, 0.08)))
    data.y += 0.01 * torch.randn_like(data.y)
    model = fit(data, members=1, rows=1200, delay=0)
    assert model.input_lags == 2 and model.predict(record(1.0 * (k[:100] > 20))).rmse < 0.05


def test_saturation_is_told_from_rest_and_from_settling():
    def limits(y):
        return structure_search.limits(Windows.of(tz.Recording(y, dt=1.0))).flatten().tolist()

    wave = np.sin(np.arange(500) / 10)
    assert limits(np.minimum(wave, 0.7))[1] == 0.7 and limits(np.minimum(wave, 0.7))[0] < -5
    steps = lfilter([0, 0.1], [1, -0.9], np.repeat([0.0, 1, 0, 1], 400))
    for y in (steps, steps.round(2)):
        assert limits(y)[0] < -1 and limits(y)[1] > 2
    coarse = (steps + 0.01 * np.random.default_rng(0).integers(-2, 3, len(steps))).round(2)
    assert limits(coarse)[0] < -1 and limits(coarse)[1] > 2


def test_merging_averages_the_increments():
    model = tz.ETUNI(2, 1, 0.1, 3)
    members = torch.randn(3, sum(weight.numel() for weight in model.parameters())).double()
    y, u = torch.randn(5, 1, 2).double(), torch.randn(5, 1, 1).double()
    singles = torch.stack([merged(model, [member])(y, u) for member in members])
    torch.testing.assert_close(merged(model, members)(y, u), singles.mean(0))


def test_the_orbit_model_beats_the_paper():
    plant = OrbitTransfer(0.1)
    assert fresh_mse(fit(plant.sample(1000), tz.ETUNI(4, 1, 0.1, 41), epochs=200), plant) < 1e-7


def test_rknn_is_accurate_at_a_dt_that_it_was_not_trained_on():
    model = fit(Pendulum(0.05).sample(300), tz.RKNN(2, 0, 0.05, 8), epochs=120)
    for dt in (0.05, 0.013, 0.08):
        exact = Pendulum(dt).simulate([0.5, 0], steps=round(2 / dt))
        assert (model.with_dt(dt).simulate([0.5, 0], steps=round(2 / dt)) - exact).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("kind", "shape", "settings", "gain"),
    [
        (tz.NARMAX, {}, {}, 1e4),
        (tz.ABNN, {}, {}, 1e2),
        (tz.PCNN, {"order": 3}, {}, 1e2),
        (tz.RKNN, {}, {"approach": "direct"}, 1e2),
        (tz.RKNN, {}, {"approach": "direct", "field": Pendulum(0.05).field}, 3e3),
        (tz.ETUNI, {"ahead": 3}, {}, 1e3),
        (tz.ETUNI, {"hidden": [5, 5], "skip": False}, {}, 1e2),
        (tz.ETUNI, {"network": "rbf"}, {}, 1e2),
        (tz.ETUNI, {}, {"optimizer": "ekf"}, 1e3),
        (tz.ETUNI, {}, {"optimizer": "adam", "epochs": 150}, 30),
    ],
)
def test_each_way_of_training_beats_the_linear_model(kind, shape, settings, gain):
    plant, model = Pendulum(0.05), kind(2, 0, 0.05, **{"hidden": 8, **shape})
    data = plant.sample(250, max(model.history, model.ahead))
    assert fit(data, model, **{"epochs": 60, **settings}) is model
    assert fresh_mse(model, plant) < fresh_mse(model.report.baseline, plant) / gain


@pytest.mark.parametrize("optimizer", ["ekf", "adam"])
def test_other_optimisers_lower_the_simulation_error(optimizer):
    data = hammerstein(0, noise=0.1)
    short, long = (
        fit(data, lags=2, delay=0, optimizer=optimizer, epochs=8, rows=1200, windows=windows).report.rmse["training"]
        for windows in ([1], [1, 16])
    )
    assert long < 0.95 * short


def test_the_users_module_is_trained_in_place():
    module = nn.Sequential(nn.Linear(2, 6), nn.GELU(), nn.Linear(6, 2))
    before, plant = module[0].weight.clone(), Pendulum(0.1)
    model = fit(plant.sample(200), tz.ETUNI(2, 0, 0.1, network=module), epochs=30)
    assert model.network.module is module and not torch.equal(module[0].weight.float(), before)
    assert fresh_mse(model, plant) < fresh_mse(model.report.baseline, plant) / 100


def test_validation_stops_early_and_keeps_the_best():
    data, held_out = hammerstein(0, 120, noise=0.1), hammerstein(1, 200, noise=0.1)
    settings = {"windows": [1], "epochs": 500, "regularize": False, "tolerance": 0, "patience": 2}
    training = prepare(data, tz.ETUNI(1, 1, 0.5, 20, lags=3), held_out, **settings)
    optimizer, scores = training.build_optimizer(), []
    while not training.finished:
        training.epoch(optimizer)
        scores.append(training.validation_error())
    assert len(scores) < 100 and scores[-22] > scores[-21] == scores[-1]
    assert float(training.result().predict(held_out).rmse / data.y.std()) == pytest.approx(scores[-1])


def test_seeds_precision_and_global_state():
    data, settings = hammerstein(0, 200), {"members": 1, "epochs": 3, "windows": [1, 4]}
    state = torch.get_rng_state()
    first, again, other = (fit(data, seed=seed, **settings).predict(data).rmse for seed in (1, 1, 2))
    assert first == again != other and torch.equal(state, torch.get_rng_state())
    single = fit(data.to(torch.float32), seed=1, **settings).predict(data)
    assert single.y.dtype == torch.float32 and float(single.rmse) == pytest.approx(float(first), rel=0.05)


def test_a_warm_start_continues():
    data = hammerstein(0, 200)
    model = fit(data, tz.ETUNI(1, 1, 0.5, 4, lags=2), windows=[1], epochs=15)
    before = model.report.rmse["training"]
    assert fit(data, model, windows=[16], epochs=2, warm_start=True).report.rmse["training"] < before


@pytest.mark.parametrize("settings", [{"members": 2}, {"model": tz.PCNN, "network": "rbf"}, {"optimizer": "ekf"}])
def test_no_stray_device(settings):
    data = hammerstein(0, 120, delay=8)
    with torch.device("meta"):
        model = fit(data, epochs=2, windows=[1, 4], validation=data, **settings)
        assert model.predict(data).rmse.device.type == "cpu"


def test_an_accelerator_agrees_with_the_cpu(accelerator):
    data = hammerstein(0, 200)
    errors = [fit(d, members=2, epochs=3, windows=[1, 4]).predict(d).rmse for d in (data, data.to(accelerator))]
    assert errors[1].device.type == accelerator and float(errors[1]) == pytest.approx(float(errors[0]), rel=1e-4)


def test_prediction_is_measured_piece_by_piece(tmp_path):
    data = hammerstein(0, 200)
    model = fit(data, members=1, epochs=2, windows=[1])
    data.u[[90, 93]] = math.nan
    data.u[150:] *= 3
    prediction = model.predict(data, start=10)
    with warnings.catch_warnings(action="ignore", category=RangeWarning):
        errors = [(model.simulate(p.y[:10], p.u) - p.y)[10:] for p in data.pieces() if len(p) > 10]
    torch.testing.assert_close(prediction.rmse, torch.cat(errors).square().mean(0).sqrt())
    assert any("input u leaves the training range" in note for note in prediction.notes)
    assert prediction.to_pandas().columns.tolist() == ["y", "y predicted"] and prediction.plot().axes
    prediction.save(tmp_path / "run.npz")
    assert torch.equal(tz.load(tmp_path / "run.npz").rmse, prediction.rmse)


def test_a_diverged_fit_says_so():
    y = 1.5 ** torch.arange(20.0).double()
    decay = tz.Recording(torch.randn(3000).double() * 1e-3, dt=1.0)
    with pytest.raises(tz.SolverError, match="diverged"):
        fit([tz.Recording(y, dt=1.0), decay], tz.ETUNI(1, hidden=0), windows=[1], epochs=2)


DATA = hammerstein(0, 100)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([DATA[:3]], {}, "too little data"),
        ([DATA[:20], tz.ETUNI(1, 1, 0.5, lags=8)], {}, "too little data"),
        ([tz.Recording(DATA.y, torch.ones(100), 1.0, input_names=["valve"])], {}, "input valve is constant at 1"),
        ([tz.Recording(torch.zeros(100), DATA.u, 1.0)], {}, "output y is constant"),
        ([DATA, tz.ETUNI(2, 1, 0.5)], {}, "2 outputs"),
        ([DATA, tz.ETUNI(1, 1, 0.1)], {}, "dt = 0.1"),
        ([DATA, tz.ETUNI(1, 1, 0.5, limits=(5, 6))], {}, "limits"),
        ([DATA, tz.ETUNI(1, 1, 0.5)], {"lags": 2}, "where it is built"),
        ([DATA, tz.ETUNI(1, 1, 0.5)], {"warm_start": True}, "not been fitted"),
        ([[DATA, tz.Recording(DATA.y, DATA.u, 1.0)]], {}, "same dt"),
        ([DATA.y], {}, "must be a tz.Recording"),
        ([(DATA.y, DATA.u)], {}, "give dt="),
        ([DATA, "etuni"], {}, "model must be"),
        ([DATA], {"lagz": 2}, "got lagz"),
        ([DATA], {"optimizer": "sgd"}, "lm, ekf, adam"),
        ([DATA], {"windows": [1, 0]}, "windows"),
        ([DATA], {"members": 3, "network": "rbf"}, "one hidden layer"),
        ([DATA], {"ahead": 2, "windows": [4]}, "leave out windows"),
        ([DATA], {"validation": DATA[:2]}, "validation data need"),
        ([DATA], {"resume": "last.ckpt"}, "trainer"),
    ],
)
def test_bad_input(arguments, settings, message):
    with pytest.raises(tz.InputError, match=message):
        fit(*arguments, **settings)


def test_cascaded_tanks_with_one_member(shared_data):
    path = shared_data / "cascaded_tanks" / "dataBenchmark.csv"
    model = fit(tz.Recording.read(path, inputs="uEst", outputs="yEst", dt=4), members=1)
    assert model.limits[1].item() == 10
    assert model.report.rmse["training"] < model.report.linear_rmse["training"] / 2.5
