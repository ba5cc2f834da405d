"""The inner loops of scores bᵀ S c, for entries that come in groups which share a matrix S.

A tile of entries meets one row of the matrix at a time, so that no rank is a constant.

A side is (a table, its gradient, its rank, its place in a record of three indices). A list is
(items, how many). A listed tile is its group × 2³² + its first entry.
"""

from typing import Any

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import next_rolled, subroutine

TALL = simd.REGISTERS // 4
ENTRY = 2**32 - 1


@subroutine
def project_tiles(plan: Any, job: Any, tiles: Any, kept: Any) -> None:
    """Multiply each entry's row `across` with its matrix, and dot that with its row `along`.

    The products go to `kept`, one after another, unless it is empty.
    """
    (matrices, area, stride), across, along, records, scores = job
    number = 0
    keeping = kept.size > 0
    while number < tiles[1]:
        entry = tiles[0][number] & ENTRY
        matrix = matrices[(tiles[0][number] >> 32) * area :]
        scalars = simd.row_starts(records, 3 * entry + across[3], 3, across[2], TALL)
        total = simd.fill(plan.real(0), TALL, plan.lanes)
        at = 0
        while True:
            tile = simd.fill(plan.real(0), TALL, plan.lanes)
            k = 0
            row = at
            while True:
                values = simd.load_first(matrix, row, along[2] - at, plan.lanes)
                tile += simd.gather_column(across[0], scalars, k) * values
                k = next_rolled(k)
                row = row + stride
                if k == across[2]:
                    break
            if keeping:
                simd.store_rows(kept, 0, plan.lanes, tile)
                kept = kept[TALL * plan.lanes :]
            rows = simd.row_starts(records, 3 * entry + along[3], 3, along[2], TALL)
            total += tile * simd.gather_rows(along[0], rows, at, along[2] - at, plan.lanes)
            at += plan.lanes
            if plan.is_narrow or at >= along[2]:
                break
        simd.store(scores, entry, simd.sum_each_row(total))
        number += 1


@subroutine
def differentiate_tiles(plan: Any, job: Any, tiles: Any, kept: Any, matrix_grads: Any) -> None:
    """`kept` holds each S c. Slopes are cleared once used, since tiles may overlap."""
    (slices, stride, _), middle, last, records, slopes = job
    sums, area, padded = matrix_grads
    number = 0
    while number < tiles[1]:
        entry = tiles[0][number] & ENTRY
        group = tiles[0][number] >> 32
        at = 0
        while True:
            lasts = simd.row_starts(records, 3 * entry + 2, 3, last[2], TALL)
            slope = simd.column(slopes, entry, 1, TALL)
            scaled = slope * simd.gather_rows(last[0], lasts, at, last[2] - at, plan.lanes)
            middles = simd.row_starts(records, 3 * entry + 1, 3, middle[2], TALL)
            tile = simd.fill(plan.real(0), TALL, plan.lanes)
            k = 0
            matrix = slices[group * stride + at :]
            summed = sums[group * area + at :]
            while True:
                scales = simd.gather_column(middle[0], middles, k)
                tile += scales * simd.load_first(matrix, 0, last[2] - at, plan.lanes)
                added = simd.sum_rows(scales * scaled)
                simd.store(summed, 0, simd.load(summed, 0, plan.lanes) + added)
                k = next_rolled(k)
                matrix = matrix[last[2] :]
                summed = summed[plan.lanes if plan.is_narrow else padded :]
                if k == middle[2]:
                    break
            slope = simd.column(slopes, entry, 1, TALL)
            column = 0
            while at == 0 and column < middle[2] and middle[1].size:
                projected = simd.load_rows(kept, 0, plan.lanes, TALL, plan.lanes)
                simd.scatter_add(middle[1], middles, column, middle[2] - column, projected * slope)
                column = column + plan.lanes
                kept = kept[TALL * plan.lanes :]
                if plan.is_narrow:
                    break
            if last[1].size:
                lasts = simd.row_starts(records, 3 * entry + 2, 3, last[2], TALL)
                simd.scatter_add(last[1], lasts, at, last[2] - at, tile * slope)
            at += plan.lanes
            if plan.is_narrow or at >= last[2]:
                break
        simd.store(slopes, entry, simd.fill(plan.real(0), 1, TALL))
        number += 1
