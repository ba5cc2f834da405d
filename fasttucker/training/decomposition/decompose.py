"""`decompose`: from an array or entries to a solver, and from its factors to a model."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from fasttucker.checks import check_choice, check_order, check_whole
from fasttucker.data.observations import Observations, to_numpy
from fasttucker.kernels.cpu.dense_als import list_known
from fasttucker.models import CP, Tucker
from fasttucker.models.base import Rank, ranks_for
from fasttucker.training.decomposition.factors import (
    Factors,
    leading_vectors,
    mode_product,
    orthonormal,
    unfold,
)
from fasttucker.training.decomposition.full import FullTensor
from fasttucker.training.decomposition.iteration import Stopping
from fasttucker.training.decomposition.masked import MaskedTensor


def decompose(
    data: Any,
    rank: Rank,
    method: str = "cp",
    nonnegative: bool = False,
    *,
    seed: int = 0,
    tol: float = 1e-4,
    max_sweeps: int = 1000,
) -> CP | Tucker:
    """Fit a CP or Tucker model to the known values, by alternating least squares.

    Args:
        data: an array or tensor of 2 to 6 modes in which NaN is unknown, or `Observations`.
        rank: the number of CP components. For Tucker one number, or one for each mode; a mode
            gets no more columns than it has rows.
        method: "cp" or "tucker".
        nonnegative: keep every CP factor non-negative.
        seed: fixes the start.
        tol: stop once a sweep lowers the squared error by less than this share of it.
        max_sweeps: the most sweeps in one stage.

    Returns:
        A `CP` with its largest component first, or a `Tucker` with orthonormal factors in the order
        of their singular values. It is float32 if the data is, and otherwise float64.
    """
    check_choice("method", method, ("cp", "tucker"))
    if nonnegative and method != "cp":
        raise ValueError('nonnegative=True needs method="cp"')
    if not 0 <= tol < 1:
        raise ValueError(f"tol must be at least 0 and below 1, not {tol}")
    stopping = Stopping(tol, check_whole("max_sweeps", max_sweeps, 1))
    rng = np.random.default_rng(check_whole("seed", seed, 0))
    known = data if isinstance(data, Observations) else _as_array(data)
    ranks = ranks_for(known.shape, rank)
    model: CP | Tucker
    if method == "cp":
        model = CP(known.shape, ranks, nonnegative=nonnegative, seed=0)
    else:
        model = Tucker(known.shape, list(map(min, ranks, known.shape)), seed=0)
    # The kernels do the large products. BLAS's threads would spin beside theirs.
    with _thread_pools().limit(limits=1, user_api="blas"):
        tensor = _Scaled(known, stopping, rng)
        if method == "cp":
            factors = tensor.expanded(tensor.solver.cp(ranks[0], nonnegative))
            factors = _cp_in_order(factors, tensor.scale)
            state = {}
        else:
            core, factors = tensor.solver.tucker(tuple(map(min, ranks, tensor.shape)))
            core, factors = _tucker_in_order(core, tensor.expanded(factors), model.ranks)
            state = {"core": core * tensor.scale}
    state |= {f"factors.{mode}": factor for mode, factor in enumerate(factors)}
    values = known.values if isinstance(known, Observations) else known
    dtype = np.float32 if values.dtype == np.float32 else np.float64
    tensors = {key: torch.from_numpy(np.ascontiguousarray(x, dtype)) for key, x in state.items()}
    model.load_state_dict(tensors, assign=True)
    return model.to(data.device) if isinstance(data, torch.Tensor) else model


_thread_pools = functools.cache(ThreadpoolController)


def _as_array(data: Any) -> np.ndarray:
    if getattr(data, "layout", torch.strided) != torch.strided or hasattr(data, "nnz"):
        raise TypeError(
            "a sparse array's absent entries could be zero or unknown; give a dense array, or the "
            "known entries as fasttucker.Observations"
        )
    array = to_numpy(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"data must be an array of real numbers, not of {array.dtype}")
    check_order(array.ndim)
    return array


class _Scaled:
    """A `solver` for the data divided by `scale`, without the rows that have no entry."""

    def __init__(
        self, known: np.ndarray | Observations, stopping: Stopping, rng: np.random.Generator
    ) -> None:
        self.solver: FullTensor | MaskedTensor
        self.shape = known.shape
        self.scale = 1.0
        self._seen: list[np.ndarray] = []
        if isinstance(known, np.ndarray):
            array = np.ascontiguousarray(known, np.float64)
            squares = float(np.vdot(array, array))
            if 1e-60 < squares < 1e60:
                self.solver = FullTensor(array, squares, stopping, rng)
                return
            known = _known_entries(array)
        if not len(known):
            raise ValueError("the data has no known value")
        self._seen = [np.zeros(size, bool) for size in known.shape]
        for seen, rows in zip(self._seen, known.indices.T, strict=True):
            seen[rows] = True
        self.shape = tuple(int(seen.sum()) for seen in self._seen)
        indices = np.require(known.indices, requirements=("C", "W"))  # For torch's sake.
        if self.shape != known.shape:
            pairs = zip(self._seen, indices.T, strict=True)
            indices = np.stack([seen.cumsum(dtype=np.int32)[rows] - 1 for seen, rows in pairs], 1)
        # Dividing by the largest first keeps the squares from overflowing. Zeros are fitted as
        # ones, and scaled back to zero.
        largest = float(max(known.values.max(), -known.values.min()))
        values = known.values / np.float64(largest) if largest else np.ones(len(known))
        size = math.sqrt(np.vdot(values, values) / len(values))
        self.scale = largest * size
        values /= size
        if len(values) == math.prod(self.shape):
            array = np.empty(self.shape)
            array[tuple(indices.T)] = values
            self.solver = FullTensor(array, array.size, stopping, rng)
        else:
            entries = Observations(indices, values.astype(np.float32), self.shape, True)
            self.solver = MaskedTensor(entries, stopping, rng)

    def expanded(self, factors: Factors) -> Factors:
        """With all their rows. One without an entry gets the mean of the others."""
        factors = list(factors)
        for mode, seen in enumerate(self._seen):
            rows = factors[mode]
            factors[mode] = np.tile(rows.mean(0), (len(seen), 1))
            factors[mode][seen] = rows
        return factors


def _known_entries(array: np.ndarray) -> Observations:
    count = np.count_nonzero(array == array)
    indices = np.empty((count + 1, array.ndim), np.int32)
    values = np.empty(count + 1)
    list_known(array.reshape(-1), np.array(array.shape, np.int64), indices, values)
    indices = indices[:count]
    values = values[:count]
    if np.isinf(values).any():
        place = tuple(indices[np.isinf(values).argmax()].tolist())
        raise ValueError(f"the value at {place} is infinite; NaN marks an unknown one")
    return Observations(indices, values, array.shape, assume_unique=True)


def _signs(factor: np.ndarray) -> np.ndarray:
    """Those that make each column's largest element positive."""
    return np.copysign(1, factor[np.abs(factor).argmax(0), np.arange(factor.shape[1])])


def _cp_in_order(factors: Factors, scale: float) -> Factors:
    """Largest component first, each with one norm in all modes, and its sign in the last."""
    norms = np.array([np.linalg.norm(factor, axis=0) for factor in factors])
    weights = norms.prod(0)
    signs = [_signs(factor) for factor in factors[:-1]]
    signs.append(np.prod(signs, 0))
    scales = signs * (scale * weights) ** (1 / len(factors)) / np.where(norms > 0, norms, 1)
    order = np.argsort(-weights, kind="stable")
    return [(factor * own)[:, order] for factor, own in zip(factors, scales, strict=True)]


def _tucker_in_order(
    core: np.ndarray, factors: Factors, ranks: Sequence[int]
) -> tuple[np.ndarray, Factors]:
    """The higher-order SVD, with more columns where a mode had too few rows with entries."""
    bases = []
    for mode, (factor, rank) in enumerate(zip(factors, ranks, strict=True)):
        bases.append(orthonormal(np.hstack([factor, np.eye(len(factor), rank - factor.shape[1])])))
        core = mode_product(core, bases[mode].T @ factor, mode)
    for mode, rank in enumerate(ranks):
        rotation = leading_vectors(unfold(core, mode), rank)
        rotation *= _signs(bases[mode] @ rotation)
        bases[mode] = bases[mode] @ rotation
        core = mode_product(core, rotation.T, mode)
    return core, bases
