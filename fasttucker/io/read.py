"""Opening any file or object that holds a tensor."""

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from fasttucker.data.observations import Observations
from fasttucker.io.arrays import ArraySource
from fasttucker.io.entries import EntrySource, entry_dialect, read_entries
from fasttucker.io.form import Form
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.labels.queries import layout_of
from fasttucker.io.options import Fitted, ReadOptions, as_list
from fasttucker.io.source import Source
from fasttucker.io.tables.filling import FrameSource, TableSource
from fasttucker.io.tables.wide import WideSource
from fasttucker.io.text.cells import listing
from fasttucker.io.text.delimited import Dialect, read_delimited, read_head
from fasttucker.io.write import PARQUET, format_of

# MATLAB stores whole doubles as small integers, and mat_dtype makes them doubles again.
_LOADMAT = """import pickle, sys, scipy.io
pickle.dump(scipy.io.loadmat(sys.stdin.buffer, mat_dtype=True), sys.stdout.buffer)"""
ARRAYS = (".npy", ".npz", ".mat")
_UNREAD = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".nc", ".h5", ".hdf5", ".zip", ".pkl", ".pt")


def read(data: Any, **layout: Any) -> Labelled:
    """The observed entries of a file, frame, array or tensor, with their labels.

    The keywords are `modes` and `value`, which name a table's columns, and other `ReadOptions`.
    """
    return open_source(data, ReadOptions(**layout)).data


def open_source(data: Any, layout: ReadOptions, for_tables: dict[str, Any] | None = None) -> Source:
    """`for_tables` are defaults for the layout, which apply only if the data is a table."""
    unset = {
        key: x
        for key, x in (for_tables or {}).items()
        if getattr(layout, key) is getattr(ReadOptions, key)
    }
    table_layout = replace(layout, **unset)
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        with naming(path):
            return _open_file(path, layout, table_layout)
    if isinstance(data, pd.DataFrame):
        return WideSource.of(data, layout) or FrameSource(data, table_layout)
    if layout.value is not None:
        raise ValueError("value names a table's column, and this is not a table")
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
        f"cannot read a {type(data).__name__}; give a path, DataFrame, array, DataArray, "
        "dense or sparse COO tensor, or Observations"
    )


def open_like(data: Any, layout: ReadOptions, axes: Sequence[Axis], form: Form) -> Source:
    """Read more data the way that the data of these axes and this form was read."""
    return open_source(
        data, replace(layout, fitted=Fitted(axes, form)), layout_of(axes, form.value)
    )


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Check that there is a file, and put its name in front of any complaint about it."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: " + ("not a file" if path.exists() else "no such file"))
    try:
        yield
    except (ValueError, TypeError, IndexError, OSError) as error:
        kinds = (ValueError, TypeError, IndexError, PermissionError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), ValueError)
        raise kind(f"{path}: {error}") from error


def read_table(path: Path, encoding: str) -> tuple[pd.DataFrame | None, Dialect | None, Any]:
    """A table with its dialect or Parquet metadata; only the dialect if it is a list of entries."""
    kind = format_of(path)
    if kind in _UNREAD:
        raise ValueError(f"{kind} files are not read; save the data as CSV, Parquet or .npz")
    if kind in PARQUET:
        with _decoding(kind):
            table = pyarrow.parquet.ParquetFile(path).read()
            table.validate(full=True)
            frame = table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
        frame.index += 1
        return frame, None, table.schema.metadata
    head = read_head(path, encoding)
    if entries := entry_dialect(head, encoding):
        return None, entries, None
    if kind == ".tns":
        raise ValueError("a .tns file has only numbers, and comments that start with #")
    frame, dialect = read_delimited(path, head, encoding)
    return frame, replace(dialect, suffix=kind), None


def read_arrays(path: Path) -> dict[str, Any]:
    """The variables of a NumPy or MATLAB file."""
    if format_of(path) == ".mat":
        return _read_matlab(path)
    with _decoding(format_of(path)), path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return {"tensor": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


def _read_matlab(path: Path) -> dict[str, Any]:
    """In a process of its own, because SciPy's reader crashes on some damaged files."""
    with path.open("rb") as file:
        command = [sys.executable, "-P", "-c", _LOADMAT]
        child = subprocess.run(command, stdin=file, capture_output=True, check=False)
    if child.returncode:
        reason = (
            child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it is damaged"
        )
        reason = "in MATLAB, save it with -v7" if "v7.3" in reason else reason
        raise ValueError(f"cannot be read as a .mat file: {reason}")
    return {name: array for name, array in pickle.loads(child.stdout).items() if name[:2] != "__"}


@contextmanager
def _decoding(kind: str) -> Iterator[None]:
    # On a damaged file these libraries raise a dozen kinds of error, none of them documented.
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        reason = "it is not one, or it holds objects" if "pickle" in str(error) else error
        raise ValueError(f"cannot be read as a {kind} file: {reason}") from None


def _open_file(path: Path, layout: ReadOptions, table_layout: ReadOptions) -> Source:
    if format_of(path) in ARRAYS:
        return _open_arrays(read_arrays(path), layout)
    frame, dialect, metadata = read_table(path, layout.encoding)
    if frame is not None:
        source = TableSource(frame, table_layout, dialect)
        source.metadata = metadata
        return source
    if layout.modes is not None or layout.value is not None:
        raise ValueError("the first row is numbers, so there are no column names to look up")
    assert dialect is not None
    indices, values = read_entries(path, dialect, layout)
    start = int(format_of(path) == ".tns")
    return EntrySource.listing(indices, values, None, layout, dialect=dialect, start=start)


def _open_arrays(arrays: dict[str, Any], layout: ReadOptions) -> Source:
    if layout.value is None and {"indices", "values"} <= set(arrays):
        indices, values, shape = (arrays.pop(name, None) for name in ("indices", "values", "shape"))
        # An array with an item per entry would no longer line up.
        others = {name: x for name, x in arrays.items() if np.shape(x)[:1] != np.shape(values)}
        return EntrySource.listing(indices, values, shape, layout, others=others)
    dense = [
        name
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf"
    ]
    tensors = [name for name in dense if sum(size > 1 for size in arrays[name].shape) > 1]
    # What an earlier run added is not a second tensor.
    tensors = [name for name in tensors if name.rpartition("_")[0] not in tensors] or dense
    names = as_list(layout.value) or tensors
    if not dense:
        raise ValueError("it holds no dense array of real numbers")
    if len(names) != 1 or names[0] not in dense:
        raise ValueError(f"name one of its arrays with --value: {listing(dense)}")
    return ArraySource(arrays[names[0]], layout, names[0], arrays)
