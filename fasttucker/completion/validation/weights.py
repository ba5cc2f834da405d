"""Weighing several predictions by their held-out errors."""

import numpy as np
from scipy import optimize

from fasttucker.completion.analysis.variables import Variables

# How many entries' worth of the pooled errors each narrower group borrows.
_POOLED_EVIDENCE = 20.0
_MIN_WEIGHT = 0.02
# With more variables than this, they all share their weights.
_MAX_OWN_WEIGHTS = 256
# The standard errors by which a blend must beat its incumbent to move away from it at all.
_DOUBT = 2.0
_MIN_OWN_TEST = 200


def fit_weights(
    errors: np.ndarray,
    indices: np.ndarray,
    wanted: np.ndarray,
    variables: Variables,
    runs: np.ndarray | None = None,
) -> np.ndarray:
    """(variables, members) convex weights for the `wanted` rows of the (n, members) errors.

    With `runs`, which numbers groups of dependent errors, the last member is the incumbent: it
    gives up weight only as far as the evidence against it is clear.
    """
    rows = variables.of(indices)
    largest = np.zeros(variables.count)
    np.maximum.at(largest, rows, np.abs(errors).max(axis=1))
    errors = errors / (largest[rows, None] + 1e-300)
    best = np.min([variables.means(indices, column**2) for column in errors.T], axis=0)
    errors = errors / np.sqrt(best[rows, None] + 1e-24)
    overall, _ = _moments(errors, np.eye(errors.shape[1]), 1e-9)
    pooled, count = _moments(errors[wanted], overall, 1.0)
    weights = np.tile(_convex_minimum(pooled, count), (variables.count, 1))
    if 1 < variables.count <= _MAX_OWN_WEIGHTS:
        for row in np.unique(rows[wanted]):
            own = errors[wanted & (rows == row)]
            weights[row] = _convex_minimum(*_moments(own, pooled, _POOLED_EVIDENCE))
    if runs is not None:
        errors, rows, runs = errors[wanted], rows[wanted], runs[wanted]
        blended, incumbent = (errors * weights[rows]).sum(axis=1), errors[:, -1]
        shares = np.full(variables.count, _earned_share(blended, incumbent, runs))
        for row in np.flatnonzero(np.bincount(rows) >= _MIN_OWN_TEST):
            shares[row] = _earned_share(*(x[rows == row] for x in (blended, incumbent, runs)))
        weights *= shares[:, None]
        weights[:, -1] += 1 - shares
    return weights


def _earned_share(blended: np.ndarray, incumbent: np.ndarray, runs: np.ndarray) -> float:
    """James-Stein shrinkage by the clearer of the gains in absolute and in squared error."""
    groups, share = np.unique(runs, return_inverse=True)[1], 0.0
    for power in (1, 2):
        gains = np.bincount(groups, np.abs(incumbent) ** power - np.abs(blended) ** power)
        if gains.sum() > 0:
            share = max(share, 1 - _DOUBT**2 * gains.var() / (len(gains) * gains.mean() ** 2))
    return 1.0 if share > 1 - _MIN_WEIGHT else share


def _moments(errors: np.ndarray, prior: np.ndarray, evidence: float) -> tuple[np.ndarray, float]:
    """The errors' product moments, scaled and mixed with the prior, and the entries behind them."""
    if not errors.any():
        return prior, evidence
    moments = np.einsum("ea,eb->ab", errors, errors)
    squares = errors[:, moments.diagonal().argmin()] ** 2 + 1e-100
    # A few large errors carry the information of only a few entries.
    count = squares.sum() ** 2 / (squares**2).sum()
    moments /= max(moments.diagonal().min(), 1e-20 * moments.diagonal().max())
    return (count * moments + evidence * prior) / (count + evidence), count + evidence


def _convex_minimum(moments: np.ndarray, count: float) -> np.ndarray:
    # The ridge spreads the weight over members that so few entries cannot tell apart.
    scales = np.sqrt(moments.diagonal())
    correlation = moments / np.outer(scales, scales) + np.eye(len(moments)) * (0.5 / count + 1e-9)
    root = np.linalg.cholesky(correlation)
    # Minimising w'Mw on the simplex is this non-negative least squares, rescaled.
    weights = optimize.nnls(root.T, np.linalg.solve(root, scales.min() / scales))[0] / scales
    weights[weights < _MIN_WEIGHT * weights.sum()] = 0
    return weights / weights.sum()
