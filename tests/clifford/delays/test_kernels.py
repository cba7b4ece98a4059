import math

import numpy as np
import pytest
from pytest import approx

import torchznn as tz
from torchznn.clifford import Kernel, halanay_rate

REALS, LATTICE = tz.TimeScale.real(), tz.TimeScale.discrete(0.1)


def test_the_papers_rate_and_kernel_mass():
    assert halanay_rate(6.975, 3.175, 3, delay=0.8, kernel=tz.ExponentialKernel(2)) == approx(0.1503, abs=5e-5)
    assert Kernel("2 * 1.2^(-s / 0.1)").moment(LATTICE)(0.0) == approx(1.2)
    assert tz.ExponentialKernel(2).moment(LATTICE)(0.0) == 1


@pytest.mark.parametrize("kernel", ["step(0.3 - s)", lambda s: float(s <= 0.3)], ids=["formula", "function"])
def test_a_point_at_the_edge_of_a_box_counts(kernel):
    assert Kernel(kernel, bound="step(0.3 - s)").moment(LATTICE)(0.0) == approx(0.4)
    assert Kernel(kernel).table.jumps.tolist() == approx([0.3])


def test_the_rate_stays_below_the_kernels():
    assert 1.9 < halanay_rate(50, 0, 1, delay=0, kernel=tz.ExponentialKernel(2)) < 2
    assert halanay_rate(1, 2, delay=0.1) == 0
    assert halanay_rate(5, 0, delay=0, timescale=LATTICE) == approx(10 * math.log(2))


@pytest.mark.parametrize("scale", [REALS, LATTICE, tz.TimeScale.points([0, 0.05, 0.3], period=0.7)], ids=repr)
@pytest.mark.parametrize("decay", [0.0, 0.8])
def test_moments_bound_the_true_sums(scale, decay):
    def function(s):
        return (0.3 + s) * np.exp(-2 * s)

    if scale.is_real:
        true = 0.3 / (2 - decay) + 1 / (2 - decay) ** 2
    else:
        u = scale.grid(-80, 1).numpy()
        lags = u[-4:, None] - u[1:]
        true = (np.diff(u) * (lags >= 0) * function(lags) * np.exp(decay * lags)).sum(1).max()
    slack = 1.005 if scale.is_real or scale.step else 1.6
    assert true <= Kernel("(0.3 + s) * exp(-2 * s)").moment(scale)(decay) <= slack * true


@pytest.mark.parametrize(
    ("function", "support", "mass"),
    [
        ("step(1.3 - s)", None, 1.3),
        (1.0, 0.4, 0.4),
        ("exp(-s) + 500 * step(s - 40.3) * step(40.302 - s)", None, 2),
        (tz.as_signal(lambda s: math.exp(-s) + 100 * float(9.3 <= s < 9.31), breakpoints=[9.3, 9.31]), None, 2),
        ("exp(-(s - 3)^2 / 0.0001) + exp(-50 * s)", None, math.sqrt(math.pi) / 100 + 0.02),
        ("1000 * exp(-1000 * s)", None, 1),
        (lambda s: 1 / math.cosh(s), None, math.pi / 2),
        (tz.Sampled([0, 1, 2, 3], [3.0, 2, 1, 0]), None, 4.5),
    ],
)
def test_the_table_keeps_the_tolerance(function, support, mass):
    kernel = Kernel(function, support)
    assert kernel.table.quartics.integrate(0, kernel.support) == approx(mass, rel=1e-9)
    assert len(kernel.table.edges) < 400


def test_the_rounding_of_float32_is_not_tabulated():
    kernel = Kernel(lambda s: (-s.float()).exp() * (s < 2.3))
    assert len(kernel.table.edges) < 100 and kernel.table.jumps.tolist() == approx([2.3])
    assert kernel.table.mass == approx(1 - math.exp(-2.3), rel=1e-5)


def test_a_spline_may_dip_between_samples_that_do_not():
    values = Kernel(tz.Sampled(np.arange(7.0), [0, 0, 1, 1, 0, 0, 0.0]))(np.linspace(0, 6, 25))
    assert values.min() == 0 and values[::4] == approx([0, 0, 1, 1, 0, 0, 0], abs=1e-12)


@pytest.mark.parametrize(
    ("function", "message"),
    [("1 / (1 + s)^3", "decay exponentially"), ("sin(s)", "negative"), ("0", "is 0"), ("s^-0.5", "finite")],
)
def test_bad_kernels(function, message):
    with pytest.raises(tz.InputError, match=message):
        Kernel(function)
