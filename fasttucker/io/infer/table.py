"""From a table to its schema: which columns hold labels, which values, and which describe rows."""

import contextlib
import re
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows, is_determined
from fasttucker.io.infer.columns import Columns, is_remark
from fasttucker.io.infer.key import find_key, find_sequence
from fasttucker.io.options import ReadOptions, as_list
from fasttucker.io.schema import Schema
from fasttucker.io.text import (
    DRESSED_YEAR,
    TIME_WORDS,
    cell_codes,
    find_column,
    is_declared,
    is_identifier,
    listing,
    name_key,
    names_variables,
    require_column,
    time_rank,
)
from fasttucker.io.time import formats, parts

_RECORD = r"record|recnbr|recno|row|index"
_SITE = r"lat(itude)?|lon(g|gitude)?|lng|elev(ation)?|alt(itude)?|height"
# So many rows show that most columns are no subject's constant, which spares a look at them all.
_FIRST_ROWS = 5000


def infer_schema(frame: pd.DataFrame, layout: ReadOptions) -> Schema:
    """What the options leave open is worked out, unless a fitted model's labels settle it."""
    names = frame.columns.tolist()
    values = [require_column(name, frame) for name in _split(layout.value, frame, ",")]
    schema = replace(
        layout.schema,
        modes=_mode_columns(layout.modes, frame),
        time=_mode_columns(layout.time, frame),
        values=values,
        guessed=layout.modes is None and layout.schema.guessed,
    )
    if any(axis.columns for axis in layout.fitted):
        schema = _matched(schema, frame, layout)
    else:
        columns = Columns(frame, layout.markers, len(schema.labels + values) == len(names))
        schema = _inferred(schema, columns, layout)
    used = pd.Index(schema.labels + schema.values, dtype=object)
    if used.has_duplicates:
        name = used[used.duplicated()][0]
        raise ValueError(f"column {name!r} is named twice among the modes and values")
    if not set(schema.time) <= set(schema.modes):
        raise ValueError(f"`time` must be among the modes, and {layout.time!r} is not")
    return replace(schema, others=[name for name in names if name not in used])


def _inferred(schema: Schema, columns: Columns, layout: ReadOptions) -> Schema:
    frame = columns.frame
    given = schema.values
    named = _present(as_list(layout.categories), frame)
    sure = given or _present(["value"], frame)
    if layout.modes is None:
        modes = find_key(columns, sure + named, schema.time)
        coordinate = False
        if not modes and frame.columns[0] not in given + named:
            modes, coordinate = find_sequence(columns)
        schema = replace(schema, modes=modes, coordinate=coordinate, guessed=True)
    labels = schema.labels
    rest = [name for name in frame.columns if name not in labels]
    derived = _derived(columns, schema, [n for n in rest if n not in given], layout.day_first)
    constants, settled = _constants(columns, schema.modes, given or rest)
    sure = [name for name in sure if name in rest]
    values = given or _values(columns, labels, sure, named, {*derived, *settled})
    categories = {
        name: schema.categories.get(name, [])
        for name in values
        if is_declared(frame[name])
        or (name not in columns.numeric and (name in named or columns.are_categories(name)))
    }
    return replace(
        schema, values=values, categories=categories, derived=derived, constants=constants
    )


def _present(names: Any, frame: pd.DataFrame) -> list[str]:
    return [own for name in names if (own := find_column(name, frame))]


def _values(
    columns: Columns, labels: list[str], sure: list[str], named: list[str], described: set[str]
) -> list[str]:
    """Columns of numbers and of gappy categories, less those that only describe a row."""
    names = columns.frame.columns
    for name in columns.with_units:
        if not sure and name not in labels + named:
            raise ValueError(f"column {name!r} has units in its cells; drop them, or give `value`")
    values = [name for name in columns.numbers if name not in labels]
    years = sum(bool(re.fullmatch(DRESSED_YEAR, name)) for name in values)
    dated = len(values) > 1 and formats.looks_like_dates(pd.Series(values))
    if labels and (dated or 2 * years > max(len(values), 2)):
        return [name for name in values if re.search(r"\d\D+\d|\d{4}", name)] or values
    if labels:
        values = [n for n in values if n not in described and not _counts(columns, n)] or values
    if sure and not all(map(time_rank, labels)) and labels[1:]:
        # Beside the values of a long table, a full column is a weight or the like.
        values = [name for name in values if name in sure or columns.has_gaps(name)]
    chosen = {*values, *sure, *named}
    if not any(map(names_variables, labels)):
        rest = {*names} - {*chosen, *labels, *described}
        chosen |= {n for n in rest if columns.are_categories(n) and columns.has_gaps(n)}
    if chosen and len(labels) == 1 and columns.are_dates(labels[0]):
        chosen.update(columns.switches)  # A holiday helps to fill and forecast the others.
    if not chosen:
        raise ValueError(f"found no column of numbers to fill among {listing(names)}")
    return [name for name in names if name in chosen and name not in labels]


def _counts(columns: Columns, name: str) -> Any:
    """Whether a column numbers the rows, or gives a lone station's place."""
    key = name_key(name)
    if key in TIME_WORDS[:-1] or is_identifier(name) or re.fullmatch(_RECORD, key):
        return name in columns.whole
    return re.fullmatch(_SITE, key) and np.all(columns.codes(name) == 1)


def _derived(columns: Columns, schema: Schema, names: list[str], day_first: Any) -> dict[str, str]:
    """The columns that follow from the time label: its own parts, and times at a fixed distance."""
    sample = columns.sample
    derived = {}
    times = [mode for mode in schema.modes if mode[1:] or columns.are_dates(mode[0])]
    dates = cache(lambda *own: parts.dates_of(sample[list(own)], day_first)[0])
    for name in names if len(times) == 1 < len(sample) else ():
        role = None
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):
            if columns.are_dates(name):
                starts = dates(*times[0])
                ends = formats.shifted_alike(starts, starts[::-1], dates(name)[::-1])
                role = "offset" if all(ends == dates(name)) else None
            elif name in columns.whole or name not in columns.numeric:
                role = parts.part_held(sample[name], dates(*times[0]))
        # The sample may have missed a blank, which a new row could not be spelled like.
        if role and columns.codes(name).all():
            derived[name] = role
    return derived


def _constants(columns: Columns, modes: list[Any], names: list[str]) -> tuple[Any, set[str]]:
    """The subject that determines each column with gaps, and the columns that need no model."""
    frame = columns.frame
    constants = {}
    settled = set()
    for subject, *more in modes if modes[1:] else ():
        if more or time_rank(subject) or columns.are_dates(subject):
            continue
        first = cell_codes(frame[subject].iloc[:_FIRST_ROWS]) + 1
        for name in names:
            cells = cell_codes(frame[name].iloc[:_FIRST_ROWS], columns.markers)
            if name in settled or is_remark(name) or not is_determined(cells, first, cells >= 0):
                continue
            groups = columns.codes(subject)
            cells = cell_codes(frame[name], columns.markers)
            known = cells >= 0
            count = columns.count(subject)
            if 2 * count > len(frame) or not is_determined(cells, groups, known):
                continue
            having = len(np.unique(groups[known]))
            # One value for each subject shows nothing, unless it stands where such things do.
            repeated = known.sum() >= max(1.5 * having, len(frame) / 5)
            leading = known[first_rows(groups)[1:]].sum() == having >= 5
            if known.all() or (cells.max() > 0 and 2 * having > count and (repeated or leading)):
                if not known.all():
                    constants[name] = subject
                if having == count or name not in columns.numeric:
                    settled.add(name)
    return constants, settled


def _matched(schema: Schema, frame: pd.DataFrame, layout: ReadOptions) -> Schema:
    """The fitted schema, on the columns that this table has. New columns of numbers are values."""
    last = layout.fitted[-1]
    if layout.modes is None:
        spelled = [axis.name for axis in layout.fitted if axis.columns and not axis.of_columns]
        schema = replace(schema, modes=[_mode_columns([name], frame)[0] for name in spelled])
    values = schema.values
    if not (values or last.of_columns):
        values = [require_column(schema.value, frame)]
    elif not values:
        known = set(_present(last.labels, frame) if last.kind == "text" else ())
        rest = frame.drop(columns=[*known, *schema.labels, *(schema.others or ())], errors="ignore")
        if rest.size and (schema.others is not None or last.kind != "text"):
            known.update(Columns(rest, layout.markers).numbers)
        if not (values := [name for name in frame.columns if name in known]):
            raise ValueError(f"the table has none of the fitted columns {listing(last.labels)}")
    return replace(
        schema,
        values=values,
        categories={name: x for name, x in schema.categories.items() if name in values},
        derived={name: x for name, x in schema.derived.items() if name in frame},
        constants={name: x for name, x in schema.constants.items() if {name, x} <= {*frame}},
    )


def _split(names: object, frame: pd.DataFrame, mark: str) -> list[str]:
    """The command line gives several names as one, with a mark that a name may hold too."""
    return [
        part
        for name in map(str, as_list(names))
        for part in ([name] if find_column(name, frame) else name.split(mark))
    ]


def _mode_columns(modes: object, frame: pd.DataFrame) -> list[tuple[str, ...]]:
    groups = [
        tuple(require_column(part, frame) for part in _split(name, frame, "+"))
        for name in _split(modes, frame, ",")
    ]
    names = sum(groups, ())
    return (
        parts.group_columns(names, frame) if len({*names}) == len(names) == len(groups) else groups
    )
