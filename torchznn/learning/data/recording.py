"""Measured inputs and outputs at a fixed time step."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.io.dialect import Dialect
from torchznn.core.io.files import PathLike
from torchznn.core.io.table import read_table
from torchznn.core.results.base import Result, to_numpy
from torchznn.core.results.plotting import MAX_LINES, panels, plain
from torchznn.core.tensors import as_tensor, placement, positive
from torchznn.learning.data.reading import Keys, RowRange, read_fields
from torchznn.learning.data.resampling import runs

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def _channels(value: Any, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = as_tensor(value, name, dtype, device, finite=False, real=True)
    if tensor.ndim not in (1, 2) or not tensor.numel():
        raise InputError(
            f"{name} must have a row for each sample, as (T,) or (T, channels); got shape {tuple(tensor.shape)}. "
            "Several runs go in a list of recordings."
        )
    if tensor.isinf().any():
        row = int(tensor.isinf().nonzero()[0, 0])
        raise InputError(f"{name} is infinite in row {row}. Mark a missing sample with NaN.")
    return tensor.reshape(len(tensor), -1)


def _names(given: Sequence[str] | None, count: int, letter: str, argument: str) -> list[str]:
    if given is None:
        return [letter] if count == 1 else [f"{letter}[{i}]" for i in range(count)]
    names = [given] if isinstance(given, str) else list(map(str, given))
    if len(names) != count:
        raise InputError(f"{argument} must give {count} name(s), one for each column of {letter}; got {given!r:.80}.")
    return names


@dataclasses.dataclass(init=False, repr=False, eq=False)
class Recording(Result, kind="learning.recording"):
    """Samples y[k] = y(t₀ + k dt) of a plant's outputs, and the inputs u[k] held from each sample to the next.

    A row with NaN is a gap, which nothing is learned across; `pieces()` gives the stretches between gaps.
    `recording[a:b]` is a range of rows.

    Args:
        y: the outputs, (T, ny) or (T,).
        u: the inputs, (T, nu) or (T,); None for a plant without any.
        dt: the time step.
        input_names: a name for each input.
        output_names: a name for each output.
        t: the time of each row, (T,), for plots and tables; 0, dt, 2 dt, ... by default.
        notes: what reading the file found.

    >>> data = tz.Recording(y=[0.0, 0.5, math.nan, 0.9, 1.0], u=[1, 1, 1, 1, 1], dt=4.0)
    >>> data
    Recording(5 rows in 2 pieces, dt=4, inputs=['u'], outputs=['y'])
    >>> data.pieces()[1].y.tolist()
    [[0.9], [1.0]]
    """

    y: Tensor
    u: Tensor | None
    dt: float
    input_names: list[str]
    output_names: list[str]
    t: Tensor
    notes: list[str]

    def __init__(
        self,
        y: Any,
        u: Any = None,
        dt: float | None = None,
        *,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        t: Any = None,
        notes: Sequence[str] = (),
    ) -> None:
        dtype, device = placement(y, u)
        self.y = _channels(y, "y", dtype, device)
        self.u = None if u is None else _channels(u, "u", dtype, device)
        self.dt = positive(dt, "dt, the time step,")
        if t is None:
            t = self.dt * torch.arange(len(self), dtype=torch.float64, device=device)
        self.t = as_tensor(t, "t", torch.float64, device, real=True).reshape(-1)
        for name, other in (("u", self.u), ("t", self.t)):
            if other is not None and len(other) != len(self):
                raise InputError(
                    f"y has {len(self)} rows and {name} has {len(other)}; each needs one row for each sample."
                )
        self.input_names = _names(input_names, 0 if self.u is None else self.u.shape[1], "u", "input_names")
        self.output_names = _names(output_names, self.y.shape[1], "y", "output_names")
        self.notes = list(notes)

    @classmethod
    def read(
        cls,
        path: "PathLike | pd.DataFrame",
        inputs: Keys = None,
        outputs: Keys = None,
        time: Keys = None,
        dt: float | str | None = None,
        rows: RowRange = None,
        *,
        sep: str | None = None,
        decimal: str | None = None,
        header: int | str | None = "infer",
        encoding: str | None = None,
        sheet: int | str | None = None,
    ) -> "Recording":
        """Read a DataFrame, delimited text, a workbook, or a Parquet, .mat, .npz or .npy file, in float64.

        Uneven steps are resampled. Gaps in time and empty cells split the record, but a row that lacks only outputs
        keeps its inputs, for `predict`. Each of these is kept in `notes` and raised as a warning.

        Args:
            path: the file, or a DataFrame. Text may be compressed as .gz, .bz2, .xz or .zip.
            inputs: the input columns, by name or by number from 0.
            outputs: the output columns.
            time: the column of times or of date-time stamps, or two columns with the date and the time of day.
            dt: the time step, or the name under which the file holds it. With `time`, the step to resample to.
            rows: the rows of data to read, from 0 and without the stop: (100, 500), "100:500" or a slice.
            sep: the character between cells, if the file is not to decide; " " is any run of spaces.
            decimal: likewise the decimal mark, "." or ",".
            header: likewise the row of names, from 0 and without blank lines, or None if there is none.
            encoding: that of text which is not UTF-8 or UTF-16, such as "cp1252".
            sheet: a workbook's sheet, by name or by number from 0; the first by default.

        >>> _ = open("oven.csv", "w").write("Time;Heat;Temp\\n0;1;20,5\\n2;1;21,0\\n4;0;21,4\\n")
        >>> tz.Recording.read("oven.csv", inputs=["heat"], outputs=["temp"], time="time")
        Recording(3 rows, dt=2, inputs=['Heat'], outputs=['Temp'])
        """
        table = read_table(path, Dialect(sep, decimal, header, encoding, sheet))
        recording = cls(**read_fields(table, inputs, outputs, time, dt, rows))
        for note in recording.notes:
            warnings.warn(f"{table.file}: {note}", stacklevel=2)
        return recording

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice) -> "Recording":
        if not isinstance(rows, slice) or rows.step not in (None, 1) or not range(len(self))[rows]:
            raise InputError(f"A recording takes a range within its {len(self)} rows, as in data[:100]; got {rows!r}.")
        return dataclasses.replace(self, y=self.y[rows], u=None if self.u is None else self.u[rows], t=self.t[rows])

    def to(self, *args: Any, **options: Any) -> "Recording":
        """The recording on another device or in another precision.

        Args:
            args: as for `Tensor.to`.
            options: as for `Tensor.to`.
        """
        u = None if self.u is None else self.u.to(*args, **options)
        return dataclasses.replace(self, y=self.y.to(*args, **options), u=u)

    def _columns(self) -> Tensor:
        return self.y if self.u is None else torch.cat([self.u, self.y], dim=1)

    def _stretches(self) -> list[slice]:
        return runs(to_numpy(self._columns().isfinite().all(1)))

    def pieces(self) -> list["Recording"]:
        """The stretches without a gap, in order. Their tensors are views of this recording's."""
        return [self[rows] for rows in self._stretches()]

    def to_pandas(self) -> "pd.DataFrame":
        """The inputs and then the outputs, by time."""
        import pandas as pd

        index = pd.Index(to_numpy(self.t), name="t")
        return pd.DataFrame(to_numpy(self._columns()), index, self.input_names + self.output_names, copy=True)

    def plot(self) -> "Figure":
        """A panel for each output, and under them for each input; the first six of each. Dotted lines mark gaps."""
        outputs = list(zip(self.output_names, self.y.T, strict=True))[: MAX_LINES // 2]
        inputs = [] if self.u is None else list(zip(self.input_names, self.u.T, strict=True))[: MAX_LINES // 2]
        count = len(outputs + inputs)
        gaps = to_numpy(self.t)[[rows.stop for rows in self._stretches()[:-1]]]
        figure, axes = panels(count, sharex=True, figsize=(8, 0.8 + 1.5 * count))
        for i, (name, values) in enumerate(outputs + inputs):
            style: dict[str, Any] = {"color": "C1", "drawstyle": "steps-post"} if i >= len(outputs) else {}
            axes[i].plot(to_numpy(self.t), to_numpy(values), linewidth=1.0, **style)
            axes[i].vlines(
                gaps, 0, 1, color="C3", linestyle=":", linewidth=0.8, transform=axes[i].get_xaxis_transform()
            )
            axes[i].set_ylabel("column " * name.isdecimal() + plain(name))
        axes[-1].set_xlabel("t")
        return figure

    def __repr__(self) -> str:
        count = len(self._stretches())
        pieces = "" if count == 1 else f" in {count} pieces"
        return (
            f"Recording({len(self)} rows{pieces}, dt={self.dt:.6g}, "
            f"inputs={self.input_names}, outputs={self.output_names})"
        )
