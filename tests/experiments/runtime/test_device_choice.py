"""The choice of a device, on a machine that pretends to have two cards."""

import json
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch

from torchznn.experiments.runtime import workloads
from torchznn.experiments.runtime.devices import choose_device, gains_from_gpu
from torchznn.experiments.runtime.run_folder import Run

LARGE = {"operations": 1e13, "steps": 100}


class TookCard(Exception):
    pass


@pytest.fixture
def current(monkeypatch):
    """The cards that have been made the current one."""
    taken = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    return taken


def run_with(device, **trainer):
    return Run(Path(), choose_device(device, trainer))


@pytest.mark.parametrize(
    ("work", "device"),
    [(LARGE, "cuda:0"), ({"operations": 1e9, "steps": 1}, "cpu"), ({"operations": 1e13, "steps": 1e7}, "cpu")],
)
def test_auto_decides_once_and_says_so(current, capsys, work, device):
    run = run_with("auto")
    assert str(run.device_for(**work)) == str(run.device_for(**LARGE)) == str(run.device) == device
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"device=auto takes {device}:") and len(current) == (device != "cpu")


def test_a_choice_of_the_users_stands(current):
    assert str(run_with("cuda:1").device) == "cuda:1" and str(run_with("cpu").device_for(**LARGE)) == "cpu"
    assert run_with("auto", accelerator="gpu").device.type == run_with("auto", devices=2).device.type == "cuda"
    assert run_with("auto", accelerator="cpu", devices=2).device_for(**LARGE).type == "cpu"


@pytest.mark.parametrize("setting", ["auto", "cuda"])
def test_joblibs_workers_take_the_cards_in_turn(current, monkeypatch, setting):
    for number in (1, 2, 3):
        monkeypatch.setattr(multiprocessing.current_process(), "name", f"LokyProcess-{number}")
        assert run_with(setting).device_for(**LARGE) == current[-1]
    assert [device.index for device in current] == [0, 1, 0]


def test_the_default_run_stays_on_the_cpu_and_records_it(current, invoke):
    status, output = invoke("simulate", "hydra.run.dir=out")
    assert status == 0 and "device=auto takes cpu" in output and not current
    assert json.loads(Path("out/metrics.json").read_text())["device"] == "cpu"


@pytest.mark.parametrize(
    "arguments",
    [
        ["simulate", "problem=file", "problem.path=large.npz", "time.points=2001"],
        ["simulate", "experiment=tracker", "path=long.npz"],
        ["simulate", "experiment=hopfield_4_1", "hopfield.starts=1e10"],
        ["train", "model.hidden=[100,100]"],
        [
            "train",
            "data=file",
            "data.path=log.npz",
            "data.inputs=[u]",
            "data.outputs=[y]",
            "data.dt=1",
            "model.hidden=500",
        ],
    ],
    ids=lambda arguments: arguments[1],
)
def test_large_work_asks_for_a_card(current, monkeypatch, run_task, arguments):
    def take(device):
        raise TookCard

    monkeypatch.setattr(torch.cuda, "set_device", take)
    np.savez("large.npz", t=[0.0, 1.0], A=np.eye(400), B=np.eye(400))
    np.savez("long.npz", t=np.arange(1000.0), A=np.eye(400))
    np.savez("log.npz", u=np.sin(np.arange(2000.0)), y=np.cos(np.arange(2000.0)))
    with pytest.raises(TookCard):
        run_task(*arguments, "device=auto")


@pytest.mark.parametrize(
    "work",
    [
        workloads.matrix_equation([(128, 96), (64, 96), (128, 96)], 201),
        workloads.matrix_equation([(8, 6)], 10**8),
        workloads.fit({}, {"rows": 12000, "members": 8}, samples=65000, inputs=1, outputs=1),
        workloads.fit({"hidden": "many"}, {"optimizer": "adam", "rows": None}, samples=10**6, inputs=2, outputs=2),
        workloads.hopfield(4096, 500, "serial"),
        workloads.delayed_networks(1024, 1000.0),
    ],
)
def test_small_or_sequential_work_does_not(work):
    assert not gains_from_gpu(*work)
