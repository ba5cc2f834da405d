"""Exact nearest neighbours by inner product, with the similarities never leaving registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu.launch import launch
from fasttucker.kernels.gpu.tiles import (
    MULTIPROCESSORS,
    exact_precision,
    load_widened,
    product,
    tile_count,
    tile_for,
    zeros_for,
)

# Queries × candidates. The flat tile makes more programs, for rows too few to fill the GPU.
SQUARE_TILE = (64, 64)
FLAT_TILE = (16, 256)
WIDEST_TILE = 32
# A row's best matches are kept in registers. A larger k takes several sweeps.
MOST_KEPT = 32
NO_ROW = tl.constexpr(2**31 - 1)


@triton.jit
def _features(
    table: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return load_widened(table + rows.to(tl.int64) * width + columns, (rows < n) & (columns < width))


@triton.jit
def _best(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest value, and the lowest id that has it."""
    top = tl.max(values, axis=1)[:, None]
    return top, tl.min(tl.where(values == top, ids, NO_ROW), axis=1)[:, None]


@triton.jit
def _admit(
    kept: tl.tensor, kept_ids: tl.tensor, worst: tl.tensor, similarity: tl.tensor, ids: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Let candidates replace each row's worst match. They come by rising id, so they lose ties."""
    top = tl.max(similarity, axis=1)[:, None]
    while tl.max((top > worst).to(tl.int32)) > 0:
        top_id = tl.min(tl.where(similarity == top, ids, NO_ROW), axis=1)[:, None]
        worst_id = tl.max(tl.where(kept == worst, kept_ids, -NO_ROW), axis=1)[:, None]
        replaced = (top > worst) & (kept_ids == worst_id)
        kept = tl.where(replaced, top, kept)
        kept_ids = tl.where(replaced, top_id, kept_ids)
        worst = tl.min(kept, axis=1)[:, None]
        similarity = tl.where(ids == top_id, float("-inf"), similarity)
        top = tl.max(similarity, axis=1)[:, None]
    return kept, kept_ids, worst


@triton.jit(do_not_specialize=["n", "k"])
def _neighbors_kernel(
    neighbors: tl.tensor,
    table: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    KEPT: tl.constexpr,
    SWEEPS_AGAIN: tl.constexpr,
    QUERIES: tl.constexpr,
    CANDIDATES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    queries = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    columns = tl.arange(0, TILE)
    slots = tl.arange(0, KEPT)[None, :]
    leading = _features(table, queries, columns[None, :], n, WIDTH)
    last = zeros_for(table, (QUERIES, 1)) + float("inf")
    last_id = queries
    found = 0
    while found < k:
        wanted = tl.minimum(k - found, KEPT)
        # An empty slot loses to any candidate, and a spare one to none.
        kept = zeros_for(table, (QUERIES, KEPT))
        kept += tl.where(slots < wanted, float("-inf"), float("inf"))
        kept_ids = tl.broadcast_to(-1 - slots, (QUERIES, KEPT))
        worst = zeros_for(table, (QUERIES, 1)) - float("inf")
        start = 0
        while start < n:
            ids = start + tl.arange(0, CANDIDATES)[None, :]
            right = _features(table, ids, columns[:, None], n, WIDTH)
            similarity = product(leading, right, PRECISION)
            for offset in range(TILE, WIDTH, TILE):
                left = _features(table, queries, offset + columns[None, :], n, WIDTH)
                right = _features(table, ids, offset + columns[:, None], n, WIDTH)
                similarity = product(left, right, PRECISION, similarity)
            eligible = (ids < n) & (ids != queries)
            if SWEEPS_AGAIN:
                eligible &= (similarity < last) | ((similarity == last) & (ids > last_id))
            similarity = tl.where(eligible, similarity, float("-inf"))
            kept, kept_ids, worst = _admit(kept, kept_ids, worst, similarity, ids)
            start += CANDIDATES
        kept = tl.where(slots < wanted, kept, float("-inf"))
        stop = found + wanted
        while found < stop:
            last, last_id = _best(kept, kept_ids)
            tl.store(neighbors + queries.to(tl.int64) * k + found, last_id, mask=queries < n)
            kept = tl.where(kept_ids == last_id, float("-inf"), kept)
            found += 1


def nearest_neighbors(unit_rows: Tensor, k: int) -> Tensor:
    """Each row's k most similar other rows, best first, with ties going to the lowest index."""
    n, width = unit_rows.shape
    neighbors = unit_rows.new_empty((n, k), dtype=torch.int64)
    is_flat = n <= MULTIPROCESSORS * SQUARE_TILE[0] and width * unit_rows.itemsize <= 128
    tile = FLAT_TILE if is_flat else SQUARE_TILE
    # tf32 is never used: it would change which rows are neighbours, not just round a result.
    precision = exact_precision(unit_rows.dtype)
    sizes = width, tile_for(width, WIDEST_TILE), tile_for(k, MOST_KEPT), k > MOST_KEPT, *tile
    grid = (tile_count(n, tile[0]),)
    arguments = neighbors, unit_rows.contiguous(), n, k
    launch(_neighbors_kernel, grid, unit_rows, arguments, (*sizes, precision))
    return neighbors
