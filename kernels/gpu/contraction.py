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
    rows = ()
    for mode in tl.static_range(PLAN.order):
        if indices is None:
            row = entries
        else:
            cells = indices + entries * entry_stride + mode * mode_stride.to(tl.int64)
            row = tl.load(cells, mask=exists, other=0).to(tl.int64)
            live = live & (row >= 0) & (row < model.sizes[mode])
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
def kronecker(
    model: Model,
    rows: tl.tuple,
    live: tl.tensor,
    positions: tl.tensor,
    GROUP: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The given positions of the Kronecker product of each entry's rows in a group of modes."""
    mask = live & (positions < GROUP.size)
    for member in tl.static_range(GROUP.count):
        columns = positions // GROUP.places[member] % PLAN.ranks[GROUP.modes[member]]
        starts = rows[GROUP.modes[member]] * PLAN.ranks[GROUP.modes[member]]
        values = load_widened(model.factors[GROUP.modes[member]] + starts + columns, mask)
        if member == 0:  # noqa: SIM108
            product = values
        else:
            product = product * values
    return product


@triton.jit
def core_offsets(positions: tl.tensor, GROUP: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    offsets = positions * 0
    for member in tl.static_range(GROUP.count):
        columns = positions // GROUP.places[member] % PLAN.ranks[GROUP.modes[member]]
        offsets += columns * PLAN.core_strides[GROUP.modes[member]]
    return offsets


@triton.jit
def _contract_core(
    model: Model,
    rows: tl.tuple,
    live: tl.tensor,
    columns: tl.tensor,
    MODE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    INNER: tl.constexpr = PLAN.inner[MODE]
    OUTER: tl.constexpr = PLAN.outer[MODE]
    zeros = zeros_for(model.core, PLAN.block, PLAN.tiles[MODE])
    total = zeros
    for start in range(0, INNER.size, INNER.tile):
        positions = start + tl.arange(0, INNER.tile)
        inner = kronecker(model, rows, live, positions[None, :], INNER, PLAN)
        slab = model.core + core_offsets(positions[:, None], INNER, PLAN)
        slab += columns * PLAN.core_strides[MODE]
        in_core = (positions[:, None] < INNER.size) & (columns < PLAN.ranks[MODE])
        if OUTER.count == 0:
            total = add_product(total, inner, load_widened(slab, in_core), PLAN.precision)
        else:
            # Scaling the result, not the operand, lets `inner` stay in place for the whole loop.
            for position in range(OUTER.size):
                weights = load_widened(slab + core_offsets(position, OUTER, PLAN), in_core)
                scale = kronecker(model, rows, live, position, OUTER, PLAN)
                total += scale * add_product(zeros, inner, weights, PLAN.precision)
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
        derivative = gather(model, rows, live, columns, (MODE + 1) % PLAN.order, PLAN)
        for step in tl.static_range(2, PLAN.order):
            derivative *= gather(model, rows, live, columns, (MODE + step) % PLAN.order, PLAN)
    else:
        derivative = _contract_core(model, rows, live, columns, MODE, PLAN)
    return derivative


@triton.jit
def score(model: Model, rows: tl.tuple, live: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The score is linear in each row, so it is a row times the derivative by that row."""
    LAST: tl.constexpr = PLAN.order - 1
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
