"""Values that depend on time, reduced to one number that moves when any of them does."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchznn.core.jacobians import as_real
from torchznn.core.modes import to_numpy

#: A change of this share of an entry's range counts as none.
TOLERANCE = 1e-7
# A trace is evaluated for about this many numbers at once.
_CHUNK = 2**20
_FIRST_CHUNK = 2048
# An entry's range is judged from about this many times, without the extremes, which may lie at a pole.
_RANGE_SAMPLES = 32
_MANY_ENTRIES = 16


@dataclass(frozen=True)
class Trace:
    """Something that depends on time, for `solve` to survey.

    Attributes:
        values: from float64 times (T,) on `device` to values (T, ...). It may raise where it has none.
        eps: the relative rounding error of the values, if it is above that of their dtype.
        size: about how many numbers one time takes.
        batched: whether many times cost little more than one.
        tolerance: the change of an entry, as a share of its range, that counts as none.
    """

    values: Callable[[Tensor], Tensor]
    eps: float = 2.3e-16
    size: int = 1
    batched: bool = True
    device: torch.device | str = "cpu"
    tolerance: float = TOLERANCE

    @property
    def rows(self) -> int:
        """How many times to evaluate at once."""
        return max(_CHUNK // self.size, _RANGE_SAMPLES)


def mixing(count: int) -> np.ndarray:
    """Weights near 1 under which no ordinary changes of several entries cancel."""
    return 1.5 + np.sin(2.399963 * np.arange(count))


def entry_weights(values: np.ndarray, eps: float, tolerance: float = TOLERANCE) -> tuple[np.ndarray, np.ndarray]:
    """For values (T, k): a middle value of each entry, and a weight that brings its range to about 1."""
    sample = np.sort(values[:: math.ceil(len(values) / _RANGE_SAMPLES)], axis=0)
    trim = len(sample) > 4
    low, high = sample[int(trim)], sample[-1 - trim]
    spread = high - low
    if (spread <= 1e-20 * (farthest := max(values.max(), -values.min()))).any():
        # An entry that is at rest for most of the time is measured by its pulses.
        whole = np.ptp(values, axis=0)
        spread = np.where(spread > 1e-20 * min(farthest, whole.max()), spread, whole)
    # An entry may be the difference of numbers as large as the largest, and carry their rounding error.
    noise = 30 * eps * max(high.max(), -low.min())
    # The small kinks of very many entries must not add up to noise.
    weights = mixing(len(spread)) / max(1.0, math.sqrt(len(spread) / _MANY_ENTRIES))
    return sample[len(sample) // 2], weights / np.maximum(spread, max(noise / tolerance, 1e-100))


class Fingerprint:
    """One number for each time that almost surely moves if any entry of a trace does, whatever its units.

    The weights are fixed at the first call, whose times must spread over the run. A value that is not finite, or
    that the trace cannot give, counts as 0; the solver will meet it itself.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._weights: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, times: np.ndarray) -> np.ndarray:
        rows = self.trace.rows
        if len(times) <= rows:
            return self._reduce(times)
        if self._weights is None:
            self._reduce(times[:: math.ceil(len(times) / min(rows, _FIRST_CHUNK))])
        return np.concatenate([self._reduce(times[first : first + rows]) for first in range(0, len(times), rows)])

    def _reduce(self, times: np.ndarray) -> np.ndarray:
        parts = self._parts(times)
        known = next((part for part in parts if isinstance(part, np.ndarray)), None)
        if known is None:
            return np.zeros(len(times))
        values = known
        if len(parts) > 1:
            values = np.concatenate([np.zeros((x, known.shape[1])) if isinstance(x, int) else x for x in parts])
        if not np.isfinite(values).all():
            values = np.nan_to_num(values, posinf=0, neginf=0)
        if self._weights is None:
            eps = max(self.trace.eps, float(np.finfo(known.dtype).eps))
            self._weights = entry_weights(values, eps, self.trace.tolerance)
        middle, weights = self._weights
        with np.errstate(all="ignore"):
            return ((values - middle) @ weights).clip(-1e150, 1e150)

    def _parts(self, times: np.ndarray) -> list[np.ndarray | int]:
        """Blocks of values (T, k), with the count of times in place of a block that the trace cannot give."""
        with contextlib.suppress(Exception), torch.no_grad(), np.errstate(all="ignore"):
            values = self.trace.values(torch.from_numpy(times).to(self.trace.device))
            return [to_numpy(as_real(values)).reshape(len(times), -1)]
        if len(times) == 1:
            return [1]
        # Halving finds the few times that fail; a function that fails at most of them is asked for each just once.
        count = 2 if self.trace.batched else len(times)
        return [part for some in np.array_split(times, count) for part in self._parts(some)]
