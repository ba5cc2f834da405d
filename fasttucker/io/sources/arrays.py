"""Dense arrays with gaps: NumPy, masked and torch, and the files that hold them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fasttucker.checks import MAX_MODES
from fasttucker.data.observations import to_numpy
from fasttucker.io.formats.arrays import write_arrays
from fasttucker.io.gaps import check_size
from fasttucker.io.infer.sentinels import drop_sentinels
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent, ReadOptions, as_list
from fasttucker.io.schema import ArrayTemplate
from fasttucker.io.source import Fill, Source, round_into
from fasttucker.io.text import fresh_name, without_markers


def counting_axes(shape: tuple[int, ...], layout: ReadOptions, start: int = 0) -> list[Axis]:
    """Axes for data without labels, of which the user may have called some time."""
    time = {part for mode in as_list(layout.time) for part in str(mode).split(",")}
    if time - set(map(str, range(len(shape)))):
        raise ValueError(f"`time` must be a mode from 0 to {len(shape) - 1}, not {layout.time!r}")
    time = time or {str(mode) for mode, axis in enumerate(layout.fitted) if axis.time}
    return [
        Axis.counting(f"mode{mode}", size, start, time=str(mode) in time)
        for mode, size in enumerate(shape)
    ]


class ArraySource(Source):
    """`name` is the array's variable in a file, and `others` are that file's other variables.

    An array of one dimension is one series in time.
    """

    kind = "an array"

    def __init__(
        self, array: Any, layout: ReadOptions, name: str = "tensor", others: Any = ()
    ) -> None:
        self._original = array
        self._name = name
        self._others = dict(others)
        values = to_numpy(array)
        check_values(values)
        self._whole = "float" not in str(getattr(array, "dtype", values.dtype))
        template = ArrayTemplate(values.dtype.name, values.ndim)
        container = "torch" if hasattr(array, "detach") else "numpy"
        if values.ndim == 1:
            values = values[:, None]
            layout = replace(layout, time=layout.time or 0)
        built = [(axis, np.arange(len(axis))) for axis in counting_axes(values.shape, layout)]
        self._read(values, built, layout, container=container, array=template)

    def write(self, path: Path, fill: Fill) -> None:
        array, extra = self._filled(fill)
        arrays = self._others | {self._name: array}
        for suffix, dense in extra.items():
            arrays[fresh_name(f"{self._name}_{suffix}", arrays)] = dense.reshape(array.shape)
        write_arrays(path, arrays, self._name)

    def _read(self, values: np.ndarray, built: Any, layout: ReadOptions, **changes: Any) -> None:
        """`built` has each axis, with the row on it of each position along its dimension."""
        axes, self._rows = zip(*built, strict=True)
        self.fitted = bool(layout.fitted)
        self._missing = np.isnan(without_markers(values, layout.markers))
        known = ~self._missing
        for place in np.argwhere(np.isinf(values) & known).tolist():
            raise ValueError(f"the value at {tuple(place)} is infinite; NaN marks a missing one")
        mode = len(axes) - 1 if axes[-1].of_columns and len(axes[-1]) > 1 else None
        schema = replace(layout.schema, others=None, **changes)
        self.data = Labelled(self._coordinates(known), values[known], axes, schema, mode)
        if (marked := drop_sentinels(self.data, mode, layout)).any():
            self._missing[known] = marked

    def _missing_cells(self, extent: Extent, notes: list[str]) -> np.ndarray:
        check_size(count := self._missing.sum())
        if not count and 0 in self.data.values:
            notes.append("nothing is missing; if 0 marks a gap, give `missing=0`")
        return self._coordinates(self._missing)

    def _render(self, fill: Fill) -> Any:
        """With an interval, three arrays: the values, and its low and high ends."""
        array, extra = self._filled(fill)
        return (array, *(put(array, extra[end]) for end in fill.ends)) if fill.ends else array

    def _filled(self, fill: Fill) -> tuple[Any, dict[str, np.ndarray]]:
        values, extra = self._spread(fill, self._whole)
        return put(self._original, values), extra

    def _spread(self, fill: Fill, whole: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The fills, laid out as the values were and with NaN in all other cells, and any marks
        and ends of intervals, by suffix."""

        def spread(numbers: np.ndarray) -> np.ndarray:
            dense = np.full(self.data.shape, np.nan)
            dense[*fill.indices.T] = numbers
            return np.where(self._missing, dense[np.ix_(*self._rows)], np.nan)

        values = spread(fill.rounded(self.data, whole))
        marks = {"filled": ~np.isnan(values)} if fill.marks else {}
        return values, marks | {suffix: spread(end) for suffix, end in fill.ends.items()}

    def _coordinates(self, mask: np.ndarray) -> np.ndarray:
        grids = np.meshgrid(*map(np.int32, self._rows), indexing="ij", copy=False)
        return np.column_stack([grid[mask] for grid in grids])


def put(array: Any, numbers: np.ndarray) -> Any:
    """A copy of an array or tensor, with all of the numbers that are not NaN."""
    is_tensor = hasattr(array, "detach")
    result = array.detach().clone() if is_tensor else np.asanyarray(array).copy()
    if np.ma.isMaskedArray(result):
        result.soften_mask()
    cells = ~np.isnan(numbers)
    values = round_into(numbers[cells], to_numpy(result[:0]).dtype)
    result[cells.reshape(result.shape)] = result.new_tensor(values) if is_tensor else values
    return result


def check_values(values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf":
        raise TypeError(f"the array must hold real numbers, not {values.dtype}")
    if not 1 <= values.ndim <= MAX_MODES or not values.size:
        limits = f"1 to {MAX_MODES} modes, none of them empty"
        raise ValueError(f"the array must have {limits}, but its shape is {values.shape}")
