"""Gathering and scattering rows along a graph's edges, at widths known at run time.

`graph` is (starts, columns, weights). Its columns pick rows of `width` elements from a table. Where
a plan has `scales`, the weights belong to those rows and not to the edges.
"""

import functools
from typing import Any

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, prefetch
from fasttucker.kernels.cpu.runtime.plan import Plan

_TALL = 4  # Edges whose sums do not wait for each other.
_LINES_AHEAD = 256  # With 32, a table of a few megabytes took half as long again.
_CACHED_BYTES = 2**16  # A larger table may lie in another core's cache, which can be as far.


@functools.cache
def _plan(work: Any, panel: int, is_ragged: bool, scales: bool, real: Any) -> Plan:
    lanes = simd.lanes_of(real)
    itemsize = real.bitwidth // 8
    shape = {"lanes": lanes, "panel": panel, "is_ragged": is_ragged}
    return Plan(work=work, real=real, itemsize=itemsize, scales=scales, **shape)


def row_plan(work: Any, width: int, real: Any, scales: bool = False) -> Plan:
    """Rows are taken in panels of a few vectors, which stay in registers."""
    lanes = simd.lanes_of(real)
    step = lanes // 2 if simd.VECTOR_BYTES > 32 else lanes  # A wider one meets more cache lines.
    panel = min(-(-width // step) * step, simd.REGISTERS // 8 * lanes)
    return _plan(work, panel, width % panel > 0 or panel % lanes > 0, scales, real)


@helper
def edges_ahead(plan: Any, size: int) -> int:
    """How far to prefetch in a table of `size` elements."""
    if size * plan.itemsize <= _CACHED_BYTES:
        return 0
    return _LINES_AHEAD * CACHE_LINE // max(CACHE_LINE, plan.panel * plan.itemsize)


@helper
def _prefetch_panel(plan: Any, table: Any, at: int, count: int) -> None:
    for offset in range(0, plan.panel, CACHE_LINE // plan.itemsize):
        prefetch(table, at + offset)
    if plan.is_ragged:  # Such rows may end in one more line.
        prefetch(table, at + min(count, plan.panel) - 1)


@helper
def gather_edges(plan: Any, graph: Any, source: Any, at: int, edge: int, end: int) -> Any:
    """A panel of the weighted sum of the edges' rows. `source` is (table, width, `edges_ahead`)."""
    _, columns, weights = graph
    table, width, ahead = source
    sums = simd.fill(plan.real(0), _TALL, plan.panel)
    ahead = min(ahead, columns.size - end)
    count = width - at if plan.is_ragged else plan.panel
    while edge + _TALL <= end:
        for later in range(_TALL if ahead else 0):
            _prefetch_panel(plan, table, columns[edge + ahead + later] * width + at, count)
        starts = simd.row_starts(columns, edge, 1, width, _TALL)
        rows = simd.gather_rows(table, starts, at, count, plan.panel)
        if plan.scales:
            sums += rows * simd.gather_column(
                weights, simd.row_starts(columns, edge, 1, 1, _TALL), 0
            )
        else:
            sums += rows * simd.column(weights, edge, 1, _TALL)
        edge = next_rolled(edge + _TALL - 1)
    summed = simd.sum_rows(sums)
    while edge < end:
        if ahead:
            _prefetch_panel(plan, table, columns[edge + ahead] * width + at, count)
        row = simd.load_first(table, columns[edge] * width + at, count, plan.panel)
        summed += row * weights[columns[edge] if plan.scales else edge]
        edge = next_rolled(edge)
    return summed


@helper
def scatter_edges(
    plan: Any, graph: Any, target: Any, at: int, edge: int, end: int, panel: Any
) -> None:
    """Add the weighted `panel` to some edges' rows. `target` is as `gather_edges`' source."""
    _, columns, weights = graph
    table, width, ahead = target
    count = width - at if plan.is_ragged else plan.panel
    ahead = min(ahead, columns.size - end)
    while edge < end:
        _prefetch_panel(plan, table, columns[edge + ahead] * width + at, count)
        place = columns[edge] * width + at
        summed = (
            simd.load_first(table, place, count, plan.panel)
            + panel * weights[columns[edge] if plan.scales else edge]
        )
        simd.store_first(table, place, count, summed)
        edge = next_rolled(edge)
