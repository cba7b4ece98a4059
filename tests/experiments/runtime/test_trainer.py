import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SMALL = "train", "device=cpu", "data.samples=50", "fit.epochs=4", "fit.members=1"


def rmse(folder):
    return json.loads(Path(folder, "metrics.json").read_text())["rmse"]


@pytest.mark.parametrize("form", ["+callbacks.mine={}", "+trainer.callbacks=[{}]"])
def test_a_users_callback_runs_beside_ours(invoke, form):
    status, _ = invoke(*SMALL, form.format("{_target_:toy_callbacks.Counter,path:epochs.txt}"), "hydra.run.dir=out")
    assert status == 0 and int(Path("epochs.txt").read_text()) > 0 and Path("out/last.ckpt").exists()


def test_a_users_logger_replaces_ours(invoke):
    logger = "+loggers.csv={_target_:lightning.pytorch.loggers.CSVLogger,save_dir:curves}"
    status, _ = invoke(*SMALL, logger, "~loggers.tensorboard", "~callbacks.checkpoint", "hydra.run.dir=out")
    (file,) = Path("curves").rglob("metrics.csv")
    assert status == 0 and any(name.startswith("train/") for name in pd.read_csv(file))
    assert not list(Path("out").rglob("*.ckpt"))


def sigterm_at(epoch):
    return f"+callbacks.stop={{_target_:toy_callbacks.Sigterm,epoch:{epoch}}}"


def test_sigterm_leaves_a_checkpoint_that_resumes_exactly(invoke):
    status, output = invoke(*SMALL, sigterm_at(1), "hydra.run.dir=out")
    assert status == 143 and "Stopped by SIGTERM" in output and "resume=" in output and "Traceback" not in output
    assert not Path("out/metrics.json").exists() and not Path("out/model.pt").exists()
    assert torch.load("out/last.ckpt", weights_only=True)["epoch"] == 1

    assert invoke(*SMALL, "resume=out/last.ckpt", "hydra.run.dir=out")[0] == 0
    assert invoke(*SMALL, "hydra.run.dir=whole")[0] == 0
    assert rmse("out") == rmse("whole") and Path("out/earlier/1/last.ckpt").exists()
    assert not Path("out/error.txt").exists()


def test_sigterm_without_the_checkpoint_callback_is_no_success(invoke):
    status, output = invoke(*SMALL, sigterm_at(1), "~callbacks.checkpoint")
    assert status == 143 and "Stopped by SIGTERM" in output and "resume=" not in output


def test_sigterm_to_the_first_process_stops_all_of_ddp(start):
    process = start(*SMALL, "trainer=ddp", sigterm_at(1), "hydra.run.dir=out")
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 143 and output.count("Stopped by SIGTERM") == 1 and "Traceback" not in output
    assert torch.load("out/last.ckpt", weights_only=True)["epoch"] == 1


def test_one_process_ignores_slurms_variables_and_stray_checkpoints(invoke, start):
    assert invoke(*SMALL, "hydra.run.dir=plain")[0] == 0
    for folder in (".", "out"):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "hpc_ckpt_1.ckpt").write_text("of another job")
    slurm = {"NTASKS": "4", "PROCID": "2", "LOCALID": "2", "NODEID": "0", "JOB_ID": "7", "JOB_NAME": "fit"}
    process = start(*SMALL, "hydra.run.dir=out", **{f"SLURM_{name}": value for name, value in slurm.items()})
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert rmse("out") == rmse("plain") and Path("out/last.ckpt").exists()
    assert any(tag.startswith("train/") for tag in EventAccumulator("out").Reload().Tags()["scalars"])
