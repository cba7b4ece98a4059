"""The method "collocation" on plain fields, and the solvers beneath it."""

import math

import numpy as np
import pytest
import torch
import torchdiffeq
from scipy.integrate import solve_ivp

import torchznn as tz
from torchznn.core.ode.collocation.accuracy import Tolerance
from torchznn.core.ode.collocation.affine import LinearMap, Term, solve_affine
from torchznn.core.ode.collocation.basis import radau_basis
from torchznn.core.ode.collocation.iteration import first_guess
from torchznn.core.ode.collocation.panels import Panels, Piecewise
from torchznn.core.ode.collocation.structured import ModalSolver, ProjectedSolver

F64 = torch.float64
CPU = torch.device("cpu")
T = torch.linspace(0, 6, 25, dtype=F64)


def van_der_pol(t, y):
    return torch.stack([y[1], 3 * (1 - y[0] ** 2) * y[1] - y[0] + torch.sin(t)])


def by_numpy(t, y):
    x, v = y.tolist()
    return y.new_tensor([v, 3 * (1 - x * x) * v - x + math.sin(t)])


@pytest.mark.parametrize("field", [van_der_pol, by_numpy])
def test_odeint_matches_scipy(field):
    y = torchdiffeq.odeint(field, torch.tensor([2.0, 0], dtype=F64), T, method="collocation")
    flat = lambda t, y: by_numpy(t, torch.from_numpy(y)).numpy()  # noqa: E731
    expected = solve_ivp(flat, (0, 6), [2.0, 0], "DOP853", T.numpy(), rtol=1e-12, atol=1e-12).y.T
    assert np.abs(y.numpy() - expected).max() < 1e-6


def test_odeint_backwards_with_a_tuple_and_a_jump():
    start = torch.ones(2, dtype=F64), torch.zeros(1, dtype=F64)
    y, z = torchdiffeq.odeint(lambda t, s: (-s[0], s[0][:1]), start, T[:5].flip(0), method="collocation")
    assert abs(y[-1, 0] - math.e) < 1e-7 and abs(z[-1, 0] - (1 - math.e)) < 1e-7
    step = lambda t, y: (t > 1.1) + 0 * y  # noqa: E731
    y = torchdiffeq.odeint(step, start[1], T, method="collocation", options={"jump_t": [1.1]})
    assert abs(y[-1, 0] - 4.9) < 1e-12


def test_a_stiff_complex_field_and_its_gradient():
    rate = torch.tensor(1e6, dtype=F64, requires_grad=True)
    sol = tz.solve(lambda t, y: -rate * (y - torch.exp(1j * t)), [0j], T, method="collocation")
    exact = rate / (rate + 1j) * (torch.exp(1j * T) - torch.exp(-rate * T))
    assert (sol.y[:, 0] - exact).abs().max() < 1e-8 and sol.stats["steps"] < 80
    ours, theirs = (torch.autograd.grad(y.imag.sum(), rate)[0] for y in (sol.y, exact))
    assert abs(ours / theirs - 1) < 1e-5


def test_a_pole_is_reported_with_the_states_before_it():
    with pytest.raises(tz.SolverError, match="pole") as caught:
        tz.solve(lambda t, y: y * y, [1 / 1.1], T, method="collocation")
    assert abs(caught.value.time - 1.1) < 1e-5
    assert torch.allclose(caught.value.partial.y[:, 0], 1 / (1.1 - T[:5]), rtol=1e-6)


def test_refusals():
    with pytest.raises(tz.SolverError, match="budget"):
        tz.solve(lambda t, y: torch.cos(1e4 * t) + 0 * y, [0.0], T, method="collocation", max_steps=50)
    with pytest.raises(tz.InputError, match="at most 256"):
        tz.solve(lambda t, y: -y, torch.ones(300), T, method="collocation")
    with pytest.raises(tz.InputError, match="options"):
        torchdiffeq.odeint(van_der_pol, torch.ones(2), T.float(), method="collocation", options={"degree": 3})


def test_a_piecewise_polynomial_at_uneven_times():
    panels = Panels(np.array([0, 0.1, 0.2, 1, 3.0]), radau_basis(5, F64, CPU))
    nodes = torch.from_numpy(panels.edges[:-1, None]) + panels.widths[:, None] * panels.basis.points
    function = Piecewise(panels, torch.stack([nodes**5, 1 - nodes], -1))
    times = np.sort(np.concatenate([[0, 0.1, 3], np.random.default_rng(0).uniform(1, 3, 40)]))
    assert np.allclose(function(times), np.stack([times**5, 1 - times], -1))
    assert np.allclose(function.pick(np.array([2.0, 0.15]), np.array([0, 1])), [32, 0.85])


@pytest.mark.parametrize("dtype", [F64, torch.complex128])
@pytest.mark.parametrize("structure", ["projectors", "modes"])
def test_iterating_gives_the_direct_solution_and_its_gradient(structure, dtype):
    panels = Panels(np.linspace(0, 2, 5), radau_basis(7, F64, CPU))
    t = panels.by_panel(torch.from_numpy(panels.times))[..., None, None]

    def turning(size, values):
        spin = torch.randn(size, size, dtype=dtype) / 5
        vectors = torch.linalg.matrix_exp(t * (spin - spin.mH))
        return vectors, vectors * torch.tensor(values) @ vectors.mH

    weights = ([1.0, 1, 0, 0], [1.0, 1, 0]) if structure == "projectors" else ([1.0, 1.5, 2, 3], [1.0, 1.2, 2])
    (U, P), (V, Q) = turning(4, weights[0]), turning(3, weights[1])
    start = torch.randn(4, 3, dtype=dtype, requires_grad=True)
    forcing = (P @ torch.randn(4, 3, dtype=dtype) @ Q * t.cos()).requires_grad_()
    rough = ProjectedSolver(panels, -50 + 0 * t, P, Q, start)
    if structure == "modes":
        rates = -50 * torch.outer(*map(torch.tensor, weights)).double().expand(4, -1, -1)
        rough = ModalSolver(panels, rates, U[:, 3], V[:, 3])
    arguments = panels, LinearMap([Term(-50 * P, Q)]), forcing, start, Tolerance(1e-10, 1e-10, 0)
    direct = solve_affine(*arguments)
    iterated = solve_affine(*arguments, (rough, first_guess(panels, start.detach(), None)))
    assert iterated.solved == 4 and (iterated.values - direct.values).abs().max() < 1e-8
    gradients = [torch.autograd.grad(x.values.abs().square().sum(), [start, forcing]) for x in (direct, iterated)]
    assert all(torch.allclose(a, b, atol=1e-7) for a, b in zip(*gradients, strict=True))
