"""Other rows and entries for a fitted model, and how its tables carry over to them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.transforms import Transform, extremes
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.validation.mixture import Mixture
from fasttucker.data.observations import Observations


@dataclass(frozen=True)
class RowMap:
    """For each mode, the fitted row that each new row was, or −1."""

    rows: tuple[np.ndarray, ...]

    def take(
        self, mode: int | None, table: np.ndarray, axis: int = 0, new: Any = None
    ) -> np.ndarray:
        """A table with an item for each of the mode's rows. New rows get `new`, or the mean."""
        if mode is None:
            return table
        rows = self.rows[mode]
        taken = table.take(rows, axis)
        if rows.min() < 0:
            fill = table.mean(axis) if new is None else new
            np.moveaxis(taken, axis, 0)[rows < 0] = fill
        return taken

    def variables(self, fitted: Variables) -> Variables:
        return (
            fitted if fitted.mode is None else Variables(fitted.mode, len(self.rows[fitted.mode]))
        )

    def mixture(self, fitted: Mixture) -> Mixture:
        mode = fitted.variables.mode
        weights = {name: self.take(mode, shares, 1) for name, shares in fitted.weights.items()}
        return Mixture(weights, self.variables(fitted.variables), fitted.stand_in)

    def types(self, fitted: VariableTypes) -> VariableTypes:
        """A new variable is of the kind that all the others are."""
        mode = fitted.variables.mode
        rows = [0] if mode is None else self.rows[mode].tolist()
        alike = len(set(fitted.kinds)) == 1 and not fitted.categories
        fills = {
            "low": fitted.low.min(),
            "high": fitted.high.max(),
            "learnt": fitted.learnt.any(axis=1),
            "dry": 0,
        }
        tables: dict[str, Any] = {
            name: self.take(mode, getattr(fitted, name), -1, x) for name, x in fills.items()
        }
        return replace(
            fitted,
            variables=self.variables(fitted.variables),
            kinds=tuple(fitted.kinds[row] if row >= 0 or alike else "number" for row in rows),
            categories={
                at: fitted.categories[x] for at, x in enumerate(rows) if x in fitted.categories
            },
            **tables,
        )


@dataclass(frozen=True)
class NewData(RowMap):
    """Entries on rows that need not be the fitted ones.

    Attributes:
        known: All the entries to predict from, in the new rows.
        recent: Those among them that the free rows are estimated from.
        free: For each mode, a mask of the rows to estimate: those that were not fitted, and those
            whose entries have changed.
        ordered: The modes in which a row resembles its neighbours.
        origin: The step of the fitted time axis at which the new one starts.
        is_trial: Whether only errors in short gaps will be judged, so that rough estimates do.
    """

    known: SeriesIndex
    recent: Observations
    free: tuple[np.ndarray, ...]
    ordered: tuple[int, ...]
    origin: int = 0
    is_trial: bool = False

    def transform(self, fitted: Transform) -> Transform:
        """The same transform, with room for the new values and a scale for each new variable."""
        variables = self.variables(fitted.variables)
        data = self.recent
        tables: dict[str, Any] = {}
        for name in ("bent", "centre", "scale", "low", "high"):
            table = getattr(fitted, name)
            typical = table[fitted.centre.argsort()[len(table) // 2]]
            tables[name] = self.take(variables.mode, table, new=typical)
        transform = replace(fitted, variables=variables, **tables)
        if not len(data):
            return transform
        transform = transform.covering(
            *extremes(data, variables), variables.counts(data.indices) > 0
        )
        if (
            variables.mode is None
            or (is_new := self.rows[variables.mode] < 0).all()
            or not is_new.any()
        ):
            return transform
        # A short record is not the climate, so match it to the others' over the same stretch.
        working = transform.forward(data).values
        rows = variables.of(data.indices)
        others = working[~is_new[rows]]
        counts = variables.counts(data.indices) * is_new
        level, spread = (others.mean(), others.std() + 0.05) if len(others) else (0.0, 1.0)
        means = variables.means(data.indices, working)
        squares = variables.means(data.indices, (working - means[rows]) ** 2)
        ratio = (np.sqrt(squares) / spread + 0.01) ** (counts / (counts + 10))
        centre = transform.centre + transform.scale * (means - ratio * level) * (counts > 0)
        return replace(transform, centre=centre, scale=transform.scale * ratio)
