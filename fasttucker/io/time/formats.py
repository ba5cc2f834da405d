"""Dates as people write them: reading them, and spelling new ones the same way."""

import re
from datetime import datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.io.text import BadCells, as_text, encode, is_text, iso_moments, matches, tidy

_OFFSET = r"(?P<sign>[+-])(?P<east>\d\d):?(?P<east_minute>\d\d)?"
_PARTS = (
    r"(?is)^(?P<day>.*?)(?:(?P<gap>^|T|_|,?\s+)(?P<hour>2[0-4]|[01]?\d):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>(?:60|[0-5]\d)(?:\.\d+)?))?(?P<half> ?[AP]M)?"
    rf"(?P<zone> ?(?:Z|UTC|GMT)?(?:{_OFFSET})?))?$"
)
_DAY_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y")
_MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y")
# The empty format is that of a time of day alone. A quarter is read as its first month.
_PLAIN = (
    "", "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%Y年%m月%d日",
    "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%d%b%Y", "%d %b %y", "%Y-%b-%d",
    "%a, %d %b %Y", "%a %d %b %Y", "%a %b %d %Y", "%A, %B %d, %Y", "%A, %d %B %Y",
    "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y",
    "%Y-%m", "%Y/%m", "%YM%m", "%m/%Y", "%m-%Y", "%m.%Y", "%G-W%V", "%GW%V",
    "%b %Y", "%B %Y", "%b-%Y", "%b-%y", "%Y-%b", "%Y %b", "%Y %B",
    "%YQ%m", "%Y-Q%m", "%Y Q%m", "Q%m %Y", "Q%m-%Y", "Q%m%Y",
    "%Y%m%dT%H%M%S", "%Y%m%dT%H%M", "%Y%m%d:%H%M", "%d.%m.%Y %H.%M", "%d.%m.%Y %H.%M.%S",
    "%d%b%Y:%H:%M:%S", "%a %b %d %H:%M:%S %Y",
)  # fmt: skip
# Digits alone are dates only in a column that is known to be time.
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# A period in one cell: its start, what joins that to its end, and any remark after the end.
_PERIOD = (
    r"^(?![^:]*:\d\d$)(.*?\d\d.*?)"
    r"( ?[–—~] ?| (?:-|to|bis) |(?<=[\dZ])/(?=\d{4}-)|(?<=\d)-(?=\d\d?[./]\d\d?[./]))"  # noqa: RUF001
    r"(\w.*?)( \(.*\)|)$"
)
_CLOCK_PERIOD = r"^(.*\d:\d\d)(-)(\d\d?:\d\d)()$"
_SAMPLE = 20
# Moments with microsecond precision, and whether their text had the day first.
Dates = tuple[pd.DatetimeIndex, bool | None]


def parse_dates(cells: pd.Series, is_time: bool, day_first: bool | None) -> Dates | None:
    """None if the distinct cells are not dates. Text with a zone comes back in UTC."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    if cells.dtype.kind == "M":
        return pd.DatetimeIndex(cells).as_unit("us"), day_first
    if not (is_text(cells) or (is_time and cells.dtype.kind in "iu")):
        return None
    text = _starts(cells)
    if not (formats := _likely_formats(text, is_time, day_first)):
        return None
    if "%Y-%m-%d" in formats and (iso := iso_moments(text)):
        return pd.DatetimeIndex(iso.to_pandas()), day_first
    parts = _split(text)
    readings = _readings(parts, formats)
    form, days = readings[0]
    if days.hasnans:
        if days.isna().mean() > 0.5 or form in _COMPACT.values():
            return None
        raise BadCells(days.isna(), "is not a date, or is not spelled like the column's others")
    for _, rival in readings:
        if not (rival.hasnans or rival.equals(days)):
            advice = "give `day_first=True` or `day_first=False`"
            raise BadCells(rival != days, f"may start with the day or the month; {advice}")
    moments = days + _clock(parts) - _offsets(parts)
    if (zoned := parts.zone != "").any():
        if not zoned.all():
            raise BadCells(~zoned, "has no time zone, but the column's other dates have one")
        moments = moments.tz_localize("UTC")
    return moments, form in _DAY_FIRST if form in _DAY_FIRST + _MONTH_FIRST else day_first


def looks_like_dates(cells: pd.Series) -> bool:
    if not is_text(cells):
        return cells.dtype.kind in "MmO"  # Periods are objects.
    return are_durations(cells) or bool(_likely_formats(_starts(cells), False, None))


def are_durations(cells: pd.Series) -> Any:
    """Whether the cells are durations, or text as pandas writes them."""
    spelled = matches(cells[:_SAMPLE], r"-?\d+ days?( \+?[\d:.]+)?")
    return cells.dtype.kind == "m" or (len(cells) and spelled.all())


def utc_offsets(cells: pd.Series) -> np.ndarray:
    """The microseconds by which the clock of each date's text was ahead of UTC."""
    codes, ends = encode(pc.utf8_slice_codeunits(_starts(cells), -6))
    return _offsets(_split(ends, f"(?:{_OFFSET})?$")).astype(np.int64)[codes]


def shifted_alike(moments: Any, starts: Any, ends: Any) -> Any:
    """Each moment moved as far as `starts` are from `ends`, in months as far as those go."""
    # A month's last day is a day before the next one's first, however long it is.
    months = round((ends[0] - starts[0]).days / 30.44) * all(starts.day == 1)
    offset = pd.DateOffset(months=months) if months else pd.Timedelta(0)
    return moments + offset + (ends - (starts + offset))


def spell_dates(moments: Any, like: pd.Series, column: pd.Series, day_first: bool | None) -> Any:
    """Each moment in the type or spelling of `column`, and in the zone of its cell in `like`."""
    first = like.iloc[0]
    if isinstance(first, pd.Period):
        return moments.to_period(first.freq)
    if isinstance(first, datetime):
        return moments
    if hasattr(first, "isoformat"):  # A day, or a time of day.
        return getattr(moments, type(first).__name__)
    if pattern := _period_pattern(column):
        periods = like.astype(str).str.strip().str.extract(pattern)
        return _spell_periods(moments, periods, _starts(column), day_first)
    return _spell_text(moments, like, column, day_first)


def _spell_periods(moments: Any, like: pd.DataFrame, seen: Any, day_first: bool | None) -> Any:
    """`like` has the parts of some periods, and `seen` the starts of all."""
    start, joint, end, remark = (like[part] for part in like)
    starts, ends = (parse_dates(x, True, day_first) for x in (start, end))
    if not starts or not ends:
        raise ValueError(f"cannot read the end of the period that starts at {start.iloc[0]}")
    first = _spell_text(moments, start, seen, day_first)
    lasts = shifted_alike(moments, starts[0], ends[0])
    if ends[0][0].year == 1900:  # An end without its day is as far off as its time of day says.
        lasts = moments + (ends[0] - starts[0]) % pd.Timedelta("1D")
        seen = end
    return list(first + joint + _spell_text(lasts, end, seen, day_first) + remark)


def _spell_text(moments: Any, like: Any, column: Any, day_first: bool | None) -> list[str]:
    parts = _split(tidy(like))
    text = tidy(as_text(column).unique())
    seen = _split(text)
    form = _readings(seen, _likely_formats(text, True, day_first))[0][0]
    local = moments.tz_localize(None) + _offsets(parts)
    if seen.zone.nunique() > 1 == len(usual := np.unique(_clock(seen))):
        local = (local - usual[0]).round("D") + usual[0]  # The same hour, in summer too.
    form = form.replace("Q%m", "Q{0.quarter}")
    # Cells such as 12/25 do not show whether the column pads with zeros, so ask all of them.
    if matches(seen.day, r"(.*\D)?\d(\D.*)?").any():
        form = form.replace("%d", "{0.day}").replace("%m", "{0.month}")
    width = 2 - matches(seen.hour, r"\d").any()
    cells = []
    for moment, part in zip(local, parts.itertuples(), strict=True):
        day = moment.strftime(form.format(moment))
        cell = day.upper() if part.day.isupper() else day
        second = re.sub(r"(^00)?\.?0+$", "", f"{moment:%S.%f}")
        second = f"{moment:%S.%f}000"[: max(len(second), len(part.second))]
        clock = f":{moment:%M}:{second}".rstrip(":")
        if part.half:
            half = part.half[:-2] + ("AM", "PM")[moment.hour >= 12]
            clock += half if part.half.isupper() else half.lower()
        if part.hour:
            hour = (moment.hour - 1) % 12 + 1 if part.half else moment.hour
            cell += f"{part.gap}{hour:0{width}}{clock}{part.zone}"
        elif moment != moment.normalize() and "%H" not in form:
            cell += f" {moment:%H}{clock}"  # Spreadsheets leave the time off at midnight.
        cells.append(cell)
    return cells


def _period_pattern(cells: pd.Series) -> str | None:
    middle = "".join(map(str, cells.iloc[len(cells) // 2 :][:1]))
    if re.match(_CLOCK_PERIOD, middle):
        # In 10:00-05:00 the end could be a zone, unless each start has its own.
        ends, both = (len(pc.utf8_slice_codeunits(as_text(cells), -k).unique()) for k in (5, 11))
        return _CLOCK_PERIOD if ends == both > 3 else None
    return _PERIOD if re.match(_PERIOD, middle) else None


def _starts(cells: pd.Series) -> pa.ChunkedArray:
    pattern = _period_pattern(cells)
    return as_text(cells.astype(object).replace(pattern, r"\1", regex=True) if pattern else cells)


def _split(text: Any, pattern: str = _PARTS) -> Any:
    return pa.table(pc.extract_regex(text, pattern)).to_pandas()


def _likely_formats(text: pa.ChunkedArray, is_time: bool, day_first: bool | None) -> list[str]:
    """The formats of the day that fit at least half of a sample."""
    sample = text[:: len(text) // _SAMPLE + 1]
    sample = sample.filter(~matches(sample, ""))
    if 2 * matches(sample, r"(?s).*\d.*\d.*").sum() < max(len(sample), 1):
        return []
    if matches(sample, r"(1[5-9]|2[0-4])\d\d-.*").any() and iso_moments(sample):
        return ["%Y-%m-%d"]
    days = _split(sample).day.tolist()
    forms = _PLAIN + _DAY_FIRST * (day_first is not False) + _MONTH_FIRST * (not day_first)
    if is_time and matches([days], r"(1[89]|20)\d+").all():
        forms = (_COMPACT.get(len(days[0]), ""),)
    return [form for form in forms if 2 * sum(_fits(day, form) for day in days) >= len(days)]


@lru_cache(4096)
def _fits(day: str, form: str) -> bool:
    try:  # Codes such as 1001-02 are not dates.
        return 1500 <= datetime.strptime(f"{day} 1", f"{form} %u").year <= 2500
    except ValueError:
        return False


def _readings(parts: Any, formats: list[str]) -> list[tuple[str, Any]]:
    """The days by each format, first by those that fit the most. An ISO week starts on day 1."""
    codes, cells = pd.factorize(parts.day)
    if "Q" in formats[0]:
        cells = cells.str.replace(r"(?i)Q(\d)", lambda x: f"Q{3 * int(x[1]) - 2:02}", regex=True)
    found = [
        (form, pd.to_datetime(cells + " 1", "coerce", format=f"{form} %u").as_unit("us")[codes])
        for form in formats
    ]
    return sorted(found, key=lambda pair: pair[1].isna().sum())


def _amounts(parts: pd.DataFrame, *names: str) -> list[np.ndarray]:
    return [as_text("0" + parts[name]).cast("float64").to_numpy() for name in names]


def _clock(parts: Any) -> np.ndarray:
    hour, minute, second = _amounts(parts, "hour", "minute", "second")
    hour = np.where(parts.half == "", hour, hour % 12 + 12 * matches(parts.half, " ?PM"))
    return np.round((hour * 3600 + minute * 60 + second) * 1e6).astype("m8[us]")


def _offsets(parts: Any) -> np.ndarray:
    hours, minutes = _amounts(parts, "east", "east_minute")
    return ((hours * 60 + minutes) * np.where(parts.sign == "-", -6e7, 6e7)).astype("m8[us]")
