"""Device functions that turn the slopes of a block of entries into one tile of one gradient.

A program calls `accumulate` for each of its blocks, then `flush` once. `part` numbers the tiles
of its role.
"""

import triton
import triton.language as tl

from fasttucker.kernels.gpu.contraction import (
    Model,
    gather,
    outer_offsets,
    outer_products,
    row_derivative,
)
from fasttucker.kernels.gpu.launch import add_product


@triton.jit
def _columns(part: tl.tensor, ROLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Split a tile's number into its columns and the number of its band of rows."""
    ACROSS: tl.constexpr = (ROLE.width + ROLE.tile - 1) // ROLE.tile
    return part % ACROSS * ROLE.tile + tl.arange(0, ROLE.tile)[None, :], part // ACROSS


@triton.jit
def _core_corner(
    band: tl.tensor, OTHERS: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first outer position and the first inner column in a band of the core's gradient."""
    TILE: tl.constexpr = PLAN.tiles[OTHERS.inner]
    TILES: tl.constexpr = (PLAN.ranks[OTHERS.inner] + TILE - 1) // TILE
    return band // TILES * OTHERS.outer_tile, band % TILES * TILE


@triton.jit
def _accumulate_core(
    total: tl.tensor,
    model: Model,
    rows: tl.tuple,
    live: tl.tensor,
    slopes: tl.tensor,
    part: tl.tensor,
    ROLE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    OTHERS: tl.constexpr = PLAN.others[ROLE.mode]
    INNER: tl.constexpr = OTHERS.inner
    columns, band = _columns(part, ROLE)
    first_position, first_inner = _core_corner(band, OTHERS, PLAN)
    positions = first_position + tl.arange(0, OTHERS.outer_tile)[None, :]
    outer = tl.broadcast_to(slopes, (PLAN.block, OTHERS.outer_tile))
    outer = outer_products(outer, model, rows, live, positions, OTHERS, PLAN)
    inner_columns = first_inner + tl.arange(0, PLAN.tiles[INNER])[None, :]
    inner = gather(model, rows, live, inner_columns, INNER, PLAN)
    others = tl.reshape(outer[:, :, None] * inner[:, None, :], (PLAN.block, ROLE.height))
    own = gather(model, rows, live, columns, ROLE.mode, PLAN)
    return add_product(total, tl.trans(others), own, PLAN.precision)


@triton.jit
def accumulate(
    total: tl.tensor,
    gradient: tl.tensor,
    model: Model,
    entries: tl.tensor,
    rows: tl.tuple,
    live: tl.tensor,
    slopes: tl.tensor,
    part: tl.tensor,
    ROLE: tl.constexpr,
    ROLES: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Add a block's share to `total` or, for a large mode, to memory. Dead entries have slope 0."""
    if ROLE.kind == "bias":
        total += slopes
    elif ROLE.kind == "core":
        total = _accumulate_core(total, model, rows, live, slopes, part, ROLE, PLAN)
    else:
        columns, _ = _columns(part, ROLE)
        mask = live & (columns < ROLE.width)
        if ROLE.kind == "factor":
            shares = slopes * row_derivative(model, rows, live, columns, ROLE.mode, PLAN)
        else:
            shares = tl.broadcast_to(slopes, (PLAN.block, ROLE.tile))
        cells = gradient + rows[ROLE.mode] * ROLE.width + columns
        if ROLE.write == "store":
            tl.store(gradient + entries * ROLE.width + columns, shares, mask=mask)
        elif ROLE.write == "scatter":
            tl.atomic_add(cells, shares, mask=mask, sem="relaxed")
        else:
            # In the one-hot product a NaN or infinity would reach every row, so it goes round.
            finite = tl.abs(shares) < float("inf")
            tl.atomic_add(cells, shares, mask=mask & ~finite, sem="relaxed")
            one_hot = tl.trans(rows[ROLE.mode].to(tl.int32)) == tl.arange(0, ROLE.height)[:, None]
            shares = tl.where(mask & finite, shares, 0.0)
            total = add_product(total, one_hot.to(total.dtype), shares, ROLES.precision)
    return total


@triton.jit
def own_copy(
    gradient: tl.tensor, model: Model, ROLE: tl.constexpr, ROLES: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """In deterministic mode, each share of the batch sums into a copy that no other adds to."""
    if ROLES.deterministic and ROLE.write == "reduce":
        share = tl.program_id(1).to(tl.int64)
        if ROLE.kind == "bias":
            gradient += share
        elif ROLE.kind == "core":
            gradient += share * (PLAN.core_strides[0] * PLAN.ranks[0])
        else:
            gradient += share * model.sizes[ROLE.mode] * ROLE.width
    return gradient


@triton.jit
def flush(
    total: tl.tensor,
    gradient: tl.tensor,
    model: Model,
    part: tl.tensor,
    ROLE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    if ROLE.kind == "bias":
        tl.atomic_add(gradient, tl.sum(total), sem="relaxed")
    elif ROLE.write == "reduce":
        columns, band = _columns(part, ROLE)
        lines = tl.arange(0, ROLE.height)[:, None]
        if ROLE.kind == "core":
            OTHERS: tl.constexpr = PLAN.others[ROLE.mode]
            first_position, first_inner = _core_corner(band, OTHERS, PLAN)
            positions = first_position + lines // PLAN.tiles[OTHERS.inner]
            inner = first_inner + lines % PLAN.tiles[OTHERS.inner]
            starts = (
                outer_offsets(positions, OTHERS, PLAN) + inner * PLAN.core_strides[OTHERS.inner]
            )
            exists = (positions < OTHERS.size) & (inner < PLAN.ranks[OTHERS.inner])
        else:
            starts = lines * ROLE.width
            exists = lines < model.sizes[ROLE.mode]
        mask = exists & (columns < ROLE.width)
        tl.atomic_add(gradient + starts + columns, total, mask=mask, sem="relaxed")
