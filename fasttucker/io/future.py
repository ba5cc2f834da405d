"""Empty data for the next time steps, in the form of the data that a model was fitted to."""

import math
import re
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
from fasttucker.io.options import ReadOptions
from fasttucker.io.read import open_source
from fasttucker.io.schema import Schema, unpacked
from fasttucker.io.source import Source
from fasttucker.io.sources.tables import TableSource
from fasttucker.io.text import TEXT, is_text, matches, taken
from fasttucker.io.time import calendars, formats


def blank_future(
    schema: Schema, axes: Sequence[Axis], steps: int, mode: int | None = None
) -> Source:
    """A source whose gaps are the next `steps` of every series. `mode` is time, if no axis is."""
    time = time_modes(axes)
    if mode is None and not time:
        raise ValueError("a forecast needs a time mode; name it with `time` when you fit")
    mode = time[0] if mode is None else mode
    axis = replace(axes[mode], labels=axes[mode].extended(steps), given=None)
    layout = ReadOptions(fitted=axes, known=schema)
    if schema.table and mode in time[:1]:
        return _table(schema.table, axis, layout)
    new = [axis if old is axes[mode] else old for old in axes]
    shape = tuple(map(len, new))
    check_size(math.prod(shape))
    if schema.container in ("dataarray", "dataset"):
        blank = _xarray(schema, new)
    elif all(own.kind == "index" for own in axes):
        # Not every type of array has room for NaN.
        blank = np.zeros(shape[: schema.array.dimensions], schema.array.dtype)
        blank = require("torch").from_numpy(blank) if schema.container == "torch" else blank
        layout = ReadOptions(time=tuple(time), missing=0)
    else:
        blank = _frame(schema, new)
        named = [own if own.name == "row" else replace(own, columns=(own.name,)) for own in axes]
        layout = replace(layout, fitted=named)
    source = open_source(blank, layout)
    if axis.kind == "index":
        # Rows that only count say where they lie by the number that they start from.
        source.data.axes = tuple(axis if a.name == axis.name else a for a in source.data.axes)
    return source


def _table(template: Any, axis: Axis, layout: ReadOptions) -> Source:
    """A row for each series at the times of `axis`, or a column for each of those."""
    schema = layout.schema
    kept = unpacked(template.rows)
    header = {
        text: tuple(name) if isinstance(name, list) else name for text, name in template.header
    }
    types = dict(template.types)
    repeats = 1 if axis.of_columns else len(axis)
    check_size(template.series * len(axis) * (axis.of_columns or len(types)))
    order: Any = "C" if template.by_series else "F"
    series, steps = np.indices((template.series, repeats)).reshape(2, -1, order=order)
    columns = {name: taken(column, series) for name, column in kept.items()}
    *_, usual = types.values()
    if axis.of_columns:
        old = pd.Series(map(header.pop, types))
        names = axis.labels.tolist() if template.dated_columns else _time_names(axis, old)
        types = dict.fromkeys(map(str, names), usual)
        header.update(zip(types, names, strict=True))
    else:
        if axis.columns:
            seen = kept[template.series :]
            like = seen.iloc[[-1] * repeats]
            for name, cells in axis.spell(axis.labels, like, seen, schema.derived).items():
                columns[name] = taken(kept[name][:0], steps, cells)
        for name in layout.fitted_columns:
            if name not in header:
                header[name] = name
                types[name] = usual if usual == "text" else "float64"
    for name in types.keys() - schema.categories:
        dtype = TEXT if types[name] == "text" else types[name]
        columns[name] = taken(pd.Series(dtype=dtype), np.full(len(series), -1))
    frame = pd.DataFrame({name: columns[name] for name in header})
    frame.columns = pd.Index(header.values(), tupleize_cols=False)
    if not axis.columns:
        frame.index = axis.labels
    if schema.container == "file":
        dialect = template.separator and Dialect(template.separator)
        source = TableSource(TableFile(frame, frame.index[0] != 0, dialect), layout)
        return source.converted(lambda result: _typed(result, source.table))
    if levels := template.index:
        frame = frame.set_index(list(frame)[: len(levels)]).rename_axis(levels)
    frame.columns = pd.Index(list(frame)).set_names(template.columns)

    def restore(result: Any) -> Any:
        # Only a nullable type has room for a gap, so plain integers come back once they are filled.
        plain = {header[name]: x for name, x in types.items() if re.fullmatch(r"u?int\d+|bool", x)}
        result = result.astype(plain, errors="ignore")
        if schema.container in ("arrow", "polars"):
            table = pa.Table.from_pandas(result, preserve_index=False).replace_schema_metadata()
            return table if schema.container == "arrow" else require("polars").from_arrow(table)
        is_series = schema.container == "series" and result.shape[1] == 1
        return result.iloc[:, 0].rename(schema.name) if is_series else result

    return open_source(frame, layout).converted(restore)


def _time_names(axis: Axis, old: pd.Series) -> Any:
    """Column names for new times, like the old ones."""
    if not isinstance(last := old.iloc[-1], str):
        return axis.labels.tolist()
    if axis.kind == "date":
        return formats.spell_dates(axis.labels, old.iloc[[-1] * len(axis)], old, axis.day_first)
    pattern = r"\d+(\.\d+)?" if axis.kind == "number" else ".+"
    return [re.sub(pattern, str(label), last.strip()) for label in axis.labels]


def _typed(frame: Any, table: Any) -> pd.DataFrame:
    """A text file's rows with numbers and dates as such."""
    schema = table.data.schema
    frame = frame.reset_index(drop=True)
    for place, (name, column) in enumerate(frame.items()):
        if is_text(column) and name not in schema.categories:
            cells = column.astype(object).replace("", None)
            if matches(column, rf"|-?(0|[1-9]\d*)([.{schema.decimal}]\d+)?(e[+-]?\d+)?").all():
                cells = pd.to_numeric(cells.replace(",", ".", regex=True))
            frame.isetitem(place, cells)
    for axis, rows in zip(table.data.axes, table.codes.T, strict=False):
        if axis.name in table.frame and not axis.calendar:
            frame.isetitem(table.frame.columns.get_loc(axis.name), axis.labels[rows])
    return frame


def _as_given(axis: Axis) -> Any:
    labels = axis.labels if axis.given is None else axis.labels[axis.given]
    return calendars.from_seconds(labels, axis.calendar) if axis.calendar else labels


def _xarray(schema: Schema, axes: list[Axis]) -> Any:
    template = schema.array
    labels = {axis.name: _as_given(axis) for axis in axes if not axis.of_columns}
    sizes = {name: len(own) for name, own in labels.items()}
    coords = {name: tuple(own) for name, own in template.coords.items()}
    dataset = require("xarray").Dataset(coords=coords)
    for axis in axes[: len(labels)]:
        name = axis.name
        if axis.kind == "index":
            # An update may have added rows, of which the other coordinates are unknown.
            if dataset.sizes.get(name, len(axis)) != len(axis):
                dataset = dataset.drop_dims(name)
            continue
        own = {name: labels[name].astype(template.types.get(name, labels[name].dtype))}
        dataset = dataset.reindex(own) if name in dataset else dataset.assign_coords(own)
    for name in axes[-1].labels if axes[-1].of_columns else template.variables:
        dtype, attrs = template.variables.get(name, ("float64", {}))
        values = np.full(list(sizes.values()), np.nan, np.result_type(dtype, np.float32))
        dataset[name] = list(sizes), values, attrs
    return dataset if schema.container == "dataset" else dataset[name].rename(schema.name)


def _frame(schema: Schema, axes: list[Axis]) -> pd.DataFrame:
    """From the axes alone: a row for each combination of the labels that columns spell."""
    first, *more = spelled = [axis for axis in axes if not axis.of_columns]
    columns = list(axes[-1].labels) if axes[-1].of_columns else [schema.value]
    index = pd.MultiIndex.from_product([*map(_as_given, spelled)], names=[a.name for a in spelled])
    if more:
        return pd.DataFrame(np.nan, index, columns).reset_index()
    name = first.name if first.columns and first.name != "index" else None
    return pd.DataFrame(np.nan, index.get_level_values(0).rename(name), columns)
