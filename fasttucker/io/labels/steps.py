"""The step of a time axis: finding it, the steps that have no label, and those that come next."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from fasttucker.io.labels.schedule import DAY, closed_times, is_closed
from fasttucker.io.text.numbers import decimal_places

Unit = Literal["number", "microsecond", "day", "month", "month_end"]
# The labels as the clock showed them where they were written. It is slow, so it is asked for.
Wall = Callable[[], pd.DatetimeIndex]

# A calendar unit's usual length, and how far clock changes and short months move a label from it.
_MONTH = (DAY * 365.2425 / 12, DAY * 4)
_CALENDAR = {"day": (DAY, DAY / 20), "month": _MONTH, "month_end": _MONTH}
# A few readings off the grid do not make an axis irregular.
_ON_GRID = 0.9
# A gap this many times the number of labels is a break, and stays as it is.
_LONGEST_GAP = 10
_MOST_GROWTH = 20
_ALWAYS_FEW = 1000
_MOST_STRAYS = 50
RECENT = 32


@dataclass(frozen=True)
class Step:
    """`size` units lie between steps. A number's unit is its last decimal place, of `places`.

    `closed` has the starts and ends of the times of the week that have no steps, by a clock that is
    `offset` microseconds ahead of the labels' own.
    """

    unit: Unit
    size: int
    places: int = 0
    closed: tuple[int, ...] = ()
    offset: int = 0

    def missing(
        self, labels: pd.Index, longest: int, wall: Wall | None = None
    ) -> tuple[pd.Index, bool]:
        """The steps between sorted labels, and whether all then stand evenly.

        A gap of over `longest` steps is left as it is.
        """
        kept, ticks, slots, on_grid = self._slots(labels)
        counts = (np.diff(slots) - on_grid[1:]).clip(0)
        even = bool(len(kept) == len(labels) and on_grid.all() and not (counts > longest).any())
        counts[counts > longest] = 0
        if not counts.any():
            return labels[:0], even
        before = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(before)) - np.repeat(np.cumsum(counts) - counts, counts)
        ahead = (slots[before] + 1 + within) * self.size - ticks[before]
        return self._open_steps(labels, kept[before], ahead, wall), even

    def following(self, labels: pd.Index, count: int) -> pd.Index:
        """The `count` steps after sorted labels."""
        labels = labels[-RECENT:]
        kept, ticks, slots, _ = self._slots(labels)
        found, tried = labels[:0], count
        while len(found) < count:
            ahead = (slots[-1] + 1 + np.arange(tried)) * self.size - ticks[-1]
            found, tried = self._open_steps(labels, np.full(tried, kept[-1]), ahead), 4 * tried
        return found[:count]

    @property
    def length(self) -> float:
        """In the units of `as_numbers`."""
        return self.size * (_CALENDAR[self.unit][0] if self.unit in _CALENDAR else 0.1**self.places)

    def _slots(self, labels: pd.Index) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The labels that are whole units apart: where, their units and steps, and if on a step."""
        numbers, kept = as_numbers(labels), np.arange(len(labels))
        ticks = numbers - numbers[0]
        if self.unit != "microsecond":
            length, slack = _CALENDAR.get(self.unit, (0.1**self.places, 0.1 ** (self.places + 3)))
            whole = np.round(ticks / length)
            kept = np.flatnonzero(np.abs(ticks - whole * length) <= slack)
            ticks = whole[kept].astype(np.int64)
        ticks = ticks - _commonest(ticks % self.size)
        return kept, ticks, ticks // self.size, ticks % self.size == 0

    def _open_steps(
        self, labels: Any, rows: np.ndarray, ahead: np.ndarray, wall: Wall | None = None
    ) -> pd.Index:
        """The labels at `rows` moved `ahead` some units, less those that fall in closed times."""
        start = labels[rows]
        if self.unit == "number":
            ticks = np.round(start.to_numpy(np.float64) * 10**self.places) + ahead
            return pd.Index(ticks / 10**self.places).astype(float if self.places else labels.dtype)
        if self.unit == "microsecond" and not self.closed:
            return start + ahead.astype("m8[us]")
        own_clock = start.tz_localize(None)
        clock = wall()[rows] if wall else own_clock + np.timedelta64(self.offset, "us")
        shift = ahead.astype("m8[us]" if self.unit == "microsecond" else "m8[D]")
        if self.unit.startswith("month"):
            days = clock.to_numpy("M8[D]") + (self.unit == "month_end")
            months = days.astype("M8[M]")
            shift = (months + ahead).astype("M8[D]") - months
        shift = shift.astype("m8[us]")
        if self.unit == "microsecond":
            steps = start + shift
            clock = clock + (steps.tz_localize(None) - own_clock)
        else:
            summer, clock = np.ones(len(rows), bool), clock + shift
            steps = (own_clock + shift).tz_localize(labels.tz, summer, "shift_forward")
        return steps[~is_closed(self.closed, as_numbers(clock))]


def as_numbers(labels: Any) -> np.ndarray:
    """Times and durations in microseconds, and numbers as they are."""
    if labels.dtype.kind in "Mm":
        return (labels if labels.unit == "us" else labels.as_unit("us")).asi8
    return labels.to_numpy()


def longest_gap(count: int) -> int:
    """The most steps that are added in one gap of an axis that has `count` labels."""
    return max(_LONGEST_GAP * count, _ALWAYS_FEW)


def without_strays(labels: pd.Index) -> slice:
    """The sorted labels less any few at an end that lie far from the rest, as a mistyped year."""
    count = len(labels)
    if count < 4:
        return slice(0, count)
    gaps = np.diff(as_numbers(labels))
    few = int(np.clip(count // 50, 1 + (count > 20), _MOST_STRAYS))
    # A handful of labels hardly shows what a usual gap is.
    inner, least = gaps[few:-few], 10 if count > 8 else 50
    far = np.maximum(np.minimum(100 * np.arange(1, few + 1), count // 2), least) * np.median(inner)
    far = np.maximum(far, 5 * inner.max())
    first, last = (np.flatnonzero(end[:few] > far).max(initial=-1) for end in (gaps, gaps[::-1]))
    return slice(int(first) + 1, count - int(last) - 1)


def following_irregular(labels: Any, count: int, in_seconds: bool) -> pd.Index:
    """Later labels at the usual distance. Months that are dated by their middles repeat yearly."""
    gaps, later = np.diff(as_numbers(labels[-RECENT:])), np.arange(count)
    is_date = labels.dtype.kind == "M"
    days = gaps[-12:] * (10**6 if in_seconds else is_date) / DAY
    if len(days) == 12 and np.all((days > 27) & (days < 32)):
        last, years = labels[-12:][later % 12], later // 12 + 1
        if not is_date:
            return last + years * gaps[-12:].sum()
        moved = [x + pd.DateOffset(years=int(k)) for x, k in zip(last, years, strict=True)]
        return pd.DatetimeIndex(moved).as_unit("us")
    ahead = np.sort(gaps)[len(gaps) // 2] * (later + 1)
    return labels[[-1] * count] + (ahead.astype("m8[us]") if labels.dtype.kind in "Mm" else ahead)


def find_step(labels: pd.Index, wall: Wall | None = None) -> Step | None:
    """The step of sorted, distinct labels, or None if they are irregular."""
    if len(labels) < 2:
        return None
    if labels.dtype.kind not in "Mm":
        return _number_step(labels.to_numpy(np.float64))
    ticks = as_numbers(labels)
    if not isinstance(labels, pd.DatetimeIndex):
        return _grid("microsecond", ticks)
    wall = wall or (lambda: labels.tz_localize(None))
    # Days apart, give or take a change of clocks.
    if np.diff(ticks).min() > DAY * 9 // 10 and not np.ptp(as_numbers(wall()) % DAY):
        step = _calendar_step(wall().to_numpy("M8[D]"))
    elif (step := _grid("microsecond", ticks)) and np.ptp(ticks) < step.size * len(ticks):
        return step
    if step is None:
        return None
    clock = as_numbers(wall())
    offset = int(clock[-1] - as_numbers(labels[-1:].tz_localize(None))[0])
    return replace(step, closed=closed_times(clock, round(step.length)), offset=offset)


def _number_step(numbers: np.ndarray) -> Step | None:
    places = decimal_places(numbers.round(9))
    if places is None or np.abs(numbers).max() * 10**places >= 2**53:
        return None
    if (step := _grid("number", np.round(numbers * 10**places).astype(np.int64))) is None:
        return None
    step = replace(step, places=places)
    if 200 <= numbers.max() <= 2400 and np.all(numbers % 100 < 60):
        added = step.missing(pd.Index(numbers), longest_gap(len(numbers)))[0].to_numpy()
        if np.count_nonzero(added % 100 >= 60) > np.ptp(numbers) / 100 > 1:
            return None  # 0930, 0945, 1000: there is no 0960.
    return step


def _calendar_step(days: np.ndarray) -> Step | None:
    # Shifting by a day makes month ends into month starts.
    for shift in (0, 1):
        months = (days + shift).astype("M8[M]")
        into_month = days + shift - months
        if np.all(into_month == into_month[0]) and into_month[0] < 28:
            return _grid("month_end" if shift else "month", months.astype(np.int64))
    return _grid("day", days.astype(np.int64))


def _grid(unit: Unit, ticks: np.ndarray) -> Step | None:
    gaps = np.diff(ticks)
    if gaps.min() <= 0:
        return None
    for size in (_commonest(gaps), gaps.min()):
        if np.mean(ticks % size == _commonest(ticks % size)) >= _ON_GRID:
            counts = gaps // size - 1
            added = counts[(counts > 0) & (counts <= longest_gap(len(ticks)))].sum()
            few = added <= max(_MOST_GROWTH * len(ticks), _ALWAYS_FEW)
            return Step(unit, int(size)) if few else None
    return None


def _commonest(numbers: np.ndarray) -> np.int64:
    if 2 * np.count_nonzero(numbers == numbers[0]) > len(numbers):
        return numbers[0]
    values, counts = np.unique(numbers, return_counts=True)
    return values[counts.argmax()]
