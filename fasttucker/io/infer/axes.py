"""Making an axis of a table's columns or an array's coordinates."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.data.groups import first_rows
from fasttucker.io.labels import parsing
from fasttucker.io.labels.axes import Axis, Labels, Rows, is_even
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions
from fasttucker.io.text.cells import is_text, listing
from fasttucker.io.text.names import DRESSED_YEAR, is_identifier, is_year, time_rank
from fasttucker.io.text.numbers import parse_numbers
from fasttucker.io.time import calendars, formats
from fasttucker.io.time.grid import find_grid, longest_gap, without_strays
from fasttucker.io.time.parts import NUMBERED


def build_axis(
    frame: pd.DataFrame,
    layout: ReadOptions,
    time: bool | None = None,
    encoded: tuple[np.ndarray, pd.Series] | None = None,
    series: int = 1,
) -> tuple[Axis, Rows]:
    """The axis that some columns spell, and each line's row on it.

    `time` says whether the axis is time, if the user did. `encoded` is a lone column's `distinct`.
    The lines hold at most this many `series`; with none, no step is looked for.
    """
    name = "+".join(frame.columns)
    codes, cells, complain = parsing.distinct_lines(frame, encoded)
    column = cells.iloc[:, 0]
    fitted = layout.fitted_axis(name)
    time = fitted.time if fitted and time is None else time
    called_time = bool(time or (time is None and time_rank(name) is not None))
    # Eight digits or more that all make dates are dates, whatever the column is called.
    stamps = time is None and not is_identifier(name) and len(str(column.iloc[0])) >= 8
    day_first = fitted.day_first if fitted and layout.day_first is None else layout.day_first
    axis = Axis(name, "text", Labels(pd.Index([])), tuple(frame.columns), time=time is not False)
    found: Any = None
    if fitted and fitted.kind == "text":
        pass
    elif calendar := (fitted.calendar if fitted else calendars.calendar_of(column)):
        found = calendars.to_seconds(column, calendar)
        axis = replace(axis, kind="number", calendar=calendar)
    elif formats.are_durations(column):
        axis = replace(axis, kind="duration")
        found = axis.read(cells, complain)
    elif dates := parsing.read_dates(cells, called_time or stamps, day_first, complain):
        found = dates[0]
        axis = replace(axis, kind="date", day_first=dates[1])
    elif not series:
        found = parsing.read_numbers(pd.Series(parse_numbers(cells, (), layout.decimal)[0][:, 0]))
        axis = replace(axis, kind="number")
    elif (numeric := parsing.is_number(column, called_time)).all():
        if called_time or _are_quantities(column):
            found = parsing.read_numbers(column)
            years = found.dtype.kind == "i" and found.min() >= 1800 and found.max() <= 2100
            is_time = called_time or (time is None and years and is_year(name))
            axis = replace(axis, kind="number", time=bool(is_time))
    elif called_time and numeric.mean() > 0.5:
        raise complain(~numeric, "is not a number, as the column's other labels are")
    if found is None:
        rows, labels, in_calendar = _sorted_text(column)
        time = bool(time) or (time is None and in_calendar)
        axis = replace(axis, labels=labels, time=time, case_sensitive=not in_calendar)
    else:
        offsets = (
            formats.utc_offsets(column) if getattr(found, "tz", None) and is_text(column) else 0
        )
        axis, rows = sorted_axis(axis, found, fitted, series and -(-len(frame) // series), offsets)
    return axis, rows.astype(np.int32)[codes]


def column_axis(names: list[str], axes: list[Axis], layout: ReadOptions) -> tuple[Axis, Rows]:
    """The value columns as a mode. They are time if they are dates or years and nothing else is."""
    name = "variable" + "_" * any("variable" in axis.columns for axis in axes)
    fitted = layout.fitted_axis(name)
    if fitted.time if fitted else len(names) > 2 and not any(a.time and a.columns for a in axes):
        spelled = pd.DataFrame({name: [re.sub(DRESSED_YEAR, r"\1", text) for text in names]})
        axis, rows = build_axis(spelled, layout)
        if axis.time and len(set(rows)) == len(names):
            return replace(axis, of_columns=True).given_as(rows), rows
    return Axis.of_variables(name, names), Rows(np.arange(len(names), dtype=np.int32))


def row_axis(index: pd.Index, layout: ReadOptions) -> tuple[Axis, Rows]:
    """Without labels, the rows are time. Their own numbers may say where they start or lie."""
    fitted = layout.fitted_axis("row")
    rising = index.is_monotonic_increasing
    start = 0
    if index.is_unique and not index.hasnans:
        counts = index.dtype.kind != "f" and rising and index[-1] - index[0] == len(index) - 1
        if counts and (index[0] == 0 or not fitted or fitted.kind == "index"):
            start = index[0]
        elif rising or index.dtype.kind == "f":
            places = Labels(parsing.read_numbers(index.to_series()))
            return sorted_axis(Axis("row", "number", places, time=True), places)
    axis = replace(Axis.counting(0, len(index), start), name="row", time=True)
    return axis, Rows(np.arange(len(index)))


def axis_notes(axes: Sequence[Axis]) -> list[str]:
    notes: list[str] = []
    for axis in axes:
        if axis.grid and axis.body != slice(0, len(axis)):
            strays = listing(map(str, axis.labels.delete(np.arange(len(axis))[axis.body])), 3)
            note = f"{axis.name} {strays} lies far from the other times; added no rows towards it"
            notes.append(Assumption(note))
        if axis.kind == "text" and not axis.time and time_rank(axis.name) is not None:
            notes.append(
                Assumption(f"{axis.name!r} holds no dates that are known, so it is not time")
            )
    return notes


def sorted_axis(
    axis: Axis, found: Any, fitted: Axis | None = None, length: int = 0, offsets: Any = 0
) -> tuple[Axis, Any]:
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
    if grid is None:
        return replace(axis, labels=labels, even=False), rows
    added, even = grid.absent(labels[body], longest_gap(len(labels)), own[body])
    steps, merged = _sorted(grid.snap(labels).append([added] * bool(len(added))))
    if len(merged) < len(labels) + len(added):  # Some stamps were one step.
        even = grid.absent(merged, longest_gap(len(labels)))[1]
    even &= body == slice(0, len(labels))
    return replace(axis, labels=merged, even=even, grid=grid), steps[rows]


def _sorted(found: Any) -> tuple[np.ndarray, Any]:
    if found.is_monotonic_increasing and found.is_unique:
        return np.arange(len(found)), found
    return pd.factorize(found, sort=True)


def _are_quantities(cells: pd.Series) -> bool:
    """Sections 1.1 and 1.10 are two names, though they are one number."""
    if not is_text(cells):
        return True
    spellings = cells.str.replace(r"[.,]0+$", "", regex=True)
    return parsing.read_numbers(cells).nunique() == spellings.nunique()


def _sorted_text(cells: pd.Series) -> tuple[np.ndarray, Labels, bool]:
    """Sort the labels, so that the order of the lines does not matter."""
    spellings = parsing.read_text(cells)
    folded: Any = parsing.text_keys(spellings, False)
    for numbers in NUMBERED.values():
        if folded[0] in numbers and folded.nunique() > 2 and folded.isin(list(numbers)).all():
            rows, months = pd.factorize(folded.map(numbers), sort=True)
            return rows, Labels(spellings[first_rows(rows, len(months))]), True
    codes, keys = pd.factorize(spellings)
    # Padding the digits puts "s2" before "s10".
    folded = pa.array(folded[first_rows(codes, len(keys))])
    padded = pc.replace_substring_regex(folded, r"(\d+)", "0" * 12 + r"\1")
    natural = pc.replace_substring_regex(padded, r"0*(\d{13,})", r"\1")
    keyed = pa.table({"natural": natural, "key": pa.array(keys)})
    order = pc.sort_indices(keyed, [("natural", "ascending"), ("key", "ascending")]).to_numpy()
    return np.argsort(order)[codes], Labels(keys[order]), False
