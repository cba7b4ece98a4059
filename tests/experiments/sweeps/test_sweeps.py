import math
import os
from pathlib import Path

import pandas as pd
import pytest

from torchznn.experiments import cli
from torchznn.experiments.sweeps.callback import Outcome
from torchznn.experiments.sweeps.figure import comparison


def check(rates, status, output):
    """One job had the rate -1; all the others must be done, each with its own answer."""
    table = pd.read_csv("out/summary.csv")
    bad = rates.index(-1)
    assert status == 1 and "Traceback" not in output
    assert f"Job {bad} (rate=-1) failed: rate must be a positive number" in output
    assert table.rate.tolist() == rates and table.index[table.status == "failed"].tolist() == [bad]
    done = table.drop(bad)
    assert done.residual.tolist() == pytest.approx([math.exp(-rate) for rate in done.rate])
    assert all(Path("out", folder, "metrics.json").exists() for folder in done.folder)
    assert Path("out/comparison.png").read_bytes().startswith(b"\x89PNG")


def sweep(rates):
    return "simulate", "-m", "toy", f"rate={','.join(map(str, rates))}", "hydra.sweep.dir=out"


def test_a_bad_value_stops_no_other_job_or_batch(invoke):
    rates = [1, -1, *range(2, 24)]
    check(rates, *invoke(*sweep(rates), "hydra.sweeper.max_batch_size=5"))


def test_a_bad_value_under_joblib(start):
    rates = [1, -1, 2, 3]
    process = start(*sweep(rates), "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    output = process.communicate(timeout=300)[0]
    check(rates, process.returncode, output)
    assert pd.read_csv("out/summary.csv").worker.isin([0, 1]).sum() == 3


def test_neither_a_killed_job_nor_a_bad_value_stops_another_under_submitit(start):
    process = start(*sweep([9999, -1, 1]), "hydra/launcher=submitit_local")
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 1 and "Job 0 (rate=9999) failed: It did not finish" in output
    assert "Job 1 (rate=-1) failed: rate must be" in output
    assert pd.read_csv("out/summary.csv").status.tolist() == ["failed", "failed", "done"]


def test_the_slurm_config_submits_one_array(start, tmp_path):
    for name in ("srun", "sbatch"):
        (tmp_path / name).write_text('#!/bin/sh\ncp "$1" submitted.sh\necho "no cluster here" >&2\nexit 1\n')
        (tmp_path / name).chmod(0o755)
    arguments = "hydra/launcher=slurm", "hydra.launcher.partition=gpu", "hydra.launcher.gpus_per_node=1"
    process = start(*sweep([1, 2, 3]), *arguments, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 1 and "no cluster here" in output and "Traceback" not in output
    script = Path("submitted.sh").read_text()
    assert all(f"#SBATCH --{flag}" in script for flag in ("array=0-2", "partition=gpu", "gpus-per-node=1", "mem=8GB"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("experiment=toy,tyo", "There is no experiment=tyo."),
        ("samples=5,6,many", "samples must be a whole number; got 'many'."),
        ("device=cpu,gpu", "device=gpu is not available."),
        ("sample=5,6", "There is no setting sample."),
    ],
)
def test_a_mistake_stops_a_sweep_before_its_first_job(invoke, mistake, message):
    status, output = invoke(*sweep([1, 2]), mistake, "hydra.sweeper.max_batch_size=1")
    assert status == 1 and output.startswith(f"Error: {message}") and not Path("out").exists()


def test_the_sweeper_gets_the_objective(invoke, monkeypatch):
    returned, job = [], cli.job
    monkeypatch.setattr(cli, "job", lambda config: returned.append(job(config)))
    invoke(*sweep([2, -1]))
    assert returned == pytest.approx([math.exp(-2), math.nan], nan_ok=True)


def test_a_reused_folder_and_text_that_stays_text(invoke):
    invoke(*sweep([1, 2, -1]))
    status, output = invoke(*sweep([1]), "plant.note='=1+1','../[b]$^$'")
    table = pd.read_csv("out/summary.csv")
    assert status == 0 and "../[b]$^$" in output
    assert table["plant.note"].tolist() == ["'=1+1", "../[b]$^$"]
    assert table.folder.tolist() == ["0_note-_1+1", "1_note-_b"]


def outcomes(*rows):
    return [
        Outcome(job, settings, "", "error", {"error": error}, None, "It failed." if error is None else None)
        for job, (settings, error) in enumerate(rows)
    ]


def test_the_figure_draws_the_median_over_seeds_against_a_numeric_setting():
    rows = [
        ({"model": model, "gain": str(gain), "seed": str(seed)}, scale * seed / gain)
        for model, scale in (("a", 1), ("b", 2))
        for gain in (100, 1, 10)
        for seed in (1, 2, 9)
    ]
    (axes,) = comparison(outcomes(*rows), ["model", "gain", "seed"]).axes
    curves = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert curves["model=b"] == [[1, 4], [10, 0.4], [100, 0.04]]
    assert (axes.get_xlabel(), axes.get_xscale(), axes.get_yscale()) == ("gain", "log", "log")


def test_the_figure_has_a_row_for_each_choice():
    (axes,) = comparison(outcomes(({"model": "a"}, 0.0), ({"model": "b"}, None)), ["model"]).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["model=a", "model=b"]
    assert [text.get_text() for text in axes.texts] == ["failed"] and axes.get_xscale() == "linear"
