"""The times on which a run's panels must end, gathered from its history, signals, impulses, kernel and scale."""

from collections.abc import Sequence

import numpy as np

from torchznn.clifford.delays.breakpoints import corners, kinks, seen_in_gaps
from torchznn.clifford.delays.history import Start
from torchznn.clifford.delays.kernels import ExponentialKernel, Kernel
from torchznn.clifford.delays.memory import horizon
from torchznn.clifford.delays.point_delay import Delay
from torchznn.clifford.timescale import TimeScale
from torchznn.core.ode.flow import Settings


def survey_history(
    start: Start, delays: list[Delay], kernel: ExponentialKernel | Kernel | None, scale: TimeScale, outputs: np.ndarray
) -> None:
    """Mark the jumps and pulses of the histories, as far back as the run looks."""
    if start.constant:
        return
    reach = max((delay.reach for delay in delays), default=0.0)
    if isinstance(kernel, ExponentialKernel):
        reach = max(reach, horizon(float(kernel.rate.detach()), scale.max_graininess))
    elif kernel is not None:
        reach = max(reach, kernel.support + 2 * scale.max_graininess)
    start.jumps = start.marks = np.array([t for s in start.signals for t in s.breakpoints(start.t0 - reach, start.t0)])


def panel_ends(
    start: Start,
    delays: list[Delay],
    kernel: ExponentialKernel | Kernel | None,
    scale: TimeScale,
    impulses: np.ndarray,
    last: float,
    settings: Settings,
    branches: Sequence[float],
) -> np.ndarray:
    """All that is known before the run from `start` to `last`. The `scale` reaches into the past."""
    first, reach = start.t0, max((delay.reach for delay in delays), default=0.0)
    middles, ends = seen_in_gaps(scale, first - reach, last)
    jumps = np.concatenate([start.marks[start.marks >= first - reach], impulses, middles])
    turns = np.concatenate([[first], settings.breakpoints, ends, impulses])
    bends = np.concatenate([[], *(corners(delay, first, last) for delay in delays)])
    if isinstance(kernel, Kernel) and len(kernel.table.jumps):
        edges = np.unique(np.r_[first, *scale.pieces(first - kernel.table.reach, last)][:-1])
        turns = np.r_[turns, (np.r_[edges, jumps][:, None] + kernel.table.jumps).ravel()]
    return kinks(delays, scale, first, last, [jumps, turns, bends], branches)
