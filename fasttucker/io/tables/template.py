"""What a model keeps of a table to build later rows of it, and those rows."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io import gaps
from fasttucker.io.form import Form, packed, unpacked
from fasttucker.io.labels.axes import Axis, Labels
from fasttucker.io.tables import added_rows
from fasttucker.io.tables.table import Table
from fasttucker.io.text.cells import first_rows, is_text
from fasttucker.io.text.dates import spell_dates

# Enough rows to show how dates are padded, and whether the hours end at 24.
_EXAMPLES = 200
_TEXT = "text"


def plain_name(name: Any) -> Any:
    """A column's name as JSON holds it."""
    if isinstance(name, tuple):
        return [plain_name(part) for part in name]
    name = name.item() if isinstance(name, np.generic) and name.dtype.kind != "M" else name
    return name if name is None or isinstance(name, str | int | float) else str(name)


def own_names(form: Form) -> dict[str, Any]:
    """The columns' names as they came, by their text."""
    return {text: tuple(x) if isinstance(x, list) else x for text, x in form.details["header"]}


def with_template(table: Table, container: str) -> Form:
    """The table's form, with a row for each series and some that show how times are spelled."""
    data, (count, width) = table.data, table.codes.shape
    form = replace(data.form, container=container)
    if not data.time_modes or (table.fitted and width == 1):
        return form
    mode, frame = data.time_modes[0], table.frame
    keys = [m for m in range(width) if m != mode]
    groups, total = gaps.number_groups(table.codes, data.shape, keys)
    spread = np.linspace(0, count - 1, min(count, _EXAMPLES)).astype(np.int64)
    last = table.codes[:, min(mode, width - 1)].argmax()
    examples = np.r_[spread, max(count - _EXAMPLES // 4, 0) : count, last]
    rows = table.rows[np.r_[first_rows(groups, total), examples]]
    offsets = added_rows.time_offsets(table)
    kept = {name for axis in data.axes[:width] for name in axis.columns} | set(offsets)
    if (axis := data.axes[mode]).calendar and not isinstance(frame[axis.name].iloc[0], str):
        kept.remove(axis.name)  # Arrow cannot hold cftime's objects, and they need no example.
    for name in form.others or ():
        if total < count or mode == width or table.fitted:
            cells = added_rows.cell_codes(frame[name].iloc[table.rows])
            kept |= {name} if gaps.is_determined(cells, groups, total) else set()
    columns = {
        name: added_rows.taken(frame[name], rows if name in kept else np.full(len(rows), -1))
        for name in frame.columns
        if name not in table.value_columns or name in form.categories
    }
    names = dict(zip(frame.columns, map(plain_name, table.header), strict=True))
    details = {
        "series": total,
        "keys": [name for m in keys for name in data.axes[m].columns],
        "by_series": bool(2 * np.count_nonzero(np.diff(groups)) < count),
        "header": list(names.items()),
        "types": {name: _type_name(frame[name]) for name in table.value_columns},
        "offsets": offsets,
        "dated_columns": isinstance(table.header[-1], pd.Timestamp),
        "separator": table.dialect and table.dialect.separator,
    }
    return replace(form, details=form.details | details, template=packed(pd.DataFrame(columns)))


def blank_rows(form: Form, axes: Sequence[Axis], mode: int, labels: Labels) -> pd.DataFrame:
    """The table for the times `labels`, with its values empty and its columns' own names."""
    assert form.template is not None
    details, axis, template = form.details, axes[mode], unpacked(form.template)
    count, header, types = details["series"], own_names(form), dict(details["types"])
    repeats = 1 if axis.of_columns else len(labels)
    gaps.check_size(count * len(labels) * (1 if axis.of_columns else len(types)))
    series, steps = np.divmod(np.arange(count * repeats), repeats)
    if not details["by_series"]:
        steps, series = np.divmod(np.arange(count * repeats), count)
    columns = {name: added_rows.taken(column, series) for name, column in template.items()}
    examples, usual = template[count:], list(types.values())[-1]
    like = examples.iloc[[-1] * len(labels)] if len(examples) else examples
    if axis.of_columns:
        names = _time_names(axis, labels, [header.pop(name) for name in types], details)
        header |= {str(name): name for name in names}
        types = dict.fromkeys(map(str, names), usual)
    elif axis.columns:
        spelled = axis.spell(labels, like, examples)
        spelled |= added_rows.offset_cells(axis, labels, like, examples, details["offsets"])
        for name, cells in spelled.items():
            columns[name] = added_rows.taken(added_rows.extended(template[name][:0], cells), steps)
    if axes[-1].of_columns and not axis.of_columns:
        for name in axes[-1].labels.difference(list(header), sort=False):
            header[name], types[name] = name, "float64" if usual != _TEXT else usual
    for name in (name for name in types if name not in form.categories):
        columns[name] = _empty_column(types[name], len(series))
    frame = pd.DataFrame({name: columns[name] for name in header})
    if not axis.columns:
        frame.index = labels
    return frame.set_axis(pd.Index(list(header.values()), tupleize_cols=False), axis=1)


def _type_name(column: pd.Series) -> str:
    if is_text(column):
        return _TEXT if pd.api.types.infer_dtype(column) == "string" else "float64"
    return str(column.dtype)


def _empty_column(kind: str, count: int) -> pd.Series:
    dtype: Any = pd.ArrowDtype(pa.string()) if kind == _TEXT else kind
    return added_rows.taken(pd.Series([], dtype=dtype), np.full(count, -1))


def _time_names(axis: Axis, labels: Labels, names: list[Any], details: dict[str, Any]) -> list[Any]:
    """Column names for new times, like those of the old ones."""
    if details["dated_columns"] or not isinstance(names[-1], str):
        return labels.tolist()
    if isinstance(labels, pd.DatetimeIndex):
        like = pd.Series([names[-1]] * len(labels))
        return list(spell_dates(labels, like, pd.Series(names), axis.day_first))
    if axis.kind == "number":
        return [re.sub(r"\d+(\.\d+)?", str(label), names[-1].strip()) for label in labels]
    return [str(label) for label in labels]
