"""The optimiser's entry point: from a guess to the best plan, with other starts where the guess is of no use."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from numpy import count_nonzero, ndarray

from torchznn.control.predictive.backend import Array
from torchznn.control.predictive.optimizer.condensed import CondensedStep
from torchznn.control.predictive.optimizer.gaps import EXACT, ROUGH, first_point
from torchznn.control.predictive.optimizer.horizon import Horizon
from torchznn.control.predictive.optimizer.iteration import Outcome, Status, iterate
from torchznn.control.predictive.optimizer.problem import Problem, Scaling, survey
from torchznn.control.predictive.optimizer.sensitivities import chain_of

# The rounding error of a predicted response, in units of that of one evaluation.
_ROUNDINGS = 30
# A new start changes the inputs by this share of their typical size.
_RESTART_SHARE = 0.5
# A large excess makes the steps converge slowly, so a plan that breaks a firm limit has this many times the tolerance.
_YIELDING_TOLERANCE = 100


@dataclass
class Search:
    """What is asked of the optimiser for some `members` of a batch; the arrays are those of `Problem`."""

    horizon: Horizon
    members: ndarray
    target: Array
    offset: Array
    tolerance: float
    curved: bool
    max_iterations: int

    def take(self, chosen: ndarray) -> "Search":
        arrays = self.members[chosen], self.target[chosen], self.offset[chosen]
        return Search(self.horizon.take(chosen), *arrays, self.tolerance, self.curved, self.max_iterations)

    def problem(self, terms: Array, scaling: Scaling) -> Problem:
        horizon = self.horizon
        noise = _ROUNDINGS * horizon.dynamics.eps * horizon.xp.sqrt(horizon.xp.inner(terms * terms, horizon.gauge))
        return Problem(horizon, self.members, self.target, self.offset, self.tolerance, self.curved, noise, scaling)


def optimize(search: Search, guess: Array, warm: bool, scaling: Scaling | None) -> tuple[Outcome, Scaling | None]:
    """The plans from a guess of the terms, and a scaling that the next sample's search may take over.

    A `warm` guess is the last plan, which the first step nearly always replaces, so its gaps are closed only roughly.
    """
    outcome, scaling, singular = _descend(search, guess, warm, scaling)
    if singular is None and not count_nonzero(outcome.status):
        routine = scaling.solver is CondensedStep and not count_nonzero(outcome.trials > 1)
        return outcome, scaling if routine else None
    doubtful = outcome.status == Status.OVERFLOW
    if singular is not None:
        # At rest on a singular point, as in an empty tank, the slopes say little about what an input can do.
        doubtful |= singular & search.horizon.xp.flags(outcome.merit > 0)
    if count_nonzero(doubtful):
        _restart(search, guess, outcome, doubtful)
    if count_nonzero(infeasible := outcome.status == Status.INFEASIBLE):
        _give_way(search, outcome, infeasible)
    return outcome, None


def _give_way(search: Search, outcome: Outcome, infeasible: ndarray) -> None:
    """Plan the `infeasible` members with soft limits, and from there with firm ones if these have come within reach."""
    part = search.take(infeasible)
    spare = search.max_iterations - int(outcome.trials[infeasible].max())
    tolerance = _YIELDING_TOLERANCE * search.tolerance
    softened = dataclasses.replace(part, horizon=part.horizon.softened(), tolerance=tolerance, max_iterations=spare)
    soft, _, _ = _descend(softened, outcome.terms[infeasible], False, None)
    part.max_iterations = spare - int(soft.trials.max())
    firm, _, _ = _descend(part, part.horizon.xp.copy(soft.terms), False, None)

    yielded = firm.status == Status.INFEASIBLE
    firm.terms[yielded], firm.status[yielded] = soft.terms[yielded], soft.status[yielded]
    outcome.terms[infeasible], outcome.merit[infeasible] = firm.terms, firm.merit
    outcome.status[infeasible] = firm.status
    outcome.trials[infeasible] += soft.trials + firm.trials
    outcome.yielded = infeasible.copy()
    outcome.yielded[infeasible] = yielded


def _descend(
    search: Search, guess: Array, warm: bool, scaling: Scaling | None, unstable: bool = False
) -> tuple[Outcome, Scaling, ndarray | None]:
    """Also the flags for the members whose model has no slope somewhere along the guess."""
    horizon = search.horizon
    horizon.confine(guess)
    linear = horizon.dynamics.linearize(horizon.windows(guess), search.members, search.curved)
    chain = chain_of(horizon, linear.jacobians)
    if scaling is None:
        scaling = survey(chain, unstable)
    problem = search.problem(guess, scaling)
    rough = warm and search.max_iterations > 0
    point = first_point(problem, guess, linear, chain, ROUGH if rough else EXACT)

    if not horizon.xp.every(horizon.xp.isfinite(linear.values)):
        # The guessed states lay where the model fails, so the first survey saw nothing.
        problem.scaling = scaling = survey(problem.chain(point), scaling.unstable)
    return iterate(problem, point, search.max_iterations, rough), scaling, linear.singular


def _restart(search: Search, guess: Array, outcome: Outcome, doubtful: ndarray) -> None:
    """Try other starts for the `doubtful` members until one converges, and keep the best in `outcome`."""
    xp = search.horizon.xp
    for start, steer in _other_starts(search.horizon, guess):
        found, _, _ = _descend(search.take(doubtful), start[doubtful], False, None, steer)
        places = doubtful.nonzero()[0]
        better = xp.flags(found.merit < outcome.merit[doubtful])
        for name in ("terms", "merit", "status", "trials"):
            getattr(outcome, name)[places[better]] = getattr(found, name)[better]
        doubtful[places[found.status == Status.CONVERGED]] = False
        if not count_nonzero(doubtful):
            return


def _other_starts(horizon: Horizon, guess: Array) -> Iterator[tuple[Array, bool]]:
    """Guesses in which the state stays as it is, and whether the inputs are to be steered so that it does."""
    xp, d = horizon.xp, horizon.dynamics
    stride = _RESTART_SHARE * d.free_inputs * horizon.objective.input_size[:, None]
    for direction in (1.0, 0.0, -1.0):
        start = xp.copy(guess)
        rows, present = horizon.rows(start), horizon.path(start)[:, d.past - 1 : d.past]
        rows[..., d.nu :] = present[..., d.nu :]
        rows[..., : d.nu] += direction * stride
        horizon.set_moves(start)
        yield start, not direction
