"""States of ±1: checking them, and numbering them."""

from typing import Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.tensors import as_tensor


def as_states(value: Any, name: str, neurons: int | None = None) -> Tensor:
    """Checked states (*batch, n) of +1 and -1."""
    states = as_tensor(value, name, real=True).detach()
    if not states.ndim or not states.numel() or neurons not in (None, states.shape[-1]):
        raise InputError(
            f"{name} must have one entry for each neuron, in shape (..., {neurons or 'n'}); got shape "
            f"{tuple(states.shape)}. Give one state in each row, and flatten pictures."
        )
    if (wrong := states.abs() != 1).any():
        if ((states == 0) | (states == 1)).all():
            raise InputError(f"{name} must hold +1 and -1, but holds 0 and 1. Convert it with 2 * x - 1.")
        index = tuple(wrong.nonzero()[0].tolist())
        raise InputError(f"{name} must hold only +1 and -1; got {states[index].item():.10g} at index {index}.")
    return states


def decode(codes: Tensor, neurons: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """The states (..., n) with these numbers. The first neuron is the highest bit, and a set bit is +1."""
    shifts = torch.arange(neurons - 1, -1, -1, dtype=codes.dtype, device=codes.device)
    return ((codes[..., None] >> shifts) & 1).to(dtype).mul_(2).sub_(1)


def encode(states: Tensor) -> Tensor:
    """The inverse of `decode`."""
    shifts = torch.arange(states.shape[-1] - 1, -1, -1, device=states.device)
    return ((states > 0).long() << shifts).sum(-1)


def every_state(neurons: int, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    return decode(torch.arange(2**neurons, device=device), neurons, dtype)


def random_states(count: int, neurons: int, generator: torch.Generator) -> Tensor:
    """Whole numbers (count, n), drawn on the CPU so that a seed gives the same states on every device."""
    return torch.randint(2, (count, neurons), generator=generator, device="cpu") * 2 - 1


def spell(state: Tensor) -> str:
    return "".join("+" if entry > 0 else "-" for entry in state.tolist())
