"""Writing files without ever leaving half of one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from fasttucker.data.text.delimited import Dialect, write_delimited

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


def check_writable(path: Path) -> None:
    if path.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"cannot write {path}: it is not an ordinary file")
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not all(os.access(p, os.W_OK) for p in (path.resolve().parent, path) if p.exists()):
        raise PermissionError(f"cannot write {path}: permission denied")


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path of the same name to write to, which replaces `path` if nothing is raised."""
    path = Path(path).expanduser()
    check_writable(path)
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fasttucker-") as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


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
