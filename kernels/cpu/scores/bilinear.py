"""Scoring a run of groups with `tiles`, and replacing their slices with their gradients.

The tiles are listed first, since a loop over each group would end in a mispredicted branch.
"""

from typing import Any

from numba import types

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled, subroutine
from fasttucker.kernels.cpu.runtime.memory import carve
from fasttucker.kernels.cpu.scores.entries import BACKWARD, PREDICT, finish_scores
from fasttucker.kernels.cpu.scores.singles import (
    differentiate_singles,
    score_singles,
    sum_outer_products,
)
from fasttucker.kernels.cpu.scores.tiles import (
    TALL,
    differentiate_tiles,
    project_tiles,
)


@helper
def _list_work(bounds: Any, groups: int, count: int, memory: Any) -> Any:
    """The tiles of the large groups, those groups, the others, and the entries of the others.

    A group's last tile overlaps the one before it.
    """
    tiles, memory = carve(memory, 2 * count // TALL + simd.SEQUENCE, types.int64)
    singles, memory = carve(memory, count + simd.SEQUENCE, types.int64)
    large, memory = carve(memory, groups, types.int32)
    small, memory = carve(memory, groups, types.int32)
    tile_count = single_count = large_count = 0
    for group in range(groups):
        size = bounds[group + 1] - bounds[group]
        first = (group << 32) + bounds[group] - bounds[0]
        is_large = size >= TALL
        at = 0
        while True:
            simd.store_sequence(tiles, tile_count + at, first + at * TALL, TALL)
            at += simd.SEQUENCE
            if at * TALL >= size:
                break
        last = tile_count + (size - 1) // TALL
        tiles[last] = first + size - TALL
        large[large_count] = group
        small[group - large_count] = group
        simd.store_sequence(singles, single_count, first, 1)
        tile_count = last + is_large
        large_count = large_count + is_large
        single_count += 0 if is_large else size
    by_size = (large, large_count), (small, groups - large_count)
    return (tiles, tile_count), by_size, (singles, single_count), memory


@subroutine
def contract_sides(plan: Any, run: Any, middle: Any, last: Any, records: Any, memory: Any) -> float:
    """A `contract` of `tucker_score`, given the two sides."""
    task, (slices, stride, groups), bounds, (scores, slopes), finishing = run
    count = bounds[groups] - bounds[0]
    height = middle[2]
    width = last[2]
    tiles, (large, small), singles, memory = _list_work(bounds, groups, count, memory)
    forward = (slices, stride, width), middle, last, records, scores
    if task != BACKWARD:
        score_singles(plan, forward, singles)
    if task == PREDICT:
        project_tiles(plan, forward, tiles, scores[scores.size :])
        return finish_scores(task, finishing, scores, slopes, count)

    tall = plan.lanes if plan.is_narrow else height + plan.lanes - 1 & -plan.lanes
    wide = plan.lanes if plan.is_narrow else width + plan.lanes - 1 & -plan.lanes
    area = tall * wide
    work, memory = carve(memory, groups * area, plan.real)
    kept, memory = carve(memory, tiles[1] * TALL * tall + TALL, plan.real)
    # With the transposes, the product that is kept is the middle row's gradient.
    for number in range(large[1]):
        source = slices[large[0][number] * stride :]
        target = work[large[0][number] * area :]
        for top in range(0, tall, plan.lanes):
            for at in range(0, wide, plan.lanes):
                block = simd.load_rows(source, top * width + at, width, plan.lanes, plan.lanes)
                simd.store_rows(target, at * tall + top, tall, simd.transpose(block))
    project_tiles(plan, ((work, area, tall), last, middle, records, scores), tiles, kept)
    loss = finish_scores(task, finishing, scores, slopes, count)
    for number in range(large[1]):
        at = 0
        while at < height * wide:
            simd.store(work, large[0][number] * area + at, simd.fill(plan.real(0), 1, plan.lanes))
            at = next_rolled(at + plan.lanes - 1)
    backward = forward[0], middle, last, records, slopes
    differentiate_tiles(plan, backward, tiles, kept, (work, area, wide))
    for number in range(large[1]):
        source = work[large[0][number] * area :]
        target = slices[large[0][number] * stride :]
        for at in range(0, wide, plan.lanes):
            row = 0
            while row < height:
                summed = simd.load(source, row * wide + at, plan.lanes)
                simd.store_first(target, row * width + at, width - at, summed)
                row = next_rolled(row)
    differentiate_singles(plan, backward, singles)
    sum_outer_products(plan, backward, small, bounds, kept)
    return loss


@helper
def contract_three(plan: Any, run: Any, tables: Any, records: Any, memory: Any) -> float:
    sizes, params, grads = tables
    middle = params[1], grads[1], sizes[1], 1
    last = params[2], grads[2], sizes[2], 2
    return contract_sides(plan, run, middle, last, records, memory)
