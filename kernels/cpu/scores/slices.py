"""The core's products with a block of rows of mode 0, each of which gives a slice of the core.

`core` is (its elements, its depth, the size of a slice). `rows` holds the block's rows as columns,
`BLOCK` apart. `slices` is (their elements, their stride, how many), with room for whole tiles.
"""

from typing import Any

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled, subroutine
from fasttucker.kernels.cpu.runtime.memory import carve
from fasttucker.kernels.cpu.runtime.plan import Plan

BLOCK = 32  # So many slices amortise a pass over the core.
HEIGHT = simd.REGISTERS // 4  # With two registers across, half of all are accumulators.
_DOTS = 4  # Rows of the core that are multiplied with `_DOT_SLICES` slices at once.
_DOT_SLICES = simd.REGISTERS // 8
_DOT_COUNT = _DOTS * _DOT_SLICES


def slice_plan(real: Any) -> Plan:
    return Plan(real=real, lanes=simd.lanes_of(real), panel=2 * simd.lanes_of(real))


def slice_stride(size: int, real: Any) -> int:
    lanes = simd.lanes_of(real)
    stride = -(-size // (2 * lanes)) * 2 * lanes
    return stride + lanes * (stride % 256 == 0)  # Or all slices would share a few cache sets.


@helper
def _product(plan: Any, left: Any, strides: Any, right: Any, depth: int, count: int) -> Any:
    """`strides` is left's down the tile, and left's and right's along the depth."""
    tile = simd.fill(plan.real(0), HEIGHT, plan.panel)
    k = 0
    while k < depth:
        scales = simd.column(left, k * strides[1], strides[0], HEIGHT)
        tile += scales * simd.load_first(right, k * strides[2], count, plan.panel)
        k = next_rolled(k)
    return tile


@subroutine
def pick_rows(plan: Any, rows: Any, factor: Any, depth: int, picks: Any, count: int) -> None:
    """Copy rows of `factor` to `rows`. Zeros fill the last tile, for which `picks` is valid too."""
    for top in range(0, count, HEIGHT):
        starts = simd.row_starts(picks, top, 1, depth, HEIGHT)
        for at in range(0, depth, HEIGHT):
            columns = simd.transpose(simd.gather_rows(factor, starts, at, depth - at, HEIGHT))
            simd.store_rows(rows, at * BLOCK + top, BLOCK, columns)
    for k in range(depth if count % HEIGHT else 0):
        simd.store_first(
            rows, k * BLOCK + count, -count % HEIGHT, simd.fill(plan.real(0), 1, HEIGHT)
        )


@subroutine
def make_slices(plan: Any, core: Any, rows: Any, slices: Any) -> None:
    elements, depth, size = core
    out, stride, count = slices
    for at in range(0, size, plan.panel):
        for top in range(0, count, HEIGHT):
            tile = _product(plan, rows[top:], (1, BLOCK, size), elements[at:], depth, size - at)
            simd.store_rows(out, top * stride + at, stride, tile)


@subroutine
def fold_into_core(plan: Any, grad: Any, depth: int, size: int, rows: Any, slices: Any) -> None:
    """Here, and in `fold_into_rows`, the slices have been replaced with their gradients."""
    values, stride, count = slices
    for at in range(0, size, plan.panel):
        for top in range(0, depth, HEIGHT):
            left = rows[top * BLOCK :]
            tile = _product(plan, left, (BLOCK, 1, stride), values[at:], count, size - at)
            simd.add_rows_first(grad, top * size + at, size - at, size, depth - top, tile)


@helper
def _products(
    plan: Any, slices: Any, stride: int, core: Any, starts: Any, at: int, count: int
) -> Any:
    return simd.row_products(
        simd.load_rows_first(slices, at, count, stride, _DOT_SLICES, plan.lanes),
        simd.gather_rows(core, starts, at, count, plan.lanes),
    )


@subroutine
def fold_into_rows(plan: Any, core: Any, grad: Any, picks: Any, slices: Any, memory: Any) -> None:
    """`picks` is valid for whole tiles, and the slices that pad them are zero."""
    elements, depth, size = core
    values, stride, count = slices
    sums, _ = carve(memory, _DOT_COUNT, plan.real)
    for top in range(0, depth, _DOTS):
        starts = simd.clamped_starts(top, depth - 1, size, _DOTS)
        for first in range(0, count, _DOT_SLICES):
            own = values[first * stride :]
            at = 0
            dots = simd.fill(plan.real(0), _DOT_COUNT, plan.lanes)
            while at + plan.lanes <= size:
                dots += _products(plan, own, stride, elements, starts, at, plan.lanes)
                at = next_rolled(at + plan.lanes - 1)
            if at < size:
                dots += _products(plan, own, stride, elements, starts, at, size - at)
            simd.store(sums, 0, simd.sum_each_row(dots))
            targets = simd.row_starts(picks, first, 1, depth, _DOT_SLICES)
            tile = simd.load_rows(sums, 0, _DOTS, _DOT_SLICES, _DOTS)
            simd.scatter_add(grad, targets, top, depth - top, tile)
