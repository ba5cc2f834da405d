"""xarray's DataArray and Dataset, and NetCDF files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.arrays import ArraySource, check_values, extra_arrays, put
from fasttucker.io.atomic import atomic
from fasttucker.io.extras import require
from fasttucker.io.form import Form
from fasttucker.io.labels.axes import Axis, Labels, Rows
from fasttucker.io.labels.building import build_axis, stray_notes
from fasttucker.io.labels.names import is_identifier, time_rank
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions, as_list
from fasttucker.io.source import Fill
from fasttucker.io.text.cells import fresh_name, listing
from fasttucker.io.write import check_format

_PACKING = ("dtype", "scale_factor", "add_offset", "_FillValue", "missing_value")


def is_xarray(data: Any) -> bool:
    return hasattr(data, "dims") and hasattr(data, "coords")


class XarraySource(ArraySource):
    """A Dataset's variables that share their dimensions are one more mode, the last."""

    def __init__(self, data: Any, layout: ReadOptions) -> None:
        self._original, self._is_dataset = data, hasattr(data, "data_vars")
        fitted = layout.fitted.axes[-1] if layout.fitted else None
        if layout.modes is not None:
            raise ValueError("`modes` name a table's columns, and this is not a table")
        if self._is_dataset:
            self._dataset, self._names = data, _variables(data, layout)
        else:
            name = "value" if data.name is None or data.name in data.coords else data.name
            name = fitted.labels[0] if fitted and fitted.of_columns and len(fitted) == 1 else name
            self._dataset, self._names = data.to_dataset(name=name), [name]
        self._dims = self._dataset[self._names[0]].dims
        arrays = [self._dataset[name].transpose(*self._dims).to_numpy() for name in self._names]
        check_values(arrays[0])
        axes, rows = self._axes(layout)
        values, names = arrays[0], [str(name) for name in self._names]
        if len(names) > 1 or len(axes) == 1 or (fitted and fitted.of_columns):
            values, labels = np.stack(arrays, axis=-1), Labels(pd.Index(names, dtype=object))
            axis = Axis("variable", "text", labels, ("variable",), case_sensitive=True)
            axes.append(replace(axis, of_columns=True))
            rows.append(Rows(np.arange(len(names))))
        form = Form(names[0] if self._is_dataset and len(names) == 1 else "value", "labelled")
        self._read(values, axes, rows, layout, form)
        self.data.features = self._features()
        self.data.notes += stray_notes(axes)
        left = [n for n, x in self._dataset.items() if n not in self._names and _has_gaps(x)]
        if left and layout.value is None:
            note = f"did not fill {listing(left)}, of other dimensions; `value` names what to fill"
            self.data.notes.append(Assumption(note))

    def filled(self, fill: Fill) -> Any:
        """A DataArray becomes a Dataset if it gains marks or an interval."""
        dataset = self._filled(fill)
        if self._is_dataset or len(dataset.data_vars) > 1:
            return dataset
        return self._original.copy(data=dataset[self._names[0]].data)

    def form(self) -> Form:
        variables = {
            str(name): [
                self._dataset[name].dtype.name,
                {str(k): x for k, x in self._dataset[name].attrs.items() if isinstance(x, str)},
            ]
            for name in self._names
        }
        name = None if self._is_dataset or self._original.name is None else str(self._original.name)
        coords = {str(dim): x.dtype for dim, x in self._dataset.coords.items() if dim in self._dims}
        types = {dim: dtype.name for dim, dtype in coords.items() if dtype.kind in "iufMm"}
        details = self.data.form.details | {"variables": variables, "name": name, "types": types}
        container = "dataset" if self._is_dataset else "dataarray"
        return replace(self.data.form, container=container, details=details)

    def check_output(self, path: Path, interval: bool) -> None:
        check_format(path, (".nc",), "labelled arrays")

    def write(self, path: Path, fill: Fill) -> None:
        dataset = self._filled(fill)
        for name in self._names:
            variable = dataset.variables[name]
            if not _fits_packing(variable):
                variable.encoding = {
                    k: x for k, x in variable.encoding.items() if k not in _PACKING
                }
        with atomic(path) as draft:
            dataset.to_netcdf(draft, engine="netcdf4")

    def _filled(self, fill: Fill) -> Any:
        dataset, stacked = self._dataset.copy(), self.data.order > len(self._dims)
        for place, name in enumerate(self._names):
            own = fill.take(fill.indices[:, -1] == place) if stacked else fill
            cells, old = self._cells(own.indices)[: len(self._dims)], dataset[name]
            array = old.transpose(*self._dims)
            array = array.copy(data=put(array.to_numpy(), cells, own.values))
            dataset[name] = array.transpose(*old.dims)
            for suffix, dense in extra_arrays(own, cells, array.shape).items():
                dataset[fresh_name(f"{name}_{suffix}", dataset.variables)] = (self._dims, dense)
        return dataset

    def _axes(self, layout: ReadOptions) -> tuple[list[Axis], list[Rows]]:
        time = None if layout.time is None else [str(name) for name in as_list(layout.time)]
        if time and not set(time) <= set(map(str, self._dims)):
            raise ValueError(f"`time` must be one of the dimensions {self._dims}, not {time[0]!r}")
        axes, rows = [], []
        for dim in self._dims:
            name, size = str(dim), self._dataset.sizes[dim]
            is_time = None if time is None else name in time
            if dim in self._dataset.indexes:
                labels = pd.DataFrame({name: self._dataset.indexes[dim].to_flat_index()})
                axis, places = build_axis(labels, layout, is_time)
            else:
                timed = time_rank(name) is not None if is_time is None else is_time
                axis = replace(Axis.counting(0, size), name=name, columns=(name,), time=timed)
                places = Rows(np.arange(size))
            if len(np.unique(places)) < len(places):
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


def read_netcdf(path: Path) -> Any:
    require("netCDF4")
    return require("xarray").load_dataset(path, engine="netcdf4")


def _variables(dataset: Any, layout: ReadOptions) -> list[Any]:
    """Those named, or else all that have the dimensions of the largest."""
    numeric = {name: x for name, x in dataset.items() if x.dtype.kind in "biuf" and x.ndim}
    names = as_list(layout.value)
    names = names[0].split(",") if len(names) == 1 and isinstance(names[0], str) else names
    if not numeric or not set(names) <= set(numeric):
        raise ValueError(f"`value` must name variables of numbers; it has {listing(numeric)}")
    if not names:
        # Bounds are no readings, and what an earlier run added is no new variable.
        bounds = {x.attrs.get("bounds") for x in dataset.coords.values()}
        added = {f"{name}_{end}" for name in numeric for end in ("filled", "low", "high")}
        names = [name for name in numeric if name not in bounds | added] or list(numeric)
        largest = max(names, key=lambda name: (numeric[name].size, _has_gaps(numeric[name])))
        names = [name for name in names if set(numeric[name].dims) == set(numeric[largest].dims)]
    if len({frozenset(numeric[name].dims) for name in names}) > 1:
        raise ValueError(f"{listing(names)} differ in their dimensions; fill them one by one")
    return names


def _has_gaps(array: Any) -> bool:
    return array.dtype.kind == "f" and array.ndim > 0 and bool(array.isnull().any())


def _fits_packing(variable: Any) -> bool:
    """Packed into small integers, a fill beyond the packed range would wrap around."""
    packing = variable.encoding
    if np.dtype(packing.get("dtype", "f8")).kind not in "iu":
        return True
    limits = np.iinfo(packing["dtype"])
    packed = (variable - packing.get("add_offset", 0)) / packing.get("scale_factor", 1)
    marks = [x for key in _PACKING[3:] for x in np.ravel(packing.get(key, []))]
    ends = np.round([packed.min(), packed.max()])
    return limits.min <= ends[0] and ends[1] <= limits.max and not np.isin(ends, marks).any()
