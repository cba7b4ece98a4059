"""The times at which a delayed trajectory loses smoothness.

A solver's error estimate is blind to much of the error that it makes across one, so its steps must land there.
"""

from collections.abc import Sequence

import numpy as np
import torch

from torchznn.clifford.delays.point_delay import Delay
from torchznn.clifford.timescale import WATERSHED, TimeScale
from torchznn.core.results.base import to_numpy

# Jumps in higher derivatives than this are left to the error control.
_SMOOTHEST = 3
_MAX_KINKS = 200_000
_MAX_GRID = 100_000
_CELLS = np.linspace(0, 1, 33)


@torch.no_grad()
def _lengths(delay: Delay, t: np.ndarray) -> np.ndarray:
    """The delay at any times, in a gap too, where it need not keep to its bounds."""
    values = delay.signal.values(torch.from_numpy(t.ravel()).to(delay.signal.device))
    return np.nan_to_num(to_numpy(values).astype(float)).clip(0, delay.bound).reshape(t.shape)


def _corners(delay: Delay, start: float, stop: float) -> np.ndarray:
    """Where the delay's own slope jumps, as that of |sin t| does. Only a corner stays sharp under a zoom."""
    if delay.signal.constant or not delay.bound:
        return np.empty(0)
    grid, width = np.linspace(start, stop, int(min(32 * (stop - start) / delay.bound, _MAX_GRID)) + 64, retstep=True)
    bends = np.abs(np.diff(_lengths(delay, grid), 4))
    peaks = np.lib.stride_tricks.sliding_window_view(np.pad(bends, 2), 5).max(1)
    suspects = np.flatnonzero((bends == peaks) & (bends > 10 * np.median(bends) + 1e-6 * delay.bound))
    centres, sharpness = grid[suspects + 2], bends[suspects] / width
    for _ in range(7):
        if not len(centres):
            break
        grid, width = (centres[:, None] + 4 * width * (_CELLS - 0.5)).clip(start, stop), width / 8
        bends = np.abs(np.diff(_lengths(delay, grid), 2))
        sharp = bends.max(1) / width > 0.05 * sharpness
        centres, sharpness = grid[np.arange(len(grid)), bends.argmax(1) + 1][sharp], sharpness[sharp]
    return centres


def _arrivals(delay: Delay, sources: np.ndarray, start: float, stop: float) -> np.ndarray:
    """The times t from `start` to `stop` at which t − d(t) passes one of the `sources`."""
    if delay.signal.constant:
        return sources + _lengths(delay, sources[:1])
    grid = (sources[:, None] + 1.001 * delay.bound * _CELLS).clip(start, stop)
    passed = grid - _lengths(delay, grid) > sources[:, None]
    row, column = np.nonzero(passed[:, :-1] != passed[:, 1:])
    low, high, first = grid[row, column], grid[row, column + 1], passed[row, column, None]
    for _ in range(12 if len(row) else 0):
        inside = low[:, None] + (high - low)[:, None] * _CELLS[2:-1:2]
        same = ((inside - _lengths(delay, inside) > sources[row, None]) == first).cumprod(1).sum(1)
        grid = np.column_stack([low, inside, high])
        low, high = grid[np.arange(len(row)), same], grid[np.arange(len(row)), same + 1]
    return high


def _apart(times: np.ndarray, known: np.ndarray, distance: float) -> np.ndarray:
    """Those of `times` that are not within `distance` of a known time, or of each other."""
    times, known = np.sort(times), np.sort(known)
    alone = np.searchsorted(known, times - distance) == np.searchsorted(known, times + distance, "right")
    return times[alone & (np.diff(times, prepend=-np.inf) > distance)]


def kinks(
    delays: Sequence[Delay], scale: TimeScale, start: float, stop: float, jumps: Sequence[float], turns: Sequence[float]
) -> np.ndarray:
    """The times at which one of the first three derivatives of the state jumps.

    The state itself is known to jump at `jumps`, and its rate at `turns`. Each delay passes such a time on, one
    derivative higher. Seen through a delay, the state also jumps at the middle of a gap and turns at its ends.
    """
    reach = max((delay.reach for delay in delays), default=0.0)
    low, high = scale.pieces(start - reach, stop)
    sources = np.r_[jumps, high[:-1] + WATERSHED * (low[1:] - high[:-1])]
    given = np.r_[turns, low[1:][(high > low)[1:]], high[:-1][(high > low)[:-1]]]
    corners = [_corners(delay, start, stop) for delay in delays]
    found = np.empty(0)
    for order in range(1, _SMOOTHEST + 1):
        passed = [_arrivals(delay, sources, start, stop) for delay in delays if 0 < len(sources) < _MAX_KINKS]
        times = np.concatenate([[], *passed, *(corners if order == 2 else ())])
        piece = np.searchsorted(low, times, "right") - 1
        times = times[(piece >= 0) & (times > start) & (times < high[piece])]
        sources = np.unique(np.r_[given, times]) if order == 1 else _apart(times, found, 1e-6 * reach)
        found = np.r_[found, sources]
    return np.unique(found)
