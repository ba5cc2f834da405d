"""File formats by suffix, and writing tables."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io.atomic import atomic
from fasttucker.io.extras import require
from fasttucker.io.text.cells import mixed_as_text
from fasttucker.io.text.delimited import Dialect, write_delimited

PARQUET = (".parquet", ".pq")
TEXT = (".csv", ".tsv", ".txt", ".dat", "")
TABLES = (*TEXT, *PARQUET, ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".zst")
_LIBRARIES = {".xlsx": "openpyxl", ".nc": "netCDF4"}


class Sheet(NamedTuple):
    """Where in a workbook a table was read, the rows above its header, and the other sheets."""

    path: Path
    name: str
    titles: list[list[Any]]
    others: list[str]


def format_of(path: Path) -> str:
    """The suffix that tells a file's format, past that of any compression."""
    path = path.with_suffix("") if path.suffix in _COMPRESSED else path
    return path.suffix.lower()


def check_format(path: Path, formats: tuple[str, ...], what: str) -> None:
    compressed_binary = path.suffix in _COMPRESSED and format_of(path) not in (*TEXT, ".tns")
    if format_of(path) not in formats or compressed_binary:
        names = ", ".join(filter(None, formats))
        raise ValueError(f"cannot write {what} to {path.name}; use one of {names}")
    if format_of(path) in _LIBRARIES:
        require(_LIBRARIES[format_of(path)])


def write_npz(path: Path, arrays: dict[str, Any]) -> None:
    """MATLAB's cells and structs are left out, because .npz would pickle them."""
    plain: dict[str, Any] = {
        name: x for name, x in arrays.items() if not np.asarray(x).dtype.hasobject
    }
    with path.open("wb") as file:  # Given a name, NumPy would add ".npz" to ".NPZ".
        np.savez(file, **plain)


def numbered(path: Path, count: int) -> list[Path]:
    """Names for several copies: out.csv.gz gives out-1.csv.gz and so on."""
    suffix = "".join(path.suffixes[-2 if path.suffix in _COMPRESSED else -1 :])
    stem, width = path.name.removesuffix(suffix), len(str(count))
    return [path.with_name(f"{stem}-{k:0{width}}{suffix}") for k in range(1, count + 1)]


def write_table(
    frame: pd.DataFrame,
    path: Path,
    dialect: Dialect | None,
    metadata: Any = None,
    keep_index: bool = False,
) -> None:
    """Write a table in the dialect that was read, as far as the suffix allows."""
    sheet = metadata if isinstance(metadata, Sheet) else None
    with atomic(path) as draft:
        if format_of(path) in PARQUET:
            _write_parquet(frame, draft, {} if sheet else metadata or {}, keep_index)
        elif format_of(path) == ".xlsx":
            _write_workbook(frame, draft, sheet)
        else:
            titles = [list(map(str, row)) for row in sheet.titles] if sheet else []
            dialect = dialect or Dialect(titles=titles)
            if ".tsv" in {format_of(path)} ^ {dialect.suffix}:
                dialect = replace(dialect, separator="\t" if format_of(path) == ".tsv" else ",")
            write_delimited(frame, draft, dialect)


def _write_parquet(frame: pd.DataFrame, path: Path, metadata: Any, keep_index: bool) -> None:
    import pyarrow.parquet

    if frame.columns.inferred_type.startswith("mixed"):
        frame = frame.rename(columns=str)
    table = pa.Table.from_pandas(mixed_as_text(frame), preserve_index=None if keep_index else False)
    metadata = metadata | (table.schema.metadata if keep_index else {})
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), path)


def _write_workbook(frame: pd.DataFrame, path: Path, sheet: Sheet | None) -> None:
    """The other sheets of the workbook that was read are kept."""
    name, titles, options = "Sheet1", list[list[Any]](), dict[str, Any]()
    if sheet:
        shutil.copyfile(sheet.path, path)
        name, titles, options = (
            sheet.name,
            sheet.titles,
            {"mode": "a", "if_sheet_exists": "replace"},
        )
    # A spreadsheet has no time zones.
    zoned = [n for n, x in frame.items() if x.dtype.kind == "M" and x.dt.tz is not None]
    with pd.ExcelWriter(path, engine="openpyxl", **options) as writer:
        frame = frame.astype(dict.fromkeys(zoned, "string"))
        frame.to_excel(writer, sheet_name=name, index=False, startrow=len(titles))
        cells = writer.sheets[name]
        for row, title in enumerate(titles, 1):
            for column, cell in enumerate(title, 1):
                cells.cell(row, column, None if cell == "" else cell)
        for cell in itertools.chain.from_iterable(cells.iter_rows()):
            if cell.data_type == "f":
                cell.data_type = "s"  # Text that starts with "=" stays text.
