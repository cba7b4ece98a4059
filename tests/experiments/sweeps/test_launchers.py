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


#: A stand-in for SLURM, which runs the tasks of an array on this machine.
CLUSTER = {
    "sbatch": """
        cp "$1" submitted.sh
        export SLURM_ARRAY_JOB_ID=50 SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_JOB_NODELIST=localhost
        for task in 0 1; do
            SLURM_JOB_ID=5$task SLURM_ARRAY_TASK_ID=$task bash submitted.sh >$task.log 2>&1 </dev/null &
        done
        echo Submitted batch job 50
    """,
    "srun": 'while [[ $1 != */python* ]]; do shift; done; exec "$@"',
    "sacct": "echo 'JobID|State'",
}


def test_a_slurm_array_reports_each_job(invoke, monkeypatch, tmp_path):
    for name, script in CLUSTER.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    status, output = invoke("simulate", "-m", "toy", "rate=-1,2", "hydra/launcher=slurm", "hydra.sweep.dir=out")
    assert status == 1 and "Job 0 (rate=-1) failed: rate must be" in output and "1_rate-2: residual = 0.1353" in output
    assert "gpus" not in Path("submitted.sh").read_text()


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
