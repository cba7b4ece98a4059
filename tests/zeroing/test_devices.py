"""No tensor is made on a device of its own."""

import math

import numpy as np
import pytest
import torch

import torchznn as tz
from tests.zeroing.cases import configured, gap, grid, tame, wave

F = tz.activations
SAMPLES = grid(1.0), torch.rand(21, 2, 2, dtype=torch.float64) / 9 + torch.eye(2)
PARTS = tame(2, 2)
CASES = {
    "fast": lambda: (tz.NZNNV2(configured("glme2")), "auto"),
    "rank-deficient": lambda: (tz.DZNN(configured("glme4")), "auto"),
    "activation": lambda: (tz.NZNNV3(configured("glme1"), "5 + t", activation=F.SignBiPower()), "auto"),
    "settling": lambda: (tz.ZNN(configured("inverse"), 50.0, F.SignBiPower()), "dopri5"),
    "noise": lambda: (tz.ZNN(configured("sylvester"), integral_gain=1.0, noise=tz.RandomNoise((2, 2))), "auto"),
    "samples": lambda: (tz.GZNN(tz.MatrixEquation(tz.Sampled(*SAMPLES), wave(*PARTS))), "rk4"),
    "black box": lambda: (tz.ZNN(tz.Inverse(lambda t: [[2 + math.sin(t)]])), "dopri8"),
    "program": lambda: (tz.ZNN(configured("quadratic")), "auto"),
    "equation": lambda: (tz.ZNN(tz.Equation(lambda t, x: x**3 - 2 - t, 2)), "auto"),
    "NumPy equation": lambda: (tz.ZNN(tz.Equation(lambda t, x: np.asarray(x) ** 3 - 2 - math.sin(t), 2)), "auto"),
    "closed form": lambda: (tz.IMRNN(tz.Pseudoinverse([[1.0], [2.0]])), "auto"),
    "stiff": lambda: (tz.GNN(configured("damped"), 1e5), "radau"),
}


@pytest.mark.parametrize("case", CASES)
def test_no_stray_devices(case):
    t = grid(0.2, 3)
    model, method = CASES[case]()
    options = {"method": method, "rtol": 1e-5, "atol": 1e-7, "step_size": 0.02 if method == "rk4" else None}
    expected = tz.solve(model, None, t, **options)
    with torch.device("meta"):
        model, method = CASES[case]()
        sol = tz.solve(model, None, t, **options)
    assert torch.equal(sol.y, expected.y)


@pytest.mark.parametrize("case", CASES)
def test_an_accelerator_matches_the_cpu(case, accelerator):
    model, method = CASES[case]()
    expected = tz.solve(model, None, grid(0.2, 3), method=method)
    sol = tz.solve(model.to(accelerator), None, grid(0.2, 3), method=method)
    assert sol.y.device.type == accelerator
    assert gap(sol.y.cpu(), expected.y) < 1e-6


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda: tz.ZNN(configured("sylvester")), torch.float64),
        (lambda: tz.ZNN(tz.Lyapunov(lambda t: (3 + t) * torch.eye(17).to(t) + 0.1, torch.eye(17))), torch.float64),
        (lambda: tz.GZNN(configured("glme2")), torch.float32),
    ],
)
def test_nothing_is_factorised_one_matrix_at_a_time(build, dtype, accelerator, device_counts):
    model = build().to(dtype)
    expected = tz.solve(model, None, grid(1.0))
    with device_counts() as counts:
        sol = tz.solve(model.to(accelerator), None, grid(1.0))
    assert not any("eig" in name or "qr" in name for name in counts.operators)
    assert gap(sol.y.cpu(), expected.y) < 1e3 * torch.finfo(dtype).eps * expected.y.abs().max()


@pytest.mark.parametrize(
    "build",
    [
        lambda: tz.GZNN(configured("glme4")),
        lambda: tz.GNN(configured("glme1")),
        lambda: tz.ZNN(configured("inverse"), integral_gain=4.0, noise="sin(t)"),
        lambda: tz.ZNN(tz.Equation(lambda t, x: x**3 + x - t.sin(), 2)),
    ],
)
def test_the_work_is_little_and_does_not_grow_with_the_batch(build, accelerator, device_counts):
    model, found = build().to(accelerator), []
    start = torch.rand(2, *model.problem.shape, dtype=torch.float64)
    for copies in (1, 1, 100):
        starts = start.repeat(copies, *[1] * (start.ndim - 1)).to(accelerator)
        with device_counts() as counts:
            tz.solve(model, starts, grid(10.0, 101))
        found.append((counts.launches, counts.syncs, counts.uploads))
    assert found[1][0] < 3000
    assert all(many <= 1.05 * few for few, many in zip(found[1], found[2], strict=True))
