"""Decomposing a full float64 array by matrix products. A sweep reads the array only twice."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import linalg

from fasttucker.kernels.cpu import dense_als
from fasttucker.kernels.cpu.thin_product import thin_product
from fasttucker.models.cp import balanced_cut, khatri_rao
from fasttucker.training.decomposition.factors import (
    Factors,
    as_factors,
    as_table,
    first_places,
    leading_vectors,
    mode_product,
    random_bases,
    unfold,
)
from fasttucker.training.decomposition.iteration import Solution, Stopping, Sweep, converge

_RESOLUTION = 1e-15  # The loss is a difference of squared norms.
_SPARE_RANK = 2  # In the compressed array, so that its subspaces hold the best components.
_TRIAL_SWEEPS = 20


class FullTensor:
    """`squares` is the array's squared norm, which is not 0."""

    def __init__(
        self, array: np.ndarray, squares: float, stopping: Stopping, rng: np.random.Generator
    ) -> None:
        self._array = array
        self._squares = squares
        self._stopping = stopping
        self._rng = rng

    def tucker(self, ranks: Sequence[int]) -> tuple[np.ndarray, Factors]:
        return self._subspaces(ranks, self._stopping.loosened())

    def cp(self, rank: int, nonnegative: bool) -> Factors:
        """Most sweeps run on a Tucker core, which is tiny (Bro and Andersson, 1998)."""
        shape = self._array.shape
        sizes = [min(size, rank + _SPARE_RANK) for size in shape]
        core, bases = self._subspaces(sizes, self._stopping.at_most(0, 2))
        # Singular vectors suit noisy data. The eigenvectors are exact, even where ALS would stall.
        sweep = self._cp_sweep(core, rank, False)
        trial = self._stopping.at_most(0, _TRIAL_SWEEPS)
        starts = [self._singular_start(sizes, rank), *_eigenvector_starts(core, rank)]
        trials = [converge(sweep, as_table(start), trial, _RESOLUTION) for start in starts]
        best = min(trials, key=lambda solution: solution.loss)
        small = as_factors(converge(sweep, best.state, self._stopping, _RESOLUTION).state, sizes)
        table = as_table([basis @ factor for basis, factor in zip(bases, small, strict=True)])
        sweep = self._cp_sweep(self._array, rank, nonnegative)
        table = np.abs(table) if nonnegative else table
        return as_factors(converge(sweep, table, self._stopping, _RESOLUTION).state, shape)

    def _subspaces(self, ranks: Sequence[int], stopping: Stopping) -> tuple[np.ndarray, Factors]:
        """Higher-order orthogonal iteration (De Lathauwer, De Moor and Vandewalle, 2000)."""
        factors = random_bases(self._array.shape, ranks, self._rng)
        for _ in range(stopping.max_sweeps):
            first, *_, core = update_subspaces(self._array, factors, range(len(ranks)))
            # The first mode is up to date if the later ones gained nothing.
            explained = np.vdot(core, core) / self._squares
            gain = explained - np.vdot(first, first) / self._squares
            if gain <= stopping.tol * (1 - explained) + _RESOLUTION:
                break
        return core, factors

    def _singular_start(self, sizes: Sequence[int], rank: int) -> Factors:
        """The core's axes are the singular vectors. A mode with too few gets random ones."""
        factors = [np.eye(size, rank) for size in sizes]
        for factor in factors:
            factor[:, len(factor) :] = self._rng.normal(size=factor[:, len(factor) :].shape)
            # Such a start can be orthogonal to the whole of a structured array.
            factor += 1e-3 * self._rng.normal(size=factor.shape)
        return factors

    def _cp_sweep(self, array: np.ndarray, rank: int, nonnegative: bool) -> Sweep:
        """One product serves each half of the modes (Phan, Tichavský and Cichocki, 2013)."""
        starts = first_places(array.shape)
        cut = balanced_cut(array.shape)
        matrix = array.reshape(math.prod(array.shape[:cut]), -1)
        left = np.empty((rank, matrix.shape[0]))
        right = np.empty((rank, matrix.shape[1]))
        order = array.ndim

        def sweep(table: np.ndarray) -> Solution:
            if nonnegative:
                np.maximum(table, 0, out=table)
            dense_als.khatri_rao(table, starts, cut, order, right)
            partial = np.ascontiguousarray(thin_product(matrix, right.T).T)
            dense_als.update_modes(table, starts, 0, cut, partial, nonnegative)
            dense_als.khatri_rao(table, starts, 0, cut, left)
            partial = thin_product(left, matrix)
            explained = dense_als.update_modes(table, starts, cut, order, partial, nonnegative)
            dense_als.balance(table, starts)
            return Solution(table, 1 - explained / self._squares)

        return sweep


def _projected(array: np.ndarray, factors: Factors, modes: range) -> np.ndarray:
    for mode in sorted(modes, key=lambda mode: factors[mode].shape[1] / array.shape[mode]):
        array = mode_product(array, factors[mode].T, mode)
    return array


def update_subspaces(array: np.ndarray, factors: Factors, modes: range) -> list[np.ndarray]:
    """Replace these modes' factors, and return the core after each. The others are projected."""
    if len(modes) == 1:
        (mode,) = modes
        factors[mode] = leading_vectors(unfold(array, mode), factors[mode].shape[1])
        return [_projected(array, factors, modes)]
    cut = balanced_cut([array.shape[mode] for mode in modes])
    cores = update_subspaces(_projected(array, factors, modes[cut:]), factors, modes[:cut])
    return cores + update_subspaces(_projected(array, factors, modes[:cut]), factors, modes[cut:])


def _eigenvector_starts(core: np.ndarray, rank: int) -> list[Factors]:
    """The CP of two slices (Leurgans, Ross and Abel, 1993), if two modes have `rank` rows."""
    modes = np.argsort(core.shape, kind="stable")[::-1]
    array = core.transpose(modes)
    if array.ndim < 3 or array.shape[1] < rank or array.shape[2] < 2:
        return []
    pile = array[:rank, :rank].reshape(rank * rank, -1)
    first, second = (pile @ leading_vectors(pile.T, 2)).T.reshape(2, rank, rank)
    vectors = linalg.eig(second.T, first.T, check_finite=False)[1]
    vectors = np.nan_to_num(vectors.real + vectors.imag)  # A conjugate pair spans a real plane.
    # Each eigenvector picks one component out of the first mode, which leaves a rank-one tensor.
    picked = mode_product(array[:rank], vectors.T, 0)
    others = []
    for axis in range(1, array.ndim):
        slices = picked.swapaxes(1, axis).reshape(rank, array.shape[axis], -1)
        others.append(np.linalg.eigh(slices @ slices.mT)[1][:, :, -1].T)
    factors = [np.linalg.lstsq(khatri_rao(others), unfold(array, 0).T)[0].T, *others]
    return [[factors[place] for place in np.argsort(modes)]]
