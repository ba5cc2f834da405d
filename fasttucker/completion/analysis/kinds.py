"""What each variable's numbers mean: angles, running totals, categories, limits and dry spells.

A model sees angles and categories as several channels of plain numbers, each fitted on its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.series import Axis, SeriesIndex
from fasttucker.completion.analysis.transforms import extremes
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.options import NETWORKS, Options
from fasttucker.data.observations import Observations

_MAX_CHANNELS = 6
_MIN_ENTRIES = 20
_MOST_WET = 1.3


@dataclass(frozen=True)
class VariableTypes:
    """For each variable: its kind, and the bounds of its fills.

    An angle runs from `low` to `high`, which is one turn. `categories` lists a category's values.
    A fill under `dry` is zero, and the others of such a variable are `wet` times as large.
    `learnt` marks the (low, high) that came from the data.
    """

    variables: Variables
    kinds: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    learnt: np.ndarray
    dry: np.ndarray
    categories: dict[int, np.ndarray]
    wet: float = 1.0

    @cached_property
    def channels(self) -> int:
        counts = [_codes(len(values)).shape[1] for values in self.categories.values()]
        return max([1 + ("angle" in self._present), *counts])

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
        values = data.values.astype(np.float64)
        rows = self.variables.of(data.indices)
        at = self.of_kind(data.indices, "angle")
        turn = self._turn(data.indices[at])
        values[at] = (np.sin if channel == 1 else np.cos)(2 * np.pi * values[at] / turn)
        for variable, seen in self.categories.items():
            at = rows == variable
            codes = _codes(len(seen))
            values[at] = codes[_nearest(seen, values[at]), min(channel, codes.shape[1] - 1)]
        return values

    def decode(self, indices: np.ndarray, channels: list[np.ndarray]) -> np.ndarray:
        """Fills from each channel's predictions. The first is changed in place."""
        values = channels[0]
        rows = self.variables.of(indices)
        if len(at := self.of_kind(indices, "angle")):
            turn = self._turn(indices[at])
            values[at] = np.arctan2(channels[1][at], values[at]) * turn / (2 * np.pi)
        for variable, seen in self.categories.items():
            at = rows == variable
            codes = _codes(len(seen))
            points = np.column_stack([channel[at] for channel in channels[: codes.shape[1]]])
            values[at] = seen[(points @ codes.T).argmax(axis=1)]
        if self.dry.any():
            at = (values > 0) & (self.dry[rows] > 0)
            values[at] *= self.wet * (values >= self.dry[rows])[at]
        return self.allowed(indices, values)

    def allowed(self, indices: np.ndarray, values: np.ndarray, wrap: bool = True) -> np.ndarray:
        """The nearest values that each variable can take, in place. Without `wrap`, an angle may
        pass the end of its turn, as the ends of an interval must."""
        low, high = (self.variables.spread(end, indices) for end in (self.low, self.high))
        at = self.of_kind(indices, "angle")
        angles = values[at]
        np.clip(values, low, high, out=values)
        if len(at):
            start = self.variables.spread(self.low, indices[at])
            values[at] = start + (angles - start) % self._turn(indices[at]) if wrap else angles
        for variable, seen in self.categories.items():
            at = self.variables.of(indices) == variable
            values[at] = seen[_nearest(seen, values[at])]
        return values

    def medians(self, indices: np.ndarray, fills: np.ndarray, middles: np.ndarray) -> np.ndarray:
        """The `middles` of the fills' distributions, except that a dry fill or a code stays."""
        stays = (fills == 0) & (self.variables.spread(self.dry, indices) > 0)
        stays[self.of_kind(indices, "angle", "category")] = True
        return self.allowed(indices, np.where(stays, fills, middles))

    def errors(self, truth: Observations, predicted: np.ndarray) -> np.ndarray:
        """Truth less prediction, the short way round for an angle."""
        errors = truth.values - predicted
        at = self.of_kind(truth.indices, "angle")
        turn = self._turn(truth.indices[at])
        errors[at] = (errors[at] + turn / 2) % turn - turn / 2
        return errors

    def with_dry_spells(self, truth: Observations, predicted: np.ndarray) -> "VariableTypes":
        """Where most values are zero, so are the smallest fills: as far as the held-out values are
        mostly nearer to zero, and as that costs under 5% of the total.

        The other fills make up for that, and for what roots and robust losses take off the storms.
        """
        dry = np.zeros(len(self.kinds))
        rows = self.variables.of(truth.indices)
        predicted = predicted.clip(0)
        for variable in np.flatnonzero(self.dry):
            at = np.flatnonzero(rows == variable)
            at = at[np.argsort(predicted[at])]
            fills = predicted[at]
            actual = truth.values[at]
            gains = np.cumsum(np.abs(actual - fills) - actual)
            # A fill near the mean is no dry spell: all of a flat forecast could fall under it.
            cheap = (np.cumsum(fills) <= 0.05 * fills.sum()) & (2 * len(at) * fills <= fills.sum())
            dry[variable] = fills[gains[cheap].argmax()] if cheap.any() else 0
        if not (at := dry[rows] > 0).any():
            return replace(self, dry=dry)
        # In units of each variable's mean, since one alone has too few storms to show a bias.
        pair = np.array([predicted, truth.values - predicted])[:, at]
        fills, errors = pair / np.bincount(rows, predicted)[rows[at]] * np.bincount(rows)[rows[at]]
        # James-Stein shrinkage: none of a shortfall that is within one standard error.
        shortfall = max(errors.sum() - errors @ errors / errors.sum(), 0) if errors.sum() > 0 else 0
        kept = fills[(predicted >= dry[rows])[at]].sum()
        return replace(self, dry=dry, wet=float(min((fills.sum() + shortfall) / kept, _MOST_WET)))

    def contradicted(self, known: SeriesIndex, axis: Axis, options: Options) -> bool:
        """Whether the entries rule out a kind that was inferred. One glitch does not."""
        kinds = enumerate(self.kinds)
        inferred = [row for row, kind in kinds if kind != "number" and not options.kind_of(row)]
        for row, values, pairs in _by_variable(known, self.variables, axis, inferred):
            wrong = (values < self.low[row]) | (values > self.high[row])
            if self.kinds[row] == "cumulative":
                wrong = _falls(*pairs)
            if wrong.sum() > 1 + len(values) / 1000:
                return True
        return False

    def _turn(self, indices: np.ndarray) -> np.ndarray:
        return self.variables.spread(self.high - self.low, indices)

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


def infer_types(
    known: SeriesIndex, variables: Variables, axis: Axis, options: Options
) -> VariableTypes:
    """What the user says of each variable, and otherwise what its values show.

    The papers' models take the values as their papers do, within the same bounds.
    """
    count = variables.count
    kinds = ["number"] * count
    categories = {}
    ends = np.tile([[-np.inf], [np.inf]], count)
    ends[0, extremes(known.data, variables)[0] >= 0] = 0
    learnt = np.ones((2, count), bool)
    dry = np.zeros(count)
    infer = options.model not in NETWORKS
    # Thousands of rows are one quantity, and too many to look at one by one.
    rows = [row for row in range(count) if count <= 2000 or options.kind_of(row)]
    for row, values, pairs in _by_variable(known, variables, axis if infer else (), rows):
        given = options.kind_of(row)
        kinds[row] = kind = given or _inferred_kind(values, *pairs)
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
            is_dry = infer and values.min() == 0 and (values == 0).mean() > 0.5
            dry[row] = is_dry and len(np.unique(values)) > 2
    for row, pair in options.limits(count):
        if kinds[row] != "angle":
            ends[:, row] = pair
            learnt[:, row] = False
    return VariableTypes(variables, tuple(kinds), ends[0], ends[1], learnt, dry, categories)


def _by_variable(
    known: SeriesIndex, variables: Variables, axis: Axis, wanted: list[int]
) -> Iterator[tuple[int, Any, Any]]:
    """Each variable's values in order of time, and as pairs (before, after) within its series."""
    if not wanted:
        return
    order = known.along(axis).order if axis else np.arange(len(known.data))
    follows = np.full(len(order), bool(axis))
    follows[known.along(axis).starts[:-1] if axis else 0] = False
    values = known.data.values[order]
    places: Any = pd.Series(order).groupby(variables.of(known.data.indices)[order]).indices
    for row in places.keys() & wanted:
        later = places[row][follows[places[row]]]
        yield row, values[places[row]], (values[later - 1], values[later])


def _falls(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """A meter that is reset or replaced does not fall: it starts again from near zero."""
    return (after < before) & ((after >= 0.2 * before) | (after < 0))


def _inferred_kind(values: np.ndarray, before: np.ndarray, after: np.ndarray) -> str:
    if len(after) < _MIN_ENTRIES:
        return "number"
    rises = np.sum(after > before) >= np.maximum(_MIN_ENTRIES / 2, 5 * np.sum(after < before))
    if rises and not _falls(before, after).any():
        return "cumulative"
    start = -180 if values.min() < 0 else 0
    spans = start <= values.min() < start + 30 and start + 330 < values.max() <= start + 360
    return "angle" if spans and _wraps(before - start, after - start) else "number"


def _wraps(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether steps between 0 and 360 go round. A machine that switches on and off does not."""
    # Leaving the top of the range, an angle lands just above its bottom, and seldom midway.
    steps = np.concatenate([after[before > 320], before[after > 320]])
    landed = steps[(steps > 0) & (steps < 50)]
    midway = np.sum((steps > 130) & (steps < 230))
    # Held out, a value is as well predicted from across the seam as from its own side.
    errors = np.abs(after - before)
    own = errors[(errors > 0) & (errors <= 180)]
    # Values in no order land there half as often as midway; ask for three standard errors more.
    if len(landed) <= 2 + midway / 2 + 3 * np.sqrt(0.75 * midway) or not len(own):
        return False
    return np.quantile(360 - errors[errors > 180], 0.25) <= 1.5 * np.quantile(own, 0.75)


def _scale_ends(values: np.ndarray, low: float) -> tuple[float, float]:
    """The extremes that 1% of the values sit on, as ratings do, or a 1 or 100 they crowd under."""
    least = values.min()
    greatest = values.max()
    high = np.inf
    enough = max(3, len(values) / 100)
    if least < greatest:
        low = least if np.sum(values == least) >= enough else low
        high = greatest if np.sum(values == greatest) >= enough else high
    for ceiling in (1.0, 100.0) if least >= 0 and high == np.inf else ():
        near = np.flatnonzero(values > 0.95 * ceiling)
        # A series that has only just come near may well go on rising.
        if greatest <= ceiling and len(near) >= enough and np.ptp(near) > 2 * len(near):
            high = ceiling
    return low, high
