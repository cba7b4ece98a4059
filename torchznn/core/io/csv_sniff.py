"""Where the table is in a text file: its separator, its decimal mark, its header and its rows. pandas parses them."""

import csv
import dataclasses
import re
import statistics
from collections.abc import Callable, Sequence

SPACES = " "
SEPARATORS = ("\t", ";", "|", ",", SPACES)
SAMPLE_LINES = 1000
MISSING = {"", "-", "--", "?", "NA", "na", "N/A", "n/a", "#N/A", "#NV", "<NA>", "None", "none", "NULL", "null"}
MISSING |= {"NaN", "nan", "NAN", "-NaN", "-nan"}

# 1,234 may be a little over one or over a thousand.
THOUSANDS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_NUMBER = re.compile(r"[-+−]?((\d+([.,]\d+|\.)?|[.,]\d+)(e[-+−]?\d+)?|inf(inity)?)", re.I)
_CLOCK = r"\d\d?:\d\d(:\d\d)?([.,]\d+)?\s?([ap]m)?\s?(z|utc|[-+]\d\d:?\d\d)?"
_STAMP = re.compile(rf"\d{{1,4}}([-/.])(\d\d?|[a-z]{{3}})\1\d{{1,4}}(,?[ T]{_CLOCK})?|{_CLOCK}", re.I)


@dataclasses.dataclass
class Layout:
    """`headers` are the rows of names and units, `start` is the first line of data, and `width` its usual length."""

    separator: str
    decimal: str
    headers: list[list[str]]
    start: int
    width: int


def is_value(cell: str) -> bool:
    return len(cell) < 100 and bool(_NUMBER.fullmatch(cell) or _STAMP.fullmatch(cell))


def is_text(cell: str) -> bool:
    return cell not in MISSING and not is_value(cell)


def is_comment(line: str) -> bool:
    """Spreadsheets write errors as #N/A or #DIV/0!, and those are cells."""
    return line.startswith(("#", "%", "//", "```")) and not re.match(r"#(N/A|NV|[A-Z/0]+[!?])", line)


def split(lines: Sequence[str], separator: str) -> dict[int, list[str]]:
    """The cells of each row without the empty ones at its end, by the number of the line that follows it."""
    if separator == SPACES:
        lines = [line.replace("\t", " ") for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows = {}
    for row in reader:
        cells = [" ".join(cell.split()) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        rows[reader.line_num] = cells
    return rows


def _separator(lines: Sequence[str]) -> str | None:
    """The separator that leaves the fewest numbers run together, or None for a single column."""
    garbled = {}
    for separator in SEPARATORS:
        rows = [row for line in lines for row in split([line], separator).values()]
        if 2 * sum(len(row) > 1 and any(map(is_value, row)) for row in rows) >= len(rows):
            texts = [cell for row in rows for cell in row if is_text(cell)]
            garbled[separator] = sum(";" in cell or not re.search(r"[^\W\deE]", cell) for cell in texts)
    return min(garbled, key=garbled.__getitem__, default=None)


def find_layout(lines: Sequence[str]) -> Layout | None:
    """The layout of a file's lines, none of them blank; None if they hold no numbers."""
    sample = lines[:SAMPLE_LINES]
    # The last lines with digits are the ones least likely to be titles.
    numbered = [line for line in sample if re.search(r"\d", line) and not is_comment(line)]
    typical = numbered[len(numbered) // 2 :][-20:]
    if not typical:
        return None
    separator = _separator(typical) or ";"
    layout = _locate(sample, typical, separator)
    # Lines such as 1,5 under a single name are one column with decimal commas.
    single = layout and layout.headers and separator == "," and len(layout.headers[-1]) == 1
    if single and all(_NUMBER.fullmatch(line.strip()) for line in typical):
        return _locate(sample, typical, ";")
    if layout and layout.headers and len(layout.headers[0]) < layout.width:
        layout.headers = []
    return layout


def _locate(sample: Sequence[str], typical: Sequence[str], separator: str) -> Layout | None:
    usual = list(split(typical, separator).values())
    width = max(statistics.multimode(map(len, usual)))
    numeric = [i for i in range(width) if 2 * sum(i < len(row) and is_value(row[i]) for row in usual) >= len(usual)]
    if not numeric:
        return None

    def share(row: list[str], test: Callable[[str], bool]) -> float:
        return sum(test(row[i]) for i in numeric if i < len(row)) / len(numeric)

    # NumPy and MATLAB write the header as a comment.
    uncommented = [line.lstrip("#%/ ") if is_comment(line) else line for line in sample]
    headers: list[list[str]] = []
    start = 0
    for end, row in split(uncommented, separator).items():
        values, texts = share(row, is_value), share(row, is_text)
        comment = is_comment(sample[end - 1])
        named = bool(headers) and len(headers[0]) >= width
        # Names may be numbers, as in "time,1,2", and a title may hold one, as in "Ts,0.1".
        worded = not named and numeric[0] == 0 and bool(row) and is_text(row[0]) and re.fullmatch(r"[^\d#]+", row[0])
        if end == 1 and len(row) > 2 and row == ["", *map(str, range(len(row) - 1))]:
            # pandas numbers unnamed columns, beside its row labels.
            headers, start = [row], end
        elif values > 0.5 and not texts and not comment:
            break
        elif (texts > values or worded) and not (comment and len(row) != width):
            # Rows of text that follow a full one give units or other names; what came before that is a title.
            headers, start = [*headers, row] if named and start == end - 1 else [row], end
    cells = [cell for row in usual for cell in row if _NUMBER.fullmatch(cell)]
    commas = [cell for cell in cells if "," in cell]
    continental = separator == ";" and not any("." in cell for cell in cells)
    decimal = "," if any(continental or not re.fullmatch(THOUSANDS, cell) for cell in commas) else "."
    return Layout(separator, decimal, headers, start, width)
