"""Time that spans several columns, such as year and month, or date and hour."""

import calendar
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.text import (
    BadCells,
    cell_error,
    distinct,
    distinct_lines,
    is_text,
    matches,
    name_key,
    spell_like,
)
from fasttucker.io.time.formats import Dates, parse_dates, spell_dates

_CHAINS = (
    ("year", "month", "day", "hour", "minute", "second"),
    ("year", "quarter"),
    ("date", "time"),
    ("date", "hour", "minute", "second"),
    ("year", "day of year", "hour", "minute", "second"),
)
_ALIASES = {
    "year": ("yr", "yyyy", "yy"),
    "month": ("mo", "mm", "mon", "mnth"),
    "day": ("dy", "dd", "da"),
    "day of year": ("doy", "dayofyear", "yday", "jday", "julian day", "jd"),
    "date": ("yyyymmdd",),
    "hour": ("hr", "hh", "hhmm", "hrmn", "hour minute"),
    "minute": ("mm", "min", "mn", "mi"),
    "second": ("sec", "ss"),
}
RANGES = {"year": (1500, 2500), "quarter": (1, 4), "month": (1, 12), "day": (1, 31)}
RANGES |= {"day of year": (1, 366), "hour": (0, 24), "minute": (0, 59), "second": (0, 59)}
_NO_DAY = pd.Timestamp("1900-01-01")
_NAMES: dict[str, Any] = {
    "month": (calendar.month_name, calendar.month_abbr),
    "day of week": (calendar.day_name, calendar.day_abbr),
}
# Each part's names, in full or short, and the number that each stands for.
NUMBERED = {
    role: {name.lower(): number for own in lists for number, name in enumerate(own) if name}
    for role, lists in _NAMES.items()
}


def time_columns(names: Sequence[str], known: Any = ()) -> dict[str, str]:
    """The columns that are named like the parts of one time, or are `known` to be, by role."""
    keys = {name: name_key(name).lstrip("# ") for name in names} | dict(known)
    found = []
    for chain in _CHAINS:
        columns: dict[str, str] = {}
        for role in chain:
            named = [n for key in (role, *_ALIASES.get(role, ())) for n in names if keys[n] == key]
            if not (free := [name for name in named if name not in columns.values()]):
                break
            columns[role] = free[0]
        found.append(columns if len(columns) > 1 else {})
    # A date says more than any of its own parts.
    return max(found, key=lambda columns: ("date" in columns, len(columns)))


def group_columns(names: Sequence[str], frame: pd.DataFrame) -> list[tuple[str, ...]]:
    """The columns of each mode: those named like the parts of one time make one mode."""
    columns = time_columns(names)
    if "day" in columns:
        days, months = (part_numbers(frame[columns[role]], role) for role in ("day", "month"))
        # A year of 360 days is a full grid of months and days, and no calendar of ours.
        if 30 in days[months == 2] and 31 not in days:
            columns = {}
    group = tuple(columns.values())
    return list(dict.fromkeys(group if name in group else (name,) for name in names))


def part_numbers(column: pd.Series, role: str) -> np.ndarray:
    """The cells as that part of a time, or NaN where they cannot be."""
    numbers = _cell_numbers(column, role)
    if role == "hour" and _is_clock(numbers):
        numbers = numbers // 100 + numbers % 100 / 60
    low, high = RANGES[role]
    fits = (low <= numbers) & (numbers <= high) & ((numbers % 1 == 0) | (role == "hour"))
    return np.where(fits, numbers, np.nan)


def part_held(column: pd.Series, moments: Any) -> str | None:
    """The part of the moments that a column repeats, whatever number it counts from."""
    for role in (*RANGES, "day of week"):
        named = name_key(column.name) in (role, *_ALIASES.get(role, ()))
        if not np.ptp(_lead(column, moments, role)) and (named or np.ptp(_part(moments, role))):
            return role
    return None


def spell_held(role: str, moments: Any, like_moments: Any, like: pd.Series, seen: pd.Series) -> Any:
    """Cells for a column that repeats a part of the moments, as `like` does for its own."""
    numbers = _part(moments, role) + _lead(like, like_moments, role)
    if role == "day of week":
        first = 7 in _cell_numbers(seen, role)
        numbers = (numbers - first) % 7 + first
    return _spell_part(numbers, seen, role)


def read_dates(cells: pd.DataFrame, is_time: bool, day_first: bool | None) -> Dates | None:
    """`parse_dates` for distinct lines of one column or several."""
    if cells.shape[1] == 1:
        return parse_dates(cells.iloc[:, 0], is_time, day_first)
    columns = {role: cells[name] for role, name in _roles(cells).items()}
    numbers: Any = {role: part_numbers(columns[role], role) for role in RANGES if role in columns}
    for role in numbers:
        if (wrong := np.isnan(numbers[role])).any():
            problem = "is not a whole {} from {} to {}".format(role, *RANGES[role])
            raise cell_error(columns[role], wrong, problem)
    if "date" in columns:
        days, day_first = dates_of(columns["date"], day_first)
    else:
        month = numbers.get("month", 3 * numbers.get("quarter", 1) - 2)
        parts = {"year": numbers["year"], "month": month, "day": numbers.get("day", 1)}
        days = pd.DatetimeIndex(pd.to_datetime(pd.DataFrame(parts), "coerce"))
        if days.hasnans:
            raise cell_error(columns["day"], days.isna(), "is not a day of that month")
    if "time" in columns:
        days += dates_of(_with_colons(columns["time"]), None)[0].tz_localize(None) - _NO_DAY
    minutes = 60 * numbers.get("hour", 0)
    # A third of an hour is written 0.33.
    if np.all(abs(minutes - np.round(minutes)) < 0.31):
        minutes = np.round(minutes)
    minutes += numbers.get("minute", 0) + 1440 * (numbers.get("day of year", 1) - 1)
    clock = pd.to_timedelta(60 * minutes + numbers.get("second", 0), "s").round("s")
    return (days.tz_localize(None) + clock).as_unit("us"), day_first


def dates_of(columns: Any, day_first: bool | None) -> Dates:
    """Those of each line of one column or several."""
    with distinct_lines(pd.DataFrame(columns)) as (codes, cells):
        if found := read_dates(cells, True, day_first):
            return found[0][codes], found[1]
        raise BadCells(True, "is not a date or a time of day")


def spell_lines(moments: Any, like: Any, seen: Any, day_first: bool | None) -> dict[str, Any]:
    """Each column's cells for new moments, as in the lines `seen`, of which `like` are nearby."""
    if seen.shape[1] == 1:
        return {name: spell_dates(moments, like[name], seen[name], day_first) for name in seen}
    columns = _roles(seen)
    # Where hours run up to 24, midnight belongs to the day before.
    late = "hour" in columns and 24 in part_numbers(seen[columns["hour"]], "hour")
    days = (moments - np.timedelta64(late, "us")).normalize()
    hours = (moments - days).total_seconds().to_numpy() / 3600
    cells = {}
    for role, name in columns.items():
        if role == "date":
            cells[name] = spell_dates(days, like[name], seen[name], day_first)
        elif role == "time":
            clocks = spell_dates(moments, _with_colons(like[name]), _with_colons(seen[name]), None)
            mark = ":" if ":" in str(like[name].iloc[0]) else "."
            cells[name] = [clock.replace(":", mark) for clock in clocks]
        else:
            numbers = _part(moments if role in ("minute", "second") else days, role)
            if role == "hour":
                numbers = hours // 1 if "minute" in columns else hours.round(6)
                if _is_clock(_cell_numbers(seen[name], role)):
                    numbers = 100 * (hours // 1) + moments.minute.to_numpy()
            cells[name] = _spell_part(numbers, seen[name], role)
    return cells


def _roles(frame: Any) -> dict[str, str]:
    """What each column means: by its name, or else by its place and content."""
    names = list(frame)
    first, second = (frame[name][:20].astype(str).str.strip() for name in names[:2])
    chain = tuple(time_columns(names))
    if list(time_columns(names).values()) != names:
        chain = _CHAINS[2 if matches(second, ".*:.*").any() else 3]
        if matches(first, r".{4}(\.0)?").any():
            chain = _CHAINS[4 * np.any(_cell_numbers(frame[names[1]], "") > 53)]
    # A time of day in digits, such as 930, is read as hours are.
    is_dotted = matches(second, r"\d+\.\d\d").all()
    if "time" in chain and matches(second, r"\d+([.,]\d+)?").all() and not is_dotted:
        chain = ("date", "hour")
    if len(names) > len(chain):
        raise ValueError(f"cannot make one time of the columns {', '.join(names)}")
    return dict(zip(chain, names, strict=False))


def _part(moments: Any, role: str) -> np.ndarray:
    return getattr(moments, role.replace(" ", "_")).to_numpy()


def _lead(column: pd.Series, moments: Any, role: str) -> np.ndarray:
    lead = _cell_numbers(column, role) - _part(moments, role)
    return lead % 7 if role == "day of week" else lead


def _with_colons(clocks: pd.Series) -> pd.Series:
    """18.00.00 as 18:00:00."""
    text = clocks.astype(str)
    return text if ":" in text.iloc[0] else text.str.replace(".", ":")


def _spell_part(numbers: np.ndarray, column: pd.Series, role: str) -> Any:
    seen = distinct(column)[1]
    if not is_text(seen):
        return numbers
    if role in _NAMES and matches(seen, r"\pL+").any():
        names = _NAMES[role][matches(seen, ".{0,3}").all().item()]
        return [names[int(number)] for number in numbers]
    prefix = seen[0][0] * (seen[0][0] in "Qq")
    return prefix + spell_like(numbers, seen, "g")


def _cell_numbers(column: pd.Series, role: str) -> np.ndarray:
    codes, cells = distinct(column)
    if is_text(cells):
        lowered = (str(cell).lower().replace(",", ".") for cell in cells.tolist())
        cells = pd.Series([NUMBERED.get(role, {}).get(x, x.removeprefix("q")) for x in lowered])
    return pd.to_numeric(cells, "coerce").to_numpy(float, na_value=np.nan)[codes]


def _is_clock(hours: np.ndarray) -> Any:
    """Loggers write half past nine as 930."""
    return np.any(hours >= 100) and not np.any(hours % 100 >= 60)
