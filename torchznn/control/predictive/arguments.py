"""What users hand to a controller, as checked arrays."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchznn.control.predictive.optimizer.shooting import to_array
from torchznn.core.errors import InputError
from torchznn.core.tensors import as_tensor
from torchznn.learning.models.stepper import Stepper, as_rows


def require_inputs(model: Any, name: str) -> None:
    if not isinstance(model, Stepper):
        raise InputError(f"The {name} must be a learned model or a tz.Plant; got {model!r:.80}.")
    if not model.inputs:
        raise InputError(f"The {name} has no inputs, so there is nothing to control it with.")


def numbers(value: Any, name: str) -> ndarray:
    # This runs at every step, and for a sound tensor NumPy's check is the quicker one.
    if isinstance(value, Tensor) and value.dtype is torch.float64 and _finite(array := to_array(value)):
        return array
    return to_array(as_tensor(value, name, torch.float64, real=True))


def _finite(array: ndarray) -> bool:
    return np.count_nonzero(np.isfinite(array)) == array.size


def sample(value: Any, name: str, width: int) -> ndarray:
    """One sample (*batch, width)."""
    array = numbers(value, name)
    if array.shape[-1:] == (width,) and array.size:
        return array
    if array.shape == () and width == 1:
        return array[None]
    raise InputError(f"{name} must have shape ({width},), or (*batch, {width}) for a batch; got {array.shape}.")


def rows(value: Any, name: str, width: int) -> ndarray:
    return to_array(as_rows(value, name, width, torch.float64, torch.device("cpu"))).copy()


def members(values: ndarray, name: str, batch: tuple[int, ...]) -> ndarray:
    """Rows (n, ..., width) as (B, n, width)."""
    shape = values.shape[1:-1]
    if shape != batch:
        try:
            values = np.moveaxis(
                np.broadcast_to(np.moveaxis(values, 0, -2), (*batch, len(values), values.shape[-1])), -2, 0
            )
        except ValueError:
            raise InputError(
                f"{name} has the batch shape {shape}, and the controller is running on {batch}. "
                "Call reset() before you change the batch."
            ) from None
    return values.reshape(len(values), -1, values.shape[-1]).swapaxes(0, 1)
