import dataclasses
import math
import sys

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.optimize import brentq

import torchznn as tz
from torchznn.clifford import Kernel

REAL, LATTICE = tz.Clifford(0, 0), tz.TimeScale.discrete(0.1)


def real_forms(net):
    return [net.algebra.real_form(weight).numpy() for weight in (net.A, net.B, net.G)]


def test_the_contracting_example_has_the_papers_alphas(example, starts):
    pair = example("contracting")
    A, B, G = (np.abs(weight).sum(0).max() / 4 for weight in real_forms(pair.network))
    assert approx((6.975, 3.175, 3)) == (8 - A, 2 + B, 2 + G)
    cert = pair.certify()
    assert cert.test == "algebraic" and cert.rate > 0.1503 and cert.check()
    for scale in ("real", "discrete"):
        free = tz.Synchronization(example("contracting", scale).network)
        assert tz.solve(free, starts, [0, 60.0], rtol=1e-4).residual[-1] < 0.1


@pytest.mark.parametrize("scale", ["real", "discrete", "hybrid"])
def test_the_chaotic_example_needs_the_inequality(example, starts, scale):
    pair = example("chaotic", scale)
    assert pair.certify("algebraic").verdict == "unknown"
    cert, sol = pair.certify(), tz.solve(pair, starts, torch.linspace(0, 10, 101))
    assert cert.test == "lmi" and cert.rate > 0.5 and cert.check()
    assert sol.residual[0].item() == approx(4.03, abs=0.005) and sol.residual[-1] < 3e-9
    assert (sol.residual <= cert.envelope(sol.t, sol.residual[0])).all()


@pytest.mark.parametrize("scale", ["real", "discrete"])
def test_the_chaotic_example_needs_control(example, starts, scale):
    free = tz.Synchronization(example("chaotic", scale).network)
    assert 15 < tz.solve(free, starts, [0, *range(100, 151)], rtol=1e-3).residual[1:].mean() < 33
    assert free.certify().verdict == "unknown"


@pytest.mark.parametrize(("k1", "holds"), [(7, False), (7.5, True), (10, True), (12.5, True), (13, False)])
def test_the_papers_alphas_hold_for_a_band_of_gains(example, k1, holds):
    pair = example("chaotic", "discrete", k1=k1)
    cert = pair.certify(alphas=(5.1, 1, 2, 2))
    assert bool(cert) == cert.check() == holds
    if holds:
        P, R1, R2, R3 = (cert.witness[name].numpy() for name in ("P", "R1", "R2", "R3"))
        I, (A, B, G) = np.eye(16), real_forms(pair.network)
        M, first = np.hstack([-k1 * I, -1.1 * I, -0.1 * I, A, B, -0.1 * I, G]), np.eye(16, 112)
        R1, R2, R3 = map(np.diag, (R1, R2, R3))
        blocks = 5.1 * P + R1 / 16, -P, R2 / 16 - 2 * P, -R1, -R2, R3 / 16 - 2 * P, -R3
        omega = first.T @ P @ M + M.T @ P @ first + 0.1 * M.T @ P @ M
        assert np.linalg.eigvalsh(omega + torch.block_diag(*map(torch.from_numpy, blocks)).numpy())[-1] < 0


def trap(A, B, G, C, gains, scale=None, algebra=REAL, kernel=None):
    weights = (torch.tensor(w, dtype=torch.float64).reshape(len(C), len(C), -1) for w in (A, B, G))
    delays = (0.7, "0.9 * abs(cos(t))", 0.9) if scale else (0.6, "0.8 * abs(sin(t))", 0.8)
    settings = dict(zip(("leakage_delay", "delay", "max_delay"), delays, strict=True))
    settings |= {"activation": "0.5 * tanh(x / 2)", "lipschitz": 0.25, "kernel": kernel or tz.ExponentialKernel(2.0)}
    return tz.Synchronization(tz.CliffordHopfield(algebra, C, *weights, timescale=scale, **settings), *gains)


EYE, ZERO = [[1, 0], [0, 1]], [0] * 8
TRAPS = {
    "overshoot": lambda: trap(1, 1, 1, [1], (25, 0.1, 0.1, 0.1), LATTICE),
    "overshoot in one neuron": lambda: trap(EYE, EYE, EYE, [1, 1], ([5, 25], 0.1, 0.1, 0.1), LATTICE),
    "distributed weight": lambda: trap(1, 1, 100, [1], (8, 0.1, 0.1, 0)),
    "zero divisor": lambda: trap([10, *ZERO[2:], 10], ZERO, ZERO, [1], (4, -1, 0, 0), algebra=tz.Clifford(0, 3)),
    "kernel mass": lambda: trap(0, 0, 16, [0.1], (4.5, 0.01, 0.01, 0.01), LATTICE, kernel="2 * 1.2^(-10 * s)"),
}


@pytest.mark.parametrize("name", TRAPS)
def test_diverging_systems_are_never_certified(name):
    pair = TRAPS[name]()
    x0 = torch.zeros(pair.network.neurons, pair.network.algebra.dim, dtype=torch.float64)
    assert tz.solve(pair, (x0, x0 + 0.01), [0, 60.0], rtol=1e-3).residual[-1] > 0.1
    for cert in (pair.certify(), pair.certify(alphas=(5.1, 1, 2, 2)), pair.certify(alphas=(3.95, 0.12, 0.02, 3.8))):
        assert cert.verdict == "unknown" and cert.rate is None and not cert.check()


def random_pair(random):
    """Near the edge of what can be certified, with activations that use the whole of their bound."""
    algebra = tz.Clifford(*[(0, 0), (0, 1), (1, 1), (0, 2)][random.integers(4)])
    # Where every term pushes the same way, the envelope has almost no slack.
    aligned = random.random() < 0.4
    algebra, sign = (REAL, np.abs) if aligned else (algebra, np.positive)
    N, gap = int(random.integers(1, 3)), random.choice([0.05, 0.2])
    scales = [
        tz.TimeScale.real(),
        tz.TimeScale.discrete(gap),
        tz.TimeScale.points([0, gap / 3, gap], period=2 * gap),
        tz.TimeScale.intervals([(0, 1.5)], period=1.5 + gap),
    ]
    scale = scales[random.integers(4)]
    kernel = tz.ExponentialKernel(random.uniform(1, 4)) if random.random() < 0.7 else Kernel("2 * s", 1.2)
    A, B, G = sign(random.normal(size=(3, N, N, algebra.dim))) / math.sqrt(N * algebra.dim)
    slope, longest = random.uniform(0.5, 1, (N, 1)), random.uniform(0.1, 1)
    shape = [torch.positive, torch.abs, torch.sin][0 if aligned else random.integers(3)]
    net = tz.CliffordHopfield(
        *(algebra, random.uniform(0, 1, N) * (not aligned), 2 * A, B, G),
        activation=lambda x: torch.from_numpy(slope) * shape(x),
        lipschitz=slope[:, 0],
        leakage_delay=random.choice([0, 0.37]),
        delay=f"{longest} * cos(t)^2",
        max_delay=longest,
        kernel=kernel,
        timescale=scale,
    )
    return tz.Synchronization(net, random.uniform(2.5, 9, N), *-sign(random.normal(size=(3, N))) * 0.3)


def test_certified_errors_stay_under_their_envelopes():
    """Of 24 systems, 12 to 20 are certified, some by each test."""
    random, tests, closest = np.random.default_rng(0), [], 0.0
    for _ in range(24):
        pair = random_pair(random)
        if cert := pair.certify():
            net = pair.network
            x0, y0 = random.normal(size=(2, 8, net.neurons, net.algebra.dim))
            sol = tz.solve(pair, (x0, y0), net.timescale.grid(0, 4, 0.05), rtol=1e-4, atol=1e-6)
            shares = (sol.residual - 1e-5) / cert.envelope(sol.t, sol.residual[0])
            assert shares.max() <= 1
            tests, closest = [*tests, cert.test], max(closest, shares[sol.t > 1].max())
    assert 12 <= len(tests) <= 20 and set(tests) == {"algebraic", "lmi"} and closest > 0.2


@pytest.mark.parametrize("method", ["algebraic", "lmi"])
def test_the_rate_approaches_the_true_one(method):
    """z' = −3z + z(t − 0.5) decays at the root of λ = 3 − e^(λ/2)."""
    pair = tz.Synchronization(tz.CliffordHopfield(REAL, [0.0], B=[[[1.0]]], delay=0.5), 3.0)
    true = brentq(lambda rate: 3 - math.exp(rate / 2) - rate, 0, 3)
    assert 0.98 * true < pair.certify(method).rate < true


@pytest.mark.parametrize("method", ["algebraic", "lmi"])
@pytest.mark.parametrize("scale", [None, LATTICE], ids=repr)
def test_a_marginal_system_is_not_certified(method, scale):
    net = tz.CliffordHopfield(REAL, [0.1], A=[[[0.1]]], B=[[[0.7]]], delay=0.3, timescale=scale)
    assert not tz.Synchronization(net, 0.7).certify(method)
    assert tz.Synchronization(net, 0.72).certify(method)


def test_the_delay_grows_to_the_nearest_point():
    net = tz.CliffordHopfield(REAL, [0.0], B=[[[1.0]]], delay=0.26, timescale=tz.TimeScale.discrete(0.5))
    pair = tz.Synchronization(net, 2.0)
    assert pair.certify().rate == approx(math.log(2), rel=1e-6)
    assert tz.solve(pair, ([[0.0]], [[1e-6]]), [0, 10.0]).residual[-1].item() == approx(1e-6 / 2**10)


@pytest.mark.parametrize("name", ["contracting", "chaotic"])
def test_a_certificate_is_saved_whole_and_notices_tampering(example, name):
    example(name).certify().save("certificate.npz")
    cert = tz.load("certificate.npz")
    assert cert.check() and cert.to_pandas().rate[0] == cert.rate
    weaker = dataclasses.replace(cert.system, k1=0.9 * cert.system.k1)
    for change in ({"rate": 1.001 * cert.rate}, {"overshoot": 0.99 * cert.overshoot}, {"system": weaker}):
        assert not dataclasses.replace(cert, **change).check()


@pytest.mark.parametrize(("name", "scale"), [("chaotic", "real"), ("chaotic", "discrete"), ("contracting", "hybrid")])
def test_designed_gains_are_certified_and_small(example, name, scale):
    pair = tz.design_gains(example(name, scale).network, rate=0.1)
    assert pair.certify().rate >= 0.1 and (pair.k2 == -1).all() and not pair.k3.any() and not pair.k4.any()
    assert tz.Synchronization(pair.network, *pair.gains).certify(rate=0.1)
    pair.k1 *= 0.95
    assert not pair.certify(rate=0.1)


def test_design_adds_nothing_where_nothing_is_needed():
    pair = tz.design_gains(tz.CliffordHopfield(REAL, [5.0, 0.0], A=torch.eye(2)[..., None]), rate=1.0)
    assert pair.k1.tolist() == approx([0, 2], abs=0.01) and not pair.k2.any()


def test_design_says_why_it_found_nothing(example):
    for changes, rate, message in [
        ({}, 2.0, "kernel itself forgets only at the rate 2"),
        ({"timescale": tz.TimeScale.discrete(0.5)}, 0.1, "above 2 overshoots.*not certified at any rate"),
        ({"timescale": LATTICE}, 0.9, "certified only at the rate 0.8"),
    ]:
        with pytest.raises(tz.SolverError, match=message):
            tz.design_gains(example(**changes).network, rate)


def test_bad_requests(example):
    large = tz.Synchronization(tz.CliffordHopfield(REAL, [0.0] * 257))
    assert "at most 256 real states" in large.certify().reason
    for call, message in [
        (lambda: large.certify("lmi"), "at most 256 real states"),
        (example(lipschitz=None).certify, "lipschitz="),
        (example(k1=torch.ones(3, 2)).certify, "one network at a time"),
        (example(delay="t / 10").certify, "above max_delay"),
        (lambda: example().certify(alphas=(1, 2, 3)), "four positive"),
        (lambda: large.certify().envelope([0, 1]), "no envelope"),
    ]:
        with pytest.raises(tz.InputError, match=message):
            call()


def test_without_cvxpy(example, monkeypatch):
    monkeypatch.setitem(sys.modules, "cvxpy", None)
    with torch.inference_mode():
        assert example().certify()
    with pytest.raises(tz.TorchZNNError, match="'lmi' extra"):
        example().certify(alphas=(5.1, 1, 2, 2))
