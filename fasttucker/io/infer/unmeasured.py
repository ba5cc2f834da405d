"""Series with next to no values: which are filled from the others, and which stay empty."""

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows, number_groups
from fasttucker.io.gaps import entries_alike
from fasttucker.io.labels.labelled import Labelled

# With fewer values than this, and under this share of the fullest column's, no error can be told.
_FEWEST_VALUES = 10
_LEAST_SHARE = 0.05


def find_unmeasured(data: Labelled, cells: np.ndarray) -> list[list[str]]:
    """The labels of the series that stay empty, among those of some missing cells."""
    modes = data.series_modes
    heads = _heads(data, cells)[0]
    empty = entries_alike(data, heads, modes) == 0
    places = [mode for mode in modes if not data.axes[mode].of_columns]
    # A lone station is filled from the others, but land on a map of the sea is not.
    if sum(data.shape[mode] > 1 for mode in places) < 2 and empty.any():
        empty &= places != modes and entries_alike(data, heads, places) > 0
    if places != modes:
        counts = np.bincount(data.indices[:, -1], minlength=data.shape[-1])
        sparse = counts < min(_FEWEST_VALUES, _LEAST_SHARE * counts.max())
        if sparse.any():
            column = heads[:, -1]
            empty = np.where(sparse[column], ~_like_the_others(data, counts, sparse)[column], empty)
    return _names(data, heads[empty])


def in_unmeasured(data: Labelled, cells: np.ndarray, names: list[list[str]]) -> np.ndarray:
    """Whether each cell is in one of the named series, and `data` has too few values of it."""
    heads, series = _heads(data, cells)
    known = set(map(tuple, names))
    named = np.array([tuple(name) in known for name in _names(data, heads)], bool)
    return (named & (entries_alike(data, heads, data.series_modes) < _FEWEST_VALUES))[series]


def still_unmeasured(data: Labelled, names: list[list[str]]) -> list[list[str]]:
    """The named series that `data` has no value of."""
    measured = set(map(tuple, _names(data, _heads(data, data.indices)[0]))) if names else ()
    return [name for name in names if tuple(name) not in measured]


def _heads(data: Labelled, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One cell of each series, and each cell's series."""
    series, count = number_groups(cells, data.shape, data.series_modes)
    return cells[first_rows(series, count)], series


def _names(data: Labelled, cells: np.ndarray) -> list[list[str]]:
    parts = [map(str, data.axes[mode].labels[cells[:, mode]]) for mode in data.series_modes]
    return [list(name) for name in zip(*parts, strict=True)]


def _like_the_others(data: Labelled, counts: np.ndarray, sparse: np.ndarray) -> np.ndarray:
    """Whether each column holds the others' quantity: by its name or, if empty, by their values."""
    stems = data.axes[-1].labels.str.replace(r"\d+", "", regex=True)
    spread = pd.Series(data.values).groupby(data.indices[:, -1]).quantile(np.r_[0.1, 0.5, 0.9])
    low, middle, high = spread.unstack().loc[np.flatnonzero(~sparse)].to_numpy().T
    least, usual, most = np.quantile(high - low, [0.1, 0.5, 0.9])
    alike = most <= 3 * least and np.ptp(np.quantile(middle, [0.1, 0.9])) <= usual
    return stems.isin(stems[~sparse]) | ((counts == 0) & alike & (stems[~sparse].nunique() > 1))
