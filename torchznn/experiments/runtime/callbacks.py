"""The Lightning callbacks and the logger that conf/train.yaml names."""

import contextlib
import signal
import threading
import time
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.pytorch.loggers import TensorBoardLogger

from torchznn.experiments.runtime.run_folder import CHECKPOINT, Run
from torchznn.experiments.runtime.termination import Terminated
from torchznn.experiments.runtime.trainer import quieten


class LastCheckpoint(lightning.Callback):
    """Keeps last.ckpt whole at all times: written after the first epoch, every `period` seconds, and at the end.

    After SIGTERM the fit finishes its epoch, writes the checkpoint and stops.
    """

    def __init__(self, run: Run, period: float = 10.0) -> None:
        self.run = run
        self.period = period
        self.due = 0.0
        self.terminated = False

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        # This takes the place of Lightning's handler, which exits with status 0 and, under DDP, broadcasts in the
        # middle of whatever the other processes are reducing. Lightning restores the earlier one after the fit.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._note_sigterm)

    def _note_sigterm(self, *_: Any) -> None:
        self.terminated = True

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        # All processes must decide alike, as saving waits for each of them.
        if trainer.strategy.reduce_boolean_decision(self.terminated or time.monotonic() >= self.due, all=False):
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        scratch = self.run.folder / f".{CHECKPOINT}"
        trainer.save_checkpoint(scratch, weights_only=False)
        if trainer.is_global_zero:
            scratch.replace(self.run.path(CHECKPOINT))
        self.due = time.monotonic() + self.period
        if trainer.strategy.reduce_boolean_decision(self.terminated, all=False):
            raise Terminated


class Progress(lightning.Callback):
    """The run's progress bar, for a module whose `progress` is the share that is done."""

    def __init__(self, run: Run, description: str) -> None:
        self.run = run
        self.description = description
        self.stack = contextlib.ExitStack()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Only a spawned process unpickles this, and it inherits neither log levels nor filters.
        vars(self).update(state)
        quieten()

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.show = self.stack.enter_context(self.run.progress(self.description))

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *batch: Any) -> None:
        self.show(module.progress)

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self.stack.close()

    def on_exception(self, trainer: lightning.Trainer, module: Any, exception: BaseException) -> None:
        self.stack.close()


class Curves(TensorBoardLogger):
    """Logs the module's curves into the run folder itself."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.folder, name="", version="", default_hp_metric=False, max_queue=1000, flush_secs=5)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics({name: value for name, value in metrics.items() if name != "epoch"}, step)

    def save(self) -> None:
        """The run folder has config.yaml, and needs no hparams.yaml."""
