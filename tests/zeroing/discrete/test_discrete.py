"""Discrete networks against plain NumPy loops, and their measured orders."""

import math

import numpy as np
import pytest
import torch

import torchznn as tz
from torchznn.zeroing.discrete import run

F64 = torch.float64
INVERSE = tz.Inverse([["2 + sin(t)", "cos(t)"], ["-cos(t)", "2 + sin(2*t)"]])
CUBIC = tz.Equation(lambda t, x: x**3 + x + 0.3 * x.flip(0) - torch.stack([t.sin(), 2 * t.cos()]), 2)
TABLE = {
    "euler": (1, 2),
    "taylor_zhang": (2, 1),
    "four_instant": (2, 1),
    "six_instant": (3, 0.667),
    "eight_instant": (4, 0.519),
}


def cubic_field(gain):
    def field(t, x):
        error = x**3 + x + 0.3 * x[::-1] - [math.sin(t), 2 * math.cos(t)]
        jacobian = np.diag(3 * x**2 + 1) + 0.3 * np.eye(2)[::-1]
        return np.linalg.solve(jacobian, -gain * error + [math.cos(t), -2 * math.sin(t)])

    return field


def loop(field, c, dt, start, steps):
    x = [np.array(start, dtype=float)]
    for k in range(steps):
        change = dt * field(k * dt, x[-1])
        earlier = sum(weight * state for weight, state in zip(c[1:], x[::-1], strict=False))
        x.append(x[-1] + change if len(x) < len(c) - 1 else (change - earlier) / c[0])
    return np.array(x)


@pytest.mark.parametrize("formula", TABLE)
def test_it_is_the_plain_loop(formula):
    net = tz.Discrete(tz.ZNN(CUBIC, 20.0), 0.01, formula)
    starts = [[2.0, -1], [0, 0]]
    sol = tz.solve(net, starts, 0.01 * np.arange(0, 401, 4))
    for member, start in enumerate(starts):
        assert (
            np.abs(sol.y[:, member].numpy() - loop(cubic_field(20), net.coefficients, 0.01, start, 400)[::4]).max()
            < 1e-12
        )


@pytest.mark.parametrize("formula", TABLE)
def test_the_order_is_measured_and_the_range_is_sharp(formula):
    def error(h, dt):
        net = tz.Discrete(tz.ZNN(INVERSE, h / dt), dt, formula)
        return tz.solve(net, INVERSE.solution(0.0), np.linspace(0, 8, 201)).residual[100:].max()

    net = tz.Discrete(tz.ZNN(INVERSE), 0.1, formula)
    order, limit = TABLE[formula]
    assert (net.order, *net.stable_range) == pytest.approx((order, 0, limit), abs=1e-3)
    assert math.log2(error(0.2, 0.01) / error(0.2, 0.005)) == pytest.approx(order + 1, abs=0.15)
    assert error(0.95 * limit, 0.005) < 1e-3 < 1 < error(1.05 * limit, 0.005)


MODELS = {
    "gnn": lambda: tz.GNN(INVERSE, 5.0, tz.activations.BipolarSigmoid(), noise="sin(t)"),
    "dznn": lambda: tz.DZNN(tz.MatrixEquation([["cos(t)", "sin(t)"]], [["t"]])),
    "complex": lambda: tz.ZNN(tz.MatrixEquation([["2 + exp(i*t)"]], [[1]]), law=tz.laws.Harmonic()),
    "gains": lambda: tz.ZNN(INVERSE, torch.tensor([5.0, 20.0])),
    "finite time": lambda: tz.ZNN(CUBIC, 10.0, tz.activations.SignPower(0.9)),
    "program": lambda: tz.ZNN(tz.QuadraticProgram(np.eye(2), ["sin(t)", 1], C=[[1, 1]], d=[-1.5])),
    "float32": lambda: tz.ZNN(INVERSE).float(),
}


@pytest.mark.parametrize("name", MODELS)
def test_windows_change_nothing_for_any_network(name, monkeypatch):
    net, t = tz.Discrete(MODELS[name](), 0.01, "four_instant"), [0.0, 0.5, 1.2]
    fast = tz.solve(net, None, t)
    monkeypatch.setattr(run, "_SMALL", 0)
    slow = tz.solve(net, None, t)
    assert (fast.y - slow.y).abs().max() < 1e4 * torch.finfo(fast.y.dtype).eps
    assert (slow.y[-1] - tz.solve(net.model, None, t).y[-1]).abs().max() < 0.02


def test_it_diverges_as_written():
    unstable = tz.Discrete(tz.ZNN(tz.MatrixEquation([[1.0]], [0.0]), 250.0), 0.01, "euler")
    assert tz.solve(unstable, [1.0], [0.0, 5.0]).y[-1].item() == pytest.approx(1.5**500, rel=1e-10)
    with pytest.warns(UserWarning, match="diverged"):
        assert not tz.solve(unstable, [1.0], [0.0, 1.0, 100.0]).y[-1].isfinite().any()


def test_a_formula_that_is_never_stable_says_so():
    central = tz.Discrete(tz.ZNN(INVERSE), 0.01, [0.5, 0, -0.5])
    assert (central.order, central.stable_range) == (2, (0, 0))
    assert "stable for no gain" in repr(central)


def test_gradients():
    gain = torch.tensor(5.0, dtype=F64, requires_grad=True)
    y = tz.solve(tz.Discrete(tz.ZNN(tz.MatrixEquation([[1.0]], [0.0]), gain), 0.01, "euler"), [1.0], [0.0, 0.5]).y
    assert torch.autograd.grad(y[-1, 0], gain)[0].item() == pytest.approx(-0.5 * 0.95**49)


def test_a_function_that_torch_cannot_see():
    problem = tz.Equation(lambda t, x: x**3 + x + 0.3 * x.flip(0) - torch.tensor([math.sin(t), 2 * math.cos(t)]), 2)
    y = tz.solve(tz.Discrete(tz.ZNN(problem), 0.01, "euler"), None, [0.0, 0.4]).y[-1]
    assert np.abs(y.numpy() - loop(cubic_field(10), [1, -1], 0.01, [1, 1], 40)[-1]).max() < 1e-9


@pytest.mark.parametrize("formula", ["euler", "taylor_zhang", "six_instant"])
@pytest.mark.parametrize("nonlinear", [False, True])
def test_step_keeps_the_order_on_samples(formula, nonlinear):
    def error(dt):
        stream = tz.Stream([2.0], "a")
        problem = tz.Equation(lambda t, x: x * x - stream(t), 1) if nonlinear else tz.MatrixEquation([[2.0]], [1.0])
        net, steps = tz.Discrete(tz.ZNN(problem, 0.24 / dt), dt, formula), round(2 / dt)
        for k in range(steps):
            sample = [2 + math.sin(k * dt)]
            y = net.step(sample) if nonlinear else net.step(A=[sample])
        return abs(y.item() - (2 + math.sin(2)) ** (0.5 if nonlinear else -1))

    assert math.log2(error(0.02) / error(0.01)) == pytest.approx(TABLE[formula][0] + 1, abs=0.3)


def test_step_is_causal_and_survives_a_bad_sample():
    t = np.linspace(0, 1, 11)
    recordings = [tz.Sampled(t, (2 + t**2 + later * (t > 0.55)).reshape(-1, 1, 1)) for later in (0, 5)]
    nets = [tz.Discrete(tz.ZNN(tz.Inverse(A), 3.0, integral_gain=1.0), 0.1) for A in recordings]
    for _ in range(6):
        with pytest.raises(tz.InputError, match="finite"):
            nets[0].step(A=[[math.nan]])
        first, second = (net.step() for net in nets)
        assert abs(first - second) < 1e-14
    assert abs(nets[0].step() - nets[1].step()) > 0.1
    assert nets[0].states["integral"].shape == (1, 1)
    nets[0].reset([[1.0]], t0=0.5)
    assert nets[0].step().item() == pytest.approx(1 - 0.3 * 1.25 / 2.25)


def streamed():
    stream = tz.Stream([1.0], "d")
    return tz.Discrete(tz.ZNN(tz.Equation(lambda t, x: x - stream(t), 1)), 0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tz.Discrete(tz.ZNN(INVERSE), 0.01, [1, -0.9]), "not consistent: its coefficients sum to 0.1"),
        (lambda: tz.Discrete(tz.ZNN(INVERSE), 0.01, [2, -3, 2, -1]), "not consistent.*Divide them by 2"),
        (lambda: tz.Discrete(tz.ZNN(INVERSE), 0.01, [-1, 1]), "in the order"),
        (lambda: tz.Discrete(tz.ZNN(INVERSE), 0.01, [0, 1, -1]), "first must not be zero"),
        (lambda: tz.Discrete(tz.ZNN(INVERSE), 0.01, "zhang"), "euler, taylor_zhang"),
        (lambda: tz.Discrete(INVERSE, 0.01), "takes a network"),
        (lambda: tz.Discrete(tz.ZNN(INVERSE), 0), "dt must be"),
        (lambda: tz.solve(tz.Discrete(tz.ZNN(INVERSE), 0.01), None, [0, 0.015]), "t = 0.015 is none"),
        (lambda: tz.solve(tz.Discrete(tz.ZNN(INVERSE), 1e-12), None, [0, 1]), "the limit"),
        (lambda: tz.solve(tz.Discrete(tz.ZNN(INVERSE), 0.1), None, [0, 1], method="rk4"), "its own method"),
        (lambda: tz.solve(streamed(), None, [0, 1]), "only Discrete.step"),
        (lambda: streamed().step(), "needs a sample of d"),
        (lambda: streamed().step([1, 2]), r"must have shape \(1,\)"),
        (lambda: streamed().step(e=[1]), r"one sample each of \['d'\]"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(tz.InputError, match=message):
        call()


def test_step_refuses_a_spline_inside_a_function():
    recorded = tz.Sampled([0, 1, 2], [[0.0], [1], [4]])
    with pytest.raises(tz.InputError, match="tz.Stream"):
        tz.Discrete(tz.ZNN(tz.Equation(lambda t, x: x - recorded(t), 1)), 0.1).step()
