"""A file of coordinates to predict, and the same file with the answers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fasttucker.data.observations import as_indices, check_range
from fasttucker.io import write
from fasttucker.io.formats import arrays, tables
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.queries import locate
from fasttucker.io.notes import naming
from fasttucker.io.options import ReadOptions
from fasttucker.io.schema import Schema
from fasttucker.io.sources.entries import read_entries, write_entries
from fasttucker.io.text import categories, cells, numbers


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
        self._shape = tuple(map(len, axes))
        self._names = [schema.value]
        self._categories = schema.categories
        # Bare numbers count as they did in the file that the model was fitted to.
        self._start = axes[0].labels[0] if axes[0].kind == "index" else 0
        if layout.day_first is not None:
            axes = [replace(axis, day_first=layout.day_first) for axis in axes]
        with naming(path):
            if write.format_of(path) in write.ARRAYS:
                file = tables.TableFile(None)
                found = arrays.read_arrays(path)
                indices = as_indices(found.get("indices", found.get("tensor")), len(axes))
            elif (file := tables.read_table(path, layout)).frame is not None:
                frame = file.flat[~cells.empty_rows(file.flat)]
                file = file._replace(frame=frame, indexed=False)
                *others, last = axes
                if last.of_columns and not cells.find_column(last.name, frame):
                    # Each row asks for all the fitted value columns.
                    self._names = list(map(str, last.labels))
                    rows = locate(others, frame, unknown).repeat(len(last), 0)
                    indices = np.c_[rows, np.arange(len(rows)) % len(last)]
                else:
                    indices = locate(axes, frame, unknown)
            elif any(axis.kind != "index" for axis in axes):
                names = ", ".join(name for axis in axes for name in axis.columns)
                raise ValueError(f"the model has labels, so start with a header: {names}")
            else:
                indices = read_entries(path, file.dialect, layout, len(axes), self._start)[0]
            if file.frame is None:
                check_range(indices, self._shape)
        self.indices = indices
        self._file = file

    def check_output(self, path: Path, interval: bool) -> None:
        write.check_output(path, "entries" if self._file.frame is None else "a table", interval)

    def write(self, path: Path, values: np.ndarray, *interval: np.ndarray) -> None:
        frame, _, dialect, *_ = self._file
        if frame is None:
            names = "shape", "indices", "values", "low", "high"
            found = dict(zip(names, (self._shape, self.indices, values, *interval), strict=False))
            return write_entries(path, found, dialect, self._start)
        comma = dialect and dialect.separator == ";" and write.format_of(path) in write.TEXT
        answers = np.reshape([values, *interval], (1 + len(interval), -1, len(self._names))).T
        added = {}
        for fitted, own in zip(self._names, answers, strict=True):
            name = fitted + "_predicted" * (fitted in frame)
            columns = [numbers.spell_numbers(x, None, ",") if comma else x for x in own.T]
            if known := self._categories.get(fitted):
                columns = [categories.decode(own[:, 0], known, pd.Series([""]))]
            for suffix, column in zip(("", "_low", "_high"), columns, strict=False):
                added[cells.fresh_name(name + suffix, frame)] = column
        frame = pd.concat([frame, pd.DataFrame(added).set_axis(frame.index)], axis=1)
        tables.write_table(frame, path, self._file)
