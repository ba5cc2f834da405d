"""Extending every series of a window, with a direct forecaster for each bucket of horizons."""

from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.forecasting.direct import DirectForecaster
from fasttucker.completion.forecasting.features import lag_features
from fasttucker.completion.forecasting.window import Window, periods_of

_BACKTEST_SAMPLES = 24_000
# Bucket k has the horizons after edge k, up to edge k + 1.
_EDGES = np.unique(np.rint(2 ** np.arange(-2, 16, 0.5))).astype(int)


class Forecasters(NamedTuple):
    """What a window's settled steps have taught so far, which holds for any that has the same."""

    source: int
    periods: tuple[int, ...]
    by_bucket: dict[int, DirectForecaster]


class Forecast:
    """It takes over an earlier forecast's `forecasters` if they still hold."""

    def __init__(
        self, window: Window, variables: Variables, median: bool, forecasters: Forecasters | None
    ) -> None:
        self._window = window
        self._median = median
        self._variables = variables.of(window.series.heads).astype(np.intp)
        settled = window.values[: window.settled]
        source = hash((settled.tobytes(), window.scale.tobytes()))
        if not forecasters or forecasters.source != source:
            forecasters = Forecasters(source, periods_of(settled[:, np.argsort(-window.scale)]), {})
        self.forecasters = forecasters

        seen = np.isfinite(settled)
        warm_up = min(max((8, *forecasters.periods)), len(seen) // 4)
        self._starts = np.maximum(seen.argmax(axis=0), warm_up)
        self._is_busy = seen.any(axis=1)
        draws = np.random.default_rng(0).random(seen.shape, np.float32)
        self._targets = np.nonzero(seen & (draws < _BACKTEST_SAMPLES / seen.sum()))
        # The buckets for which the record has enough samples, of those within a third of it.
        reach = np.searchsorted(_EDGES, max(len(seen) // 3, 1))
        self._buckets = np.flatnonzero([len(self._samples(x)[0]) >= 8 for x in range(reach)])

    def claims(self, indices: np.ndarray) -> np.ndarray:
        """Which of these cells it can predict."""
        window = self._window
        horizons = window.horizons(indices)
        last = np.inf if window.explained is None else len(window.explained) - len(window.values)
        is_ahead = (horizons > 0) & (horizons <= last) & bool(len(self._buckets))
        return is_ahead & (window.series.find(indices) >= 0)

    def estimate(self, indices: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and how far from them the (k, n) signed levels lie."""
        window = self._window
        series = window.series.find(indices)
        horizons = window.horizons(indices)
        end = len(window.values) - 1
        buckets = self._buckets[np.searchsorted(_EDGES[self._buckets[1:]], horizons)]
        _, periods, forecasters = self.forecasters
        # The missing forecasters' samples get their features in the same pass over the history.
        samples = {x: self._samples(x) for x in {*buckets} - forecasters.keys()}
        asked = np.hstack([[np.full_like(series, end), series, horizons], *samples.values()])
        predicted = np.empty(len(series))
        offsets = np.empty(levels.shape)
        # After each small product, BLAS's threads would go on spinning beside the kernels'.
        with threadpool_limits(1, "blas"):
            rows = lag_features(window, periods, self._variables, *asked)
            stop = len(series)
            for bucket, (origins, own, ahead) in samples.items():
                stop += len(own)
                forecasters[bucket] = DirectForecaster(
                    rows.take(slice(stop - len(own), stop)), window.values[origins + ahead, own],
                    origins + ahead, _EDGES[bucket + 1], self._median,
                )  # fmt: skip
            for bucket in np.unique(buckets):
                at = np.flatnonzero(buckets == bucket)
                predicted[at], offsets[:, at] = forecasters[bucket].estimate(
                    rows.take(at), horizons[at], levels[:, at]
                )
        if window.explained is not None:
            predicted += window.explained[end + horizons, series]
        trend = window.centre[series] + window.slope[series] * (end + horizons)
        return trend + window.scale[series] * predicted, window.scale[series] * offsets

    def _samples(self, bucket: int) -> np.ndarray:
        """The origins, series and horizons of past forecasts."""
        steps, series = self._targets
        shortest, longest = _EDGES[bucket : bucket + 2]
        horizons = np.random.default_rng(longest).integers(shortest, longest, len(steps)) + 1
        origins = steps - horizons
        # The record ends at a step that has some entry, so the samples start from such steps too.
        is_known = (origins >= self._starts[series]) & self._is_busy[origins.clip(0)]
        return np.array([origins, series, horizons])[:, is_known]
