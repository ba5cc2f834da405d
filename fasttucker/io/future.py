"""Empty data for the next time steps, in the form of the data that a model was fitted to."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io import gaps
from fasttucker.io.arrays import ArraySource
from fasttucker.io.extras import require
from fasttucker.io.form import Form
from fasttucker.io.labels import calendars
from fasttucker.io.labels.axes import Axis, Labels
from fasttucker.io.labels.labelled import time_modes
from fasttucker.io.options import Fitted, ReadOptions
from fasttucker.io.read import open_like
from fasttucker.io.source import Converted, Source, round_into
from fasttucker.io.tables.filling import TableSource
from fasttucker.io.tables.template import blank_rows, own_names
from fasttucker.io.text.cells import is_text
from fasttucker.io.text.delimited import Dialect


def blank_future(form: Form, axes: Sequence[Axis], steps: int, mode: int | None = None) -> Source:
    """A source whose gaps are the next `steps` of every series. `mode` is time, if no axis is."""
    time = time_modes(axes)
    if mode is None and not time:
        raise ValueError("a forecast needs a time mode; name it with `time` when you fit")
    mode = time[0] if mode is None else mode
    labels = axes[mode].extended(steps)
    if form.template is not None and time[:1] == [mode]:
        return _table(form, axes, blank_rows(form, axes, mode, labels))
    new = [replace(a, labels=labels, given=None) if a is axes[mode] else a for a in axes]
    gaps.check_size(math.prod(map(len, new)))
    if form.container in ("dataarray", "dataset"):
        source = open_like(_xarray(form, new), ReadOptions(), axes, form)
    elif all(axis.kind == "index" for axis in axes):
        source = _array(form, new)
    else:
        frame = _frame(form, new)
        named = [replace(a, columns=(a.name,)) if a.name != "row" else a for a in axes]
        source = open_like(frame, ReadOptions(), named, form)
    if labels.dtype.kind == "i" and axes[mode].kind == "index":
        # Rows that only count say where they lie by the number that they start from.
        source.data.axes = tuple(
            new[mode] if a.name == new[mode].name else a for a in source.data.axes
        )
    return source


def _table(form: Form, axes: Sequence[Axis], frame: pd.DataFrame) -> Source:
    details, layout = form.details, ReadOptions(fitted=Fitted(axes, form))
    if form.container == "file":
        dialect = Dialect(details["separator"]) if details["separator"] else None
        table = TableSource(frame, layout, dialect, frame.index)
        return Converted(table, lambda result: _typed(result, table))
    if levels := details["index"]:
        frame = frame.set_index(list(frame.columns[: len(levels)])).rename_axis(levels)
    blank: Any = frame.set_axis(pd.Index(list(frame.columns)).set_names(details["columns"]), axis=1)
    if form.container in ("arrow", "polars"):
        blank = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
        blank = require("polars").from_arrow(blank) if form.container == "polars" else blank
        return open_like(blank, ReadOptions(), axes, form)
    # Only a nullable type has room for a gap, so plain integers come back once they are filled.
    names = own_names(form)
    plain = {names[n]: x for n, x in details["types"].items() if x.isalnum() and x[0] in "iub"}
    if axes[-1].time and axes[-1].of_columns and plain:
        plain = dict.fromkeys(frame.columns.difference(pd.Index(names.values())), "int64")
    if form.container == "series":
        blank = frame.iloc[:, 0].rename(details["series_name"])

    def restore(result: Any) -> Any:
        if isinstance(result, pd.Series):
            return result.astype(*plain.values()) if plain else result
        return result.astype(
            {n: x for n, x in plain.items() if n in result and not result[n].hasnans}
        )

    return Converted(open_like(blank, ReadOptions(), axes, form), restore)


def _typed(frame: pd.DataFrame, table: TableSource) -> pd.DataFrame:
    """A text file's rows with numbers and dates as such."""
    frame = frame.reset_index(drop=True)
    names = dict(zip(table.frame.columns, frame.columns, strict=False))
    text = [*table.data.form.categories]
    for mode, axis in enumerate(table.data.axes[: table.codes.shape[1]]):
        if len(axis.columns) == 1 and not axis.calendar:
            frame[names[axis.columns[0]]] = axis.labels[table.codes[:, mode]]
            text += axis.columns
    for name in frame.columns.difference(pd.Index([names[name] for name in text if name in names])):
        if is_text(frame[name]):
            cells = frame[name].astype(object).replace("", None)
            numbers = pd.to_numeric(cells.str.replace(table.decimal, "."), errors="coerce")
            padded = cells.str.match(r"0\d").any()
            frame[name] = numbers if numbers.count() == cells.count() and not padded else cells
    return frame


def _as_given(axis: Axis) -> Any:
    labels = axis.labels if axis.given is None else Labels(axis.labels[axis.given])
    return calendars.from_seconds(labels, axis.calendar) if axis.calendar else labels


def _array(form: Form, axes: list[Axis]) -> Source:
    shape = tuple(map(len, axes))[: form.details.get("dimensions")]
    source = ArraySource(np.full(shape, np.nan), ReadOptions())
    dtype = np.dtype(form.details.get("dtype", "float64"))

    def restore(result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(restore, result))
        result = round_into(result, dtype)
        return require("torch").from_numpy(result) if form.container == "torch" else result

    return Converted(source, restore)


def _xarray(form: Form, axes: list[Axis]) -> Any:
    xarray, variables = require("xarray"), form.details["variables"]
    dims = [axis for axis in axes if not axis.of_columns]
    names = list(axes[-1].labels) if axes[-1].of_columns else list(variables)
    coords = {a.name: _as_given(a) for a in dims if a.kind != "index"}
    coords |= {name: coords[name].astype(dtype) for name, dtype in form.details["types"].items()}
    shape = [len(coords.get(axis.name, axis)) for axis in dims]
    arrays = {}
    for name in names:
        dtype, attrs = variables.get(name, ("float64", {}))
        values = np.full(shape, np.nan, np.result_type(dtype, np.float32))
        arrays[name] = xarray.DataArray(values, coords, [axis.name for axis in dims], attrs=attrs)
    if form.container == "dataset":
        return xarray.Dataset(arrays)
    return arrays[names[0]].rename(form.details["name"])


def _frame(form: Form, axes: list[Axis]) -> pd.DataFrame:
    """From the axes alone: a row for each combination of the labels that columns spell."""
    spelled = [axis for axis in axes if not axis.of_columns]
    columns = list(axes[-1].labels) if axes[-1].of_columns else [form.value]
    index = pd.MultiIndex.from_product(
        list(map(_as_given, spelled)), names=[a.name for a in spelled]
    )
    frame = pd.DataFrame(np.nan, index, columns)
    if len(spelled) > 1:
        return frame.reset_index()
    rows = index.get_level_values(0)
    return frame.set_axis(
        rows if spelled[0].columns and rows.name != "index" else rows.rename(None)
    )
