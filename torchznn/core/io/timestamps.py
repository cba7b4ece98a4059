"""Dates, times of day and durations, as seconds since the first of them."""

import re
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

HOUR = 3600.0
DAY = 24 * HOUR
MONTHS = 12

_DECIMAL_COMMA = r"(:\d\d),(\d+)"  # 12:30:05,5
_PLAIN_CLOCK = re.compile(r"\d+:\d\d(:\d\d)?(\.\d+)?")  # 12:30:05.5, or 30:05.5
_CLOCK_WITH_SUFFIX = re.compile(r"\d\d?:\d\d[\d:.]*\s?([ap]m|z|utc|[-+]\d\d:?\d\d)", re.I)  # 1:30 pm, or 13:30Z
_DATE_OR_CLOCK = re.compile(r"\d:\d\d|\d[-/. ]\w+[-/., ]+\d")
_DAYS_AND_CLOCK = re.compile(r"\d+ days \d\d:[\d:.]+")  # as pandas writes a duration
_UNITS = {"sec": 1.0, "min": 60.0, "hr": HOUR}  # as MATLAB does: 0.5 sec


def may_be_stamp(cell: str) -> bool:
    """Whether a cell has a colon, the marks of a date or a word, none of which a number has."""
    return bool(re.search(r":|\d[-/.]\w+[-/.]\d|[a-zA-Z]{3}| hr", cell))


def readings(cells: "pd.Series") -> list[np.ndarray]:
    """The seconds under each way to read text cells, with NaN where one fails. Day and month may be in either order."""
    import pandas as pd

    filled = cells.dropna()
    first = filled.iloc[0]
    if (unit := first.rpartition(" ")[2]) in _UNITS:
        counts = pd.to_numeric(cells.str.removesuffix(unit).str.replace(",", "."), errors="coerce")
        return [_UNITS[unit] * (counts - counts[filled.index[0]]).to_numpy(float)]
    if _DAYS_AND_CLOCK.fullmatch(first):
        return [_since_first(pd.to_timedelta(cells, errors="coerce"))]
    if "," in "".join(filled):
        cells = cells.str.replace(_DECIMAL_COMMA, r"\1.\2", regex=True)
        first = cells.dropna().iloc[0]
    if _PLAIN_CLOCK.fullmatch(first):
        return _clock_readings(cells, first)
    if _CLOCK_WITH_SUFFIX.fullmatch(first):
        return [_unwrapped(_dates("2000-01-01 " + cells, None), DAY)]
    if not _DATE_OR_CLOCK.search(first):
        return [np.full(len(cells), np.nan)]
    return [_date_reading(cells, first, dayfirst) for dayfirst in _day_orders(first)]


def _clock_readings(cells: "pd.Series", first: str) -> list[np.ndarray]:
    import pandas as pd

    def seconds(full: "pd.Series") -> np.ndarray:
        return _since_first(pd.to_timedelta(cells.mask(short, full), errors="coerce"))

    # Spreadsheets show minutes and seconds as 12:34.5; without a fraction, 12:34 may be hours and minutes too.
    short = np.array([isinstance(cell, str) and cell.count(":") == 1 for cell in cells.to_numpy()])
    if not short.any():
        return [_unwrapped(_since_first(pd.to_timedelta(cells, errors="coerce")), DAY)]
    found = [_unwrapped(seconds("0:" + cells), HOUR if short[cells.notna().to_numpy()].all() else DAY)]
    if "." not in first:
        found.append(_unwrapped(seconds(cells + ":00"), DAY))
    return found


def _unwrapped(times: np.ndarray, period: float) -> np.ndarray:
    """The times of a clock that starts again after `period`. A step back by more than half of that is such a start."""
    known = np.isfinite(times)
    steps = np.diff(times[known], prepend=times[known][:1])
    unwrapped = times.copy()
    unwrapped[known] += period * np.cumsum((steps < -period / 2) & (steps > -period))
    return unwrapped


def _day_orders(first: str) -> list[bool]:
    """Whether the day comes before the month, in each order that the first stamp allows."""
    if re.match(r"\d{4}", first):
        return [False]
    if match := re.search(r"(?<![\d:])(\d\d?)[-/. ](\d\d?)[-/. ]\d", first):
        if int(match[1]) > MONTHS:
            return [True]
        if int(match[2]) > MONTHS:
            return [False]
    return [True] if re.match(r"\d\d?\.\d", first) else [False, True]


def _date_reading(cells: "pd.Series", first: str, dayfirst: bool) -> np.ndarray:
    from pandas.tseries.api import guess_datetime_format

    form = "ISO8601" if re.match(r"\d{4}", first) else guess_datetime_format(first, dayfirst)
    times = _dates(cells, form, dayfirst)
    # One format is quick, but a logger may leave out a fraction of zero.
    return _dates(cells, None, dayfirst) if np.isnan(times).sum() > cells.isna().sum() else times


def _dates(cells: "pd.Series", form: str | None, dayfirst: bool = False) -> np.ndarray:
    import pandas as pd

    return _since_first(pd.to_datetime(cells, format=form or "mixed", dayfirst=dayfirst, utc=True, errors="coerce"))


def _since_first(times: "pd.Series") -> np.ndarray:
    known = times.dropna()
    if not len(known):
        return np.full(len(times), np.nan)
    return (times - known.iloc[0]).dt.total_seconds().to_numpy(float)
