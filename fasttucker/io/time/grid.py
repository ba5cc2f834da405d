"""The steps of a time axis: finding them, and telling which are absent and which come next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.text import decimal_places
from fasttucker.io.time import calendars
from fasttucker.io.time.hours import DAY, SECOND, closed_times, is_closed

# A stamp belongs to a step if it is within this share of a step of it.
_TOLERANCE = 0.15
# A few readings off the grid do not make an axis irregular.
_ON_GRID = 0.9
# Fewer stamps than this could lie near a grid by chance, so they must lie much nearer.
_MANY_STAMPS = 10
_SAMPLE = 2000
_MOST_GROWTH = 20
_MOST_STRAYS = 50
# pandas' offsets with one day in each month, or two if they start with S. "middle" is the moment
# halfway through a month, by which climate models date its mean.
_ANCHORS = ("MS", "ME", "middle", "BMS", "BME", "SMS", "SMS-16", "SME")
_YEAR_LENGTHS: Any = {"noleap": 365, "all_leap": 366, "360_day": 360, "julian": 365.25}
_ROUND_SECONDS = (86_400, 3600, 60, 1, 0.001)


@dataclass(frozen=True)
class TimeGrid:
    """Evenly spaced steps, or steps that follow the calendar, less those in closed times.

    Times are counted in ticks: microseconds, or a number's last decimal place.

    Attributes:
        step: Ticks between steps or, with an `anchor`, that offset's days between them.
        shift: The tick of step 0 or, with an `anchor`, the ticks from its day to the step.
        anchor: One of `_ANCHORS`, or pandas' name of a weekday of the month.
        origin: Which of the anchor's days, counted from the year 0, is step 0.
        places: The decimal places of a tick, if the labels are numbers.
        calendar: That of a climate model, whose labels are seconds.
        wall: Whether ticks follow the wall clock, as days do when the clocks change.
        offset: The microseconds by which the wall clock is ahead of labels that are kept in UTC.
        closed: The times of the week that have no steps; see `is_closed`.
        leap_days: Whether 29 February has steps.
    """

    step: float = 1
    shift: int = 0
    anchor: str = ""
    origin: int = 0
    places: int = 0
    calendar: str | None = None
    wall: bool = False
    offset: int = 0
    closed: Sequence[int] = ()
    leap_days: bool = True

    def snap(self, labels: Any) -> Any:
        """The labels, with each that is early or late moved to its step.

        An odd reading between steps counts towards the nearest. More of them show a finer step.
        """
        ticks = self.ticks(labels)
        late = self.locate(ticks)[1]
        near = self.is_near(late)
        moved = (abs(late) >= 1) & (near | (near.sum() + 1 >= _ON_GRID * len(near)))
        return labels.where(~moved, self._labels(ticks - late, labels)) if moved.any() else labels

    def holds(self, labels: Any) -> bool:
        """Whether no label lies between steps."""
        return bool(self.is_near(self.locate(self.ticks(labels))[1]).all())

    def absent(self, labels: Any, longest: int, offsets: Any = None) -> Any:
        """The steps that no sorted label is nearest to.

        A gap of over `longest` steps is left as it is. `offsets` has each label's own `offset`.
        """
        slots = self.locate(self.ticks(labels))[0]
        counts = np.diff(slots) - 1
        rows = np.arange(len(counts)).repeat(counts.clip(0) * (counts <= longest))
        if not len(rows):
            return labels[:0]
        slots = slots[rows] + 1 + np.arange(len(rows)) - rows.searchsorted(rows)
        own = self.offset if offsets is None or self.wall else offsets[rows]
        return self._open_steps(slots, labels, own)

    def following(self, labels: Any, count: int) -> Any:
        """The `count` steps after sorted labels."""
        first = self.locate(self.ticks(labels[-1:]))[0] + 1
        tried = count
        while len(steps := self._open_steps(first + np.arange(tried), labels, self.offset)) < count:
            tried *= 4
        return steps[:count]

    @property
    def length(self) -> float:
        """The usual ticks between steps."""
        days = _YEAR_LENGTHS.get(self.calendar, 365.2425) / 12 / self._per_month
        return self.step * days * DAY if self.anchor else self.step

    def ticks(self, labels: Any) -> np.ndarray:
        if self.wall:
            return wall_clock(labels) + self.offset
        return as_numbers(labels) * 10**self.places

    def locate(self, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of the nearest step to each tick, and how far past that step it lies."""
        slots = _whole((ticks - self._at(np.zeros(1, int))) / self.length)
        return slots, ticks - self._at(slots)

    def is_near(self, late: np.ndarray) -> np.ndarray:
        return abs(late) <= _TOLERANCE * self.length

    @property
    def _per_month(self) -> int:
        return 1 + self.anchor.startswith("S")

    def _at(self, slots: np.ndarray) -> np.ndarray:
        if not self.anchor:
            return self.shift + _whole(slots * self.step)
        days = self.origin + slots * int(self.step)
        year = days.min() // (12 * self._per_month)
        days -= year * 12 * self._per_month
        offset = self.anchor.replace("middle", "MS")
        ticks = calendars.anchor_days(year, days.max() + 2, offset, self.calendar)
        if self.anchor == "middle":
            return (ticks[days] + ticks[days + 1]) // 2 + self.shift
        # February's 30th is its last day.
        return np.minimum(ticks[days] + self.shift, ticks[days + 1] - DAY + self.shift % DAY)

    def _labels(self, ticks: np.ndarray, like: Any) -> Any:
        if like.dtype.kind == "m":
            return pd.Index(ticks.astype("m8[us]"))
        if like.dtype.kind != "M":
            divide = np.divide if self.places and not self.calendar else np.floor_divide
            return pd.Index(divide(_whole(ticks), 10**self.places))
        moments = pd.DatetimeIndex((ticks - self.offset * self.wall).astype("M8[us]"))
        if self.wall:
            return moments.tz_localize(like.tz, np.ones(len(ticks), bool), "shift_forward")
        return moments.tz_localize("UTC").tz_convert(like.tz)

    def _open_steps(self, slots: np.ndarray, like: Any, offsets: Any) -> Any:
        steps = self._labels(self._at(slots), like)
        if self.closed:
            steps = steps[~is_closed(self.closed, wall_clock(steps) + offsets)]
        return steps if self.leap_days else steps[~_is_leap_day(wall_clock(steps))]


def as_numbers(labels: Any) -> np.ndarray:
    """Times and durations in microseconds, and numbers as they are."""
    if labels.dtype.kind in "Mm":
        return (labels if labels.unit == "us" else labels.as_unit("us")).asi8
    return labels.to_numpy()


def wall_clock(moments: Any) -> np.ndarray:
    return as_numbers(moments.tz_localize(None))


def _whole(numbers: np.ndarray) -> np.ndarray:
    return numbers.round().astype(np.int64)


def longest_gap(count: int) -> int:
    """The most steps that are added in one gap among `count` labels. A longer one is a break."""
    return max(10 * count, 1000)


def without_strays(labels: pd.Index) -> slice:
    """The sorted labels less any few at an end that lie far from the rest, as a mistyped year."""
    count = len(labels)
    if count < 4:
        return slice(0, count)
    gaps = np.diff(as_numbers(labels))
    few = min(max(count // 50, 1 + (count > 20)), _MOST_STRAYS)
    inner = gaps[few:-few]
    # A handful of labels hardly shows what a usual gap is.
    steps = np.minimum(100 * np.arange(1, few + 1), count // 2).clip(10 if count > 8 else 50)
    far = np.maximum(steps * np.median(inner), 5 * inner.max())
    first, last = (np.flatnonzero(end[:few] > far).max(initial=-1) for end in (gaps, gaps[::-1]))
    return slice(first + 1, count - last - 1)


def find_grid(
    labels: Any, calendar: str | None = None, offsets: Any = 0, rows: int | None = None
) -> TimeGrid | None:
    """The grid of sorted, distinct labels, or None if they are irregular.

    `offsets` are those of dates that were written with one. If several series share the labels,
    each with its own lateness, then `rows` is at most the length of the longest.
    """
    dated = labels.dtype.kind == "M"
    timed = labels.dtype.kind in "Mm" or bool(calendar)
    places = 6 * bool(calendar) if timed else decimal_places(labels.to_numpy(float).round(9))
    if len(labels) < 2 or places is None:
        return None
    grid = TimeGrid(places=places, calendar=calendar, offset=int(np.ravel(offsets)[-1]))
    ticks = _whole(grid.ticks(labels))
    clock = wall_clock(labels) + offsets if dated else ticks
    first = np.diff(ticks[:_SAMPLE])
    if dated and np.sum(first > (1 - _TOLERANCE) * DAY) > np.sum(first > 60 * SECOND) / 2 > 0:
        grid = replace(grid, wall=True)
        ticks = clock
    gaps = np.sort(np.diff(ticks))
    second = SECOND if timed else 10**places
    # Stamps under a minute apart may be one step of different series.
    steps = min(max(rows or len(ticks), int(np.sum(gaps >= 60 * second)) + 1), len(ticks))
    sample = ticks[:: len(ticks) // _SAMPLE + 1]
    # With most rows lost, the step is still one of the commoner gaps.
    usual = [own[(len(own) - 1) // part] for own in (gaps[1 - steps :], gaps) for part in (2, 8)]
    for gap in dict.fromkeys(usual):
        if gap <= 0 or np.sum(gaps > gap / 2) + 1 < _ON_GRID * steps:
            continue
        trials = [_aligned(x, sample, second) for x in _trials(grid, gap, gaps, sample, second)]
        # Earlier trials are plainer, so a later one must fit clearly better, and the last by far.
        errors = [_error(x, sample) * (1 + rank / 4) for rank, x in enumerate(trials)]
        errors[-1] *= 4
        if min(errors) < np.inf:
            grid = trials[np.argmin(errors)]
            lost = np.rint(gaps[gaps > 1.5 * grid.length] / grid.length) - 1
            if lost[lost <= longest_gap(len(ticks))].sum() > max(_MOST_GROWTH * len(ticks), 1000):
                return None
            if dated and len(lost):
                # A stamp that is a second early must not count towards the hour before.
                return _with_closed_times(grid, clock - grid.locate(ticks)[1])
            if not timed and 200 <= labels[-1] <= 2400 and all(labels % 100 < 60):
                # 0930, 0945, 1000: there is no 0960.
                added = grid.absent(labels, longest_gap(len(labels)))
                if sum(added % 100 >= 60) > np.ptp(labels) / 100 > 1:
                    return None
            return grid
    return None


def _trials(
    grid: TimeGrid, gap: int, gaps: np.ndarray, ticks: np.ndarray, second: int
) -> Iterator[TimeGrid]:
    """The grids whose step is about `gap`: by the calendar, round, exact, and a slow clock's."""
    if (grid.wall or grid.calendar) and gap > 12 * DAY:
        day = calendars.from_seconds([ticks[len(ticks) // 2] // SECOND], grid.calendar)[0]
        weekday = f"WOM-{min((day.day + 6) // 7, 4)}{day:%a}".upper()
        for anchor in _ANCHORS[:3] if grid.calendar else (*_ANCHORS, weekday):
            trial = replace(grid, anchor=anchor)
            origin = (12 * day.year + day.month - 1) * trial._per_month
            shift = (day.day - 1) * DAY * (anchor == "MS")
            yield replace(trial, step=max(round(gap / trial.length), 1), origin=origin, shift=shift)
    near = gaps[abs(gaps / gap - 1) <= 2 * _TOLERANCE]
    mean = gaps.sum() / np.rint(gaps[gaps > gap / 2] / near.mean()).sum()
    rounded = [round(gap / (unit * second)) * unit * second for unit in _ROUND_SECONDS]
    for step in [*dict.fromkeys([*rounded, gap]), mean]:
        if abs(step / gap - 1) <= 2 * _TOLERANCE:
            # The mean phase, which no stray can move far.
            phase = np.angle(np.exp(2j * np.pi * ((ticks - ticks[0]) % step) / step).sum())
            shift = int(ticks[0]) + round(phase * step / (2 * np.pi))
            yield replace(grid, step=float(step), shift=shift)


def _aligned(grid: TimeGrid, ticks: np.ndarray, second: int) -> TimeGrid:
    """The grid, moved to the middle of the stamps, or to a round time within their scatter."""
    late = np.sort(grid.locate(ticks)[1])
    middle = int(late[(len(late) - 1) // 2])
    scatter = 4 * np.median(abs(late - middle))
    shift = grid.shift + middle
    rounded = (
        round(shift / unit) * unit for unit in np.multiply(_ROUND_SECONDS, second) if scatter
    )
    return replace(grid, shift=int(next((x for x in rounded if abs(x - shift) <= scatter), shift)))


def _error(grid: TimeGrid, ticks: np.ndarray) -> float:
    """The mean distance of the stamps from their steps, or infinity if too many have none."""
    late = grid.locate(ticks)[1]
    near = grid.is_near(late * max(_MANY_STAMPS / len(ticks), 1) ** 3)
    return abs(late).mean() if near.mean() >= _ON_GRID else np.inf


def _with_closed_times(grid: TimeGrid, clock: np.ndarray) -> TimeGrid:
    step = round(grid.length)
    gaps = np.diff(clock, append=clock[-1])
    wide = gaps > 1.5 * step
    skips = _is_leap_day(clock[wide] + step) & (gaps[wide] == step + DAY)
    # One skipped day shows a calendar only if a whole year lacks nothing else.
    sure = skips.sum() > 1 or (skips.all() and np.ptp(clock) > 360 * DAY)
    leap_days = not sure or bool(_is_leap_day(clock).any())
    return replace(grid, closed=closed_times(clock, step), leap_days=leap_days)


def _is_leap_day(clock: np.ndarray) -> np.ndarray:
    days = pd.DatetimeIndex(clock.astype("M8[us]"))
    return (days.day_of_year == 60) & days.is_leap_year
