"""Opening any file or object that holds a tensor."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.checks import check_level
from fasttucker.data.observations import Observations, to_numpy
from fasttucker.io.formats import arrow, netcdf
from fasttucker.io.formats.arrays import read_arrays
from fasttucker.io.formats.tables import TableFile, read_table
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.notes import Assumption, naming, require, warn_of
from fasttucker.io.options import Extent, ReadOptions, as_list, take_settings
from fasttucker.io.schema import Schema, plain_name
from fasttucker.io.source import Source, round_into
from fasttucker.io.sources.arrays import ArraySource
from fasttucker.io.sources.entries import EntrySource, read_entries
from fasttucker.io.sources.tables import FloatFrameSource, TableSource
from fasttucker.io.sources.xarrays import XarraySource
from fasttucker.io.text import listing
from fasttucker.io.write import ARRAYS, format_of


def read(data: Any, **layout: Any) -> Labelled:
    """The observed entries of a file, frame, array or tensor, with their labels.

    The keywords are `modes` and `value`, which name a table's columns, and other `ReadOptions`.
    """
    observed = open_source(data, ReadOptions(**layout)).data
    warn_of(observed)
    return observed


def open_like(data: Any, layout: ReadOptions, axes: Any, schema: Schema) -> Source:
    """Read more data the way that the data of these axes and this schema was read."""
    layout = replace(
        layout,
        missing=schema.missing if layout.missing is None else layout.missing,
        sentinels=layout.sentinels and schema.find_sentinels,
        fitted=axes,
        known=schema,
    )
    return open_source(data, layout)


def open_source(data: Any, layout: ReadOptions) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, pd.DataFrame):
        kind = FloatFrameSource if FloatFrameSource.takes(data, layout) else TableSource
        return kind(TableFile(data, True), layout)
    if isinstance(data, str | os.PathLike):
        with naming(path := Path(data).expanduser()):
            return _open_file(path, layout)
    if isinstance(data, pd.Series):
        return _open_series(data, layout)
    if arrow.is_table(data):
        frame, restore, container = arrow.as_frame(data)
        return open_source(frame, layout).converted(restore, container=container)
    if hasattr(data, "coords") and hasattr(data, "dims"):
        _refuse_column_names(layout, "modes")
        return XarraySource(data, layout)
    _refuse_column_names(layout, "modes", "value")
    if isinstance(data, Observations):
        return EntrySource(data, layout)
    if getattr(data, "is_sparse", False) and not data.dense_dim():
        return _open_sparse(data, layout)
    strided = str(getattr(data, "layout", "torch.strided")) == "torch.strided"
    if isinstance(data, list) or (hasattr(data, "__array__") and hasattr(data, "ndim") and strided):
        return ArraySource(data, layout)
    raise TypeError(
        f"cannot read a {type(data).__name__}; give a path, a pandas, polars or Arrow table, "
        "an array, a DataArray or Dataset, a dense or sparse COO tensor, or Observations"
    )


def fill_settings(
    data: Any, settings: dict[str, Any], interval: float | None, marks: bool | None
) -> tuple[Extent, bool]:
    """What to fill of data in memory, taken out of `settings`, and whether to mark it."""
    if isinstance(data, str | os.PathLike):
        raise TypeError("complete takes data in memory; for a file, run fasttucker impute")
    check_level("`interval`", interval)
    if arrow.is_table(data):
        named = "modes" in settings or "value" in settings
        settings.setdefault("add_rows", "steps" if named else "none")
        marks = named if marks is None else marks
    elif (interval is not None or marks) and not hasattr(data, "dims"):
        raise ValueError("only a DataFrame has room for intervals and marks; see Completer")
    return take_settings(Extent, settings), bool(marks)


def _refuse_column_names(layout: ReadOptions, *options: str) -> None:
    for option in options:
        if getattr(layout, option) is not None:
            raise ValueError(f"`{option}` is for a table's named columns, and this is not a table")


def _open_series(series: pd.Series, layout: ReadOptions) -> Source:
    name = "value" if series.name in (None, *series.index.names) else series.name
    if layout.fitted and len(layout.fitted_columns) < 2:
        name = layout.schema.value

    def restore(frame: Any) -> Any:
        return frame if frame.shape[1] > 1 else frame.iloc[:, 0].rename(series.name)

    source = open_source(series.to_frame(name), replace(layout, value=[name]))
    return source.converted(restore, container="series", name=plain_name(series.name))


def _open_sparse(tensor: Any, layout: ReadOptions) -> Source:
    """Coalescing it first would sum repeated entries."""
    like = tensor._values()

    def restore(data: Observations) -> Any:
        indices = tensor._indices().new_tensor(data.indices.T)
        values = like.new_tensor(round_into(data.values, to_numpy(like[:0]).dtype))
        build = require("torch").sparse_coo_tensor
        return build(indices, values, data.shape, check_invariants=False).coalesce()

    return EntrySource((tensor._indices().T, like, tensor.shape), layout).converted(restore)


def _open_file(path: Path, layout: ReadOptions) -> Source:
    if format_of(path) in (".nc", *ARRAYS):
        _refuse_column_names(layout, "modes")
        if format_of(path) != ".nc":
            return _open_arrays(read_arrays(path), layout)
        dataset, parts = netcdf.read_netcdf(path, layout.sheet)
        source: Source = XarraySource(dataset, layout, path)
    elif (file := read_table(path, layout)).frame is None:
        _refuse_column_names(layout, "modes", "value")
        return EntrySource((*read_entries(path, file.dialect, layout), None), layout, file.dialect)
    else:
        source = TableSource(file, layout)
        parts = getattr(file.sheet, "names", [])
    if parts[1:] and layout.sheet is None:
        what = f"{'group' if format_of(path) == '.nc' else 'sheet'} {parts[0]!r}"
        source.data.notes.append(
            Assumption(f"read {what}; `sheet` names another: {listing(parts[1:])}")
        )
    return source


def _open_arrays(arrays: dict[str, Any], layout: ReadOptions) -> Source:
    if layout.value is None and {"indices", "values"} <= set(arrays):
        found = tuple(arrays.pop(name, None) for name in ("indices", "values", "shape"))
        return EntrySource(found, layout, others=arrays)
    dense = [n for n, x in arrays.items() if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"]
    if not dense:
        raise ValueError("it holds no dense array of real numbers")
    tensors = [name for name in dense if arrays[name].squeeze().ndim > 1] or dense
    # What an earlier run added is not a second tensor.
    names = as_list(layout.value) or [n for n in tensors if n.rpartition("_")[0] not in tensors]
    if len(names) != 1 or names[0] not in dense:
        raise ValueError(f"name one of its arrays with `value`: {listing(dense)}")
    return ArraySource(arrays[names[0]], layout, names[0], arrays)
