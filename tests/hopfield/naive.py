"""The network as it is defined, one neuron at a time, in exact arithmetic."""

import itertools

from hypothesis import strategies as st


def states(n):
    return list(itertools.product((-1, 1), repeat=n))


def step(W, theta, x, neuron):
    """Update one neuron, or all of them for None."""
    return tuple(
        (1 if sum(w * v for w, v in zip(W[i], x, strict=True)) >= theta[i] else -1) if neuron in (None, i) else x[i]
        for i in range(len(x))
    )


def path(network, x, order, t0, steps):
    """x(t0), ..., x(t0 + steps), where network(t) is (W, θ)."""
    found = [tuple(x)]
    for k in range(steps):
        found.append(step(*network(t0 + k), found[-1], order[k % len(order)]))
    return found


def fate(W, theta, x, order):
    """The states at which sweeps begin on the attractor of x, and its least period in time steps."""
    seen = []
    while x not in seen:
        seen.append(x)
        x = path(lambda t: (W, theta), x, order, 0, len(order))[-1]
    cycle = seen[seen.index(x) :]
    lap = path(lambda t: (W, theta), x, order, 0, len(cycle) * len(order))[:-1]
    return frozenset(cycle), next(p for p in range(1, len(lap) + 1) if lap == lap[p:] + lap[:p])


def rows(tensor):
    return [tuple(row) for row in tensor.long().tolist()]


def matrices(n, low=-2, high=2):
    return st.lists(vectors(n, low, high), min_size=n, max_size=n)


def vectors(n, low=-2, high=2):
    return st.lists(st.integers(low, high), min_size=n, max_size=n)


@st.composite
def networks(draw, most=5):
    """Small integers, so that ties are common; a raised diagonal brings many to the edge of a condition."""
    n = draw(st.integers(1, most))
    W, lift = draw(matrices(n)), draw(st.integers(0, 4))
    if draw(st.booleans()):
        W = [[W[min(i, j)][max(i, j)] for j in range(n)] for i in range(n)]
    return [[W[i][j] + lift * (i == j) for j in range(n)] for i in range(n)], draw(vectors(n))


@st.composite
def updates(draw, n):
    """The arguments that choose a mode and an order, and the neurons of one sweep."""
    kind = draw(st.sampled_from(["parallel", "round robin", "given"]))
    if kind == "parallel":
        return {"mode": "parallel"}, [None]
    if kind == "round robin":
        return {"mode": "serial"}, list(range(n))
    order = draw(st.permutations([*range(n), *draw(st.lists(st.integers(0, n - 1), max_size=2))]))
    return {"mode": "serial", "order": order}, order
