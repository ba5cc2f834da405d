"""Tucker for a core that fits a thread's registers: a thread for each entry, and no tile.

A row is a tuple with a value for each column, and the loops over it are unrolled.
"""

import itertools
import operator
from dataclasses import dataclass
from functools import cache
from math import prod

import triton
import triton.language as tl

from fasttucker.kernels.gpu import entries as io
from fasttucker.kernels.gpu.designs.bundles import bundle_of
from fasttucker.kernels.gpu.passes import Batch, Design
from fasttucker.kernels.gpu.sinks import add, add_to_rows
from fasttucker.kernels.gpu.tiles import MULTIPROCESSORS, tile_count, tile_for, zeros_for

FORWARD_BLOCK = 256
BACKWARD_BLOCK = 32  # One warp.
# So many fill the GPU, at the 255 registers that a thread needs for the core's gradient.
MOST_PROGRAMS = 8 * MULTIPROCESSORS


@triton.jit
def _times(
    matrix: tl.tuple, vector: tl.tuple, OUTPUT_STRIDE: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    result: tl.tuple = ()
    for output in tl.static_range(len(matrix) // len(vector)):
        term = matrix[output * OUTPUT_STRIDE] * vector[0]
        for at in tl.static_range(1, len(vector)):
            term += matrix[output * OUTPUT_STRIDE + at * STRIDE] * vector[at]
        result += (term,)
    return result


@triton.jit
def _outer(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for at in tl.static_range(len(left) * len(right)):
        result += (left[at // len(right)] * right[at % len(right)],)
    return result


@triton.jit
def _core(job: io.Job, like: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for cell in tl.static_range(len(PLAN.offsets)):
        values += (tl.load(job.parameters[-2] + PLAN.offsets[cell]).to(like.dtype),)
    return values


@triton.jit
def _contract(job: io.Job, rows: tl.tuple, PLAN: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """The entries' rows, and for each i the core contracted with the rows from the ith on."""
    vectors: tl.tuple = ()
    for step in tl.static_range(len(rows)):
        table = job.parameters[PLAN.modes[step]]
        vector: tl.tuple = ()
        for column in tl.static_range(PLAN.ranks[step]):
            vector += (io.load_rows(table, rows[PLAN.modes[step]], column, PLAN.ranks[step]),)
        vectors += (vector,)
    partials: tl.tuple = (_core(job, vectors[0][0], PLAN),)
    for step in tl.static_range(len(rows) - 1, -1, -1):
        partials = (_times(partials[0], vectors[step], PLAN.ranks[step], 1),) + partials  # noqa: RUF005
    return vectors, partials


@triton.jit
def _add_row(
    job: io.Job,
    entries: tl.tensor,
    rows: tl.tuple,
    live: tl.tensor,
    before: tl.tuple,
    after: tl.tuple,
    STEP: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    MODE: tl.constexpr = PLAN.modes[STEP]
    TILE: tl.constexpr = PLAN.tiles[STEP]
    values = _times(after, before, 1, PLAN.ranks[STEP])
    # As a tile, a row's columns go out from neighbouring threads in one request.
    for _ in tl.static_range(TILE - len(values)):
        values += (tl.zeros_like(values[0]),)
    for _ in tl.static_range(TILE):
        if len(values) > 1:
            joined: tl.tuple = ()
            for at in tl.static_range(len(values) // 2):
                joined += (tl.join(values[at], values[at + len(values) // 2]),)
            values = joined
    add_to_rows(
        job.gradients[MODE], entries[:, None], rows[MODE][:, None], live[:, None],
        tl.arange(0, TILE)[None, :], tl.reshape(values[0], (live.shape[0], TILE)), PLAN.ranks[STEP],
    )  # fmt: skip


@triton.jit(do_not_specialize=io.BATCH_ARGUMENTS)
def _scalar_forward_kernel(
    job: io.Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    entries = io.block_entries(tl.program_id(0), BLOCK)
    rows, live = io.locate(job, indices, entry_stride, mode_stride, count, entries)
    _, partials = _contract(job, rows, PLAN)
    io.store_output(job, io.with_bias(job, partials[0][0]), entries, live, count)


@triton.jit(do_not_specialize=io.BATCH_ARGUMENTS)
def _scalar_backward_kernel(
    job: io.Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    bias_total = zeros_for(job.parameters[0], (BLOCK,))
    totals = (bias_total,) * len(PLAN.offsets)
    for block in range(program, tl.cdiv(count, BLOCK), tl.num_programs(0)):
        entries = io.block_entries(block, BLOCK)
        rows, live = io.locate(job, indices, entry_stride, mode_stride, count, entries)
        vectors, partials = _contract(job, rows, PLAN)
        slopes = io.slopes_at(job, io.with_bias(job, partials[0][0]), entries, rows, live, count)
        bias_total += slopes

        # A row's gradient is the rows before it, times the core contracted with those after it.
        before = (slopes,)
        for step in tl.static_range(len(rows) - 1):
            _add_row(job, entries, rows, live, before, partials[step + 1], step, PLAN)
            before = _outer(before, vectors[step])
        updated: tl.tuple = ()
        for cell in tl.static_range(len(totals)):
            last = vectors[-1][cell % PLAN.ranks[-1]]
            updated += (tl.fma(before[cell // PLAN.ranks[-1]], last, totals[cell]),)
        totals = updated
        # Loading the core again costs less than the registers that would keep it.
        _add_row(job, entries, rows, live, before, _core(job, slopes, PLAN), len(rows) - 1, PLAN)

    # Only now do the threads share their sums for the core.
    cells = tl.arange(0, PLAN.core_tile)
    summed = zeros_for(job.parameters[0], (PLAN.core_tile,))
    for cell in tl.static_range(len(totals)):
        summed = tl.where(cells == PLAN.offsets[cell], tl.sum(totals[cell]), summed)
    add(job.gradients[-2], program, cells, summed, cells < len(totals))
    io.add_bias_gradient(job, program, bias_total)


@dataclass(frozen=True, eq=False)
class Scalar(Design):
    """`modes` are by rising rank, which keeps partial sums few. `offsets` is the core so turned."""

    modes: tuple[int, ...]
    ranks: tuple[int, ...]
    tiles: tuple[int, ...]
    offsets: tuple[int, ...]
    core_tile: int

    def writers(self, count: int) -> int:
        return min(tile_count(count, BACKWARD_BLOCK), MOST_PROGRAMS)

    def run(self, batch: Batch) -> None:
        if not batch.job.gradients:
            grid = (tile_count(batch.count, FORWARD_BLOCK),)
            batch.launch(_scalar_forward_kernel, grid, (), (FORWARD_BLOCK, self))
        else:
            grid = (self.writers(batch.count),)
            batch.launch(_scalar_backward_kernel, grid, (), (BACKWARD_BLOCK, self), num_warps=1)


def values_held(ranks: tuple[int, ...]) -> int:
    """About how many a thread of the backward pass has at once."""
    return prod(ranks) + 2 * prod(ranks) // max(ranks) + sum(ranks)


@cache
def design(ranks: tuple[int, ...]) -> Scalar:
    modes = tuple(sorted(range(len(ranks)), key=ranks.__getitem__))
    turned = tuple(ranks[mode] for mode in modes)
    strides = [bundle_of([mode], ranks).core_strides[0] for mode in modes]
    cells = itertools.product(*map(range, turned))
    return Scalar(
        modes,
        turned,
        tiles=tuple(tile_for(rank, smallest=1) for rank in turned),
        offsets=tuple(sum(map(operator.mul, cell, strides)) for cell in cells),
        core_tile=tile_for(prod(ranks)),
    )
