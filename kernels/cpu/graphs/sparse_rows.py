"""Gathering and scattering rows along a graph's edges.

`graph` is (starts, columns, weights). `edges` is (first, end, upcoming), where the rows of as many
edges from `upcoming` on are prefetched.
"""

import functools
from typing import Any

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, prefetch
from fasttucker.kernels.cpu.runtime.plan import Plan


@functools.cache
def row_plan(width: int, real: Any) -> Plan:
    panel = 8 * simd.lanes_of(real)  # Longer rows are taken in pieces that stay in registers.
    last = (width - 1) % panel + 1
    return Plan(
        real=real,
        itemsize=real.bitwidth // 8,
        lanes=simd.lanes_of(real),
        width=width,
        panel=panel if width > panel else last,
        last_panel=last,
    )


@helper
def _prefetch_piece(plan: Any, table: Any, at: int, width: int) -> None:
    line = CACHE_LINE // plan.itemsize
    for offset in range(0, width, line):
        prefetch(table, at + offset)
    if plan.width % line and line % plan.width:  # Such rows may end in one more line.
        prefetch(table, at + width - 1)


@helper
def _gather_piece(plan: Any, source: Any, graph: Any, edges: Any, width: int) -> Any:
    _, columns, weights = graph
    summed = simd.fill(plan.real(0), 1, width)
    edge, end, upcoming = edges
    ahead = min(upcoming - edge, columns.size - end)
    while edge < end:
        _prefetch_piece(plan, source, columns[edge + ahead] * plan.width, width)
        summed += simd.load(source, columns[edge] * plan.width, width) * weights[edge]
        edge = next_rolled(edge)
    return summed


@helper
def gather_edges(plan: Any, target: Any, source: Any, graph: Any, edges: Any) -> None:
    """Write the weighted sum of the rows of `source` that the edges point at."""
    last = plan.width - plan.last_panel
    for at in range(0, last, plan.panel):
        simd.store(target, at, _gather_piece(plan, source[at:], graph, edges, plan.panel))
    simd.store(target, last, _gather_piece(plan, source[last:], graph, edges, plan.last_panel))


@helper
def _scatter_piece(plan: Any, target: Any, row: Any, graph: Any, edges: Any, width: int) -> None:
    _, columns, weights = graph
    piece = simd.load(row, 0, width)
    edge, end, upcoming = edges
    ahead = min(upcoming - edge, columns.size - end)
    while edge < end:
        _prefetch_piece(plan, target, columns[edge + ahead] * plan.width, width)
        simd.add_to(target, columns[edge] * plan.width, piece * weights[edge])
        edge = next_rolled(edge)


@helper
def scatter_edges(plan: Any, target: Any, row: Any, graph: Any, edges: Any) -> None:
    """Add `row`, weighted, to the rows of `target` that the edges point at."""
    last = plan.width - plan.last_panel
    for at in range(0, last, plan.panel):
        _scatter_piece(plan, target[at:], row[at:], graph, edges, plan.panel)
    _scatter_piece(plan, target[last:], row[last:], graph, edges, plan.last_panel)


@helper
def copy_through_relu(plan: Any, target: Any, source: Any, count: int, relu: bool) -> None:
    for at in range(0, count, plan.lanes):
        value = simd.load_first(source, at, count - at, plan.lanes)
        simd.store_first(
            target, at, count - at, simd.if_less(value, 0, 0, value) if relu else value
        )


@helper
def copy_where_active(plan: Any, target: Any, source: Any, output: Any, count: int) -> None:
    """The gradient of a ReLU whose result was `output`."""
    for at in range(0, count, plan.lanes):
        value = simd.load_first(source, at, count - at, plan.lanes)
        result = simd.load_first(output, at, count - at, plan.lanes)
        # A result that is not positive is 0 or NaN, and so is its gradient.
        simd.store_first(target, at, count - at, simd.if_less(0, result, value, result))
