"""Dense arrays with gaps: NumPy, masked and torch, and the files that hold them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fasttucker.checks import MAX_MODES
from fasttucker.data.observations import to_numpy
from fasttucker.io import gaps
from fasttucker.io.atomic import atomic
from fasttucker.io.form import Form
from fasttucker.io.labels.axes import Axis, Rows
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent, ReadOptions, as_list
from fasttucker.io.sentinels import find_sentinels
from fasttucker.io.source import Fill, round_into
from fasttucker.io.text.cells import first_rows, fresh_name
from fasttucker.io.text.numbers import is_marker
from fasttucker.io.write import check_format, format_of, write_npz


def counting_axes(shape: tuple[int, ...], layout: ReadOptions, start: int = 0) -> list[Axis]:
    """Axes for data without labels, of which the user may have called some time."""
    if layout.modes is not None:
        raise ValueError("`modes` name a table's columns, and this is not a table")
    time = [part for mode in as_list(layout.time) for part in str(mode).split(",")]
    if not set(time) <= set(map(str, range(len(shape)))):
        raise ValueError(f"`time` must be a mode from 0 to {len(shape) - 1}, not {layout.time!r}")
    if not time and layout.fitted:
        time = [str(mode) for mode, axis in enumerate(layout.fitted.axes) if axis.time]
    return [
        replace(Axis.counting(mode, size, start), time=str(mode) in time)
        for mode, size in enumerate(shape)
    ]


class ArraySource:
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
        self._original, self._name, self._others = array, name, others or {}
        values = to_numpy(array)
        self._shape, self._dtype = values.shape, values.dtype
        check_values(values)
        if values.ndim == 1:
            values, layout = values[:, None], replace(layout, time=layout.time or 0)
        rows = [Rows(np.arange(size)) for size in values.shape]
        self._read(
            values, counting_axes(values.shape, layout), rows, layout, Form(container="numpy")
        )

    def _read(
        self,
        values: np.ndarray,
        axes: list[Axis],
        rows: list[Rows],
        layout: ReadOptions,
        form: Form,
    ) -> None:
        """`rows` has the row on each axis of each position along it."""
        self._rows, self._missing = rows, np.isnan(values) | is_marker(values, layout.missing)
        if (infinite := np.isinf(values) & ~self._missing).any():
            place = tuple(np.argwhere(infinite)[0].tolist())
            raise ValueError(f"the value at {place} is infinite; NaN marks a missing one")
        known, notes = ~self._missing, list[str]()
        indices, numbers = self._coordinates(known), values[known]
        mode = len(axes) - 1 if axes[-1].of_columns and len(axes[-1]) > 1 else None
        marked, form = find_sentinels(indices, numbers, axes, mode, form, layout, notes)
        if len(marked):
            self._missing[np.unravel_index(np.flatnonzero(known)[marked], known.shape)] = True
            indices, numbers = np.delete(indices, marked, axis=0), np.delete(numbers, marked)
        self.data = Labelled(indices, numbers, axes, form, mode, notes, assume_unique=True)

    def gaps(self, extent: Extent) -> np.ndarray:
        count = np.count_nonzero(self._missing)
        gaps.check_size(int(count))
        if not count and not self.data.values.all():
            self.data.notes.append("nothing is missing; if 0 marks a gap, give `missing=0`")
        return gaps.within_max_gap(self.data, self._coordinates(self._missing), extent.max_gap)

    def filled(self, fill: Fill) -> Any:
        """With an interval, three arrays: the values, and its low and high ends."""
        cells = self._cells(fill.indices)[: len(self._shape)]
        arrays = [put(self._original, cells, x) for x in (fill.values, *(fill.interval or ()))]
        return tuple(arrays) if fill.interval else arrays[0]

    def form(self) -> Form:
        form, details = self.data.form, {"dtype": self._dtype.name, "dimensions": len(self._shape)}
        container = "torch" if hasattr(self._original, "detach") else "numpy"
        return replace(form, container=container, details=form.details | details)

    def check_output(self, path: Path, interval: bool) -> None:
        formats = (".npz", ".mat") if interval else (".npy", ".npz", ".mat")
        check_format(path, formats, "an array" + " with intervals" * interval)

    def write(self, path: Path, fill: Fill) -> None:
        cells = self._cells(fill.indices)[: len(self._shape)]
        arrays = self._others | {self._name: put(self._original, cells, fill.values)}
        for suffix, dense in extra_arrays(fill, cells, self._shape).items():
            arrays[fresh_name(f"{self._name}_{suffix}", arrays)] = dense
        with atomic(path) as draft:
            if format_of(path) == ".npz":
                write_npz(draft, arrays)
            elif format_of(path) == ".mat":
                import scipy.io

                scipy.io.savemat(draft, arrays, False, do_compression=True, long_field_names=True)
            else:
                with draft.open("wb") as file:
                    np.save(file, arrays[self._name])

    def _coordinates(self, mask: np.ndarray) -> np.ndarray:
        coordinates = np.empty((np.count_nonzero(mask), mask.ndim), np.int32)
        for mode, rows in enumerate(self._rows):
            along = rows.astype(np.int32).reshape(-1, *[1] * (mask.ndim - mode - 1))
            coordinates[:, mode] = np.broadcast_to(along, mask.shape)[mask]
        return coordinates

    def _cells(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(
            first_rows(rows, size)[column]
            for rows, size, column in zip(self._rows, self.data.shape, indices.T, strict=True)
        )


def check_values(values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf":
        raise TypeError(f"the array must hold real numbers, not {values.dtype}")
    if not 1 <= values.ndim <= MAX_MODES or not values.size:
        limits = f"1 to {MAX_MODES} modes, none of them empty"
        raise ValueError(f"the array must have {limits}, but its shape is {values.shape}")


def put(array: Any, cells: tuple[np.ndarray, ...], values: np.ndarray) -> Any:
    """A copy of an array or tensor, with the values in those cells."""
    if hasattr(array, "detach"):
        result = array.detach().clone()
        result[cells] = result.new_tensor(round_into(values, to_numpy(array[:0]).dtype))
        return result
    result = np.asanyarray(array).copy()
    if np.ma.isMaskedArray(result):
        result.soften_mask()
    result[cells] = round_into(values, result.dtype)
    return result


def extra_arrays(
    fill: Fill, cells: tuple[np.ndarray, ...], shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """The marks and the interval's ends, as far as they are asked for, by suffix."""
    extra = {"filled": np.ones(len(fill.values), bool)} if fill.marks else {}
    extra |= dict(zip(("low", "high"), fill.interval or (), strict=False))
    arrays = {}
    for suffix, values in extra.items():
        arrays[suffix] = np.full(shape, np.nan if suffix != "filled" else 0, values.dtype)
        arrays[suffix][cells] = values
    return arrays
