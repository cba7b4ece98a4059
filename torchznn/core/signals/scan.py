"""Resolving a scalar function of time on panels, which shows its jumps, its poles and its pulses.

A panel has nine equally spaced nodes, so that halving it reuses them. It is resolved when their polynomial has no
eighth difference to speak of, and also gives the function at the times in between that are known: one off the grid,
which no period fits, and every witness. Only a jump or a pole stays rough down to the rounding of time.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

Scalar = Callable[[np.ndarray], np.ndarray]

ORDER = 8
_PLACES = np.linspace(0, 1, ORDER + 1)
_EIGHTH_DIFFERENCE = np.diff(np.eye(ORDER + 1), ORDER)[:, 0] / 2**ORDER
# From the values at the nodes to the coefficients of their polynomial in x = −1..1, highest first.
_FIT = np.linalg.inv(np.vander(2 * _PLACES - 1)).T
_OFF_GRID = math.sqrt(2) - 1
_AT_OFF_GRID = _FIT @ np.vander([2 * _OFF_GRID - 1], ORDER + 1)[0]
# Interpolation may be this many times worse than the eighth difference.
_INTERPOLATION = 20
_FIRST_PANELS = 12
_FIRST_CUTS = np.array([(place + 0.2 * math.sin(place**2)) / _FIRST_PANELS for place in range(1, _FIRST_PANELS)])

# The width at which a panel is rounding error, as a share of the largest time.
_FINEST = 8e-15
# Beside a jump, a function is read this share of the largest time away from it.
_MARGIN = 1e-14
# A gap between two nodes is searched for a jump when it stands out from all other gaps by this factor.
_ISOLATED = 50
_WAIT = 5
# What a jump adds to the budget, up to so many jumps.
_PER_JUMP = 200
_MOST_JUMPS = 500_000
# A pole is measured between these distances, in finest widths, and falls at least as this power of the distance.
_POLE_NEAR = 1e3
_POLE_FAR = 1e7
_POLE_POWER = 0.24
# Noise is measured after so many rounds, on panels of these shares of the run; beyond the last number it hides jumps.
_NOISE_ROUND = 3
_NOISE_WIDTHS = 4e-7 * np.sqrt([2, 3, 5, 7, 11, 13, 17])
_MOST_NOISE = 1e-3
# A panel lies in a pulse if it is below this share of the run, and this share of the widest panel nearby.
_NARROW_WIDTH = 0.01
_NARROW_SHARE = 0.13
_NEIGHBOURHOODS = 40


@dataclass(frozen=True)
class Effort:
    """How closely a function is looked at, and what that may cost.

    Attributes:
        tolerance: the roughness that counts as none, for a function whose range is about 1.
        eps: the relative rounding error of its values.
        budget: of evaluations, beyond the first look and what jumps take.
        batched: whether many times cost little more than one.
    """

    tolerance: float
    eps: float
    budget: int
    batched: bool


@dataclass
class Scan:
    """What a scan has found. If it is not `complete`, its budget ran out and there may be more."""

    jumps: list[float] = field(default_factory=list)
    poles: list[float] = field(default_factory=list)
    narrow: list[float] = field(default_factory=list)
    complete: bool = True
    #: The nodes of the resolved panels, (N, 9), in no order.
    nodes: np.ndarray = field(default_factory=lambda: np.zeros((0, ORDER + 1)))


@dataclass(frozen=True)
class _Panels:
    times: np.ndarray
    values: np.ndarray
    off_grid: np.ndarray
    #: The halvings since the panel's piece was laid out.
    depth: np.ndarray
    #: The halvings to wait before the next search for a jump in it, after one that found none.
    wait: np.ndarray

    @classmethod
    def fresh(cls, times: np.ndarray, values: np.ndarray, off_grid: np.ndarray) -> "_Panels":
        return cls(times, values, off_grid, np.zeros(len(times), int), np.zeros(len(times), int))

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: np.ndarray) -> "_Panels":
        return _Panels(*(part[rows] for part in vars(self).values()))

    def __add__(self, other: "_Panels") -> "_Panels":
        return _Panels(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def width(self) -> np.ndarray:
        return self.times[:, -1] - self.times[:, 0]


def sections(low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
    """Rows of `count` + 1 equally spaced times, from exactly `low` to exactly `high`."""
    times = low[:, None] + (high - low)[:, None] * (np.arange(count + 1) / count)
    times[:, -1] = high
    return times


def section_count(rows: int, batched: bool = True) -> int:
    """Into how many parts a search cuts each of its intervals in one round."""
    return max(2, min(128, 1024 // rows)) if batched else 2


def is_closed(low: np.ndarray, high: np.ndarray, finest: float) -> np.ndarray:
    """Whether an interval has shrunk to neighbouring numbers, or as good as that near t = 0."""
    return (np.nextafter(low, np.inf) >= high) | (high - low < 1e-4 * finest)


def finest_width(start: float, stop: float) -> float:
    return _FINEST * max(abs(start), abs(stop), stop - start)


def cut(start: float, stop: float, breakpoints: Iterable[float]) -> tuple[np.ndarray, ...]:
    """The pieces between breakpoints: their starts, their stops, and their first and last times inside any jump.

    Breakpoints within rounding error of each other count as one.
    """
    margin = _MARGIN * max(abs(start), abs(stop), stop - start)
    times = np.sort(np.fromiter(breakpoints, float))
    inside = times[(times > start + 4 * margin) & (times < stop - 4 * margin)]
    edges = np.concatenate([[start], inside[np.diff(inside, prepend=start) > 4 * margin], [stop]])
    margins = np.full(len(edges), margin)
    margins[[0, -1]] *= (np.abs(times - edges[[0, -1], None]) <= 4 * margin).any(1) & (stop - start > 4 * margin)
    return edges[:-1], edges[1:], edges[:-1] + margins[:-1], edges[1:] - margins[1:]


def first_panels(start: float, stop: float, jumps: Iterable[float], kinks: Iterable[float] = ()) -> np.ndarray:
    """The nodes (N, 9) of panels that end at known jumps and kinks. Uneven widths keep a period from fitting all."""
    first, last = cut(start, stop, jumps)[2:]
    cuts = np.union1d(start + (stop - start) * _FIRST_CUTS, np.fromiter(kinks, float))
    piece = np.searchsorted(first, cuts) - 1
    finest = finest_width(start, stop)
    cuts = cuts[(cuts > first[piece] + finest) & (cuts < last[piece] - finest)]
    return sections(np.sort(np.concatenate([first, cuts])), np.sort(np.concatenate([last, cuts])), ORDER)


def scan(function: Scalar, panels: np.ndarray, witnesses: np.ndarray, effort: Effort) -> Scan:
    """Resolve a function from some `first_panels` on, minding its values at the `witnesses`."""
    return _Scanner(function, panels, witnesses, effort).run()


def _off_grid(times: np.ndarray) -> np.ndarray:
    return times[:, 0] + _OFF_GRID * (times[:, -1] - times[:, 0])


class _Scanner:
    def __init__(self, function: Scalar, times: np.ndarray, witnesses: np.ndarray, effort: Effort) -> None:
        self.function = function
        self.effort = effort
        self.start, self.stop = float(times[0, 0]), float(times[-1, -1])
        self.finest = finest_width(self.start, self.stop)
        self.tolerance = effort.tolerance
        self.found = Scan()
        self.witnesses = witnesses
        self.spent = 0
        values, off_grid, self.seen = self._at(times, _off_grid(times), witnesses)
        self.panels = _Panels.fresh(times, values, off_grid)
        # The first look is not charged to the budget.
        self.spent = 0

    def _at(self, *times: np.ndarray) -> list[np.ndarray]:
        """The function at several arrays of times, in one call."""
        flat = np.concatenate([part.ravel() for part in times])
        values = self.function(flat) if len(flat) else flat
        self.spent += len(values)
        parts, done = [], 0
        for part in times:
            parts.append(values[done : done + part.size].reshape(part.shape))
            done += part.size
        return parts

    def run(self) -> Scan:
        panels = self.panels
        resolved: list[_Panels] = []
        while len(panels):
            if len(resolved) == _NOISE_ROUND and len(panels) > _FIRST_PANELS:
                self._measure_noise(panels)
            rough = self._is_rough(panels)
            if not resolved and not rough.any():
                self.found.nodes = panels.times
                return self.found
            wide = panels.width > self.finest
            resolved.append(panels[~(rough & wide)])
            for row in np.flatnonzero(rough & ~wide):
                self.found.jumps.append(float(panels.times[row, 1 + np.abs(np.diff(panels.values[row])).argmax()]))
            panels = panels[rough & wide]
            budget = self.effort.budget + _PER_JUMP * min(len(self.found.jumps), _MOST_JUMPS)
            if self.spent + ORDER * len(panels) > budget:
                self.found.complete = False
            if not self.found.complete or not len(panels):
                break
            panels = self._divide(panels)
        mesh = sum(resolved[1:], resolved[0])
        self._find_poles(mesh)
        self._find_pulses(mesh)
        self.found.nodes = mesh.times
        return self.found

    def _is_rough(self, panels: _Panels) -> np.ndarray:
        values, width = panels.values, panels.width
        gaps = np.sort(np.abs(values[:, 1:] - values[:, :-1]), axis=1)[:, ORDER // 2]
        # Near a pole or late in time, rounding the time is enough to make the values rough.
        blur = 30 * self.effort.eps * np.abs(values).max(1) + gaps * ORDER * self.finest / np.maximum(width, 1e-300)
        allowed = self.tolerance * (1 + ORDER * gaps) + blur
        rough = np.abs(values @ _EIGHTH_DIFFERENCE) > allowed
        allowed *= _INTERPOLATION
        rough |= np.abs(values @ _AT_OFF_GRID - panels.off_grid) > allowed
        if len(self.witnesses):
            rows, inside = self._holders(panels)
            times, seen = self.witnesses, self.seen
            if not inside.all():
                times, seen, rows = times[inside], seen[inside], rows[inside]
            x = 2 * (times - panels.times[rows, 0]) / np.maximum(width, 1e-300)[rows] - 1
            fitted = np.zeros(len(x))
            for coefficient in (values @ _FIT).T[:, rows]:
                fitted *= x
                fitted += coefficient
            rough[rows[np.abs(fitted - seen) > allowed[rows]]] = True
        return rough

    def _holders(self, panels: _Panels) -> tuple[np.ndarray, np.ndarray]:
        """For each witness the row of the panel that holds it, and whether there is one."""
        times = self.witnesses
        order = np.argsort(panels.times[:, 0])
        rows = order[np.searchsorted(panels.times[order, 0], times, "right") - 1]
        return rows, (panels.times[rows, 0] <= times) & (times <= panels.times[rows, -1])

    def _measure_noise(self, panels: _Panels) -> None:
        """Raise the tolerance above the function's own rounding error, which no halving would resolve."""
        low = _off_grid(panels.times[np.linspace(0, len(panels) - 1, len(_NOISE_WIDTHS)).astype(int)])
        high = np.minimum(low + _NOISE_WIDTHS * (self.stop - self.start), self.stop)
        (values,) = self._at(sections(low, high, ORDER))
        noise = 30 * float(np.median(np.abs(values @ _EIGHTH_DIFFERENCE)))
        self.tolerance = max(self.tolerance, noise)
        self.found.complete = noise <= _MOST_NOISE

    def _divide(self, panels: _Panels) -> _Panels:
        """Cut rough panels at a jump where there is one, and otherwise in the middle."""
        gaps = np.diff(panels.values)
        excess = np.abs(gaps - np.median(gaps, axis=1, keepdims=True))
        second, largest = np.sort(excess, axis=1)[:, -2:].T
        rows = np.flatnonzero((largest > _ISOLATED * second) & (panels.wait <= 0))
        if not len(rows):
            return self._halves(panels)
        columns = excess[rows].argmax(1)[:, None] + [0, 1]
        before, after, jumps = self._close_in(
            panels.times[rows[:, None], columns], panels.values[rows[:, None], columns]
        )
        self.found.jumps += after[jumps].tolist()
        panels.wait[rows] = _WAIT
        low = np.concatenate([panels.times[rows[jumps], 0], after[jumps]])
        high = np.concatenate([before[jumps], panels.times[rows[jumps], -1]])
        times = sections(low, high, ORDER)[high - low > self.finest]
        halves = self._halves(panels[np.setdiff1d(np.arange(len(panels)), rows[jumps])])
        return halves + _Panels.fresh(times, *self._at(times, _off_grid(times)))

    def _halves(self, panels: _Panels) -> _Panels:
        def interleave(rows: np.ndarray, middles: np.ndarray) -> np.ndarray:
            merged = np.empty((len(rows), 2 * ORDER + 1))
            merged[:, ::2], merged[:, 1::2] = rows, middles
            return np.concatenate([merged[:, : ORDER + 1], merged[:, ORDER:]])

        if not len(panels):
            return panels
        middles = (panels.times[:, 1:] + panels.times[:, :-1]) / 2
        times = interleave(panels.times, middles)
        values, off_grid = self._at(middles, _off_grid(times))
        return _Panels(
            times,
            interleave(panels.values, values),
            off_grid,
            np.tile(panels.depth + 1, 2),
            np.tile(panels.wait - 1, 2),
        )

    def _close_in(self, times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Shrink gaps (N, 2) around their largest change. Returns their ends, and which have kept their height."""
        height = np.abs(values[:, 1] - values[:, 0])
        jumps = np.ones(len(times), bool)
        while len(rows := np.flatnonzero(jumps & ~is_closed(times[:, 0], times[:, 1], self.finest))):
            grid = sections(times[rows, 0], times[rows, 1], section_count(len(rows), self.effort.batched))
            samples = np.concatenate([values[rows, :1], *self._at(grid[:, 1:-1]), values[rows, 1:]], axis=1)
            pair = np.arange(len(rows))[:, None], np.abs(np.diff(samples)).argmax(1)[:, None] + [0, 1]
            times[rows], values[rows] = grid[pair], samples[pair]
            # A steep slope loses its height on the way, and a pole gains.
            left = np.abs(values[rows, 1] - values[rows, 0])
            jumps[rows] = (left > height[rows] / 2) & (left < 2 * height[rows])
        return times[:, 0], times[:, 1], jumps

    def _find_poles(self, mesh: _Panels) -> None:
        """Among the places that took the finest panels, those towards which the function keeps rising."""
        tiny = mesh[(mesh.width < _POLE_NEAR * self.finest) & (mesh.depth > 0)]
        if not len(tiny):
            return
        far = min(_POLE_FAR * self.finest, _NARROW_WIDTH * (self.stop - self.start))
        distances = np.geomspace(min(_POLE_NEAR * self.finest, far / 100), far, 3)
        fall = (distances[1] / distances[0]) ** _POLE_POWER
        tiny = tiny[np.argsort(tiny.times[:, 0])]
        breaks = np.flatnonzero(np.diff(tiny.times[:, 0]) > distances[1]) + 1
        groups = zip(np.split(tiny.times, breaks), np.split(tiny.values, breaks), strict=True)
        peaks = np.array([times.flat[np.abs(values).argmax()] for times, values in groups])
        reach = _POLE_NEAR * self.finest
        while reach > self.finest / _POLE_NEAR:
            grid = (peaks[:, None] + reach * (2 * _PLACES - 1)).clip(self.start, self.stop)
            peaks = grid[np.arange(len(grid)), np.abs(self._at(grid)[0]).argmax(1)]
            reach /= ORDER // 2
        offsets = np.stack([-distances, distances])
        heights = np.abs(self._at((peaks[:, None, None] + offsets).clip(self.start, self.stop))[0])
        rising = (heights[..., :-1] > fall * heights[..., 1:]).all(-1) & (heights[..., -1] > 1)
        self.found.poles = np.unique(peaks[rising.any(-1)]).tolist()
        # A jump within rounding error of a pole belongs to it.
        for pole in self.found.poles:
            self.found.jumps = [time for time in self.found.jumps if abs(time - pole) > distances[1]]

    def _find_pulses(self, mesh: _Panels) -> None:
        """A time in each stretch that needs far shorter panels than its surroundings, and a witness in each panel."""
        mesh = mesh[np.argsort(mesh.times[:, 0])]
        span, width = self.stop - self.start, mesh.width
        places = ((mesh.times[:, [0, ORDER // 2, -1]] - self.start) / span * _NEIGHBOURHOODS).astype(int) + 1
        widest = np.zeros(_NEIGHBOURHOODS + 3)
        np.maximum.at(widest, places, width[:, None])
        nearby = widest[places[:, 1:2] + [-1, 0, 1]].max(1)
        narrow = (width < _NARROW_WIDTH * span) & (width < _NARROW_SHARE * nearby) & (mesh.depth > 1)
        if not narrow.any():
            return
        rows, inside = self._holders(mesh)
        inside &= narrow[rows]
        self.found.narrow = self.witnesses[inside][np.unique(rows[inside], return_index=True)[1]].tolist()
        rows = np.flatnonzero(narrow)
        for stretch in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
            self.found.narrow.append(float(mesh.times[stretch[len(stretch) // 2], ORDER // 2]))
