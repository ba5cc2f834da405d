"""The rows that a table lacks: which to add, what they hold and where they stand."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows, flat_keys, is_determined, number_groups
from fasttucker.io.gaps import Lattice
from fasttucker.io.labels.axes import Axis, Labels
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.labels.parsing import moments_of
from fasttucker.io.notes import Assumption
from fasttucker.io.options import Extent
from fasttucker.io.tables.apply import Table
from fasttucker.io.text.cells import cell_codes, extended, name_key, taken
from fasttucker.io.time.formats import shifted_alike
from fasttucker.io.time.grid import as_numbers
from fasttucker.io.time.hours import closed_times, is_closed
from fasttucker.io.time.parts import spell_held

_MONTH_DAYS = np.array([31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])


def missing_rows(table: Table, extent: Extent, notes: list[str]) -> np.ndarray:
    """The coordinates of the rows to add."""
    count, width = table.codes.shape
    data = table.data
    if extent.add_rows == "all":
        return Lattice(table.codes, data.shape[:width], range(width)).absent()
    if extent.add_rows == "none" or not table.time_modes:
        return table.codes[:0]
    lattice = Lattice(table.codes, data.shape[:width], table.time_modes)
    if lattice.is_huge:
        why = f"every step of every series would make {lattice.size:,}"
    elif 2 * count <= lattice.size and not all(data.axes[m].regular for m in table.time_modes):
        why = "the times are irregular, and the series do not share them"
    else:
        lost = _lost_rows(table, lattice.absent(), notes)
        # Visits and sales happen when they do, and nothing is lost between them.
        if len(lost) <= 4 * count or width == len(table.time_modes) or not data.schema.guessed:
            return lost
        why = f"{len(lost):,} would be new; if they are lost, name the `modes`"
    notes.append(Assumption(f"added no rows: {why} (see `add_rows='all'`)"))
    return table.codes[:0]


def other_columns(table: Table, added: np.ndarray) -> dict[str, pd.Series]:
    """The columns that are not values. New rows copy what their labels determine."""
    data = table.data
    frame = table.frame.drop(columns=data.schema.values).reset_index(drop=True)
    if not len(added):
        return dict(frame)
    count, width = table.codes.shape
    body = frame.iloc[table.rows]
    columns = {}
    for mode, axis in enumerate(data.axes[:width]):
        donors = first_rows(table.codes[:, mode], len(axis))
        new = np.flatnonzero(donors < 0)
        before = np.maximum.accumulate(np.where(donors < 0, 0, np.arange(len(axis))))
        derived = data.schema.derived if axis.kind == "date" else {}
        like = body.iloc[donors[before[new]]]
        cells = time_cells(axis, derived, axis.labels[new], like, body) if len(new) else {}
        donors = table.rows[donors]
        donors[new] = len(frame) + np.arange(len(new))
        for name in (*axis.columns, *derived):
            column = extended(frame[name], cells[name]) if len(new) else frame[name]
            columns[name] = taken(column, np.r_[frame.index, donors[added[:, mode]]])
    both = np.concatenate([table.codes, added])
    series = [mode for mode in range(width) if mode not in table.time_modes]
    rest = [name for name in frame.columns if name not in columns]
    keys = [
        number_groups(both, data.shape, x) for x in (*zip(series), series, table.time_modes) if rest
    ]
    for name in rest:
        cells_seen = cell_codes(body[name])
        sources = np.full(len(added), -1)
        for groups, total in keys:
            # With one row a group, anything is "determined".
            if total < count and is_determined(cells_seen, groups[:count], total):
                sources = np.append(table.rows, -1)[
                    first_rows(groups[:count], total)[groups[count:]]
                ]
                break
        columns[name] = taken(frame[name], np.r_[frame.index, sources])
    return columns


def time_cells(
    axis: Axis, derived: dict[str, str], labels: Any, like: pd.DataFrame, seen: pd.DataFrame
) -> dict[str, Any]:
    """New steps' cells, in the style of the rows `like`, in the columns that time determines."""
    cells = axis.spell(labels, like, seen)
    for name, role in derived.items():
        starts = moments_of(like[list(axis.columns)], axis.day_first)
        if role == "offset":
            ends = shifted_alike(labels, starts, moments_of(like[[name]], axis.day_first))
            cells |= replace(axis, columns=(name,)).spell(Labels(ends), like, seen)
        else:
            cells[name] = spell_held(role, labels, starts, like[name], seen[name])
    return cells


def row_order(table: Table, added: np.ndarray) -> np.ndarray:
    """Keep the rows in their order, and put each new one beside its neighbour in time."""
    count, width = table.codes.shape
    time = table.time_modes or [width - 1]
    both = np.concatenate([table.codes, added])
    series = flat_keys(both, table.data.shape, [m for m in range(width) if m not in time])
    steps = flat_keys(both, table.data.shape, time)
    steps *= -1 if np.sign(np.diff(steps[:count])).sum() < 0 else 1
    # The slower of the two to change is the one that the rows are sorted by.
    run, within = sorted((series, steps), key=lambda x: np.count_nonzero(np.diff(x[:count])))
    order = np.lexsort((within, run))
    old = order < count
    places = np.arange(len(order))
    before = np.maximum.accumulate(np.where(old, places, -1))
    after = np.minimum.accumulate(np.where(old, places, len(order))[::-1])[::-1]
    leads = (before < 0) | ((run[order[before]] != run[order]) & (after < len(order)))
    anchors = np.where(leads, after, before)
    back = first_rows(order, len(order))[count:]
    beside = np.r_[: len(table.frame), table.rows[order[anchors[back]]]]
    return np.lexsort((np.r_[np.zeros(len(table.frame)), back - anchors[back]], beside))


def _lost_rows(table: Table, added: np.ndarray, notes: list[str]) -> np.ndarray:
    """Those of the absent rows that lie within their series' own span, hours and calendar."""
    data = table.data
    time = table.time_modes
    count = len(table.codes)
    both = np.concatenate([table.codes, added])
    series, total = number_groups(both, data.shape, {*range(both.shape[1])} - {*time})
    steps = flat_keys(both, data.shape, time)
    axis = data.axes[time[0]]
    wanted = (steps[:count].min() <= steps) & (steps <= steps[:count].max())
    wanted &= (axis.body.start <= both[:, time[0]]) & (both[:, time[0]] < axis.body.stop)
    if time[1:]:
        wanted &= ~_seldom_exists(data, both) | np.isin(steps, steps[:count])
    if total > 1 == len(time) and axis.grid and axis.kind == "date":
        clock = (
            as_numbers(pd.DatetimeIndex(axis.labels).tz_localize(None))[steps] + axis.grid.offset
        )
        wanted &= ~_closed(clock, series, count, round(axis.grid.length))
    if axis.grid and not axis.even and len(time) == 1:
        # One series' reading between two steps is no step of the others.
        wanted &= axis.grid.is_near(axis.grid.locate(axis.grid.ticks(axis.labels))[1])[steps]
    wanted[:count] = True
    outside = _beyond_span(series, steps, wanted, count)
    if outside.any():
        notes.append(
            f"added none of the {np.count_nonzero(outside):,} rows from before a series began or "
            "after it ended (see `add_rows='all'`)"
        )
    return added[(wanted & ~outside)[count:]]


def _seldom_exists(data: Labelled, cells: np.ndarray) -> Any:
    """Not every year has a week 53, nor every month a 31st."""
    axes = enumerate(data.axes[: cells.shape[1]])
    parts: Any = {name_key(a.name): a.labels[cells[:, m]] for m, a in axes if a.kind == "number"}
    days = _MONTH_DAYS.take(np.int64(parts.get("month", 1)) - 1, mode="clip")
    return (parts.get("week") == 53) | ((parts.get("day", 1) > days) & ("month" in parts))


def _beyond_span(
    series: np.ndarray, steps: np.ndarray, wanted: np.ndarray, count: int
) -> np.ndarray:
    """The rows at a series' ends, where more are absent than in any gap inside a series."""
    rows = np.flatnonzero(wanted)
    rows = rows[np.lexsort((steps[rows], series[rows]))]
    absent = rows >= count
    starts = np.diff(series[rows], prepend=-1) != 0
    runs = np.cumsum(starts | np.diff(absent, prepend=False)) - 1
    lengths = np.bincount(runs, absent)
    at_end = np.bincount(runs, starts | np.roll(starts, -1)) > 0
    beyond = np.zeros(len(series), bool)
    beyond[rows] = (at_end & (lengths > lengths[~at_end].max(initial=1)))[runs]
    return beyond


def _closed(clock: np.ndarray, series: np.ndarray, count: int, step: int) -> np.ndarray:
    """The rows that fall in their own series' closed times, as one shop's Sundays do."""
    closed = np.zeros(len(series), bool)
    for rows in map(np.asarray, pd.Series(series).groupby(series).indices.values()):
        known = rows[rows < count]
        # A series that keeps hours of its own lacks a tenth of the steps or more.
        if 10 <= len(known) < 0.9 * len(rows):
            closed[rows] = is_closed(closed_times(clock[known], step), clock[rows])
    return closed
