"""A file of coordinates to predict, and the same file with the answers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fasttucker.data.observations import as_indices, check_range
from fasttucker.io.entry_files import check_entry_format, read_entries, write_entries
from fasttucker.io.files import ARRAYS, naming, read_arrays, read_table
from fasttucker.io.form import Form
from fasttucker.io.labels import queries
from fasttucker.io.labels.axes import Axis
from fasttucker.io.options import ReadOptions
from fasttucker.io.tables.categories import decode
from fasttucker.io.text.cells import empty_rows, fresh_name, index_as_columns, with_text_names
from fasttucker.io.text.numbers import spell_numbers
from fasttucker.io.write import TABLES, TEXT, check_format, format_of, write_table


class Questions:
    """`indices` are the model's coordinates for a table of labels or a list of entries."""

    def __init__(self, path: Path, axes: Sequence[Axis], form: Form, layout: ReadOptions) -> None:
        self._axes, self._names, self._categories = axes, [form.value], form.categories
        self._frame = self._dialect = None
        # Bare numbers count as they did in the file that the model was fitted to.
        self._start = int(axes[0].labels[0]) if axes[0].kind == "index" else 0
        with naming(path):
            if format_of(path) in ARRAYS:
                arrays = read_arrays(path)
                self.indices = as_indices(arrays.get("indices", arrays.get("tensor")), len(axes))
            else:
                frame, self._dialect, self._metadata, indexed = read_table(path, layout)
                self._frame = index_as_columns(frame)[0] if frame is not None and indexed else frame
            if self._frame is not None:
                self._frame = self._frame.drop(self._frame.index[empty_rows(self._frame)])
                self.indices = self._locate(with_text_names(self._frame), layout.day_first)
            elif self._dialect is not None:
                if any(axis.kind != "index" for axis in axes):
                    names = ", ".join(name for axis in axes for name in axis.columns)
                    raise ValueError(f"the model has labels, so start with a header: {names}")
                self.indices = read_entries(path, self._dialect, layout, len(axes), self._start)[0]
            if self._frame is None:
                check_range(self.indices, [len(axis) for axis in axes])

    def check_output(self, path: Path, interval: bool) -> None:
        if self._frame is None:
            check_entry_format(path, interval)
        else:
            check_format(path, TABLES, "a table")

    def write(self, path: Path, values: np.ndarray, *interval: np.ndarray) -> None:
        ends = dict(zip(("low", "high"), interval, strict=False))
        if self._frame is None:
            shape = tuple(map(len, self._axes))
            write_entries(path, self.indices, values, shape, self._dialect, ends, self._start)
            return
        frame, added = self._frame.reset_index(drop=True), {}
        comma = self._dialect is not None and self._dialect.separator == ";"
        for k, fitted in enumerate(self._names):
            name, own = (
                fitted + "_predicted" * (fitted in frame.columns),
                slice(k, None, len(self._names)),
            )
            if categories := self._categories.get(fitted):
                added[fresh_name(name, frame.columns)] = decode(
                    values[own], categories, pd.Series([""])
                )
                continue
            for suffix, numbers in {
                "": values,
                **{f"_{end}": x for end, x in ends.items()},
            }.items():
                spelled = comma and format_of(path) in TEXT
                column = (
                    spell_numbers(numbers[own], None, ",") if spelled else pd.Series(numbers[own])
                )
                added[fresh_name(name + suffix, frame.columns)] = column
        write_table(
            pd.concat([frame, pd.DataFrame(added)], axis=1), path, self._dialect, self._metadata
        )

    def _locate(self, frame: pd.DataFrame, day_first: bool | None) -> np.ndarray:
        """Without a column that says which, each row asks for all the fitted value columns."""
        *others, last = self._axes
        if not last.of_columns or queries.has_columns(last, frame):
            return queries.locate(self._axes, frame, day_first, ahead=True)
        self._names = [str(label) for label in last.labels]
        rows = np.repeat(queries.locate(others, frame, day_first, ahead=True), len(last), axis=0)
        return np.column_stack([rows, np.tile(np.arange(len(last)), len(frame))])
