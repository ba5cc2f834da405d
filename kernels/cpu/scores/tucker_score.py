"""The Tucker score of a chunk of entries, and its gradients.

Entries come as contiguous records, grouped by their row of mode 0. A matrix product contracts a
block of those rows with the core, giving one slice a group. A tile of the slice then stays in
registers while the group's entries stream past, with the last mode along the vector lanes and the
one before it, the middle mode, down the tile. Any outer modes between scale the tile. The backward
pass overwrites each slice with its gradient, and two more products fold that into the core and the
rows.

`params` and `grads` hold the factors, the core and the bias. An empty gradient is not wanted.
"""

import math
from typing import Any

from numba import types

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled, subroutine
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, carve
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.scores.entries import BACKWARD, PREDICT, TRAIN
from fasttucker.kernels.cpu.scores.grouping import find_groups
from fasttucker.kernels.cpu.scores.matmul import (
    TILE_HEIGHT,
    add_transposed_product,
    dot_four_rows,
    matrix_plan,
    multiply,
    split_evenly,
)
from fasttucker.kernels.cpu.train.losses import differentiate_loss, sum_of


def tucker_plan(ranks: tuple[int, ...], real: Any) -> Plan:
    order, lanes = len(ranks), simd.lanes_of(real)
    depth, width, size = ranks[0], ranks[-1], math.prod(ranks[1:])
    middle = ranks[-2] if order > 2 else 1
    # The backward pass holds a tile and its gradient, and a few registers are left for the rest.
    spare = (simd.REGISTERS - 6) // simd.registers_for(real, width)
    tall, last_tall = split_evenly(middle, max(2, min(16, spare - 1)))
    short, last_short = split_evenly(middle, max(2, min(8, spare // 2)))
    dot_height, last_dot_height = split_evenly(depth, simd.REGISTERS // 5 - 1)
    # Up to 32 slices amortise a pass over the core, if they stay within about half of an L2 cache.
    block = max(1, min(32, 2**17 // max(size, depth)) // TILE_HEIGHT) * TILE_HEIGHT
    return Plan(
        score=tucker_score,
        grouped=True,
        transposed_width=width if width <= min(8, lanes) and middle > 2 else 1,
        real=real,
        lanes=lanes,
        order=order,
        ranks=ranks,
        outer_strides=tuple(math.prod(ranks[mode + 1 : -2]) for mode in range(order)),
        outer_size=math.prod(ranks[1:-2]),
        depth=depth,
        middle=middle,
        width=width,
        slice_size=size,
        block=block,
        core=matrix_plan(depth, size, real),
        forward_height=tall,
        last_forward_height=last_tall,
        backward_height=short,
        last_backward_height=last_short,
        dot_height=dot_height,
        last_dot_height=last_dot_height,
    )


def tucker_scratch_bytes(plan: Plan, chunk: int) -> int:
    reals = 2 * chunk + plan.block * (plan.depth + plan.slice_size)
    return 4 * chunk + reals * plan.real.bitwidth // 8 + 7 * CACHE_LINE


@helper
def _outer_offset(plan: Any, record: Any, outer: int, mode: int) -> int:
    rank = plan.ranks[mode]
    return record[mode] * rank + outer // plan.outer_strides[mode] % rank


@helper
def _outer_scale(plan: Any, params: Any, record: Any, outer: int, without: int) -> Any:
    scale = plan.real(1)
    for mode in range(1, plan.order - 2):
        if mode != without:
            scale *= params[mode][_outer_offset(plan, record, outer, mode)]
    return scale


@helper
def _middle_column(plan: Any, params: Any, record: Any, top: int, height: int) -> Any:
    if plan.order == 2:
        return simd.fill(plan.real(1), height, 0)
    mode = plan.order - 2
    return simd.column(params[mode], record[mode] * plan.middle + top, 1, height)


@helper
def _score_tile(plan: Any, params: Any, group: Any, outer: int, top: int, height: int) -> None:
    values, records, begin, end, scores = group
    corner = (outer * plan.middle + top) * plan.width
    tile = simd.load_rows(values, corner, plan.width, height, plan.width)
    last = plan.order - 1
    place = begin
    while place < end:
        record = records[place * plan.order :]
        folded = simd.sum_rows(_middle_column(plan, params, record, top, height) * tile)
        score = simd.total(folded * simd.load(params[last], record[last] * plan.width, plan.width))
        score *= _outer_scale(plan, params, record, outer, 0)
        scores[place] = score if corner == 0 else scores[place] + score
        place = next_rolled(place)


@helper
def _differentiate_tile(
    plan: Any, params: Any, grads: Any, group: Any, outer: int, top: int, height: int
) -> None:
    values, records, begin, end, slopes = group
    corner = (outer * plan.middle + top) * plan.width
    tile = simd.load_rows(values, corner, plan.width, height, plan.width)
    tile_grad = simd.fill(plan.real(0), height, plan.width)
    middle, last = plan.order - 2, plan.order - 1
    # For short rows, multiplying by the transpose is cheaper than summing across lanes.
    transposed = simd.transpose(
        simd.load_rows(values, corner, plan.width, height, plan.transposed_width)
    )
    wants_tile = grads[0].size + grads[plan.order].size > 0
    place = begin
    while place < end:
        record = records[place * plan.order :]
        at = record[last] * plan.width
        middle_at = record[middle] * plan.middle + top
        row = simd.load(params[last], at, plan.width)
        scales = _middle_column(plan, params, record, top, height)
        slope = slopes[place] * _outer_scale(plan, params, record, outer, 0)
        folded = simd.sum_rows(scales * tile)
        if plan.transposed_width == plan.width:
            across = simd.column(params[last], at, 1, plan.transposed_width)
            dots = simd.sum_rows(across * transposed)
        else:
            dots = simd.sum_each_row(tile * row)
        scaled_row = row * slope
        if wants_tile:
            tile_grad += scales * scaled_row
        if grads[last].size:
            simd.add_to(grads[last], at, folded * slope)
        if middle and grads[middle].size:
            simd.add_to(grads[middle], middle_at, dots * slope)
        for mode in range(1, middle):
            if grads[mode].size:
                part = simd.total(folded * row) * _outer_scale(plan, params, record, outer, mode)
                grads[mode][_outer_offset(plan, record, outer, mode)] += slopes[place] * part
        place = next_rolled(place)
    simd.store_rows(values, corner, plan.width, tile_grad)


@helper
def _gather_rows(plan: Any, rows: Any, factor: Any, group_rows: Any, groups: int) -> None:
    for group in range(groups):
        row = factor[group_rows[group] * plan.depth :]
        for at in range(0, plan.depth, plan.lanes):
            part = simd.load_first(row, at, plan.depth - at, plan.lanes)
            simd.store_first(rows, group * plan.depth + at, plan.depth - at, part)


@helper
def _fold_into_rows(plan: Any, core: Any, target: Any, top: int, height: int) -> None:
    grad, group_rows, groups, slices = target
    size = plan.slice_size
    for first in range(0, groups, 4):
        dots = dot_four_rows(plan, slices[first * size :], core[top * size :], size, height)
        for group in range(4):
            if first + group < groups:
                simd.add_to(grad, group_rows[first + group] * plan.depth + top, dots[group])


@subroutine
def tucker_score(
    plan: Any,
    task: int,
    params: Any,
    grads: Any,
    entries: Any,
    count: int,
    per_entry: Any,
    objective: Any,
    memory: Any,
) -> float:
    """Do `task` for `count` entries, adding to `grads`. Returns the summed loss when training."""
    records, scores = entries[0], per_entry
    slopes = per_entry
    if task == TRAIN:
        scores, memory = carve(memory, count, plan.real)
        slopes, memory = carve(memory, count, plan.real)
    starts, memory = carve(memory, count + 1, types.int32)
    groups = find_groups(plan.order, records, count, starts)
    block_rows, memory = carve(memory, plan.block, types.int32)
    rows, memory = carve(memory, plan.block * plan.depth, plan.real)
    slices, memory = carve(memory, plan.block * plan.slice_size, plan.real)
    core, biases = params[plan.order], params[plan.order + 1]
    bias = biases[0] if biases.size else plan.real(0)
    loss = 0.0
    for first in range(0, groups, plan.block):
        size = min(plan.block, groups - first)
        bounds = starts[first:]
        begin, end = bounds[0], bounds[size]
        for at in range(size):
            block_rows[at] = records[bounds[at] * plan.order]
        _gather_rows(plan, rows, params[0], block_rows, size)
        multiply(plan.core, slices, rows, core, size)

        if task != BACKWARD:
            bottom = plan.middle - plan.last_forward_height
            for at in range(size):
                group = slices[at * plan.slice_size :], records, bounds[at], bounds[at + 1], scores
                for outer in range(plan.outer_size):
                    for top in range(0, bottom, plan.forward_height):
                        _score_tile(plan, params, group, outer, top, plan.forward_height)
                    _score_tile(plan, params, group, outer, bottom, plan.last_forward_height)
            for place in range(begin, end):
                scores[place] += bias
        if task == PREDICT:
            continue
        if task == TRAIN:
            loss += differentiate_loss(
                objective, True, scores[begin:], per_entry[begin:], slopes[begin:], end - begin
            )

        bottom = plan.middle - plan.last_backward_height
        for at in range(size):
            group = slices[at * plan.slice_size :], records, bounds[at], bounds[at + 1], slopes
            for outer in range(plan.outer_size):
                for top in range(0, bottom, plan.backward_height):
                    _differentiate_tile(
                        plan, params, grads, group, outer, top, plan.backward_height
                    )
                height = plan.last_backward_height
                _differentiate_tile(plan, params, grads, group, outer, bottom, height)
        if grads[plan.order].size:
            add_transposed_product(plan.core, grads[plan.order], rows, slices, size)
        if grads[0].size:
            target, bottom = (grads[0], block_rows, size, slices), plan.depth - plan.last_dot_height
            for top in range(0, bottom, plan.dot_height):
                _fold_into_rows(plan, core, target, top, plan.dot_height)
            _fold_into_rows(plan, core, target, bottom, plan.last_dot_height)

    if task != PREDICT and grads[plan.order + 1].size:
        grads[plan.order + 1][0] += sum_of(slopes, count)
    return loss
