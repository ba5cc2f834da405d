"""Scores of the form bᵀ S c, for entries that come in groups which share a matrix S.

A tile of entries meets one row of the matrix at a time, so that no rank is a constant. A group is
cut into tall tiles and single entries. These are listed first, since a loop over each group would
end in a mispredicted branch.

A side is (a table, its gradient, its rank, its place in a record of three indices).
"""

from typing import Any

from numba import types

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled, subroutine
from fasttucker.kernels.cpu.runtime.memory import carve
from fasttucker.kernels.cpu.scores.entries import PREDICT, TRAIN
from fasttucker.kernels.cpu.train.losses import differentiate_loss

TALL = simd.REGISTERS // 4
_LANES = simd.VECTOR_BYTES // 4
_ENTRY = 2**32 - 1  # A listed tile is its group × 2³² + its first entry.


@helper
def _list_tiles(bounds: Any, groups: int, count: int, memory: Any) -> Any:
    tall, memory = carve(memory, count // TALL + simd.SEQUENCE, types.int64)
    single, memory = carve(memory, count + simd.SEQUENCE, types.int64)
    talls = singles = 0
    for group in range(groups):
        size, first = bounds[group + 1] - bounds[group], (group << 32) + bounds[group] - bounds[0]
        whole, at = types.uint32(size) // TALL, 0
        while True:
            simd.store_sequence(tall, talls + at, first + at * TALL, TALL)
            at += simd.SEQUENCE
            if at >= whole:
                break
        simd.store_sequence(single, singles, first + whole * TALL, 1)
        talls, singles = talls + whole, singles + size - whole * TALL
    return (tall, talls, single, singles), memory


@helper
def _project_tiles(plan: Any, job: Any, tiles: Any, count: int, height: int) -> None:
    (matrices, area, stride), across, along, records, (kept, kept_stride), scores = job
    number = 0
    while number < count:
        entry, matrix = tiles[number] & _ENTRY, matrices[(tiles[number] >> 32) * area :]
        scalars = simd.row_starts(records, 3 * entry + across[3], 3, across[2], height)
        total, at = simd.fill(plan.real(0), height, plan.lanes), 0
        while True:
            tile, k, row = simd.fill(plan.real(0), height, plan.lanes), 0, at
            while True:
                values = simd.load_first(matrix, row, along[2] - at, plan.lanes)
                tile += simd.gather_column(across[0], scalars, k) * values
                k, row = next_rolled(k), row + stride
                if k == across[2]:
                    break
            simd.store_rows(kept, entry * kept_stride + at * height, plan.lanes, tile)
            rows = simd.row_starts(records, 3 * entry + along[3], 3, along[2], height)
            total += tile * simd.gather_rows(along[0], rows, at, along[2] - at, plan.lanes)
            at += plan.lanes
            if plan.is_narrow or at >= along[2]:
                break
        simd.store(scores, entry, simd.sum_each_row(total))
        number += 1


@subroutine
def _project(plan: Any, job: Any, tiles: Any) -> None:
    """Multiply each entry's row `across` with its matrix, keep that, and dot it with `along`."""
    _project_tiles(plan, job, tiles[0], tiles[1], TALL)
    _project_tiles(plan, job, tiles[2], tiles[3], 1)


@helper
def _differentiate_tiles(plan: Any, job: Any, tiles: Any, count: int, height: int) -> None:
    (slices, stride), (sums, area, padded), middle, last, records, (kept, kept_stride), slopes = job
    number = 0
    while number < count:
        entry, group, at = tiles[number] & _ENTRY, tiles[number] >> 32, 0
        while True:
            lasts = simd.row_starts(records, 3 * entry + 2, 3, last[2], height)
            slope = simd.column(slopes, entry, 1, height)
            scaled = slope * simd.gather_rows(last[0], lasts, at, last[2] - at, plan.lanes)
            middles = simd.row_starts(records, 3 * entry + 1, 3, middle[2], height)
            tile, k = simd.fill(plan.real(0), height, plan.lanes), 0
            matrix, summed = slices[group * stride + at :], sums[group * area + at :]
            while True:
                scales = simd.gather_column(middle[0], middles, k)
                tile += scales * simd.load_first(matrix, 0, last[2] - at, plan.lanes)
                added = simd.sum_rows(scales * scaled)
                simd.store(summed, 0, simd.load(summed, 0, plan.lanes) + added)
                k, matrix = next_rolled(k), matrix[last[2] :]
                summed = summed[plan.lanes if plan.is_narrow else padded :]
                if k == middle[2]:
                    break
            slope, column = simd.column(slopes, entry, 1, height), 0
            while at == 0 and column < middle[2] and middle[1].size:
                place = entry * kept_stride + column * height
                projected = simd.load_rows(kept, place, plan.lanes, height, plan.lanes)
                simd.scatter_add(middle[1], middles, column, middle[2] - column, projected * slope)
                column += plan.lanes
                if plan.is_narrow:
                    break
            if last[1].size:
                lasts = simd.row_starts(records, 3 * entry + 2, 3, last[2], height)
                simd.scatter_add(last[1], lasts, at, last[2] - at, tile * slope)
            at += plan.lanes
            if plan.is_narrow or at >= last[2]:
                break
        number += 1


@subroutine
def _differentiate(plan: Any, job: Any, tiles: Any) -> None:
    """Add to the gradients of both sides, and of each group's matrix in `sums`."""
    _differentiate_tiles(plan, job, tiles[0], tiles[1], TALL)
    _differentiate_tiles(plan, job, tiles[2], tiles[3], 1)


@helper
def finish_scores(task: int, finishing: Any, scores: Any, slopes: Any, count: int) -> float:
    """Add the bias and, in training, turn the scores into slopes. Returns the summed loss."""
    objective, targets, bias = finishing
    for at in range(0, count, _LANES):
        simd.store_first(
            scores, at, count - at, simd.load_first(scores, at, count - at, _LANES) + bias
        )
    if task != TRAIN:
        return 0.0
    return differentiate_loss(objective, True, scores, targets, slopes, count)


@subroutine
def contract_sides(plan: Any, run: Any, middle: Any, last: Any, records: Any, memory: Any) -> float:
    """A `contract` of `tucker_score`, given the two sides."""
    task, (slices, stride, groups), bounds, (scores, slopes), finishing = run
    count, height, width = bounds[groups] - bounds[0], middle[2], last[2]
    tiles, memory = _list_tiles(bounds, groups, count, memory)
    tall, wide = height + plan.lanes - 1 & -plan.lanes, width + plan.lanes - 1 & -plan.lanes
    if plan.is_narrow:
        tall = wide = plan.lanes
    area = tall * wide
    work, memory = carve(memory, groups * area, plan.real)
    kept, memory = carve(memory, count * tall + TALL * wide, plan.real)
    if task == PREDICT:
        _project(plan, ((slices, stride, width), middle, last, records, (kept, 0), scores), tiles)
        return finish_scores(task, finishing, scores, slopes, count)

    # With the transposes, the product that is kept is the middle row's gradient.
    for group in range(groups):
        for top in range(0, tall, plan.lanes):
            for at in range(0, wide, plan.lanes):
                corner = group * stride + top * width + at
                block = simd.transpose(
                    simd.load_rows(slices, corner, width, plan.lanes, plan.lanes)
                )
                simd.store_rows(work, group * area + at * tall + top, tall, block)
    _project(plan, ((work, area, tall), last, middle, records, (kept, tall), scores), tiles)
    loss = finish_scores(task, finishing, scores, slopes, count)
    for at in range(work.size):
        work[at] = 0
    job = (slices, stride), (work, area, wide), middle, last, records, (kept, tall), slopes
    _differentiate(plan, job, tiles)
    for group in range(groups):
        for at in range(0, wide, plan.lanes):
            row = 0
            while row < height:
                summed = simd.load(work, group * area + row * wide + at, plan.lanes)
                simd.store_first(slices, group * stride + row * width + at, width - at, summed)
                row = next_rolled(row)
    return loss


@helper
def contract_three(plan: Any, run: Any, tables: Any, records: Any, memory: Any) -> float:
    sizes, params, grads = tables
    middle, last = (params[1], grads[1], sizes[1], 1), (params[2], grads[2], sizes[2], 2)
    return contract_sides(plan, run, middle, last, records, memory)
