"""A file of coordinates to predict, and the same file with the answers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fasttucker.data.observations import as_indices, check_range
from fasttucker.io.entries import check_entry_format, read_entries, write_entries
from fasttucker.io.labels import queries
from fasttucker.io.labels.axes import Axis
from fasttucker.io.options import ReadOptions
from fasttucker.io.read import ARRAYS, naming, read_arrays, read_table
from fasttucker.io.text.cells import empty_rows, fresh_name, with_text_names
from fasttucker.io.text.numbers import spell_numbers
from fasttucker.io.write import PARQUET, TEXT, check_format, format_of, write_table


class Questions:
    """`indices` are the model's coordinates for a table of labels or a list of entries."""

    def __init__(self, path: Path, axes: Sequence[Axis], value: str, layout: ReadOptions) -> None:
        self._axes, self._names = axes, [value]
        self._frame = self._dialect = None
        # Bare numbers count as they did in the file that the model was fitted to.
        self._start = int(axes[0].labels[0]) if axes[0].kind == "index" else 0
        with naming(path):
            if format_of(path) in ARRAYS:
                arrays = read_arrays(path)
                self.indices = as_indices(arrays.get("indices", arrays.get("tensor")), len(axes))
            else:
                self._frame, self._dialect, self._metadata = read_table(path, layout.encoding)
            if self._frame is not None:
                self._frame = self._frame.drop(self._frame.index[empty_rows(self._frame)])
                self.indices = self._locate(with_text_names(self._frame), layout.day_first)
            elif self._dialect is not None:
                if any(axis.kind != "index" for axis in axes):
                    names = ", ".join(name for axis in axes for name in axis.columns)
                    raise ValueError(f"the model has labels, so start with a header: {names}")
                self.indices = read_entries(path, self._dialect, layout, len(axes), self._start)[0]
            check_range(self.indices, [len(axis) for axis in axes])

    def check_output(self, path: Path, interval: bool) -> None:
        if self._frame is None:
            check_entry_format(path, interval)
        else:
            check_format(path, TEXT + PARQUET, "a table")

    def write(self, path: Path, values: np.ndarray, interval: Sequence[np.ndarray]) -> None:
        ends = dict(zip(("low", "high"), interval, strict=False))
        if self._frame is None:
            shape = tuple(map(len, self._axes))
            write_entries(path, self.indices, values, shape, self._dialect, ends, self._start)
            return
        frame, added = self._frame.reset_index(drop=True), {}
        comma = self._dialect is not None and self._dialect.separator == ";"
        for k, name in enumerate(self._names):
            name = name + "_predicted" * (name in frame.columns)
            for key, numbers in {
                name: values,
                **{f"{name}_{e}": x for e, x in ends.items()},
            }.items():
                column = numbers[k :: len(self._names)]
                spelled = comma and format_of(path) not in PARQUET
                added[fresh_name(key, frame.columns)] = (
                    spell_numbers(column, None, ",") if spelled else column
                )
        write_table(
            pd.concat([frame, pd.DataFrame(added)], axis=1), path, self._dialect, self._metadata
        )

    def _locate(self, frame: pd.DataFrame, day_first: bool | None) -> np.ndarray:
        """Without a column that says which, each row asks for all the fitted value columns."""
        *others, last = self._axes
        if not last.of_columns or queries.has_columns(last, frame):
            return queries.locate(self._axes, frame, day_first)
        self._names = [str(label) for label in last.labels]
        rows = np.repeat(queries.locate(others, frame, day_first), len(last), axis=0)
        return np.column_stack([rows, np.tile(np.arange(len(last)), len(frame))])
