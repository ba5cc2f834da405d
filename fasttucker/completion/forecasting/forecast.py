"""Extending every series of a window, with a direct forecaster for each bucket of horizons."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from fasttucker.completion.analysis.series import steps_along
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.forecasting.direct import Backtest, DirectForecaster
from fasttucker.completion.forecasting.features import LagFeatures
from fasttucker.completion.forecasting.window import Window, periods_of

_BACKTEST_SAMPLES = 24_000


@dataclass(frozen=True)
class Forecasters:
    """What a window's settled steps have taught so far, which holds for any that has the same."""

    source: tuple[np.ndarray, ...]
    periods: tuple[int, ...]
    by_bucket: dict[int, DirectForecaster] = field(default_factory=dict)


class Forecast:
    """It takes over an earlier forecast's `forecasters` if they still hold."""

    def __init__(
        self, window: Window, variables: Variables, median: bool, forecasters: Forecasters | None
    ) -> None:
        self._window = window
        self._median = median
        self._variables = variables.of(window.series.heads).astype(np.intp)
        settled = window.values[: window.settled]
        names = np.delete(window.series.heads, window.series.axis, axis=1)
        source = settled.view(np.int32), window.centre, window.scale, names
        if forecasters is None or not all(map(np.array_equal, source, forecasters.source)):
            forecasters = Forecasters(source, periods_of(settled[:, np.argsort(-window.scale)]))
        self.forecasters = forecasters
        # Bucket k has the horizons after edge k, up to edge k + 1. A whole cycle ends a bucket.
        edges = np.unique(np.rint(2 ** (np.arange(32) / 2))).astype(int)
        for period in forecasters.periods:
            edges[np.abs(np.log(edges / period)).argmin()] = period
        self._edges = np.append(0, edges)

        seen = np.isfinite(settled)
        warm_up = min(max((0, *forecasters.periods)[-1], 8), len(seen) // 4)
        self._starts = np.maximum(seen.argmax(axis=0), warm_up)
        self._is_busy = seen.any(axis=1)
        # Later samples count more, as the first profiles are still rough.
        self._recency = np.linspace(1, 4, len(seen), dtype=np.float32)
        chances = seen * self._recency[:, None]
        chances *= (
            _BACKTEST_SAMPLES / chances.sum(dtype=np.float64)
            if seen.sum() > _BACKTEST_SAMPLES
            else 1
        )
        self._targets = np.nonzero(
            np.random.default_rng(0).random(seen.shape, np.float32) < chances
        )
        self._odds = np.minimum(chances[self._targets], 1)

    def claims(self, indices: np.ndarray) -> np.ndarray:
        """Which of these cells it can predict."""
        window = self._window
        horizons = self._horizons(indices)
        last = np.inf if window.explained is None else len(window.explained) - len(window.values)
        is_ahead = (horizons > 0) & (horizons <= last) & (self._nearest(0) is not None)
        return is_ahead & (window.series.find(indices) >= 0)

    def estimate(self, indices: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and how far from them the (k, n) signed levels lie."""
        window = self._window
        series = window.series.find(indices)
        horizons = self._horizons(indices)
        origins = np.full(len(series), len(window.values) - 1)
        wanted = np.searchsorted(self._edges, horizons.clip(max=max(window.settled // 3, 1))) - 1
        buckets = {x: self._nearest(x) or 0 for x in np.unique(wanted).tolist()}
        predicted = np.empty(len(series))
        offsets = np.empty(levels.shape)
        # After each small product, BLAS's threads would go on spinning beside the kernels'.
        with threadpool_limits(1, "blas"):
            forecasters = self._fitted({*buckets.values()})
            rows = self._features.rows(origins, series, horizons)
            for asked, bucket in buckets.items():
                at = np.flatnonzero(wanted == asked)
                predicted[at], offsets[:, at] = forecasters[bucket].estimate(
                    rows.take(at), horizons[at], levels[:, at]
                )
        if window.explained is not None:
            predicted += window.explained[origins + horizons, series]
        trend = window.centre[series] + window.slope[series] * (origins + horizons)
        return trend + window.scale[series] * predicted, window.scale[series] * offsets

    def _horizons(self, indices: np.ndarray) -> np.ndarray:
        window = self._window
        return (
            window.sign * steps_along(indices, window.series.shape, window.series.axis) - window.end
        )

    @cached_property
    def _features(self) -> LagFeatures:
        return LagFeatures(self._window, self.forecasters.periods, self._variables)

    def _nearest(self, bucket: int) -> int | None:
        """The nearest bucket, a shorter one first, for which the record has enough samples."""
        others = (*range(bucket, -1, -1), *range(bucket + 1, 10))
        return next(
            (x for x in others if x in self.forecasters.by_bucket or len(self._samples(x)[0]) >= 8),
            None,
        )

    def _samples(self, bucket: int) -> tuple[np.ndarray, ...]:
        """The origins, series and horizons of past forecasts, and their places in the sample."""
        steps, series = self._targets
        shortest, longest = self._edges[bucket : bucket + 2]
        horizons = np.random.default_rng(longest).integers(shortest, longest, len(steps)) + 1
        origins = steps - horizons
        # The record ends at a step that has some entry, so the samples start from such steps too.
        at = np.flatnonzero((origins >= self._starts[series]) & self._is_busy[origins.clip(0)])
        return origins[at], series[at], horizons[at], at

    def _fitted(self, buckets: set[int]) -> dict[int, DirectForecaster]:
        """Those that are missing get their features in one pass over the history."""
        found = self.forecasters.by_bucket
        if not (samples := {x: self._samples(x) for x in buckets - found.keys()}):
            return found
        features = self._features
        origins, series, horizons, at = map(np.concatenate, zip(*samples.values(), strict=True))
        rows = features.rows(origins, series, horizons)
        targets = origins + horizons
        recency = self._recency[targets] / self._odds[at]
        values = self._window.values[targets, series]
        weights = recency * features.importance[series]
        # Series of one variable and about as noisy share a regression. A busy road follows its
        # cycle and a quiet one its mean, so the groups are small where errors matter most.
        variables = self._variables * (self._variables.max() < 32)
        order = np.lexsort((features.noise, variables))
        shares = features.importance[order] / features.importance.sum()
        octiles = (8 * (np.cumsum(shares) - shares / 2)).astype(int)[np.argsort(order)]
        groups = np.unique(8 * variables + octiles, return_inverse=True)[1]
        for bucket in samples:
            own = np.flatnonzero(np.searchsorted(self._edges, horizons) == bucket + 1)
            backtest = Backtest(
                rows.take(own), values[own], targets[own], recency[own], weights[own]
            )
            found[bucket] = DirectForecaster(
                backtest, groups, self._edges[bucket + 1], self._median
            )
        return found
