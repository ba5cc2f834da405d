"""The kernel of a graph convolution and of its gradients, at widths known at run time."""

from typing import Any

from numba import int32, int64

from fasttucker.kernels.cpu.graphs.matmul import (
    add_transposed_product,
    multiply,
    padded,
    transpose_into,
)
from fasttucker.kernels.cpu.graphs.sparse_rows import edges_ahead, gather_edges
from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, carve, spans
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, next_task

SEGMENT = 4096  # Edges. A hub's whole segments are summed beforehand, by any thread.
_BLOCK = 64  # Rows that are summed and then multiplied while in the cache.
_ROW_COST = 8  # In edges.


def scratch_bytes(plan: Plan, width: int, out_width: int, has_weight: bool) -> int:
    size = (_BLOCK + 2) * (width + out_width + 2 * plan.panel) + has_weight * width * out_width
    return int(size * plan.itemsize + 4 * CACHE_LINE)


@helper
def _first_row_after(starts: Any, work: int, row_cost: int) -> int:
    """The first row with starts[row] + row × row_cost ≥ work."""
    low, high = 0, starts.size - 1
    while low < high:
        middle = (low + high) >> 1
        below = starts[middle] + middle * row_cost < work
        low, high = (middle + 1, high) if below else (low, middle)
    return low


@subroutine
def _sum_long_run(plan: Any, graph: Any, source: Any, edge: int, end: int, target: Any) -> None:
    """Add the sum of some of a hub's edges to `target`."""
    for at in range(0, source[1], plan.panel):
        summed = gather_edges(plan, graph, source, at, edge, end)
        summed += simd.load_first(target, at, source[1] - at, plan.panel)
        simd.store_first(target, at, source[1] - at, summed)


@subroutine
def _sum_rows(
    plan: Any, graph: Any, source: Any, top: int, count: int, segments: Any, block: Any
) -> None:
    starts, width = graph[0], source[1]
    stride, has_hub = padded(plan, width), starts[top + count] - starts[top] >= SEGMENT
    for at in range(0, width, plan.panel):
        for row in range(count):
            begin, end = starts[top + row], starts[top + row + 1]
            if has_hub and -(-begin // SEGMENT) < end // SEGMENT:
                end = -(-begin // SEGMENT) * SEGMENT
            summed = gather_edges(plan, graph, source, at, begin, end)
            simd.store_first(block, row * stride + at, stride - at, summed)
    for row in range(count if has_hub else 0):
        begin, end, target = starts[top + row], starts[top + row + 1], block[row * stride :]
        if -(-begin // SEGMENT) < end // SEGMENT:
            _sum_long_run(plan, graph, source, end // SEGMENT * SEGMENT, end, target)
            for segment in range(-(-begin // SEGMENT), end // SEGMENT):
                _add(plan, target, segments[segment * width :], width)


@subroutine
def _add(plan: Any, target: Any, source: Any, count: int) -> None:
    for at in range(0, count, plan.lanes):
        piece = simd.load_first(source, at, count - at, plan.lanes)
        piece += simd.load_first(target, at, count - at, plan.lanes)
        simd.store_first(target, at, count - at, piece)


@subroutine
def convolve(plan: Any, job: Any, seat: Any, free: Any) -> None:
    """With T = R source: out = act(T weight), and products = partnerᵀ T.

    Empty arrays are skipped. With a `gate`, the source is first masked by it into `masked`.
    `segments` starts as zeros, for their sums and then each task's part of the products.
    """
    arrays, (width, out_width, tasks, relu, transposed) = job
    given, starts, columns = (
        spans(arrays, plan.real),
        spans(arrays, int64)[9],
        spans(arrays, int32)[10],
    )
    source, gate, masked, weight, out = given[1], given[2], given[3], given[4], given[5]
    partner, products, segments = given[6], given[7], given[8]
    graph = starts, columns, given[0]
    stride, out_stride, area = padded(plan, width), padded(plan, out_width), width * out_width
    parts = segments[columns.size // SEGMENT * width :]
    rows = masked if gate.size else source, width, edges_ahead(plan, source.size)
    summed, free = carve(free, (_BLOCK + 1) * stride, plan.real)
    multiplied, free = carve(free, _BLOCK * out_stride, plan.real)
    if transposed and weight.size:
        weight, free = carve(free, weight.size, plan.real)
        transpose_into(weight, given[4], out_width, width)
    phases = (
        tasks if gate.size else 0,
        min(tasks, columns.size // SEGMENT),
        tasks,
        min(1, products.size),
    )
    ticket = FIRST
    while True:
        ticket = next_task(seat, phases, 1, ticket)
        number, phase, task, _ = ticket
        if number < 0:
            return
        if phase == 0:
            begin, end = (
                task * (starts.size - 1) // tasks * width,
                (task + 1) * (starts.size - 1) // tasks * width,
            )
            for at in range(begin, end, plan.lanes):
                slope = simd.load_first(source, at, end - at, plan.lanes)
                result = simd.load_first(gate, at, end - at, plan.lanes)
                # A result that is not positive is 0 or NaN, and so is its gradient.
                simd.store_first(masked, at, end - at, simd.if_less(0, result, slope, result))
        elif phase == 1:
            for segment in range(task, columns.size // SEGMENT, phases[1]):
                begin, end, target = (
                    segment * SEGMENT,
                    (segment + 1) * SEGMENT,
                    segments[segment * width :],
                )
                if starts[_first_row_after(starts, begin + 1, 0)] >= end:
                    _sum_long_run(plan, graph, rows, begin, end, target)
        elif phase == 2:
            part, work = parts[task * area :], columns.size + _ROW_COST * (starts.size - 1)
            end = _first_row_after(starts, (task + 1) * work // tasks, _ROW_COST)
            for top in range(
                _first_row_after(starts, task * work // tasks, _ROW_COST), end, _BLOCK
            ):
                count = min(_BLOCK, end - top)
                _sum_rows(plan, graph, rows, top, count, segments, summed)
                if products.size:
                    add_transposed_product(
                        plan,
                        part,
                        (width, out_width),
                        summed,
                        partner[top * out_width :],
                        out_width,
                        count,
                    )
                if out.size and weight.size:
                    multiply(plan, multiplied, summed, weight, count, width, out_width)
                results = multiplied if weight.size else summed
                for at in range(0, out_width if out.size else 0, plan.lanes):
                    for row in range(count):
                        result = simd.load(results, row * out_stride + at, plan.lanes)
                        result = simd.if_less(result, 0, 0, result) if relu else result
                        simd.store_first(out, (top + row) * out_width + at, out_width - at, result)
        else:
            for other in range(1, tasks):
                _add(plan, parts, parts[other * area :], area)
            transpose_into(products, parts, width, out_width)
