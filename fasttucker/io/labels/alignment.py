"""Putting new data on a fitted model's axes, which grow to hold it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasttucker.io.labels.axes import MAX_NEW_STEPS, RECENT, Axis, is_even, read_text
from fasttucker.io.labels.labelled import Labelled, matching_modes
from fasttucker.io.time.grid import find_grid, longest_gap, without_strays

# A lone date this far from all others, and over ten steps, may have a mistyped year.
_YEAR = pd.Timedelta(days=330)


class Alignment(NamedTuple):
    """How new data lies on the grown axes. Everything is in the order of the fitted modes.

    Attributes:
        modes: The new data's own mode for each.
        by_position: Whether one side only counts, so that nothing shows if the rows are the same.
        axes: The grown axes. One that gained no row is the fitted object itself.
        rows: The grown row of each of the new data's rows.
        moved: The grown row of each fitted row, or None where they all stay.
    """

    modes: tuple[int, ...]
    by_position: tuple[bool, ...]
    axes: tuple[Axis, ...]
    rows: tuple[Any, ...]
    moved: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    def coordinates(self, indices: np.ndarray) -> np.ndarray:
        """Coordinates on the grown axes, for `indices` into the new data's."""
        columns = [rows[indices[:, mode]] for rows, mode in zip(self.rows, self.modes, strict=True)]
        return np.stack(columns, axis=1, dtype=np.int32)


def align(
    axes: Sequence[Axis],
    data: Labelled,
    following: Sequence[int] = (),
    ordered: Sequence[int] = (),
    lasting: bool = False,
) -> Alignment:
    """Grow fitted `axes` by the labels of `data`.

    New labels go last, except that times, fractions and numbers in the modes `ordered` stay sorted.
    Rows that only count are the fitted rows, or in the modes `following` the ones after them.
    If the growth is `lasting`, a stray date is refused, since every forecast would start from it.
    """
    modes = matching_modes(axes, data.axes)
    growths = []
    for mode, axis in enumerate(axes):
        own = data.axes[modes[mode]]
        if "index" in (axis.kind, own.kind):
            growths.append(_by_position(axis, own, mode in following, data.is_laid_out))
        else:
            # The steps that lead to a stray date have no values, and are no company for it.
            valued = np.unique(data.indices[:, modes[mode]]) if lasting else None
            growths.append(_by_label(axis, own, mode in ordered, valued))
    return Alignment(modes, *zip(*growths, strict=True))


def _by_position(axis: Axis, own: Axis, follows: bool, laid_out: bool) -> tuple[Any, ...]:
    """The rows agree in the order in which they came, whatever the order of their labels."""
    rows = np.arange(len(own))
    start = 0
    # Rows that count may say where they start, as a slice does. A list of entries may count from 1.
    counted = axis.kind == own.kind and own.name == axis.name and (own.labels[0] > 1 or own.time)
    if counted and own.labels[0] > axis.labels[0]:
        start = own.labels[0] - axis.labels[0]
        if start - len(axis) > max(MAX_NEW_STEPS, longest_gap(len(axis))):
            raise ValueError(f"row {own.labels[0]:,} lies too far past the fitted rows")
    rows += start or follows * len(axis)
    given = None if start or follows or not laid_out else axis.given
    if given is not None and (len(given) == len(own) or not axis.time):
        rows = np.r_[given, len(axis) + rows][: len(own)]
    if np.shape(own.given) == rows.shape and not follows:
        rows = rows[own.given.argsort()]
    if (extra := rows.max().item() + 1 - len(axis)) > 0:
        if axis.kind != "index" and not axis.time:
            raise ValueError(
                f"the model knows {len(axis):,} of {axis.name!r} and the data has {len(own):,}; "
                "give it labels, to say which are new"
            )
        if axis.kind == "index":
            axis = replace(axis, labels=pd.RangeIndex(len(axis) + extra) + axis.labels[0])
        else:
            axis = _appended(axis, replace(axis, time=False).extended(extra))
    return not start, axis, rows, None


def _by_label(axis: Axis, own: Axis, ordered: bool, valued: Any) -> tuple[Any, ...]:
    if axis.kind == "number" and own.kind == "text" and not axis.time:
        # Stations 1 and 2 are joined by station 2b.
        labels = read_text(axis.labels)
        axis = replace(axis, kind="text", labels=labels, even=True, case_sensitive=True)
    same = own.kind == axis.kind and (axis.kind != "date" or own.labels.tz == axis.labels.tz)
    labels = axis.snap(own.labels) if same else axis.parse(own.labels)
    rows = axis.rows_of(labels)
    if -1 not in rows:
        return False, axis, rows, None
    new = labels[rows < 0].unique()
    in_order = axis.kind != "text" and (ordered or axis.time or axis.labels.dtype.kind != "i")
    if valued is not None and axis.kind == "date" and axis.grid:
        for dates in (labels, labels[valued]):
            _refuse_strays(axis, dates, axis.grid.length)
    if in_order:
        if axis.time and len(axis) == 1:  # One time does not show a step.
            axis = replace(axis, grid=find_grid(_merged(axis.labels, new), axis.calendar))
        new, even = _with_steps(axis, new.sort_values())
        axis = replace(axis, even=axis.even and even)
    if not in_order or new[0] > axis.labels[-1]:
        rows[rows < 0] = len(axis) + new.get_indexer(labels[rows < 0])
        return False, _appended(axis, new), rows, None
    grown = replace(axis, labels=_merged(axis.labels, new))
    moved = grown.rows_of(axis.labels)
    given = moved if axis.given is None else moved[axis.given]
    return False, grown.given_as(given), grown.rows_of(labels), moved


def _merged(labels: pd.Index, new: pd.Index) -> Any:
    # In pandas 2.2, `union` invents dates if its labels have a frequency and are in microseconds.
    return labels.append(new).sort_values()


def _appended(axis: Axis, new: pd.Index) -> Axis:
    grown = replace(axis, labels=axis.labels.append(new))
    return (
        grown if axis.given is None else grown.given_as(np.r_[axis.given, len(axis) : len(grown)])
    )


def _with_steps(axis: Axis, new: Any) -> tuple[pd.Index, bool]:
    """Sorted new labels with the steps that lead to them, and whether they are evenly spaced."""
    fitted = axis.labels[axis.body]
    fitted = fitted[-RECENT:] if new[0] > fitted[-1] else fitted
    if not (grid := axis.grid):
        return new, is_even(_merged(fitted, new))
    both = _merged(fitted, new[without_strays(new)])
    limit = max(MAX_NEW_STEPS, longest_gap(len(axis)))
    steps = abs(grid.ticks(both[[0, -1]]) - grid.ticks(fitted[[0, -1]])) / grid.length
    if steps.sum() > limit + 20 * len(new):
        raise ValueError(
            f"{axis.name} {both[-steps.argmax()]!s} lies {steps.max():,.0f} steps from the fitted "
            f"times, {axis.labels[0]!s} to {axis.labels[-1]!s}; the limit is {limit:,}"
        )
    added = grid.absent(both, limit)
    added = added[((added < fitted[0]) | (added > fitted[-1])) & (axis.rows_of(added) < 0)]
    return _merged(new, added), grid.holds(new)


def _refuse_strays(axis: Axis, labels: Any, step: float) -> None:
    """Dates that go on after a long outage come with others near them; a mistyped one does not."""
    first, last = axis.labels[axis.body][[0, -1]]
    far = max(_YEAR, pd.Timedelta(10 * step, "us"))
    strays = labels[(labels < first - far) | (labels > last + far)]
    if len(strays) > 1:
        strays = strays.difference(labels[without_strays(labels)])
    if len(strays):
        raise ValueError(
            f"{axis.name} {strays[0]!s} lies far from the fitted times, {first!s} to {last!s}; "
            "correct it or, if it is right, give it together with the next or previous step"
        )
