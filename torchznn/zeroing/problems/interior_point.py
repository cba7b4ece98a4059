"""Batches of convex quadratic programs, by a primal-dual interior-point method.

A program is given by its optimality system. With z = (x, the equalities' multipliers, the inequalities' multipliers y),

    K z + (0, 0, s) = r,    s ⊙ y = μ,    s ≥ 0,    y ≥ 0,

where K = [[H, Aᵀ, Cᵀ], [A, 0, 0], [C, 0, 0]] and r = (−p, b, d). μ = 0 gives the minimum, and μ > 0 a point of a
weighted central path.

The steps are the predictor and corrector of Mehrotra, "On the implementation of a primal-dual interior point method".
A small proximal term keeps their matrix regular where rows are dependent or the minimum is not unique; it does not
move the answer. A failure to converge proves nothing, so a program is called infeasible or unbounded only on a
certificate, which the same iteration finds as the solution of an auxiliary program that always has one.

Entries that may be rounding error leave a program's units in doubt, and the wrong units hide a violation. So such a
program's solution is checked on the data as given, and a verdict must be reached in most of four systems of units.
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchznn.core.guards import is_differentiated
from torchznn.core.linalg import blocks, identity
from torchznn.zeroing.problems.equilibration import (
    FAR,
    Layout,
    Units,
    equilibrate,
    has_dust,
    largest,
    without_dust,
    yardsticks,
)
from torchznn.zeroing.problems.verification import violations

MAX_ITERATIONS = 200

# The iteration aims for the first, as an error of each condition relative to its own terms. Where rounding error
# prevents that, the second will do, as an error relative to the largest terms of all.
_AIM = 1e-12
_ACCEPTABLE = 1e-8
# A condition's terms count as at least this share of the largest, and those as at least this share of their unit.
# Otherwise an entry whose solution is 0 would never be near enough.
_LEAST_TERM = 1e-6
# Progress is an error below this share of the least so far. After so many steps without any, the iteration takes a
# few cautious ones, since Mehrotra's can cycle. After more it stops: soon if the error is acceptable, else late.
_PROGRESS = 0.8
_BOLD_STEPS = 5
_CAUTIOUS_STEPS = 3
_PATIENCE = 9
_LONG_PATIENCE = 60
_CAUTIOUS_CENTRING = 0.3
_PROXIMAL = 1e-14
# A step goes at least this share of the way to the boundary, and more as the error falls.
_TO_BOUNDARY = 0.99
_NEAREST_BOUNDARY = 0.9999
# An iterate this large may meet the tolerance by its size alone, so the program is examined before it is trusted.
_SUSPECT = 1e5
_DIVERGED = 1e40
# A certificate counts if it has converged to the first, and exceeds the second.
_CERTIFIED = 1e-10
_SIGNIFICANT = 1e-9
# Where the units are in doubt, a solution must have this backward error on the data as given. Other units are tried
# unless it is also within the second of 0, and beyond the third it exists only by the rounding error in the data.
_VERIFIED = 1e-7
_MODEST = 1e3
_BY_DUST = 1e10
_SECOND_CHOICE = 1e8
# Derivatives come from this many Newton steps, each of which doubles the order up to which they are right.
_DIFFERENTIABLE_STEPS = 3
# Where the inverse of Newton's matrix exceeds the first, the derivatives use the second as a proximal term.
_SINGULAR = 1e12
_DERIVATIVE_PROXIMAL = 1e-9


class Outcome(enum.IntEnum):
    SOLVED = 0
    INFEASIBLE = 1
    UNBOUNDED = 2
    OUT_OF_BUDGET = 3


class System(NamedTuple):
    """Programs: K (B, N, N), r (B, N, 1), and the products μ (B, q, 1)."""

    K: Tensor
    r: Tensor
    products: Tensor

    @property
    def free(self) -> int:
        return self.K.shape[-1] - self.products.shape[-2]

    def select(self, members: Tensor) -> "System":
        return System(*(part[members] for part in self))

    def in_units(self, units: Units) -> "System":
        is_bound = (torch.arange(self.r.shape[1], device=self.r.device) >= self.free)[:, None]
        sides = torch.where(is_bound & (self.r >= FAR), FAR, self.r / units.row)
        return System(units.matrix(self.K), sides, self.products / (units.state * units.row)[:, :1])

    def with_slack(self, rows: Tensor, slack: Tensor) -> Tensor:
        return rows + pad(slack, (0, 0, self.free, 0))


class Point(NamedTuple):
    """z (B, N, 1) and the slacks s (B, q, 1), or a step in them."""

    z: Tensor
    s: Tensor

    @property
    def y(self) -> Tensor:
        return self.z[:, self.z.shape[1] - self.s.shape[1] :]

    def moved(self, step: "Point", length: Tensor | float = 1.0) -> "Point":
        return Point(self.z + length * step.z, self.s + length * step.s)

    def select(self, members: Tensor) -> "Point":
        return Point(self.z[members], self.s[members])


class Errors(NamedTuple):
    """The largest violation of any condition, (B, 1, 1), and the sizes that it is relative to."""

    componentwise: Tensor
    normwise: Tensor
    #: The size of the forces over that of x.
    stiffness: Tensor


def _residual(system: System, point: Point) -> Tensor:
    return system.with_slack(system.K @ point.z - system.r, point.s)


def _newton_matrix(
    system: System, n: int, ratios: Tensor, proximal: Tensor | float, stiffness: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    """w (K − diag(s/y)) w, and w. It scales the rows of inactive bounds down, or pivoting would spread their size."""
    diagonal = pad(ratios, (0, 0, system.free, 0))
    weights = (1 + diagonal.detach()).rsqrt()
    is_unknown = (torch.arange(diagonal.shape[1], device=diagonal.device) < n)[:, None].to(diagonal)
    shift = proximal * (is_unknown * stiffness - (1 - is_unknown) / stiffness)
    matrix = system.K + torch.diag_embed((shift - diagonal)[..., 0])
    return weights * matrix * weights.mT, weights


def _start(system: System, n: int) -> Point:
    """The least-squares fit of all constraints, in which far bounds count little, moved inside the cone."""
    bounds = system.r[:, system.free :]
    reach = bounds.clamp(min=1)
    matrix, weights = _newton_matrix(system, n, reach**2, _PROXIMAL**0.5)
    z = weights * torch.linalg.solve_ex(matrix, weights * system.r).result
    slack = bounds - (system.K @ z)[:, system.free :]
    margin = 1 + largest(slack.clamp(max=0))
    s = slack.clamp(min=0) + margin + system.products.sqrt()
    y = (margin**2 + system.products) / s
    return Point(torch.cat([z[:, : system.free], y], 1), s)


def _excess(system: System, point: Point) -> Tensor:
    """How far each product s·y is from its goal, beyond rounding error."""
    return ((point.s * point.y - system.products).abs() - _AIM * system.products).clamp(min=0)


def _errors(system: System, n: int, point: Point, residual: Tensor) -> Errors:
    magnitudes = system.K.abs()
    terms = magnitudes @ point.z.abs() + system.r.abs()
    force = largest(terms[:, :n]) + _LEAST_TERM
    size = largest(point.z[:, :n]) + _LEAST_TERM
    excess = _excess(system, point)

    def relative(share: float) -> Tensor:
        forces, lengths = terms[:, :n] + share * force, terms[:, n:] + share * size
        # A multiplier is small if it is so in each balance of forces that it enters.
        influence = magnitudes[:, system.free :, :n] @ forces.reciprocal() + 1 / force
        # For μ = 0 this is about the smaller of s and y, each relative to its size.
        distance = excess / (point.s / influence + point.y * lengths[:, system.free - n :])
        violations = torch.cat([residual / torch.cat([forces, lengths], 1), distance], 1)
        return largest(violations).nan_to_num(torch.inf, torch.inf)

    return Errors(relative(_LEAST_TERM), relative(1.0), force / size)


def _shrinkage(point: Point, step: Point) -> Tensor:
    """The reciprocal of the longest step that keeps s and y positive."""
    return largest(torch.minimum(step.s / point.s, step.y / point.y).clamp(max=0))


def _advance(
    system: System, n: int, point: Point, residual: Tensor, errors: Errors, cautious: Tensor, eps: float
) -> Point:
    """One step of the predictor and the corrector."""
    s, y = point.s, point.y
    matrix, weights = _newton_matrix(system, n, s / y, max(_PROXIMAL, eps), errors.stiffness)
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)

    def newton(products: Tensor) -> Point:
        shortfall = products / y - s
        dz = weights * torch.linalg.lu_solve(factors, pivots, -weights * system.with_slack(residual, shortfall))
        return Point(dz, shortfall - s / y * dz[:, system.free :])

    predictor = newton(system.products)
    if not s.shape[1]:
        return point.moved(predictor)
    reach = 1 / _shrinkage(point, predictor).clamp(min=1)
    gap = _excess(system, point).mean(1, keepdim=True)
    predicted_gap = _excess(system, point.moved(predictor, reach)).mean(1, keepdim=True)
    centring = (predicted_gap / gap).nan_to_num(0).clamp(max=1) ** 3
    centring = centring.where(~cautious, centring.clamp(min=_CAUTIOUS_CENTRING))
    # The second-order term shrinks with the step that can be taken; that of a full one can throw the iterate far off.
    second_order = reach * ~cautious * predictor.s * predictor.y
    step = newton(system.products + centring * gap - second_order)
    share = (1 - errors.normwise).clamp(_TO_BOUNDARY, _NEAREST_BOUNDARY)
    return point.moved(step, (share / _shrinkage(point, step)).clamp(max=1))


def _iterate(system: System, n: int, eps: float) -> tuple[Point, Tensor]:
    """The best iterate of each program, and its normwise error (B,). Programs that are finished leave the batch."""
    point = _start(system, n)
    best = Point(point.z.clone(), point.s.clone())
    least_error = torch.full_like(point.z[:, :1], torch.inf)
    records = least_error.repeat(1, 2, 1)
    members = torch.arange(len(point.z), device=point.z.device)
    idle = torch.zeros_like(least_error)
    for _ in range(MAX_ITERATIONS):
        residual = _residual(system, point)
        errors = _errors(system, n, point, residual)
        both = torch.cat([errors.componentwise, errors.normwise], 1)
        was_acceptable = least_error[members] <= _acceptable(eps)
        sharper = (errors.componentwise < records[:, :1]) & (errors.normwise <= _acceptable(eps))
        better = sharper | (~was_acceptable & (errors.normwise < records[:, 1:]))
        for kept, found in zip((*best, least_error), (*point, errors.normwise), strict=True):
            kept[members] = found.where(better, kept[members])
        idle = (idle + 1).where((both >= _PROGRESS * records).all(1, keepdim=True), 0)
        records = torch.minimum(records, both)

        stalled = idle >= torch.where(was_acceptable, _PATIENCE, _LONG_PATIENCE)
        going = (errors.componentwise > max(_AIM, eps)) & ~stalled & (largest(point.z) < _DIVERGED)
        if len(left := going.flatten().nonzero()[:, 0]) < len(members):
            if not len(left):
                break
            system, point, errors = system.select(left), point.select(left), Errors(*(part[left] for part in errors))
            members, idle, records, residual = members[left], idle[left], records[left], residual[left]
        cautious = idle % (_BOLD_STEPS + _CAUTIOUS_STEPS) >= _BOLD_STEPS
        point = _advance(system, n, point, residual, errors, cautious, eps)
    return best, least_error.flatten()


def _acceptable(eps: float) -> float:
    return max(_ACCEPTABLE, 30 * eps)


def _is_infeasible(system: System, n: int, eps: float) -> Tensor:
    """Whether the least sum of squared violations is positive. The violations are then a certificate, by Farkas."""
    rows, sides = system.K[:, n:, :n], system.r[:, n:]
    K = blocks([[rows.new_zeros(n, n), rows.mT], [rows, -identity(rows.shape[1], rows)]])
    forced = torch.cat([sides[:, : system.free - n], sides[:, system.free - n :].clamp(max=0)], 1)
    unit = largest(forced)
    r = pad(sides / unit.where(unit > 0, 1), (0, 0, n, 0))
    point, error = _iterate(System(K, r, torch.zeros_like(system.products)), n, 0.0)
    violation = largest(point.z[:, n:]) / (1 + largest(point.z[:, :n]))
    return (error <= _CERTIFIED) & (violation[:, 0, 0] > max(_SIGNIFICANT, 10 * eps))


def _has_falling_ray(system: System, n: int, eps: float) -> Tensor:
    """Whether −p has a part along the directions v with Hv = 0, Av = 0 and Cv ≤ 0, in which the cost falls forever."""
    curvatures, directions = torch.linalg.eigh(system.K[:, :n, :n])
    curved = curvatures.abs() > 10 * eps * n**0.5 * curvatures.abs().amax(-1, keepdim=True)
    present = system.r[:, n:] < FAR**0.5
    rows = torch.cat([directions.mT * curved[..., None], system.K[:, n:, :n] * present], 1)
    count = rows.shape[1]
    K = blocks([[identity(n, rows), rows.mT], [rows, rows.new_zeros(count, count)]])
    pull = system.r[:, :n]
    r = pad(pull / largest(pull).where(largest(pull) > 0, 1), (0, 0, 0, count))
    point, error = _iterate(System(K, r, torch.zeros_like(system.products)), n, 0.0)
    return (error <= _CERTIFIED) & (largest(point.z[:, :n])[:, 0, 0] > max(_SIGNIFICANT, 10 * eps))


def _judge(system: System, n: int, point: Point, error: Tensor, eps: float) -> Tensor:
    """The `Outcome` of each program."""
    outcome = torch.where(error <= _acceptable(eps), Outcome.SOLVED, Outcome.OUT_OF_BUDGET)
    doubtful = ((outcome != Outcome.SOLVED) | (largest(point.z)[:, 0, 0] > _SUSPECT)).nonzero()[:, 0]
    if len(doubtful):
        examined = system.select(doubtful)
        verdict = torch.where(_has_falling_ray(examined, n, eps), Outcome.UNBOUNDED, outcome[doubtful])
        outcome[doubtful] = torch.where(_is_infeasible(examined, n, eps), Outcome.INFEASIBLE, verdict)
    return outcome


class _Answer(NamedTuple):
    """Each program's point, the units that it is in, and its `Outcome`."""

    z: Tensor
    s: Tensor
    state: Tensor
    row: Tensor
    outcome: Tensor

    @property
    def units(self) -> Units:
        return Units(self.state, self.row)

    def select(self, members: Tensor) -> "_Answer":
        return _Answer(*(part[members] for part in self))

    def replaced(self, members: Tensor, others: "_Answer") -> "_Answer":
        return _Answer(*(part.index_copy(0, members, new) for part, new in zip(self, others, strict=True)))


def _attempt(given: System, units: Units, n: int, eps: float) -> _Answer:
    system = given.in_units(units)
    point, error = _iterate(system, n, eps)
    return _Answer(*point, *units, _judge(system, n, point, error, eps))


def _confirmed(given: System, first: _Answer, layout: Layout, eps: float) -> _Answer:
    """The answers to programs whose units are in doubt, checked on the `given` data and sought in other units too."""
    n = layout.unknowns
    cleaned = [System(*without_dust(given.K, given.r, each), given.products) for each in yardsticks(*given[:2], n)]
    others = [equilibrate(system.K, system.r, layout) for system in cleaned]
    least_units, usual_units, _ = torch.stack([units.state for units in others]).sort(0).values
    allowed = max(_VERIFIED, 10 * _acceptable(eps))

    def is_feasible(answer: _Answer, members: Tensor) -> Tensor:
        """Whether x, without the multipliers, meets the constraints; that refutes any certificate."""
        x = pad((answer.state * answer.z)[:, :n], (0, 0, 0, answer.z.shape[1] - n))
        K, r, products = given.select(members)
        found = violations(K, r, 0 * products, x, usual_units[members], usual_units[members])
        return largest(found[:, n:]).flatten() <= allowed

    def extent(answer: _Answer, members: Tensor) -> Tensor:
        """The size of x in the usual units, or infinity unless it is a solution."""
        z, least, usual = answer.state * answer.z, least_units[members], usual_units[members]

        def holds(least: Tensor) -> Tensor:
            error = largest(violations(*given.select(members), z, least, usual)).flatten()
            return (answer.outcome == Outcome.SOLVED) & (error <= allowed)

        size = largest(z[:, :n] / usual[:, :n]).flatten()
        # Rounding error in p can ask a multiplier that is 0 for more digits than there are. A solution that holds
        # only with the multipliers' usual units is taken if no other is found.
        second_choice = holds(torch.cat([least[:, :n], usual[:, n:]], 1))
        return size.where(holds(least), (size + _SECOND_CHOICE).where(second_choice, torch.inf))

    members = torch.arange(len(first.z), device=first.z.device)
    best, least, feasible = first, extent(first, members), is_feasible(first, members)
    verdicts = first.outcome.repeat(1 + len(others), 1)
    for index, (system, units) in enumerate(zip(cleaned, others, strict=True), 1):
        if not len(members := (least > _MODEST).nonzero()[:, 0]):
            break
        answer = _attempt(system.select(members), Units(*(part[members] for part in units)), n, eps)
        verdicts[index, members] = answer.outcome
        feasible[members] |= is_feasible(answer, members)
        found = extent(answer, members)
        better = (found < least[members]).nonzero()[:, 0]
        best = best.replaced(members[better], answer.select(better))
        least[members[better]] = found[better]

    outcome = torch.where(least.isfinite(), Outcome.SOLVED, Outcome.OUT_OF_BUDGET)
    for verdict, unrefuted in (Outcome.UNBOUNDED, True), (Outcome.INFEASIBLE, ~feasible):
        agreed = 2 * (verdicts == verdict).sum(0) > len(verdicts)
        outcome = torch.where(agreed & unrefuted & (least > _BY_DUST), verdict, outcome)
    return best._replace(outcome=outcome)


def _with_derivatives(system: System, n: int, point: Point) -> Tensor:
    """z with the derivatives of the implicit function, from Newton steps whose values are zero."""
    fixed = System(*(part.detach() for part in system))
    inverse = torch.linalg.inv_ex(_newton_matrix(fixed, n, point.s / point.y, 0.0)[0]).inverse
    regular = inverse.abs().amax((-2, -1), keepdim=True) < _SINGULAR
    proximal = _DERIVATIVE_PROXIMAL * (~regular).to(inverse)
    for _ in range(_DIFFERENTIABLE_STEPS):
        s, y = point.s, point.y
        residual = _residual(system, point)
        lack = system.products - s * y
        shortfall = (lack - lack.detach()) / y
        matrix, weights = _newton_matrix(system, n, s / y, proximal)
        # Unlike `solve`, `inv` has the right derivatives in every nesting of forward and reverse mode.
        inverse = torch.linalg.inv_ex(matrix).inverse
        dz = -weights * (inverse @ (weights * system.with_slack(residual - residual.detach(), shortfall)))
        point = point.moved(Point(dz, shortfall - s / y * dz[:, system.free :]))
    return point.z


def solve_programs(K: Tensor, r: Tensor, layout: Layout, products: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """z (..., N, 1) and each program's `Outcome` (...). z means nothing where the program was not solved.

    Args:
        K: (..., N, N). The work is done in float64, and the dtype says how exact the data are.
        r: (..., N, 1). An inequality whose entry is at least `FAR` is absent.
        layout: the numbers of unknowns, equalities and inequalities.
        products: μ, (..., q, 1); zero by default.
    """
    n, dtype = layout.unknowns, K.dtype
    eps = torch.finfo(dtype).eps
    K, r = K.double(), r.double()
    products = r.new_zeros(layout.inequalities, 1) if products is None else products.double()
    units = equilibrate(K.detach(), r.detach(), layout)
    batch = torch.broadcast_shapes(*(part.shape[:-2] for part in (K, r, products)))

    def flat(part: Tensor) -> Tensor:
        return part.expand(*batch, -1, -1).reshape(batch.numel(), *part.shape[-2:])

    given = System(*map(flat, (K, r, products)))
    fixed = System(*(part.detach() for part in given))
    answer = _attempt(fixed, Units(*map(flat, units)), n, eps)
    if len(dusty := has_dust(units.matrix(K.detach()), n).expand(batch).flatten().nonzero()[:, 0]):
        answer = answer.replaced(dusty, _confirmed(fixed.select(dusty), answer.select(dusty), layout, eps))
    z = answer.z
    if any(map(is_differentiated, given)):
        z = _with_derivatives(given.in_units(answer.units), n, Point(z, answer.s))
    return (answer.state * z).reshape(*batch, -1, 1).to(dtype), answer.outcome.reshape(batch)
