"""What a table's columns are to its modes: one more mode, its variables, or a row's features."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fasttucker.io.gaps import is_determined
from fasttucker.io.labels.axes import Axis, Labels, Rows
from fasttucker.io.labels.building import build_axis
from fasttucker.io.labels.names import is_identifier, time_rank
from fasttucker.io.options import ReadOptions
from fasttucker.io.text.cells import distinct, first_rows, name_key
from fasttucker.io.text.numbers import parse_numbers

VARIABLE = "variable"
_VARIABLE_NAMES = "parameter|param|variable|pollutant|indicator|measure|metric|analyte|element"
# Y1961, X2000 and 1990 [YR1990].
DRESSED_YEAR = r"(?i)^(?:[xy]|yr|fy)?((?:1[89]|20)\d\d)(?: \[yr\1\])?$"
_SAMPLE = 1000


def column_axis(names: list[str], axes: list[Axis], layout: ReadOptions) -> tuple[Axis, Rows]:
    """The value columns as a mode. They are time if they are dates or years and nothing else is."""
    name = VARIABLE + "_" * any(VARIABLE in axis.columns for axis in axes)
    fitted = layout.fitted_axis(name)
    may_be_time = len(names) > 2 and not any(axis.time and axis.columns for axis in axes)
    if fitted.time if fitted else may_be_time:
        spelled = pd.DataFrame({name: [re.sub(DRESSED_YEAR, r"\1", text) for text in names]})
        axis, rows = build_axis(spelled, layout, None)
        if axis.time and len(set(rows)) == len(names):
            return replace(axis, of_columns=True).given_as(rows), rows
    labels = Labels(pd.Index(names, dtype=object))
    axis = Axis(name, "text", labels, (name,), case_sensitive=True, of_columns=True)
    return axis, Rows(np.arange(len(names), dtype=np.int32))


def names_variables(name: str) -> bool:
    return re.fullmatch(_VARIABLE_NAMES, name_key(name)) is not None


def variable_mode(axes: list[Axis], codes: np.ndarray, frame: pd.DataFrame) -> int | None:
    """The mode that is named like a variable, or that decides a column of units."""
    named = [mode for mode, axis in enumerate(axes) if names_variables(axis.name)]
    unit = next((name for name in frame.columns if name_key(name) in ("unit", "units")), None)
    if named or unit is None:
        return named[0] if named else None
    units, spelled = distinct(frame[unit])
    for mode in np.argsort([len(axis) for axis in axes]):
        if len(spelled) > 1 and is_determined(units, codes[:, mode], len(axes[mode])):
            return None if axes[mode].time else int(mode)
    return None


def are_alike(names: Sequence[str], values: np.ndarray) -> bool:
    """Whether columns hold one quantity: they are numbered, or their values have the same run."""
    if len({re.sub(r"\d+", "", name) for name in names}) == 1:
        return True
    measured = values[:, ~np.isnan(values).all(axis=0)]
    if measured.shape[1] < 2:
        return False
    low, middle, high = np.nanquantile(measured, [0.1, 0.5, 0.9], axis=0)
    least, usual, most = np.quantile(high - low, [0.1, 0.5, 0.9])
    return bool(most <= 3 * least and np.ptp(np.quantile(middle, [0.1, 0.9])) <= usual)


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
        try:
            parse_numbers(frame[[name]].iloc[:_SAMPLE], layout)
            numbers = parse_numbers(frame[[name]], layout)[0][:, 0]
        except (TypeError, ValueError, NotImplementedError):
            continue
        known = ~np.isnan(numbers)
        for mode in modes if len(np.unique(numbers[known])) > 1 else ():
            rows, size = codes[known, mode], len(axes[mode])
            if is_determined(numbers[known], rows, size):
                column = np.append(numbers[known], np.nan)[first_rows(rows, size)]
                features.setdefault(mode, []).append(column)
                break
    return {mode: np.column_stack(columns) for mode, columns in features.items()}
