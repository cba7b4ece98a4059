"""Dates and times of day, as seconds since the first of them."""

import re
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

HOUR = 3600.0
DAY = 24 * HOUR
MONTHS = 12


def readings(cells: "pd.Series") -> list[np.ndarray]:
    """The seconds under each way to read text cells, with NaN where one fails. Day and month may be in either order."""
    cells = cells.str.replace(r"(:\d\d),(\d+)", r"\1.\2", regex=True)
    first = cells.dropna().iloc[0]
    if re.fullmatch(r"\d+:\d\d(:\d\d)?(\.\d+)?", first):
        return _clock_readings(cells, first)
    if re.fullmatch(r"\d\d?:\d\d[\d:.]*\s?([ap]m|z|utc|[-+]\d\d:?\d\d)", first, re.I):
        return [_unwrapped(_dates("2000-01-01 " + cells, None), DAY)]
    if not re.search(r"\d:\d\d|\d[-/. ]\w+[-/., ]+\d", first):
        return [np.full(len(cells), np.nan)]
    return [_date_reading(cells, first, dayfirst) for dayfirst in _day_orders(first)]


def _clock_readings(cells: "pd.Series", first: str) -> list[np.ndarray]:
    import pandas as pd

    def seconds(full: "pd.Series") -> np.ndarray:
        return _since_first(pd.to_timedelta(cells.mask(short, full), errors="coerce"))

    # Spreadsheets show minutes and seconds as 12:34.5; without a fraction, 12:34 may be hours and minutes too.
    short = cells.str.count(":") == 1
    found = [_unwrapped(seconds("0:" + cells), HOUR if short[cells.notna()].all() else DAY)]
    if short.any() and "." not in first:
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
