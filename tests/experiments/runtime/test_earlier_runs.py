import json
import math
from pathlib import Path

import pandas as pd
import pytest

from torchznn.experiments.runtime.earlier_runs import claim


def contents(folder):
    """The bytes of each file that shows in the folder, apart from those under earlier/."""
    files = {file.relative_to(folder): file for file in Path(folder).rglob("[!.]*") if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if name.parts[0] != "earlier"}


def residual(folder):
    return json.loads(Path(folder, "metrics.json").read_text())["residual"]


def test_each_earlier_run_is_kept_whole_and_apart(invoke):
    invoke("simulate", "toy", "rate=1", "draw=true", "hydra.run.dir=out")
    first = contents("out")
    Path("out/notes.txt").write_text("mine")
    status, output = invoke("simulate", "toy", "rate=-1", "hydra.run.dir=out")
    assert status == 1 and "earlier/1" in output and contents("out/earlier/1") == first
    assert not Path("out/metrics.json").exists() and not Path("out/error.png").exists()

    invoke("simulate", "toy", "rate=3", "hydra.run.dir=out")
    assert residual("out") == pytest.approx(math.exp(-3)) and len(list(Path("out").glob("events.*"))) == 1
    assert Path("out/earlier/2/error.txt").exists() and not Path("out/error.txt").exists()
    assert Path("out/notes.txt").read_text() == "mine"
    assert "rate=1" in Path("out/earlier/1/.hydra/overrides.yaml").read_text()


def test_a_sweep_does_not_mix_with_an_earlier_one(invoke):
    invoke("simulate", "-m", "toy", "rate=1,2,3", "hydra.sweep.dir=out")
    first = contents("out")
    invoke("simulate", "-m", "toy", "rate=1,4", "hydra.sweep.dir=out")
    assert contents("out/earlier/1") == first and pd.read_csv("out/summary.csv").rate.tolist() == [1, 4]
    assert sorted(folder.name for folder in Path("out").glob("*_rate-*")) == ["0_rate-1", "1_rate-4"]


def test_a_run_of_the_first_release_is_set_aside(invoke):
    Path("out/.hydra").mkdir(parents=True)
    for name in ("config.yaml", "model.pt"):
        Path("out", name).write_text("old")
    assert invoke("simulate", "toy", "hydra.run.dir=out")[0] == 0
    assert set(contents("out/earlier/1").values()) == {b"old"} and not Path("out/model.pt").exists()


def test_a_users_own_file_is_never_overwritten(invoke):
    for name in ("error.png", "metrics.json", "data.csv"):
        Path(name).write_text("mine")
    for rate in (1, 2):
        assert invoke("simulate", "toy", "draw=true", f"rate={rate}", "hydra.run.dir=.")[0] == 0
    mine = sorted(file.name for file in Path().rglob("*") if file.is_file() and file.read_bytes() == b"mine")
    assert mine == ["data.csv", "error.png", "metrics.json"] and Path("data.csv").exists()
    kept = sorted(
        json.loads(file.read_text())["residual"] for file in Path().rglob("m*.json") if file.stat().st_size > 4
    )
    assert kept == pytest.approx([math.exp(-2), math.exp(-1)])


def test_a_users_config_and_a_folder_in_use_are_refused(invoke):
    Path("config.yaml").write_text("mine")
    assert "would overwrite your" in invoke("simulate", "toy", "hydra.run.dir=.")[1]
    assert Path("config.yaml").read_text() == "mine"
    with claim(Path("out")):
        status, output = invoke("simulate", "toy", "hydra.run.dir=out")
    assert status == 1 and "Another run is still writing" in output and not Path("out/.hydra").exists()
