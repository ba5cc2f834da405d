"""Empty data for the next time steps, in the form of the data that a model was fitted to."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io.formats.delimited import Dialect
from fasttucker.io.formats.tables import TableFile
from fasttucker.io.gaps import check_size
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import time_modes
from fasttucker.io.notes import require
from fasttucker.io.options import Fitted, ReadOptions
from fasttucker.io.read import open_source
from fasttucker.io.schema import Schema
from fasttucker.io.source import Source
from fasttucker.io.sources.tables import TableSource
from fasttucker.io.tables.apply import Table
from fasttucker.io.tables.template import blank_rows, own_names
from fasttucker.io.text.cells import is_text
from fasttucker.io.time import calendars


def blank_future(
    schema: Schema, axes: Sequence[Axis], steps: int, mode: int | None = None
) -> Source:
    """A source whose gaps are the next `steps` of every series. `mode` is time, if no axis is."""
    time = time_modes(axes)
    if mode is None and not time:
        raise ValueError("a forecast needs a time mode; name it with `time` when you fit")
    mode = time[0] if mode is None else mode
    labels = axes[mode].extended(steps)
    layout = ReadOptions(fitted=Fitted(axes, schema))
    if schema.table and time[:1] == [mode]:
        return _table(blank_rows(schema, axes, axes[mode], labels), layout)
    new = [replace(a, labels=labels, given=None) if a is axes[mode] else a for a in axes]
    check_size(math.prod(map(len, new)))
    if schema.container in ("dataarray", "dataset"):
        source = open_source(_xarray(schema, new), layout)
    elif all(axis.kind == "index" for axis in axes):
        source = _array(schema, new)
    else:
        named = [replace(a, columns=(a.name,)) if a.name != "row" else a for a in axes]
        source = open_source(_frame(schema, new), ReadOptions(fitted=Fitted(named, schema)))
    if axes[mode].kind == "index":
        # Rows that only count say where they lie by the number that they start from.
        own = source.data.axes
        source.data.axes = tuple(new[mode] if a.name == new[mode].name else a for a in own)
    return source


def _table(frame: Any, layout: ReadOptions) -> Source:
    schema = layout.schema
    template = schema.table
    assert template
    if schema.container == "file":
        dialect = Dialect(template.separator) if template.separator else None
        source = TableSource(TableFile(frame, frame.index[0] != 0, dialect), layout)
        return source.converted(lambda result: _typed(result, source.table))
    if schema.container in ("arrow", "polars"):
        blank = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
        is_polars = schema.container == "polars"
        return open_source(require("polars").from_arrow(blank) if is_polars else blank, layout)
    if levels := template.index:
        frame = frame.set_index(list(frame.columns[: len(levels)])).rename_axis(levels)
    frame.columns = pd.Index(list(frame.columns)).set_names(template.columns)
    # Only a nullable type has room for a gap, so plain integers come back once they are filled.
    names = own_names(template)
    plain: Any = {names[n]: x for n, x in template.types.items() if x.isalnum() and x[0] in "iub"}
    if plain and not set(plain) & set(frame.columns):  # The columns are times.
        plain = dict.fromkeys(frame.columns.difference(pd.Index(names.values())), "int64")

    def restore(result: Any) -> Any:
        if isinstance(result, pd.Series):
            return result.astype(*plain.values()) if plain else result
        return result.astype(
            {n: x for n, x in plain.items() if n in result and not result[n].hasnans}
        )

    blank = frame.iloc[:, 0].rename(schema.name) if schema.container == "series" else frame
    return open_source(blank, layout).converted(restore)


def _typed(frame: pd.DataFrame, table: Table) -> pd.DataFrame:
    """A text file's rows with numbers and dates as such."""
    schema = table.data.schema
    frame = frame.reset_index(drop=True)
    names: Any = dict(zip(frame.columns, table.frame.columns, strict=False))
    labels = {
        axis.name: axis.labels[rows]
        for axis, rows in zip(table.data.axes, table.codes.T, strict=False)
        if not axis.calendar
    }
    for name, column in frame.items():
        if names.get(name) in labels:
            frame[name] = labels[names[name]]
        elif is_text(column) and names.get(name) not in schema.categories:
            cells = column.astype(object).replace("", None)
            text = cells.astype("string")
            numbers = pd.to_numeric(
                text.str.replace(schema.decimal or ".", ".").astype(object), "coerce"
            )
            is_numeric = numbers.count() == cells.count() and not text.str.match(r"0\d").any()
            frame[name] = numbers if is_numeric else cells
    return frame


def _as_given(axis: Axis) -> Any:
    labels = axis.labels if axis.given is None else axis.labels[axis.given]
    return calendars.from_seconds(labels, axis.calendar) if axis.calendar else labels


def _array(schema: Schema, axes: list[Axis]) -> Source:
    shape = tuple(map(len, axes))[: schema.array.dimensions]
    blank = np.ma.masked_all(shape, schema.array.dtype)

    def restore(result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(restore, result))
        return (
            require("torch").from_numpy(result.data) if schema.container == "torch" else result.data
        )

    return open_source(blank, ReadOptions(time=tuple(time_modes(axes)))).converted(restore)


def _xarray(schema: Schema, axes: list[Axis]) -> Any:
    xarray = require("xarray")
    template = schema.array
    dims = {axis.name: len(_as_given(axis)) for axis in axes if not axis.of_columns}
    names = list(axes[-1].labels) if axes[-1].of_columns else list(template.variables)
    labels = {a.name: _as_given(a) for a in axes if a.name in dims and a.kind != "index"}
    labels |= {name: labels[name].astype(dtype) for name, dtype in template.types.items()}
    dataset = xarray.Dataset(coords={name: tuple(x) for name, x in template.coords.items()})
    # An update may have added rows, of which the other coordinates are unknown.
    dataset = dataset.drop_dims(
        [n for n, size in dataset.sizes.items() if n not in labels and size != dims[n]]
    )
    dataset = dataset.reindex({n: x for n, x in labels.items() if n in dataset.indexes})
    dataset = dataset.assign_coords({n: x for n, x in labels.items() if n not in dataset.indexes})
    for name in names:
        dtype, attrs = template.variables.get(name, ("float64", {}))
        values = np.full(list(dims.values()), np.nan, np.result_type(dtype, np.float32))
        dataset[name] = (list(dims), values, attrs)
    return dataset if schema.container == "dataset" else dataset[names[0]].rename(schema.name)


def _frame(schema: Schema, axes: list[Axis]) -> pd.DataFrame:
    """From the axes alone: a row for each combination of the labels that columns spell."""
    spelled = [axis for axis in axes if not axis.of_columns]
    columns = list(axes[-1].labels) if axes[-1].of_columns else [schema.value]
    index = pd.MultiIndex.from_product([*map(_as_given, spelled)], names=[a.name for a in spelled])
    frame = pd.DataFrame(np.nan, index, columns)
    if len(spelled) > 1:
        return frame.reset_index()
    rows = index.get_level_values(0)
    return frame.set_axis(
        rows if spelled[0].columns and rows.name != "index" else rows.rename(None)
    )
