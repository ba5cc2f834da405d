"""Which of a table's columns hold labels, and which hold values."""

from collections import Counter
from dataclasses import dataclass

import pandas as pd

from fasttucker.io.labels.calendar_columns import group_columns
from fasttucker.io.options import ReadOptions, as_list
from fasttucker.io.tables.guessing import Guess
from fasttucker.io.text.cells import find_column, require_column


@dataclass(frozen=True)
class Roles:
    """The columns of each mode, and the value columns. With no modes, rows are in time order.

    `time` has the modes that the user called time.
    """

    modes: list[tuple[str, ...]]
    values: list[str]
    time: list[tuple[str, ...]]


def assign_roles(frame: pd.DataFrame, layout: ReadOptions) -> Roles:
    columns = list(frame.columns)
    values = [require_column(name, columns) for name in _split_names(layout.value, columns)]
    modes, time = (_mode_columns(names, columns) for names in (layout.modes, layout.time))
    if not values and (named := find_column("value", columns)) and (named,) not in modes:
        values = [named]
    if layout.modes is None or not values:
        guess = Guess(frame, layout.missing)
        if layout.modes is None:
            timed = [name for group in time for name in group]
            labels = guess.labels(values, timed)
            modes = [*group_columns([name for name in labels if name not in timed]), *time]
        values = values or guess.values([name for group in modes for name in group])
    counts = Counter([*(name for group in modes for name in group), *values])
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"column {repeated[0]!r} is named twice among the modes and values")
    if not set(time) <= set(modes):
        raise ValueError(f"time must be among the modes, and {layout.time!r} is not")
    return Roles(modes, values, time)


def _split_names(names: object, columns: list[str]) -> list[object]:
    """The command line gives several names as one, with commas, but a name may hold a comma."""
    return [
        part
        for name in as_list(names)
        for part in (
            name.split(",") if isinstance(name, str) and not find_column(name, columns) else [name]
        )
    ]


def _mode_columns(modes: object, columns: list[str]) -> list[tuple[str, ...]]:
    groups = [
        tuple(require_column(part, columns) for part in str(name).split("+"))
        if "+" in str(name) and not find_column(name, columns)
        else (require_column(name, columns),)
        for name in _split_names(modes, columns)
    ]
    if any(len(group) > 1 for group in groups) or len(set(groups)) < len(groups):
        return groups
    return group_columns([group[0] for group in groups])
