"""Two ways to run a command as a user would."""

import gc
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchznn.experiments import cli

ROOT = Path(__file__).parents[2]
TOY = Path(__file__).with_name("toy")
PYTHONPATH = f"{TOY}{os.pathsep}{ROOT}"


def _words(arguments):
    """The word "toy" stands for the experiment in toy/, and flags must come before settings."""
    words = ["experiment=toy" if word == "toy" else word for word in arguments]
    return [f"--config-dir={TOY}"] * ("toy" in arguments) + words


@pytest.fixture
def start():
    """Start a command in a process of its own, with stderr in its stdout."""

    def run(command, *arguments, **environment):
        return subprocess.Popen(
            [sys.executable, str(ROOT / f"{command}.py"), *_words(arguments)],
            env={**os.environ, "PYTHONPATH": PYTHONPATH, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run


@pytest.fixture
def invoke(monkeypatch, capsys):
    """Run a command in this process, which saves importing torch: `status, output = invoke("simulate", ...)`."""
    monkeypatch.syspath_prepend(TOY)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(gc, "freeze", lambda: None)

    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", [f"{command}.py", *_words(arguments)])
        status = 0
        try:
            getattr(cli, command)()
        except SystemExit as stop:
            status = stop.code
        output = "".join(capsys.readouterr())
        return (1, output + status) if isinstance(status, str) else (status, output)

    return run
