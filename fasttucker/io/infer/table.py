"""From a table to its schema: which columns hold labels, which values, and which describe rows."""

import contextlib
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows, is_determined
from fasttucker.io.infer.columns import Columns, is_remark
from fasttucker.io.infer.key import find_key, find_sequence
from fasttucker.io.labels.parsing import moments_of
from fasttucker.io.options import Fitted, ReadOptions, as_list
from fasttucker.io.schema import Schema
from fasttucker.io.text.categories import is_declared
from fasttucker.io.text.cells import cell_codes, find_column, listing, name_key, require_column
from fasttucker.io.text.names import (
    DRESSED_YEAR,
    TIME_WORDS,
    is_identifier,
    names_variables,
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
    values = [require_column(name, names) for name in _split_names(layout.value, names)]
    named = [own for name in as_list(layout.categories) if (own := find_column(name, names))]
    schema = replace(
        layout.schema,
        modes=_mode_columns(layout.modes, frame),
        time=_mode_columns(layout.time, frame),
        values=values,
        guessed=layout.schema.guessed and layout.modes is None,
    )
    if layout.fitted and any(axis.columns for axis in layout.fitted.axes):
        schema = _matched(schema, frame, layout.fitted, layout.modes is None)
    else:
        columns = Columns(frame, layout.markers, quick=len(schema.labels + values) == len(names))
        schema = _inferred(schema, columns, layout, named)
    counts = Counter(schema.labels + schema.values)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"column {repeated[0]!r} is named twice among the modes and values")
    if not set(schema.time) <= set(schema.modes):
        raise ValueError(f"`time` must be among the modes, and {layout.time!r} is not")
    return replace(schema, others=[name for name in names if name not in counts])


def _inferred(schema: Schema, columns: Columns, layout: ReadOptions, named: list[str]) -> Schema:
    frame = columns.frame
    given = schema.values
    sure = given or [name for name in [find_column("value", frame.columns)] if name]
    if layout.modes is None:
        schema = replace(schema, modes=find_key(columns, sure + named, schema.time), guessed=True)
        if not schema.modes and frame.columns[0] not in given + named:
            modes, coordinate = find_sequence(columns)
            schema = replace(schema, modes=modes, coordinate=coordinate)
    labels = schema.labels
    rest = [name for name in frame.columns if name not in labels]
    derived = _derived(columns, schema, [n for n in rest if n not in given], layout.day_first)
    subjects = [name for (name, *more) in schema.modes if not more and time_rank(name) is None]
    subjects = [name for name in subjects if schema.modes[1:] and not columns.are_dates(name)]
    constants, settled = _constants(columns, subjects, given or rest)
    values = given or _values(
        columns, labels, [n for n in sure if n not in labels], named, {*derived, *settled}
    )
    coded = [
        name
        for name in values
        if is_declared(frame[name].dtype)
        or (name not in columns.numeric and (name in named or columns.are_categories(name)))
    ]
    categories = {name: schema.categories.get(name, []) for name in coded}
    return replace(
        schema, values=values, categories=categories, derived=derived, constants=constants
    )


def _values(
    columns: Columns, labels: list[str], sure: list[str], named: list[str], described: set[str]
) -> list[str]:
    """Columns of numbers and of gappy categories, less those that only describe a row."""
    frame = columns.frame
    if not sure and (with_units := [n for n in columns.with_units if n not in labels + named]):
        raise ValueError(
            f"column {with_units[0]!r} has units in its cells; drop them, or give `value`"
        )
    values = [name for name in columns.numbers if name not in labels]
    years = sum(bool(re.fullmatch(DRESSED_YEAR, name)) for name in values)
    dated = len(values) > 1 and formats.looks_like_dates(pd.Series(values))
    if labels and (dated or 2 * years > max(len(values), 2)):
        return [name for name in values if re.search(r"\d\D+\d|\d{4}", name)] or values
    if labels:
        values = [n for n in values if n not in described and not _counts(columns, n)] or values
    if sure and any(time_rank(name) is None for name in labels) and labels[1:]:
        # Beside the values of a long table, a full column is a weight or the like.
        values = [name for name in values if name in sure or columns.has_gaps(name)]
    chosen = {*values, *sure, *named}
    if not any(map(names_variables, labels)):
        rest = [name for name in frame.columns if name not in {*chosen, *labels, *described}]
        chosen |= {n for n in rest if columns.are_categories(n) and columns.has_gaps(n)}
    if not chosen:
        raise ValueError(f"found no column of numbers to fill among {listing(frame.columns)}")
    return [name for name in frame.columns if name in chosen and name not in labels]


def _counts(columns: Columns, name: str) -> bool:
    """Whether a column numbers the rows, or gives a lone station's place."""
    key = name_key(name)
    if key in TIME_WORDS[:-1] or is_identifier(name) or re.fullmatch(_RECORD, key):
        return name in columns.whole
    return bool(re.fullmatch(_SITE, key)) and bool(np.all(columns.codes(name) == 1))


def _derived(columns: Columns, schema: Schema, names: list[str], day_first: Any) -> dict[str, str]:
    """The columns that follow from the time label: its own parts, and times at a fixed distance."""
    sample = columns.sample
    derived: dict[str, str] = {}
    names = [
        n for n in names if n in columns.whole or n in columns.stamps or n not in columns.numeric
    ]
    times = [mode for mode in schema.modes if names and (mode[1:] or columns.are_dates(mode[0]))]
    if len(times) != 1 or len(sample) < 2:
        return derived
    with contextlib.suppress(ValueError, TypeError):
        starts = moments_of(sample[list(times[0])], day_first)
        for name in names:
            with contextlib.suppress(ValueError, TypeError, NotImplementedError):
                if columns.are_dates(name):
                    ends = moments_of(sample[[name]], day_first)
                    if (formats.shifted_alike(starts, starts[::-1], ends[::-1]) == ends).all():
                        derived[name] = "offset"
                elif role := parts.part_held(sample[name], starts):
                    derived[name] = role
    # The sample may have missed a blank, which a new row could not be spelled like.
    return {name: role for name, role in derived.items() if columns.codes(name).all()}


def _constants(
    columns: Columns, subjects: list[str], names: list[str]
) -> tuple[dict[str, str], set[str]]:
    """The subject that determines each column with gaps, and the columns that need no model."""
    frame = columns.frame
    constants: dict[str, str] = {}
    settled = set()
    for subject in subjects:
        first = cell_codes(frame[subject].iloc[:_FIRST_ROWS]) + 1
        for name in (name for name in names if name not in settled and not is_remark(name)):
            if not _agree(cell_codes(frame[name].iloc[:_FIRST_ROWS], columns.markers), first):
                continue
            groups = columns.codes(subject)
            cells = cell_codes(frame[name], columns.markers)
            count = columns.count(subject)
            if 2 * count > len(frame) or not _agree(cells, groups):
                continue
            known = cells >= 0
            having = len(np.unique(groups[known]))
            # One value for each subject shows nothing, unless it stands where such things do.
            repeated = known.sum() >= max(1.5 * having, len(frame) / 5)
            leading = known[first_rows(groups, groups.max() + 1)[1:]].sum() == having >= 5
            if known.all() or (cells.max() > 0 and 2 * having > count and (repeated or leading)):
                constants |= {} if known.all() else {name: subject}
                settled |= {name} if having == count or name not in columns.numeric else set()
    return constants, settled


def _agree(cells: np.ndarray, groups: np.ndarray) -> bool:
    return is_determined(cells[cells >= 0], groups[cells >= 0], groups.max() + 1)


def _matched(schema: Schema, frame: pd.DataFrame, fitted: Fitted, find_modes: bool) -> Schema:
    """The fitted schema, on the columns that this table has. New columns of numbers are values."""
    names = frame.columns.tolist()
    last = fitted.axes[-1]
    if find_modes:
        spelled = [axis.name for axis in fitted.axes if axis.columns and not axis.of_columns]
        schema = replace(schema, modes=[_mode_columns([name], frame)[0] for name in spelled])
    values = schema.values
    if not values and not last.of_columns:
        values = [require_column(schema.value, names)]
    elif not values:
        own = set(names)
        labels = last.labels if last.kind == "text" else ()
        known = {name if name in own else find_column(name, names) for name in labels}
        taken = {*known, *schema.labels, *(schema.others or ())}
        rest = [name for name in names if name not in taken]
        if rest and (schema.others is not None or last.kind != "text"):
            known.update(Columns(frame[rest], schema.missing or ()).numbers)
        if not (values := [name for name in names if name in known]):
            raise ValueError(f"the table has none of the fitted columns {listing(last.labels)}")
    return replace(
        schema,
        values=values,
        categories={name: x for name, x in schema.categories.items() if name in values},
        derived={name: x for name, x in schema.derived.items() if name in names},
        constants={name: x for name, x in schema.constants.items() if {name, x} <= {*names}},
    )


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
    columns = frame.columns.tolist()
    groups = [
        tuple(require_column(part, columns) for part in str(name).split("+"))
        if not find_column(name, columns)
        else (require_column(name, columns),)
        for name in _split_names(modes, columns)
    ]
    if len(groups) < 2 or any(len(group) > 1 for group in groups) or len({*groups}) < len(groups):
        return groups
    return parts.group_columns([group[0] for group in groups], frame)
