"""A table with its gaps filled: the same rows, columns and spelling, and the missing steps."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype

from fasttucker.io import gaps
from fasttucker.io.form import Form
from fasttucker.io.notes import Assumption
from fasttucker.io.options import Extent
from fasttucker.io.source import Fill, round_into
from fasttucker.io.tables import added_rows, categories, empty_series
from fasttucker.io.tables.table import Table
from fasttucker.io.tables.template import with_template
from fasttucker.io.text.cells import as_text, first_rows, fresh_name, is_text, text_column
from fasttucker.io.text.numbers import decimal_places, spell_numbers
from fasttucker.io.write import PARQUET, TABLES, TEXT, check_format, format_of, write_table

_EMPTY_COLUMN_PLACES = 2


class TableSource(Table):
    """A table file. `metadata` is a Parquet file's or a workbook's, to be written back."""

    metadata: Any = None

    def gaps(self, extent: Extent) -> np.ndarray:
        data, count = self.data, len(self.codes)
        added = added_rows.missing_rows(self, extent)
        gaps.check_size(len(added) * len(self.value_columns))
        unknown = np.ones((len(added), len(self.value_columns)), bool)
        unknown = np.concatenate([np.isnan(self.values), unknown])
        if extent.add_rows != "all":
            left = empty_series.left_empty(self, added) & unknown
            unknown &= ~left
            if skipped := np.count_nonzero(left[:count]):
                note = f"left {skipped:,} cells empty in series that have no value"
                data.notes.append(Assumption(f"{note}; `add_rows='all'` fills them"))
        rows, columns = np.nonzero(unknown)
        cells = np.concatenate([self.codes, added])[rows]
        if self.is_wide:
            cells = np.column_stack([cells, self.column_rows[columns]])
        return gaps.within_max_gap(data, cells, extent.max_gap)

    def filled(self, fill: Fill) -> Any:
        return self._filled(fill, ".csv" if self.dialect else "")

    def form(self) -> Form:
        form = with_template(self, "file")
        details: dict[str, Any] = empty_series.series_names(self)
        if texts := [name for name in self.value_columns if self._holds_text(name)]:
            details["places"] = {self._key(name): self._places(name) for name in texts}
            details["decimal"] = self.decimal
        return replace(form, details=form.details | details)

    def check_output(self, path: Path, interval: bool) -> None:
        check_format(path, TABLES, "a table")

    def write(self, path: Path, fill: Fill) -> None:
        write_table(
            self._filled(fill, format_of(path) or ".csv"), path, self.dialect, self.metadata
        )

    def _filled(self, fill: Fill, target: str) -> pd.DataFrame:
        """`target` is the suffix of the file that the result is for, if there is one."""
        count, width = self.codes.shape
        both = np.concatenate([self.codes, fill.indices[:, :width]])
        groups, total = gaps.number_groups(both, self.data.shape, range(width))
        new = np.arange(groups[:count].max() + 1, total)
        added = both[first_rows(groups, total)[new]]
        # Each output row's group; the rows that were left out get a spare one with no fill.
        row_groups = np.concatenate([np.full(len(self.frame), total), new])
        row_groups[self.rows] = groups[:count]
        known = np.full((len(row_groups), len(self.value_columns)), np.nan)
        known[self.rows] = self.values

        def spread(numbers: np.ndarray) -> np.ndarray:
            by_group = np.full((total + 1, self.data.shape[-1] if self.is_wide else 1), np.nan)
            by_group[groups[count:], fill.indices[:, -1] if self.is_wide else 0] = numbers
            by_row = by_group[row_groups[:, None], self.column_rows if self.is_wide else 0]
            return np.where(np.isnan(known), by_row, np.nan)

        numbers = np.stack([known, *map(spread, (fill.values, *(fill.interval or ())))])
        columns = added_rows.other_columns(self, added)
        extra: dict[str, pd.Series] = {}
        for k, name in enumerate(self.value_columns):
            columns[name], *ends = self._value_columns(name, numbers[:, :, k], target)
            if fill.marks:
                extra[f"{name}_filled"] = pd.Series(~np.isnan(numbers[1, :, k]))
            extra.update(zip((f"{name}_low", f"{name}_high"), ends, strict=False))
        ordered = [*(columns[name] for name in self.frame.columns), *extra.values()]
        frame = pd.DataFrame(dict(enumerate(ordered)))
        names = [fresh_name(name, self.frame.columns) for name in extra]
        frame.columns = self.header.append(pd.Index(names)) if names else self.header
        if len(added):
            frame = frame.take(added_rows.row_order(self, added)).reset_index(drop=True)
        return frame

    def _value_columns(self, name: str, numbers: np.ndarray, target: str) -> list[pd.Series]:
        """The filled column and any interval's ends, from rows of known, new, low and high."""
        column, (known, *new) = self.frame[name], numbers
        is_new = ~np.isnan(new[0])
        if names := self.data.form.categories.get(name):
            return [_merged(column, categories.decode(new[0][is_new], names, column), is_new)]
        if column.dtype.kind == "m":
            times = [pd.Series(pd.to_timedelta(part, "s")).dt.round("us") for part in new]
            return [_merged(column, times[0][is_new], is_new), *times[1:]]
        text = self._holds_text(name)
        spelled = text and (self.dialect is None or target in TEXT)
        whole = column.dtype.kind in "iub" or (
            column.dtype == object
            and infer_dtype(column) in ("integer", "mixed-integer")
            and decimal_places(known) == 0
        )
        places = self._places(name) if text else 0 if whole else None
        if places == 0 or (spelled and places):
            pairs = zip((np.rint, np.floor, np.ceil), new, strict=False)
            new = [rounding(part * 10.0**places) / 10.0**places for rounding, part in pairs]
        cells = [spell_numbers(x, places, self.decimal) if spelled else pd.Series(x) for x in new]
        if spelled and column.dtype == cells[0].dtype:
            old = [*as_text(column).chunks, pa.nulls(len(is_new) - len(column), pa.string())]
            both = pc.if_else(is_new, as_text(cells[0]), pa.chunked_array(old))
            return [text_column(both), *cells[1:]]
        if is_text(column) and not spelled:
            column = self._as_numbers(column, known, keep_text=target not in PARQUET)
        estimates = cells[0][is_new]
        if not is_text(column):
            plain: Any = getattr(column.dtype, "numpy_dtype", column.dtype)
            estimates = pd.Series(round_into(estimates.to_numpy(), np.dtype(plain)))
        return [_merged(column, estimates, is_new), *cells[1:]]

    def _as_numbers(self, column: pd.Series, known: np.ndarray, keep_text: bool) -> pd.Series:
        aside = np.delete(np.arange(len(column)), self.rows)
        numbers = pd.Series(known[: len(column)])
        if keep_text and column.iloc[aside].notna().any():
            numbers = numbers.astype(object)
            numbers.iloc[aside] = column.iloc[aside].to_numpy(object)
        return numbers

    def _holds_text(self, name: str) -> bool:
        if name in self.data.form.categories or not is_text(column := self.frame[name]):
            return False
        return infer_dtype(column) == "string" and (column.dtype != object or column.count() > 0)

    def _key(self, name: str) -> str:
        """Columns that are times hold one quantity, and share their decimal places."""
        return "" if self.is_wide and self.data.axes[-1].time else name

    def _places(self, name: str) -> int | None:
        """Those of the column's own values, and of the fitted ones if it had any."""
        own = self.values[:, self._column_numbers[name]]
        before = self.fitted.details.get("places", {}) if self.fitted else {}
        seen = [before[self._key(name)]] if self._key(name) in before else []
        if not np.isnan(own).all():
            seen.append(decimal_places(own) if self._key(name) else self._table_places)
        elif not seen:
            seen = [_EMPTY_COLUMN_PLACES if self._table_places == 0 else self._table_places]
        return None if None in seen else max(seen)

    @cached_property
    def _table_places(self) -> int | None:
        return decimal_places(self.values.ravel("K"))

    @cached_property
    def _column_numbers(self) -> dict[str, int]:
        return {name: k for k, name in enumerate(self.value_columns)}


def _merged(column: pd.Series, new: pd.Series, is_new: np.ndarray) -> pd.Series:
    """The column, grown to the length of `is_new`, with the `new` cells where that says."""
    rows = np.where(np.arange(len(is_new)) < len(column), np.arange(len(is_new)), -1)
    rows[is_new] = len(column) + np.arange(len(new))
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.add_categories(pd.Index(new.unique()).difference(column.cat.categories))
        return added_rows.taken(pd.concat([column, new.astype(column.dtype)]), rows)
    if column.dtype.kind == "f" and new.dtype == object:
        column = column.astype(object)  # An empty column has no type to keep.
    return added_rows.taken(added_rows.extended(column, new), rows)
