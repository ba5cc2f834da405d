"""The embedding networks' score, with all layers in one kernel. `spec.Network` says what it is.

The first layer's output is the wide one. It is made in chunks, each of which the second layer
takes at once, so no activation reaches memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu import entries as io
from fasttucker.kernels.gpu import passes
from fasttucker.kernels.gpu.cp import table_rows, times_rows
from fasttucker.kernels.gpu.sinks import add, add_to_rows
from fasttucker.kernels.gpu.tiles import (
    MULTIPROCESSORS,
    SHORTEST_SUM,
    load_widened,
    matmul_precision,
    product,
    relu,
    through_relu,
    tile_count,
    tile_for,
    zeros_for,
)
from fasttucker.kernels.spec import Network, Score

BLOCK = tl.constexpr(16)
MOST_PROGRAMS = 8 * MULTIPROCESSORS
# The weights that a program holds at once: 64 × 128 in float32, which is NCF's at rank 16.
WEIGHT_BYTES = 2**15
WIDEST_CHUNK = 128


@triton.jit
def _weight_cells(
    outputs: tl.tensor, inputs: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    mask = (outputs[:, None] < PLAN.layers[LAYER][0]) & (inputs[None, :] < PLAN.layers[LAYER][1])
    return outputs[:, None] * PLAN.layers[LAYER][1] + inputs[None, :], mask


@triton.jit
def _weights(
    job: io.Job, outputs: tl.tensor, inputs: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    cells, mask = _weight_cells(outputs, inputs, LAYER, PLAN)
    return load_widened(job.parameters[PLAN.tables + 2 * LAYER] + cells, mask)


@triton.jit
def _activate(
    job: io.Job, sums: tl.tensor, outputs: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    bias = job.parameters[PLAN.tables + 2 * LAYER + 1]
    return relu(sums + load_widened(bias + outputs, outputs < PLAN.layers[LAYER][0])[None, :])


@triton.jit
def _layer_sums(
    job: io.Job,
    values: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    return product(values, tl.trans(_weights(job, outputs, inputs, LAYER, PLAN)), PLAN.precision)


@triton.jit
def _pass_back(
    job: io.Job,
    slopes: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Add the gradient of a layer's weights, and return the slopes at its input `values`."""
    weights = _weights(job, outputs, inputs, LAYER, PLAN)
    cells, mask = _weight_cells(outputs, inputs, LAYER, PLAN)
    total = product(tl.trans(slopes), values, PLAN.precision)
    add(job.gradients[PLAN.tables + 2 * LAYER], tl.program_id(0), cells, total, mask)
    return product(slopes, weights, PLAN.precision)


@triton.jit
def _add_biases(
    job: io.Job, totals: tl.tensor, outputs: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr
) -> None:
    sink = job.gradients[PLAN.tables + 2 * LAYER + 1]
    add(sink, tl.program_id(0), outputs, totals, outputs < PLAN.layers[LAYER][0])


@triton.jit
def _concatenated(job: io.Job, rows: tl.tuple, inputs: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The entries' rows side by side."""
    values = zeros_for(job.parameters[0], (BLOCK, inputs.shape[0]))
    for mode in tl.static_range(len(rows)):
        columns = inputs[None, :] - PLAN.starts[mode]
        table = job.parameters[mode]
        values += io.load_rows(table, rows[mode], columns, PLAN.ranks[mode])
    return values


@triton.jit
def _chunk_units(chunk: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The first layer's outputs in a chunk. Padding lies past the layer's end."""
    units = chunk * PLAN.chunk + tl.arange(0, PLAN.chunk)
    CHANNELS: tl.constexpr = PLAN.layers[0][0]
    if PLAN.convolved and PLAN.first_tile != CHANNELS:
        channels = units % PLAN.first_tile
        units = units // PLAN.first_tile * CHANNELS + channels
        units = tl.where(channels < CHANNELS, units, PLAN.layers[1][1])
    return units


@triton.jit
def _convolution_operands(
    job: io.Job, rows: tl.tuple, chunk: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tuple]:
    """A chunk's components, and for each mode their values and its weight in each channel."""
    COMPONENTS: tl.constexpr = PLAN.chunk // PLAN.first_tile
    components = chunk * COMPONENTS + tl.arange(0, COMPONENTS)[None, :]
    channels = tl.arange(0, PLAN.first_tile)[None, None, :]
    weights: tl.tuple = ()
    for mode in tl.static_range(len(rows)):
        cells = job.parameters[PLAN.tables] + channels * len(rows) + mode
        weights += (load_widened(cells, channels < PLAN.layers[0][0]),)
    return components, table_rows(job, rows, components, 0, PLAN.ranks[0], False), weights


@triton.jit
def _first_layer(
    job: io.Job,
    rows: tl.tuple,
    chunk: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """One chunk of its outputs."""
    if PLAN.convolved:
        _, stacked, weights = _convolution_operands(job, rows, chunk, PLAN)
        sums = stacked[0][:, :, None] * weights[0]
        for mode in tl.static_range(1, len(rows)):
            sums += stacked[mode][:, :, None] * weights[mode]
        sums = tl.reshape(sums, (BLOCK, PLAN.chunk))
        outputs = tl.arange(0, PLAN.chunk) % PLAN.first_tile
    else:
        outputs = _chunk_units(chunk, PLAN)
        inputs = tl.arange(0, PLAN.first_tile)
        sums = _layer_sums(job, _concatenated(job, rows, inputs, PLAN), outputs, inputs, 0, PLAN)
    return _activate(job, sums, outputs, 0, PLAN)


@triton.jit
def _pass_back_convolution(
    job: io.Job,
    entries: tl.tensor,
    rows: tl.tuple,
    live: tl.tensor,
    slopes: tl.tensor,
    chunk: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    components, stacked, weights = _convolution_operands(job, rows, chunk, PLAN)
    channels = tl.arange(0, PLAN.first_tile)
    in_layer = channels < PLAN.layers[0][0]
    slopes = tl.reshape(slopes, (BLOCK, components.shape[1], PLAN.first_tile))
    _add_biases(job, tl.sum(tl.sum(slopes, 1), 0), channels, 0, PLAN)
    for mode in tl.static_range(len(rows)):
        total = tl.sum(tl.sum(slopes * stacked[mode][:, :, None], 1), 0)
        cells = channels * len(rows) + mode
        add(job.gradients[PLAN.tables], tl.program_id(0), cells, total, in_layer)
        shares = tl.sum(slopes * weights[mode], 2)
        sink = job.gradients[mode]
        add_to_rows(sink, entries, rows[mode], live, components, shares, PLAN.ranks[0])


@triton.jit
def _network_block(
    job: io.Job,
    entries: tl.tensor,
    rows: tl.tuple,
    live: tl.tensor,
    count: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    ORDER: tl.constexpr = len(rows)
    RANK: tl.constexpr = PLAN.ranks[0]
    LAST: tl.constexpr = len(PLAN.layers) - 1
    PRODUCTS: tl.constexpr = RANK * (PLAN.tables > ORDER)  # The last unit's first inputs.
    program = tl.program_id(0)
    inputs = tl.arange(0, PLAN.first_tile)
    units = tl.arange(0, PLAN.hidden_tile)

    # The first two layers, a chunk at a time, and then any others.
    sums = zeros_for(job.parameters[0], (BLOCK, PLAN.hidden_tile))
    wide = zeros_for(job.parameters[0], (BLOCK, PLAN.chunk))
    for chunk in tl.range(PLAN.chunks, disable_licm=True):
        wide = _first_layer(job, rows, chunk, PLAN)
        sums += _layer_sums(job, wide, units, _chunk_units(chunk, PLAN), 1, PLAN)
    hidden: tl.tuple = (_activate(job, sums, units, 1, PLAN),)
    for layer in tl.static_range(2, LAST):
        sums = _layer_sums(job, hidden[-1], units, units, layer, PLAN)
        hidden += (_activate(job, sums, units, layer, PLAN),)

    # The last unit.
    in_last = units < PLAN.layers[LAST - 1][0]
    last_weights = load_widened(job.parameters[-2] + PRODUCTS + units, in_last)[None, :]
    scores = io.with_bias(job, tl.sum(hidden[-1] * last_weights, 1)[:, None])
    if PRODUCTS > 0:
        columns = tl.arange(0, PLAN.rank_tile)[None, :]
        factors = table_rows(job, rows, columns, ORDER, RANK, False)
        product_weights = load_widened(job.parameters[-2] + columns, columns < RANK)
        scores += tl.sum(times_rows(product_weights, factors), 1)[:, None]
    if PLAN.convolved:
        scores = relu(scores)

    if job.head.output is not None:
        io.store_output(job, scores, entries, live, count)
    else:
        slopes = io.slopes_at(job, scores, entries, rows, live, count)
        if PLAN.convolved:
            slopes = through_relu(slopes, scores)
        elif job.head.targets is None:  # The backward pass is not given the predictions.
            squashed = io.predictions_for(job, scores)
            slopes *= squashed * (1 - squashed)
        io.add_bias_gradient(job, program, slopes)
        add(job.gradients[-2], program, PRODUCTS + units, tl.sum(slopes * hidden[-1], 0), in_last)
        if PRODUCTS > 0:
            total = tl.sum(times_rows(slopes, factors), 0)[None, :]
            add(job.gradients[-2], program, columns, total, columns < RANK)
            for mode in tl.static_range(ORDER):
                shares = times_rows(slopes * product_weights, factors, mode)
                sink = job.gradients[ORDER + mode]
                add_to_rows(sink, entries, rows[mode], live, columns, shares, RANK)

        # Back through the narrow layers.
        by_sums = through_relu(slopes * last_weights, hidden[-1])
        for layer in tl.static_range(LAST - 1, 1, -1):
            _add_biases(job, tl.sum(by_sums, 0), units, layer, PLAN)
            by_sums = _pass_back(job, by_sums, hidden[layer - 2], units, units, layer, PLAN)
            by_sums = through_relu(by_sums, hidden[layer - 2])
        _add_biases(job, tl.sum(by_sums, 0), units, 1, PLAN)

        # Back through the wide one, whose chunks are made again, and into the rows.
        by_values = zeros_for(job.parameters[0], (BLOCK, PLAN.first_tile))
        for chunk in tl.range(PLAN.chunks, disable_licm=True):
            if PLAN.chunks > 1:
                wide = _first_layer(job, rows, chunk, PLAN)
            outputs = _chunk_units(chunk, PLAN)
            by_wide = through_relu(_pass_back(job, by_sums, wide, units, outputs, 1, PLAN), wide)
            if PLAN.convolved:
                _pass_back_convolution(job, entries, rows, live, by_wide, chunk, PLAN)
            else:
                _add_biases(job, tl.sum(by_wide, 0), outputs, 0, PLAN)
                values = _concatenated(job, rows, inputs, PLAN)
                by_values += _pass_back(job, by_wide, values, outputs, inputs, 0, PLAN)
        for mode in tl.static_range(0 if PLAN.convolved else ORDER):
            own = inputs[None, :] - PLAN.starts[mode]
            add_to_rows(
                job.gradients[mode], entries, rows[mode], live & (own >= 0), own, by_values,
                PLAN.ranks[mode],
            )  # fmt: skip


@triton.jit(do_not_specialize=io.BATCH_ARGUMENTS)
def _network_kernel(
    job: io.Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    for block in tl.range(
        tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0), disable_licm=True
    ):
        entries = io.block_entries(block, BLOCK)[:, None]
        rows, live = io.locate(job, indices, entry_stride, mode_stride, count, entries)
        _network_block(job, entries, rows, live, count, PLAN)


@dataclass(frozen=True, eq=False)
class Perceptron(passes.Design):
    """The weights and biases follow the first `tables` parameters. Row i starts at `starts[i]`.

    `first_tile` covers the first layer's inputs or, if it is `convolved`, its channels.
    `hidden_tile` covers the outputs of any later layer.
    """

    ranks: tuple[int, ...]
    starts: tuple[int, ...]
    layers: tuple[tuple[int, ...], ...]
    tables: int
    convolved: bool
    rank_tile: int
    first_tile: int
    hidden_tile: int
    chunk: int
    chunks: int
    precision: str

    def writers(self, count: int) -> int:
        return min(tile_count(count, BLOCK.value), MOST_PROGRAMS)

    def run(self, batch: passes.Batch) -> None:
        warps = 8 if self.chunk * self.hidden_tile > 2048 else 4
        grid = (self.writers(batch.count),)
        batch.launch(_network_kernel, grid, (), (self,), num_warps=warps, num_stages=1)


@lru_cache(maxsize=256)
def _design(network: Network, precision: str) -> Perceptron | None:
    """None if the narrow layers are too wide for a program's registers."""
    room = WEIGHT_BYTES // (16 if precision == "ieee" else 4)
    (outputs, inputs), *later = network.layers
    first_tile = tile_for(outputs if network.convolved else inputs)
    hidden_tile = tile_for(max(outputs for outputs, _ in later))
    wide = first_tile * network.ranks[0] if network.convolved else outputs
    # More components of a convolution at once would spill registers.
    widest = 4 * first_tile if network.convolved else WIDEST_CHUNK
    narrow = max(first_tile, hidden_tile)
    if narrow > WIDEST_CHUNK:  # Such tiles take twice the shared memory.
        room //= 2
    chunk = min(tile_for(wide, widest), room // narrow)
    if chunk < (narrow if network.convolved else SHORTEST_SUM):
        return None
    return Perceptron(
        ranks=network.ranks,
        starts=tuple(accumulate(network.ranks, initial=0)),
        layers=network.layers,
        tables=len(network.ranks) * (1 + network.product),
        convolved=network.convolved,
        rank_tile=tile_for(network.ranks[0]),
        first_tile=first_tile,
        hidden_tile=hidden_tile,
        chunk=chunk,
        chunks=tile_count(wide, chunk),
        precision=precision,
    )


def training_design(score: Score, batch_size: int) -> passes.Design | None:
    return _design(score.structure, matmul_precision(score.factors[0].dtype))


def can_score(network: Network, place: Tensor) -> bool:
    return _design(network, matmul_precision(place.dtype)) is not None


def _arrange(network: Network, params: Sequence[Tensor]) -> tuple[Perceptron, tuple[int, ...]]:
    design = _design(network, matmul_precision(params[0].dtype))
    if design is None:
        raise ValueError(f"layers of shapes {network.layers} are too wide for the GPU's kernel")
    return design, tuple([table.shape[0] for table in params[: len(network.ranks)]])


def forward(network: Network, params: Sequence[Tensor], indices: Tensor | None) -> Tensor:
    design, sizes = _arrange(network, params)
    return passes.forward(design, tuple(params), sizes, indices, sigmoid=not network.convolved)


def backward(
    grad: Tensor,
    network: Network,
    params: Sequence[Tensor],
    indices: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    design, sizes = _arrange(network, params)
    job = io.Job(
        tuple(params), sizes, io.Head(int(not network.convolved), upstream=grad.contiguous())
    )
    shapes = [param.shape for param in params]
    return passes.backward(design, job, shapes, needs, design.tables, indices)
