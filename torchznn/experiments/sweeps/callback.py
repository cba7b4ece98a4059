"""Sweeps on any launcher. Each job leaves its outcome in a file, and the parent process gathers them at the end."""

import contextlib
import functools
import importlib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from torchznn.core.errors import TorchZNNError
from torchznn.experiments.runtime.earlier_runs import claim
from torchznn.experiments.runtime.startup import held, refusing
from torchznn.experiments.sweeps.outcome import OUTCOMES, Outcome, settings_of, sweep_folder
from torchznn.experiments.sweeps.precheck import check_sweep
from torchznn.experiments.sweeps.summary import summarise

MAX_FOLDER_NAME = 80
_OUR_LAUNCHERS = "hydra_plugins._torchznn_launchers"


def launcher(setup: Any) -> str:
    """basic, joblib, local or slurm, from Hydra's own config."""
    return str(setup.launcher._target_).rpartition(".")[2].removesuffix("Launcher").lower()


class Sweep(Callback):
    """Hydra's callback at the start of a sweep: it checks the jobs, claims the folder and prepares the launcher."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with refusing():
            setup = config.hydra
            loader = GlobalHydra.instance().config_loader()
            listed = [f"{key}={values}" for key, values in (setup.sweeper.get("params") or {}).items()]
            overrides = OverridesParser.create(loader).parse_overrides([*listed, *setup.overrides.task])
            inputs = check_sweep(config, overrides, loader)

            varied = list(dict.fromkeys(item.key_or_group for item in overrides if item.is_sweep_override()))
            name_folder = functools.partial(_job_folder, varied, set(setup.runtime.choices))
            # Launchers carry resolvers over to their workers.
            OmegaConf.register_new_resolver("job_folder", name_folder, replace=True)
            if str(setup.launcher._target_).startswith("hydra_plugins.hydra_submitit_launcher."):
                _use_our_launcher(setup)
            held.enter_context(claim(sweep_folder(setup), inputs))
            held.enter_context(_summarised(sweep_folder(setup), varied))


def _job_folder(varied: Sequence[str], groups: Collection[str], number: int, overrides: Sequence[str]) -> str:
    values = {key: value for key, value in settings_of(overrides).items() if key in varied}
    parts = [x if key in groups else f"{key.rpartition('.')[2]}-{Path(x).name}" for key, x in values.items()]
    name = re.sub(r"[^\w.+-]+", "_", "_".join([str(number), *parts]), flags=re.A)
    return name[:MAX_FOLDER_NAME].rstrip("._")


def _use_our_launcher(setup: Any) -> None:
    name = setup.launcher._target_.rpartition(".")[2]
    Plugins.instance().register(getattr(importlib.import_module(_OUR_LAUNCHERS), name))
    setup.launcher._target_ = f"{_OUR_LAUNCHERS}.{name}"


@contextlib.contextmanager
def _summarised(folder: Path, varied: Sequence[str]) -> Iterator[None]:
    """End the sweep, however it ends, with its table and its figure. Raise if a job failed."""
    try:
        yield
    finally:
        found = [Outcome.read(folder, file.stem) for file in (folder / OUTCOMES).glob("*.json")]
        outcomes = sorted(found, key=lambda outcome: outcome.job)
        if outcomes:
            summarise(outcomes, varied, folder)
    if failed := sum(outcome.error is not None for outcome in outcomes):
        raise TorchZNNError(f"{failed} of {len(outcomes)} jobs failed.")
