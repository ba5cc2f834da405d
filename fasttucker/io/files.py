"""From a file to the table or arrays that it holds, by its suffix."""

import pickle
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasttucker.io.entry_files import entry_dialect
from fasttucker.io.extras import require
from fasttucker.io.options import ReadOptions
from fasttucker.io.tables.frames import from_arrow
from fasttucker.io.text import headers
from fasttucker.io.text.cells import listing
from fasttucker.io.text.delimited import Dialect, read_delimited, read_head
from fasttucker.io.write import PARQUET, Sheet, format_of

# MATLAB stores whole doubles as small integers, and mat_dtype makes them doubles again.
_LOADMAT = """import pickle, sys, scipy.io
pickle.dump(scipy.io.loadmat(sys.stdin.buffer, mat_dtype=True), sys.stdout.buffer)"""
ARRAYS = (".npy", ".npz", ".mat")
_UNREAD = (".xls", ".ods", ".json", ".jsonl", ".h5", ".hdf5", ".zip", ".pkl", ".pt")


class TableFile(NamedTuple):
    """A list of entries has only a dialect. If pandas wrote the file, the frame is `indexed`."""

    frame: pd.DataFrame | None
    dialect: Dialect | None = None
    metadata: Any = None
    indexed: bool = False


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


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    # On a damaged file these libraries raise a dozen kinds of error, none of them documented.
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ImportError:
        raise
    except Exception as error:
        reason = "it is not one, or it holds objects" if "pickle" in str(error) else error
        raise ValueError(f"cannot be read as a {kind} file: {reason}") from None


def read_table(path: Path, layout: ReadOptions) -> TableFile:
    kind = format_of(path)
    if kind in (*_UNREAD, ".nc", *ARRAYS):
        raise ValueError(f"{kind} files are not read as tables; save the data as CSV or Parquet")
    if kind in PARQUET:
        return _read_parquet(path)
    if kind == ".xlsx":
        return _read_workbook(path, layout.sheet)
    head = read_head(path, layout.encoding)
    if entries := entry_dialect(head, layout.encoding, kind != ".tns"):
        return TableFile(None, entries)
    if kind == ".tns":
        raise ValueError("a .tns file has only numbers, and comments that start with #")
    frame, dialect = read_delimited(path, head, layout.encoding)
    return TableFile(frame, replace(dialect, suffix=kind))


def read_arrays(path: Path) -> dict[str, Any]:
    """The variables of a NumPy or MATLAB file."""
    if format_of(path) == ".mat":
        return _read_matlab(path)
    with decoding(format_of(path)), path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return {"tensor": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


def _read_parquet(path: Path) -> TableFile:
    import pyarrow.parquet

    with decoding(".parquet"):
        table = pyarrow.parquet.ParquetFile(path).read()
        table.validate(full=True)
        metadata = dict(table.schema.metadata or {})
        if metadata.pop(b"pandas", None):
            # Only pandas knows its own periods, categories and stored index.
            return TableFile(pd.read_parquet(path), None, metadata, indexed=True)
        frame = from_arrow(table)
    frame.index += 1
    return TableFile(frame, None, metadata)


def _read_workbook(path: Path, name: str | None) -> TableFile:
    require("openpyxl")
    with decoding(".xlsx"):
        sheets = pd.read_excel(
            path, None, engine="openpyxl", header=None, dtype=object, na_filter=False
        )
    name = max(sheets, key=lambda own: sheets[own].size) if name is None else name
    if name not in sheets:
        raise ValueError(f"`sheet` must be one of {listing(sheets)}, not {name!r}")
    cells, others = sheets[name], [own for own in sheets if own != name and sheets[own].size]
    if not (rows := [list(map(str, row)) for row in cells[: headers.HEAD_ROWS].to_numpy()]):
        raise ValueError(f"sheet {name!r} is empty")
    top = headers.find_header(rows, cells.shape[1])
    headers.check_header(rows, top, cells.shape[1])
    body = cells[top + 1 :]
    frame = body.mask(body == "", None).convert_dtypes()
    frame = frame.set_axis(pd.Index(cells.iloc[top].tolist(), dtype=object), axis=1)
    frame.index += 1
    return TableFile(frame, None, Sheet(path, name, cells[:top].to_numpy().tolist(), others))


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
