"""Moving weights and random orders against a naive loop over all states, in exact fractions.

"Unknown" is never wrong, so the tests also say where it is not enough.
"""

import functools
import itertools
from fractions import Fraction

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchznn as tz
from tests.hopfield import naive

# No positive factor or precision may break a tie that is exact in integers.
FORMS = st.tuples(st.sampled_from([1, 1 / 3, 0.1, 1e-9, np.pi * 1e12]), st.sampled_from([torch.float64, torch.float32]))
FACTORS = {
    "1": lambda t: 1,
    "t": lambda t: t,
    "t^2": lambda t: t * t,
    "(t - 7)": lambda t: t - 7,
    "(t - 3)^2": lambda t: (t - 3) ** 2,
    "(-1)^t": lambda t: (-1) ** t,
    "t*cos(pi*t)": lambda t: t * (-1) ** t,
    "1/(t + 1)": lambda t: Fraction(1, t + 1),
    "(-1)^t/(t + 1)": lambda t: Fraction((-1) ** t, t + 1),
    "t/(t + 2)": lambda t: Fraction(t, t + 2),
    "0.1*t": lambda t: Fraction(t, 10),
    "min(t, 5)": lambda t: min(t, 5),
    "step(t - 12)": lambda t: int(t >= 12),
    "abs(t - 9)": lambda t: abs(t - 9),
    "floor(t/3)": lambda t: t // 3,
    "(t - 3*floor(t/3))": lambda t: t % 3,
}
# With these, each field keeps one sign in the end at even times and one at odd times, and the bounds can show it.
DECIDABLE = set(FACTORS) - {"t/(t + 2)", "floor(t/3)", "(t - 3*floor(t/3))"}
POLYNOMIAL = {"1", "t", "t^2", "(t - 7)", "(t - 3)^2", "0.1*t"}


def check_witness(network, witness, order):
    entry = witness.time - witness.t0
    path = naive.path(network, naive.rows(witness.start[None])[0], order, witness.t0, entry + 6 * witness.period)
    assert len(set(path[entry:])) > 1
    assert path[entry:-1] == naive.rows(witness.cycle) * 6


@settings(max_examples=25)
@given(naive.networks(), st.integers(0, 99))
def test_random_orders(network, seed):
    n, net = len(network[0]), tz.DiscreteHopfield(*network)
    run = net.run(naive.states(n), order="random", seed=seed, max_steps=12 * n, trajectory=True)
    order = [0] if n == 1 else run.order.tolist()
    assert sorted(order[:n]) == list(range(n))
    for member, x in enumerate(naive.states(n)):
        path = naive.path(lambda t: network, x, order, 0, run.steps)
        assert naive.rows(run.trajectory[:, member]) == path
        assert not run.converged[member] or naive.step(*network, path[-1], None) == path[-1]
    stuck = [naive.step(*network, x, None) == x for x in naive.rows(run.trajectory[max(run.steps - n, 0)])]
    assert run.steps < n or run.converged[stuck].all()
    W = np.array(network[0])
    certificate = net.certify("serial", order="random")
    assert certificate or any(2 * W.diagonal() < abs(W - W.T).sum(1))
    if certificate:
        for fixed in itertools.islice(itertools.permutations(range(n)), 6):
            assert all(naive.fate(*network, x, fixed)[1] == 1 for x in naive.states(n))


def check_moving(net, network, options, order, t0, horizon, decidable):
    """What is claimed about the future must be what a much longer naive run does. If `decidable`, all is claimed."""
    network, starts = functools.cache(network), naive.states(net.neurons)
    run = net.run(starts, t0=t0, **options, max_steps=60, trajectory=True)
    paths = [naive.path(network, x, order, t0, horizon) for x in starts]
    for member, (path, period) in enumerate(zip(paths, run.period.tolist(), strict=True)):
        assert naive.rows(run.trajectory[:, member]) == path[: run.steps + 1]
        if period:
            assert path[run.steps : -period] == path[run.steps + period :]
            assert (period == 1) == (len(set(path[run.steps :])) == 1)
    certificate = net.certify(t0=t0, **options)
    if certificate:
        assert all(len(set(path[-30:])) == 1 for path in paths), certificate.reason
    elif certificate.verdict == "refuted":
        check_witness(network, certificate.witness, order)
    if decidable:
        assert certificate.verdict != "unknown", certificate.reason
        assert net.run(starts, t0=t0, **options).period.all()


@settings(max_examples=25)
@given(
    st.integers(1, 3), st.lists(st.sampled_from(list(FACTORS)), min_size=1, max_size=3), st.integers(0, 3), st.data()
)
def test_formulas(n, factors, t0, data):
    # The last column holds the thresholds.
    parts = [np.column_stack([data.draw(naive.matrices(n)), data.draw(naive.vectors(n, -1, 1))]) for _ in factors]
    parts[0] += data.draw(st.integers(0, 4)) * np.eye(n, n + 1, dtype=int)
    texts = [
        [
            " + ".join(f"({part[i, j]})*{factor}" for part, factor in zip(parts, factors, strict=True))
            for j in range(n + 1)
        ]
        for i in range(n)
    ]

    def network(t):
        total = sum(part.astype(object) * FACTORS[factor](t) for part, factor in zip(parts, factors, strict=True))
        return total[:, :n].tolist(), total[:, n].tolist()

    net = tz.DiscreteHopfield([row[:n] for row in texts], [row[n] for row in texts])
    check_moving(
        net, network, *data.draw(naive.updates(n)), t0, 400, set(factors) <= POLYNOMIAL | {"(-1)^t", "t*cos(pi*t)"}
    )


@settings(max_examples=25)
@given(naive.networks(4), st.integers(1, 3), st.integers(0, 4), FORMS, st.data())
def test_increments_are_always_decided(start, every, t0, form, data):
    (W, theta), n, (scale, dtype) = start, len(start[0]), form
    changes = data.draw(st.lists(naive.matrices(n), min_size=1, max_size=4))
    given_W, given_changes, given_theta = (torch.tensor(x, dtype=dtype) * scale for x in (W, changes, theta))
    net = tz.DiscreteHopfield(tz.Increments(given_W, given_changes, every), given_theta)

    def network(t):
        return np.sum([W, *changes[: t // every]], 0).tolist(), theta

    check_moving(net, network, *data.draw(naive.updates(n)), t0, 200, True)


@settings(max_examples=20)
@given(naive.networks(3), st.sampled_from(list(FACTORS)), st.booleans(), FORMS, st.data())
def test_scaled_matrices(start, factor, thresholds, form, data):
    W, theta = start[0], [level * thresholds for level in start[1]]
    given_W, given_theta = (torch.tensor(x, dtype=form[1]) * form[0] for x in (W, theta))
    net = tz.DiscreteHopfield(tz.Scaled(factor, given_W), given_theta)

    def network(t):
        return [[FACTORS[factor](t) * w for w in row] for row in W], theta

    check_moving(net, network, *data.draw(naive.updates(len(W))), 0, 300, factor in DECIDABLE)


@settings(max_examples=25)
@given(st.integers(1, 3), st.lists(st.sampled_from(list(FACTORS)), min_size=1, max_size=2), st.data())
def test_definitions(n, factors, data):
    parts = [
        np.array(data.draw(naive.matrices(n))) + data.draw(st.integers(0, 3)) * np.eye(n, dtype=int) for _ in factors
    ]
    texts = [
        [" + ".join(f"({part[i, j]})*{factor}" for part, factor in zip(parts, factors, strict=True)) for j in range(n)]
        for i in range(n)
    ]
    W = [
        sum(part.astype(object) * FACTORS[factor](t) for part, factor in zip(parts, factors, strict=True))
        for t in range(1, 41)
    ]
    report, vectors = (
        tz.DiscreteHopfield(texts).hypotheses(t0=1),
        np.array(list(itertools.product((-2, 0, 2), repeat=n))),
    )

    def definite(M):
        return ((vectors @ M) * vectors).sum(1).min() >= 0

    classes = {
        (1, "column dominant"): lambda M: all(2 * M.diagonal() >= abs(M).sum(0) - abs(M.diagonal())),
        (1, "row dominant"): lambda M: all(2 * M.diagonal() >= abs(M).sum(1) - abs(M.diagonal())),
        (3, "NND"): definite,
        (5, "weakly NND"): lambda M: all(2 * M.diagonal() >= abs(M - M.T).sum(1)),
        (7, "strongly NND"): lambda M: definite(2 * M - np.diag(abs(M - M.T).sum(1))),
    }
    for (number, name), holds in classes.items():
        always = all(map(holds, W))
        increasing = always and all(holds(b - a) for a, b in itertools.pairwise(W))
        for key, truth in ((f"2.{number} {name}", always), (f"2.{number + 1} {name}, increasing", increasing)):
            assert report[key].verdict in ("certified" if truth else "refuted", "unknown"), key
            # The classes are cones, so one matrix times a polynomial is in one at all times or leaves it early.
            if len(factors) == 1 and factors[0] in POLYNOMIAL:
                assert report[key].verdict != "unknown", key
        if not all(map(holds, W[:16])):
            assert report[f"2.{number} {name}"].verdict == "refuted"
