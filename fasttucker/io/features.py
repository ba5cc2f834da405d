"""Numbers that describe a mode's rows, such as each station's coordinates."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.observations import to_numpy
from fasttucker.io.formats.arrays import read_arrays
from fasttucker.io.formats.arrow import as_frame, is_table
from fasttucker.io.formats.tables import read_table
from fasttucker.io.infer.columns import Columns
from fasttucker.io.labels.alignment import matching_modes
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled, find_mode
from fasttucker.io.notes import naming
from fasttucker.io.options import ReadOptions
from fasttucker.io.text.cells import (
    find_column,
    index_as_columns,
    is_numbered,
    is_text,
    listing,
    with_text_names,
)
from fasttucker.io.text.numbers import parse_numbers
from fasttucker.io.write import format_of


def mode_features(
    data: Labelled, features: Mapping[Any, Any] | None, axes: Sequence[Axis] | None = None
) -> dict[int, np.ndarray]:
    """A (rows, k) array for each mode that has any: the user's, or else those that were read.

    A table is matched by label, and an array by position. A row that they lack gets NaN. `axes` are
    the modes to match, if they are not the data's own.
    """
    found = dict(data.features)
    if axes is not None:
        modes = matching_modes(axes, data.axes)
        found = {
            mode: _placed(axis, _rows(axis, data.axes[own].labels.to_frame()), data.features[own])
            for mode, (axis, own) in enumerate(zip(axes, modes, strict=True))
            if own in data.features
        }
    for name, table in (features or {}).items():
        mode = find_mode(axes or data.axes, name)
        axis = (axes or data.axes)[mode]
        if is_table(table):
            found[mode] = _by_label(axis, table, must_match=axes is None)
        else:
            found[mode] = _by_position(axis, table, may_be_short=axes is not None)
        if np.isinf(found[mode]).any():
            raise ValueError(f"the `features` of {axis.name!r} hold an infinite value")
    return found


def read_features(
    path: Path, mode: str | None, axes: Sequence[Axis], encoding: str
) -> tuple[str, Any]:
    """The name of the mode that a file describes, and its table or array."""
    table: Any
    with naming(path := path.expanduser()):
        if format_of(path) == ".npy":
            table = read_arrays(path)["tensor"]
        elif (table := read_table(path, ReadOptions(encoding=encoding)).frame) is None:
            raise ValueError("a table of `features` needs a row of column names")
        if mode is None and not isinstance(table, pd.DataFrame):
            raise ValueError("an array of `features` needs its mode")
        found = _mode_described(axes, table) if mode is None else find_mode(axes, mode)
    return axes[found].name, table


def _mode_described(axes: Sequence[Axis], frame: pd.DataFrame) -> int:
    """The mode whose labels a table has: under the mode's name, or in its first column."""
    frame = with_text_names(index_as_columns(frame)[0])
    named = [mode for mode, axis in enumerate(axes) if find_column(axis.name, frame.columns)]
    matched = [np.count_nonzero(_rows(axis, frame.iloc[:, :1]) >= 0) for axis in axes]
    matched = [count * (axis.kind != "index") for count, axis in zip(matched, axes, strict=True)]
    if len(named) == 1 or (not named and np.count_nonzero(matched) == 1):
        return named[0] if named else int(np.argmax(matched))
    names = listing(axis.name for axis in axes)
    raise ValueError(f"cannot tell which of {names} the `features` describe; name it")


def _by_position(axis: Axis, table: Any, may_be_short: bool) -> np.ndarray:
    numbers = to_numpy(table)
    rows = np.arange(len(axis)) if axis.given is None else axis.given
    if numbers.dtype.kind not in "biuf":
        raise TypeError(f"the `features` of {axis.name!r} must be numbers, not {numbers.dtype}")
    count = len(numbers) if numbers.ndim in (1, 2) and numbers.size else -1
    if count != len(rows) and not (may_be_short and 0 < count < len(rows)):
        raise ValueError(
            f"the `features` of {axis.name!r} must have {len(rows):,} rows, "
            f"but their shape is {numbers.shape}"
        )
    return _placed(axis, rows[:count], numbers.reshape(count, -1))


def _by_label(axis: Axis, table: Any, must_match: bool) -> np.ndarray:
    if not isinstance(table, pd.DataFrame):
        table = table.to_frame() if isinstance(table, pd.Series) else as_frame(table)[0]
    flat, levels = index_as_columns(table)
    frame = with_text_names(flat)
    key = find_column(axis.name, frame.columns)
    if key is None and (levels or (is_text(frame.iloc[:, 0]) and _names_rows(axis, frame))):
        key = frame.columns[0]
    rest = frame.drop(columns=[key] if key else [])
    names = Columns(rest).numbers if rest.size else []
    if not names:
        raise ValueError(f"the `features` of {axis.name!r} have no column of numbers")
    numbers = parse_numbers(rest[names])[0]
    counted = key is None and isinstance(table.index, pd.RangeIndex)
    if axis.kind == "index" and (counted or not is_numbered(table)):
        return _by_position(axis, numbers, not must_match)
    rows = _rows(axis, frame[[key]] if key else table.index.to_frame())
    if must_match and rows.max() < 0:
        raise ValueError(
            f"the `features` have none of the labels of {axis.name!r}: {listing(axis.labels, 3)}"
        )
    repeated = pd.DataFrame(numbers).assign(row=rows)[rows >= 0].drop_duplicates()["row"]
    for row in repeated[repeated.duplicated()][:1]:
        raise ValueError(f"the `features` have two rows for {axis.name} {axis.labels[row]!s}")
    return _placed(axis, rows, numbers)


def _names_rows(axis: Axis, frame: pd.DataFrame) -> bool:
    return axis.kind != "index" and bool((_rows(axis, frame.iloc[:, :1]) >= 0).any())


def _rows(axis: Axis, column: pd.DataFrame) -> np.ndarray:
    """The row that each cell names, or -1."""
    try:
        return axis.rows_of(axis.snap(axis.parse(column)))
    except ValueError:
        return np.full(len(column), -1)


def _placed(axis: Axis, rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    table = np.full((len(axis), numbers.shape[1]), np.nan)
    table[rows[rows >= 0]] = numbers[rows >= 0]
    return table
