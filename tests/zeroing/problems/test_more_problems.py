"""Named unknowns, inequalities, nonlinear programs and eigenproblems, against SciPy and closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import torchznn as tz

F64 = torch.float64
T = torch.linspace(0, 3, 7, dtype=F64)
A = tz.as_signal([["3 + sin(t)", 1, 0], ["cos(t)", 3, "t/4"], [0, "sin(2*t)", 2]])


def qr_problem(**arguments):
    def error(t, Q, R):
        return Q @ R - A(t), Q.T @ Q - torch.eye(3), R.tril(-1)

    return tz.Equation(error, unknowns={"Q": (3, 3), "R": (3, 3)}, **arguments)


def qr(t):
    Q, R = torch.linalg.qr(A(t))
    return Q * R.diagonal().sign(), R * R.diagonal().sign()[:, None]


def test_named_unknowns():
    problem = qr_problem(solution=qr)
    sol = tz.solve(tz.ZNN(problem), None, [0.0, 2.0])
    assert (sol.states["Q"][-1] - qr(2.0)[0]).abs().max() < 1e-6
    assert (sol.y[-1] - problem.solution(2.0)).abs().max() < 1e-6
    assert problem.residual(2.0, {name: state[-1] for name, state in sol.states.items()}) == sol.residual[-1]


def test_starts_by_name_broadcast_and_keep_their_precision():
    model = tz.ZNN(qr_problem(start={"R": 2 * np.eye(3)}), integral_gain=1.0)
    y, integral = model.initial_state({"Q": torch.eye(3).expand(5, 3, 3).double(), "integral": np.ones((3, 3, 3))})
    assert y.shape == (5, 18)
    assert integral.sum() == 5 * 27
    assert model.problem.split(y)[1]["R"][4].tolist() == (2 * np.eye(3)).tolist()
    scalars = tz.ZNN(tz.Equation(lambda t, a, b: (a - t, b - 1), unknowns={"a": (), "b": 2}))
    assert scalars.initial_state({"a": torch.zeros(())}).dtype == torch.float32
    assert scalars.initial_state((3, [4, 5])).tolist() == [3, 4, 5]


def test_named_unknowns_in_numpy():
    problem = tz.Equation(lambda t, x, y: (np.exp(x) - 2 - t, np.asarray(y) - x.sum()), unknowns={"x": 2, "y": ()})
    assert tz.solve(tz.ZNN(problem), None, [0.0, 2.0]).states["y"][-1].item() == pytest.approx(2 * math.log(4), 1e-6)


POLYGON = tz.Inequality(
    [[f"cos({k}*2*pi/5 + t)", f"sin({k}*2*pi/5 + t)"] for k in range(5)],
    [f"1 + 3*cos({k}*2*pi/5 + t - 2*t)" for k in range(5)],
)


def test_the_violation_decays_and_the_solution_is_the_least_feasible_point():
    starts = torch.tensor([[-4.0, 3], [3.0, 0.1]], dtype=F64)
    sol = tz.solve(tz.ZNN(POLYGON, 8.0), starts, T)
    rows, bounds = POLYGON.C(T), POLYGON.d(T)
    violation = (sol.y @ rows.mT - bounds[:, None]).clamp(min=0).norm(dim=-1)
    assert torch.allclose(sol.residual, violation)
    assert (violation <= 2 * violation[0] * torch.exp(-8 * T)[:, None] + 1e-9).all()
    feasible = {"type": "ineq", "fun": lambda x: bounds[-1].numpy() - rows[-1].numpy() @ x}
    expected = minimize(lambda x: x @ x, [0, 0], constraints=feasible, tol=1e-14).x
    assert np.abs(POLYGON.solution(3.0).numpy() - expected).max() < 1e-6
    assert np.abs(sol.y[-1].numpy() - expected).max() < 1e-6
    assert POLYGON.residual(0.0, starts[0]) == violation[0, 0]


@pytest.mark.parametrize("inside", [False, True])
def test_gnn_descends_the_violation_alone(inside):
    sol = tz.solve(tz.GNN(tz.Inequality([[2.0]], [2.0]), 1.0, inside=inside), [[3.0], [0.5]], [0.0, 0.5])
    assert sol.y[-1, :, 0].tolist() == pytest.approx([1 + 2 * math.exp(-2), 0.5])


@pytest.mark.parametrize("start", [[3.0, 4.0], [-3.0, 4.0]])
def test_an_inequality_as_an_error_function_says_why_not(start):
    rows, bounds = (
        tz.as_signal([["sin(3*t)", "cos(3*t)"], ["-cos(3*t)", "sin(3*t)"]]),
        tz.as_signal(["cos(3*t) + 1", "sin(3*t) + 1"]),
    )
    with pytest.raises(tz.SolverError, match="changes rank"):
        tz.solve(tz.ZNN(tz.Equation(lambda t, x: torch.relu(rows(t) @ x - bounds(t)), 2)), start, [0.0, 10.0])


def program(start=None):
    return tz.Minimize(
        lambda t, x: (x[0] - 2 * math.sin(1) * torch.sin(t)) ** 2 + x[1].exp() + (x[2] - 1) ** 4 + x[2] ** 2,
        3,
        equalities=lambda t, x: x[0] + x[1] + x[2] - torch.cos(t),
        inequalities=lambda t, x: (x[0] ** 2 + x[1] ** 2 - 4, -x[2]),
        start=start,
    )


def by_scipy(problem, t):
    def call(function, sign=1):
        return lambda x: sign * np.array(function(t, torch.from_numpy(x)))

    constraints = [
        {"type": "eq", "fun": call(problem.equalities)},
        {"type": "ineq", "fun": call(problem.inequalities, -1)},
    ]
    return minimize(call(problem.cost), np.zeros(3), constraints=constraints, tol=1e-15).x


def test_a_program_whose_active_set_changes():
    problem = program([0.0, 0, 1])
    expected = np.array([by_scipy(problem, t) for t in T])
    assert np.abs(problem.solution(T).numpy() - expected).max() < 1e-5
    sol = tz.solve(tz.ZNN(problem), None, T)
    assert np.abs(sol.y.numpy() - expected)[3:].max() < 1e-5
    assert set((sol.states["inequality_multipliers"][2:] > 1e-3).flatten().tolist()) == {False, True}
    assert sol.residual[-1] < 1e-7
    assert problem.residual(3.0, sol.y[-1]) < 1e-6


def test_a_maximum_is_no_solution():
    problem = tz.Minimize(lambda t, x: torch.cos(x - t).sum(), 1, start=[0.0])
    sol = tz.solve(tz.ZNN(problem), [[0.3], [2.9]], [0.0, 3.0])
    assert sol.residual[-1].tolist() == pytest.approx([1, 0], abs=1e-7)
    assert torch.cos(problem.solution(0.0)).item() == pytest.approx(-1)
    assert torch.cos(tz.solve(tz.GNN(problem, 100.0), [0.3], [0.0, 1.0]).y[-1] - 1).item() == pytest.approx(-1, 1e-3)


def test_curvature_counts_only_along_the_constraints():
    saddle = tz.Minimize(lambda t, x: x[0] ** 2 - x[1] ** 2, 2, inequalities=lambda t, x: (x[1] - 1, -x[1] - 1))
    assert saddle.solution(0.0).tolist() == pytest.approx([0, 1], abs=1e-9)
    assert saddle.residual(0.0, [0.0, 1.0]) < 1e-9


def test_the_gradient_of_a_minimum_and_a_matrix_unknown():
    weight = torch.tensor(2.0, dtype=F64, requires_grad=True)
    problem = tz.Minimize(lambda t, X: (X.exp() - weight * X).sum(), (2, 2))
    X = problem.solution(0.0)
    assert X.shape == tz.solve(tz.ZNN(problem), np.zeros((2, 2)), [0.0, 0.1]).y.shape[1:] == (2, 2)
    assert torch.autograd.grad(X.sum(), weight)[0].item() == pytest.approx(4 / 2)


def test_unknowns_reach_the_arguments_of_their_names_and_errors_may_be_a_list():
    problem = tz.Equation(lambda t, a, b: [a - 1, b - 2], unknowns={"b": 2, "a": 1})
    states = tz.solve(tz.ZNN(problem), None, [0.0, 3.0]).states
    assert states["a"][-1].tolist() == pytest.approx([1])
    assert states["b"][-1].tolist() == pytest.approx([2, 2])


def curves(t):
    return torch.stack([t - 1, 1 - t, 0.5 + torch.sin(t)], -1)


def crossing(skew=0.0, phase=0.0):
    """Matrices with the eigenvalues `curves`, which cross at t = 1 and elsewhere."""
    turn = torch.tensor([[0, 0.5, 0.2], [-0.5, 0, 0.7], [-0.2, -0.7, 0]], dtype=F64)
    turn = turn + 1j * phase * torch.ones(3, 3) if phase else turn

    def matrix(t):
        V = torch.linalg.matrix_exp(t * turn) @ (torch.eye(3) + skew * torch.ones(3, 3).triu(1)).to(turn)
        return V * curves(t) @ torch.linalg.inv(V)

    return tz.Eigen(matrix)


@pytest.mark.parametrize("kind", [{}, {"skew": 0.3}, {"phase": 0.3}])
def test_eigenvalues_keep_their_curves_through_crossings(kind):
    problem, expected = crossing(**kind), curves(T[:5])[:, [0, 2, 1]]
    sol = tz.solve(tz.ZNN(problem), None, T[:5])
    assert (sol.y - expected).abs().max() < 1e-6
    assert (problem.solution(T[:5]) - expected).abs().max() < 1e-7
    assert (problem.solution([0.0, 2.0])[-1] - expected[-1]).abs().max() < 1e-9
    assert (sol.states["vectors"][-1] - problem.vectors(T[:5])[-1]).abs().max() < 1e-3
    assert sol.residual[-1] < 1e-7


def test_an_avoided_crossing_is_not_one():
    problem = tz.Eigen([["t - 1", 1e-3], [1e-3, "1 - t"]])
    assert problem.solution([0.0, 2.3])[-1].tolist() == pytest.approx([-1.3, 1.3], abs=1e-5)
    assert tz.solve(tz.ZNN(problem), None, [0.0, 2.3]).y[-1].tolist() == pytest.approx([-1.3, 1.3], abs=1e-5)


def test_a_start_at_a_crossing_and_lasting_repeats():
    meeting = tz.solve(tz.ZNN(tz.Eigen([[1, "t"], ["t", 1]])), None, [0.0, 1.0])
    assert meeting.y[-1].tolist() == pytest.approx([0, 2], abs=1e-7)
    repeated = tz.Eigen([["1 + cos(t)^2", "cos(t)*sin(t)", 0], ["cos(t)*sin(t)", "1 + sin(t)^2", 0], [0, 0, 1]])
    assert tz.solve(tz.ZNN(repeated), None, [0.0, 2.0]).residual[-1] < 1e-7
    assert (repeated.solution(T) - torch.tensor([1, 1, 2])).abs().max() < 1e-9


def test_eigenpairs_from_other_starts():
    problem = tz.Eigen([["2 + sin(t)", 0.5], [0.5, "-cos(t)"]])
    starts = torch.tensor([[[1.0, 0], [0, 1]], [[1, 0.9], [0, 0.1]]], dtype=F64)
    sol = tz.solve(tz.ZNN(problem, 5.0), {"vectors": starts}, T)
    assert torch.allclose(sol.errors["E"], sol.errors["E"][0] * torch.exp(-5 * T)[:, None], atol=1e-7)
    assert (sol.y[-1, 0] - problem.solution(3.0).flip(0)).abs().max() < 1e-5
    # Both columns of the second start find one pair, which is no decomposition.
    assert sol.residual[-1].tolist() == pytest.approx([0, 1], abs=1e-5)
    assert tz.solve(tz.GNN(problem, 300.0), None, [0.0, 0.3]).residual[-1] < 1e-2


def test_a_pair_found_twice_shows_in_the_residual_of_any_matrix():
    problem = tz.Eigen([[1, 1, 0], [0, 2, 1], [0, 0, 3]])
    exact = problem.vectors(0.0)
    # The last has the right trace.
    starts = torch.stack([exact, exact[:, [0, 0, 2]], exact[:, [1, 1, 1]]])
    residual = tz.solve(tz.ZNN(problem), {"vectors": starts}, [0.0, 0.1]).residual[-1]
    assert residual[0] < 1e-9 < 0.4 < residual[1:].min()


def test_a_heavy_row_does_not_merge_the_small_eigenvalues():
    problem = tz.Eigen([[1e7, 1, 0], [1, "2 + sin(t)", "cos(t)"], [0, "cos(t)", "-sin(t)"]])
    sol = tz.solve(tz.ZNN(problem), None, T[:4])
    assert np.abs(sol.y.numpy() - np.linalg.eigvalsh(problem.A(T[:4]).numpy()))[:, :2].max() < 1e-6


@pytest.mark.parametrize("kind", ["equalities", "inequalities"])
def test_a_linear_cost_needs_no_multipliers_from_the_user(kind):
    direction = tz.as_signal(["cos(t/2)", "sin(t/2)"])
    problem = tz.Minimize(lambda t, x: direction(t) @ x, 2, start=[-0.9, 0.1], **{kind: lambda t, x: x @ x - 1})
    model = tz.ZNN(problem, 20.0)
    assert torch.allclose(tz.solve(model, None, [0.0, 1.0]).y[-1], -direction(1.0), atol=1e-6)
    assert model.initial_state([[-1.0, 0], [-0.5, 0]])[:, 2].tolist() == pytest.approx([0.5, 1])


def test_complex_eigenvalues_of_a_real_matrix_and_a_batch():
    spin = [[0, "1 + t"], [-1, 0]]
    assert tz.solve(tz.ZNN(tz.Eigen(spin, complex=True)), None, [0.0, 3.0]).y[-1].tolist() == pytest.approx([-2j, 2j])
    batch = tz.Eigen([[["t", 0], [0, 1]], [["-t", 0], [0, 1]]])
    assert batch.solution([0.0, 2.0])[-1].tolist() == [[2, 1], [-2, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tz.Equation(lambda t, x: x), "either the shape"),
        (lambda: tz.Equation(lambda t, x: x, unknowns=["x"]), "each name a shape"),
        (lambda: tz.Equation(lambda t, x: x, unknowns={"x": 2, "y": 2}), "fails for a time"),
        (lambda: qr_problem(start={"S": 1}), r"names \['S'\]"),
        (lambda: tz.ZNN(qr_problem()).initial_state({"Q": np.eye(2)}), r"y0\['Q'\] must have shape \(3, 3\)"),
        (lambda: tz.ZNN(tz.Equation(lambda t, z1: z1, unknowns={"z1": 1}), law=tz.laws.Harmonic()), "names both"),
        (lambda: tz.Inequality(np.eye(2), [1, 2, 3]), "an entry for each of its rows"),
        (lambda: tz.Minimize(lambda t, x: x**2, 2), "one number; it returns 2"),
        (lambda: tz.Minimize(lambda t, x: np.sum(np.cosh(x.numpy())), 2), "torch|fails"),
        (lambda: tz.Minimize(lambda t, x: x.sum(), 2, equalities=[1]), "equalities as a function"),
        (lambda: tz.Eigen(np.ones((2, 3))), "square"),
        (lambda: tz.Eigen([[0, 1], [-1, 0]]).solution(0.0), "complex=True"),
        (lambda: tz.ZNN(tz.Eigen(np.eye(2))).initial_state(np.eye(2)), '"values" and "vectors"'),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(tz.InputError, match=message):
        call()


def test_problems_without_a_solution_say_so():
    with pytest.raises(tz.SolverError, match="infeasible"):
        tz.Inequality([[1.0], [-1.0]], [0, -1]).solution(0.0)
    with pytest.raises(tz.SolverError, match="No minimum was found"):
        tz.Minimize(lambda t, x: -(x**2).sum(), 1).solution(0.0)


def test_eigenvalues_that_turn_complex_are_refused():
    problem = tz.Eigen([[0, 1], ["1 - 2*step(t - 0.25)", 0]])
    with pytest.raises(tz.InputError, match="complex=True"):
        tz.solve(tz.GNN(problem, 1.0), None, [0.0, 0.2, 0.4])
