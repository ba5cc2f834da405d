"""Finding the step of a time axis, and the steps for which it has no label."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fasttucker.io.text.numbers import decimal_places

_DAY = 86_400 * 10**6
# A few readings off the grid do not make an axis irregular.
_ON_GRID = 0.9
# A gap this many times the number of labels is a break, or a mistyped year, and stays as it is.
_LONGEST_GAP = 10
_MOST_GROWTH = 20
_WEEKDAYS_SEEN = 10


@dataclass(frozen=True)
class Steps:
    """The missing labels, the label before each, and whether all the labels then stand evenly."""

    labels: pd.Index
    before: np.ndarray
    even: bool


def missing_numbers(labels: pd.Index) -> Steps | None:
    """The steps of sorted numbers, or None if they are irregular."""
    numbers = labels.to_numpy(np.float64)
    places = decimal_places(numbers.round(9))
    clock_times = 200 <= numbers.max() <= 2400 and np.all(numbers % 100 < 60)
    if places is None or np.abs(numbers).max() * 10**places >= 2**53:
        return None
    found = _missing_ticks(np.round(numbers * 10**places).astype(np.int64))
    if found is None:
        return None
    ticks, before, even = found
    if clock_times and np.count_nonzero(ticks % 100 >= 60) > np.ptp(numbers) / 100 > 1:
        return None  # 0930, 0945, 1000: there is no 0960.
    return Steps(pd.Index(ticks / 10**places).astype(labels.dtype), before, even)


def missing_moments(labels: pd.DatetimeIndex, wall: pd.DatetimeIndex | None) -> Steps | None:
    """The steps of sorted moments. With their `wall` clock, steps follow the calendar."""
    if wall is None or len(set(wall - wall.normalize())) > 1:
        if (found := _missing_ticks(labels.to_numpy("M8[us]").astype(np.int64))) is None:
            return None
        ticks, before, even = found
        return Steps(labels[before] + (_moments(ticks) - _naive_utc(labels)[before]), before, even)
    days = wall.to_numpy("M8[D]")
    if (found := _missing_days(days)) is None:
        return None
    new_days, before, even = found
    shift = pd.TimedeltaIndex(new_days - days[before]).as_unit("us")
    if labels.tz is None or str(labels.tz) == "UTC":
        return Steps(labels[before] + shift, before, even)
    summer = np.ones(len(before), bool)
    local = (wall[before] + shift).tz_localize(labels.tz, summer, nonexistent="shift_forward")
    return Steps(local, before, even)


def spans_days(labels: pd.DatetimeIndex) -> bool:
    """Whether the moments are days apart, give or take a change of clocks."""
    return bool(np.all(np.diff(labels.to_numpy("M8[us]").astype(np.int64)) > _DAY * 9 // 10))


def _moments(ticks: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(ticks.astype("M8[us]"))


def _naive_utc(labels: pd.DatetimeIndex) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(labels.to_numpy("M8[us]"))


def _missing_days(days: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool] | None:
    # Shifting by a day makes month ends into month starts.
    for shift in (0, 1):
        months = (days + shift).astype("M8[M]")
        into_month = days + shift - months
        if np.all(into_month == into_month[0]) and into_month[0] < 28:
            found = _missing_ticks(months.astype(np.int64))
            return found and (found[0].astype("M8[M]") + into_month[0] - shift, *found[1:])
    daily = np.any(np.diff(days) == 1)
    if daily and len(days) >= _WEEKDAYS_SEEN and np.is_busday(days).all():
        found = _missing_ticks(np.busday_count(days[0], days))
        return found and (np.busday_offset(days[0], found[0]), *found[1:])
    found = _missing_ticks(days.astype(np.int64))
    return found and (found[0].astype("M8[D]"), *found[1:])


def _missing_ticks(ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool] | None:
    gaps = np.diff(ticks)
    if not len(gaps):
        return ticks[:0], gaps, True
    if gaps.min() <= 0:
        return None
    for step in (_commonest(gaps), gaps.min()):
        phase = _commonest(ticks % step)
        on_grid = ticks % step == phase
        if on_grid.mean() >= _ON_GRID:
            break
    else:
        return None
    slots = (ticks - phase) // step
    counts = np.diff(slots) - on_grid[1:]
    breaks = counts > max(_LONGEST_GAP * len(ticks), 1000)
    counts[breaks] = 0
    if counts.sum() > max(_MOST_GROWTH * len(ticks), 1000):
        return None
    before = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(before)) - np.repeat(np.cumsum(counts) - counts, counts)
    even = bool(on_grid.all() and not breaks.any())
    return (slots[before] + 1 + within) * step + phase, before, even


def _commonest(numbers: np.ndarray) -> np.int64:
    values, counts = np.unique(numbers, return_counts=True)
    return values[counts.argmax()]
