"""The pseudoinverse networks' rates, and gains that need the stiff method."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import torchznn as tz
from tests.zeroing.cases import configured, gap, grid, tame, wave

A = torch.tensor([[1.5, 0.3], [-0.2, 0.7], [0.4, 0.1]], dtype=torch.float64)
LEAST, MOST = torch.linalg.eigvalsh(A.T @ A).tolist()


@pytest.mark.parametrize("method", ["auto", "dopri5"])
@pytest.mark.parametrize("matrix", [A, A.T], ids=["left", "right"])
@pytest.mark.parametrize(
    ("build", "rate"),
    [
        (tz.GNN, LEAST),
        (tz.ZNN, 1.0),
        (tz.NNN, LEAST**2 + 1),
        (lambda problem, gain: tz.IMRNN(problem, gain, regularization=2.0, power=3), (LEAST**2 + 2) ** 3),
    ],
)
def test_decay_rates_match_the_table(build, rate, matrix, method):
    t = torch.tensor([0, 3, 5], dtype=torch.float64) / (2 * rate)
    sol = tz.solve(build(tz.Pseudoinverse(matrix), 2.0), torch.zeros(matrix.T.shape).double(), t, method=method)
    far = torch.linalg.matrix_norm(sol.y - torch.linalg.pinv(matrix))
    assert float((far[1] / far[2]).log() / (t[2] - t[1])) == pytest.approx(2 * rate, rel=0.01)


@pytest.mark.parametrize("name", ["GNN", "NNN"])
def test_the_closed_form_is_the_networks_trajectory(name):
    deficient = tz.MatrixEquation(torch.ones(3, 2, dtype=torch.complex128), A * 1j, [[1, 0], [2, 1], [0, 1]])
    problem = deficient if name == "GNN" else tz.Pseudoinverse(A * (1 + 1j) / 2)
    model, y0 = getattr(tz, name)(problem, [0.3, 1.0]), torch.randn(problem.shape).double()
    closed = tz.solve(model, y0, grid(1.0))
    assert closed.stats["method"] == "closed form"
    assert gap(closed.y, tz.solve(model, y0, grid(1.0), method="dopri5").y) < 1e-7


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize("activation", [None, tz.activations.PowerSigmoid(), tz.activations.SignBiPower()], ids=str)
def test_imrnn_at_a_fastest_rate_of_1e8(activation, moving):
    problem = tz.Pseudoinverse(wave(A, tame(3, 2)[1] * 0.5) if moving else A)
    model = tz.IMRNN(problem, 1e8 / (MOST**2 + 2) ** 3, 2.0, 3, activation=activation)
    sol = tz.solve(model, None, grid(10.0, 101))
    assert sol.stats["evaluations"] < 12_000
    assert gap(sol.y[1:], torch.linalg.pinv(problem.A(sol.t[1:]))) < (2e-6 if moving else 1e-8)


@pytest.mark.parametrize("method", ["collocation", "radau"])
def test_a_stiff_nonlinear_transient_matches_scipy(method):
    gram, F = (A.T @ A).numpy(), lambda e: e + e**3
    boost = np.linalg.solve(gram, np.linalg.matrix_power(gram @ gram + 2 * np.eye(2), 4))
    t = torch.tensor([0, 1e-4, 1e-2, 0.1, 20.0], dtype=torch.float64)
    rate = lambda t, x: (-boost @ F(gram @ x.reshape(2, 3) - A.T.numpy())).ravel()  # noqa: E731
    expected = solve_ivp(rate, (0, 20), np.ones(6), "LSODA", t.numpy(), rtol=1e-11, atol=1e-13).y.T
    sol = tz.solve(tz.IMRNN(tz.Pseudoinverse(A), 1.0, 2.0, 4, activation=F), np.ones((2, 3)), t, method=method)
    assert gap(sol.y.flatten(1), expected) < 1e-7


@pytest.mark.parametrize("size", [(3, 2, 2, 3), (14, 12, 9, 10)], ids=["dense", "structured"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("method", ["collocation", "radau"])
def test_gnn_at_gain_1e6_lags_by_the_predicted_amount(size, dtype, method):
    m, n, k, h = size
    problem = tz.MatrixEquation(*(wave(*tame(*shape, dtype)) for shape in ((m, n), (m, h), (k, h))))
    sol = tz.solve(tz.GNN(problem, 1e6), None, grid(4.0, 41), method=method)
    t = sol.t[1:]
    a, c, speed = problem.A(t), problem.C(t), (problem.solution(t + 1e-5) - problem.solution(t - 1e-5)) / 2e-5
    assert sol.stats["evaluations"] < 12_000
    assert gap(sol.y[1:], problem.solution(t) - (a.mH @ a).inverse() @ speed @ (c @ c.mH).inverse() / 1e6) < 3e-8


@pytest.mark.parametrize(("name", "example"), [("GZNN", "glme5"), ("DZNN", "glme4")])
@pytest.mark.parametrize("method", ["collocation", "radau"])
def test_high_gains_on_problems_that_must_be_integrated(name, example, method):
    problem = configured(example)
    sol = tz.solve(getattr(tz, name)(problem, 1e5), None, grid(2.0), method=method)
    assert gap(sol.y[1:], problem.solution(sol.t[1:])) < 1e-6


def test_gnn_on_a_large_sylvester_equation_needs_no_dense_jacobian():
    (base, swing), C = tame(36, 36), torch.randn(36, 36, dtype=torch.float64)
    A = wave(base + 3 * torch.eye(36), swing)
    problem = tz.Sylvester(A, lambda t: A(t).T + torch.eye(36), C)
    sol = tz.solve(tz.GNN(problem, 1e6), None, [0.0, 1.0], rtol=1e-6, atol=1e-8)
    assert sol.stats["method"] == "radau"
    assert gap(sol.y[-1], problem.solution(1.0)) < 1e-7
