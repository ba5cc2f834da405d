"""Making an axis of a table's columns or an array's coordinates."""

import calendar
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.io.labels import calendars, parsing, steps
from fasttucker.io.labels.axes import Axis, Labels, Rows
from fasttucker.io.labels.names import is_identifier, time_rank
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions
from fasttucker.io.text.cells import first_rows, is_text, listing
from fasttucker.io.text.dates import are_durations, wall_clock
from fasttucker.io.text.numbers import parse_numbers

_CALENDAR_NAMES = [
    [name.lower() for name in names if name]
    for names in (calendar.month_name, calendar.month_abbr, calendar.day_name, calendar.day_abbr)
]


def build_axis(
    frame: pd.DataFrame,
    layout: ReadOptions,
    time: bool | None,
    encoded: tuple[np.ndarray, pd.Series] | None = None,
    measured: bool = False,
) -> tuple[Axis, Rows]:
    """The axis that some columns spell, and each line's row on it.

    `time` says whether the axis is time, if the user did. `encoded` is a lone column's `distinct`.
    """
    name = "+".join(frame.columns)
    codes, cells, complain = parsing.distinct_lines(frame, encoded)
    column, fitted = cells.iloc[:, 0], layout.fitted_axis(name)
    time = fitted.time if fitted and time is None else time
    called_time = bool(time or (time is None and time_rank(name) is not None))
    # Eight digits or more that all make dates are dates, whatever the column is called.
    stamps = time is None and not is_identifier(name) and len(str(column.iloc[0])) >= 8
    day_first = fitted.day_first if fitted and layout.day_first is None else layout.day_first
    axis = Axis(name, "text", Labels(pd.Index([])), tuple(frame.columns), time=time is not False)
    found: pd.Index | None = None
    if fitted and fitted.kind == "text":
        pass
    elif calendar_name := (fitted.calendar if fitted else calendars.calendar_of(column)):
        found = calendars.to_seconds(column, calendar_name)
        axis = replace(axis, kind="number", calendar=calendar_name)
    elif are_durations(column):
        axis = replace(axis, kind="duration")
        found = axis.read(cells, complain)
    elif dates := parsing.read_dates(cells, called_time or stamps, day_first, complain):
        axis, found = replace(axis, kind="date", day_first=dates[1]), dates[0]
    elif measured:
        axis, rows = measured_axis(axis, pd.Index(parse_numbers(cells, layout)[0][:, 0]))
        return axis, Rows(rows[codes])
    elif (numeric := parsing.is_number(column, called_time)).all():
        if called_time or _are_quantities(column):
            found = parsing.read_numbers(column)
            years = found.dtype.kind == "i" and found.min() >= 1800 and found.max() <= 2100
            is_time = called_time or (time is None and years and not is_identifier(name))
            axis = replace(axis, kind="number", time=bool(is_time))
    elif called_time and numeric.mean() > 0.5:
        raise complain(~numeric, "is not a number, as the column's other labels are")
    if found is None:
        rows, labels, in_calendar = _sorted_text(column)
        axis = replace(axis, labels=labels, time=bool(time) or (time is None and in_calendar))
        axis = replace(axis, case_sensitive=not in_calendar)
    else:
        axis, rows = sorted_axis(axis, found, fitted, column)
    return axis, Rows(rows.astype(np.int32)[codes])


def measured_axis(axis: Axis, places: pd.Index) -> tuple[Axis, Rows]:
    """Places such as depths: they are in order, as time is, but no step between them is missing."""
    rows, labels = pd.factorize(parsing.read_numbers(places.to_series()), sort=True)
    axis = replace(axis, kind="number", labels=Labels(labels), time=True, regular=False)
    return replace(axis, even=is_even(labels)), Rows(rows.astype(np.int32))


def stray_notes(axes: Sequence[Axis]) -> list[str]:
    notes: list[str] = []
    for axis in axes:
        if axis.regular and axis.body != slice(0, len(axis)):
            strays = listing(map(str, axis.labels.delete(np.arange(len(axis))[axis.body])), 3)
            note = f"{axis.name} {strays} lies far from the other times; added no rows towards it"
            notes.append(Assumption(note))
    return notes


def sorted_axis(
    axis: Axis, found: pd.Index, fitted: Axis | None, cells: pd.Series | None = None
) -> tuple[Axis, Rows]:
    """`axis` with the labels `found` in order, and their rows. Time gets its missing steps."""
    numbers = steps.as_numbers(found)
    if np.all(numbers[1:] > numbers[:-1]):
        rows, labels = np.arange(len(found)), found
    else:
        rows, labels = pd.factorize(found, sort=True)
    if not axis.time:
        return replace(axis, labels=Labels(labels), even=is_even(labels)), Rows(rows)
    body = steps.without_strays(labels)
    inner = labels[body]

    @cache
    def wall() -> pd.DatetimeIndex:
        assert isinstance(inner, pd.DatetimeIndex)
        if inner.tz is None or cells is None or not is_text(cells):
            return inner.tz_localize(None)
        return wall_clock(cells.iloc[first_rows(rows, len(labels))[body]], inner)

    alike = fitted and fitted.kind == axis.kind and len(fitted) > 1
    step = fitted.step if fitted and alike else steps.find_step(inner, wall)
    if step is None or len(labels) < 2:
        alone = len(labels) < 2
        return replace(axis, labels=Labels(labels), regular=alone, even=alone), Rows(rows)
    added, even = step.missing(inner, steps.longest_gap(len(labels)), wall)
    even &= len(inner) == len(labels)
    if len(added):
        rows = rows + added.searchsorted(labels)[rows]
        labels = labels.append(added).sort_values()
    return replace(axis, labels=Labels(labels), regular=True, even=even, step=step), Rows(rows)


def is_even(labels: pd.Index) -> bool:
    gaps = np.diff(steps.as_numbers(labels))
    return bool(np.allclose(gaps, gaps[:1], rtol=1e-9, atol=0))


def _are_quantities(cells: pd.Series) -> bool:
    """Sections 1.1 and 1.10 are two names, though they are one number."""
    if not is_text(cells):
        return True
    spellings = cells.str.replace(r"[.,]0+$", "", regex=True)
    return parsing.read_numbers(cells).nunique() == spellings.nunique()


def _sorted_text(cells: pd.Series) -> tuple[Rows, Labels, bool]:
    """Sort the labels, so that the order of the lines does not matter."""
    spellings = parsing.read_text(cells)
    codes, keys = pd.factorize(parsing.text_keys(spellings, False))
    names = next((x for x in _CALENDAR_NAMES if len(keys) > 2 and keys.isin(x).all()), None)
    if names:
        order = np.argsort([names.index(key) for key in keys])
    else:
        folded, (codes, keys) = keys[codes], pd.factorize(spellings)
        folded = pa.array(folded[first_rows(codes, len(keys))])
        # Padding the digits puts "s2" before "s10".
        padded = pc.replace_substring_regex(folded, r"(\d+)", "0" * 12 + r"\1")
        natural = pc.replace_substring_regex(padded, r"0*(\d{13,})", r"\1")
        keyed = pa.table({"natural": natural, "key": pa.array(keys)})
        order = pc.sort_indices(keyed, [("natural", "ascending"), ("key", "ascending")]).to_numpy()
    labels = Labels(spellings[first_rows(codes, len(keys))[order]])
    return Rows(np.argsort(order)[codes]), labels, bool(names)
