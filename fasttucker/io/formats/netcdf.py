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
        dtype: The stored type, without its sign if it is declared unsigned.
        limits: The least and the greatest stored number that is a reading.
        marks: The stored numbers that mean missing.
    """

    def __init__(self, attrs: dict[str, Any], dtype: np.dtype) -> None:
        unsigned = str(attrs.get("_Unsigned")).lower() == "true"
        self.dtype = np.dtype(dtype.str.replace("i", "u")) if unsigned else dtype
        self.scale = np.float64(attrs.get("scale_factor", 1))
        self.offset = np.float64(attrs.get("add_offset", 0))
        # Every value of a byte may be a reading.
        default = require("netCDF4").default_fillvals[dtype.str[1:]] if dtype.itemsize > 1 else []
        marks = [attrs.get("_FillValue", default), attrs.get("missing_value", [])]
        numbers = [x for own in marks for x in np.ravel(own) if not isinstance(x, str)]
        self.marks = np.array(numbers).astype(self.dtype)
        held = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(self.dtype)
        given = attrs.get("valid_range", [attrs.get("valid_min"), attrs.get("valid_max")])
        self.limits = [held.min, held.max]
        for end, limit in enumerate(
            np.ravel(np.array(given, object) if None in list(given) else given)[:2]
        ):
            if isinstance(limit, np.integer):
                self.limits[end] = limit.astype(self.dtype) if unsigned else limit
            elif isinstance(limit, np.floating):
                # Some writers give a packed variable's range in its own units.
                self.limits[end] = self.packed(limit) if dtype.kind != "f" else dtype.type(limit)

    def packed(self, values: Any) -> Any:
        numbers = (values - self.offset) / self.scale
        return numbers if self.dtype.kind == "f" else np.rint(numbers)

    def is_valid(self, stored: np.ndarray) -> np.ndarray:
        stored = stored.view(self.dtype)
        return (
            (self.limits[0] <= stored) & (stored <= self.limits[1]) & ~np.isin(stored, self.marks)
        )


def read_netcdf(path: Path) -> Any:
    """The root group, with NaN for all that CF calls missing."""
    require("netCDF4")
    xarray = require("xarray")
    with decoding(".nc"):
        raw = xarray.load_dataset(path, engine="netcdf4", decode_cf=False)
        dataset = xarray.decode_cf(raw, decode_times=False, decode_timedelta=False).load()
        for name, array in dataset.items():
            if array.dtype.kind in "iuf":
                packing = _Packing(raw[name].attrs, raw[name].dtype)
                if not (valid := packing.is_valid(raw[name].to_numpy())).all():
                    array.variable.values = np.where(valid, array, np.nan)
                array.encoding["whole"] = packing.dtype.kind != "f" and packing.scale == 1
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
            elif (
                values.dtype.kind in "iuf"
                and (new := (values != original[name].values) & ~np.isnan(values)).any()
            ):
                stored = file[name][:]
                packing = _Packing(vars(file[name]), stored.dtype)
                wanted = packing.packed(values[new])
                numbers = wanted.clip(*packing.limits)
                clipped += np.sum(numbers != wanted)
                inwards = np.where(numbers < np.mean(packing.limits), 1, -1)
                while stored.dtype.kind != "f" and (taken := np.isin(numbers, packing.marks)).any():
                    numbers += inwards * taken
                stored.view(packing.dtype)[new] = numbers
                file[name][:] = stored
    return clipped
