"""What happens before Hydra writes anything: the settings are checked, and the folder is claimed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from torchznn.experiments.runtime.devices import check_name
from torchznn.experiments.runtime.earlier_runs import claim, named_files
from torchznn.experiments.runtime.processes import is_primary, join
from torchznn.experiments.runtime.task import checked_task

#: What the command holds until it ends. Hydra builds the callbacks, and sends copies of them to a sweep's workers.
held = contextlib.ExitStack()


class Refused(BaseException):
    """Carries an error out of a callback, where Hydra would turn an Exception into a warning and go on."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Refused(error) from error


def checked_settings(config: DictConfig) -> DictConfig:
    """A copy of the config without Hydra's own part, which has passed its task's schema."""
    settings = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    checked_task(settings)
    check_name(settings.device)
    return settings


class SingleRun(Callback):
    """Hydra's callback at the start of a run that is no sweep."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with refusing():
            settings = checked_settings(config)
            join(settings.get("trainer") or {})
            if is_primary():
                held.enter_context(claim(Path(config.hydra.run.dir), named_files(settings)))
            else:
                # Hydra would write this process's .hydra/ over the earlier run's before that has moved.
                config.hydra.output_subdir = None
