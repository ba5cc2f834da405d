"""TGL's graph convolutions inside a fused step, on only the rows that the batch depends on.

The last layer is needed at the batch's rows, and each layer before it at the neighbours of the rows
of the one after. All other rows have no gradient, so the step equals one over the whole graph. A
layer keeps its rows side by side, in blocks as `matmul` has them, and their edges as a subgraph.

An edge weighs the product of its ends' scales, 1 / √degree, so no weight is fetched from memory.

The first layer has by far the most rows, so it is cut into shards. Going back, each needs gradients
of its own, so large factors have one shard. In the other phases a task is a mode. The next step's
subgraphs are listed during the backward pass, so even and odd steps have their own.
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
from fasttucker.kernels.cpu.train.steps import FIRST_LAYER, FIRST_LAYER_BACK, LIST_ROWS, SCORE
from fasttucker.kernels.spec import Score

_BLOCK = 64
# A mode's slots in the directory: these, and then for each layer `_LAYER_SLOTS` more.
_STARTS, _COLUMNS, _SCALES, _SIZES, _MARKS, _PLACES, _COUNTS, _LAYERS = range(8)
_ROWS, _SUMS, _OUTPUT, _OUTPUT_GRAD, _LAYER_SLOTS = range(_SCALES + 1, _SCALES + 6)


class GraphEncoder:
    """The buffers of every mode's layers. `outputs` and `output_grads` are what CP scores."""

    def __init__(self, score: Score, shards: int, real: Any) -> None:
        depth, rank, _ = score.shared[0].shape
        self.plan = row_plan(encode, rank, real, scales=True)
        self._real = np.dtype(real.name)
        stride = matmul.padded.py_func(self.plan, rank)
        self.scratch_bytes = (
            2 * _BLOCK + rank + 4
        ) * stride * self._real.itemsize + 4 * memory.CACHE_LINE
        self._sizes = np.array([rank, shards])
        widths = [stride] * (depth - 1) + [rank]
        self._blocks = [
            [
                [
                    aligned_zeros(shape, self._real)
                    for shape in ((rows + matmul.TILE_HEIGHT, stride), *[(rows, width)] * 2)
                ]
                for width in widths
            ]
            for rows in map(len, score.factors)
        ]
        self.outputs = [layers[-1][1] for layers in self._blocks]
        self.output_grads = [layers[-1][2] for layers in self._blocks]

    def use_graphs(self, graphs: Sequence[tuple[Tensor, Tensor, Tensor]]) -> np.ndarray:
        """The directory that `encode` takes, valid until the next call."""
        self._slots: list[Any] = []
        for (row_starts, edges, _), layers in zip(graphs, self._blocks, strict=True):
            starts = row_starts.numpy()
            columns = np.append(edges.numpy(), np.zeros(subgraphs.SPARE_EDGES, np.int32))
            graph = starts, columns, (np.diff(starts) ** -0.5).astype(self._real)
            rows = len(starts) - 1
            marks = np.zeros(rows, np.uint8), np.zeros(rows, np.int32)
            for _ in range(2):
                self._slots += [*graph, self._sizes, *marks, np.zeros(len(layers), np.int64)]
                for blocks in layers:
                    part = [np.zeros(len(array), array.dtype) for array in graph]
                    self._slots += [*part, np.zeros(rows + 1, np.int32), *blocks]
        return memory.directory(self._slots)


@subroutine
def _forward(plan: Any, layer: Any, source: Any, bounds: Any, free: Any) -> None:
    """The last layer has no ReLU, and writes to the rows' own places."""
    graph, rows, scales, weight, (sums, outputs, _), rank, is_last = layer
    stride = matmul.padded(plan, rank)
    product, _ = carve(free, _BLOCK * stride, plan.real)
    for top in range(bounds[0], bounds[1], _BLOCK):
        count = min(_BLOCK, bounds[1] - top)
        for at in range(0, rank, plan.panel):
            for row in range(top, top + count):
                summed = gather_edges(plan, graph, source, at, graph[0][row], graph[0][row + 1])
                simd.store_first(sums, row * stride + at, stride - at, summed * scales[row])
        matmul.multiply(plan, product, sums[top * stride :], weight, count, rank, rank)
        for at in range(0, rank, plan.lanes):
            for row in range(top, top + count):
                piece = simd.load(product, (row - top) * stride + at, plan.lanes)
                if is_last:
                    simd.store_first(outputs, rows[row] * rank + at, rank - at, piece)
                else:
                    simd.store(outputs, row * stride + at, simd.if_less(piece, 0, 0, piece))


@subroutine
def _backward(plan: Any, layer: Any, target: Any, bounds: Any, weight_grad: Any, free: Any) -> None:
    """Add to the source's gradient in `target` and to the weight's, and clear the output's."""
    graph, rows, scales, weight, (sums, outputs, output_grad), rank, is_last = layer
    stride = matmul.padded(plan, rank)
    zero = simd.fill(plan.real(0), 1, plan.lanes)
    slopes, free = carve(free, _BLOCK * stride, plan.real)
    product, free = carve(free, _BLOCK * stride, plan.real)
    transposed, free = carve(free, rank * rank, plan.real)
    matmul.transpose_into(transposed, weight, rank, rank)
    for top in range(bounds[0], bounds[1], _BLOCK):
        count = min(_BLOCK, bounds[1] - top)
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
                scatter_edges(
                    plan, graph, target, at, graph[0][row], graph[0][row + 1], panel * scales[row]
                )


@subroutine
def _list_rows(plan: Any, state: Any, entries: Any, count: int, mode: int) -> None:
    reals = spans(state, plan.real)
    ints = spans(state, int32)
    longs = spans(state, int64)
    graph = longs[_STARTS], ints[_COLUMNS], reals[_SCALES]
    counts = longs[_COUNTS]
    at = _LAYERS + (counts.size - 1) * _LAYER_SLOTS
    marks = spans(state, uint8)[_MARKS]
    found = touched_rows(entries, count, mode, marks, ints[at + _ROWS])
    for depth in range(counts.size - 1, -1, -1):
        counts[depth] = found
        part = longs[at + _STARTS], ints[at + _COLUMNS]
        subgraphs.copy_edges(graph, ints[at + _ROWS], found, part, reals[at + _SCALES])
        at -= _LAYER_SLOTS
        if depth:
            found = subgraphs.list_neighbors(
                part[1], part[0][found], ints[_PLACES], ints[at + _ROWS]
            )


@subroutine
def _run_layer(
    plan: Any, state: Any, tables: Any, depth: int, shard: Any, back: bool, free: Any
) -> None:
    """`tables` is the factor or, going back, its gradient; the weights; and their gradient."""
    reals = spans(state, plan.real)
    ints = spans(state, int32)
    longs = spans(state, int64)
    table, weights, weight_grads = tables
    rank = longs[_SIZES][0]
    end = longs[_COUNTS][depth]
    at = _LAYERS + depth * _LAYER_SLOTS
    width = rank
    scales = reals[_SCALES]
    if depth:
        table = reals[at - _LAYER_SLOTS + (_OUTPUT_GRAD if back else _OUTPUT)]
        width = matmul.padded(plan, rank)
        scales = reals[at - _LAYER_SLOTS + _SCALES]
    part = longs[at + _STARTS], ints[at + _COLUMNS], scales
    source = table, width, edges_ahead(plan, table.size)
    own = depth * rank * rank
    is_last = depth + 1 == longs[_COUNTS].size
    blocks = reals[at + _SUMS], reals[at + _OUTPUT], reals[at + _OUTPUT_GRAD]
    layer = part, ints[at + _ROWS], reals[at + _SCALES], weights[own:], blocks, rank, is_last
    first = shard[0] * end // shard[1]
    end = (shard[0] + 1) * end // shard[1]
    if back:
        weight_grad = weight_grads[min(own, weight_grads.size) :]
        _backward(plan, layer, source, (first, end), weight_grad, free)
    else:
        _forward(plan, layer, source, (first, end), free)


@linked
def encode(
    plan: Any, state: Any, tables: Any, batch: Any, phase: int, task: int, step: int
) -> float:
    """One task of a phase other than scoring and updating. The weights follow the factors."""
    params = tables.params
    order = tables.params.size // 2
    entries, count, free = batch
    is_first = phase in (FIRST_LAYER, FIRST_LAYER_BACK)
    back = phase > SCORE
    shard = task // order
    modes = range(task % order, task % order + 1)
    if phase == FIRST_LAYER:
        shard = task
        modes = range(0, order)
    for mode in modes:
        own = state[(2 * mode + step % 2) * state.size // (2 * order) :]
        if phase == LIST_ROWS:
            _list_rows(plan, own, entries, count, mode)
            continue
        grads = tables.grads[shard * back * params.size :]
        layers = spans(own, int64)[_COUNTS].size
        given = grads[mode] if back else params[mode], params[order + mode], grads[order + mode]
        shards = tables.grads.size // params.size if back else spans(own, int64)[_SIZES][1]
        for turn in range(1 if is_first else layers - 1):
            depth = 0 if is_first else layers - 1 - turn if back else turn + 1
            _run_layer(plan, own, given, depth, (shard, shards if is_first else 1), back, free)
    return 0.0
