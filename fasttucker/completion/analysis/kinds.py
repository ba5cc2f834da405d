"""What each variable's numbers mean: angles, running totals, categories, limits and dry spells.

A model sees angles and categories as several channels of plain numbers, each fitted on its own.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fasttucker.completion.analysis.series import Axis, SeriesIndex
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.options import NETWORKS, Options
from fasttucker.data.observations import Observations

_MAX_CHANNELS = 6
_MIN_ENTRIES, _MAX_INFERRED = 20, 2000
# An extreme that this share of the values sits on is the end of a scale.
_PILE = 0.01


@dataclass(frozen=True)
class Meanings:
    """For each variable: its kind, and the bounds of its fills.

    An angle runs from `low` to `high`, which is one turn. `categories` lists a category's values.
    A fill under `dry` is zero. `learnt` marks the (low, high) that came from the data.
    """

    variables: Variables
    kinds: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    learnt: np.ndarray
    dry: np.ndarray
    categories: dict[int, np.ndarray]

    @cached_property
    def channels(self) -> int:
        counts = [_codes(len(values)).shape[1] for values in self.categories.values()]
        return max(1 + ("angle" in self._present), *counts, 1)

    @property
    def is_coded(self) -> bool:
        return not self._present.isdisjoint(("angle", "category"))

    def channel(self, known: SeriesIndex, channel: int) -> SeriesIndex:
        return known.with_values(self.encode(known.data, channel)) if self.is_coded else known

    def of_kind(self, indices: np.ndarray, *kinds: str) -> np.ndarray:
        """The places of the coordinates whose variable is of one of these kinds."""
        if self._present.isdisjoint(kinds):
            return np.zeros(0, np.intp)
        return np.flatnonzero(np.isin(self.kinds, kinds)[self.variables.of(indices)])

    def encode(self, data: Observations, channel: int) -> np.ndarray:
        """The values of one channel. Plain variables are the same in all."""
        if not self.is_coded:
            return data.values
        values, rows = data.values.astype(np.float64), self.variables.of(data.indices)
        at = self.of_kind(data.indices, "angle")
        turn = (self.high - self.low)[rows[at]]
        values[at] = (np.sin if channel == 1 else np.cos)(2 * np.pi * values[at] / turn)
        for variable, seen in self.categories.items():
            at, codes = np.flatnonzero(rows == variable), _codes(len(seen))
            values[at] = codes[_nearest(seen, values[at]), min(channel, codes.shape[1] - 1)]
        return values

    def decode(self, indices: np.ndarray, channels: list[np.ndarray]) -> np.ndarray:
        """Fills from each channel's predictions. The first is changed in place."""
        values, rows = channels[0], self.variables.of(indices)
        if len(at := self.of_kind(indices, "angle")):
            turn = (self.high - self.low)[rows[at]]
            values[at] = np.arctan2(channels[1][at], values[at]) * turn / (2 * np.pi)
        for variable, seen in self.categories.items():
            at, codes = np.flatnonzero(rows == variable), _codes(len(seen))
            points = np.column_stack([channel[at] for channel in channels[: codes.shape[1]]])
            values[at] = seen[(points @ codes.T).argmax(axis=1)]
        if self.dry.any():
            values[(values > 0) & (values < self.dry[rows])] = 0
        return self.allowed(indices, values)

    def allowed(self, indices: np.ndarray, values: np.ndarray, wrap: bool = True) -> np.ndarray:
        """The nearest values that each variable can take, in place. Without `wrap`, an angle may
        pass the end of its turn, as the ends of an interval must."""
        low, high = (self.variables.spread(end, indices) for end in (self.low, self.high))
        at = self.of_kind(indices, "angle")
        angles, rows = values[at], self.variables.of(indices[at])
        np.clip(values, low, high, out=values)
        if len(at):
            start, turn = self.low[rows], (self.high - self.low)[rows]
            values[at] = start + (angles - start) % turn if wrap else angles
        for variable, seen in self.categories.items():
            at = np.flatnonzero(self.variables.of(indices) == variable)
            values[at] = seen[_nearest(seen, values[at])]
        return values

    def medians(self, indices: np.ndarray, fills: np.ndarray, middles: np.ndarray) -> np.ndarray:
        """The `middles` of the fills' distributions, except that a dry fill or a code stays."""
        stays = (fills == 0) & (self.variables.spread(self.dry, indices) > 0)
        stays[self.of_kind(indices, "angle", "category")] = True
        return self.allowed(indices, np.where(stays, fills, middles))

    def errors(self, truth: Observations, predicted: np.ndarray) -> np.ndarray:
        """Truth less prediction, the short way round for an angle."""
        errors, at = truth.values - predicted, self.of_kind(truth.indices, "angle")
        turn = (self.high - self.low)[self.variables.of(truth.indices[at])]
        errors[at] = (errors[at] + turn / 2) % turn - turn / 2
        return errors

    def with_dry_spells(self, truth: Observations, predicted: np.ndarray) -> "Meanings":
        """Where most values are zero, fills are zero up to the size at which the held-out values
        stop being mostly nearer to zero, and no more often than the values are."""
        dry, rows = np.zeros(len(self.kinds)), self.variables.of(truth.indices)
        for variable in np.flatnonzero(self.dry):
            order = np.flatnonzero(rows == variable)[np.argsort(predicted[rows == variable])]
            fills, actual = predicted[order], truth.values[order]
            gains = np.cumsum(np.abs(actual - fills) - actual)[: np.count_nonzero(actual == 0)]
            dry[variable] = max(fills[gains.argmax()], 0) if len(gains) else 0
        return replace(self, dry=dry)

    @cached_property
    def _present(self) -> set[str]:
        return set(self.kinds)


def _nearest(seen: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted((seen[1:] + seen[:-1]) / 2, values)


def _codes(count: int) -> np.ndarray:
    """A unit vector for each category: the corners of a simplex, or for many a curve."""
    waves = np.arange(1, max(2, min(count, _MAX_CHANNELS + 1)))
    codes = np.cos(np.pi * np.outer(np.arange(count) + 0.5, waves) / count) + (count == 1)
    return codes / np.linalg.norm(codes, axis=1, keepdims=True)


def find_meanings(
    known: SeriesIndex, variables: Variables, axis: Axis, options: Options
) -> Meanings:
    """What the user says of each variable, and otherwise what its values show.

    The papers' models take the values as their papers do.
    """
    data, count = known.data, variables.count
    kinds, categories = ["number"] * count, {}
    ends, learnt = np.tile([[-np.inf], [np.inf]], count), np.ones((2, count), bool)
    dry, rows = np.zeros(count), variables.of(data.indices)
    ends[0, np.bincount(rows[data.values < 0], minlength=count) == 0] = 0
    if data.values.min() < 0:
        ends[0, variables.counts(data.indices) == 0] = -np.inf
    infer = options.model not in NETWORKS and count <= _MAX_INFERRED
    named = [row for row in range(count) if options.kind_of(row)] if options.kinds else []
    for row, values, follows in _by_variable(
        known, variables, axis, range(count) if infer else named
    ):
        given = options.kind_of(row)
        kinds[row] = kind = given or _inferred_kind(values, follows)
        if kind == "cumulative" and not axis:
            raise ValueError("a cumulative variable needs an order; name the `time` mode")
        if kind == "angle":
            turn = 2 * np.pi if 1 < np.abs(values).max() <= 2 * np.pi + 0.01 else 360.0
            ends[:, row] = np.array([0, turn]) - turn / 2 * (values.min() < 0)
            learnt[:, row] = False
        elif kind == "category":
            categories[row] = np.unique(values).astype(np.float64)
        elif kind == "number" and not given and len(values) >= _MIN_ENTRIES:
            ends[:, row] = _scale_ends(values, ends[0, row])
            is_dry = values.min() == 0 and (values == 0).mean() > 0.5
            dry[row] = is_dry and len(np.unique(values)) > 2
    for row, pair in options.limits(count):
        if kinds[row] != "angle":
            ends[:, row], learnt[:, row] = pair, False
    return Meanings(variables, tuple(kinds), ends[0], ends[1], learnt, dry, categories)


def _by_variable(
    known: SeriesIndex, variables: Variables, axis: Axis, wanted: range | list[int]
) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Each variable's values in order of time, and whether each follows one of its own series."""
    if not wanted:
        return []
    order, follows = np.arange(len(known.data)), np.zeros(len(known.data), bool)
    if axis:
        order, follows = known.along(axis).order, ~follows
        follows[known.along(axis).starts[:-1]] = False
    rows = variables.of(known.data.indices)[order]
    grouped = np.argsort(rows, kind="stable")
    parts = np.split(grouped, np.cumsum(np.bincount(rows, minlength=variables.count)))
    return [
        (row, known.data.values[order[parts[row]]], follows[parts[row]])
        for row in wanted
        if len(parts[row])
    ]


def _inferred_kind(values: np.ndarray, follows: np.ndarray) -> str:
    before, after = values[:-1][follows[1:]], values[1:][follows[1:]]
    if len(after) < _MIN_ENTRIES:
        return "number"
    rises, falls = after > before, after < before
    # A meter may be reset or replaced, after which it starts again from near zero.
    resets = falls & (after < 0.2 * before) & (after >= 0)
    if rises.sum() >= max(_MIN_ENTRIES / 2, 5 * resets.sum()) and (falls == resets).all():
        return "cumulative"
    start = -180 if values.min() < 0 else 0
    if start <= values.min() < start + 30 and start + 330 < values.max() <= start + 360:
        # Leaving the top of the range, an angle lands just above its bottom, and seldom midway.
        # A machine that switches off lands on the bottom itself.
        steps = np.concatenate([after[before > start + 320], before[after > start + 320]]) - start
        landed = steps[(steps > 0) & (steps < 50)]
        midway = np.count_nonzero((steps > 130) & (steps < 230)) / 2
        if len(np.unique(landed)) >= 2 and len(landed) > 2 + 1.5 * midway + 0.03 * len(steps):
            return "angle"
    return "number"


def _scale_ends(values: np.ndarray, low: float) -> tuple[float, float]:
    """The extremes that values pile up on, as ratings do, or the 1 or 100 that they crowd under."""
    least, greatest, high = float(values.min()), float(values.max()), np.inf
    enough = max(3, _PILE * len(values))
    if least < greatest:
        low = least if np.count_nonzero(values == least) >= enough else low
        high = greatest if np.count_nonzero(values == greatest) >= enough else high
    for ceiling in (1.0, 100.0) if least >= 0 and high == np.inf else ():
        near = np.flatnonzero(values > 0.95 * ceiling)
        # A series that has only just come near may well go on rising.
        if greatest <= ceiling and len(near) >= enough and np.ptp(near) > 2 * len(near):
            high = ceiling
    return low, high
