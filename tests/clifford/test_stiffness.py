"""Networks whose weights make them stiff, against SciPy's Radau and the method of steps."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from torch.testing import assert_close

import torchznn as tz

REAL = tz.Clifford(0, 0)
B, START = np.array([[0.5, 1], [-1, 0.3]]), np.array([0.4, 0.6])
TIMES = [0, 0.5, 1.0, 1.5, 2.0]


def by_steps(A, push):
    def rate(t, x, past):
        return -x + A @ np.tanh(x) + B @ np.tanh(past(t - 1)) + [push * np.sin(3 * t), 0]

    pieces = [lambda t: START]
    for k in range(2):
        options = {"args": (pieces[-1],), "rtol": 1e-8, "atol": 1e-10, "dense_output": True}
        pieces.append(solve_ivp(rate, (k, k + 1), pieces[-1](k), "Radau", **options).sol)
    return torch.tensor(np.array([pieces[int(np.ceil(t))](t) for t in TIMES]))


@pytest.mark.parametrize(
    ("A", "push"),
    [([[-1e7, 0.1], [1, -1]], 0.0), ([[-1e5, 0.1], [1, -1]], 5e4), ([[-1e5, 1e5], [2e5, -2e5]], 0.0)],
)
def test_stiff_weights_take_few_panels(A, push):
    net = tz.CliffordHopfield(REAL, 1.0, A, B, E=[f"{push} * sin(3 * t)", 0], delay=1.0)
    sol = tz.solve(net, START, TIMES)
    assert_close(sol.y, by_steps(np.array(A), push), rtol=2e-6, atol=2e-7)
    assert sol.stats["steps"] < 100


def test_a_batch_of_stiff_pairs_agrees_with_single_networks():
    net = tz.CliffordHopfield(REAL, 1.0, [[-1e6, 1e6], [1, -1]], B, delay=[[1, 0.5], [0.2, 0]])
    starts = torch.tensor([[0.1, 0.2], [-1, 0.5], [2, 0.0]], dtype=torch.float64)
    sol = tz.solve(tz.Synchronization(net), (START, starts), [0, 0.7])
    assert_close(sol.states["response"][:, 1], tz.solve(net, starts[1], [0, 0.7]).y, rtol=0, atol=1e-6)


def test_wide_panels_do_not_smother_a_mode_that_grows():
    net = tz.CliffordHopfield(REAL, 0.0, [[-1e6, 0, 0], [0, 40, 0], [0, 0, 0]], activation=lambda x: x)
    x = tz.solve(net, [1, 1e-35, 1], [0, 2.0]).y[-1]
    assert float(x[1]) == pytest.approx(1e-35 * np.exp(80), rel=1e-4)


def test_an_accelerator_agrees_with_the_cpu(accelerator):
    net, start = tz.CliffordHopfield(REAL, 1.0, [[-1e6, 0.1], [1, -1]], B, delay=1.0), torch.tensor(START)
    expected = tz.solve(net, start, [0, 0.5]).y
    assert_close(tz.solve(net.to(accelerator), start.to(accelerator), [0, 0.5]).y.cpu(), expected)
