"""Which of a table's columns hold labels, and which hold values."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import pandas as pd

from fasttucker.io.labels.calendar_columns import group_columns
from fasttucker.io.options import Fitted, ReadOptions, as_list
from fasttucker.io.tables.categories import is_declared
from fasttucker.io.tables.contents import Contents
from fasttucker.io.tables.guessing import Guess
from fasttucker.io.text.cells import find_column, listing, require_column

_FIRST_ROWS = 200


@dataclass(frozen=True)
class Roles:
    """The columns of each mode, and the value columns. With no modes, rows are in time order.

    `time` has the modes that the user called time, and `categories` the values that are no numbers.
    A `measured` mode is a lone column of places, such as depths, that lie on no grid.
    """

    modes: list[tuple[str, ...]]
    values: list[str]
    time: list[tuple[str, ...]]
    categories: list[str]
    guessed: bool
    measured: bool


def assign_roles(frame: pd.DataFrame, layout: ReadOptions) -> Roles:
    columns, guess = list(frame.columns), cache(lambda: Guess(frame, layout.missing))
    values = [require_column(name, columns) for name in _split_names(layout.value, columns)]
    modes, time = (_mode_columns(names, frame) for names in (layout.modes, layout.time))
    named = [own for n in as_list(layout.categories) if (own := find_column(n, columns))]
    fitted, guessed, measured = layout.fitted, layout.modes is None, False
    if fitted and any(axis.columns for axis in fitted.axes):
        named += [name for name in fitted.form.categories if name in columns]
        if guessed:
            spelled = [axis.name for axis in fitted.axes if axis.columns and not axis.of_columns]
            modes, guessed = [_mode_columns([name], frame)[0] for name in spelled], False
        values = values or _fitted_values(frame, fitted, _flat(modes), layout)
    called_value = [name for name in [find_column("value", columns)] if name and not values]
    if guessed:
        labels = guess().labels(values or called_value, _flat(time), named)
        if not labels and (labels := guess().places(values + named)):
            measured = True
        modes = [*group_columns([n for n in labels if n not in _flat(time)], frame), *time]
    if not values:
        called_value = [name for name in called_value if name not in _flat(modes)]
        values = guess().values(_flat(modes), called_value, named)
    counts = Counter([*_flat(modes), *values])
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"column {repeated[0]!r} is named twice among the modes and values")
    if not set(time) <= set(modes):
        raise ValueError(f"`time` must be among the modes, and {layout.time!r} is not")
    coded = fitted.form.categories if fitted else {}
    types = frame.dtypes.to_dict()
    doubtful = [name for name in values if types[name].kind in "OSUb"]
    if doubtful and not guess.cache_info().currsize:
        # With all the roles named, the first rows spare a look at the whole table.
        numbers = Contents(frame[doubtful][:_FIRST_ROWS], layout.missing).numeric
        doubtful = [n for n in doubtful if n not in numbers or is_declared(types[n])]
    found = [name for name in doubtful if guess().has_categories(name, name in named)]
    found += [name for name in values if name in coded]
    return Roles(modes, values, time, found, guessed, measured)


def _fitted_values(
    frame: pd.DataFrame, fitted: Fitted, labels: list[str], layout: ReadOptions
) -> list[str]:
    """The fitted value columns that the table has, and any new columns of numbers."""
    last, form = fitted.axes[-1], fitted.form
    if not last.of_columns:
        return [require_column(form.value, frame.columns)]
    known = [find_column(name, frame.columns) for name in last.labels if last.kind == "text"]
    rest = [n for n in frame.columns if n not in {*labels, *known, *(form.others or ())}]
    new = []
    if rest and (form.others is not None or last.kind != "text"):
        new = Contents(frame[rest], layout.missing).numbers()
    values = [name for name in frame.columns if name in known or name in new]
    if not values:
        raise ValueError(f"the table has none of the fitted columns {listing(last.labels)}")
    return values


def _flat(modes: list[tuple[str, ...]]) -> list[str]:
    return [name for group in modes for name in group]


def _split_names(names: object, columns: list[str]) -> list[object]:
    """The command line gives several names as one, with commas, but a name may hold a comma."""
    return [
        part
        for name in as_list(names)
        for part in (
            name.split(",") if isinstance(name, str) and not find_column(name, columns) else [name]
        )
    ]


def _mode_columns(modes: object, frame: pd.DataFrame) -> list[tuple[str, ...]]:
    columns = list(frame.columns)
    groups = [
        tuple(require_column(part, columns) for part in str(name).split("+"))
        if "+" in str(name) and not find_column(name, columns)
        else (require_column(name, columns),)
        for name in _split_names(modes, columns)
    ]
    if any(len(group) > 1 for group in groups) or len(set(groups)) < len(groups):
        return groups
    return group_columns([group[0] for group in groups], frame)
