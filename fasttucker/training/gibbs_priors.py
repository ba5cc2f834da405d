"""The priors on a mode's rows: Normal–Wishart, or autoregressive along an ordered mode."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import blas, lapack

from fasttucker.kernels.cpu.gibbs import Prior, padded, scatter_matrix

# The prior on a mode's mean row, and on each lag's coefficient, in rows' worth of evidence.
MEAN_EVIDENCE = 1.0
_COEFFICIENT_EVIDENCE = 1.0
SCALE = 0.2


def draw_prior(rows: np.ndarray, rank: int, lags: Sequence[int], rng: np.random.Generator) -> Prior:
    """Draw the hyperparameters given a mode's padded rows. No `lags` means an unordered mode."""
    count, width = rows.shape
    steps = np.array([0, *lags], np.int64)
    mean = np.einsum("tr->r", rows) / np.float32(count)
    centred = rows - mean
    filters = _fit_filters(centred, steps, rank)
    precisions = padded(len(steps), width, width)
    for group, reach in enumerate(steps):
        innovations = centred[reach:]
        for tap, lag in enumerate(steps[1 : group + 1], 1):
            innovations = innovations + filters[group, tap] * centred[reach - lag : count - lag]
        scatter = scatter_matrix(innovations)[:rank, :rank].astype(np.float64)
        if not lags:
            scatter += np.outer(mean[:rank], mean[:rank]) / (1 / count + 1 / MEAN_EVIDENCE)
        root = wishart_root(scatter, count - reach, rng)
        precisions[group, :rank, :rank] = blas.dgemm(1.0, root, root, trans_b=True)
    if not lags:
        evidence = count + MEAN_EVIDENCE
        noise = np.linalg.solve(root.T, rng.standard_normal(rank))
        mean[:rank] = mean[:rank] * (count / evidence) + noise / np.sqrt(evidence)
    return Prior(steps, mean, filters, precisions)


def wishart_root(scatter: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """M such that M Mᵀ ~ Wishart((I + scatter)⁻¹, rank + count), by Bartlett's decomposition."""
    rank = len(scatter)
    # The relative term covers the rounding of a scatter matrix summed in float32.
    upper, _ = lapack.dpotrf(scatter + np.diag(SCALE + 1e-5 * scatter.diagonal()))
    bartlett = np.tril(rng.standard_normal((rank, rank)), -1)
    np.fill_diagonal(bartlett, np.sqrt(rng.chisquare(rank + count - np.arange(rank))))
    return blas.dtrsm(1.0, upper, bartlett)


def _fit_filters(centred: np.ndarray, steps: np.ndarray, rank: int) -> np.ndarray:
    """Least-squares coefficients per component, for the first lag, the first two, and so on."""
    filters = padded(len(steps), len(steps), centred.shape[1])
    filters[:, 0, :rank] = 1
    if len(steps) > 1:
        shifted = [centred[steps[-1] - lag : len(centred) - lag] for lag in steps]
        moments = np.empty((rank, len(steps), len(steps)))
        for a, b in zip(*np.triu_indices(len(steps)), strict=True):
            moments[:, a, b] = moments[:, b, a] = np.einsum("tr,tr->r", shifted[a], shifted[b])[
                :rank
            ]
        ridge = _COEFFICIENT_EVIDENCE * moments[:, :1, :1] / len(shifted[0]) + 1e-12
        for group in range(1, len(steps)):
            past = slice(1, group + 1)
            system = moments[:, past, past] + ridge * np.eye(group)
            filters[group, past, :rank] = -np.linalg.solve(system, moments[:, past, :1])[..., 0].T
    return filters
