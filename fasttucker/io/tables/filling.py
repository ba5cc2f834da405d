"""A table with its gaps filled: the same rows, columns and spelling, and the missing steps."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_string_dtype

from fasttucker.io import gaps
from fasttucker.io.form import Form
from fasttucker.io.options import Extent, ReadOptions
from fasttucker.io.source import Fill, round_into
from fasttucker.io.tables import added_rows
from fasttucker.io.tables.table import Table
from fasttucker.io.text.cells import (
    as_text,
    first_rows,
    fresh_name,
    index_as_columns,
    is_text,
    text_column,
)
from fasttucker.io.text.numbers import decimal_places, spell_numbers
from fasttucker.io.write import PARQUET, TEXT, check_format, format_of, write_table


class TableSource(Table):
    """A table file. `metadata` is a Parquet file's, to be written back."""

    metadata: Any = None

    def gaps(self, extent: Extent) -> np.ndarray:
        data, (count, width) = self.data, self.codes.shape
        added = added_rows.missing_rows(self, extent)
        gaps.check_size(len(added) * len(self.value_columns))
        unknown = np.ones((len(added), len(self.value_columns)), bool)
        rows, columns = np.nonzero(np.concatenate([np.isnan(self.values), unknown]))
        cells = np.concatenate([self.codes, added])[rows]
        if data.order > width:
            cells = np.column_stack([cells, self.column_rows[columns]])
        wanted = np.ones(len(cells), bool)
        if extent.add_rows != "all":
            series = [mode for mode in range(data.order) if mode not in data.time_modes]
            wanted = gaps.in_measured_series(data, cells, series if data.time_modes else [-1])
            # A row that is there just for its one value asks for that value.
            wanted |= (rows < count) & (data.order == width)
            if skipped := np.count_nonzero(~wanted & (rows < count)):
                data.notes.append(f"left {skipped:,} cells empty in series that have no value")
        return gaps.within_max_gap(data, cells[wanted], extent.max_gap)

    def filled(self, fill: Fill) -> pd.DataFrame:
        return self._filled(fill, numbers_as_text=self.dialect is not None)

    def form(self) -> Form:
        return self.data.form

    def check_output(self, path: Path, interval: bool) -> None:
        check_format(path, TEXT + PARQUET, "a table")

    def write(self, path: Path, fill: Fill) -> None:
        spelled = self.dialect is not None and format_of(path) not in PARQUET
        write_table(self._filled(fill, spelled), path, self.dialect, self.metadata)

    def _filled(self, fill: Fill, numbers_as_text: bool) -> pd.DataFrame:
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
            by_group = np.full((total + 1, self.data.shape[-1] if self._is_wide else 1), np.nan)
            by_group[groups[count:], fill.indices[:, -1] if self._is_wide else 0] = numbers
            by_row = by_group[row_groups[:, None], self.column_rows if self._is_wide else 0]
            return np.where(np.isnan(known), by_row, np.nan)

        numbers = np.stack([known, *map(spread, (fill.values, *(fill.interval or ())))])
        columns = added_rows.other_columns(self, added)
        extra: dict[str, pd.Series] = {}
        for k, name in enumerate(self.value_columns):
            columns[name], *ends = self._value_columns(name, numbers[:, :, k], numbers_as_text)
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

    def _value_columns(self, name: str, numbers: np.ndarray, spelled: bool) -> list[pd.Series]:
        """The filled column and any interval's ends, from rows of known, new, low and high."""
        column, (known, *new) = self.frame[name], numbers
        spelled = spelled or (self.dialect is None and is_string_dtype(column.dropna()))
        places = decimal_places(known)
        if places == 0 or (spelled and places):
            pairs = zip((np.rint, np.floor, np.ceil), new, strict=False)
            new = [rounding(part * 10.0**places) / 10.0**places for rounding, part in pairs]
        cells = [spell_numbers(x, places, self.decimal) if spelled else pd.Series(x) for x in new]
        if is_text(column) and not spelled:
            column = pd.Series(known[: len(column)])
        return [_merged(column, cells[0], ~np.isnan(new[0])), *cells[1:]]

    @property
    def _is_wide(self) -> bool:
        return self.data.order > self.codes.shape[1]


class FrameSource(TableSource):
    """A pandas frame, whose index may hold labels."""

    def __init__(self, frame: pd.DataFrame, layout: ReadOptions) -> None:
        self._original = frame
        flat, self._levels = index_as_columns(frame)
        super().__init__(flat, layout)

    def filled(self, fill: Fill) -> pd.DataFrame:
        frame = super().filled(fill)
        labels, frame = frame.iloc[:, : self._levels], frame.iloc[:, self._levels :]
        if frame.shape[1] == len(self._original.columns):
            frame.columns = self._original.columns
        if len(frame) == len(self._original.index):
            frame.index = self._original.index
        elif self._levels:
            index = pd.MultiIndex.from_frame(labels, names=self._original.index.names)
            frame.index = index if self._levels > 1 else index.get_level_values(0)
        return frame


def _merged(column: pd.Series, estimates: pd.Series, is_new: np.ndarray) -> pd.Series:
    """The column, grown to the length of `estimates`, with those where `is_new`."""
    if column.dtype == estimates.dtype and is_text(column):
        old = [*as_text(column).chunks, pa.nulls(len(is_new) - len(column), pa.string())]
        return text_column(pc.if_else(is_new, as_text(estimates), pa.chunked_array(old)))
    new = estimates[is_new]
    if not is_text(column):
        plain: Any = getattr(column.dtype, "numpy_dtype", column.dtype)
        new = pd.Series(round_into(new.to_numpy(), np.dtype(plain)))
    rows = np.where(np.arange(len(is_new)) < len(column), np.arange(len(is_new)), -1)
    rows[is_new] = len(column) + np.arange(len(new))
    return added_rows.taken(added_rows.extended(column, new), rows)
