"""Checks along the path of a field's run, for what a survey at one state cannot show."""

import bisect
import functools
import math

import torch
from torch import Tensor

from torchznn.core.guards import is_differentiated
from torchznn.core.modes import to_numpy
from torchznn.core.ode.field import FieldFlow, FullTime, at_many
from torchznn.core.ode.flow import Settings, Step
from torchznn.core.switching import flipped, switches_in
from torchznn.core.tensors import irregular_like

# Output times are checked in batches of about this many numbers.
_BATCH = 2**18
# A step has missed something if the field departs from its slope by so many tolerances over the step.
_MISSED = 300
# A step in which a switch flips is halved so often. The field jumps if it then changes so many times as much
# across what is left as beside it.
_HALVINGS = 8
_JUMP = 20
# A step is read this share of its length inside its ends, which may be jumps in time.
_INSIDE = 1e-6


class PulseAudit:
    """Finds the output times at which the field is not what the steps took it to be.

    A pulse that acts only on some states, as pulse(t)·relu(y − 1) does, cannot be seen before the run.
    """

    def __init__(self, field: FullTime, flow: FieldFlow, t: Tensor, settings: Settings, batched: bool) -> None:
        self.field = field
        self.flow = flow
        self.t = t
        self.times: list[float] = t.tolist()
        self.settings = settings
        self.batched = batched
        self._missed: list[float] = []
        self._steps: list[tuple[Step, range]] = []
        self._numbers = 0

    def __call__(self, step: Step) -> None:
        # An output at either end has been evaluated already.
        margin = _INSIDE * (step.end - step.start)
        rows = range(
            bisect.bisect_right(self.times, step.start + margin), bisect.bisect_left(self.times, step.end - margin)
        )
        length = math.ceil(_BATCH / step.y.numel())
        for first in range(0, len(rows), length):
            self._steps.append((step, rows[first : first + length]))
            self._numbers += len(self._steps[-1][1]) * step.y.numel()
            if self._numbers >= _BATCH:
                self._check()

    def missed(self) -> list[float]:
        self._check()
        return self._missed

    @torch.no_grad()
    def _check(self) -> None:
        steps, self._steps, self._numbers = self._steps, [], 0
        # A run that has turned stiff has polynomials of two degrees.
        for terms in {len(step.coefficients) for step, _ in steps}:
            self._check_alike([(step, rows) for step, rows in steps if len(step.coefficients) == terms])

    def _check_alike(self, steps: list[tuple[Step, range]]) -> None:
        flow, settings, device = self.flow, self.settings, self.t.device
        owner = torch.tensor([index for index, (_, rows) in enumerate(steps) for _ in rows], device=device)
        t = self.t[[row for _, rows in steps for row in rows]]
        start, end = self.t.new_tensor([(step.start, step.end) for step, _ in steps])[owner].unbind(1)
        coefficients = torch.stack([torch.stack(list(step.coefficients)) for step, _ in steps], 1).detach()
        shape, real = (-1, *[1] * (coefficients.ndim - 2)), coefficients.real.dtype
        x, dt = ((t - start) / (end - start)).view(shape).to(real), (end - start).view(shape).to(real)
        y, change = coefficients[-1][owner], 0.0
        for coefficient in coefficients.flip(0)[1:]:
            y, change = y * x + coefficient[owner], change * x + y
        scale = settings.atol * (1.0 if flow.units is None else flow.units) + settings.rtol * flow.peak
        if not settings.atol_given:
            # An entry that has never left zero has no units yet, so any rate of it counts.
            scale = scale.where(flow.peak > 0, 0)
        rates = at_many(self.field.as_settled, t, y, self.batched)
        excess = (rates * dt - change).abs() / _MISSED - scale
        if flow.frozen is not None:
            excess[:, flow.frozen] = 0
        rows = (excess > 0).reshape(len(t), -1).any(1).nonzero()[:, 0]
        if len(rows):
            # A stiff field departs that far for an error of the state alone.
            nearby = at_many(self.field.as_settled, t[rows], y[rows] + scale * irregular_like(scale), self.batched)
            excess = excess[rows] - (nearby - rates[rows]).abs() * dt[rows]
            self._missed += to_numpy(t[rows][(excess > 0).reshape(len(rows), -1).any(1)]).tolist()


class SwitchAudit:
    """Finds the differentiated tensors whose crossing of a threshold makes the field jump."""

    def __init__(self, flow: FieldFlow) -> None:
        self.flow = flow
        self._path: list[tuple[float, Tensor]] = []

    def __call__(self, step: Step) -> None:
        if is_differentiated(step.y):
            margin = _INSIDE * (step.end - step.start)
            self._path += [(step.start + margin, step.coefficients[0]), (step.end - margin, step.y)]

    def follow(self, t: Tensor, states: Tensor) -> None:
        """Take the outputs as the path, under a method that does not tell its steps."""
        if not self._path and is_differentiated(states):
            points = list(zip(t.tolist(), states.unbind(), strict=True))
            self._path = [point for pair in zip(points, points[1:], strict=False) for point in pair]  # noqa: RUF007

    def _rate(self, time: float, y: Tensor) -> Tensor:
        return self.flow.rate(torch.full((), time, dtype=torch.float64, device=y.device), y)

    def has_kinks(self) -> bool:
        """Whether the field takes a kink, such as relu or clamp, on a differentiated tensor."""
        points = [*self._path[1 :: max(len(self._path) // 2, 1)], *self._path[-1:]]
        return any(switches_in(functools.partial(self._rate, *point), kinks=True) for point in points)

    def movers(self) -> list[Tensor]:
        """The operands of each switch that flips within a step in which the field jumps."""

        def look(point: tuple[float, Tensor]) -> list:
            return switches_in(functools.partial(self._rate, *point))

        path, movers = self._path, []
        if not any(look(point) for point in [*path[1 :: max(len(path) // 4, 1)], *path[-1:]]):
            return []
        for a, b in zip(path[::2], path[1::2], strict=True):
            # The start of a run need not be differentiated, so that step is looked at from a state that is.
            a = (a[0], a[1] + 0 * b[1]) if not is_differentiated(a[1]) else a
            if (operands := flipped(look(a), look(b))) and self._jumps(a, b):
                movers += operands
        return movers

    @torch.no_grad()
    def _jumps(self, a: tuple[float, Tensor], b: tuple[float, Tensor]) -> bool:
        def rate(x: float) -> Tensor:
            return self._rate(a[0] + min(max(x, 0), 1) * (b[0] - a[0]), a[1] + x * (b[1] - a[1])).detach()

        def distance(p: Tensor, q: Tensor) -> float:
            return float((p - q).abs().max())

        low, high, before, after = 0.0, 1.0, rate(0.0), rate(1.0)
        # Halving stops well short of the rounding of the state, whose steps would all look like jumps.
        rounding = 1e3 * torch.finfo(b[1].dtype).eps * b[1].abs()
        for _ in range(_HALVINGS):
            if not ((b[1] - a[1]).abs() * (high - low) > rounding).any():
                break
            between = rate(middle := (low + high) / 2)
            if distance(before, between) >= distance(between, after):
                high, after = middle, between
            else:
                low, before = middle, between
        beside = distance(rate(2 * low - high), before) + distance(rate(2 * high - low), after)
        return distance(before, after) > _JUMP * beside + 1e3 * torch.finfo(b[1].dtype).eps * float(after.abs().max())
