"""xarray's DataArray and Dataset, and netCDF files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.atomic import atomic
from fasttucker.io.fills import Fill
from fasttucker.io.formats.netcdf import write_netcdf
from fasttucker.io.infer.axes import axis_notes, build_axis
from fasttucker.io.labels.axes import Axis, Rows
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions, as_list
from fasttucker.io.schema import Schema
from fasttucker.io.sources.arrays import ArraySource, check_values
from fasttucker.io.text.cells import fresh_name, listing
from fasttucker.io.text.names import is_identifier, time_rank
from fasttucker.io.write import check_format


class XarraySource(ArraySource):
    """A Dataset's variables that share their dimensions are one more mode, the last.

    `origin` is the file that it was read from.
    """

    names_series = True

    def __init__(self, data: Any, layout: ReadOptions, origin: Path | None = None) -> None:
        self._original = data
        self._origin = origin
        fitted = layout.fitted.axes[-1] if layout.fitted else None
        if hasattr(data, "data_vars"):
            self._dataset = data
            self._names = names = _variables(data, layout)
            value = str(names[0]) if len(names) == 1 else "value"
            schema = replace(layout.schema, value=value, container="dataset", others=None)
        else:
            name = "value" if data.name is None or data.name in data.coords else data.name
            name = fitted.labels[0] if fitted and fitted.of_columns and len(fitted) == 1 else name
            self._dataset = data.to_dataset(name=name)
            self._names = names = [name]
            own = None if data.name is None else str(data.name)
            schema = replace(layout.schema, name=own, container="dataarray", others=None)
        self._dims = self._dataset[names[0]].dims
        arrays = [self._dataset[name].transpose(*self._dims).to_numpy() for name in names]
        check_values(values := arrays[0])
        axes, rows = self._axes(layout)
        if len(names) > 1 or len(axes) == 1 or (fitted and fitted.of_columns):
            values = np.stack(arrays, axis=-1)
            axes.append(Axis.of_variables("variable", [str(name) for name in names]))
            rows.append(Rows(np.arange(len(names))))
        self._read(values, axes, rows, layout, schema)
        self.data.features = self._features()
        self.data.notes += axis_notes(axes)
        left = [n for n, x in self._dataset.items() if n not in names and _has_gaps(x)]
        if left and layout.value is None:
            note = f"did not fill {listing(left)}, of flags or of other dimensions"
            self.data.notes.append(Assumption(f"{note}; `value` names what to fill"))

    def schema(self) -> Schema:
        schema = super().schema()
        dataset = self._dataset
        time = {self.data.axes[mode].name for mode in self.data.time_modes}
        template = replace(
            schema.array,
            variables={
                str(n): [dataset[n].dtype.name, _text_attrs(dataset[n])] for n in self._names
            },
            types={
                str(d): dataset[d].dtype.name
                for d in self._dims
                if d in dataset.coords and dataset[d].dtype.kind in "iufMm"
            },
            coords={
                str(name): [x.dims, x.values.tolist(), _text_attrs(x)]
                for name, x in dataset[self._names].coords.items()
                if time.isdisjoint(x.dims)
                and pd.api.types.infer_dtype(x.values.ravel()) in ("string", "integer", "floating")
            },
        )
        return replace(schema, array=template)

    def check_output(self, path: Path, *_: Any, **__: Any) -> None:
        check_format(path, (".nc",), "labelled arrays")

    def write(self, path: Path, fill: Fill) -> None:
        with atomic(path) as draft:
            if self._origin is None:
                self._filled(fill).to_netcdf(draft, engine="netcdf4")
            elif clipped := write_netcdf(self._filled(fill), self._dataset, self._origin, draft):
                self.data.notes.append(
                    f"clipped {clipped:,} fills to the range that the file holds"
                )

    def _render(self, fill: Fill) -> Any:
        """A DataArray becomes a Dataset if it gains marks or an interval."""
        dataset = self._filled(fill)
        if self._dataset is self._original or len(dataset.data_vars) > 1:
            return dataset
        return self._original.copy(data=dataset[self._names[0]].data)

    def _filled(self, fill: Fill) -> Any:
        dataset = self._dataset.copy()
        for place, name in enumerate(self._names):
            own = fill.take(fill.indices[:, -1] == place) if self._names[1:] else fill
            old = dataset[name]
            own = own.rounded(self.data, old.encoding.get("whole"))
            array = old.transpose(*self._dims)
            dataset[name] = array.copy(data=self._put(array.to_numpy(), own)).transpose(*old.dims)
            for suffix, dense in self._extra_arrays(own, array.shape).items():
                dataset[fresh_name(f"{name}_{suffix}", dataset.variables)] = (self._dims, dense)
        return dataset

    def _axes(self, layout: ReadOptions) -> tuple[list[Axis], list[Rows]]:
        time = [str(name) for name in as_list(layout.time)]
        if not set(time) <= set(map(str, self._dims)):
            raise ValueError(f"`time` must be one of the dimensions {self._dims}, not {time[0]!r}")
        axes = []
        rows = []
        for dim in self._dims:
            name = str(dim)
            size = self._dataset.sizes[dim]
            is_time = name in time if time else None
            if dim in self._dataset.indexes:
                labels = pd.DataFrame({name: self._dataset.indexes[dim].to_flat_index()})
                axis, places = build_axis(labels, layout, is_time)
                if axis.grid and len(np.unique(places)) < size:
                    # Two cells cannot share a step, as two rows of a table can.
                    axis, places = build_axis(labels, layout, is_time, series=0)
            else:
                timed = bool(is_time if time else time_rank(name) is not None)
                axis = replace(Axis.counting(0, size), name=name, columns=(name,), time=timed)
                places = Rows(np.arange(size))
            if len(np.unique(places)) < size:
                raise ValueError(f"dimension {name!r} has the same label twice")
            axes.append(axis.given_as(places))
            rows.append(places)
        return axes, rows

    def _features(self) -> dict[int, np.ndarray]:
        """Coordinates and variables of one dimension, such as each station's latitude."""
        features = {}
        for mode, dim in enumerate(self._dims if len(self._dims) > 1 else ()):
            columns = [
                variable.to_numpy()
                for name, variable in self._dataset.variables.items()
                if variable.dims == (dim,) and name != dim and variable.dtype.kind in "iuf"
                if not is_identifier(str(name)) and time_rank(str(name)) is None
            ]
            if columns:
                features[mode] = np.full((self.data.shape[mode], len(columns)), np.nan)
                features[mode][self._rows[mode]] = np.column_stack(columns)
        return features


def _variables(dataset: Any, layout: ReadOptions) -> list[Any]:
    """Those named, or else all that have the dimensions of the largest."""
    numeric = {name: x for name, x in dataset.items() if x.dtype.kind in "biuf" and x.ndim}
    names = as_list(layout.value)
    names = names[0].split(",") if len(names) == 1 and isinstance(names[0], str) else names
    if not numeric or not set(names) <= set(numeric):
        found = listing(numeric) or "none outside its groups"
        raise ValueError(f"`value` must name variables of numbers; it has {found}")
    if not names:
        # Bounds and flags are no readings, and what an earlier run added is no new variable.
        spare = {x.attrs.get("bounds") for x in dataset.coords.values()}
        spare |= {n for n, x in numeric.items() if {"flag_values", "flag_masks"} & {*x.attrs}}
        spare |= {f"{name}_{end}" for name in numeric for end in ("filled", "low", "high")}
        names = [name for name in numeric if name not in spare] or list(numeric)
        largest = max(names, key=lambda name: (numeric[name].size, _has_gaps(numeric[name])))
        names = [name for name in names if set(numeric[name].dims) == set(numeric[largest].dims)]
    if len({frozenset(numeric[name].dims) for name in names}) > 1:
        raise ValueError(f"{listing(names)} differ in their dimensions; fill them one by one")
    return names


def _has_gaps(array: Any) -> bool:
    return array.dtype.kind == "f" and array.ndim > 0 and bool(array.isnull().any())


def _text_attrs(array: Any) -> dict[str, str]:
    return {str(key): x for key, x in array.attrs.items() if isinstance(x, str)}
