"""Steps after the last entry, or before the first: a regression for each horizon, tried on the
record's own past."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fasttucker.completion.analysis.effects import RowEffects, backfit
from fasttucker.completion.analysis.periods import find_periods
from fasttucker.completion.analysis.series import Axis, SeriesIndex, steps_along
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.beyond.history import History
from fasttucker.completion.validation.scores import Scores

_TRIALS, _MIN_TRIALS, _BLOCKS = 24_000, 8, 5
_RIDGES = (1e-6, 1e-3, 1e-2, 0.1, 1.0)
# How much each variable leans on the regression that all share.
_POOLING, _MAX_OWN = (3.0, 0.3, 0.02), 64
# Horizons up to each of these share a regression.
_HORIZONS = np.unique(np.rint(1.25 ** np.arange(50)).astype(np.int64))
_BINS, _SEARCHED = 6, 14


@dataclass(frozen=True)
class _Regression:
    coefficients: np.ndarray
    edges: tuple[np.ndarray, ...]
    log_size: RowEffects
    scores: Scores
    typical: float
    largest: float


class Forecast:
    """Extends the series of `known` along the axis, forwards or `backward`."""

    def __init__(
        self, known: SeriesIndex, axis: Axis, variables: Variables, median: bool, backward: bool
    ) -> None:
        self._known, self._axis, self._backward, self._median = known, axis, backward, median
        self._variables = variables if variables.count <= _MAX_OWN else Variables()
        self._regressions: dict[int, _Regression | None] = {}

    def claims(self, indices: np.ndarray) -> np.ndarray:
        """Which of these cells, all outside the record on this side, it can predict."""
        series = self._known.along(self._axis)
        if (
            np.ptp(series.busy[0]) * len(series.heads) > 50 * len(series.steps)
            or not self._nearest(0)[1]
        ):
            return np.zeros(len(indices), bool)
        return series.find(indices) >= 0

    def estimate(self, indices: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and how far from them the (k, n) signed levels lie."""
        history, steps = self._history, steps_along(indices, self._known.data.shape, self._axis)
        series = self._known.along(self._axis).find(indices)
        horizons = (-steps if self._backward else steps) - history.end
        origins = np.full(len(steps), len(history.values) - 1)
        wanted = np.searchsorted(_HORIZONS, np.minimum(horizons, max(len(history.values) // 3, 1)))
        predicted, offsets = np.empty(len(steps)), np.empty(levels.shape)
        for number in np.unique(wanted).tolist():
            at = np.flatnonzero(wanted == number)
            number, found = self._nearest(number)
            assert found is not None
            cells, coefficients = (
                (origins[at], series[at]),
                found.coefficients[self._variables.of(indices[at])],
            )
            change = np.einsum("ef,ef->e", history.features(*cells, horizons[at]), coefficients)
            further = np.maximum(horizons[at] / _HORIZONS[number], 1)
            predicted[at] = history.latest[cells] + change.clip(
                -further * found.largest, further * found.largest
            )
            columns = self._columns(*cells, horizons[at], predicted[at], found.edges)
            sizes = history.volatility[cells] * np.exp(found.log_size.predict(columns))
            nearer = [
                x.typical for back in (1, 3, 6) if (x := self._nearest(max(number - back, 0))[1])
            ]
            # Errors do not shrink with the horizon, and go on growing past those that were tried.
            growth = np.clip(np.log2(found.typical / nearer[1]), 0.5, 1)
            sizes *= max(1, max(nearer) / found.typical) * further**growth
            offsets[:, at] = sizes * found.scores.at(levels[:, at])
        scale = history.scale[series]
        return history.centre[series] + scale * predicted, scale * offsets

    @cached_property
    def _history(self) -> History:
        return History(
            self._known, self._axis, find_periods(self._known, self._axis), self._backward
        )

    def _nearest(self, number: int) -> tuple[int, _Regression | None]:
        """The nearest horizon, a shorter one first, for which the record has enough trials."""
        for other in (*range(number, -1, -1), *range(number + 1, _SEARCHED)):
            if found := self._regression(other):
                return other, found
        return number, None

    def _regression(self, number: int) -> _Regression | None:
        if number not in self._regressions:
            self._regressions[number] = self._fit(number)
        return self._regressions[number]

    def _fit(self, number: int) -> _Regression | None:
        history, rng = self._history, np.random.default_rng(number)
        (length, count), longest = history.values.shape, int(_HORIZONS[number])
        first = min(max((0, *history.periods)[-1], 8), length // 4) + longest
        cells = np.flatnonzero(np.isfinite(history.values[first:]))
        cells = (
            np.sort(rng.choice(cells, _TRIALS, replace=False)) if len(cells) > _TRIALS else cells
        )
        targets, series = divmod(cells + first * count, count)
        horizons = rng.integers(_HORIZONS[number - 1] + 1 if number else 1, longest + 1, len(cells))
        # The record ends at a step that has some entry, so the trials start from such steps too.
        started = history.last_seen[targets - horizons, series] >= 0
        started &= np.isfinite(history.values).sum(axis=1)[targets - horizons] > 0
        if started.sum() < _MIN_TRIALS:
            return None
        targets, series, horizons = targets[started], series[started], horizons[started]
        origins, blocks = (
            targets - horizons,
            (targets - first) * 2 * _BLOCKS // (length - first) % _BLOCKS,
        )
        unit, latest = history.volatility[origins, series], history.latest[origins, series]
        features = history.features(origins, series, horizons) / unit[:, None]
        changes = ((history.values[targets, series] - latest) / unit).astype(np.float64)
        rows = self._variables.of(self._known.along(self._axis).heads)[series]
        problem = features, changes, rows, self._variables.count, blocks
        coefficients, errors = _cross_validated(*problem, np.ones(len(rows)))
        # A second pass discounts a few storms or, for the median, every large error.
        knee = (0.3 if self._median else 5) * np.abs(errors).mean() + 1e-30
        coefficients, errors = _cross_validated(*problem, 1 / np.maximum(np.abs(errors) / knee, 1))

        predicted = latest + unit * (changes - errors)
        levels = np.linspace(0, 1, _BINS + 1)[1:-1]
        edges = np.quantile(predicted, levels), np.quantile(unit, levels)
        columns = self._columns(origins, series, horizons, predicted, edges)
        typical = np.abs(errors).mean() + 1e-9
        logs, sizes = (
            np.log(np.abs(errors) + 0.1 * typical),
            [count, (*history.periods, 1)[0], *[_BINS] * 3],
        )
        fitted = logs.copy()
        for block in np.unique(blocks) if np.ptp(blocks) else ():
            own = blocks == block
            fitted[own] = backfit(columns[~own].T, logs[~own], sizes, passes=2).predict(
                columns[own]
            )
        # Neighbouring blocks share their swings, which flatters a short record's errors.
        doubt = np.sqrt(1 + 4 * max(longest, 2) / (length - first))
        scores = Scores.of(doubt * errors / np.exp(fitted), targets // longest)
        largest = 1.5 * float(np.abs(unit * changes).max())
        return _Regression(
            coefficients, edges, backfit(columns.T, logs, sizes, passes=2), scores, typical, largest
        )

    def _columns(
        self, origins: np.ndarray, series: np.ndarray, horizons: np.ndarray, predicted: np.ndarray,
        edges: tuple[np.ndarray, ...],
    ) -> np.ndarray:  # fmt: skip
        """What tells an error's size: the series, the phase, how stale the last entry is, the
        prediction and the volatility."""
        history = self._history
        stale = np.log2(1 + (origins - history.last_seen[origins, series]) / horizons)
        values = predicted, history.volatility[origins, series]
        phases = (origins + horizons) % (*history.periods, 1)[0]
        bins = map(np.searchsorted, edges, values)
        return np.column_stack([series, phases, np.minimum(stale, _BINS - 1).astype(int), *bins])


def _cross_validated(
    features: np.ndarray, targets: np.ndarray, rows: np.ndarray, count: int, blocks: np.ndarray,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """Each variable's ridge coefficients, and the errors of fits that left each block out."""
    both = np.column_stack([features, targets]) * np.sqrt(weights)[:, None]
    width, groups = features.shape[1], rows.astype(np.intp) * _BLOCKS + blocks
    parts = np.split(
        both[np.argsort(groups, kind="stable")],
        np.cumsum(np.bincount(groups, minlength=count * _BLOCKS))[:-1],
    )
    own = np.reshape([part.T @ part for part in parts], (count, _BLOCKS, width + 1, width + 1))
    # The last of these leaves nothing out.
    rest = own.sum(axis=1, keepdims=True) - np.pad(own, [(0, 0), (0, 1), (0, 0), (0, 0)])
    shared = rest.mean(axis=0, keepdims=True)

    def solve(grams: np.ndarray, ridge: float) -> tuple[float, float, np.ndarray]:
        normal = grams[..., :width, :width]
        damping = (ridge * np.einsum("...ii->...i", normal) + 1e-12)[..., None] * np.eye(width)
        found = np.linalg.solve(normal + damping, grams[..., :width, width:])[..., 0]
        found = np.broadcast_to(found, (count, _BLOCKS + 1, width))
        signed = np.concatenate([found[:, :-1], np.full((count, _BLOCKS, 1), -1)], axis=2)
        return float(((own @ signed[..., None])[..., 0] * signed).sum()), ridge, found

    best = min((solve(shared, ridge) for ridge in _RIDGES), key=lambda x: x[0])
    pooled = (solve(rest + share * shared, best[1]) for share in _POOLING if count > 1)
    found = min((best, *pooled), key=lambda x: x[0])[2]
    return found[:, -1], targets - np.einsum("ef,ef->e", features, found[rows, blocks])
