"""What was known of each series at each step: the features of a forecast."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fasttucker.completion.analysis.series import other_modes
from fasttucker.completion.forecasting.window import Window
from fasttucker.kernels.cpu.bayes.smoothing import running_means

# Half-lives of the running means, from slow to fast: in cycles for a profile, and else in steps.
_LEVELS, _PROFILES = (64, 16, 4, 1.2, 0.3), (20, 2.5, 0.2)
_ANOMALIES, _RATIOS, _POOLED = (24, 3, 0.3), (8, 1), (8, 0.3)
_LAGS, _SLOPE = (1, 2, 3), 200
_MAX_RANK, _STEPS_PER_RANK = 32, 30
# Series are taken a few at a time, as each needs some thirty tables. The first few are kept.
_PART_CELLS, _KEPT_CELLS = 1 << 17, 400_000
_MAX_OFFSET, _TINY = 30, np.float32(1e-30)


class Rows(NamedTuple):
    """What is known when forecasts are made.

    Attributes:
        features: (n, features). The first `guesses` are guesses less `latest`, and the others
            corrections.
        latest: The series' last values.
        volatility: The size of its recent moves, net of its cycles.
        staleness: The steps since its last entry.
    """

    features: np.ndarray
    latest: np.ndarray
    volatility: np.ndarray
    staleness: np.ndarray

    def take(self, at: np.ndarray | slice) -> "Rows":
        return Rows(*(column[at] for column in self))


class _Tables(NamedTuple):
    """(steps, some series) tables. A profile has its period, and is read at the same phase."""

    levels: list[np.ndarray]
    profiles: list[tuple[int, np.ndarray]]
    shifts: list[np.ndarray]
    ratios: list[np.ndarray]
    slope: np.ndarray
    usual: np.ndarray
    filled: np.ndarray
    volatility: np.ndarray
    last_seen: np.ndarray


class History:
    """No feature of a step looks at a later one, so any step can stand for the end of the record.
    Only the scales and the shared patterns of the series come from all settled steps.

    Attributes:
        noise: The size of each series' moves net of its cycles, in its own deviations.
        importance: Of each series' errors, beside those of others of the same variable.
    """

    def __init__(self, window: Window, periods: tuple[int, ...], variables: np.ndarray) -> None:
        self.window, self.periods = window, periods
        self.guesses = len(_LEVELS) + len(_LAGS) + len(_PROFILES) * len(periods) + bool(periods)
        values, settled = window.values, window.settled
        self._width = max(16, _PART_CELLS // len(values) // 16 * 16)
        self._kept: dict[int, _Tables] = {}
        self._offset = (window.centre / window.scale).clip(-_MAX_OFFSET, _MAX_OFFSET)
        self._offset = self._offset.astype(np.float32)
        self._profile = np.hstack([self._slow_profile(values[:, x]) for x in self._parts()])
        anomalies, sizes = self._anomalies(slice(None))
        moves = np.abs(np.diff((anomalies if periods else values)[:settled], axis=0))
        counts = np.isfinite(moves).sum(axis=0, dtype=np.float32) + 1
        np.fmax(moves, 0, out=moves)
        self._usual_move = moves.sum(axis=0) / counts + np.float32(1e-4)
        self.noise = np.sqrt(np.einsum("ts,ts->s", moves, moves) / counts / 2) + np.float32(1e-3)
        shares = window.scale / np.bincount(variables, window.scale)[variables]
        self.importance = shares * self.noise
        self.importance /= np.bincount(variables, self.importance)[variables]
        self._pooled = list(self._pool(anomalies, sizes, shares.astype(np.float32)))
        self._patterns = self._find_patterns() if periods else None

    def rows(self, origins: np.ndarray, series: np.ndarray, horizons: np.ndarray) -> Rows:
        """For the steps that lie these horizons after the origins."""
        order, found = np.argsort((series // self._width).astype(np.int32), kind="stable"), []
        cuts = np.searchsorted(series[order] // self._width, np.arange(1, len(self._parts())))
        for part, at in zip(self._parts(), np.split(order, cuts), strict=True):
            if len(at):
                tables = self._kept.get(part.start) or self._tables(part)
                if (len(self._kept) + 1) * tables.filled.size <= _KEPT_CELLS:
                    self._kept[part.start] = tables
                found.append(self._read(tables, part, origins[at], series[at], horizons[at]))
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return Rows(*map(np.concatenate, zip(*found, strict=True))).take(places)

    def _parts(self) -> list[slice]:
        return [slice(x, x + self._width) for x in range(0, len(self._offset), self._width)]

    def _read(
        self, tables: _Tables, part: slice, origins: np.ndarray, series: np.ndarray,
        horizons: np.ndarray,
    ) -> Rows:  # fmt: skip
        width = tables.filled.shape[1]
        at = origins * width + series - part.start

        def back(steps: np.ndarray | int) -> np.ndarray:
            return at - np.minimum(steps, origins) * width

        *columns, latest = (table.take(at) for table in tables.levels)
        columns += [tables.filled.take(back(lag)) for lag in _LAGS]
        phases = {period: back(-horizons % period) for period in (1, *self.periods)}
        columns += [table.take(phases[period]) for period, table in tables.profiles]
        columns = [column - latest for column in columns]
        for period, table in tables.profiles[: -1 : len(_PROFILES)]:  # Smooths the slow ones.
            around = sum(table.take(back(-(horizons + x) % period)) for x in (-1, 1))
            columns.append(around / 2 - table.take(phases[period]))
        size = np.abs(tables.usual.take(phases[(1, *self.periods)[-1]]) + self._offset[series])
        columns += [table.take(at) for table in tables.shifts]
        columns += [size * table.take(at) for table in tables.ratios]
        reach = np.minimum(horizons, self.window.settled // 2).astype(np.float32)
        columns.append(reach * tables.slope.take(at))
        for group, shifts, ratios in self._pooled:
            own = origins * shifts.shape[1] + group[series]
            columns += [shifts.take(own), size * ratios.take(own)]
        staleness = origins - tables.last_seen.take(at)
        return Rows(np.array(columns).T, latest, tables.volatility.take(at), staleness)

    def _tables(self, part: slice) -> _Tables:
        values = np.ascontiguousarray(self.window.values[:, part])
        levels = _means(values, (self.window.settled, *_LEVELS))
        usual, profiles, shifts, ratios = levels[2], [], [], []
        for period in self.periods:
            usual, *faster = _means(values, _PROFILES, usual, period)
            profiles += [(period, table) for table in (usual, *faster)]
            shifts += _means(_less(values, usual, period), _ANOMALIES)
            shifts += [_means(_less(values, table, period), (1,))[0] for table in faster]
        anomalies, sizes = self._anomalies(part)
        if self._patterns:
            shared = self._patterns[0] @ self._patterns[1][:, part]
            profiles.append((self.periods[-1], shared))
            shifts += _means(_less(values, shared, self.periods[-1]), _ANOMALIES)
            for half_life in _RATIOS:
                mean_size = _means(sizes, (half_life,), self._floor(part))[0]
                ratios.append(_means(anomalies, (half_life,))[0] / mean_size)
        moves = anomalies if self.periods else values
        slow, move = 2 * max((*self.periods, 0)[0], 24), self._usual_move[part]
        volatility = _means(np.abs(_less(moves, moves, 1)), (slow,), move)[0] + 0.3 * move
        is_gap, steps = np.isnan(values), np.arange(len(values), dtype=np.int32)[:, None]
        filled = np.where(is_gap, levels[-1], values)
        last_seen = np.maximum.accumulate(np.where(is_gap, np.int32(-1), steps), axis=0)
        slope = _means(_less(filled, filled, 1), (_SLOPE,))[0]
        return _Tables(
            levels, profiles, shifts, ratios, slope, usual, filled, volatility, last_seen
        )

    def _slow_profile(self, values: np.ndarray) -> np.ndarray:
        profile = _means(values, (self.window.settled, *_LEVELS[:2]))[-1]
        for period in self.periods:
            profile = _means(values, _PROFILES[:1], profile, period)[0]
        return profile

    def _floor(self, part: slice) -> np.ndarray:
        return 0.1 * (np.abs(self._offset[part]) + 1)

    def _anomalies(self, part: slice) -> tuple[np.ndarray, np.ndarray]:
        """How far the values lie from the slow profile, and how far that lies from zero."""
        values = self.window.values[:, part]
        anomalies = _less(values, self._profile[:, part], (1, *self.periods)[-1])
        return anomalies, np.abs(values - anomalies + self._offset[part]) + self._floor(part)

    def _pool(
        self, anomalies: np.ndarray, sizes: np.ndarray, shares: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The recent anomaly of all series, and of those that share a row of some mode: each
        series' group, and the groups' anomalies as shifts and as shares of their sizes."""
        series, seen = self.window.series, np.isfinite(anomalies)
        modes = other_modes(series.heads.shape[1], series.axis)
        labels = [np.zeros(len(shares), int), *(series.heads[:, m] for m in modes if modes[1:])]
        groups = [np.unique(x, return_inverse=True)[1] for x in labels if len(shares) > 1]
        terms = [
            np.where(seen, x, np.float32(0)) * shares for x in (anomalies, np.float32(1), sizes)
        ]
        for group in groups:
            order = np.argsort(group, kind="stable")
            firsts = np.flatnonzero(np.diff(group[order], prepend=-1))
            sums = [np.add.reduceat(x.take(order, axis=1), firsts, axis=1) for x in terms]
            whole, is_blank = np.bincount(group, shares), sums[1] == 0
            for table in sums:
                table[is_blank] = np.nan
            for half_life in _POOLED:
                total = _means(sums[0], (half_life,))[0]
                weight, size = (_means(x, (half_life,), whole)[0] + _TINY for x in sums[1:])
                yield group, total / weight, total / size

    def _find_patterns(self) -> tuple[np.ndarray, np.ndarray]:
        """Two factors of the slow profiles, less the noise that the series do not share.

        A weekly profile is the mean of a few weeks, and so holds much of their noise."""
        values, profile = (x[: self.window.settled] for x in (self.window.values, self._profile))
        white = np.where(np.isnan(values), profile, values) / self.noise
        rank = min(_MAX_RANK, len(white) // _STEPS_PER_RANK, len(self.noise) // 2) or 1
        basis = np.random.default_rng(0).standard_normal((len(self.noise), rank), np.float32)
        for _ in range(3):
            basis = np.linalg.qr(white.T @ (white @ basis))[0]
        scores = white @ basis
        variances, rotation = np.linalg.eigh(scores.T @ scores / len(scores))
        basis, signal = basis @ rotation, 1 - 1 / np.maximum(variances, 1)
        return self._profile @ (basis * signal / self.noise[:, None]), basis.T * self.noise


def _less(values: np.ndarray, table: np.ndarray, lag: int) -> np.ndarray:
    """The values less the table, `lag` steps earlier."""
    found = np.empty(values.shape, np.float32)
    found[:lag] = np.nan
    np.subtract(values[lag:], table[:-lag], out=found[lag:])
    return found


def _means(
    values: np.ndarray,
    half_lives: tuple[float, ...],
    fallback: np.ndarray | float = 0,
    lag: int = 1,
) -> list[np.ndarray]:
    """Running means, each of which falls back on the one before."""
    values = np.ascontiguousarray(values, np.float32)
    if np.ndim(fallback) < 2:
        fallback = np.full((1, values.shape[1]), fallback, np.float32)
    tables = [fallback]
    for half_life in half_lives:
        tables.append(np.empty(values.shape, np.float32))
        state = np.zeros((2, lag, values.shape[1]), np.float32)
        running_means(values, np.float32(0.5 ** (1 / half_life)), *state, *tables[-2:])
    return tables[1:]  # type: ignore[return-value]
