"""What every form of input can do: give observations, find its gaps and take values for them."""

import contextlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fasttucker.data.groups import number_groups
from fasttucker.io.gaps import in_short_gap, series_of, unmeasured_series
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.notes import Assumption
from fasttucker.io.options import Extent
from fasttucker.io.schema import Schema
from fasttucker.io.write import check_output

# Rounded one by one, series with a smaller total than this could lose much of it.
_SMALL_TOTAL = 3


@dataclass(frozen=True)
class Fill:
    """Values for some coordinates, the ends of their intervals, and whether to mark them."""

    indices: np.ndarray
    values: np.ndarray
    interval: Any = None
    marks: bool = True

    @property
    def ends(self) -> dict[str, np.ndarray]:
        """The interval's ends, if there are any, by the suffix of their names."""
        return dict(zip(("low", "high"), self.interval or (), strict=False))

    def rounded(self, data: Labelled, whole: Any) -> np.ndarray:
        """The values, as whole numbers where `whole` says. Each series keeps its total, and those
        of rare events keep theirs together.

        The largest remainders go up, which costs the least error and keeps a running total rising.
        Among fills under one that would bunch rare events together, so those go up in turn.
        """
        if not np.any(whole):
            return self.values
        order = np.lexsort(self.indices.T[::-1])
        series = number_groups(self.indices, data.series_modes)[0][order]
        values = self.values[order]
        rest = pd.Series((self.values % 1 * whole)[order])
        totals = np.bincount(series, rest)
        shares = totals % 1 * (np.bincount(series, abs(values)) < _SMALL_TOTAL)
        quotas = np.round(totals - shares) + (np.argsort(np.argsort(-shares)) < round(sum(shares)))
        running = (rest * (values < 1)).groupby(series).cumsum()
        due = running.round() - (running - rest).round()
        priority = rest.where(values >= 1, due + rest - 0.5).where(rest > 0, -1)
        up = priority[::-1].groupby(series[::-1]).rank("first", False)[::-1] <= quotas[series]
        return np.where(whole, (values // 1 + up.to_numpy())[order.argsort()], self.values)


def round_into(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Cast, rounding to the nearest value that an integer or boolean type can hold."""
    if dtype.kind == "b":
        return values >= 0.5
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    # The largest int64 is not a float64, so stay just below it.
    values = values.clip(limits.min, np.nextafter(float(limits.max), 0))
    return (values if dtype.kind == "f" else values.round()).astype(dtype)


class Source(ABC):
    """`fitted` says that a model's schema was applied. Only a source that `names_series`, as a wide
    table does, leaves empty those that were never measured. `kind` is what messages call it."""

    data: Labelled
    kind: str
    fitted = False
    names_series = False
    _restore: Any = None

    def gaps(self, extent: Extent, notes: list[str] | None = None) -> np.ndarray:
        """The coordinates to fill. What is left empty gets a note, by default in `data.notes`."""
        notes = self.data.notes if notes is None else notes
        cells = self._missing_cells(extent, notes)
        if (
            extent.add_rows != "all"
            and self.names_series
            and (empty := set(self._unmeasured(cells)))
        ):
            series, _, names = series_of(self.data, cells)
            if (left := np.array([name in empty for name in names], bool)[series]).any():
                cells = cells[~left]
                note = f"left {left.sum():,} cells empty in series with no values, or too few to"
                example = f"validate, such as {', '.join(names[series[left][0]])}"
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
            if self.data.schema.others is not None or self._unmeasured():
                return self.gaps(Extent(), [])
        return None

    def filled(self, fill: Fill) -> Any:
        """The input with its gaps filled, in the type that it came in."""
        result = self._render(fill)
        return self._restore(result) if self._restore else result

    def converted(self, restore: Any, **changes: Any) -> Self:
        """This source, as read by way of another type, which the function `restore` gives back."""
        self._restore = restore
        self.data.schema = replace(self.data.schema, **changes)
        return self

    def schema(self) -> Schema:
        """What a model keeps, to read more data like this and to forecast in its form."""
        return replace(self.data.schema, unmeasured=self._unmeasured())

    def check_output(
        self, path: Path, interval: bool, marks: bool = False, extent: Extent | None = None
    ) -> None:
        """Refuse, before any fitting, a format that cannot hold the result."""
        check_output(path, self.kind, interval)

    def _unmeasured(self, cells: Any = None) -> list[Any]:
        before = self.data.schema.unmeasured
        if not self.names_series or (self.fitted and not before):
            return before
        cells = self._missing_cells(Extent("none"), []) if cells is None else cells
        return unmeasured_series(self.data, cells, self.fitted)

    @abstractmethod
    def write(self, path: Path, fill: Fill) -> None: ...

    @abstractmethod
    def _missing_cells(self, extent: Extent, notes: list[str]) -> np.ndarray: ...

    @abstractmethod
    def _render(self, fill: Fill) -> Any: ...
