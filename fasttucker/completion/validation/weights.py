"""Weighing several predictions by their held-out errors, for each variable and kind of gap."""

from dataclasses import dataclass

import numpy as np
import scipy

from fasttucker.completion.analysis.gaps import ALONE, KINDS, LONG
from fasttucker.completion.validation.folds import Validation

# How many independent errors' worth of the wider group's evidence each narrower group borrows.
_KIND_EVIDENCE = 6.0
_VARIABLE_EVIDENCE = 20.0
_MIN_WEIGHT = 0.02
# With more variables than this, they all share their weights.
_MAX_OWN_WEIGHTS = 256
_MIN_OWN_TEST = 200


@dataclass(frozen=True)
class _Evidence:
    """The product moments of some errors, scaled, and how many independent errors back them."""

    moments: np.ndarray
    count: float

    def with_errors(self, errors: np.ndarray, runs: np.ndarray, borrowed: float) -> "_Evidence":
        if not errors.any():
            return _Evidence(self.moments, borrowed)
        moments = np.einsum("ea,eb->ab", errors, errors)
        # A few large errors, or a few runs, carry the information of only a few entries.
        squares = (
            np.bincount(runs - runs.min(), errors[:, moments.diagonal().argmin()] ** 2) + 1e-100
        )
        count = squares.sum() ** 2 / (squares**2).sum()
        moments /= max(moments.diagonal().min(), 1e-20 * moments.diagonal().max())
        total = count + borrowed
        return _Evidence((count * moments + borrowed * self.moments) / total, total)

    def best_weights(self) -> np.ndarray:
        # The ridge spreads the weight over members that so few entries cannot tell apart.
        scales = np.sqrt(self.moments.diagonal())
        size = len(self.moments)
        ridge = np.eye(size) * (0.5 / self.count + 1e-9)
        root = np.linalg.cholesky(self.moments / np.outer(scales, scales) + ridge)
        # Minimising w'Mw on the simplex is this non-negative least squares, rescaled.
        weights = (
            scipy.optimize.nnls(root.T, np.linalg.solve(root, scales.min() / scales))[0] / scales
        )
        weights[weights < _MIN_WEIGHT * weights.sum()] = 0
        return weights / weights.sum()


def fit_weights(validation: Validation, predicted: np.ndarray, incumbent: int | None) -> np.ndarray:
    """(kinds, variables, members) convex weights for the (n, members) held-out predictions.

    The `incumbent` member gives up weight in short gaps only as far as the evidence is clear.
    """
    variables = validation.structure.variables
    indices = validation.truth.indices
    kinds = validation.kinds
    rows = variables.of(indices)
    errors = predicted - validation.truth.values[:, None]
    largest = np.zeros(variables.count)
    np.maximum.at(largest, rows, np.abs(errors).max(axis=1))
    errors /= largest[rows, None] + 1e-300
    losses = (
        np.array([variables.means(indices, validation.relevance * x**2) for x in errors.T]) + 1e-24
    )
    balance = validation.balanced(
        np.abs(errors[np.arange(len(rows)), losses.argmin(axis=0)[rows]]) + 1e-12
    )
    # A variable that one member happens to get exactly right must not outweigh all the others.
    balance *= (losses.min(axis=0) / losses.mean(axis=0))[rows]
    weights = _least_squares(validation, errors * np.sqrt(balance)[:, None])
    if validation.options.metric == "mae":  # One step of reweighting comes near the least MAE.
        sizes = np.abs((errors * weights[kinds, rows]).sum(axis=1)) * np.sqrt(
            balance / validation.importance
        )
        scales = balance / (sizes + 0.5 * sizes.mean() + 1e-100)
        weights = _least_squares(validation, errors * np.sqrt(scales)[:, None])
    if incumbent is not None and (short := np.flatnonzero(kinds == 0)).size:
        errors = errors[short] * np.sqrt(balance[short, None])
        rows = rows[short]
        pair = np.column_stack([(errors * weights[0, rows]).sum(axis=1), errors[:, incumbent]])
        shares = np.full(variables.count, _clearest_share(pair))
        for row in np.flatnonzero(np.bincount(rows) >= _MIN_OWN_TEST)[:_MAX_OWN_WEIGHTS]:
            shares[row] = _clearest_share(pair[rows == row])
        weights[0] *= shares[:, None]
        weights[0, :, incumbent] += 1 - shares
    return weights


def _least_squares(validation: Validation, errors: np.ndarray) -> np.ndarray:
    """Each group of errors borrows from a wider one: all, long or short, the kind, the variable."""
    variables = validation.structure.variables
    kinds = validation.kinds
    runs = validation.runs
    rows = variables.of(validation.truth.indices)
    weights = np.empty((KINDS, variables.count, errors.shape[1]))
    overall = _Evidence(np.eye(errors.shape[1]), 0).with_errors(errors, runs, 1e-9)
    for long in (0, LONG):
        at = np.flatnonzero(kinds & LONG == long)
        wide = overall.with_errors(errors[at], runs[at], 0.5)
        for alone in (0, ALONE):
            at = np.flatnonzero(kinds % 4 == long + alone)
            family = wide.with_errors(errors[at], runs[at], 1.0)
            for kind in range(long + alone, KINDS, 4):
                own = at[kinds[at] == kind]
                pooled = family.with_errors(errors[own], runs[own], _KIND_EVIDENCE)
                weights[kind] = pooled.best_weights()
                for row in np.unique(rows[own]) if 1 < variables.count <= _MAX_OWN_WEIGHTS else ():
                    part = own[rows[own] == row]
                    found = pooled.with_errors(errors[part], runs[part], _VARIABLE_EVIDENCE)
                    weights[kind, row] = found.best_weights()
    return weights


def earned_share(gains: np.ndarray) -> float:
    """James-Stein shrinkage: none of a change whose mean gain is within one standard error."""
    mean = gains.mean()
    return float(max(1 - gains.var() / len(gains) / mean**2, 0)) if mean > 1e-150 else 0.0


def _clearest_share(pair: np.ndarray) -> float:
    """By the gain in the errors, their roots or their squares."""
    share = max(earned_share(np.diff(np.abs(pair) ** power)) for power in (0.5, 1, 2))
    return 1.0 if share > 1 - _MIN_WEIGHT else share
