"""Damped Gauss-Newton steps for many small problems at once, one for each row."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MOST_STEPS = 20
_SETTLED = 0.05  # The mean gain for a row, in noise variances, below which a step is not worth it.
# Until entries show the noise, it is taken as this share of the variance among the rows.
_NOISE_SHARE = 0.2
_GUESSED_EVIDENCE, _GIVEN_EVIDENCE = 4, 30  # In entries.


class Linearised(NamedTuple):
    """For each entry: its loss, and that loss's slope by the prediction; the prediction's error,
    and its slopes by the row. The entries of a row lie together."""

    losses: np.ndarray
    pulls: np.ndarray
    errors: np.ndarray
    slopes: np.ndarray


def solve_rows(
    linearise: Callable[[np.ndarray], Linearised],
    rows: np.ndarray,
    counts: np.ndarray,
    centres: np.ndarray,
    peers: np.ndarray,
    noise: float | None,
) -> np.ndarray:
    """The most probable rows, given `counts` entries each and a prior like `peers` at `centres`."""
    covariance, starts = _covariance(peers), np.cumsum(counts) - counts
    precision, outer_sums = np.linalg.inv(covariance), _OuterSums(counts)
    state, lengths = linearise(rows), np.ones(len(rows))
    evidence = _GUESSED_EVIDENCE if noise is None else _GIVEN_EVIDENCE
    if noise is None:
        noise = _NOISE_SHARE * float(np.mean((state.slopes @ covariance * state.slopes).sum(1)))
    least_error, dispersion = max(0.01 * np.sqrt(noise), 1e-12), 0.0

    def objective(rows: np.ndarray, state: Linearised) -> np.ndarray:
        prior = ((rows - centres) @ precision * (rows - centres)).sum(1)
        return np.add.reduceat(state.losses, starts) / dispersion + prior

    for _ in range(_MOST_STEPS):
        # Each loss becomes the weighted square that has the same slope at the present error.
        weights = np.abs(state.pulls) / (2 * np.maximum(np.abs(state.errors), least_error))
        gram = outer_sums(state.slopes * np.sqrt(weights)[:, None])
        gradient = np.add.reduceat(state.slopes * (state.pulls / 2)[:, None], starts)
        expected = max(noise * float(np.median(weights)), 1e-30)
        dispersion = dispersion or expected
        inverse = np.linalg.inv(gram / dispersion + precision)
        pull = gradient / dispersion + (rows - centres) @ precision
        step = -(inverse @ pull[:, :, None])[:, :, 0] * lengths[:, None]
        trial = linearise(rows + step)
        gain = objective(rows, state) - objective(rows + step, trial)
        better = gain > 0
        rows = np.where(better[:, None], rows + step, rows)
        kept = better.repeat(counts)
        state = Linearised(*(np.where(kept, a.T, b.T).T for a, b in zip(trial, state, strict=True)))
        lengths = np.where(better, np.minimum(1, 2 * lengths), lengths / 4)
        # The errors that are left, less the share that the rows can absorb, show the noise.
        freedom = len(weights) - rows.size + float((inverse * precision).sum())
        squares = float(np.abs(state.pulls * state.errors).sum()) / 2
        before, dispersion = dispersion, (squares + evidence * expected) / (freedom + evidence)
        left = np.where(better, gain, -(step * pull).sum(1))
        if left.mean() < _SETTLED * rows.shape[1] and abs(np.log(dispersion / before)) < 0.2:
            break
    return rows


def _covariance(peers: np.ndarray) -> np.ndarray:
    """With one row's worth of spread in every direction, since there may be few rows."""
    centred = peers - peers.mean(0)
    spread = np.mean(centred**2) or np.mean(peers**2) or 1.0
    return (centred.T @ centred + spread * np.eye(peers.shape[1])) / len(peers)


class _OuterSums:
    """Σ x xᵀ over each row's entries, as matrix products of equal blocks that zeros fill up."""

    def __init__(self, counts: np.ndarray) -> None:
        self._size = -(-counts.sum() // len(counts))
        blocks = -(-counts // self._size)
        self._blocks, self._firsts = blocks.sum(), np.cumsum(blocks) - blocks
        shifts = self._firsts * self._size - (np.cumsum(counts) - counts)
        self._places = np.arange(counts.sum()) + shifts.repeat(counts)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        padded = np.zeros((self._blocks * self._size, vectors.shape[1]))
        padded[self._places] = vectors
        padded = padded.reshape(self._blocks, self._size, -1)
        return np.add.reduceat(padded.mT @ padded, self._firsts)
