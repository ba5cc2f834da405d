"""A perceptron's forward and backward pass over a block of entries, with widths known at run time.

`values` has one row of `STRIDE` for each unit, and the entries lie along the vector lanes. So no
width is padded, and both passes read a weight matrix where and as the model keeps it. The backward
pass replaces each unit's values with their gradients.

`wiring` has `FIELDS` numbers for each layer, and `params` a weight matrix and a bias for each.
A unit gives 0 below its entry in `floors`, which makes it a ReLU or leaves it linear.
"""

from typing import Any, NamedTuple

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.plan import Plan

BLOCK = 256
STRIDE = BLOCK + 16  # Rows a power of two apart would share a few of the cache's sets.
_HEIGHT = 4
_TALL = simd.REGISTERS // 2
_PASSING_UNITS = simd.VECTOR_BYTES // 4  # The last ones, for a transposed panel or for sums.
SPARE_UNITS = max(_TALL, _PASSING_UNITS) + _PASSING_UNITS  # The others hold whole tiles' excess.
_REDUCTION_COST = 5  # In multiply-adds, for each register that is summed across its lanes.
_TILE_ROWS = simd.REGISTERS // 8  # With `_HEIGHT`, half the registers are accumulators.
_TILE_SIZE = _TILE_ROWS * _HEIGHT


class Layer(NamedTuple):
    """Maps `inputs` units from `source` on to `outputs` units from `target` on.

    It does so `repeats` times, on consecutive units, as a convolution does. With `gates` it ends in
    a SiLU, whose slopes it keeps in the units from that one on.
    """

    inputs: int
    outputs: int
    source: int
    target: int
    repeats: int = 1
    gates: int = 0


FIELDS = len(Layer._fields)


def layer_plan(real: Any) -> Plan:
    lanes = simd.lanes_of(real)
    return Plan(real=real, lanes=lanes, panel=_TILE_ROWS * lanes)


@helper
def _product_tile(plan: Any, operands: Any, shape: Any, unit: int, at: int, height: int) -> None:
    out, matrix, source, bias, floors = operands
    depth, unit_stride, depth_stride = shape
    tile = simd.fill(plan.real(0), height, plan.panel)
    place = unit * STRIDE + at
    for k in range(depth):
        scales = simd.column(matrix, unit * unit_stride + k * depth_stride, unit_stride, height)
        tile += scales * simd.load(source, k * STRIDE + at, plan.panel)
    if bias.size:
        tested = tile = tile + simd.column(bias, unit, 1, height)
    else:
        tested = simd.load_rows(out, place, STRIDE, height, plan.panel)
    tile = simd.if_less(tested, simd.column(floors, unit, 1, height), 0, tile)
    simd.store_rows(out, place, STRIDE, tile)


@subroutine
def _product(plan: Any, operands: Any, units: int, shape: Any, count: int) -> None:
    """out = matrix @ source + bias, floored. With no bias, it is 0 where `out` was floored."""
    whole = units - units % _HEIGHT
    for at in range(0, count, plan.panel):
        for unit in range(0, whole, _HEIGHT):
            _product_tile(plan, operands, shape, unit, at, _HEIGHT)
        for unit in range(whole, units):
            _product_tile(plan, operands, shape, unit, at, 1)


@subroutine
def _add_outer_products(
    plan: Any, grad: Any, slopes: Any, source: Any, shape: Any, turned: Any
) -> None:
    """With the inputs turned to lie along the lanes, so that few entries cost no more each."""
    inputs, outputs, count = shape
    lanes = plan.lanes
    for unit in range(0, inputs, lanes):
        for at in range(0, count, lanes):
            square = simd.load_rows(source, unit * STRIDE + at, STRIDE, lanes, lanes)
            simd.store_rows(turned, at * lanes, lanes, simd.transpose(square))
        for row in range(0, outputs, _TALL):
            tile = simd.fill(plan.real(0), _TALL, lanes)
            for at in range(count):
                above = simd.column(slopes, row * STRIDE + at, STRIDE, _TALL)
                tile += above * simd.load(turned, at * lanes, lanes)
            place = row * inputs + unit
            simd.add_rows_first(grad, place, inputs - unit, inputs, outputs - row, tile)


@subroutine
def _add_weight_gradient(
    plan: Any, grad: Any, slopes: Any, source: Any, shape: Any, sums: Any
) -> None:
    """As dot products over the entries, unless the layer is wide enough to fill whole lanes."""
    inputs, outputs, count = shape
    turned_cost = -(-inputs // plan.lanes) * (-(-outputs // _TALL) * _TALL + 6) * count
    if turned_cost < inputs * outputs * (count // plan.lanes + _REDUCTION_COST):
        _add_outer_products(plan, grad, slopes, source, shape, sums)
        return
    for row in range(0, outputs, _TILE_ROWS):
        for unit in range(0, inputs, _HEIGHT):
            tile = simd.fill(plan.real(0), _TILE_SIZE, plan.lanes)
            for at in range(0, count, plan.lanes):
                above = simd.load_rows(slopes, row * STRIDE + at, STRIDE, _TILE_ROWS, plan.lanes)
                below = simd.load_rows(source, unit * STRIDE + at, STRIDE, _HEIGHT, plan.lanes)
                tile += simd.row_products(above, below)
            simd.store(sums, 0, simd.sum_each_row(tile))
            block = simd.load_rows(sums, 0, _HEIGHT, _TILE_ROWS, _HEIGHT)
            simd.add_rows_first(
                grad, row * inputs + unit, inputs - unit, inputs, outputs - row, block
            )


@helper
def _layer(wiring: Any, number: int) -> Any:
    own = wiring[number * FIELDS :]
    return own[0], own[1], own[2], own[3], own[4], own[5]


@subroutine
def forward(plan: Any, wiring: Any, floors: Any, params: Any, values: Any, count: int) -> None:
    """`count` is a whole number of panels, and the input units are set for them all."""
    for number in range(params.size // 2):
        inputs, outputs, source, target, repeats, gates = _layer(wiring, number)
        matrix = params[2 * number]
        bias = params[2 * number + 1]
        for repeat in range(repeats):
            first = target + repeat * outputs
            below = values[(source + repeat * inputs) * STRIDE :]
            operands = values[first * STRIDE :], matrix, below, bias, floors[first:]
            _product(plan, operands, outputs, (inputs, inputs, 1), count)
        for unit in range(outputs if gates else 0):
            row = values[(target + unit) * STRIDE :]
            gate = values[(gates + unit) * STRIDE :]
            for at in range(0, count, plan.lanes):
                x = simd.load(row, at, plan.lanes)
                share = 1 / (1 + simd.exp(0 - x))
                x *= share
                simd.store(row, at, x)
                simd.store(gate, at, share + x * (1 - share))


@subroutine
def backward(
    plan: Any, wiring: Any, floors: Any, tables: Any, values: Any, count: int, to_inputs: bool
) -> None:
    """Add to the gradients that are not empty, given the last layer's in its units' values."""
    params, grads = tables
    for number in range(params.size // 2 - 1, -1, -1):
        inputs, outputs, source, target, repeats, gates = _layer(wiring, number)
        matrix = params[2 * number]
        grad = grads[2 * number]
        bias_grad = grads[2 * number + 1]
        for repeat in range(repeats):
            first = source + repeat * inputs
            slopes = values[(target + repeat * outputs) * STRIDE :]
            for unit in range(outputs):
                summed = simd.fill(plan.real(0), 1, plan.lanes)
                for at in range(0, count, plan.lanes):
                    slope = simd.load(slopes, unit * STRIDE + at, plan.lanes)
                    if gates:
                        slope *= simd.load(values, (gates + unit) * STRIDE + at, plan.lanes)
                        simd.store(slopes, unit * STRIDE + at, slope)
                    summed += slope
                if bias_grad.size:
                    bias_grad[unit] += simd.total(summed)
            below = values[first * STRIDE :]
            if grad.size:
                spare = values[values.size - _PASSING_UNITS * STRIDE :]
                _add_weight_gradient(plan, grad, slopes, below, (inputs, outputs, count), spare)
            if number or to_inputs:
                operands = below, matrix, slopes, matrix[matrix.size :], floors[first:]
                _product(plan, operands, inputs, (outputs, 1, inputs), count)
