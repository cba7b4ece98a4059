"""Fixtures for the tests and for the examples in docstrings."""

import math
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchznn as tz

os.environ["MPLBACKEND"] = "Agg"
# Tests run side by side, one to a core; this reaches the commands that they start too.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ROOT = Path(__file__).parent


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _scratch(doctest_namespace, tmp_path, monkeypatch):
    """Every test starts from the same seed, in an empty working directory."""
    doctest_namespace.update(tz=tz, torch=torch, math=math)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def shared_data():
    """The folder of third-party data beside the checkout. Tests that need it skip without it."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the measured data in ../shared/data")
    return folder


@pytest.fixture
def run_task(tmp_path):
    """Run a command in this process: `metrics, folder = run_task("simulate", "model=dznn")`."""
    from hydra import compose, initialize_config_dir

    from torchznn.experiments.cli import CONFIGS, execute

    def run(command, *overrides):
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            config = compose(command, ["device=cpu", *overrides])
        folder = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        return execute(config, folder), folder

    return run
