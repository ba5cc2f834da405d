"""Sparse propagation over a CSR graph, with the weight product and ReLU fused in.

The edges are cut into spans of equal length. A first kernel sums, in parallel, every span that lies
wholly inside one row, and the second adds those sums to each row's remaining edges. So a hub row
does not hold up its program, and since nothing is added atomically, results repeat bit for bit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu.launch import (
    accumulator_dtype,
    add_product,
    launch,
    load_widened,
    matmul_precision,
    tile_count,
    tile_for,
    zeros_for,
)

SPAN = tl.constexpr(128)
PROBES = tl.constexpr(128)
ROWS = tl.constexpr(16)
# A program gathers this many values for each of its rows at once: edges × columns.
ROW_VALUES = 128
# A wider weight is left to cuBLAS.
WIDEST_TILE = 64


class Source(NamedTuple):
    """The graph and the features it gathers. Those where `gate` is not positive count as zero."""

    row_starts: Any
    columns: Any
    edge_weights: Any
    features: Any
    gate: Any


@triton.jit
def _messages(
    source: Source, edges: tl.tensor, live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    senders = tl.load(source.columns + edges, mask=live, other=0).to(tl.int64)
    cells, mask = senders * WIDTH + columns, live & (columns < WIDTH)
    features = load_widened(source.features + cells, mask)
    if source.gate is not None:
        features = tl.where(load_widened(source.gate + cells, mask) <= 0, 0.0, features)
    return features * load_widened(source.edge_weights + edges, live).to(features.dtype)


@triton.jit(do_not_specialize=["n", "first_stride"])
def _spans_kernel(
    span_sums: tl.tensor,
    source: Source,
    n: tl.tensor,
    first_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    span = tl.program_id(0).to(tl.int64)
    # Find the row of the span's first edge, narrowing the range PROBES-fold each round.
    row = span * 0
    stride = first_stride.to(tl.int64)
    while stride > 0:
        probes = row + tl.arange(0, PROBES) * stride
        starts = tl.load(source.row_starts + tl.minimum(probes, n))
        row = tl.max(tl.where(starts <= span * SPAN, probes, row))
        stride //= PROBES
    if tl.load(source.row_starts + row + 1) >= (span + 1) * SPAN:
        edges = span * SPAN + tl.arange(0, SPAN)[:, None]
        columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
        messages = _messages(source, edges, edges >= 0, columns[None, :], WIDTH)
        tl.store(span_sums + span * WIDTH + columns, tl.sum(messages, 0), mask=columns < WIDTH)


@triton.jit
def _row_sums(
    span_sums: tl.tensor,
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
    first_span = (start + SPAN - 1) // SPAN
    spans = tl.maximum(stop // SPAN - first_span, 0)
    loose = stop - start - spans * SPAN
    lanes = tl.arange(0, EDGES)[None, :, None]
    total = tl.full((ROWS, EDGES, columns.shape[2]), 0, span_sums.dtype.element_ty)
    done, most = 0, tl.max(loose)
    while done < most:
        edges = start + done + lanes
        edges += tl.where(edges >= first_span * SPAN, spans * SPAN, 0)
        total += _messages(source, edges, edges < stop, columns, WIDTH)
        done += EDGES
    done, most = 0, tl.max(spans)
    while done < most:
        cells = span_sums + (first_span + done + lanes) * WIDTH + columns
        total += tl.load(cells, mask=(done + lanes < spans) & (columns < WIDTH), other=0.0)
        done += EDGES
    return tl.sum(total, axis=1)


@triton.jit(do_not_specialize=["n"])
def _rows_kernel(
    sums: tl.tensor,
    products: tl.tensor,
    weight: tl.tensor,
    weight_strides: tl.tuple,
    span_sums: tl.tensor,
    source: Source,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EDGES: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    OUT_TILE: tl.constexpr,
    RELU: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Store the rows' `sums`, their `products` with `weight`, or both. ReLU acts on the last."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = _row_sums(span_sums, source, rows[:, :, None], columns[:, None, :], n, WIDTH, EDGES)
    if sums is not None:
        result = _activate(total, RELU and products is None)
        tl.store(sums + rows * WIDTH + columns, result, mask=(rows < n) & (columns < WIDTH))
    if products is not None:
        inputs, outputs = tl.arange(0, TILE)[:, None], tl.arange(0, OUT_TILE)[None, :]
        cells = weight + inputs * weight_strides[0] + outputs * weight_strides[1]
        weights = load_widened(cells, (inputs < WIDTH) & (outputs < OUT_WIDTH))
        result = add_product(zeros_for(weight, ROWS, OUT_TILE), total, weights, PRECISION)
        mask = (rows < n) & (outputs < OUT_WIDTH)
        tl.store(products + rows * OUT_WIDTH + outputs, _activate(result, RELU), mask=mask)


@triton.jit
def _activate(values: tl.tensor, RELU: tl.constexpr) -> tl.tensor:
    if RELU:
        values = tl.where(values < 0, 0.0, values)  # keeps NaN, which tl.maximum drops
    return values


def _aggregate(
    source: Source, weight: Tensor | None, relu: bool, keep_sums: bool
) -> tuple[Tensor | None, Tensor]:
    """Return R features, if asked to keep it, and act(R features weight)."""
    features = source.features
    n, width = len(source.row_starts) - 1, features.shape[1]
    if weight is not None and not 0 < min(weight.shape) <= max(weight.shape) <= WIDEST_TILE:
        _, summed = _aggregate(source, None, relu=False, keep_sums=False)
        product = _multiply(summed, weight)
        return summed, product.relu_() if relu else product

    tile = tile_for(width, WIDEST_TILE)
    across = tile_count(width, tile)
    spans = len(source.columns) // SPAN.value
    span_sums = features.new_empty((spans, width), dtype=accumulator_dtype(features.dtype))
    stride = 1
    while stride * PROBES.value < n:
        stride *= PROBES.value
    launch(_spans_kernel, (spans, across), features, span_sums, source, n, stride, width, tile)

    out_width = width if weight is None else weight.shape[1]
    result = features.new_empty((n, out_width))
    if weight is None:
        sums, products = result, None
    else:
        sums = features.new_empty((n, width)) if keep_sums else None
        products = result
    strides = () if weight is None else weight.stride()
    launch(
        _rows_kernel, (tile_count(n, ROWS.value), across), features,
        sums, products, weight, strides, span_sums, source, n,
        width, tile, ROW_VALUES // tile, out_width, tile_for(out_width, WIDEST_TILE),
        relu, matmul_precision(features.dtype),
    )  # fmt: skip
    return sums, result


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
    source = Source(row_starts, columns, edge_weights, h.contiguous(), None)
    return _aggregate(source, weight, relu, keep_sums=False)[1]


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
    needs_h, needs_weight = needs[0], needs[1] and weight is not None
    if not (needs_h or needs_weight):
        return None, None
    gate = None if output is None else output.contiguous()
    source = Source(row_starts, columns, edge_weights, grad.contiguous(), gate)
    transposed = weight.T if needs_h and weight is not None else None
    sums, grad_h = _aggregate(source, transposed, relu=False, keep_sums=needs_weight)
    grad_weight = _multiply(h.T, sums) if needs_weight and sums is not None else None
    return grad_h if needs_h else None, grad_weight
