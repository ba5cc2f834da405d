"""Compile-time descriptions of how a Tucker or CP model is cut into tiles and programs.

A kernel is compiled for each distinct plan. Plans are cached and hashed by identity, which keeps
a launch cheap; Triton's disk cache knows them by their `repr`.
"""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Literal

import triton.language as tl

from fasttucker.kernels.gpu.launch import NARROWEST_TILE, tile_count, tile_for

# Offline compilation shows that these sizes spill no register at ranks 5 to 32. None is timed.
BLOCK = 64  # entries a program handles at once; one warp group's matrix product on Hopper
WIDEST_TILE = 32
CORE_TILE_HEIGHT = 64
# A mode with no more rows than this sums its gradient in registers before any atomic.
SMALL_MODE = 64


@dataclass(frozen=True)
class Others:
    """The modes that Tucker sums over for one mode's derivative.

    The `inner` mode has the largest rank, and is summed by `tl.dot` unless it is `unrolled`. The
    `outer` modes are flattened into `size` positions, the last running fastest, and looped over.
    """

    inner: int
    unrolled: bool
    summed_tile: int
    outer: tuple[int, ...]
    places: tuple[int, ...]  # a position's column in outer[i] is position // places[i] % its rank
    size: int
    outer_tile: int  # positions in one tile of the core's gradient


@dataclass(frozen=True, eq=False)
class Plan:
    """`tiles` holds each mode's columns per tile. CP has no `core_strides` and no `others`."""

    ranks: tuple[int, ...]
    tiles: tuple[int, ...]
    core_strides: tuple[int, ...]
    others: tuple[Others, ...]
    precision: tl.constexpr
    nonnegative: bool
    register_limit: int | None
    block: int = BLOCK


@dataclass(frozen=True)
class Role:
    """The programs `first` to `first + programs`, which each compute a tile of one gradient.

    With `write="scatter"` each entry adds to its own row atomically, and with "store" it fills a
    row of an entries × width buffer. With "reduce" a program sums all its entries in a
    `height` × `tile` accumulator first.
    """

    kind: Literal["factor", "row_bias", "core", "bias"]
    mode: int
    write: Literal["scatter", "store", "reduce"]
    height: int
    width: int
    tile: int
    first: int
    programs: int


@dataclass(frozen=True, eq=False)
class Roles:
    """Every role of one launch. `precision` is that of the sums over a small mode's entries."""

    each: tuple[Role, ...]
    programs: int
    deterministic: bool
    precision: tl.constexpr


def _places(ranks: list[int]) -> tuple[int, ...]:
    return tuple(prod(ranks[position + 1 :]) for position in range(len(ranks)))


def _columns_tile(rank: int) -> int:
    return tile_for(rank, WIDEST_TILE, NARROWEST_TILE)


def _others(mode: int, ranks: tuple[int, ...]) -> Others:
    outer = [other for other in range(len(ranks)) if other != mode]
    inner = max(reversed(outer), key=lambda other: ranks[other])
    outer.remove(inner)
    outer_ranks = [ranks[other] for other in outer]
    size = prod(outer_ranks)
    inner_tile = _columns_tile(ranks[inner])
    outer_tile = tile_for(size * inner_tile, CORE_TILE_HEIGHT) // inner_tile
    # At these ranks, padding and staging a matrix product cost more than plain multiply-adds.
    unrolled = ranks[inner] <= NARROWEST_TILE and ranks[mode] <= 2 * NARROWEST_TILE
    summed_tile = tile_for(ranks[inner], WIDEST_TILE)
    return Others(
        inner, unrolled, summed_tile, tuple(outer), _places(outer_ranks), size, outer_tile
    )


@cache
def plan_for(ranks: tuple[int, ...], tucker: bool, precision: str, nonnegative: bool) -> Plan:
    others = tuple(_others(mode, ranks) for mode in range(len(ranks)) if tucker)
    return Plan(
        ranks=ranks,
        tiles=tuple(map(_columns_tile, ranks)),
        core_strides=_places(list(ranks)) if tucker else (),
        others=others,
        precision=tl.constexpr(precision),
        nonnegative=nonnegative,
        # Unless it is given a limit, ptxas spills a few registers to fit one more program.
        register_limit=None if all(other.unrolled for other in others) else 255,
    )


def reduced_height(rows: int) -> int:
    """The accumulator's height for a mode of so many rows, or 0 if it is too large for one."""
    return tile_for(rows, SMALL_MODE) if rows <= SMALL_MODE else 0


@cache
def roles_for(
    plan: Plan,
    needs: tuple[bool, ...],
    heights: tuple[int, ...] | None,
    deterministic: bool,
    precision: str,
) -> Roles:
    """A role for each needed gradient among (*factors, core, bias, *row_biases).

    `heights` holds each mode's `reduced_height`, or is None for factors with a row per entry.
    """
    roles: list[Role] = []
    order, programs = len(plan.ranks), 0
    for position in (position for position, needed in enumerate(needs) if needed):
        if position == order:
            mode = order - 1
            others, width, tile = plan.others[mode], plan.ranks[mode], plan.tiles[mode]
            height = others.outer_tile * plan.tiles[others.inner]
            count = tile_count(others.size, others.outer_tile) * tile_count(width, tile)
            count *= tile_count(plan.ranks[others.inner], plan.tiles[others.inner])
            role = Role("core", mode, "reduce", height, width, tile, programs, count)
        elif position == order + 1:
            role = Role("bias", 0, "reduce", plan.block, 1, 1, programs, 1)
        else:
            is_factor = position < order
            mode = position if is_factor else position - order - 2
            width = plan.ranks[mode] if is_factor else 1
            tile = _columns_tile(width)
            height = heights[mode] if heights else 0
            role = Role(
                "factor" if is_factor else "row_bias",
                mode,
                "reduce" if height else "store" if deterministic or not heights else "scatter",
                height or 1,
                width,
                tile,
                programs,
                tile_count(width, tile),
            )
        roles.append(role)
        programs += role.programs
    return Roles(tuple(roles), programs, deterministic, tl.constexpr(precision))
