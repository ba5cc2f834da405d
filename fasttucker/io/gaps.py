"""Choosing the cells to fill."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows, flat_keys, number_groups
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.time.grid import as_numbers

_DURATIONS = (timedelta, np.timedelta64, pd.offsets.Tick)
MAX_FILLED_CELLS = 100_000_000


def check_size(cells: int) -> None:
    if cells > MAX_FILLED_CELLS:
        raise ValueError(
            f"the result would have {cells:,} cells, over the limit of {MAX_FILLED_CELLS:,}; "
            "use fit, and then predict the entries that you need"
        )


class Lattice:
    """Every step along the modes `along`, for each series that `indices` has in the other modes."""

    def __init__(self, indices: np.ndarray, shape: Sequence[int], along: Sequence[int]) -> None:
        self._indices = indices
        self._along = list(along)
        self._sizes = [shape[mode] for mode in along]
        others = [mode for mode in range(len(shape)) if mode not in along]
        self._series, self._count = number_groups(indices, shape, others)
        self.size = self._count * math.prod(self._sizes)

    @property
    def is_huge(self) -> bool:
        """Unasked, data grows at most 20-fold, or to 100,000 rows."""
        return self.size > min(max(20 * len(self._indices), 100_000), MAX_FILLED_CELLS)

    def absent(self) -> np.ndarray:
        """The coordinates that `indices` lacks."""
        check_size(self.size)
        lacking = np.ones((self._count, *self._sizes), bool)
        lacking[self._series, *self._indices[:, self._along].T] = False
        series, *steps = np.nonzero(lacking)
        absent = self._indices[first_rows(self._series, self._count)[series]]
        absent[:, self._along] = np.transpose(steps)
        return absent


def entries_alike(data: Labelled, cells: np.ndarray, modes: Sequence[int]) -> np.ndarray:
    """How many observations share each cell's rows in `modes`."""
    groups, count = number_groups(np.concatenate([data.indices, cells]), data.shape, modes)
    return np.bincount(groups[: len(data)], minlength=count)[groups[len(data) :]]


def in_short_gap(data: Labelled, cells: np.ndarray, max_gap: Any) -> np.ndarray:
    """Whether each cell lies in a run of at most `max_gap` missing steps of its series."""
    time = data.time_modes
    if not time:
        raise ValueError("`max_gap` needs a time mode; name it with `time`")
    both = np.concatenate([data.indices, cells])
    series, count = number_groups(both, data.shape, data.series_modes)
    # Each series gets a known step just before its start and just after its end.
    length = math.prod(data.shape[mode] for mode in time) + 2
    places = series * length + flat_keys(both, data.shape, time) + 1
    starts = np.arange(count) * length
    known = np.sort(np.concatenate([places[: len(data)], starts, starts + length - 1]))
    places = places[len(data) :]
    before = known[np.searchsorted(known, places, "right") - 1] % length
    after = known[np.searchsorted(known, places)] % length
    if str(max_gap).isdecimal():
        return after - before - 1 <= int(max_gap)
    axis = data.axes[time[0]]
    limit = _microseconds(max_gap, axis if len(time) == 1 else None)
    moments = as_numbers(axis.labels) * (10**6 if axis.calendar else 1)
    step = np.median(np.diff(moments)) if len(moments) > 1 else 0
    moments = np.r_[-step, moments - moments[0], np.ptp(moments) + step]
    return moments[after] - moments[before] - step <= limit


def _microseconds(max_gap: Any, axis: Axis | None) -> float:
    spelled = isinstance(max_gap, str) and max_gap[-1:].isalpha()
    timed = axis and (axis.kind in ("date", "duration") or axis.calendar)
    if timed and (spelled or isinstance(max_gap, _DURATIONS)):
        text = max_gap.replace("d", "D").replace("Day", "day") if spelled else max_gap
        if (limit := pd.to_timedelta(text, errors="coerce")) >= pd.Timedelta(0):
            return limit / pd.Timedelta(microseconds=1)
    raise ValueError(
        f"`max_gap` must be a number of steps or, for dates, a duration like 6h, not {max_gap}"
    )
