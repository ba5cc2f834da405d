"""Choosing the cells to fill."""

import math
import re
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows, flat_keys, matching_rows, number_groups
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.time.grid import as_numbers

MAX_FILLED_CELLS = 100_000_000
# With fewer values than this, and under this share of the fullest column's, no error can be told.
_FEWEST_VALUES = 10
_LEAST_SHARE = 0.05


def check_size(cells: int) -> None:
    if cells > MAX_FILLED_CELLS:
        raise ValueError(
            f"the result would have {cells:,} cells, over the limit of {MAX_FILLED_CELLS:,}; "
            "use fit, and then predict the entries that you need"
        )


def absent_cells(indices: np.ndarray, shape: Any, along: Any, asked: bool) -> tuple[Any, int]:
    """The steps along some modes (or else all) that each series of `indices` lacks, and how many
    cells there are with them. Unless `asked`, data grows at most 20-fold, or to 100,000 rows."""
    along = along or range(len(shape))
    series, count = number_groups(indices, {*range(len(shape))} - {*along})
    sizes = [shape[mode] for mode in along]
    size = count * math.prod(sizes)
    if not asked and size > min(max(20 * len(indices), 100_000), MAX_FILLED_CELLS):
        return None, size
    check_size(size)
    lacking = np.ones((count, *sizes), bool)
    lacking[series, *indices[:, along].T] = False
    own, *steps = lacking.nonzero()
    absent = indices[first_rows(series)[own]]
    absent.T[along] = steps
    return absent, size


def in_short_gap(data: Labelled, cells: np.ndarray, max_gap: Any) -> np.ndarray:
    """Whether each cell lies in a run of at most `max_gap` missing steps of its series."""
    time = data.time_modes
    if not time:
        raise ValueError("`max_gap` needs a time mode; name it with `time`")
    both = np.r_[data.indices, cells]
    series, count = number_groups(both, data.series_modes)
    # Each series gets a known step just before its start and just after its end.
    length = math.prod(data.shape[mode] for mode in time) + 2
    known, places = np.split(series * length + flat_keys(both, data.shape, time) + 1, [len(data)])
    starts = np.arange(count) * length
    known = np.sort(np.r_[known, starts, starts + length - 1])
    before = known[known.searchsorted(places, "right") - 1] % length
    after = known[known.searchsorted(places)] % length
    if str(max_gap).isdecimal():
        return after - before - 1 <= int(max_gap)
    axis, *finer = (data.axes[mode] for mode in time)
    timed = not finer and (axis.kind in ("date", "duration") or axis.calendar)
    # A bare number is no duration, and pandas spells days in its own way.
    text = re.sub(r"(?<=[\d ])d(?!a)", "D", max_gap) if isinstance(max_gap, str) else max_gap
    limit = pd.to_timedelta(text, errors="coerce").total_seconds()
    if not (timed and re.search("[:A-Za-z]", str(text)) and limit >= 0):
        raise ValueError(
            f"`max_gap` must be a number of steps or, for dates, a duration like 6h, not {max_gap}"
        )
    moments = as_numbers(axis.labels) / (1 if axis.calendar else 1e6)
    step = np.median(np.diff(moments)) if len(moments) > 1 else 0
    moments = np.r_[moments[0] - step, moments, moments[-1] + step]
    return moments[after] - moments[before] - step <= limit + 1e-6


def series_of(data: Labelled, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    """Each cell's series, and one cell and the labels of each series."""
    series = number_groups(cells, data.series_modes)[0]
    heads = cells[first_rows(series)]
    parts = [map(str, data.axes[mode].labels[heads[:, mode]]) for mode in data.series_modes]
    return series, heads, list(zip(*parts, strict=True))


def unmeasured_series(data: Labelled, cells: np.ndarray, fitted: bool) -> list[Any]:
    """The labels of the series with next to no values that stay empty, of those that have `cells`.

    In new data, they are those that stayed empty in the `fitted` data and still have no values.
    """
    columns = data.indices[:, -1]
    counts = np.bincount(columns, minlength=data.shape[-1])
    places = [mode for mode in data.series_modes if not data.axes[mode].of_columns]
    sparse = counts <= min(_FEWEST_VALUES - 1, _LEAST_SHARE * counts.max())
    sparse &= places != data.series_modes
    if fitted:
        measured = set(series_of(data, data.indices[~sparse[columns]])[2])
        return [name for name in map(tuple, data.schema.unmeasured) if name not in measured]
    if not (places or sparse.any()):
        return []
    _, heads, names = series_of(data, cells)
    empty = matching_rows(data.indices, heads, data.series_modes) < 0
    # A lone station is filled from the others, but land on a map of the sea is not.
    if empty.any() and sum(data.shape[mode] > 1 for mode in places) < 2:
        empty &= matching_rows(data.indices, heads, places) >= 0
    left = sparse
    if sparse.any() and not sparse.all():
        # A column holds the others' quantity by its name or, if it is empty, by their values.
        stems = data.axes[-1].labels.str.replace(r"\d+", "", regex=True)
        spread = pd.Series(data.values).groupby(columns).quantile(np.r_[0.1, 0.5, 0.9]).unstack()
        low, middle, high = spread[~sparse[spread.index]].to_numpy().T
        least, usual, most = np.quantile(high - low, [0.1, 0.5, 0.9])
        alike = most <= 3 * least and np.ptp(np.quantile(middle, [0.1, 0.9])) <= usual
        others = stems[~sparse]
        left = ~(stems.isin(others) | (counts == 0) & alike & (others.nunique() > 1))
    return list(compress(names, np.where(sparse[heads[:, -1]], left[heads[:, -1]], empty)))
