"""Weighing several predictions by their held-out errors, for each variable and kind of gap."""

from typing import NamedTuple

import numpy as np
import scipy

from fasttucker.completion.analysis.gaps import KINDS, LONG
from fasttucker.completion.validation.folds import Validation

# How many independent errors' worth of the wider group's evidence each narrower group borrows.
_KIND_EVIDENCE = 6.0
_VARIABLE_EVIDENCE = 20.0
_MIN_WEIGHT = 0.02
# With more variables than this, they all share their weights.
_MAX_OWN_WEIGHTS = 256
_MIN_OWN_TEST = 200


class _Evidence(NamedTuple):
    """The product moments of some errors, scaled, and how many independent errors back them."""

    moments: np.ndarray
    size: float

    def with_errors(self, errors: np.ndarray, runs: np.ndarray, borrowed: float) -> "_Evidence":
        if not errors.any():
            return _Evidence(self.moments, borrowed)
        moments = errors.T @ errors
        losses = moments.diagonal()
        # A few large errors, or a few runs, carry the information of only a few entries.
        squares = np.bincount(runs - runs.min(), errors[:, losses.argmin()] ** 2) + 1e-100
        size = squares.sum() ** 2 / (squares @ squares)
        moments = size * moments / max(losses.min(), 1e-20 * losses.max())
        return _Evidence((moments + borrowed * self.moments) / (size + borrowed), size + borrowed)

    def best_weights(self) -> np.ndarray:
        # The ridge spreads the weight over members that so few entries cannot tell apart.
        scales = np.sqrt(self.moments.diagonal())
        ridge = np.eye(len(scales)) * (0.25 / self.size + 1e-9)
        root = np.linalg.cholesky(self.moments / np.outer(scales, scales) + ridge)
        # Minimising w'Mw on the simplex is this non-negative least squares, rescaled.
        targets = np.linalg.solve(root, scales.min() / scales)
        weights = scipy.optimize.nnls(root.T, targets)[0] / scales
        weights[weights < _MIN_WEIGHT * weights.sum()] = 0
        return weights / weights.sum()


def fit_weights(validation: Validation, predicted: np.ndarray, incumbent: int | None) -> np.ndarray:
    """(kinds, variables, members) convex weights for the (n, members) held-out predictions.

    Each group of errors borrows from a wider one: all, long or short, the kind, the variable. The
    `incumbent` member gives up weight in short gaps only as far as the evidence is clear.
    """
    variables = validation.structure.variables
    kinds = validation.kinds
    runs = validation.runs
    rows = variables.of(validation.truth.indices)
    errors = predicted - validation.truth.values[:, None]
    errors *= validation.scales(np.abs(errors).mean(axis=1))[:, None]

    def narrowed(wider: _Evidence, at: np.ndarray, borrowed: float) -> _Evidence:
        return wider.with_errors(errors[at], runs[at], borrowed)

    overall = _Evidence(np.eye(errors.shape[1]), 0).with_errors(errors, runs, 1e-9)
    by_length = [narrowed(overall, kinds & LONG == long, 0.5) for long in (0, LONG)]
    weights = np.empty((KINDS, variables.count, errors.shape[1]))
    for kind, table in enumerate(weights):
        own = np.flatnonzero(kinds == kind)
        pooled = narrowed(by_length[kind & LONG], own, _KIND_EVIDENCE)
        table[:] = pooled.best_weights()
        for row in np.unique(rows[own]) if 1 < len(table) <= _MAX_OWN_WEIGHTS else ():
            table[row] = narrowed(pooled, own[rows[own] == row], _VARIABLE_EVIDENCE).best_weights()
    if incumbent is not None and (short := kinds == 0).any():
        pair = np.abs([(errors * weights[0, rows]).sum(axis=1), errors[:, incumbent]])
        shares = np.full(variables.count, _earned_share(pair[:, short]))
        for row in np.flatnonzero(np.bincount(rows, short) >= _MIN_OWN_TEST)[:_MAX_OWN_WEIGHTS]:
            shares[row] = _earned_share(pair[:, short & (rows == row)])
        weights[0] *= shares[:, None]
        weights[0, :, incumbent] += 1 - shares
    return weights


def _earned_share(pair: np.ndarray) -> float:
    """James-Stein shrinkage: none for the first errors' predictor unless they, their roots or their
    squares are lower than the second by a standard error."""
    gains = np.vstack([np.diff(pair**power, axis=0) for power in (0.5, 1, 2)])
    doubt = min((gains.var(axis=1) + 1e-150) / len(pair.T) / gains.mean(axis=1).clip(1e-100) ** 2)
    return 1.0 if doubt < _MIN_WEIGHT else max(1 - doubt, 0)
