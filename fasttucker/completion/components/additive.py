"""Additive models with a local correction of the rest.

`means` adds up each mode's row effects. `local` leaves out the smoothest axis, whose correction
then follows trends. `seasonal` has each series' own daily and weekly profile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fasttucker.completion.analysis.effects import (
    RowEffects,
    backfit,
    fill_empty_rows,
    fit_row_effects,
)
from fasttucker.completion.analysis.series import (
    Axis,
    axis_length,
    other_modes,
    places,
    steps_along,
)
from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.components.corrected import Corrected
from fasttucker.completion.components.correction import Direction, directions_of
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.new_data import NewData
from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.runtime.jobs import map_jobs


@dataclass(frozen=True)
class Effects(RowEffects):
    def folded_in(self, new: NewData, working: Observations) -> "Effects":
        effects = [new.take(m, x, new=0) if len(x) else x for m, x in enumerate(self.effects)]
        found = replace(self, effects=tuple(effects))
        modes = [m for m, free in enumerate(new.free) if free.any() and len(effects[m])]
        for mode in modes * min(len(modes), 3):
            rows = working.indices[:, mode]
            own = effects[mode]
            free = new.free[mode]
            counts = np.bincount(rows, minlength=len(own))
            sums = np.bincount(rows, working.values - found.predict(working.indices), len(own))
            own[free] = (sums + counts * own)[free] / (counts[free] + self.shrinkage[mode] + 1e-9)
            if mode in new.ordered:
                fill_empty_rows(own, ~free | (counts > 0), ordered=True)
        return found


class Means(Corrected):
    base: Effects

    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        return cls.of_effects(search, search.transforms[0], (), ())

    @classmethod
    def of_effects(
        cls, search: Search, transform: Transform, without: Axis, directions: Sequence[Direction]
    ) -> Candidate:
        validation = search.validation

        def fit(data: Observations) -> Effects:
            ordered = validation.structure.ordered
            return Effects(**vars(fit_row_effects(transform.forward(data), ordered, without)))

        return cls.tuned(validation, transform, fit, directions)


class Local(Means):
    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        structure = search.validation.structure
        if not search.options.corrects:
            return None
        smoothest = (*structure.axes, ())[0]

        def loss(transform: Transform) -> float:
            rough = [Direction(axis, rough=True) for axis in structure.axes[:1]]
            return search.validation.loss(
                cls.of_effects(search, transform, smoothest, rough).predicted
            )

        losses = map_jobs(loss, search.transforms) if len(search.transforms) > 1 else [0.0]
        transform = search.transforms[np.argmin(losses)]
        return cls.of_effects(search, transform, smoothest, directions_of(structure))


@dataclass(frozen=True)
class Profiles:
    """`table` has the modes off the axis, and then the phase of the longest period."""

    table: np.ndarray
    axis: Axis
    shape: tuple[int, ...]

    @classmethod
    def fit(cls, working: Observations, axis: Axis, periods: list[int]) -> "Profiles":
        shape = working.shape
        others = other_modes(working.order, axis)
        sizes = [shape[mode] for mode in others]
        count = math.prod(sizes)
        steps, series = places(working.indices, shape, axis)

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
        validation = search.validation
        structure = search.validation.structure
        data = search.data
        axis = structure.axis
        transform = search.candidates[search.stand_in].transform
        count = math.prod(data.shape) // axis_length(data.shape, axis)
        periods = [x for x in structure.periods if count * x <= 4 * len(data)]
        if (
            not (periods and transform and search.options.corrects)
            or "spectral" in search.candidates
        ):
            return None

        def fit(data: Observations) -> Profiles:
            return Profiles.fit(transform.forward(data), axis, periods)

        # The same hour of the days around comes first, since nothing else reaches across an outage.
        directions = [Direction(axis, periods[0]), *directions_of(structure)]
        return cls.tuned(validation, transform, fit, directions)
