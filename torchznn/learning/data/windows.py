"""All the gap-free pieces of a data set end to end, and the windows that training cuts from them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.tensors import as_tensor, placement
from torchznn.learning.data.recording import Recording

# Steps that were measured from time stamps differ a little from file to file.
_DT_TOLERANCE = 0.01
_POOL = 16
_STRETCHES = 4
_LONGEST_HOLE = 50
# Beside a row without outputs, a step that differs from dt by this share is a gap in time.
_TIME_GAP = 0.25


class Shape(Protocol):
    """What a window must know of a model: its channels, its time step, and how far it looks back."""

    outputs: int
    inputs: int
    dt: float
    output_lags: int
    input_lags: int
    feedthrough: bool


class Batch(NamedTuple):
    """B windows: what a rollout starts from, its inputs, and the measured outputs with 1 where they exist."""

    past: Tensor
    u: Tensor
    y: Tensor
    mask: Tensor


@dataclass
class Windows:
    """Rows y (N, ny), u (N, nu) and t (N,), of which each piece takes `lengths` in turn.

    The inputs of a piece are all known. So are its outputs, unless it was made with `holes`, which are NaN.
    """

    y: Tensor
    u: Tensor
    t: Tensor
    lengths: Tensor
    dt: float | None
    output_names: list[str]
    input_names: list[str]

    @staticmethod
    def of(data: Any, name: str = "data", holes: bool = False) -> "Windows":
        """From a recording, a list of them, or the pair (y, u) of records (T, *batch, n) of equal length."""
        if isinstance(data, Windows):
            return data if holes else data.complete()
        recordings = list(data) if isinstance(data, list | tuple) else [data]
        if recordings and all(isinstance(item, Recording) for item in recordings):
            return Windows.of(_from_recordings(recordings, name), name, holes)
        if isinstance(data, tuple) and len(data) == 2 and not any(isinstance(item, Recording) for item in data):
            return _from_pair(*data, name)
        raise InputError(f"{name} must be a tz.Recording, a list of them, or a pair (y, u); got {data!r:.80}.")

    def to(self, dtype: torch.dtype, device: torch.device) -> "Windows":
        y, u = self.y.to(device, dtype), self.u.to(device, dtype)
        return Windows(y, u, self.t.to(device), self.lengths.to(device), self.dt, self.output_names, self.input_names)

    def pieces(self, firsts: Tensor, lengths: Tensor) -> "Windows":
        """These stretches of rows, each as a piece."""
        offsets = (firsts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
        rows = offsets + torch.arange(len(offsets), device=offsets.device)
        return dataclasses.replace(self, y=self.y[rows], u=self.u[rows], t=self.t[rows], lengths=lengths)

    def complete(self) -> "Windows":
        """The rows with all their outputs, in pieces that end at each hole."""
        known = self.y.isfinite().all(1)
        return self if known.all() else self.pieces(*stretches(known, self.lengths))

    def without_long_holes(self) -> "Windows":
        """In pieces that begin and end with a complete row, and end at each hole that a run should not cross."""
        known = self.y.isfinite().all(1)
        if known.all():
            return self
        firsts, lengths = stretches(known, self.lengths)
        piece = torch.searchsorted(self.lengths.cumsum(0), firsts, right=True)
        ends = firsts + lengths
        apart = (firsts[1:] - ends[:-1] > _LONGEST_HOLE) | (piece[1:] != piece[:-1])
        firsts, ends = torch.cat([firsts[:1], firsts[1:][apart]]), torch.cat([ends[:-1][apart], ends[-1:]])
        return self.pieces(firsts, ends - firsts)

    def lasting(self, rows: int) -> "Windows":
        """The pieces of at least that many rows."""
        kept = self.lengths >= rows
        return self if kept.all() else self.pieces(self.firsts[kept], self.lengths[kept])

    def excerpt(self, rows: int) -> "Windows":
        """About that many rows, in long stretches from all over the data."""
        if len(self.y) <= rows:
            return self
        length = min(self.typical_length(0), rows // _STRETCHES)
        starts = self.starts(0, length, rows)
        firsts = starts[:, 0].unique()
        ends = self.lengths.cumsum(0)[torch.searchsorted(self.lengths.cumsum(0), firsts, right=True)]
        # Stretches that overlapped would put held-out rows among the others.
        ends = torch.minimum(ends, torch.cat([firsts[1:], ends[-1:]])).minimum(firsts + length)
        long = 2 * (ends - firsts) >= length
        return self.pieces(firsts[long], (ends - firsts)[long])

    def output_spread(self) -> Tensor:
        """The deviation of each output, or 1 where it has none."""
        spread = self.complete().y.std(0)
        return torch.where(spread > 0, spread, 1.0)

    @property
    def firsts(self) -> Tensor:
        """The first row of each piece."""
        return self.lengths.cumsum(0) - self.lengths

    def require_fit(self, model: Shape, name: str = "data") -> None:
        """Raise unless the channels and the time step are the model's."""
        if (self.y.shape[1], self.u.shape[1]) != (model.outputs, model.inputs):
            raise InputError(
                f"The model has {model.outputs} outputs and {model.inputs} inputs, and the {name} has "
                f"{self.y.shape[1]} and {self.u.shape[1]}."
            )
        if self.dt is not None and abs(self.dt / model.dt - 1) > _DT_TOLERANCE:
            raise InputError(
                f"The model has dt = {model.dt:g} and the {name} has dt = {self.dt:g}. Make them equal; "
                "Recording.read resamples when it is given both time and dt."
            )

    def usable(self, history: int) -> Tensor:
        """For each piece, the rows that a model with this history can predict."""
        return (self.lengths - history).clamp_min(0)

    def places(self, rows: Tensor) -> Tensor:
        """The number of each of these rows within its piece."""
        firsts = self.firsts
        return rows - firsts[torch.searchsorted(firsts, rows.contiguous(), right=True) - 1]

    def past(self, rows: int) -> Tensor:
        """Whether each row has at least that many before it in its piece."""
        firsts = self.firsts
        late = torch.ones(len(self.y), dtype=torch.bool, device=firsts.device)
        for row in range(rows):
            late[firsts[self.lengths > row] + row] = False
        return late

    def typical_length(self, history: int) -> int:
        """The usable length that the pieces of half the usable rows reach."""
        lengths = self.usable(history).sort().values
        return int(lengths[torch.searchsorted(lengths.cumsum(0), lengths.sum() / 2)])

    def starts(self, history: int, length: int, rows: int, generator: torch.Generator | None = None) -> Tensor:
        """(B, 2): the first row and the piece's end for windows of `length` that hold about `rows` rows in all.

        They cover the data evenly, each at a random place within its share if there is a generator.
        """
        usable, ends = self.usable(history), self.lengths.cumsum(0)
        total = int(usable.sum())
        number = min(-(-rows // length), total)
        shares = torch.arange(number, dtype=torch.float64, device="cpu")
        shares += (
            0.5 if generator is None else torch.rand(number, generator=generator, dtype=shares.dtype, device="cpu")
        )
        middles = (shares * (total / number)).long().clamp_max(total - 1).to(ends.device)
        reach = usable.cumsum(0)
        piece = torch.searchsorted(reach, middles, right=True)
        end = ends[piece]
        first = torch.minimum(end - (reach[piece] - middles) - length // 2, end - length)
        return torch.stack([torch.maximum(first, end - usable[piece]), end], 1)

    def starts_with_peaks(self, history: int, length: int, rows: int, generator: torch.Generator) -> Tensor:
        """As `starts`, with a quarter of the windows where the outputs are largest.

        An even draw from a long record misses its few peaks, which decide how well a model extrapolates.
        """
        pool = self.starts(history, length, min(_POOL * rows, int(self.usable(history).sum())), generator)
        (spread, center), batch = torch.std_mean(self.y, 0), self.cut(pool, length, 1, 1, False)
        sizes = ((torch.cat([batch.past, batch.y], 1) - center) / spread).abs()
        # A peak lasts two samples, which a glitch does not.
        heights = torch.minimum(sizes[:, 1:], sizes[:, :-1]).amax((1, 2))
        peaks = pool[heights.topk(rows // (4 * length)).indices]
        return torch.cat([self.starts(history, length, rows - len(peaks) * length, generator), peaks])

    def cut(self, starts: Tensor, length: int, lags: int, input_rows: int, feedthrough: bool) -> Batch:
        """The windows at `starts`. One that outlasts its piece repeats the last row, masked out."""
        first, end = starts[:, :1], starts[:, 1:]

        def rows(values: Tensor, start: int, stop: int) -> Tensor:
            return values[torch.minimum(first + torch.arange(start, stop, device=first.device), end - 1).clamp_min(0)]

        y, u = rows(self.y, -lags, length), rows(self.u, feedthrough - input_rows, feedthrough + length - 1)
        mask = first + torch.arange(length, device=first.device) < end
        return Batch(y[:, :lags], u, y[:, lags:], mask[..., None].to(y.dtype))

    def batch(self, model: Shape, starts: Tensor, length: int) -> Batch:
        return self.cut(starts, length, model.output_lags, model.input_lags, model.feedthrough)


def stretches(good: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The first row and the length of each run of `good` rows, within pieces of these lengths."""
    joined = torch.cat([good.new_zeros(1), good[1:] & good[:-1], good.new_zeros(1)])
    joined[lengths.cumsum(0)] = False
    firsts = (good & ~joined[:-1]).nonzero().flatten()
    return firsts, (good & ~joined[1:]).nonzero().flatten() + 1 - firsts


def _from_recording(recording: Recording) -> Windows:
    y, t = recording.y.detach(), recording.t
    u = y[:, :0] if recording.u is None else recording.u.detach()
    lengths = torch.tensor([len(y)], device=y.device)
    whole = Windows(y, u, t, lengths, recording.dt, recording.output_names, recording.input_names)
    driven, measured = u.isfinite().all(1), y.isfinite().all(1)
    if driven.all() and measured.all():
        return whole
    uneven = (t.diff() / recording.dt - 1).abs() > _TIME_GAP
    ends = (uneven & ~(measured[:-1] & measured[1:])).nonzero().flatten() + 1
    edges = torch.cat([lengths.new_zeros(1), ends, lengths])
    if recording.u is None:
        # The row that marks a gap in time is no sample to forecast.
        driven[ends - 1] = measured[ends - 1]
    return whole.pieces(*stretches(driven, edges.diff()))


def _from_recordings(recordings: list[Recording], name: str) -> Windows:
    first = recordings[0]
    for i, other in enumerate(recordings):
        sizes = [(len(item.output_names), len(item.input_names)) for item in (first, other)]
        if sizes[0] != sizes[1] or abs(other.dt / first.dt - 1) > _DT_TOLERANCE:
            raise InputError(
                f"All recordings of the {name} need the same channels and the same dt; "
                f"number 0 is {first!r} and number {i} is {other!r}."
            )
        names = [item.output_names + item.input_names for item in (first, other)]
        if names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
            raise InputError(f"Recording {i} has its channels in the order {names[1]}, and recording 0 in {names[0]}.")
    parts = [_from_recording(recording) for recording in recordings]
    if not any(part.y.isfinite().all(1).any() for part in parts):
        raise InputError(f"Every row of the {name} has a missing value.")
    if len(parts) == 1:
        return parts[0]
    y, u, t, lengths = (torch.cat([getattr(part, field) for part in parts]) for field in ("y", "u", "t", "lengths"))
    return Windows(y, u, t, lengths, first.dt, first.output_names, first.input_names)


def _from_pair(y: Any, u: Any, name: str) -> Windows:
    where = placement(y, u)
    y = as_tensor(y, f"y of the {name}", *where, real=True).detach()
    u = y[..., :0] if u is None else as_tensor(u, f"u of the {name}", *where, real=True).detach()
    if y.ndim < 2 or not y.numel() or y.shape[:-1] != u.shape[:-1]:
        raise InputError(
            f"The {name} (y, u) must have shapes (T, *batch, ny) and (T, *batch, nu); "
            f"got {tuple(y.shape)} and {tuple(u.shape)}."
        )
    length, number = len(y), y.shape[1:-1].numel()
    y, u = (x.movedim(0, -2).flatten(0, -2) for x in (y, u))
    t, lengths = torch.arange(len(y), device=y.device).double(), torch.full((number,), length, device=y.device)
    names = [[f"{letter}[{i}]" for i in range(x.shape[1])] for letter, x in (("y", y), ("u", u))]
    return Windows(y, u, t, lengths, None, *names)
