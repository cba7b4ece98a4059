import time
from pathlib import Path

import pandas as pd
import pytest
from omegaconf import OmegaConf

import torchznn as tz
from torchznn.experiments.sweeps import launchers


def test_each_slot_begins_at_its_own_card():
    cards = ["4", "5", "6", "7"]
    assert [launchers.cards_of_slot(cards, slot, None)[0] for slot in range(5)] == ["4", "5", "6", "7", "4"]
    assert [launchers.cards_of_slot(cards, slot, 2) for slot in range(3)] == [["4", "5"], ["6", "7"], ["4", "5"]]
    assert launchers.cards_of_slot(cards, 1, 0) == launchers.cards_of_slot([], 1, None) == []
    with pytest.raises(tz.InputError, match="gpus_per_node=1, but PyTorch finds 0"):
        launchers.cards_of_slot([], 0, 1)


def test_local_jobs_get_the_cards_that_the_user_was_given(invoke, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    local = "hydra/launcher=submitit_local", "hydra.launcher.gpus_per_node=1", "hydra.sweeper.max_batch_size=2"
    assert invoke("simulate", "-m", "toy", "rate=1,2", "hydra.sweep.dir=out", *local)[0] == 0
    assert pd.read_csv("out/summary.csv").cards.tolist() == [5, 3]


@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
def test_sigterm_ends_a_sweep_and_its_jobs(start, launcher):
    arguments = "rate=1,8888,2", f"hydra/launcher={launcher}", "hydra.sweeper.max_batch_size=1"
    process = start("simulate", "-m", "toy", *arguments, "hydra.sweep.dir=out")
    while not Path("out/1_rate-8888/waiting").exists() and process.poll() is None:
        time.sleep(0.05)
    process.terminate()
    output = process.communicate(timeout=50)[0]
    table = pd.read_csv("out/summary.csv")
    assert process.returncode == 143 and "Traceback" not in output
    assert table.status.tolist() == ["done", "failed"] and table.error[1] == "Stopped by SIGTERM."


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_failed_jobs_do_not_end_an_optuna_sweep(invoke, direction):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    settings = {"n_trials": 8, "n_jobs": 1, "direction": direction, "sampler.seed": 0}
    sweeper = ["hydra/sweeper=optuna", *(f"hydra.sweeper.{key}={value}" for key, value in settings.items())]
    status, output = invoke("simulate", "-m", "toy", "rate=interval(-3,2)", *sweeper, "hydra.sweep.dir=out")
    table = pd.read_csv("out/summary.csv")
    assert status == 1 and "of 8 jobs failed" in output and set(table.status) == {"done", "failed"}
    best = table.residual.min() if direction == "minimize" else table.residual.max()
    assert OmegaConf.load("out/optimization_results.yaml").best_value == pytest.approx(best)
