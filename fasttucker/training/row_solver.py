"""Damped Gauss-Newton steps for many small problems at once, one for each row."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fasttucker.training.row_priors import Chain, Independent

_MOST_STEPS = 20
_SETTLED = 0.05  # The mean gain for a row, in noise variances, below which a step is not worth it.
# Until entries show the noise, it is taken as this share of the variance among the rows.
_NOISE_SHARE = 0.2
_GUESSED_EVIDENCE = 4
_GIVEN_EVIDENCE = 30  # In entries.
_LEAST_DISPERSION = 1e-12  # Less would drown the prior in rounding errors.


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
    prior: Independent | Chain,
    noise: float | None,
) -> np.ndarray:
    """The most probable rows, given the prior and `counts` entries each."""
    seen = counts > 0
    outer_sums = _OuterSums(counts[counts > 0])
    starts = (np.cumsum(counts) - counts)[seen]
    state = linearise(rows)
    lengths = np.ones(len(rows))
    evidence = _GUESSED_EVIDENCE if noise is None else _GIVEN_EVIDENCE
    if noise is None:
        variances = (state.slopes @ prior.covariance * state.slopes).sum(1)
        noise = _NOISE_SHARE * float(variances.mean())
    least_error = max(0.01 * np.sqrt(noise), 1e-12)
    dispersion = 0.0

    def for_all_rows(sums: np.ndarray) -> np.ndarray:
        spread = np.zeros((len(rows), *sums.shape[1:]))
        spread[seen] = sums / dispersion
        return spread

    def objective(rows: np.ndarray, state: Linearised) -> np.ndarray:
        each = for_all_rows(np.add.reduceat(state.losses, starts)) + prior.cost(rows)
        return np.full_like(each, each.mean()) if prior.is_joint else each

    for _ in range(_MOST_STEPS):
        # Each loss becomes the weighted square that has the same slope at the present error.
        weights = np.abs(state.pulls) / (2 * np.maximum(np.abs(state.errors), least_error))
        expected = max(noise * float(np.median(weights)), _LEAST_DISPERSION)
        dispersion = dispersion or expected
        gram = for_all_rows(outer_sums(state.slopes * np.sqrt(weights)[:, None]))
        pull = for_all_rows(np.add.reduceat(state.slopes * (state.pulls / 2)[:, None], starts))
        pull += prior.pull(rows)
        step, decided = prior.step(gram, pull)
        step *= -lengths[:, None]
        trial = linearise(rows + step)
        gain = objective(rows, state) - objective(rows + step, trial)
        better = gain > 0
        rows = np.where(better[:, None], rows + step, rows)
        kept = better.repeat(counts)
        state = Linearised(*(np.where(kept, a.T, b.T).T for a, b in zip(trial, state, strict=True)))
        lengths = np.where(better, np.minimum(1, 2 * lengths), lengths / 4)
        # The errors that are left, less the share that the rows can absorb, show the noise.
        squares = float(np.abs(state.pulls * state.errors).sum()) / 2 + evidence * expected
        before = dispersion
        dispersion = squares / (max(len(weights) - decided, 0) + evidence)
        dispersion = max(dispersion, _LEAST_DISPERSION)
        left = np.where(better, gain, -(step * pull).sum(1))
        if left.mean() < _SETTLED * rows.shape[1] and abs(np.log(dispersion / before)) < 0.2:
            break
    return rows


class _OuterSums:
    """Σ x xᵀ over each row's entries, as matrix products of equal blocks that zeros fill up."""

    def __init__(self, counts: np.ndarray) -> None:
        self._size = -(-counts.sum() // len(counts))
        blocks = -(-counts // self._size)
        self._blocks = blocks.sum()
        self._firsts = np.cumsum(blocks) - blocks
        shifts = self._firsts * self._size - (np.cumsum(counts) - counts)
        self._places = np.arange(counts.sum()) + shifts.repeat(counts)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        padded = np.zeros((self._blocks * self._size, vectors.shape[1]))
        padded[self._places] = vectors
        padded = padded.reshape(self._blocks, self._size, -1)
        return np.add.reduceat(padded.mT @ padded, self._firsts)
