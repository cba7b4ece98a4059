"""The times on which a run's panels must end, gathered from its history, signals, impulses, kernel and scale."""

import itertools
import math

import numpy as np

from torchznn.clifford.delays.breakpoints import branches_for, corners, kinks, seen_in_gaps
from torchznn.clifford.delays.kernels import ExponentialKernel, Kernel
from torchznn.clifford.delays.memory import horizon
from torchznn.clifford.delays.point_delay import Delay
from torchznn.clifford.delays.setup import Setup
from torchznn.clifford.ranges import has_ranges
from torchznn.core.guards import is_differentiated
from torchznn.core.ode.flow import Settings
from torchznn.core.signals.survey import survey

# The most delayed times that are computed at once.
_BLOCK = 2**20
# A switch is followed through the delays up to this derivative.
_SWITCH_ORDERS = 3


def survey_history(setup: Setup, outputs: np.ndarray) -> None:
    """Mark the jumps and pulses of the histories, as far back as the run looks."""
    start, delays, kernel, scale = setup.start, setup.delays, setup.kernel, setup.past
    if start.constant or scale.min_graininess:
        return
    t0, reach, far = start.t0, setup.reach, 0.0
    if isinstance(kernel, ExponentialKernel):
        far = horizon(float(kernel.rate.detach()), scale.max_graininess)
    elif kernel is not None:
        far = kernel.support + 2 * scale.max_graininess
    # A delay shows the history where the outputs look back to. A kernel shows all of it, so the outputs are mirrored.
    early = outputs[outputs <= t0 + reach]
    witnesses = np.concatenate([2 * t0 - outputs, *(_looked_at(delay, early) for delay in delays)])
    near = max(reach, min(far, outputs[-1] - t0))
    jumps = [time for signal in start.signals for time in signal.breakpoints(t0 - far, t0 - near) if far > near]
    marks: list[float] = []
    knots: list[float] = []
    for signal, (first, last) in itertools.product(start.signals, [(t0 - near, t0 - reach), (t0 - reach, t0)]):
        if (first := max(first, signal.span[0])) < last:
            times = np.union1d([first, last], witnesses.clip(first, last))
            found = survey([signal], [trace] if (trace := signal.trace()) else [], times)
            jumps, marks, knots = [*jumps, *found.breakpoints], [*marks, *found.narrow], [*knots, *found.knots]
    start.earliest = t0 - max(reach, far)
    start.jumps, start.marks, start.knots = np.array(jumps), np.array(jumps + marks), np.array(knots)


def _looked_at(delay: Delay, outputs: np.ndarray) -> np.ndarray:
    blocks = np.array_split(outputs, math.ceil(len(outputs) * delay.bounds.size / _BLOCK))
    return np.concatenate([np.unique(t[:, None] - delay.lengths(t)) for t in blocks if len(t)])


def panel_ends(setup: Setup, impulses: np.ndarray, last: float, settings: Settings) -> np.ndarray:
    """All that is known before a run to the time `last`."""
    start, delays, kernel, scale = setup.start, setup.delays, setup.kernel, setup.past
    first, reach = start.t0, setup.reach
    middles, ends = seen_in_gaps(scale, first - reach, last)
    jumps = np.concatenate([start.marks[start.marks >= first - reach], impulses, middles])
    turns = np.concatenate([[first], settings.breakpoints, settings.narrow, ends, impulses])
    hidden = [corners(delay, first, last) for delay in delays if not has_ranges(delay.signal)]
    bends = np.concatenate([settings.knots, start.knots[start.knots >= first - reach], *hidden])
    if isinstance(kernel, Kernel) and len(kernel.table.jumps):
        edges = np.unique(np.r_[first, *scale.pieces(first - kernel.table.reach, last)][:-1])
        turns = np.r_[turns, (np.r_[edges, jumps][:, None] + kernel.table.jumps).ravel()]
    differentiated = is_differentiated(start.state) or any(delay.learned for delay in delays)
    return kinks(delays, scale, first, last, [jumps, turns, bends], branches_for(settings.rtol, differentiated))


def after_switch(setup: Setup, time: float, last: float, rtol: float, differentiated: bool) -> np.ndarray:
    """The times at which the delays pass on a switch of the weights at `time`."""
    branches = branches_for(rtol, differentiated)[:_SWITCH_ORDERS]
    return kinks(setup.delays, setup.past, time, last, [np.empty(0), np.array([time])], branches)
