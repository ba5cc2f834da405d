"""The calendars of climate models, whose dates are labelled by their seconds since 1970."""

from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.notes import require
from fasttucker.io.text import matches

_UNITS = "seconds since 1970-01-01"
_ISO = r"\d{4}-\d\d-(?:[012]\d|30)(?:[ T]\d\d:\d\d(?::\d\d)?)?"


def calendar_of(cells: pd.Series) -> str | None:
    """That of cftime's objects, or 360 days for ISO dates with a 30 February and no 31st."""
    first = cells.iloc[0]
    if not (isinstance(first, str) and cells.str.contains("-02-30", regex=False).any()):
        return getattr(first, "calendar", None)
    # One 30 February is a slip of the hand.
    more = matches(cells, r".{4}-02-29.*").any() or matches(cells, r".{8}30.*").all()
    return "360_day" if more and matches(cells, _ISO).all() else None


def to_seconds(cells: Any, calendar: str) -> pd.Index:
    cftime = require("cftime")
    parts = cells.astype(str).str.findall(r"\d+")
    moments = [cftime.datetime(*map(int, numbers), calendar=calendar) for numbers in parts]
    return pd.Index(cftime.date2num(moments, _UNITS, calendar), dtype="int64")


def from_seconds(labels: Any, calendar: str | None, like: Any = None) -> Any:
    """cftime's objects, or text if `like` is text. Without a calendar, pandas' own."""
    if not calendar:
        return pd.to_datetime(labels, unit="s")
    moments = require("cftime").num2date(np.asarray(labels), _UNITS, calendar)
    if not isinstance(like, str):
        return moments
    return [moment.isoformat("T" if "T" in like else " ")[: len(like)] for moment in moments]


def anchor_days(year: int, count: int, offset: str, calendar: str | None) -> Any:
    """The days of a pandas offset, in microseconds, from the start of a year."""
    start = f"{year:04}-01-01"
    if calendar:
        return (
            require("xarray")
            .date_range(start, None, count, offset, calendar=calendar, use_cftime=True)
            .asi8
        )
    return pd.date_range(start, periods=count, freq=offset, unit="us").values.view(int)
