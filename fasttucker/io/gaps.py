"""Choosing the cells to fill."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import flat_keys
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.labels.steps import as_numbers
from fasttucker.io.text.cells import first_rows

_DURATIONS = (timedelta, np.timedelta64, pd.offsets.Tick)
MAX_FILLED_CELLS = 100_000_000
# Unasked, a table grows by at most this factor, or to this many rows.
MOST_GROWTH, ALWAYS_SMALL = 20, 100_000


def check_size(cells: int) -> None:
    if cells > MAX_FILLED_CELLS:
        raise ValueError(
            f"the result would have {cells:,} cells, over the limit of {MAX_FILLED_CELLS:,}; "
            "use fit, and then predict the entries that you need"
        )


def is_huge(cells: int, known: int) -> bool:
    return cells > min(max(MOST_GROWTH * known, ALWAYS_SMALL), MAX_FILLED_CELLS)


def number_groups(
    indices: np.ndarray, shape: Sequence[int], modes: Sequence[int]
) -> tuple[np.ndarray, int]:
    """Number the distinct coordinates along `modes`, in order of appearance."""
    groups, keys = pd.factorize(flat_keys(indices, shape, modes))
    return groups, len(keys)


def is_determined(cells: np.ndarray, groups: np.ndarray, count: int) -> bool:
    """Whether rows of the same group always have the same cell."""
    return bool(np.array_equal(cells[first_rows(groups, count)][groups], cells))


class Grid:
    """Every step along the modes `along`, for each series that `indices` has in the other modes."""

    def __init__(self, indices: np.ndarray, shape: Sequence[int], along: Sequence[int]) -> None:
        self._indices, self._shape, self._along = indices, shape, list(along)
        others = [mode for mode in range(len(shape)) if mode not in along]
        self._series, self._count = number_groups(indices, shape, others)
        self._steps = math.prod(shape[mode] for mode in along)
        self.size = self._count * self._steps

    def absent(self) -> np.ndarray:
        """The coordinates on the grid that `indices` lacks."""
        check_size(self.size)
        seen = np.zeros((self._count, self._steps), bool)
        seen[self._series, flat_keys(self._indices, self._shape, self._along)] = True
        series, steps = np.nonzero(~seen)
        absent = self._indices[first_rows(self._series, self._count)][series]
        sizes = [self._shape[mode] for mode in self._along]
        for mode, rows in zip(self._along, np.unravel_index(steps, sizes), strict=True):
            absent[:, mode] = rows
        return absent


def in_measured_series(data: Labelled, cells: np.ndarray, modes: Sequence[int]) -> np.ndarray:
    """Whether some observation shares each cell's rows in `modes`."""
    groups, count = number_groups(np.concatenate([data.indices, cells]), data.shape, modes)
    return np.bincount(groups[: len(data)], minlength=count)[groups[len(data) :]] > 0


def within_max_gap(data: Labelled, cells: np.ndarray, max_gap: Any) -> np.ndarray:
    """The cells that lie in a run of at most `max_gap` missing steps of their series."""
    if max_gap is None:
        return cells
    short = _in_short_gap(data, cells, max_gap)
    if not short.all():
        data.notes.append(f"left {np.count_nonzero(~short):,} cells empty in gaps over {max_gap}")
    return cells[short]


def _in_short_gap(data: Labelled, cells: np.ndarray, max_gap: Any) -> np.ndarray:
    time = data.time_modes
    if not time:
        raise ValueError("`max_gap` needs a time mode; name it with `time`")
    both = np.concatenate([data.indices, cells])
    others = [mode for mode in range(data.order) if mode not in time]
    length = math.prod(data.shape[mode] for mode in time)
    series, count = number_groups(both, data.shape, others)
    # Each series gets a known step just before its start and just after its end.
    places = series * (length + 2) + flat_keys(both, data.shape, time) + 1
    starts = np.arange(count) * (length + 2)
    known = np.sort(np.concatenate([places[: len(data)], starts, starts + length + 1]))
    places = places[len(data) :]
    before = known[np.searchsorted(known, places, "right") - 1] % (length + 2)
    after = known[np.searchsorted(known, places, "left")] % (length + 2)
    if str(max_gap).isdecimal():
        return after - before - 1 <= int(max_gap)
    moments, step, limit = _durations([data.axes[mode] for mode in time], max_gap)
    return moments[after] - moments[before] - step <= limit


def _durations(axes: list[Axis], max_gap: Any) -> tuple[np.ndarray, float, float]:
    """The time axis with one more step at each end, its step, and `max_gap`, in microseconds."""
    wrong = f"`max_gap` must be a number of steps or, for dates, a duration like 6h, not {max_gap}"
    axis, spelled = axes[0], isinstance(max_gap, str) and max_gap[-1:].isalpha()
    timed = axis.kind in ("date", "duration") or axis.calendar
    if len(axes) > 1 or not timed or not (spelled or isinstance(max_gap, _DURATIONS)):
        raise ValueError(wrong)
    try:
        limit = pd.Timedelta(
            max_gap.replace("d", "D").replace("Day", "day") if spelled else max_gap
        )
    except ValueError:
        raise ValueError(wrong) from None
    if not limit >= pd.Timedelta(0):
        raise ValueError(wrong)
    moments = as_numbers(axis.labels) * (10**6 if axis.calendar else 1)
    moments = moments - moments[0]
    step = float(np.median(np.diff(moments))) if len(moments) > 1 else 0.0
    ends = np.concatenate([moments[:1] - step, moments, moments[-1:] + step])
    return ends, step, limit / pd.Timedelta(microseconds=1)
