"""Free-run test error of the default fit on measured data, beside jax-sysid's. Give the folder with the files."""

import argparse
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import torchznn as tz
from benchmarks import learning_peer
from benchmarks.common import report, setup
from benchmarks.learning_sets import SETS, Benchmark


class Outcome(NamedTuple):
    """The errors (tests, ny) of one fit, its CPU seconds, and for ours its baseline's errors and its kind."""

    errors: np.ndarray
    seconds: float
    linear: np.ndarray | None = None
    chosen: str = ""


def ours(benchmark: Benchmark, seed: int, device: Any = "cpu") -> Outcome:
    begun = time.process_time()
    model = tz.fit([record.to(device) for record in benchmark.training], seed=seed, progress=False)
    seconds = time.process_time() - begun
    errors, linear = (
        benchmark.unit
        * np.array([each.predict(test, benchmark.start).rmse.tolist() for test in benchmark.tests.values()])
        for each in (model, model.report.baseline)
    )
    (chosen,) = [item["name"] for item in model.report.candidates if item["outcome"] == "chosen"]
    return Outcome(errors, seconds, linear, chosen)


def peer(benchmark: Benchmark, seed: int) -> Outcome:
    begun = time.process_time()
    simulate = learning_peer.fit(benchmark.training, seed)
    seconds = time.process_time() - begun
    misses = (
        (simulate(test, benchmark.start) - test.y.numpy())[benchmark.start :] for test in benchmark.tests.values()
    )
    return Outcome(benchmark.unit * np.array([np.sqrt(np.mean(miss**2, 0)) for miss in misses]), seconds)


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{value:.3g}" for value in values)


def main() -> None:
    device = setup(__doc__)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=1)
    arguments = parser.parse_known_args()[0]
    warnings.simplefilter("ignore")
    rows = []
    for name in arguments.sets:
        benchmark = SETS[name](arguments.folder)
        own = [ours(benchmark, seed, device) for seed in range(arguments.seeds)]
        others = [peer(benchmark, seed) for seed in range(arguments.peer_seeds)]
        for outcome in own + others:
            print(name, outcome, file=sys.stderr, flush=True)
        medians = [
            np.median(values, 0)
            for values in ([x.errors for x in own], [x.linear for x in own], [x.errors for x in others])
        ]
        seconds = [float(np.median([outcome.seconds for outcome in side])) for side in (own, others)]
        for i, test in enumerate(benchmark.tests):
            rows.append((f"{name} {test}", *(_listed(errors[i]) for errors in medians), *seconds, own[0].chosen))
    header = ["test", "torchznn", "linear", "jax-sysid", "our seconds", "its seconds", "chosen with seed 0"]
    report("Median free-run RMSE and CPU seconds", header, rows)


if __name__ == "__main__":
    main()
