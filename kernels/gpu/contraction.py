"""The Tucker and CP scores of a block of entries, and their derivatives, as device functions.

Anything with a value per entry is a block × 1 column. `rows` holds one for each mode, and `live`
marks the entries that exist and lie inside the tables: no other entry touches memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fasttucker.kernels.gpu.launch import add_product, load_widened, zeros_for


class Model(NamedTuple):
    """Tensors on the host, pointers in a kernel. Without a core, the model is CP."""

    factors: Any
    sizes: Any
    core: Any
    bias: Any
    row_biases: Any


@triton.jit
def locate(
    model: Model,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    PLAN: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """Return `rows` and `live` for int64 `entries`."""
    exists = entries < count
    live = exists
    rows: tl.tuple = ()
    for mode in tl.static_range(len(PLAN.ranks)):
        if indices is None:
            row = entries
        else:
            cells = indices + entries * entry_stride + mode * mode_stride.to(tl.int64)
            row = tl.load(cells, mask=exists, other=0).to(tl.int64)
            # Read as unsigned, a negative index is too large.
            live &= row.to(tl.uint64) < tl.cast(model.sizes[mode], tl.uint64)
        rows = rows + (row,)  # noqa: RUF005 (Triton has no starred expressions)
    return rows, live


@triton.jit
def _parameters(pointers: tl.tensor, mask: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    values = load_widened(pointers, mask)
    if PLAN.nonnegative:
        values = tl.abs(values)
    return values


@triton.jit
def gather(
    model: Model,
    rows: tl.tuple,
    live: tl.tensor,
    columns: tl.tensor,
    MODE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    cells = model.factors[MODE] + rows[MODE] * PLAN.ranks[MODE] + columns
    return _parameters(cells, live & (columns < PLAN.ranks[MODE]), PLAN)


@triton.jit
def outer_products(
    values: tl.tensor,
    model: Model,
    rows: tl.tuple,
    live: tl.tensor,
    positions: tl.tensor,
    OTHERS: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Multiply `values` by some positions of the Kronecker product of the outer modes' rows."""
    for member in tl.static_range(len(OTHERS.outer)):
        columns = positions // OTHERS.places[member] % PLAN.ranks[OTHERS.outer[member]]
        starts = rows[OTHERS.outer[member]] * PLAN.ranks[OTHERS.outer[member]]
        values *= load_widened(model.factors[OTHERS.outer[member]] + starts + columns, live)
    return values


@triton.jit
def outer_offsets(positions: tl.tensor, OTHERS: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """Where in the core those positions lie."""
    offsets = positions * 0
    for member in tl.static_range(len(OTHERS.outer)):
        columns = positions // OTHERS.places[member] % PLAN.ranks[OTHERS.outer[member]]
        offsets += columns * PLAN.core_strides[OTHERS.outer[member]]
    return offsets


@triton.jit
def _contract_unrolled(
    model: Model,
    rows: tl.tuple,
    live: tl.tensor,
    columns: tl.tensor,
    MODE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    OTHERS: tl.constexpr = PLAN.others[MODE]
    INNER: tl.constexpr = OTHERS.inner
    RANK: tl.constexpr = PLAN.ranks[INNER]
    starts = model.factors[INNER] + rows[INNER] * RANK
    inner: tl.tuple = ()
    for column in tl.static_range(RANK):
        inner = inner + (load_widened(starts + column, live),)  # noqa: RUF005
    total = zeros_for(model.core, PLAN.block, PLAN.tiles[MODE])
    # Reading the last column again for the padding spares each load a mask.
    slab = model.core + tl.minimum(columns, PLAN.ranks[MODE] - 1) * PLAN.core_strides[MODE]
    for position in range(OTHERS.size):
        cells = slab + outer_offsets(position, OTHERS, PLAN)
        term = inner[0] * tl.load(cells).to(total.dtype)
        for column in tl.static_range(1, RANK):
            term += inner[column] * tl.load(cells + column * PLAN.core_strides[INNER]).to(
                term.dtype
            )
        total += outer_products(term, model, rows, live, position, OTHERS, PLAN)
    return total


@triton.jit
def _contract_by_dot(
    model: Model,
    rows: tl.tuple,
    live: tl.tensor,
    columns: tl.tensor,
    MODE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    OTHERS: tl.constexpr = PLAN.others[MODE]
    INNER: tl.constexpr = OTHERS.inner
    zeros = zeros_for(model.core, PLAN.block, PLAN.tiles[MODE])
    total = zeros
    # No grid has a third axis. A count known to the compiler is unrolled, which spills registers.
    positions = OTHERS.size * tl.num_programs(2)
    for start in range(0, PLAN.ranks[INNER], OTHERS.summed_tile):
        summed = start + tl.arange(0, OTHERS.summed_tile)
        inner = gather(model, rows, live, summed[None, :], INNER, PLAN)
        slab = model.core + summed[:, None] * PLAN.core_strides[INNER]
        slab += columns * PLAN.core_strides[MODE]
        in_core = (summed[:, None] < PLAN.ranks[INNER]) & (columns < PLAN.ranks[MODE])
        # Scaling the result, not the operand, lets `inner` stay in place for the whole loop.
        for position in range(positions):
            weights = load_widened(slab + outer_offsets(position, OTHERS, PLAN), in_core)
            term = add_product(zeros, inner, weights, PLAN.precision)
            total += outer_products(term, model, rows, live, position, OTHERS, PLAN)
    return total


@triton.jit
def row_derivative(
    model: Model,
    rows: tl.tuple,
    live: tl.tensor,
    columns: tl.tensor,
    MODE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The derivative of each entry's score by some columns of its row in one mode."""
    if model.core is None:
        derivative = gather(model, rows, live, columns, (MODE + 1) % len(rows), PLAN)
        for step in tl.static_range(2, len(rows)):
            derivative *= gather(model, rows, live, columns, (MODE + step) % len(rows), PLAN)
    elif PLAN.others[MODE].unrolled:
        derivative = _contract_unrolled(model, rows, live, columns, MODE, PLAN)
    else:
        derivative = _contract_by_dot(model, rows, live, columns, MODE, PLAN)
    return derivative


@triton.jit
def score(model: Model, rows: tl.tuple, live: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The score is linear in each row, so it is a row times the derivative by that row."""
    LAST: tl.constexpr = len(rows) - 1
    terms = zeros_for(model.factors[LAST], PLAN.block, PLAN.tiles[LAST])
    for start in range(0, PLAN.ranks[LAST], PLAN.tiles[LAST]):
        columns = start + tl.arange(0, PLAN.tiles[LAST])[None, :]
        own = gather(model, rows, live, columns, LAST, PLAN)
        derivative = row_derivative(model, rows, live, columns, LAST, PLAN)
        # An infinite parameter would turn the padding's zeros into NaN.
        terms += tl.where(columns < PLAN.ranks[LAST], own * derivative, 0.0)
    total = tl.sum(terms, axis=1)[:, None]
    if model.bias is not None:
        total += tl.load(model.bias).to(total.dtype)
    for mode in tl.static_range(len(model.row_biases)):
        total += _parameters(model.row_biases[mode] + rows[mode], live, PLAN)
    return total
