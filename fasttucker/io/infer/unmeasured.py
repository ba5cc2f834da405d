"""Series with next to no values: which are filled from the others, and which stay empty."""

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows, number_groups
from fasttucker.io.gaps import entries_alike
from fasttucker.io.labels.labelled import Labelled

# With fewer values than this, and under this share of the fullest column's, no error can be told.
_FEWEST_VALUES = 10
_LEAST_SHARE = 0.05


def find_unmeasured(
    data: Labelled, cells: np.ndarray, fitted: bool
) -> tuple[np.ndarray, list[list[str]]]:
    """Whether each of some missing cells is in a series that stays empty, and those series' labels.

    In new data, only a series that stayed empty in the `fitted` data can.
    """
    before = set(map(tuple, data.schema.unmeasured))
    if not len(cells) or (fitted and not before):
        return cells[:, 0] < 0, []
    heads, series = _heads(data, cells)
    modes = data.series_modes
    places = [mode for mode in modes if not data.axes[mode].of_columns]
    empty = entries_alike(data, heads, modes) == 0 if places else heads[:, 0] < 0
    # A lone station is filled from the others, but land on a map of the sea is not.
    if empty.any() and not fitted and sum(data.shape[mode] > 1 for mode in places) < 2:
        empty &= entries_alike(data, heads, places) > 0
    if places != modes:
        counts = np.bincount(data.indices[:, -1], minlength=data.shape[-1])
        sparse = counts <= min(_FEWEST_VALUES - 1, _LEAST_SHARE * counts.max())
        if sparse.any():
            left = sparse if fitted or sparse.all() else ~_like_the_others(data, counts, sparse)
            empty = np.where(sparse[heads[:, -1]], left[heads[:, -1]], empty)
    if fitted:
        empty[empty] = [tuple(name) in before for name in _names(data, heads[empty])]
    return empty[series], _names(data, heads[empty])


def still_unmeasured(data: Labelled, sparse: list[list[str]]) -> list[list[str]]:
    """The series that stayed empty before, less those that `data` has and that are not `sparse`."""
    measured = {*map(tuple, _names(data, _heads(data, data.indices)[0]))} - {*map(tuple, sparse)}
    return [name for name in data.schema.unmeasured if tuple(name) not in measured]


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
