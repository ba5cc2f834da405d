"""A direct route for the commonest frame: a row for each time, and columns of floats."""

from functools import cached_property

import numpy as np
import pandas as pd

from fasttucker.io.form import Form
from fasttucker.io.labels.axes import Axis, Labels
from fasttucker.io.labels.building import sorted_axis
from fasttucker.io.options import ReadOptions, as_list
from fasttucker.io.source import Fill, round_into
from fasttucker.io.tables.frames import FrameSource
from fasttucker.io.text.cells import index_as_columns, with_text_names
from fasttucker.io.text.numbers import without_markers


class WideSource(FrameSource):
    """Gives what `FrameSource` would, without looking at the columns one by one."""

    @classmethod
    def of(cls, frame: pd.DataFrame, layout: ReadOptions) -> "WideSource | None":
        index = frame.index
        if not isinstance(index, pd.DatetimeIndex) or not frame.size:
            return None
        time = "index" if index.name is None else str(index.name).strip()
        names = [str(name).strip() for name in frame.columns.tolist()]
        form = layout.fitted.form if layout.fitted else Form()
        types = set(frame.dtypes.tolist())
        if (
            any(as_list(given) not in ([], [time]) for given in (layout.modes, layout.time))
            or [str(name).strip() for name in as_list(layout.value)] not in ([], names)
            or len({time, "", *names}) < len(names) + 2
            or types not in ({np.dtype(np.float64)}, {np.dtype(np.float32)})
            or index.hasnans
            or not index.is_unique
            or not {*(form.others or ()), *form.categories}.isdisjoint(names)
        ):
            return None
        values = frame.to_numpy()
        return None if np.isinf(values).any() else cls(frame, layout, time, names, values)

    def __init__(
        self,
        frame: pd.DataFrame,
        layout: ReadOptions,
        time: str,
        names: list[str],
        values: np.ndarray,
    ) -> None:
        self._original, self._array, self._levels = frame, values, 1
        self.dialect, self.notes, self.decimal, self.value_columns = None, [], ".", names
        self.values = without_markers(values, layout.missing).astype(np.float64)
        self.fitted = layout.fitted.form if layout.fitted else None
        self.rows = np.arange(len(frame))
        moments = pd.DatetimeIndex(frame.index).as_unit("us")
        axis = Axis(time, "date", Labels(moments), (time,), time=True)
        axis, rows = sorted_axis(axis, moments, layout.fitted_axis(time))
        self.codes = rows.astype(np.int32)[:, None]
        self.data = self._observations([axis], layout, Form(others=[]))

    @cached_property
    def frame(self) -> pd.DataFrame:  # type: ignore[override]
        return with_text_names(index_as_columns(self._original)[0])

    @cached_property
    def header(self) -> pd.Index:  # type: ignore[override]
        return self._original.columns.to_flat_index().insert(0, self.data.axes[0].name)

    def filled(self, fill: Fill) -> pd.DataFrame:
        lines = np.full(self.data.shape[0], -1)
        lines[self.codes[:, 0]] = self.rows
        lines = lines[fill.indices[:, 0]]
        if fill.marks or fill.interval or (lines < 0).any():
            return super().filled(fill)
        values, original = self._array.copy(), self._original
        values[lines, fill.indices[:, 1]] = round_into(fill.values, values.dtype)
        return pd.DataFrame(values, original.index, original.columns, copy=False)
