"""TGL's graph convolutions inside a fused step, on only the rows that the batch depends on.

The last layer is needed at the batch's rows, and each layer before it at the neighbours of the rows
of the one after. All other rows have no gradient, so the step equals one over the whole graph.

The first layer has by far the most rows, so it is cut into shares with gradients of their own. In
the other phases a task is a mode.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.graphs.sparse_rows import (
    copy_through_relu,
    copy_where_active,
    gather_edges,
    row_plan,
    scatter_edges,
)
from fasttucker.kernels.cpu.runtime import memory
from fasttucker.kernels.cpu.runtime.jit import helper, linked, next_rolled
from fasttucker.kernels.cpu.runtime.memory import carve, prefetch, spans
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.scores.matmul import (
    TILE_HEIGHT,
    add_transposed_product,
    matrix_plan,
    multiply,
    transpose_into,
)
from fasttucker.kernels.cpu.train.adam import touched_rows
from fasttucker.kernels.cpu.train.steps import FIRST_LAYER, FIRST_LAYER_BACK, LIST_ROWS, SCORE

_BLOCK = 64
# A mode's slots in the directory: these, then for each layer `_LAYER_SLOTS` more.
_STARTS, _COLUMNS, _WEIGHTS, _MARKS, _COUNTS, _LAYERS = range(6)
_ROWS, _INPUT, _OUTPUT, _OUTPUT_GRAD, _LAYER_SLOTS = range(5)


class GraphEncoder:
    """The buffers of every mode's layers. `outputs` and `output_grads` are what CP scores."""

    def __init__(self, factors: Sequence[Tensor], layers: int, real: Any) -> None:
        rank, dtype = factors[0].shape[1], factors[0].dtype
        self.plan = Plan(
            work=encode,
            real=real,
            rows=row_plan(rank, real),
            weight=matrix_plan(rank, rank, real),
        )
        self.scratch_bytes = (2 * _BLOCK + rank) * rank * dtype.itemsize + 3 * memory.CACHE_LINE
        self._buffers = []
        for factor in factors:
            rows = len(factor)
            kinds = [((rows,), torch.uint8), ((layers,), torch.int32)] + layers * [
                ((rows + 1,), torch.int32),
                ((rows + TILE_HEIGHT, rank), dtype),
                ((rows, rank), dtype),
                ((rows, rank), dtype),
            ]
            self._buffers.append([memory.aligned_zeros(*kind) for kind in kinds])
        self.outputs = [buffers[_OUTPUT - _LAYER_SLOTS] for buffers in self._buffers]
        self.output_grads = [buffers[_OUTPUT_GRAD - _LAYER_SLOTS] for buffers in self._buffers]

    def use_graphs(self, graphs: Sequence[tuple[Tensor, Tensor, Tensor]]) -> np.ndarray:
        """The directory that `encode` takes, valid until the next call."""
        pairs = zip(graphs, self._buffers, strict=True)
        self._slots = [tensor for graph, buffers in pairs for tensor in (*graph, *buffers)]
        return memory.directory(self._slots)


@helper
def _edges(graph: Any, rows: Any, at: int, count: int) -> Any:
    """The edges of a listed row, with those of later rows on their way into the cache."""
    starts, columns, weights = graph
    later = starts[rows[min(at + 8, count - 1)]]
    for line in (later, later + 16):
        prefetch(columns, line)
        prefetch(weights, line)
    return starts[rows[at]], starts[rows[at] + 1], starts[rows[min(at + 2, count - 1)]]


@helper
def _list_neighbors(graph: Any, rows: Any, count: int, marks: Any, out: Any) -> int:
    """In ascending order, so that the graph is then read in the order of its memory."""
    starts, columns, _ = graph
    for at in range(count):
        edge, end = starts[rows[at]], starts[rows[at] + 1]
        while edge < end:
            marks[columns[edge]] = 1
            edge = next_rolled(edge)
    found = 0
    for row in range(marks.size):
        out[found] = row
        found += marks[row]
        marks[row] = 0
    return found


@helper
def _forward_layer(plan: Any, graph: Any, layer: Any, source: Any, relu: bool, free: Any) -> None:
    rows, (first, count), weight, inputs, outputs, _ = layer
    rank = plan.rows.width
    product, _ = carve(free, _BLOCK * rank, plan.real)
    for top in range(first, count, _BLOCK):
        size = min(_BLOCK, count - top)
        for at in range(top, top + size):
            edges = _edges(graph, rows, at, count)
            gather_edges(plan.rows, inputs[at * rank :], source, graph, edges)
        multiply(plan.weight, product, inputs[top * rank :], weight, size)
        for at in range(size):
            copy_through_relu(
                plan.rows, outputs[rows[top + at] * rank :], product[at * rank :], rank, relu
            )


@helper
def _backward_layer(plan: Any, graph: Any, layer: Any, grads: Any, relu: bool, free: Any) -> None:
    rows, (first, count), weight, inputs, outputs, output_grad = layer
    (source_grad, weight_grad), rank = grads, plan.rows.width
    slopes, free = carve(free, _BLOCK * rank, plan.real)
    product, free = carve(free, _BLOCK * rank, plan.real)
    transposed, free = carve(free, rank * rank, plan.real)
    transpose_into(transposed, weight, rank, rank)
    for top in range(first, count, _BLOCK):
        size = min(_BLOCK, count - top)
        for at in range(size):
            grad, output = output_grad[rows[top + at] * rank :], outputs[rows[top + at] * rank :]
            if relu:
                copy_where_active(plan.rows, slopes[at * rank :], grad, output, rank)
            else:
                copy_through_relu(plan.rows, slopes[at * rank :], grad, rank, False)
            for column in range(rank):
                grad[column] = 0
        if weight_grad.size > 0:
            add_transposed_product(plan.weight, weight_grad, inputs[top * rank :], slopes, size)
        if source_grad.size:
            multiply(plan.weight, product, slopes, transposed, size)
            for at in range(size):
                edges = _edges(graph, rows, top + at, count)
                scatter_edges(plan.rows, source_grad, product[at * rank :], graph, edges)


@helper
def _encode_mode(
    plan: Any, state: Any, tables: Any, batch: Any, phase: int, mode: int, share: int
) -> None:
    """The weights follow the factors among the parameters."""
    params, order = tables[0], tables[0].size // 2
    grads, shares = tables[1][share * params.size :], tables[1].size // params.size
    first = mode * (state.size // 2 // order)
    reals, integers = spans(state, plan.real)[first:], spans(state, types.int32)[first:]
    graph = spans(state, types.int64)[first + _STARTS], integers[_COLUMNS], reals[_WEIGHTS]
    marks, counts = spans(state, types.uint8)[first + _MARKS], integers[_COUNTS]
    entries, count, free = batch
    last, area = counts.size - 1, plan.rows.width * plan.rows.width
    if phase == LIST_ROWS:
        rows = integers[_LAYERS + last * _LAYER_SLOTS + _ROWS]
        counts[last] = touched_rows(entries, count, mode, marks, rows)
        for depth in range(last - 1, -1, -1):
            after, rows = rows, integers[_LAYERS + depth * _LAYER_SLOTS + _ROWS]
            counts[depth] = _list_neighbors(graph, after, counts[depth + 1], marks, rows)
        return
    is_first, forward = phase in (FIRST_LAYER, FIRST_LAYER_BACK), phase < SCORE
    for turn in range(1 if is_first else last):
        depth = 0 if is_first else turn + 1 if forward else last - turn
        piece = -(-counts[depth] // (_BLOCK * (shares if is_first else 1))) * _BLOCK
        bounds = share * piece, min(counts[depth], (share + 1) * piece)
        at, weight = _LAYERS + depth * _LAYER_SLOTS, params[order + mode][depth * area :]
        inputs, outputs, output_grad = (
            reals[at + _INPUT],
            reals[at + _OUTPUT],
            reals[at + _OUTPUT_GRAD],
        )
        layer = integers[at + _ROWS], bounds, weight, inputs, outputs, output_grad
        if forward:
            source = reals[at - _LAYER_SLOTS + _OUTPUT] if depth else params[mode]
            _forward_layer(plan, graph, layer, source, depth < last, free)
        else:
            source_grad = reals[at - _LAYER_SLOTS + _OUTPUT_GRAD] if depth else grads[mode]
            targets = source_grad, grads[order + mode][depth * area :]
            _backward_layer(plan, graph, layer, targets, depth < last, free)


@linked
def encode(plan: Any, state: Any, tables: Any, batch: Any, phase: int, task: int) -> float:
    """One task of a phase other than scoring and updating."""
    is_share = phase in (FIRST_LAYER, FIRST_LAYER_BACK)
    for mode in range(0, tables[0].size // 2) if is_share else range(task, task + 1):
        _encode_mode(plan, state, tables, batch, phase, mode, task if is_share else 0)
    return 0.0
