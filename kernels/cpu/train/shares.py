"""How a training step is cut into shares, from sizes alone.

A share is the entries in one range of rows of the owner mode. With no owner, which is −1, it is an
equal part of the batch. Each share has a private gradient for every table but the owner's, which
crosses between cores, and may repeat slices of the core that another has too.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from fasttucker.kernels.cpu.scores.layout import MOST_PRIVATE_SIZE, Layout, distinct

_RANGES = 64  # Without groups, finer ranges let a score read the owner's table in order.
# Processor cycles.
_UPDATE_COST = 0.5  # For each element.
_HANDOVER_COST = 1500  # For a thread to pass through a step's phases.
_SORT_COST = 2  # For each entry, as the sort often serves many epochs.
_DEAL_COST = 4  # For each entry, which a thread without a share would have taken care of.


def step_shares(layout: Layout, rows: Sequence[int], count: int, sparse: bool) -> tuple[int, int]:
    """How many shares there are, and the owner. `rows` is in the layout's order of modes."""
    sizes = [n * rank for n, rank in zip(rows, layout.ranks, strict=True)] + [0]
    touched = [4 * count * rank for rank in layout.ranks] + [0]
    moved = list(map(min, sizes, touched)) if sparse else sizes
    core = math.prod(layout.ranks) if layout.grouped else 0
    work = count * layout.entry_cost + layout.chunk_cost + _UPDATE_COST * (sum(moved) + core)

    def overhead(shares: int, owner: int) -> float:
        is_too_large = shares > 2 and shares * (sum(sizes) - sizes[owner]) > MOST_PRIVATE_SIZE
        if is_too_large or (owner >= 0 and shares > rows[owner]):
            return math.inf
        repeats = shares * distinct(rows[0], count / shares) - distinct(rows[0], count)
        cost: float = shares * (_HANDOVER_COST + sum(moved) - moved[owner] + core)
        cost += (shares - 1) * layout.chunk_cost + repeats * layout.group_cost * (owner > 0)
        return cost + count * _SORT_COST * (owner >= 0 and not layout.grouped)

    for shares, tolerated in ((16, 0.05), (8, 0.1), (4, 0.1), (2, 0.6)):
        owner = min([*range(len(rows)), -1], key=functools.partial(overhead, shares))
        if overhead(shares, owner) + count * _DEAL_COST * (shares == 2) < tolerated * work:
            return shares, owner
    return 1, -1


def ownership(
    layout: Layout, rows: Sequence[int], count: int, shares: int, owner: int
) -> tuple[np.ndarray, tuple[int, ...] | None]:
    """The rows at which the shares' ranges start and end, and any key for `sort_entries`."""
    groups = min(rows[0], count) if layout.grouped else 1
    if owner < 0:
        return np.zeros(0, np.int64), (groups, 0, 1, 0) if layout.grouped else None
    ranges = shares if layout.grouped else _RANGES
    scale = (ranges << 32) // rows[owner]
    cuts = [-(-(ranges // shares * share << 32) // scale) for share in range(1, shares)]
    return np.array([0, *cuts, rows[owner]], np.int64), (groups, owner, ranges, scale)
