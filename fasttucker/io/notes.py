"""What the reader tells the user. Notes and errors put keywords in backticks, as `max_gap`."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parents[1])
_EXTRAS = {"openpyxl": "excel", "xarray": "netcdf", "netCDF4": "netcdf", "cftime": "netcdf"}


class ReadWarning(UserWarning):
    """The reader assumed something that changes the result."""


class Assumption(str):
    """A note that is also a `ReadWarning`."""


def warn_of(data: Any) -> None:
    """Warn, once, of each assumption in `data.notes`, as from the line that called the library."""
    for place, note in enumerate(data.notes):
        if isinstance(note, Assumption):
            data.notes[place] = str(note)
            frame = sys._getframe()
            level = 1
            while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
                frame = frame.f_back
                level += 1
            warnings.warn(str(note), ReadWarning, stacklevel=level)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Check that there is a file, and put its name in front of any complaint about it."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: " + ("not a file" if path.exists() else "no such file"))
    try:
        yield
    except (ValueError, TypeError, IndexError, OSError) as error:
        kinds = (TypeError, IndexError, PermissionError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), ValueError)
        raise kind(f"{path}: {error}") from error


@contextmanager
def decoding(suffix: str) -> Iterator[None]:
    """On a damaged file the formats' libraries raise a dozen kinds of error, none documented."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ImportError:
        raise
    except Exception as error:
        reason = "it is not one, or it holds objects" if "pickle" in str(error) else error
        raise ValueError(f"cannot be read as a {suffix} file: {reason}") from None


def require(library: str) -> Any:
    """A library that only some formats need."""
    try:
        return import_module(library)
    except ImportError:
        extra = _EXTRAS.get(library, library)
        raise ImportError(f"this needs {library}: pip install 'fasttucker[{extra}]'") from None
