"""A controller's file: a model file with one more entry, which holds the settings and the state of the run."""

from typing import Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike, atomic
from torchznn.learning.models import file_format
from torchznn.learning.models.model import Model
from torchznn.learning.models.stepper import Stepper

FORMAT_VERSION = 1
KEY = "torchznn_controller"


def write(path: PathLike, model: Stepper, state: dict[str, Any]) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"A {type(model).__name__} has no file format. Save the controller's state_dict(), which holds its "
            "settings and its state too."
        )
    with atomic(path) as scratch, scratch.open("wb") as stream:
        torch.save({file_format.KEY: model.pack(), KEY: state}, stream)


def require_known_version(state: dict[str, Any]) -> None:
    if state["version"] > FORMAT_VERSION:
        raise InputError(
            f"The controller was stored in format version {state['version']}, and this torchznn reads up to "
            f"{FORMAT_VERSION}. Upgrade torchznn."
        )


def detached(value: Any) -> Any:
    """A setting with its tensors copied to the CPU."""
    if isinstance(value, tuple):
        return tuple(map(detached, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
