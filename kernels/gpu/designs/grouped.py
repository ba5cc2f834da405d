"""Tucker where rows repeat: entries with the same rows in all modes but two share a slice.

A slice is the core contracted with those rows, a P × Q matrix, so an entry costs PQ and not PQR.
A block loops over the groups that it holds. Any order of entries is right, and sorted is fastest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu import entries as io
from fasttucker.kernels.gpu.designs.bundles import (
    Bundle,
    bundle_of,
    core_offsets,
    gather,
    member_columns,
)
from fasttucker.kernels.gpu.launch import launch
from fasttucker.kernels.gpu.passes import Batch, Design
from fasttucker.kernels.gpu.sinks import NO_SINK, Sink, add, add_to_rows
from fasttucker.kernels.gpu.tiles import load_widened, product, tile_count, tile_for, zeros_for

NO_GROUP = tl.constexpr(1 << 30)
SLICES_TILE = tl.constexpr(32)  # Groups, and cells of their slices.
# Up to so many entries leave most of the GPU idle, so blocks are halved and get more warps.
SMALL_BATCH = 8192
BLOCK = 32


@triton.jit
def _next_group(groups: tl.tensor, current: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(groups > current, groups, NO_GROUP))


@triton.jit(do_not_specialize=io.BATCH_ARGUMENTS)
def _grouped_kernel(
    job: io.Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    order: tl.tensor,
    slices: tl.tensor,
    slice_gradients: Sink,
    BLOCK: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    A: tl.constexpr = PLAN.free.modes[0]
    B: tl.constexpr = PLAN.free.modes[1]
    P: tl.constexpr = PLAN.free.ranks[0]
    Q: tl.constexpr = PLAN.free.ranks[1]
    program = tl.program_id(0)
    entries = io.block_entries(program, BLOCK)[:, None]
    if order is not None:
        entries = tl.load(order + entries, mask=entries < count, other=count)
    rows, live = io.locate(job, indices, entry_stride, mode_stride, count, entries)
    groups = tl.zeros((BLOCK, 1), tl.int32)
    for member in tl.static_range(len(PLAN.grouped.modes)):
        groups *= job.sizes[PLAN.grouped.modes[member]]
        groups += rows[PLAN.grouped.modes[member]].to(tl.int32)
    groups = tl.where(live, groups, NO_GROUP)

    p = tl.arange(0, PLAN.tiles[0])
    q = tl.arange(0, PLAN.tiles[1])[None, :]
    a = io.load_rows(job.parameters[A], rows[A], p[None, :], P)
    b = io.load_rows(job.parameters[B], rows[B], q, Q)
    cells = p[:, None] * Q + q
    inside = (p[:, None] < P) & (q < Q)

    # Row a times the entry's slice is the score's derivative by row b.
    by_b = zeros_for(slices, b.shape)
    current = tl.min(groups)
    while current < NO_GROUP:
        matrix = load_widened(slices + current * (P * Q) + cells, inside)
        by_b = tl.where(groups == current, product(a, matrix, PLAN.precision), by_b)
        current = _next_group(groups, current)
    scores = io.with_bias(job, tl.sum(by_b * b, 1)[:, None])

    if job.head.output is not None:
        io.store_output(job, scores, entries, live, count)
    else:
        slopes = io.slopes_at(job, scores, entries, rows, live, count)
        io.add_bias_gradient(job, program, slopes)
        add_to_rows(job.gradients[B], entries, rows[B], live, q, by_b * slopes, Q)
        b *= slopes
        by_a = zeros_for(slices, a.shape)
        current = tl.min(groups)
        while current < NO_GROUP:
            start = current * (P * Q)
            matrix = load_widened(slices + start + cells, inside)
            # Both operands are masked, or a NaN would reach the other groups of its block.
            mine = groups == current
            own_b = tl.where(mine, b, 0.0)
            by_a = tl.where(mine, product(own_b, tl.trans(matrix), PLAN.precision), by_a)
            total = product(tl.trans(tl.where(mine, a, 0.0)), own_b, PLAN.precision)
            add(slice_gradients, program, start + cells, total, inside)
            current = _next_group(groups, current)
        add_to_rows(job.gradients[A], entries, rows[A], live, p[None, :], by_a, P)


@triton.jit(do_not_specialize=["count"])
def _slices_kernel(
    job: io.Job, slices: tl.tensor, count: tl.tensor, BACKWARD: tl.constexpr, PLAN: tl.constexpr
) -> None:
    """Fill `slices`, or pass the gradient in it on to the grouped rows and the core, and clear it.

    The grid is (tiles of the groups, tiles of a slice).
    """
    GROUPED: tl.constexpr = PLAN.grouped
    program = tl.program_id(0)
    groups = program * SLICES_TILE + tl.arange(0, SLICES_TILE)[:, None]
    live = groups < count
    rows: tl.tuple = ()
    rest = groups
    for mode in tl.static_range(len(job.sizes) - 1, -1, -1):
        rows = (rest % job.sizes[mode],) + rows  # noqa: RUF005
        if mode != PLAN.free.modes[0] and mode != PLAN.free.modes[1]:
            rest //= job.sizes[mode]
    lines = tl.program_id(1) * SLICES_TILE + tl.arange(0, SLICES_TILE)
    cells = slices + groups * PLAN.free.size + lines[None, :]
    inside = live & (lines[None, :] < PLAN.free.size)

    total = zeros_for(slices, cells.shape)
    if BACKWARD:
        gradient = load_widened(cells, inside)
        # The rows of a group that is not in the batch have no part in it, even if they are NaN.
        live &= tl.max((gradient != 0).to(tl.int32), 1)[:, None] > 0
    for start in range(0, GROUPED.size, PLAN.tiles[2]):
        positions = start + tl.arange(0, PLAN.tiles[2])[None, :]
        own = gather(job, rows, positions, GROUPED, live=live)
        offsets = core_offsets(lines[:, None], PLAN.free) + core_offsets(positions, GROUPED)
        in_core = (lines[:, None] < PLAN.free.size) & (positions < GROUPED.size)
        core = load_widened(job.parameters[-2] + offsets, in_core)
        if BACKWARD:
            by_core = product(tl.trans(gradient), own, PLAN.precision)
            add(job.gradients[-2], program, offsets, by_core, in_core)
            by_own = product(gradient, core, PLAN.precision)
            for member in tl.static_range(len(GROUPED.modes)):
                offsets = rows[GROUPED.modes[member]] * GROUPED.ranks[member]
                offsets += member_columns(positions, GROUPED, member)
                shares = by_own * gather(job, rows, positions, GROUPED, member)
                mask = live & (positions < GROUPED.size)
                add(job.gradients[GROUPED.modes[member]], tl.program_id(1), offsets, shares, mask)
        else:
            total = product(own, tl.trans(core), PLAN.precision, total)
    # The thread that clears a cell need not be the one that loaded it.
    tl.debug_barrier()
    tl.store(cells, total, mask=inside)


@dataclass(frozen=True, eq=False)
class Grouped(Design):
    """`tiles` are those of the two `free` modes, and of the `grouped` ones together."""

    free: Bundle
    grouped: Bundle
    tiles: tuple[int, int, int]
    precision: str

    def writers(self, count: int) -> int:
        return tile_count(count, BLOCK)

    def sort_keys(self, indices: Tensor, sizes: Sequence[int]) -> Tensor | None:
        """Each entry's group, in as few bytes as hold it: the sort takes a pass for each."""
        if not self.grouped.modes:
            return None
        groups = self._groups(sizes)
        dtype = torch.uint8 if groups < 2**8 else torch.int16 if groups < 2**15 else torch.int32
        first, *others = self.grouped.modes
        keys = indices[:, first].to(dtype)
        for mode in others:
            keys = indices[:, mode].to(dtype).add(keys, alpha=sizes[mode])
        return keys

    def run(self, batch: Batch) -> None:
        job = batch.job
        if not self.grouped.modes:  # With two modes, the core is the one slice.
            self._run_entries(
                batch, None, job.parameters[-2], job.gradients[-2] if job.gradients else NO_SINK
            )
            return
        groups = self._groups(job.sizes)
        slices = batch.buffer("slices", groups * self.free.size)
        grid = tile_count(groups, SLICES_TILE.value), tile_count(self.free.size, SLICES_TILE.value)
        # A step's batch comes sorted. An op's backward pass reuses what its forward pass made.
        if job.is_step or "order" not in batch.scratch:
            launch(_slices_kernel, grid, slices, (job, slices, groups), (False, self))
            keys: Tensor | None = None
            if not job.is_step and batch.indices is not None:
                keys = self.sort_keys(batch.indices, job.sizes)
            batch.scratch["order"] = None if keys is None else keys.argsort()
        if not job.gradients:
            self._run_entries(batch, batch.scratch["order"], slices, NO_SINK)
            return
        gradient = batch.buffer("slice gradients", len(slices), zeroed=True)
        self._run_entries(batch, batch.scratch["order"], slices, Sink(gradient, 1, 0))
        launch(_slices_kernel, grid, slices, (job, gradient, groups), (True, self))

    def _groups(self, sizes: Sequence[int]) -> int:
        return prod(sizes[mode] for mode in self.grouped.modes)

    def _run_entries(
        self, batch: Batch, order: Tensor | None, slices: Tensor, gradient: Sink
    ) -> None:
        is_small = batch.count <= SMALL_BATCH
        block = BLOCK // 2 if is_small else BLOCK
        row_bytes = max(self.tiles[:2]) * max(4, slices.itemsize)
        warps = 4 if is_small else row_bytes // 64
        if gradient and min(self.tiles[:2]) == 64:  # Four warps would spill registers.
            warps = 8
        grid = (tile_count(batch.count, block),)
        arguments = order, slices, gradient
        batch.launch(_grouped_kernel, grid, arguments, (block, self), num_warps=warps)


@cache
def design(ranks: tuple[int, ...], free: tuple[int, int], precision: str) -> Grouped:
    grouped = bundle_of(set(range(len(ranks))) - set(free), ranks)
    tiles = tile_for(ranks[free[0]]), tile_for(ranks[free[1]]), tile_for(grouped.size, 32)
    return Grouped(bundle_of(free, ranks), grouped, tiles, precision)
