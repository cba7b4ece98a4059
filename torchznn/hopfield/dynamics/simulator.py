"""Running a network, and proving what it has reached."""

import bisect
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.hopfield.dynamics.update_order import Order, update_in_turn
from torchznn.hopfield.weights.exact import ALL
from torchznn.hopfield.weights.field_bounds import FieldBounds
from torchznn.hopfield.weights.timeline import Timeline

SWEEPS = 1000
BLIND_SWEEPS = 100
MAX_RECORDED = 2**28


class Stretch(NamedTuple):
    """Time steps in which no neuron is updated twice, and the states (n, B) after them. None is all neurons at once."""

    neurons: Tensor | None
    state: Tensor

    def unfold(self, before: Tensor) -> Tensor:
        """The states (steps, B, n) after each step."""
        if self.neurons is None:
            return self.state.T[None]
        steps = torch.arange(len(self.neurons), device=before.device)
        turn = steps.new_zeros(len(before)).index_put_((self.neurons.to(before.device),), steps)
        return torch.where((turn <= steps[:, None])[:, None], self.state.T, before.T)


def trajectory(start: Tensor, stretches: list[Stretch], dtype: torch.dtype) -> Tensor:
    """The states (steps + 1, B, n) from the start (n, B) on."""
    steps = sum(1 if stretch.neurons is None else len(stretch.neurons) for stretch in stretches)
    require_room((steps + 1) * start.numel())
    states = start.new_empty(steps + 1, *start.T.shape, dtype=dtype)
    states[0], before, done = start.T, start.to(torch.int8), 1
    for stretch in stretches:
        block = stretch.unfold(before)
        states[done : done + len(block)] = block
        before, done = stretch.state, done + len(block)
    return states


def require_room(entries: int) -> None:
    if entries > MAX_RECORDED:
        raise InputError(
            f"The record of this run would hold more than {MAX_RECORDED:,} numbers, which is the limit. "
            "Record fewer starts or fewer steps, or leave out the trajectory."
        )


class Simulation:
    """A batch of runs, with the states in the columns of `state`. Members that are proved fixed leave the batch.

    A step is sure if the bounds show that it would go the same way at every later time of its phase. Only sure
    steps count towards a fixed point or a cycle, which is found by Brent's method.
    """

    def __init__(self, timeline: Timeline, x: Tensor, order: Order, t0: int, record: bool = False) -> None:
        self.timeline, self.order, self.t0, self.t = timeline, order, t0, t0
        self.bounds: FieldBounds | None = timeline.bounds(t0)
        self.state = x.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        self.period = torch.zeros(len(x), dtype=torch.long, device=x.device)
        #: For each member, the time at which it took its present state.
        self.changed = torch.full_like(self.period, t0)
        self.stretches: list[Stretch] | None = [] if record else None
        #: The neurons of each sweep of a random order.
        self.sweeps: list[Tensor] = []
        self._proofs: list[tuple[Tensor, Tensor, int, int]] = []
        self._active = torch.arange(len(x), device=x.device)
        self._x, self._changed, self._doubt = self.state.clone(), self.changed.clone(), self.changed.clone()

    def budget(self) -> int:
        """The default limit of time steps."""
        bounds, length, n = self.bounds, self.order.length, self.timeline.neurons
        if bounds is None:
            return int(max(min(BLIND_SWEEPS * length, self.timeline.end + 1 - self.t0), 1))
        certain = bounds.frame is not None and n <= 16 and not self.order.random
        return max(bounds.start - self.t0, 0) + length * (4 * 2**n + 4 if certain else SWEEPS)

    def run(self, steps: int, exactly: bool) -> "Simulation":
        """Take `steps` time steps; fewer, unless `exactly`, once every member's period is known."""
        stop, length = self.t0 + steps, self.order.length
        anchor, anchored, window = self._x, self.t, 0
        with torch.autocast(self.state.device.type, enabled=False):
            for neurons in self.order.sweeps():
                if self.t >= stop:
                    break
                if self.t >= anchored + window:
                    if self.bounds is not None and self.bounds.frame is None and self.t > self.bounds.start:
                        self.bounds = self.timeline.bounds(self.t)
                    waiting = self.bounds is not None and self.t < self.bounds.start
                    anchor, anchored, window = self._x, self.t, 0 if waiting else max(2 * window, 2 * length)
                if self.order.random and neurons is not None:
                    self.sweeps.append(neurons)
                complete = stop - self.t >= length
                self._sweep(neurons, min(length, stop - self.t))
                if self.bounds is not None and complete and len(self._active):
                    anchor = self._conclude(self.bounds, anchor, anchored)
                    idle = not len(self._active) and self.stretches is None and not self.order.random
                    if self.period.all() and (idle or not exactly):
                        break
        self.t = stop if exactly else self.t
        self.state[:, self._active], self.changed[self._active] = self._x.float(), self._changed
        return self

    def least_periods(self) -> Tensor:
        """`period`, lowered where the state comes back before the order or the phase of the weights does."""
        if not self._proofs or (len(self.order.cuts) == 1 and all(phases == 1 for *_, phases in self._proofs)):
            return self.period
        period = self.period.clone()
        for members, states, t, _ in self._proofs:
            period[members] = least_periods(self.timeline, self.order, t, states.T, period[members])
        return period

    def _sweep(self, neurons: Tensor | None, length: int) -> None:
        begun = self.t
        while (done := self.t - begun) < length:
            end = min(self.order.cuts[bisect.bisect(self.order.cuts, done)], length)
            part = None if neurons is None else neurons[done:end]
            if len(self._active):
                part = self._advance(part)
            self.t += 1 if part is None else len(part)
            if self.stretches is not None:
                require_room((len(self.stretches) + 1) * self.state.numel())
                state = self.state.to(torch.int8)
                state[:, self._active] = self._x.to(torch.int8)
                self.stretches.append(Stretch(part, state))

    def _advance(self, neurons: Tensor | None) -> Tensor | None:
        """Update as many of `neurons` as see the same network, and return those."""
        t, x, bounds = self.t, self._x, self.bounds
        foreseen = bounds if bounds is not None and t >= bounds.start else None
        frame = foreseen and foreseen.frame
        if neurons is not None and frame is None:
            until = t + 1 if foreseen else min(self.timeline.until(t), bounds.start if bounds else math.inf)
            neurons = neurons[: int(min(until - t, len(neurons)))]
        if neurons is not None and len(neurons) > 1:
            new = update_in_turn(frame or self.timeline.frame(t), x, neurons)
            turn = new.new_zeros(len(x), 1)
            turn[neurons.to(x.device), 0] = torch.arange(1, len(neurons) + 1, dtype=new.dtype, device=x.device)
            last = (new - x).abs_().mul_(turn).amax(0).long() // 2
        else:
            rows = ALL if neurons is None else slice(int(neurons[0]), int(neurons[0]) + 1)
            signs = foreseen.signs(x, t, rows) if foreseen else self.timeline.frame(t, rows).signs(x)
            if foreseen and frame is None and not signs.all():
                self._doubt[(signs == 0).any(0)] = t + 1
                signs = torch.where(signs == 0, self.timeline.frame(t, rows).signs(x), signs)
            last = (signs - x[rows]).abs_().amax(0).long() // 2
            new = signs if neurons is None else x.slice_scatter(signs.to(x.dtype), 0, rows.start, rows.stop)
        if not foreseen:
            self._doubt.fill_(t + (1 if neurons is None else len(neurons)))
        self._x, self._changed = new, torch.where(last > 0, t + last, self._changed)
        return neurons

    def _conclude(self, bounds: FieldBounds, anchor: Tensor, anchored: int) -> Tensor:
        """Record the periods that are now proved, and return the anchors of the members that stay."""
        x, lag = self._x, self.t - anchored
        fixed = self.t - torch.maximum(self._changed, self._doubt) >= math.lcm(self.order.length, bounds.phases)
        if self.order.random:
            for phase in range(bounds.phases if bounds.frame is None else 0):
                fixed &= (bounds.signs(x, phase) == x).all(0)
        elif lag % bounds.phases == 0:
            back = ((x - anchor).abs_().amax(0) == 0) & (self._doubt <= anchored) & (self._changed > anchored)
            if (back := back & (self.period[self._active] == 0)).any():
                self.period[self._active[back]] = lag
                self._proofs.append((self._active[back], x[:, back], self.t, bounds.phases))
        if not fixed.any():
            return anchor
        gone, staying = self._active[fixed], (~fixed).nonzero()[:, 0]
        self.state[:, gone], self.changed[gone], self.period[gone] = x[:, fixed].float(), self._changed[fixed], 1
        self._active, self._changed, self._doubt = self._active[staying], self._changed[staying], self._doubt[staying]
        self._x = x.index_select(1, staying)
        return anchor.index_select(1, staying)


def least_periods(timeline: Timeline, order: Order, t: int, states: Tensor, periods: Tensor) -> Tensor:
    """The least periods of states (B, n) that begin a sweep at time t and are known to have these `periods`."""
    periods = periods.clone()
    for period in periods[periods > 1].unique().tolist():
        members = (periods == period).nonzero()[:, 0]
        for chunk in members.split(max(2**24 // (period * states.shape[1]), 1)):
            replay = Simulation(timeline, states[chunk], order, t, record=True).run(period - 1, exactly=True)
            cycle = trajectory(states[chunk].T, replay.stretches or [], torch.int8)
            for divisor in (d for d in range(period // 2, 1, -1) if period % d == 0):
                periods[chunk[(cycle == cycle.roll(divisor, 0)).all(2).all(0)]] = divisor
    return periods
