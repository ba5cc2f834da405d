"""Tucker for a well known array: fill it in from the model, and sweep as if it were full.

A sweep of ALS over the known entries gains about as much, and takes several times as long.
"""

import math
from collections.abc import Sequence

import numpy as np

from fasttucker.kernels.cpu.dense_als import pull_to_known
from fasttucker.training.decomposition.factors import Factors, mode_product, random_bases, unfold
from fasttucker.training.decomposition.full import update_subspaces
from fasttucker.training.decomposition.iteration import POOR, Stopping

LEAST_SHARE = 0.25  # Of each row's entries. The fewer are known, the slower a row converges.
_ENTRIES_PER_PARAMETER = 5  # With fewer, a fit needs the priors that only ALS has.
_LONGEST_STEP = 1.8  # From 2 on, a well known part would swing for ever.
_MOST_SLOW_SWEEPS = 20
_RESOLUTION = 1e-14
_WEAK = 0.05


def imputed_tucker(
    array: np.ndarray, ranks: Sequence[int], stopping: Stopping, rng: np.random.Generator
) -> tuple[np.ndarray, Factors] | None:
    """The core and the factors, or None where ALS is needed. NaN is unknown."""
    if array.ndim == 2:  # A matrix can stall with weak directions in its gaps.
        return None
    is_known = array == array
    count = np.count_nonzero(is_known)
    parameters = np.dot(array.shape, ranks) + math.prod(ranks)
    if count < max(LEAST_SHARE * array.size, _ENTRIES_PER_PARAMETER * parameters):
        return None
    for size in array.shape:  # Each turn counts along the leading mode, and then sums it away.
        slices = is_known.reshape(size, -1)
        if np.einsum("ij->i", slices, dtype=np.int64).min() < LEAST_SHARE * array.size / size:
            return None
        is_known = np.einsum("ij->j", slices, dtype=np.int64)
    # Only the known entries pull, so the step is longer to make up for the others.
    step = min(array.size / count, _LONGEST_STEP)
    filled = np.zeros(array.shape)
    squares = pull_to_known(array.reshape(-1), filled.reshape(-1), 1.0)
    if not 1e-60 < squares < 1e60:
        return None
    filled[...] = filled.sum() / count
    gain = spread = pull_to_known(array.reshape(-1), filled.reshape(-1), step)
    loss = 2 * spread
    factors = random_bases(array.shape, ranks, rng)
    slow_sweeps = 0
    for _ in range(stopping.max_sweeps):
        core = update_subspaces(filled, factors, range(array.ndim))[-1]
        # The fills are still off by about the last gain. A direction much weaker than that would
        # fit their errors, and then keep them alive.
        partial = core.copy()
        for mode in range(array.ndim):
            is_weak = np.square(unfold(core, mode)).sum(1) < _WEAK * gain
            is_weak[0] = False
            partial.swapaxes(0, mode)[is_weak] = 0
        is_whole = np.array_equal(partial, core)
        for mode in range(array.ndim - 1, 0, -1):
            partial = mode_product(partial, factors[mode], mode)
        mode_product(partial, factors[0], 0, filled)
        before = loss
        loss = pull_to_known(array.reshape(-1), filled.reshape(-1), step)
        gain = abs(before - loss)
        if loss < _RESOLUTION * squares or (is_whole and gain < stopping.tol * loss):
            break
        # Where it crawls, ALS does better.
        slow_sweeps += loss > 0.8 * before
        if slow_sweeps > _MOST_SLOW_SWEEPS:
            return None
    return (core, factors) if loss < POOR * spread else None
