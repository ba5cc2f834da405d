"""Libraries that only some formats need."""

from importlib import import_module
from typing import Any

_EXTRAS = {"openpyxl": "excel", "xarray": "netcdf", "netCDF4": "netcdf", "cftime": "netcdf"}


def require(library: str) -> Any:
    try:
        return import_module(library)
    except ImportError:
        extra = _EXTRAS.get(library, library)
        raise ImportError(f"this needs {library}: pip install 'fasttucker[{extra}]'") from None
