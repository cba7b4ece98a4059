"""Delimited text: which lines are data, handed to pandas to parse."""

import io
import re
from pathlib import Path

import numpy as np

from torchznn.core.errors import InputError
from torchznn.core.io.csv_sniff import MISSING, SAMPLE_LINES, SPACES, find_layout, is_comment, is_text, is_value, split
from torchznn.core.io.files import existing_file, reading

MAX_TEXT_BYTES = 2**30
MAX_COLUMNS = 20_000


def parse(file: Path) -> tuple[list[list[str]], list[np.ndarray], np.ndarray, str, list[str]]:
    """The columns' labels and cells, the line of each row, the decimal mark, and notes on what was left out."""
    import pandas as pd

    with reading(file, "text"):
        lines = existing_file(file, MAX_TEXT_BYTES).read_text("utf-8-sig", errors="replace").split("\n")
    if any("\0" in line for line in lines[:100]):
        raise InputError(f"{file} is not UTF-8 text, a .mat, an .npz or an .npy file. Save it as 'CSV UTF-8'.")
    filled = np.flatnonzero([bool(line.strip(' \t,;|"\x1a\xa0')) for line in lines])
    with reading(file, "a table"):
        if any(len(lines[i]) > 50 * MAX_COLUMNS for i in filled[:100]):
            raise InputError(f"{file} has a line longer than the limit of {50 * MAX_COLUMNS:,} characters.")
        layout = find_layout([lines[i] for i in filled[:SAMPLE_LINES]])
    kept = [i for i in filled[layout.start :].tolist() if not is_comment(lines[i])] if layout else []
    if not layout or not kept:
        raise InputError(f"{file} holds no rows of numbers.")

    def cells_of(line: int) -> list[str]:
        return split([lines[line]], layout.separator)[1]

    notes = []
    if is_value(cells_of(kept[0])[0]):
        # A total or a closing remark starts with a word where the data has a number.
        while is_text(word := cells_of(kept[-1])[0]) and re.match(r"\W*[^\W\d]{2}", word):
            notes.append(f"Line {kept[-1] + 1}, {lines[kept.pop()]!r:.60}, is not data and was left out.")
    blank = np.setdiff1d(np.arange(kept[0], kept[-1]), filled, assume_unique=True)
    if layout.width == 1 and 3 * len(blank) < len(kept):
        # In a single column, a blank line is how a spreadsheet writes an empty cell.
        kept = sorted(kept + blank.tolist())
    elif len(blank) and 3 * len(blank) < len(kept):
        notes.append(f"{len(blank)} blank row(s) inside the data were skipped, the first at line {blank[0] + 1}.")
    named = max(map(len, layout.headers), default=0)
    width = max(named, layout.width)
    require_columns(file, width)
    # Empty cells at the end of a line are dropped, so that only a row with too many values is too long.
    ending = " \t" + layout.separator
    body = "\n".join([lines[i].rstrip(ending) for i in kept]) + "\n"
    if '""\n' in body:
        body = re.sub(rf'(?<=[^{ending}"])("?)(?:[{ending}]++"")++[{ending}]*+$', r"\1", body, flags=re.M)
    with reading(file, "a table"):
        try:
            if len(cells_of(kept[0])) > width:
                raise pd.errors.ParserError("Expected fewer fields in line 1")
            frame = pd.read_csv(
                io.BytesIO(body.encode()),
                sep=r"\s+" if layout.separator == SPACES else layout.separator,
                decimal=layout.decimal if layout.separator != layout.decimal else ".",
                names=range(width),
                na_values=MISSING,
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            if not (match := re.search(r"fields in line (\d+)", str(error))):
                raise
            line = kept[int(match[1]) - 1]
            raise InputError(
                f"{file}, line {line + 1}: {lines[line]!r:.80} has more cells than the {width} of the other rows."
            ) from None
    if layout.separator == SPACES:
        # Spaces do not show which cell of a short row is the empty one.
        short = [len(lines[i].split()) < layout.width for i in kept[: len(frame)]]
        frame = frame.mask(pd.Series(short), axis=0) if any(short) else frame
    labels = [[row[i] for row in layout.headers if i < len(row) and row[i]] or [str(i)] for i in range(width)]
    return labels, [frame[i].to_numpy() for i in frame], np.array(kept) + 1, layout.decimal, notes


def require_columns(file: Path, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{file} has {count:,} columns, and the limit is {MAX_COLUMNS:,}.")
