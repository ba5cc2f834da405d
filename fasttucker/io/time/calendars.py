"""The calendars of climate models, whose dates are labelled by their seconds since 1970."""

from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.notes import require
from fasttucker.io.text.cells import as_text, matches
from fasttucker.io.time.hours import SECOND

_UNITS = "seconds since 1970-01-01"
_YEAR_LENGTHS = {"noleap": 365, "all_leap": 366, "360_day": 360, "julian": 365.25}
_ISO = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d)?)?"


def calendar_of(cells: pd.Series) -> str | None:
    """That of cftime's objects, or 360 days for ISO dates with a 30 February and no 31st."""
    if cells.dtype.kind not in "OU" or not len(cells):
        return None
    if not isinstance(first := cells.iloc[0], str):
        return getattr(first, "calendar", None)
    if not first[:4].isdecimal() or not cells.str.contains("-02-30", regex=False).any():
        return None
    text = as_text(cells)
    # One 30 February is a slip of the hand.
    more = matches(text, r".{4}-02-29.*").any() or matches(text, r".{8}30.*").all()
    fits = matches(text, _ISO).all() and not matches(text, r".{8}31.*").any()
    return "360_day" if more and fits else None


def to_seconds(cells: Any, calendar: str) -> pd.Index:
    cftime = require("cftime")
    parts = cells.astype(str).str.findall(r"\d+")
    moments = [cftime.datetime(*map(int, numbers), calendar=calendar) for numbers in parts]
    return pd.Index(cftime.date2num(moments, _UNITS, calendar), dtype="int64")


def from_seconds(labels: Any, calendar: str, like: Any = None) -> list[Any]:
    """cftime's objects, or text if `like` is text."""
    moments = list(require("cftime").num2date(np.asarray(labels), _UNITS, calendar))
    if not isinstance(like, str):
        return moments
    return [moment.isoformat("T" if "T" in like else " ")[: len(like)] for moment in moments]


def year_length(calendar: str | None) -> float:
    """In days."""
    return _YEAR_LENGTHS.get(calendar or "", 365.2425)


def date_of(tick: int, calendar: str | None) -> Any:
    """The date some microseconds after the start of 1970."""
    return (
        from_seconds([tick // SECOND], calendar)[0] if calendar else pd.Timestamp(tick, unit="us")
    )


def anchor_days(month: int, count: int, offset: str, calendar: str | None) -> np.ndarray:
    """The days of a pandas offset, in microseconds, from a month that counts from the year 0."""
    start = f"{month // 12:04}-{month % 12 + 1:02}-01"
    if calendar is None:
        return pd.date_range(start, periods=count, freq=offset, unit="us").to_numpy().view(np.int64)
    days = require("xarray").date_range(
        start, None, count, offset, calendar=calendar, use_cftime=True
    )
    return days.asi8
