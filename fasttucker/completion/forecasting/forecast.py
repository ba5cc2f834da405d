"""Steps after the last entry, or before the first: a rule for each band of horizons, tried on the
record's own past."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from fasttucker.completion.analysis.effects import RowEffects, backfit
from fasttucker.completion.analysis.periods import find_periods
from fasttucker.completion.analysis.series import SeriesIndex, steps_along
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.forecasting.history import History, Rows
from fasttucker.completion.forecasting.rule import BLOCKS, Cases, Rule, fit_rule, typical_size
from fasttucker.completion.forecasting.trials import Targets, Trials
from fasttucker.completion.forecasting.window import Window
from fasttucker.completion.validation.scores import Scores
from fasttucker.data.observations import Observations

_GROUPS, _MAX_VARIABLES = 8, 32
_HORIZONS = np.unique(np.rint(2 ** (np.arange(32) / 2)).astype(np.int64))
_BINS, _SEARCHED = 6, 10
_WEEK, _MIN_CYCLES = 7, 1.3
_SEARCHED_CELLS = 1 << 17


@dataclass(frozen=True)
class _Band:
    """A rule, what tells the sizes of its errors, and the largest change that it has seen."""

    rule: Rule
    edges: tuple[np.ndarray, ...]
    log_size: RowEffects
    scores: Scores
    typical: float
    largest: float


@dataclass(frozen=True)
class Lessons:
    """What a window's settled steps have taught so far, which holds for any that has the same."""

    source: tuple[np.ndarray, ...]
    periods: tuple[int, ...]
    bands: dict[int, _Band | None] = field(default_factory=dict)


class Forecast:
    """Extends the series of a window, forwards or `backward`. It takes over the `lessons` of an
    earlier forecast if they still hold."""

    def __init__(
        self, window: Window, variables: Variables, median: bool, backward: bool,
        lessons: Lessons | None,
    ) -> None:  # fmt: skip
        self._window, self._backward, self._median = window, backward, median
        self._variables = variables.of(window.series.heads).astype(np.intp)
        rows = np.delete(window.series.heads, window.series.axis, axis=1)
        source = window.values[: window.settled].view(np.int32), window.centre, window.scale, rows
        if lessons is None or not all(map(np.array_equal, source, lessons.source)):
            lessons = Lessons(source, _periods(window))
        # Horizons up to each of these share a rule. One more than a cycle is another matter.
        self.lessons, self._longest = lessons, _HORIZONS.copy()
        for period in lessons.periods:
            self._longest[np.abs(np.log(_HORIZONS / period)).argmin()] = period

    def claims(self, indices: np.ndarray) -> np.ndarray:
        """Which of these cells, all outside the record on this side, it can predict."""
        return (self._window.series.find(indices) >= 0) & (self._nearest(0) is not None)

    def estimate(self, indices: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and how far from them the (k, n) signed levels lie."""
        window, series = self._window, self._window.series.find(indices)
        steps = steps_along(indices, window.series.shape, window.series.axis)
        horizons = (-steps if self._backward else steps) - window.end
        origins = np.full(len(steps), len(window.values) - 1)
        # After each small product, BLAS's threads would go on spinning beside the kernels'.
        with threadpool_limits(1, "blas"):
            predicted, offsets = self._from(origins, series, horizons, levels)
        scale, trend = window.scale[series], window.slope[series] * (origins + horizons)
        return window.centre[series] + trend + scale * predicted, scale * offsets

    def _from(
        self, origins: np.ndarray, series: np.ndarray, horizons: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        wanted = np.searchsorted(
            self._longest, np.minimum(horizons, max(self._window.settled // 3, 1))
        )
        numbers = {x: self._nearest(x) or 0 for x in np.unique(wanted).tolist()}
        # Errors do not shrink with the horizon, so a band is compared with nearer ones.
        nearer = {
            x: [self._nearest(max(x - back, 0)) or 0 for back in (0, 1, 2, 4)]
            for x in numbers.values()
        }
        bands = self._bands({x for others in nearer.values() for x in others})
        rows = self._history.rows(origins, series, horizons)
        predicted, offsets = np.empty(len(series)), np.empty(levels.shape)
        for asked, number in numbers.items():
            at, band = np.flatnonzero(wanted == asked), bands[number]
            own, cells = rows.take(at), (origins[at], series[at], horizons[at])
            cases, further = (
                self._cases(own, *cells),
                np.maximum(cells[2] / self._longest[number], 1),
            )
            changes = band.rule.predict(cases)
            limit = further * band.largest
            predicted[at] = own.latest + (own.volatility * changes).clip(-limit, limit)
            if len(levels):
                clues = _clues(own, cases, changes)
                columns = self._columns(own, *cells, clues, band.edges)
                sizes = own.volatility * np.exp(band.log_size.predict(columns))
                typical = [bands[x].typical for x in nearer[number]]
                # They go on growing past the horizons that were tried.
                growth = np.clip(np.log2(band.typical / typical[2]), 0.5, 1)
                sizes *= max(typical) / band.typical * further**growth
                offsets[:, at] = sizes * band.scores.at(levels[:, at])
        return predicted, offsets

    @cached_property
    def _history(self) -> History:
        return History(self._window, self.lessons.periods, self._variables)

    @cached_property
    def _groups(self) -> np.ndarray:
        """Series of one variable and about as noisy share a regression. A busy road follows its
        cycle and a quiet one its mean, so the groups are small where errors matter most."""
        history = self._history
        variables = self._variables * (self._variables.max() < _MAX_VARIABLES)
        order, importance = np.lexsort((history.noise, variables)), history.importance
        middles = np.empty(len(order))
        middles[order] = np.cumsum(importance[order]) - importance[order] / 2
        keys = (_GROUPS * middles / importance.sum()).astype(int) + _GROUPS * variables
        return np.unique(keys, return_inverse=True)[1]

    def _nearest(self, number: int) -> int | None:
        """The nearest band, a shorter one first, for which the record has enough trials."""
        for other in (*range(number, -1, -1), *range(number + 1, _SEARCHED)):
            if other not in self.lessons.bands and self._trials(other) is None:
                self.lessons.bands[other] = None
            if self.lessons.bands.get(other, True):
                return other
        return None

    def _bands(self, numbers: set[int]) -> dict[int, _Band]:
        """Those that are missing get their features in one pass over the history."""
        bands = self.lessons.bands
        if trials := {x: own for x in numbers if x not in bands and (own := self._trials(x))}:
            cells = zip(*(own[:3] for own in trials.values()), strict=True)
            rows, start = self._history.rows(*map(np.concatenate, cells)), 0
            for number, own in trials.items():
                start += len(own.series)
                bands[number] = self._fit(own, rows.take(slice(start - len(own.series), start)))
        return {number: band for number in numbers if (band := bands[number])}

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._history)

    def _trials(self, number: int) -> Trials | None:
        return self._targets.trials(
            self._longest[number - 1] + 1 if number else 1, self._longest[number]
        )

    def _fit(self, trials: Trials, rows: Rows) -> _Band:
        cells, targets = trials[:3], trials.origins + trials.horizons
        moves = (self._window.values[targets, trials.series] - rows.latest).astype(np.float64)
        cases, changes = self._cases(rows, *cells), moves / rows.volatility
        weights = trials.weights * self._history.importance[trials.series]
        settings = (
            trials.stretches,
            len(np.unique(targets)),
            self._groups.max() + 1,
            self._median,
        )
        rule, errors = fit_rule(cases, changes, weights / weights.mean(), *settings)

        clues = _clues(rows, cases, changes - errors)
        edges = tuple(np.quantile(x[::3], np.arange(1, _BINS) / _BINS) for x in clues)
        columns, typical = self._columns(rows, *cells, clues, edges), typical_size(errors)
        logs, blocks = np.log(np.abs(errors) + 0.1 * typical), trials.stretches % BLOCKS
        sizes = [len(self._groups), (*self.lessons.periods, 1)[0], *[_BINS] * (len(clues) + 1)]
        fitted = logs.copy()
        for block in np.unique(blocks) if np.ptp(blocks) else ():
            own = blocks == block
            others = backfit(columns[~own].T, logs[~own], sizes, passes=2)
            fitted[own] = others.predict(columns[own])
        # Neighbouring blocks share their swings, which flatters a short record's errors.
        longest = trials.horizons.max()
        doubt = np.sqrt(1 + 4 * max(longest, 2) / (np.ptp(targets) + 1))
        scores = Scores.of(doubt * errors / np.exp(fitted), targets // longest, trials.weights)
        log_size = backfit(columns.T, logs, sizes, passes=2)
        return _Band(rule, edges, log_size, scores, typical, 1.5 * float(np.abs(moves).max()))

    def _cases(
        self, rows: Rows, origins: np.ndarray, series: np.ndarray, horizons: np.ndarray
    ) -> Cases:
        context = [np.log(rows.volatility), np.log(self._history.noise[series])]
        context += [np.log1p(rows.staleness)]
        for period in self.lessons.periods:
            angles = np.float32(2 * np.pi / period) * ((origins + horizons) % period).astype("f4")
            context += [np.sin(angles), np.cos(angles)]
        features, groups = rows.features / rows.volatility[:, None], self._groups[series]
        return Cases(features, self._history.guesses, np.array(context, np.float32).T, groups)

    def _columns(
        self, rows: Rows, origins: np.ndarray, series: np.ndarray, horizons: np.ndarray,
        clues: tuple[np.ndarray, ...], edges: tuple[np.ndarray, ...],
    ) -> np.ndarray:  # fmt: skip
        """The series, the phase, how stale the last entry is, and the bin of each clue."""
        stale = np.minimum(np.log2(1 + rows.staleness / horizons), _BINS - 1).astype(int)
        phases = (origins + horizons) % (*self.lessons.periods, 1)[0]
        return np.array([series, phases, stale, *map(np.searchsorted, edges, clues)]).T


def _clues(rows: Rows, cases: Cases, changes: np.ndarray) -> tuple[np.ndarray, ...]:
    """To an error's size: the forecast, the volatility, and how far the guesses disagree."""
    return rows.latest + rows.volatility * changes, rows.volatility, cases.spread(changes)[1]


def _periods(window: Window) -> tuple[int, ...]:
    """Those of the fullest and largest series. A week is hard to tell from a few noisy ones, and
    costs next to nothing where there is none, so any cycle is tried seven at a time too."""
    values = window.values[: window.settled]
    order = np.lexsort((-window.scale, np.isnan(values).sum(axis=0)))
    values = values[:, order[: 1 + _SEARCHED_CELLS // len(values)]]
    seen = np.isfinite(values)
    entries = Observations(np.argwhere(seen), values[seen], values.shape, assume_unique=True)
    found = find_periods(SeriesIndex(entries, {}), (0,))
    found = (*found, _WEEK * found[0]) if len(found) == 1 else found
    return tuple(period for period in found if _MIN_CYCLES * period < len(values))
