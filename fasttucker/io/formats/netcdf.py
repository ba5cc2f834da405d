"""netCDF files. A filled one is a copy of the input, in which only the filled cells are set."""

import contextlib
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fasttucker.io.notes import decoding, require
from fasttucker.io.text import listing


def _packed(attrs: dict[str, Any], values: Any, dtype: Any) -> np.ndarray:
    numbers = (np.float64(values) - attrs.get("add_offset", 0)) / attrs.get("scale_factor", 1)
    return numbers if dtype.kind == "f" else numbers.round()


def _conventions(attrs: dict[str, Any], raw: np.ndarray) -> tuple[Any, ...]:
    """What CF says of a variable's raw numbers: those, without their sign if they are declared
    unsigned; whether each is a reading; the marks for missing; and the limits of a reading."""
    kind = raw.dtype
    unsigned = str(attrs.get("_Unsigned")).lower() == "true"
    stored = raw.view(kind.str.replace("i", "u") if unsigned else kind)
    # Every value of a byte may be a reading.
    default = require("netCDF4").default_fillvals[kind.str[1:]] if raw.itemsize > 1 else []
    named = attrs.get("_FillValue", default), attrs.get("missing_value", [])
    marks = [
        x.astype(stored.dtype) for own in named for x in np.ravel(own) if not isinstance(x, str)
    ]
    valid = ~np.isin(stored, marks)
    held: Any = (np.finfo if kind.kind == "f" else np.iinfo)(stored.dtype)
    limits = np.array([held.min, held.max])
    given = attrs.get(
        "valid_range", [attrs.get("valid_min", -np.inf), attrs.get("valid_max", np.inf)]
    )
    if np.array(given).dtype.kind != "U" and np.isfinite(given).any():
        # Some writers give a packed variable's range in its own units, which most numbers break.
        ends = [x.astype(stored.dtype) if x.dtype == kind else x for x in map(np.array, given)]
        unpacked = np.sort(_packed(attrs, given, kind))
        ranges = np.array([ends, unpacked], kind if kind.kind == "f" else None)
        fits = [valid & (low <= stored) & (stored <= high) for low, high in ranges]
        which = int(2 * fits[0].sum() < valid.sum() and fits[1].sum() > fits[0].sum())
        return stored, fits[which], marks, ranges[which].clip(*limits)
    return stored, valid, marks, limits


def read_netcdf(path: Path, name: str | None) -> tuple[Any, list[str]]:
    """The named group or the largest, with NaN for all that CF calls missing, and the names of it
    and of the others that hold numbers."""
    require("netCDF4")
    xarray = require("xarray")
    with decoding(".nc"):
        groups = xarray.open_groups(
            path, engine="netcdf4", mask_and_scale=False, decode_times=False
        )
    with groups["/"], decoding(".nc"):
        sizes = {
            key: sum(x.size for x in own.values() if x.dtype.kind in "iuf" and x.ndim)
            for key, own in groups.items()
        }
        name = str(PurePosixPath("/", name or max(sizes, key=sizes.__getitem__)))
        if name not in groups:
            raise ValueError(f"`sheet` must be one of its groups {listing(groups)}, not {name!r}")
        raw = groups[name]
        # A group may leave its dimensions' labels to those that hold it.
        for parent in map(str, PurePosixPath(name).parents):
            coords = groups[parent].coords
            raw = raw.assign_coords({x: coords[x] for x in {*raw.dims} & {*coords} - {*raw.coords}})
        dataset = xarray.decode_cf(raw.load(), decode_times=False).load()
        for key, own in raw.items():
            if own.dtype.kind in "iuf":
                array = dataset[key].variable
                valid = _conventions(own.attrs, own.values)[1]
                if np.isfinite(array.values[~valid]).any():
                    array.values = np.where(valid, array, np.nan)
                array.encoding["whole"] = (
                    own.dtype.kind != "f" and own.attrs.get("scale_factor", 1) == 1
                )
        # Months or years since a date are no fixed lengths, and stay numbers.
        with contextlib.suppress(ValueError, OverflowError):
            dataset = xarray.decode_cf(dataset, mask_and_scale=False, decode_timedelta=False).load()
    dataset.encoding["group"] = name
    return dataset, [name, *(key for key in sizes if sizes[key] and key != name)]


def write_netcdf(filled: Any, original: Any, origin: Path, path: Path) -> int:
    """Copy `origin`, with what `filled` adds to it. Returns how many fills had to be clipped."""
    shutil.copyfile(origin, path)
    clipped = 0
    with require("netCDF4").Dataset(path, "r+") as file:
        file.set_auto_maskandscale(False)
        for name, array in filled.items():
            values = array.values
            place = f"{original.encoding['group']}/{name}".lstrip("/")
            if name not in original:
                is_mark = values.dtype == bool
                variable = file.createVariable(place, "i1" if is_mark else values.dtype, array.dims)
                variable.setncatts({"dtype": "bool"} if is_mark else {})  # As xarray writes it.
                variable[:] = values
            elif values.dtype.kind in "iuf":
                new = (values != original[name].values) & ~np.isnan(values)
                clipped += new.any() and _set(file[place], new, values[new])
    return clipped


def _set(variable: Any, cells: np.ndarray, values: np.ndarray) -> int:
    raw = variable[:]
    stored, _, marks, limits = _conventions(vars(variable), raw)
    wanted = _packed(vars(variable), values, raw.dtype)
    numbers = wanted.clip(*limits)
    clipped = np.sum(numbers != wanted)
    inwards = np.where(numbers < limits.mean(), 1, -1)
    while raw.dtype.kind != "f" and (taken := np.isin(numbers, marks)).any():
        numbers += inwards * taken
    stored[cells] = numbers
    variable[:] = raw
    return clipped
