"""A fit under a Trainer, with its checkpoint, its progress and its curves in the run folder."""

import contextlib
import logging
import time
import warnings
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from torchznn.core.errors import InputError
from torchznn.experiments.run import Run
from torchznn.learning.module import IntegratorModule
from torchznn.learning.training import Training

CHECKPOINT_PERIOD = 10.0


class LastCheckpoint(lightning.Callback):
    """Keeps last.ckpt whole at all times: written after the first epoch, every few seconds, and at the end."""

    def __init__(self, run: Run) -> None:
        self.path, self.due = run.folder / "last.ckpt", 0.0

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        if trainer.strategy.broadcast(time.monotonic() >= self.due):
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        scratch = self.path.with_name(".last.ckpt")
        trainer.save_checkpoint(scratch, weights_only=False)
        if trainer.is_global_zero:
            scratch.replace(self.path)
        self.due = time.monotonic() + CHECKPOINT_PERIOD


class Progress(lightning.Callback):
    """The run's progress bar, for the whole fit."""

    def __init__(self, run: Run) -> None:
        self.run, self.stack = run, contextlib.ExitStack()

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.show = self.stack.enter_context(self.run.progress("Training"))

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self.show(module.course.progress)

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self.stack.close()

    def on_exception(self, trainer: lightning.Trainer, module: Any, exception: BaseException) -> None:
        self.stack.close()


def run_training(training: Training, run: Run, options: Mapping[str, Any], resume: str | None) -> None:
    """Take the fit to its end, or to the Trainer's limits."""
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    ours = {
        "logger": TensorBoardLogger(
            run.folder, name="", version="", default_hp_metric=False, max_queue=1000, flush_secs=5
        ),
        "callbacks": [LastCheckpoint(run), Progress(run)],
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    try:
        trainer = lightning.Trainer(**{**ours, **run.trainer_options(options)})
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"The trainer cannot be built from these settings: {error}") from error
    with warnings.catch_warnings():
        # Lightning's advice is about data loaders and its own dependencies, neither of which the user can change.
        warnings.filterwarnings("ignore", module="lightning")
        IntegratorModule(training).run(trainer, resume)
