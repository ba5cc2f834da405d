"""The CP score. A block's rows are read for the score, and again for the gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu import entries as io
from fasttucker.kernels.gpu import passes
from fasttucker.kernels.gpu.sinks import add_to_rows
from fasttucker.kernels.gpu.tiles import tile_count, tile_for, zeros_for
from fasttucker.kernels.spec import Score

BLOCK = tl.constexpr(32)
WIDEST_TILE = 32


@triton.jit
def table_rows(
    job: io.Job,
    rows: tl.tuple,
    columns: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    NONNEGATIVE: tl.constexpr,
) -> tl.tuple:
    """Some columns of the entries' rows, from a table for each mode, from parameter `FIRST` on."""
    values: tl.tuple = ()
    for mode in tl.static_range(len(rows)):
        value = io.load_rows(job.parameters[FIRST + mode], rows[mode], columns, WIDTH)
        values += (tl.abs(value) if NONNEGATIVE else value,)
    return values


@triton.jit
def times_rows(result: tl.tensor, values: tl.tuple, SKIPPED: tl.constexpr = -1) -> tl.tensor:
    for mode in tl.static_range(len(values)):
        if mode != SKIPPED:
            result *= values[mode]
    return result


@triton.jit(do_not_specialize=io.BATCH_ARGUMENTS)
def _cp_kernel(
    job: io.Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    ORDER: tl.constexpr = len(job.sizes)
    BIASED: tl.constexpr = len(job.parameters) > ORDER
    entries = io.block_entries(tl.program_id(0), BLOCK)[:, None]
    rows, live = io.locate(job, indices, entry_stride, mode_stride, count, entries)
    lanes = tl.arange(0, PLAN.tile)[None, :]

    terms = zeros_for(job.parameters[0], (BLOCK, PLAN.tile))
    for start in range(0, PLAN.rank, PLAN.tile):
        values = table_rows(job, rows, start + lanes, 0, PLAN.rank, PLAN.nonnegative)
        terms += times_rows(values[0], values, 0)
    scores = tl.sum(terms, 1)[:, None]
    if BIASED:
        biases = table_rows(job, rows, 0, ORDER, 1, PLAN.nonnegative)
        for mode in tl.static_range(ORDER):
            scores += biases[mode]

    if job.head.output is not None:
        io.store_output(job, scores, entries, live, count)
    else:
        slopes = io.slopes_at(job, scores, entries, rows, live, count)
        for start in range(0, PLAN.rank, PLAN.tile):
            columns = start + lanes
            values = table_rows(job, rows, columns, 0, PLAN.rank, PLAN.nonnegative)
            for mode in tl.static_range(ORDER):
                shares = times_rows(slopes, values, mode)
                sink = job.gradients[mode]
                add_to_rows(sink, entries, rows[mode], live, columns, shares, PLAN.rank)
        for mode in tl.static_range(ORDER * BIASED):
            add_to_rows(job.gradients[ORDER + mode], entries, rows[mode], live, 0, slopes, 1)


@dataclass(frozen=True, eq=False)
class CP(passes.Design):
    copies = 8  # The best of those timed on an H100.

    rank: int
    tile: int
    nonnegative: bool

    def run(self, batch: passes.Batch) -> None:
        batch.launch(_cp_kernel, (tile_count(batch.count, BLOCK.value),), (), (self,), num_warps=2)


@cache
def _design(rank: int, nonnegative: bool = False) -> CP:
    return CP(rank, tile_for(rank, WIDEST_TILE, 1), nonnegative)


def training_design(score: Score, batch_size: int) -> passes.Design:
    return _design(score.factors[0].shape[1], score.nonnegative)


def forward(factors: Sequence[Tensor], indices: Tensor | None) -> Tensor:
    sizes, ranks = zip(*[factor.shape for factor in factors], strict=True)
    return passes.forward(_design(ranks[0]), tuple(factors), sizes, indices)


def backward(
    grad: Tensor, factors: Sequence[Tensor], indices: Tensor | None, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradient of each factor, or None for those not needed."""
    shapes = [factor.shape for factor in factors]
    sizes, ranks = zip(*shapes, strict=True)
    job = io.Job(tuple(factors), sizes, io.Head(upstream=grad.contiguous()))
    return passes.backward(_design(ranks[0]), job, shapes, needs, len(factors), indices)
