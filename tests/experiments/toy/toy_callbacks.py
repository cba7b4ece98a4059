"""Lightning callbacks such as users bring."""

import os
import signal
from pathlib import Path

import lightning


class Counter(lightning.Callback):
    def __init__(self, path):
        self.path = Path(path)

    def on_train_end(self, trainer, module):
        self.path.write_text(str(trainer.current_epoch))


class Sigterm(lightning.Callback):
    """Sends this process SIGTERM at the start of an epoch."""

    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.epoch and trainer.is_global_zero:
            os.kill(os.getpid(), signal.SIGTERM)
