"""A table with its gaps filled: the same rows, columns and spelling, and the missing steps."""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from fasttucker.data.groups import first_rows, number_groups
from fasttucker.io.fills import Fill, round_into
from fasttucker.io.schema import Schema
from fasttucker.io.tables.apply import Table
from fasttucker.io.tables.rows import other_columns, row_order
from fasttucker.io.text import categories
from fasttucker.io.text.cells import as_text, extended, fresh_name, is_text, matches, taken, tidy
from fasttucker.io.text.numbers import ANY_NUMBER, decimal_places, spell_numbers

_EMPTY_COLUMN_PLACES = 2


def render(table: Table, fill: Fill, as_numbers: bool = False) -> pd.DataFrame:
    """Indexed by each row's position in the table, or -1. Marks and intervals come last.

    With `as_numbers`, text that spells a number becomes that number.
    """
    data = table.data
    names = data.schema.values
    count, width = table.codes.shape
    places = column_places(table)
    columns: Any = np.zeros(len(fill.values), int)
    if table.column_rows is not None:
        columns = first_rows(table.column_rows, data.shape[-1])[fill.indices[:, -1]]
    fill = fill.rounded(data, np.array([places.get(name) == 0 for name in names])[columns])
    both = np.concatenate([table.codes, fill.indices[:, :width]])
    groups, total = number_groups(both, data.shape, range(width))
    new = np.arange(groups[:count].max() + 1, total)
    added = both[first_rows(groups, total)[new]]
    # Each output row's group; the rows that were left out get a spare one with no fill.
    row_groups = np.r_[np.full(len(table.frame), total), new]
    row_groups[table.rows] = groups[:count]
    known = np.full((len(row_groups), len(names)), np.nan)
    known[table.rows] = table.values

    def spread(numbers: np.ndarray) -> np.ndarray:
        by_group = np.full((total + 1, len(names)), np.nan)
        by_group[groups[count:], columns] = numbers
        return np.where(np.isnan(known), by_group[row_groups], np.nan)

    numbers = np.stack([spread(x) for x in (fill.values, *fill.ends.values())])
    positions = np.r_[: len(table.frame), np.full(len(added), -1)]
    cells = other_columns(table, added)
    extra: dict[str, Any] = {}
    for place, name in enumerate(names):
        column = table.frame[name]
        if as_numbers and name in places:
            column = _numbers(column, known[: len(column), place])
        is_new = ~np.isnan(numbers[0, :, place])
        own, *ends = _spelled(
            data.schema,
            column,
            [numbers[0, is_new, place], *numbers[1:, :, place]],
            places.get(name),
        )
        rows = positions.copy()
        rows[is_new] = len(column) + np.arange(len(own))
        cells[name] = taken(extended(column, own), rows)
        if (
            column.dtype == object
            and _spelling(column) != "string"
            and name not in data.schema.categories
        ):
            cells[name] = cells[name].infer_objects()
        if fill.marks:
            extra[f"{name}_filled"] = is_new
        extra.update(zip((f"{name}_low", f"{name}_high"), ends, strict=False))
    for name, rows in table.carried.items() if fill.marks else ():
        extra.setdefault(f"{name}_filled", np.zeros(len(known), bool))[rows] = True
    extra = {fresh_name(name, table.frame.columns): x for name, x in extra.items()}
    frame = pd.DataFrame({name: cells[name] for name in table.frame.columns} | extra).set_axis(
        positions
    )
    return frame.take(row_order(table, added)) if len(added) else frame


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
        if name in schema.categories:
            continue
        if column.dtype.kind in "iub" or (
            _spelling(column).endswith("integer") and decimal_places(own) == 0
        ):
            found[name] = 0
        elif _spelling(column) in ("string", "decimal"):
            seen: Any = [schema.places[key] for key in (name, "") if key in schema.places]
            if not np.isnan(own).all():
                seen.append(overall if shared else decimal_places(own))
            seen = seen or [_EMPTY_COLUMN_PLACES if overall == 0 else overall]
            found[name] = None if None in seen else max(seen)
    return found


def _spelling(column: pd.Series) -> str:
    """The type of the cells of a column of text or other objects, if it has any."""
    has_cells = is_text(column) and (column.dtype != object or column.count())
    return infer_dtype(column) if has_cells else ""


def _spelled(
    schema: Schema, column: pd.Series, numbers: Any, places: int | None
) -> list[pd.Series]:
    """The column's new cells, in its own type, and then those of any interval's ends."""
    if names := schema.categories.get(str(column.name)):
        return [categories.decode(numbers[0], names, column)]
    if column.dtype.kind == "m":
        return [pd.Series(pd.to_timedelta(part, "s")).dt.round("us") for part in numbers]
    kind = _spelling(column)
    if places == 0 or (places and kind in ("string", "decimal")):
        pairs = zip((np.rint, np.floor, np.ceil), numbers, strict=False)
        numbers = [rounding(part * 10.0**places) / 10.0**places for rounding, part in pairs]
    if kind == "string":
        return [spell_numbers(part, places, schema.decimal or ".") for part in numbers]
    if kind == "decimal":
        numbers[0] = np.array([Decimal(cell) for cell in spell_numbers(numbers[0], places)])
    elif not is_text(column):
        dtype = getattr(column.dtype, "numpy_dtype", getattr(column.dtype, "subtype", column.dtype))
        numbers[0] = round_into(numbers[0], np.dtype(dtype))  # type: ignore[arg-type]
    return [pd.Series(part) for part in numbers]


def _numbers(column: pd.Series, known: np.ndarray) -> pd.Series:
    """A cell that says more than a number, as <0.25 or a unit does, stays as it is."""
    text = tidy(as_text(column).combine_chunks())
    kept = np.where(np.isnan(known), matches(text, r".*\d.*|\pL{4,}"), ~matches(text, ANY_NUMBER))
    numbers = pd.Series(known, name=column.name)
    return numbers.astype(object).mask(kept, column.to_numpy(object)) if kept.any() else numbers
