"""Delays as users give them: one for all, one for each neuron, or one for each connection."""

from typing import Any

import numpy as np
import torch

from torchznn.clifford.shapes import Layout
from torchznn.clifford.state_formulas import mentions_state
from torchznn.clifford.weights import takes_state
from torchznn.core.errors import InputError
from torchznn.core.modes import to_numpy
from torchznn.core.signals.base import Signal
from torchznn.core.signals.convert import as_signal
from torchznn.core.tensors import as_tensor, positive


def as_delay(value: Any, name: str) -> Signal:
    """What a user gave for a delay. None is no delay."""
    if takes_state(value) or mentions_state(value):
        raise InputError(f"{name} may vary with the time t, but not with the state.")
    return as_signal(0.0 if value is None else value, name)


def delay_shape(signal: Signal, layout: Layout, per_connection: bool) -> tuple[int, ...]:
    """() for a delay that all share, else (*batch, targets, sources), either of which may be 1."""
    name, shape, N = signal.name, signal.shape, layout.neurons
    if signal.is_complex:
        raise InputError(f"{name} must be real; got complex numbers.")
    if not per_connection:
        if layout.is_matrix(shape):
            raise InputError(
                f"{name} is a {N} x {N} matrix, but each neuron has one: give ({N},). A batch of {N} has shape "
                f"({N}, 1, {N})."
            )
        layout.refuse_column(name, shape)
        full = (*layout.rate_batch(name, shape), 1, *(shape[-1:] or (1,)))
    elif N > 1 and shape == (N, N, 1):
        raise InputError(
            f"{name} has shape {shape}, like a weight, but it has no axis of coefficients: give ({N}, {N}). A batch "
            f"of {N} columns has shape ({N}, 1, {N}, 1)."
        )
    else:
        full = (1, 1, *shape)[-max(len(shape), 2) :]
        if 0 in shape or not set(full[-2:]) <= {1, N}:
            raise InputError(
                f"{name} must be a number, ({N},) with one for each source, or ({N}, {N}) with one for each "
                f"connection; got shape {shape}. A batch of numbers has shape (*batch, 1, 1)."
            )
    return () if full == (1, 1) else full


def delay_bound(signal: Signal, bound: Any) -> float | np.ndarray | None:
    """The declared bound: a number, or one for each entry of the delay. A constant delay needs none."""
    name = f"max_{signal.name}"
    if bound is None:
        if not signal.constant:
            raise InputError(f"A {signal.name} that varies needs {name}, the bound that says how much past to keep.")
        return None
    values = to_numpy(as_tensor(bound, name, torch.float64, real=True))
    if not values.ndim:
        return positive(bound, name, zero=True)
    if values.shape != signal.shape or (values < 0).any():
        raise InputError(f"{name} must be a number, or have the shape {signal.shape} of {signal.name}; none below 0.")
    return values.copy()
