"""Decomposing a tensor from some of its entries. ALS has local minima there, so starts matter."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from fasttucker.data.observations import Observations
from fasttucker.models.cp import khatri_rao
from fasttucker.training.decomposition.factors import (
    Factors,
    as_factors,
    as_table,
    leading_vectors,
    overlaps,
)
from fasttucker.training.decomposition.full import FullTensor
from fasttucker.training.decomposition.iteration import POOR, Solution, Stopping, converge
from fasttucker.training.decomposition.sweeps import RESOLUTION, CPSweep, MaskedSweep, TuckerSweep
from fasttucker.training.gibbs import Sampler

_ENTRIES_PER_PARAMETER = 40  # In the sample that finds the start.
# With fewer known entries than either of these, several fits compete on held-out ones.
_SCARCE_SHARE = 0.1
_SCARCE_PER_PARAMETER = 4
_HELD_OUT = 0.1
# The strength of each fit's prior, and whether it starts from the Gibbs sampler.
_TRIALS = ((3, True), (3, False), (20, False))
_GENERALISES = 1.5  # The held-out squared error, over that on the fitted entries.
_DRAWS_PER_COMPONENT = 30
_PATIENCE = 20
_MOST_ROUNDS = 6
_LARGEST_CORE = 2**20
_ROUGH_TOL = 1e-2
_EXACT = 100 * RESOLUTION

SweepT = TypeVar("SweepT", bound=MaskedSweep)


class MaskedTensor:
    """The float32 values have a mean square of 1, and every row has an entry."""

    def __init__(self, data: Observations, stopping: Stopping, rng: np.random.Generator) -> None:
        self._data = data
        self._stopping = stopping
        self._rng = rng

    def cp(self, rank: int, nonnegative: bool) -> Factors:
        shape = self._data.shape
        table = self._fitted(
            lambda data: CPSweep(data, nonnegative),
            lambda sweep, draws: self._search_cp(sweep, rank, draws),
            rank,
            rank * sum(shape),
        )
        return as_factors(table, shape)

    def tucker(self, ranks: Sequence[int]) -> tuple[np.ndarray, Factors]:
        shape = self._data.shape
        state = self._fitted(
            lambda data: TuckerSweep(data, ranks),
            lambda sweep, draws: self._search_tucker(sweep, ranks, draws),
            max(ranks),
            np.dot(shape, ranks) + math.prod(ranks),
        )
        return TuckerSweep.split(state, shape, ranks)

    def _sample(self, rank: int, parameters: int) -> Observations:
        """Enough entries to come near the solution, which leaves few sweeps over them all."""
        # With under a fifth of this, ALS from a random start fits spikes and stays there.
        ample = 10 * rank * math.sqrt(math.prod(self._data.shape))
        count = int(max(_ENTRIES_PER_PARAMETER * parameters, ample))
        if 3 * count > len(self._data):
            return self._data
        return self._data.take(np.sort(self._rng.integers(len(self._data), size=count)))

    def _fitted(
        self,
        sweep_over: Callable[[Observations], SweepT],
        search: Callable[[SweepT, bool], Solution],
        rank: int,
        parameters: int,
    ) -> np.ndarray:
        """Search on the sample, or on most of the entries, and then settle on all of them."""
        data = self._data
        caution = 1
        sample = self._sample(rank, parameters)
        scarce = max(_SCARCE_SHARE * math.prod(data.shape), _SCARCE_PER_PARAMETER * parameters)
        if sample is data and 1 / _HELD_OUT <= len(data) < scarce:
            train, held_out = data.split(1 - _HELD_OUT, _HELD_OUT, seed=self._seed())
            sweep = sweep_over(train)
            trials = []
            for sweep.caution, draws in _TRIALS:
                sweep.forget_noise()
                found = search(sweep, draws)
                error = np.square(sweep.residuals(found.state, held_out), dtype=np.float64).mean()
                trials.append((error, sweep.caution, found))
                # A fit that explains much, and generalises, leaves the others nothing to mend.
                if error < min(_GENERALISES * found.loss + _EXACT, POOR * data.values.var()):
                    break
            _, caution, best = min(trials, key=lambda trial: trial[0])
        else:
            sweep = sweep_over(sample)
            best = search(sweep, False)
            if best.loss > POOR * data.values.var():
                sweep.forget_noise()
                best = min(best, search(sweep, True), key=lambda solution: solution.loss)
            if sample is data:
                return best.state
        sweep = sweep_over(data)
        sweep.caution = caution
        sweep.noise = best.loss
        return converge(sweep, best.state, self._stopping.loosened(), RESOLUTION).state

    def _search_cp(self, sweep: CPSweep, rank: int, draws: bool) -> Solution:
        """Spare components lead out of local minima. Each round adds some and drops as many."""
        if sweep.data.order == 2:  # A matrix has none, and spare ones would only fit its gaps.
            table = self._components(sweep, rank, sweep.data.values, draws)
            return converge(sweep, table, self._stopping, RESOLUTION)
        table = self._components(sweep, rank + _spare(rank), sweep.data.values, draws)
        best = None
        for _ in range(_MOST_ROUNDS):
            wide = converge(sweep, table, self._stopping.at_most(_ROUGH_TOL, 30), RESOLUTION)
            narrow = self._narrowed(wide.state, rank, sweep.nonnegative)
            found = converge(sweep, narrow, self._stopping, RESOLUTION)
            if best and not found.loss < best.loss * (0.8 if draws else 0.5):
                break  # A smaller gain is mostly overfitting.
            best = found
            if best.loss < _EXACT:
                break
            residuals = sweep.residuals(best.state, sweep.data)
            fresh = self._components(sweep, _spare(rank), residuals, draws)
            table = np.vstack([best.state, fresh])
        return best or found

    def _search_tucker(self, sweep: TuckerSweep, ranks: Sequence[int], draws: bool) -> Solution:
        """The subspaces of a rough CP are the start."""
        rough = CPSweep(sweep.data, False)
        rough.caution = sweep.caution
        rank = max(ranks) + _spare(max(ranks)) * (sweep.data.order > 2)
        table = self._components(rough, rank, sweep.data.values, draws)
        found = converge(rough, table, self._stopping.at_most(_ROUGH_TOL, 30), RESOLUTION)
        state = TuckerSweep.join(*_as_tucker(as_factors(found.state, sweep.data.shape), ranks))
        sweep.noise = found.loss
        return converge(sweep, state, self._stopping.loosened(), RESOLUTION)

    def _components(self, sweep: CPSweep, rank: int, values: np.ndarray, draws: bool) -> np.ndarray:
        """A start for these values: factors as positive as they are, or a posterior draw."""
        data = sweep.data
        size = math.sqrt(np.square(values).mean()) + RESOLUTION
        if draws:
            table = self._drawn(data.with_values(values / size), rank)
        else:
            table = self._rng.normal(abs(values.mean()) / size, 0.5, (rank, sum(data.shape)))
            table /= rank ** (1 / data.order)
        table *= size ** (1 / data.order)
        return np.abs(table) if sweep.nonnegative else table

    def _drawn(self, data: Observations, rank: int) -> np.ndarray:
        """Among few entries ALS fits spikes. Noise, and clipping the values, keep this from it."""
        mean = data.values.mean()
        spread = data.values.std()
        data = data.with_values(data.values.clip(mean - spread, mean + spread))
        sampler = Sampler(data, rank, self._seed())
        # Components appear one by one, between plateaus that are longer the fewer the entries.
        mark = 0.7 * data.values.var()
        end = most = min(_DRAWS_PER_COMPONENT * rank, self._stopping.max_sweeps)
        while len(sampler.losses) < end:
            sampler.sweep()
            if sampler.losses[-1] < mark:
                mark = 0.8 * sampler.losses[-1]
                end = min(most, _PATIENCE + 2 * len(sampler.losses))
        return np.ascontiguousarray(sampler.table[:, :rank].T, np.float64)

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

    def _seed(self) -> int:
        return int(self._rng.integers(2**63))


def _spare(rank: int) -> int:
    return 3 + rank // 5


def _as_tucker(factors: Factors, ranks: Sequence[int]) -> tuple[np.ndarray, Factors]:
    """The truncated higher-order SVD of a CP tensor, with columns of mean square 1."""
    bases = []
    for mode, (factor, rank) in enumerate(zip(factors, ranks, strict=True)):
        values, vectors = np.linalg.eigh(overlaps(factors[:mode] + factors[mode + 1 :]))
        basis = leading_vectors(factor @ (vectors * np.sqrt(np.abs(values))), rank)
        bases.append(basis * math.sqrt(len(basis)))
    small = [basis.T @ factor / len(basis) for basis, factor in zip(bases, factors, strict=True)]
    return (small[0] @ khatri_rao(small[1:]).T).reshape(ranks), bases
