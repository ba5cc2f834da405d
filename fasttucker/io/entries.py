"""Lists of entries: .tns and `i j k value` files, .npz, torch sparse tensors, `Observations`."""

import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.checks import MAX_MODE_SIZE, MAX_MODES
from fasttucker.data.observations import Observations, to_numpy
from fasttucker.io import gaps
from fasttucker.io.arrays import counting_axes
from fasttucker.io.atomic import atomic
from fasttucker.io.form import Form
from fasttucker.io.labels.calendar_columns import time_columns
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent, Fitted, ReadOptions
from fasttucker.io.sentinels import find_sentinels
from fasttucker.io.source import Fill, round_into
from fasttucker.io.text.cells import cell_error, first_rows
from fasttucker.io.text.delimited import Dialect, line_end, not_text, write_delimited
from fasttucker.io.text.numbers import (
    decimal_places,
    is_marker,
    parse_numbers,
    spell_numbers,
    without_markers,
)
from fasttucker.io.write import TEXT, check_format, format_of, write_npz

_TWO_NUMBERS = r'"?-?[\d.]+(?:e[+-]\d+)?"?(\s*[,;]\s*|\s+)"?-?[\d.]+(?:e[+-]\d+)?"?[,;\s]'
_YEARS_AND_NAME = r'("?(1[89]|20)\d\d"?\W+){3,}[^\W\d]'
_ALWAYS_FEW_ROWS, _ROWS_PER_ENTRY = 1_000_000, 100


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


def check_spread(source: "EntrySource", fitted: Fitted | None) -> "EntrySource":
    """A model has numbers for each row of a mode, so one mistyped index could take all memory."""
    data = source.data
    known = max(map(len, fitted.axes)) if fitted else 0
    if max(data.shape) > (limit := known + max(_ALWAYS_FEW_ROWS, _ROWS_PER_ENTRY * len(data))):
        raise ValueError(
            f"mode {np.argmax(data.shape)} would have {max(data.shape):,} rows, over the limit of "
            f"{limit:,} for {len(data):,} entries; if its numbers are labels, add a header"
        )
    return source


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
    width, start = frame.shape[1], 1 if format_of(path) == ".tns" else start
    if not (2 < width <= MAX_MODES + 1 if order is None else order <= width <= order + 1):
        raise ValueError(
            f"a file without a header needs {order or f'2 to {MAX_MODES}'} indices and a value on "
            f"each line, not {width} fields; give a table a row of column names"
        )
    if dialect.separator.isspace() and (short := frame.iloc[:, -1].isna()).any():
        raise ValueError(f"row {short.idxmax()} has fewer than {width} fields")
    order = order or width - 1
    coordinates = parse_numbers(frame.iloc[:, :order], ReadOptions(decimal="."))[0]
    valid = (coordinates >= start) & (coordinates < MAX_MODE_SIZE) & (coordinates % 1 == 0)
    if not valid.all():
        row, mode = np.argwhere(~valid)[0]
        problem = f"is not an index of mode {mode}, which counts from {start} in such a file"
        fault = cell_error(frame.iloc[:, mode], row, problem)
        raise IndexError(*fault.args) if coordinates[row, mode] % 1 == 0 else fault
    values = parse_numbers(frame.iloc[:, order:], layout)[0]
    return coordinates.astype(np.int32) - start, values.reshape(-1)


class EntrySource:
    """Entries that are absent are the gaps.

    `original` is a tensor whose type the result keeps, and `others` are a file's other arrays.
    """

    def __init__(
        self,
        data: Observations,
        layout: ReadOptions,
        dialect: Dialect | None = None,
        start: int = 0,
        original: Any = None,
        others: dict[str, Any] | None = None,
    ) -> None:
        self._dialect, self._original, self._others = dialect, original, others or {}
        self._listed = data.indices
        self._whole, labelled = False, isinstance(data, Labelled)
        if labelled and layout.time is not None:
            raise ValueError("these observations have their labels; give `time` to read instead")
        self.data = Labelled.of(data, counting_axes(data.shape, layout, start))
        if layout.missing is not None:
            self._drop(np.flatnonzero(is_marker(data.values, layout.missing)))
        if not labelled:
            data, notes = self.data, list[str]()
            entries = data.indices, data.values
            marked, form = find_sentinels(*entries, data.axes, None, data.form, layout, notes)
            self._drop(marked)
            self.data.form, self.data.notes = form, notes

    def _drop(self, entries: np.ndarray) -> None:
        if len(entries):
            data = self.data
            self.data = data.take(np.delete(np.arange(len(data)), entries))
            self.data.duplicates, self.data.notes = data.duplicates, list(data.notes)

    @classmethod
    def listing(
        cls, indices: Any, values: Any, shape: Any, layout: ReadOptions, **details: Any
    ) -> "EntrySource":
        """Entries as they stand in a file, where some may be repeated or marked as missing."""
        numbers = without_markers(to_numpy(values), layout.missing)
        source = cls(
            Observations(indices, numbers, shape), replace(layout, missing=None), **details
        )
        source._listed = to_numpy(indices).astype(np.int32, copy=False)
        source._whole = to_numpy(values).dtype.kind in "iub"
        return source

    def gaps(self, extent: Extent) -> np.ndarray:
        data = self.data
        if extent.add_rows == "none":
            cells = self._listed[~gaps.in_measured_series(data, self._listed, range(data.order))]
            cells = np.unique(cells, axis=0)
        else:
            time = data.time_modes if extent.add_rows == "steps" else []
            grid = gaps.Grid(data.indices, data.shape, time or range(data.order))
            gaps.check_size(grid.size)
            if extent.add_rows == "steps" and gaps.is_huge(grid.size, len(data)):
                raise ValueError(
                    f"filling {len(data):,} entries would make {grid.size:,}; to do so give "
                    "`add_rows='all'`, or use fit and then predict the entries that you need"
                )
            cells = grid.absent()
        return gaps.within_max_gap(data, cells, extent.max_gap)

    def filled(self, fill: Fill) -> Any:
        indices, values = self._entries(fill)
        if self._original is None:
            return self.data.with_entries(indices, values)
        import torch

        like = self._original._values()
        return torch.sparse_coo_tensor(
            like.new_tensor(indices.T, dtype=torch.int64),
            like.new_tensor(round_into(values, to_numpy(like[:0]).dtype)),
            self.data.shape,
            check_invariants=False,
        ).coalesce()

    def form(self) -> Form:
        return self.data.form

    def check_output(self, path: Path, interval: bool) -> None:
        check_entry_format(path, interval)

    def write(self, path: Path, fill: Fill) -> None:
        indices, values = self._entries(fill)
        known = len(self.data)
        extra = {"filled": np.arange(len(values)) >= known} if fill.marks else {}
        for name, end in zip(("low", "high"), fill.interval or (), strict=False):
            extra[name] = np.concatenate([np.full(known, np.nan, end.dtype), end])
        whole = self._dialect is not None and decimal_places(self.data.values) == 0
        values = values.round() if whole or self._whole else values
        others = {name: self._lined_up(x, indices) for name, x in self._others.items()}
        write_entries(path, indices, values, self.data.shape, self._dialect, others | extra)

    def _lined_up(self, array: Any, indices: np.ndarray) -> Any:
        """An array with an item for each listed entry follows them, with zeros for new entries."""
        count = len(self._listed)
        if np.shape(array)[:1] != (count,) or count in self.data.shape:
            return array
        both = np.concatenate([self._listed, indices])
        groups, total = gaps.number_groups(both, self.data.shape, range(self.data.order))
        places = first_rows(groups[:count], total)[groups[count:]]
        return np.concatenate([array, np.zeros_like(array[:1])])[places]

    def _entries(self, fill: Fill) -> tuple[np.ndarray, np.ndarray]:
        values = [self.data.values, fill.values.astype(self.data.values.dtype)]
        return np.concatenate([self.data.indices, fill.indices]), np.concatenate(values)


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
    with atomic(path) as draft:
        if format_of(path) == ".npz":
            write_npz(
                draft, extra | {"indices": indices, "values": values, "shape": np.array(shape)}
            )
            return
        dialect = dialect or Dialect(" ")
        if format_of(path) == ".tns":
            dialect, start = replace(dialect, separator=" "), 1
        frame = pd.DataFrame(indices + start)
        frame["value"] = spell_numbers(values, 0) if decimal_places(values) == 0 else values
        write_delimited(frame, draft, dialect, header=False)
