"""A direct forecaster for one bucket of horizons: a ridge regression for each group of series, and
a perceptron for what those miss. Stretches of the backtest are left out in turn to judge both."""

from typing import NamedTuple

import numpy as np

from fasttucker.completion.analysis.effects import cross_fit_sizes
from fasttucker.completion.forecasting.features import Rows
from fasttucker.completion.validation.scores import Scores
from fasttucker.completion.validation.weights import earned_share

_BLOCKS = 5
_MIN_NETWORK_SAMPLES = 4000


class Backtest(NamedTuple):
    """Past forecasts to learn from: what was known, and the value that came at the step `targets`.

    `recency` weighs them for the intervals, and `weights` for the fit.
    """

    rows: Rows
    values: np.ndarray
    targets: np.ndarray
    recency: np.ndarray
    weights: np.ndarray


class DirectForecaster:
    """`groups` numbers the series that share a regression, and `longest` is the last horizon."""

    def __init__(self, backtest: Backtest, groups: np.ndarray, longest: int, median: bool) -> None:
        rows, values, targets, recency, weights = backtest
        self._groups = groups
        self._longest = longest
        self._largest = 1.5 * np.abs(values - rows.latest).max()
        changes = (values - rows.latest).astype(np.float64) / rows.volatility
        stretches = (targets - targets[0]) * 2 * _BLOCKS // (np.ptp(targets) + 1)
        features = np.hstack(rows[:2])
        # A series that wakes from a long calm has huge features, and must not decide for all.
        sizes = np.linalg.norm(features, axis=1)
        weights = weights / weights.mean() / np.maximum(sizes / (3 * _typical(sizes)), 1) ** 2
        problem = (
            features,
            changes,
            groups[rows.strata[:, 0]],
            stretches % _BLOCKS,
            groups.max() + 1,
        )
        errors = _ridge(*problem, weights, 0)[1]
        # The second pass discounts a few storms or, for the median, every large error.
        discounts = np.maximum(np.abs(errors) / ((0.3 if median else 5) * _typical(errors)), 1)
        self._coefficients, errors = _ridge(*problem, weights / discounts, len(np.unique(targets)))

        self._networks = []
        if len(errors) >= _MIN_NETWORK_SAMPLES and np.ptp(stretches % 2):
            # Its kernels would slow every start.
            from fasttucker.training.perceptron import fit_perceptron

            inputs, sizes = _inputs(rows, changes - errors)
            self._standard = inputs[::5].mean(axis=0), np.maximum(inputs[::5].std(axis=0), 0.25)
            inputs = (inputs - self._standard[0]) / self._standard[1]
            unit = _typical(errors / sizes)
            found = np.zeros(len(errors))
            for half in range(2):
                own = stretches % 2 == half
                network = fit_perceptron(
                    inputs[~own], (errors / sizes / unit)[~own].clip(-30, 30),
                    weights=(weights * np.minimum(sizes / _typical(sizes), 5))[~own],
                    hidden=(32, 32), loss="huber", loss_scale=0.2 if median else 3.0, epochs=8,
                    batch_size=256, lr=0.01, weight_decay=0.5, seed=half,
                )  # fmt: skip
                self._networks.append(network)
                found[own] = unit * sizes[own] * network.predict(inputs[own])
            shares = np.linspace(0, 1, 5)
            losses = np.array(
                [
                    np.bincount(stretches, weights * np.abs(errors - x * found) ** (2 - median))
                    for x in shares
                ]
            )
            best = losses.sum(axis=1).argmin()
            share = shares[best] * earned_share(losses[0] - losses[best])
            self._gain = share * unit / 2
            errors -= share * found

        self._edges = np.quantile(
            _scale_features(rows, changes - errors)[:, ::3], np.arange(1, 6) / 6, axis=1
        ).T
        columns = self._columns(rows, changes - errors)
        # A series that the backtest lacks still needs its row.
        shape = [len(groups), *np.maximum(columns.max(axis=0)[1:] + 1, 6)]
        logs = np.log(np.abs(errors) + 0.1 * _typical(errors))
        self._log_size, fitted = cross_fit_sizes(columns, logs, shape, stretches % _BLOCKS)
        self._last = np.subtract(shape, 1)
        # Neighbouring blocks share their swings, which flatters a short record's errors.
        doubt = np.sqrt(1 + 4 * max(longest, 2) / (np.ptp(targets) + 1))
        self._scores = Scores.of(doubt * errors / np.exp(fitted), targets // longest, recency)

    def estimate(
        self, rows: Rows, horizons: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and how far from them the (k, n) signed levels lie."""
        coefficients = self._coefficients[self._groups[rows.strata[:, 0]]]
        changes = np.einsum("ef,ef->e", np.hstack(rows[:2]), coefficients)
        if self._networks:
            inputs, sizes = _inputs(rows, changes)
            inputs = (inputs - self._standard[0]) / self._standard[1]
            changes += self._gain * sizes * sum(x.predict(inputs) for x in self._networks)
        further = np.maximum(horizons / self._longest, 1)
        limit = further * self._largest
        columns = np.minimum(self._columns(rows, changes), self._last)
        # Past the horizons that were tried, errors grow between a random walk's and a trend's.
        sizes = rows.volatility * np.exp(self._log_size.predict(columns)) * further**0.75
        return rows.latest + (rows.volatility * changes).clip(
            -limit, limit
        ), sizes * self._scores.at(levels)

    def _columns(self, rows: Rows, changes: np.ndarray) -> np.ndarray:
        bins = map(np.searchsorted, self._edges, _scale_features(rows, changes))
        return np.column_stack([rows.strata, *bins])


def _typical(values: np.ndarray) -> float:
    """Their mean size, which a series that wakes from a long calm does not sway."""
    sizes = np.abs(values)
    return float(np.minimum(sizes, np.quantile(sizes, 0.99)).mean()) + 1e-9


def _spread(rows: Rows, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features as seen from these forecasts, and their typical size."""
    around = np.hstack([rows.guesses - changes[:, None].astype(np.float32), rows.corrections])
    return around, np.sqrt(np.einsum("ef,ef->e", around, around) / around.shape[1]) + 0.3


def _inputs(rows: Rows, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    around, sizes = _spread(rows, changes)
    bent = np.arcsinh(np.column_stack([around, changes.astype(np.float32)]) / sizes[:, None])
    return np.column_stack([bent, np.log(sizes), rows.context]), sizes


def _scale_features(rows: Rows, changes: np.ndarray) -> np.ndarray:
    """What tells an error's size: the forecast, the volatility, and how far the guesses differ."""
    return np.array(
        [rows.latest + rows.volatility * changes, rows.volatility, _spread(rows, changes)[1]]
    )


def _ridge(
    features: np.ndarray, changes: np.ndarray, groups: np.ndarray, blocks: np.ndarray, count: int,
    weights: np.ndarray, steps: int,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """Each group's coefficients, and the errors of fits that left each block out. The settings are
    searched if the number of different `steps` is given."""
    both = np.column_stack([features, changes])
    width = features.shape[1]
    keys = groups * (_BLOCKS + 1) + blocks
    cuts = np.cumsum(np.bincount(keys, minlength=count * (_BLOCKS + 1)))[:-1]
    parts = np.split((both * np.sqrt(weights)[:, None])[np.argsort(keys, kind="stable")], cuts)
    # Each group's last block is empty, so that its fit leaves nothing out.
    own = np.reshape([x.T @ x for x in parts], (count, -1, width + 1, width + 1))
    rest = own.sum(axis=1, keepdims=True) - own
    shared = rest.mean(axis=0, keepdims=True)

    def solve(grams: np.ndarray, ridge: float) -> tuple[float, float, np.ndarray]:
        normal = grams[..., :width, :width] * (1 + ridge * np.eye(width)) + 1e-12 * np.eye(width)
        found = np.full(own.shape[:-1], -1.0)
        found[..., :width] = np.linalg.solve(normal, grams[..., :width, width:])[..., 0]
        return ((own @ found[..., None])[..., 0] * found).sum(), ridge, found

    ridges = (1e-6, 1e-4, 3e-3, 0.05, 1, 10, 100) if steps else (3e-3,)
    # Among few steps some fit always wins by luck, so a weaker ridge must be clearly better.
    best = min((solve(shared, x) for x in ridges), key=lambda x: x[0] / x[1] ** (3 / max(steps, 3)))
    # Each group leans on the regression that all share.
    pooled = (solve(rest + x * shared, best[1]) for x in (3, 0.5, 0.05) if count > 1 and steps)
    found = min((best, *pooled), key=lambda x: x[0])[2]
    return found[:, -1, :width], -np.einsum("ef,ef->e", both, found[groups, blocks])
