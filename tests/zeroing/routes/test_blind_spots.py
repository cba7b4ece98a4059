"""What a run's own values do not show: a small entry's branch, the gradient at rest, and jumps that cancel."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
import torchdiffeq

import torchznn as tz
from tests.zeroing.cases import gap, grid

F64 = torch.float64


@pytest.mark.parametrize("size", [1e6, 1e9])
@pytest.mark.parametrize("moves", [False, True])
def test_a_small_entry_keeps_its_branch_beside_a_large_one(size, moves):
    def error(t, y):
        return torch.stack([y[0] - size * (t.cos() if moves else 1), torch.sin(y[1] - 5 * t)])

    sol = tz.solve(tz.ZNN(tz.Equation(error, (2,))), [size, 0.0], grid(30.0, 7))
    assert sol.stats["method"] == "continuation" and gap(sol.y[:, 1], 5 * sol.t) < 0.01


@pytest.mark.parametrize(
    ("offset", "dtype", "options"), [(1e6, F64, {}), (3e3, torch.float32, {}), (0.0, F64, {"rtol": 1e-3, "atol": 1e-4})]
)
def test_neither_an_offset_nor_a_loose_tolerance_changes_the_branch(offset, dtype, options):
    problem = tz.Equation(lambda t, y: torch.sin(y - offset - 5 * t), (1,))
    sol = tz.solve(tz.ZNN(problem), torch.full((1,), offset, dtype=dtype), grid(30.0, 7), **options)
    assert gap(sol.y[:, 0] - offset, 5 * sol.t) < 0.01


@pytest.mark.parametrize("A", [[[1.0]], [[1.0, 0.0]]])
def test_the_gradient_by_an_exact_start_under_a_law_that_swings(A):
    start, t = torch.zeros(len(A[0]), 1, dtype=F64, requires_grad=True), grid(2.0, 9)
    sol = tz.solve(tz.GZNN(tz.MatrixEquation(A, [[0.0]]), 1.0, integral_gain=3600.0), start, t)
    expected = sum(scipy.linalg.expm(np.array([[-1, -3600], [1, 0]]) * time)[0, 0] for time in t.tolist())
    assert abs(torch.autograd.grad(sol.y[:, 0].sum(), start)[0][0, 0] - expected) < 1e-5


def test_the_gradient_at_an_equilibrium_under_odeint():
    start, t = torch.zeros(1, dtype=F64, requires_grad=True), grid(10.0, 101)
    y = torchdiffeq.odeint(lambda t, y: -50 * y, start, t, method="collocation")
    assert abs(torch.autograd.grad(y.sum(), start)[0] - torch.exp(-50 * t).sum()) < 1e-5


def test_the_gradient_by_a_parameter_that_only_a_later_branch_of_python_reads():
    p = torch.tensor(1.0, dtype=F64, requires_grad=True)
    problem = tz.Equation(lambda t, y: y - (p * (t - 1) ** 4 if t > 1 else 0), (1,))
    sol = tz.solve(tz.ZNN(problem), [0.0], grid(3.0, 4))
    assert abs(torch.autograd.grad(sol.y.sum(), p)[0] - 17) < 1e-8


def test_opposite_jumps_of_two_coefficients():
    step = lambda t: (t > 1.234) * torch.ones(1, 1, dtype=F64)  # noqa: E731
    sol = tz.solve(tz.ZNN(tz.MatrixEquation(lambda t: 1 + step(t), lambda t: 2 - step(t)), 1.0), [[2.0]], grid(2.0, 21))
    assert abs(sol.y[-1, 0, 0] - 0.5 - 1.5 * math.exp(1.234 - 2)) < 1e-8


def test_one_output_time_under_a_nonlinear_law_with_noise():
    model = tz.ZNN(tz.Inverse([["2 + t"]]), 3.0, tz.activations.BipolarSigmoid(), noise="sin(t)")
    assert tz.solve(model, [[4.0]], [1.0]).y.tolist() == [[[4.0]]]


def test_the_closed_form_reports_progress():
    shares = []
    sol = tz.solve(tz.GNN(tz.Inverse([[2.0]])), None, grid(1.0), progress=shares.append)
    assert sol.stats["method"] == "closed form" and shares[-1] == 1


def test_a_spent_budget_is_named_as_it_was_given():
    with pytest.raises(tz.SolverError, match="budget of 3 steps"):
        tz.solve(tz.GZNN(tz.MatrixEquation([["cos(t)", "sin(t)"]], [1.0])), None, grid(30.0, 4), max_steps=3)


def test_a_member_with_a_pole_does_not_keep_the_others_creeping():
    zeros, row = torch.tensor([5.0, 0.77, 1.43], dtype=F64), torch.tensor([[1.0, 2.0]], dtype=F64)
    problem = tz.MatrixEquation(lambda t: (zeros - t)[:, None, None] * row, [[1.0]])
    sol = tz.solve(tz.GZNN(problem, 3.0), row.T, grid(2.0, 9), on_failure="mask")
    assert sol.failed.tolist() == [False, True, True] and sol.stats["steps"] + sol.stats["rejected"] < 1500
    assert gap(sol.errors["E"][:, 0], sol.errors["E"][0, 0] * torch.exp(-3 * sol.t)) < 1e-5


def test_a_network_with_an_activation_may_be_built_under_torch_func():
    def end(gain):
        model = tz.ZNN(tz.MatrixEquation([[1.0]], [[0.0]]), gain, tz.activations.Power(3))
        return tz.solve(model, [[1.0]], [0.0, 1.0]).y[-1, 0, 0]

    assert abs(torch.func.grad(end)(torch.tensor(4.0, dtype=F64)) + 1 / 27) < 1e-7
