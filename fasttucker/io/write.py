"""File formats by suffix, and writing tables."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from fasttucker.io.atomic import atomic
from fasttucker.io.text.delimited import Dialect, write_delimited

PARQUET = (".parquet", ".pq")
TEXT = (".csv", ".tsv", ".txt", ".dat", "")
_COMPRESSED = (".gz", ".bz2", ".zst")


def format_of(path: Path) -> str:
    """The suffix that tells a file's format, past that of any compression."""
    path = path.with_suffix("") if path.suffix in _COMPRESSED else path
    return path.suffix.lower()


def check_format(path: Path, formats: tuple[str, ...], what: str) -> None:
    compressed_binary = path.suffix in _COMPRESSED and format_of(path) not in (*TEXT, ".tns")
    if format_of(path) not in formats or compressed_binary:
        names = ", ".join(filter(None, formats))
        raise ValueError(f"cannot write {what} to {path.name}; use one of {names}")


def write_npz(path: Path, arrays: dict[str, Any]) -> None:
    """MATLAB's cells and structs are left out, because .npz would pickle them."""
    plain: dict[str, Any] = {
        name: x for name, x in arrays.items() if not np.asarray(x).dtype.hasobject
    }
    with path.open("wb") as file:  # Given a name, NumPy would add ".npz" to ".NPZ".
        np.savez(file, **plain)


def write_table(
    frame: pd.DataFrame, path: Path, dialect: Dialect | None, metadata: Any = None
) -> None:
    """Write Parquet or text, in the dialect that was read as far as the suffix allows."""
    with atomic(path) as draft:
        if format_of(path) in PARQUET:
            table = pa.Table.from_pandas(frame, preserve_index=False)
            pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), draft)
        else:
            dialect = dialect or Dialect()
            if ".tsv" in {format_of(path)} ^ {dialect.suffix}:
                dialect = replace(dialect, separator="\t" if format_of(path) == ".tsv" else ",")
            write_delimited(frame, draft, dialect)
