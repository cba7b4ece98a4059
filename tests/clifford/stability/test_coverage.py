"""Certificates for delays that differ, varying weights, a second activation, impulses and general kernels."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.optimize import brentq

import torchznn as tz
from torchznn.clifford import Bounded, Impulses, Kernel, Memristive, halanay_rate

REAL, LATTICE = tz.Clifford(0, 0), tz.TimeScale.discrete(0.1)
SCALES = [
    tz.TimeScale.real(),
    LATTICE,
    tz.TimeScale.points([0, 0.03, 0.1], period=0.25),
    tz.TimeScale.intervals([(0, 0.85)], period=1),
]


def pair(k1=0.0, C=0.0, **settings):
    return tz.Synchronization(tz.CliffordHopfield(REAL, C, **settings), k1)


def random_pair(random):
    """Each feature with some chance. In half of the networks all terms push one way, which leaves almost no slack."""
    aligned = random.random() < 0.5
    algebra, sign = (REAL, np.abs) if aligned else (tz.Clifford(*random.integers(0, 2, 2)), np.positive)
    N, scale = int(random.integers(1, 4)), SCALES[random.choice(4, p=[0.35, 0.3, 0.25, 0.1])]
    A, B, G = sign(random.normal(size=(3, N, N, algebra.dim))) / math.sqrt(N * algebra.dim)
    settings = {"A": A, "B": B, "C": random.uniform(0, 0.5, N) * (not aligned), "delay": 0.5, "timescale": scale}
    settings |= {"activation": torch.positive if aligned else torch.sin, "lipschitz": 1}
    delays, slope, gain = random.uniform(0, 1, (N, N)), random.uniform(0.3, 2), random.uniform(-0.5, 0.6, N)
    varying = np.vectorize(lambda w: f"{w} * (0.9 + 0.1 * cos(3 * t))", otypes=[object])
    for feature in [
        {"delay": delays},
        {"delay": varying(delays), "max_delay": delays},
        {"leakage_delay": delays[0] * (delays[0] > 0.3)},
        {"leakage_delay": varying(delays[0]), "max_leakage_delay": 1.0},
        {"delayed_activation": lambda x: slope * x.abs(), "delayed_lipschitz": slope},
        {"A": varying(A), "B": varying(B)},
        {"C": varying(random.uniform(-0.5, 1, N))},
        {"G": G, "kernel": tz.ExponentialKernel(random.uniform(1, 4))},
        {"impulses": Impulses(1.0, gain if random.random() < 0.5 else gain[0], 0.3, period=1.0)},
    ]:
        settings |= feature if random.random() < 0.35 else {}
    network = tz.CliffordHopfield(algebra, **settings)
    return tz.Synchronization(network, random.uniform(2, 7, N), *-sign(random.normal(size=(3, N))) * 0.2)


def contradictions(seeds, method):
    """How many networks are certified, and the largest share of its envelope that an error takes, ever and late."""
    certified, largest, late = 0, 0.0, 0.0
    for seed in seeds:
        system = random_pair(random := np.random.default_rng(seed))
        if cert := system.certify(method):
            x0, y0 = random.normal(size=(2, 4, *system.network.layout.number))
            x0[0], y0[0] = 0, 1
            sol = tz.solve(system, (x0, y0), system.network.timescale.grid(0, 2.2, 0.1), rtol=1e-3, atol=1e-5)
            shares = (sol.residual - 1e-4) / cert.envelope(sol.t, sol.residual[0])
            certified, largest, late = certified + 1, max(largest, shares.max()), max(late, shares[sol.t > 1].max())
    return certified, largest, late


def test_no_simulation_contradicts_a_certificate():
    certified, largest, late = contradictions(range(200), "algebraic")
    assert certified > 100 and largest <= 1 and late > 0.9


def test_each_connection_counts_with_its_own_delay():
    """z1' = −3 z1 + z2(t − 0.2) and z2' = −3 z2 + z1(t − 1) decay as with the mean delay."""
    cert = pair(3.0, B=[[0, 1], [1, 0]], delay=[[50, 0.2], [1, 50]]).certify()
    true = brentq(lambda rate: 3 - math.exp(0.6 * rate) - rate, 0, 3)
    assert 0.95 * true < cert.rate < true
    cert.save("certificate.npz")
    loaded = tz.load("certificate.npz")
    assert loaded.check() and not dataclasses.replace(loaded, rate=1.001 * cert.rate).check()


@pytest.mark.parametrize("method", ["algebraic", "lmi"])
def test_the_second_activation_counts_with_its_own_bound(method):
    for delay in (0.0, 0.5):
        settings = {"B": 1.0, "delay": delay, "delayed_activation": "2 * x", "delayed_lipschitz": 2}
        assert pair(2.05, **settings).certify(method) and not pair(1.95, **settings).certify(method)


@pytest.mark.parametrize("method", ["algebraic", "lmi"])
def test_impulses_take_their_mean_growth_off_the_rate(method):
    system = pair(2.0, impulses=Impulses([0.1, 0.2], gain=-3.0, period=1))
    cert = system.certify(method)
    assert cert.rate == approx(2 - 2 * math.log(2), rel=0.02) and cert.check()
    sol = tz.solve(system, (0.0, 1.0), np.linspace(0.099, 5.099, 501))
    assert 0.95 < (sol.residual / cert.envelope(sol.t)).max() <= 1
    assert "impulses take 1.386 off" in pair(1.3, impulses=system.network.impulses).certify(method).reason
    few = pair(0.1, impulses=Impulses([1, 2, 3], gain=1.0)).certify(method)
    assert few.rate == approx(0.1, rel=0.02) and few.overshoot == approx(8)


def test_a_varying_weight_counts_with_its_peak():
    peak = "1 + 3 * exp(-((t - 700.123) * 1e6)^2)"
    assert pair(5.0, A=peak).certify().rate == approx(1) and not pair(3.9, A=peak).certify()
    assert pair(C="2 + sin(t)").certify().rate == approx(1)
    samples = tz.Sampled([0, 1, 2, 3], [0.0, 1, 1, 0])
    assert 1 < 3 - pair(3.0, A=samples).certify().rate < 2
    assert pair(3.0, A=Bounded(lambda t: t.sin(), -1, 2)).certify().rate == approx(1)
    with pytest.raises(tz.InputError, match="outside its bounds"):
        pair(3.0, A=Bounded(lambda t: t.sin(), 0, 1)).certify()


@pytest.mark.parametrize(
    ("settings", "feature"),
    [
        ({"A": Memristive(1.0, 0.5)}, "A depends on the state, as a memristive weight"),
        ({"B": lambda t, x: x.cos()[None]}, "B depends on the state"),
        ({"C": "1 + tanh(xi)"}, "C depends on the state"),
        ({"A": lambda t: t.sin()}, "A is a Python function of time.*Bounded"),
        ({"A": "t / 1000"}, "A varies with time.*no bound"),
        ({"impulses": Impulses(1.0, function="x / 2")}, "impulses are a function of the state"),
        ({"impulses": Impulses(1.0, gain=lambda t: 0.1 * t.sin())}, "gain is a Python function"),
        ({"G": 1.0, "kernel": lambda s: math.exp(-s)}, "kernel is a Python function.*bound="),
        ({"G": 1.0, "kernel": lambda s: math.exp(-s), "timescale": LATTICE}, "kernel is a Python function"),
    ],
)
def test_what_no_test_covers_is_named(settings, feature):
    cert = pair(9.0, **settings).certify()
    assert cert.verdict == "unknown" and not cert.check()
    with pytest.raises(tz.SolverError, match=feature) as caught:
        tz.design_gains(pair(**settings).network, 0.1)
    assert cert.reason in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "feature"),
    [
        ({"B": np.eye(2), "delay": [1, 2]}, "a delay for each connection"),
        ({"C": 1, "B": np.eye(2), "leakage_delay": [1, 2]}, "a leakage delay for each neuron"),
        ({"A": "sin(t)"}, "weights that vary with time (A)"),
        ({"B": np.eye(2), "impulses": Impulses(1, [0.1, -0.5], period=1)}, "an impulse gain for each neuron"),
    ],
)
def test_what_only_the_algebraic_test_covers_is_named(settings, feature):
    system = pair(9.0, **settings)
    assert system.certify() and feature in system.certify("lmi").reason
    assert not system.certify(alphas=(9, 1, 1, 1))
    assert tz.design_gains(system.network, 0.3).certify().rate >= 0.3


@pytest.mark.parametrize("seed", range(4))
def test_a_peak_in_a_formula_is_in_the_kernels_mass(seed):
    random = np.random.default_rng(seed)
    place, width = 10 ** random.uniform(-1, 2), 10 ** random.uniform(-6, -3)
    kernel = Kernel(f"0.1 * exp(-s) + exp(-((s - {place}) / {width})^2) / {width * math.sqrt(math.pi)}")
    assert kernel.table.mass == approx(1.1, rel=1e-6) and kernel.moment(SCALES[0])(0.0) >= 1.1
    assert not pair(3.0, G=3.0, kernel=kernel).certify()


def test_a_kernel_that_is_a_function_counts_with_its_bound():
    def function(s):
        return math.exp(-s) * math.cos(s) ** 2

    assert pair(2.1, G=2.0, kernel=Kernel(function, bound="exp(-s)")).certify().check()
    assert not pair(1.9, G=2.0, kernel=Kernel(function, bound="exp(-s)")).certify()
    assert pair(1.9, G=2.0, kernel=Kernel(function, support=9), timescale=LATTICE).certify().check()
    for call, message in [
        (lambda: Kernel(function, bound="exp(-2 * s)"), "over its bound"),
        (lambda: Kernel(function, bound=function), "must be a formula"),
        (lambda: halanay_rate(3, 0, 1, delay=0, kernel=Kernel(function)), "declare a bound"),
    ]:
        with pytest.raises(tz.InputError, match=message):
            call()
