"""A table with its gaps filled: the same rows, columns and spelling, and the missing steps."""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from fasttucker.data.groups import first_rows, is_determined, number_groups
from fasttucker.io.schema import Schema, TableTemplate, packed, plain_name
from fasttucker.io.source import Fill, round_into
from fasttucker.io.tables.apply import Table
from fasttucker.io.tables.rows import other_columns, row_order
from fasttucker.io.text import (
    ANY_NUMBER,
    cell_codes,
    decimal_places,
    decode,
    fresh_name,
    is_text,
    matches,
    spell_numbers,
    taken,
    tidy,
)

_EMPTY_COLUMN_PLACES = 2
# Enough rows to show how dates are padded, and whether the hours end at 24.
_EXAMPLES = 200


def render(table: Table, fill: Fill, header: pd.Index, as_numbers: Any = False) -> pd.DataFrame:
    """Under the names `header`, and then those of marks and intervals. A new row's index is -1.

    With `as_numbers`, text that spells a number becomes that number.
    """
    data = table.data
    frame = table.frame
    names = data.schema.values
    count = len(table.codes)
    places = column_places(table)
    columns = 0 if table.column_rows is None else first_rows(table.column_rows)[fill.indices[:, -1]]
    values = fill.rounded(data, np.array([places.get(name) == 0 for name in names])[columns])
    both = np.r_[table.codes, fill.indices[:, : table.width]]
    groups, total = number_groups(both)
    new = np.arange(groups[:count].max() + 1, total)
    added = both[first_rows(groups)[new]]
    # Each output row's group; the rows that were left out get a spare one with no fill.
    row_groups = np.r_[np.full(len(frame), total), new]
    row_groups[table.rows] = groups[:count]
    known = np.full((len(row_groups), len(names)), np.nan)
    known[table.rows] = table.values
    numbers = np.full((1 + len(fill.ends), total + 1, len(names)), np.nan)
    numbers[:, groups[count:], columns] = values, *fill.ends.values()
    numbers = np.where(np.isnan(known), numbers[:, row_groups], np.nan)
    cells = other_columns(table, added)
    extra = {}
    for name, old, (fills, *ends) in zip(names, known.T, numbers.transpose(2, 0, 1), strict=True):
        column = frame[name]
        if as_numbers and name in places:
            # A cell that says more than a number, as <0.25 or a unit does, stays as it is.
            text = tidy(column)
            read = pd.Series(old[: len(frame)], name=name)
            kept = (
                ~matches(text, ANY_NUMBER) & read.notna()
                | matches(text, r".*\d.*|\pL{4,}") & read.isna()
            )
            column = read.astype(object).mask(kept, column.to_numpy()) if kept.any() else read
        is_new = ~np.isnan(fills)
        own, *ends = _spelled(data.schema, column, [fills[is_new], *ends], places.get(name))
        rows = np.r_[: len(frame), np.full(len(added), -1)]
        rows[is_new] = len(frame) + np.arange(len(own))
        cells[name] = taken(column, rows, own)
        if _spelling(column) != "string" and name not in data.schema.categories:
            cells[name] = cells[name].infer_objects()
        if fill.marks:
            extra[f"{name}_filled"] = is_new
        extra.update(zip((f"{name}_low", f"{name}_high"), ends, strict=False))
    for name, rows in table.carried if fill.marks else ():
        extra.setdefault(f"{name}_filled", np.zeros(len(known), bool))[rows] = True
    extra = {fresh_name(name, frame): x for name, x in extra.items()}
    result = pd.DataFrame({name: cells[name] for name in frame.columns} | extra)
    result.index = np.r_[frame.index, np.full(len(added), -1)]
    result.columns = header.append(pd.Index(extra)) if extra else header
    return result.take(row_order(table, added)) if len(added) else result


def column_places(table: Table) -> dict[str, int | None]:
    """The decimal places of fills, for the columns of whole numbers, decimals or text.

    They are those of the column's own values, and of the fitted ones if it had any.
    """
    schema = table.data.schema
    found: dict[str, Any] = {}
    overall = decimal_places(table.values.ravel("K"))
    # Columns that are times hold one quantity.
    shared = table.column_rows is not None and table.data.axes[-1].time
    for name, own in zip(schema.values, table.values.T, strict=True):
        column = table.frame[name]
        kind = _spelling(column)
        if name in schema.categories:
            continue
        if column.dtype.kind in "iub" or (kind.endswith("integer") and decimal_places(own) == 0):
            found[name] = 0
        elif kind in ("string", "decimal"):
            seen: Any = [schema.places[key] for key in (name, "") if key in schema.places]
            if np.isfinite(own).any():
                seen.append(overall if shared else decimal_places(own))
            seen = seen or [_EMPTY_COLUMN_PLACES if overall == 0 else overall]
            found[name] = None if None in seen else max(seen)
    return found


def template_of(table: Table, file: Any) -> TableTemplate:
    """What a model keeps to build later rows: one of each series, and some that show the times."""
    data = table.data
    schema = data.schema
    frame = table.frame
    count, width = table.codes.shape
    mode = data.time_modes[0]
    keys = [m for m in range(width) if m != mode]
    groups, total = number_groups(table.codes, keys)
    last = table.codes[:, min(mode, width - 1)].argmax()
    spread = np.r_[: count : count // _EXAMPLES + 1, max(count - _EXAMPLES // 4, 0) : count]
    rows = table.rows[np.r_[first_rows(groups), spread, last]]
    kept = {*schema.labels, *schema.derived}
    if (axis := data.axes[mode]).calendar and _spelling(frame[axis.name]) != "string":
        kept.remove(axis.name)  # Arrow cannot hold cftime's objects, and they need no example.
    # With one row a series, anything is "determined", unless a fitted table showed it.
    for name in schema.others or () if total < count or mode == width or schema.table else ():
        if is_determined(cell_codes(frame[name].iloc[table.rows]), groups):
            kept.add(name)
    numeric = {*schema.values} - {*schema.categories}
    columns = {
        name: taken(frame[name], np.where(name in kept, rows, -1))
        for name in frame
        if name not in numeric
    }
    header = file.flat.columns
    return TableTemplate(
        rows=packed(pd.DataFrame(columns)),
        series=total,
        keys=[name for m in keys for name in data.axes[m].columns],
        by_series=bool(2 * np.count_nonzero(np.diff(groups)) < count),
        header=list(zip(frame, map(plain_name, header), strict=True)),
        types={name: _type_name(frame[name]) for name in schema.values},
        dated_columns=isinstance(header[-1], pd.Timestamp),
        separator=getattr(file.dialect, "separator", None),
        index=plain_name(file.frame.index.names[: len(header) - file.frame.shape[1]]),
        columns=plain_name(file.frame.columns.names),
    )


def _type_name(column: pd.Series) -> str:
    if is_text(column):
        return "text" if _spelling(column) == "string" else "float64"
    return str(column.dtype)


def _spelling(column: pd.Series) -> str:
    """The type of the cells of a column of text or other objects, if it has any."""
    has_cells = is_text(column) and (column.dtype != object or column.count())
    return infer_dtype(column) if has_cells else ""


def _spelled(schema: Schema, column: Any, numbers: Any, places: int | None) -> Any:
    """The column's new cells, in its own type, and then those of any interval's ends."""
    if names := schema.categories.get(column.name):
        return [decode(numbers[0], names, column)]
    if column.dtype.kind == "m":
        return [pd.to_timedelta(part, "s").round("us") for part in numbers]
    kind = _spelling(column)
    if places == 0 or (places and kind in ("string", "decimal")):
        pairs = zip((np.rint, np.floor, np.ceil), numbers, strict=False)
        numbers = [rounding(part * 10**places) / 10**places for rounding, part in pairs]
    if kind == "string":
        return [spell_numbers(part, places, schema.decimal or ".") for part in numbers]
    if kind == "decimal":
        numbers[0] = list(map(Decimal, spell_numbers(numbers[0], places)))
    elif not is_text(column):
        numbers[0] = round_into(numbers[0], column.iloc[:0].to_numpy().dtype)
    return numbers
