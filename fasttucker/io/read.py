"""Opening any file or object that holds a tensor."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.checks import check_level
from fasttucker.data.observations import Observations
from fasttucker.io import files
from fasttucker.io.arrays import ArraySource
from fasttucker.io.entries import EntrySource, check_spread
from fasttucker.io.entry_files import read_entries
from fasttucker.io.form import Form
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.notes import Assumption, warn_of
from fasttucker.io.options import Extent, Fitted, ReadOptions, as_list, take_settings
from fasttucker.io.source import Converted, Source
from fasttucker.io.tables import frames
from fasttucker.io.tables.filling import TableSource
from fasttucker.io.tables.template import plain_name
from fasttucker.io.tables.wide import WideSource
from fasttucker.io.text.cells import listing
from fasttucker.io.write import Sheet, format_of
from fasttucker.io.xarrays import XarraySource, is_xarray, read_netcdf


def read(data: Any, **layout: Any) -> Labelled:
    """The observed entries of a file, frame, array or tensor, with their labels.

    The keywords are `modes` and `value`, which name a table's columns, and other `ReadOptions`.
    """
    observed = open_source(data, ReadOptions(**layout)).data
    warn_of(observed)
    return observed


def open_like(data: Any, layout: ReadOptions, axes: Sequence[Axis], form: Form) -> Source:
    """Read more data the way that the data of these axes and this form was read."""
    missing = form.details.get("missing") if layout.missing is None else layout.missing
    sentinels = layout.sentinels and form.details.get("sentinels", True)
    fitted = Fitted(axes, form)
    return _open(data, replace(layout, missing=missing, sentinels=sentinels, fitted=fitted))


def open_source(data: Any, layout: ReadOptions) -> Source:
    source = _open(data, layout)
    if layout.missing is not None or not layout.sentinels:
        # What marks a gap in this data marks one in all that a model of it is given.
        marks = {"missing": list(map(str, as_list(layout.missing))), "sentinels": layout.sentinels}
        form = source.data.form
        source.data.form = replace(form, details=form.details | marks)
    return source


def _open(data: Any, layout: ReadOptions) -> Source:
    if isinstance(data, pd.DataFrame):
        return WideSource.of(data, layout) or frames.FrameSource(data, layout)
    if isinstance(data, TableSource | ArraySource | EntrySource | Converted):
        return data
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        with files.naming(path):
            return _open_file(path, layout)
    if isinstance(data, pd.Series):
        return _open_series(data, layout)
    if frames.is_table(data):
        frame, restore, container = frames.as_frame(data)
        return Converted(_open(frame, layout), restore, container)
    if is_xarray(data):
        return XarraySource(data, layout)
    if layout.value is not None:
        raise ValueError("`value` names a table's column, and this is not a table")
    if isinstance(data, Observations):
        return EntrySource(data, layout)
    if getattr(data, "is_sparse", False) and not data.dense_dim():
        # Coalescing would sum repeated entries.
        indices, values = data._indices().T, data._values()
        return EntrySource.listing(indices, values, data.shape, layout, original=data)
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
    if frames.is_table(data):
        named = "modes" in settings or "value" in settings
        settings.setdefault("add_rows", "steps" if named else "none")
        marks = named if marks is None else marks
    elif (interval is not None or marks) and not is_xarray(data):
        raise ValueError("only a DataFrame has room for intervals and marks; see Completer")
    return take_settings(Extent, settings), bool(marks)


def _open_series(series: pd.Series, layout: ReadOptions) -> Source:
    name: Any = "value" if series.name is None or series.name in series.index.names else series.name
    if (fitted := layout.fitted) and (len(fitted.axes[-1]) == 1 or not fitted.axes[-1].of_columns):
        name = fitted.form.value
    source = _open(series.to_frame(name), replace(layout, value=[name]))

    def restore(frame: Any) -> Any:
        return frame if frame.shape[1] > 1 else frame.iloc[:, 0].rename(series.name)

    return Converted(source, restore, "series", {"series_name": plain_name(series.name)})


def _open_file(path: Path, layout: ReadOptions) -> Source:
    if format_of(path) in files.ARRAYS:
        return _open_arrays(files.read_arrays(path), layout)
    if format_of(path) == ".nc":
        with files.decoding(".nc"):
            dataset = read_netcdf(path)
        return XarraySource(dataset, layout)
    frame, dialect, metadata, indexed = files.read_table(path, layout)
    if frame is not None:
        source = (
            frames.FrameSource(frame, layout) if indexed else TableSource(frame, layout, dialect)
        )
        source.metadata = metadata
        if isinstance(metadata, Sheet) and metadata.others and layout.sheet is None:
            note = (
                f"read sheet {metadata.name!r}; `sheet` names another: {listing(metadata.others)}"
            )
            source.data.notes.append(Assumption(note))
        return source
    if layout.modes is not None or layout.value is not None:
        raise ValueError("the first row is numbers, so there are no column names to look up")
    assert dialect is not None
    start = int(format_of(path) == ".tns")
    indices, values = read_entries(path, dialect, layout)
    entries = EntrySource.listing(indices, values, None, layout, dialect=dialect, start=start)
    return check_spread(entries, layout.fitted)


def _open_arrays(arrays: dict[str, Any], layout: ReadOptions) -> Source:
    if layout.value is None and {"indices", "values"} <= set(arrays):
        indices, values, shape = (arrays.pop(name, None) for name in ("indices", "values", "shape"))
        source = EntrySource.listing(indices, values, shape, layout, others=arrays)
        return check_spread(source, layout.fitted)
    dense = [
        name
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf"
    ]
    tensors = [name for name in dense if sum(size > 1 for size in arrays[name].shape) > 1]
    # What an earlier run added is not a second tensor.
    tensors = tensors or dense
    tensors = [name for name in tensors if name.rpartition("_")[0] not in tensors]
    names = as_list(layout.value) or tensors
    if not dense:
        raise ValueError("it holds no dense array of real numbers")
    if len(names) != 1 or names[0] not in dense:
        raise ValueError(f"name one of its arrays with `value`: {listing(dense)}")
    return ArraySource(arrays[names[0]], layout, names[0], arrays)
