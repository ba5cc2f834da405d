"""What every form of input can do: give observations, find its gaps and take values for them."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fasttucker.io.fills import Fill as Fill
from fasttucker.io.gaps import in_short_gap
from fasttucker.io.infer.unmeasured import find_unmeasured, still_unmeasured
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.notes import Assumption
from fasttucker.io.options import Extent
from fasttucker.io.schema import Schema


class Source(ABC):
    """`fitted` says that a model's schema was applied. Only a source that `names_series`, as a wide
    table does, leaves empty those that were never measured."""

    data: Labelled
    fitted = False
    names_series = False
    _restorers: tuple[Callable[[Any], Any], ...] = ()

    def gaps(self, extent: Extent, notes: list[str] | None = None) -> np.ndarray:
        """The coordinates to fill. What is left empty gets a note, by default in `data.notes`."""
        notes = self.data.notes if notes is None else notes
        cells = self._missing_cells(extent, notes)
        if self.names_series and extent.add_rows != "all":
            left, names = find_unmeasured(self.data, cells, self.fitted)
            if names:
                cells = cells[~left]
                note = f"left {left.sum():,} cells empty in series with no values, or too few to"
                example = f"validate, such as {', '.join(names[0])}"
                notes.append(Assumption(f"{note} {example}; `add_rows='all'` fills them"))
        if extent.max_gap is None:
            return cells
        short = in_short_gap(self.data, cells, extent.max_gap)
        if not short.all():
            notes.append(f"left {np.sum(~short):,} cells empty in gaps over {extent.max_gap}")
        return cells[short]

    def wanted(self) -> np.ndarray | None:
        """The gaps that a fit should validate on, or None if they are all the absent entries."""
        with contextlib.suppress(ValueError):  # There may be too many to fill at once.
            if self.data.schema.others is not None or self.schema().unmeasured:
                return self.gaps(Extent(), [])
        return None

    def filled(self, fill: Fill) -> Any:
        """The input with its gaps filled, in the type that it came in."""
        result = self._render(fill)
        for restore in self._restorers:
            result = restore(result)
        return result

    def converted(self, restore: Callable[[Any], Any], **changes: Any) -> Self:
        """This source, as read by way of another type, which `restore` gives back."""
        self._restorers = (*self._restorers, restore)
        self.data.schema = replace(self.data.schema, **changes)
        return self

    def schema(self) -> Schema:
        """What a model keeps, to read more data like this and to forecast in its form."""
        schema = self.data.schema
        if not self.names_series or (self.fitted and not schema.unmeasured):
            return schema
        names = find_unmeasured(self.data, self._missing_cells(Extent("none"), []), self.fitted)[1]
        return replace(
            schema, unmeasured=still_unmeasured(self.data, names) if self.fitted else names
        )

    @abstractmethod
    def check_output(
        self, path: Path, interval: bool, marks: bool = False, extent: Extent | None = None
    ) -> None:
        """Refuse, before any fitting, a format that cannot hold the result."""

    @abstractmethod
    def write(self, path: Path, fill: Fill) -> None: ...

    @abstractmethod
    def _missing_cells(self, extent: Extent, notes: list[str]) -> np.ndarray: ...

    @abstractmethod
    def _render(self, fill: Fill) -> Any: ...
