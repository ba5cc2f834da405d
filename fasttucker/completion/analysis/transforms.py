"""Mapping values to the scale that a model works on, and back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from fasttucker.completion.analysis.variables import Variables
from fasttucker.data.observations import Observations

Scaling = Literal["standard", "range", "magnitude"]


# Each transform has the name of its NumPy function.
_INVERSES = {"sqrt": "square", "log": "exp", "log1p": "expm1"}
# The value that the data must exceed or, for the root, reach.
_EDGES = {"none": -np.inf, "sqrt": 0.0, "log": 0.0, "log1p": -1.0}


@dataclass(frozen=True)
class Transform:
    """working = (function(value) − centre) / scale, with a centre and scale per variable.

    The function skips the variables where `bent` is false. Both ways stop at `low` and `high`,
    which lie up to the data's whole range beyond its extremes.
    """

    name: str
    variables: Variables
    bent: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def forward(self, data: Observations) -> Observations:
        return data.with_values(self.to_working(data.indices, data.values))

    def to_working(self, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        low, high, centre, scale = self._spread(
            indices, self.low, self.high, self.centre, self.scale
        )
        values = np.clip(values, low, high, dtype=float)
        if self.bent.any():
            where = bool(self.bent.all()) or self.variables.spread(self.bent, indices)
            getattr(np, self.name)(values, out=values, where=where)
        values -= centre
        values /= scale
        return values

    def inverse(self, indices: np.ndarray, working: np.ndarray, library: Any = np) -> np.ndarray:
        """`library` is NumPy or torch, whose functions here have the same names."""
        tables = self._spread(indices, self.centre, self.scale, *self._range)
        centre, scale, low, high = (library.asarray(x) if x.ndim else float(x) for x in tables)
        # NumPy asks for huge pages, which are much faster to touch for the first time.
        result = np.empty(len(working))
        values = library.asarray(result)
        values[:] = library.asarray(working)
        values *= scale
        values += centre
        library.clip(values, low, high, out=values)
        if self.bent.all():
            getattr(library, _INVERSES[self.name])(values, out=values)
        elif self.bent.any():
            where = self.variables.spread(self.bent, indices)
            getattr(np, _INVERSES[self.name])(result, out=result, where=where)
        return result

    def lift(self, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """How far a unit of working variance raises the mean above these mapped-back values."""
        bent, scale = self._spread(indices, self.bent, self.scale)
        curvature = (values + (self.name == "log1p")) / 2 if "log" in self.name else values**0
        return curvature * (bent * scale) ** 2

    def covering(self, least: np.ndarray, greatest: np.ndarray, seen: np.ndarray) -> "Transform":
        """With room for the `seen` variables to reach these extremes, and somewhat beyond."""
        room = (self.high - self.low) / 4
        lower = seen & (least < self.low) & (~self.bent | _allows(self.name, least))
        low = np.where(lower, least - room * ~self.bent, self.low)
        high = np.where(seen & (greatest > self.high - room), greatest + 2 * room, self.high)
        return replace(self, low=low, high=high)

    @cached_property
    def _range(self) -> list[np.ndarray]:
        function = getattr(np, self.name, np.positive)
        return [function(end, out=end.copy(), where=self.bent) for end in (self.low, self.high)]

    def _spread(self, indices: np.ndarray, *tables: np.ndarray) -> list[np.ndarray]:
        return [self.variables.spread(table, indices) for table in tables]


def extremes(data: Observations, variables: Variables) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's least and greatest value. One with no entry gets those of the whole data."""
    least, greatest = np.full((variables.count, 2), [data.values.min(), data.values.max()], float).T
    if variables.mode is not None:
        rows = variables.of(data.indices)
        least[rows] = greatest[rows] = values = data.values.astype(float)
        np.minimum.at(least, rows, values)
        np.maximum.at(greatest, rows, values)
    return least, greatest


def check_domain(name: str, data: Observations) -> None:
    """Refuse a transform that the user asked for and the values do not allow."""
    if name != "auto" and not _allows(name, data.values.min()):
        entry = int(data.values.argmin())
        raise ValueError(
            f"the transform {name!r} cannot take the value {data.values[entry]:g} "
            f"at {tuple(data.indices[entry].tolist())}"
        )


def _allows(name: str, least: Any) -> Any:
    return least >= 0 if name == "sqrt" else least > _EDGES[name]


def fit_transform(
    name: str, data: Observations, variables: Variables, scaling: Scaling = "standard"
) -> Transform:
    """Scale to zero mean and unit deviation, to [0, 1], or to non-negative and unit magnitude.

    A variable that the function cannot take is only scaled.
    """
    least, greatest = extremes(data, variables)
    bent = _allows(name, least) & (name != "none")
    zeros = np.zeros(variables.count)
    span = greatest - least
    edge = _EDGES[name]
    # A logarithm must stay well clear of its edge.
    floor = edge if name in ("none", "sqrt") else edge + (least - edge) / 100
    if name == "log1p":
        floor = np.where(least >= 0, 0.0, floor)
    ends = np.where(bent, np.maximum(least - span, floor), least - span), greatest + span
    name = name if bent.any() else "none"
    plain = Transform(name, variables, bent, zeros, zeros + 1, *ends).forward(data)
    least, greatest = extremes(plain, variables)
    if scaling == "standard":
        centre = variables.means(data.indices, plain.values)
    else:
        keeps_zero = (scaling == "magnitude") & (least >= 0) & (least < greatest - least)
        centre = np.where(keeps_zero, 0.0, least)
    scale = np.where(greatest > least, greatest - least, 1.0)
    if scaling != "range":
        # Dividing by the range first keeps squares from overflowing or vanishing.
        centred = plain.values - variables.spread(centre, data.indices)
        centred /= variables.spread(scale, data.indices)
        deviation = np.sqrt(variables.means(data.indices, np.square(centred, out=centred)))
        scale *= np.where(greatest > least, deviation, 1.0)
    # A variable with no entry is taken to be like the typical one.
    seen = variables.counts(data.indices) > 0
    typical = np.flatnonzero(seen)[np.argsort(centre[seen])[seen.sum() // 2]]
    for table in (centre, scale, bent, *ends):
        table[~seen] = table[typical]
    return Transform(name, variables, bent, centre, scale, *ends)


def candidate_transforms(choice: str, data: Observations, variables: Variables) -> list[Transform]:
    """The standardised transforms that `choice` leaves open and the values allow."""
    if choice != "auto":
        return [fit_transform(choice, data, variables)]
    least, greatest = extremes(data, variables)
    # Over a narrow range a root or a log is nearly a straight line.
    wide = greatest > 1.5 * least
    names = ["none", *(name for name in ("sqrt", "log") if (wide & _allows(name, least)).any())]
    return [fit_transform(name, data, variables) for name in names]
