"""What was known of each series at each step: the features of a forecast.

No feature of a step looks at a later one, so any step can stand for the end of the record. Only
the scales and the principal components of the series come from all settled steps.
"""

from typing import NamedTuple

import numpy as np

from fasttucker.completion.analysis.interventions import DAY
from fasttucker.completion.forecasting.window import Window
from fasttucker.kernels.cpu.bayes.smoothing import running_means


class Rows(NamedTuple):
    """What is known when forecasts are made.

    Attributes:
        guesses: (n, k) values that the series might take, less `latest`, in units of `volatility`.
        corrections: (n, k) recent anomalies and slopes, in the same units.
        context: What tells the size of an error, and how far to trust each feature.
        latest: The series' last values.
        volatility: The size of its recent moves, net of its cycles.
        groups: Series that share a regression have the same number.
    """

    guesses: np.ndarray
    corrections: np.ndarray
    context: np.ndarray
    latest: np.ndarray
    volatility: np.ndarray
    groups: np.ndarray

    def take(self, at: np.ndarray | slice) -> "Rows":
        return Rows(*(column[at] for column in self))


def lag_features(
    window: Window, periods: tuple[int, ...], variables: np.ndarray,
    origins: np.ndarray, series: np.ndarray, horizons: np.ndarray,
) -> Rows:  # fmt: skip
    """For the steps that lie these horizons after the origins."""
    values = window.values
    settled = window.settled
    targets = origins + horizons

    def read(table: np.ndarray, back: np.ndarray | int = 0) -> np.ndarray:
        return table.take((origins - back).clip(0) * values.shape[1] + series)

    *levels, fastest = _means(values, (settled, 64, 16, 4, 1.2, 0.3))
    is_gap = np.isnan(values)
    filled = np.where(is_gap, fastest, values)
    guesses = [*map(read, levels), *(read(filled, lag) for lag in range(4))]
    slope = read(_means(_less(filled, filled, 1), (200,))[0])
    corrections = [slope * np.minimum(horizons, settled // 2)]
    context = []

    def add(profile: np.ndarray, period: int, half_lives: tuple[float, ...]) -> None:
        """A guess from the target's phase of a profile, and the latest anomalies from it."""
        corrections.extend(map(read, _means(_less(values, profile, period), half_lives)))
        guesses.append(read(profile, -horizons % period))

    usual = levels[2]
    period = 1
    for period in periods:
        usual, *faster = _means(values, (20, 2.5, 0.2), usual, period)
        add(usual, period, (24, 3, 0.3))
        beside = sum(read(usual, -(horizons + x) % period) for x in (-1, 1))
        corrections.append(beside / 2 - guesses[-1])
        for profile in faster:
            add(profile, period, (1,))
        angles = 2 * np.pi / period * targets
        context += [np.sin(angles), np.cos(angles)]
    anomalies = _less(values, usual, period)
    changes = anomalies if periods else values
    moves = np.abs(_less(changes, changes, 1))
    counts = np.isfinite(moves[:settled]).sum(axis=0, dtype=np.float32)
    noise = (np.nansum(moves[:settled], axis=0) + 0.1) / (counts + 1)
    if periods:
        # A weekly profile is the mean of a few weeks, and so holds much of their noise.
        scores, loadings = _components(np.where(is_gap, usual, values)[:settled], noise, 32)
        add(usual @ scores @ loadings, period, (24, 3, 0.3))
    # The recent anomaly of all series together, where each counts by its share of its variable.
    shares = window.scale / np.bincount(variables, window.scale)[variables]
    sums = np.nan_to_num([anomalies.clip(-4, 4), 0 * anomalies + 1]) @ shares.astype(np.float32)
    for pooled in _means(sums.T.copy(), (8, 0.3)):
        corrections.append(pooled[origins, 0] / (pooled[origins, 1] + 1e-9))
    if window.explained is not None:
        corrections.append(window.explained[targets, series] - window.explained[origins, series])

    slow = 2 * max((*periods, 0)[0], DAY)
    volatility, lately = (read(x + 0.3 * noise) for x in _means(moves, (slow, 3), noise))
    steps = np.arange(len(values), dtype=np.int32)[:, None]
    staleness = origins - read(np.maximum.accumulate(np.where(is_gap, -1, steps)))
    latest = read(fastest)
    context.extend(
        np.log([volatility / noise[series], lately / volatility, 1 + staleness / horizons])
    )
    groups = _groups(window.scale * noise, variables)[series]
    tables = ((guesses - latest) / volatility, corrections / volatility, context)
    return Rows._make([*(np.array(x, np.float32).T for x in tables), latest, volatility, groups])


def _groups(errors: np.ndarray, variables: np.ndarray) -> np.ndarray:
    """Series of one variable and about as noisy. A busy road follows its cycle and a quiet one its
    mean, so the groups are small where errors matter most."""
    shares = errors / np.bincount(variables, errors)[variables]
    variables = variables * (variables.max() < 32)
    order = np.lexsort((errors, variables))
    octiles = 8 * (np.cumsum(shares[order])[np.argsort(order)] - shares / 2) // shares.sum()
    return np.unique(8 * variables + octiles, return_inverse=True)[1]


def _components(table: np.ndarray, noise: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The two factors of a projection onto what the series share, by principal components."""
    white = table / noise
    rank = min(most, len(white) // 30, len(noise) // 2) or 1
    basis = np.random.default_rng(0).standard_normal((len(noise), rank), np.float32)
    for _ in range(3):
        basis, squares, _ = np.linalg.svd(white.T @ (white @ basis), full_matrices=False)
    signal = 1 - 1 / np.maximum(squares / len(white), 1)
    return basis * signal / noise[:, None], basis.T * noise


def _less(values: np.ndarray, table: np.ndarray, lag: int) -> np.ndarray:
    """The values less the table, `lag` steps earlier."""
    found = np.full_like(values, np.nan)
    found[lag:] = values[lag:] - table[:-lag]
    return found


def _means(
    values: np.ndarray,
    half_lives: tuple[float, ...],
    fallback: np.ndarray | float = 0,
    lag: int = 1,
) -> list[np.ndarray]:
    """Running means over every `lag`-th step, each of which falls back on the one before."""
    tables = [np.zeros_like(values[:1]) + fallback]
    for half_life in half_lives:
        tables.append(np.empty_like(values))
        state = np.zeros((2, lag, values.shape[1]), np.float32)
        running_means(values, np.float32(0.5 ** (1 / half_life)), *state, *tables[-2:])
    return tables[1:]
