"""Several modes that act as one, whose row is the Kronecker product of theirs.

They let a design treat a core of any order as a core of three modes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import triton
import triton.language as tl

from fasttucker.kernels.gpu.entries import Job
from fasttucker.kernels.gpu.tiles import load_widened, zeros_for


@dataclass(frozen=True)
class Bundle:
    """A position's column in member i is position // places[i] % ranks[i]. It may be empty."""

    modes: tuple[int, ...]
    ranks: tuple[int, ...]
    places: tuple[int, ...]
    core_strides: tuple[int, ...]
    size: int


def bundle_of(modes: Iterable[int], ranks: tuple[int, ...]) -> Bundle:
    modes = tuple(sorted(modes))
    own = tuple(ranks[mode] for mode in modes)
    places = tuple(prod(own[member + 1 :]) for member in range(len(own)))
    return Bundle(modes, own, places, tuple(prod(ranks[mode + 1 :]) for mode in modes), prod(own))


@triton.jit
def member_columns(positions: tl.tensor, BUNDLE: tl.constexpr, MEMBER: tl.constexpr) -> tl.tensor:
    columns = positions // BUNDLE.places[MEMBER]
    # The first needs no remainder, which would hide from Triton that its columns are contiguous.
    if MEMBER > 0:
        columns %= BUNDLE.ranks[MEMBER]
    return columns


@triton.jit
def core_offsets(positions: tl.tensor, BUNDLE: tl.constexpr) -> tl.tensor:
    offsets = positions * 0
    for member in tl.static_range(len(BUNDLE.modes)):
        offsets += member_columns(positions, BUNDLE, member) * BUNDLE.core_strides[member]
    return offsets


@triton.jit
def gather(
    job: Job,
    rows: tl.tuple,
    positions: tl.tensor,
    BUNDLE: tl.constexpr,
    SKIPPED: tl.constexpr = -1,
    live: tl.tensor = None,
) -> tl.tensor:
    """Some positions of the entries' Kronecker products, without member `SKIPPED`.

    They are zero past the bundle's end, and for entries that are not `live`.
    """
    mask = positions < BUNDLE.size
    if live is not None:
        mask &= live
    values = zeros_for(job.parameters[0], (rows[0] + positions).shape) + 1
    for member in tl.static_range(len(BUNDLE.modes)):
        if member != SKIPPED:
            starts = rows[BUNDLE.modes[member]] * BUNDLE.ranks[member]
            columns = member_columns(positions, BUNDLE, member)
            values *= load_widened(job.parameters[BUNDLE.modes[member]] + starts + columns, mask)
    return values
