"""One optimisation: what is asked for, the scales that its pulse responses reveal, and the points on the way."""

import dataclasses
import math
from dataclasses import dataclass

from numpy import ndarray

from torchznn.control.predictive.backend import NUMPY, Array, everyone, of_members
from torchznn.control.predictive.optimizer.banded import BandedStep
from torchznn.control.predictive.optimizer.bounded_step import HARD, Programme
from torchznn.control.predictive.optimizer.condensed import CondensedStep
from torchznn.control.predictive.optimizer.cost import FIRM
from torchznn.control.predictive.optimizer.horizon import Horizon
from torchznn.control.predictive.optimizer.kalman_step import Step
from torchznn.control.predictive.optimizer.riccati import RiccatiStep
from torchznn.control.predictive.optimizer.sensitivities import Chain, chain_of
from torchznn.control.predictive.optimizer.shooting import Linearization

# It keeps the step defined where an input has neither an effect nor a weight.
_LEAST_DAMPING = 1e-14
# A pulse response whose second half holds this many times the energy of its first grows exponentially.
_UNSTABLE = 1e3
# Up to this many unknown inputs the condensed step is the fastest: on the CPU, and on a device.
_CONDENSED_ON_CPU = 32
_CONDENSED_ON_DEVICE = 128
# Up to this many entries of a window, and members, LAPACK's band is faster than the Riccati recursion.
_BANDED_WIDTH = 20
_BANDED_MEMBERS = 32
# The share of a firm limit's penalty that counts when a reduction is compared with the cost. It would drown the rest.
_PENALTY_SHARE = 1e-3
# Within this many margins of a firm limit, it counts as held.
_HELD_MARGINS = 5e4


@dataclass
class Scaling:
    """What the responses to a pulse on the first inputs tell about a problem."""

    #: Whether the plant magnifies errors so much that gaps must be closed with the help of the inputs.
    unstable: bool
    solver: type[Step]
    #: The curvature of the cost in each input, (B, 1, nu), and the same as terms (B, n).
    inputs: Array
    damping: Array
    #: The diagonal (B, n) of an undamped step.
    diagonal: Array
    #: For the bounds: the curvature of the cost and the stiffness of the springs, (B, n).
    curvature: Array = None
    stiffness: Array = None

    def take(self, chosen: ndarray) -> "Scaling":
        arrays = self.inputs, self.damping, self.diagonal, self.curvature, self.stiffness
        return Scaling(self.unstable, self.solver, *(of_members(x, chosen) for x in arrays))


def survey(chain: Chain, unstable: bool = False) -> Scaling:
    """The scaling along a linearised path. With `unstable`, the plant is treated as such in any case."""
    horizon = chain.horizon
    xp, d, size = horizon.xp, horizon.dynamics, len(chain.jacobians)
    energies = xp.zeros((size, horizon.stages, d.nu))
    for i in d.free:
        pulse = xp.zeros((size, horizon.size))
        pulse[:, horizon.first + i] = 1.0
        response = chain.forward(pulse)
        energies[..., i] = horizon.rows(horizon.gauge * response * response).sum(2)
    sums = energies.cumsum(1)
    early = sums[:, (horizon.stages - 1) // 2]
    unstable = unstable or bool(xp.some((early > 0) & (sums[:, -1] > _UNSTABLE * early)))

    # Feedback soon undoes a pulse on an unstable plant, so only the start of its response counts.
    inputs = (sums[:, : d.past + 3] if unstable else sums)[:, -1:] + horizon.input_curvature
    inputs = xp.where((inputs > 0) & (inputs < math.inf), inputs, 1.0)
    own = inputs[:, 0]
    damping = horizon.spread(own, 0.0, 0.0)
    scaling = Scaling(
        unstable, _fastest_solver(horizon, size, unstable), inputs, damping, horizon.diagonal + _LEAST_DAMPING * damping
    )
    scaling.curvature = horizon.spread(own, 1.0, own, 1.0)
    scaling.stiffness = HARD * scaling.curvature
    if horizon.penalty_weights is not None:
        weights = horizon.penalty_weights
        scaling.curvature = xp.where(weights > 0, weights / FIRM if horizon.firm else weights, scaling.curvature)
        scaling.stiffness = xp.where(weights > 0, weights, scaling.stiffness)
    return scaling


def _fastest_solver(horizon: Horizon, size: int, unstable: bool) -> type[Step]:
    on_cpu = horizon.xp is NUMPY
    if not unstable and horizon.unknowns <= (_CONDENSED_ON_CPU if on_cpu else _CONDENSED_ON_DEVICE):
        return CondensedStep
    narrow = horizon.dynamics.width <= _BANDED_WIDTH and size <= _BANDED_MEMBERS
    return BandedStep if on_cpu and narrow else RiccatiStep


@dataclass
class Point:
    """Paths on which the model holds, with what is known there. The merit of a path that overflows is infinite."""

    terms: Array
    jacobians: Array
    bends: Array
    #: The gradient (B, n) of the cost without the penalty.
    gradient: Array
    #: The cost with the penalty, (B,), and the penalty alone if there are output bounds.
    merit: Array
    penalty: Array
    chain: Chain | None = None
    totals: Array = None

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.terms, self.jacobians, self.bends, self.gradient, self.merit, self.penalty

    def take(self, chosen: ndarray) -> "Point":
        return self if everyone(chosen) else Point(*(None if x is None else x[chosen] for x in self.arrays))

    def merged(self, chosen: ndarray, other: "Point") -> "Point":
        """With the `chosen` members taken from `other`, which holds only those."""
        if everyone(chosen):
            return other
        for mine, theirs in zip(self.arrays, other.arrays, strict=True):
            if mine is not None:
                mine[chosen] = theirs
        self.chain = self.totals = None
        return self


@dataclass
class Problem:
    """The search of some `members` of a batch for `target` terms (B, n), with an `offset` (B, 1, nz) on each step."""

    horizon: Horizon
    members: ndarray
    target: Array
    offset: Array
    tolerance: float
    #: Whether steps use the model's second derivatives in its input.
    curved: bool
    #: The root (B,) of the rounding error of the cost.
    noise: Array
    scaling: Scaling

    def take(self, chosen: ndarray) -> "Problem":
        if everyone(chosen):
            return self
        return dataclasses.replace(
            self,
            horizon=self.horizon.take(chosen),
            members=self.members[chosen],
            target=self.target[chosen],
            offset=self.offset[chosen],
            noise=self.noise[chosen],
            scaling=self.scaling.take(chosen),
        )

    def linearize(self, terms: Array) -> Linearization:
        return self.horizon.dynamics.linearize(self.horizon.windows(terms), self.members, self.curved)

    def point(self, terms: Array, linear: Linearization, chain: Chain | None = None) -> Point:
        horizon = self.horizon
        merit, gradient = horizon.cost(terms, self.target)
        penalty = None
        if horizon.penalty_weights is not None:
            penalty = horizon.penalty(horizon.excess(terms))
            merit = merit + penalty
        return Point(terms, linear.jacobians, linear.bends, gradient, horizon.xp.fmin(merit, math.inf), penalty, chain)

    def size(self, point: Point) -> Array:
        """The cost (B,) against which errors and reductions are judged."""
        if not self.horizon.firm:
            return point.merit
        return self.horizon.xp.fmin(point.merit - (1 - _PENALTY_SHARE) * point.penalty, math.inf)

    def cannot_hold(self, point: Point) -> Array:
        """Flags (B,) where, to first order, no allowed change brings a plan inside its firm limits; or None."""
        horizon, xp = self.horizon, self.horizon.xp
        limits = horizon.bounds.edges + _HELD_MARGINS * horizon.bounds.margin
        if not xp.some(horizon.sides * point.terms > limits):
            return None
        step = self.scaling.solver(self.chain(point), self.scaling.diagonal)
        nearest = point.terms + self.solve(step, xp.zeros(point.terms.shape), point.terms)
        return (horizon.sides * nearest > limits).any((0, 2)) & (point.merit < math.inf)

    def chain(self, point: Point) -> Chain:
        if point.chain is None:
            point.chain = chain_of(self.horizon, point.jacobians)
        return point.chain

    def totals(self, point: Point) -> Array:
        """The total derivative (B, n) of the merit by each term."""
        if point.totals is None:
            gradient = point.gradient
            if point.penalty is not None:
                gradient = gradient + self.horizon.penalty_weights * self.horizon.excess(point.terms)
            point.totals = self.chain(point).backward(gradient)
        return point.totals

    def solve(self, step: Step, gradient: Array, terms: Array, edges: Array = None) -> Array:
        """The change of the terms that minimises a step's quadratic within the bounds, or within other `edges`."""
        horizon = self.horizon
        if not horizon.bounded and (not horizon.blocked or isinstance(step, CondensedStep)):
            return step.solve(gradient)
        room = (horizon.bounds.edges if edges is None else edges) - horizon.sides * terms
        return Programme(step, gradient, room, self.scaling.stiffness, self.scaling.curvature).solve()
