"""The one writer of CSV files, in which text stays text."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchznn.core.io.files import atomic

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """Write the table, with its index as the first column."""
    import pandas as pd

    table = table.reset_index(allow_duplicates=True)
    for position, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            cells = [_as_text(cell) for cell in table.iloc[:, position]]
            table.isetitem(position, pd.Series(cells, dtype=object))
    header = [_as_text(str(name)) for name in table.columns]
    with atomic(path) as scratch:
        # The csv module quotes only those line breaks that are part of its own terminator.
        table.to_csv(scratch, header=header, index=False, lineterminator="\r\n", compression=None)
