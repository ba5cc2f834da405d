"""The float64 product of a large matrix and a thin one.

BLAS first copies the large one into blocks, which takes longer than the arithmetic. This reads it
once, where it lies, and gives the same bits on any number of threads.
"""

from typing import Any

import numpy as np
from numba import float64

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import address, prefetch, span
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, MOST_TASKS, next_task
from fasttucker.kernels.cpu.runtime.team import run_team

_LANES = simd.lanes_of(float64)
_LINE = 8  # Elements in a cache line.
_LEAST_SIZE = 2**15  # Of the large matrix. A smaller one stays in the cache, where BLAS is as fast.


@helper
def _add_tile(plan: Any, left: Any, right: Any, out: Any, sizes: Any, height: int) -> None:
    """Add to `height` rows of the result, over `steps` of the depth, in `count` columns."""
    depth, columns, steps, count, ahead = sizes
    tile = simd.load_rows_first(out, 0, count, columns, height, plan.width)
    if count >= plan.width:
        for k in range(steps):
            # Ask for the large matrix's next block meanwhile, a little in each step.
            if plan.left_is_large:
                prefetch(left, ahead + k % height * depth + k // height * _LINE)
            else:
                for at in range(0, plan.width, _LINE):
                    prefetch(right, ahead + k * columns + at)
            tile += simd.column(left, k, depth, height) * simd.load(right, k * columns, plan.width)
    else:
        for k in range(steps):
            row = simd.load_first(right, k * columns, count, plan.width)
            tile += simd.column(left, k, depth, height) * row
    simd.store_rows_first(out, 0, count, columns, height, tile)


@subroutine
def _multiply_block(plan: Any, left: Any, right: Any, out: Any, sizes: Any) -> None:
    depth, columns, block_rows, block_columns = sizes
    whole = block_rows - block_rows % plan.height
    for row in range(block_rows):
        for column in range(block_columns):
            out[row * columns + column] = 0
    for k in range(0, depth, plan.steps):
        steps = min(plan.steps, depth - k)
        ahead = plan.height * depth if plan.left_is_large else steps * columns
        for column in range(0, block_columns, plan.width):
            source = right[k * columns + column :]
            own = depth, columns, steps, block_columns - column, ahead
            for row in range(0, whole, plan.height):
                target = out[row * columns + column :]
                _add_tile(plan, left[row * depth + k :], source, target, own, plan.height)
            for row in range(whole, block_rows):
                _add_tile(
                    plan, left[row * depth + k :], source, out[row * columns + column :], own, 1
                )


@subroutine
def _multiply(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    left = span(job[0], float64)
    right = span(job[1], float64)
    out = span(job[2], float64)
    rows, depth, columns, blocks, tasks = job[3]
    down = -(-rows // plan.block_rows)
    across = -(-columns // plan.block_columns)
    ticket = next_task(seat, (tasks, 0), 1, FIRST)
    while ticket[0] >= 0:
        for block in range(ticket[2] * blocks // tasks, (ticket[2] + 1) * blocks // tasks):
            matrix = block // (down * across)
            row = block // across % down * plan.block_rows
            column = block % across * plan.block_columns
            size = min(plan.block_rows, rows - row), min(plan.block_columns, columns - column)
            source = right[matrix * depth * columns + column :]
            target = out[(matrix * rows + row) * columns + column :]
            _multiply_block(plan, left[row * depth :], source, target, (depth, columns, *size))
        ticket = next_task(seat, (tasks, 0), 1, ticket)


# Tiles fit 16 registers. A block's share of the large matrix stays in the second-level cache.
_LARGE_LEFT = Plan(
    work=_multiply,
    left_is_large=True,
    height=8,
    width=_LANES,
    steps=512,
    block_rows=32,
    block_columns=64,
)
_LARGE_RIGHT = Plan(
    work=_multiply,
    left_is_large=False,
    height=4,
    width=3 * _LANES,
    steps=16,
    block_rows=64,
    block_columns=384,
)


def thin_product(left: np.ndarray, right: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """left @ right, for a matrix on the left, and a matrix or a stack of them on the right.

    `out` is contiguous, and has the result's size and dtype.
    """
    rows, depth = left.shape
    columns = right.shape[-1]
    shape = *right.shape[:-2], rows, columns
    out = np.empty(shape, left.dtype) if out is None else out.reshape(shape)
    fits = left.dtype == right.dtype == out.dtype == np.float64 and right.shape[-2] == depth
    if not fits or max(left.size, right.size) < _LEAST_SIZE:
        return np.matmul(left, right, out=out)
    plan = _LARGE_LEFT if left.size > right.size else _LARGE_RIGHT
    left = np.ascontiguousarray(left)
    right = np.ascontiguousarray(right)
    blocks = -(-rows // plan.block_rows) * -(-columns // plan.block_columns)
    blocks *= right.size // (depth * columns)
    tasks = min(MOST_TASKS, blocks)
    job = address(left), address(right), address(out), (rows, depth, columns, blocks, tasks)
    run_team(plan, job, tasks, 0)
    return out
