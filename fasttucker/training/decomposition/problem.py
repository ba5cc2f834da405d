"""Choosing the solver for an array or for entries, and putting the data in its form."""

import math
from collections.abc import Sequence

import numpy as np

from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.dense_als import list_known
from fasttucker.training.decomposition.factors import Factors
from fasttucker.training.decomposition.full import FullTensor
from fasttucker.training.decomposition.imputed import LEAST_SHARE, imputed_tucker
from fasttucker.training.decomposition.iteration import Stopping
from fasttucker.training.decomposition.masked import MaskedTensor

Known = np.ndarray | Observations


def solve_cp(
    known: Known, rank: int, nonnegative: bool, stopping: Stopping, rng: np.random.Generator
) -> tuple[float, Factors]:
    """A scale for the whole tensor, and the factors."""
    known = _dense_from(known, 1)
    if full := _as_full(known, stopping, rng):
        return 1.0, full.cp(rank, nonnegative)
    entries = _Entries(known)
    factors = MaskedTensor(entries.data, stopping, rng).cp(rank, nonnegative)
    return entries.scale, entries.expanded(factors)


def solve_tucker(
    known: Known, ranks: Sequence[int], stopping: Stopping, rng: np.random.Generator
) -> tuple[float, np.ndarray, Factors]:
    """A scale, the core and the factors, which have fewer columns where few rows have entries."""
    known = _dense_from(known, LEAST_SHARE)
    if full := _as_full(known, stopping, rng):
        return 1.0, *full.tucker(ranks)
    quick = stopping.loosened()
    if isinstance(known, np.ndarray) and (found := imputed_tucker(known, ranks, quick, rng)):
        return 1.0, *found
    entries = _Entries(known)
    ranks = list(map(min, ranks, entries.data.shape))
    core, factors = MaskedTensor(entries.data, stopping, rng).tucker(ranks)
    return entries.scale, core, entries.expanded(factors)


def _dense_from(known: Known, share: float) -> Known:
    """A contiguous float64 array, unless these are entries and under this share of the tensor."""
    if isinstance(known, np.ndarray):
        return np.ascontiguousarray(known, np.float64)
    if len(known) < share * math.prod(known.shape):
        return known
    array = np.full(known.shape, np.nan)
    array[tuple(known.indices.T)] = known.values
    return array


def _as_full(known: Known, stopping: Stopping, rng: np.random.Generator) -> FullTensor | None:
    """None unless every value is known, and their squares are far from overflow and from zero."""
    if not isinstance(known, np.ndarray):
        return None
    squares = float(np.vdot(known, known))
    return FullTensor(known, squares, stopping, rng) if 1e-60 < squares < 1e60 else None


class _Entries:
    """`data` has the known values divided by `scale`, and only the rows that have one."""

    def __init__(self, known: Known) -> None:
        known = _listed(known) if isinstance(known, np.ndarray) else known
        if not len(known):
            raise ValueError("the data has no known value")
        self._seen = [np.zeros(size, bool) for size in known.shape]
        for seen, rows in zip(self._seen, known.indices.T, strict=True):
            seen[rows] = True
        shape = tuple(int(seen.sum()) for seen in self._seen)
        indices = np.require(known.indices, requirements=("C", "W"))  # For torch's sake.
        if shape != known.shape:
            pairs = zip(self._seen, indices.T, strict=True)
            indices = np.stack([seen.cumsum(dtype=np.int32)[rows] - 1 for seen, rows in pairs], 1)
        # Dividing by the largest first keeps the squares from overflowing. Zeros are fitted as
        # ones, and scaled back to zero.
        largest = float(max(known.values.max(), -known.values.min()))
        values = np.ones(len(known), np.float32)
        if largest:
            np.divide(known.values, np.float64(largest), out=values, casting="same_kind")
        size = math.sqrt(np.square(values).mean())
        values /= size
        self.scale = largest * size
        self.data = Observations(indices, values, shape, assume_unique=True)

    def expanded(self, factors: Factors) -> Factors:
        """With all their rows. One without an entry gets the mean of the others."""
        whole = []
        for rows, seen in zip(factors, self._seen, strict=True):
            whole.append(np.tile(rows.mean(0), (len(seen), 1)))
            whole[-1][seen] = rows
        return whole


def _listed(array: np.ndarray) -> Observations:
    count = np.count_nonzero(array == array)
    indices = np.empty((count + 1, array.ndim), np.int32)
    values = np.empty(count + 1)
    list_known(array.reshape(-1), np.array(array.shape, np.int64), indices, values)
    is_infinite = np.isinf(values[:count])
    if is_infinite.any():
        place = tuple(indices[is_infinite.argmax()].tolist())
        raise ValueError(f"the value at {place} is infinite; NaN marks an unknown one")
    return Observations(indices[:count], values[:count], array.shape, assume_unique=True)
