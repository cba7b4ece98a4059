"""What `Recording.read` does: from the columns of a file to the fields of a recording."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchznn.core.errors import InputError
from torchznn.core.io.columns import Key, Table
from torchznn.core.io.table import CONVINCING_ROWS
from torchznn.core.tensors import positive
from torchznn.learning.data.resampling import regular

Keys = Key | Sequence[Key] | None
RowRange = slice | range | Sequence[int | None] | str | None

# The names of a number of samples in a second: Fs, f_s, sr, SampleRate, sampling frequency, "Sampling (kHz)".
_RATE = re.compile(r"(^|[^a-z])(f|f_?s(amp(le|ling)?)?|sr|sps|fps)($|[^a-z])|rate|freq|hz|hertz|1/s|s/s", re.I)


def _row_range(rows: RowRange, length: int, table: Table) -> slice:
    ends: Any = (None, None) if rows is None else rows
    try:
        if isinstance(rows, str):
            ends = [int(end) if end.strip() else None for end in rows.split(":")]
        elif isinstance(rows, slice | range):
            ends = (rows.start, rows.stop) if rows.step in (None, 1) else ()
        start, stop = (None if end is None else operator.index(end) for end in ends)
    except (TypeError, ValueError):
        raise InputError(f"rows must be a start and a stop, as in (100, 500) or '100:500'; got {rows!r:.80}.") from None
    chosen = range(length)[start:stop]
    if not chosen or any(abs(end or 0) > length for end in (start, stop)):
        raise InputError(f"rows={rows!r} is not a range within the {length:,} rows of data in {table.file}.")
    return slice(chosen.start, chosen.stop)


def _stored_step(table: Table, name: str) -> float:
    values = np.unique(table.numbers(name))
    values = values[np.isfinite(values)]
    if len(values) != 1:
        raise InputError(f"dt={name!r} must name one number, and {table.file} has {len(values)} there. Try time=.")
    value = float(values[0])
    labels = table.labels[table.find(name)[0]]
    # In "rate_test.dt", only the field's name counts.
    if value > 0 and any(_RATE.search(label.rpartition(".")[2]) for label in labels):
        raise InputError(
            f"dt={name!r} names a sampling rate, {value:g}, and dt is the time between samples. "
            f"If the rate is in Hz, give dt={1 / value!r}."
        )
    return value


def _without_cut_row(table: Table, span: slice, columns: Sequence[int]) -> tuple[slice, list[str]]:
    """The rows to read and a note, if the file seems to end in the middle of a number that they hold."""
    length = table.length(columns)
    if table.cut not in columns or span.stop != length:
        return span, []
    sign = f"The file ends without a line break, and {table.place(length - 1)} looks cut short"
    if length <= CONVINCING_ROWS or span.start == length - 1:
        return span, [f"{sign}. It was kept, so check it."]
    return slice(span.start, length - 1), [f"{sign}, so it was left out. If it is whole, add a line break."]


def read_fields(
    table: Table, inputs: Keys, outputs: Keys, time: Keys, dt: float | str | None, rows: RowRange
) -> dict[str, Any]:
    u, y, clock = (table.find([] if keys is None else keys) for keys in (inputs, outputs, time))
    if not y:
        raise InputError(f"Say with outputs= which columns of {table.file} to model. {table.listing()}")
    if not clock and dt is None:
        raise InputError(f"Give the time step of {table.file} as dt=, or its time column as time=. {table.listing()}")
    names = [table.names[index] for index in u + y]
    if twice := [index for index in u + y if (u + y).count(index) > 1 or (index in y and index in clock)]:
        raise InputError(f"Column {table.names[twice[0]]!r} of {table.file} is given twice; give it one role.")
    step = None if dt is None else positive(_stored_step(table, dt) if isinstance(dt, str) else dt, "dt")
    span = _row_range(rows, table.length(u + y + clock), table)
    span, cut = _without_cut_row(table, span, u + y + clock)
    values = table.numbers(u + y, span)
    t = table.times(clock, span) if clock else None
    known = np.isfinite(values) if t is None else np.isfinite(np.column_stack([values, t]))
    labels = names + [table.names[index] for index in clock[-1:]]
    good = known.all(1)
    if not good.any():
        filled = ", ".join(f"{name!r} has {count}" for name, count in zip(labels, known.sum(0), strict=True))
        raise InputError(f"No row of {table.file} has all its values: of {len(good)} rows, {filled}.")

    def place(row: int) -> str:
        return table.place(span.start + row)

    notes = table.notes + cut
    if not good.all():
        first = int(good.argmin())
        notes.append(
            f"{(~good).sum()} row(s) with an empty or infinite cell are left out, and split the record where they "
            f"lie inside it; the first is {place(first)}, in column {labels[known[first].argmin()]!r}."
        )
    if t is None:
        assert step is not None
        start, stop = good.argmax(), len(good) - good[::-1].argmax()
        values[~good] = np.nan
        t, values = step * (span.start + np.arange(start, stop)), values[start:stop]
    else:
        try:
            t, values, step, found = regular(t, values, len(u), step, place)
        except InputError as error:
            raise InputError(f"In {table.file}, {error}") from None
        notes += found
    return {
        "y": values[:, len(u) :],
        "u": values[:, : len(u)] if u else None,
        "dt": step,
        "input_names": names[: len(u)],
        "output_names": names[len(u) :],
        "t": t,
        "notes": notes,
    }
