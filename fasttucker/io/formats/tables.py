"""Reading and writing a table in the format that its suffix names."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from fasttucker.io.atomic import atomic
from fasttucker.io.formats import arrow, delimited, excel
from fasttucker.io.notes import decoding, require
from fasttucker.io.options import ReadOptions
from fasttucker.io.text import index_as_columns, mixed_as_text
from fasttucker.io.write import ARRAYS, PARQUET, format_of

_UNREAD = (".xls", ".ods", ".json", ".jsonl", ".h5", ".hdf5", ".zip", ".pkl", ".pt", ".nc")


class TableFile(NamedTuple):
    """A table, and what it takes to write it back. A list of entries has only a dialect.

    A frame that pandas made is `indexed`. Any other has the numbers of its rows in the file.
    """

    frame: Any
    indexed: bool = False
    dialect: Any = None
    sheet: excel.Sheet | None = None
    metadata: Any = None

    @property
    def flat(self) -> Any:
        """The frame, with any labels of its index as its first columns."""
        return index_as_columns(self.frame) if self.indexed else self.frame


def read_table(path: Path, layout: ReadOptions) -> TableFile:
    kind = format_of(path)
    if kind in _UNREAD + ARRAYS:
        raise ValueError(f"{kind} files are not read as tables; save the data as CSV or Parquet")
    if kind in PARQUET:
        return _read_parquet(path)
    if kind == ".xlsx":
        frame, sheet = excel.read_sheet(path, layout.sheet)
        return TableFile(frame, sheet=sheet)
    frame, dialect = delimited.read_text(path, layout.encoding, kind)
    return TableFile(frame, dialect=dialect)


def write_table(frame: pd.DataFrame, path: Path, file: TableFile) -> None:
    """Write a table like the one that was read, as far as the suffix allows.

    Unless pandas' own index is kept, the frame has each row's number in `file`, or -1.
    """
    kind = format_of(path)
    with atomic(path) as draft:
        if kind in PARQUET:
            _write_parquet(frame, draft, file)
        elif kind == ".xlsx":
            excel.write_sheet(frame, draft, file.sheet)
        else:
            dialect = file.dialect or delimited.Dialect(titles=getattr(file.sheet, "titles", []))
            if ".tsv" in {kind} ^ {dialect.suffix}:
                dialect = replace(dialect, separator="\t" if kind == ".tsv" else ",")
            delimited.write_delimited(frame, draft, dialect)


def _read_parquet(path: Path) -> TableFile:
    with decoding(".parquet"):
        table = require("pyarrow.parquet").ParquetFile(path).read()
        table.validate(full=True)
        metadata = dict(table.schema.metadata or {})
        if metadata.pop(b"pandas", None):
            # Only pandas knows its own periods, categories and stored index.
            frame = pd.read_parquet(path)
            for own in table.schema:
                if pa.types.is_decimal(own.type):
                    frame[own.name] = pd.arrays.ArrowExtensionArray(table[own.name])
            return TableFile(frame, indexed=True, metadata=metadata)
        frame = arrow.from_arrow(table)
    frame.index += 1
    return TableFile(frame, metadata=metadata)


def _write_parquet(frame: pd.DataFrame, path: Path, file: TableFile) -> None:
    if frame.columns.inferred_type.startswith("mixed"):
        frame = frame.rename(columns=str)
    table = pa.Table.from_pandas(mixed_as_text(frame), preserve_index=file.indexed and None)
    metadata = (file.metadata or {}) | (table.schema.metadata if file.indexed else {})
    require("pyarrow.parquet").write_table(table.replace_schema_metadata(metadata), path)
