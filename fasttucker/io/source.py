"""What every form of input can do: give observations, find its gaps and take values for them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fasttucker.io.form import Form
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent


@dataclass(frozen=True)
class Fill:
    """Values for some coordinates, the ends of their intervals, and whether to mark them."""

    indices: np.ndarray
    values: np.ndarray
    interval: tuple[np.ndarray, np.ndarray] | None = None
    marks: bool = True

    def take(self, entries: np.ndarray) -> "Fill":
        ends = self.interval and (self.interval[0][entries], self.interval[1][entries])
        return Fill(self.indices[entries], self.values[entries], ends, self.marks)


class Source(Protocol):
    data: Labelled

    def gaps(self, extent: Extent) -> np.ndarray:
        """The coordinates to fill. What is left empty gets a note in `data.notes`."""
        ...

    def filled(self, fill: Fill) -> Any:
        """The input with its gaps filled, in the type that it came in."""
        ...

    def form(self) -> Form:
        """What a model keeps, to read more data like this and to forecast in its form."""
        ...

    def check_output(self, path: Path, interval: bool) -> None:
        """Refuse, before any fitting, a format that cannot hold the result."""
        ...

    def write(self, path: Path, fill: Fill) -> None: ...


class Converted:
    """A source that is read by way of another type, and comes back through `restore`."""

    def __init__(
        self,
        source: Source,
        restore: Callable[[Any], Any],
        container: str = "",
        details: dict[str, Any] | None = None,
    ) -> None:
        self._source, self._restore, self._kept = source, restore, (container, details or {})
        self.data = source.data

    def gaps(self, extent: Extent) -> np.ndarray:
        return self._source.gaps(extent)

    def filled(self, fill: Fill) -> Any:
        return self._restore(self._source.filled(fill))

    def form(self) -> Form:
        form, (container, details) = self._source.form(), self._kept
        return replace(form, container=container or form.container, details=form.details | details)

    def check_output(self, path: Path, interval: bool) -> None:
        self._source.check_output(path, interval)

    def write(self, path: Path, fill: Fill) -> None:
        self._source.write(path, fill)


def round_into(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast, rounding to the nearest value that an integer or boolean type can hold."""
    if dtype.kind == "b":
        return values >= 0.5
    if dtype.kind == "f":
        return np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
    limits = np.iinfo(dtype)
    # The largest int64 is not a float64, so stay just below it.
    top = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max
    return np.clip(np.round(values, 0).astype(np.float64), limits.min, top).astype(dtype)
