"""netCDF files. A filled one is a copy of the input, in which only the filled cells are set."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from fasttucker.io.notes import decoding, require


class _Packing:
    """How the CF conventions say that a variable's numbers are stored.

    Attributes:
        stored: Those numbers, without their sign if they are declared unsigned.
        marks: The ones that mean missing.
        limits: The least and the greatest that is a reading.
        valid: Whether each is one.
    """

    def __init__(self, attrs: dict[str, Any], raw: np.ndarray) -> None:
        unsigned = str(attrs.get("_Unsigned")).lower() == "true"
        self.stored = stored = raw.view(raw.dtype.str.replace("i", "u")) if unsigned else raw
        self.is_whole = raw.dtype.kind != "f"
        self.scale = np.float64(attrs.get("scale_factor", 1))
        self.offset = np.float64(attrs.get("add_offset", 0))
        # Every value of a byte may be a reading.
        default = require("netCDF4").default_fillvals[raw.dtype.str[1:]] if raw.itemsize > 1 else []
        marks = [
            *np.ravel(attrs.get("_FillValue", default)),
            *np.ravel(attrs.get("missing_value", [])),
        ]
        self.marks = np.array([x for x in marks if not isinstance(x, str)]).astype(stored.dtype)
        self.valid = ~np.isin(stored, self.marks)
        held: Any = np.iinfo(stored.dtype) if self.is_whole else np.finfo(stored.dtype)
        self.limits = np.array([held.min, held.max])
        given = attrs.get(
            "valid_range", [attrs.get("valid_min", -np.inf), attrs.get("valid_max", np.inf)]
        )
        if any(isinstance(end, str) for end in given) or not np.isfinite(given).any():
            return
        # Some writers give a packed variable's range in its own units, which most numbers break.
        ends = [
            np.asarray(x).astype(stored.dtype) if np.asarray(x).dtype == raw.dtype else x
            for x in given
        ]
        ranges = np.array(
            [ends, np.sort(self.packed(np.array(given)))], None if self.is_whole else raw.dtype
        )
        broken = [np.sum(self.valid & ((stored < low) | (stored > high))) for low, high in ranges]
        low, high = ranges[int(2 * broken[0] > self.valid.sum() and broken[1] < broken[0])]
        self.valid &= (low <= stored) & (stored <= high)
        self.limits = np.clip([low, high], *self.limits)

    def packed(self, values: np.ndarray) -> np.ndarray:
        numbers = (values - self.offset) / self.scale
        return np.rint(numbers) if self.is_whole else numbers


def read_netcdf(path: Path) -> Any:
    """The root group, with NaN for all that CF calls missing."""
    require("netCDF4")
    xarray = require("xarray")
    with decoding(".nc"):
        raw = xarray.load_dataset(path, engine="netcdf4", decode_cf=False)
        dataset = xarray.decode_cf(raw, decode_times=False, decode_timedelta=False).load()
        for name, array in dataset.items():
            if array.dtype.kind in "iuf":
                packing = _Packing(raw[name].attrs, raw[name].to_numpy())
                if np.isfinite(array.to_numpy()[~packing.valid]).any():
                    array.variable.values = np.where(packing.valid, array, np.nan)
                array.encoding["whole"] = packing.is_whole and packing.scale == 1
        # Months or years since a date are no fixed lengths, and stay numbers.
        with contextlib.suppress(ValueError, OverflowError):
            return xarray.decode_cf(dataset, mask_and_scale=False, decode_timedelta=False).load()
        return dataset


def write_netcdf(filled: Any, original: Any, origin: Path, path: Path) -> int:
    """Copy `origin`, with what `filled` adds to it. Returns how many fills had to be clipped."""
    shutil.copyfile(origin, path)
    clipped = 0
    with require("netCDF4").Dataset(path, "r+") as file:
        file.set_auto_maskandscale(False)
        for name, array in filled.items():
            values = array.to_numpy()
            if name not in original:
                is_mark = values.dtype == bool
                variable = file.createVariable(name, "i1" if is_mark else values.dtype, array.dims)
                variable.setncatts({"dtype": "bool"} if is_mark else {})  # As xarray writes it.
                variable[:] = values
            elif values.dtype.kind in "iuf":
                new = (values != original[name].to_numpy()) & ~np.isnan(values)
                clipped += _set(file[name], new, values[new]) if new.any() else 0
    return clipped


def _set(variable: Any, cells: np.ndarray, values: np.ndarray) -> int:
    raw = variable[:]
    packing = _Packing(vars(variable), raw)
    wanted = packing.packed(values)
    numbers = wanted.clip(*packing.limits)
    clipped = np.sum(numbers != wanted)
    inwards = np.where(numbers < packing.limits.mean(), 1, -1)
    while packing.is_whole and (taken := np.isin(numbers, packing.marks)).any():
        numbers += inwards * taken
    packing.stored[cells] = numbers
    variable[:] = raw
    return int(clipped)
