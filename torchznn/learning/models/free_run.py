"""The two loops behind every free run: a plain one in torch, and a fast one for one hidden layer on a CPU."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def iterate(step: Callable[[Tensor, Tensor], Tensor], state: Tensor, inputs: Iterable[Tensor]) -> Tensor:
    """The start, and the state after each input, stacked in front."""
    states = [state]
    for u in inputs:
        states.append(step(states[-1], u))
    return torch.stack(states)


def can_run_folded(*tensors: Tensor) -> bool:
    """Whether a run on these tensors needs neither a gradient nor an accelerator."""
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return not tracked and all(x.device.type == "cpu" for x in tensors)


def run_folded(feedback: Tensor, readout: Tensor, drive: Tensor, past: Tensor, limits: Tensor | None = None) -> Tensor:
    """Iterate z = feedback·window + drive[k], y = readout·(tanh z[:h], z[h:]) on the CPU, without gradients.

    `past` is (B, L, ny), `drive` (B, steps, h + ny) and the result (B, steps, ny). `drive` is overwritten. These and
    the two matrices may all have one more dimension in front, for members with weights of their own. The loop is in
    NumPy because its calls cost a third of torch's, and at these sizes the calls are all that there is.
    """
    *members, batch, lags, outputs = past.shape
    steps, hidden = drive.shape[-2], readout.shape[-1] - outputs
    W, V = feedback.contiguous().numpy(), readout.contiguous().numpy()
    product: Any = np.matmul if members else np.ndarray.dot
    rows = np.empty((*members, lags + steps, outputs, batch), W.dtype)
    rows[..., :lags, :, :] = past.movedim(-3, -1).numpy()
    by_time = np.moveaxis(rows, -3, 0)
    windows = np.lib.stride_tricks.as_strided(by_time, (steps, *members, lags * outputs, batch), by_time.strides)
    bounds = [] if limits is None else list(limits[..., None].expand(-1, -1, batch).contiguous().numpy())
    terms = drive.movedim(-3, -1).movedim(-3, 0).contiguous().numpy()
    with np.errstate(all="ignore"):
        for window, z, neurons, y in zip(windows, terms, terms[..., :hidden, :], by_time[lags:], strict=True):
            if hidden:
                z += product(W, window)
                np.tanh(neurons, neurons)
                product(V, z, y)
            else:
                np.add(product(W, window), z, y)
            if bounds:
                np.minimum(np.maximum(y, bounds[0], out=y), bounds[1], out=y)
    return torch.from_numpy(rows[..., lags:, :, :]).movedim(-1, -3)
