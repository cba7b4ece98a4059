"""Finding where a function of time jumps."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchznn.core.jacobians import as_real


def fingerprint(values: Tensor) -> Tensor:
    """One real number for each time of `values` (T, ...), which almost surely moves if any entry does."""
    flat = as_real(values.detach()).flatten(1)
    return flat @ _weights(flat.shape[1], flat.dtype, flat.device)


@functools.lru_cache(maxsize=16)
def _weights(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(size, dtype=dtype, device=device).mul_(2.399963).sin_().add_(1.5)


def locate_jumps(function: Callable[[Tensor], Tensor], t: Tensor, trace: Tensor) -> list[float]:
    """The jumps of a scalar function of time, given its values `trace` on a grid `t` that resolves the rest.

    An interval is suspect when its slope stands out from its neighbours'. Suspects are bisected down
    to rounding error, where only a true jump keeps its height.
    """
    times, values = t.cpu().numpy(), trace.cpu().numpy()
    if len(times) < 8 or not np.isfinite(values).all():
        return []
    floor = 1e3 * np.finfo(values.dtype).eps * np.abs(values).max()
    widths = np.diff(times)
    slopes = np.diff(values) / widths
    middles = times[:-1] + widths / 2
    # Each slope against the line through its two neighbours; at the ends, through the next two.
    before, after = np.arange(-1, len(slopes) - 1), np.arange(1, len(slopes) + 1)
    before[0], after[-1] = 2, len(slopes) - 3
    share = (middles - middles[before]) / (middles[after] - middles[before])
    expected = slopes[before] + (slopes[after] - slopes[before]) * share
    excess = np.abs(slopes - expected)
    suspects = np.flatnonzero(
        (excess > 30 * np.partition(excess, len(excess) // 2)[len(excess) // 2]) & (excess * widths > floor)
    )
    if not len(suspects):
        return []
    low, high, slope = times[suspects], times[suspects + 1], expected[suspects]
    left, right = values[suspects], values[suspects + 1]
    height = np.abs(right - left - slope * (high - low))
    for _ in range(64):
        middle = (low + high) / 2
        if not ((low < middle) & (middle < high)).any():
            break
        value = function(torch.from_numpy(middle).to(t.device)).cpu().numpy()
        first = np.abs(value - left - slope * (middle - low)) > np.abs(right - value - slope * (high - middle))
        low, left = np.where(first, low, middle), np.where(first, left, value)
        high, right = np.where(first, middle, high), np.where(first, value, right)
        alive = np.abs(right - left - slope * (high - low)) > np.maximum(height / 16, floor)
        low, high, left, right, slope, height = (x[alive] for x in (low, high, left, right, slope, height))
    return high.tolist()
