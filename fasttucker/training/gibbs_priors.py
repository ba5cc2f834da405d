"""The priors on a mode's rows: Normal-Wishart, or autoregressive along an ordered mode."""

import functools
from collections.abc import Sequence

import numpy as np

from fasttucker.kernels.cpu.bayes import gibbs_priors as kernels
from fasttucker.kernels.cpu.bayes.gibbs import Prior
from fasttucker.kernels.cpu.bayes.gibbs_algebra import LANES

# The Wishart prior's inverse scale. More lets sparse rows overfit, and less slows the burn-in.
PRIOR_SCATTER = 0.4
_EARLY_ROWS = 2048
_MOST_PERSISTENT = 0.995


def draw_prior(rows: np.ndarray, rank: int, lags: Sequence[int], rng: np.random.Generator) -> Prior:
    """Draw the hyperparameters given a mode's padded rows. No `lags` means an unordered mode.

    A precision follows Wishart((PRIOR_SCATTER I + scatter)⁻¹, rank + rows), and the prior on an
    unordered mode's mean counts as one row of zeros.
    """
    count, width = rows.shape
    steps = np.array([0, *lags], np.int64)
    size = len(steps)
    prior = Prior(
        steps,
        np.zeros(width, np.float32),
        np.zeros((size, size, width), np.float32),
        np.zeros((size, width, width), np.float32),
    )
    prior.filters[:, 0, :rank] = 1
    # Bartlett's triangles: normals above the diagonal, and roots of chi-squares on it.
    triangles = np.zeros((size, width * width), np.float32)
    above = _above_diagonal(rank, width)
    triangles[:, above] = rng.standard_normal((size, len(above)), np.float32)
    freedom = _degrees_of_freedom(count, rank, *lags)
    triangles[:, : rank * (width + 1) : width + 1] = np.sqrt(rng.chisquare(freedom))
    normals = rng.standard_normal(0 if lags else rank, np.float32)
    job = kernels.Job(rows, *prior, triangles, normals, rank, PRIOR_SCATTER, _EARLY_ROWS)
    kernels.draw_hyperparameters(job)
    return prior


@functools.lru_cache(64)
def _degrees_of_freedom(count: int, rank: int, *lags: int) -> np.ndarray:
    evidence = count - np.array([0, *lags])
    evidence[:-1] = evidence[:-1].clip(max=_EARLY_ROWS)
    return evidence[:, None] + np.arange(1.0, rank + 1)


def stationary(lags: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """A prior's filters, each damped just enough that its autoregression cannot run away.

    By Nyquist's criterion, 1 + B(z) has no root in the unit disc if B stays above −1 wherever the
    unit circle's image crosses the real axis.
    """
    taps = np.zeros((16 * lags[-1] + 256, filters.shape[2]))
    taps[lags[1:]] = filters[-1, 1:]
    curve = np.fft.rfft(taps, axis=0)
    crosses = np.diff(np.sign(curve.imag), axis=0, prepend=2) != 0
    damped = filters.copy()
    damped[-1, 1:] /= np.maximum(-(curve.real * crosses).min(axis=0) / _MOST_PERSISTENT, 1)
    return damped


def padded_prior(prior: Prior, rank: int) -> Prior:
    """A checked copy in this processor's padding. Kernels check no shape."""
    lags = np.array(prior.lags, np.int64)
    size = len(prior.lags)
    mean = prior.mean[..., :rank]
    filters = prior.filters[..., :rank]
    precisions = prior.precisions[:, :rank, :rank]
    shapes = lags.shape, mean.shape, filters.shape, precisions.shape
    expected = (size,), (rank,), (size, size, rank), (size, rank, rank)
    if shapes != expected or lags[:1].tolist() != [0] or (lags[1:] <= lags[:-1]).any():
        raise ValueError(f"a prior of rank {rank} cannot have lags {lags} and shapes {shapes}")
    width = rank + -rank % LANES
    parts = [
        np.zeros(shape, np.float32) for shape in (width, (size, size, width), (size, width, width))
    ]
    parts[0][:rank] = mean
    parts[1][..., :rank] = filters
    parts[2][:, :rank, :rank] = precisions
    return Prior(lags, *parts)


@functools.lru_cache(8)
def _above_diagonal(rank: int, width: int) -> np.ndarray:
    row, column = np.triu_indices(rank, 1)
    return row * width + column
