"""Series without any value: which are filled from the others, and which were never measured."""

import numpy as np

from fasttucker.io import gaps
from fasttucker.io.tables.columns import are_alike
from fasttucker.io.tables.table import Table
from fasttucker.io.text.cells import first_rows


def left_empty(table: Table, added: np.ndarray) -> np.ndarray:
    """A mask of the cells to leave, for the table's rows and then the `added` ones."""
    if table.fitted and not table.fitted.details.get("unmeasured"):
        return np.zeros((len(table.codes) + len(added), len(table.value_columns)), bool)
    groups, total = _series(table, np.concatenate([table.codes, added]))
    skipped = _unmeasured(table, groups[: len(table.codes)], total)[groups]
    if not table.is_wide:
        # A row that is there just for its one value asks for that value.
        skipped[: len(table.codes)] = False
    return skipped


def series_names(table: Table) -> dict[str, list[list[str]]]:
    """The labels of the series that stay empty and, for new data, of the others."""
    if not table.is_wide or (table.fitted and not table.fitted.details.get("unmeasured")):
        return {}
    groups, total = _series(table, table.codes)
    empty = _unmeasured(table, groups, total)
    return {
        "measured" if table.fitted else "unmeasured": _names(
            table, groups, empty ^ bool(table.fitted)
        )
    }


def _places(table: Table) -> list[int]:
    time = table.data.time_modes
    return [mode for mode in range(table.codes.shape[1]) if time and mode not in time]


def _series(table: Table, codes: np.ndarray) -> tuple[np.ndarray, int]:
    return gaps.number_groups(codes, table.data.shape, _places(table))


def _unmeasured(table: Table, groups: np.ndarray, total: int) -> np.ndarray:
    """By place and column. A station with nothing at all is filled, and so is a like column."""
    known, data = ~np.isnan(table.values), table.data
    empty = np.stack([np.bincount(groups, column, total) == 0 for column in known.T], axis=1)
    places, columns = empty.all(axis=1, keepdims=True), empty.all(axis=0)
    if not table.is_wide or not empty.any():
        return empty
    if data.axes[-1].time:
        several = sum(data.shape[mode] > 1 for mode in _places(table)) > 1
        empty = np.repeat(places & several, empty.shape[1], axis=1)
    elif not table.fitted:
        empty &= ~places | columns
        if columns.any() and are_alike(table.value_columns, table.values):
            empty &= ~columns
    if table.fitted:
        before = set(map(tuple, table.fitted.details["unmeasured"]))
        empty[empty] = [tuple(name) in before for name in _names(table, groups, empty)]
    return empty


def _names(table: Table, groups: np.ndarray, chosen: np.ndarray) -> list[list[str]]:
    (series, columns), axes = np.nonzero(chosen), table.data.axes
    codes = table.codes[first_rows(groups, len(chosen))[series]]
    parts = [map(str, axes[mode].labels[codes[:, mode]]) for mode in _places(table)]
    if not axes[-1].time:
        parts.append(map(table.value_columns.__getitem__, columns))
    return [list(name) for name in zip(*parts, strict=True)]
