"""The recent past of a trajectory, and reading it at many times at once.

States are (T, copies, *batch, n): the state x alone, or x and the error z.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.delays.point_delay import Lookback
from torchznn.clifford.shapes import Layout, aligned
from torchznn.core.ode.collocation.basis import Basis
from torchznn.core.quadrature import like
from torchznn.core.signals.base import Signal

# The most numbers that are gathered at once.
_BLOCK = 2**22
# A delayed time that lies this share of a panel inside it is there by rounding.
_ROUNDING = 1e-12


class Span(NamedTuple):
    """The ends of a panel."""

    start: float
    stop: float

    @property
    def width(self) -> float:
        return self.stop - self.start


def mix(weights: Tensor, values: Tensor) -> Tensor:
    """Weights (T, S) on values (S, ...)."""
    return (weights @ values.flatten(1)).view(-1, *values.shape[1:])


def within(basis: Basis, values: Tensor, places: np.ndarray) -> Tensor:
    """A panel's polynomial at `places` from 0 to 1, given its `values` at the points."""
    return mix(basis.weights(torch.from_numpy(places)).to(values), values)


class Reading(NamedTuple):
    """Values at some times: what the past gives, plus `weights` on the nodes of the panel in hand if it is reached.

    The weights are (T, S), or (T, members, targets, sources, S) if the delays differ.
    """

    known: Tensor
    weights: Tensor | None = None

    def given(self, nodes: Tensor) -> Tensor:
        if self.weights is None:
            return self.known
        if self.weights.ndim == 2:
            return torch.addmm(self.known.flatten(1), self.weights, nodes.flatten(1)).view(self.known.shape)
        sources = self.weights.shape[3]
        nodes = nodes.reshape(*nodes.shape[:2], -1, sources, nodes.shape[-1] // sources)
        return self.known + torch.einsum("tbijs,scbjd->tcbijd", self.weights, nodes).reshape(self.known.shape)


class Start:
    """The states up to the time `t0`, from the drive's history and perhaps the response's."""

    def __init__(
        self, signals: Sequence[Signal], layout: Layout, batch: tuple[int, ...], t0: float, like: Tensor
    ) -> None:
        self.signals, self.layout, self.batch, self.t0, self.like = signals, layout, batch, t0, like
        self.constant = all(signal.constant for signal in signals)
        self.max_step = min(signal.max_step for signal in signals)
        #: Where the histories jump, where they jump or hold a pulse, and where they bend, once they are surveyed.
        self.jumps = self.marks = self.knots = np.empty(0)
        #: How far back a history that varies is read.
        self.earliest = t0
        self.state = self._evaluate(np.array([t0]))

    def __call__(self, times: np.ndarray) -> Tensor:
        return self.state.expand(len(times), *self.state.shape[1:]) if self.constant else self._evaluate(times)

    def slopes(self, times: np.ndarray) -> Tensor:
        return self._evaluate(times, slopes=True)

    def _evaluate(self, times: np.ndarray, slopes: bool = False) -> Tensor:
        parts = []
        for signal in self.signals:
            # The first sample of a sampled history stands for all that came before it.
            t = torch.from_numpy(times.clip(signal.span[0])).to(signal.device)
            values = signal.jet(t)[1] if slopes else signal.values(t)
            signal.require_finite(t, values)
            values = self.layout.full(signal.name, values.to(self.like), leading=1).flatten(-2)
            parts.append(aligned(values, len(self.batch)).expand(len(t), 1, *self.batch, -1))
        return torch.cat([parts[0], *(part - parts[0] for part in parts[1:])], 1)


class History:
    """The last `length` units of time, as records: panels by their values at the points of `basis`, and points."""

    def __init__(self, start: Start, length: float, basis: Basis) -> None:
        self.start, self.length, self.basis = start, length, basis
        self._starts: list[float] = []
        self._widths: list[float] = []
        self._records: list[Tensor] = []
        self.add(Span(start.t0, start.t0), start.state)

    def add(self, span: Span, values: Tensor) -> None:
        """Record a panel, or a point as a span without width."""
        self._starts.append(span.start)
        self._widths.append(span.width or math.inf)
        self._records.append(values)
        old = bisect.bisect_right(self._starts, min(span.stop - self.length, span.start)) - 2
        if old > 0:
            del self._starts[:old], self._widths[:old], self._records[:old]

    def point(self, time: float) -> Tensor:
        """The state (1, ...) at one time of the scale."""
        if time < self.start.t0:
            return self.start(np.array([time]))
        record = self._records[max(bisect.bisect_right(self._starts, time) - 1, 0)]
        return record if len(record) == 1 else self.read(Lookback(np.array([time]))).known

    def read(self, lookback: Lookback, trial: Span | None = None) -> Reading:
        """The states at delayed times, which may reach into the panel on `trial`.

        Delays that differ between targets give (T, copies, *batch, N, n): the state as each neuron sees it.
        """
        times, shift = lookback
        starts, widths = self._starts, self._widths
        if trial is not None:
            starts, widths = [*starts, trial.start + _ROUNDING * trial.width], [*widths, trial.width]
        origins = np.array(starts)
        # The number of each time's record; −1 stands for the start.
        index = np.where(times < self.start.t0, -1, (origins.searchsorted(times, "right") - 1).clip(0))
        if trial is not None:
            origins[-1] = trial.start
        width = np.array(widths)[index]
        weights = self.basis.weights(torch.from_numpy(((times - origins[index]) / width).clip(0, 1)))
        if shift is not None:
            slopes = weights @ self.basis.differentiation / torch.from_numpy(width)[..., None]
            weights = weights.to(shift) + shift[..., None] * slopes.to(shift)
        weights = weights.to(self.start.state)
        inside = index == len(self._records)
        own = weights * like(inside, weights)[..., None] if inside.any() else None
        if times.ndim == 1:
            return Reading(self._read_shared(lookback, index, weights), own)
        return Reading(self._read_each(lookback, index, weights), None if own is None else self._by_member(own))

    def _read_shared(self, lookback: Lookback, index: np.ndarray, weights: Tensor) -> Tensor:
        """One product for each run of times in the same record."""
        (times, shift), state = lookback, self.start.state
        edges = [0, *(np.flatnonzero(index[1:] != index[:-1]) + 1).tolist(), len(index)]
        blocks = []
        for first, last in itertools.pairwise(edges):
            number, shape = index[first], (last - first, *state.shape[1:])
            if number < 0:
                block = self.start(times[first:last])
                if shift is not None and not self.start.constant:
                    moved = shift[first:last].to(state).view(-1, *[1] * (state.ndim - 1))
                    block = block + moved * self.start.slopes(times[first:last])
            elif number == len(self._records):
                block = state.new_zeros(shape)
            else:
                record = self._records[number]
                block = record.expand(shape) if len(record) == 1 else mix(weights[first:last], record)
            blocks.append(block)
        return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

    def _by_member(self, values: Tensor) -> Tensor:
        """(T, *some batch, targets, sources, S) as (T, members or 1, targets, sources, S)."""
        values = aligned(values, len(self.start.batch), own_dims=3)[:, 0]
        if math.prod(values.shape[1:-3]) > 1:
            values = values.expand(len(values), *self.start.batch, *values.shape[-3:])
        return values.reshape(len(values), -1, *values.shape[-3:])

    def _read_each(self, lookback: Lookback, index: np.ndarray, weights: Tensor) -> Tensor:
        """Each connection gathers the rows of its own source from its own record."""
        (times, shift), state = lookback, self.start.state
        recorded = (index >= 0) & (index < len(self._records))
        total: Tensor | int = 0
        if recorded.any():
            numbers, slots = np.unique(np.where(recorded, index, index[recorded].flat[0]), return_inverse=True)
            records = [self._records[number] for number in numbers]
            rows = max(map(len, records))
            stack = torch.stack([r if len(r) == rows else r.expand(rows, *r.shape[1:]) for r in records])
            total = self._gather(stack, slots, weights[..., :rows] * like(recorded, state)[..., None])
        if (early := index < 0).any() or not recorded.any():
            shares = like(early, state)[..., None]
            wanted = np.where(early & (not self.start.constant), times, self.start.t0)
            distinct, slots = np.unique(wanted, return_inverse=True)
            stack = self.start(distinct)[:, None]
            if shift is not None and not self.start.constant:
                stack = torch.cat([stack, self.start.slopes(distinct)[:, None]], 1)
                shares = torch.cat([shares, shares * shift.to(state)[..., None]], -1)
            total = total + self._gather(stack, slots, shares)
        targets = times.shape[-2:-1] if times.shape[-2] > 1 else ()
        return torch.as_tensor(total).reshape(len(times), *state.shape[1:-1], *targets, -1)

    def _gather(self, stack: Tensor, slots: np.ndarray, weights: Tensor) -> Tensor:
        """Σ weights·stack[slot] over the rows of records (R, S, ...), as (T, copies, members, targets, N, dim)."""
        stack = stack.reshape(*stack.shape[:3], -1, *self.start.layout.number)
        members, sources = (torch.arange(size, device=stack.device) for size in stack.shape[3:5])
        places = self._by_member(torch.from_numpy(slots).to(stack.device).view(*weights.shape[:-1], 1))[..., 0]
        rows = math.ceil(_BLOCK / (stack[0].numel() * places.shape[2]))
        blocks = []
        for place, weight in zip(places.split(rows), self._by_member(weights).split(rows), strict=True):
            picked = stack[place, :, :, members[:, None, None], sources]
            blocks.append((picked * weight[..., None, None]).sum(-3).movedim(-2, 1))
        return torch.cat(blocks)
