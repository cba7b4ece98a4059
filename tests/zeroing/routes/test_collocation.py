"""The routes that solve a whole run at once agree with stepping, and keep its guards."""

import math

import numpy as np
import pytest
import torch
import torchdiffeq
from scipy.integrate import solve_ivp
from torch import nn

import torchznn as tz
from tests.zeroing.cases import configured, gap, grid, tame, wave

F = tz.activations
F64, C128 = torch.float64, torch.complex128
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
TURNING = [["sin(t)", "cos(t)"], ["-cos(t)", "sin(t)"]]


def deficient(rows, columns, rank, dtype=F64, scale=1.0):
    left, right = wave(*tame(rows, rank, dtype)), wave(*tame(rank, columns, dtype))
    return lambda t: scale * left(t) @ right(t)


def equation(m, n, k, h, ranks, dtype=F64, scale=1.0):
    B = wave(torch.randn(m, h, dtype=dtype), torch.randn(m, h, dtype=dtype))
    return tz.MatrixEquation(deficient(m, n, ranks[0], dtype, scale), B, deficient(k, h, ranks[1], dtype))


def root(scale, dtype=F64):
    S = wave(*tame(2, 2, dtype))
    return tz.Equation(
        lambda t, X: X @ X - scale * S(t) - 4 * torch.eye(2), (2, 2), start=2 * torch.eye(2, dtype=dtype)
    )


def sylvester(scale):
    A, B = wave(*tame(3, 3)), wave(*tame(2, 2))
    return tz.Sylvester(lambda t: scale * A(t) + 3 * torch.eye(3), B, wave(*tame(3, 2)))


def inverse(scale, dtype=F64):
    A = wave(*tame(2, 2, dtype))
    return tz.Inverse(lambda t: scale * A(t))


# Each takes a gain and a scale of the coefficients, and names the route that it must take.
KINDS = {
    "GZNN": (lambda g, s: tz.GZNN(equation(4, 3, 3, 4, (2, 2), scale=s), g), "collocation"),
    "GZNN, complex": (lambda g, s: tz.GZNN(equation(3, 3, 2, 3, (2, 1), C128, s), g, noise="sin(t)"), "collocation"),
    "GZNN, large": (lambda g, s: tz.GZNN(equation(8, 7, 6, 7, (4, 4), scale=s), g), "collocation"),
    "NZNNV1, wide": (lambda g, s: tz.NZNNV1(equation(2, 4, 3, 2, (2, 2), scale=s), g), "collocation"),
    "NZNNV2": (lambda g, s: tz.NZNNV2(equation(4, 3, 2, 3, (2, 2), scale=s), g), "collocation"),
    "NZNNV3": (lambda g, s: tz.NZNNV3(equation(4, 3, 2, 3, (2, 1), scale=s), g), "collocation"),
    "DZNN": (lambda g, s: tz.DZNN(equation(3, 4, 3, 2, (2, 1), scale=s), g), "collocation"),
    "DZNN, large": (lambda g, s: tz.DZNN(equation(26, 25, 1, 1, (9, 1), scale=s), g), "collocation"),
    "integral": (lambda g, s: tz.GZNN(equation(3, 3, 1, 1, (2, 1), scale=s), g, integral_gain=4.0), "collocation"),
    "DZNN, integral": (
        lambda g, s: tz.DZNN(equation(2, 2, 1, 1, (1, 1), scale=s), g, integral_gain=4.0),
        "collocation",
    ),
    "GNN": (lambda g, s: tz.GNN(equation(4, 3, 2, 3, (3, 2), scale=s), g), "collocation"),
    "GNN, large": (lambda g, s: tz.GNN(equation(8, 7, 6, 7, (7, 6), C128, s), g), "collocation"),
    "GNN, Sylvester": (lambda g, s: tz.GNN(sylvester(s), g / 4), "collocation"),
    "GNN, sinh": (lambda g, s: tz.GNN(inverse(s), g, F.HyperbolicSine()), "collocation"),
    "GNN, Equation": (lambda g, s: tz.GNN(root(s), g / 4), "collocation"),
    "IMRNN": (lambda g, s: tz.IMRNN(tz.Pseudoinverse(deficient(2, 3, 2, scale=s)), g / 4), "collocation"),
    "law, noise": (lambda g, s: tz.ZNN(inverse(s, C128), g, integral_gain=4.0, noise="cos(3*t)"), "error coordinates"),
    "law, sigmoid": (lambda g, s: tz.ZNN(inverse(s, C128), g, F.BipolarSigmoid(), 2.0, noise="t"), "error coordinates"),
    "law, clock": (lambda g, s: tz.ZNN(inverse(s), lambda t: g * (1 + t), F.Power(3)), "error coordinates"),
    "Equation": (lambda g, s: tz.ZNN(root(s), g), "continuation"),
    "Equation, complex": (lambda g, s: tz.ZNN(root(s, C128), g, noise="sin(t)/4"), "continuation"),
}


def weighted_sum(sol):
    y = torch.view_as_real(sol.y) if sol.y.is_complex() else sol.y
    return (y * torch.arange(y.numel()).view(y.shape).sin()).sum()


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_it_agrees_with_stepping_and_so_do_the_gradients(kind, seed):
    torch.manual_seed(seed)
    build, route = KINDS[kind]
    gain, scale = (nn.Parameter(torch.tensor(x, dtype=F64)) for x in (3.0, 1.0))
    model = build(gain, scale)
    first = model.initial_state()
    first = (first if isinstance(first, torch.Tensor) else first[0]).detach()
    start = (first + 0.1 * torch.randn_like(first)).requires_grad_()
    t = grid(0.8, 5)
    sol = tz.solve(model, start, t, **TIGHT)
    assert sol.stats["method"] == route
    if seed:
        with torch.no_grad():
            assert gap(sol.y, tz.solve(model, start, t, method="radau", rtol=1e-6).y) < 1e-5
        return
    stepped = tz.solve(model, start, t, method="dopri5")
    assert gap(sol.y, stepped.y) < 2e-7
    assert all(gap(state, stepped.states[name]) < 2e-7 for name, state in sol.states.items())
    ours, theirs = (
        torch.autograd.grad(weighted_sum(x), [gain, scale, start], retain_graph=True) for x in (sol, stepped)
    )
    assert all(gap(a, b) < 1e-5 * (1 + b.abs().max()) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("kind", ["GZNN", "GZNN, large", "DZNN", "GNN, sinh", "law, sigmoid", "Equation"])
def test_forward_mode_is_right_and_a_second_derivative_is_refused(kind):
    def loss(scale):
        torch.manual_seed(0)
        return weighted_sum(tz.solve(KINDS[kind][0](lambda t: 3 * scale + 0 * t, 1.0), None, grid(0.5, 3), **TIGHT))

    scale = torch.tensor(1.0, dtype=F64, requires_grad=True)
    (slope,) = torch.autograd.grad(loss(scale), scale, create_graph=True)
    assert abs(slope - (loss(scale + 1e-4) - loss(scale - 1e-4)) / 2e-4) < 1e-5 * (1 + abs(slope))
    with pytest.raises(tz.InputError, match="first derivative only"):
        torch.autograd.grad(slope, scale)


@pytest.mark.parametrize(
    "kind", ["GZNN", "DZNN", "GZNN, large", "integral", "GNN, Sylvester", "law, sigmoid", "Equation"]
)
def test_a_member_is_what_it_is_alone(kind):
    def solve(gain, start):
        torch.manual_seed(0)
        model = KINDS[kind][0](gain, 1.0)
        first = model.initial_state(None)
        first = (first if isinstance(first, torch.Tensor) else first[0]).reshape(-1, *model.problem.shape)[0]
        return tz.solve(model, first + start, grid(2.0, 9)).y

    gains, starts = torch.tensor([0.5, 400.0], dtype=F64), torch.tensor([0.0, 0.1, -0.2], dtype=F64)
    together = solve(gains, starts.view(3, 1, 1, 1))
    assert gap(together[:, 2, 0], solve(0.5, -0.2)) < 1e-7 and gap(together[:, 1, 1], solve(400.0, 0.1)) < 1e-7


@pytest.mark.parametrize("name", ["GZNN", "DZNN", "GNN"])
def test_float32(name):
    model, t = getattr(tz, name)(configured("glme4")), grid(3.0)
    exact, sol = tz.solve(model, None, t), tz.solve(model.float(), None, t)
    assert sol.y.dtype == torch.float32 and sol.stats["method"] == "collocation"
    assert gap(sol.y, exact.y) < 1e-4 * exact.y.abs().max()


def test_the_cost_grows_with_the_logarithm_of_the_gain():
    steps = [tz.solve(tz.GNN(configured("glme1"), gain), None, grid(10.0)).stats["steps"] for gain in (1e2, 1e10)]
    assert steps[1] < steps[0] + 50


@pytest.mark.parametrize("name", ["GZNN", "DZNN"])
def test_the_method_by_name_and_under_odeint(name):
    model, t = getattr(tz, name)(configured("glme2")), grid(2.0)
    exact, named = tz.solve(model, None, t), tz.solve(model, None, t, method="collocation")
    assert named.stats["method"] == "collocation" and gap(named.y, exact.y) < 1e-7
    states = torchdiffeq.odeint(model, model.initial_state(), t, method="collocation", rtol=1e-8)
    assert gap(states if name == "GZNN" else states[0], exact.y) < 1e-6


@pytest.mark.parametrize("points", [2, 7, 301])
@pytest.mark.parametrize("speed", [1.0, 40.0])
def test_it_never_changes_branch(speed, points):
    starts = torch.linspace(-1.5, 1.5, 9, dtype=F64)[:, None] + math.pi * torch.arange(-4, 5)[:, None]
    t = grid(30.0, points)
    sol = tz.solve(tz.ZNN(tz.Equation(lambda t, y: torch.sin(y - speed * t), (1,)), 2.0), starts, t)
    branch = math.pi * (starts / math.pi).round()
    exact = (
        speed * t[:, None, None] + branch + torch.asin(torch.sin(starts - branch) * torch.exp(-2 * t)[:, None, None])
    )
    assert sol.stats["method"] == "continuation" and gap(sol.y, exact) < 1e-7


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("distance", [1e-2, 1e-3])
def test_it_turns_where_two_branches_nearly_meet(distance, copies):
    """With two copies the determinant keeps its sign if both cross over."""
    problem = tz.Equation(lambda t, y: y * y - (t - 1.234) ** 2 - distance**2, (copies,))
    sol = tz.solve(tz.ZNN(problem), [math.hypot(1.234, distance)] * copies, grid(3.0, 4))
    assert gap(sol.y[:, 0], ((sol.t - 1.234) ** 2 + distance**2).sqrt()) < 1e-7


@pytest.mark.parametrize("method", ["auto", "dopri5"])
def test_starts_whose_branch_ends_leave_the_others_whole(method):
    """y³ − 3y = t has a fold at t = 2, where the two lower branches meet."""
    model = tz.ZNN(tz.Equation(lambda t, y: y**3 - 3 * y - t, (1,)))
    starts, t = [[3**0.5], [0.0], [-(3**0.5)], [2.0]], grid(3.0, 11)
    with pytest.raises(tz.SolverError, match="2 of 4 members") as caught:
        tz.solve(model, starts, t, method=method)
    assert caught.value.members == [(1,), (2,)] and abs(caught.value.time - 2) < 1e-3
    sol = caught.value.partial
    assert gap(sol.y[:, 3], tz.solve(model, starts[3], t).y) < 1e-6
    assert sol.residual[:7, 1].max() < 1e-6 and sol.y[7:, 1].isnan().all()


@pytest.mark.parametrize(("wide", "method"), [(False, "auto"), (True, "auto"), (True, "dopri5")])
def test_members_that_lose_rank_leave_the_others_whole(wide, method):
    zeros = torch.tensor([5.0, 0.77, 9.0, 1.43], dtype=F64)
    row = torch.tensor([[1.0, 2.0] if wide else [1.0]], dtype=F64)
    problem = tz.MatrixEquation(lambda t: (zeros - t)[:, None, None] * row, [[1.0]])
    t = grid(2.0, 11)
    start = problem.solution(0.0)
    sol = tz.solve(tz.GZNN(problem), start, t, method=method, on_failure="mask")
    assert sol.failed.tolist() == [False, True, False, True]
    assert [round(failure["time"], 6) for failure in sol.failures] == [0.77, 1.43]
    exact = problem.solution(t).where((t[:, None] < zeros)[..., None, None], math.nan)
    assert torch.allclose(sol.y, exact, rtol=1e-6, equal_nan=True)


def sign_bi_power(e):
    return np.sign(e) * (np.sqrt(np.abs(e)) + e * e) / 2


def test_a_finite_time_law_under_noise_matches_scipy_and_costs_no_more_for_many_starts():
    noise = tz.RandomNoise((2, 2), std=0.5, bandwidth=1.0, seed=3)
    model, t = tz.ZNN(tz.Inverse(TURNING), 10.0, F.SignBiPower(), noise=noise), grid(2.0)
    starts = torch.randn(10, 2, 2, dtype=F64)
    one, many = tz.solve(model, starts[0], t), tz.solve(model, starts, t)
    assert many.stats["evaluations"] < 1.5 * one.stats["evaluations"]
    A = tz.as_signal(TURNING)(t)
    errors = A @ many.y[:, 4] - torch.eye(2)

    def law(time, e):
        return noise(time).numpy().ravel() - 10 * sign_bi_power(e)

    expected = solve_ivp(law, (0, 2), errors[0].numpy().ravel(), "LSODA", t.numpy(), rtol=1e-9, atol=1e-11).y.T
    assert gap(errors.flatten(1), expected) < 1e-7


def test_the_sign_function_rejects_a_bounded_noise():
    sol = tz.solve(
        tz.ZNN(tz.Inverse(TURNING), 3.0, torch.sign, noise="2*sin(3*t)"), torch.zeros(2, 2).double(), grid(4.0)
    )
    assert sol.residual[10:].max() < 1e-7


def test_a_gain_with_a_pole_at_a_breakpoint():
    t = grid(2.0)
    model = tz.ZNN(tz.Inverse(TURNING), lambda t: torch.where(t < 1, 2 / (1 - t), 2.0))
    sol = tz.solve(model, [[1.0, -2], [0.5, 3]], t, breakpoints=[1.0])
    assert gap(sol.residual, sol.residual[0] * (1 - t).clamp(min=0) ** 2) < 1e-7


def test_noisy_samples_cost_about_a_panel_each():
    t = grid(3.0, 301)
    samples = torch.stack([2 + t.sin(), t.cos()], 1)[:, None] + 0.01 * torch.randn(301, 1, 2, dtype=F64)
    model = tz.GZNN(tz.MatrixEquation(tz.Sampled(t, samples), [[1.0]]))
    sol = tz.solve(model, None, t)
    assert sol.stats["method"] == "collocation" and sol.stats["steps"] + sol.stats["rejected"] < 1.5 * 300
    assert sol.residual[250:].max() < 1e-7


@pytest.mark.parametrize("build", [tz.GNN, tz.GZNN])
def test_a_narrow_smooth_pulse_on_an_output_time(build):
    problem = tz.MatrixEquation([[1.0, 0.0]], [["exp(-((t - 5)/0.001)^2)"]])
    sol = tz.solve(build(problem, 1.0), [[0.0], [0.0]], grid(10.0, 11))
    lagging = math.sqrt(math.pi) * 1e-3 * math.exp(-1 + 0.25e-6)
    assert abs(sol.y[5, 0, 0] - 1 if build is tz.GZNN else sol.y[6, 0, 0] - lagging) < 1e-7


@pytest.mark.parametrize("size", [1.0, 1e-6])
def test_a_jump_in_a_small_entry_beside_a_large_smooth_one(size):
    B = lambda t: torch.stack([1e3 * t.sin(), size * (t > 1.234)])  # noqa: E731
    sol = tz.solve(tz.ZNN(tz.MatrixEquation(torch.eye(2, dtype=F64), B), 1.0), [0.0, 0.0], grid(3.0, 61))
    assert abs(sol.y[-1, 1] / size - (1 - math.exp(1.234 - 3))) < 1e-8


@pytest.mark.parametrize("network", [tz.ZNN, tz.GNN])
@pytest.mark.parametrize("numpy", [False, True])
def test_a_pulse_inside_an_equation(network, numpy):
    pulse = (lambda t: float(4.999 < t < 5.002)) if numpy else (lambda t: 1.0 * ((t > 4.999) & (t < 5.002)))
    sol = tz.solve(network(tz.Equation(lambda t, x: x - pulse(t), (1,)), 1.0), [0.0], grid(10.0, 11))
    assert abs(sol.y[6, 0] - math.exp(-0.998) * (1 - math.exp(-0.003))) < 1e-8


@pytest.mark.parametrize("size", [1e-6, 1e-12])
def test_a_small_solution_is_as_accurate_as_a_large_one(size):
    t = grid(20.0)
    root = tz.solve(tz.ZNN(tz.Equation(lambda t, x: x * x - size**2 * (2 + t.sin()), (1,))), None, t)
    assert gap(root.y[10:, 0] / size, (2 + t[10:].sin()).sqrt()) < 1e-7
    decay = tz.solve(tz.GNN(tz.MatrixEquation([["sqrt(1 + t)"]], [[0.0]]), 0.01), [[size]], t)
    assert gap(decay.y[:, 0, 0] / size, torch.exp(-0.01 * (t + t * t / 2))) < 1e-7


def test_a_float32_equation_at_a_late_time():
    problem = tz.Equation(lambda t, x: x - torch.sin(t), (1,))
    sol = tz.solve(tz.ZNN(problem), torch.zeros(1), 1e6 + grid(3.3, 12))
    assert sol.y.dtype == torch.float32 and gap(sol.y[6:, 0], sol.t[6:].sin()) < 1e-5


def test_a_long_run_is_taken_in_windows():
    model = tz.GNN(tz.MatrixEquation([["1 + 0*t"]], [["sin(t)"]]), 1.0)
    sol = tz.solve(model, [[-0.5]], grid(3000.0, 101))
    assert sol.stats["steps"] > 512 and sol.stats["rejected"] < sol.stats["steps"]
    assert gap(sol.y[:, 0, 0], (sol.t.sin() - sol.t.cos()) / 2) < 1e-7
