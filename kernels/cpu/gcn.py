"""Graph convolution: one kernel for act(R h W) and, on R's transpose, for its gradients."""

import functools
from typing import Any

import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.graphs.sparse_rows import (
    copy_through_relu,
    copy_where_active,
    gather_edges,
    row_plan,
)
from fasttucker.kernels.cpu.runtime import memory
from fasttucker.kernels.cpu.runtime.jit import helper
from fasttucker.kernels.cpu.runtime.memory import carve, span, spans
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, MOST_TASKS, next_task
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.scores.layout import REALS
from fasttucker.kernels.cpu.scores.matmul import (
    add_transposed_product,
    matrix_plan,
    multiply,
    transpose_into,
)

_BLOCK = 64  # Rows that are aggregated and then multiplied while in the cache.
_SEGMENT = 4096  # Edges. A hub's whole segments are summed beforehand, by any thread.
_WIDEST_FUSED = 64  # Beyond this the product dominates, and BLAS has nothing to lose.
_EDGES_AHEAD = 32
_TASK_EDGES = 10_000


@helper
def _first_row_after(starts: Any, work: int, row_cost: int) -> int:
    """The first row with starts[row] + row × row_cost ≥ work."""
    low, high = 0, starts.size - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (
            (middle + 1, high) if starts[middle] + middle * row_cost < work else (low, middle)
        )
    return low


@helper
def _edges(first: int, end: int) -> Any:
    return first, end, first + _EDGES_AHEAD


@helper
def _aggregate(plan: Any, target: Any, source: Any, graph: Any, row: int, hubs: Any) -> None:
    segments, rest = hubs
    begin, end = graph[0][row], graph[0][row + 1]
    first, last = -(-begin // _SEGMENT), end // _SEGMENT
    gather_edges(
        plan, target, source, graph, _edges(begin, first * _SEGMENT if first < last else end)
    )
    if first < last:
        gather_edges(plan, rest, source, graph, _edges(last * _SEGMENT, end))
        for segment in range(first, last + 1):
            part = rest if segment == last else segments[segment * plan.width :]
            for at in range(plan.width):
                target[at] += part[at]


@helper
def convolve(plan: Any, job: Any, seat: Any, free: Any) -> None:
    """With T = R source: out = act(T weight), and each task's share of partnerᵀ T.

    Empty arrays are skipped. With a `gate`, the source is first masked by it into `masked`.
    """
    arrays, structure, tasks, relu, transposed = job
    given = spans(arrays, plan.real)
    source, gate, masked, weight, out = given[1], given[2], given[3], given[4], given[5]
    partner, products, segments = given[6], given[7], given[8]
    graph = span(structure[0], types.int64), span(structure[1], types.int32), given[0]
    starts, width, out_width = graph[0], plan.rows.width, plan.weight.columns
    summed, free = carve(free, _BLOCK * width, plan.real)
    multiplied, free = carve(free, _BLOCK * out_width, plan.real)
    rest, free = carve(free, width, plan.real)
    rows = masked if gate.size else source
    if transposed and weight.size:
        given_weight = weight
        weight, free = carve(free, weight.size, plan.real)
        transpose_into(weight, given_weight, out_width, width)
    phases, ticket = (tasks if gate.size else 0, min(tasks, segments.size), tasks), FIRST
    while True:
        ticket = next_task(seat, phases, 1, ticket)
        if ticket[0] < 0:
            return
        _, phase, task, _ = ticket
        if phase == 0:
            begin, end = task * gate.size // tasks, (task + 1) * gate.size // tasks
            copy_where_active(plan.rows, masked[begin:], source[begin:], gate[begin:], end - begin)
        elif phase == 1:
            for segment in range(task, graph[1].size // _SEGMENT, phases[1]):
                begin, end = segment * _SEGMENT, (segment + 1) * _SEGMENT
                if starts[_first_row_after(starts, begin + 1, 0)] >= end:
                    gather_edges(
                        plan.rows, segments[segment * width :], rows, graph, _edges(begin, end)
                    )
        else:
            product = products[task * width * out_width :]
            for at in range(width * out_width if products.size else 0):
                product[at] = 0
            work = graph[1].size + 8 * (starts.size - 1)
            end = _first_row_after(starts, (task + 1) * work // tasks, 8)
            for top in range(_first_row_after(starts, task * work // tasks, 8), end, _BLOCK):
                count, result = min(_BLOCK, end - top), summed
                for at in range(count):
                    _aggregate(
                        plan.rows, summed[at * width :], rows, graph, top + at, (segments, rest)
                    )
                if products.size:
                    left = partner[top * out_width :]
                    add_transposed_product(plan.product, product, left, summed, count)
                if out.size:
                    if weight.size:
                        multiply(plan.weight, multiplied, summed, weight, count)
                        result = multiplied
                    copy_through_relu(
                        plan.rows, out[top * out_width :], result, count * out_width, relu
                    )


@functools.cache
def _plan(width: int, out_width: int, real: Any) -> Plan:
    return Plan(
        work=convolve,
        real=real,
        rows=row_plan(width, real),
        weight=matrix_plan(width, out_width, real),
        product=matrix_plan(out_width, width, real),
    )


def _convolve(
    graph: tuple[Tensor, Tensor, Tensor],
    source: Tensor,
    weight: Tensor | None = None,
    relu: bool = False,
    gate: Tensor | None = None,
    partner: Tensor | None = None,
    wants_out: bool = True,
    transposed: bool = False,
) -> tuple[Any, Any]:
    row_starts, columns, edge_weights = graph
    (count, width), edges = source.shape, columns.shape[0]
    out_width = width if weight is None else weight.shape[0 if transposed else 1]
    tasks = max(1, min(MOST_TASKS, (edges + 8 * count) * -(-width // 16) // _TASK_EDGES))
    out = source.new_empty(count, out_width) if wants_out else None
    masked = None if gate is None else torch.empty_like(source)
    stack = (tasks, out_width, width) if tasks > 1 else (out_width, width)
    products = None if partner is None else source.new_empty(stack)
    segments = source.new_empty(edges // _SEGMENT, width) if edges >= _SEGMENT else None
    arrays = edge_weights, source, gate, masked, weight, out, partner, products, segments
    job = (
        memory.directory(arrays),
        (memory.address(row_starts), memory.address(columns)),
        tasks,
        bool(relu),
        transposed,
    )
    size = (_BLOCK + _WIDEST_FUSED + 1) * (
        width + out_width
    ) * source.itemsize + 4 * memory.CACHE_LINE
    run_team(_plan(width, out_width, REALS[source.dtype]), job, tasks, size)
    return out, products.sum(0) if products is not None and tasks > 1 else products


def propagate(
    row_starts: Tensor,
    columns: Tensor,
    edge_weights: Tensor,
    h: Tensor,
    weight: Tensor | None,
    relu: bool,
) -> Tensor:
    if weight is not None and max(weight.shape) > _WIDEST_FUSED:
        with torch.autocast("cpu", enabled=False):
            h, weight = h @ weight, None
    return _convolve((row_starts, columns, edge_weights), h, weight, relu)[0]


def backward(
    grad: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    edge_weights: Tensor,
    h: Tensor,
    weight: Tensor | None,
    output: Tensor | None,
    needs: tuple[bool, bool],
) -> tuple[Tensor | None, Tensor | None]:
    graph = row_starts, columns, edge_weights
    if weight is not None and max(weight.shape) <= _WIDEST_FUSED:
        partner = h if needs[1] else None
        return _convolve(graph, grad, weight, False, output, partner, needs[0], True)
    spread = _convolve(graph, grad, gate=output)[0]
    if weight is None:
        return spread, None
    with torch.autocast("cpu", enabled=False):
        return spread @ weight.T if needs[0] else None, h.T @ spread if needs[1] else None
