"""Tables: those of files, and pandas frames, by way of which the other types are read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows
from fasttucker.io.formats.excel import check_sheet_size
from fasttucker.io.formats.tables import TableFile, write_table
from fasttucker.io.gaps import check_size
from fasttucker.io.infer.axes import sorted_axis
from fasttucker.io.labels.axes import Axis
from fasttucker.io.options import Extent, ReadOptions, as_list
from fasttucker.io.schema import Schema
from fasttucker.io.source import Fill, Source, round_into
from fasttucker.io.tables.apply import Table, observations, read_rows
from fasttucker.io.tables.render import column_places, render, template_of
from fasttucker.io.tables.rows import missing_rows
from fasttucker.io.text import with_text_names, without_markers
from fasttucker.io.write import PARQUET, TEXT, format_of


class TableSource(Source):
    """A long or wide table. If the file is `indexed`, its frame's index may hold labels."""

    kind = "a table"

    def __init__(self, file: TableFile, layout: ReadOptions) -> None:
        self._file = file
        self.fitted = bool(layout.fitted)
        self.table = self._read(layout)
        self.data = self.table.data
        self.names_series = self.table.column_rows is not None

    def schema(self) -> Schema:
        table = self.table
        places = column_places(table)
        if self.names_series and self.data.axes[-1].time and places:
            places = {"": places.popitem()[1]}
        schema = replace(super().schema(), places=places)
        if not self.data.time_modes or (self.fitted and table.width == 1):
            return schema
        return replace(schema, table=template_of(table, self._file))

    def check_output(
        self, path: Path, interval: bool, marks: bool = False, extent: Extent | None = None
    ) -> None:
        super().check_output(path, interval)
        if format_of(path) == ".xlsx":
            rows, columns = self.table.frame.shape
            rows += 1 + len(missing_rows(self.table, extent or Extent("none"), []))
            check_sheet_size(rows, columns + (marks + 2 * interval) * len(self.data.schema.values))

    def write(self, path: Path, fill: Fill) -> None:
        file = self._file
        if file.indexed and format_of(path) in PARQUET:
            frame = self._render(fill)
        else:
            as_numbers = file.dialect and format_of(path) not in TEXT
            frame = render(self.table, fill, file.flat.columns, as_numbers)
        write_table(frame, path, file)

    def _read(self, layout: ReadOptions) -> Table:
        return read_rows(self._file, layout)

    def _missing_cells(self, extent: Extent, notes: list[str]) -> np.ndarray:
        table = self.table
        added = missing_rows(table, extent, notes)
        check_size(len(added) * table.values.shape[1])
        unknown = np.isnan(table.values)
        if sheet := self._file.sheet:
            places = table.frame.columns.get_indexer(pd.Index(self.data.schema.values))
            unknown &= ~sheet.formulas[table.frame.index[table.rows] - 1][:, places]
        rows, columns = np.pad(unknown, ((0, len(added)), (0, 0)), constant_values=True).nonzero()
        cells = np.r_[table.codes, added][rows]
        return np.column_stack([cells, table.column_rows[columns]]) if self.names_series else cells

    def _render(self, fill: Fill) -> Any:
        original = self._file.frame
        header = self._file.flat.columns
        frame = render(self.table, fill, header).reset_index(drop=True)
        if not self._file.indexed:
            return frame
        if levels := len(header) - original.shape[1]:
            frame = frame.set_index(list(header[:levels])).rename_axis(original.index.names)
        if frame.shape[1] == original.shape[1]:
            frame.columns = original.columns
        if len(frame) == len(original):
            frame.index = original.index
        frame.attrs = original.attrs
        return frame


class FloatFrameSource(TableSource):
    """The commonest frame, of a row for each time and columns of floats, as one block.

    It gives what a `TableSource` would, without a look at each column.
    """

    @staticmethod
    def takes(frame: pd.DataFrame, layout: ReadOptions) -> bool:
        time, *names = _names(frame)
        schema = layout.schema
        return (
            isinstance(frame.index, pd.DatetimeIndex)
            and not (frame.empty or frame.index.hasnans or layout.categories)
            and {*as_list(layout.modes), *as_list(layout.time)} <= {time}
            and as_list(layout.value) in ([], names)
            and len({time, "", *names}) == len(names) + 2
            and {*schema.categories, *(schema.others or ())}.isdisjoint(names)
            and list(set(frame.dtypes.tolist())) in (["f8"], ["f4"])
            and not np.isinf(frame.values).any()
        )

    def _read(self, layout: ReadOptions) -> Table:
        frame = self._file.frame
        time, *names = _names(frame)
        schema = replace(
            layout.schema, container="pandas", modes=[(time,)], values=names, others=[], derived={}
        )
        axis = Axis(time, "date", None, (time,), True)
        moments = frame.index.as_unit("us")
        axis, rows = sorted_axis(axis, moments, layout.fitted_axis(time), len(frame))
        codes = rows.astype(np.int32)[:, None]
        values = without_markers(frame.values, layout.markers).astype(float)
        found = observations(schema, [axis], codes, values, layout)
        return Table(
            lambda: with_text_names(self._file.flat), np.arange(len(frame)), codes, values, *found
        )

    def _render(self, fill: Fill) -> Any:
        frame = self._file.frame
        rows = first_rows(self.table.codes[:, 0], self.data.shape[0])
        at = rows[fill.indices[:, 0]]
        if fill.marks or fill.interval or -1 in at or np.sum(rows >= 0) < len(frame):
            return super()._render(fill)
        values = frame.values.copy()
        values[at, fill.indices[:, 1]] = round_into(fill.values, values.dtype)
        result = pd.DataFrame(values, frame.index, frame.columns, copy=False)
        result.attrs = frame.attrs
        return result


def _names(frame: pd.DataFrame) -> list[str]:
    return [str(name).strip() for name in (frame.index.name or "index", *frame.columns.tolist())]
