"""Scores bᵀ S c one entry at a time, for the groups that are too small for `tiles`.

A matrix here is (its elements, height, width), with room to read a few rows past its end.
"""

from typing import Any

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled, subroutine
from fasttucker.kernels.cpu.scores.tiles import ENTRY, TALL

_CHAINS = 4  # Sums that hide each other's latency.


@helper
def times_matrix(plan: Any, row: Any, matrix: Any, at: int) -> Any:
    """One register of row @ matrix, from column `at` on."""
    elements, height, width = matrix
    k = 0
    product = simd.fill(plan.real(0), 1, plan.lanes)
    if not plan.is_narrow:
        chains = simd.fill(plan.real(0), _CHAINS, plan.lanes)
        while k + _CHAINS <= height:
            rows = simd.load_rows_first(
                elements, k * width + at, width - at, width, _CHAINS, plan.lanes
            )
            chains += simd.column(row, k, 1, _CHAINS) * rows
            k = next_rolled(k + _CHAINS - 1)
        product = simd.sum_rows(chains)
    while k < height:
        product += row[k] * simd.load_first(elements, k * width + at, width - at, plan.lanes)
        k = next_rolled(k)
    return product


@helper
def add_matrix_times(plan: Any, target: Any, matrix: Any, row: Any, scale: Any) -> None:
    """target += scale × matrix @ row."""
    elements, height, width = matrix
    top = 0
    while top < height:
        dots = simd.fill(plan.real(0), TALL, plan.lanes)
        at = 0
        while True:
            rows = simd.load_rows_first(
                elements, top * width + at, width - at, width, TALL, plan.lanes
            )
            dots += rows * simd.load_first(row, at, width - at, plan.lanes)
            at += plan.lanes
            if plan.is_narrow or at >= width:
                break
        simd.scatter_add(target, (0,), top, height - top, simd.sum_each_row(dots) * scale)
        top = next_rolled(top + TALL - 1)


@helper
def _open(job: Any, item: int) -> Any:
    """A listed entry's number, its matrix, and where its two rows start."""
    (slices, stride, _), middle, last, records, _ = job
    entry = item & ENTRY
    matrix = slices[(item >> 32) * stride :], middle[2], last[2]
    return entry, matrix, records[3 * entry + 1] * middle[2], records[3 * entry + 2] * last[2]


@subroutine
def score_singles(plan: Any, job: Any, singles: Any) -> None:
    _, middle, last, _, scores = job
    number = 0
    while number < singles[1]:
        entry, matrix, middle_at, last_at = _open(job, singles[0][number])
        total = simd.fill(plan.real(0), 1, plan.lanes)
        at = 0
        while True:
            values = simd.load_first(last[0], last_at + at, last[2] - at, plan.lanes)
            total += values * times_matrix(plan, middle[0][middle_at:], matrix, at)
            at += plan.lanes
            if plan.is_narrow or at >= last[2]:
                break
        scores[entry] = simd.total(total)
        number = number + 1


@subroutine
def differentiate_singles(plan: Any, job: Any, singles: Any) -> None:
    """Add to the gradients of both sides."""
    _, middle, last, _, slopes = job
    number = 0
    while number < singles[1]:
        entry, matrix, middle_at, last_at = _open(job, singles[0][number])
        if middle[1].size:
            add_matrix_times(plan, middle[1][middle_at:], matrix, last[0][last_at:], slopes[entry])
        at = 0
        number = number + 1
        while last[1].size:
            product = times_matrix(plan, middle[0][middle_at:], matrix, at) * slopes[entry]
            simd.scatter_add(last[1], (last_at,), at, last[2] - at, product)
            at += plan.lanes
            if plan.is_narrow or at >= last[2]:
                break


@subroutine
def sum_outer_products(plan: Any, job: Any, groups: Any, bounds: Any, spare: Any) -> None:
    """Replace the listed groups' matrices with their gradients. `spare` has room for a column.

    Whole tiles are stored, in such an order that what runs past a row is later overwritten.
    """
    (slices, stride, width), middle, last, records, slopes = job
    for number in range(groups[1]):
        group = groups[0][number]
        at = 0 if plan.is_narrow else width - 1 & -plan.lanes
        while at >= 0:
            top = 0
            while top < middle[2]:
                tile = simd.fill(plan.real(0), TALL, plan.lanes)
                entry = bounds[group] - bounds[0]
                while entry < bounds[group + 1] - bounds[0]:
                    middle_at = records[3 * entry + 1] * middle[2]
                    last_at = records[3 * entry + 2] * width
                    scales = simd.load_first(middle[0], middle_at + top, middle[2] - top, TALL)
                    simd.store(spare, 0, scales * slopes[entry])
                    values = simd.load_first(last[0], last_at + at, width - at, plan.lanes)
                    tile += simd.column(spare, 0, 1, TALL) * values
                    entry = next_rolled(entry)
                corner = group * stride + top * width + at
                simd.store_rows_first(slices, corner, plan.lanes, width, middle[2] - top, tile)
                top = next_rolled(top + TALL - 1)
            at -= plan.lanes
