"""Dates as people write them: reading them, and spelling new ones the same way."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.io.text.cells import as_text, encode, is_text, iso_moments, matches, tidy

# Builds the error for the first of the marked cells.
Complaint = Callable[[np.ndarray, str], ValueError]

_OFFSET = r"(?P<sign>[+-])(?P<east>\d\d):?(?P<east_minute>\d\d)?"
_PARTS = (
    r"(?i)^(?P<day>.*?)(?:(?P<gap>^|T|,? +)(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d(?:\.\d+)?))?(?P<half> ?[AP]M)?"
    rf"(?P<zone> ?(?:Z|UTC|GMT)?(?:{_OFFSET})?))?$"
)
_QUARTER = r"(?i)^(?:(\d{4})[ -]?Q([1-4])|Q([1-4])[ -]?(\d{4}))$"
_DAY_FIRST = tuple(f"%d{mark}%m{mark}{year}" for mark in "/-" for year in ("%Y", "%y"))
_MONTH_FIRST = tuple(f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y"))
_PLAIN = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%Y年%m月%d日"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%d%b%Y"),
    *("%a, %d %b %Y", "%a %d %b %Y", "%a %b %d %Y", "%A, %B %d, %Y", "%A, %d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    *("%Y-%m", "%Y/%m", "%YM%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%Y-%b", "%G-W%V", "%GW%V"),
)
# Digits alone are dates only in a column that is known to be time.
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# A period in one cell: its start, what joins that to its end, and any remark after the end.
_PERIOD = (
    r"^(?![^:]*:\d\d$)(.*?\d\d.*?)( ?[–—] ?| (?:-|to|bis) |(?<=[\dZ])/(?=\d{4}-))(\w.*?)( \(.*\)|)$"  # noqa: RUF001
)
_CLOCK_PERIOD = r"^(.*\d:\d\d)(-)(\d\d?:\d\d)()$"
_SAMPLE = 20
_NO_DAY = "1900-01-01"


def parse_dates(
    cells: pd.Series, is_time: bool, day_first: bool | None, complain: Complaint
) -> tuple[pd.DatetimeIndex, bool | None] | None:
    """The moments in distinct cells and whether the day came first, or None if they are not dates.

    Moments have microsecond precision, and text with a zone comes back in UTC.
    """
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    if cells.dtype.kind == "M":
        return pd.DatetimeIndex(cells).as_unit("us"), day_first
    if not (is_text(cells) or (is_time and cells.dtype.kind in "iu")):
        return None
    text = _starts(cells)
    formats = _likely_formats(text, is_time, day_first)
    if not formats:
        return None
    if "%Y-%m-%d" in formats and (iso := iso_moments(text)) is not None:
        return pd.DatetimeIndex(iso.to_pandas()), day_first
    parts = _split(text)
    readings = {form: _read_days(parts["day"], form) for form in formats}
    form = min(readings, key=lambda form: np.count_nonzero(readings[form].isna()))
    clock = _clock(parts)
    if (wrong := np.logical_or(readings[form].isna(), clock.isna())).any():
        if wrong.mean() > 0.5 or form in _COMPACT.values():
            return None
        raise complain(wrong, "is not a date, or is not spelled like the column's other dates")
    for rival in readings.values():
        if not rival.hasnans and (rival != readings[form]).any():
            problem = (
                "may start with the day or the month; give `day_first=True` or `day_first=False`"
            )
            raise complain(rival != readings[form], problem)
    moments = readings[form] + clock
    zoned = (parts["zone"] != "").to_numpy()
    if zoned.any():
        if not zoned.all():
            raise complain(~zoned, "has no time zone, but the column's other dates have one")
        moments = (moments - _offsets(parts)).tz_localize("UTC")
    if form in _DAY_FIRST + _MONTH_FIRST:
        day_first = form in _DAY_FIRST
    return moments.as_unit("us"), day_first


def looks_like_dates(cells: pd.Series) -> bool:
    if not is_text(cells):
        return cells.dtype.kind in "Mm" or isinstance(cells.dtype, pd.PeriodDtype)
    return are_durations(cells) or bool(_likely_formats(_starts(cells), False, None))


def are_durations(cells: pd.Series) -> bool:
    """Whether the cells are durations, or text as pandas writes them."""
    if not is_text(cells) or not len(cells):
        return cells.dtype.kind == "m"
    return bool(matches(as_text(cells[:_SAMPLE]), r"-?\d+ days?( \+?[\d:.]+)?").all())


def utc_offsets(cells: pd.Series) -> np.ndarray:
    """The microseconds by which the clock of each date's text was ahead of UTC."""
    ends, distinct_ends = encode(pa.chunked_array([pc.utf8_slice_codeunits(_starts(cells), -6)]))
    parts = pa.Table.from_struct_array(pc.extract_regex(distinct_ends, f"(?:{_OFFSET})?$"))
    return _offsets(parts.to_pandas()).to_numpy().view(np.int64)[ends]


def shifted_alike(moments: Any, starts: Any, ends: Any) -> Any:
    """Each moment moved as far as `starts` are from `ends`, in months as far as those go."""
    months = round((ends[0] - starts[0]) / pd.Timedelta(days=30.44))
    # A month's last day is a day before the next one's first, however long it is.
    by_month = months and (starts.day == 1).all()
    offset = pd.DateOffset(months=months) if by_month else pd.Timedelta(0)
    return moments + offset + (ends - (starts + offset)).to_numpy()


def spell_dates(moments: Any, like: pd.Series, column: pd.Series, day_first: bool | None) -> Any:
    """Each moment in the type or spelling of `column`, and in the zone of its cell in `like`."""
    if isinstance(like.dtype, pd.PeriodDtype):
        return moments.to_period(like.dt.freq)
    if like.dtype.kind == "M":
        return moments.date if "date" in str(like.dtype).replace("datetime", "") else moments
    if (kind := pd.api.types.infer_dtype(like)) == "time":
        return moments.time
    if kind in ("date", "datetime"):
        return moments.to_pydatetime() if isinstance(like.iloc[0], datetime) else moments.date
    if pattern := _period_pattern(column):
        periods = like.astype(str).str.strip().str.extract(pattern)
        return _spell_periods(moments, periods, pd.Series(_starts(column)), day_first)
    parts = _split(tidy(as_text(like).combine_chunks()))
    text = tidy(as_text(column).unique())
    seen = _split(text)
    forms = _likely_formats(text, True, day_first)
    form = min(forms, key=lambda form: np.count_nonzero(_read_days(seen["day"], form).isna()))
    local = moments.tz_localize(None) + _offsets(parts)
    if seen["zone"].nunique() > 1 == len(clock := _clock(seen).unique()):
        local = (local - clock[0]).round("D") + clock[0]  # The same hour, in summer too.
    # Cells such as 12/25 do not show whether the column pads with zeros, so ask all of them.
    short_day = bool(seen["day"].str.fullmatch(r"(.*\D)?\d(\D.*)?").any())
    short_hour = bool((seen["hour"].str.len() == 1).any())
    return [
        _spell_day(moment, form, str(part.day), short_day) + _spell_clock(moment, part, short_hour)
        for moment, part in zip(local, parts.itertuples(), strict=True)
    ]


def _period_pattern(cells: pd.Series) -> str | None:
    first = str(cells.iloc[len(cells) // 2]) if len(cells) else ""
    if re.match(_PERIOD, first):
        return _PERIOD
    if not re.match(_CLOCK_PERIOD, first):
        return None
    # In 10:00-05:00 the end could be a zone, unless each start has its own.
    ends, both = (
        pc.count_distinct(pc.utf8_slice_codeunits(as_text(cells), -k)).as_py() for k in (5, 11)
    )
    return _CLOCK_PERIOD if ends == both > 3 else None


def _starts(cells: pd.Series) -> pa.Array:
    if pattern := _period_pattern(cells):
        cells = cells.astype(object).replace(pattern, r"\1", regex=True)
    return as_text(cells).combine_chunks()


def _spell_periods(
    moments: Any, like: pd.DataFrame, seen: pd.Series, day_first: bool | None
) -> Any:
    """`like` has the parts of some periods, and `seen` the starts of all."""
    start, joint, end, remark = (like[part] for part in like)
    starts, ends = (
        parse_dates(x, True, day_first, lambda _, why: ValueError(why)) for x in (start, end)
    )
    if not starts or not ends:
        raise ValueError(f"cannot read the end of the period that starts at {start.iloc[0]}")
    only_clock = ends[0][0].year == 1900
    # An end without its day is as far from the start as its time of day says.
    lasts = (
        moments + (ends[0] - starts[0]) % pd.Timedelta(days=1)
        if only_clock
        else shifted_alike(moments, starts[0], ends[0])
    )
    last = spell_dates(lasts, end, end if only_clock else seen, day_first)
    return (spell_dates(moments, start, seen, day_first) + joint + last + remark).tolist()


def _split(text: pa.Array) -> pd.DataFrame:
    parts = pc.extract_regex(pc.replace_substring(text, "\n", " "), _PARTS)
    return pa.Table.from_struct_array(parts).to_pandas()


def _likely_formats(text: pa.Array, is_time: bool, day_first: bool | None) -> list[str]:
    """The formats of the day that fit at least half of a sample."""
    sample = text.take(np.arange(0, len(text), len(text) // _SAMPLE + 1)).drop_null()
    if not len(sample) or matches(sample, r"(?s).*\d.*\d.*\d.*").mean() < 0.5:
        return []
    if iso_moments(sample) is not None and not sample[0].as_py().isdigit():
        return ["%Y-%m-%d"] * bool(matches(sample, r"(1[5-9]|2[0-4]).*").any())
    parts = _split(sample)
    days = parts["day"].tolist()
    if 2 * np.sum((parts["hour"] != "") & (parts["day"] == "")) >= len(days):
        return [""]
    if matches(sample, _QUARTER).mean() >= 0.5:
        return [_QUARTER]
    if "".join(days).isdigit():
        sure = is_time and all(re.match("1[89]|20", day) for day in days)
        return [_COMPACT[len(days[0])]] if sure and len(days[0]) in _COMPACT else []
    forms = _PLAIN + _DAY_FIRST * (day_first is not False) + _MONTH_FIRST * (not day_first)
    return [form for form in forms if 2 * sum(_fits(day, form) for day in days) >= len(days)]


@lru_cache(4096)
def _fits(day: str, form: str) -> bool:
    try:
        moment = datetime.strptime(*_with_weekday(day, form))
    except ValueError:
        return False
    # Codes such as 1001-02 are not dates.
    return 1500 <= moment.year <= 2500


def _with_weekday(day: Any, form: str) -> tuple[Any, str]:
    return (day + " 1", form + " %u") if "%V" in form else (day, form)


def _read_days(days: pd.Series, form: str) -> pd.DatetimeIndex:
    codes, cells = pd.factorize(days)
    if form == "":
        cells = cells.str.replace("^$", _NO_DAY, regex=True)
        form = "%Y-%m-%d"
    elif form == _QUARTER:
        cells = cells.map(lambda cell: re.sub(_QUARTER, _quarter_start, cell))
        form = "%Y-%m"
    cells, form = _with_weekday(cells, form)
    # pandas reads "now" and "today" as dates whatever the format.
    cells = cells.where(cells.str.contains(r"\d"))
    return pd.to_datetime(cells, format=form, errors="coerce").as_unit("us")[codes]


def _quarter_start(found: re.Match[str]) -> str:
    return f"{found[1] or found[4]}-{3 * int(found[2] or found[3]) - 2}"


def _amounts(parts: pd.DataFrame, *names: str) -> list[np.ndarray]:
    return [("0" + parts[name]).astype(float).to_numpy() for name in names]


def _clock(parts: pd.DataFrame) -> pd.TimedeltaIndex:
    hour, minute, second = _amounts(parts, "hour", "minute", "second")
    half = parts["half"].str.strip().str.upper().to_numpy()
    valid = (hour <= 24) & (minute < 60) & (second < 61)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "PM"))
    microseconds = np.round((hour * 3600 + minute * 60 + second) * 1e6)
    return pd.TimedeltaIndex(
        np.where(valid, microseconds.astype("m8[us]"), np.timedelta64("NaT", "us"))
    )


def _offsets(parts: pd.DataFrame) -> pd.TimedeltaIndex:
    hours, minutes = _amounts(parts, "east", "east_minute")
    east = (hours * 60 + minutes) * np.where(parts["sign"] == "-", -1, 1)
    return pd.TimedeltaIndex(east.astype("m8[m]")).as_unit("us")


def _spell_day(moment: pd.Timestamp, form: str, like: str, short: bool) -> str:
    if form == _QUARTER:
        with_year = re.sub(r"(?i)(?<!Q)\d{4}", str(moment.year), like)
        return re.sub(r"(?i)(?<=Q)\d", str(moment.quarter), with_year)
    if short:
        form = form.replace("%d", str(moment.day)).replace("%m", str(moment.month))
    day = moment.strftime(form)
    return day.upper() if like.isupper() else day


def _spell_clock(moment: pd.Timestamp, like: Any, short: bool) -> str:
    if not like.hour:
        # Spreadsheets leave the time off at midnight.
        midnight = moment == moment.normalize() or like.day.isdigit()
        return "" if midnight else f" {moment:%H:%M:%S}".removesuffix(":00")
    hour = moment.hour
    half = ""
    if like.half:
        letter = "AP"[hour >= 12]
        hour = (hour - 1) % 12 + 1
        half = like.half[:-2] + (f"{letter}M" if like.half.isupper() else f"{letter.lower()}m")
    second = f"{moment:%S.%f}".ljust(len(like.second), "0")
    needed = len(second.rstrip("0").rstrip(".")) if moment.second or moment.microsecond else 0
    second = second[: max(len(like.second), needed)]
    clock = f"{hour:0{2 - short}}:{moment:%M}" + (f":{second}" if second else "")
    return like.gap + clock + half + like.zone
