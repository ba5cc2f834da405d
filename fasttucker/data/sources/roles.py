"""Which of a table's columns hold labels, and which hold values."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fasttucker.data.labels.axes import TIME_WORDS, is_identifier, time_rank
from fasttucker.data.labels.calendar_columns import group_columns
from fasttucker.data.layout import Layout, as_list
from fasttucker.data.sources.gaps import number_groups
from fasttucker.data.text.cells import (
    as_text,
    distinct,
    find_column,
    first_rows,
    is_blank,
    is_text,
    listing,
    matches,
    name_key,
    require_column,
)
from fasttucker.data.text.dates import looks_like_dates
from fasttucker.data.text.numbers import ANY_NUMBER, holds_numbers

_ROW_NUMBERS = r"Unnamed: \d+|__index_level_\d+__"
# A column of numbers is taken for labels only if it tells this share of the rows apart.
_CLEARLY_LABELS = 0.25
_SAMPLE = 1000
_WITH_UNIT = r"[$€£¥] ?-?[\d.,]+|-?[\d.,]+(?: ?[%°€]| [\pLµ])[\pL\d/]{0,6}"
_FEW_CELLS = 3


@dataclass(frozen=True)
class Roles:
    """The columns of each mode, and the value columns. With no modes, rows are in time order."""

    modes: list[tuple[str, ...]]
    values: list[str]


def assign_roles(frame: pd.DataFrame, layout: Layout) -> Roles:
    columns = list(frame.columns)
    values = [require_column(name, columns) for name in split_names(layout.value, columns)]
    if not values and (named := find_column("value", columns)):
        values = [named]
    if layout.modes is None:
        modes = group_columns(_infer_labels(frame, values, layout))
    else:
        modes = mode_columns(layout.modes, columns)
    labels = [name for group in modes for name in group]
    values = [name for name in values if layout.value is not None or name not in labels]
    values = values or _infer_values(frame, labels, layout)
    if repeated := [name for name in labels + values if (labels + values).count(name) > 1]:
        raise ValueError(f"column {repeated[0]!r} is named twice among the modes and values")
    return Roles(modes, values)


def split_names(names: object, columns: list[str]) -> list[object]:
    """The command line gives several names as one, with commas, but a name may hold a comma."""
    return [
        part
        for name in as_list(names)
        for part in (
            name.split(",") if isinstance(name, str) and not find_column(name, columns) else [name]
        )
    ]


def mode_columns(modes: object, columns: list[str]) -> list[tuple[str, ...]]:
    groups = [
        tuple(require_column(part, columns) for part in str(name).split("+"))
        if "+" in str(name) and not find_column(name, columns)
        else (require_column(name, columns),)
        for name in split_names(modes, columns)
    ]
    if any(len(group) > 1 for group in groups) or len(set(groups)) < len(groups):
        return groups
    return group_columns([group[0] for group in groups])


def is_determined(cells: np.ndarray, groups: np.ndarray, count: int) -> bool:
    """Whether rows of the same group always have the same cell."""
    return bool(np.array_equal(cells[first_rows(groups, count)][groups], cells))


def _infer_labels(frame: pd.DataFrame, values: list[str], layout: Layout) -> list[str]:
    """The fewest columns that tell the rows apart."""
    others = [name for name in frame.columns if name not in values]
    numeric = [name for name in others if holds_numbers(frame[name], layout.missing)]
    words = [name for name in others if name not in numeric]
    named_time = [name for name in numeric if name_key(name) in TIME_WORDS and name != "T"]
    named_time = [name for name in named_time if values or name != frame.columns[-1]]
    if layout.time is not None:
        named_time = [name for group in mode_columns(layout.time, others) for name in group]
    dates = [name for name in words if looks_like_dates(_sample(frame[name]))]
    time = dates + [name for name in named_time if not dates or layout.time is not None]
    time = time or [name for name in numeric if _holds_years(frame[name]) and name == others[0]]
    whole = [
        name
        for name in numeric
        if name not in time and (values or name != others[-1]) and _holds_whole(frame[name])
    ]
    if not (words or time or values or any(map(is_identifier, whole))):
        if len(whole) > 1 and whole == others[:-1]:
            raise ValueError(f"cannot tell whether {listing(whole)} are labels; name the --modes")
        return []
    kept = [name for name in others if name in (*words, *time, *whole)]
    if not kept:
        return []
    codes = np.stack([_merged_codes(frame[name]) for name in kept], axis=1)
    sizes = dict(zip(kept, (codes.max(axis=0) + 1).tolist(), strict=True))

    def told_apart(names: list[str]) -> int:
        return number_groups(codes, [*sizes.values()], [[*sizes].index(n) for n in names])[1]

    def first_to_go(name: str) -> tuple[int, ...]:
        known = is_identifier(name) or time_rank(name) is not None
        counter = sizes[name] > 0.9 * len(frame)
        measured = name in whole and not known
        return (not counter, not measured, known, -sizes[name] if measured else sizes[name])

    most, lost = told_apart(kept), {}
    for name in sorted(set(kept) - set(time), key=lambda name: (first_to_go(name), name)):
        rest = [other for other in kept if other != name]
        lost[name] = 1 - told_apart(rest) / most
        # In a sparse table any column may be spare by chance, but one called "user" is a mode.
        own_mode = is_identifier(name) and sizes[name] <= 0.9 * len(frame)
        own_mode = own_mode and all(told_apart([name, other]) > sizes[other] for other in rest)
        if rest and not lost[name] and not own_mode:
            kept = rest
    for name in set(kept) & set(whole):
        if lost[name] < _CLEARLY_LABELS and not is_identifier(name) and len(kept) > 1:
            raise ValueError(f"cannot tell whether column {name!r} is labels; name the --modes")
    return kept


def _infer_values(frame: pd.DataFrame, labels: list[str], layout: Layout) -> list[str]:
    """Columns of numbers, but not row numbers, parts of the date or a station's latitude."""
    for name in (name for name in frame.columns if name not in labels and is_text(frame[name])):
        if matches(as_text(_sample(frame[name])), _WITH_UNIT).sum() > _FEW_CELLS:
            raise ValueError(f"column {name!r} has units in its cells; drop them, or give --value")
    values = [
        name
        for name in frame.columns
        if name not in labels
        and not re.fullmatch(_ROW_NUMBERS, name)
        and holds_numbers(frame[name], layout.missing)
    ]
    if len(values) > 1 and labels:
        encoded = [distinct(frame[name]) for name in labels]
        places = [
            (codes, len(cells))
            for name, (codes, cells) in zip(labels, encoded, strict=True)
            if len(labels) > 1 and time_rank(name) is None and 2 * len(cells) <= len(frame)
        ]
        values = [name for name in values if not _describes(frame[name], places)] or values
    if not values:
        raise ValueError(f"found no column of numbers to fill among {listing(frame.columns)}")
    return values


def _describes(column: pd.Series, places: list[tuple[np.ndarray, int]]) -> bool:
    name = str(column.name)
    if name_key(name) in TIME_WORDS[:-1] or is_identifier(name):
        return _holds_whole(column)
    if not places:
        return False
    codes, cells = distinct(column)
    return not is_blank(cells).any() and any(is_determined(codes, *place) for place in places)


def _sample(column: pd.Series) -> pd.Series:
    return distinct(column.iloc[:: len(column) // _SAMPLE + 1])[1].dropna()


def _holds_whole(column: pd.Series) -> bool:
    cells = _sample(column)
    if not is_text(cells):
        return bool(len(cells) and not column.hasnans and (cells == cells.round()).all())
    text = as_text(cells)
    # One stray cell, such as "Total", does not make labels into measurements.
    whole = matches(text, r"-?\d+(\.0)?")
    return bool(whole.any() and (~whole).sum() <= 1 and not matches(text, ANY_NUMBER)[~whole].any())


def _holds_years(column: pd.Series) -> bool:
    return bool(matches(as_text(_sample(column)), r"(1[89]|20)\d\d|\D*").all()) and _holds_whole(
        column
    )


def _merged_codes(column: pd.Series) -> np.ndarray:
    codes, cells = distinct(column)
    return pd.factorize(cells.str.lower())[0][codes] if is_text(cells) else codes
