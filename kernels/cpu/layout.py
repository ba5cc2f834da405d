"""Choosing how a score runs: the order of modes, the chunk size and the number of shares.

A share is a run of entries with its own gradient buffers, which one thread takes. All choices
follow from sizes alone, so the thread count cannot change a result.
"""

import functools
import math
from dataclasses import dataclass

import torch
from numba import types

from fasttucker.kernels.cpu import simd
from fasttucker.kernels.cpu.cp_score import cp_plan, cp_scratch_bytes
from fasttucker.kernels.cpu.jit import Plan
from fasttucker.kernels.cpu.tucker_score import tucker_plan, tucker_scratch_bytes

REALS = {torch.float32: types.float32, torch.float64: types.float64}
_WIDEST_ROW = 1024  # A longer last mode would take minutes to compile.
_MOST_SHARES = 16
_MOST_PRIVATE_SIZE = 2**23  # Elements over all shares' buffers, beyond which there are two shares.
_tucker_plan, _cp_plan = functools.cache(tucker_plan), functools.cache(cp_plan)


@dataclass(frozen=True)
class Layout:
    """Costs are rough processor cycles."""

    plan: Plan
    modes: tuple[int, ...]
    chunk: int
    scratch_bytes: int
    entry_cost: float
    least_share: int = 1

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
        shares = min(cost / max(least_cost, 4 * private_size), count / self.least_share)
        shares = min(shares, max(2, _MOST_PRIVATE_SIZE / max(private_size, 1)))
        return min(_MOST_SHARES, 1 << int(math.log2(max(shares, 1))))


def _tucker_entry_cost(rows: int, ranks: list[int], count: int, lanes: int) -> float:
    groups = rows * -math.expm1(-count / max(rows, 1))
    vectors = math.prod(ranks[1:-1]) * -(-ranks[-1] // lanes)
    return 15 + 3 * vectors + groups / count * (40 + 2 * math.prod(ranks) / lanes)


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
    # With unequal ranks each order is a compilation, so the batch size must not sway the choice.
    typical = count if len(set(ranks)) == 1 else 4096
    modes = min(orders, key=lambda modes: cost(modes, typical))
    plan = _tucker_plan(tuple(ranks[mode] for mode in modes), real)
    # A chunk should repeat each row often enough to amortise its slice, yet stay in the cache.
    amortised = shape[modes[0]] * max(16, 4 * plan.depth)
    chunk = min(count, max(1024, min(amortised, 16384)))
    least_share = amortised // 4 if amortised < 4 * count else 1
    scratch = tucker_scratch_bytes(plan, chunk)
    return Layout(plan, modes, chunk, scratch, cost(modes, count), max(1, least_share))


@functools.lru_cache(maxsize=256)
def cp_layout(order: int, rank: int, dtype: torch.dtype) -> Layout:
    plan, chunk = _cp_plan(order, rank, REALS[dtype]), 256
    cost = order * (3 + 3 * simd.registers_for(plan.real, rank))
    return Layout(plan, tuple(range(order)), chunk, cp_scratch_bytes(plan, chunk), cost)
