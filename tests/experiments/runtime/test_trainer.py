import json
from pathlib import Path

import pandas as pd
import pytest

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
