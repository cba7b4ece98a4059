"""Delimited text: which lines are data, handed to pandas to parse."""

import dataclasses
import io
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torchznn.core.errors import InputError
from torchznn.core.io.columns import MAX_COLUMNS, Table, require_columns
from torchznn.core.io.csv_cells import (
    COMMENT_MARKS,
    MISSING,
    cells_of,
    has_lost_cell,
    is_comment,
    is_error,
    is_text,
    is_value,
    split,
)
from torchznn.core.io.csv_sniff import SAMPLE_LINES, Layout, find_layout
from torchznn.core.io.dialect import INFER, SPACES, Dialect
from torchznn.core.io.files import reading
from torchznn.core.io.lines import Lines
from torchznn.core.io.text import UNREADABLE

if TYPE_CHECKING:
    import pandas as pd

MAX_LINE = 50 * MAX_COLUMNS
# The rows above the last that show how long its cells should be.
PRECEDENT_ROWS = 100
# A file with more zero bytes than this among its first few is not text.
MAX_ZERO_BYTES = 2
BINARY_SAMPLE = 200
# A file with no more than this many rows to each blank line is spaced out on purpose.
ROWS_TO_A_BLANK = 3
# Totals and closing remarks are looked for in so many rows.
MAX_CLOSING_ROWS = 1000


@dataclasses.dataclass
class _Text:
    """A file's lines, numbered from 0, and how they split into cells."""

    file: Path
    lines: Lines
    layout: Layout

    def cells(self, line: int) -> list[str]:
        return cells_of(self.lines[line], self.layout.separator)

    def quote(self, line: int) -> str:
        return f"{line + 1}, {self.lines[line]!r:.60},"

    def is_like_data(self, line: int) -> bool:
        cells = cells_of(self.lines[line].lstrip("#%/ ").replace('"', ""), self.layout.separator)
        return abs(len(cells) - self.layout.width) <= 1 and 2 * sum(map(is_value, cells)) > sum(map(bool, cells))


def parse(file: Path, content: str, dialect: Dialect, is_sheet: bool = False) -> Table:
    """The columns of delimited text, with notes on the lines that were left out.

    The cells of a sheet cannot have slipped, so a remark beside its table is one more column, and no flaw.
    """
    lines = _lines(file, content)
    filled = _filled(file, lines, dialect)
    with reading(file, "a table"):
        layout = find_layout([lines[i] for i in filled[:SAMPLE_LINES]], dialect)
        if layout is None:
            raise InputError(f"{file} holds no rows of numbers.")
        text = _Text(file, lines, layout)
        rows, notes = _data_lines(text, filled)
        width = max([layout.width, *map(len, layout.headers.values())])
        if is_sheet:
            width = max(width, *(lines[i].rstrip(layout.separator).count(layout.separator) + 1 for i in rows))
        require_columns(file, width)
        frame = _frame(text, rows, width)
        if len(frame) != len(rows):
            rows = _first_lines(text, rows)
        if layout.separator == SPACES:
            frame = _without_short_rows(text, rows, frame)
        notes += _doubts_on_header(text, filled, rows, dialect)
        cut = _cut_cell(text, rows)
    headers = layout.headers.values()
    table = Table(
        file,
        labels=[[row[i] for row in headers if i < len(row) and row[i]] or [str(i)] for i in range(width)],
        cells=[frame[i].to_numpy() for i in frame],
        lines=rows + 1,
        decimal=layout.decimal,
        decimal_is_known=dialect.decimal is not None,
        notes=notes,
        cut=cut,
    )
    if layout.misfit is not None:
        # A title above a table without names is no loss.
        table.has_lost_names = len(text.cells(filled[layout.misfit])) > layout.width
        table.advice = (
            f"Line {text.quote(filled[layout.misfit])} does not split into one name for each of the {layout.width} "
            "columns; give each column a name, and put quotes around names that hold spaces or the separator."
        )
    elif any(UNREADABLE in name for name in table.names):
        table.advice = 'It is not UTF-8, so give its encoding, such as encoding="cp1252" for a file from Windows.'
    elif dialect.header == INFER and not layout.headers:
        table.advice = "If it has a row of names further down, give that as header=."
    if dialect.header == INFER and not layout.headers and text.cells(rows[0]) == table.names:
        table.numbered = [text.cells(line) for line in rows[1:SAMPLE_LINES]]
    return table


def _lines(file: Path, content: str) -> Lines:
    # A logger that loses power leaves zero bytes, at which pandas would end a number.
    content = content.rstrip("\0")
    if content.count("\0", 0, BINARY_SAMPLE) > MAX_ZERO_BYTES:
        raise InputError(
            f"{file} is not text, and its name does not end in .xlsx, .xls, .ods, .parquet, .mat, .npz, .npy, .gz, "
            ".bz2, .xz or .zip."
        )
    lines = Lines(content.replace("\0", UNREADABLE))
    if lines.longest() > MAX_LINE:
        raise InputError(f"{file} has a line longer than the limit of {MAX_LINE:,} bytes.")
    return lines


def _filled(file: Path, lines: Lines, dialect: Dialect) -> np.ndarray:
    """The lines that hold something, from the header on if that is given."""
    padding = ' \t,;|"\x1a\xa0' + (dialect.sep or "")
    filled = np.flatnonzero(lines.hold_more_than(padding))
    if dialect.header is None or isinstance(dialect.header, str):
        return filled
    # As in pandas, blank lines do not count, but rows of empty cells do.
    counted = np.flatnonzero(lines.hold_more_than(" "))
    if dialect.header >= len(counted) or counted[dialect.header] not in filled:
        raise InputError(f"{file} has no names in the row header={dialect.header}, counted from 0 without blank lines.")
    return filled[filled >= counted[dialect.header]]


def _comments(text: _Text, body: np.ndarray) -> list[int]:
    """The lines of `body` that are comments, and not rows that start with a spreadsheet's #####."""
    lines, width = text.lines, text.layout.width
    marked = body[lines.start_with("".join(COMMENT_MARKS))[body]].tolist()
    # Rules of ##### above a single column without a name are no cells of it.
    first = next((i for i in body if not is_comment(lines[i])), 0) if width == 1 and not text.layout.headers else 0
    return [i for i in marked if is_comment(lines[i]) and (i < first or not has_lost_cell(text.cells(i), width))]


def _data_lines(text: _Text, filled: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The lines of data, and notes on those among them that were left out."""
    body = filled[text.layout.start :]
    comments = _comments(text, body)
    rows = np.setdiff1d(body, comments, assume_unique=True)
    if not len(rows):
        raise InputError(f"{text.file} holds no rows of numbers.")
    notes = []
    if hidden := [i for i in comments if i >= rows[0] - 1 and text.is_like_data(i)]:
        first_hidden = text.quote(hidden[0]).removesuffix(",")
        notes.append(f"{len(hidden)} row(s) of numbers are comments and were left out: line {first_hidden}.")
    end = _end_of_data(text, rows)
    notes += [f"Line {text.quote(line)} is not data and was left out." for line in rows[end:]]
    rows = rows[:end]
    blank = np.setdiff1d(np.arange(rows[0], rows[-1]), filled, assume_unique=True)
    if 0 < ROWS_TO_A_BLANK * len(blank) < len(rows):
        if text.layout.width == 1:
            # In a single column, a blank line is how a spreadsheet writes an empty cell.
            rows = np.sort(np.append(rows, blank))
        else:
            notes.append(f"{len(blank)} blank row(s) inside the data were skipped, the first at line {blank[0] + 1}.")
    return rows, notes


def _end_of_data(text: _Text, rows: np.ndarray) -> int:
    """How many rows come before the totals and closing remarks.

    These have a word, or nothing, in the column where the data have their first number. The first of them has a word
    in a column where the data have none.
    """
    data = text.cells(rows[0])
    key = next((i for i, cell in enumerate(data) if is_value(cell)), 0)
    end = len(rows)
    for row in range(len(rows) - 1, max(len(rows) - MAX_CLOSING_ROWS, 0), -1):
        cells = text.cells(rows[row])
        keyed = cells[key] if key < len(cells) else ""
        if keyed and not _is_word(keyed):
            break
        leading = itertools.takewhile(lambda cell: not is_value(cell), cells)
        if any(_is_word(cell) and not (i < len(data) and is_text(data[i])) for i, cell in enumerate(leading)):
            end = row
    return end


def _is_word(cell: str) -> bool:
    return is_text(cell) and not is_error(cell) and bool(re.match(r"\W*[^\W\d]{2}|[Σ∑Ø⌀]$", cell))


def _body(text: _Text, rows: np.ndarray) -> bytes:
    """The rows without the empty cells at their ends, so that only a row with too many values is too long."""
    ending = " \t" + text.layout.separator
    body = text.lines.joined(rows)
    if text.lines.end_with(ending)[rows].any():
        marks = ending.encode()
        body = b"\n".join([line.rstrip(marks) for line in body.split(b"\n")])
    if b'"' in body and b'""\n' in body:
        # An empty cell in quotes must be told from a doubled quote at the end of a cell.
        ends = re.escape(ending)
        body = re.sub(rf'(?<=[^{ends}"])("?)(?:[{ends}]++"")++[{ends}]*+$'.encode(), rb"\1", body, flags=re.M)
    return body


def _frame(text: _Text, rows: np.ndarray, width: int) -> "pd.DataFrame":
    import pandas as pd

    separator, decimal = text.layout.separator, text.layout.decimal
    # Before 3.1, pandas changes the last digits of long numbers unless it is told not to.
    rounds = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    try:
        if len(text.cells(rows[0])) > width:
            raise pd.errors.ParserError("Expected fewer fields in line 1")
        return pd.read_csv(
            io.BytesIO(_body(text, rows)),
            sep=r"\s+" if separator == SPACES else separator,
            decimal=decimal if separator != decimal else ".",
            names=range(width),
            na_values=MISSING,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            **({"float_precision": "round_trip"} if rounds else {}),
        )
    except pd.errors.ParserError as error:
        if match := re.search(r"fields in line (\d+)", str(error)):
            line, flaw = rows[int(match[1]) - 1], f"has more cells than the {width} of the other rows"
        elif match := re.search(r"inside string starting at row (\d+)", str(error)):
            line, flaw = rows[int(match[1])], "opens a quote that is never closed"
        else:
            raise
        raise InputError(f"{text.file}, line {line + 1}: {text.lines[line]!r:.80} {flaw}.") from None


def _first_lines(text: _Text, rows: np.ndarray) -> np.ndarray:
    """The line on which each row starts, where quoted cells run over several."""
    starts = [0, *split([text.lines[i] for i in rows], text.layout.separator)]
    for start, stop in itertools.pairwise(starts):
        for line in rows[start + 1 : stop]:
            if text.is_like_data(line) and len(text.lines[line].split(text.layout.separator)) >= text.layout.width:
                raise InputError(
                    f"{text.file}, line {text.quote(rows[start])} opens a quote that takes in line {line + 1}, "
                    "which looks like a row of data. Close the quote or remove it."
                )
    return rows[starts[:-1]]


def _without_short_rows(text: _Text, rows: np.ndarray, frame: "pd.DataFrame") -> "pd.DataFrame":
    """Spaces do not show which cell of a short row is the empty one, so none of its cells can be placed."""
    import pandas as pd

    width = text.layout.width
    short = frame[width - 1].isna().to_numpy(copy=True)
    short[short] = [len(text.lines[i].split()) < width for i in rows[short]]
    return frame.mask(pd.Series(short), axis=0) if short.any() else frame


def _doubts_on_header(text: _Text, filled: np.ndarray, rows: np.ndarray, dialect: Dialect) -> list[str]:
    layout = text.layout
    notes = []
    for line, cells in layout.headers.items():
        given = line == 0 and dialect.header != INFER
        # Whole numbers may be names; beside one word, others are more likely readings.
        readings = [cell for cell in cells if is_value(cell) and not cell.isdecimal()]
        if line == max(layout.headers) and readings and len(cells) >= layout.width and not given:
            notes.append(f"Line {text.quote(filled[line])} was taken for a header, not for data.")
    first, last = text.cells(rows[0])[0], text.cells(rows[-1])[0]
    if layout.width > 1 and _is_word(first) and is_value(last):
        notes.append(f"Line {text.quote(rows[0])} was taken for data; if it is none, leave it out with rows=.")
    if layout.headers and layout.separator in ",;":
        line = min(layout.headers)
        most = max(text.lines[i].count(layout.separator) + 1 for i in rows[:SAMPLE_LINES])
        if len(layout.headers[line]) > most:
            notes.append(
                f"Line {text.quote(filled[line])} has more names than the rows have cells, and they were matched from "
                f"the left. If a name holds {layout.separator!r}, put quotes around it."
            )
    return notes


def _length(cell: str) -> int:
    return len(cell.lstrip("+-"))


def _decimals(cell: str) -> int:
    """How many characters follow the decimal mark."""
    return len("".join(re.split("[.,]", cell)[1:]))


def _cut_cell(text: _Text, rows: np.ndarray) -> int | None:
    """The column of the file's last cell, if there are signs that the file ends in the middle of it."""
    last = text.lines[-1]
    if rows[-1] != len(text.lines) - 1 or len(rows) < 2 or last.endswith((text.layout.separator, " ", '"')):
        return None
    cells = text.cells(rows[-1])
    column = len(cells) - 1
    above = [row for row in map(text.cells, rows[-1 - PRECEDENT_ROWS : -1]) if len(row) > column]
    if not above:
        return None
    if all(len(row) > len(cells) for row in above):
        return column
    for size in (_length, _decimals):
        if all(size(row[column]) > size(cells[column]) for row in above if row[column] not in MISSING):
            return column
    return None
