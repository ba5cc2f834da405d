"""The priors on a mode's rows: Normal-Wishart, or autoregressive along an ordered mode."""

import functools
from collections.abc import Sequence

import numpy as np

from fasttucker.kernels.cpu.bayes import gibbs_priors as kernels
from fasttucker.kernels.cpu.bayes.gibbs import Prior
from fasttucker.kernels.cpu.bayes.gibbs_algebra import BLOCK

# The Wishart prior's inverse scale. More lets sparse rows overfit, and less slows the burn-in.
PRIOR_SCATTER = 0.4


def draw_prior(rows: np.ndarray, rank: int, lags: Sequence[int], rng: np.random.Generator) -> Prior:
    """Draw the hyperparameters given a mode's padded rows. No `lags` means an unordered mode.

    A precision follows Wishart((PRIOR_SCATTER I + scatter)⁻¹, rank + rows), and the prior on an
    unordered mode's mean counts as one row of zeros.
    """
    count, width = rows.shape
    steps = np.array([0, *lags], np.int64)
    mean = np.einsum("tr->r", rows) / np.float32(count)
    filters = _fit_filters(rows, mean, steps, rank)
    precisions, roots = np.zeros((2, len(steps), width, width), np.float32)
    diagonal, (below, left) = np.arange(rank), _below_diagonal(rank)
    precisions[:, diagonal, diagonal] = PRIOR_SCATTER
    if not lags:
        precisions[0] += np.outer(mean, mean * (count / (count + 1)))
    roots[:, below, left] = rng.standard_normal((len(steps), len(below)), np.float32)
    roots[:, diagonal, diagonal] = np.sqrt(rng.chisquare(rank + count - steps[:, None] - diagonal))
    work = np.empty((max(BLOCK, width), width), np.float32)
    for group, (taps, root, out) in enumerate(zip(filters, roots, precisions, strict=True)):
        kernels.draw_precision(rows, rank, steps[: group + 1], mean, taps, root, work, out)
    if not lags:
        noise = np.linalg.solve(roots[0, :rank, :rank].T, rng.standard_normal(rank))
        mean[:rank] = mean[:rank] * (count / (count + 1)) + noise / np.sqrt(count + 1)
    return Prior(steps, mean, filters, precisions)


@functools.lru_cache(8)
def _below_diagonal(rank: int) -> tuple[np.ndarray, ...]:
    return np.tril_indices(rank, -1)


def _fit_filters(rows: np.ndarray, mean: np.ndarray, steps: np.ndarray, rank: int) -> np.ndarray:
    """Least-squares coefficients per component, for the first lag, the first two, and so on."""
    filters, sums = np.zeros((2, len(steps), len(steps), rows.shape[1]), np.float32)
    filters[:, 0, :rank] = 1
    if len(steps) > 1:
        kernels.lag_moments(rows, mean, steps, sums)
        moments = sums[..., :rank].T.astype(np.float64)
        # One row's worth of shrinkage towards zero, and never less than the sums' rounding.
        ridge = moments[:, :1, :1] * (1 / (len(rows) - steps[-1]) + 1e-4) + 1e-12
        for group in range(1, len(steps)):
            past = slice(1, group + 1)
            system = moments[:, past, past] + ridge * np.eye(group)
            filters[group, past, :rank] = -np.linalg.solve(system, moments[:, past, :1])[..., 0].T
    return filters
