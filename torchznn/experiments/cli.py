"""The two commands. A config names its task, a function `(config, run) -> Metrics`, and this runs it."""

import argparse
import contextlib
import gc
import importlib.util
import logging
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.errors import HydraException, InstantiationException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchznn.core.errors import InputError, SolverError, TorchZNNError
from torchznn.core.results.base import Result
from torchznn.core.tensors import count
from torchznn.experiments.runtime import catalog, overrides
from torchznn.experiments.runtime.catalog import CONFIGS
from torchznn.experiments.runtime.processes import is_primary, join
from torchznn.experiments.runtime.run_folder import Metrics, Run, choose_device
from torchznn.experiments.runtime.terminal import show
from torchznn.experiments.sweeps.callback import launcher, summarised
from torchznn.experiments.sweeps.outcome import Outcome


def _task(name: str) -> Callable[[DictConfig, Run], Metrics]:
    """A function of a module in tasks/, one in papers/ under that prefix, or else one of the user's own."""
    module, _, function = name.rpartition(".")
    if module.startswith("papers."):
        module = f"torchznn.experiments.{module}"
    elif (Path(__file__).with_name("tasks") / f"{module}.py").is_file():
        module = f"torchznn.experiments.tasks.{module}"
    if not module or not importlib.util.find_spec(module) or not hasattr(importlib.import_module(module), function):
        raise InputError(f"task={name} must be module.function, in torchznn.experiments.tasks or on Python's path.")
    return getattr(importlib.import_module(module), function)


def _keep_partial(error: SolverError, run: Run) -> None:
    if hasattr(error.partial, "save") and run.primary:
        path = run.folder / ("partial.npz" if isinstance(error.partial, Result) else "partial.pt")
        error.partial.save(path)
        error.args = (f"{error} The result up to there is in {path}.",)
        # What is too short or too wild to draw must not hide the error itself.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            run.figure("partial", error.partial.plot())


def execute(config: DictConfig, folder: Path) -> Metrics:
    """Run the config's task, with `folder` as its run folder."""
    return _execute(config, Run(folder, choose_device(config.device)), {})


def _execute(config: DictConfig, run: Run, typed: Mapping[str, Any]) -> Metrics:
    import matplotlib

    matplotlib.use("Agg")
    folder = run.folder
    config.seed = count(config.seed, "seed", least=0)
    torch.manual_seed(config.seed)
    leaves = overrides.flatten(OmegaConf.to_container(config, resolve=True))
    # Whole matrices would crowd the other settings out of TensorBoard's table.
    settings = {key: value for key, value in leaves if "._" not in key and (len(str(value)) <= 40 or key in typed)}
    if run.primary:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "error.txt").unlink(missing_ok=True)
        OmegaConf.save(config, folder / "config.yaml", resolve=True)
    try:
        returned = _task(str(config.task))(config, run)
        metrics = {name: value.item() if hasattr(value, "item") else value for name, value in returned.items()}
        run.finish({**typed, **settings}, metrics, config.objective)
    except SolverError as error:
        _keep_partial(error, run)
        raise
    finally:
        run.close()
    if run.primary and config.objective is not None and config.objective not in metrics:
        raise InputError(f"objective={config.objective} is not among the metrics in {folder}: {', '.join(metrics)}.")
    return metrics


def _describe(error: Exception, command: str, folder: Path | None = None) -> str:
    if isinstance(error, TorchZNNError):
        return str(error)
    if isinstance(error, HydraException | OmegaConfBaseException):
        return overrides.explain(error, command, sys.argv[1:])
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    where = f"The traceback is in {folder / 'error.txt'}." if folder else "HYDRA_FULL_ERROR=1 shows the traceback."
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.?'):.400}. {where}"


def _warn(message: Warning | str, *details: Any, **more: Any) -> None:
    if is_primary():
        logging.getLogger("torchznn").warning("%s", message)


def _job(config: DictConfig) -> Any:
    """One run. In a sweep it records its outcome and raises nothing, as Hydra would start no further batch."""
    setup = HydraConfig.get()
    command, folder = str(setup.job.config_name), Path(setup.runtime.output_dir)
    sweep = setup.mode == RunMode.MULTIRUN
    typed = dict.fromkeys(text.lstrip("+").partition("=")[0] for text in setup.overrides.task)
    typed |= {group: option for group, option in setup.runtime.choices.items() if not group.startswith("hydra/")}
    join(config.get("trainer") or {})
    outcome = Outcome.begin(setup, str(config.objective or "")) if sweep else None
    hints: list[str] = []
    try:
        hints = overrides.wrong_types(command, setup.overrides.task, config)
        alone = not sweep or launcher(setup) == "basic"
        run = Run(folder, choose_device(config.device), sweep=sweep, alone=alone)
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            metrics = _execute(config, run, typed)
    except Exception as error:
        message = _describe(error, command, folder)
        # Our own messages name the setting; where another library's does not, a value of the wrong kind is the suspect.
        if not isinstance(error, TorchZNNError) or isinstance(error.__cause__, InstantiationException):
            message = " ".join([*hints, message])
        if is_primary():
            (folder / "error.txt").write_text(f"{message}\n\n{traceback.format_exc()}", encoding="utf-8")
        if outcome is None:
            # Hydra would put a line of its own above an exception.
            raise SystemExit(f"Error: {message}" if is_primary() else 1) from error
        outcome.end(setup, error=message)
        return math.nan
    if outcome is not None:
        outcome.curve = run.errors.get(f"error/{config.objective}") or next(iter(run.errors.values()), None)
        outcome.end(setup, metrics=metrics)
    elif is_primary():
        show(["metric", "value"], list(metrics.items()))
        print(f"Saved in {folder}")
    return metrics.get(config.objective)


def _main(command: str) -> None:
    debugging = os.environ.get("HYDRA_FULL_ERROR") == "1"
    # Imports make enough objects to set off many collections, which find nothing.
    gc.set_threshold(50_000)
    if sys.version_info >= (3, 14):
        # Hydra 1.3 gives argparse a help text that is not a string, which Python checks from 3.14 on.
        argparse.ArgumentParser._check_help = lambda self, action: None
    OmegaConf.register_new_resolver("overview", catalog.overview, replace=True)
    try:
        sys.argv[1:] = [overrides.quoted(text, bool({"-m", "--multirun"} & set(sys.argv))) for text in sys.argv[1:]]
        overrides.check_choices(command, sys.argv[1:])
        # With this set, Hydra raises its errors instead of printing them.
        with env_override({"HYDRA_FULL_ERROR": "1"}), summarised():
            hydra.main(str(CONFIGS), command, version_base="1.3")(_job)()
    except (KeyboardInterrupt, SystemExit) as stop:
        # Lightning turns an interrupt into an exit.
        if isinstance(stop, KeyboardInterrupt) or isinstance(stop.__context__, KeyboardInterrupt):
            print("Interrupted.", file=sys.stderr)
            sys.exit(130)
        if debugging and stop.__cause__:
            raise stop.__cause__ from stop.__cause__.__cause__
        raise
    except Exception as error:
        if debugging:
            raise
        sys.exit(f"Error: {_describe(error, command)}" if is_primary() else 1)
    finally:
        # This spares the interpreter a last collection of all of torch.
        gc.freeze()


def simulate() -> None:
    _main("simulate")


def train() -> None:
    _main("train")
