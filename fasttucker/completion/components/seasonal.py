"""`seasonal`: each series' own daily and weekly profile, and the local correction of the rest."""

import math
from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.effects import backfit
from fasttucker.completion.analysis.series import Axis, other_modes, steps_along
from fasttucker.completion.components.corrected import Corrected
from fasttucker.completion.components.correction import Direction, directions_of
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.new_data import NewData
from fasttucker.data.groups import flat_keys
from fasttucker.data.observations import Observations

_MAX_CELLS_PER_ENTRY = 4


@dataclass(frozen=True)
class Profiles:
    """`table` has the modes off the axis, and then the phase of the longest period."""

    table: np.ndarray
    axis: Axis
    shape: tuple[int, ...]

    @classmethod
    def fit(cls, working: Observations, axis: Axis, periods: list[int]) -> "Profiles":
        shape, others = working.shape, other_modes(working.order, axis)
        sizes = [shape[mode] for mode in others]
        series, count = flat_keys(working.indices, shape, others), math.prod(sizes)
        steps = steps_along(working.indices, shape, axis)

        def columns(series: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
            phases = [steps % period for period in periods]
            own = [series * period + phase for period, phase in zip(periods, phases, strict=True)]
            return [series, *phases, *own]

        # Each cycle's own level is fitted and dropped, or gaps would print it on the profile.
        cycles = np.unique(steps // periods[0] * count + series, return_inverse=True)[1]
        lengths = [count, *periods, *(count * period for period in periods), cycles.max() + 1]
        fitted = backfit([*columns(series, steps), cycles], working.values, lengths, passes=3)
        grid = columns(*divmod(np.arange(count * periods[-1]), periods[-1]))
        table = fitted.mean + sum(x[rows] for x, rows in zip(fitted.effects, grid, strict=False))
        return cls(np.reshape(table, (*sizes, -1)).astype(np.float32), axis, shape)

    def predict(self, indices: np.ndarray) -> np.ndarray:
        phases = steps_along(indices, self.shape, self.axis) % self.table.shape[-1]
        rows = (indices[:, mode] for mode in other_modes(len(self.shape), self.axis))
        return self.table[*rows, phases].astype(np.float64)

    def folded_in(self, new: NewData, working: Observations) -> "Profiles":
        table = np.roll(self.table, -new.origin, axis=-1)
        for at, mode in enumerate(other_modes(len(self.shape), self.axis)):
            table = new.take(mode, table, at)
        return Profiles(table, self.axis, working.shape)


class Seasonal(Corrected):
    base: Profiles

    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        validation, structure, data = search.validation, search.validation.structure, search.data
        axis, transform = structure.axis, search.candidates[search.stand_in].transform
        count = math.prod(data.shape[mode] for mode in other_modes(data.order, axis))
        periods = [x for x in structure.periods if count * x <= _MAX_CELLS_PER_ENTRY * len(data)]
        if not periods or transform is None or not search.options.corrects:
            return None

        def fit(data: Observations) -> Profiles:
            return Profiles.fit(transform.forward(data), axis, periods)

        bases = [fit(fold.known.data) for fold in validation.folds]
        # The same hour of the days around comes first, since nothing else reaches across an outage.
        directions = [Direction(axis, periods[0], leads=True), *directions_of(structure)]
        return cls.tuned(validation, transform, bases, fit, directions)
