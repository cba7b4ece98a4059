import math

import pytest
import torch
from pytest import approx

import torchznn as tz

HYBRID = tz.TimeScale.intervals([(0, 1), 1.5, (2, 3)])
LATTICE = tz.TimeScale.discrete(0.1)


def test_jumps_and_graininess():
    t = [0, 0.5, 1, 1.5, 2, 3]
    assert HYBRID.forward_jump(t).tolist() == [0, 0.5, 1.5, 2, 2, 3]
    assert HYBRID.backward_jump(t).tolist() == [0, 0.5, 1, 1, 1.5, 3]
    assert HYBRID.graininess(t).tolist() == [0, 0, 0.5, 0.5, 0, 0]
    assert HYBRID.nearest([-1, 1.2, 1.25, 1.3, 9]).tolist() == [0, 1, 1, 1.5, 3]
    assert tz.TimeScale.real().forward_jump(0.3) == 0.3
    assert tz.TimeScale.points([3, 0, 1, 1]).graininess([0, 1, 3]).tolist() == [1, 2, 0]


def test_rounded_times_are_on_the_scale():
    assert torch.linspace(-50, 50, 1001) in LATTICE
    assert LATTICE.forward_jump([0.7, -0.3, 1e6]).tolist() == approx([0.8, -0.2, 1e6 + 0.1], abs=1e-9)
    assert LATTICE.contains([0.3, 0.3001, 0.35]).tolist() == [True, False, False]
    periodic = tz.TimeScale.intervals([(0, 0.7)], period=1.1)
    ends = torch.arange(-20, 20, dtype=torch.float64) * 11 / 10 + 0.7
    assert periodic.graininess(ends).tolist() == approx([0.4] * 40)
    assert periodic.graininess(ends.float()).tolist() == approx([0.4] * 40)


def test_grid():
    assert HYBRID.grid(0.5, 2.5, 0.5).tolist() == [0.5, 1, 1.5, 2, 2.5]
    assert LATTICE.grid(0.03, 0.7).tolist() == approx([0.1 * k for k in range(1, 8)])


def test_derivative():
    assert HYBRID.derivative("t^2", [0.5, 1, 1.5]).tolist() == approx([1, 2.5, 3.5])
    assert LATTICE.derivative(lambda t: torch.stack([t, t**2]), 0.7).tolist() == approx([1, 1.5])


def test_integral():
    assert HYBRID.integral("t^2", 0, [1, 1.5, 3]).tolist() == approx([1 / 3, 5 / 6, 5 / 6 + 1.125 + 19 / 3])
    assert LATTICE.integral("t", 0.7, 0).item() == approx(-0.21)
    assert tz.TimeScale.real().integral("abs(sin(t))", 0, 10).item() == approx(7 + math.cos(10), rel=1e-10)
    assert HYBRID.integral("t", 1, 1) == 0


def test_exponential():
    assert LATTICE.exponential(2.0, [0.7, -0.2]).tolist() == approx([1.2**7, 1.2**-2])
    assert LATTICE.exponential(-30.0, 0.3).item() == approx(-8)
    assert HYBRID.exponential("t", 3).item() == approx(math.exp(0.5 + 2.5) * 1.5 * 1.75)
    assert tz.TimeScale.real().exponential(1j, math.pi).item() == approx(-1)
    rate = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda p: HYBRID.exponential(p, 3), rate)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tz.TimeScale.discrete(0), "positive"),
        (lambda: tz.TimeScale.intervals([(1, 0)]), "no interval"),
        (lambda: tz.TimeScale.intervals([0, 1]), "one interval or two points"),
        (lambda: tz.TimeScale.intervals([(0, 2)], period=1), "must exceed"),
        (lambda: tz.TimeScale.points([]), "list of times"),
        (lambda: HYBRID.graininess(1.2), "not on the time scale"),
        (lambda: LATTICE.exponential(-10.0, 1), "not regressive"),
        (lambda: tz.TimeScale.discrete(1e-9).grid(0, 10), "limit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tz.InputError, match=message):
        call()


def test_a_pole_is_not_integrated_quietly():
    with pytest.raises(tz.InputError, match="unbounded near 0.707"):
        tz.TimeScale.real().integral("1 / abs(t^2 - 0.5)", 0, 1)
    assert abs(tz.TimeScale.real().integral("log(abs(t - 0.5^0.5))", 0, 1).item() + 1.6047219) < 1e-6
