"""What a table's other columns say about its modes."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows, is_determined
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import ReadOptions
from fasttucker.io.text.cells import cell_codes, listing, name_key
from fasttucker.io.text.names import is_identifier, names_variables, time_rank
from fasttucker.io.text.numbers import parse_numbers

_SAMPLE = 1000


def variable_mode(axes: list[Axis], codes: np.ndarray, frame: pd.DataFrame) -> int | None:
    """The mode that is named like a variable, or that decides a column of units."""
    named = [mode for mode, axis in enumerate(axes) if names_variables(axis.name)]
    unit = next((name for name in frame.columns if name_key(name) in ("unit", "units")), None)
    if named or unit is None:
        return named[0] if named else None
    units = cell_codes(frame[unit])
    for mode in np.argsort([len(axis) for axis in axes]):
        if np.ptp(units) and is_determined(units, codes[:, mode], len(axes[mode])):
            return None if axes[mode].time else int(mode)
    return None


def label_features(
    frame: pd.DataFrame, axes: Sequence[Axis], codes: np.ndarray, layout: ReadOptions
) -> dict[int, np.ndarray]:
    """The columns of numbers that a label determines, such as a station's height, by mode."""
    features: dict[int, list[np.ndarray]] = {}
    # Times that never repeat determine everything.
    modes = [m for m, axis in enumerate(axes) if not axis.time or 2 * len(axis) <= len(codes)]
    modes.sort(key=lambda mode: len(axes[mode]))
    for name in frame.columns if modes else ():
        named = is_identifier(name) or time_rank(name) is not None or name.startswith("Unnamed")
        if named or frame[name].dtype.kind in "Mm":
            continue
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            for part in (frame[[name]].iloc[:_SAMPLE], frame[[name]]):  # Text is slow to fail.
                numbers = parse_numbers(part, layout.markers, layout.decimal)[0][:, 0]
            known = ~np.isnan(numbers)
            for mode in modes if np.ptp(numbers[known]) else ():
                groups = codes[known, mode], len(axes[mode])
                if is_determined(numbers[known], *groups):
                    column = np.append(numbers[known], np.nan)[first_rows(*groups)]
                    features.setdefault(mode, []).append(column)
                    break
    return {mode: np.column_stack(columns) for mode, columns in features.items()}


def check_key(data: Labelled, others: pd.DataFrame) -> None:
    """Stop where the rows show that a key which was guessed is in doubt."""
    axes = [axis for axis in data.axes if not axis.of_columns]
    if 2 * data.duplicates > len(data):
        names = listing(axis.name for axis in axes)
        raise ValueError(f"many rows share their labels in {names}; name the `modes`")
    if all(axis.kind == "date" and not axis.regular for axis in axes):
        # Series that each keep their own clock never share a time, and so look like one.
        for name, column in others.items():
            if 1 <= np.ptp(cell_codes(column)) < len(column) // 3:
                raise ValueError(f"cannot tell whether {name!r} names series; name the `modes`")
