"""The ready-made problems and `Equation`, against SciPy and closed forms."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch
import torchdiffeq

import torchznn as tz
from tests.zeroing.cases import configured, gap, grid, tame, wave

ROUTES = pytest.mark.parametrize("method", ["auto", "dopri5"])


def shifted(size, dtype):
    base, swing = tame(size, size, dtype)
    return wave(base + 2 * torch.eye(size), swing)


@ROUTES
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_sylvester_and_lyapunov_match_scipy(dtype, method):
    A, B, C, Q = shifted(4, dtype), shifted(3, dtype), wave(*tame(4, 3, dtype)), wave(*tame(4, 4, dtype))
    end = torch.tensor(1.0, dtype=torch.float64)
    for problem, expected in [
        (tz.Sylvester(A, B, C), scipy.linalg.solve_sylvester(*(x(end).numpy() for x in (A, B, C)))),
        (tz.Lyapunov(A, Q), scipy.linalg.solve_continuous_lyapunov(A(end).numpy(), Q(end).numpy())),
    ]:
        sol = tz.solve(tz.ZNN(problem, 25.0), None, grid(1.0), method=method)
        assert gap(problem.solution(1.0), expected) < 1e-13
        assert gap(sol.y[-1], expected) < 1e-8
        assert gap(sol.residual, sol.residual[0] * torch.exp(-25 * sol.t)) < 1e-7


@pytest.mark.parametrize("size", [2, 3, 8])
def test_sylvester_with_defective_matrices(size):
    A, C = np.eye(size) + np.eye(size, k=1), np.random.default_rng(0).normal(size=(size, size))
    assert gap(tz.Sylvester(A, A.T, C).solution(0.0), scipy.linalg.solve_sylvester(A, A.T, C)) < 1e-11
    critical = [[0, 1], [-1, "-2*t"]]
    sol = tz.solve(tz.ZNN(tz.Lyapunov(critical, -np.eye(2)), 80.0), None, [0.5, 1.0, 1.5])
    assert gap(sol.y[1], scipy.linalg.solve_continuous_lyapunov([[0.0, 1], [-1, -2]], -np.eye(2))) < 1e-11


def test_sylvester_has_gradients_at_repeated_eigenvalues():
    inputs = [x.double().requires_grad_() for x in (torch.eye(2), torch.eye(3), torch.randn(2, 3))]
    assert torch.autograd.gradcheck(lambda *x: tz.Sylvester(*x).solution(0.0), inputs)


def test_a_singular_sylvester_equation_stops_at_its_time():
    with pytest.raises(tz.SolverError) as caught:
        tz.solve(tz.ZNN(tz.Sylvester([[1, 1], [0, 3]], [["-t"]], [[1], [1]])), None, [0.0, 0.9, 1.3])
    assert caught.value.time == pytest.approx(1.0)


@pytest.mark.parametrize(("m", "n", "rank"), [(4, 2, 2), (2, 4, 2), (3, 3, 3), (4, 3, 2), (3, 4, 1)])
def test_pseudoinverses_of_every_kind(m, n, rank):
    left, right = wave(*tame(m, rank, torch.complex128)), wave(*tame(rank, n, torch.complex128))
    problem = tz.Pseudoinverse(lambda t: left(t) @ right(t))
    expected = torch.linalg.pinv(problem.A(1.0), rtol=1e-10)
    sol = tz.solve(tz.ZNN(problem, 25.0), torch.ones(n, m).double(), grid(1.0))
    assert gap(sol.y[-1], expected) < 1e-7
    assert gap(problem.solution(1.0), expected) < 1e-12


def test_the_residual_sees_a_part_in_the_null_space():
    assert tz.Pseudoinverse([[1.0, 0], [0, 0]]).residual(0.0, [[1.0, 0], [3, 0]]).item() == pytest.approx(3)


def test_inverse_and_damped_least_squares():
    A, B = wave(*tame(2, 3)), wave(*tame(2, 2))
    problem = tz.DampedLeastSquares(A, B, damping=0.3)
    a, b = problem.A(3.0), problem.B(3.0)
    assert (
        gap(
            tz.solve(tz.ZNN(problem), None, [0, 3.0]).y[-1], (a.T @ a + 0.3 * torch.eye(3).double()).inverse() @ a.T @ b
        )
        < 1e-12
    )
    inverse = configured("inverse")
    assert gap(tz.solve(tz.ZNN(inverse), None, [0, 4.0]).y[-1], inverse.A(4.0).inverse()) < 1e-12


def slsqp(problem, t):
    H, p, A, b, C, d = (problem.signals[name](t).numpy() for name in "HpAbCd")
    constraints = [scipy.optimize.LinearConstraint(A, b, b), scipy.optimize.LinearConstraint(C, ub=d)]
    cost = lambda x: (x @ H @ x / 2 + p @ x, H @ x + p)  # noqa: E731
    return scipy.optimize.minimize(cost, 0 * p, jac=True, constraints=constraints, method="SLSQP", tol=1e-15).x


def test_a_quadratic_program_follows_its_changing_active_set():
    problem, t = configured("quadratic"), grid(7.0, 29)
    expected = np.stack([slsqp(problem, time) for time in t])
    sol = tz.solve(tz.ZNN(problem, 20.0), None, t)
    assert gap(problem.solution(t), expected) < 1e-7
    assert gap(sol.y[4:], expected[4:]) < 1e-6
    active = sol.states["inequality_multipliers"][4:] > 1e-6
    assert len(active.unique(dim=0)) > 3


def test_a_program_with_equalities_alone_takes_the_fast_route():
    problem = tz.QuadraticProgram(np.eye(2), ["t", 0], A=[[1, 1]], b=[2])
    sol = tz.solve(tz.ZNN(problem), [5.0, 5.0], [0, 4.0])
    assert sol.stats["method"] == "error coordinates"
    assert gap(sol.y[-1], [-1.0, 3.0]) < 1e-12
    assert gap(sol.states["equality_multipliers"][-1], [-3.0]) < 1e-12


def test_a_matrix_square_root_matches_scipy():
    root = shifted(3, torch.float64)
    S = lambda t: root(t) @ root(t).T  # noqa: E731
    sol = tz.solve(tz.ZNN(tz.Equation(lambda t, X: X @ X - S(t), shape=(3, 3))), None, grid(3.0))
    assert gap(sol.y[-1], scipy.linalg.sqrtm(S(sol.t[-1]).numpy())) < 1e-7
    assert gap(sol.residual, sol.residual[0] * torch.exp(-10 * sol.t)) < 1e-6


@pytest.mark.parametrize(
    "error",
    [
        lambda t, x: torch.stack([x[0] ** 2 - 2 - t.sin(), x[0] * x[1] - 1]),
        lambda t, x: [x[0] ** 2 - 2 - math.sin(t), x[0] * x[1] - 1],
        lambda t, x: x * x[0] - torch.tensor([2 + math.sin(t), 1.0]),
        lambda t, x: torch.tensor([x[0] ** 2 - 2 - t.sin(), x[0] * x[1] - 1]),
        lambda t, x: np.array([float(x[0]) ** 2 - 2 - np.sin(float(t)), float(x[0] * x[1]) - 1]),
        lambda t, x: x * x[0] - tz.as_signal(["2 + sin(t)", 1])(t),
        lambda t, x: x * x[0] - tz.as_signal(lambda t: [2 + math.sin(t), 1])(t),
        lambda t, x: torch.linalg.solve(torch.eye(2).to(x) / x[0], x) - torch.stack([2 + t.sin(), t**0]),
    ],
)
def test_an_error_function_however_it_is_written(error):
    t = grid(0.3, 4)
    sol = tz.solve(tz.ZNN(tz.Equation(error, (2,)), 2.0), [2.0, 1.0], t, rtol=1e-7)
    first = (2 + t.sin() + 2 * torch.exp(-2 * t)).sqrt()
    assert gap(sol.y, torch.stack([first, (1 + torch.exp(-2 * t)) / first], 1)) < 1e-7


def test_an_equation_stays_on_its_branch_and_takes_batches():
    starts, t = torch.tensor([[0.5], [6.5]], dtype=torch.float64), grid(10.0)
    model = tz.ZNN(tz.Equation(lambda t, y: torch.sin(y - t), 1), torch.tensor([[5.0], [9.0]]))
    sol = tz.solve(model, starts, t)
    assert gap(sol.y[-1, :, :, 0], [[10, 10 + 2 * math.pi]] * 2) < 1e-5
    assert gap(torchdiffeq.odeint(model, model.initial_state(starts, 0.0), t[:2]), sol.y[:2]) < 1e-5


def test_complex_overdetermined_and_underdetermined_equations():
    end = lambda error, shape, y0: tz.solve(tz.ZNN(tz.Equation(error, shape), 20.0), y0, [0, 1.0]).y[-1]  # noqa: E731
    assert (
        gap(end(lambda t, z: 2 * z + z.conj() - torch.exp(1j * t), 1, None), [math.cos(1) / 3 + 1j * math.sin(1)])
        < 1e-6
    )
    assert gap(end(lambda t, x: torch.cat([x - t, x**3 - t**3]), 1, [0.5]), [1.0]) < 1e-6
    assert gap(end(lambda t, x: x @ x - (1 + t) ** 2, 2, [3.0, 4.0]), [1.2, 1.6]) < 1e-6


def test_an_equation_that_loses_its_solution_stops():
    with pytest.raises(tz.SolverError) as caught:
        tz.solve(tz.ZNN(tz.Equation(lambda t, x: x**2 - (1 - t), 1)), [1.0], grid(2.0, 8))
    assert caught.value.time == pytest.approx(1.0, abs=1e-3)
    assert gap(caught.value.partial.y[:, 0], (1 - grid(2.0, 8)[:4]).sqrt()) < 1e-7


@pytest.mark.parametrize("method", ["auto", "dopri5", "radau"])
def test_gradients_reach_tensors_inside_an_equation(method):
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    y = tz.solve(tz.ZNN(tz.Equation(lambda t, x: x**2 - scale * (1 + t), 1), 3.0), [1.0], [0, 1.0], method=method).y
    expected = (2 - math.exp(-3)) / (2 * math.sqrt(4 - math.exp(-3)))
    assert torch.autograd.grad(y[-1, 0], scale)[0].item() == pytest.approx(expected, rel=1e-6)


def test_an_equation_in_float32_and_without_autograd():
    target = torch.tensor([[4.0, 1.0], [1.0, 3.0]])
    model = tz.ZNN(tz.Equation(lambda t, X: X @ X - target * (1 + t), (2, 2)), noise=torch.zeros(2, 2))
    with torch.inference_mode():
        sol = tz.solve(model, torch.eye(2), [0, 2.0])
    assert sol.y.dtype == torch.float32
    assert gap(sol.y[-1], scipy.linalg.sqrtm(3 * target.numpy())) < 1e-4


@pytest.mark.parametrize("name", ["glme2", "inverse", "pseudoinverse", "damped", "sylvester", "lyapunov", "quadratic"])
def test_gnn_descends_the_squared_error_of_every_problem(name):
    problem = configured(name)
    y, t = torch.randn(problem.state_shape, dtype=torch.float64, requires_grad=True), torch.tensor(0.7).double()
    value = {key: signal(t) for key, signal in problem.signals.items()}
    squared = {
        "glme2": lambda: (value["A"] @ y @ value["C"] - value["B"]).square().sum(),
        "pseudoinverse": lambda: (value["A"] @ y - torch.eye(3)).square().sum(),
        "damped": lambda: (value["A"] @ y - value["B"]).square().sum() + 0.01 * y.square().sum(),
    }.get(name, lambda: problem.residual(t, y) ** 2)()
    assert gap(tz.GNN(problem, 4.0)(t, y), -2 * torch.autograd.grad(squared, y)[0]) < 1e-9


def test_gnn_on_an_equation():
    sol = tz.solve(tz.GNN(tz.Equation(lambda t, x: 2 * x - t, 1), 5.0), [0.0], [0, 3.0])
    assert sol.y[-1].item() == pytest.approx(1.5 - 1 / 40)
    assert sol.residual[-1].item() == pytest.approx(1 / 20, rel=1e-5)


@pytest.mark.parametrize(
    "law", [{}, {"activation": tz.activations.SignBiPower()}, {"integral_gain": 9.0, "noise": "t"}]
)
def test_continuation_gives_the_integrated_trajectory(law):
    model, t = tz.ZNN(tz.Equation(lambda t, x: x**3 + x.flip(0) / 4 - 2 - t.sin(), 2), 3.0, **law), grid(3.0, 31)
    guided, plain = tz.solve(model, [1.0, 2.0], t), tz.solve(model, [1.0, 2.0], t, method="dopri5")
    assert guided.stats["method"] == "continuation"
    assert gap(guided.y, plain.y) < 3e-7


@pytest.mark.parametrize("distance", [1e-1, 1e-2, 3e-3])
@pytest.mark.parametrize("points", [2, 50])
def test_branches_that_nearly_touch_are_kept_apart(distance, points):
    problem, t = tz.Equation(lambda t, x: x**2 - (t - 1) ** 2 - distance**2, 2), grid(2.3, points)
    sol = tz.solve(tz.ZNN(problem), [math.hypot(1, distance)] * 2, t)
    assert gap(sol.y[:, 0], ((t - 1) ** 2 + distance**2).sqrt()) < 1e-5


@pytest.mark.parametrize(("cost", "size"), [(1, 1e-8), (1, 1e8), (1e-8, 1), (1e8, 1), (1e6, 1e-5)])
@pytest.mark.parametrize("constrained", [True, False])
def test_a_program_in_any_units(cost, size, constrained):
    limits = {"C": [[1, 0], [0, 1]], "d": [size, 1e20]} if constrained else {"A": [[1, 0]], "b": [size]}
    pull = [f"-{2 * cost * size}*cos(t)", f"-{2 * cost * size}*sin(t)"]
    problem, t = tz.QuadraticProgram(cost * np.eye(2), pull, **limits), grid(4.0)
    expected = torch.stack([(2 * t.cos()).clamp(max=1) if constrained else t**0, 2 * t.sin()], 1)
    sol = tz.solve(tz.ZNN(problem, 20.0), None, t)
    assert gap(problem.solution(t) / size, expected) < 1e-8
    assert gap(sol.y[6:] / size, expected[6:]) < 1e-8
    assert sol.stats["evaluations"] < 3000


def test_programs_without_a_minimum_are_refused():
    for problem in (
        tz.QuadraticProgram([[1, 0], [0, 0]], [1, 1]),
        tz.QuadraticProgram(np.eye(2), [1, 1], A=[[1, 0], [1, 0]], b=[0, 1]),
        tz.QuadraticProgram([["1.03 - t", 0], [0, 1]], [0, 1], C=[[1, 0], [-1, 0]], d=[1, 1]),
    ):
        with pytest.raises(tz.TorchZNNError, match="unbounded|infeasible|semidefinite"):
            tz.solve(tz.ZNN(problem), None, [0.0, 2.0])


def test_a_programs_own_solution_has_no_residual():
    problem = configured("quadratic")
    assert problem.residual(grid(3.0), problem.solution(grid(3.0))).max() < 1e-7


def test_an_equation_feels_the_jumps_of_signals_that_it_calls():
    pulse = tz.as_signal("step(t - 2.01)*step(2.02 - t)")
    sol = tz.solve(tz.ZNN(tz.Equation(lambda t, x: x - pulse(t), 1), 1.0), [0.0], [0.0, 5.0])
    assert sol.y[-1].item() == pytest.approx((1 - math.exp(-0.01)) * math.exp(-2.98), rel=1e-6)


@pytest.mark.parametrize(("name", "scale", "method"), [("GZNN", 1e8, "dopri5"), ("NZNNV2", 1e-8, "auto")])
def test_coefficients_in_any_units(name, scale, method):
    A, B = wave(*tame(3, 2)), wave(*tame(3, 2))
    problem = tz.MatrixEquation(lambda t: scale * A(t), B)
    sol = tz.solve(getattr(tz, name)(problem, 20.0), None, [0.0, 4.0], method=method)
    assert gap(sol.y[-1] * scale, problem.solution(4.0) * scale) < 1e-6


@pytest.mark.parametrize(
    "A",
    [[[0, 1], [-1e6, -2e3]], [[-1e-3, 1e4], [0, -1e-3]], scipy.linalg.companion(np.poly([-1.0] * 10))],
    ids=range(3),
)
def test_lyapunov_on_matrices_far_from_normal(A):
    A = torch.tensor(A, dtype=torch.float64)
    expected = scipy.linalg.solve_continuous_lyapunov(A.numpy(), -np.eye(len(A)))
    sol = tz.solve(tz.ZNN(tz.Lyapunov(A, -np.eye(len(A)))), None, [0, 5.0])
    assert gap(sol.y[-1], expected) < 1e-8 * np.abs(expected).max()


def test_sylvester_has_gradients_at_a_defective_matrix():
    inputs = [x.double().requires_grad_() for x in (torch.tensor([[1.0, 1], [0, 1]]), torch.eye(3), torch.randn(2, 3))]
    assert torch.autograd.gradcheck(lambda *x: tz.Sylvester(*x).solution(0.0), inputs, eps=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "error",
    [
        lambda t, x: torch.stack([1e8 * (x[0] - t), 1e-8 * (x[1] ** 3 - 8 * t**3)]),
        lambda t, x: np.array([[1.0, 0], [0, 0.5]]) @ x - t,
        lambda t, x: (torch.tensor([1, 0.5]) * x).sub_(t),
        lambda t, x: x.sub_(torch.stack([t, 2 * t])),
        lambda t, x: x - torch.tensor([1.0, 2.0]) * math.sqrt(t - 0.999) / math.sqrt(2.001) * 3,
    ],
    ids=["units", "numpy", "in place", "on the unknown", "near the end of its domain"],
)
def test_equations_as_people_write_them(error):
    assert gap(tz.solve(tz.ZNN(tz.Equation(error, 2)), [1.0, 1.0], [1.0, 3.0]).y[-1], [3.0, 6.0]) < 1e-6


def test_an_equation_of_many_unknowns():
    A, t = shifted(30, torch.float64), grid(0.5, 6)
    model = tz.ZNN(tz.Equation(lambda t, x: A(t) @ x - t.sin(), 30), torch.tensor([2.0, 5.0]))
    expected = tz.solve(tz.TZNN(tz.MatrixEquation(A, ["sin(t)"] * 30), model.gain), np.ones(30), t).y
    assert all(gap(tz.solve(model, None, t, method=method).y, expected) < 1e-7 for method in ("auto", "dopri5"))
