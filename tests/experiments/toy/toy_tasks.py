"""Small tasks with known answers, for the tests of the command line."""

import os
import signal
import time
import warnings
from dataclasses import dataclass

import torch

import torchznn as tz
from torchznn.core.results.plotting import panels
from torchznn.core.tensors import positive
from torchznn.experiments.runtime.processes import worker_number
from torchznn.experiments.runtime.schema import Settings


@dataclass(kw_only=True)
class PlantSettings:
    note: str


@dataclass(kw_only=True)
class DecaySettings(Settings):
    rate: float
    samples: int
    draw: bool
    plant: PlantSettings


def decay(config: DecaySettings, run):
    if config.rate == 9999:
        os.kill(os.getpid(), signal.SIGKILL)
    if config.rate == 8888:
        run.path("waiting").touch()
        time.sleep(120)
    error = torch.exp(-positive(config.rate, "rate") * torch.linspace(0, 1, config.samples, dtype=torch.float64))
    run.curve("error/residual", error)
    if config.draw:
        run.figure("error", panels()[0])
        warnings.warn("Mind the gap.", stacklevel=1)
    place = {"cards": os.environ.get("CUDA_VISIBLE_DEVICES", ""), "worker": str(worker_number({}))}
    return {"residual": error[-1], "lost": float("nan"), "noise": torch.rand(()), "note": config.plant.note, **place}


def diverge(config, run):
    raise tz.SolverError("It diverged.", 1.0, tz.Recording([1.0, 2.0], dt=1.0))
