"""Following the branch of solutions of F(t, y) = 0 that passes through a start, many times at once.

Newton's method runs at all nodes of several panels together. It may land on another branch, but then the polynomial
through the nodes has a large tail, or the Jacobian's determinant changes sign. So the leading panels that pass are
kept, and the next round goes on from their end. Each member of a batch has panels of its own.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchznn.core.modes import to_numpy
from torchznn.core.ode.collocation.accuracy import WEIGHT_BEFORE_LAST, Tolerance
from torchznn.core.ode.collocation.basis import Basis, radau_basis
from torchznn.core.ode.collocation.panels import interpolate, upload

_DEGREE = 7
# A panel stays on one branch if its last Legendre coefficients are below this share of its rise,
_TAIL = 1e-3
# or below this many tolerances, which is also about how far the nodes are solved.
_ROUGH = 100.0
# Where branches nearly meet, the logarithm of the determinant dips, and its last coefficients exceed this.
_VOLUME_TAIL = 0.02
# A panel that rises less than this many rough tolerances may hold a jump of the Jacobian.
_NEGLIGIBLE_RISE = 30.0
# An output may lie this many allowances from the polynomial.
_REACH = 10.0
_NEWTON_ITERATIONS = 10
_CHORD_ITERATIONS = 8
_FIRST_PANELS, _SPARE_PANELS, _MOST_PANELS = 14, 3, 96
# The Jacobians of one round hold about this many numbers.
_NUMBERS = 2**22
_GROWTH = 2.2
# A line is the better guess if it misses a round's rise by less than this share.
_STRAIGHT = 0.5
_LEAST_FACTOR, _MOST_FACTOR = 0.2, 0.7
# A member has stalled when its panels are this share of the time since the start.
_FINEST = 1e-10
# Its branch has ended if the inverse Jacobian, or the state itself, has grown by these factors.
_SINGULAR_GROWTH = 30.0
_UNBOUNDED_GROWTH = 1e6


class Branches(ABC):
    """F(t, y) for the members of a batch, over real vectors."""

    @abstractmethod
    def at(self, times: np.ndarray, members: np.ndarray) -> "Equations":
        """The equations of Q pairs of a time and a member."""


class Equations(ABC):
    """Q square systems of equations. Each method takes the unknowns (R, N) of the systems `rows` (R,)."""

    @abstractmethod
    def residual(self, rows: Tensor, y: Tensor) -> Tensor:
        """F, (R, N)."""

    @abstractmethod
    def linearize(self, rows: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """F and its Jacobian, (R, N, N)."""


class Followed(NamedTuple):
    """The `states` (T, members, N) at the times asked for, up to where each member's branch `ends`, or infinity."""

    states: Tensor
    ends: np.ndarray
    #: Whether each member was stopped by a singular Jacobian or an unbounded state.
    singular: np.ndarray
    evaluations: int


class _Points(NamedTuple):
    """Solutions (..., N) with their inverse Jacobians, and the signs and logarithms of the determinants."""

    y: Tensor
    inverse: Tensor
    sign: Tensor
    volume: Tensor


@dataclass
class _Plan:
    """Each member's next panels: from `now`, the `first` width, which grows up to the `widest`."""

    now: np.ndarray
    first: np.ndarray
    widest: np.ndarray

    def edges(self, members: np.ndarray, count: int, stop: float) -> np.ndarray:
        """(A, P + 1). Panels beyond `stop` have no width."""
        widths = np.minimum(self.first[members, None] * _GROWTH ** np.arange(count), self.widest[members, None])
        edges = np.cumsum(np.concatenate([self.now[members, None], widths], 1), 1)
        edges[:, 1:][edges[:, 1:] > stop - 0.1 * widths] = stop
        return edges[:, : int((edges < stop).sum(1).max()) + 1]


def _size(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1)


def _leading(flags: np.ndarray) -> np.ndarray:
    """How many of each row's `flags` are true before the first that is not."""
    return np.logical_and.accumulate(flags, 1).sum(1)


class _Follower:
    """The rounds of `follow`."""

    def __init__(self, branches: Branches, times: np.ndarray, start: Tensor, tolerance: Tolerance) -> None:
        self.branches, self.times, self.tolerance = branches, times, tolerance
        self.basis: Basis = radau_basis(_DEGREE, start.dtype, start.device)
        self.rtol = max(tolerance.rtol, 16 * torch.finfo(start.dtype).eps)
        self.states = start.expand(len(times), *start.shape).clone()
        self.evaluations = 0

    def tolerances(self, y: Tensor) -> Tensor:
        return self.tolerance.atol + self.rtol * _size(y)

    def newton(self, times: np.ndarray, members: np.ndarray, guess: Tensor) -> _Points:
        """Rough solutions from the `guess`; NaN where the iteration does not converge."""
        equations = self.branches.at(times, members)
        y, jacobians = guess.clone(), guess.new_empty(*guess.shape, guess.shape[-1])
        rows, previous = torch.arange(len(y), device=y.device), None
        for _ in range(_NEWTON_ITERATIONS):
            residual, jacobian = equations.linearize(rows, y[rows])
            self.evaluations += len(rows)
            step = torch.linalg.solve_ex(jacobian, residual).result
            moved, size = y[rows] - step, _size(step)
            y[rows], jacobians[rows] = moved, jacobian
            to_come = size if previous is None else size * (size / previous).clamp(max=1)
            going = (to_come > _ROUGH * self.tolerances(moved)).nonzero()[:, 0]
            rows, previous = rows[going], size[going]
            if not len(rows):
                break
        else:
            y[rows] = math.nan
        return _Points(y, torch.linalg.inv_ex(jacobians).inverse, *torch.linalg.slogdet(jacobians))

    def panels(self, edges: np.ndarray, members: np.ndarray, start: Tensor, slope: Tensor) -> tuple[_Points, Tensor]:
        """The points (A, P, s + 1, ...) of the panels between `edges` (A, P + 1), and the guesses that led to them.

        The guess is a line through each member's `start` (A, N) with the given `slope`.
        """
        nodes = edges[:, :-1, None] + np.diff(edges)[..., None] * self.basis.nodes
        nodes[..., -1] = edges[:, 1:]
        times = np.concatenate([edges[:, :1], nodes.reshape(len(edges), -1)], 1)
        guess = start[:, None] + upload(times - edges[:, :1], start).to(start.dtype)[..., None] * slope[:, None]
        points = self.newton(times.ravel(), members.repeat(times.shape[1]), guess.flatten(0, 1))

        def by_panel(chain: Tensor) -> Tensor:
            return chain.unflatten(0, times.shape).unfold(1, _DEGREE + 1, _DEGREE).movedim(-1, 2)

        return _Points(*map(by_panel, points)), by_panel(guess.flatten(0, 1))

    def judge(self, points: _Points, guess: Tensor) -> np.ndarray:
        """Each panel's error in allowances, and its allowance: (2, A, P)."""
        tails = torch.stack([WEIGHT_BEFORE_LAST * self.basis.to_legendre[-2], self.basis.to_legendre[-1]])
        rises = points.y - points.y[:, :, :1]
        # Branches lie about as far apart as Newton's method can go, however far a good guess has gone before it.
        rise = torch.minimum(_size(rises).amax(2), _size(points.y - guess).amax(2))
        rough = _ROUGH * self.tolerances(points.y[:, :, 0])
        allowance = _TAIL * rise + rough
        dips = (points.volume @ tails.T).abs().amax(2) / _VOLUME_TAIL
        moves = _size(rises[:, :, -1]) + rise > _NEGLIGIBLE_RISE * rough
        errors = torch.maximum(_size(tails @ rises).amax(2) / allowance, dips * moves)
        errors = errors.where((points.sign == points.sign[:, :1, :1]).all(2), math.nan)
        return to_numpy(torch.stack([errors.nan_to_num(math.inf, math.inf), allowance]))

    def next_slope(self, edges: np.ndarray, points: _Points, moved: Tensor, last: Tensor) -> Tensor:
        """The slope at the end of the `last` panel of the members that `moved`; zero where holding guesses better.

        That is judged by looking back from there to the round's start.
        """
        values, times = points.y[moved, last], upload(edges, moved)[moved]
        start, end = (times.gather(1, last[:, None] + shift) for shift in (0, 1))
        slope = self.basis.differentiation[-1] @ (values - values[:, :1]) / (end - start).to(values.dtype)
        rise = values[:, -1] - points.y[moved, 0, 0]
        straight = _size(rise - slope * (end - times[:, :1]).to(values.dtype)) < _STRAIGHT * _size(rise)
        return slope * straight[:, None]

    def sharpen(
        self, edges: np.ndarray, members: np.ndarray, points: _Points, allowance: np.ndarray, passed: np.ndarray
    ) -> np.ndarray:
        """Solve for the outputs in each member's first `passed` panels, and return how many panels that confirms."""
        count = allowance.shape[1]
        bounds = np.searchsorted(self.times, edges, side="right")
        lengths = np.where(np.arange(count) < passed[:, None], np.diff(bounds), 0).ravel()
        owners = np.repeat(np.arange(len(lengths)), lengths)
        outputs = np.arange(len(owners)) + np.repeat(bounds[:, :-1].ravel() - lengths.cumsum() + lengths, lengths)
        places = (self.times[outputs] - edges[:, :-1].ravel()[owners]) / np.diff(edges).ravel()[owners]
        y, inverse = points.y.flatten(0, 1), points.inverse.flatten(0, 1)
        confirmed = np.arange(count) < passed[:, None]
        block = max(1, _NUMBERS // inverse[0, 0].numel())
        for first in range(0, len(owners), block):
            part = slice(first, first + block)
            own, whose = owners[part], members[owners[part] // count]
            guess = interpolate(self.basis, y, own, places[part])
            equations = self.branches.at(self.times[outputs[part]], whose)
            found = self.chord(equations, guess, interpolate(self.basis, inverse, own, places[part]))
            self.states[upload(outputs[part], y), upload(whose, y)] = found
            near = to_numpy(_size(found - guess)) <= _REACH * allowance.ravel()[own]
            confirmed.ravel()[own[~near]] = False
        return _leading(confirmed)

    def chord(self, equations: Equations, y: Tensor, inverse: Tensor) -> Tensor:
        """Newton's method with a fixed `inverse` Jacobian, to the full tolerance; NaN where it does not converge."""
        rows, tolerances = torch.arange(len(y), device=y.device), self.tolerances(y)
        for _ in range(_CHORD_ITERATIONS):
            step = (inverse * equations.residual(rows, y)[:, None]).sum(-1)
            self.evaluations += len(y)
            y, going = y - step, _size(step) > tolerances
            if not going.any():
                return y
        return y.masked_fill(going[:, None], math.nan)


@torch.no_grad()
def follow(
    branches: Branches,
    times: np.ndarray,
    start: Tensor,
    widths: tuple[float, float],
    tolerance: Tolerance,
    most_panels: int,
    progress: Callable[[float], None],
) -> Followed | None:
    """The branches through `start` (members, N) at the increasing `times`, whose first is that of the start.

    `widths` are those of the first and of the widest panel. The result is None if it takes more than
    `most_panels`.
    """
    follower, count = _Follower(branches, times, start, tolerance), len(start)
    origin, stop = times[0], times[-1]
    plan = _Plan(*(np.full(count, value) for value in (origin, min(widths), widths[1])))
    front, slope = start.clone(), torch.zeros_like(start)
    inverse, least_inverse, ends = (np.full(count, math.inf) for _ in range(3))
    singular = np.zeros(count, dtype=bool)
    spent, wanted = 0.0, _FIRST_PANELS
    numbers_a_panel = _DEGREE * start.shape[1] ** 2
    while len(members := np.flatnonzero((plan.now < stop) & np.isinf(ends))):
        members = members[: max(1, _NUMBERS // numbers_a_panel // 2)]
        index = upload(members, start)
        edges = plan.edges(members, max(1, min(wanted, _NUMBERS // numbers_a_panel // len(members))), stop)
        points, guess = follower.panels(edges, members, front[index], slope[index])
        errors, allowance = follower.judge(points, guess)
        passed = follower.sharpen(edges, members, points, allowance, _leading(errors <= 1))

        _revise(plan, members, edges, errors, passed, widths[1])
        progress(float(np.where(np.isinf(ends), plan.now, stop).min()))
        if (plan.now == stop).all():
            break

        moved, last = upload(np.flatnonzero(passed), start), upload(passed[passed > 0] - 1, start)
        front[index[moved]] = points.y[moved, last, -1]
        slope[index[moved]] = follower.next_slope(edges, points, moved, last)
        wanted = min(int(np.median(passed + (errors <= 1).sum(1))) + _SPARE_PANELS, _MOST_PANELS)
        spent += max(1, int(passed.max())) * len(members) / count

        inverse[members] = to_numpy(_size(points.inverse[:, 0, 0].flatten(1)))
        least_inverse = np.fmin(least_inverse, inverse)
        finest = _FINEST * (plan.now[members] - origin) + 1e-14 * np.abs(plan.now[members]) + 1e-60
        if (stalled := (plan.first[members] < finest) & (plan.now[members] < stop)).any():
            growth = to_numpy(_size(front[index]) / (_size(start[index]) + 1))
            ended = (inverse > _SINGULAR_GROWTH * least_inverse)[members] | (growth > _UNBOUNDED_GROWTH)
            ends[members[stalled]] = plan.now[members[stalled]]
            singular[members[stalled]] = ended[stalled]
        if spent > most_panels:
            return None
    return Followed(follower.states, ends, singular, follower.evaluations)


def _revise(
    plan: _Plan, members: np.ndarray, edges: np.ndarray, errors: np.ndarray, passed: np.ndarray, widest: float
) -> None:
    """Go on from the panels that `passed`: with narrower ones after a miss, and with wider ones otherwise."""
    rows, count = np.arange(len(members)), errors.shape[1]
    last = np.minimum(passed, count - 1)
    width, error = np.diff(edges)[rows, last], errors[rows, last]
    shrink = np.where(error > 1, (0.3 / np.maximum(error, 1)) ** (1 / (_DEGREE - 2)), 0).clip(
        _LEAST_FACTOR, _MOST_FACTOR
    )
    missed, before = passed < count, plan.widest[members]
    # After a miss, the later panels that would have passed show how wide they may be.
    later = np.where((errors <= 1) & (np.arange(count) > passed[:, None]), np.diff(edges), 0).max(1)
    served = np.maximum(later, np.minimum(before, _GROWTH**3 * width) / 2)
    roomy = errors.max(1) < _GROWTH ** (1 - _DEGREE)
    plan.now[members] = edges[rows, passed]
    plan.first[members] = first = np.where(missed, shrink, _GROWTH) * width
    grown = np.minimum(before * np.where(roomy, _GROWTH**2, 1.2), widest)
    plan.widest[members] = np.where(missed, np.maximum(first, served), grown)
