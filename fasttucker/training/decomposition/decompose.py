"""`decompose`: from an array or entries to a solver, and from its factors to a model."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from fasttucker.checks import check_choice, check_order, check_whole
from fasttucker.data.observations import Observations, to_numpy
from fasttucker.models import CP, Tucker
from fasttucker.models.base import Rank, ranks_for
from fasttucker.training.decomposition.factors import (
    Factors,
    leading_vectors,
    mode_product,
    orthonormal,
    unfold,
)
from fasttucker.training.decomposition.iteration import Stopping
from fasttucker.training.decomposition.problem import solve_cp, solve_tucker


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
        if method == "cp":
            factors = _cp_in_order(*solve_cp(known, ranks[0], nonnegative, stopping, rng))
            state = {}
        else:
            scale, core, factors = solve_tucker(known, model.ranks, stopping, rng)
            core, factors = _tucker_in_order(core, factors, model.ranks)
            state = {"core": core * scale}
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


def _signs(factor: np.ndarray) -> np.ndarray:
    """Those that make each column's largest element positive."""
    return np.copysign(1, factor[np.abs(factor).argmax(0), np.arange(factor.shape[1])])


def _cp_in_order(scale: float, factors: Factors) -> Factors:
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
