"""Serial recall beside the hopfieldnetwork package, and the complete attractor map of 20 neurons."""

import functools

import numpy as np
import torch
from hopfieldnetwork import HopfieldNetwork

import torchznn as tz
from benchmarks.common import best_time, in_fresh_process, report, setup, timed


def naive(weights: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """Round robin, one neuron at a time, on whole numbers."""
    states, before = probes.copy(), None
    while not np.array_equal(states, before):
        before = states.copy()
        for i, row in enumerate(weights):
            states[:, i] = np.where(states @ row >= 0, 1, -1)
    return states


def peer_recall(peer: HopfieldNetwork, probes: np.ndarray) -> None:
    for probe in probes:
        peer.set_initial_neurons_state(probe.copy())
        peer.update_neurons(0, "async", run_max=True)


def one_by_one(net: tz.DiscreteHopfield, probes: torch.Tensor, order: str | None) -> None:
    for probe in probes:
        net.run(probe, order=order)


def attractor_map(mode: str) -> tuple[float, int]:
    torch.set_num_threads(1)
    net = tz.DiscreteHopfield(np.random.default_rng(0).normal(size=(20, 20)))
    seconds, found = timed(lambda: net.attractors(mode))
    return seconds, len(found)


def main() -> None:
    device, rows = setup(__doc__), []
    patterns = np.random.default_rng(0).choice([-1.0, 1.0], (50, 1024))
    probes = tz.hopfield.corrupt(patterns[np.arange(256) % 50], 0.2).to(device)
    net = tz.DiscreteHopfield.from_patterns(patterns).to(device)
    peer, plain = HopfieldNetwork(1024), probes.cpu().numpy()
    peer.train_pattern(patterns.T)
    same = np.array_equal(net.run(probes).state.cpu(), naive(net.weights(0).cpu().numpy(), plain))
    cases = {
        "256 probes at once": (256, net.run),
        "single probes, mean of 16": (16, functools.partial(one_by_one, net)),
    }
    for name, (size, work) in cases.items():
        theirs = best_time(functools.partial(peer_recall, peer, plain[:size]), 2)
        ours, shuffled = (best_time(functools.partial(work, probes[:size], order=order)) for order in (None, "random"))
        rows.append([name, 1e3 * ours / size, 1e3 * theirs / size, theirs / ours, theirs / shuffled, same])
    header = [
        "case",
        "torchznn, ms a probe",
        "hopfieldnetwork, ms a probe",
        "speed-up",
        "in the peer's random order",
        "states of a naive loop",
    ]
    report("Serial recall: 1,024 neurons, 50 patterns, 20% flipped", header, rows)
    rows = []
    for mode in ("parallel", "serial"):
        _, memory, (seconds, found) = in_fresh_process(attractor_map, mode)
        rows.append([mode, seconds, round(memory), found])
    report("Attractor map of 20 neurons", ["mode", "seconds", "peak MiB of the process", "attractors"], rows)


if __name__ == "__main__":
    main()
