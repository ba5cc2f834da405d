"""Lists of entries: .tns and `i j k value` files, .npz, torch sparse tensors, `Observations`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.checks import MAX_MODE_SIZE, MAX_MODES
from fasttucker.data.groups import matching_rows
from fasttucker.data.observations import Observations, to_numpy
from fasttucker.io.atomic import atomic
from fasttucker.io.formats.arrays import write_arrays
from fasttucker.io.formats.delimited import Dialect, reading_text, write_delimited
from fasttucker.io.gaps import absent_cells, check_size
from fasttucker.io.infer.sentinels import drop_sentinels
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent, ReadOptions
from fasttucker.io.source import Fill, Source
from fasttucker.io.sources.arrays import counting_axes
from fasttucker.io.text import (
    cell_error,
    decimal_places,
    parse_numbers,
    spell_numbers,
    without_markers,
)
from fasttucker.io.write import format_of


class EntrySource(Source):
    """Entries that are absent are the gaps.

    They are `Observations`, or indices, values and a shape as a file lists them, with some repeated
    or marked as missing. That file has a `dialect`, or `others` among its arrays.
    """

    kind = "entries"

    def __init__(
        self, entries: Any, layout: ReadOptions, dialect: Any = None, others: Any = None
    ) -> None:
        self._dialect = dialect
        self._others = others or {}
        self._whole = False
        if isinstance(entries, tuple):
            self._listed, values = map(to_numpy, entries[:2])
            numbers = without_markers(values, layout.markers)
            entries = Observations(self._listed, numbers, entries[2])
            self._whole = decimal_places(numbers) == 0 if dialect else values.dtype.kind != "f"
        else:
            self._listed = entries.indices
        self.data = data = Labelled.of(entries).take(slice(None))
        if layout.markers:
            data.keep(~np.isnan(without_markers(data.values, layout.markers)))
        if not isinstance(entries, Labelled):
            start = getattr(dialect, "suffix", "") == ".tns"
            data.axes = tuple(counting_axes(data.shape, layout, int(start)))
            data.schema = replace(layout.schema, container="", others=None)
            drop_sentinels(data, None, layout)
        elif layout.time is not None:
            raise ValueError("these observations have their labels; give `time` to read instead")
        # A model has numbers for each row of a mode, so one mistyped index could take all memory.
        limit = max(map(len, layout.fitted), default=0) + max(1_000_000, 100 * len(data))
        if (dialect or others is not None) and max(data.shape) > limit:
            raise ValueError(
                f"mode {np.argmax(data.shape)} would have {max(data.shape):,} rows, over the limit "
                f"of {limit:,} for {len(data):,} entries; if its numbers are labels, add a header"
            )

    def write(self, path: Path, fill: Fill) -> None:
        result = self._render(fill)
        known = len(self.data)
        extra = dict(self._others)
        for name, array in extra.items():
            # An array with an item for each listed entry follows them, with zeros for new entries.
            if np.shape(array)[:1] == (len(self._listed),) and len(array) not in result.shape:
                places = matching_rows(self._listed, result.indices)
                extra[name] = np.r_[array, np.zeros_like(array[:1])][places]
        if fill.marks:
            extra["filled"] = np.arange(len(result)) >= known
        for name, end in fill.ends.items():
            extra[name] = np.r_[np.full(known, np.nan), end]
        extra |= {"indices": result.indices, "values": result.values, "shape": result.shape}
        write_entries(path, extra, self._dialect)

    def _missing_cells(self, extent: Extent, notes: list[str]) -> np.ndarray:
        data = self.data
        if extent.add_rows == "none":
            unknown = matching_rows(data.indices, self._listed) < 0
            return np.unique(np.int32(self._listed[unknown]), axis=0)
        asked = extent.add_rows == "all"
        cells, size = absent_cells(data.indices, data.shape, not asked and data.time_modes, asked)
        check_size(size)
        if cells is None:
            raise ValueError(
                f"filling {len(data):,} entries would make {size:,}; to do so give "
                "`add_rows='all'`, or use fit and then predict the entries that you need"
            )
        return cells

    def _render(self, fill: Fill) -> Labelled:
        data = self.data.take(slice(None))
        values = fill.rounded(data, self._whole).astype(data.values.dtype)
        data.indices = np.r_[data.indices, fill.indices]
        data.values = np.r_[data.values, values]
        return data


def read_entries(
    path: Path, dialect: Dialect, layout: ReadOptions, order: int | None = None, start: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Zero-based coordinates and values. Given `order`, the file need not have values."""
    with reading_text(dialect.encoding):
        frame = pd.read_csv(
            pa.input_stream(path),
            sep=r"\s+" if dialect.separator.isspace() else dialect.separator,
            header=None,
            comment="#",
            encoding=dialect.encoding,
            low_memory=False,
            keep_default_na=False,
            na_values=[""],
        )
    frame = frame.dropna(how="all")
    if frame.shape[1] > 3 and frame.iloc[:, -1].isna().all():
        frame = frame.iloc[:, :-1]  # Each line ends in a separator.
    frame = frame.rename(columns=lambda k: f"field {k + 1}")
    frame.index += 1
    width = frame.shape[1]
    start = 1 if dialect.suffix == ".tns" else start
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
    for row, mode in np.argwhere(~valid):
        problem = f"is not an index of mode {mode}, which counts from {start} in such a file"
        kind = ValueError if coordinates[row, mode] % 1 else IndexError
        raise cell_error(frame.iloc[:, mode], ~valid[:, mode], problem, kind)
    values = parse_numbers(frame.iloc[:, order:], layout.markers, layout.decimal)[0]
    return coordinates.astype(np.int32) - start, values.ravel()


def write_entries(
    path: Path,
    arrays: dict[str, Any],
    dialect: Dialect | None,
    start: int = 0,
) -> None:
    """Only .npz holds more than "indices" and "values". Text counts from `start`, .tns from 1."""
    if format_of(path) == ".npz":
        return write_arrays(path, arrays)
    dialect = dialect or Dialect(" ")
    if format_of(path) == ".tns":
        dialect = replace(dialect, separator=" ")
        start = 1
    frame = pd.DataFrame(arrays["indices"] + start)
    values = arrays["values"]
    frame["value"] = spell_numbers(values, 0) if decimal_places(values) == 0 else values
    with atomic(path) as draft:
        write_delimited(frame, draft, dialect, header=False)
