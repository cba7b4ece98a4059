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


def pytest_addoption(parser):
    parser.addoption(
        "--second-device",
        action="store_true",
        help="run only the tests for accelerators, on a simulated one; it cannot be removed from a process again",
    )


def pytest_configure(config):
    # Autograd knows only the devices that exist when it first runs, which may be while the tests are collected.
    if config.getoption("--second-device") and torch.__version__.startswith("2.13."):
        from tests import second_device

        second_device.install()


def _needs_accelerator(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "accelerator" in getattr(item, "fixturenames", ()) or parameters.get("device") == "accelerator"


def pytest_collection_modifyitems(config, items):
    if config.getoption("--second-device"):
        items[:] = filter(_needs_accelerator, list(items))


@pytest.fixture
def accelerator(request):
    """The name of a device other than the CPU: "cuda", or the simulated one under --second-device."""
    if not request.config.getoption("--second-device"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return "cuda"
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the simulated device rests on private parts of torch 2.13")
    from tests import second_device

    return second_device.NAME


@pytest.fixture
def device_counts(accelerator):
    """`with device_counts() as counts:` counts the launches, waits and uploads on the simulated device."""
    if accelerator == "cuda":
        pytest.skip("only the simulated device counts its work")
    from tests.second_device import second_device

    return second_device


@pytest.fixture(params=["cpu", "accelerator"])
def device(request):
    """The CPU, and then the accelerator."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("accelerator")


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

    from torchznn.experiments.jobs import execute
    from torchznn.experiments.runtime.catalog import CONFIGS

    def run(command, *overrides):
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            config = compose(command, ["device=cpu", *overrides])
        folder = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        return execute(config, folder), folder

    return run
