"""Lists of entries: .tns and `i j k value` files, .npz, torch sparse tensors, `Observations`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fasttucker.data.observations import Observations, to_numpy
from fasttucker.io import gaps
from fasttucker.io.arrays import counting_axes
from fasttucker.io.entry_files import check_entry_format, write_entries
from fasttucker.io.form import Form
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent, Fitted, ReadOptions
from fasttucker.io.sentinels import find_sentinels
from fasttucker.io.source import Fill, round_into
from fasttucker.io.text.cells import first_rows
from fasttucker.io.text.delimited import Dialect
from fasttucker.io.text.numbers import (
    decimal_places,
    is_marker,
    without_markers,
)

_ALWAYS_FEW_ROWS, _ROWS_PER_ENTRY = 1_000_000, 100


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


def check_spread(source: EntrySource, fitted: Fitted | None) -> EntrySource:
    """A model has numbers for each row of a mode, so one mistyped index could take all memory."""
    data = source.data
    known = max(map(len, fitted.axes)) if fitted else 0
    if max(data.shape) > (limit := known + max(_ALWAYS_FEW_ROWS, _ROWS_PER_ENTRY * len(data))):
        raise ValueError(
            f"mode {np.argmax(data.shape)} would have {max(data.shape):,} rows, over the limit of "
            f"{limit:,} for {len(data):,} entries; if its numbers are labels, add a header"
        )
    return source
