"""Curves through the samples of a record. Each piece has its own, and all are computed at once."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from torchznn.learning.data.lowpass import lowpass

if TYPE_CHECKING:
    from scipy.interpolate import PPoly

# A cubic is monotone while its slopes are at most this many times its chord's.
STEEPEST = 3
# Uneven samples are filtered at the step of their densest share, as far as that takes no more than so many rows.
DENSEST = 0.01
MAX_FINE_ROWS = 2**21


@dataclasses.dataclass
class Samples:
    """Rows at increasing times, in pieces that lie end to end."""

    t: np.ndarray
    values: np.ndarray
    firsts: np.ndarray  # the first row of each piece

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.firsts, append=len(self.t))

    @property
    def lasts(self) -> np.ndarray:
        return self.firsts + self.sizes - 1

    def piece_at(self, times: np.ndarray) -> np.ndarray:
        """The last piece to begin by each time; -1 before the first."""
        return np.searchsorted(self.t[self.firsts], times, side="right") - 1


def monotone(samples: Samples) -> "PPoly":
    """Monotone cubics, as SciPy's PCHIP gives them for each piece alone."""
    from scipy.interpolate import PchipInterpolator

    t, values = samples.t, samples.values
    slopes = PchipInterpolator(t, values)(t, 1) if len(t) > 1 else np.zeros_like(values)
    for ends, inward in ((samples.firsts, 1), (samples.lasts, -1)):
        end = ends[samples.sizes == 2]
        slopes[end] = _chord(samples, end, end + inward)
        end = ends[samples.sizes > 2]
        slopes[end] = _end_slope(samples, end, end + inward, end + 2 * inward)
    return _cubics(samples, slopes)


def _chord(samples: Samples, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (samples.values[b] - samples.values[a]) / (samples.t[b] - samples.t[a])[:, None]


def _end_slope(samples: Samples, end: np.ndarray, near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """That of the parabola through three rows, as far as it keeps the first cubic monotone."""
    chord = _chord(samples, end, near)
    parabola = chord + _chord(samples, end, far) - _chord(samples, near, far)
    return parabola.clip(np.minimum(STEEPEST * chord, 0), np.maximum(STEEPEST * chord, 0))


def _cubics(samples: Samples, slopes: np.ndarray) -> "PPoly":
    from scipy.interpolate import CubicHermiteSpline, PPoly

    if len(samples.t) == 1:
        return PPoly(samples.values[None], [0, 1])
    return CubicHermiteSpline(samples.t, samples.values, slopes)


def _oversampling(samples: Samples) -> int:
    """How many even steps to make of each mean one, so that a burst of fast samples does not alias among them."""
    steps = np.delete(np.diff(samples.t), samples.lasts[:-1])
    if not len(steps):
        return 1
    wanted = int(steps.mean() / np.quantile(steps, DENSEST))
    return max(min(wanted, MAX_FINE_ROWS // len(samples.t)), 1)


def filtered(samples: Samples, dt: float) -> tuple[Samples, "PPoly"]:
    """Each piece at even times and without what would alias at the step `dt`, and a spline through that."""
    from scipy.interpolate import CubicSpline

    curve = monotone(samples)
    begins, ends = samples.t[samples.firsts], samples.t[samples.lasts]
    sizes = (samples.sizes - 1) * _oversampling(samples) + 1
    even = Samples(begins.repeat(sizes), samples.values[samples.firsts].repeat(sizes, axis=0), sizes.cumsum() - sizes)
    slopes = np.zeros_like(even.values)
    # Pieces of one size are filtered together, as (row, piece, column).
    for size in np.unique(sizes[sizes > 1]).tolist():
        counts, chosen = np.arange(size), sizes == size
        rows = counts[:, None] + even.firsts[chosen]
        times, step = np.linspace(begins[chosen], ends[chosen], size, retstep=True)
        smooth = lowpass(curve(times), dt / step[:, None])
        even.t[rows], even.values[rows] = times, smooth
        slopes[rows] = CubicSpline(counts, smooth)(counts, 1) / step[:, None]
    return even, _cubics(even, slopes)


def held_means(samples: Samples, piece: np.ndarray, starts: np.ndarray, dt: float) -> np.ndarray:
    """The means over steps of `dt`, each within its `piece`, of values that are held until the next sample."""
    t, values, firsts, lasts = samples.t, samples.values, samples.firsts, samples.lasts
    change = values - values[firsts].repeat(samples.sizes, axis=0)
    widths = np.diff(t, append=t[-1])
    widths[lasts] = 0
    parts = change * widths[:, None]
    before = parts.cumsum(0) - parts

    def area(times: np.ndarray) -> np.ndarray:
        row = np.minimum(np.searchsorted(t, times, side="right") - 1, lasts[piece])
        return before[row] + change[row] * (times - t[row])[:, None]

    means = values[firsts[piece]] + (area(starts + dt) - area(starts)) / dt
    return means.clip(np.minimum.reduceat(values, firsts)[piece], np.maximum.reduceat(values, firsts)[piece])
