"""Dense arrays with gaps: NumPy, masked, torch and xarray, and the files that hold them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io

from fasttucker.checks import MAX_MODES, MIN_MODES
from fasttucker.data.observations import to_numpy
from fasttucker.io import gaps
from fasttucker.io.atomic import atomic
from fasttucker.io.form import Form
from fasttucker.io.labels.axes import Axis, Rows
from fasttucker.io.labels.building import build_axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent, ReadOptions, as_list
from fasttucker.io.source import Fill, round_into
from fasttucker.io.text.cells import first_rows, fresh_name
from fasttucker.io.text.numbers import is_marker
from fasttucker.io.write import check_format, format_of, write_npz


def counting_axes(shape: tuple[int, ...], layout: ReadOptions, start: int = 0) -> list[Axis]:
    """Axes for data without labels, of which the user may have called some time."""
    if layout.modes is not None:
        raise ValueError("modes name a table's columns, and this is not a table")
    time = [part for mode in as_list(layout.time) for part in str(mode).split(",")]
    if not set(time) <= set(map(str, range(len(shape)))):
        raise ValueError(f"time must be a mode from 0 to {len(shape) - 1}, not {layout.time!r}")
    return [
        replace(Axis.counting(mode, size, start), time=str(mode) in time)
        for mode, size in enumerate(shape)
    ]


class ArraySource:
    """`name` is the array's variable in a file, and `others` are that file's other variables."""

    def __init__(
        self,
        array: Any,
        layout: ReadOptions,
        name: str = "tensor",
        others: dict[str, Any] | None = None,
    ) -> None:
        self._original, self._name, self._others = array, name, others or {}
        self._values = values = to_numpy(array)
        if values.dtype.kind not in "biuf":
            raise TypeError(f"the array must hold real numbers, not {values.dtype}")
        if not MIN_MODES <= values.ndim <= MAX_MODES or not values.size:
            limits = f"{MIN_MODES} to {MAX_MODES} modes, none of them empty"
            raise ValueError(f"the array must have {limits}, but its shape is {values.shape}")
        self._missing = np.isnan(values) | is_marker(values, layout.missing)
        if (infinite := np.isinf(values) & ~self._missing).any():
            place = tuple(np.argwhere(infinite)[0].tolist())
            raise ValueError(f"the value at {place} is infinite; NaN marks a missing one")
        axes, self._rows = self._axes(layout)
        known = ~self._missing
        self.data = Labelled(self._coordinates(known), values[known], axes, assume_unique=True)

    def gaps(self, extent: Extent) -> np.ndarray:
        count = np.count_nonzero(self._missing)
        gaps.check_size(int(count))
        if not count and not self._values.all():
            self.data.notes.append("nothing is missing; if 0 marks a gap, give --missing 0")
        return gaps.within_max_gap(self.data, self._coordinates(self._missing), extent.max_gap)

    def filled(self, fill: Fill) -> Any:
        original = self._original
        if hasattr(original, "detach"):
            result = original.detach().clone()
            plain = round_into(fill.values, self._values.dtype)
            result[self._cells(fill)] = result.new_tensor(plain)
            return result
        result = np.asanyarray(original).copy()
        if np.ma.isMaskedArray(result):
            result.soften_mask()
        result[self._cells(fill)] = round_into(fill.values, result.dtype)
        return original.copy(data=result) if hasattr(original, "dims") else result

    def form(self) -> Form:
        return self.data.form

    def check_output(self, path: Path, interval: bool) -> None:
        formats = (".npz", ".mat") if interval else (".npy", ".npz", ".mat")
        check_format(path, formats, "an array" + " with intervals" * interval)

    def write(self, path: Path, fill: Fill) -> None:
        extra = {"filled": np.ones(len(fill.values), bool)} if fill.marks else {}
        extra |= dict(zip(("low", "high"), fill.interval or (), strict=False))
        arrays = self._others | {self._name: self.filled(fill)}
        for suffix, values in extra.items() if format_of(path) != ".npy" else ():
            dense = np.full(self._values.shape, np.nan if suffix != "filled" else 0, values.dtype)
            dense[self._cells(fill)] = values
            arrays[fresh_name(f"{self._name}_{suffix}", arrays)] = dense
        with atomic(path) as draft:
            if format_of(path) == ".npz":
                write_npz(draft, arrays)
            elif format_of(path) == ".mat":
                scipy.io.savemat(draft, arrays, False, do_compression=True, long_field_names=True)
            else:
                with draft.open("wb") as file:
                    np.save(file, arrays[self._name])

    def _axes(self, layout: ReadOptions) -> tuple[list[Axis], list[Rows]]:
        """The axes, and the row on each of the array's positions along it."""
        array, shape = self._original, self._values.shape
        if not hasattr(array, "dims"):
            return counting_axes(shape, layout), [Rows(np.arange(size)) for size in shape]
        time = None if layout.time is None else [str(name) for name in as_list(layout.time)]
        if time and not set(time) <= set(map(str, array.dims)):
            raise ValueError(
                f"time must be one of the dimensions {array.dims}, not {layout.time!r}"
            )
        axes, rows = [], []
        for name in array.dims:
            is_time = None if time is None else str(name) in time
            layout = replace(layout, case_sensitive=True)
            labels = pd.DataFrame({str(name): array[name].to_index().to_flat_index()})
            axis, places = build_axis(labels, layout, is_time)
            if len(np.unique(places)) < len(places):
                raise ValueError(f"dimension {name!r} has the same label twice")
            axes.append(axis.given_as(places))
            rows.append(places)
        return axes, rows

    def _coordinates(self, mask: np.ndarray) -> np.ndarray:
        coordinates = np.empty((np.count_nonzero(mask), mask.ndim), np.int32)
        for mode, rows in enumerate(self._rows):
            along = rows.astype(np.int32).reshape(-1, *[1] * (mask.ndim - mode - 1))
            coordinates[:, mode] = np.broadcast_to(along, mask.shape)[mask]
        return coordinates

    def _cells(self, fill: Fill) -> tuple[np.ndarray, ...]:
        return tuple(
            first_rows(rows, size)[column]
            for rows, size, column in zip(self._rows, self.data.shape, fill.indices.T, strict=True)
        )
