"""Register-tiled products of a block of rows with a small matrix, at widths known at run time.

A block is the kernel's own memory: its rows are `padded` to whole vectors, and it has room for
whole tiles of `TILE_HEIGHT` rows. All else is read and written exactly.
"""

from typing import Any

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine

TILE_HEIGHT = 8


@helper
def padded(plan: Any, width: int) -> int:
    return -(-width // plan.lanes) * plan.lanes


@helper
def _tile(plan: Any, left: Any, strides: Any, right: Any, depth: int, count: int) -> Any:
    row_stride, depth_stride, right_stride = strides
    tile = simd.fill(plan.real(0), TILE_HEIGHT, plan.lanes)
    for k in range(depth):
        scales = simd.column(left, k * depth_stride, row_stride, TILE_HEIGHT)
        tile += scales * simd.load_first(right, k * right_stride, count, plan.lanes)
    return tile


@subroutine
def multiply(
    plan: Any, out: Any, block: Any, matrix: Any, count: int, depth: int, width: int
) -> None:
    """The block `out` = block @ matrix, for a depth × width matrix and `count` rows."""
    strides = padded(plan, depth), 1, width
    out_stride = padded(plan, width)
    for at in range(0, width, plan.lanes):
        for row in range(0, count, TILE_HEIGHT):
            tile = _tile(plan, block[row * strides[0] :], strides, matrix[at:], depth, width - at)
            simd.store_rows(out, row * out_stride + at, out_stride, tile)


@subroutine
def add_transposed_product(
    plan: Any, matrix: Any, shape: Any, block: Any, right: Any, stride: int, count: int
) -> None:
    """matrix += blockᵀ @ right, where both have `count` rows, and right's lie `stride` apart."""
    height, width = shape
    strides = 1, padded(plan, height), stride
    for at in range(0, width, plan.lanes):
        for row in range(0, height, TILE_HEIGHT):
            tile = _tile(plan, block[row:], strides, right[at:], count, width - at)
            simd.add_rows_first(matrix, row * width + at, width - at, width, height - row, tile)


@helper
def transpose_into(target: Any, source: Any, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(columns):
            target[column * rows + row] = source[row * columns + column]
