"""A direct forecaster for one bucket of horizons: a ridge regression for each group of series, a
perceptron for what those miss, and another regression for the size of the error that is left.
Stretches of the backtest are left out in turn to judge all three."""

import numpy as np

from fasttucker.completion.forecasting.features import Rows
from fasttucker.completion.validation.scores import Scores

_BLOCKS = 5
_MIN_NETWORK_SAMPLES = 1500


class DirectForecaster:
    """Learns from past forecasts, whose `values` came at the steps `targets`, up to `longest` steps
    ahead."""

    def __init__(
        self, rows: Rows, values: np.ndarray, targets: np.ndarray, longest: int, median: bool
    ) -> None:
        self._longest = longest
        self._largest = 1.5 * np.abs(values - rows.latest).max()
        changes = (values - rows.latest) / rows.volatility
        span = np.ptp(targets) + 1
        stretches = (targets - targets[0]) * 2 * _BLOCKS // span
        # Later samples count more, as the first profiles are still rough.
        weights = 0.4 + 1.2 * targets / targets[-1]
        # A series that wakes from a long calm has huge features, and must not decide for all.
        features = np.hstack(rows[:2])
        sizes = np.linalg.norm(features, axis=1)
        weights /= np.maximum(sizes / (3 * _typical(sizes)), 1) ** 2
        layout = rows.groups, stretches % _BLOCKS, len(np.unique(targets))
        errors = _ridge(features, changes, weights, *layout)[1]
        # The second pass discounts a few storms.
        discounts = np.maximum(np.abs(errors) / _ordinary(errors, median), 1)
        self._coefficients, errors = _ridge(features, changes, weights / discounts, *layout)

        self._networks = []
        inputs, spreads = _inputs(rows, changes - errors)
        if len(errors) >= _MIN_NETWORK_SAMPLES and np.ptp(stretches % 2):
            # Its kernels would slow every start.
            from fasttucker.training.perceptron import fit_perceptron

            unit = _typical(errors / spreads)
            goals = np.clip(errors / spreads / unit, -100, 100)
            found = np.zeros(len(errors))
            for half in range(2):
                own = stretches % 2 == half
                network = fit_perceptron(
                    inputs[~own], goals[~own],
                    weights=(weights * np.minimum(spreads / _typical(spreads), 5))[~own],
                    hidden=(32, 32), loss="huber", loss_scale=_ordinary(goals, median),
                    epochs=8, batch_size=256, lr=0.01, weight_decay=0.5, seed=half,
                )  # fmt: skip
                self._networks.append(network)
                found[own] = unit * spreads[own] * network.predict(inputs[own])
            pull = found * weights / discounts
            share = np.clip(pull @ errors / (pull @ found + 1e-30), 0, 1)
            self._gain = share * unit / 2
            errors -= share * found

        logs = np.log(np.abs(errors) / _typical(errors) + 0.1)
        self._log_size, left = _ridge(
            _size_features(rows, changes - errors, spreads), logs, weights, *layout
        )
        # Neighbouring blocks share their swings, which flatters a short record's errors.
        doubt = np.sqrt(1 + 4 * max(longest, 2) / span)
        self._scores = Scores.of(doubt * errors / np.exp(logs - left), targets // longest, weights)

    def estimate(
        self, rows: Rows, horizons: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and how far from them the (k, n) signed levels lie."""
        # A group that the backtest lacks has the regression that all share, which comes last.
        groups = rows.groups.clip(max=len(self._log_size) - 1)
        changes = np.vecdot(np.hstack(rows[:2]), self._coefficients[groups])
        inputs, spreads = _inputs(rows, changes)
        for network in self._networks:
            changes += self._gain * spreads * network.predict(inputs)
        logs = np.vecdot(_size_features(rows, changes, spreads), self._log_size[groups])
        further = np.maximum(horizons / self._longest, 1)
        limit = further * self._largest
        # Past the horizons that were tried, errors grow between a random walk's and a trend's.
        sizes = rows.volatility * np.exp(logs.clip(-3, 3)) * further**0.75
        moves = (rows.volatility * changes).clip(-limit, limit)
        return rows.latest + moves, sizes * self._scores.at(levels)


def _typical(values: np.ndarray) -> float:
    """Their mean size, which a series that wakes from a long calm does not sway."""
    sizes = np.abs(values)
    return float(np.minimum(sizes, np.quantile(sizes, 0.997)).mean()) + 1e-9


def _ordinary(errors: np.ndarray, median: bool) -> float:
    """The size up to which errors count in full. For the median none do. Where rare events make up
    most of them, they are the mean itself and no storms."""
    usual = _typical(errors)
    return 0.25 * usual if median else 1.5 * _typical(errors**2) / usual


def _inputs(rows: Rows, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The perceptron's inputs, in units of how far the guesses spread, and that spread."""
    both = np.column_stack([rows.guesses - changes[:, None], rows.corrections, changes])
    spreads = both.std(axis=1) + 0.3
    return np.column_stack(
        [2 * np.arcsinh(both / spreads[:, None]), np.log(spreads), rows.context]
    ), spreads


def _size_features(rows: Rows, changes: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    level = np.arcsinh(rows.latest + rows.volatility * changes)
    return np.column_stack([level**0, level, np.hypot(level, 1), np.log(spreads), rows.context])


def _ridge(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray,
    blocks: np.ndarray, steps: int,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """Each group's coefficients, and the errors of fits that left each block out."""
    both = np.column_stack([features, targets])
    eye = np.eye(features.shape[1])
    keys = groups * (_BLOCKS + 1) + blocks
    cuts = np.cumsum(np.bincount(keys, minlength=(groups.max() + 2) * (_BLOCKS + 1)))[:-1]
    parts = np.split((both * np.sqrt(weights)[:, None])[np.argsort(keys, kind="stable")], cuts)
    # Each group's last block is empty, so that its fit leaves nothing out.
    own = np.stack(np.split(np.array([x.T @ x for x in parts]), groups.max() + 2))
    rest = own.sum(axis=1, keepdims=True) - own
    shared = rest.mean(axis=0)

    def solve(grams: np.ndarray, ridge: float) -> tuple[float, float, np.ndarray]:
        normal = grams[..., :-1, :-1] * (1 + ridge * eye) + 1e-12 * eye
        found = np.full(own.shape[:-1], -1.0)
        found[..., :-1] = np.linalg.solve(normal, grams[..., :-1, -1:])[..., 0]
        return np.einsum("gbi,gbij,gbj", found, own, found), ridge, found

    # Among few steps some fit always wins by luck, so a weaker ridge must be clearly better.
    best = min(
        (solve(shared, x) for x in (1e-6, 1e-4, 3e-3, 0.05, 1, 10, 100)),
        key=lambda x: x[0] / x[1] ** (3 / max(steps, 3)),
    )
    # Each group leans on the regression that all share.
    found = min(
        best, *(solve(rest + x * shared, best[1]) for x in (3, 0.5, 0.05)), key=lambda x: x[0]
    )[2]
    return found[:, -1, :-1], -np.vecdot(both, found[groups, blocks])
