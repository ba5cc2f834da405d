"""The kernel of a graph convolution and of its gradients, at widths known at run time."""

import math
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
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, carve, span, spans
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, next_task

SEGMENT = 4096  # Edges. A hub's whole segments are summed beforehand, by any thread.
_BLOCK = 64  # Rows that are summed and then multiplied while in the cache.
_ROW_COST = 8  # In edges.


def scratch_bytes(plan: Plan, width: int, out_width: int, has_weight: bool) -> int:
    size = (_BLOCK + 1) * (width + out_width + 2 * plan.lanes) + has_weight * width * out_width
    return int(size * plan.itemsize + 4 * CACHE_LINE)


@helper
def _first_row_after(starts: Any, work: int, row_cost: int) -> int:
    """The first row with starts[row] + row × row_cost ≥ work."""
    low = 0
    high = starts.size - 1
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
    starts = graph[0]
    width = source[1]
    stride = padded(plan, width)
    has_hub = starts[top + count] - starts[top] >= SEGMENT
    for at in range(0, width, plan.panel):
        for row in range(count):
            begin = starts[top + row]
            end = starts[top + row + 1]
            if has_hub and -(-begin // SEGMENT) < end // SEGMENT:
                end = -(-begin // SEGMENT) * SEGMENT
            summed = gather_edges(plan, graph, source, at, begin, end)
            simd.store_first(block, row * stride + at, stride - at, summed)
    for row in range(count if has_hub else 0):
        begin = starts[top + row]
        end = starts[top + row + 1]
        target = block[row * stride :]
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
def _mask(plan: Any, target: Any, source: Any, gate: Any, begin: int, end: int) -> None:
    """The gradient of a ReLU. A result that is not positive is 0 or NaN, and so is its gradient."""
    for at in range(begin, end, plan.lanes):
        slope = simd.load_first(source, at, end - at, plan.lanes)
        result = simd.load_first(gate, at, end - at, plan.lanes)
        simd.store_first(target, at, end - at, simd.if_less(0, result, slope, result))


@helper
def _finish_block(plan: Any, out: Any, sums: Any, weight: Any, shape: Any, free: Any) -> None:
    count, width, out_width, relu = shape
    stride = padded(plan, out_width)
    results = sums
    if weight.size:
        results, _ = carve(free, _BLOCK * stride, plan.real)
        multiply(plan, results, sums, weight, count, width, out_width)
    floor = plan.real(0 if relu else -math.inf)
    for at in range(0, out_width, plan.lanes):
        for row in range(count):
            result = simd.load(results, row * stride + at, plan.lanes)
            result = simd.if_less(result, floor, 0, result)
            simd.store_first(out, row * out_width + at, out_width - at, result)


@subroutine
def convolve(plan: Any, job: Any, seat: Any, free: Any) -> None:
    """With T = R source: out = act(T weight), and products = partnerᵀ T.

    Empty arrays are skipped. A `gate` first masks the source, into `masked`.
    `segments` starts as zeros, for their sums and each task's products.
    """
    directory, (width, out_width, tasks, relu, transposed) = job
    arrays = span(directory, int64)
    given = spans(arrays, plan.real)
    starts = spans(arrays, int64)[9]
    source = given[1]
    gate = given[2]
    masked = given[3]
    weight = given[4]
    out = given[5]
    partner = given[6]
    products = given[7]
    segments = given[8]
    columns = spans(arrays, int32)[10]
    graph = starts, columns, given[0]
    area = width * out_width
    whole = columns.size // SEGMENT
    parts = segments[whole * width :]
    work = columns.size + _ROW_COST * (starts.size - 1)
    phases = min(tasks, masked.size), min(tasks, whole), tasks, min(1, products.size)
    sums, free = carve(free, (_BLOCK + 1) * padded(plan, width), plan.real)
    if transposed and weight.size:
        weight, free = carve(free, weight.size, plan.real)
        transpose_into(weight, given[4], out_width, width)
    rows = masked if gate.size else source, width, edges_ahead(plan, source.size)
    ticket = FIRST
    while True:
        ticket = next_task(seat, phases, 1, ticket)
        number, phase, task, _ = ticket
        if number < 0:
            return
        if phase == 0:
            piece = padded(plan, -(-gate.size // phases[0]))
            _mask(plan, masked, source, gate, task * piece, min(gate.size, (task + 1) * piece))
        elif phase == 1:
            for edge in range(task * SEGMENT, whole * SEGMENT, phases[1] * SEGMENT):
                if starts[_first_row_after(starts, edge + 1, 0)] >= edge + SEGMENT:
                    target = segments[edge // SEGMENT * width :]
                    _sum_long_run(plan, graph, rows, edge, edge + SEGMENT, target)
        elif phase == 2:
            first = _first_row_after(starts, task * work // tasks, _ROW_COST)
            end = _first_row_after(starts, (task + 1) * work // tasks, _ROW_COST)
            for top in range(first, end, _BLOCK):
                count = min(_BLOCK, end - top)
                _sum_rows(plan, graph, rows, top, count, segments, sums)
                if products.size:
                    part = parts[task * area :]
                    right = partner[top * out_width :]
                    shape = width, out_width
                    add_transposed_product(plan, part, shape, sums, right, out_width, count)
                if out.size:
                    sizes = count, width, out_width, relu
                    _finish_block(plan, out[top * out_width :], sums, weight, sizes, free)
        else:
            for other in range(1, tasks):
                _add(plan, parts, parts[other * area :], area)
            transpose_into(products, parts, width, out_width)
