"""A fit under a Trainer, with its checkpoint, its progress and its curves in the run folder."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from torchznn.core.errors import InputError
from torchznn.experiments.runtime.run_folder import Run
from torchznn.learning.training.lightning_module import IntegratorModule
from torchznn.learning.training.schedule import Training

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
    """The run's progress bar, for a module whose `progress` is the share that is done."""

    def __init__(self, run: Run, description: str) -> None:
        self.run, self.description, self.stack = run, description, contextlib.ExitStack()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Only a spawned process unpickles this, and it inherits neither log levels nor filters.
        vars(self).update(state)
        _quieten()

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.show = self.stack.enter_context(self.run.progress(self.description))

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *batch: Any) -> None:
        self.show(module.progress)

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self.stack.close()

    def on_exception(self, trainer: lightning.Trainer, module: Any, exception: BaseException) -> None:
        self.stack.close()


class _Curves(TensorBoardLogger):
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics({name: value for name, value in metrics.items() if name != "epoch"}, step)

    def save(self) -> None:
        """The run folder has config.yaml, and needs no hparams.yaml."""


def _quieten() -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # Lightning's advice is about data loaders and its own dependencies, neither of which the user can change.
    warnings.filterwarnings("ignore", module="lightning")


@contextlib.contextmanager
def quiet_trainer(
    run: Run, folder: Path, callbacks: list[lightning.Callback], options: Mapping[str, Any]
) -> Iterator[lightning.Trainer]:
    """A Trainer with the user's `options`, which logs its curves into `folder` and prints nothing."""
    ours = {
        "logger": _Curves(folder, name="", version="", default_hp_metric=False, max_queue=1000, flush_secs=5),
        "callbacks": callbacks,
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with warnings.catch_warnings():
        _quieten()
        try:
            trainer = lightning.Trainer(**{**ours, **run.trainer_options(options)})
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise InputError(f"The trainer cannot be built from these settings: {error}") from error
        yield trainer


def run_training(training: Training, run: Run, options: Mapping[str, Any], resume: str | None) -> None:
    """Take the fit to its end, or to the Trainer's limits."""
    with quiet_trainer(run, run.folder, [LastCheckpoint(run), Progress(run, "Training")], options) as trainer:
        IntegratorModule(training).run(trainer, resume)
