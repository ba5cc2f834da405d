"""What was known of each series at each step: the features of a forecast."""

import numpy as np

from fasttucker.completion.analysis.series import Axis, SeriesIndex, other_modes
from fasttucker.kernels.cpu.bayes.smoothing import running_means

MAX_CELLS, _MAX_STEPS = 1_500_000, 20_000
# Half-lives of the running means, in steps and in cycles, from slow to fast.
_LEVELS, _ANOMALIES, _PROFILES = (64, 16, 4, 1.2, 0.3), (48, 8, 2, 0.3), (12, 2, 0.2)


class History:
    """The latest steps of every series, each scaled to unit deviation. `backward` reverses time.

    No feature of a step looks at a later one, so any step can stand for the end of the record.
    """

    def __init__(
        self, known: SeriesIndex, axis: Axis, periods: tuple[int, ...], backward: bool
    ) -> None:
        series = known.along(axis)
        steps = -series.steps if backward else series.steps
        self.end, count = int(steps.max()), len(series.heads)
        length = int(min(self.end - steps.min() + 1, max(MAX_CELLS // count, 48), _MAX_STEPS))
        values = known.data.values[series.order].astype(np.float64)
        self.centre = np.bincount(series.numbers, values) / series.lengths
        values -= self.centre[series.numbers]
        self.scale = np.maximum.reduceat(np.abs(values), series.starts[:-1])
        self.scale += 1e-12 * np.abs(self.centre) + 1e-200
        values /= self.scale[series.numbers]
        deviation = np.sqrt(np.bincount(series.numbers, values**2) / series.lengths) + 1e-9
        self.scale *= deviation
        recent = steps > self.end - length
        self.values = np.full((length, count), np.nan, np.float32)
        cells = steps[recent] - self.end - 1, series.numbers[recent]
        self.values[cells] = (values / deviation[series.numbers])[recent]
        self.periods = tuple(period for period in periods if 2 * period < length)

        self._now = self._cascade(self.values, 1, (length, *_LEVELS), np.zeros_like(self.values))
        self.latest, self._cyclic, anomalies = self._now.pop(), [], self.values
        profile = self._now[2]
        for period in self.periods:
            profiles = self._cascade(self.values, period, _PROFILES, profile)
            self._cyclic += [(period, table) for table in profiles]
            profile, anomalies = profiles[0], np.full_like(self.values, np.nan)
            anomalies[period:] = self.values[period:] - profile[:-period]
            means = self._cascade(anomalies, 1, _ANOMALIES, np.zeros_like(self.values))
            self._now += [self.latest + table for table in means]
        self._profile, self._shared = profile, []
        others = other_modes(known.data.order, axis)
        groups = [series.heads[:, mode] for mode in others if len(others) > 1]
        for group in [np.zeros(count, int), *groups] if count > 1 else ():
            self._shared += self._pooled(
                anomalies if self.periods else self.values - profile, group
            )
        moves = np.abs(np.diff(anomalies, axis=0, prepend=np.float32(np.nan)))
        usual = np.nansum(moves, axis=0) / (np.isfinite(moves).sum(axis=0) + 1) + 1e-4
        slow = 2 * max((*self.periods, 0)[0], 24)
        self.volatility = (
            self._cascade(moves, 1, (slow,), np.tile(usual, (length, 1)))[0] + 0.3 * usual
        )
        seen = np.where(np.isnan(self.values), -1, np.arange(length, dtype=np.int32)[:, None])
        self.last_seen = np.maximum.accumulate(seen, axis=0)

    def features(self, origins: np.ndarray, series: np.ndarray, horizons: np.ndarray) -> np.ndarray:
        """(n, features) for the steps that lie these horizons on, less the `latest` values."""
        at, count = origins * self.values.shape[1] + series, self.values.shape[1]

        def cycles_back(period: int) -> np.ndarray:
            return at + np.maximum(-(-horizons % period), -origins) * count

        latest = self.latest.take(at)
        columns = [table.take(at) - latest for table in self._now]
        columns += [table.take(cycles_back(period)) - latest for period, table in self._cyclic]
        level = self._profile.take(cycles_back(self.periods[-1]) if self.periods else at)
        size = np.minimum(np.abs(level + (self.centre / self.scale)[series]), 1e4)
        for group, added, relative in self._shared:
            columns += [added[origins, group[series]], size * relative[origins, group[series]]]
        return np.column_stack(columns)

    def _pooled(self, anomalies: np.ndarray, group: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """The recent anomaly of each group of series, as a shift and as a share of its level."""
        order = np.argsort(group, kind="stable")
        _, firsts, group = np.unique(group[order], return_index=True, return_inverse=True)
        seen, level = np.isfinite(anomalies), np.abs(self._profile + self.centre / self.scale)
        sums, counts, levels = (
            np.add.reduceat(
                np.where(seen, x, np.float32(0))[:, order], firsts, axis=1, dtype=np.float32
            )
            for x in (anomalies, np.float32(1), level.clip(max=1e4).astype(np.float32))
        )
        sums[counts == 0] = np.nan
        means = (
            self._cascade(sums / x, 1, _ANOMALIES[1::2], np.zeros_like(sums))
            for x in (counts, levels + 0.1 * counts)
        )
        return [(group[np.argsort(order)], *pair) for pair in zip(*means, strict=True)]

    @staticmethod
    def _cascade(
        values: np.ndarray, lag: int, half_lives: tuple[float, ...], fallback: np.ndarray
    ) -> list[np.ndarray]:
        """Running means, each of which falls back on the one before."""
        tables = [np.ascontiguousarray(fallback, np.float32)]
        for half_life in half_lives:
            tables.append(np.empty(values.shape, np.float32))
            running_means(np.ascontiguousarray(values), lag, 0.5 ** (1 / half_life), *tables[-2:])
        return tables[1:]
