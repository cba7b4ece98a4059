"""Delayed Clifford-valued networks against jitcdde, their growth with the span, and the time to certify."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

import torchznn as tz
from benchmarks.common import best_time, in_fresh_process, report, setup, timed

ALGEBRA = tz.Clifford(0, 3)
TIMES = np.linspace(0, 10, 101)
ACCURACY = 1e-5
TOLERANCES = np.geomspace(1e-5, 1e-10, 31).tolist()
# The peer runs start by start, so this many are timed and stand for a larger batch. Both sides are judged on them.
SAMPLE = 32


def weights(neurons: int) -> list[np.ndarray]:
    """The chaotic example for two neurons; for more, random weights of about the same gain."""
    if neurons == 2:
        example = yaml.safe_load((Path(__file__).parents[1] / "conf/experiment/clifford_chaotic.yaml").read_text())
        return [np.array(example["network"][name], dtype=float) for name in "ABG"]
    random = np.random.default_rng(0)
    return [random.normal(size=(neurons, neurons, 8)) * size * (2 / neurons) ** 0.5 for size in (2.5, 1.2, 0.4)]


def network(neurons: int, step: float | None = None) -> tz.CliffordHopfield:
    return tz.CliffordHopfield(
        ALGEBRA,
        1.0,
        *weights(neurons),
        activation=lambda x: 0.5 * torch.tanh(x / 2),
        lipschitz=0.25,
        leakage_delay=0.6,
        delay="0.8 * abs(sin(t))",
        max_delay=0.8,
        kernel=tz.ExponentialKernel(2.0),
        timescale=tz.TimeScale.discrete(step) if step else None,
    )


def loosest(run: Callable[[np.ndarray, float], np.ndarray], starts: np.ndarray, exact: np.ndarray) -> float:
    """The loosest tolerance at which the median start is accurate, by bisection."""
    low, high = -1, len(TOLERANCES) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if error(run(starts, TOLERANCES[middle]), exact) <= ACCURACY else (middle, high)
    return TOLERANCES[high]


def error(states: np.ndarray, exact: np.ndarray) -> float:
    """Each start's largest error in any coefficient at any time; the median over the starts."""
    return float(np.median(np.abs(states[:, :SAMPLE] - exact).max(axis=(0, 2))))


def against_jitcdde(neurons: int, counts: list[int], device: torch.device) -> list[list[Any]]:
    from benchmarks import clifford_peer

    matrices = [ALGEBRA.real_form(weight).numpy() for weight in weights(neurons)]
    compiling, peer = timed(lambda: clifford_peer.compile_network(*matrices))
    building, net = timed(lambda: network(neurons).to(device))

    def ours(starts: np.ndarray, tolerance: float) -> np.ndarray:
        x0 = torch.from_numpy(starts).to(device).view(-1, neurons, 8)
        return tz.solve(net, x0, TIMES, rtol=tolerance, atol=tolerance).y.flatten(-2).cpu().numpy()

    def theirs(starts: np.ndarray, tolerance: float) -> np.ndarray:
        return np.stack([clifford_peer.run(peer, start, TIMES, tolerance) for start in starts], 1)

    rows = []
    for count in counts:
        starts = np.random.default_rng(1).normal(size=(count, 8 * neurons))
        sample = starts[:SAMPLE]
        exact = ours(sample, 1e-12)
        mine, other = loosest(ours, starts, exact), loosest(theirs, sample, exact)
        seconds = best_time(functools.partial(ours, starts, mine), 2)
        runs = [timed(functools.partial(theirs, sample, other)) for _ in range(2)]
        peer_seconds = min(run[0] for run in runs) * count / len(sample)
        errors = f"{error(ours(starts, mine), exact):.1e} / {error(runs[0][1], exact):.1e}"
        with_setup = (peer_seconds + compiling) / (seconds + building)
        rows.append([8 * neurons, count, errors, seconds, peer_seconds, compiling, peer_seconds / seconds, with_setup])
    return rows


def long_run(span: float, step: float | None) -> float:
    """The seconds for 64 starts with two outputs, so that only the history can grow."""
    torch.set_num_threads(1)
    net, x0 = network(2, step), np.random.default_rng(1).normal(size=(64, 2, 8))
    return timed(lambda: tz.solve(net, x0, [0.0, span], rtol=1e-5, atol=1e-5))[0]


def first_certificate(neurons: int, step: float | None) -> tuple[float, str]:
    """The seconds of a process's first `certify`, which imports cvxpy."""
    torch.set_num_threads(1)
    pair = tz.Synchronization(network(neurons, step), 10.0, 0.1, 0.1, 0.1)
    start = time.perf_counter()
    certificate = pair.certify()
    return time.perf_counter() - start, f"{certificate.test}, rate {certificate.rate:.3g}"


def main() -> None:
    device = setup(__doc__)
    report(
        f"Chaotic network on the reals to t = 10, at a median error of {ACCURACY:g} (seconds)",
        ["real states", "starts", "error, ours / peer", "ours", "jitcdde", "its compilation", "ratio", "with set-up"],
        against_jitcdde(2, [1, 256], device) + against_jitcdde(8, [1, 256], device),
    )
    rows = []
    for name, step, spans in (("reals", None, (20.0, 200.0)), ("0.1Z", 0.1, (200.0, 2000.0))):
        for span in spans:
            _, memory, seconds = in_fresh_process(long_run, span, step)
            rows.append([name, f"{span:g}", seconds, round(memory)])
    report("Growth with the span, for 64 starts", ["scale", "span", "seconds", "peak MiB"], rows)
    rows = [
        [neurons, name, *in_fresh_process(first_certificate, neurons, step)[2]]
        for neurons in (2, 16)
        for name, step in (("reals", None), ("0.1Z", 0.1))
    ]
    report("certify on Cl(0, 3), with the search and the imports", ["neurons", "scale", "seconds", "result"], rows)


if __name__ == "__main__":
    main()
