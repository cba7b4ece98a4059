"""Zeroing networks against the same networks derived by hand under diffrax, SciPy and torchdiffeq."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import torchznn as tz
from benchmarks import zeroing_peers as peers
from benchmarks.common import best_time, in_fresh_process, report, setup, timed

SIZES = [(10, 6, 2, 4), (32, 24, 16, 24), (128, 96, 64, 96)]


def signals(parts: list[np.ndarray], device: torch.device) -> list[Callable[[torch.Tensor], torch.Tensor]]:
    def wave(base: torch.Tensor, swing: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda t: base + torch.sin(t) * swing

    return [wave(*torch.from_numpy(part).to(device)) for part in parts]


def equation_parts(size: tuple[int, ...]) -> list[np.ndarray]:
    m, n, k, h = size
    return peers.waves((m, n), (m, h), (k, h))


def ours(model: Any, method: str = "auto", times: np.ndarray = peers.TIMES) -> Callable[[], np.ndarray]:
    return lambda: tz.solve(model, None, times, method=method, rtol=peers.RTOL, atol=peers.ATOL).y.numpy(force=True)


def race(*runs: Callable[[], np.ndarray]) -> tuple[list[float], float]:
    """Each run's best time in ms, over three turns of half a second, and the largest relative gap in the answers."""
    first = [timed(run) for run in runs]
    times = [[seconds] for seconds, _ in first]
    for turn in range(1, 4):
        for run, own in zip(runs, times, strict=True):
            while len(own) < 2 or sum(own[1:]) < 0.5 * turn:
                own.append(timed(run)[0])
    gap = max(np.abs(answer - first[0][1]).max() for _, answer in first) / np.abs(first[0][1]).max()
    return [1e3 * min(own) for own in times], float(gap)


def matrix_equations(device: torch.device) -> None:
    default, integrating, paper = [], [], []
    for size in SIZES:
        parts = equation_parts(size)
        problem, start = tz.MatrixEquation(*signals(parts, device)), peers.gznn_start(parts)
        for gain in (1000.0, 10.0):
            model, diffrax = tz.GZNN(problem, gain), peers.jitted(peers.gznn_field, parts, start, gain)
            (fast, peer), gap = race(ours(model), diffrax)
            default.append([size, round(gain), fast, peer, peer / fast, gap])
        (slow, plain), gap = race(ours(model, "dopri5"), lambda: peers.gznn_torchdiffeq(parts, gain))  # noqa: B023
        integrating.append([size, slow, plain, slow / plain, slow / peer, gap])
        if size != SIZES[-1]:
            (fast, dense), gap = race(ours(model), lambda: peers.gznn_mass_matrix(parts, gain))  # noqa: B023
            paper.append([size, fast, dense, dense / fast, gap])
    report(
        "GZNN against compiled diffrax", ["m, n, k, h", "gain", "ours, ms", "diffrax, ms", "speed-up", "gap"], default
    )
    report("GZNN against the dense mass matrix", ["m, n, k, h", "ours, ms", "SciPy, ms", "speed-up", "gap"], paper)
    header = ["m, n, k, h", "ours, ms", "by hand, ms", "time over by hand", "time over diffrax", "gap"]
    report('GZNN with method="dopri5" against plain torchdiffeq', header, integrating)


def batches(device: torch.device) -> None:
    problem = tz.MatrixEquation(*signals(equation_parts(SIZES[0]), device))
    gains = torch.linspace(1, 20, 256, dtype=torch.float64, device=device)
    together = best_time(ours(tz.GZNN(problem, gains), "dopri5"), 2)
    loop, _ = timed(lambda: [ours(tz.GZNN(problem, gain), "dopri5")() for gain in gains])
    report(
        "256 gains from 1 to 20, integrated", ["batch, s", "loop, s", "speed-up"], [[together, loop, loop / together]]
    )


def other_problems(device: torch.device) -> None:
    sylvester = peers.waves((16, 16), (16, 16), (16, 16), shift=(4, 4, 0))
    cases = {
        "Sylvester, 16 x 16": (
            lambda: tz.Sylvester(*signals(sylvester, device)),
            peers.jitted(peers.sylvester_field, sylvester, np.zeros((16, 16)), 10.0),
        ),
    }
    rows = []
    for name, (build, diffrax) in cases.items():
        cold, compiled = timed(lambda: ours(tz.ZNN(build()))())[0], timed(diffrax)[0]  # noqa: B023
        (warm, peer), gap = race(ours(tz.ZNN(build())), diffrax)
        rows.append([name, 1e3 * cold, 1e3 * compiled, cold / compiled, warm, peer, warm / peer, gap])
    header = ["problem", "ours first, ms", "diffrax first, ms", "ratio", "ours again, ms", "diffrax again, ms", "ratio"]
    report("ZNN against diffrax, with and without its compilation", [*header, "gap"], rows)


def stiff(device: torch.device) -> None:
    (part,) = peers.waves((6, 4))
    (A,) = signals([part], device)
    gain = 1e8 / (np.linalg.norm(part[0], 2) ** 4 + 2) ** 3
    models = {
        f"IMRNN, fastest rate 1e8, {kind} 6 x 4 A, {type(activation).__name__}": tz.IMRNN(
            tz.Pseudoinverse(matrix), gain, 2.0, 3, activation=activation
        )
        for kind, matrix in (("constant", A(torch.zeros(()))), ("moving", A))
        for activation in (tz.activations.Linear(), tz.activations.PowerSigmoid(), tz.activations.SignBiPower())
    }
    for size in SIZES[:2]:
        models[f"GNN, gain 1e6, {size}"] = tz.GNN(tz.MatrixEquation(*signals(equation_parts(size), device)), 1e6)
    rows = []
    for name, model in models.items():
        seconds, sol = timed(lambda: tz.solve(model, None, peers.TIMES))  # noqa: B023
        rows.append([name, seconds, sol.stats["method"], float((sol.y[-1] - model.problem.solution(10.0)).norm())])
    report("Stiff networks at default settings", ["case", "s", "method", "final distance"], rows)


def result_size(size: tuple[int, ...], points: int) -> float:
    torch.set_num_threads(1)
    model = tz.GZNN(tz.MatrixEquation(*signals(equation_parts(size), torch.device("cpu"))))
    return ours(model, times=np.linspace(0, 10, points))().nbytes / 2**20


def memory() -> None:
    rows = []
    for size, points in [(SIZES[1], 201), (SIZES[1], 2001), (SIZES[1], 20_001), ((512, 384, 256, 384), 201)]:
        seconds, peak, result = in_fresh_process(result_size, size, points)
        rows.append([size, points, seconds, round(peak), round(peak - result)])
    report("Memory of the whole process", ["m, n, k, h", "times", "s", "peak, MiB", "beyond the result, MiB"], rows)


def main() -> None:
    device = setup(__doc__)
    # These come first, so that neither side has started up before its first call.
    other_problems(device)
    matrix_equations(device)
    batches(device)
    stiff(device)
    memory()


if __name__ == "__main__":
    main()
