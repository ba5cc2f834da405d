"""Telling the rows that a table lost from those that never existed."""

import numpy as np
import pandas as pd

from fasttucker.data.groups import flat_keys
from fasttucker.io import gaps
from fasttucker.io.labels.schedule import closed_times, is_closed
from fasttucker.io.labels.steps import as_numbers
from fasttucker.io.tables.table import Table
from fasttucker.io.text.cells import name_key

# A series that keeps hours of its own lacks at least this share of the steps.
_CLOSED_SHARE = 0.1
_FEWEST_ROWS = 10


def plausible_rows(table: Table, added: np.ndarray, time: list[int]) -> np.ndarray:
    """Those of the absent rows that lie within their series' own span, hours and calendar."""
    data, count = table.data, len(table.codes)
    both = np.concatenate([table.codes, added])
    places = [mode for mode in range(both.shape[1]) if mode not in time]
    series, total = gaps.number_groups(both, data.shape, places)
    steps, axis = flat_keys(both, data.shape, time), data.axes[time[0]]
    wanted = (steps[:count].min() <= steps) & (steps <= steps[:count].max())
    for mode in (mode for mode in time if name_key(data.axes[mode].name) == "week"):
        is_53 = data.axes[mode].labels[both[:, mode]] == 53
        wanted &= ~is_53 | np.isin(steps, steps[:count]) | (len(time) == 1)
    if len(time) == 1 and axis.step and isinstance(axis.labels, pd.DatetimeIndex):
        wanted &= ~_never_leaps(axis.labels, steps, count)
        if total > 1 and axis.step.unit in ("microsecond", "day"):
            clock = as_numbers(axis.labels.tz_localize(None))[steps]
            wanted &= ~_closed(clock, series, count, round(axis.step.length))
    wanted &= (axis.body.start <= both[:, time[0]]) & (both[:, time[0]] < axis.body.stop)
    wanted[:count] = True
    outside = wanted & _beyond_span(series, steps, wanted, count)
    if outside.any():
        data.notes.append(
            f"added none of the {np.count_nonzero(outside):,} rows from before a series began or "
            "after it ended (see `add_rows='all'`)"
        )
    return added[(wanted & ~outside)[count:]]


def _beyond_span(
    series: np.ndarray, steps: np.ndarray, wanted: np.ndarray, count: int
) -> np.ndarray:
    """The rows at a series' ends, where more are absent than in any gap inside a series."""
    rows = np.flatnonzero(wanted)
    rows = rows[np.lexsort((steps[rows], series[rows]))]
    absent, starts = rows >= count, np.diff(series[rows], prepend=-1) != 0
    runs = np.cumsum(starts | np.diff(absent, prepend=False)) - 1
    lengths, at_end = np.bincount(runs, absent), np.zeros(runs[-1] + 1, bool)
    at_end[runs[starts | np.roll(starts, -1)]] = True
    beyond = np.zeros(len(series), bool)
    beyond[rows] = (at_end & (lengths > lengths[~at_end].max(initial=1)))[runs]
    return beyond


def _closed(clock: np.ndarray, series: np.ndarray, count: int, step: int) -> np.ndarray:
    """The rows that fall in their own series' closed times, as one shop's Sundays do."""
    closed, sizes = np.zeros(len(series), bool), np.bincount(series)
    known = np.bincount(series[:count], minlength=len(sizes))
    order, ends = np.argsort(series, kind="stable"), np.cumsum(sizes)
    for k in np.flatnonzero((known >= _FEWEST_ROWS) & (sizes - known > _CLOSED_SHARE * sizes)):
        rows = order[ends[k] - sizes[k] : ends[k]]
        closed[rows] = is_closed(closed_times(clock[rows[: known[k]]], step), clock[rows])
    return closed


def _never_leaps(labels: pd.DatetimeIndex, steps: np.ndarray, count: int) -> np.ndarray:
    """The rows of 29 February, if the table is of a calendar without that day."""
    leap = ((labels.month == 2) & (labels.day == 29))[steps]
    years = np.unique(labels.year[steps[leap]])
    only_lack = leap[count:].all() and labels[-1] - labels[0] > pd.Timedelta(days=360)
    return leap & (not leap[:count].any() and (len(years) > 1 or bool(only_lack)))
