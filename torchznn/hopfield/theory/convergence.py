"""Does every start reach a fixed point? The conditions and their proofs are in docs/hopfield-convergence.md."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchznn.core.results.base import Result
from torchznn.core.results.certificate import Certificate
from torchznn.hopfield.dynamics.attractors import Attractors, enumerate_attractors, rule_of
from torchznn.hopfield.dynamics.simulator import Simulation, least_periods, trajectory
from torchznn.hopfield.dynamics.update_order import Order
from torchznn.hopfield.states import decode, encode, every_state
from torchznn.hopfield.theory.matrix_classes import (
    dominant,
    others,
    strongly_nonnegative,
    symmetric,
    weakly_nonnegative,
)
from torchznn.hopfield.weights.exact import ROOM, ExactWeights, Rounded, common_unit
from torchznn.hopfield.weights.field_bounds import FieldBounds
from torchznn.hopfield.weights.timeline import Timeline

#: The most neurons whose states are all followed: when the network is constant in the end, and when it is not.
MAX_STEADY, MAX_MOVING = 20, 16
#: How far beyond t0 the conditions are tried.
HORIZONS = (0, 8, 64, 512, 4096, 2**20, 2**40)
MAX_TRANSIENT = 20_000
MAX_CYCLE_ENTRIES = 2**22
SEARCH_STARTS, SEARCH_SWEEPS = 32, 128


@dataclass(repr=False, eq=False)
class Cycle(Result, kind="hopfield.cycle"):
    """A start that never comes to rest: `net.run(start, mode, t0, order=order, steps=time - t0)` ends in `cycle[0]`.

    Attributes:
        start: x(t0), (n,).
        cycle: x(time), x(time + 1), ..., (period, n); only its beginning if it has more than 2²² entries.
        period: in time steps.
        time: a time at which the run is on the cycle and a sweep begins.
        t0: the starting time.
        mode: "serial" or "parallel".
        order: the neurons of a serial sweep.

    >>> witness = tz.DiscreteHopfield([[-1]]).certify().witness
    >>> witness.start.tolist(), witness.cycle.tolist()
    ([-1.0], [[-1.0], [1.0]])
    """

    start: Tensor
    cycle: Tensor
    period: int
    time: int
    t0: int
    mode: str
    order: Tensor | None


def _condition(matrix: Tensor, parallel: bool, parts: tuple[Tensor, Tensor] | None = None) -> str | None:
    """The sufficient condition that a constant matrix meets. `parts` are U and O on its scale."""
    if not parallel and weakly_nonnegative(matrix):
        return "weakly nonnegative definite"
    if parallel and strongly_nonnegative(matrix, MAX_MOVING):
        return "strongly nonnegative definite"
    # The parallel conditions hold for any set of neurons that flip together, and so for a single one.
    for dim, name in ((1, "row"), (0, "column")):
        if dominant(matrix, dim, 1.0):
            return f"{name} dominant with factor 1"
    if parts is not None:
        # U and O get the least diagonals that make them dominant; whatever is left helps W.
        columns, rows = (part.clone().fill_diagonal_(0) for part in parts)
        rest = matrix - columns - rows - torch.diag(others(columns, 0) + others(rows, 1))
        if strongly_nonnegative(rest):
            return "the sum of a strongly nonnegative definite, a column-dominant and a row-dominant matrix"
    return None


def _steady_condition(exact_weights: ExactWeights, parallel: bool, split: list[Rounded] | None) -> str | None:
    matrix, parts = exact_weights.matrix(), None
    if split is not None and (total := float((split[0].value + split[1].value + split[2].value).abs().max())):
        # Any U and O are sound, since W is taken as the rest; they are only brought onto a common grid here.
        scale = (
            float(exact_weights.weights.value.abs().max())
            / total
            / (float(exact_weights.unit[0]) if exact_weights.exact else 1)
        )
        stack = torch.cat([matrix, scale * split[1].value, scale * split[2].value])
        if exact_weights.exact:
            unit = common_unit(Rounded.of(stack, max(exact_weights.weights.eps, split[1].eps, split[2].eps)))
            finer = max(round(1 / unit), 1) if unit else 2 ** math.floor(math.log2(ROOM / float(stack.abs().sum())))
            stack = (stack * max(finer, 1)).round()
        matrix, columns, rows = stack.chunk(3)
        parts = columns, rows
    return _condition(matrix, parallel, parts)


class _Question:
    def __init__(self, timeline: Timeline, order: Order, t0: int, dtype: torch.dtype) -> None:
        self.timeline, self.order, self.t0, self.dtype = timeline, order, t0, dtype
        self.n, self.device = timeline.neurons, timeline.device

    def later_bounds(self) -> list[FieldBounds]:
        """Ever later bounds, up to the first that is constant."""
        found: list[FieldBounds] = []
        for horizon in HORIZONS:
            if (bounds := self.timeline.bounds(self.t0 + horizon)) is None or bounds in found:
                continue
            found.append(bounds)
            if bounds.frame is not None:
                break
        return found

    def since(self, bounds: FieldBounds) -> str:
        return f"From t = {max(bounds.start, self.t0)} on{', as declared' * bounds.declared},"

    def by_condition(self, bounds: FieldBounds, split: list[Rounded] | None) -> Certificate | None:
        orders = "" if self.order.parallel else " in any order"
        if bounds.exact_weights is not None:
            if condition := _steady_condition(bounds.exact_weights, self.order.parallel, split):
                what = f"{self.since(bounds)} the network acts as a constant one whose weight matrix"
                what = "The weight matrix" if self.timeline.constant else what
                return Certificate("certified", f"{what} is {condition}, so every start converges{orders}.")
        elif (reduced := bounds.reduced()) is not None:
            condition = _condition(ExactWeights(Rounded.of(reduced)).matrix(), self.order.parallel)
            if condition:
                return Certificate(
                    "certified",
                    f"{self.since(bounds)} the scaled fields stay within ε of those of constant weights W, and "
                    f"W − diag(ε) is {condition}, so every start converges{orders}.",
                )
        return None

    def complete_map(self, bounds: FieldBounds) -> tuple[Attractors, int] | None:
        """The attractors from the returned time on, if every sign is known from then."""
        if self.order.random or self.n > (MAX_MOVING if bounds.frame is None else MAX_STEADY):
            return None
        steps = math.lcm(self.order.length, bounds.phases)
        begin = self.t0 + -(-max(bounds.start - self.t0, 0) // steps) * steps
        updates: list[Any] = [None] if self.order.neurons is None else self.order.neurons.tolist()
        updates *= steps // len(updates)
        if bounds.frame is not None:
            return enumerate_attractors(rule_of(bounds.frame), self.n, updates, self.device), begin
        states = every_state(self.n, self.device, torch.float32).T
        signs = [bounds.signs(states, begin + phase) for phase in range(bounds.phases)]
        if not all(table.all() for table in signs):
            return None
        found = enumerate_attractors(lambda i, step: signs[step % len(signs)][i] > 0, self.n, updates, self.device)
        return found, begin

    def by_exhaustion(self, bounds: FieldBounds) -> Certificate | None:
        if (complete := self.complete_map(bounds)) is None:
            return None
        found, begin = complete
        scope = "" if self.order.parallel else " This holds for this update order only."
        if (found.periods == 1).all():
            when = "By exhaustive search," if self.timeline.constant else f"{self.since(bounds)} by exhaustive search,"
            return Certificate("certified", f"{when} all {2**self.n:,} states reach a fixed point.{scope}")
        if begin - self.t0 > MAX_TRANSIENT:
            return None
        starts, reached = self.reachable(begin, math.lcm(self.order.length, bounds.phases))
        periods = found.periods[found.labels[reached]]
        if (periods == 1).all():
            return Certificate(
                "certified",
                f"{self.since(bounds)} the network has cycles, but by exhaustive search no start at t = {self.t0} "
                f"reaches one.{scope}",
            )
        pick = int(periods.masked_fill(periods == 1, 2**62).argmin())
        if begin == self.t0:
            start = decode(found.codes[found.labels[pick]], self.n)
            return self.refutation(start, start, begin, int(periods[pick]), bounds)
        code, steps = int(reached[pick]), math.lcm(self.order.length, bounds.phases)
        while code != int(found.codes[found.labels[code]]):
            code, begin = int(found.successors[code]), begin + steps
        entry = decode(reached.new_tensor(code), self.n)
        return self.refutation(decode(starts[pick], self.n), entry, begin, int(periods[pick]), bounds)

    def reachable(self, time: int, steps: int) -> tuple[Tensor, Tensor]:
        """The numbers of the states that some start has reached at `time`, each after that of one such start."""
        starts = reached = torch.arange(2**self.n, device=self.device)
        t = self.t0
        while t < time:
            span = min(max(t - self.t0, steps), time - t)
            runs = (
                Simulation(self.timeline, decode(chunk, self.n, torch.float32), self.order, t).run(span, exactly=True)
                for chunk in reached.split(2**16)
            )
            reached, where = torch.cat([encode(run.state.T) for run in runs]).unique(return_inverse=True)
            starts, t = (
                torch.empty_like(reached).scatter_reduce_(0, where, starts, "amin", include_self=False),
                t + span,
            )
        return starts, reached

    def by_search(self, bounds: FieldBounds) -> Certificate | None:
        if self.order.random or bounds.start - self.t0 > MAX_TRANSIENT:
            return None
        generator = torch.Generator().manual_seed(0)
        starts = (torch.randint(2, (SEARCH_STARTS, self.n), generator=generator, device="cpu") * 2 - 1).to(self.device)
        steps = max(bounds.start - self.t0, 0) + SEARCH_SWEEPS * self.order.length
        steps -= steps % self.order.length
        run = Simulation(self.timeline, starts, self.order, self.t0).run(steps, exactly=False)
        if not (run.period > 1).any():
            return None
        pick = int(run.period.masked_fill(run.period <= 1, 2**62).argmin())
        return self.refutation(starts[pick], run.state[:, pick], run.t, int(run.period[pick]), bounds)

    def refutation(
        self, start: Tensor, entry: Tensor, time: int, period: int, bounds: FieldBounds
    ) -> Certificate | None:
        """The verdict, if a plain run from `start` confirms that it is in `entry` at `time` and comes back to it."""
        replay = Simulation(self.timeline, start[None], self.order, self.t0).run(time - self.t0, exactly=True)
        if not torch.equal(replay.state[:, 0], entry.float()):
            return None
        steps = min(period, max(MAX_CYCLE_ENTRIES // self.n, 1))
        lap = Simulation(self.timeline, entry[None], self.order, time, record=True).run(steps, exactly=True)
        cycle = trajectory(entry[:, None], lap.stretches or [], self.dtype)[:, 0]
        if steps == period:
            if not torch.equal(cycle[0], cycle[-1]) or (cycle == cycle[0]).all():
                return None
            period = int(least_periods(self.timeline, self.order, time, entry[None], lap.period * 0 + period))
        witness = Cycle(
            start.to(self.dtype), cycle[:-1][:period], period, time, self.t0, self.order.mode, self.order.neurons
        )
        basis = " This rests on what was declared." * bounds.declared
        return Certificate(
            "refuted", f"The start in the witness enters a cycle of {period} time steps.{basis}", witness
        )

    def open_because(self, bounds: FieldBounds) -> str:
        limit = MAX_MOVING if bounds.frame is None else MAX_STEADY
        if self.order.random:
            return "No sufficient condition holds, and exhaustive search needs a definite order; give one."
        if self.n <= limit and bounds.frame is not None:
            return (
                f"{self.since(bounds)} the network has cycles, and it is open whether a start reaches one. "
                f"A t0 within {MAX_TRANSIENT:,} steps of that time would decide it."
            )
        if self.n <= limit:
            return (
                "No sufficient condition holds, a search found no cycle, and some field's sign keeps changing or "
                "cannot be bounded. A tail=Tail(...) with a small enough margin would decide it."
            )
        note = ""
        if self.order.parallel and bounds.exact_weights is not None and symmetric(bounds.exact_weights.matrix()):
            note = " The weights are symmetric, so every period is 1 or 2."
        return (
            f"No sufficient condition holds, {SEARCH_STARTS} random starts showed no cycle, and exhaustive search "
            f"stops at {limit} neurons. A split=(W, U, O) that meets the condition, or a start that cycles, "
            f"would decide it.{note}"
        )


def certify(timeline: Timeline, order: Order, t0: int, split: list[Rounded] | None, dtype: torch.dtype) -> Certificate:
    question = _Question(timeline, order, t0, dtype)
    if not (later_bounds := question.later_bounds()):
        return Certificate(
            "unknown",
            "Samples of a function say nothing about all later times. Formulas, tz.Increments, "
            "tz.Scaled(scale, W, positive_from=...) or a tail=tz.hopfield.Tail(...) would let it be decided.",
        )
    # The early weights take no part in a condition, but they must exist.
    t: float = t0
    while t < min(later_bounds[0].start, t0 + 64) or (t < t0 + 64 and later_bounds[0].frame is None):
        timeline.weights.at(int(t)), timeline.thresholds.at(int(t))
        t = timeline.until(int(t))
    for method in (functools.partial(question.by_condition, split=split), question.by_exhaustion):
        for bounds in later_bounds:
            if (verdict := method(bounds)) is not None:
                for part in (timeline.weights, timeline.thresholds):
                    part.require_defined(t0, bounds.start)
                return verdict
    verdict = question.by_search(later_bounds[0])
    return Certificate("unknown", question.open_because(later_bounds[-1])) if verdict is None else verdict
