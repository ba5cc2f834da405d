"""Tucker for a small batch at low ranks, where only latency counts.

Each gradient has programs of its own, and each works out its block's slopes by itself. So a whole
backward pass or training step is one short launch.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from fasttucker.kernels.gpu import entries as io
from fasttucker.kernels.gpu.designs.bundles import Bundle, bundle_of, core_offsets, gather
from fasttucker.kernels.gpu.passes import Batch, Design
from fasttucker.kernels.gpu.sinks import add, add_to_rows
from fasttucker.kernels.gpu.tiles import (
    NARROWEST_TILE,
    product,
    tile_count,
    tile_for,
    zeros_for,
)

BLOCK = tl.constexpr(64)
TILE = tl.constexpr(NARROWEST_TILE)  # It covers a whole row.
TALLEST_CORE_TILE = 32


@triton.jit
def _derivative(job: io.Job, rows: tl.tuple, MODE: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """Of each entry's score by its row in one mode, as plain multiply-adds."""
    INNER: tl.constexpr = PLAN.inners[MODE]
    OUTER: tl.constexpr = PLAN.outers[MODE]
    inner: tl.tuple = ()
    for column in tl.static_range(INNER.size):
        inner += (gather(job, rows, column, INNER),)
    # Reading the last column again for the padding spares each load a mask.
    columns = tl.minimum(tl.arange(0, TILE)[None, :], PLAN.ranks[MODE] - 1)
    slab = job.parameters[-2] + core_offsets(columns, PLAN.owns[MODE])
    total = zeros_for(slab, (BLOCK, TILE))
    for position in range(OUTER.size):
        cells = slab + core_offsets(position, OUTER)
        term = inner[0] * tl.load(cells).to(total.dtype)
        for column in tl.static_range(1, INNER.size):
            term += inner[column] * tl.load(cells + column * INNER.core_strides[0]).to(total.dtype)
        total += term * gather(job, rows, position, OUTER)
    return total


@triton.jit(do_not_specialize=io.BATCH_ARGUMENTS)
def _unrolled_kernel(
    job: io.Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """The grid is (blocks of the batch, the factors and then the tiles of the core)."""
    LAST: tl.constexpr = len(PLAN.ranks) - 1
    block = tl.program_id(0)
    part = tl.program_id(1)
    entries = io.block_entries(block, BLOCK)[:, None]
    rows, live = io.locate(job, indices, entry_stride, mode_stride, count, entries)
    columns = tl.arange(0, TILE)[None, :]
    in_last = columns < PLAN.ranks[LAST]

    # The score is linear in each row, so it is a row times the derivative by that row.
    last = gather(job, rows, columns, PLAN.owns[LAST])
    by_last = _derivative(job, rows, LAST, PLAN)
    scores = io.with_bias(job, tl.sum(tl.where(in_last, last * by_last, 0.0), 1)[:, None])
    if job.head.output is not None:
        io.store_output(job, scores, entries, live, count)
    else:
        slopes = io.slopes_at(job, scores, entries, rows, live, count, part == LAST)
        for mode in tl.static_range(LAST + 1):
            if part == mode:
                shares = by_last if mode == LAST else _derivative(job, rows, mode, PLAN)
                sink = job.gradients[mode]
                shares *= slopes
                add_to_rows(sink, entries, rows[mode], live, columns, shares, PLAN.ranks[mode])
        if part == LAST:
            io.add_bias_gradient(job, block, slopes)
        if part > LAST:
            lines = (part - LAST - 1) * PLAN.height + tl.arange(0, PLAN.height)[:, None]
            others = gather(job, rows, tl.trans(lines), PLAN.leading)
            total = product(tl.trans(others), last * slopes, PLAN.precision)
            mask = (lines < PLAN.leading.size) & in_last
            add(job.gradients[-2], block, lines * PLAN.ranks[LAST] + columns, total, mask)


@dataclass(frozen=True, eq=False)
class Unrolled(Design):
    """For each mode's derivative, the `inner` mode is unrolled and the `outer` ones are looped.

    `leading` is all modes but the last, and `height` of its positions make a tile of the core.
    """

    ranks: tuple[int, ...]
    owns: tuple[Bundle, ...]
    inners: tuple[Bundle, ...]
    outers: tuple[Bundle, ...]
    leading: Bundle
    height: int
    precision: str

    def writers(self, count: int) -> int:
        return tile_count(count, BLOCK.value)

    def run(self, batch: Batch) -> None:
        parts = len(self.ranks) + tile_count(self.leading.size, self.height)
        grid = self.writers(batch.count), parts if batch.job.gradients else 1
        batch.launch(_unrolled_kernel, grid, (), (self,))


@cache
def design(ranks: tuple[int, ...], precision: str) -> Unrolled:
    modes = range(len(ranks))
    others = [sorted(set(modes) - {mode}, key=ranks.__getitem__) for mode in modes]
    leading = bundle_of(modes[:-1], ranks)
    return Unrolled(
        ranks,
        owns=tuple(bundle_of([mode], ranks) for mode in modes),
        inners=tuple(bundle_of(rest[-1:], ranks) for rest in others),
        outers=tuple(bundle_of(rest[:-1], ranks) for rest in others),
        leading=leading,
        height=tile_for(leading.size, TALLEST_CORE_TILE),
        precision=precision,
    )
