"""xarray's DataArray and Dataset, and netCDF files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.atomic import atomic
from fasttucker.io.formats.netcdf import write_netcdf
from fasttucker.io.infer.axes import Built, axis_notes, build_axis
from fasttucker.io.labels.axes import Axis
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions, as_list
from fasttucker.io.schema import ArrayTemplate, Schema
from fasttucker.io.source import Fill
from fasttucker.io.sources.arrays import ArraySource, check_values, put
from fasttucker.io.text import fresh_name, is_measure, listing, time_rank


class XarraySource(ArraySource):
    """A Dataset's variables that share their dimensions are one more mode, the last.

    `origin` is the file that it was read from.
    """

    kind = "labelled arrays"
    names_series = True

    def __init__(self, data: Any, layout: ReadOptions, origin: Path | None = None) -> None:
        self._original = data
        self._origin = origin
        fitted = layout.fitted_columns
        if hasattr(data, "data_vars"):
            names = _variables(data, layout)
            changes = {"value": "value" if names[1:] else str(names[0]), "container": "dataset"}
        else:
            name = "value" if data.name in (None, *data.coords) else data.name
            names = fitted if len(fitted) == 1 else [name]
            changes = {"name": data.name and str(data.name), "container": "dataarray"}
            data = data.to_dataset(name=names[0])
        self._dataset = data
        self._names = names
        self._dims = dims = data[names[0]].dims
        arrays = [data[name].transpose(*dims).values for name in names]
        check_values(values := arrays[0])
        time = set(map(str, as_list(layout.time)))
        if time - set(map(str, dims)):
            raise ValueError(f"`time` must be one of the dimensions {dims}, not {layout.time!r}")
        built = [_axis(data, dim, layout, str(dim) in time if time else None) for dim in dims]
        if names[1:] or fitted or len(dims) == 1:
            values = np.stack(arrays, -1)
            built.append((Axis.of_variables("variable", names), np.arange(len(names))))
        self._read(values, built, layout, **changes)
        self.data.notes += axis_notes(self.data.axes)
        if any(np.bincount(rows).max() > 1 for rows in self._rows):  # Two times share a step.
            self.data.average_duplicates()
        # Numbers along one dimension, such as each station's latitude, are features.
        for mode, dim in enumerate(dims if dims[1:] else ()):
            if columns := [
                own.values
                for name, own in data.variables.items()
                if own.dims == (dim,) != (name,)
                and own.dtype.kind in "iuf"
                and is_measure(str(name))
            ]:
                table = np.full((self.data.shape[mode], len(columns)), np.nan)
                table[self._rows[mode]] = np.transpose(columns)
                self.data.features[mode] = table
        left = [name for name in data if name not in names and _has_gaps(data[name])]
        if left and layout.value is None:
            note = f"did not fill {listing(left)}, of flags or of other dimensions"
            self.data.notes.append(Assumption(f"{note}; `value` names what to fill"))

    def schema(self) -> Schema:
        own = self._dataset[self._names]
        time = {axis.name for axis in self.data.axes if axis.time}
        template = ArrayTemplate(
            variables={str(n): [x.dtype.name, _text_attrs(x)] for n, x in own.items()},
            types={str(n): own[n].dtype.name for n in own.indexes if own[n].dtype.kind in "iufMm"},
            coords={
                str(name): [x.dims, x.values.tolist(), _text_attrs(x)]
                for name, x in own.coords.items()
                if time.isdisjoint(x.dims)
                and pd.api.types.infer_dtype(x.values.ravel()) in ("string", "integer", "floating")
            },
        )
        return replace(super().schema(), array=template)

    def write(self, path: Path, fill: Fill) -> None:
        with atomic(path) as draft:
            if not self._origin:
                self._filled(fill).to_netcdf(draft, engine="netcdf4")
            elif clipped := write_netcdf(self._filled(fill), self._dataset, self._origin, draft):
                note = f"clipped {clipped:,} fills to the range that the file holds"
                self.data.notes.append(f"{note}; widen its packing or valid range to keep them")

    def _render(self, fill: Fill) -> Any:
        """A DataArray becomes a Dataset if it gains marks or an interval."""
        dataset = self._filled(fill)
        if self._dataset is self._original or len(dataset) > 1:
            return dataset
        return self._original.copy(data=dataset[self._names[0]].data)

    def _filled(self, fill: Fill) -> Any:
        dataset = self._dataset.copy()
        olds = [dataset[name] for name in self._names]
        whole = [old.encoding.get("whole") or old.dtype.kind != "f" for old in olds]
        values, extra = self._spread(fill, np.take(whole, fill.indices[:, -1], mode="clip"))
        for place, old in enumerate(olds):
            own = (..., place) if values.ndim > old.ndim else ...
            array = old.transpose(*self._dims)
            dataset[old.name] = array.copy(data=put(array.values, values[own])).transpose(*old.dims)
            for suffix, dense in extra.items():
                dataset[fresh_name(f"{old.name}_{suffix}", dataset)] = self._dims, dense[own]
        return dataset


def _axis(dataset: Any, dim: Any, layout: ReadOptions, time: bool | None) -> Built:
    name = str(dim)
    if (index := dataset.indexes.get(dim)) is None:
        size = dataset.sizes[dim]
        time = time_rank(name) > 0 if time is None else time
        return Axis.counting(name, size, columns=(name,), time=time), np.arange(size)
    if index.has_duplicates:
        raise ValueError(f"dimension {name!r} has the same label twice")
    axis, rows = build_axis(pd.DataFrame({name: index.to_flat_index()}), layout, time)
    return axis.given_as(rows), rows


def _variables(dataset: Any, layout: ReadOptions) -> list[Any]:
    """Those named, or else all that have the dimensions of the largest."""
    numeric = {name: x for name, x in dataset.items() if x.dtype.kind in "biuf" and x.ndim}
    names = [
        n
        for own in as_list(layout.value)
        for n in ([own] if own in dataset else str(own).split(","))
    ]
    if not numeric or set(names) - set(numeric):
        raise ValueError(
            f"`value` must name variables of numbers; it has {listing(numeric) or 'none'}"
        )
    if not names:
        # Bounds and flags are no readings, and what an earlier run added is no new variable.
        spare = {x.attrs.get("bounds") for x in dataset.coords.values()}
        spare |= {n for n, x in numeric.items() if {"flag_values", "flag_masks"} & {*x.attrs}}
        spare |= {f"{name}_{end}" for name in numeric for end in ("filled", "low", "high")}
        names = [name for name in numeric if name not in spare] or list(numeric)
        largest = max(names, key=lambda name: (numeric[name].size, bool(_has_gaps(numeric[name]))))
        names = [name for name in names if set(numeric[name].dims) == set(numeric[largest].dims)]
    if len({frozenset(numeric[name].dims) for name in names}) > 1:
        raise ValueError(f"{listing(names)} differ in their dimensions; fill them one by one")
    return names


def _has_gaps(array: Any) -> Any:
    return array.dtype.kind == "f" and array.ndim and array.count() < array.size


def _text_attrs(array: Any) -> dict[str, str]:
    return {key: x for key, x in array.attrs.items() if isinstance(x, str)}
