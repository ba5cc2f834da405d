"""Compile-time descriptions of how a Tucker or CP model is cut into tiles and programs.

A kernel is compiled for each distinct plan. Plans are cached and hashed by identity, which keeps
a launch cheap; Triton's disk cache knows them by their `repr`.
"""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Literal

from fasttucker.kernels.gpu.launch import tile_count, tile_for

# The sizes below come from an offline sweep: the largest that spill no register at ranks 5 to 32.
BLOCK = 64  # entries a program handles at once; one warp group's matrix product on Hopper
WIDEST_TILE = 32
CORE_TILE_HEIGHT = 64
# A mode with no more rows than this sums its gradient in registers before any atomic.
SMALL_MODE = 64


@dataclass(frozen=True)
class ModeGroup:
    """Modes whose ranks are flattened into one axis, on which the last runs fastest."""

    modes: tuple[int, ...]
    places: tuple[int, ...]  # a position's column in modes[i] is position // places[i] % its rank
    count: int
    size: int
    tile: int
    tiles: int


@dataclass(frozen=True, eq=False)
class Plan:
    """For each mode, Tucker contracts the `inner` modes in a `tl.dot` and loops over `outer`."""

    order: int
    ranks: tuple[int, ...]
    tiles: tuple[int, ...]
    core_strides: tuple[int, ...]
    inner: tuple[ModeGroup, ...]
    outer: tuple[ModeGroup, ...]
    precision: str
    nonnegative: bool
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
    count: int
    programs: int
    deterministic: bool
    precision: str


def _places(ranks: list[int]) -> tuple[int, ...]:
    return tuple(prod(ranks[position + 1 :]) for position in range(len(ranks)))


def _group(modes: list[int], ranks: tuple[int, ...], tile: int) -> ModeGroup:
    own = [ranks[mode] for mode in modes]
    size = prod(own)
    return ModeGroup(tuple(modes), _places(own), len(modes), size, tile, tile_count(size, tile))


def _split_others(mode: int, ranks: tuple[int, ...]) -> tuple[ModeGroup, ModeGroup]:
    """Fill one tile with as many of the other modes as fit, largest first; loop over the rest."""
    others = sorted(set(range(len(ranks))) - {mode}, key=lambda other: (ranks[other], other))
    inner = [others.pop()]
    size = ranks[inner[0]]
    for other in reversed(others):
        if size * ranks[other] <= WIDEST_TILE:
            inner.append(other)
            size *= ranks[other]
    outer = sorted(set(others) - set(inner))
    inner_tile = tile_for(size, WIDEST_TILE)
    outer_tile = CORE_TILE_HEIGHT // inner_tile if outer else 1
    return _group(sorted(inner), ranks, inner_tile), _group(outer, ranks, outer_tile)


@cache
def plan_for(ranks: tuple[int, ...], tucker: bool, precision: str, nonnegative: bool) -> Plan:
    splits = [_split_others(mode, ranks) for mode in range(len(ranks))] if tucker else []
    return Plan(
        order=len(ranks),
        ranks=ranks,
        tiles=tuple(tile_for(rank, WIDEST_TILE) for rank in ranks),
        core_strides=_places(list(ranks)) if tucker else (),
        inner=tuple(inner for inner, _ in splits),
        outer=tuple(outer for _, outer in splits),
        precision=precision,
        nonnegative=nonnegative,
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
    programs = 0
    for position in (position for position, needed in enumerate(needs) if needed):
        if position == plan.order:
            mode = plan.order - 1
            inner, outer = plan.inner[mode], plan.outer[mode]
            width, tile = plan.ranks[mode], plan.tiles[mode]
            count = outer.tiles * inner.tiles * tile_count(width, tile)
            height = outer.tile * inner.tile
            role = Role("core", mode, "reduce", height, width, tile, programs, count)
        elif position == plan.order + 1:
            role = Role("bias", 0, "reduce", plan.block, 1, 1, programs, 1)
        else:
            is_factor = position < plan.order
            mode = position if is_factor else position - plan.order - 2
            width = plan.ranks[mode] if is_factor else 1
            tile = tile_for(width, WIDEST_TILE)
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
    return Roles(tuple(roles), len(roles), programs, deterministic, precision)
