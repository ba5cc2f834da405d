"""A file of coordinates to predict, and the same file with the answers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fasttucker.data.observations import as_indices, check_range
from fasttucker.io.formats.arrays import read_arrays
from fasttucker.io.formats.entries import check_entry_format, read_entries, write_entries
from fasttucker.io.formats.tables import TableFile, read_table, write_table
from fasttucker.io.labels import queries
from fasttucker.io.labels.axes import Axis
from fasttucker.io.notes import naming
from fasttucker.io.options import ReadOptions
from fasttucker.io.schema import Schema
from fasttucker.io.text.categories import decode
from fasttucker.io.text.cells import empty_rows, fresh_name, index_as_columns, with_text_names
from fasttucker.io.text.numbers import spell_numbers
from fasttucker.io.write import ARRAYS, TABLES, TEXT, check_format, format_of


class Questions:
    """`indices` are the model's coordinates for a table of labels or a list of entries."""

    def __init__(
        self,
        path: Path,
        axes: Sequence[Axis],
        schema: Schema,
        layout: ReadOptions,
        unknown: bool = False,
    ) -> None:
        self._axes = axes
        self._names = [schema.value]
        self._categories = schema.categories
        # Bare numbers count as they did in the file that the model was fitted to.
        self._start = int(axes[0].labels[0]) if axes[0].kind == "index" else 0
        with naming(path):
            file = TableFile(None) if format_of(path) in ARRAYS else read_table(path, layout)
            if file.frame is not None:
                frame = index_as_columns(file.frame)[0] if file.indexed else file.frame
                file = file._replace(
                    frame=frame.drop(frame.index[empty_rows(frame)]), indexed=False
                )
                self.indices = self._locate(with_text_names(file.frame), layout.day_first, unknown)
            elif file.dialect is None:
                arrays = read_arrays(path)
                self.indices = as_indices(arrays.get("indices", arrays.get("tensor")), len(axes))
            elif any(axis.kind != "index" for axis in axes):
                names = ", ".join(name for axis in axes for name in axis.columns)
                raise ValueError(f"the model has labels, so start with a header: {names}")
            else:
                self.indices = read_entries(path, file.dialect, layout, len(axes), self._start)[0]
            if file.frame is None:
                check_range(self.indices, [len(axis) for axis in axes])
        self._file = file

    def check_output(self, path: Path, interval: bool) -> None:
        if self._file.frame is None:
            check_entry_format(path, interval)
        else:
            check_format(path, TABLES, "a table")

    def write(self, path: Path, values: np.ndarray, *interval: np.ndarray) -> None:
        ends = dict(zip(("low", "high"), interval, strict=False))
        frame = self._file.frame
        dialect = self._file.dialect
        if frame is None:
            shape = tuple(map(len, self._axes))
            write_entries(path, self.indices, values, shape, dialect, ends, self._start)
            return
        comma = dialect and dialect.separator == ";" and format_of(path) in TEXT
        added = {}
        for place, fitted in enumerate(self._names):
            name = fitted + "_predicted" * (fitted in frame.columns)
            for suffix, numbers in (
                {"": values} | {f"_{end}": x for end, x in ends.items()}
            ).items():
                own = numbers[place :: len(self._names)]
                column = spell_numbers(own, None, ",") if comma else pd.Series(own)
                if categories := self._categories.get(fitted):
                    column = decode(own, categories, pd.Series([""]))
                if not (categories and suffix):
                    added[fresh_name(name + suffix, frame.columns)] = column.set_axis(frame.index)
        write_table(pd.concat([frame, pd.DataFrame(added)], axis=1), path, self._file)

    def _locate(self, frame: pd.DataFrame, day_first: bool | None, unknown: bool) -> np.ndarray:
        """Without a column that says which, each row asks for all the fitted value columns."""
        *others, last = self._axes
        if not last.of_columns or queries.has_columns(last, frame):
            return queries.locate(self._axes, frame, day_first, True, unknown)
        self._names = [str(label) for label in last.labels]
        rows = np.repeat(queries.locate(others, frame, day_first, True, unknown), len(last), axis=0)
        return np.column_stack([rows, np.tile(np.arange(len(last)), len(frame))])
