"""No quiet wrong answer: pulses, units, derivatives and failing members."""

import contextlib
import math

import numpy as np
import pytest
import torch
from pytest import approx
from torch.autograd import forward_ad

import torchznn as tz
from torchznn.clifford import Impulses, Memristive

REAL = tz.Clifford(0, 0)
TIMES = np.linspace(0, 10, 1001)


def run(start, t, C=0.0, options=None, **settings):
    net = tz.CliffordHopfield(REAL, C, **{"activation": lambda x: x} | settings)
    return tz.solve(net, start, t, **options or {}).y[..., 0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("place", ["input", "weight", "function of the state", "history", "remembered", "kernel"])
def test_a_pulse_that_covers_an_output_is_never_missed(place, seed):
    random = np.random.default_rng(seed)
    width = 10 ** random.uniform(-5, -2.5)
    first = TIMES[random.integers(50, 450)] - random.uniform(0.1, 0.9) * width

    def pulse(t):
        return 1 / width if first <= t < first + width else 0.0

    one, remaining = {"activation": torch.ones_like}, 10 - first - width / 2
    start, settings, area = {
        "input": (0.0, {"E": pulse}, 1),
        "weight": (0.0, {"A": pulse} | one, 1),
        "function of the state": (0.0, {"A": lambda t, x: pulse(t)} | one, 1),
        "history": (lambda t: pulse(t + 10), {"B": 1.0, "delay": 10.0}, 1),
        "remembered": (lambda t: pulse(-t), {"G": 1e-6, "kernel": tz.ExponentialKernel(0.1)}, None),
        "kernel": (0.0, {"G": 1.0, "kernel": lambda s: math.exp(-s) + pulse(s)} | one, 20),
    }[place]
    area = area or 1e-6 * math.exp(-0.1 * (10 - remaining)) * (1 - math.exp(-1))
    assert run(start, TIMES, options={"rtol": 1e-6}, **settings)[-1].item() == approx(area, rel=1e-4)


def test_a_thousand_jumps_of_the_input():
    x = run(0.0, np.linspace(0, 10, 98), E="sign(sin(2 * pi * 50 * t))", options={"rtol": 1e-4})
    assert x.max() <= 0.01 + 1e-9 and x[-1].item() == approx(0, abs=1e-9)


@pytest.mark.parametrize(("size", "unit", "first"), [(1e-12, 1, 0), (1e9, 1e-9, 0), (1, 1e7, 0), (1, 1, 1.7e9)])
def test_units_decide_nothing(size, unit, first):
    """cos t solves x' = −x(t − π/2)."""
    t = np.linspace(0, 20, 11)
    x = run(lambda s: size * ((s - first) / unit).cos(), first + unit * t, B=-1 / unit, delay=unit * math.pi / 2)
    assert (x / size).tolist() == approx(np.cos(t), abs=1e-4 if first else 1e-7)


def test_a_small_member_of_a_batch_under_a_kernel():
    x = run([[1.0], [1e-12]], [0, 5.0], G=-9.0, kernel=tz.ExponentialKernel(0.1))[-1]
    assert run([1e-12], [0, 5.0], G=-9.0, kernel=tz.ExponentialKernel(0.1))[-1] / 1e-12 == approx(x[0].item(), rel=1e-7)
    assert x[1].item() / 1e-12 == approx(x[0].item(), rel=1e-7)


@pytest.mark.parametrize("kernel", [tz.ExponentialKernel(0.3), "exp(-s)"], ids=["exponential", "general"])
def test_a_small_history_and_input_are_as_accurate_as_large_ones(kernel):
    large, small = (
        run(f"{size} * cos(30 * t)", [0, 2.0], G=-2.0, E=f"{size} * sin(t)", kernel=kernel)[-1].item() / size
        for size in (1, 1e-11)
    )
    assert small == approx(large, abs=1e-7)


def test_a_late_step_is_no_pole():
    assert run(0.0, [0, 1001.0], C=1.0, E=lambda t: 1e4 * (t >= 1e3))[-1].item() == approx(1e4 * (1 - math.exp(-1)))


def one(p):
    return torch.tensor(p, dtype=torch.float64, requires_grad=True)


def test_derivatives_at_rest():
    """The state stays 0, but its derivative by the start oscillates, or falls at a rate of 1000."""
    x0 = one([0.0, 0.0])
    net = tz.CliffordHopfield(REAL, 0.0, [[0, 9], [-9, 0]])
    assert torch.autograd.grad(tz.solve(net, x0, [0, 20.0]).y[-1, 0], x0)[0].tolist() == approx(
        [math.cos(180), math.sin(180)], abs=1e-6
    )
    x0 = one([0.0])
    assert torch.autograd.grad(run(x0, [0, 0.002, 50], C=1e3)[1], x0)[0].item() == approx(math.exp(-2))


@pytest.mark.parametrize("timescale", [None, tz.TimeScale.discrete(0.1)], ids=repr)
def test_second_derivatives_and_forward_mode(timescale):
    def end(p):
        settings = {"A": p - 1, "B": -p, "G": p, "kernel": tz.ExponentialKernel(2.0), "timescale": timescale}
        return run(0.5, [0, 1.0], C=p, delay=0.4, activation="tanh", options={"rtol": 1e-11}, **settings)[-1]

    p = one(1.0)
    below, middle, above = (end(p.detach() + step).item() for step in (-1e-3, 0, 1e-3))
    slope, bend = (above - below) / 2e-3, (above - 2 * middle + below) / 1e-6
    (first,) = torch.autograd.grad(end(p), p, create_graph=True)
    assert (first.item(), torch.autograd.grad(first, p)[0].item()) == approx((slope, bend), abs=1e-5)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(p.detach(), torch.ones_like(p))
        assert forward_ad.unpack_dual(end(dual)).tangent.item() == approx(slope, abs=1e-5)
    assert torch.func.grad(end)(p.detach()).item() == approx(slope, abs=1e-5)
    with contextlib.suppress(tz.InputError):
        assert torch.func.jacfwd(torch.func.jacfwd(end))(p.detach()).item() == approx(bend, abs=1e-5)


def test_the_gradient_by_a_delay_sees_a_history_that_autograd_does_not():
    delay = one(1.0)
    end = run(lambda t: math.sin(t), [0, 0.5], B=1.0, delay=delay)[-1]
    assert torch.autograd.grad(end, delay)[0].item() == approx(math.sin(-1) - math.sin(-0.5))


@pytest.mark.parametrize(
    ("build", "order", "message"),
    [
        (lambda p: (1.0, {"B": -1.0, "delay": p / 2}), 2, "first derivative only"),
        (lambda p: (0.5, {"A": Memristive(p, 2 * p)}), 2, "first derivative only"),
        (lambda p: (1.0, {"B": -1.0, "delay": p / 2, "impulses": Impulses(0.2, 1.0)}), 1, "reads an impulse"),
        (lambda p: ("step(t + 0.2)", {"B": -1.0, "delay": p / 2}), 1, "jump of the history"),
        (lambda p: (lambda t: 1.0 * (t > -0.2), {"B": -1.0, "delay": p / 2}), 1, "jump of the history"),
        (lambda p: (lambda t: torch.where(t > -p / 4, p, 0.0), {"B": -1.0, "delay": 0.5}), 1, "when a history jumps"),
        (lambda p: (0.0, {"E": lambda t: torch.where(t > p / 4, p, 0.0)}), 1, "when something jumps"),
        (lambda p: (-p / 2, {"A": 1.0, "E": 1.0, "activation": torch.relu}), 2, "across a kink"),
        (lambda p: (lambda t: 4 * t + p, {"G": 1.0, "kernel": "exp(-s)", "activation": "sign"}), 1, "in its history"),
        (lambda p: (p / 2, {"A": lambda t, x: 1.0 + (x[None] > 1)}), 1, "crosses a jump"),
        (lambda p: (-p, {"A": 1.0, "E": 3.0, "activation": "sign"}), 1, "crosses a jump"),
        (lambda p: (lambda t: 4 * t + 3 * p, {"B": 1.0, "delay": 1.0, "activation": "sign"}), 1, "crosses a jump"),
        (lambda p: (1.0, {"G": -1.0, "kernel": lambda s: (-p * s).exp()}), 1, "Kernel takes no"),
        (lambda p: (1.0, {"impulses": Impulses(p / 2, 1.0)}), 1, "take no gradients"),
    ],
)
def test_a_derivative_that_would_be_wrong_raises(build, order, message):
    p = one(1.0)
    with pytest.raises(tz.InputError, match=message):
        start, settings = build(p)
        value = run(start, [0, 1.0], options={"rtol": 1e-5}, **settings)[-1]
        for _ in range(order):
            (value,) = torch.autograd.grad(value, p, create_graph=True)


def test_a_kink_is_no_jump():
    p = one(1.0)
    end = run(-p, [0, 2.0], A=1.0, E=1.0, activation=torch.relu)[-1]
    assert torch.autograd.grad(end, p)[0].item() == approx(-math.e, rel=1e-4)


@pytest.mark.parametrize("timescale", [None, tz.TimeScale.discrete(0.05)], ids=repr)
def test_a_member_that_diverges_does_not_take_the_others_with_it(timescale):
    settings = {"A": 1.0, "B": 0.1, "delay": 0.3, "activation": "x^2", "timescale": timescale}
    t, starts = np.arange(4.0), [[-1.0], [2.0], [0.1]]
    with pytest.raises(tz.SolverError, match="1 of 3 members") as caught:
        run(starts, t, **settings)
    x = run(starts, t, options={"on_failure": "mask"}, **settings)
    assert caught.value.members == [(1,)] and x[2:, 1].isnan().all()
    assert x[:, ::2].numpy() == approx(run(starts[::2], t, **settings).numpy(), abs=1e-7)


@pytest.mark.parametrize("form", ["formulas", "samples", "promise", "impulses"])
def test_a_matrix_that_couples_neurons_is_not_certified_by_its_diagonal(form):
    def pair(coupling):
        C = torch.tensor([[1, coupling], [coupling, 1]], dtype=torch.float64)
        settings = {
            "formulas": {"C": [["1 + 0.1 * sin(t)", coupling], [coupling, 1]]},
            "samples": {"C": tz.Sampled([0, 1], torch.stack([C, 2 * C]))},
            "promise": {"C": tz.clifford.Bounded(lambda t: C * (2 + t.sin()), 3 * C.clamp(max=1 / 3), 3)},
            "impulses": {"C": [1, 1], "impulses": Impulses(0.1, C - 1.5 * torch.eye(2), period=0.1)},
        }
        return tz.Synchronization(tz.CliffordHopfield(REAL, **settings[form]))

    assert pair(0.0).certify().verdict == "certified"
    with pytest.raises(tz.InputError, match="not diagonal"):
        pair(-1.9).certify()


@pytest.mark.parametrize("times", [torch.tensor([0.1, 0.3, 0.7]), np.float32([0.1, 0.3, 0.7])])
def test_an_output_at_an_impulse_given_in_float32_is_the_state_after_it(times):
    x = run(0.0, np.arange(8) / 10, impulses=Impulses(times, shift=1.0))
    assert x.tolist() == approx([0, 1, 1, 2, 2, 2, 2, 3])


def test_a_column_of_delays_in_a_file_is_ambiguous(tmp_path):
    (path := tmp_path / "net.yaml").write_text("algebra: [0, 0]\nC: [1, 1]\ndelay: [[1], [2]]")
    with pytest.raises(tz.InputError, match="each source j or one for each target i"):
        tz.CliffordHopfield.read(path)
