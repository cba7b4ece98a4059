"""Everything that torchznn raises on purpose."""

import importlib
from types import ModuleType
from typing import Any


class TorchZNNError(Exception):
    """The base of every error that torchznn raises on purpose.

    >>> try:
    ...     tz.solve(tz.ZNN(tz.Inverse([["1 - t"]])), None, [0.0, 2.0])
    ... except tz.TorchZNNError as error:
    ...     print(str(error)[:39])
    Stopped at t = 1: A changes rank there,
    """


class InputError(TorchZNNError, ValueError):
    """An argument or a file that cannot work. The message says why, and what to do.

    >>> tz.as_signal("sin(t")
    Traceback (most recent call last):
    torchznn.core.errors.InputError: ...
    """


class OutsideSamples(InputError):
    """A time at which a sampled signal has no value. `span` is where it has."""

    span: tuple[float, float]


class SolverError(TorchZNNError):
    """A computation that could not be finished correctly.

    The `message` names the cause. `time` is where it stopped and `partial` is the result up to there; either
    may be None. If only some members of a batch failed, `members` has their indices, and `partial` holds the
    others whole.

    >>> error = tz.SolverError("The state is not finite", time=0.5)
    >>> error.time, error.partial
    (0.5, None)
    """

    def __init__(
        self, message: str, time: float | None = None, partial: Any = None, members: list[tuple[int, ...]] | None = None
    ) -> None:
        super().__init__(message)
        self.time = time
        self.partial = partial
        self.members = members


class MissingExtraError(TorchZNNError, ImportError):
    """A feature whose optional dependency is not installed."""


def import_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{feature} needs {module}, which comes with the '{extra}' extra: "
            f'run pip install ".[{extra}]" in a clone of torchznn.'
        ) from error
