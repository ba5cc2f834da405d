"""Register-tiled products of small matrices whose widths are known at compile time."""

from typing import Any

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.plan import Plan

# Two registers across and this many rows keep half the registers as accumulators.
TILE_HEIGHT = simd.REGISTERS // 4


def split_evenly(size: int, limit: int) -> tuple[int, int]:
    """The length of the pieces, and of the last one, when `size` is cut into the fewest pieces."""
    pieces = -(-size // limit)
    piece = -(-size // pieces)
    return piece, size - (size - 1) // piece * piece


def matrix_plan(rows: int, columns: int, real: Any) -> Plan:
    """For `multiply` and `add_transposed_product` with a rows × columns `matrix`."""
    height, last_height = split_evenly(rows, TILE_HEIGHT)
    panel = 2 * simd.lanes_of(real)
    last_panel = (columns - 1) % panel + 1
    return Plan(
        real=real,
        rows=rows,
        columns=columns,
        height=height,
        last_height=last_height,
        panel=panel if columns > panel else last_panel,  # One width compiles faster than two.
        last_panel=last_panel,
    )


@helper
def _product_tile(
    out: Any, left: Any, right: Any, layout: Any, zero: Any, height: int, width: int
) -> None:
    row_stride, depth_stride, depth, columns, accumulate = layout
    tile = simd.fill(zero, height, width)
    if accumulate:
        tile = simd.load_rows(out, 0, columns, height, width)
    for k in range(depth):
        scales = simd.column(left, k * depth_stride, row_stride, height)
        tile += scales * simd.load(right, k * columns, width)
    simd.store_rows(out, 0, columns, tile)


@helper
def _product(
    plan: Any, out: Any, left: Any, right: Any, rows: int, layout: Any, height: int
) -> None:
    row_stride, columns, zero = layout[0], plan.columns, plan.real(0)
    last = columns - plan.last_panel
    for at in range(0, last, plan.panel):
        for row in range(0, rows, height):
            target, source = out[row * columns + at :], left[row * row_stride :]
            _product_tile(target, source, right[at:], layout, zero, height, plan.panel)
    for row in range(0, rows, height):
        target, source = out[row * columns + last :], left[row * row_stride :]
        _product_tile(target, source, right[last:], layout, zero, height, plan.last_panel)


@subroutine
def multiply(plan: Any, out: Any, left: Any, matrix: Any, count: int) -> None:
    """out = left @ matrix for `count` rows, rounded up to `TILE_HEIGHT`: both need that room."""
    for at in range(count * plan.rows, -(-count // TILE_HEIGHT) * TILE_HEIGHT * plan.rows):
        left[at] = 0
    _product(
        plan, out, left, matrix, count, (plan.rows, 1, plan.rows, plan.columns, 0), TILE_HEIGHT
    )


@subroutine
def add_transposed_product(plan: Any, matrix: Any, left: Any, right: Any, count: int) -> None:
    """matrix += leftᵀ @ right, where both have `count` rows."""
    layout, top = (1, plan.rows, count, plan.columns, 1), plan.rows - plan.last_height
    _product(plan, matrix, left, right, top, layout, plan.height)
    bottom, height = matrix[top * plan.columns :], plan.last_height
    _product(plan, bottom, left[top:], right, height, layout, height)


@helper
def transpose_into(target: Any, source: Any, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(columns):
            target[column * rows + row] = source[row * columns + column]
