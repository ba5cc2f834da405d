"""Choosing how a score runs: the order of modes, the chunk size and the number of shares.

A share is a run of entries with its own gradient buffers, which one thread takes. All choices
follow from sizes alone, so the thread count cannot change a result.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numba import types

from fasttucker.kernels.cpu.runtime import memory, simd
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.scores.cp_score import CHUNK, SCRATCH_BYTES, cp_plan
from fasttucker.kernels.cpu.scores.entries import SCORE
from fasttucker.kernels.cpu.scores.tucker_score import tucker_setup

REALS = {torch.float32: types.float32, torch.float64: types.float64}
_WIDEST_ROW = 1024  # A longer one belongs to mode 0, whose rows meet the core only once.
_MOST_SHARES = 16
_UPDATE_COST = 0.5  # For each element.
_HANDOVER_COST = 1500  # For a thread to pass through a step's phases.
_MOST_PRIVATE_SIZE = 2**23  # Elements over all shares' buffers, beyond which there are two shares.


@dataclass(frozen=True)
class Layout:
    """`plan` and `sizes` are those of a score function. Costs are rough processor cycles."""

    plan: Plan
    sizes: np.ndarray
    modes: tuple[int, ...]
    chunk: int
    scratch_bytes: int
    entry_cost: float
    least_share: int = 1
    group_cost: float = 0
    share_cost: float = 0  # What each share of a step costs the score function, however short.

    @property
    def grouped(self) -> bool:
        """Whether the score function needs its entries sorted by their row of mode 0."""
        return self.group_cost > 0

    @functools.cached_property
    def handle(self) -> tuple[int, int, memory.Address]:
        """What a kernel needs to call the score function."""
        return SCORE.address(self.plan), int(self.grouped), memory.address(self.sizes)

    @property
    def ranks(self) -> list[int]:
        return list(map(int, self.sizes[: len(self.modes)]))

    @functools.cached_property
    def is_natural(self) -> bool:
        return self.modes == tuple(sorted(self.modes))

    @functools.cached_property
    def places(self) -> tuple[int, ...]:
        """Where each of the caller's modes stands in `modes`."""
        return tuple(self.modes.index(mode) for mode in range(len(self.modes)))

    def shares(self, count: int, least_cost: float, private_size: int = 0) -> int:
        """As many shares as keep each above `least_cost`, and well above its buffers' upkeep."""
        cost = count * self.entry_cost
        if cost < 2 * least_cost:
            return 1
        shares = min(cost / max(least_cost, 4 * private_size), count / self.least_share)
        shares = min(shares, max(2, _MOST_PRIVATE_SIZE / max(private_size, 1)))
        return min(_MOST_SHARES, 1 << int(math.log2(max(shares, 1))))

    def step_shares(self, shape: tuple[int, ...], count: int, sparse: bool) -> tuple[int, int]:
        """How many shares a training step has, and the place of the mode whose rows they own.

        A single share owns none, which is −1. Each of several repeats slices that another has too,
        and has a private gradient for every table but the owner's, which crosses between cores.
        """
        rows, ranks = [shape[mode] for mode in self.modes], self.ranks
        sizes = [n * rank for n, rank in zip(rows, ranks, strict=True)]
        moved = (
            [min(size, 4 * count * r) for size, r in zip(sizes, ranks, strict=True)]
            if sparse
            else sizes
        )
        core = math.prod(ranks) if self.grouped else 0
        work = count * self.entry_cost + _UPDATE_COST * (sum(moved) + core)

        def overhead(shares: int, owner: int) -> float:
            if shares > rows[owner] or (
                shares > 2 and shares * (sum(sizes) - sizes[owner]) > _MOST_PRIVATE_SIZE
            ):
                return math.inf
            repeats = shares * _distinct(rows[0], count / shares) - _distinct(rows[0], count)
            private = sum(moved) - moved[owner] + core
            return shares * (_HANDOVER_COST + self.share_cost + private) + (
                repeats * self.group_cost if owner else 0
            )

        for shares, tolerated in ((16, 0.05), (8, 0.1), (4, 0.1), (2, 0.6)):
            owner = min(range(len(rows)), key=functools.partial(overhead, shares))
            if overhead(shares, owner) < tolerated * work:
                return shares, owner
        return 1, -1


def _distinct(rows: int, draws: float) -> float:
    return rows * -math.expm1(-draws / max(rows, 1))


def _group_cost(ranks: Sequence[int], lanes: int) -> float:
    return 40 + 2 * math.prod(ranks) / lanes


def _tucker_entry_cost(rows: int, ranks: list[int], count: int, lanes: int) -> float:
    vectors = math.prod(ranks[1:-1]) * -(-ranks[-1] // lanes)
    return 15 + 3 * vectors + _distinct(rows, count) / count * _group_cost(ranks, lanes)


@functools.lru_cache(maxsize=256)
def tucker_layout(
    shape: tuple[int, ...], ranks: tuple[int, ...], count: int, dtype: torch.dtype
) -> Layout:
    real, natural = REALS[dtype], tuple(range(len(shape)))
    lanes = simd.lanes_of(real)

    def cost(modes: tuple[int, ...], count: int) -> float:
        ordered = [ranks[mode] for mode in modes]
        if max(ordered[1:]) > _WIDEST_ROW:
            return math.inf
        # Another order costs a copy of the core.
        penalty = 0 if modes == natural else (30_000 + 4 * math.prod(ranks)) / count
        return _tucker_entry_cost(shape[modes[0]], ordered, min(count, 16384), lanes) + penalty

    orders = [natural] + [
        (first, *sorted((mode for mode in natural if mode != first), key=ranks.__getitem__))
        for first in natural
    ]
    # Checkpoints name the order of modes, so a change to this choice would refuse them.
    typical = count if len(set(ranks)) == 1 else 4096
    modes = min(orders, key=lambda modes: cost(modes, typical))
    arranged = tuple(ranks[mode] for mode in modes)
    # A chunk should repeat each row often enough to amortise its slice, yet stay in the cache.
    amortised = shape[modes[0]] * max(16, 4 * arranged[0])
    least_share = amortised // 4 if amortised < 4 * count else 1
    chunk = min(count, max(1024, min(amortised, 16384)))
    plan, sizes, chunk, scratch = tucker_setup(arranged, chunk, real)
    return Layout(
        plan,
        np.array(sizes, np.int64),
        modes,
        chunk,
        scratch,
        cost(modes, count),
        max(1, least_share),
        _group_cost(ranks, lanes),
    )


@functools.lru_cache(maxsize=256)
def cp_layout(order: int, rank: int, dtype: torch.dtype) -> Layout:
    plan, sizes = cp_plan(order, rank, REALS[dtype]), np.full(order, rank, np.int64)
    cost = order * (3 + 3 * simd.registers_for(plan.real, rank))
    return Layout(plan, sizes, tuple(range(order)), CHUNK, SCRATCH_BYTES, cost)
