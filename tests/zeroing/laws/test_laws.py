"""Activations, gains, integral terms and noise, against closed forms and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad, solve_ivp

import torchznn as tz
from tests.zeroing.cases import MODELS, configured, gap, grid, least_squares, waves

F = tz.activations
FINITE = [
    F.SignPower(0.5),
    F.SignBiPower(0.3),
    F.Tunable(0.5, 1, 2, 3),
    F.FixedTime(2, 1, 0.6, 1.5),
    F.PredefinedTime(0.5),
]
SMOOTH = [F.Linear(), F.Power(3), F.BipolarSigmoid(4), F.HyperbolicSine(0.5), F.PowerSigmoid(3, 4)]
ROUTES = pytest.mark.parametrize("method", ["auto", "dopri5"])


def scalar(start, t, method="auto", **law):
    """With A = 1 and B = 0 the state is the error."""
    return tz.solve(tz.TZNN(tz.MatrixEquation([[1]], [[0] * len(start)]), **law), [start], t, method=method).y[:, 0]


def reference(rate, start, t):
    return solve_ivp(rate, (0, float(t[-1])), start, t_eval=t.numpy(), method="LSODA", rtol=1e-11, atol=1e-13).y.T


@pytest.mark.parametrize(
    "activation",
    [*SMOOTH, lambda e: e.clamp(-0.7, 1.3), torch.nn.ELU(), torch.sin, lambda e: e + 0.1],
)
def test_any_activation_follows_its_law(activation):
    start, t = [4.0, -2.5, 0.3, 0.0], grid(2.0)
    expected = reference(lambda t, e: -2 * activation(torch.from_numpy(e)).numpy(), start, t)
    assert gap(scalar(start, t, gain=2.0, activation=activation), expected) < 2e-7


@ROUTES
@pytest.mark.parametrize("activation", FINITE, ids=str)
@pytest.mark.parametrize("start", [0.2, -7.0])
def test_settling_times_meet_the_table(activation, start, method):
    slowness = lambda u: math.exp(u) / activation(torch.tensor(math.exp(u), dtype=torch.float64)).item()  # noqa: E731
    exact = quad(slowness, -200, math.log(abs(start)), limit=200)[0] / 2
    bound = activation.settling_time(start, gain=2.0).item()
    assert exact <= bound * (1 + 1e-9)
    if type(activation) in (F.SignPower, F.PredefinedTime):
        assert exact == pytest.approx(bound, rel=1e-8)
    errors = scalar([start], [0, 0.99 * exact, 1.001 * exact, 3 * exact, 50], method, gain=2.0, activation=activation)
    assert errors[1].abs() > 1e-7
    assert errors[2:].abs().max() <= (0 if method == "auto" else 2e-8)


@pytest.mark.parametrize("activation", [*FINITE, *SMOOTH], ids=str)
def test_gradients_are_finite_at_zero(activation):
    zero = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(activation(zero).sum(), zero)[0].isfinite().all()
    start = torch.tensor([[0.0, 1.5]], dtype=torch.float64, requires_grad=True)
    gain = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    y = tz.solve(tz.ZNN(tz.MatrixEquation([[1]], [[0, 0]]), gain, activation), start, [0, 0.1, 9]).y
    by_start, by_gain = torch.autograd.grad(y[1].sum(), [start, gain], retain_graph=True)
    speed = activation(y[1, 0, 1]).item()
    assert by_start[0, 1].item() == pytest.approx(speed / activation(start[0, 1]).item(), rel=1e-7)
    assert by_gain.item() == pytest.approx(-0.1 * speed, rel=1e-7)
    assert all(x.isfinite().all() for x in torch.autograd.grad(y.sum(), [start, gain]))


def test_an_activation_can_be_learned():
    slope = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    y = scalar([2.0], [0, 0.5], gain=1.0, activation=lambda e: slope * e)[-1, 0]
    assert torch.autograd.grad(y, slope)[0].item() == pytest.approx(-math.exp(-0.75))


@pytest.mark.parametrize("activation", [F.HyperbolicSine(), F.SignBiPower(), F.PredefinedTime()], ids=str)
@pytest.mark.parametrize("name", ["TZNN", *MODELS])
def test_large_errors_do_not_overflow_and_keep_the_fast_route(name, activation):
    problem = configured("glme1")
    try:
        sol = tz.solve(getattr(tz, name)(problem, activation=activation), None, grid(5.0))
    except tz.SolverError as error:
        # A nonlinear law takes X and Z off their straight way, and may lead them through a pole.
        assert name == "NZNNV2" and "NZNNV2 has a pole" in str(error)
    else:
        assert sol.stats["method"] == "error coordinates"
        assert gap(sol.y[-1], least_squares(problem, 5.0)) < 1e-10


@pytest.mark.parametrize(
    ("name", "example", "method"),
    [("NZNNV1", "glme1", "dopri5"), ("GZNN", "glme4", "auto"), ("DZNN", "glme4", "auto"), ("ZNN", "quadratic", "auto")],
)
def test_finite_time_laws_settle_and_stay_settled_when_integrated(name, example, method):
    problem, t = configured(example), grid(3.0, 13)
    sol = tz.solve(getattr(tz, name)(problem, activation=F.SignBiPower()), None, t, method=method)
    assert gap(sol.y[6:], problem.solution(t[6:])) < 1e-6
    assert sol.stats["evaluations"] < 15_000


def test_a_users_own_finite_time_law_has_a_gradient():
    gain = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    y = scalar([1.0, 0.0], [0, 1.0], "dopri5", gain=gain, activation=lambda e: e.sign() * e.abs() ** 0.5)
    assert torch.autograd.grad(y[-1].sum(), gain)[0].item() == pytest.approx(-0.5, rel=1e-5)


@ROUTES
@pytest.mark.parametrize(
    ("gain", "clock"),
    [
        ("t^2 + 2", lambda t: t**3 / 3 + 2 * t),
        (lambda t: 2**t + 2, lambda t: (2**t - 1) / math.log(2) + 2 * t),
        (lambda t: 3 / (1.01 - float(t)), lambda t: 3 * torch.log(1.01 / (1.01 - t))),
        ("1 + 4*step(t - 0.5)", lambda t: t + 4 * (t - 0.5).clamp(min=0)),
    ],
)
def test_a_gain_that_depends_on_time(gain, clock, method):
    t = grid(1.0)
    assert gap(scalar([2.0], t, method, gain=gain)[:, 0], 2 * torch.exp(-clock(t))) < 1e-7


@ROUTES
@pytest.mark.parametrize("gain", [lambda t, norm: 1 + t + norm.tanh(), lambda t, norm: 3.0 if norm > 1 else 1.0])
def test_a_gain_that_depends_on_each_members_norm(gain, method):
    starts, t = torch.tensor([[[3.0, 4.0]], [[0.3, 0.0]]], dtype=torch.float64), grid(1.0)
    sol = tz.solve(tz.ZNN(tz.MatrixEquation([[1]], [[0, 0]]), gain, torch.tanh), starts, t, method=method)
    for member, start in enumerate(starts):
        expected = reference(lambda t, e: -float(gain(t, torch.tensor(e).norm())) * np.tanh(e), start[0].numpy(), t)
        assert gap(sol.y[:, member, 0], expected) < 1e-6


def test_a_gain_with_a_pole_takes_the_error_to_zero():
    y = scalar([1.0], grid(1.0, 11), gain="2/abs(0.55 - t)")
    assert gap(y.flatten(), (1 - grid(1.0, 11) / 0.55).clamp(min=0) ** 2) < 1e-7


def test_a_law_that_blows_up_gives_the_solution_so_far():
    with pytest.raises(tz.SolverError) as caught:
        scalar([1.0], grid(1.0, 11), gain=1 / 0.55, activation=lambda e: -e * e)
    assert caught.value.time == pytest.approx(0.55, abs=1e-4)
    assert gap(caught.value.partial.y[:, 0, 0], 1 / (1 - grid(0.5, 6) / 0.55)) < 1e-5


def test_integral_terms_remove_constants_and_ramps():
    final = lambda **law: scalar([1.0], [0, 15.0], **law)[-1].item()  # noqa: E731
    assert final(noise=3.0) == pytest.approx(0.3)
    assert abs(final(noise=3.0, integral_gain=25.0)) < 1e-9
    assert final(noise="2*t", integral_gain=25.0) == pytest.approx(2 / 25)
    assert abs(final(noise="2*t", integral_gain=31.0, double_integral_gain=30.0)) < 1e-8


@pytest.mark.parametrize("name", ["TZNN", *MODELS])
def test_every_part_of_the_law_composes_with_every_model(name):
    noise = tz.RandomNoise((2, 2), 0.3, bandwidth=1.0)
    law = {"activation": F.BipolarSigmoid(), "integral_gain": 3.0, "double_integral_gain": 1.0, "noise": noise}
    model, t = getattr(tz, name)(waves(2, 2, 2, 2)[0], "4 + t", **law), grid(1.0)
    fast, slow = tz.solve(model, None, t), tz.solve(model, None, t, method="dopri5")
    assert fast.stats["method"] == "error coordinates"
    assert gap(fast.y, slow.y) < 2e-7
    assert all(gap(fast.states[key], slow.states[key]) < 2e-7 for key in slow.states)


def test_the_full_law_matches_scipy():
    def rate(t, state):
        return [-4 * math.sinh(state[0]) - 3 * state[1] - 2 * state[2] + math.cos(3 * t), state[0], state[1]]

    law = {
        "gain": 4.0,
        "activation": torch.sinh,
        "integral_gain": 3.0,
        "double_integral_gain": 2.0,
        "noise": "cos(3*t)",
    }
    assert gap(scalar([1.0], grid(3.0), **law)[:, 0], reference(rate, [1.0, 0, 0], grid(3.0))[:, 0]) < 1e-7


@pytest.mark.parametrize("law", [{"integral_gain": 25.0, "noise": 1.0}, {"noise": "sin(t)"}, {"integral_gain": 25.0}])
def test_a_finite_time_law_with_integrals_or_noise_does_not_stall(law):
    sol = tz.solve(tz.ZNN(configured("inverse"), activation=F.SignBiPower(), **law), None, grid(10.0))
    assert sol.stats["evaluations"] < 30_000
    # The noise holds each entry where 5·(√e + e²) = sin t, and the integral drives it to zero.
    assert sol.errors["E"][-1].item() == pytest.approx(0.0 if "integral_gain" in law else 0.0226, abs=2e-3)


def test_tolerances_hold_for_the_recovered_state():
    problem = tz.MatrixEquation([[1, 0], [0, 1e-6]], [["sin(t)"], ["1e-6*cos(t)"]])
    t = grid(8.0)
    sol = tz.solve(tz.GZNN(problem, integral_gain=25.0), [[0.0], [0.0]], t)
    assert gap(sol.y[:, 1, 0], t.cos() - (1 - 5 * t) * torch.exp(-5 * t)) < 1e-7


def test_random_noise_is_seeded_and_has_its_statistics():
    t = grid(200.0, 20_001)
    first, same, other = (tz.RandomNoise((3,), 2.0, mean=1.0, seed=seed)(t) for seed in (0, 0, 1))
    assert torch.equal(first, same) and gap(first, other) > 1
    assert first.mean().item() == pytest.approx(1.0, abs=0.05)
    assert first.std().item() == pytest.approx(2.0, rel=0.1)
    power = torch.fft.rfft((first[:, 0] - 1) * torch.hann_window(len(t))).abs() ** 2
    assert power[1050:].sum() < 1e-8 * power.sum()


def test_a_module_in_float32_serves_as_an_activation():
    assert (
        gap(scalar([1.0, -1.0], [0, 1.0], gain=2.0, activation=torch.nn.PReLU())[-1], [math.exp(-2), -math.exp(-0.5)])
        < 1e-9
    )


def test_an_integral_gain_cannot_appear_unnoticed():
    model = tz.ZNN(configured("inverse"))
    model.load_state_dict(tz.ZNN(configured("inverse"), integral_gain=25.0).state_dict())
    with pytest.raises(tz.InputError, match="no state for it"):
        tz.solve(model, None, [0, 1])
