"""Checking that matrices keep their rank at all times, not only at the times asked for.

The volume of a matrix, the product of its nonzero singular values, vanishes where the rank drops. However narrow
the zero, it bends the volume's logarithm by at least log 3 between neighbouring samples, whatever the scale or
the condition number. So only intervals with a bend need a closer look.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchznn.core.errors import SolverError
from torchznn.core.ode.flow import Segment, Settings
from torchznn.zeroing.error_functions.coefficients import Coefficients

_BEND = 0.25
_LEAST_SAMPLES = 48
_MOST_SAMPLES = 2_000_000
_INTERVALS_A_ROUND = 1024
# Off the grid of any round number, so that a periodic matrix cannot hide between evenly spaced samples.
_ODD_PLACES = np.arange(1, 7) * 0.6180339887498949 % 1


class Volumes(NamedTuple):
    """Logarithms of volumes, (T, K), with the name of each column's matrix."""

    values: np.ndarray
    names: list[str]


def volumes(c: Coefficients) -> Volumes:
    size = c.t.shape[0]
    parts = [factor.log_volume.numpy(force=True) for factor in c.factors.values()]
    parts = [part.reshape(len(part), -1).repeat(size // len(part), 0) for part in parts]
    names = [name for name, part in zip(c.factors, parts, strict=True) for _ in range(part.shape[1])]
    return Volumes(np.concatenate([np.zeros((size, 0)), *parts], 1), names)


def watch_times(segment: Segment, given: np.ndarray, settings: Settings, transient: bool = False) -> np.ndarray:
    """The `given` times with the segment's ends and enough others to start from."""
    length = segment.last - segment.first
    spacing = min(length / _LEAST_SAMPLES, settings.max_step / 2)
    known = np.concatenate([[segment.first], given, [segment.last]])
    if length <= 0:
        return known[:1]
    extra = segment.first + length * _ODD_PLACES
    if np.diff(known).max() > spacing:
        even = np.linspace(segment.first, segment.last, min(math.ceil(length / spacing), _MOST_SAMPLES) + 1)
        after = np.searchsorted(known, even[1:-1])
        extra = np.concatenate([extra, even[1:-1][known[after] - known[after - 1] > spacing]])
    after = np.searchsorted(known, extra)
    below, above = extra - known[after - 1], known[after] - extra
    # Between times that nearly coincide, a slope would be rounding error.
    extra = extra[np.minimum(below, above) > 0.1 * np.minimum(below + above, spacing)]
    early = segment.first + length * 0.4 ** np.arange(1, 24) if transient else known[:0]
    # A close neighbour gives each end the slope that it has no other side for.
    ends = [segment.first + 1e-3 * spacing, segment.last - 1e-3 * spacing]
    return np.unique(np.concatenate([known, extra, early, ends]))


def _bent(t: np.ndarray, values: np.ndarray) -> np.ndarray:
    widths = np.diff(t)[:, None]
    rises = np.diff(values, axis=0)
    turns = np.abs(np.diff(rises / widths, axis=0))
    # At the ends one neighbour is missing, and the rise itself stands in for it.
    ends = 2 * np.abs(rises[[0, -1]]) / widths[[0, -1]]
    turns = np.concatenate([ends[:1], turns, ends[1:]])
    return np.asarray((np.maximum(turns[:-1], turns[1:]) * widths > _BEND).any(1))


def first_rank_change(
    measure: Callable[[np.ndarray], Volumes], t: np.ndarray, known: Volumes | None = None
) -> tuple[float, str] | None:
    """The first time at which a matrix changes rank, and its name; None if none does."""
    values, names = known or measure(t)
    length = t[-1] - t[0]
    finest = max(1e-12 * length, 16 * np.spacing(np.abs(t).max()))
    while True:
        failed = np.flatnonzero(~np.isfinite(values).all(1))
        good = failed[0] if len(failed) else len(t)
        t, values = t[: good + 1], values[: good + 1]
        suspect = np.ones(len(t) - 1, dtype=bool)
        if good > 1:
            suspect[: good - 1] = _bent(t[:good], values[:good])
        if not len(failed) and not suspect.any():
            return None
        wide = np.diff(t) > finest
        pending = np.flatnonzero(suspect & wide)[:_INTERVALS_A_ROUND]
        # A bend that survives down to rounding error is a zero if it is a deep dip, and otherwise a jump.
        for i in np.flatnonzero((suspect & ~wide)[: min([good - 1, *pending[:1]])]):
            low, high = np.searchsorted(t[:good], [t[i] - length / 100, t[i] + length / 100])
            sides = [values[max(low - 1, 0) : i], values[i + 2 : min(high + 1, good)]]
            depth = np.min([side.max(0) for side in sides if len(side)] or [values[i]], 0) - values[i : i + 2].min(0)
            if depth.max() > 6:
                return float(t[i]), names[int(depth.argmax())]
        if not len(pending):
            return (float(t[good]), names[int(np.isfinite(values[good]).argmin())]) if len(failed) else None
        if len(t) > _MOST_SAMPLES:
            time = float(t[pending[0]])
            raise SolverError(f"The coefficients change too fast after t = {time:.6g} to check their rank.", time)
        fresh = (t[pending, None] + np.diff(t)[pending, None] * [0.25, 0.5, 0.75]).ravel()
        places = np.repeat(pending + 1, 3)
        t, values = np.insert(t, places, fresh), np.insert(values, places, measure(fresh).values, axis=0)
