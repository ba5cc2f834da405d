"""What a model keeps of a table to build later rows of it, and those rows."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows, is_determined, number_groups
from fasttucker.io.gaps import check_size
from fasttucker.io.labels.axes import Axis, Labels
from fasttucker.io.schema import Schema, TableTemplate, packed, unpacked
from fasttucker.io.tables.apply import Table
from fasttucker.io.tables.rows import time_cells
from fasttucker.io.text.cells import TEXT, cell_codes, extended, is_text, taken
from fasttucker.io.time.formats import spell_dates

# Enough rows to show how dates are padded, and whether the hours end at 24.
_EXAMPLES = 200
_TEXT = "text"


def plain_name(name: Any) -> Any:
    """A column's name as JSON holds it."""
    if isinstance(name, tuple):
        return [plain_name(part) for part in name]
    name = name.item() if isinstance(name, np.generic) and name.dtype.kind != "M" else name
    return name if name is None or isinstance(name, str | int | float) else str(name)


def own_names(template: TableTemplate) -> dict[str, Any]:
    """The columns' names as they came, by their text."""
    return {text: tuple(x) if isinstance(x, list) else x for text, x in template.header}


def template_of(table: Table, header: pd.Index, separator: str | None) -> TableTemplate:
    """A row for each series, and some that show how times are spelled."""
    data = table.data
    schema = data.schema
    frame = table.frame
    count, width = table.codes.shape
    mode = data.time_modes[0]
    keys = [m for m in range(width) if m != mode]
    groups, total = number_groups(table.codes, data.shape, keys)
    spread = np.linspace(0, count - 1, min(count, _EXAMPLES)).astype(np.int64)
    last = table.codes[:, min(mode, width - 1)].argmax()
    examples = np.r_[spread, max(count - _EXAMPLES // 4, 0) : count, last]
    rows = table.rows[np.r_[first_rows(groups, total), examples]]
    kept = {*schema.labels, *schema.derived}
    if (axis := data.axes[mode]).calendar and not isinstance(frame[axis.name].iloc[0], str):
        kept.remove(axis.name)  # Arrow cannot hold cftime's objects, and they need no example.
    # With one row a series, anything is "determined", unless a fitted table showed it.
    for name in schema.others or () if total < count or mode == width or schema.table else ():
        if is_determined(cell_codes(frame[name].iloc[table.rows]), groups, total):
            kept.add(name)
    numeric = {*schema.values} - {*schema.categories}
    columns = {
        name: taken(frame[name], rows if name in kept else np.full(len(rows), -1))
        for name in frame.columns
        if name not in numeric
    }
    return TableTemplate(
        rows=packed(pd.DataFrame(columns)),
        series=total,
        keys=[name for m in keys for name in data.axes[m].columns],
        by_series=bool(2 * np.count_nonzero(np.diff(groups)) < count),
        header=list(zip(frame.columns, map(plain_name, header), strict=True)),
        types={name: _type_name(frame[name]) for name in schema.values},
        dated_columns=isinstance(header[-1], pd.Timestamp),
        separator=separator,
    )


def blank_rows(schema: Schema, axes: Sequence[Axis], axis: Axis, labels: Labels) -> pd.DataFrame:
    """The table for the times `labels`, with its values empty and its columns' own names."""
    template = schema.table
    assert template
    kept = unpacked(template.rows)
    header = own_names(template)
    types = dict(template.types)
    repeats = 1 if axis.of_columns else len(labels)
    check_size(template.series * len(labels) * (1 if axis.of_columns else len(types)))
    order: Any = "C" if template.by_series else "F"
    series, steps = (x.ravel(order) for x in np.indices((template.series, repeats)))
    columns = {name: taken(column, series) for name, column in kept.items()}
    usual = list(types.values())[-1]
    if axis.of_columns:
        names = _time_names(axis, labels, [header.pop(name) for name in types], template)
        header |= {str(name): name for name in names}
        types = dict.fromkeys(map(str, names), usual)
    elif axis.columns:
        seen = kept[template.series :]
        derived = schema.derived if axis.kind == "date" else {}
        for name, cells in time_cells(
            axis, derived, labels, seen.iloc[[-1] * repeats], seen
        ).items():
            columns[name] = taken(extended(kept[name][:0], cells), steps)
    if axes[-1].of_columns and not axis.of_columns:
        for name in axes[-1].labels.difference(list(header), sort=False):
            header[name] = name
            types[name] = usual if usual == _TEXT else "float64"
    for name in (name for name in types if name not in schema.categories):
        dtype: Any = TEXT if types[name] == _TEXT else types[name]
        columns[name] = taken(pd.Series([], dtype=dtype), np.full(len(series), -1))
    frame = pd.DataFrame({name: columns[name] for name in header})
    if not axis.columns:
        frame.index = labels
    return frame.set_axis(pd.Index(list(header.values()), tupleize_cols=False), axis=1)


def _type_name(column: pd.Series) -> str:
    if is_text(column):
        return _TEXT if pd.api.types.infer_dtype(column) == "string" else "float64"
    return str(column.dtype)


def _time_names(axis: Axis, labels: Labels, names: list[Any], template: TableTemplate) -> list[Any]:
    """Column names for new times, like those of the old ones."""
    if template.dated_columns or not isinstance(names[-1], str):
        return labels.tolist()
    if axis.kind == "date":
        like = pd.Series([names[-1]] * len(labels))
        return list(spell_dates(labels, like, pd.Series(names), axis.day_first))
    if axis.kind == "number":
        return [re.sub(r"\d+(\.\d+)?", str(label), names[-1].strip()) for label in labels]
    return [str(label) for label in labels]
