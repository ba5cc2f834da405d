"""Making an axis of a table's columns or an array's coordinates."""

import calendar
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.io.labels import parsing, steps
from fasttucker.io.labels.axes import Axis, Labels, Rows
from fasttucker.io.labels.names import is_identifier, time_rank
from fasttucker.io.options import ReadOptions
from fasttucker.io.text.cells import first_rows, is_text
from fasttucker.io.text.dates import wall_clock

_CALENDAR_NAMES = [
    [name.lower() for name in names if name]
    for names in (calendar.month_name, calendar.month_abbr, calendar.day_name, calendar.day_abbr)
]


def build_axis(
    frame: pd.DataFrame,
    layout: ReadOptions,
    time: bool | None,
    encoded: tuple[np.ndarray, pd.Series] | None = None,
) -> tuple[Axis, Rows]:
    """The axis that some columns spell, and each line's row on it.

    `time` says whether the axis is time, if the user did. `encoded` is a lone column's `distinct`.
    """
    name = "+".join(frame.columns)
    codes, cells, complain = parsing.distinct_lines(frame, encoded)
    column, fitted = cells.iloc[:, 0], layout.fitted_axis(name)
    time = fitted.time if fitted and time is None else time
    called_time = bool(time or (time is None and time_rank(name) is not None))
    axis = Axis(name, "text", Labels(pd.Index([])), tuple(frame.columns), time=time is not False)
    found: pd.Index | None = None
    if fitted and fitted.kind == "text":
        pass
    elif column.dtype.kind == "m":
        axis, found = replace(axis, kind="duration"), pd.TimedeltaIndex(column).as_unit("us")
    elif dates := parsing.read_dates(cells, called_time, layout.day_first, complain):
        axis, found = replace(axis, kind="date", day_first=dates[1]), dates[0]
    elif (numeric := parsing.is_number(column, called_time)).all():
        if called_time or _are_quantities(column):
            found = parsing.read_numbers(column)
            years = found.dtype.kind == "i" and found.min() >= 1800 and found.max() <= 2100
            is_time = called_time or (time is None and years and not is_identifier(name))
            axis = replace(axis, kind="number", time=bool(is_time))
    elif called_time and numeric.mean() > 0.5:
        raise complain(~numeric, "is not a number, as the column's other labels are")
    if found is None:
        rows, labels, in_calendar = _sorted_text(column, layout.case_sensitive)
        axis = replace(axis, labels=labels, time=bool(time) or (time is None and in_calendar))
        axis = replace(axis, case_sensitive=layout.case_sensitive)
    else:
        axis, rows = sorted_axis(axis, found, fitted, column)
    return axis, Rows(rows.astype(np.int32)[codes])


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

    known = fitted.step if fitted and fitted.kind == axis.kind else None
    step = known or steps.find_step(inner, wall)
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


def _sorted_text(cells: pd.Series, case_sensitive: bool) -> tuple[Rows, Labels, bool]:
    """Merge spellings and sort the labels, so that the order of the lines does not matter."""
    spellings = parsing.read_text(cells)
    codes, keys = pd.factorize(parsing.text_keys(spellings, case_sensitive))
    lowered = keys.str.lower()
    names = next((names for names in _CALENDAR_NAMES if lowered.isin(names).all()), None)
    if names and len(keys) > 2:
        order = np.argsort([names.index(key) for key in lowered])
    else:
        # Padding the digits puts "s2" before "s10".
        padded = pc.replace_substring_regex(pa.array(keys), r"(\d+)", "0" * 12 + r"\1")
        natural = pc.replace_substring_regex(padded, r"0*(\d{13,})", r"\1")
        keyed = pa.table({"natural": natural, "key": pa.array(keys)})
        order = pc.sort_indices(keyed, [("natural", "ascending"), ("key", "ascending")]).to_numpy()
    labels = Labels(spellings[first_rows(codes, len(keys))[order]])
    return Rows(np.argsort(order)[codes]), labels, bool(names and len(keys) > 2)
