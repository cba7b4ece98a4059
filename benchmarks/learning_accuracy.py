"""Free-run test error on the measured benchmarks. Give the folder with their files; it takes several minutes."""

import argparse
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torchznn as tz
from benchmarks.common import report, setup

#: The training record, the tests by name, the rows that start a test, and the factor to the reported unit.
Benchmark = tuple[tz.Recording, dict[str, tz.Recording], int, float]

EMPS_OPTIONS = {"integrating": True, "lags": 2, "input_lags": 1, "feedthrough": False, "delay": 0}


def silverbox(folder: Path) -> Benchmark:
    data = tz.Recording.read(next(folder.rglob("SNLS80mV.csv")), "V1", "V2", dt=1 / 610.35)
    tests = {"multisine": data[105712:127400], "arrow": data[100:40575], "arrow, no extrapolation": data[100:32100]}
    return data[40650:105712], {f"{name} (mV)": test for name, test in tests.items()}, 50, 1e3


def tanks(folder: Path) -> Benchmark:
    path = next(folder.rglob("dataBenchmark.csv"))
    train, test = (tz.Recording.read(path, f"u{part}", f"y{part}", dt=4) for part in ("Est", "Val"))
    return train, {"(V)": test}, 50, 1.0


def emps(folder: Path) -> Benchmark:
    paths = (next(folder.rglob(name)) for name in ("DATA_EMPS.mat", "DATA_EMPS_PULSES.mat"))
    train, test = (tz.Recording.read(path, "vir", "qm", dt=1e-3) for path in paths)
    return train, {"(mm)": test}, 20, 1e3


CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    "silverbox": (silverbox, {}),
    "tanks": (tanks, {}),
    "emps": (emps, {}),
    "emps-options": (emps, EMPS_OPTIONS),
}


def main() -> None:
    device = setup(__doc__)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_known_args()[0]
    warnings.simplefilter("ignore")
    for case in arguments.cases:
        read, settings = CASES[case]
        train, tests, start, unit = read(arguments.folder)
        errors, seconds = [], []
        for seed in range(arguments.seeds):
            begun = time.process_time()
            model = tz.fit(train.to(device), seed=seed, progress=False, **settings)
            seconds.append(time.process_time() - begun)
            errors.append([unit * float(model.predict(test, start).rmse) for test in tests.values()])
            print(f"{case}, seed {seed}: {errors[-1]} in {seconds[-1]:.0f} s", file=sys.stderr, flush=True)
        rows = []
        for (name, test), found in zip(tests.items(), zip(*errors, strict=True), strict=True):
            linear = unit * float(model.report.baseline.predict(test, start).rmse)
            rows.append((name, statistics.median(found), min(found), max(found), linear))
        title = f"{case}: {statistics.median(seconds):.0f} CPU seconds a fit, at most {max(seconds):.0f}"
        report(title, ["test", "median", "best", "worst", "linear"], rows)


if __name__ == "__main__":
    main()
