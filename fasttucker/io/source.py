"""What every form of input can do: give observations, find its gaps and take values for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fasttucker.io.fills import Fill as Fill
from fasttucker.io.gaps import in_short_gap
from fasttucker.io.infer import unmeasured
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

    def gaps(self, extent: Extent) -> np.ndarray:
        """The coordinates to fill. What is left empty gets a note in `data.notes`."""
        data = self.data
        cells = self._missing_cells(extent)
        if extent.add_rows != "all" and (names := self._unmeasured(cells)):
            left = unmeasured.in_unmeasured(data, cells, names)
            cells = cells[~left]
            if left.any():
                note = f"left {left.sum():,} cells empty in series with no values, or too few to"
                example = f"validate, such as {', '.join(names[0])}"
                data.notes.append(Assumption(f"{note} {example}; `add_rows='all'` fills them"))
        if extent.max_gap is not None:
            short = in_short_gap(data, cells, extent.max_gap)
            cells = cells[short]
            if not short.all():
                data.notes.append(
                    f"left {np.sum(~short):,} cells empty in gaps over {extent.max_gap}"
                )
        return cells

    def wanted(self) -> np.ndarray | None:
        """The gaps that a fit should validate on, or None if they are all the absent entries."""
        notes = list(self.data.notes)
        try:
            is_table = self.data.schema.others is not None
            return self.gaps(Extent()) if is_table or self.schema().unmeasured else None
        except ValueError:  # Too many to fill at once.
            return None
        finally:
            self.data.notes[:] = notes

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
        if self.fitted:
            return replace(
                schema, unmeasured=unmeasured.still_unmeasured(self.data, schema.unmeasured)
            )
        cells = self._missing_cells(Extent("none")) if self.names_series else self.data.indices
        return replace(schema, unmeasured=self._unmeasured(cells))

    @abstractmethod
    def check_output(
        self, path: Path, interval: bool, marks: bool = False, extent: Extent | None = None
    ) -> None:
        """Refuse, before any fitting, a format that cannot hold the result."""

    @abstractmethod
    def write(self, path: Path, fill: Fill) -> None: ...

    @abstractmethod
    def _missing_cells(self, extent: Extent) -> np.ndarray: ...

    @abstractmethod
    def _render(self, fill: Fill) -> Any: ...

    def _unmeasured(self, cells: np.ndarray) -> list[list[str]]:
        if not self.names_series or not len(cells):
            return []
        return (
            self.data.schema.unmeasured
            if self.fitted
            else unmeasured.find_unmeasured(self.data, cells)
        )
