import math
import shutil

import numpy as np
import pytest
import torch
import torchdiffeq
from pytest import approx
from torch.testing import assert_close

import torchznn as tz
from torchznn.clifford import Kernel
from torchznn.clifford.delays import history

REAL = tz.Clifford(0, 0)
TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def scalar(x0, t, C=0.0, options=None, **settings):
    weights = {name: [[[settings.pop(name)]]] for name in "ABG" if name in settings}
    net = tz.CliffordHopfield(REAL, [C], **{"activation": lambda x: x, **weights, **settings})
    start = (lambda s: x0(s).reshape(1, 1)) if callable(x0) else [[x0]]
    return tz.solve(net, start, t, **(options or {})).y.flatten().tolist()


def naive(pair, x_past, y_past, steps, weights):
    """Drive and response on 0.1Z by the definitions, with the whole past in every sum."""
    net, (k1, k2, k3, k4) = pair.network, (gain[..., None] for gain in pair.gains)
    f, product = net.activation, lambda W, x: net.algebra.product(W, x).sum(1)
    past = torch.arange(1 - len(weights), 1, dtype=torch.float64) / 10
    x, y = [x_past(s) for s in past], [y_past(s) for s in past]
    for k in range(steps):
        lag = round(9 * abs(math.cos(k / 10)))

        def spread(values):
            return torch.tensordot(weights.flip(0), values[-len(weights) :], 1)

        def rate(x, lag=lag):
            delayed = product(net.B, f(x[-1 - lag])) + product(net.G, spread(f(torch.stack(x))))
            return -net.C[..., None] * x[-8] + product(net.A, f(x[-1])) + delayed + math.sin(k / 10)  # noqa: B023

        z = torch.stack(y) - torch.stack(x)
        control = -k1 * z[-1] - k2 * z[-8] - k3 * z[-1 - lag] - k4 * spread(z)
        x, y = [*x, x[-1] + rate(x) / 10], [*y, y[-1] + (rate(y) + control) / 10]
    return torch.stack(x[-steps - 1 :]), torch.stack(y[-steps - 1 :])


@pytest.mark.parametrize("general", [False, True])
def test_agrees_with_a_naive_recursion(example, starts, general):
    j = torch.arange(260, dtype=torch.float64)
    kernel, weights = tz.ExponentialKernel(2.0), 0.2 / 1.2 ** (j + 1)
    if general:
        kernel, weights = Kernel("1 + s", support=0.7), 0.1 * (1 + j / 10) * (j <= 7)
    pair = example("chaotic", "discrete", kernel=kernel, C=[1.0, 1.5], k1=[3.0, 2.0], E=[["sin(t)"] * 8] * 2)
    pasts = (lambda t: starts[0] * torch.cos(t), lambda t: starts[1] + torch.sin(3 * t))
    sol = tz.solve(pair, pasts, torch.linspace(0, 3, 31))
    drive, response = naive(pair, *pasts, 30, weights)
    assert_close(sol.states["drive"], drive, rtol=0, atol=1e-12)
    assert_close(sol.states["response"], response, rtol=0, atol=1e-12)
    assert_close(tz.solve(pair.network, pasts[0], [0, 3]).y[-1], drive[-1], rtol=0, atol=1e-12)


@pytest.mark.skipif(not shutil.which("cc"), reason="jitcdde needs a C compiler")
def test_agrees_with_jitcdde(example, starts):
    pytest.importorskip("jitcdde")
    from benchmarks import clifford_peer

    net, t = example().network, np.linspace(0, 10, 51)
    peer = clifford_peer.compile_network(*(net.algebra.real_form(w).numpy() for w in (net.A, net.B, net.G)), ["-O0"])
    expected = clifford_peer.run(peer, starts[0].flatten().numpy(), t, 1e-10)
    assert np.abs(tz.solve(net, starts[0], t).y.flatten(1).numpy() - expected).max() < 1e-5


@pytest.mark.parametrize("delay", [1.0, 0.013])
def test_a_constant_delay_has_its_closed_form(delay):
    def exact(t):
        return sum(
            (-1) ** k * (t - (k - 1) * delay) ** k / math.factorial(k) for k in range(min(int(t / delay) + 2, 60))
        )

    t = np.linspace(0, 5, 24)
    assert scalar(1.0, t, C=1.0, leakage_delay=delay) == approx([exact(s) for s in t], abs=2e-8)


@pytest.mark.parametrize("share", [0.5, 0.02])
def test_a_vanishing_delay_gives_the_pantograph_series(share):
    def exact(t):
        return sum((-3 * t) ** k * (1 - share) ** (k * (k - 1) / 2) / math.factorial(k) for k in range(60))

    t = np.linspace(0, 2, 9)
    ours = scalar(1.0, t, B=-3.0, delay=lambda s: share * s, max_delay=1.0)
    assert ours == approx([exact(s) for s in t], abs=2e-8)


def test_a_delay_that_vanishes_again_and_again():
    """The input makes sin t the solution."""
    settings = {"delay": "0.8 * abs(sin(t))", "max_delay": 0.8, "E": [["cos(t) + 2 * sin(t - 0.8 * abs(sin(t)))"]]}
    t = np.linspace(0, 7, 50)
    assert scalar(torch.sin, t, B=-2.0, **settings) == approx(np.sin(t), abs=1e-7)


def test_a_delayed_time_in_a_gap_takes_the_nearest_point():
    scale = tz.TimeScale.intervals([(0, 1), (1.5, 3)])
    ours = scalar(1.0, [0, 1, 1.5, 2, 2.25, 2.5], C=1.0, leakage_delay=1.0, timescale=scale)
    assert ours == approx([1, 0, -0.5, -0.625, -0.625, -0.5], abs=1e-8)


def test_without_delays_it_is_the_scales_exponential():
    scale = tz.TimeScale.intervals([(0, 0.4), 0.5], period=0.8)
    t = scale.grid(-1, 2, 0.2)
    assert scalar(1.0, t, C=1.5, timescale=scale) == approx(scale.exponential(-1.5, t, t[0]).tolist(), rel=1e-7)


def test_a_hybrid_scale_is_the_limit_of_points(example, starts):
    pasts = (lambda t: starts[0] * torch.cos(2 * t), starts[1])
    exact, gaps = tz.solve(example("contracting", "hybrid"), pasts, [0, 1.6]), []
    for count in (120, 480):
        scale = tz.TimeScale.points([*np.linspace(0, 0.6, count + 1), 0.7, 0.8, 0.9], period=1)
        sol = tz.solve(example("contracting", timescale=scale), pasts, [0, 1.6])
        gaps.append(max((sol.states[name] - exact.states[name]).abs().max() for name in sol.states))
    assert gaps[1] < min(gaps[0] / 2.5, 2e-3)


def test_a_general_kernel_agrees_with_the_exponential_one(example, starts):
    pasts, t = (lambda t: starts[0] * torch.cos(3 * t), starts[1]), [0, 0.7, 1.5]
    general = tz.solve(example("contracting", kernel=lambda s: 2 * math.exp(-2 * s)), pasts, t)
    exact = tz.solve(example("contracting"), pasts, t, **TIGHT)
    for name in exact.states:
        assert_close(general.states[name], exact.states[name], rtol=0, atol=1e-7)


@pytest.mark.parametrize("sampled", [False, True])
def test_a_pulse_in_the_history_is_not_stepped_over(sampled):
    lags, width = np.linspace(-5, 0, 2001), 0.01 if sampled else 0.05
    pulse, area = [[f"exp(-((t + 3.1) / {width})^2)"]], width * math.sqrt(math.pi)
    if sampled:
        pulse = tz.Sampled(lags, tz.as_signal(pulse)(lags))
    net = tz.CliffordHopfield(REAL, [0.0], B=[[[1.0]]], activation="x", delay=5.0)
    assert tz.solve(net, pulse, [0, 5, 200], rtol=1e-5).y[1].item() == approx(area, rel=1e-4)
    net = tz.CliffordHopfield(REAL, [0.0], G=[[[1.0]]], activation="x", kernel=tz.ExponentialKernel(0.01))
    assert tz.solve(net, pulse, [0, 0.01]).y[1].item() == approx(1e-4 * math.exp(-0.031) * area, rel=1e-3)


def test_a_late_time_is_not_moved_to_the_end_of_its_interval():
    scale = tz.TimeScale.intervals([(1e7, 1e7 + 101), (1e7 + 200, 1e7 + 300)])
    assert scalar(1.0, [1e7, 1e7 + 100], C=0.01, timescale=scale) == approx([1, math.exp(-1)])


def test_grids_that_meet_up_to_rounding_share_their_points():
    scale = tz.TimeScale.points(np.r_[np.cumsum(np.full(100, 0.1)), np.arange(41) / 4])
    assert scale.min_graininess == approx(0.05)
    assert scalar(1.0, [0, 7.3, 10], C=1.0, timescale=scale)[-1] == approx((0.9**4 * 0.95**2) ** 20)


def test_activations_as_people_write_them():
    assert scalar(1.0, [0, 1], A=1.0, activation="tanh") == scalar(1.0, [0, 1], A=1.0, activation="tanh(x)")
    assert tz.CliffordHopfield(REAL, [1.0], activation="log(1 + exp(x))", lipschitz=1).lipschitz == 1


def test_a_fast_kernel_takes_few_panels():
    """In the limit the kernel looks at the present."""
    net = tz.CliffordHopfield(REAL, [0.0], G=[[[-1.0]]], activation="x", kernel=tz.ExponentialKernel(1e7))
    sol = tz.solve(net, [[1.0]], [0, 2.0])
    assert sol.y[-1].item() == approx(math.exp(-2), rel=1e-5) and sol.stats["steps"] < 400


def test_a_box_kernel_has_its_closed_form():
    """Until t = 1, x' = −∫ over the last unit of time gives x'' = 1 − x."""
    t = np.linspace(0, 1, 5)
    assert scalar(1.0, t, G=-1.0, kernel="step(1 - s)") == approx(1 - np.sin(t), abs=1e-8)


@pytest.mark.parametrize("box", [(1.0, 1.0), (lambda s: float(s <= 1),)], ids=["support", "function"])
def test_a_general_kernel_on_a_hybrid_scale(box):
    """With f = 1 the rate is the mass of the last unit of time, in which a point counts with the gap before it."""
    scale = tz.TimeScale.intervals([(-5, 0.5), (0.75, 5)])
    ours = scalar(0.0, [0, 0.75, 1.5, 1.75, 2], G=1.0, kernel=Kernel(*box), timescale=scale, activation=torch.ones_like)
    assert ours == approx([0, 0.75, 1.5, 1.75 + 1 / 32, 2 + 1 / 32], abs=1e-8)


def test_a_large_gain_takes_few_panels(example, starts):
    pair = example("contracting", k1=1e5)
    sol = tz.solve(pair, starts, [0, 0.5, 1.0], rtol=1e-6, atol=1e-9)
    assert sol.stats["steps"] < 400
    assert_close(sol.states["drive"], tz.solve(pair.network, starts[0], sol.t).y, rtol=0, atol=1e-5)
    assert 1e-6 < sol.residual[1] < 1e-3


@pytest.mark.parametrize("scale", ["real", "discrete", "hybrid"])
def test_batches_broadcast_over_weights_gains_and_starts(example, starts, scale):
    A, k1 = torch.randn(2, 1, 2, 2, 8, dtype=torch.float64), torch.tensor([[1.0], [4.0], [6.0]], dtype=torch.float64)
    y0 = torch.randn(3, 2, 8, dtype=torch.float64)
    sol = tz.solve(example(scale=scale, A=A, k1=k1), (starts[0], y0), [0, 1.0])
    alone = tz.solve(example(scale=scale, A=A[1, 0], k1=6.0), (starts[0], y0[2]), [0, 1.0])
    assert sol.residual.shape == (2, 2, 3)
    assert_close(sol.y[:, 1, 2], alone.y, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("scale", "general"), [("real", False), ("discrete", False), ("hybrid", False), ("real", True)]
)
def test_gradients_match_differences(example, starts, scale, general):
    W = torch.randn(2, 2, 8, dtype=torch.float64)

    def loss(p):
        settings = {"A": p[0] * W, "B": p[1] * W, "G": p[2] * W, "C": p[3], "k3": p[4] - 1, "k4": p[5]}
        settings["kernel"] = Kernel("1 + s", 0.5) if general else tz.ExponentialKernel(2 * p[6])
        if scale == "real":
            settings |= {"leakage_delay": 0.3 * p[7], "delay": lambda t: 0.4 * p[8] * t.sin().abs()}
        pair = example(scale=scale, k1=2.0, **settings)
        return tz.solve(pair, (lambda t: starts[0] * torch.cos(p[9] * t), starts[1]), [0, 0.8]).residual[-1]

    p, direction = torch.ones(10, dtype=torch.float64, requires_grad=True), torch.rand(10, dtype=torch.float64) + 0.5
    (gradient,) = torch.autograd.grad(loss(p), p)
    with torch.no_grad():
        difference = (loss(p + 1e-3 * direction) - loss(p - 1e-3 * direction)) / 2e-3
    assert (gradient @ direction).item() == approx(difference.item(), rel=1e-3)


def test_without_delays_it_has_a_field(example, starts):
    net, t = example(leakage_delay=0, delay=0, max_delay=None, G=None, E=starts[1]).network, torch.linspace(0, 1, 3)
    assert_close(torchdiffeq.odeint(net, starts[0], t.double()), tz.solve(net, starts[0], t).y, rtol=0, atol=1e-5)
    with pytest.raises(tz.InputError, match="has no field"):
        example().network(0.0, starts[0])


def test_precision_follows_the_inputs(example, starts):
    single = tuple(start.float() for start in starts)
    for pair in (example(), example().float()):
        sol = tz.solve(pair, single, [0, 1.0])
        assert_close(sol.y, tz.solve(example(), starts, [0, 1.0]).y.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("scale", ["real", "discrete"])
def test_the_history_stays_bounded(example, starts, scale, monkeypatch):
    spans, add = [], history.History.add

    def spy(self, span, values):
        add(self, span, values)
        spans.append(span.stop - self._starts[2] if len(self._starts) > 2 else 0)

    monkeypatch.setattr(history.History, "add", spy)
    tz.solve(example(scale=scale).network, starts[0], [0, 30.0], rtol=1e-3)
    assert len(spans) > 25 and max(spans) <= 0.9 + 1e-9


def test_a_long_recursion_loses_no_step():
    t = 0.01 * np.arange(0, 800, 4)
    assert scalar(1.0, t, C=1.0, timescale=tz.TimeScale.discrete(0.01)) == approx(0.99 ** (100 * t), rel=1e-12)


def test_divergence_is_an_error_with_the_part_before_it():
    net = tz.CliffordHopfield(REAL, [1e4], timescale=tz.TimeScale.discrete(1))
    with pytest.raises(tz.SolverError, match="overflows") as caught:
        tz.solve(net, [[1.0]], torch.arange(200))
    assert len(caught.value.partial.t) == 78 and caught.value.partial.y.isfinite().all()


@pytest.mark.parametrize("kernel", [tz.ExponentialKernel(2.0), "exp(-9 * s)"], ids=["exponential", "general"])
def test_no_tensor_is_made_without_a_device(example, starts, kernel):
    with torch.device("meta"):
        pair = example(scale="hybrid", kernel=kernel, E=starts[0], k1=6.0)
        assert tz.solve(pair, (lambda t: starts[0] * t.cos(), starts[1]), [0, 1.1], rtol=1e-4).y.device.type == "cpu"
        assert pair.network.timescale.exponential(1.0, 2.0).device.type == "cpu"
        assert tz.design_gains(pair.network, 0.05).certify().check()


def test_an_accelerator_agrees_with_the_cpu(example, starts, accelerator):
    pair = example(scale="hybrid")
    expected = tz.solve(pair, starts, [0, 2.0]).y
    assert_close(
        tz.solve(pair.to(accelerator), [x.to(accelerator) for x in starts], [0, 2.0]).y.cpu(),
        expected,
        rtol=0,
        atol=1e-6,
    )
    assert pair.certify().check()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": torch.ones(2, 2, 4)}, r"A has shape \(2, 2, 4\).*Cl\(0, 3\)"),
        ({"C": [1.0, 2.0, 3.0]}, "3 neuron"),
        ({"C": torch.ones(2, 2)}, "not diagonal"),
        ({"C": torch.ones(2000)}, "limit of 8,192"),
        ({"k1": [1.0, 2.0, 3.0]}, "k1 must be a number"),
        ({"leakage_delay": -0.1}, "leakage_delay is -0.1, but it must be 0 or more"),
        ({"delay": -0.1}, "must be 0 or more"),
        ({"delay": "sin(t)", "max_delay": 1}, "must be 0 or more"),
        ({"delay": "t"}, "above max_delay=0.8"),
        ({"max_delay": None}, "needs max_delay"),
        ({"kernel": None}, "needs a kernel"),
        ({"lipschitz": 0.249}, "breaks lipschitz=0.249: its slope"),
        ({"activation": lambda x: x.flip(-1) / 8}, "its own input"),
        ({"activation": torch.sign, "lipschitz": 50}, "breaks lipschitz"),
        ({"activation": "x^2 / 100"}, "breaks lipschitz"),
        ({"activation": "x^2 / 10000"}, "breaks lipschitz"),
        ({"activation": "tanh(x) * cos(t) / 4"}, "on x alone"),
        ({"kernel": "exp(-s) * cos(t)^2"}, "on s alone"),
        ({"activation": math.tanh}, "activation fails"),
        ({"activation": torch.nn.ReLU(inplace=True)}, "overwrites"),
        ({"timescale": tz.TimeScale.discrete(0.3)}, "4, which is not on the time scale"),
        ({"timescale": tz.TimeScale.discrete(1), "leakage_delay": torch.ones((), requires_grad=True)}, "gradient"),
    ],
)
def test_bad_input(example, starts, changes, message):
    with pytest.raises(tz.InputError, match=message):
        tz.solve(example(**changes), starts, [0, 4.0])


def test_bad_runs(example, starts):
    pair = example()
    for y0, options, message in [
        (starts[0], {}, r"\(x0, y0\)"),
        ((starts[0], starts[1].flatten()), {}, r"y0 has shape \(16,\)"),
        ((tz.Sampled([-0.5, 0], torch.stack(starts)), starts[1]), {}, "has samples from"),
        (starts, {"method": "rk4"}, "interpolated"),
    ]:
        with pytest.raises(tz.InputError, match=message):
            tz.solve(pair, y0, [0, 1.0], **options)
