"""Putting new data on a fitted model's axes, which grow to hold it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasttucker.io.labels import parsing
from fasttucker.io.labels.axes import MAX_NEW_STEPS, RECENT, Axis, Labels, Rows, is_even
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.time.grid import find_grid, longest_gap, without_strays

# A lone date this far from all others, and over ten steps, may have a mistyped year.
_YEAR = pd.Timedelta(days=330)


# A grown axis, the rows on it of the new data's, and those of the fitted rows if they moved.
_Growth = tuple[Axis, Any, Any]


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
    rows: tuple[Rows, ...]
    moved: tuple[Rows | None, ...]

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
    following: Collection[int] = (),
    ordered: Collection[int] = (),
    lasting: bool = False,
) -> Alignment:
    """Grow fitted `axes` by the labels of `data`.

    New labels go last, except that times, fractions and numbers in the modes `ordered` stay sorted.
    Rows that only count are the fitted rows, or in the modes `following` the ones after them.
    If the growth is `lasting`, a stray date is refused, since every forecast would start from it.
    """
    modes = matching_modes(axes, data.axes)
    pairs = [(axis, data.axes[mode]) for axis, mode in zip(axes, modes, strict=True)]
    by_position = tuple("index" in (a.kind, own.kind) and not _start(a, own) for a, own in pairs)
    growths = [
        _by_position(axis, own, mode in following, data.is_laid_out)
        if "index" in (axis.kind, own.kind)
        else _by_label(axis, own, mode in ordered, lasting)
        for mode, (axis, own) in enumerate(pairs)
    ]
    return Alignment(modes, by_position, *zip(*growths, strict=True))


def matching_modes(axes: Sequence[Axis], own: Sequence[Axis]) -> tuple[int, ...]:
    """Which of `own` is each of `axes`: by name if all agree, or else time to time and by place."""
    if len(own) != len(axes):
        raise ValueError(f"the model has {len(axes)} modes, but the data has {len(own)}")
    names = [axis.name for axis in own]
    modes = list(range(len(own)))
    if sorted(names) == sorted(axis.name for axis in axes):
        return tuple(names.index(axis.name) for axis in axes)
    fitted, new = ([m for m in modes if side[m].kind == "date"] for side in (axes, own))
    if len(fitted) == len(new) == 1:
        modes.insert(fitted[0], modes.pop(new[0]))
    return tuple(modes)


def _start(axis: Axis, own: Axis) -> int:
    """The fitted row at which rows that count start, if they say so, as a slice of a frame does."""
    if not axis.kind == own.kind == "index" or own.name != axis.name:
        return 0
    # A list of entries may count from 1.
    first = own.labels[0]
    return max(first - axis.labels[0], 0) if first > 1 or own.time else 0


def _by_position(axis: Axis, own: Axis, follows: bool, laid_out: bool) -> _Growth:
    """The rows agree in the order in which they came, whatever the order of their labels."""
    count = len(own)
    fitted = np.arange(0) if follows else axis.given if laid_out else None
    if start := _start(axis, own):
        rows = start + np.arange(count)
        extra = start + count - len(axis)
        if start - len(axis) > max(MAX_NEW_STEPS, longest_gap(len(axis))):
            raise ValueError(f"row {own.labels[0]:,} lies too far past the fitted rows")
    elif fitted is None or (axis.time and not follows and count != len(fitted)):
        rows = np.arange(count)
        extra = count - len(axis)
    else:
        extra = count - len(fitted)
        rows = np.concatenate([fitted[:count], len(axis) + np.arange(extra)])
    if own.given is not None and len(own.given) == count and not follows:
        rows = rows[np.argsort(own.given)]
    if extra <= 0:
        return axis, rows, None
    if axis.kind != "index" and not axis.time:
        raise ValueError(
            f"the model knows {len(axis):,} of {axis.name!r} and the data has {count:,}; "
            "give it labels, to say which are new"
        )
    if axis.kind != "index":
        return _with_labels(axis, replace(axis, time=False).extended(extra), axis.even), rows, None
    counting = Axis.counting(0, len(axis) + extra, axis.labels[0])
    return replace(axis, labels=counting.labels), rows, None


def _by_label(axis: Axis, own: Axis, ordered: bool, lasting: bool) -> _Growth:
    if axis.kind == "number" and own.kind == "text" and not axis.time:
        # Stations 1 and 2 are joined by station 2b.
        text = Labels(parsing.read_text(axis.labels))
        axis = replace(axis, kind="text", labels=text, even=True, case_sensitive=True)
    labels = own.labels
    if own.kind != axis.kind or (axis.kind == "date" and labels.dtype != axis.labels.dtype):
        labels = axis.parse(pd.DataFrame({axis.name: labels}))
    labels = axis.snap(labels)
    rows = axis.rows_of(labels)
    if rows.min() >= 0:
        return axis, rows, None
    if lasting and axis.kind == "date" and axis.grid:
        _refuse_strays(axis, labels, axis.grid.length)
    new: Any = labels[rows < 0].unique()
    even = axis.even
    in_order = axis.kind != "text" and (ordered or axis.time or axis.labels.dtype.kind != "i")
    if in_order:
        new, even = _with_steps(axis, new.sort_values())
    if not in_order or new[0] > axis.labels[-1]:
        rows[rows < 0] = len(axis) + new.get_indexer(labels[rows < 0])
        return _with_labels(axis, new, even), rows, None
    merged: Any = axis.labels.append(new).sort_values()
    moved = merged.get_indexer(axis.labels)
    grown = replace(axis, labels=merged, even=even)
    return (
        grown.given_as(moved if axis.given is None else moved[axis.given]),
        merged.get_indexer(labels),
        moved,
    )


def _with_labels(axis: Axis, new: Labels, even: bool) -> Axis:
    given = axis.given
    if given is not None:
        given = Rows(np.concatenate([given, len(axis) + np.arange(len(new))], dtype=np.int32))
    grown = replace(axis, labels=Labels(axis.labels.append(new)), even=even, given=given)
    return replace(grown, grid=find_grid(grown.labels, axis.calendar)) if _is_lone(axis) else grown


def _is_lone(axis: Axis) -> bool:
    """One time does not show a step."""
    return axis.time and len(axis) == 1 and axis.kind != "text"


def _with_steps(axis: Axis, new: pd.Index) -> tuple[pd.Index, bool]:
    """Sorted new labels with the steps that lead to them, and whether the axis stays even."""
    fitted = axis.labels[axis.body]
    fitted = fitted[-RECENT:] if new[0] > fitted[-1] else fitted
    body = new[without_strays(new)] if axis.time else new
    both = fitted.append(body).sort_values()
    grid = find_grid(both, axis.calendar) if _is_lone(axis) else axis.grid
    if grid is None:
        return new, axis.even and is_even(both)
    limit = max(MAX_NEW_STEPS, longest_gap(len(axis)))
    steps = np.diff(grid.ticks(both[:1].append([fitted[[0, -1]], both[-1:]]))) / grid.length
    if steps[0] + steps[2] > limit + 20 * len(new):
        raise ValueError(
            f"{axis.name} {both[0 if steps[0] > steps[2] else -1]!s} lies "
            f"{steps[::2].max():,.0f} steps from the fitted times, "
            f"{axis.labels[0]!s} to {axis.labels[-1]!s}; the limit is {limit:,}"
        )
    added, even = grid.absent(both, limit)
    if len(added):
        added = added[((added < fitted[0]) | (added > fitted[-1])) & (axis.rows_of(added) < 0)]
        new = new.union(added)
    return new, even and axis.even and len(both) == len(fitted) + len(new) - len(added)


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
