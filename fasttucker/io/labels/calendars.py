"""The calendars of climate models, whose dates are labelled by their seconds since 1970."""

from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.extras import require
from fasttucker.io.text.cells import as_text, matches

_UNITS = "seconds since 1970-01-01"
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


def to_seconds(cells: pd.Series, calendar: str) -> pd.Index:
    cftime = require("cftime")
    parts = cells.astype(str).str.findall(r"\d+")
    moments = [cftime.datetime(*map(int, numbers), calendar=calendar) for numbers in parts]
    return pd.Index(np.asarray(cftime.date2num(moments, _UNITS, calendar), np.int64))


def from_seconds(labels: pd.Index, calendar: str, like: Any = None) -> list[Any]:
    """cftime's objects, or text if `like` is text."""
    moments = list(require("cftime").num2date(labels.to_numpy(), _UNITS, calendar))
    if not isinstance(like, str):
        return moments
    return [moment.isoformat("T" if "T" in like else " ")[: len(like)] for moment in moments]
