"""Files that list entries: lines of `i j k value`, and .npz."""

import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.checks import MAX_MODE_SIZE, MAX_MODES
from fasttucker.io.atomic import atomic
from fasttucker.io.formats.arrays import write_arrays
from fasttucker.io.formats.delimited import Dialect, line_end, not_text, write_delimited
from fasttucker.io.options import ReadOptions
from fasttucker.io.text.cells import cell_error
from fasttucker.io.text.numbers import decimal_places, parse_numbers, spell_numbers
from fasttucker.io.time.parts import time_columns
from fasttucker.io.write import TEXT, check_format, format_of

_TWO_NUMBERS = r'"?-?[\d.]+(?:e[+-]\d+)?"?(\s*[,;]\s*|\s+)"?-?[\d.]+(?:e[+-]\d+)?"?[,;\s]'
_YEARS_AND_NAME = r'("?(1[89]|20)\d\d"?\W+){3,}[^\W\d]'


def entry_dialect(head: str, encoding: str, may_be_table: bool) -> Dialect | None:
    """The dialect of a file whose first line, past any comments, is numbers and not a header."""
    comments = []
    for line in io.StringIO(head.lstrip("\ufeff"), None):
        first, _, comment = line.partition("#")
        if first := first.strip():
            break
        comments.append(comment)
    if not (found := re.match(_TWO_NUMBERS, first + " ")):
        return None
    if may_be_table and re.match(_YEARS_AND_NAME, first):
        return None
    # Weather services write their header as a comment.
    separator = found[1].strip() or None
    width = len(first.split(separator))
    for names in (line.split(separator) for line in comments[-3:] if may_be_table):
        if len(names) == width and (width > MAX_MODES + 1 or time_columns(names)):
            return None
    return Dialect(separator or found[1][0], line_end(head), encoding)


def read_entries(
    path: Path, dialect: Dialect, layout: ReadOptions, order: int | None = None, start: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Zero-based coordinates and values. Given `order`, the file need not have values."""
    try:
        frame = pd.read_csv(
            pa.input_stream(str(path)),
            sep=r"\s+" if dialect.separator.isspace() else dialect.separator,
            header=None,
            comment="#",
            encoding=dialect.encoding,
            low_memory=False,
            keep_default_na=False,
            na_values=[""],
        )
    except pd.errors.ParserError as error:
        raise ValueError(str(error).rpartition("error: ")[2].strip()) from None
    except UnicodeError:
        raise not_text(dialect.encoding) from None
    frame = frame.dropna(how="all")
    if frame.shape[1] > 3 and frame.iloc[:, -1].isna().all():
        frame = frame.iloc[:, :-1]  # Each line ends in a separator.
    frame = frame.rename(columns=lambda k: f"field {k + 1}")
    frame.index += 1
    width = frame.shape[1]
    start = 1 if format_of(path) == ".tns" else start
    if not (2 < width <= MAX_MODES + 1 if order is None else order <= width <= order + 1):
        raise ValueError(
            f"a file without a header needs {order or f'2 to {MAX_MODES}'} indices and a value on "
            f"each line, not {width} fields; give a table a row of column names"
        )
    if dialect.separator.isspace() and (short := frame.iloc[:, -1].isna()).any():
        raise ValueError(f"row {short.idxmax()} has fewer than {width} fields")
    order = order or width - 1
    coordinates = parse_numbers(frame.iloc[:, :order], decimal=".")[0]
    valid = (coordinates >= start) & (coordinates < MAX_MODE_SIZE) & (coordinates % 1 == 0)
    if not valid.all():
        row, mode = np.argwhere(~valid)[0]
        problem = f"is not an index of mode {mode}, which counts from {start} in such a file"
        fault = cell_error(frame.iloc[:, mode], row, problem)
        raise IndexError(*fault.args) if coordinates[row, mode] % 1 == 0 else fault
    values = parse_numbers(frame.iloc[:, order:], layout.markers, layout.decimal)[0]
    return coordinates.astype(np.int32) - start, values.reshape(-1)


def check_entry_format(path: Path, interval: bool) -> None:
    # One more number on a line would be read as one more mode.
    formats = (".npz",) if interval else (".npz", ".tns", *TEXT)
    check_format(path, formats, "entries" + " with intervals" * interval)


def write_entries(
    path: Path,
    indices: np.ndarray,
    values: np.ndarray,
    shape: tuple[int, ...],
    dialect: Dialect | None,
    extra: dict[str, Any],
    start: int = 0,
) -> None:
    """Only .npz holds the `extra` arrays. .tns counts from 1, and other text from `start`."""
    if format_of(path) == ".npz":
        write_arrays(path, extra | {"indices": indices, "values": values, "shape": np.array(shape)})
        return
    dialect = dialect or Dialect(" ")
    if format_of(path) == ".tns":
        dialect = replace(dialect, separator=" ")
        start = 1
    frame = pd.DataFrame(indices + start)
    frame["value"] = spell_numbers(values, 0) if decimal_places(values) == 0 else values
    with atomic(path) as draft:
        write_delimited(frame, draft, dialect, header=False)
