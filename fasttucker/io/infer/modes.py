"""What a table's rows and other columns show about its modes."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import flat_keys, is_determined
from fasttucker.io.labels.axes import Axis, text_keys
from fasttucker.io.labels.labelled import Labelled, time_modes
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions
from fasttucker.io.text import (
    cell_codes,
    is_measure,
    listing,
    name_key,
    names_variables,
    parse_numbers,
)

_SAMPLE = 1000
# A second series would hardly fill another's gaps so well by chance.
_DENSE = 0.5
_RARE = 0.25


def variable_mode(axes: list[Axis], codes: np.ndarray, frame: pd.DataFrame) -> int | None:
    """The mode that is named like a variable, or that decides a column of units."""
    for mode, axis in enumerate(axes):
        if names_variables(axis.name):
            return mode
    for name in frame:
        if name_key(name) in ("unit", "units") and np.ptp(units := cell_codes(frame[name])):
            for mode in np.argsort(list(map(len, axes))).tolist():
                if is_determined(units, codes[:, mode]):
                    return None if axes[mode].time else mode
    return None


def label_features(
    frame: pd.DataFrame, axes: list[Axis], codes: np.ndarray, layout: ReadOptions
) -> dict[int, np.ndarray]:
    """The columns of numbers that a label determines, such as a station's height, by mode."""
    features: dict[int, np.ndarray] = {}
    # Times that never repeat determine everything.
    modes = [m for m, axis in enumerate(axes) if not axis.time or 2 * len(axis) <= len(codes)]
    modes.sort(key=lambda mode: len(axes[mode]))
    for name in frame.columns if modes else ():
        if not is_measure(name) or frame[name].dtype.kind in "Mm":
            continue
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            for rows in (_SAMPLE, None):  # Text is slow to fail.
                numbers = parse_numbers(frame[[name]][:rows], layout.markers, layout.decimal)[0]
            known = np.isfinite(numbers[:, 0])
            for mode in modes if np.ptp(numbers[known]) else ():
                if is_determined(numbers, codes[:, mode], known):
                    column = np.full((len(axes[mode]), 1), np.nan)
                    column[codes[known, mode]] = numbers[known]
                    features[mode] = np.hstack([features.get(mode, column[:, :0]), column])
                    break
    return features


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


def merge_spellings(axes: list[Axis], codes: np.ndarray, notes: list[str]) -> None:
    """Merge labels that differ in case or by a full stop, where their rows make one series."""
    time = time_modes(axes)
    shape = list(map(len, axes))
    for mode, axis in enumerate(axes if time and all(axes[m].regular for m in time) else ()):
        if axis.kind != "text" or axis.time:
            continue
        keys = text_keys(axis.labels, False)
        if keys.is_unique:
            continue
        rivals = codes[keys.duplicated(False)[codes[:, mode]]]
        series = flat_keys(rivals, shape, {*range(len(axes))} - {mode, *time})
        lines = {"row": rivals[:, mode], "series": series, "step": flat_keys(rivals, shape, time)}
        target = np.arange(len(axis))
        spellings: Any = pd.DataFrame(lines).drop_duplicates()
        for _, group in spellings.groupby(keys[spellings.row]):
            usual = group.row.value_counts().idxmax()
            main = group[group.row == usual]
            rest = group.drop(main.index)
            apart = group.duplicated(["series", "step"]).any() or {*rest.series} - {*main.series}
            dense = len(group) > _DENSE * sum(group.groupby("series").step.agg(np.ptp) + 1)
            woven = rest.step.max() > main.step.min() and rest.step.min() < main.step.max()
            if dense and not apart and (woven or len(rest) <= max(1, _RARE * len(group))):
                target[group.row] = usual
        kept, rows = np.unique(target, return_inverse=True)
        if merged := listing(axis.labels.delete(kept), 3):
            note = f"took {merged} in column {axis.name!r} for other spellings of a label"
            notes.append(Assumption(f"{note}; `case_sensitive=True` keeps them apart"))
            axes[mode] = replace(axis, labels=axis.labels[kept], case_sensitive=False)
            codes[:, mode] = rows[codes[:, mode]]
