"""Decomposing a tensor from some of its entries. ALS has local minima there, so starts matter."""

import math
from collections.abc import Sequence

import numpy as np

from fasttucker.data.observations import Observations
from fasttucker.training.decomposition.factors import (
    Factors,
    as_factors,
    as_table,
    leading_vectors,
    outer_products,
    overlaps,
)
from fasttucker.training.decomposition.full import FullTensor
from fasttucker.training.decomposition.iteration import Solution, Stopping, converge
from fasttucker.training.decomposition.sweeps import RESOLUTION, CPSweep, TuckerSweep
from fasttucker.training.gibbs import Sampler

_ENTRIES_PER_PARAMETER = 40  # In the sample that finds the start.
_MOST_DRAWS = 400
_DRAWS_AT_A_TIME = 20
_MOST_ROUNDS = 6
_LARGEST_CORE = 2**20
_ROUGH_TOL = 1e-2
_NEARLY_EXACT = 1e-2  # A loss this low may be a weak component that was missed, and not noise.


class MaskedTensor:
    """The float32 values have a mean square of 1, and every row has an entry."""

    def __init__(self, data: Observations, stopping: Stopping, rng: np.random.Generator) -> None:
        self._data = data
        self._stopping = stopping
        self._rng = rng

    def cp(self, rank: int, nonnegative: bool) -> Factors:
        shape = self._data.shape
        sweep = CPSweep(self._sample(rank, rank * sum(shape)), nonnegative)
        table = self._first_table(sweep, rank + _spare(rank), nonnegative)
        best = Solution(table, math.inf)
        for _ in range(_MOST_ROUNDS):
            # Spare components lead out of local minima. The best of them go on.
            wide = converge(sweep, table, self._stopping.at_most(_ROUGH_TOL, 30), RESOLUTION)
            found = self._converged(sweep, self._narrowed(wide.state, rank, nonnegative))
            if not found.loss < best.loss / 2 and best.loss < math.inf:
                break  # A smaller gain is mostly overfitting.
            best = found
            may_be_stuck = best.loss < _NEARLY_EXACT or wide.loss < best.loss / 2
            if not may_be_stuck or best.loss < 100 * RESOLUTION:
                break
            fresh = self._rng.normal(0, 0.02, (_spare(rank), sum(shape)))
            table = np.vstack([best.state, np.abs(fresh) if nonnegative else fresh])
        if sweep.data is not self._data:
            sweep = CPSweep(self._data, nonnegative)
            sweep.noise = best.loss
            best = self._converged(sweep, best.state)
        return as_factors(best.state, shape)

    def tucker(self, ranks: Sequence[int]) -> tuple[np.ndarray, Factors]:
        """The subspaces of a rough CP are the start."""
        shape = self._data.shape
        sample = self._sample(max(ranks), np.dot(shape, ranks) + math.prod(ranks))
        rough = CPSweep(sample, False)
        table = self._first_table(rough, max(ranks) + _spare(max(ranks)), False)
        best = converge(rough, table, self._stopping.at_most(_ROUGH_TOL, 10), RESOLUTION)
        state = TuckerSweep.join(*_as_tucker(as_factors(best.state, shape), ranks))
        for data in [sample] if sample is self._data else [sample, self._data]:
            sweep = TuckerSweep(data, ranks)
            sweep.noise = best.loss
            best = self._converged(sweep, state)
            state = best.state
        return sweep.split(state)

    def _converged(self, sweep: CPSweep | TuckerSweep, start: np.ndarray) -> Solution:
        return converge(sweep, start, self._stopping, RESOLUTION)

    def _narrowed(self, table: np.ndarray, rank: int, nonnegative: bool) -> np.ndarray:
        """A CP of lower rank for the whole tensor that the table stands for."""
        factors = as_factors(table, self._data.shape)
        sizes = [min(size, len(table)) for size in self._data.shape]
        if math.prod(sizes) > _LARGEST_CORE:
            return table[np.argsort(-overlaps(factors).diagonal())[:rank]]
        core, bases = _as_tucker(factors, sizes)
        stopping = self._stopping.at_most(_ROUGH_TOL, 100)
        full = FullTensor(core, np.vdot(core, core) + 1e-300, stopping, self._rng)
        table = as_table(list(map(np.matmul, bases, full.cp(rank, False))))
        return np.abs(table) if nonnegative else table

    def _ample_entries(self, rank: int) -> float:
        """Below about a fifth of this, ALS from a random start fits spikes and stays there."""
        return 10 * rank * math.sqrt(math.prod(self._data.shape))

    def _sample(self, rank: int, parameters: int) -> Observations:
        """Enough entries to come near the solution, which leaves few sweeps over them all."""
        count = int(max(_ENTRIES_PER_PARAMETER * parameters, self._ample_entries(rank)))
        if 3 * count > len(self._data):
            return self._data
        return self._data.take(np.sort(self._rng.integers(len(self._data), size=count)))

    def _first_table(self, sweep: CPSweep, rank: int, nonnegative: bool) -> np.ndarray:
        """Factors as positive as the values or, where entries are scarce, a posterior draw."""
        data = sweep.data
        is_scarce = len(data) < min(self._ample_entries(rank) / 2, math.prod(data.shape) / 10)
        if nonnegative or not is_scarce:
            table = self._rng.normal(abs(data.values.mean()), 0.5, (rank, sum(data.shape)))
            return (np.abs(table) if nonnegative else table) / rank ** (1 / data.order)
        sampler = Sampler(data, rank, int(self._rng.integers(2**63)))
        before = math.inf
        for _ in range(min(_MOST_DRAWS, self._stopping.max_sweeps) // _DRAWS_AT_A_TIME):
            for _ in range(_DRAWS_AT_A_TIME):
                sampler.sweep()
            # A chain that has found nothing yet may still do so. One that has stalled will not.
            loss = sampler.losses[-1]
            if 0.9 * before < loss < 0.7 * data.values.var():
                break
            before = loss
        sweep.noise = sampler.losses[-1] if sampler.losses else sweep.noise
        return np.ascontiguousarray(sampler.table[:, :rank].T, np.float64)


def _spare(rank: int) -> int:
    return 2 + rank // 4


def _as_tucker(factors: Factors, ranks: Sequence[int]) -> tuple[np.ndarray, Factors]:
    """The truncated higher-order SVD of a CP tensor, with columns of mean square 1."""
    bases = []
    for mode, (factor, rank) in enumerate(zip(factors, ranks, strict=True)):
        values, vectors = np.linalg.eigh(overlaps(factors[:mode] + factors[mode + 1 :]))
        basis = leading_vectors(factor @ (vectors * np.sqrt(np.abs(values))), rank)
        bases.append(basis * math.sqrt(len(basis)))
    small = [basis.T @ factor / len(basis) for basis, factor in zip(bases, factors, strict=True)]
    return (small[0] @ outer_products(small[1:]).T).reshape(ranks), bases
