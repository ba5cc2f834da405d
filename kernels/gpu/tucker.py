"""Launchers for the Tucker op, and the choice among its designs."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from fasttucker.kernels.gpu import passes
from fasttucker.kernels.gpu.designs import dense, grouped, scalar, unrolled
from fasttucker.kernels.gpu.entries import Head, Job
from fasttucker.kernels.gpu.tiles import NARROWEST_TILE, matmul_precision
from fasttucker.kernels.spec import Score

# The unrolled design is for batches whose programs all run at once, in short loops.
ONE_WAVE = 4096
LARGEST_UNROLLED_CORE = 1024
# What ranks (5, 5, 5) take, which leaves no register to spare.
MOST_SCALAR_BYTES = 4 * 190
# On an H100 grouping won from 30 entries a group, and lost at 3.
SMALLEST_GROUP = 10
LONGEST_FREE_ROW = 256  # Bytes.
MOST_SLICE_CELLS = 2**24
# An op's sort takes as long as so many of the dense design's multiply-adds, which are padded.
SORT_COST = 2**28
SMALLEST_PADDED_CORE = 2048


@lru_cache(maxsize=1024)
def design_for(
    sizes: tuple[int, ...],
    ranks: tuple[int, ...],
    count: int,
    precision: str,
    may_group: bool,
    comes_sorted: bool,
) -> passes.Design:
    core = prod(ranks)
    value_bytes = 8 if precision == "ieee" else 4
    if count <= ONE_WAVE and max(ranks) <= NARROWEST_TILE and core <= LARGEST_UNROLLED_CORE:
        return unrolled.design(ranks, precision)
    if scalar.values_held(ranks) * value_bytes <= MOST_SCALAR_BYTES and max(ranks) <= 16:
        return scalar.design(ranks)
    narrow = [mode for mode, rank in enumerate(ranks) if rank * value_bytes <= LONGEST_FREE_ROW]
    pairs = itertools.combinations(narrow, 2)
    free = max(pairs, key=lambda pair: sizes[pair[0]] * sizes[pair[1]], default=None)
    if free and may_group:
        groups = prod(size for mode, size in enumerate(sizes) if mode not in free)
        fits = groups * ranks[free[0]] * ranks[free[1]] <= MOST_SLICE_CELLS
        is_worth_a_sort = comes_sorted or count * max(core, SMALLEST_PADDED_CORE) >= SORT_COST
        if len(ranks) == 2 or (fits and is_worth_a_sort and 0 < groups * SMALLEST_GROUP <= count):
            return grouped.design(ranks, free, precision)
    return dense.design(ranks, precision)


def _design(
    factors: Sequence[Tensor], core: Tensor, count: int | None, comes_sorted: bool = False
) -> tuple[passes.Design, tuple[int, ...]]:
    """And the modes' sizes. A count of None means a row for each entry."""
    sizes = tuple([factor.shape[0] for factor in factors])
    # Several blocks add to a slice's gradient, in no fixed order.
    may_group = not torch.are_deterministic_algorithms_enabled()
    precision = matmul_precision(core.dtype)
    count = sizes[0] if count is None else count
    return design_for(sizes, tuple(core.shape), count, precision, may_group, comes_sorted), sizes


def training_design(score: Score, batch_size: int) -> passes.Design:
    return _design(score.factors, score.shared[0], batch_size, comes_sorted=True)[0]


def forward(
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    bias: Tensor | None,
    sigmoid: bool = False,
    kept: passes.Scratch | None = None,
) -> Tensor:
    design, sizes = _design(factors, core, None if indices is None else indices.shape[0])
    return passes.forward(design, (*factors, core, bias), sizes, indices, sigmoid, kept)


def backward(
    grad: Tensor,
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    needs: Sequence[bool],
    squashed: Tensor | None = None,
    kept: passes.Scratch | None = None,
) -> list[Tensor | None]:
    """The gradients of (*factors, core, bias), or None for those not needed."""
    design, sizes = _design(factors, core, grad.shape[0])
    job = Job((*factors, core, None), sizes, Head(upstream=grad.contiguous(), squashed=squashed))
    shapes = [*(factor.shape for factor in factors), core.shape, (1,)]
    return passes.backward(design, job, shapes, needs, len(factors), indices, kept)
