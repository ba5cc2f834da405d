"""Tucker on tensor cores, for any sizes: each entry meets the whole core.

A block's rows of the `inner` modes times the core give a wide tile, of `outer` positions by the
columns of one's `own` mode. Summed along either, that is the gradient of the other. The core is
packed once, already split into the two tf32 parts that together have float32's accuracy.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from fasttucker.kernels.gpu import entries as io
from fasttucker.kernels.gpu.designs.bundles import Bundle, bundle_of, core_offsets, gather
from fasttucker.kernels.gpu.launch import launch
from fasttucker.kernels.gpu.passes import Batch, Design
from fasttucker.kernels.gpu.sinks import add, add_to_rows
from fasttucker.kernels.gpu.tiles import (
    MULTIPROCESSORS,
    NARROWEST_TILE,
    SHORTEST_SUM,
    load_widened,
    product,
    tile_count,
    tile_for,
    zeros_for,
)

WIDEST_PRODUCT = 128
WIDEST_TILE = 32
FINISH_BLOCK = 256


@dataclass(frozen=True)
class Cut:
    """The core as three bundles, in tiles of `chunk` outer positions × `own_tile` × `inner_tile`.

    A band is the `chunks` tiles that share their own and inner columns.
    """

    outer: Bundle
    own: Bundle
    inner: Bundle
    chunk: int
    own_tile: int
    inner_tile: int
    chunks: int
    inner_tiles: int
    bands: int
    tile_size: int


@triton.jit
def _split(values: tl.tensor, PRECISION: tl.constexpr) -> tl.tuple:
    """The nearest tf32 numbers and what they leave over, if the product takes both."""
    if PRECISION == "tf32x3":
        high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        parts: tl.tuple = (high, values - high)
    else:
        parts = (values,)
    return parts


@triton.jit
def _split_product(left: tl.tuple, right: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "tf32x3":
        total = product(left[1], right[0], "tf32")
        total = product(left[0], right[1], "tf32", total)
        total = product(left[0], right[0], "tf32", total)
    else:
        total = product(left[0], right[0], PRECISION)
    return total


@triton.jit
def _band_columns(band: tl.tensor, CUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its own columns, and its inner positions."""
    own = band // CUT.inner_tiles * CUT.own_tile + tl.arange(0, CUT.own_tile)
    return own, band % CUT.inner_tiles * CUT.inner_tile + tl.arange(0, CUT.inner_tile)


@triton.jit
def _tile_in_core(tile: tl.tensor, CUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the mask of a tile, as (outer × own) lines of inner positions."""
    band = tile // CUT.chunks
    lines = tl.arange(0, CUT.chunk * CUT.own_tile)[:, None]
    outer = tile % CUT.chunks * CUT.chunk + lines // CUT.own_tile
    own = band // CUT.inner_tiles * CUT.own_tile + lines % CUT.own_tile
    inner = _band_columns(band, CUT)[1][None, :]
    offsets = core_offsets(outer, CUT.outer) + core_offsets(own, CUT.own)
    mask = (outer < CUT.outer.size) & (own < CUT.own.size) & (inner < CUT.inner.size)
    return offsets + core_offsets(inner, CUT.inner), mask


@triton.jit
def _pack(packed: tl.tensor, core: tl.tensor, CUT: tl.constexpr, PLAN: tl.constexpr) -> None:
    tile = tl.program_id(0)
    if tile < CUT.bands * CUT.chunks:
        offsets, mask = _tile_in_core(tile, CUT)
        parts = _split(load_widened(core + offsets, mask), PLAN.precision)
        cells = packed + tl.reshape(tl.arange(0, CUT.tile_size), mask.shape)
        for part in tl.static_range(len(parts)):
            tl.store(cells + (2 * tile + part) * CUT.tile_size, parts[part])


@triton.jit
def _pack_kernel(packed: tl.tensor, core: tl.tensor, PLAN: tl.constexpr) -> None:
    """For each cut, its tiles padded with zeros, each as its high and its low part."""
    for number in tl.static_range(len(PLAN.cuts)):
        _pack(packed + PLAN.starts[number], core, PLAN.cuts[number], PLAN)


@triton.jit(do_not_specialize=io.BATCH_ARGUMENTS)
def _dense_rows_kernel(
    job: io.Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    packed: tl.tensor,
    terms: tl.tensor,
    NUMBER: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Store `terms` of the scores or, without, add the gradients of one cut's `PLAN.trained`.

    A small batch spreads the chunks over the grid's second axis, and so has several terms.
    """
    CUT: tl.constexpr = PLAN.cuts[NUMBER]
    OWN: tl.constexpr = CUT.own.modes[0]
    OUTER: tl.constexpr = PLAN.trained[NUMBER][-1]
    entries = io.block_entries(tl.program_id(0), PLAN.block)[:, None]
    rows, live = io.locate(job, indices, entry_stride, mode_stride, count, entries)
    cells = packed + PLAN.starts[NUMBER] + tl.arange(0, CUT.inner_tile)[:, None]
    cells += tl.arange(0, CUT.chunk * CUT.own_tile)[None, :] * CUT.inner_tile
    scores = zeros_for(packed, (PLAN.block, 1))
    for band in range(CUT.bands):
        columns, positions = _band_columns(band, CUT)
        own = gather(job, rows, columns[None, :], CUT.own)
        inner = gather(job, rows, positions[None, :], CUT.inner)
        if terms is None:
            inner *= io.upstream_slopes(job, entries, live)
        left = _split(inner, PLAN.precision)
        by_own = zeros_for(packed, own.shape)
        for chunk in range(tl.program_id(1), CUT.chunks, tl.num_programs(1)):
            outer_columns = chunk * CUT.chunk + tl.arange(0, CUT.chunk)[None, :]
            outer = gather(job, rows, outer_columns, CUT.outer)
            right: tl.tuple = ()
            for part in tl.static_range(len(left)):
                right += (
                    tl.load(cells + (2 * (band * CUT.chunks + chunk) + part) * CUT.tile_size),
                )
            wide = _split_product(left, right, PLAN.precision)
            wide = tl.reshape(wide, (PLAN.block, CUT.chunk, CUT.own_tile))
            by_own += tl.sum(wide * outer[:, :, None], 1)
            if terms is None and OUTER != OWN:
                add_to_rows(
                    job.gradients[OUTER], entries, rows[OUTER], live, outer_columns,
                    tl.sum(wide * own[:, None, :], 2), CUT.outer.size, True,
                )  # fmt: skip
        if terms is None:
            sink = job.gradients[OWN]
            add_to_rows(
                sink, entries, rows[OWN], live, columns[None, :], by_own, CUT.own.size, True
            )
        else:
            scores += tl.sum(by_own * own, 1)[:, None]
    if terms is not None:
        tl.store(terms + tl.program_id(1) * count + entries, scores, mask=entries < count)


@triton.jit(do_not_specialize=[*io.BATCH_ARGUMENTS, "spread"])
def _dense_finish_kernel(
    job: io.Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    terms: tl.tensor,
    spread: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Sum the terms, and store the output or, in a training step, the slopes."""
    entries = io.block_entries(tl.program_id(0), BLOCK)
    rows, live = io.locate(job, indices, entry_stride, mode_stride, count, entries)
    scores = zeros_for(terms, (BLOCK,))
    for term in range(spread):
        scores += load_widened(terms + term * count + entries, live)
    scores = io.with_bias(job, scores)
    if job.head.output is not None:
        io.store_output(job, scores, entries, live, count)
    else:
        slopes = io.slopes_at(job, scores, entries, rows, live, count)
        tl.store(job.head.upstream + entries, slopes, mask=live)


@triton.jit(do_not_specialize=io.BATCH_ARGUMENTS)
def _dense_core_kernel(
    job: io.Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """A program sums one tile of the core's gradient over its share of the entries."""
    CUT: tl.constexpr = PLAN.core_cut
    tile = tl.program_id(0)
    share = tl.program_id(1)
    columns, positions = _band_columns(tile // CUT.chunks, CUT)
    outer_columns = tile % CUT.chunks * CUT.chunk + tl.arange(0, CUT.chunk)[:, None]
    total = zeros_for(job.parameters[0], (CUT.chunk * CUT.own_tile, CUT.inner_tile))
    bias_total = zeros_for(job.parameters[0], (1, PLAN.block))
    for block in tl.range(share, tl.cdiv(count, PLAN.block), tl.num_programs(1), disable_licm=True):
        # The left operand has the entries along its columns, and the right one along its rows.
        entries = io.block_entries(block, PLAN.block)
        rows, live = io.locate(job, indices, entry_stride, mode_stride, count, entries[None, :])
        slopes = io.upstream_slopes(job, entries[None, :], live)
        bias_total += slopes
        outer = gather(job, rows, outer_columns, CUT.outer) * slopes
        own = gather(job, rows, columns[:, None], CUT.own)
        left = tl.reshape(outer[:, None, :] * own[None, :, :], (total.shape[0], PLAN.block))
        rows, _ = io.locate(job, indices, entry_stride, mode_stride, count, entries[:, None])
        right = gather(job, rows, positions[None, :], CUT.inner)
        total += _split_product(
            _split(left, PLAN.precision), _split(right, PLAN.precision), PLAN.precision
        )
    offsets, mask = _tile_in_core(tile, CUT)
    add(job.gradients[-2], share, offsets, total, mask)
    if tile == 0:
        io.add_bias_gradient(job, share, bias_total)


@dataclass(frozen=True, eq=False)
class Dense(Design):
    """Cut i is packed from `starts[i]` on, and gives the gradients of the modes `trained[i]`."""

    cuts: tuple[Cut, ...]
    trained: tuple[tuple[int, ...], ...]
    starts: tuple[int, ...]
    core_cut: Cut
    block: int
    precision: str

    def writers(self, count: int) -> int:
        tiles = self.core_cut.bands * self.core_cut.chunks
        return min(tile_count(count, self.block), tile_count(4 * MULTIPROCESSORS, tiles))

    def run(self, batch: Batch) -> None:
        job = batch.job
        name = f"packed for {self.precision}"  # That may change between an op's two passes.
        is_packed = (name, self.starts[-1]) in batch.scratch and not job.is_step
        packed = batch.buffer(name, self.starts[-1])
        if not is_packed:
            grid = (max(cut.bands * cut.chunks for cut in self.cuts),)
            launch(_pack_kernel, grid, packed, (packed, job.parameters[-2]), (self,))
        blocks = tile_count(batch.count, self.block)
        room = tile_count(MULTIPROCESSORS, max(blocks, 1))
        if job.head.upstream is None:
            spread = min(room, self.cuts[0].chunks)
            terms = batch.buffer("terms", spread * batch.count)
            self._run_rows(batch, (blocks, spread), packed, terms, 0)
            if job.is_step:
                head = job.head._replace(upstream=batch.buffer("slopes", batch.count))
                batch.job = job._replace(head=head)
            grid = (tile_count(batch.count, FINISH_BLOCK),)
            batch.launch(_dense_finish_kernel, grid, (terms, spread), (FINISH_BLOCK,))
        if not job.gradients:
            return
        if torch.are_deterministic_algorithms_enabled():
            room = 1
        for number, (cut, modes) in enumerate(zip(self.cuts, self.trained, strict=True)):
            if any(job.gradients[mode] for mode in modes):
                self._run_rows(batch, (blocks, min(room, cut.chunks)), packed, None, number)
        if any(job.gradients[-2:]):
            tiles = self.core_cut.bands * self.core_cut.chunks if job.gradients[-2] else 1
            shares = self.writers(batch.count)
            batch.launch(_dense_core_kernel, (tiles, shares), (), (self,), num_stages=2)

    def _run_rows(
        self,
        batch: Batch,
        grid: tuple[int, int],
        packed: torch.Tensor,
        terms: torch.Tensor | None,
        number: int,
    ) -> None:
        batch.launch(_dense_rows_kernel, grid, (packed, terms), (number, self), num_stages=2)


def _cuts(ranks: tuple[int, ...], own_mode: int, width: int) -> Iterator[Cut]:
    """Each way to share the other modes between outer and inner."""
    others = [mode for mode in range(len(ranks)) if mode != own_mode]
    own = bundle_of([own_mode], ranks)
    own_tile = tile_for(own.size, WIDEST_TILE, NARROWEST_TILE)
    for count in range(len(others) > 1, len(others)):
        for modes in itertools.combinations(others, count):
            outer = bundle_of(modes, ranks)
            inner = bundle_of(set(others) - set(modes), ranks)
            chunk = tile_for(outer.size * own_tile, width) // own_tile
            inner_tile = tile_for(inner.size, WIDEST_TILE)
            inner_tiles = tile_count(inner.size, inner_tile)
            yield Cut(
                outer, own, inner, chunk, own_tile, inner_tile, tile_count(outer.size, chunk),
                inner_tiles, inner_tiles * tile_count(own.size, own_tile),
                chunk * own_tile * inner_tile,
            )  # fmt: skip


def _cost(cut: Cut) -> int:
    """The padded products, the sums over their results, and the inner rows to load and split."""
    width = cut.chunk * cut.own_tile
    tile = width * (cut.inner_tile + SHORTEST_SUM) + WIDEST_PRODUCT
    return cut.bands * (cut.chunks * tile + SHORTEST_SUM * cut.inner_tile)


@cache
def design(ranks: tuple[int, ...], precision: str) -> Dense:
    shrink = 4 if precision == "ieee" else 1  # For float64.
    width = WIDEST_PRODUCT // shrink
    waiting = set(range(len(ranks)))

    def modes_of(cut: Cut) -> tuple[int, ...]:
        serves_outer = len(cut.outer.modes) == 1 and cut.outer.modes[0] in waiting
        return cut.own.modes + cut.outer.modes * serves_outer

    cuts = []
    trained = []
    while waiting:
        choices = (
            cut for mode in sorted(waiting, reverse=True) for cut in _cuts(ranks, mode, width)
        )
        cuts.append(min(choices, key=lambda cut: _cost(cut) / len(modes_of(cut))))
        trained.append(modes_of(cuts[-1]))
        waiting -= set(trained[-1])
    sizes = (2 * cut.bands * cut.chunks * cut.tile_size for cut in cuts)
    # Of equal cuts, this takes one whose inner positions lie side by side in the core.
    core_cut = min(
        (cut for mode in range(len(ranks)) for cut in _cuts(ranks, mode, width)), key=_cost
    )
    return Dense(
        tuple(cuts),
        tuple(trained),
        starts=tuple(itertools.accumulate(sizes, initial=0)),
        core_cut=core_cut,
        block=max(64 // shrink, SHORTEST_SUM),
        precision=precision,
    )
