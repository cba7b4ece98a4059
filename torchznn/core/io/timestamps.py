"""Dates and times of day, as seconds since the first of them."""

import warnings
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


def readings(cells: "pd.Series") -> list[np.ndarray]:
    """The seconds under each way to read text cells, with NaN where one fails. Day and month may be in either order."""
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    def seconds(times: "pd.Series") -> np.ndarray:
        known = times.dropna()
        return (times - known.iloc[0]).dt.total_seconds().to_numpy(float) if len(known) else np.full(len(times), np.nan)

    def dates(form: str | None, dayfirst: bool = False) -> np.ndarray:
        return seconds(pd.to_datetime(cells, format=form or "mixed", dayfirst=dayfirst, utc=True, errors="coerce"))

    cells = cells.str.replace(r"(:\d\d),(\d+)", r"\1.\2", regex=True)
    first = cells.dropna().iloc[:1]
    if first.str.fullmatch(r"\d+:\d\d(:\d\d)?(\.\d+)?").all():
        # Spreadsheets show minutes and seconds as 12:34.5; without a fraction, 12:34 may be hours and minutes too.
        short = cells.str.count(":") == 1
        forms = ["0:" + cells] + ([] if "." in first.iloc[0] else [cells + ":00"])
        return [seconds(pd.to_timedelta(cells.mask(short, form), errors="coerce")) for form in forms]
    if not first.str.contains(r"\d:\d\d|\d[-/. ]\w+[-/., ]+\d").all():
        return [np.full(len(cells), np.nan)]
    year_first, dotted = first.str.match(r"\d{4}").all(), first.str.match(r"\d\d?\.\d").all()
    found = []
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for dayfirst in [False] if year_first else [True] if dotted else [False, True]:
            times = dates("ISO8601" if year_first else guess_datetime_format(first.iloc[0], dayfirst), dayfirst)
            # One format is quick, but a logger may leave out a fraction of zero.
            found.append(dates(None, dayfirst) if np.isnan(times).sum() > cells.isna().sum() else times)
    return found
