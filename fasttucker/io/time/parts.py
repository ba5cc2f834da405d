"""Time that spans several columns, such as year and month, or date and hour."""

import calendar
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.text.cells import cell_error, distinct, is_text, name_key
from fasttucker.io.time.formats import parse_dates, spell_dates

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
_RANGES = {"year": (1500, 2500), "quarter": (1, 4), "month": (1, 12), "day": (1, 31)}
_RANGES |= {"day of year": (1, 366), "hour": (0, 24), "minute": (0, 59), "second": (0, 59)}
_SECONDS = {"hour": 3600, "minute": 60, "second": 1}
_NAMES: dict[str, Any] = {
    "month": (calendar.month_name, calendar.month_abbr),
    "day of week": (calendar.day_name, calendar.day_abbr),
}
# Each part's names, in full or short, and the number that each stands for.
NUMBERED = {
    role: {name.lower(): number for own in lists for number, name in enumerate(own) if name}
    for role, lists in _NAMES.items()
}


def time_columns(names: Sequence[str], known: dict[str, str] | None = None) -> dict[str, str]:
    """The columns that are named like the parts of one time, or are `known` to be, by role."""
    keys = {name: name_key(name).lstrip("# ") for name in names} | (known or {})
    found = []
    for chain in _CHAINS:
        columns: dict[str, str] = {}
        for role in chain:
            free = [name for name in names if name not in columns.values()]
            named = [n for key in (role, *_ALIASES.get(role, ())) for n in free if keys[n] == key]
            if not named:
                break
            columns[role] = named[0]
        found.append(columns)
    # A date says more than any of its own parts.
    return max((x for x in found if len(x) > 1), key=lambda x: ("date" in x, len(x)), default={})


def part_held(column: pd.Series, moments: Any) -> str | None:
    """The part of the moments that a column repeats, whatever number it counts from."""
    for role in (*_RANGES, "day of week"):
        part = _part(moments, role)
        apart = _cell_numbers(column, role) - part
        apart = apart % 7 if role == "day of week" else apart
        named = name_key(column.name) in (role, *_ALIASES.get(role, ()))
        if np.ptp(apart) == 0 and (named or np.ptp(part) > 0):
            return role
    return None


def spell_held(role: str, moments: Any, like_moments: Any, like: pd.Series, seen: pd.Series) -> Any:
    """Cells for a column that repeats a part of the moments, as `like` does for its own."""
    numbers = _part(moments, role) - _part(like_moments, role) + _cell_numbers(like, role)
    if role == "day of week":
        first = int(_cell_numbers(seen, role).min() > 0 and _cell_numbers(seen, role).max() > 6)
        numbers = (numbers - first) % 7 + first
    return _spell_part(numbers.astype(np.int64), distinct(seen)[1], role)


def _part(moments: Any, role: str) -> np.ndarray:
    return getattr(moments, role.replace(" ", "_")).to_numpy()


def group_columns(names: Sequence[str], frame: pd.DataFrame) -> list[tuple[str, ...]]:
    """The columns of each mode: those named like the parts of one time make one mode."""
    columns = time_columns(names)
    if "day" in columns:
        days = _plain_numbers(frame[columns["day"]], "day")
        months = _plain_numbers(frame[columns["month"]], "month")
        # A year of 360 days is a full grid of months and days, and no calendar of ours.
        columns = {} if np.any((days == 30) & (months == 2)) and 31 not in days else columns
    group = tuple(columns.values())
    return list(dict.fromkeys(group if name in group else (name,) for name in names))


def holds_part(column: pd.Series, role: str) -> bool:
    """Whether most cells could be that part of a time."""
    return role not in _RANGES or _in_range(_plain_numbers(column, role), role).mean() > 0.5


def _roles(frame: pd.DataFrame) -> dict[str, str]:
    """What each column means: by its name, or else by its place and content."""
    if list((columns := time_columns(list(frame.columns))).values()) == list(frame.columns):
        return columns
    first, second = (str(cell).strip() for cell in frame.iloc[0, :2])
    chain = _CHAINS[0 if len(first.removesuffix(".0")) == 4 else 2 if ":" in second else 3]
    if chain[0] == "year" and np.nanmax(_plain_numbers(frame.iloc[:, 1], "month"), initial=0) > 53:
        chain = _CHAINS[4]
    if frame.shape[1] > len(chain):
        raise ValueError(f"cannot make one time of the columns {', '.join(frame.columns)}")
    return dict(zip(chain, frame.columns, strict=False))


def combine(frame: pd.DataFrame, day_first: bool | None) -> tuple[pd.DatetimeIndex, bool | None]:
    """The moment of each row, and whether its dates had the day first."""
    columns = {role: frame[name] for role, name in _clock_roles(frame).items()}
    numbers: Any = {role: _numbers(columns[role], role) for role in columns if role in _RANGES}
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
    seconds = sum(numbers.get(role, 0) * length for role, length in _SECONDS.items())
    seconds += (numbers.get("day of year", 1) - 1) * 86_400
    return (days + pd.to_timedelta(seconds, "s").round("s")).as_unit("us"), day_first


def separate(
    moments: pd.DatetimeIndex, frame: pd.DataFrame, like: pd.DataFrame, day_first: bool | None
) -> dict[str, Any]:
    """Each column's cells for new moments, spelled as in `frame`, whose rows `like` are nearby."""
    columns = _clock_roles(frame)
    # Where hours run up to 24, midnight belongs to the day before.
    late = "hour" in columns and _numbers(frame[columns["hour"]], "hour").max() == 24
    days = (moments - pd.Timedelta(microseconds=int(late))).normalize()
    hours = ((moments - days) / pd.Timedelta(hours=1)).to_numpy()
    cells: dict[str, Any] = {}
    for role, name in columns.items():
        if role == "date":
            cells[name] = spell_dates(days, like[name], frame[name], day_first)
        elif role == "time":
            clocks = spell_dates(moments, _with_colons(like[name]), _with_colons(frame[name]), None)
            dotted = ":" not in str(like[name].iloc[0])
            cells[name] = [clock.replace(":", ".") if dotted else clock for clock in clocks]
        else:
            numbers = _part(moments if role in _SECONDS else days, role)
            if role == "hour" and _is_clock(_cell_numbers(frame[name], role)):
                numbers = 100 * (hours // 1) + moments.minute
            elif role == "hour":
                numbers = hours // 1 if "minute" in columns else hours.round(6)
            cells[name] = _spell_part(np.asarray(numbers), distinct(frame[name])[1], role)
    return cells


def _clock_roles(frame: pd.DataFrame) -> dict[str, str]:
    """A time of day in digits, such as 930, is read as hours are."""
    columns = _roles(frame)
    if "time" in columns and not np.isnan(_cell_numbers(frame[columns["time"]][:20], "")).any():
        dotted = frame[columns["time"]][:20].astype(str).str.fullmatch(r"\d+\.\d\d").all()
        return columns if dotted else {"date": columns["date"], "hour": columns["time"]}
    return columns


def _with_colons(clocks: pd.Series) -> pd.Series:
    """18.00.00 as 18:00:00."""
    text = clocks.astype(str)
    return text if ":" in text.iloc[0] else text.str.replace(".", ":", regex=False)


def _spell_part(numbers: np.ndarray, seen: pd.Series, role: str) -> Any:
    if not is_text(seen):
        return numbers
    if seen.str.lower().isin(list(NUMBERED.get(role, ()))).any():
        names = _NAMES[role][int(seen.str.len().max() <= 3)]
        return [names[number] for number in numbers]
    padded = seen[seen.str.fullmatch(r"0\d+")]
    width = len(padded.iloc[0]) if len(padded) else 1
    prefix = seen.iloc[0][0] if seen.iloc[0][0] in "Qq" else ""
    mark = "," if seen.str.contains(",").any() else "."
    return [f"{prefix}{number:0{width}.9g}".replace(".", mark) for number in numbers]


def _dates(column: pd.Series, day_first: bool | None) -> tuple[pd.DatetimeIndex, bool | None]:
    codes, cells = distinct(column)

    def complain(bad: np.ndarray, problem: str) -> ValueError:
        return cell_error(column, np.argmax(bad[codes]), problem)

    found = parse_dates(cells, True, day_first, complain)
    if found is None:
        raise cell_error(column, 0, "is not a date or a time of day")
    return found[0].tz_localize(None)[codes], found[1]


def _cell_numbers(column: pd.Series, role: str) -> np.ndarray:
    codes, cells = distinct(column)
    if is_text(cells):
        names = NUMBERED.get(role, {})
        lowered = (str(cell).lower().replace(",", ".") for cell in cells.tolist())
        cells = pd.Series([names.get(cell, cell.removeprefix("q")) for cell in lowered])
    return pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)[codes]


def _is_clock(hours: np.ndarray) -> bool:
    """Loggers write half past nine as 930."""
    return bool(np.any(hours >= 100) and not np.any(hours % 100 >= 60))


def _plain_numbers(column: pd.Series, role: str) -> np.ndarray:
    numbers = _cell_numbers(column, role)
    return numbers // 100 + numbers % 100 / 60 if role == "hour" and _is_clock(numbers) else numbers


def _in_range(numbers: np.ndarray, role: str) -> np.ndarray:
    low, high = _RANGES[role]
    return (numbers >= low) & (numbers <= high) & ((numbers % 1 == 0) | (role == "hour"))


def _numbers(column: pd.Series, role: str) -> np.ndarray:
    numbers = _plain_numbers(column, role)
    if (wrong := ~_in_range(numbers, role)).any():
        low, high = _RANGES[role]
        raise cell_error(column, wrong.argmax(), f"is not a whole {role} from {low} to {high}")
    if role != "hour":
        return numbers.astype(np.int64)
    # A third of an hour is written 0.33.
    minutes = np.round(numbers * 60)
    return minutes / 60 if np.abs(numbers * 60 - minutes).max() < 0.31 else numbers
