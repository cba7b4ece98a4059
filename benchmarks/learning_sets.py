"""The measured data sets and their splits. Each is looked for by its file's name, anywhere under a folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import torchznn as tz


@dataclass
class Benchmark:
    """The first `start` rows of each test record start the model, and `unit` scales the reported error."""

    training: list[tz.Recording]
    tests: dict[str, tz.Recording]
    start: int = 50
    unit: float = 1.0


def _find(folder: Path, name: str) -> Path:
    return next(folder.rglob(name))


def silverbox(folder: Path) -> Benchmark:
    data = tz.Recording.read(_find(folder, "SNLS80mV.csv"), "V1", "V2", dt=1 / 610.35)
    tests = {"multisine": data[105712:127400], "arrow": data[100:40575], "arrow, no extrapolation": data[100:32100]}
    return Benchmark([data[40650:105712]], tests, unit=1e3)


def tanks(folder: Path) -> Benchmark:
    path = _find(folder, "dataBenchmark.csv")
    training, test = (tz.Recording.read(path, f"u{part}", f"y{part}", dt=4) for part in ("Est", "Val"))
    return Benchmark([training], {"": test})


def emps(folder: Path) -> Benchmark:
    paths = (_find(folder, name) for name in ("DATA_EMPS.mat", "DATA_EMPS_PULSES.mat"))
    training, test = (tz.Recording.read(path, "vir", "qm", dt=1e-3) for path in paths)
    return Benchmark([training], {"": test}, start=20, unit=1e3)


def drone(folder: Path) -> Benchmark:
    paths = (_find(folder, name) for name in ("sinal4_*.csv", "sinal2_*.csv"))
    training, test = (tz.Recording.read(path, "Controle_u", "Saida_y", dt=0.01) for path in paths)
    return Benchmark([training], {"": test})


def f16(folder: Path) -> Benchmark:
    paths = (_find(folder, f"F16Data_FullMSine_Level{level}.csv") for level in ("3", "4_Validation"))
    training, test = (tz.Recording.read(path, "Force", "Acceleration1", dt=1 / 400) for path in paths)
    return Benchmark([training], {"": test})


def drives(folder: Path) -> Benchmark:
    path = _find(folder, "DATAUNIF.csv")
    runs = [tz.Recording.read(path, f"u{number}", f"z{number}", dt=0.02) for number in (11, 12)]
    return Benchmark([run[:400] for run in runs], {"z11": runs[0][400:], "z12": runs[1][400:]}, start=10)


def damper(folder: Path) -> Benchmark:
    data = tz.Recording.read(_find(folder, "boucwen_*.csv"), ["E", "v"], "f", dt=1.0)
    return Benchmark([data[400:2000]], {"": data[2001:3600]})


def _daisy(name: str, inputs: list[int], outputs: list[int], rows: int) -> Callable[[Path], Benchmark]:
    """A set whose first rows train. The test is the rest, started by the 50 rows before it."""

    def read(folder: Path) -> Benchmark:
        table = np.loadtxt(_find(folder, name))
        data = tz.Recording(table[:, outputs], table[:, inputs], 1.0)
        return Benchmark([data[:rows]], {"": data[rows - 50 :]})

    return read


SETS: dict[str, Callable[[Path], Benchmark]] = {
    "silverbox": silverbox,
    "tanks": tanks,
    "emps": emps,
    "drone": drone,
    "f16": f16,
    "drives": drives,
    "damper": damper,
    "arm": _daisy("robot_arm.dat", [0], [1], 800),
    "dryer": _daisy("dryer.dat", [0], [1], 500),
    "ph": _daisy("pHdata.dat", [1, 2], [3], 1400),
    "furnace": _daisy("glassfurnace.dat", [1, 2, 3], [4, 5, 6, 7, 8, 9], 870),
    "exchanger": _daisy("exchanger.dat", [1], [2], 3000),
    "steam": _daisy("steamgen.dat", [1, 2, 3, 4], [5, 6, 7, 8], 6400),
}
