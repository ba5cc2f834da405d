"""Opening any file or object that holds a tensor."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.checks import check_level
from fasttucker.data.observations import Observations, to_numpy
from fasttucker.io.fills import round_into
from fasttucker.io.formats.arrays import read_arrays
from fasttucker.io.formats.arrow import as_frame, is_table
from fasttucker.io.formats.entries import read_entries
from fasttucker.io.formats.netcdf import read_netcdf
from fasttucker.io.formats.tables import TableFile, read_table
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.notes import Assumption, naming, require, warn_of
from fasttucker.io.options import Extent, Fitted, ReadOptions, as_list, take_settings
from fasttucker.io.schema import Schema
from fasttucker.io.source import Source
from fasttucker.io.sources.arrays import ArraySource
from fasttucker.io.sources.entries import EntrySource
from fasttucker.io.sources.tables import FloatFrameSource, TableSource
from fasttucker.io.sources.xarrays import XarraySource
from fasttucker.io.tables.template import plain_name
from fasttucker.io.text.cells import listing
from fasttucker.io.write import ARRAYS, format_of


def read(data: Any, **layout: Any) -> Labelled:
    """The observed entries of a file, frame, array or tensor, with their labels.

    The keywords are `modes` and `value`, which name a table's columns, and other `ReadOptions`.
    """
    observed = open_source(data, ReadOptions(**layout)).data
    warn_of(observed)
    return observed


def open_like(data: Any, layout: ReadOptions, axes: Sequence[Axis], schema: Schema) -> Source:
    """Read more data the way that the data of these axes and this schema was read."""
    layout = replace(
        layout,
        missing=schema.missing if layout.missing is None else layout.missing,
        sentinels=layout.sentinels and schema.find_sentinels,
        fitted=Fitted(axes, schema),
    )
    return open_source(data, layout)


def open_source(data: Any, layout: ReadOptions) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, pd.DataFrame):
        if FloatFrameSource.takes(data, layout):
            return FloatFrameSource(data, layout)
        return TableSource(TableFile(data, indexed=True), layout)
    if isinstance(data, str | os.PathLike):
        with naming(path := Path(data).expanduser()):
            return _open_file(path, layout)
    if isinstance(data, pd.Series):
        return _open_series(data, layout)
    if is_table(data):
        frame, restore, container = as_frame(data)
        return open_source(frame, layout).converted(restore, container=container)
    _refuse_column_names(layout.modes, None if _is_xarray(data) else layout.value)
    if _is_xarray(data):
        return XarraySource(data, layout)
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
    if is_table(data):
        named = "modes" in settings or "value" in settings
        settings.setdefault("add_rows", "steps" if named else "none")
        marks = named if marks is None else marks
    elif (interval is not None or marks) and not _is_xarray(data):
        raise ValueError("only a DataFrame has room for intervals and marks; see Completer")
    return take_settings(Extent, settings), bool(marks)


def _is_xarray(data: Any) -> bool:
    return hasattr(data, "dims") and hasattr(data, "coords")


def _refuse_column_names(modes: Any, value: Any = None) -> None:
    if modes is not None:
        raise ValueError("`modes` name a table's columns, and this is not a table")
    if value is not None:
        raise ValueError("`value` names a table's column, and this is not a table")


def _open_series(series: pd.Series, layout: ReadOptions) -> Source:
    name: Any = "value" if series.name is None or series.name in series.index.names else series.name
    if (fitted := layout.fitted) and (len(fitted.axes[-1]) == 1 or not fitted.axes[-1].of_columns):
        name = fitted.schema.value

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
        torch = require("torch")
        return torch.sparse_coo_tensor(
            indices, values, data.shape, check_invariants=False
        ).coalesce()

    return EntrySource.listing(tensor._indices().T, like, tensor.shape, layout).converted(restore)


def _open_file(path: Path, layout: ReadOptions) -> Source:
    if format_of(path) in (".nc", *ARRAYS):
        _refuse_column_names(layout.modes)
        if format_of(path) == ".nc":
            return XarraySource(read_netcdf(path), layout, path)
        return _open_arrays(read_arrays(path), layout)
    file = read_table(path, layout)
    if file.frame is None and file.dialect:
        if layout.modes is not None or layout.value is not None:
            raise ValueError("the first row is numbers, so there are no column names to look up")
        indices, values = read_entries(path, file.dialect, layout)
        entries = EntrySource.listing(indices, values, None, layout, int(format_of(path) == ".tns"))
        return entries.in_file(layout, file.dialect, {})
    source = TableSource(file, layout)
    if file.sheet and file.sheet.others and layout.sheet is None:
        note = (
            f"read sheet {file.sheet.name!r}; `sheet` names another: {listing(file.sheet.others)}"
        )
        source.data.notes.append(Assumption(note))
    return source


def _open_arrays(arrays: dict[str, Any], layout: ReadOptions) -> Source:
    if layout.value is None and {"indices", "values"} <= set(arrays):
        indices, values, shape = (arrays.pop(name, None) for name in ("indices", "values", "shape"))
        return EntrySource.listing(indices, values, shape, layout).in_file(layout, None, arrays)
    dense = [n for n, x in arrays.items() if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"]
    if not dense:
        raise ValueError("it holds no dense array of real numbers")
    tensors = [name for name in dense if arrays[name].squeeze().ndim > 1] or dense
    # What an earlier run added is not a second tensor.
    names = as_list(layout.value) or [n for n in tensors if n.rpartition("_")[0] not in tensors]
    if len(names) != 1 or names[0] not in dense:
        raise ValueError(f"name one of its arrays with `value`: {listing(dense)}")
    return ArraySource(arrays[names[0]], layout, names[0], arrays)
