"""From the coordinates that a user asks about to a fitted model's rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.checks import MAX_MODE_SIZE
from fasttucker.data.observations import Observations, as_indices, check_range
from fasttucker.io.labels.alignment import matching_modes
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled, time_modes
from fasttucker.io.text.cells import (
    find_column,
    index_as_columns,
    require_column,
    with_text_names,
)


def resolve(
    axes: Sequence[Axis],
    coordinates: Any,
    day_first: bool | None = None,
    ahead: bool = False,
    unknown: bool = False,
) -> np.ndarray:
    """Zero-based coordinates, from positions or labels. Positions are not yet checked for range.

    With `ahead`, later steps of the time axis get the rows after its last.
    With `unknown`, a label that was never seen gets -1.
    """
    if isinstance(coordinates, Observations):
        data = Labelled.of(coordinates)
        return translate(axes, data.axes, data.indices, ahead, data.is_laid_out, unknown)
    if isinstance(coordinates, pd.DataFrame):
        return locate(
            axes, with_text_names(index_as_columns(coordinates)[0]), day_first, ahead, unknown
        )
    if isinstance(coordinates, list | tuple) and not coordinates:
        return np.zeros((0, len(axes)), np.int32)
    if any(axis.kind in ("text", "date") for axis in axes):
        if are_labels(coordinates):
            return _locate_tuples(axes, coordinates, ahead, unknown)
    elif any(a.kind == "number" and not a.labels.equals(pd.RangeIndex(len(a))) for a in axes):
        raise ValueError(
            "numbers could be labels or positions here; give a DataFrame of labels, or Observations"
        )
    return as_indices(coordinates, len(axes))


def are_labels(coordinates: Any) -> bool:
    """Whether `resolve` takes these as labels, and not as bare positions."""
    if isinstance(coordinates, Observations | pd.DataFrame):
        return True
    return not hasattr(coordinates, "detach") and np.asarray(coordinates).dtype.kind in "OUM"


def locate(
    axes: Sequence[Axis],
    frame: pd.DataFrame,
    day_first: bool | None = None,
    ahead: bool = False,
    unknown: bool = False,
) -> np.ndarray:
    """The coordinates of each row of a table of labels."""
    counting = all(axis.kind == "index" and not axis.columns for axis in axes)
    if counting and not all(find_column(axis.name, frame.columns) for axis in axes):
        if not len(axes) <= frame.shape[1] <= len(axes) + 1:
            raise ValueError(
                f"the model has {len(axes)} modes, but the table {frame.shape[1]} columns"
            )
        axes = [replace(axis, name=name) for axis, name in zip(axes, frame.columns, strict=False)]
    indices = np.zeros((len(frame), len(axes)), np.int32)
    for mode, axis in enumerate(axes):
        if len(frame) and (len(axis) > 1 or not axis.of_columns or has_columns(axis, frame)):
            names = [require_column(name, frame.columns) for name in axis.columns or [axis.name]]
            axis = axis if day_first is None else replace(axis, day_first=day_first)
            indices[:, mode] = axis.locate(
                frame[names], ahead and [mode] == time_modes(axes)[:1], unknown
            )
    return indices


def has_columns(axis: Axis, frame: pd.DataFrame) -> bool:
    return all(find_column(name, frame.columns) for name in axis.columns)


def translate(
    axes: Sequence[Axis],
    own: Sequence[Axis],
    indices: np.ndarray,
    ahead: bool = False,
    laid_out: bool = False,
    unknown: bool = False,
) -> np.ndarray:
    """Coordinates on `axes` for `indices` into `own`.

    Axes that only count agree by position: if `laid_out`, in the order that the fitted data had.
    """
    result = np.empty_like(indices)
    shape = [len(axis) for axis in axes]
    for mode, (axis, source) in enumerate(zip(axes, matching_modes(axes, own), strict=True)):
        rows = indices[:, source]
        given = own[source]
        if given is not axis and "index" not in (given.kind, axis.kind) and len(rows):
            codes, used = pd.factorize(rows)
            cells = pd.DataFrame({axis.name: given.labels[used]}, index=used)
            rows = axis.locate(cells, ahead and [mode] == time_modes(axes)[:1], unknown)[codes]
            shape[mode] = MAX_MODE_SIZE
        elif laid_out and given.kind == "index" and axis.given is not None:
            rows = axis.given[rows] if len(given) == len(axis.given) else rows
        result[:, mode] = rows
    check_range(result.clip(0), shape)
    return result


def _locate_tuples(
    axes: Sequence[Axis], coordinates: Any, ahead: bool, unknown: bool
) -> np.ndarray:
    rows = np.asarray(coordinates, dtype=object)
    if rows.ndim != 2 or rows.shape[1] != len(axes):
        raise ValueError(f"labels must have shape (n, {len(axes)}), not {rows.shape}")
    frame = pd.DataFrame(rows, columns=[axis.name for axis in axes]).infer_objects()
    return locate(
        [replace(axis, columns=(axis.name,)) for axis in axes], frame, None, ahead, unknown
    )
