"""Sparse propagation over a CSR graph, with the weight's product and gradient fused in.

A hub row must not hold up its program. So the edges are cut into spans of equal length, and where
a span lies wholly inside one row, a kernel of its own sums it first.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fasttucker.kernels.gpu.launch import launch
from fasttucker.kernels.gpu.sinks import NO_SINK, Sink, add, zeroed_sinks
from fasttucker.kernels.gpu.tiles import (
    MULTIPROCESSORS,
    accumulator_dtype,
    load_widened,
    matmul_precision,
    product,
    relu,
    through_relu,
    tile_count,
    tile_for,
    zeros_for,
)

SPAN = tl.constexpr(128)
PROBES = tl.constexpr(128)
# A program gathers this many values at once: 32 rows × 4 edges × 16 columns, or as many.
GATHERED = 2048
# A wider weight is left to cuBLAS.
WIDEST_TILE = 64
# Beyond this, programs that sum the weight's gradient loop, and so add to it less often.
MOST_PROGRAMS = 8 * MULTIPROCESSORS

_has_hubs: WeakIdKeyDictionary = WeakIdKeyDictionary()


class Source(NamedTuple):
    """The graph and the features that it gathers. `span_sums` is None for a graph without hubs."""

    row_starts: Any
    columns: Any
    edge_weights: Any
    features: Any
    span_sums: Any


class Layer(NamedTuple):
    """What becomes of the rows' sums. Any part may be missing.

    `result` gets them, times the `weight`, and `cleared` is zeroed. In a backward pass the weight
    is transposed, and `inputs` are the layer's, which give the weight's gradient.
    """

    result: Any
    weight: Any
    inputs: Any = None
    cleared: Any = None


@triton.jit
def _messages(
    source: Source, edges: tl.tensor, live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    senders = tl.load(source.columns + edges, mask=live, other=0).to(tl.int64)
    features = load_widened(source.features + senders * WIDTH + columns, live & (columns < WIDTH))
    return features * load_widened(source.edge_weights + edges, live).to(features.dtype)


@triton.jit(do_not_specialize=["n", "first_stride"])
def _spans_kernel(
    source: Source, n: tl.tensor, first_stride: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    span = tl.program_id(0).to(tl.int64)
    # Find the row of the span's first edge, narrowing the range PROBES-fold each round.
    row = span * 0
    stride = first_stride.to(tl.int64)
    while stride > 0:
        probes = tl.minimum(row + tl.arange(0, PROBES) * stride, n - 1)
        row = tl.max(tl.where(tl.load(source.row_starts + probes) <= span * SPAN, probes, row))
        stride //= PROBES
    if tl.load(source.row_starts + row + 1) >= (span + 1) * SPAN:
        edges = span * SPAN + tl.arange(0, SPAN)[:, None]
        columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
        total = tl.sum(_messages(source, edges, edges >= 0, columns[None, :], WIDTH), 0)
        tl.store(source.span_sums + span * WIDTH + columns, total, mask=columns < WIDTH)


@triton.jit
def _row_sums(
    source: Source,
    rows: tl.tensor,
    columns: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    EDGES: tl.constexpr,
) -> tl.tensor:
    """Tiles here are rows × edges × columns."""
    start = tl.load(source.row_starts + rows, mask=rows < n, other=0)
    stop = tl.load(source.row_starts + rows + 1, mask=rows < n, other=0)
    lanes = tl.arange(0, EDGES)[None, :, None]
    total = zeros_for(source.features, (rows.shape[0], EDGES, columns.shape[2]))
    loose = (stop - start).to(tl.int32)
    if source.span_sums is not None:
        first_span = (start + SPAN - 1) // SPAN
        spans = tl.maximum(stop // SPAN - first_span, 0).to(tl.int32)
        loose -= spans * SPAN
        for done in range(0, tl.max(spans), EDGES):
            cells = source.span_sums + (first_span + done + lanes) * WIDTH + columns
            total += load_widened(cells, (done + lanes < spans) & (columns < WIDTH))
    for done in range(0, tl.max(loose), EDGES):
        edges = start + done + lanes
        if source.span_sums is not None:
            edges += tl.where(edges >= first_span * SPAN, spans * SPAN, 0)
        total += _messages(source, edges, done + lanes < loose, columns, WIDTH)
    return tl.sum(total, axis=1)


@triton.jit(do_not_specialize=["n"])
def _rows_kernel(
    source: Source,
    layer: Layer,
    weight_sink: Sink,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    OUT_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    EDGES: tl.constexpr,
    RELU: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`RELU` acts on the result. In a backward pass it is the ReLU that made the `inputs`."""
    program = tl.program_id(0)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    outputs = tl.program_id(1) * OUT_TILE + tl.arange(0, OUT_TILE)[None, :]
    in_weight = (columns[:, None] < WIDTH) & (outputs < OUT_WIDTH)
    if layer.inputs is None:
        weight_cells = columns[:, None] * OUT_WIDTH + outputs
    else:
        weight_cells = columns[:, None] + outputs * WIDTH
    if layer.weight is not None:
        weight = load_widened(layer.weight + weight_cells, in_weight)
    by_weight = zeros_for(source.features, (OUT_TILE, TILE))
    for block in range(program, tl.cdiv(n, ROWS), tl.num_programs(0)):
        rows = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        cells = rows * OUT_WIDTH + outputs
        mask = (rows < n) & (outputs < OUT_WIDTH)
        sums = _row_sums(source, rows[:, :, None], columns[None, None, :], n, WIDTH, EDGES)
        result = sums if layer.weight is None else product(sums, weight, PRECISION)
        if layer.inputs is not None:
            inputs = load_widened(layer.inputs + cells, mask)
            by_weight += product(tl.trans(inputs), sums, PRECISION)
        if RELU:
            result = relu(result) if layer.inputs is None else through_relu(result, inputs)
        if layer.result is not None:
            tl.store(layer.result + cells, result, mask=mask)
        if layer.cleared is not None:
            tl.store(layer.cleared + cells, 0.0, mask=mask)
    add(weight_sink, program, tl.trans(weight_cells), by_weight, tl.trans(in_weight))


def has_hubs(row_starts: Tensor) -> bool:
    """Whether a row could hold a whole span. The first call for a graph waits for the device.

    Either answer gives the right sums, so a capture, which may not wait, assumes that one does.
    """
    known = _has_hubs.get(row_starts)
    if known is None:
        if row_starts.is_cuda and torch.cuda.is_current_stream_capturing():
            return True
        known = _has_hubs[row_starts] = bool((row_starts.diff() >= SPAN.value).any())
    return known


def span_sums_for(columns: Tensor, features: Tensor) -> Tensor:
    shape = columns.shape[0] // SPAN.value, features.shape[1]
    return features.new_empty(shape, dtype=accumulator_dtype(features.dtype))


def writers(n: int) -> int:
    """The most programs that add to a weight's gradient."""
    return max(1, min(tile_count(n, 16), MOST_PROGRAMS))


def aggregate(source: Source, layer: Layer, relu: bool, weight_sink: Sink = NO_SINK) -> None:
    """One pass over a layer whose weight, if it has one, is at most `WIDEST_TILE` each way."""
    features = source.features
    n, width = features.shape
    tile = tile_for(width, WIDEST_TILE)
    across = tile_count(width, tile)
    if source.span_sums is not None:
        stride = 1
        while stride * PROBES.value < n:
            stride *= PROBES.value
        grid = source.span_sums.shape[0], across
        launch(_spans_kernel, grid, features, (source, n, stride), (width, tile))
    out_width = width if layer.weight is None else layer.weight.numel() // width
    rows = 32 if tile == 16 else 16
    programs = tile_count(n, rows)
    if weight_sink:
        programs = min(programs, MOST_PROGRAMS)
    sizes = width, tile, out_width, tile_for(out_width, WIDEST_TILE), rows, GATHERED // rows // tile
    constants = *sizes, relu, matmul_precision(features.dtype)
    launch(
        _rows_kernel,
        (programs, across),
        features,
        (source, layer, weight_sink, n),
        constants,
        num_stages=1,
    )


def _source(row_starts: Tensor, columns: Tensor, edge_weights: Tensor, features: Tensor) -> Source:
    span_sums = span_sums_for(columns, features) if has_hubs(row_starts) else None
    return Source(row_starts, columns, edge_weights, features, span_sums)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    # With `out`, autocast leaves the product in the operands' type.
    return torch.mm(left.detach(), right.detach(), out=left.new_empty((len(left), right.shape[1])))


def propagate(
    row_starts: Tensor,
    columns: Tensor,
    edge_weights: Tensor,
    h: Tensor,
    weight: Tensor | None,
    relu: bool,
) -> Tensor:
    """act(R h weight) for the CSR matrix R."""
    if weight is not None and max(weight.shape) > WIDEST_TILE:
        result = _multiply(propagate(row_starts, columns, edge_weights, h, None, False), weight)
        return result.relu_() if relu else result
    result = h.new_empty((h.shape[0], (h if weight is None else weight).shape[1]))
    aggregate(_source(row_starts, columns, edge_weights, h), Layer(result, weight), relu)
    return result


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
    """The gradients of h and weight, given R's transpose and, after a ReLU, the output."""
    needs_h, needs_weight = needs
    if output is not None:  # Once here costs less than once for each edge.
        grad = torch.ops.aten.threshold_backward.default(grad, output, 0)
    if weight is None or max(weight.shape) > WIDEST_TILE:
        sums = propagate(row_starts, columns, edge_weights, grad, None, False)
        if weight is None:
            return sums, None
        grad_h = _multiply(sums, weight.T) if needs_h else None
        return grad_h, _multiply(h.T, sums) if needs_weight else None
    copies = writers(h.shape[0]) if torch.are_deterministic_algorithms_enabled() else 1
    (sink,) = zeroed_sinks(h, [weight.shape if needs_weight else None], [copies])
    grad_h = torch.empty_like(h) if needs_h else None
    aggregate(
        _source(row_starts, columns, edge_weights, grad), Layer(grad_h, weight, h), False, sink
    )
    return grad_h, sink.total(weight.shape).to(weight.dtype) if sink else None
