"""Delays for each connection, varying weights, a second activation and impulses, against independent solutions."""

import contextlib
import math
import shutil
import tempfile

import numpy as np
import pytest
import torch
from pytest import approx
from torch.testing import assert_close

import torchznn as tz
from torchznn.clifford import Impulses, Memristive

REAL, QUATERNIONS = tz.Clifford(0, 0), tz.Clifford(0, 2)
LATTICE = tz.TimeScale.discrete(0.1)
SCALES = {"real": None, "discrete": LATTICE, "hybrid": tz.TimeScale.intervals([(0, 0.6), 0.7, 0.8, 0.9], period=1)}
LU = {"C": [1.0, 1.0], "A": [[2.0, -0.1], [-5.0, 3.0]], "B": [[-1.5, -0.1], [-0.2, -2.5]]}


def draw(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def feature(name, dim, p=1.0):
    """The arguments that add one feature to a network of three neurons, scaled by p, and their plain meaning."""
    W, other = draw(1, 3, 3, dim) / dim, draw(2, 3, 3, dim) / dim
    D, rates = draw(3, 3, 3).abs() * 0.4, draw(4, 3).abs()
    D[0, 1] = 0

    def switched(x, axis):
        return torch.where((x.norm(dim=-1) <= 0.9 * p).view(*axis, 1), W, other)

    return {
        "delay matrix": ({"delay": D * p}, {"delay": lambda t: D}),
        "delay of each source": ({"delay": D[1] * p}, {"delay": lambda t: D[1].expand(3, 3)}),
        "delay of each target": ({"delay": D[:, :1] * p}, {"delay": lambda t: D[:, :1].expand(3, 3)}),
        "varying delays": (
            {"delay": lambda t: p * D * (t + D).sin().abs(), "max_delay": 1.1 * D},
            {"delay": lambda t: D * (t + D).sin().abs()},
        ),
        "leakage delays": ({"leakage_delay": D[2] * p}, {"leakage": lambda t: D[2]}),
        "varying leakage delays": (
            {"leakage_delay": lambda t: p * D[2] * t.cos() ** 2, "max_leakage_delay": 2.0},
            {"leakage": lambda t: D[2] * math.cos(t) ** 2},
        ),
        "second activation": ({"delayed_activation": lambda x: (p * x).sin()}, {"g": torch.sin}),
        "signals": (
            dict.fromkeys("ABG", lambda t: W * (p * t).cos()) | {"C": lambda t: rates * (p + t.sin())},
            dict.fromkeys("ABG", lambda t, x: W * math.cos(t)) | {"C": lambda t, x: rates * (1 + math.sin(t))},
        ),
        "functions of the state": (
            dict.fromkeys("ABG", lambda t, x: W * (p * x + t).cos()) | {"C": lambda t, x: (p * x).square().sum(-1)},
            dict.fromkeys("ABG", lambda t, x: W * (x + t).cos()) | {"C": lambda t, x: x.square().sum(-1)},
        ),
        "memristive": (
            {
                "A": Memristive(W, other, threshold := 0.9 * p),
                "B": Memristive(W, other, threshold, by="source"),
                "G": Memristive(W, other, threshold, by="source"),
                "C": Memristive(rates, 2 * rates, threshold),
                "delay": D,
            },
            {
                "A": lambda t, x: switched(x, (3, 1)),
                "B": lambda t, x: switched(x, (1, 3)),
                "G": lambda t, x: switched(x, (1, 3)),
                "C": lambda t, x: rates * (1 + (x.norm(dim=-1) > 0.9)),
                "delay": lambda t: D,
            },
        ),
        "impulses": (
            {"impulses": Impulses([0.3, 0.6], -p * rates, W[0] * p, lambda t, x: t * (p * x).sin(), period=0.4)},
            {"impulse": lambda k, x: (k > 2 and k % 4 > 1) * (W[0] - rates[:, None] * x + k / 10 * x.sin())},
        ),
    }[name]


FEATURES = [
    *("delay matrix", "delay of each source", "delay of each target", "varying delays", "leakage delays"),
    *("varying leakage delays", "second activation", "signals", "functions of the state", "memristive", "impulses"),
]
GAINS = [2.0, 1.0, 3.0], 0.3, [0.2, -0.4, 0.1], -0.2


def build(name, algebra=QUATERNIONS, scale=None, p=1.0):
    A, B, G = draw(0, 3, 3, 3, algebra.dim) / algebra.dim
    settings = {"C": 0.7, "A": A, "B": B, "G": G, "delay": 0.4, "leakage_delay": 0.2, "timescale": scale}
    settings |= {"kernel": tz.ExponentialKernel(6.0)} | feature(name, algebra.dim, p)[0]
    return tz.Synchronization(tz.CliffordHopfield(algebra, **settings), *GAINS)


def recursion(name, algebra, pasts, steps):
    """Drive and response on 0.1Z, neuron by neuron."""
    A, B, G = draw(0, 3, 3, 3, algebra.dim) / algebra.dim
    plain = {"A": lambda t, x: A, "B": lambda t, x: B, "G": lambda t, x: G, "C": lambda t, x: [0.7] * 3}
    plain |= {"delay": lambda t: np.full((3, 3), 0.4), "leakage": lambda t: [0.2] * 3, "g": torch.tanh}
    plain |= {"impulse": lambda k, x: 0} | feature(name, algebra.dim)[1]
    k1, k2, k3, k4 = (np.broadcast_to(gain, 3) for gain in GAINS)
    x, y = (torch.stack([past(torch.tensor(k / 10, dtype=torch.float64)) for k in range(-69, 1)]) for past in pasts)
    kernel = 0.6 / 1.6 ** torch.arange(70, 0, -1, dtype=torch.float64)
    for k in range(steps):
        t, z, rates = k / 10, y - x, []
        lag = [[-1 - round(10 * float(d)) for d in row] for row in plain["delay"](t)]
        leak = [-1 - round(10 * float(d)) for d in plain["leakage"](t)]
        for u in (x, y):
            C, A_, B_, G_ = (plain[weight](t, u[-1]) for weight in "CABG")
            spread = torch.tensordot(kernel, plain["g"](u[-70:]), 1)
            rate = (algebra.product(A_, u[-1].tanh()) + algebra.product(G_, spread)).sum(1)
            for i in range(3):
                seen = torch.stack([u[lag[i][j], j] for j in range(3)])
                rate[i] += algebra.product(B_[i], plain["g"](seen)).sum(0) - C[i] * u[leak[i], i]
            rates.append(rate)
        for i in range(3):
            spread = kernel @ z[-70:, i]
            rates[1][i] -= k1[i] * z[-1, i] + k2[i] * z[leak[i], i] + k3[i] * z[lag[i][i], i] + k4[i] * spread
        arrived = [u[-1] + rate / 10 for u, rate in zip((x, y), rates, strict=True)]
        x, y = (torch.cat([u, (v + plain["impulse"](k + 1, v))[None]]) for u, v in zip((x, y), arrived, strict=True))
    return x[69:], y[69:]


def histories(dim):
    x0, y0 = draw(5, 2, 3, dim) / math.sqrt(dim)
    return lambda t: x0 * t.cos(), lambda t: y0 + (2 * t).sin() / 3


@pytest.mark.parametrize("name", FEATURES)
def test_agrees_with_a_plain_recursion(name):
    sol = tz.solve(build(name, scale=LATTICE), histories(4), LATTICE.grid(0, 2))
    drive, response = recursion(name, QUATERNIONS, histories(4), 20)
    assert_close(sol.states["drive"], drive, rtol=0, atol=1e-11)
    assert_close(sol.states["response"], response, rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", FEATURES)
def test_a_hybrid_scale_is_the_limit_of_points(name):
    algebra, pasts, gaps = tz.Clifford(0, 1), histories(2), []
    exact = tz.solve(build(name, algebra, SCALES["hybrid"]), pasts, [0, 1.2], rtol=1e-6)
    for count in (30, 240):
        scale = tz.TimeScale.points([*np.linspace(0, 0.6, count + 1), 0.7, 0.8, 0.9], period=1)
        sol = tz.solve(build(name, algebra, scale), pasts, [0, 1.2])
        gaps.append(max((sol.states[copy] - exact.states[copy]).abs().max() for copy in sol.states))
    assert gaps[1] < min(gaps[0] / 3, 1e-2)


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("scale", ["real", "discrete"])
def test_batches_and_gradients(name, scale):
    starts = draw(6, 2, 2, 3, 2) * 0.6
    learned = scale == "real" or "delay" not in name

    def run(p, starts):
        pair = build(name, tz.Clifford(0, 1), SCALES[scale], p if learned else 1.0)
        return tz.solve(pair, (starts[0] * p, starts[1]), [0, 0.7], rtol=1e-7).residual[-1]

    p = torch.ones((), dtype=torch.float64, requires_grad=True)
    together = run(p, starts)
    (gradient,) = torch.autograd.grad(together[1], p)
    above, below = (run(p.detach() + step, starts[:, 1]).item() for step in (1e-4, -1e-4))
    assert together[1].item() == approx((above + below) / 2, abs=1e-6)
    assert gradient.item() == approx((above - below) / 2e-4, abs=2e-4)


def test_a_batch_of_delays():
    delays, past = torch.tensor([0.0, 0.3, 1.0], dtype=torch.float64), ["cos(t)", "0.5"]
    net = tz.CliffordHopfield(REAL, **LU, delay=delays[:, None, None], leakage_delay=[[[0.0]], [[0.1]]])
    alone = [tz.solve(tz.CliffordHopfield(REAL, **LU, delay=d, leakage_delay=0.1), past, [0, 2.0]).y for d in delays]
    assert_close(tz.solve(net, past, [0, 2.0]).y[:, 1], torch.stack(alone, 1), rtol=0, atol=1e-6)


def by_jitcdde(rates, start, t, impulse=None):
    """The solution from a constant past; `impulse` maps a time and a state to the jump there."""
    import jitcdde

    solver = jitcdde.jitcdde(rates, max_delay=2.0, verbose=False)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        solver.compile_C(simplify=False, extra_compile_args=["-O0"])
    solver.constant_past(start)
    solver.set_integration_parameters(rtol=1e-10, atol=1e-10, first_step=1e-4, min_step=1e-15, max_step=0.01)
    solver.adjust_diff(1e-8)
    states = [start]
    for time in t[1:]:
        state = solver.integrate(time)
        if impulse and (jump := impulse(time, state)) is not None:
            solver.truncate(time) if hasattr(solver, "truncate") else None
            solver.jump(jump, time, width=1e-8)
            state = state + jump
        states.append(state)
    return np.array(states)


@pytest.mark.skipif(not shutil.which("cc"), reason="jitcdde needs a C compiler")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ["constant delays and impulses", "all varying", "memristive"])
def test_agrees_with_jitcdde(case):
    pytest.importorskip("jitcdde")
    from jitcdde import t, y
    from symengine import cos, sin, tanh

    A, B, D = np.array(LU["A"]), np.array(LU["B"]), np.array([[1.0, 0.35], [0.62, 0.81]])
    a, b, c = (lambda i, j: A[i, j]), (lambda i, j: B[i, j]), lambda i: 1
    delay, leakage, g, impulse = (lambda i, j: D[i, j]), (lambda i: [0.1, 0.23][i]), tanh, None
    settings = LU | {"delay": D, "leakage_delay": [0.1, 0.23]}
    if case == "constant delays and impulses":
        settings |= {"delayed_activation": "sin(x)", "impulses": Impulses(1.5, [-0.5, 0.2], 0.1, period=1.5)}
        g, impulse = sin, lambda time, x: None if time % 1.5 else np.array([-0.5, 0.2]) * x + 0.1
    elif case == "all varying":
        settings |= {"delay": [[f"{d} + 0.3 * sin(t + {d})" for d in row] for row in D], "max_delay": D + 0.3}
        settings |= {"leakage_delay": ["0.2 + 0.1 * cos(t)", "0.2 + 0.1 * cos(2 * t)"], "max_leakage_delay": 0.3}
        settings |= {"A": [[f"{w} + 0.3 * cos(xj)" for w in row] for row in A], "C": ["1 + sin(t) / 2"] * 2}
        settings |= {"B": lambda time, x: torch.from_numpy(B) * (1 + 0.2 * torch.sin(time + x[:, None]))}
        delay, leakage = (lambda i, j: D[i, j] + 0.3 * sin(t + D[i, j])), lambda i: 0.2 + 0.1 * cos((i + 1) * t)
        a, b = (lambda i, j: A[i, j] + 0.3 * cos(y(j))), lambda i, j: B[i, j] * (1 + 0.2 * sin(t + y(i)))
        c = lambda i: 1 + sin(t) / 2  # noqa: E731
    else:
        settings |= {"A": Memristive(A, 0.9 * A, 0.7), "B": Memristive(B, B + 0.2, 0.7, by="source")}
        outside = [(1 + tanh(1e6 * (y(i) ** 2 - 0.49))) / 2 for i in range(2)]
        a, b = (lambda i, j: A[i, j] * (1 - 0.1 * outside[i])), lambda i, j: B[i, j] + 0.2 * outside[j]
    rates = [
        sum(a(i, j) * tanh(y(j)) + b(i, j) * g(y(j, t - delay(i, j))) for j in range(2)) - c(i) * y(i, t - leakage(i))
        for i in range(2)
    ]
    times, start = np.linspace(0, 6, 25), np.array([0.4, 0.6])
    ours = tz.solve(tz.CliffordHopfield(REAL, **settings), start, times).y.numpy()
    assert np.abs(ours - by_jitcdde(rates, start, times, impulse)).max() < 1e-5


def test_a_switching_function_agrees_with_memristive_weights():
    inside = torch.tensor(LU["A"], dtype=torch.float64)

    def with_if(t, x):
        return [[w if abs(x[i]) <= 0.7 else 1.1 * w for w in row] for i, row in enumerate(LU["A"])]

    forms = (
        Memristive(inside, 1.1 * inside, 0.7),
        lambda t, x: inside * (1 + 0.1 * (x[:, None].abs() > 0.7).double()),
        with_if,
    )
    exact, *others = (
        tz.solve(tz.CliffordHopfield(REAL, **LU | {"A": A}, delay=1), [0.4, 0.6], [0, 1.5]).y for A in forms
    )
    for other in others:
        assert_close(other, exact, rtol=0, atol=1e-6)


def test_sliding_has_its_closed_form():
    """x' = ±1 + e(t) rises to 1, slides there, and leaves once the input e = t/4 outweighs the outside weight."""
    speed = torch.ones((), dtype=torch.float64, requires_grad=True)
    A = Memristive([[1.0]], -speed.view(1, 1), 1.0)
    net = tz.CliffordHopfield(REAL, 0.0, A, E=["t / 4"], activation=torch.ones_like)
    x = tz.solve(net, [0.0], [0, 0.5, 2, 4, 6]).y[:, 0]
    assert x.tolist() == approx([0, 0.5 + 1 / 32, 1, 1, 1.5], abs=1e-8)
    assert torch.autograd.grad(x[-1], speed)[0].item() == approx(-2, abs=1e-6)


@pytest.mark.parametrize("by", ["target", "source"])
def test_neurons_that_slide_together_are_the_limit_of_eulers_steps(by):
    inside = torch.stack([2.5 * torch.eye(3), torch.zeros(3, 3)], -1) + 0.3 * draw(0, 3, 3, 2)
    A, start = Memristive(inside, 0.2 * inside, [0.8, 1.0, 1.2], by), 0.3 * draw(1, 3, 2)
    settings = {"C": 1.0, "A": A, "B": 0.4 * draw(2, 3, 3, 2), "delay": 0.5}
    exact, euler = (
        tz.solve(tz.CliffordHopfield(tz.Clifford(0, 1), **settings, timescale=scale), start, [0, 1, 2.0]).y
        for scale in (None, tz.TimeScale.discrete(1e-3))
    )
    assert ((exact[-1].norm(dim=-1) - A.threshold).abs() < 1e-7).sum() >= 2
    assert_close(euler, exact, rtol=0, atol=5e-3)


def test_a_function_that_chatters_says_so_soon():
    net = tz.CliffordHopfield(REAL, 1.0, lambda t, x: torch.where(x < 1, 2.0, 0.0)[None])
    with pytest.raises(tz.SolverError, match="chatters.*Memristive") as caught:
        tz.solve(net, [0.1], [0, 1, 10.0])
    assert len(caught.value.partial.t) == 2


def test_an_output_at_an_impulse_is_the_state_after_it():
    net = tz.CliffordHopfield(REAL, 0.0, impulses={"times": 0, "gain": 1, "period": 0.1})
    for t in (torch.linspace(0, 1, 11), np.arange(11) / 10, np.cumsum([0] + [0.1] * 10)):
        assert tz.solve(net, [1.0], t).y[:, 0].tolist() == approx(2.0 ** np.arange(11))


def test_real_networks_take_vectors_and_matrices():
    columns = tz.CliffordHopfield(REAL, 1.0, *(np.array(LU[name])[..., None] for name in "AB"), delay=1.0)
    expected = tz.solve(columns, [[0.4], [0.6]], [0, 2.0]).y
    A = torch.nn.Parameter(torch.tensor(LU["A"], dtype=torch.float64))
    net = tz.CliffordHopfield(REAL, np.eye(2), A, LU["B"], delay=1.0, activation=lambda x: torch.ones(2) * x.tanh())
    assert_close(tz.solve(net, [0.4, 0.6], [0, 2.0]).y, expected[..., 0])
    assert_close(tz.solve(net, [[0.4], [0.6]], [0, 2.0]).y, expected)
    sol = tz.solve(tz.Synchronization(net, k1=np.diag([3.0, 4.0])), (np.ones((2, 2)), ["sin(t)", 0]), [0, 1.0, 2.0])
    assert sol.y.shape == (3, 2, 2) and sol.residual.shape == (3, 2) and list(net.parameters()) == [A]
    assert tz.solve(tz.CliffordHopfield(REAL, 1.0, 0.5), 2.0, [0, 1.0]).y.shape == (2, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"C": [[1, 0.5], [0, 1]]}, "not diagonal"),
        ({"C": np.ones((3, 2, 2))}, "not diagonal"),
        ({"C": [["1", "sin(t)"], [0, 1]]}, "not diagonal"),
        ({"C": [[1], [2]]}, r"give \(2,\)"),
        ({"C": np.eye(2)[..., None]}, r"give \(2,\)"),
        ({"A": np.ones((2, 3))}, r"need \(2, 2\)"),
        ({"A": lambda t, x: x}, r"A has shape \(2,\)"),
        ({"A": lambda t, x: x[5]}, r"function of \(t, x\) that fails"),
        ({"A": [["xi * xj", 0], [0, 1]]}, "only one of"),
        ({"A": Memristive(LU["A"], LU["B"], 1), "B": Memristive(LU["A"], LU["B"], 2)}, "share one threshold"),
        ({"A": Memristive(LU["A"], LU["B"], [1, 2, 3])}, "threshold has 3 entries"),
        ({"A": lambda x: torch.eye(2) * x}, "would get the time as its argument x"),
        ({"A": [["cos(x_i)", 0], [0, 1]]}, "formulas in xi or xj"),
        ({"delay": lambda t, x: x.abs(), "max_delay": 1}, "not with the state"),
        ({"delay": np.ones((2, 2, 1))}, "like a weight"),
        ({"leakage_delay": [[0.1], [0.2]]}, "is a column"),
        ({"impulses": {"times": 1, "gain": [[0.1], [0.2]]}}, "is a column"),
        ({"impulses": {"times": 1, "gain": lambda x: -x / 2}}, "function=lambda t, x"),
        ({"impulses": {"times": 1, "shift": "-x / 2"}}, "function=lambda t, x"),
        ({"impulses": {"times": 1, "function": "sin(t)"}}, "belongs in the gain or the shift"),
        ({"delay": [1, 2, 3]}, "one for each connection"),
        ({"delay": [[1, -1], [1, 1]]}, "0 or more"),
        ({"delay": [["t", 1], [1, 1]], "max_delay": [[0.5, 1], [1, 1]]}, "above max_delay=0.5"),
        ({"delay": [["t", 1], [1, 1]], "max_delay": [1, 1]}, "have the shape"),
        ({"leakage_delay": np.ones((2, 2))}, "each neuron has one"),
        ({"leakage_delay": "sin(t)^2"}, "needs max_leakage_delay"),
        ({"delayed_lipschitz": 1}, "without a delayed_activation"),
        ({"delayed_activation": "2 * x", "delayed_lipschitz": 1}, "breaks delayed_lipschitz"),
        ({"impulses": [1, 2]}, "tz.clifford.Impulses"),
        ({"impulses": {"times": [1, 1]}}, "no time twice"),
        ({"impulses": {"times": 1, "gain": [1, 2, 3]}}, "one for each of the 2 neurons"),
        ({"impulses": {"times": 1, "function": lambda x: x}}, "function=lambda t, x"),
        ({"impulses": {"times": 0.55}, "timescale": LATTICE}, "0.55, which is not on the time scale"),
        ({"impulses": {"times": 0, "period": 1e-9}}, "the limit"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(tz.InputError, match=message):
        tz.solve(tz.CliffordHopfield(REAL, **LU | changes), [0.4, 0.6], [0, 1.0])


@pytest.mark.parametrize("name", ["varying delays", "signals", "functions of the state", "memristive", "impulses"])
def test_an_accelerator_agrees_with_the_cpu(name, accelerator):
    W = draw(0, 2, 2)
    settings = {
        "varying delays": {
            "delay": [["0.2 + 0.1 * sin(t)", 0.1], [0, 0.3]],
            "max_delay": 0.3,
            "leakage_delay": [0, 0.1],
        },
        "signals": {"A": [["sin(t)", 1], [0, 1]], "C": ["1 + t", 1]},
        "functions of the state": {"A": [["sin(xi)", 1], ["xj", 1]]},
        "memristive": {"A": Memristive(W + 3 * torch.eye(2), W, 0.7)},
        "impulses": {"impulses": Impulses(0.3, [0.1, 0.2], [1, 0], "sin(x)")},
    }[name]
    net = tz.CliffordHopfield(REAL, **LU | {"delay": 0.2, "timescale": SCALES["hybrid"]} | settings)
    pair, starts = tz.Synchronization(net, 1.0, k3=0.1), draw(1, 2, 2)
    expected = tz.solve(pair, list(starts), [0, 1.1], rtol=1e-5).y
    sol = tz.solve(pair.to(accelerator), list(starts.to(accelerator)), [0, 1.1], rtol=1e-5)
    assert_close(sol.y.cpu(), expected, rtol=0, atol=1e-5)
    assert pair.certify().verdict == pair.cpu().certify().verdict
