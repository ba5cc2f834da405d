"""Entries arranged as series along an axis, and linear interpolation within them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fasttucker.completion.state import State
from fasttucker.data.groups import flat_keys
from fasttucker.data.observations import Observations

# One mode, or a slow and a fast one that together count time, such as (day, hour).
Axis = tuple[int, ...]
Positions = Mapping[int, np.ndarray]


class Neighbours(NamedTuple):
    """For each query, the nearest sorted entries in its series and how far away they are.

    A side with no entry has an infinite distance. An entry at the query counts as before it.
    """

    before: np.ndarray
    after: np.ndarray
    since: np.ndarray
    until: np.ndarray

    @property
    def distance(self) -> np.ndarray:
        return np.minimum(self.since, self.until)


class Series:
    """Entries sorted by series and then along the axis. `order` gives their original places."""

    def __init__(self, data: Observations, axis: Axis, positions: Positions) -> None:
        self.axis, self._shape, self._positions = axis, data.shape, positions
        self._others = [mode for mode in range(data.order) if mode not in axis]
        self.order = np.argsort(flat_keys(data.indices, data.shape, [*self._others, *axis]))
        indices = data.indices.take(self.order, axis=0)
        firsts = np.diff(flat_keys(indices, data.shape, self._others), prepend=-1) != 0
        self.starts = np.append(np.flatnonzero(firsts), len(data))
        self.times = self._times(indices)
        self._heads = indices[firsts]
        self._keys = self._places(np.cumsum(firsts) - 1, indices)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    def find(self, queries: np.ndarray) -> np.ndarray:
        """The number of each query's series, or −1 if that has no entry."""
        keys = flat_keys(np.concatenate([self._heads, queries]), self._shape, self._others)
        known, asked = np.split(keys, [len(self._heads)])
        number = np.searchsorted(known, asked).clip(max=len(known) - 1)
        return np.where(known[number] == asked, number, -1)

    def neighbours(self, queries: np.ndarray) -> Neighbours:
        number, times = self.find(queries), self._times(queries)
        cut = np.searchsorted(self._keys, self._places(number, queries), side="right")
        before, after = (cut - 1).clip(0), cut.clip(max=len(self._keys) - 1)
        has_before = (number >= 0) & (cut > self.starts[number])
        has_after = (number >= 0) & (cut < self.starts[number + 1])
        since = np.where(has_before, times - self.times[before], np.inf)
        return Neighbours(
            before, after, since, np.where(has_after, self.times[after] - times, np.inf)
        )

    def interpolate(self, values: np.ndarray, around: Neighbours, flat_ends: bool) -> np.ndarray:
        """Straight lines between entries, and NaN in an empty series or beyond its ends."""
        left, right = values[self.order[around.before]], values[self.order[around.after]]
        left = np.where(np.isinf(around.since), right, left).astype(np.float64)
        width = around.since + around.until
        share = np.divide(around.since, width, out=np.zeros(len(width)), where=np.isfinite(width))
        unknown = np.isinf(around.distance if flat_ends else width)
        return np.where(unknown, np.nan, left + share * (right - left))

    def _places(self, number: np.ndarray, indices: np.ndarray) -> np.ndarray:
        for mode in self.axis:
            number = number * self._shape[mode] + indices[:, mode]
        return number

    def _times(self, indices: np.ndarray) -> np.ndarray:
        times = np.zeros(len(indices))
        for mode in self.axis:
            rows = indices[:, mode]
            irregular = len(self.axis) == 1 and mode in self._positions
            times = times * self._shape[mode] + (self._positions[mode][rows] if irregular else rows)
        return times


@dataclass
class SeriesIndex:
    """Observations that keep their arrangement along each axis that is asked for."""

    data: Observations
    positions: Positions
    _series: dict[Axis, Series] = field(default_factory=dict, init=False, repr=False)

    def along(self, axis: Axis) -> Series:
        if axis not in self._series:
            self._series[axis] = Series(self.data, axis, self.positions)
        return self._series[axis]

    def interpolate(self, axis: Axis, queries: np.ndarray, flat_ends: bool = False) -> np.ndarray:
        series = self.along(axis)
        return series.interpolate(self.data.values, series.neighbours(queries), flat_ends)

    def state(self) -> State:
        positions = list(self.positions.items())
        return {"indices": self.data.indices, "values": self.data.values, "positions": positions}

    @classmethod
    def from_state(cls, state: State, shape: Sequence[int]) -> "SeriesIndex":
        data = Observations(state["indices"], state["values"], shape, assume_unique=True)
        return cls(data, dict(state["positions"]))
