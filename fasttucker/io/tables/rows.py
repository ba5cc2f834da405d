"""The rows that a table lacks: which to add, what they hold and where they stand."""

from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import (
    first_rows,
    flat_keys,
    is_determined,
    matching_rows,
    number_groups,
)
from fasttucker.io.gaps import absent_cells
from fasttucker.io.notes import Assumption
from fasttucker.io.options import Extent
from fasttucker.io.tables.apply import Table
from fasttucker.io.text import cell_codes, name_key, taken
from fasttucker.io.time.grid import wall_clock
from fasttucker.io.time.hours import closed_times, is_closed

_MONTH_DAYS = np.array([31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])


def missing_rows(table: Table, extent: Extent, notes: list[str]) -> np.ndarray:
    """The coordinates of the rows to add."""
    codes = table.codes
    data = table.data
    time = table.time_modes
    asked = extent.add_rows == "all"
    if extent.add_rows == "none" or not (time or asked):
        return codes[:0]
    absent, size = absent_cells(codes, data.shape[: table.width], not asked and time, asked)
    if asked:
        return absent
    if absent is None:
        why = f"every step of every series would make {size:,}"
    elif 2 * len(codes) <= size and not all(data.axes[mode].regular for mode in time):
        why = "the times are irregular, and the series do not share them"
    else:
        lost = absent[_are_lost(table, absent, notes)]
        # Visits and sales happen when they do, and nothing is lost between them.
        if len(lost) <= 4 * len(codes) or table.width == len(time) or not data.schema.guessed:
            return lost
        why = f"{len(lost):,} would be new; if they are lost, name the `modes`"
    notes.append(Assumption(f"added no rows: {why} (see `add_rows='all'`)"))
    return codes[:0]


def other_columns(table: Table, added: np.ndarray) -> dict[str, pd.Series]:
    """The columns that are not values. New rows copy what their labels determine."""
    data = table.data
    frame = table.frame.drop(columns=data.schema.values).reset_index(drop=True)
    if not len(added):
        return dict(frame)
    body = frame.iloc[table.rows]
    columns = {}
    for axis, old, wanted in zip(data.axes, table.codes.T, added.T, strict=False):
        donors = first_rows(old, len(axis))
        new = np.flatnonzero(donors < 0)
        before = np.maximum.accumulate((donors >= 0) * np.arange(len(axis)))
        derived = data.schema.derived if axis.kind == "date" else {}
        like = body.iloc[donors[before[new]]]
        cells = axis.spell(axis.labels[new], like, body, derived) if len(new) else {}
        donors = table.rows[donors]
        donors[new] = len(frame) + np.arange(len(new))
        for name in (*axis.columns, *derived):
            columns[name] = taken(
                frame[name], np.r_[frame.index, donors[wanted]], cells.get(name, ())
            )
    series = [mode for mode in range(table.width) if mode not in table.time_modes]
    for name in frame.columns.difference(list(columns)):
        codes = cell_codes(body[name])
        sources = np.full(len(added), -1)
        for modes in (*zip(series), series, table.time_modes):
            groups, count = number_groups(table.codes, modes)
            # With one row a group, anything is "determined".
            if count < len(body) and is_determined(codes, groups):
                sources = np.r_[table.rows, -1][matching_rows(table.codes, added, modes)]
                break
        columns[name] = taken(frame[name], np.r_[frame.index, sources])
    return columns


def _series_and_steps(table: Table, added: np.ndarray, time: list[int]) -> tuple[Any, Any]:
    """Those of the table's rows, and then of the added ones."""
    both = np.r_[table.codes, added]
    others = [mode for mode in range(table.width) if mode not in time]
    return flat_keys(both, table.data.shape, others), flat_keys(both, table.data.shape, time)


def row_order(table: Table, added: np.ndarray) -> np.ndarray:
    """Keep the rows in their order, and put each new one beside its neighbour in time."""
    count = len(table.codes)
    series, steps = _series_and_steps(table, added, table.time_modes or [table.width - 1])
    if np.sign(np.diff(steps[:count])).sum() < 0:
        steps = -steps
    # The slower of the two to change is the one that the rows are sorted by.
    run, within = sorted((series, steps), key=lambda x: np.count_nonzero(np.diff(x[:count])))
    order = np.lexsort((within, run))
    old = pd.Series(table.rows).reindex(order)
    # A new row follows the row before it, unless it is the first of its run.
    after = old.groupby(run[order]).ffill() + 0.5
    places = after.fillna(old.bfill() - 0.25).fillna(old.ffill() + 0.5)[order >= count]
    rows = np.r_[: len(table.frame), places.index - count + len(table.frame)]
    return rows[np.r_[: len(table.frame), places].argsort(stable=True)]


def _are_lost(table: Table, added: np.ndarray, notes: list[str]) -> np.ndarray:
    """Whether each absent row lies within its series' own span, hours and calendar."""
    axes = table.data.axes
    mode, *finer = time = table.time_modes
    axis = axes[mode]
    series, steps = _series_and_steps(table, added, time)
    both = np.r_[table.codes, added]
    absent = np.arange(len(both)) >= len(table.codes)
    seen = steps[~absent]
    wanted = (seen.min() <= steps) & (steps <= seen.max())
    wanted &= (axis.body.start <= both[:, mode]) & (both[:, mode] < axis.body.stop)
    if finer:
        # Not every year has a week 53, nor every month a 31st.
        parts = {
            name_key(axes[m].name): axes[m].labels[both[:, m]]
            for m in time
            if axes[m].kind == "number"
        }
        days = _MONTH_DAYS.take(np.int64(parts.get("month", 1)) - 1, mode="clip")
        seldom = (parts.get("week") == 53) | (parts.get("day", 1) > days) & ("month" in parts)
        wanted &= ~seldom | np.isin(steps, seen)
    elif axis.grid and axis.kind == "date" and np.ptp(series):
        # One shop may close on Sundays. Such a series lacks a tenth of the steps or more.
        clock = wall_clock(axis.labels)[steps] + axis.grid.offset
        for rows in map(np.asarray, pd.Series(series).groupby(series).indices.values()):
            if 10 <= len(known := rows[~absent[rows]]) < 0.9 * len(rows):
                closed = closed_times(clock[known], round(axis.grid.length))
                wanted[rows] &= ~is_closed(closed, clock[rows])
    # A series began late or ended early if more rows are absent there than in any gap inside one.
    rows = np.flatnonzero(wanted | ~absent)
    rows = rows[np.lexsort((steps[rows], series[rows]))]
    starts = np.diff(series[rows], prepend=-1) != 0
    runs = np.cumsum(starts | np.diff(absent[rows], prepend=False)) - 1
    lengths = np.bincount(runs, absent[rows])
    at_end = np.bincount(runs, starts | np.roll(starts, -1)) > 0
    if len(outside := rows[(at_end & (lengths > lengths[~at_end].max(initial=1)))[runs]]):
        wanted[outside] = False
        notes.append(
            f"added none of the {len(outside):,} rows from before a series began or "
            "after it ended (see `add_rows='all'`)"
        )
    return wanted[absent]
