"""What was known of each series at each step: the features of a forecast."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from fasttucker.completion.analysis.interventions import DAY
from fasttucker.completion.forecasting.window import Window
from fasttucker.kernels.cpu.bayes.smoothing import running_means

# Half-lives of the running means, from slow to fast: in cycles for a profile, and else in steps.
_HALF_LIVES = {"level": (64, 16, 4, 1.2, 0.3), "profile": (20, 2.5, 0.2), "anomaly": (24, 3, 0.3)}
# Series are taken a few at a time, as each needs some thirty tables.
_PART_CELLS = 1 << 17


class Rows(NamedTuple):
    """What is known when forecasts are made.

    Attributes:
        guesses: (n, k) values that the series might take, less `latest`, in units of `volatility`.
        corrections: (n, k) recent anomalies and slopes, in the same units.
        context: For the perceptron. It holds no level, which a trend would take out of its range.
        latest: The series' last values.
        volatility: The size of its recent moves, net of its cycles.
        strata: The series, the phase, and how stale the last entry is, as numbers from 0.
    """

    guesses: np.ndarray
    corrections: np.ndarray
    context: np.ndarray
    latest: np.ndarray
    volatility: np.ndarray
    strata: np.ndarray

    def take(self, at: np.ndarray) -> "Rows":
        return Rows(*(column[at] for column in self))


class LagFeatures:
    """No feature of a step looks at a later one, so any step can stand for the end of the record.
    Only the scales and the shared patterns of the series come from all settled steps.

    Attributes:
        noise: The size of each series' moves net of its cycles, in its own deviations.
        importance: Of each series' errors, beside those of others of the same variable.
    """

    def __init__(self, window: Window, periods: tuple[int, ...], variables: np.ndarray) -> None:
        self._window = window
        self._periods = periods
        values = window.values
        width = max(16, _PART_CELLS // len(values) // 16 * 16)
        self._parts = [slice(x, x + width) for x in range(0, len(variables), width)]
        self._offset = (window.centre / window.scale).clip(-30, 30).astype(np.float32)
        profile = _means(values, (window.settled, *_HALF_LIVES["level"][:2]))[-1]
        for period in periods:
            profile = _means(values, _HALF_LIVES["profile"][:1], profile, period)[0]
        anomalies = _less(values, profile, (1, *periods)[-1])
        self._moves = anomalies if periods else values
        moves = np.abs(np.diff(self._moves[: window.settled], axis=0))
        counts = np.isfinite(moves).sum(axis=0, dtype=np.float32) + 1
        self._usual_move = np.nansum(moves, axis=0) / counts + 1e-4
        self.noise = np.sqrt(np.nansum(moves**2, axis=0) / counts / 2) + 1e-3
        shares = window.scale / np.bincount(variables, window.scale)[variables]
        self.importance = (
            shares * self.noise / np.bincount(variables, shares * self.noise)[variables]
        )
        self._pooled = list(self._pool(anomalies, shares.astype(np.float32)))
        self._patterns = self._shared_patterns(profile)

    def rows(self, origins: np.ndarray, series: np.ndarray, horizons: np.ndarray) -> Rows:
        """For the steps that lie these horizons after the origins."""
        members = [np.flatnonzero((x.start <= series) & (series < x.stop)) for x in self._parts]
        found = [
            self._rows(part, origins[at], series[at], horizons[at])
            for part, at in zip(self._parts, members, strict=True)
            if len(at)
        ]
        rows = Rows(*map(np.concatenate, zip(*found, strict=True)))
        return rows.take(np.argsort(np.concatenate(members), kind="stable"))

    def _rows(
        self, part: slice, origins: np.ndarray, series: np.ndarray, horizons: np.ndarray
    ) -> Rows:
        window = self._window
        values = np.ascontiguousarray(window.values[:, part])
        targets = origins + horizons

        def read(table: np.ndarray, back: np.ndarray | int = 0) -> np.ndarray:
            return table.take((origins - back).clip(0) * values.shape[1] + series - part.start)

        *levels, fastest = _means(values, (window.settled, *_HALF_LIVES["level"]))
        is_gap = np.isnan(values)
        filled = np.where(is_gap, fastest, values)
        guesses = [*map(read, levels), *(read(filled, lag) for lag in (1, 2, 3))]
        slope = read(_means(_less(filled, filled, 1), (200,))[0])
        corrections = [slope * np.minimum(horizons, window.settled // 2)]

        def add(profile: np.ndarray, period: int, half_lives: tuple[float, ...]) -> np.ndarray:
            """A guess from the target's phase of a profile, and the latest anomalies from it."""
            corrections.extend(map(read, _means(_less(values, profile, period), half_lives)))
            guesses.append(read(profile, -horizons % period))
            return guesses[-1]

        usual = levels[2]
        size = read(usual)
        for period in self._periods:
            usual, *faster = _means(values, _HALF_LIVES["profile"], usual, period)
            size = add(usual, period, _HALF_LIVES["anomaly"])
            beside = sum(read(usual, -(horizons + x) % period) for x in (-1, 1))
            corrections.append(beside / 2 - size)
            for profile in faster:
                add(profile, period, (1,))
        if self._periods:
            add(self._patterns[0] @ self._patterns[1][:, part], period, _HALF_LIVES["anomaly"])
        for group, shifts, ratios in self._pooled:
            at = origins, group[series]
            corrections += [shifts[at], np.abs(size + self._offset[series]) * ratios[at]]
        if window.explained is not None:
            corrections.append(
                window.explained[targets, series] - window.explained[origins, series]
            )

        moves = self._moves[:, part]
        move = self._usual_move[part]
        slow = 2 * max((*self._periods, 0)[0], DAY)
        volatility = read(_means(np.abs(_less(moves, moves, 1)), (slow,), move)[0] + 0.3 * move)
        steps = np.arange(len(values), dtype=np.int32)[:, None]
        staleness = origins - read(np.maximum.accumulate(np.where(is_gap, -1, steps)))
        context = [np.log(volatility), np.log(self.noise[series]), np.log1p(staleness)]
        for period in self._periods:
            angles = (2 * np.pi / period * (targets % period)).astype(np.float32)
            context += [np.sin(angles), np.cos(angles)]
        latest = read(fastest)
        strata = (
            series,
            targets % (*self._periods, 1)[0],
            np.log2(1 + staleness / horizons).clip(0, 5),
        )
        return Rows(
            ((np.array(guesses) - latest) / volatility).T,
            (np.array(corrections, np.float32) / volatility).T,
            np.array(context, np.float32).T,
            latest,
            volatility,
            np.array(strata, np.int32).T,
        )

    def _pool(self, anomalies: np.ndarray, shares: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """The recent anomaly of all series, and of those that share a row of some mode: each
        series' group, and the groups' anomalies as shifts and as shares of their sizes."""
        series = self._window.series
        names = np.delete(series.heads, series.axis, axis=1).T
        sizes = np.abs(self._window.values - anomalies + self._offset) + 0.1 * (
            np.abs(self._offset) + 1
        )
        terms = [np.nan_to_num(x) * shares for x in (anomalies, 0 * anomalies + 1, sizes)]
        for name in [0 * shares, *names[: len(names) * (len(names) > 1)]] * (len(shares) > 1):
            group = np.unique(name, return_inverse=True)[1]
            members = scipy.sparse.csr_array((np.ones_like(shares), (np.arange(len(group)), group)))
            sums = np.array([x @ members for x in terms])
            sums[:, sums[1] == 0] = np.nan
            for half_life in (8, 0.3):
                total = _means(sums[0], (half_life,))[0]
                weight, size = (
                    _means(x, (half_life,), shares @ members)[0] + 1e-30 for x in sums[1:]
                )
                yield group, total / weight, total / size

    def _shared_patterns(self, profile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two factors of the slow profiles, less the noise that the series do not share.

        A weekly profile is the mean of a few weeks, and so holds much of their noise."""
        values = self._window.values
        white = np.where(np.isnan(values), profile, values)[: self._window.settled] / self.noise
        rank = min(32, len(white) // 30, len(self.noise) // 2) or 1
        basis = np.random.default_rng(0).standard_normal((len(self.noise), rank), np.float32)
        for _ in range(3):
            basis = np.linalg.qr(white.T @ (white @ basis))[0]
        scores = white @ basis
        variances, rotation = np.linalg.eigh(scores.T @ scores / len(scores))
        basis = basis @ rotation
        signal = 1 - 1 / np.maximum(variances, 1)
        return profile @ (basis * signal / self.noise[:, None]), basis.T * self.noise


def _less(values: np.ndarray, table: np.ndarray, lag: int) -> np.ndarray:
    """The values less the table, `lag` steps earlier."""
    found = np.full(values.shape, np.nan, np.float32)
    found[lag:] = values[lag:] - table[:-lag]
    return found


def _means(
    values: np.ndarray,
    half_lives: tuple[float, ...],
    fallback: np.ndarray | float = 0,
    lag: int = 1,
) -> list[np.ndarray]:
    """Running means, each of which falls back on the one before."""
    values = np.ascontiguousarray(values, np.float32)
    tables = [np.zeros((1, values.shape[1]), np.float32) + fallback]
    for half_life in half_lives:
        tables.append(np.empty(values.shape, np.float32))
        state = np.zeros((2, lag, values.shape[1]), np.float32)
        running_means(values, np.float32(0.5 ** (1 / half_life)), *state, *tables[-2:])
    return tables[1:]
