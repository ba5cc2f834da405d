"""TGL's graph convolutions inside a fused step, on only the rows that the batch depends on.

The last layer is needed at the batch's rows, and each layer before it at the neighbours of the rows
of the one after. All other rows have no gradient, so the step equals one over the whole graph. A
layer keeps its rows side by side, in blocks as `matmul` has them, and their edges as a subgraph.

The first layer has by far the most rows, so going forward it is cut into shares. In the other
phases a task is a mode, which lets a factor have a single gradient.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int32, int64, uint8
from torch import Tensor

from fasttucker.kernels.cpu.graphs import matmul, subgraphs
from fasttucker.kernels.cpu.graphs.sparse_rows import (
    edges_ahead,
    gather_edges,
    row_plan,
    scatter_edges,
)
from fasttucker.kernels.cpu.runtime import memory, simd
from fasttucker.kernels.cpu.runtime.jit import linked, subroutine
from fasttucker.kernels.cpu.runtime.memory import aligned_zeros, carve, spans
from fasttucker.kernels.cpu.train.adam import touched_rows
from fasttucker.kernels.cpu.train.steps import FIRST_LAYER, LAYERS_BACK, LIST_ROWS
from fasttucker.kernels.spec import Score

_BLOCK = 64
# A mode's slots in the directory: its graph's three, these, and then for each layer a subgraph's
# three and the four below.
_SIZES, _MARKS, _PLACES, _COUNTS, _LAYERS = range(3, 8)
_ROWS, _SUMS, _OUTPUT, _OUTPUT_GRAD, _LAYER_SLOTS = range(3, 8)


class GraphEncoder:
    """The buffers of every mode's layers. `outputs` and `output_grads` are what CP scores."""

    def __init__(self, score: Score, shares: int, real: Any) -> None:
        depth, rank, _ = np.shape(score.shared[0])
        self.plan, self._real = row_plan(encode, rank, real), np.dtype(real.name)
        stride = matmul.padded.py_func(self.plan, rank)
        self.scratch_bytes = (
            (2 * _BLOCK + rank + 2 * memory.CACHE_LINE) * stride * self._real.itemsize
        )
        self._modes, self._layers = [], []
        for rows in map(len, score.factors):
            marks = np.zeros(rows, np.uint8), np.zeros(rows, np.int32)
            self._modes.append([np.array([rank, shares]), *marks, np.zeros(depth, np.int64)])
            widths = [stride] * (depth - 1) + [rank]
            self._layers.append([self._layer_buffers(rows, stride, width) for width in widths])
        self.outputs = [layers[-1][-2] for layers in self._layers]
        self.output_grads = [layers[-1][-1] for layers in self._layers]

    def _layer_buffers(self, rows: int, stride: int, width: int) -> list[np.ndarray]:
        shapes = (rows + matmul.TILE_HEIGHT, stride), (rows, width), (rows, width)
        return [np.zeros(rows + 1, np.int32), *(aligned_zeros(s, self._real) for s in shapes)]

    def use_graphs(self, graphs: Sequence[tuple[Tensor, Tensor, Tensor]]) -> np.ndarray:
        """The directory that `encode` takes, valid until the next call."""
        self._slots: list[Any] = []
        for graph, own, layers in zip(graphs, self._modes, self._layers, strict=True):
            self._slots += [*graph, *own]
            for buffers in layers:
                self._slots += [*(np.zeros(len(x), x.numpy().dtype) for x in graph), *buffers]
        return memory.directory(self._slots)


@subroutine
def _forward(plan: Any, layer: Any, source: Any, first: int, end: int, free: Any) -> None:
    """The last layer has no ReLU, and writes to the rows' own places."""
    graph, rows, weight, sums, outputs, _, rank, is_last = layer
    stride = matmul.padded(plan, rank)
    product, _ = carve(free, _BLOCK * stride, plan.real)
    for top in range(first, end, _BLOCK):
        count = min(_BLOCK, end - top)
        for at in range(0, rank, plan.panel):
            for row in range(top, top + count):
                summed = gather_edges(plan, graph, source, at, graph[0][row], graph[0][row + 1])
                simd.store_first(sums, row * stride + at, stride - at, summed)
        matmul.multiply(plan, product, sums[top * stride :], weight, count, rank, rank)
        for at in range(0, rank, plan.lanes):
            for row in range(top, top + count):
                piece = simd.load(product, (row - top) * stride + at, plan.lanes)
                if is_last:
                    simd.store_first(outputs, rows[row] * rank + at, rank - at, piece)
                else:
                    simd.store(outputs, row * stride + at, simd.if_less(piece, 0, 0, piece))


@subroutine
def _backward(plan: Any, layer: Any, target: Any, end: int, weight_grad: Any, free: Any) -> None:
    """Add to the source's gradient in `target` and to the weight's, and clear the output's."""
    graph, rows, weight, sums, outputs, output_grad, rank, is_last = layer
    stride, zero = matmul.padded(plan, rank), simd.fill(plan.real(0), 1, plan.lanes)
    slopes, free = carve(free, _BLOCK * stride, plan.real)
    product, free = carve(free, _BLOCK * stride, plan.real)
    transposed, free = carve(free, rank * rank, plan.real)
    matmul.transpose_into(transposed, weight, rank, rank)
    for top in range(0, end, _BLOCK):
        count = min(_BLOCK, end - top)
        for at in range(0, rank, plan.lanes):
            for row in range(top, top + count):
                own = at + (rows[row] * rank if is_last else row * stride)
                slope = simd.load_first(output_grad, own, rank - at, plan.lanes)
                simd.store_first(output_grad, own, rank - at, zero)
                if not is_last:  # A result that is not positive is 0 or NaN, and so is its slope.
                    result = simd.load(outputs, own, plan.lanes)
                    slope = simd.if_less(0, result, slope, result)
                simd.store(slopes, (row - top) * stride + at, slope)
        if weight_grad.size:
            block = sums[top * stride :]
            matmul.add_transposed_product(
                plan, weight_grad, (rank, rank), block, slopes, stride, count
            )
        matmul.multiply(plan, product, slopes, transposed, count, rank, rank)
        for at in range(0, rank if target[0].size else 0, plan.panel):
            for row in range(top, top + count):
                panel = simd.load_first(product, (row - top) * stride + at, rank - at, plan.panel)
                scatter_edges(plan, graph, target, at, graph[0][row], graph[0][row + 1], panel)


@subroutine
def _encode_mode(
    plan: Any, state: Any, tables: Any, batch: Any, phase: int, mode: int, share: int
) -> None:
    """The weights follow the factors among the parameters."""
    (params, grads), (entries, count, free), order = tables, batch, tables[0].size // 2
    slot = mode * (state.size // 2 // order)
    reals, ints, longs = (
        spans(state, plan.real)[slot:],
        spans(state, int32)[slot:],
        spans(state, int64)[slot:],
    )
    graph, rank, counts = (longs[0], ints[1], reals[2]), longs[_SIZES][0], longs[_COUNTS]
    last, back = counts.size - 1, phase == LAYERS_BACK
    if phase == LIST_ROWS:
        marks, rows = (
            spans(state, uint8)[slot + _MARKS],
            ints[_LAYERS + last * _LAYER_SLOTS + _ROWS],
        )
        counts[last] = touched_rows(entries, count, mode, marks, rows)
    for turn in range(last + 1):
        depth = last - turn if back or phase == LIST_ROWS else turn
        at, end = _LAYERS + depth * _LAYER_SLOTS, counts[depth]
        part, rows, below = (
            (longs[at], ints[at + 1], reals[at + 2]),
            ints[at + _ROWS],
            at - _LAYER_SLOTS,
        )
        if phase == LIST_ROWS:
            subgraphs.place_edges(graph[0], rows, end, part[0])
            if depth:
                subgraphs.copy_edges(graph, rows, 0, end, part)
                found = subgraphs.list_neighbors(
                    part[1], part[0][end], ints[_PLACES], ints[below + _ROWS]
                )
                counts[depth - 1] = found
            continue
        weight, outputs = params[order + mode][depth * rank * rank :], reals[at + _OUTPUT]
        layer = (
            part,
            rows,
            weight,
            reals[at + _SUMS],
            outputs,
            reals[at + _OUTPUT_GRAD],
            rank,
            depth == last,
        )
        table, width = grads[mode] if back else params[mode], rank
        if depth:
            table, width = (
                reals[below + (_OUTPUT_GRAD if back else _OUTPUT)],
                matmul.padded(plan, rank),
            )
        source = table, width, edges_ahead(plan, table.size)
        if back:
            weight_grad = grads[order + mode]
            weight_grad = weight_grad[depth * rank * rank :] if weight_grad.size else weight_grad
            _backward(plan, layer, source, end, weight_grad, free)
        elif (phase == FIRST_LAYER) == (depth == 0):
            shares = 1 if depth else longs[_SIZES][1]
            first, end = share * end // shares, (share + 1) * end // shares
            if not depth:
                subgraphs.copy_edges(graph, rows, first, end, part)
            _forward(plan, layer, source, first, end, free)


@linked
def encode(plan: Any, state: Any, tables: Any, batch: Any, phase: int, task: int) -> float:
    """One task of a phase other than scoring and updating."""
    is_share = phase == FIRST_LAYER
    for mode in range(0, tables[0].size // 2) if is_share else range(task, task + 1):
        _encode_mode(plan, state, (tables[0], tables[1]), batch, phase, mode, task * is_share)
    return 0.0
