"""The one reader of numeric columns and matrices, whatever their format."""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torchznn.core.errors import InputError
from torchznn.core.io.columns import Table, alike, require_columns
from torchznn.core.io.csv_cells import is_error, is_text
from torchznn.core.io.csv_parse import parse
from torchznn.core.io.dialect import Dialect
from torchznn.core.io.files import PathLike, existing_file, read_arrays, reading
from torchznn.core.io.frames import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, from_frame, read_parquet, read_workbook
from torchznn.core.io.text import read_text

if TYPE_CHECKING:
    import pandas as pd

MAX_STRUCT_DEPTH = 20
ARRAY_SUFFIXES = (".mat", ".npz", ".npy")
# So many rows that are written in one way show how the file was written.
CONVINCING_ROWS = 10
_NO_OBJECTS = "MATLAB's tables, cell arrays and other objects are not read; save their contents as plain arrays."


def _variables(file: Path) -> dict[str, np.ndarray]:
    """The arrays of a file, with the fields of structs and record arrays as arrays of their own."""

    def fields(name: str, value: np.ndarray, depth: int) -> Iterator[tuple[str, np.ndarray]]:
        if depth > MAX_STRUCT_DEPTH:
            raise InputError(f"{file} is nested more than {MAX_STRUCT_DEPTH} deep, which is the limit.")
        if value.dtype.names:
            for field in value.dtype.names:
                yield from fields(f"{name}.{field}", value[field], depth + 1)
        elif value.dtype.kind == "O" and value.size == 1:
            if isinstance(value.item(), np.ndarray):
                yield from fields(name, value.item(), depth + 1)
        elif value.dtype.kind != "O" and value.size and not name.startswith("__"):
            yield name, value

    if file.suffix.lower() == ".npy":
        with reading(file, "an .npy file of plain numbers"):
            # Mapping it first checks the shape in its header against its size.
            arrays = {file.stem: np.array(np.load(file, mmap_mode="r", allow_pickle=False))}
    else:
        arrays = read_arrays(file)
    return dict(item for name, value in arrays.items() for item in fields(name, value, 0))


def read_table(source: "PathLike | pd.DataFrame", dialect: Dialect | None = None) -> Table:
    """The columns of a DataFrame or a file. Those of a .mat, .npz or .npy file are its vectors and matrices' columns.

    Time runs along the longer side of a matrix, or along the side that is as long as the file's longest vector.

    >>> _ = open("log.csv", "w").write("Oven\\nTime (s);Heat\\n0;1,5\\n2;\\n")
    >>> read_table("log.csv").numbers(["time", "heat"]).tolist()
    [[0.0, 1.5], [2.0, nan]]
    """
    import pandas as pd

    dialect = dialect or Dialect()
    if isinstance(source, pd.DataFrame):
        dialect.allow((), "a DataFrame")
        return from_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A table is the path of a file, or a pandas DataFrame; got a {type(source).__name__}.")
    file = existing_file(source)
    if file.suffix.lower() in ARRAY_SUFFIXES:
        dialect.allow((), file)
        return _read_vectors(file)
    return _settle_numbered_row(_read_rows(file, dialect))


def _read_rows(file: Path, dialect: Dialect) -> Table:
    suffix = file.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        dialect.allow((), file)
        return read_parquet(file)
    if suffix in WORKBOOK_SUFFIXES:
        dialect.allow(("header", "sheet"), file)
        return read_workbook(file, dialect)
    dialect.allow(("sep", "decimal", "header", "encoding"), file)
    return parse(file, read_text(file, dialect.encoding), dialect)


def _without_numbered_row(table: Table) -> Table:
    assert table.lines is not None
    note = f"{table.place(0).capitalize()} numbers the columns, as pandas does, and was taken for a header."
    cells = [column[1:] for column in table.cells]
    return dataclasses.replace(table, cells=cells, lines=table.lines[1:], notes=[*table.notes, note])


def _settle_numbered_row(table: Table) -> Table:
    """pandas heads unnamed columns 0, 1, 2, and a log may start with the same numbers."""
    if not table.numbered:
        return table
    # pandas writes all of a column's numbers with a decimal point, or none.
    columns = itertools.zip_longest(*table.numbered, fillvalue="")
    styles = [{cell.lstrip("-").isdecimal() for cell in column if cell} for column in columns]
    all_decimals = all(style == {False} for style in styles)
    if len(styles) == 1 or {True, False} in styles:
        if all_decimals or len(styles) > 1:
            table.notes.append(f"{table.place(0).capitalize()} was taken for data; if it is a header, give header=0.")
        return table
    if all_decimals and (len(styles) > 2 or len(table.numbered) >= CONVINCING_ROWS):
        return _without_numbered_row(table)
    raise InputError(
        f"{table.file}, {table.place(0)}: {', '.join(table.names):.60} may be data, or the header that pandas gives "
        "to unnamed columns. Put a row of names in its place or above it, or give header=0 or header=None."
    )


def _read_vectors(file: Path) -> Table:
    arrays = {name: np.atleast_1d(value.squeeze()) for name, value in _variables(file).items()}
    vector = max((len(value) for value in arrays.values() if value.ndim == 1), default=0)
    table = Table(file, [], [], of_arrays=True, advice=_NO_OBJECTS if file.suffix.lower() == ".mat" else "")
    for name, value in arrays.items():
        field = name.rpartition(".")[2]
        if value.ndim == 1:
            table.labels.append([name, field, name])
            table.cells.append(value)
        elif value.ndim == 2:
            upright = len(value) == vector if vector in value.shape else len(value) >= value.shape[1]
            columns = value.T if upright else value
            require_columns(file, len(table.cells) + len(columns))
            table.labels += [[f"{name}[{i}]", f"{field}[{i}]", field, name] for i in range(len(columns))]
            table.cells += list(columns)
    if not table.cells:
        raise InputError(f"{file} holds no vectors or matrices; save tables and objects as plain arrays.")
    return table


def finite_numbers(array: np.ndarray, what: str) -> np.ndarray:
    """An array of finite real numbers as float64, or as float32 if it was stored so."""
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"{what} must hold finite real numbers.")
    # Numbers that were rounded to float32 must say so, or their rounding would break a Hopfield network's ties.
    return array if array.dtype == np.float32 else array.astype(np.float64)


def read_matrix(path: PathLike, name: str | None = None) -> np.ndarray:
    """The finite real numbers of a file: (rows, columns) from text, and as stored from the other formats.

    Titles, a header, row labels and remarks are left out. `name` picks a .mat or .npz file's array, or a sheet.

    >>> _ = open("weights.txt", "w").write("0 -1\\n-1 0\\n")
    >>> read_matrix("weights.txt").tolist()
    [[0.0, -1.0], [-1.0, 0.0]]
    """
    file = existing_file(path)
    suffix = file.suffix.lower()
    if suffix in ARRAY_SUFFIXES:
        return _only_array(file, None if suffix == ".npy" else name)
    table = _read_rows(file, Dialect(sheet=name if suffix in WORKBOOK_SUFFIXES else None))
    # A square matrix, or a pattern of 0 and 1, may start with 0, 1. Any other table is taken to have pandas' header.
    width, height = len(table.cells), len(table.cells[0])
    if table.numbered and width != height and (width > 2 or height == width + 1):
        table = _without_numbered_row(table)
    if table.cut is not None and height > CONVINCING_ROWS:
        table.notes.append("It ends without a line break, and its last number looks cut short. Check that number.")
    for note in table.notes:
        warnings.warn(f"{file}: {note}", stacklevel=2)
    matrix = table.numbers(_matrix_columns(table))
    first_filled = np.isfinite(matrix).any(0).argmax()
    matrix = matrix[:, first_filled:]
    if not np.isfinite(matrix).all():
        row = int(np.isfinite(matrix).all(1).argmin())
        raise InputError(f"{file}, {table.place(row)}: each row must hold {matrix.shape[1]} finite numbers.")
    return matrix


def _only_array(file: Path, name: str | None) -> np.ndarray:
    """The array of that name, or without a name the only one that is more than a number."""
    arrays = {key: value for key, value in _variables(file).items() if value.dtype.kind in "biufc"}
    matching = [key for key in arrays if key == name] or [key for key in arrays if not name or alike(key, name)]
    chosen = [key for key in matching if arrays[key].size > 1] or matching
    if len(chosen) != 1:
        wanted = f"one array named {name!r}" if name else "one array of numbers"
        raise InputError(f"{file} must hold {wanted}; it holds {', '.join(arrays) or 'none'}.")
    return finite_numbers(arrays[chosen[0]], f"{chosen[0]} in {file}")


def _holds_words(cells: np.ndarray) -> bool:
    """Whether a column holds labels or remarks, and nothing that could be an entry of a matrix."""
    words = [cell for cell in cells if isinstance(cell, str)] if cells.dtype.kind == "O" else []
    entries = (not is_text(word) or is_error(word) or word.lower() in ("true", "false") for word in words)
    return bool(words) and not any(entries)


def _matrix_columns(table: Table) -> list[int]:
    """The columns without the rows' labels and remarks. If rows and columns have the same names, in the rows' order."""
    columns = list(range(len(table.cells)))
    # pandas and R write row labels under an empty name.
    unnamed = table.names[0] == "0" and table.names[1:2] not in ([], ["1"])
    if len(columns) > 1 and (unnamed or _holds_words(table.cells[0])):
        del columns[0]
        by_name = {table.names[index]: index for index in columns}
        row_names = [str(cell).strip() for cell in table.cells[0]]
        if len(by_name) == len(columns) and sorted(row_names) == sorted(by_name):
            return [by_name[name] for name in row_names]
    # Remarks have a name above them. Without one, a word is more likely a slip.
    while len(columns) > 1 and not table.names[columns[-1]].isdecimal() and _holds_words(table.cells[columns[-1]]):
        del columns[-1]
    return columns
