import copy
import math

import pytest
import torch
import torchdiffeq
from torch import nn

import torchznn as tz
from torchznn.learning import RangeWarning, Stepper
from torchznn.learning.models.regressors import Regressor

KINDS = [tz.ETUNI, tz.NARMAX, tz.RKNN, tz.ABNN, tz.PCNN]
NETWORKS = {
    "shallow": {"hidden": 4},
    "linear": {"hidden": 0},
    "deep": {"hidden": [4, 3], "skip": False},
    "rbf": {"hidden": 4, "network": "rbf", "angles": [1]},
    "own": {"network": lambda n, m: nn.Sequential(nn.Linear(n, 3), nn.SiLU(), nn.Linear(3, m))},
}


def shaken(model):
    """The model with random weights and a random normalisation."""
    with torch.no_grad():
        for tensor in (*model.parameters(), model.offset, model.features.center):
            tensor.normal_(0, 0.2)
        model.scale.uniform_(0.5, 1.5)
        model.features.spread.uniform_(0.8, 2)
    return model


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("kind", KINDS)
def test_jacobians_match_autograd(kind, network):
    model = shaken(kind(2, 2, 0.3, lags=2, feedthrough=True, delay=[0, 2], **NETWORKS[network]))
    y, u = random(3, model.output_lags, 2), random(3, model.input_lags, 2)
    value, by_windows = Stepper.linearize(model, y, u)
    rows = [torch.autograd.grad(x, model.network.weights(), retain_graph=True) for x in model.advance(y, u).flatten()]
    by_weights = torch.stack([nn.utils.parameters_to_vector(row) for row in rows]).view(3, 2, -1)
    with torch.no_grad():
        torch.testing.assert_close(model.jacobians(y, u, True), (value, by_windows, by_weights))
    torch.testing.assert_close(model.linearize(y[None], u[None]), (value[None], by_windows[None]))


@pytest.mark.parametrize("kind", [tz.ETUNI, tz.NARMAX])
@pytest.mark.parametrize("settings", [{}, {"skip": False, "limits": (-0.1, 0.2)}, {"angles": [0], "delay": 3}])
def test_the_fast_free_run_is_the_plain_one(kind, settings):
    model = shaken(kind(2, 2, 0.3, 5, lags=3, feedthrough=True, **settings))
    past, u = random(7, 1, 2, 2), random(30, 3, 1, 2)
    tracked = model.simulate(past, u)
    assert tracked.requires_grad
    plain, u = past.expand(7, 3, 2, 2), u.expand(30, 3, 2, 2)
    for k in range(8, 31):
        recent = plain[-3:].movedim(0, -2), u[k - model.input_lags : k].movedim(0, -2)
        plain = torch.cat([plain, model(*recent)[None]])
    torch.testing.assert_close(tracked, plain)
    torch.testing.assert_close(model.requires_grad_(False).simulate(past, u), plain)


def test_folded_weights_give_the_step():
    model = shaken(tz.ETUNI(2, 1, 0.3, 5, lags=2, delay=1, integrating=True))
    W, b, V, A, c = model.folded()
    y, u = random(2, 2), random(3, 1)
    x = torch.cat([y.flatten(), u.flatten()])
    torch.testing.assert_close(V @ (W @ x + b).tanh() + A @ x + c, model.advance(y, u))
    torch.testing.assert_close(model.advance(y + 5, u), model.advance(y, u) + 5)


def oscillator(kind, dt, **settings):
    model = kind(2, 0, dt, 0, **settings).requires_grad_(False)
    model.network.linear.copy_(torch.tensor([[0.0, 1, 0], [-1, 0, 0]]))
    return model


@pytest.mark.parametrize(
    ("kind", "settings", "order"),
    [(tz.RKNN, {}, 4), *[(kind, {"order": order}, order) for kind in (tz.ABNN, tz.PCNN) for order in (1, 2, 3, 4)]],
)
def test_order_of_convergence(kind, settings, order):
    model, exact = oscillator(kind, 1.0, **settings), torch.tensor([math.sin(1), math.cos(1)], dtype=torch.float64)
    coarse, fine = ((model.with_dt(1 / n).simulate([0, 1], steps=n)[-1] - exact).norm() for n in (50, 100))
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.15)


def test_torchdiffeq_integrates_the_field():
    model = tz.RKNN(1, 1, 0.1, 0).requires_grad_(False)
    model.network.linear.copy_(torch.tensor([[-1.0, 1, 0]]))
    t = torch.linspace(0, 2, 5, dtype=torch.float64)
    y = torchdiffeq.odeint(model.ode(["t"]), t.new_zeros(1), t)
    torch.testing.assert_close(y[:, 0], t - 1 + (-t).exp(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("model", [tz.ETUNI(1), tz.NARMAX(1), tz.RKNN(1, lags=2), tz.PCNN(1, 1, delay=2)], ids=type)
def test_a_change_of_dt_is_refused_where_it_would_be_wrong(model):
    with pytest.raises(tz.InputError, match="tied to"):
        model.with_dt(0.5)


def test_several_steps_ahead_follow_equation_6():
    model = shaken(tz.ETUNI(2, 1, 0.3, 4, lags=2, ahead=3)).requires_grad_(False)
    past, u = random(2, 2), random(9, 1)
    y = model.simulate(past, u)
    for k in (2, 5):
        means = model.rate(y[k - 2 : k], u[k - 2 : k + 2]).view(3, 2)
        torch.testing.assert_close(y[k : k + 3], y[k - 1] + 0.3 * means.cumsum(0))
    assert y.shape == (9, 2)
    torch.testing.assert_close(model(past, u[:2]), model.simulate(past, u[[0, 1, 1]])[2])
    assert model.linearize(past, u[:2])[1].shape == (2, 6)


def test_angles_are_periodic():
    model, y, u = shaken(tz.ETUNI(1, 2, 0.1, angles=[1])), random(1, 1), random(1, 2)
    torch.testing.assert_close(model(y, u), model(y, u + torch.tensor([0, 2 * math.pi], dtype=torch.float64)))


def test_leaving_the_training_range_is_reported():
    model = oscillator(tz.RKNN, 0.1)
    model.output_range = torch.tensor([[-2.0, -0.5], [2, 2]], dtype=torch.float64)
    with pytest.warns(RangeWarning, match=r"output 1 leaves the training range \[-0.5, 2\] at row 23"):
        model.simulate([0, 1], steps=40)


def test_an_overflow_is_an_error():
    model = tz.ETUNI(1, hidden=0).requires_grad_(False)
    model.network.linear.fill_(1e20)
    with pytest.raises(tz.SolverError, match="overflows at row 16"):
        model.simulate([1.0], steps=30)


@pytest.mark.parametrize("model", [tz.ETUNI(2, 1, lags=2, angles=[0], limits=(-1, 1)), tz.PCNN(2, order=2)], ids=type)
def test_export(model, tmp_path):
    model = shaken(copy.deepcopy(model))
    torch.export.save(model.export(), tmp_path / "step.pt2")
    y, u = random(5, model.output_lags, 2), random(5, model.input_lags, model.inputs)
    torch.testing.assert_close(torch.export.load(tmp_path / "step.pt2").module()(y, u), model(y, u))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tz.ETUNI(1, lags=0), "lags must be"),
        (lambda: tz.ETUNI(1, lags=10**6), "at most 1000"),
        (lambda: tz.ETUNI(1, hidden=10**8), "limit"),
        (lambda: tz.ETUNI(1, hidden=[4, 0]), "hidden"),
        (lambda: tz.ETUNI(1, 2, delay=[1, 2, 3]), "one for each"),
        (lambda: tz.ETUNI(1, 1, angles=[1]), "from 0"),
        (lambda: tz.ETUNI(1, limits=(1, 0)), "low < high"),
        (lambda: tz.ETUNI(1, limits=3), "low < high"),
        (lambda: tz.ETUNI(1, network="cnn"), "mlp, rbf"),
        (lambda: tz.ETUNI(2, 1, network=nn.Linear(2, 2)), "3 features to 2 values"),
        (lambda: tz.ETUNI(2, 1, network=nn.Linear(3, 1)), r"returned \(2, 1\)"),
        (lambda: tz.NARMAX(1, 1, integrating=True), "level"),
        (lambda: tz.ABNN(1, order=5), "order"),
        (lambda: tz.RKNN(1, 1).ode(), "give u"),
    ],
)
def test_bad_models(build, message):
    with pytest.raises(tz.InputError, match=message):
        build()


def test_only_the_users_trainable_weights_are_trained():
    module = nn.Linear(1, 1)
    module.bias.requires_grad_(False)
    network = tz.ETUNI(1, network=module).network
    assert isinstance(network, Regressor)
    assert [id(weight) for weight in network.weights()] == [id(network.linear), id(module.weight)]
