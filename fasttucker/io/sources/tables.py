"""Tables: those of files, and pandas frames, by way of which the other types are read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import first_rows
from fasttucker.io.fills import Fill, round_into
from fasttucker.io.formats.excel import check_sheet_size
from fasttucker.io.formats.tables import TableFile, write_table
from fasttucker.io.gaps import check_size
from fasttucker.io.infer.axes import sorted_axis
from fasttucker.io.infer.margins import margin_rows
from fasttucker.io.infer.table import infer_schema
from fasttucker.io.labels.axes import Axis
from fasttucker.io.options import Extent, ReadOptions, as_list
from fasttucker.io.schema import Schema
from fasttucker.io.source import Source
from fasttucker.io.tables.apply import Table, apply_schema, observations
from fasttucker.io.tables.render import column_places, render
from fasttucker.io.tables.rows import missing_rows
from fasttucker.io.tables.template import plain_name, template_of
from fasttucker.io.text.cells import empty_rows, index_as_columns, is_numbered, with_text_names
from fasttucker.io.text.numbers import without_markers
from fasttucker.io.write import PARQUET, TABLES, TEXT, check_format, format_of


class TableSource(Source):
    """A long or wide table. If the file is `indexed`, its frame's index may hold labels."""

    def __init__(self, file: TableFile, layout: ReadOptions) -> None:
        self._file = file
        self.fitted = bool(layout.fitted)
        frame, self._levels = index_as_columns(file.frame) if file.indexed else (file.frame, 0)
        frame = with_text_names(frame)
        empty, margins = np.zeros((2, len(frame)), bool)
        empty[empty_rows(frame)] = True
        margins[margin_rows(frame, layout.markers)] = True
        if not len(frame) or (empty.all() and not self.fitted):
            raise ValueError("the table has no rows")
        empty &= not empty.all()
        spare = empty | margins
        schema = infer_schema(frame[~spare] if spare.any() else frame, layout)
        schema = replace(schema, container="pandas" if file.indexed else "file")
        if not file.indexed and empty.any():
            # Where no column has labels, an empty row is a step with nothing known.
            empty &= bool(schema.modes) | np.logical_and.accumulate(empty[::-1])[::-1]
            frame = frame[~empty]
            margins = margins[~empty]
        counted = file.indexed and is_numbered(file.frame)
        index = file.frame.index if counted else pd.RangeIndex(len(frame))
        separator = file.dialect.separator if file.dialect else ","
        self.table = apply_schema(schema, frame, margins, layout, separator, index)
        self.data = self.table.data
        self.names_series = self.table.column_rows is not None

    def schema(self) -> Schema:
        schema = replace(super().schema(), places=column_places(self.table))
        if self.names_series and self.data.axes[-1].time and schema.places:
            schema = replace(schema, places={"": schema.places.popitem()[1]})
        if not self.data.time_modes or (self.fitted and self.table.codes.shape[1] == 1):
            return schema
        file = self._file
        template = template_of(self.table, self._header(), getattr(file.dialect, "separator", None))
        index = [plain_name(name) for name in file.frame.index.names[: self._levels]]
        columns = [plain_name(name) for name in file.frame.columns.names]
        return replace(schema, table=replace(template, index=index, columns=columns))

    def check_output(
        self, path: Path, interval: bool, marks: bool = False, extent: Extent | None = None
    ) -> None:
        check_format(path, TABLES, "a table")
        if format_of(path) == ".xlsx":
            rows, columns = self.table.frame.shape
            rows += len(missing_rows(self.table, extent or Extent("none"), []))
            check_sheet_size(
                rows + 1, columns + (marks + 2 * interval) * self.table.values.shape[1]
            )

    def write(self, path: Path, fill: Fill) -> None:
        file = self._file
        if file.indexed and format_of(path) in PARQUET:
            frame = self._render(fill)
        else:
            frame = self._rows(fill, bool(file.dialect) and format_of(path) not in TEXT)
            frame.index = np.append(self.table.frame.index, -1)[frame.index]
        write_table(frame, path, file)

    def _missing_cells(self, extent: Extent, notes: list[str]) -> np.ndarray:
        table = self.table
        added = missing_rows(table, extent, notes)
        check_size(len(added) * table.values.shape[1])
        unknown = np.isnan(table.values)
        if sheet := self._file.sheet:
            places = table.frame.columns.get_indexer(pd.Index(self.data.schema.values))
            unknown &= ~sheet.formulas[table.frame.index[table.rows] - 1][:, places]
        rows, columns = np.nonzero(
            np.vstack([unknown, np.ones((len(added), unknown.shape[1]), bool)])
        )
        cells = np.concatenate([table.codes, added])[rows]
        if table.column_rows is None:
            return cells
        return np.column_stack([cells, table.column_rows[columns]])

    def _header(self) -> pd.Index:
        """The columns' names as they came."""
        frame = self._file.frame
        return index_as_columns(frame[:1])[0].columns if self._file.indexed else frame.columns

    def _rows(self, fill: Fill, as_numbers: bool = False) -> pd.DataFrame:
        frame = render(self.table, fill, as_numbers)
        header = self._header()
        extra = frame.columns[len(header) :]
        return frame.set_axis(header.append(extra) if len(extra) else header, axis=1)

    def _render(self, fill: Fill) -> Any:
        frame = self._rows(fill).reset_index(drop=True)
        original = self._file.frame
        if not self._file.indexed:
            return frame
        labels = frame.iloc[:, : self._levels]
        frame = frame.iloc[:, self._levels :]
        if frame.shape[1] == original.shape[1]:
            frame.columns = original.columns
        if len(frame) == len(original):
            frame.index = original.index
        elif self._levels:
            index = pd.MultiIndex.from_frame(labels, names=original.index.names)
            frame.index = index if self._levels > 1 else index.get_level_values(0)
        frame.attrs = original.attrs
        return frame


class FloatFrameSource(TableSource):
    """The commonest frame, of a row for each time and columns of floats, as one block.

    It gives what a `TableSource` would, without a look at each column.
    """

    names_series = True
    _levels = 1

    def __init__(self, frame: pd.DataFrame, layout: ReadOptions) -> None:
        self._file = TableFile(frame, indexed=True)
        self.fitted = bool(layout.fitted)
        time, *names = _names(frame)
        schema = replace(
            layout.schema, container="pandas", modes=[(time,)], values=names, others=[], derived={}
        )
        moments: Any = frame.index
        axis = Axis(time, "date", moments, (time,), time=True)
        axis, rows = sorted_axis(axis, moments.as_unit("us"), layout.fitted_axis(time), len(frame))
        codes = rows.astype(np.int32)[:, None]
        values = without_markers(frame.to_numpy(), layout.markers).astype(np.float64)
        self.data, columns = observations(schema, [axis], codes, values, layout)
        self.table = Table(
            lambda: with_text_names(index_as_columns(frame)[0]),
            np.arange(len(frame)),
            codes,
            values,
            columns,
            self.data,
        )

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
            and set(frame.dtypes.tolist()) in ({np.dtype("f8")}, {np.dtype("f4")})
            and not np.isinf(frame.to_numpy()).any()
        )

    def _render(self, fill: Fill) -> Any:
        frame = self._file.frame
        rows = first_rows(self.table.codes[:, 0], self.data.shape[0])[fill.indices[:, 0]]
        if (
            fill.marks
            or fill.interval
            or (rows < 0).any()
            or not pd.Index(self.table.codes[:, 0]).is_unique
        ):
            return super()._render(fill)
        values = frame.to_numpy(copy=True)
        values[rows, fill.indices[:, 1]] = round_into(fill.values, values.dtype)
        result = pd.DataFrame(values, frame.index, frame.columns, copy=False)
        result.attrs = frame.attrs
        return result


def _names(frame: pd.DataFrame) -> list[str]:
    return [str(name).strip() for name in (frame.index.name or "index", *frame.columns.tolist())]
