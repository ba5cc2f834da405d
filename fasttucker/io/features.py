"""Numbers that describe a mode's rows, such as each station's coordinates."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.observations import to_numpy
from fasttucker.io.formats import arrays, arrow, tables
from fasttucker.io.infer.columns import Columns
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled, find_mode, matching_modes
from fasttucker.io.notes import naming
from fasttucker.io.options import ReadOptions
from fasttucker.io.text import cells, parse_numbers


def mode_features(data: Labelled, features: Any, axes: Any = None) -> dict[int, np.ndarray]:
    """A (rows, k) array for each mode that has any: the user's, or else those that were read.

    A table is matched by label, and an array by position. A row that they lack gets NaN. `axes` are
    a fitted model's modes to match, which may have grown past the features' rows.
    """
    strict = axes is None
    axes = axes or data.axes
    found = {}
    for mode, own in enumerate(matching_modes(axes, data.axes)):
        if own in data.features:
            rows = range(data.shape[own]) if strict else _rows(axes[mode], data.axes[own].labels)
            found[mode] = _placed(axes[mode], rows, data.features[own])
    for name, table in (features or {}).items():
        mode = find_mode(axes, name)
        read = _by_label if arrow.is_table(table) else _by_position
        found[mode] = _placed(axes[mode], *read(axes[mode], table, strict))
    return found


def read_features(
    path: Path, mode: str | None, axes: Sequence[Axis], encoding: str
) -> tuple[str, Any]:
    """The name of the mode that a file describes, and its table or array."""
    with naming(path := path.expanduser()):
        if path.suffix.lower() == ".npy":
            table = arrays.read_arrays(path)["tensor"]
            named = []
        elif (file := tables.read_table(path, ReadOptions(encoding=encoding))).frame is None:
            raise ValueError("a table of `features` needs a row of column names")
        else:
            # The labels stand under their mode's name, or else in the first column.
            table = file.frame
            flat = cells.with_text_names(file.flat)
            named = [axis for axis in axes if cells.find_column(axis.name, flat)]
            named = named or [axis for axis in axes if _starts_with_labels(axis, flat)]
        if mode is None and len(named) != 1:
            names = cells.listing(axis.name for axis in axes)
            raise ValueError(f"cannot tell which of {names} the `features` describe; name it")
        return (named[0] if mode is None else axes[find_mode(axes, mode)]).name, table


def _by_position(axis: Axis, table: Any, strict: bool) -> tuple[Any, np.ndarray]:
    numbers = to_numpy(table)
    rows = range(len(axis)) if axis.given is None else axis.given
    if numbers.dtype.kind not in "biuf":
        raise TypeError(f"the `features` of {axis.name!r} must be numbers, not {numbers.dtype}")
    count = numbers.ndim in (1, 2) and numbers.size and len(numbers)
    if not (len(rows) if strict else 1) <= count <= len(rows):
        raise ValueError(
            f"the `features` of {axis.name!r} must have {len(rows):,} rows, "
            f"but their shape is {numbers.shape}"
        )
    return rows[:count], numbers


def _by_label(axis: Axis, table: Any, strict: bool) -> tuple[Any, np.ndarray]:
    table = pd.DataFrame(table) if hasattr(table, "iloc") else arrow.as_frame(table)[0]
    frame = cells.with_text_names(cells.index_as_columns(table))
    key = cells.find_column(axis.name, frame)
    first = frame.iloc[:, 0]
    if frame.size > table.size or (cells.is_text(first) and _starts_with_labels(axis, frame)):
        key = key or frame.columns[0]
    labels = frame.pop(key) if key else table.index
    if not (names := frame.size and Columns(frame).numbers):
        raise ValueError(f"the `features` of {axis.name!r} have no column of numbers")
    numbers = parse_numbers(frame[names])[0]
    if axis.kind == "index" and (isinstance(labels, pd.RangeIndex) or not cells.is_numbered(table)):
        return _by_position(axis, numbers, strict)
    rows = _rows(axis, labels)
    if strict and rows.max() < 0:
        known = cells.listing(axis.labels, 3)
        raise ValueError(f"the `features` have none of the labels of {axis.name!r}: {known}")
    return rows, numbers


def _starts_with_labels(axis: Axis, frame: pd.DataFrame) -> bool:
    return axis.kind != "index" and _rows(axis, frame.iloc[:, 0]).max() >= 0


def _rows(axis: Axis, labels: Any) -> np.ndarray:
    """The row that each label names, or -1."""
    try:
        return axis.rows_of(axis.parse(labels))
    except ValueError:
        return np.full(len(labels), -1)


def _placed(axis: Axis, rows: Any, numbers: np.ndarray) -> np.ndarray:
    if np.isinf(numbers).any():
        raise ValueError(f"the `features` of {axis.name!r} hold an infinite value")
    numbers = numbers.reshape(len(rows), -1)
    # The spare last row takes those of no label.
    table = np.full((len(axis) + 1, numbers.shape[1]), np.nan)
    table[rows] = numbers
    for row in np.compress(~np.isclose(table[rows], numbers, 0, 0, True).all(1), rows):
        if row >= 0:
            raise ValueError(f"the `features` have two rows for {axis.name} {axis.labels[row]!s}")
    return table[:-1]
