"""From the coordinates that a user asks about to a fitted model's rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.observations import Observations, as_indices, check_range
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled, matching_modes, time_modes
from fasttucker.io.text import find_column, index_as_columns, require_column, with_text_names


def resolve(axes: Sequence[Axis], coordinates: Any, unknown: bool = False) -> np.ndarray:
    """Zero-based coordinates, from positions or labels. Positions are not yet checked for range.

    Later steps of the time axis get the rows after its last.
    With `unknown`, a label that was never seen gets -1.
    """
    if isinstance(coordinates, Observations):
        return _translate(axes, Labelled.of(coordinates), unknown)
    if isinstance(coordinates, pd.DataFrame):
        return locate(axes, index_as_columns(coordinates), unknown)
    if isinstance(coordinates, list | tuple) and not coordinates:
        return np.zeros((0, len(axes)), np.int32)
    if all(axis.kind not in ("text", "date") for axis in axes):
        if any(a.kind == "number" and not a.labels.equals(pd.RangeIndex(len(a))) for a in axes):
            advice = "give a DataFrame of labels, or Observations"
            raise ValueError(f"numbers could be labels or positions here; {advice}")
    elif are_labels(coordinates):
        rows = np.asarray(coordinates, object)
        if rows.shape[1:] != (len(axes),):
            raise ValueError(f"labels must have shape (n, {len(axes)}), not {rows.shape}")
        return _by_place(axes, pd.DataFrame(rows).infer_objects(), unknown)
    return as_indices(coordinates, len(axes))


def are_labels(coordinates: Any) -> bool:
    """Whether `resolve` takes these as labels, and not as bare positions."""
    if isinstance(coordinates, Observations | pd.DataFrame):
        return True
    return not hasattr(coordinates, "detach") and np.asarray(coordinates).dtype.kind in "OUM"


def locate(axes: Sequence[Axis], frame: pd.DataFrame, unknown: bool) -> np.ndarray:
    """The coordinates of each row of a table of labels."""
    frame = with_text_names(frame)
    counting = all(axis.kind == "index" and not axis.columns for axis in axes)
    if counting and not all(find_column(axis.name, frame) for axis in axes):
        if frame.shape[1] - len(axes) not in (0, 1):
            count = frame.shape[1]
            raise ValueError(f"the model has {len(axes)} modes, but the table {count} columns")
        return _by_place(axes, frame.iloc[:, : len(axes)], unknown)
    indices = np.zeros((len(frame), len(axes)), np.int32)
    for mode, axis in enumerate(axes if len(frame) else ()):
        if len(axis) > 1 or not axis.of_columns or find_column(axis.name, frame):
            names = [require_column(name, frame) for name in axis.columns or [axis.name]]
            indices[:, mode] = axis.locate(frame[names], mode in time_modes(axes)[:1], unknown)
    return indices


def _by_place(axes: Sequence[Axis], frame: pd.DataFrame, unknown: bool) -> np.ndarray:
    named = [replace(axis, columns=(axis.name,)) for axis in axes]
    return locate(named, frame.set_axis([axis.name for axis in axes], axis=1), unknown)


def _translate(axes: Sequence[Axis], data: Labelled, unknown: bool) -> np.ndarray:
    """Axes that only count agree by position: those of an array, in the fitted data's order."""
    modes = matching_modes(axes, data.axes)
    indices = data.indices.take(modes, axis=1)
    shape = list(map(len, axes))
    for mode, (axis, rows) in enumerate(zip(axes, indices.T, strict=True)):
        own = data.axes[modes[mode]]
        if own is not axis and "index" not in (own.kind, axis.kind) and len(rows):
            codes, used = pd.factorize(rows)
            cells = pd.DataFrame({axis.name: own.labels[used]}, used)
            rows[:] = axis.locate(cells, mode in time_modes(axes)[:1], unknown)[codes]
            shape[mode] += rows.max().item() + 1
        elif data.is_laid_out and own.kind == "index" and np.shape(axis.given) == (len(own),):
            rows[:] = axis.given[rows]
    check_range(indices.clip(0), shape)
    return indices
