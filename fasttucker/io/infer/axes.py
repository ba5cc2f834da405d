"""Making an axis of a table's columns or an array's coordinates."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fasttucker.data.groups import first_rows
from fasttucker.io.labels.axes import Axis, is_even, is_number, read_numbers, read_text, text_keys
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions
from fasttucker.io.text import (
    DRESSED_YEAR,
    BadCells,
    Encoded,
    distinct_lines,
    is_identifier,
    is_text,
    is_year,
    listing,
    parse_numbers,
    time_rank,
)
from fasttucker.io.time import calendars, formats, parts
from fasttucker.io.time.grid import find_grid, longest_gap, without_strays

# An axis, and the row on it of each line that it was made of.
Built = tuple[Axis, np.ndarray]


def build_axis(
    frame: pd.DataFrame,
    layout: ReadOptions,
    time: bool | None = None,
    encoded: Encoded | None = None,
    series: int = 1,
) -> Built:
    """The axis that some columns spell, and each line's row on it.

    `time` says whether the axis is time, if the user did. `encoded` is a lone column's `distinct`.
    The lines hold at most this many `series`; with none, no step is looked for.
    """
    name = "+".join(frame.columns)
    fitted = layout.fitted_axis(name)
    time = fitted.time if fitted and time is None else time
    called_time = time_rank(name) > 0 if time is None else time
    day_first = fitted.day_first if fitted and layout.day_first is None else layout.day_first
    axis = Axis(name, "number", None, tuple(frame.columns), time is not False)
    found = None
    with distinct_lines(frame, encoded) as (codes, cells):
        column = cells.iloc[:, 0]
        # Eight digits or more that all make dates are dates, whatever the column is called.
        stamps = time is None and not is_identifier(name) and len(str(column.iloc[0])) >= 8
        if fitted and fitted.kind == "text":
            pass
        elif calendar := fitted.calendar if fitted else calendars.calendar_of(column):
            axis = replace(axis, calendar=calendar)
            found = axis.read(cells)
        elif formats.are_durations(column):
            axis = replace(axis, kind="duration")
            found = axis.read(cells)
        elif dates := parts.read_dates(cells, called_time or stamps, day_first):
            found, day_first = dates
            axis = replace(axis, kind="date", day_first=day_first)
        elif not series:
            found = read_numbers(parse_numbers(frame, (), layout.decimal)[0][first_rows(codes), 0])
        elif (numeric := is_number(column, called_time)).all():
            found = read_numbers(column)
            years = found.dtype.kind == "i" and 1800 <= found.min() <= found.max() <= 2100
            axis = replace(axis, time=called_time or bool(axis.time and years and is_year(name)))
            # Sections 1.1 and 1.10 are two names, though they are one number.
            if is_text(column) and not called_time:
                spellings = column.str.replace(r"[.,]0+$", "", regex=True)
                found = found if found.nunique() == spellings.nunique() else None
        elif called_time and numeric.mean() > 0.5:
            raise BadCells(~numeric, "is not a number, as the column's other labels are")
    if found is None:
        axis, rows = _text_axis(axis, read_text(column), time)
    else:
        offsets = formats.utc_offsets(column) if getattr(found, "tz", 0) and is_text(column) else 0
        axis, rows = sorted_axis(axis, found, fitted, series and -(-len(frame) // series), offsets)
    return axis, rows.astype(np.int32)[codes]


def column_axis(names: list[str], axes: list[Axis], layout: ReadOptions) -> Built:
    """The value columns as a mode. They are time if they are dates or years and nothing else is."""
    name = "variable" + "_" * any("variable" in axis.columns for axis in axes)
    fitted = layout.fitted_axis(name)
    if fitted.time if fitted else len(names) > 2 and not any(a.time and a.columns for a in axes):
        spelled = pd.DataFrame({name: [re.sub(DRESSED_YEAR, r"\1", text) for text in names]})
        axis, rows = build_axis(spelled, layout)
        if axis.time and len(set(rows)) == len(names):
            return replace(axis, of_columns=True).given_as(rows), rows
    return Axis.of_variables(name, names), np.arange(len(names), dtype=np.int32)


def row_axis(index: pd.Index, layout: ReadOptions) -> Built:
    """Without labels, the rows are time. Their own numbers may say where they start or lie."""
    fitted = layout.fitted_axis("row")
    rising = index.is_monotonic_increasing
    fractions = index.dtype.kind == "f"
    start = 0
    if index.is_unique and not index.hasnans and (rising or fractions):
        start = index[0]
        counts = not fractions and index[-1] - start == len(index) - 1
        if not counts or (start and fitted and fitted.kind != "index"):
            return sorted_axis(Axis("row", "number", None, time=True), read_numbers(index))
    return Axis.counting("row", len(index), start, time=True), np.arange(len(index))


def axis_notes(axes: Sequence[Axis]) -> list[str]:
    notes = []
    for axis in axes:
        if axis.grid and len(strays := axis.labels.delete(axis.body)):
            named = f"{axis.name} {listing(map(str, strays), 3)}"
            notes.append(f"{named} lies far from the other times; added no rows towards it")
        if axis.kind == "text" and not axis.time and time_rank(axis.name):
            notes.append(f"{axis.name!r} holds no dates that are known, so it is not time")
    return list(map(Assumption, notes))


def sorted_axis(
    axis: Axis, found: Any, fitted: Axis | None = None, length: int = 0, offsets: Any = 0
) -> Built:
    """`axis` with the labels `found` in order, and their rows.

    Time gets a label for each step, if `length` says how many its longest series has at least.
    """
    rows, labels = _sorted(found)
    if not (axis.time and length and len(labels) > 1):
        return replace(axis, labels=labels, even=is_even(labels)), rows
    body = without_strays(labels)
    own = np.zeros(len(labels), np.int64)
    own[rows] = offsets
    if fitted and fitted.kind == axis.kind and len(fitted) > 1:
        grid = fitted.grid
    else:
        grid = find_grid(labels[body], axis.calendar, own[body], length)
    if grid:
        added = grid.absent(labels[body], longest_gap(len(labels)), own[body])
        steps, labels = _sorted(grid.snap(labels).append(added))
        rows = steps[rows]
    return replace(axis, labels=labels, even=bool(grid and grid.holds(labels)), grid=grid), rows


def _sorted(found: Any) -> tuple[np.ndarray, Any]:
    if found.is_monotonic_increasing and found.is_unique:
        return np.arange(len(found)), found
    return pd.factorize(found, sort=True)


def _text_axis(axis: Axis, spellings: pd.Index, time: bool | None) -> Built:
    """Sort the labels, so that the order of the lines does not matter."""
    axis = replace(axis, kind="text")
    folded = text_keys(spellings, False)
    for numbers in parts.NUMBERED.values():
        if folded[0] in numbers and folded.nunique() > 2 and folded.isin(numbers).all():
            rows = pd.factorize(folded.map(numbers), sort=True)[0]
            return replace(axis, labels=spellings[first_rows(rows)]), rows
    # Padding the digits puts "s2" before "s10".
    padded = pc.replace_substring_regex(folded.to_numpy(), r"(\d+)", r"000000000000\1")
    natural = pc.replace_substring_regex(padded, r"0*(\d{13,})", r"\1")
    keys = pc.binary_join_element_wise(natural, spellings.to_numpy(), "\0")
    rows = pc.rank(keys, tiebreaker="dense").to_numpy().astype(int) - 1
    labels = spellings[first_rows(rows)]
    return replace(axis, labels=labels, time=bool(time), case_sensitive=True), rows
