"""What a run must know about time before it starts: where things jump, and where a step could miss a pulse."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from torchznn.core.modes import may_differentiate
from torchznn.core.signals.base import Signal
from torchznn.core.signals.scan import Effort, Scan, first_panels, scan
from torchznn.core.signals.sensitivity import response_trace
from torchznn.core.signals.trace import Fingerprint, Trace, mixing

# The evaluations that a search may spend: of a function that takes one time, and numbers of one that takes many.
_SINGLE_BUDGET = 200_000
_BATCHED_BUDGET = 8_000_000
# The search for more pulses like those found looks at this many times within the shortest.
_LOOKS_IN_A_PULSE = 1.618
# So many jumps make a train of pulses, of which there may be more than were seen.
_TRAIN = 8
# A resolved panel below this share of the run shows a fast change.
_SHORT = 0.03
# The longest steps of a solver resolve what panels of this share of the run do.
_RESOLVED = 0.055


@dataclass(frozen=True)
class Survey:
    """The fields of the same names in `Settings`, each increasing."""

    breakpoints: tuple[float, ...]
    narrow: tuple[float, ...]
    knots: tuple[float, ...]
    poles: tuple[float, ...]
    sharp: tuple[float, ...]
    surveyed: bool


def survey(
    signals: Sequence[Signal], traces: Sequence[Trace], times: np.ndarray, declared: Iterable[float] = ()
) -> Survey:
    """Ask the signals what they know of themselves, and search the `traces` between the increasing `times`."""
    start, stop = float(times[0]), float(times[-1])
    moving = [signal for signal in signals if not signal.constant]
    breakpoints = {*declared, *(time for signal in signals for time in signal.breakpoints(start, stop))}
    knots = {time for signal in moving for time in signal.knots(start, stop)}
    narrow = {time for signal in moving for time in signal.narrow(start, stop)}
    found = Scan()
    if traces and start < stop:
        found = _search(traces, times, breakpoints, knots)
    if start < stop and may_differentiate() and (responses := _responses(traces, start, stop)):
        # No error estimate sees these, so the steps must resolve them unprompted.
        hidden = _search(responses, times, breakpoints.union(found.jumps), knots)
        found.jumps += hidden.jumps
        found.complete &= hidden.complete
        if (np.ptp(hidden.nodes, axis=1) < _RESOLVED * (stop - start)).any():
            narrow.update(hidden.nodes[:, 1:].ravel().tolist())
    if not found.complete:
        warnings.warn(
            "The search for jumps and pulses ran out: something that depends on time is noisy, or switches too "
            "often. The run lands on every output time, and may miss a pulse between them. If there are jumps, "
            "declare them as breakpoints.",
            stacklevel=4,
        )
        narrow.update(times.tolist())
    return Survey(
        breakpoints=tuple(sorted(breakpoints.union(found.jumps))),
        narrow=tuple(sorted(narrow.union(found.narrow))),
        knots=tuple(sorted(knots)),
        poles=tuple(found.poles),
        sharp=_sharp(found.nodes, stop - start),
        surveyed=found.complete,
    )


def _responses(traces: Sequence[Trace], start: float, stop: float) -> list[Trace]:
    return [response for trace in traces if (response := response_trace(trace, start, stop))]


def _sharp(nodes: np.ndarray, span: float) -> tuple[float, ...]:
    """Every other node of the panels that had to be short."""
    if not len(nodes):
        return ()
    short = nodes[nodes[:, -1] - nodes[:, 0] < _SHORT * span]
    return tuple(np.unique(short[:, 1::2]).tolist())


def _search(traces: Sequence[Trace], times: np.ndarray, jumps: set[float], kinks: set[float]) -> Scan:
    """Scan the sum of the traces' fingerprints. A short pulse that turns up starts a search for others like it."""
    start, stop = float(times[0]), float(times[-1])
    tolerance = min(trace.tolerance for trace in traces)
    prints = [Fingerprint(dataclasses.replace(trace, tolerance=tolerance)) for trace in traces]
    batched = all(trace.batched for trace in traces)
    budget = max(_BATCHED_BUDGET // sum(trace.size for trace in traces), _SINGLE_BUDGET) if batched else _SINGLE_BUDGET
    effort = Effort(tolerance * math.sqrt(len(traces)), float(np.finfo(float).eps), budget, batched)

    def total(t: np.ndarray) -> np.ndarray:
        return mixing(len(prints)) @ np.stack([fingerprint(t) for fingerprint in prints])

    found = scan(total, first_panels(start, stop, jumps, kinks), times, effort)
    looked = float(np.diff(times).max())
    while found.complete and len(found.jumps) > 1:
        gaps = np.diff(np.unique(found.jumps))
        # The very shortest may be two trains that happen to switch close together.
        spacing = float(np.quantile(gaps, 0.1, method="lower")) / _LOOKS_IN_A_PULSE if len(gaps) else math.inf
        if spacing > looked / _LOOKS_IN_A_PULSE:
            break
        if (stop - start) / spacing > (budget if len(found.jumps) >= _TRAIN else budget / 20) + 20 * len(found.jumps):
            found.complete = len(found.jumps) < _TRAIN
            break
        looked = spacing
        panels = first_panels(start, stop, jumps.union(found.jumps), kinks)
        more = scan(total, panels, np.arange(start, stop, spacing), effort)
        found = Scan(found.jumps + more.jumps, found.poles, found.narrow + more.narrow, more.complete, more.nodes)
    return found
