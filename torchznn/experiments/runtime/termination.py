"""SIGTERM, with which SLURM, Docker and `kill` end a process."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

#: Seconds that the processes which a run has started get to write their checkpoints after SIGTERM.
GRACE_PERIOD = 60.0


class Terminated(SystemExit):
    """SIGTERM has stopped the run. The status is that of a process which the signal killed."""

    def __init__(self, *_: Any) -> None:
        super().__init__(128 + signal.SIGTERM)


def _terminate(*_: Any) -> None:
    # A second signal must not cut short what the first one saves.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Terminated


@contextlib.contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `Terminated`, unless a launcher handles the signal itself."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
