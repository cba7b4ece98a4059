"""The baselines against their papers' equations under SciPy."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import torchznn as tz

T = np.linspace(0, 1, 5)
TANH = tz.activations.BipolarSigmoid(2.0)
SQUARE = tz.as_signal([["2 + sin(t)", "cos(t)"], ["-cos(t)", 2]])
WIDE = tz.as_signal([["cos(t)", "sin(t)", 1], [0, "2 + sin(t)", "cos(t)"]])
TALL = tz.as_signal([["cos(t)", 1], [0, "2 + sin(t)"], [1, "t"]])


def agrees(model, field, start, tolerance=1e-6):
    start = np.array(start, dtype=float)
    found = solve_ivp(
        lambda t, y: field(t, y.reshape(start.shape)).ravel(),
        T[[0, -1]],
        start.ravel(),
        "LSODA",
        T,
        rtol=1e-11,
        atol=1e-11,
    )
    y = tz.solve(model, start, T).y.reshape(len(T), -1).numpy()
    assert np.abs(y - found.y.T[:, : y.shape[1]]).max() < tolerance


def test_gnn_with_its_activation_inside():
    A, b = (lambda t: TALL(t).numpy()), np.array([1.0, 2, 3])
    model = tz.GNN(tz.MatrixEquation(TALL, b), 3.0, TANH, inside=True, noise=[0.1, 0, 0.2])
    agrees(model, lambda t, x: A(t).T @ (-3 * np.tanh(A(t) @ x - b) + [0.1, 0, 0.2]), [2, -1])


@pytest.mark.parametrize(
    ("problem", "field"),
    [
        (tz.Pseudoinverse(WIDE), lambda t, X: np.tanh(X @ WIDE(t).numpy() - np.eye(3)) @ WIDE(t).numpy().T),
        (
            tz.Lyapunov(np.diag([1.0, 2]), np.eye(2)),
            lambda t, X: [[2, 3], [3, 4]] * np.tanh([[2, 3], [3, 4]] * X - np.eye(2)),
        ),
        (tz.Equation(lambda t, x: x**2 - t, (2, 2)), lambda t, X: 2 * X * np.tanh(X**2 - t)),
    ],
)
def test_the_activation_inside_on_other_problems(problem, field):
    agrees(tz.GNN(problem, 2.0, TANH, inside=True), lambda t, X: -2 * field(t, X), np.ones(problem.shape))


@pytest.mark.parametrize(("activation", "F"), [(None, lambda e: e), (TANH, np.tanh)])
def test_the_znn_on_the_equations_of_a_wide_matrix(activation, F):
    def field(t, x):
        A, dA = WIDE(t).numpy(), WIDE.derivative(t).numpy()
        return np.linalg.pinv(A) @ (-4 * F(A @ x - [np.sin(t), 1]) - dA @ x + [np.cos(t), 0] + np.array([0.5, t]))

    agrees(tz.TZNN(tz.MatrixEquation(WIDE, ["sin(t)", 1]), 4.0, activation, noise=[0.5, "t"]), field, [1, 2, 3])


def test_getz_marsden():
    def field(t, X):
        return -5 * X @ (SQUARE(t).numpy() @ X - np.eye(2)) - X @ SQUARE.derivative(t).numpy() @ X

    agrees(tz.GetzMarsden(tz.Inverse(SQUARE), 5.0), field, 0.2 * np.eye(2))


def test_the_primal_dual_network():
    H, A, C, d = np.array([[2.0, 0.5], [0.5, 1]]), np.array([[1.0, 1]]), np.array([[1.0, 0], [1, 0]]), [0.2, 0.2]
    M = np.block([[H, A.T, C.T], [-np.r_[A, C], np.zeros((3, 3))]])

    def field(t, y):
        return 20 * (np.eye(5) + M.T) @ (np.maximum(y - M @ y - [-3, np.sin(t), 1, *d], [-np.inf] * 3 + [0] * 2) - y)

    program = tz.QuadraticProgram(H, [-3, "sin(t)"], A, [1], C, d)
    agrees(tz.PDNN(program, 20.0), field, np.zeros(5))
    sol = tz.solve(tz.PDNN(program, 1e4), None, [0.0, 1.0])
    assert (sol.y[-1] - program.solution(1.0)).abs().max() < 1e-3


def test_the_primal_dual_network_with_an_infinite_bound():
    program = tz.QuadraticProgram(np.eye(2), [-2, -1], C=np.eye(2), d=[1, np.inf])
    assert torch.allclose(tz.solve(tz.PDNN(program, 100.0), None, [0.0, 1.0]).y[-1], torch.ones(2).double())
