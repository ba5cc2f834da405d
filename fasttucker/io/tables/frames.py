"""Tables in memory: pandas frames, and the types that are read by way of them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fasttucker.io.extras import require
from fasttucker.io.form import Form
from fasttucker.io.options import ReadOptions
from fasttucker.io.source import Fill
from fasttucker.io.tables.filling import TableSource
from fasttucker.io.tables.template import plain_name
from fasttucker.io.text.cells import index_as_columns, is_numbered
from fasttucker.io.write import PARQUET, format_of, write_table


class FrameSource(TableSource):
    """A pandas frame, whose index may hold labels."""

    def __init__(self, frame: pd.DataFrame, layout: ReadOptions) -> None:
        self._original = frame
        flat, self._levels = index_as_columns(frame)
        super().__init__(flat, layout, index=frame.index if is_numbered(frame) else None)

    def filled(self, fill: Fill) -> Any:
        frame, original = super().filled(fill), self._original
        labels, frame = frame.iloc[:, : self._levels], frame.iloc[:, self._levels :]
        if frame.shape[1] == original.shape[1]:
            frame.columns = original.columns
        if len(frame) == len(original):
            frame.index = original.index
        elif self._levels:
            index = pd.MultiIndex.from_frame(labels, names=original.index.names)
            frame.index = index if self._levels > 1 else index.get_level_values(0)
        frame.attrs = original.attrs
        return frame

    def form(self) -> Form:
        form, original = super().form(), self._original
        details = {
            "index": [plain_name(name) for name in original.index.names[: self._levels]],
            "columns": [plain_name(name) for name in original.columns.names],
        }
        return replace(form, container="pandas", details=form.details | details)

    def write(self, path: Path, fill: Fill) -> None:
        if format_of(path) in PARQUET:
            write_table(self.filled(fill), path, None, self.metadata, keep_index=True)
        else:
            super().write(path, fill)


def is_table(data: Any) -> bool:
    streams = hasattr(data, "__arrow_c_stream__") and not hasattr(data, "dims")
    return streams or isinstance(data, pd.DataFrame | pd.Series)


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """Each column keeps its own type, so that whole numbers with gaps stay exact."""
    for place, kind in enumerate(table.schema.types):
        # Polars numbers its categories without a sign, which pyarrow converts only from version 23.
        if pa.types.is_dictionary(kind) and pa.types.is_unsigned_integer(kind.index_type):
            signed = table[place].cast(pa.dictionary(pa.int64(), kind.value_type, kind.ordered))
            table = table.set_column(place, table.column_names[place], signed)
    return table.to_pandas(
        types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind),
        ignore_metadata=True,
    )


def as_frame(data: Any) -> tuple[pd.DataFrame, Callable[[pd.DataFrame], Any], str]:
    """A polars or Arrow table as a frame, the way back, and the name of its type."""
    if type(data).__module__.startswith("polars"):
        polars, alone = require("polars"), not hasattr(data, "columns")
        own = data.to_frame() if alone else data
        frame, to_arrow, _ = as_frame(own.to_arrow())
        types = {name: kind for name, kind in own.schema.items() if kind != polars.Null}

        def to_polars(result: pd.DataFrame) -> Any:
            table = polars.from_arrow(to_arrow(result)).cast(types)
            return table.to_series() if alone and table.width == 1 else table

        return frame, to_polars, "polars"
    table = pa.table(data)

    def restore(result: pd.DataFrame) -> pa.Table:
        new = pa.Table.from_pandas(result, preserve_index=False)
        old = {field.name: field for field in table.schema if field.type != pa.null()}
        fields = [old.get(field.name, field).with_nullable(True) for field in new.schema]
        return new.cast(pa.schema(fields, table.schema.metadata))

    return from_arrow(table), restore, "arrow"
