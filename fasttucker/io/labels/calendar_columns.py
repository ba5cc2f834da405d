"""Time that spans several columns, such as year and month, or date and hour."""

import calendar
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.text.cells import cell_error, distinct, is_text, name_key
from fasttucker.io.text.dates import parse_dates, spell_dates

_CHAINS = (
    ("year", "month", "day", "hour", "minute", "second"),
    ("year", "quarter"),
    ("date", "time"),
    ("date", "hour", "minute", "second"),
)
_RANGES = {"year": (1500, 2500), "quarter": (1, 4), "month": (1, 12), "day": (1, 31)}
_RANGES |= {"hour": (0, 24), "minute": (0, 59), "second": (0, 59)}
_UNITS: dict[str, Any] = {"hour": "h", "minute": "m", "second": "s"}
_MONTHS = {
    name.lower(): number
    for names in (calendar.month_name, calendar.month_abbr)
    for number, name in enumerate(names)
    if name
}


def group_columns(names: Sequence[str]) -> list[tuple[str, ...]]:
    """The columns of each mode: those named like the parts of one time make one mode."""
    by_key = {name_key(name): name for name in names}
    for chain in _CHAINS:
        count = next((k for k, part in enumerate(chain) if part not in by_key), len(chain))
        if count > 1:
            group = tuple(by_key[part] for part in chain[:count])
            return list(dict.fromkeys(group if name in group else (name,) for name in names))
    return [(name,) for name in names]


def _roles(frame: pd.DataFrame) -> tuple[str, ...]:
    """What each column means: by its name, or else by its place and content."""
    count, keys = frame.shape[1], tuple(map(name_key, frame.columns))
    if any(keys == chain[:count] for chain in _CHAINS):
        return keys
    first, second = (str(cell).strip() for cell in frame.iloc[0, :2])
    chain = _CHAINS[0 if len(first.removesuffix(".0")) == 4 else 2 if ":" in second else 3]
    if count > len(chain):
        raise ValueError(f"cannot make one time of the columns {', '.join(frame.columns)}")
    return chain[:count]


def combine(frame: pd.DataFrame, day_first: bool | None) -> tuple[pd.DatetimeIndex, bool | None]:
    """The moment of each row, and whether its dates had the day first."""
    columns = dict(zip(_roles(frame), (column for _, column in frame.items()), strict=True))
    numbers: dict[str, Any] = {
        role: _numbers(column, role) for role, column in columns.items() if role in _RANGES
    }
    if "date" in columns:
        days, day_first = _dates(columns["date"], day_first)
    else:
        month = numbers.get("month", 3 * numbers.get("quarter", 1) - 2)
        parts = {"year": numbers["year"], "month": month, "day": numbers.get("day", 1)}
        days = pd.DatetimeIndex(pd.to_datetime(pd.DataFrame(parts), errors="coerce"))
        if days.hasnans:
            raise cell_error(columns["day"], days.isna().argmax(), "is not a day of that month")
    if "time" in columns:
        days += _dates(_with_colons(columns["time"]), None)[0] - pd.Timestamp("1900-01-01")
    for role in _UNITS.keys() & numbers.keys():
        days += pd.to_timedelta(numbers[role], _UNITS[role])
    return days.as_unit("us"), day_first


def separate(
    moments: pd.DatetimeIndex, like: pd.DataFrame, frame: pd.DataFrame, day_first: bool | None
) -> dict[str, Any]:
    """Each column's cells for new moments, spelled as in `frame`, whose rows `like` are nearby."""
    columns = dict(zip(_roles(like), like.columns, strict=True))
    # Where hours run from 1 to 24, midnight belongs to the day before.
    late = int("hour" in columns and _numbers(frame[columns["hour"]], "hour").max() == 24)
    moments = moments - pd.Timedelta(hours=late)
    cells: dict[str, Any] = {}
    for role, name in columns.items():
        if role == "date":
            cells[name] = spell_dates(moments.normalize(), like[name], frame[name], day_first)
        elif role == "time":
            clocks = spell_dates(moments, _with_colons(like[name]), _with_colons(frame[name]), None)
            dotted = ":" not in str(like[name].iloc[0])
            cells[name] = [clock.replace(":", ".") if dotted else clock for clock in clocks]
        else:
            numbers = getattr(moments, role).to_numpy() + late * (role == "hour")
            cells[name] = _spell_part(numbers, distinct(frame[name])[1])
    return cells


def _with_colons(clocks: pd.Series) -> pd.Series:
    """18.00.00 as 18:00:00."""
    text = clocks.astype(str)
    return text if ":" in text.iloc[0] else text.str.replace(".", ":", regex=False)


def _spell_part(numbers: np.ndarray, seen: pd.Series) -> Any:
    if not is_text(seen):
        return numbers
    if seen.str.lower().isin(list(_MONTHS)).any():
        names = calendar.month_name if seen.str.len().max() > 3 else calendar.month_abbr
        return [names[number] for number in numbers]
    width = 2 if seen.str.match(r"0\d").any() else 1
    prefix = seen.iloc[0][0] if seen.iloc[0][0] in "Qq" else ""
    return [f"{prefix}{number:0{width}}" for number in numbers]


def _dates(column: pd.Series, day_first: bool | None) -> tuple[pd.DatetimeIndex, bool | None]:
    codes, cells = distinct(column)

    def complain(bad: np.ndarray, problem: str) -> ValueError:
        return cell_error(column, np.argmax(bad[codes]), problem)

    found = parse_dates(cells, True, day_first, complain)
    if found is None:
        raise cell_error(column, 0, "is not a date or a time of day")
    return found[0].tz_localize(None)[codes], found[1]


def _numbers(column: pd.Series, role: str) -> np.ndarray:
    codes, cells = distinct(column)
    if is_text(cells):
        names = _MONTHS if role == "month" else {}
        cells = pd.Series([names.get(cell, cell.removeprefix("q")) for cell in cells.str.lower()])
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)[codes]
    low, high = _RANGES[role]
    if (wrong := ~((numbers >= low) & (numbers <= high) & (numbers == numbers.round()))).any():
        raise cell_error(column, wrong.argmax(), f"is not a whole {role} from {low} to {high}")
    return numbers.astype(np.int64)
