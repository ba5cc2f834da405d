"""Dense arrays with gaps: NumPy, masked and torch, and the files that hold them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fasttucker.checks import MAX_MODES
from fasttucker.data.groups import first_rows
from fasttucker.data.observations import to_numpy
from fasttucker.io.fills import Fill, round_into
from fasttucker.io.formats.arrays import write_arrays
from fasttucker.io.gaps import check_size
from fasttucker.io.infer.sentinels import find_sentinels
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent, ReadOptions, as_list
from fasttucker.io.schema import ArrayTemplate, Schema
from fasttucker.io.source import Source
from fasttucker.io.text.cells import fresh_name
from fasttucker.io.text.numbers import without_markers
from fasttucker.io.write import ARRAYS, check_format


def counting_axes(shape: tuple[int, ...], layout: ReadOptions, start: int = 0) -> list[Axis]:
    """Axes for data without labels, of which the user may have called some time."""
    time = [part for mode in as_list(layout.time) for part in str(mode).split(",")]
    if not set(time) <= set(map(str, range(len(shape)))):
        raise ValueError(f"`time` must be a mode from 0 to {len(shape) - 1}, not {layout.time!r}")
    if not time and layout.fitted:
        time = [str(mode) for mode, axis in enumerate(layout.fitted.axes) if axis.time]
    return [
        replace(Axis.counting(mode, size, start), time=str(mode) in time)
        for mode, size in enumerate(shape)
    ]


class ArraySource(Source):
    """`name` is the array's variable in a file, and `others` are that file's other variables.

    An array of one dimension is one series in time.
    """

    def __init__(
        self,
        array: Any,
        layout: ReadOptions,
        name: str = "tensor",
        others: dict[str, Any] | None = None,
    ) -> None:
        self._original = array
        self._name = name
        self._others = others or {}
        values = to_numpy(array)
        check_values(values)
        template = ArrayTemplate(values.dtype.name, values.ndim)
        container = "torch" if hasattr(array, "detach") else "numpy"
        if values.ndim == 1:
            values = values[:, None]
            layout = replace(layout, time=layout.time or 0)
        schema = replace(layout.schema, container=container, array=template, others=None)
        rows = [np.arange(size) for size in values.shape]
        self._read(values, counting_axes(values.shape, layout), rows, layout, schema)

    def check_output(self, path: Path, interval: bool, *_: Any, **__: Any) -> None:
        check_format(path, ARRAYS[interval:], "an array" + " with intervals" * interval)

    def write(self, path: Path, fill: Fill) -> None:
        array = self._put(self._original, fill)
        arrays = self._others | {self._name: array}
        for suffix, dense in self._extra_arrays(fill, array.shape).items():
            arrays[fresh_name(f"{self._name}_{suffix}", arrays)] = dense
        write_arrays(path, arrays, self._name)

    def _read(
        self,
        values: np.ndarray,
        axes: list[Axis],
        rows: list[Any],
        layout: ReadOptions,
        schema: Schema,
    ) -> None:
        """`rows` has the row on each axis of each position along it."""
        self._rows = rows
        self.fitted = bool(layout.fitted)
        self._missing = np.isnan(without_markers(values, layout.markers))
        known = ~self._missing
        if (infinite := np.isinf(values) & known).any():
            place = tuple(np.argwhere(infinite)[0].tolist())
            raise ValueError(f"the value at {place} is infinite; NaN marks a missing one")
        mode = len(axes) - 1 if axes[-1].of_columns and len(axes[-1]) > 1 else None
        self.data = Labelled(self._coordinates(known), values[known], axes, schema, mode, True)
        if (marked := find_sentinels(self.data, mode, layout)).any():
            self._missing[known] = marked
            self.data = self.data.without(marked)

    def _missing_cells(self, extent: Extent, notes: list[str]) -> np.ndarray:
        count = np.count_nonzero(self._missing)
        check_size(int(count))
        if not count and not self.data.values.all():
            notes.append("nothing is missing; if 0 marks a gap, give `missing=0`")
        return self._coordinates(self._missing)

    def _render(self, fill: Fill) -> Any:
        """With an interval, three arrays: the values, and its low and high ends."""
        array = self._put(self._original, fill)
        ends = [self._put(array, replace(fill, values=end), False) for end in fill.ends.values()]
        return (array, *ends) if ends else array

    def _put(self, array: Any, fill: Fill, keep_totals: bool = True) -> Any:
        """A copy of an array or tensor, with the fill's values."""
        is_tensor = hasattr(array, "detach")
        result = array.detach().clone() if is_tensor else np.asanyarray(array).copy()
        dtype = to_numpy(result[:0]).dtype
        if np.ma.isMaskedArray(result):
            result.soften_mask()
        values = round_into(
            fill.rounded(self.data, keep_totals and dtype.kind != "f").values, dtype
        )
        result[self._cells(fill, result.ndim)] = result.new_tensor(values) if is_tensor else values
        return result

    def _extra_arrays(self, fill: Fill, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """The marks and the interval's ends, as far as they are asked for, by suffix."""
        arrays = {}
        if fill.marks:
            arrays["filled"] = np.zeros(shape, bool)
            arrays["filled"][self._cells(fill, len(shape))] = True
        return arrays | {
            suffix: self._put(np.full(shape, np.nan), replace(fill, values=end))
            for suffix, end in fill.ends.items()
        }

    def _coordinates(self, mask: np.ndarray) -> np.ndarray:
        coordinates = np.empty((np.count_nonzero(mask), mask.ndim), np.int32)
        for mode, rows in enumerate(self._rows):
            along = rows.astype(np.int32).reshape(-1, *[1] * (mask.ndim - mode - 1))
            coordinates[:, mode] = np.broadcast_to(along, mask.shape)[mask]
        return coordinates

    def _cells(self, fill: Fill, dimensions: int) -> tuple[np.ndarray, ...]:
        return tuple(
            first_rows(self._rows[mode], self.data.shape[mode])[fill.indices[:, mode]]
            for mode in range(dimensions)
        )


def check_values(values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf":
        raise TypeError(f"the array must hold real numbers, not {values.dtype}")
    if not 1 <= values.ndim <= MAX_MODES or not values.size:
        limits = f"1 to {MAX_MODES} modes, none of them empty"
        raise ValueError(f"the array must have {limits}, but its shape is {values.shape}")
