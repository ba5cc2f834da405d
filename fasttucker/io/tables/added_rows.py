"""The rows that a table lacks: which to add, what they hold and where they stand."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import flat_keys
from fasttucker.io import gaps
from fasttucker.io.labels import parsing
from fasttucker.io.labels.axes import Axis, Labels
from fasttucker.io.labels.steps import as_numbers
from fasttucker.io.notes import Assumption
from fasttucker.io.options import Extent
from fasttucker.io.tables.spans import plausible_rows
from fasttucker.io.tables.table import Table
from fasttucker.io.text.cells import (
    distinct,
    first_rows,
)

# On an irregular axis, series share their steps only if most of the grid is there.
_SHARED_STEPS = 0.5
_TIMES_COMPARED = 1000


def missing_rows(table: Table, extent: Extent) -> np.ndarray:
    """The coordinates of the rows to add."""
    width, data = table.codes.shape[1], table.data
    time = [mode for mode in data.time_modes if mode < width]
    if extent.add_rows == "all":
        return gaps.Grid(table.codes, data.shape[:width], range(width)).absent()
    if extent.add_rows == "none" or not time:
        return table.codes[:0]
    grid = gaps.Grid(table.codes, data.shape[:width], time)
    if gaps.is_huge(grid.size, len(table.codes)):
        why = f"every step of every series would make {grid.size:,}"
    elif len(table.codes) <= _SHARED_STEPS * grid.size and not all(
        data.axes[mode].regular or data.axes[mode].kind == "text" for mode in time
    ):
        why = "the times are irregular, and the series do not share them"
    else:
        return plausible_rows(table, grid.absent(), time)
    data.notes.append(Assumption(f"added no rows: {why} (see `add_rows='all'`)"))
    return table.codes[:0]


def other_columns(table: Table, added: np.ndarray) -> dict[str, pd.Series]:
    """The columns that are not values. New rows copy what their labels determine."""
    frame, (count, width) = table.frame, table.codes.shape
    names = [name for name in frame.columns if name not in table.value_columns]
    if not len(added):
        return {name: frame[name].reset_index(drop=True) for name in names}
    both, own_rows = np.concatenate([table.codes, added]), np.arange(len(frame))
    columns, data_rows = {}, frame.iloc[table.rows]
    for mode, axis in enumerate(table.data.axes[:width]):
        donors = first_rows(table.codes[:, mode], len(axis))
        new = np.flatnonzero(donors < 0)
        before = np.maximum.accumulate(np.where(donors < 0, 0, np.arange(len(axis))))
        like = data_rows[names].iloc[donors[before[new]]]
        labels, offsets = Labels(axis.labels[new]), time_offsets(table) if axis.time else {}
        spelled = axis.spell(labels, like, data_rows) if len(new) else {}
        spelled |= offset_cells(axis, labels, like, data_rows, offsets) if len(new) else {}
        donors = table.rows[donors]
        donors[new] = len(frame) + np.arange(len(new))
        for name in (*axis.columns, *offsets):
            column = extended(frame[name], spelled[name]) if len(new) else frame[name]
            columns[name] = taken(column, np.concatenate([own_rows, donors[added[:, mode]]]))
    series = [mode for mode in range(width) if mode not in table.data.time_modes]
    keys = [
        gaps.number_groups(both, table.data.shape, modes)
        for modes in (*([mode] for mode in series), series, table.data.time_modes)
        if all(mode < width for mode in modes)
    ]
    for name in (name for name in names if name not in columns):
        cells, sources = cell_codes(data_rows[name]), np.full(len(added), -1)
        for groups, total in keys:
            # With one row a group, anything is "determined".
            if total < count and gaps.is_determined(cells, groups[:count], total):
                donors = first_rows(groups[:count], total)[groups[count:]]
                sources = np.where(donors < 0, -1, table.rows[donors])
                break
        columns[name] = taken(frame[name], np.concatenate([own_rows, sources]))
    return columns


def time_offsets(table: Table) -> dict[str, int]:
    """The columns of times that keep a fixed distance from the labels, in microseconds."""
    time = [mode for mode in table.data.time_modes if mode < table.codes.shape[1]]
    if len(time) != 1 or (axis := table.data.axes[time[0]]).kind != "date":
        return {}
    offsets, first = dict[str, int](), first_rows(table.codes[:, time[0]], len(axis))
    rows = np.flatnonzero(first >= 0)[-_TIMES_COMPARED:]
    for name in table.data.form.others or ():
        column = table.frame[name].iloc[table.rows[first[rows]]]
        if not column.hasnans and len(rows) > 1 and len(str(column.iloc[0])) >= 8:
            with contextlib.suppress(ValueError, TypeError, NotImplementedError):
                codes, cells, complain = parsing.distinct_lines(column.to_frame())
                apart = (
                    as_numbers(axis.read(cells, complain))[codes] - as_numbers(axis.labels)[rows]
                )
                offsets |= {} if np.ptp(apart) else {name: int(apart[0])}
    return offsets


def offset_cells(
    axis: Axis, labels: Labels, like: pd.DataFrame, frame: pd.DataFrame, offsets: dict[str, int]
) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, offset in offsets.items():
        moved = Labels(labels + np.timedelta64(offset, "us"))
        cells |= replace(axis, columns=(name,)).spell(moved, like, frame)
    return cells


def row_order(table: Table, added: np.ndarray) -> np.ndarray:
    """Keep the rows in their order, and put each new one beside its neighbour in time."""
    (count, width), shape = table.codes.shape, table.data.shape
    time = [mode for mode in table.data.time_modes if mode < width] or [width - 1]
    both = np.concatenate([table.codes, added])
    series = flat_keys(both, shape, [mode for mode in range(width) if mode not in time])
    steps = flat_keys(both, shape, time)
    steps *= -1 if np.sign(np.diff(steps[:count])).sum() < 0 else 1
    by_series = np.count_nonzero(np.diff(series[:count])) <= np.count_nonzero(
        np.diff(steps[:count])
    )
    order = np.lexsort((steps, series) if by_series else (series, steps))
    old, places = order < count, np.arange(len(order))
    before = np.maximum.accumulate(np.where(old, places, -1))
    after = np.minimum.accumulate(np.where(old, places, len(order))[::-1])[::-1]
    run = (series if by_series else steps)[order]
    leads = (before < 0) | ((run[before] != run) & (after < len(order)))
    anchors = np.where(leads, after, before)
    beside = np.concatenate([np.arange(len(table.frame)), np.zeros(len(added), int)])
    offsets = np.zeros(len(beside), int)
    new = order[~old] - count + len(table.frame)
    beside[new], offsets[new] = table.rows[order[anchors[~old]]], (places - anchors)[~old]
    return np.lexsort((offsets, beside))


def cell_codes(column: pd.Series) -> np.ndarray:
    try:
        codes, cells = distinct(column)
    except (TypeError, NotImplementedError):  # Lists and the like are never copied.
        return np.arange(len(column))
    return pd.factorize(cells, use_na_sentinel=False)[0][codes]


def taken(column: pd.Series, rows: np.ndarray) -> pd.Series:
    """The cells at `rows`, with an empty cell for -1. Whole numbers stay whole."""
    if column.dtype.kind in "biu" and isinstance(column.dtype, np.dtype) and (rows < 0).any():
        column = column.convert_dtypes()
    return pd.Series(column.array.take(rows, allow_fill=True), dtype=column.dtype)


def extended(column: pd.Series, cells: Any) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(column.dtype.categories.dtype)
    new = pd.Series(cells)
    if column.dtype.kind in "iu" and new.dtype.kind == "f" and (new % 1).any():
        column = column.astype(np.float64)
    new = new.astype(column.dtype)
    return pd.concat([column, new], ignore_index=True)
