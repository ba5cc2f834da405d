"""Lists of entries: .tns and `i j k value` files, .npz, torch sparse tensors, `Observations`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fasttucker.data.groups import first_rows, number_groups
from fasttucker.data.observations import Observations, to_numpy
from fasttucker.io import gaps
from fasttucker.io.fills import Fill
from fasttucker.io.formats.delimited import Dialect
from fasttucker.io.formats.entries import check_entry_format, write_entries
from fasttucker.io.infer.sentinels import find_sentinels
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent, ReadOptions
from fasttucker.io.source import Source
from fasttucker.io.sources.arrays import counting_axes
from fasttucker.io.text.numbers import decimal_places, without_markers


class EntrySource(Source):
    """Entries that are absent are the gaps. They are `whole` if their type is."""

    _dialect: Dialect | None = None
    whole = False

    def __init__(self, data: Observations, layout: ReadOptions, start: int = 0) -> None:
        self._listed = data.indices
        self._others: dict[str, Any] = {}
        self.fitted = bool(layout.fitted)
        self.data = Labelled.of(data, counting_axes(data.shape, layout, start))
        if layout.markers:
            self.data = self.data.without(np.isnan(without_markers(data.values, layout.markers)))
        if not isinstance(data, Labelled):
            self.data.schema = replace(layout.schema, container="", others=None)
            if (marked := find_sentinels(self.data, None, layout)).any():
                self.data = self.data.without(marked)
        elif layout.time is not None:
            raise ValueError("these observations have their labels; give `time` to read instead")

    @classmethod
    def listing(
        cls, indices: Any, values: Any, shape: Any, layout: ReadOptions, start: int = 0
    ) -> "EntrySource":
        """Entries as they stand in a file, where some may be repeated or marked as missing."""
        values = to_numpy(values)
        numbers = without_markers(values, layout.markers if values.dtype.kind in "biuf" else ())
        source = cls(Observations(indices, numbers, shape), layout, start)
        source._listed = to_numpy(indices).astype(np.int32, copy=False)
        source.whole = values.dtype.kind in "iub"
        return source

    def in_file(
        self, layout: ReadOptions, dialect: Dialect | None, others: dict[str, Any]
    ) -> Source:
        """This source, with the dialect or the other arrays of its file."""
        data = self.data
        self._dialect = dialect
        self._others = others
        self.whole |= bool(dialect) and decimal_places(data.values) == 0
        # A model has numbers for each row of a mode, so one mistyped index could take all memory.
        known = max(map(len, layout.fitted.axes)) if layout.fitted else 0
        if max(data.shape) > (limit := known + max(1_000_000, 100 * len(data))):
            raise ValueError(
                f"mode {np.argmax(data.shape)} would have {max(data.shape):,} rows, over the limit "
                f"of {limit:,} for {len(data):,} entries; if its numbers are labels, add a header"
            )
        return self

    def check_output(self, path: Path, interval: bool, *_: Any, **__: Any) -> None:
        check_entry_format(path, interval)

    def write(self, path: Path, fill: Fill) -> None:
        result = self._render(fill)
        known = len(self.data)
        extra = {name: self._lined_up(x, result.indices) for name, x in self._others.items()}
        if fill.marks:
            extra["filled"] = np.arange(len(result)) >= known
        for name, end in fill.ends.items():
            extra[name] = np.pad(end, (known, 0), constant_values=np.nan)
        write_entries(path, result.indices, result.values, result.shape, self._dialect, extra)

    def _missing_cells(self, extent: Extent, notes: list[str]) -> np.ndarray:
        data = self.data
        if extent.add_rows == "none":
            unknown = gaps.entries_alike(data, self._listed, range(data.order)) == 0
            return np.unique(self._listed[unknown], axis=0)
        time = data.time_modes if extent.add_rows == "steps" else []
        lattice = gaps.Lattice(data.indices, data.shape, time or range(data.order))
        gaps.check_size(lattice.size)
        if extent.add_rows == "steps" and lattice.is_huge:
            raise ValueError(
                f"filling {len(data):,} entries would make {lattice.size:,}; to do so give "
                "`add_rows='all'`, or use fit and then predict the entries that you need"
            )
        return lattice.absent()

    def _render(self, fill: Fill) -> Labelled:
        data = self.data
        values = fill.rounded(data, self.whole).values.astype(data.values.dtype)
        return data.with_entries(np.r_[data.indices, fill.indices], np.r_[data.values, values])

    def _lined_up(self, array: Any, indices: np.ndarray) -> Any:
        """An array with an item for each listed entry follows them, with zeros for new entries."""
        count = len(self._listed)
        if np.shape(array)[:1] != (count,) or count in self.data.shape:
            return array
        both = np.concatenate([self._listed, indices])
        groups, total = number_groups(both, self.data.shape, range(self.data.order))
        places = first_rows(groups[:count], total)[groups[count:]]
        return np.concatenate([array, np.zeros_like(array[:1])])[places]
