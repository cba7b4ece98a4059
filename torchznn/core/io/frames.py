"""Tables that a library reads for us: DataFrames, Parquet files and workbooks."""

import csv
import datetime
import functools
import io
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchznn.core.errors import InputError, import_extra
from torchznn.core.io.columns import Table, require_columns
from torchznn.core.io.csv_parse import parse
from torchznn.core.io.dialect import Dialect
from torchznn.core.io.files import reading, require_size
from torchznn.core.io.text import MAX_TEXT_BYTES

if TYPE_CHECKING:
    import pandas as pd

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")


def from_frame(frame: "pd.DataFrame", source: Path | str = "the DataFrame") -> Table:
    """The columns of a DataFrame, and after them its index, unless that only counts the rows."""
    import pandas as pd

    require_columns(source, frame.shape[1])
    labels = [_labels(name) for name in frame.columns]
    cells = [_cells(column) for _, column in frame.items()]
    counts_rows = isinstance(frame.index, pd.RangeIndex) and (frame.index.start, frame.index.step) == (0, 1)
    if not counts_rows or frame.index.name is not None:
        for level, name in enumerate(frame.index.names):
            # set_index(drop=False) leaves the same column in both places.
            if name is None or name not in frame.columns:
                labels.append(["index" if name is None else str(name)])
                cells.append(_cells(frame.index.get_level_values(level).to_series()))
    if not cells or not len(frame):
        raise InputError(f"There are no rows of data in {source}.")
    return Table(source, labels, cells)


def _labels(name: Any) -> list[str]:
    """A column under several levels answers to their names joined by dots, and to each."""
    if not isinstance(name, tuple):
        return [str(name)]
    levels = [str(level) for level in name if level != ""]
    return [".".join(levels), *levels]


def _cells(column: "pd.Series") -> np.ndarray:
    import pandas as pd

    if isinstance(column.dtype, np.dtype):
        return column.to_numpy()
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).to_numpy("datetime64[ns]")
    if column.dtype.kind == "m":
        return column.to_numpy("timedelta64[ns]")
    return column.to_numpy(object)


def read_parquet(file: Path) -> Table:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading a Parquet file")
    with reading(file, "a Parquet file"), parquet.ParquetFile(file) as content:
        about = content.metadata
        stored = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        require_size(file, max(stored, 8 * about.num_rows * about.num_columns))
        return from_frame(content.read(use_pandas_metadata=True).to_pandas(), file)


def read_workbook(file: Path, dialect: Dialect) -> Table:
    """A sheet. It goes through the reader of text, which finds the table among titles, units and totals."""
    from python_calamine import CalamineWorkbook

    with reading(file, "a workbook"):
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                require_size(file, sum(member.file_size for member in archive.infolist()), MAX_TEXT_BYTES)
        with CalamineWorkbook.from_path(file) as book:
            names = book.sheet_names
            sheet = functools.partial(book.get_sheet_by_name, load_merged_cells=False)
            chosen = _sheet_name(file, names, dialect.sheet)
            rows = sheet(chosen).to_python(skip_empty_area=False)
            others = dialect.sheet is None and any(sheet(name).height for name in names[1:])
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows([_written(cell) for cell in row] for row in rows)
    more = f"This is the sheet {chosen!r}; sheet= picks one of {', '.join(map(repr, names)):.300}." if others else ""
    try:
        table = parse(file, text.getvalue(), Dialect(sep="\t", header=dialect.header), is_sheet=True)
    except InputError as error:
        raise InputError(f"{error} {more}".strip()) from None
    table.line_word = "row"
    if others:
        table.notes.append(more)
        table.advice = f"{table.advice} {more}".strip()
    return table


def same_sheet(file: Path, first: int | str | None, second: int | str | None) -> bool:
    """Whether two values of `sheet` pick the same table of a file."""
    if first == second:
        return True
    from python_calamine import CalamineWorkbook

    with reading(file, "a workbook"), CalamineWorkbook.from_path(file) as book:
        return _sheet_name(file, book.sheet_names, first) == _sheet_name(file, book.sheet_names, second)


def _sheet_name(file: Path, names: list[str], sheet: int | str | None) -> str:
    if sheet is None:
        return names[0]
    if isinstance(sheet, str) and sheet in names:
        return sheet
    if not isinstance(sheet, str) and sheet < len(names):
        return names[sheet]
    raise InputError(
        f"{file} has no sheet {sheet!r:.80}. Its sheets, which are also numbered from 0, are "
        f"{', '.join(map(repr, names)):.300}."
    )


def _written(cell: Any) -> str:
    """A cell as text that reads back to the same value."""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return " ".join(str(cell).split())
