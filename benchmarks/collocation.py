"""Networks whose error has no closed form, against the same networks derived by hand under diffrax and SciPy.

Name some of the parts (deficient, gradient, batches, equations, kinks) to run those alone.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

import torchznn as tz
from benchmarks import collocation_peers as peers
from benchmarks import zeroing_peers
from benchmarks.common import report, setup
from benchmarks.zeroing import equation_parts, ours, race, signals
from benchmarks.zeroing_peers import ATOL, RTOL, TIMES, compiled, under_diffrax, waves

#: Sizes (m, n, k, h), with the rank of A.
SIZES = {(7, 5, 3, 4): 3, (32, 24, 16, 24): 18, (96, 72, 48, 72): 54}
SMALL = next(iter(SIZES))
EXPLICIT = ("Tsit5", "Dopri8")
HEADER = ["case", "ours, ms", "peer, ms", "its solver", "speed-up", "gap"]

Run = Callable[[], np.ndarray]


def against(case: str, run: Run, rivals: dict[str, Run]) -> list[Any]:
    """A row of the table, with the fastest of the `rivals`."""
    (own, *others), gap = race(run, *rivals.values())
    best = int(np.argmin(others))
    return [case, own, others[best], list(rivals)[best], others[best] / own, gap]


def diffrax_runs(
    field: Any, solvers: tuple[str, ...], *arguments: Any, change: Any = lambda run: run
) -> dict[str, Run]:
    return {name: compiled(change(under_diffrax(field, name)), *arguments) for name in solvers}


def deficient_problem(size: tuple[int, ...], device: torch.device) -> tuple[tz.MatrixEquation, list[np.ndarray]]:
    parts = peers.deficient_parts(size, SIZES[size])
    terms, frequencies, phases = (torch.from_numpy(x).to(device) for x in (parts[0], peers.FREQUENCIES, peers.PHASES))

    def A(t: torch.Tensor) -> torch.Tensor:
        return torch.tensordot(torch.sin(frequencies * t + phases), terms, 1)

    return tz.MatrixEquation(A, *signals(parts[1:], device)), parts


def start_of(model: Any) -> Any:
    return jax.tree.map(lambda part: part.numpy(force=True), model.initial_state())


def deficient(device: torch.device) -> None:
    rows = []
    for size in SIZES:
        problem, parts = deficient_problem(size, device)
        for network, field in ((tz.GZNN, peers.gznn_field), (tz.DZNN, peers.dznn_field)):
            model = network(problem, 10.0)
            rivals = diffrax_runs(field, EXPLICIT, parts, start_of(model), 10.0)
            rows.append(against(f"{network.__name__}, {size}", ours(model), rivals))
    problem, parts = deficient_problem(SMALL, device)
    model = tz.GZNN(problem, 1000.0)
    rivals = diffrax_runs(peers.gznn_field, ("Tsit5", "Kvaerno5"), parts, start_of(model), 1000.0)
    rows.append(against(f"GZNN, {SMALL}, gain 1000", ours(model), rivals))
    report("Rank-deficient, with turning null spaces", HEADER, rows)


def gradient(device: torch.device) -> None:
    rows = []
    middle = list(SIZES)[1]
    for size, gain, solvers in (
        (SMALL, 10.0, EXPLICIT),
        (middle, 10.0, EXPLICIT),
        (SMALL, 1.0, EXPLICIT),
        (middle, 1.0, EXPLICIT),
        (SMALL, 1e4, ("Kvaerno5", "Kvaerno4")),
    ):
        parts = equation_parts(size)
        model = tz.GNN(tz.MatrixEquation(*signals(parts, device)), gain)
        rivals = diffrax_runs(peers.gnn_field, solvers, parts, start_of(model), gain)
        rows.append(against(f"GNN, {size}, gain {gain:g}", ours(model), rivals))
    report("Gradient networks", HEADER, rows)


def batches(device: torch.device) -> None:
    problem, parts = deficient_problem(SMALL, device)
    gain = torch.nn.Parameter(torch.tensor(10.0, dtype=torch.float64, device=device))
    learning, model = tz.GZNN(problem, gain), tz.GZNN(problem, 10.0)
    start = start_of(model)

    def slope() -> np.ndarray:
        loss = tz.solve(learning, None, TIMES, rtol=RTOL, atol=ATOL).y.square().sum()
        return torch.stack([loss, *torch.autograd.grad(loss, gain)]).numpy(force=True)

    def with_slope(run: Any) -> Any:
        return lambda *arguments: jax.numpy.stack(jax.value_and_grad(lambda *x: (run(*x) ** 2).sum(), 2)(*arguments))

    gains = np.linspace(1, 20, 256)
    starts = np.random.default_rng(0).normal(size=(256, *start.shape))
    own_starts = torch.from_numpy(starts).to(device)
    cases = {
        "value and gradient by the gain": (slope, (start, 10.0), with_slope),
        "256 gains": (
            ours(tz.GZNN(problem, torch.from_numpy(gains).to(device))),
            (start, gains),
            lambda run: jax.vmap(run, (None, None, 0), 1),
        ),
        "256 starts": (
            lambda: tz.solve(model, own_starts, TIMES, rtol=RTOL, atol=ATOL).y.numpy(force=True),
            (starts, 10.0),
            lambda run: jax.vmap(run, (None, 0, None), 1),
        ),
    }
    rows = [
        against(case, run, diffrax_runs(peers.gznn_field, EXPLICIT, parts, *arguments, change=change))
        for case, (run, arguments, change) in cases.items()
    ]
    report(f"Rank-deficient GZNN at {SMALL}", HEADER, rows)


def equations(device: torch.device) -> None:
    parts = waves((3, 3), shift=(5,))
    (S,) = signals(parts, device)
    root = tz.ZNN(tz.Equation(lambda t, X: X @ X - S(t), shape=(3, 3)))
    rivals = diffrax_runs(zeroing_peers.square_root_field, EXPLICIT, parts, np.eye(3), 10.0)
    rows = [against("X² = S(t), 3 x 3", ours(root), rivals)]

    (part,) = waves((7, 7))
    part = (part + part.mT) / 2
    part[0] += np.diag(2.0 * np.arange(7))
    (A,) = signals([part], device)
    values, vectors = np.linalg.eigh(part[0])
    start = np.vstack([vectors, values]) + 0.02 * np.random.default_rng(0).normal(size=(8, 7))

    def eigen_error(t: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        V, values = state[:-1], state[-1]
        return torch.cat([A(t) @ V - V * values, (V * V).sum(0, keepdim=True) - 1])

    eigen = tz.ZNN(tz.Equation(eigen_error, (8, 7), start=torch.from_numpy(start).to(device)))
    field = peers.eigen_field([part], 10.0)
    rivals = {name: lambda name=name: peers.by_scipy(field, start, name) for name in ("RK45", "DOP853", "LSODA")}
    rows.append(against("Eigenpairs, 7 x 7", ours(eigen), rivals))
    report("Equations", HEADER, rows)


def kinks(device: torch.device) -> None:
    parts = waves((3, 3))
    model = tz.ZNN(tz.Inverse(*signals(parts, device)), 10.0, tz.activations.SignBiPower(), noise="sin(2*t)")
    field, rows = peers.noisy_inverse_field(parts, 10.0), []
    for count in (1, 30):
        starts = np.random.default_rng(0).normal(size=(count, 3, 3))

        def run(starts: torch.Tensor = torch.from_numpy(starts).to(device)) -> np.ndarray:  # noqa: B008
            return tz.solve(model, starts, TIMES, rtol=RTOL, atol=ATOL).y.numpy(force=True)

        def loop(starts: np.ndarray = starts) -> np.ndarray:
            return np.stack([peers.by_scipy(field, start, "LSODA") for start in starts], 1)

        rows.append(against(f"{count} start{'s' * (count > 1)}", run, {"LSODA": loop}))
    report("A sign-bi-power law under sine noise", HEADER, rows)


def main() -> None:
    device = setup(__doc__)
    parts = [deficient, gradient, batches, equations, kinks]
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        part(device)


if __name__ == "__main__":
    main()
