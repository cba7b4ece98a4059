"""Checks of the arguments that several kinds of model take."""

from typing import Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.tensors import as_tensor, count

MAX_LAGS = 1000
MAX_WEIGHTS = 10_000_000


def whole_numbers(value: Any, name: str, least: int) -> list[int]:
    """One number or several, as a list."""
    values = value.tolist() if hasattr(value, "tolist") else value
    return [count(item, name, least) for item in (values if isinstance(values, list | tuple | range) else [values])]


def checked_delays(delay: Any, inputs: int) -> list[int]:
    """A dead time for each input."""
    delays = whole_numbers(delay, "delay", 0)
    delays = delays * inputs if len(delays) == 1 else delays
    if len(delays) != inputs:
        raise InputError(f"delay must be one number, or one for each of the {inputs} inputs; got {delay}.")
    return delays


def checked_limits(limits: Any, outputs: int) -> Tensor | None:
    """(2, ny) in float64 on the CPU, where a model is built."""
    if limits is None:
        return None
    message = f"limits must be (low, high), each a number or {outputs} of them, with low < high; got {limits}."
    try:
        ends = [as_tensor(end, "limits", torch.float64, torch.device("cpu"), finite=False) for end in limits]
        low, high = (end.expand(outputs) for end in ends)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(message) from error
    if not (low < high).all():
        raise InputError(message)
    return torch.stack([low, high])
