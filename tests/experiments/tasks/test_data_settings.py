import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import torchznn as tz

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = ["data=file", "data.dt=1", "fit.members=1", "fit.epochs=1"]


def log(seed):
    u = np.random.default_rng(seed).uniform(-2, 2, 20).repeat(3)
    return pd.DataFrame({"u": u, "Höhe": lfilter([0, 0.4], [1, -0.6], u)})


def test_the_readers_arguments_are_settings(run_task):
    log(0).to_csv("log.csv", index=False, sep="~", decimal=",", encoding="cp1252")
    dialect = ["data.sep='~'", "data.decimal=comma", "data.encoding=cp1252"]
    metrics, folder = run_task("train", *QUICK, "data.path=log.csv", "data.inputs=u", "data.outputs='Höhe'", *dialect)
    assert metrics["rmse"] < 1e-8

    log(1).to_csv("new.csv", index=False, header=False, sep=";")
    columns = ["data.path=new.csv", "data.inputs=0", "data.outputs=1", "data.dt=1"]
    dialect = ["data.header=null", "data.sep=semicolon"]
    metrics, _ = run_task("train", "experiment=predict", f"checkpoint={folder / 'model.pt'}", *columns, *dialect)
    assert metrics["prediction_rmse"] < 1e-8


def test_another_sheet_is_held_out_and_the_same_one_is_not(run_task):
    with pd.ExcelWriter("log.xlsx") as book:
        for seed in (1, 2):
            log(seed).to_excel(book, sheet_name=f"run{seed}", index=False)
    settings = [*QUICK, "data.path=log.xlsx", "data.inputs=0", "data.outputs=1"]
    assert run_task("train", *settings, "data.test.sheet=run2")[0]["test_rmse"] < 1e-8
    with pytest.raises(tz.InputError, match="rows within the training data"):
        run_task("train", *settings, "data.test.sheet=run1")
