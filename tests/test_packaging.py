"""The wheel that the sdist gives runs both commands, away from the checkout."""

import configparser
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def names(folder, pattern):
    return {file.relative_to(folder) for file in folder.rglob(pattern)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked wheel, which is all that installing a pure wheel does, scripts apart."""
    build = pytest.importorskip("hatchling.build")
    folder = tmp_path_factory.mktemp("package")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        sdist = folder / build.build_sdist(str(folder))
        with tarfile.open(sdist) as archive:
            archive.extractall(folder, filter="data")
        patch.chdir(folder / sdist.name.removesuffix(".tar.gz"))
        with zipfile.ZipFile(folder / build.build_wheel(str(folder))) as wheel:
            wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_is_whole(site):
    assert names(site / "torchznn/conf", "*.yaml") == names(ROOT / "conf", "*.yaml")
    for pattern in ("*.py", "*.pyi", "py.typed"):
        assert names(site / "torchznn", pattern) == names(ROOT / "torchznn", pattern)
    # With an __init__.py, this folder would hide Hydra's other plugins.
    assert names(site / "hydra_plugins", "*.py") == {Path("_torchznn_launchers.py")}


@pytest.mark.parametrize(
    ("script", "arguments", "metric"),
    [("torchznn-simulate", [], "residual"), ("torchznn-train", ["fit.epochs=2", "data.samples=50"], "rmse")],
)
def test_the_commands_run_from_the_wheel(site, script, arguments, metric):
    entries = configparser.ConfigParser()
    entries.read(site.glob("*.dist-info/entry_points.txt"))
    module, function = entries["console_scripts"][script].split(":")
    code = f"import {module} as cli; print(cli.CONFIGS); cli.{function}()"
    command = [sys.executable, "-c", code, "device=cpu", *arguments]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(site)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(site))
    (file,) = Path("logs").glob("*/*/metrics.json")
    assert json.loads(file.read_text())[metric] >= 0
