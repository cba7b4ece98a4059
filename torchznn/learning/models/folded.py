"""A one-shot model on one hidden layer, reduced to two matrix products a step."""

import numpy as np
import torch
from torch import Tensor


def run_folded(feedback: Tensor, readout: Tensor, drive: Tensor, past: Tensor, limits: Tensor | None) -> Tensor:
    """Iterate z = feedback·window + drive[k], y = readout·(tanh z[:h], z[h:]) on the CPU, without gradients.

    `past` is (B, L, ny), `drive` (B, steps, h + ny) and the result (B, steps, ny). The loop is in NumPy because
    its calls cost a third of torch's, and at these sizes the calls are all that there is.
    """
    (batch, lags, outputs), steps = past.shape, drive.shape[1]
    W, V, hidden = feedback.contiguous().numpy(), readout.contiguous().numpy(), readout.shape[1] - outputs
    rows = np.empty((lags + steps, outputs, batch), W.dtype)
    rows[:lags] = past.permute(1, 2, 0).numpy()
    flat, width = rows.reshape(-1, batch), lags * outputs
    bounds = [] if limits is None else list(limits[..., None].expand(-1, -1, batch).contiguous().numpy())
    terms = drive.permute(1, 2, 0).contiguous().numpy()
    with np.errstate(all="ignore"):
        for start, z, neurons, y in zip(
            range(0, len(flat), outputs), terms, terms[:, :hidden], rows[lags:], strict=False
        ):
            z += W.dot(flat[start : start + width])
            np.tanh(neurons, neurons)
            V.dot(z, y)
            if bounds:
                np.minimum(np.maximum(y, bounds[0], out=y), bounds[1], out=y)
    return torch.from_numpy(rows[lags:]).permute(2, 0, 1)
