"""What the paper's examples hide, and bad input."""

import math

import numpy as np
import pytest
import torch

import torchznn as tz
from tests.zeroing.cases import MODELS, configured, gap, grid, least_squares

ROUTES = pytest.mark.parametrize("method", ["auto", "dopri5"])


def turning():
    A = [[f"({row})*{column}" for column in ("cos(t)", "sin(t)")] for row in ("1", "2 + sin(t)", "cos(t)")]
    return tz.MatrixEquation(A, [[1], ["sin(t)"], [2]])


@pytest.mark.parametrize("name", MODELS)
def test_a_turning_null_space(name):
    problem = turning()
    sol = tz.solve(getattr(tz, name)(problem), None, grid(4.0, 3))
    assert sol.residual[-1] < 1e-6
    if sol.states:
        assert gap(sol.states["X"][-1], torch.linalg.pinv(problem.A(4.0), rtol=1e-10)) < 1e-7
    if name == "DZNN":
        assert gap(sol.y[-1], least_squares(problem, 4.0)) < 1e-7


def test_a_wide_matrix_gets_its_minimum_norm_solution():
    problem = tz.MatrixEquation([["cos(t)", "sin(t)", 1], [0, "2 + sin(t)", "cos(t)"]], [["sin(t)"], [1]])
    sol = tz.solve(tz.DZNN(problem), torch.ones(3, 1).double(), grid(5.0))
    assert gap(sol.y[-1], least_squares(problem, 5.0)) < 1e-12


@ROUTES
@pytest.mark.parametrize("t", [[0.0, 0.5], [0.0, 0.1, 0.5, 100.0], grid(1.0, 101)])
def test_the_pole_of_nznnv2_is_found_between_outputs(t, method):
    problem = tz.MatrixEquation([["10*cos(10*t)"], ["10*sin(10*t)"]], [[1], [2]])
    with pytest.raises(tz.SolverError, match="pole") as caught:
        tz.solve(tz.NZNNV2(problem), None, t, method=method)
    assert caught.value.time == pytest.approx(0.1622, abs=1e-4)
    assert caught.value.partial.t.tolist() == [float(time) for time in t if time < 0.1622]


@ROUTES
@pytest.mark.parametrize("name", ["TZNN", *MODELS])
@pytest.mark.parametrize(
    ("entry", "t", "when"),
    [
        ("(t - 1)^2", grid(2.0, 21), 1.0),
        ("(t - 1)^2", [0.0, 0.5, 2.3], 1.0),
        ("max(0, 1 - t)", [0.0, 0.5, 1.7], 1.0),
        ("cos(40*pi*t)", grid(10.0, 201), 1 / 80),
    ],
)
def test_a_rank_change_is_never_stepped_over(entry, t, when, name, method):
    problem = tz.MatrixEquation([[1, 0], [0, entry]], np.ones((2, 2)))
    with pytest.raises(tz.SolverError, match="A changes rank") as caught:
        tz.solve(getattr(tz, name)(problem), None, t, method=method)
    assert caught.value.time == pytest.approx(when, abs=1e-6)
    assert caught.value.partial.t.tolist() == [float(time) for time in t if time < when - 1e-6]
    assert caught.value.partial.y.isfinite().all()


@pytest.mark.parametrize("when", [1e-3, 0.0147, 0.5, 0.731, 0.9939, 1.0])
@pytest.mark.parametrize("form", ["t - {}", "(t - {})^2", "1e9*(t - {})", "sqrt(abs(t - {}))"])
def test_a_scalar_zero_is_found_anywhere(form, when):
    with pytest.raises(tz.SolverError) as caught:
        tz.solve(tz.TZNN(tz.MatrixEquation([[form.format(when)]], [[1]])), None, [0.0, 1.0])
    assert caught.value.time == pytest.approx(when, abs=1e-6)


@ROUTES
def test_a_quick_change_of_sign_is_a_pole(method):
    with pytest.raises(tz.SolverError) as caught:
        tz.solve(tz.GZNN(tz.MatrixEquation([["tanh(200*(t - 2.13))"]], [[1]])), None, [0.0, 5.0], method=method)
    assert caught.value.time == pytest.approx(2.13, abs=1e-6)


def test_a_rank_that_rises_is_reported():
    with pytest.raises(tz.SolverError, match="changes rank") as caught:
        tz.solve(tz.GZNN(tz.MatrixEquation([[1, 0], [0, "t"]], [[1], [1]])), None, grid(1.0))
    assert caught.value.time < 1e-9


def test_nznnv2_on_an_ill_conditioned_matrix():
    U, V = (torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64))[0] for _ in range(2))
    A = U * torch.tensor([1, 1e-3, 1e-6]).double() @ V
    sol = tz.solve(tz.NZNNV2(tz.MatrixEquation(A, lambda t: A.sum(1, keepdim=True) * t.sin())), None, [0.0, 10.0])
    assert gap(sol.y[-1], [[math.sin(10)]] * 3) < 1e-8


def test_a_coarse_right_hand_side_does_not_blur_the_rank():
    assert gap(tz.MatrixEquation(np.diag([1e3, 1e-3]), torch.tensor([1e3, 1e-3])).solution(0.0), [1.0, 1.0]) < 1e-6


def test_a_finite_time_law_on_a_weak_error():
    model = tz.GZNN(tz.MatrixEquation([[1e-4, 0]], [[1e-4]]), 10.0, tz.activations.SignPower())
    assert tz.solve(model, np.zeros((2, 1)), [0.0, 0.02]).y[-1, 0].item() == pytest.approx(1, abs=1e-6)


def test_a_near_miss_is_solved():
    problem = tz.MatrixEquation([[1, 0], [0, "1e-7 + (t - 1)^2"]], np.ones((2, 1)))
    assert gap(tz.solve(tz.NZNNV1(problem, 30.0), None, [0.0, 2.0]).y[-1], [[1], [1 / (1 + 1e-7)]]) < 1e-7


def test_damping_passes_through_a_singularity():
    problem, t = tz.DampedLeastSquares([[1, 0], [0, "t - 1"]], [1, 1], damping=0.01), grid(2.0, 41)
    expected = (t - 1) / ((t - 1) ** 2 + 0.01)
    for method in ("auto", "dopri5"):
        assert gap(tz.solve(tz.ZNN(problem, 50.0), None, t, method=method).y[15:, 1], expected[15:]) < 1e-6


@ROUTES
@pytest.mark.parametrize(
    "B",
    [
        [["step(t - 0.5)"]],
        tz.as_signal(lambda t: [[float(t >= 0.5)]], breakpoints=[0.5]),
        tz.as_signal(lambda t: (t > 0.5).to(t).view(1, 1), breakpoints=[0.5]),
        lambda t: (t >= 0.5).to(t).view(1, 1),
        lambda t: [[0.0 if t < 0.5 else 1.0]],
        tz.Sampled([0, 0.2, 0.5, 1], np.array([0.0, 0, 1, 1]).reshape(4, 1, 1), breakpoints=[0.5]),
    ],
)
def test_the_state_is_continuous_across_a_jump(B, method):
    t = grid(1.0)
    sol = tz.solve(tz.GZNN(tz.MatrixEquation([[1]], B), 4.0), [[0.0]], t, method=method)
    assert gap(sol.y[:, 0, 0], 1 - torch.exp(-4 * (t - 0.5).clamp(min=0))) < 1e-7


@ROUTES
def test_a_short_pulse_is_not_missed(method):
    problem = tz.MatrixEquation([[1]], [["step(t - 5) - step(t - 5.01)"]])
    sol = tz.solve(tz.GZNN(problem, 1.0), [[0.0]], [0.0, 10.0], method=method)
    assert sol.y[-1].item() == pytest.approx((1 - math.exp(-0.01)) * math.exp(-4.99), rel=1e-5)


@pytest.mark.parametrize(
    "B",
    [
        [["atan2(sin(t), cos(t))"]],
        [["abs(t - 1.03)/(t - 1.03)"]],
        lambda t: (t % 0.33).view(1, 1),
        lambda t: (torch.sin(3 * t) + 0.001 * (t > 2.03).to(t)).view(1, 1),
        lambda t: [[(1.0, 3.0, 2.0)[int(t / 1.7)]]],
    ],
)
def test_undeclared_jumps_are_found(B):
    model, t = tz.GZNN(tz.MatrixEquation([[1]], B), 2.0), grid(4.0, 41, start=0.01)
    fast = tz.solve(model, None, t)
    assert fast.stats["method"] == "error coordinates"
    assert gap(fast.y, tz.solve(model, None, t, method="dopri5").y) < 1e-5


def test_samples_inside_functions_keep_their_span():
    samples = tz.Sampled(grid(22.0, 101, start=20.0), grid(22.0, 101, start=20.0).sin().view(-1, 1, 1))
    for problem in (
        tz.MatrixEquation([[1]], lambda t: 1 * samples(t)),
        tz.Equation(lambda t, x: x - samples(t), (1, 1)),
    ):
        assert tz.solve(tz.ZNN(problem), None, [20.0, 22.0]).y[-1].item() == pytest.approx(math.sin(22), abs=1e-7)
        with pytest.raises(tz.InputError, match="from t = 20 to 22"):
            tz.solve(tz.ZNN(problem), None, [20.0, 25.0])


def test_samples_of_a_turning_null_space_keep_their_rank():
    exact, t = turning(), grid(3.0, 201)
    sol = tz.solve(tz.DZNN(tz.MatrixEquation(tz.Sampled(t, exact.A(t)), exact.B)), None, [0.01, 3.0], rtol=1e-6)
    assert gap(sol.y[-1], least_squares(exact, 3.0)) < 1e-5


def test_a_change_of_precision_keeps_imaginary_parts():
    model = tz.GZNN(tz.MatrixEquation(torch.tensor([[2 + 1j]]), [[1]])).to(torch.float64)
    assert tz.solve(model, None, [0.0, 5.0]).y[-1].item() == pytest.approx(0.4 - 0.2j, abs=1e-12)


def test_gnn_on_a_nearly_singular_constant_matrix():
    turn = torch.linalg.qr(torch.randn(2, 2, dtype=torch.float64))[0]
    model = tz.GNN(tz.MatrixEquation(turn * torch.tensor([1, 1e-13]) @ turn.T, [[1], [2]]))
    assert gap(tz.solve(model, None, grid(1.0)).y, tz.solve(model, None, grid(1.0), method="dopri5").y) < 1e-7


def test_a_root_of_a_flat_stretch_has_a_derivative():
    sol = tz.solve(tz.GZNN(tz.MatrixEquation([[1]], [["max(0, t - 1)^0.5"]])), [[0.0]], [0.0, 0.9], method="dopri5")
    assert sol.y.abs().max() == 0


def test_the_rank_may_change_at_a_jump():
    problem = tz.MatrixEquation([[1, 0], [0, "step(1 - t)"]], [[1], [2]])
    assert gap(tz.solve(tz.DZNN(problem, 20.0), None, [0.0, 0.99, 2.0]).y[1:], [[[1], [2]], [[1], [0]]]) < 1e-6


@ROUTES
def test_a_pole_in_the_right_hand_side_is_never_a_wrong_number(method):
    with pytest.raises(tz.SolverError, match="pole") as caught:
        tz.solve(tz.GZNN(tz.MatrixEquation([[1]], [["1/(t - 1.03)"]]), 40.0), None, grid(2.0), method=method)
    assert caught.value.time == pytest.approx(1.03, abs=1e-3)
    sol = caught.value.partial
    assert len(sol.t) == 11
    assert gap(sol.y[6:, 0, 0], 1 / (sol.t[6:] - 1.03)) < 1e-5


def test_a_spent_budget_gives_the_solution_so_far():
    model, t = tz.GZNN(configured("glme2")), grid(10.0, 101)
    with pytest.raises(tz.SolverError, match="budget of 60 steps") as caught:
        tz.solve(model, None, t, method="dopri5", max_steps=60)
    partial = caught.value.partial
    assert 1 < len(partial.t) < 101
    assert partial.t[-1] <= caught.value.time
    assert gap(partial.y, tz.solve(model, None, partial.t).y) < 1e-5


def solve(A, B, C=None, kind=tz.GZNN, y0=None, **law):
    return tz.solve(kind(tz.MatrixEquation(A, B, C), **law), y0, [0.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solve(np.ones((3, 2)), np.ones((4, 2))), "A is 3 x 2 and B is 4 x 2"),
        (lambda: solve(np.ones((3, 2)), np.ones((3, 2)), np.ones((2, 5))), "C is 2 x 5 and B is 3 x 2"),
        (lambda: solve([1, 2], [[1]]), "A must be a matrix"),
        (lambda: solve(np.ones((2, 1, 1)), np.ones((3, 1, 1))), r"A has \(2,\), B has \(3,\)"),
        (lambda: solve([[math.nan]], [[1]]), "A must be finite"),
        (lambda: solve([[1]], [["sqrt(1.5 - t)"]]), r"B is nan in entry \(0, 0\) at t = 1.5"),
        (lambda: solve([[1]], lambda t: [[math.sqrt(1.5 - t)]]), "B is a function that fails at t = 1.5"),
        (lambda: solve(tz.Sampled([0, 1], np.ones((2, 1, 1))), [[1]]), "A has samples from t = 0 to 1"),
        (lambda: solve([[1, 0], [0, "sqrt(1.5 - t) + 1"]], [[1], [1]]), r"A is nan in entry \(1, 1\)"),
        (lambda: tz.ZNN(tz.Inverse([[1]]), [1, 2])(0.0, torch.ones(1, 1)), r"batch dimensions \(2,\)"),
        (lambda: tz.solve(tz.Inverse([[1]]), None, [0, 1]), "such as tz.ZNN"),
        (lambda: tz.solve(lambda t, y: [1, 2, 3], [0, 0], [0, 1]), "must have the shape of y"),
        (lambda: solve([["2t"]], [[1]]), r"A\[0, 0\] has the bad formula '2t'"),
        (lambda: solve([[1]], [[1]], gain=0), "gain must be positive"),
        (lambda: solve([[1]], [[1]], gain=[1, -2]), "gain must be positive.*-2"),
        (lambda: solve([[1]], [[1]], gain="1 - t"), "gain must be positive.* at t = 1"),
        (lambda: solve([[1]], [[1]], gain=lambda t, norm: -norm), "gain must be positive"),
        (lambda: solve([[1]], [[1]], integral_gain=-1), "integral_gain must be positive"),
        (lambda: solve([[1]], [[1]], gain=2, integral_gain=2, double_integral_gain=4), "unstable"),
        (lambda: solve([[1]], [[1]], activation=lambda e: e / e.norm()), "elementwise"),
        (lambda: solve([[1]], [[1]], activation=tz.activations.Power), "must be a function"),
        (lambda: solve([[1]], [[1]], noise=np.ones((2, 2))), r"noise has shape \(2, 2\)"),
        (lambda: solve([[1], [1]], [[1], [1]], kind=tz.TZNN), "A is 2 x 1.*Use GZNN"),
        (lambda: solve([[1, 1], [1, 1]], [[1], [1]], kind=tz.TZNN), "singular.*Use GZNN"),
        (lambda: solve([[1]], [[1]], y0=np.ones((2, 2))), r"y0 must have shape \(1, 1\)"),
        (lambda: solve([[1]], [[1]], y0=[[math.inf]]), "y0 must be finite"),
        (lambda: solve([[1]], [[1]], y0={"W": [[1]]}), "states are"),
        (lambda: solve([[1]], [[1]], kind=tz.IMRNN), "takes a tz.Pseudoinverse"),
        (lambda: tz.solve(tz.NNN(tz.Pseudoinverse(np.ones((3, 2)))), None, [0, 1]), "Use ZNN"),
        (lambda: tz.IMRNN(tz.Pseudoinverse([[1]]), regularization=0.5), "at least 1"),
        (lambda: tz.IMRNN(tz.Pseudoinverse([[1]]), power=1.5), "whole number"),
        (lambda: tz.Inverse(np.ones((3, 2))), "Use Pseudoinverse"),
        (lambda: tz.Sylvester(np.eye(2), np.eye(2), np.ones((2, 3))), "B to be 3 x 3"),
        (lambda: tz.Sylvester([[1]], [[-1]], [[1]]).solution(0.0), "sum to zero"),
        (lambda: tz.QuadraticProgram([[1]], [1], C=[[1]]), "C and d go together"),
        (lambda: tz.QuadraticProgram([[-1]], [1]).solution(0.0), "positive semidefinite"),
        (lambda: tz.Equation(lambda t, x: x @ torch.ones(3), (2,)), "fails for a time"),
        (lambda: tz.Equation(lambda t, x: x, (100, 100)), "at most 4,096"),
        (lambda: tz.solve(tz.ZNN(tz.Equation(lambda t, x: x**2 - 1, 1)), [0.0], [0, 1]), "singular at the start"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(tz.InputError, match=message):
        call()
