"""The one reader of numeric columns and matrices: delimited text, .mat, .npz and .npy."""

import dataclasses
import numbers
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchznn.core.errors import InputError
from torchznn.core.io import timestamps
from torchznn.core.io.csv_parse import parse, require_columns
from torchznn.core.io.csv_sniff import MISSING, THOUSANDS, is_text
from torchznn.core.io.files import PathLike, existing_file, read_arrays, reading

if TYPE_CHECKING:
    import pandas as pd

MAX_STRUCT_DEPTH = 20
ARRAY_SUFFIXES = (".mat", ".npz", ".npy")

Key = str | int


@dataclasses.dataclass
class Table:
    """The columns of a file. They are converted on demand, so text in a column that nobody uses does no harm.

    A key is a column's number from 0, or its name. Letter case, spaces, underscores and a unit in brackets need not
    match. The name of a matrix in a .mat or .npz file stands for all its columns.
    """

    file: Path
    labels: list[list[str]]  # for each column, its name and then what else it answers to
    cells: list[np.ndarray]
    lines: np.ndarray | None = None  # for each row of a text file, its line
    decimal: str = "."
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [labels[0] for labels in self.labels]

    def place(self, row: int) -> str:
        """Where a user finds a row."""
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def listing(self) -> str:
        """A sentence for messages that says which columns there are."""
        if self.names == [str(i) for i in range(len(self.names))]:
            return f"It has no names above its columns, so give their numbers, 0 to {len(self.names) - 1}."
        listed = ", ".join(f"{name!r:.60}" for name in self.names[:40]) + ", ..." * (len(self.names) > 40)
        return f"Its columns, which are also numbered from 0, are {listed}."

    def find(self, keys: Key | Sequence[Key]) -> list[int]:
        """The numbers of the columns that one key or several stand for."""
        if np.iterable(keys) and not isinstance(keys, str):
            return [index for key in keys for index in self.find(key)]
        if isinstance(keys, str):
            for same in (str.__eq__, _alike, lambda label, key: _alike(re.sub(r"[(\[].*[)\]]$", "", label), key)):
                found = [i for i, labels in enumerate(self.labels) if any(same(label, keys) for label in labels)]
                matrix = self.lines is None and len({self.labels[i][-1] for i in found}) == 1
                if len(found) == 1 or matrix:
                    return found
                if found:
                    raise InputError(f"{keys!r} fits columns {found} of {self.file}; give a number. {self.listing()}")
        index = int(keys) if isinstance(keys, str) and keys.isdecimal() else keys
        whole = isinstance(index, numbers.Integral) and not isinstance(index, bool)
        if whole and index in range(-len(self.cells), len(self.cells)):
            return [int(index) % len(self.cells)]
        raise InputError(f"{self.file} has no column {keys!r:.80}. {self.listing()}")

    def numbers(self, keys: Key | Sequence[Key], rows: slice = slice(None)) -> np.ndarray:
        """Columns as float64, of shape (rows, columns), with NaN for an empty cell."""
        found = self.find(keys)
        self.length(found)
        return np.stack([self._numbers(index, rows) for index in found], axis=1)

    def length(self, keys: Key | Sequence[Key]) -> int:
        """The number of rows, which the columns must share."""
        lengths = {self.labels[index][-1]: len(self.cells[index]) for index in self.find(keys)}
        if len(set(lengths.values())) > 1:
            sizes = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise InputError(f"The columns of {self.file} must have as many rows as each other; {sizes}.")
        return max(lengths.values(), default=0)

    def times(self, keys: Key | Sequence[Key], rows: slice = slice(None)) -> np.ndarray:
        """A column of numbers as it is, or one of stamps as seconds since the first. Date and time may be two keys."""
        found = self.find(keys)
        if len(found) not in (1, 2) or (len(found) == 2 and any(self.cells[i].dtype.kind != "O" for i in found)):
            raise InputError(f"The time must be one column, or a date's and a time of day's; got {keys!r:.80}.")
        index = found[-1]
        values = self.cells[index][rows]
        if values.dtype.kind in "Mm":
            return (values - values[~np.isnat(values)][:1].reshape(-1)) / np.timedelta64(1, "s")
        if values.dtype.kind not in "OU":
            return self._numbers(index, rows)
        text = self._text(index, rows)
        if len(found) == 2:
            text = self._text(found[0], rows) + " " + text
        if not text.dropna().iloc[:1].str.contains(r":|\d[-/.]\w+[-/.]\d|[a-zA-Z]{3}").any():
            return self._numbers(index, rows)
        options = timestamps.readings(text)
        whole = [times for times in options if np.isnan(times).sum() == text.isna().sum()]
        if not whole:
            best = min(options, key=lambda times: np.isnan(times).sum())
            raise self._refuse(index, text, np.isnan(best) & text.notna(), "which is neither a number nor a time stamp")
        forward = [times for times in whole if not (np.diff(times) < 0).any()] or whole[:1]
        forward.sort(key=_unevenness)
        # A log that passes midnight seems, under the wrong order of day and month, to pause for a month.
        evident = 10 * _unevenness(forward[0]) < _unevenness(forward[-1])
        if not evident and (unclear := np.abs(forward[0] - forward[-1]) > 0).any():
            raise self._refuse(index, text, unclear, "which can be read in two ways; write 2024-12-31 23:59:59")
        return forward[0]

    def _text(self, index: int, rows: slice) -> "pd.Series":
        import pandas as pd

        cells = pd.Series(self.cells[index], dtype=object).iloc[rows]
        text = cells.map(lambda cell: str(cell).strip(), na_action="ignore").astype(object)
        return text.mask(text.isin(MISSING))

    def _refuse(self, index: int, text: "pd.Series", bad: Any, why: str) -> InputError:
        row = text.index[np.asarray(bad).argmax()]
        return InputError(
            f"{self.file}, {self.place(row)}: column {self.names[index]!r} holds {text[row]!r:.60}, {why}."
        )

    def _numbers(self, index: int, rows: slice) -> np.ndarray:
        import pandas as pd

        values = self.cells[index][rows]
        if values.dtype.kind in "biuf":
            return values.astype(np.float64)
        if values.dtype.kind not in "OU":
            raise InputError(f"{self.names[index]!r} in {self.file} must hold real numbers; it holds {values.dtype}.")
        text = self._text(index, rows)
        if text.isna().all():
            return np.full(len(text), np.nan)
        # A mark that is not the file's decimal mark is one only if it cannot be grouping thousands.
        marked = text.str.contains("." if self.decimal == "," else ",", regex=False, na=False)
        mixed = text.str.contains(self.decimal, regex=False, na=False).any()
        if marked.any() and (mixed or text[marked].str.fullmatch(THOUSANDS).all()):
            why = "whose decimal mark is unclear; save numbers with one decimal mark and no thousands separators"
            raise self._refuse(index, text, marked, why)
        plain = text.str.replace(",", ".").str.replace("−", "-").str.lower()
        plain = plain.mask(plain == "true", "1").mask(plain == "false", "0")
        if (bad := pd.to_numeric(plain, errors="coerce").isna() & text.notna()).any():
            raise self._refuse(index, text, bad, "which is not a number; correct it or empty the cell")
        return plain.to_numpy().astype(np.float64)


def _unevenness(times: np.ndarray) -> float:
    steps = np.diff(times)
    steps = steps[steps > 0]
    return float(steps.max() / np.median(steps)) if len(steps) else 1.0


def _alike(label: str, key: str) -> bool:
    return re.sub(r"[\s_]", "", label).casefold() == re.sub(r"[\s_]", "", key).casefold()


def _read_text(file: Path) -> Table:
    return Table(file, *parse(file))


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


def read_table(path: PathLike) -> Table:
    """The columns of delimited text, or the vectors and the matrices' columns of a .mat, .npz or .npy file.

    Time runs along the longer side of a matrix, or along the side that is as long as the file's longest vector.

    >>> _ = open("log.csv", "w").write("Oven\\nTime (s);Heat\\n0;1,5\\n2;\\n")
    >>> read_table("log.csv").numbers(["time", "heat"]).tolist()
    [[0.0, 1.5], [2.0, nan]]
    """
    file = existing_file(path)
    if file.suffix.lower() not in ARRAY_SUFFIXES:
        return _read_text(file)
    arrays = {name: np.atleast_1d(value.squeeze()) for name, value in _variables(file).items()}
    vector = max((len(value) for value in arrays.values() if value.ndim == 1), default=0)
    table = Table(file, [], [])
    for name, value in arrays.items():
        field = name.rpartition(".")[2]
        if value.ndim == 1:
            table.labels.append([name, field, name])
            table.cells.append(value)
        elif value.ndim == 2:
            upright = len(value) == vector if vector in value.shape else len(value) >= value.shape[1]
            columns = value.T if upright else value
            require_columns(file, len(table.cells) + len(columns))
            table.labels += [[f"{name}[{i}]", field, name] for i in range(len(columns))]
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

    Titles, a header and a first column of labels are left out. `name` picks an array of a .mat or .npz file.

    >>> _ = open("weights.txt", "w").write("0 -1\\n-1 0\\n")
    >>> read_matrix("weights.txt").tolist()
    [[0.0, -1.0], [-1.0, 0.0]]
    """
    file = existing_file(path)
    if file.suffix.lower() in ARRAY_SUFFIXES:
        arrays = {key: value for key, value in _variables(file).items() if value.dtype.kind in "biufc"}
        if file.suffix.lower() == ".npy":
            name = None
        matching = [key for key in arrays if key == name] or [key for key in arrays if not name or _alike(key, name)]
        chosen = [key for key in matching if arrays[key].size > 1] or matching
        if len(chosen) != 1:
            wanted = f"one array named {name!r}" if name else "one array of numbers"
            raise InputError(f"{file} must hold {wanted}; it holds {', '.join(arrays) or 'none'}.")
        return finite_numbers(arrays[chosen[0]], f"{chosen[0]} in {file}")
    table = _read_text(file)
    columns = list(range(len(table.cells)))
    # pandas and R write row labels under an empty name.
    unnamed = table.names[0] == "0" and table.names[1:2] not in ([], ["1"])
    if unnamed or (len(columns) > 1 and all(isinstance(cell, str) and is_text(cell) for cell in table.cells[0])):
        del columns[0]
    matrix = table.numbers(columns)
    matrix = matrix[:, np.isfinite(matrix).any(0).argmax() :]
    if not np.isfinite(matrix).all():
        row = int(np.isfinite(matrix).all(1).argmin())
        raise InputError(f"{file}, {table.place(row)}: each row must hold {matrix.shape[1]} finite numbers.")
    return matrix
