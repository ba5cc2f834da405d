"""The kernel that draws a mode's rows from their conditionals, one row in each vector lane.

Each row takes a Newton step from where it is, plus noise. That is an exact draw, and float32 then
only has to resolve the residuals, not the values. The batches of matrices have one row more than
the rank: the residual is one more component in the Gram matrix, so that row is the gradient.
"""

import math
from typing import Any

from numba import float32, int32, int64

from fasttucker.kernels.cpu.bayes.gibbs_algebra import (
    LANES,
    TILE,
    add_products,
    add_transposed_product,
    clear,
    factorise,
    filtered_row,
    into_lanes,
    quadratic_form,
    solve_transposed,
)
from fasttucker.kernels.cpu.bayes.gibbs_entries import AT_EDGE, DEPTH, GROUP_SIZE, SPREAD
from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import span, spans
from fasttucker.kernels.cpu.runtime.simd.lanes import pick, sum_neighbours, uniform
from fasttucker.kernels.cpu.runtime.tasks import FIRST, next_task

_BLOCK = 16  # Entries of each lane that enter the Gram matrices at a time.
_BLOCK_STRIDE = (_BLOCK + 1) * LANES  # A power of two would use few of the cache's sets.
_VECTORS = 5
_SINE = tuple((-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6))


@helper
def _sizes(rank: int) -> Any:
    """The room for a batch of vectors and for one of matrices, and the latter's stride."""
    room = rank // TILE * TILE + TILE
    return (rank + LANES + TILE) * LANES, room * (room + 1) * LANES, (room + 1) * LANES


def scratch_bytes(rank: int) -> int:
    vector, matrix, _ = _sizes.py_func(rank)
    return 4 * (3 * matrix + (_VECTORS + _BLOCK + 1) * vector)


@helper
def _rows(table: Any, numbers: Any, width: int, at: int) -> Any:
    return simd.gather_rows(table, simd.row_starts(numbers, 0, 1, width, LANES), at, LANES, LANES)


@subroutine
def _gather(source: Any, first: int, count: int, block: Any) -> None:
    """Fill `block` with `count` vectors of weighted values, and below them the rows' products."""
    table, width, weights, others, values, weighted = source
    order = others.size // values.size
    for place in range(0, count * LANES, LANES):
        simd.store(block, place, simd.fill(float32(1), 1, LANES))
    for mode in range(order if weighted else 0):
        own = others[mode * values.size + first :]
        for place in range(0, count * LANES, LANES):
            simd.store(block, place, simd.load(block, place, LANES) * pick(weights, own[place:]))
    for place in range(0, count * LANES, LANES):
        value, at = simd.load(values, first + place, LANES), first + place
        weight = simd.if_less(value, math.inf, simd.load(block, place, LANES), 0)
        simd.store(block, place, simd.if_less(value, math.inf, value * weight, 0))
        for top in range(0, width, LANES):
            product = _rows(table, others[at:], width, top)
            for mode in range(1, order):
                product *= _rows(table, others[mode * values.size + at :], width, top)
            below = (top + 1) * _BLOCK_STRIDE + place
            simd.store_rows(block, below, _BLOCK_STRIDE, simd.transpose(product) * weight)


@subroutine
def _sum_gram(source: Any, first: int, group: Any, current: Any, target: Any, block: Any) -> None:
    gram, stride, size = target
    products = block[_BLOCK_STRIDE:]
    for done in range(0, group[DEPTH], _BLOCK):
        count = min(_BLOCK, group[DEPTH] - done)
        _gather(source, first + done * LANES, count, block)
        for at in range(0, count * LANES, TILE * LANES):
            residuals = simd.load_rows(block, at, LANES, TILE, LANES)
            for unit in range(size - 1):
                tile = simd.load_rows(products, unit * _BLOCK_STRIDE + at, LANES, TILE, LANES)
                residuals -= tile * simd.load(current, unit * LANES, LANES)
            simd.store_rows(products, (size - 1) * _BLOCK_STRIDE + at, LANES, residuals)
        for left in range(0, size, TILE):
            add_products(target, (products, _BLOCK_STRIDE), left, count, float32(1), done > 0)
    for row in range(size if group[SPREAD] > 1 else 0):
        for at in range(row * stride, row * (stride + LANES) + 1, LANES):
            simd.store(gram, at, sum_neighbours(simd.load(gram, at, LANES), group[SPREAD]))


@subroutine
def _sum_prior(prior: Any, rows: Any, group: Any, fresh: bool, target: Any, spare: Any) -> None:
    """The prior's slope and, if `fresh`, its curvature. `spare` holds three batches of vectors."""
    (lags, mean, filters, precisions, count), (terms, stride, size) = prior, target
    width, rank = mean.size, size - 1
    slope, pull, present = (
        terms[rank * stride :],
        spare[width * LANES :],
        spare[2 * width * LANES :],
    )
    clear(terms if fresh else slope, size * stride if fresh else stride)
    for reached in range(0 if group[AT_EDGE] else lags.size - 1, lags.size):
        # The innovations of the rows from `low` to `high` reach back by that many lags.
        low, high = (
            lags[reached],
            min(lags[reached + 1], count) if reached + 1 < lags.size else count,
        )
        taps, precision = (
            filters[reached * lags.size * width :],
            precisions[reached * width * width :],
        )
        for position in range(reached + 1):
            found = False
            for lane in range(LANES):
                inside = low <= group[lane] + lags[position] < high
                present[lane], found = inside, found | inside
            if not found:
                continue
            for top in range(0, width, LANES):
                centre = simd.load(mean, top, LANES)
                for lane in range(LANES):
                    at = min(max(group[lane] + lags[position], low), high - 1) * width + top
                    innovation = filtered_row(
                        rows, at, width, lags, reached + 1, centre, taps[top:]
                    )
                    simd.store(spare, (top + lane) * LANES, innovation)
            into_lanes(spare, LANES, width, 1)
            clear(pull, width * LANES)
            add_transposed_product(pull, precision, spare, rank, width, LANES)
            gains, mask = taps[position * width :], simd.load(present, 0, LANES)
            for i in range(rank):
                gain = mask * gains[i]
                simd.add_to(slope, i * LANES, (0 - gain) * simd.load(pull, i * LANES, LANES))
                for j in range(i + 1 if fresh else 0):
                    simd.add_to(
                        terms, i * stride + j * LANES, gain * (gains[j] * precision[i * width + j])
                    )


@helper
def _normals(rows: Any, key: int) -> Any:
    """By Box and Muller's transform. A row's number is its counter, so threads play no part."""
    turn, sine = uniform(rows, key) - 0.5, simd.fill(float32(_SINE[5]), 1, LANES)
    for power in range(4, -1, -1):
        sine = sine * (turn * turn) + _SINE[power]
    return simd.sqrt(simd.absolute(2 * simd.log(uniform(rows, key + 1)))) * sine * turn


@subroutine
def _step(
    batches: Any, stride: int, rank: int, group: Any, mix: Any, step: Any, pivots: Any
) -> None:
    """Solve for the step. On entry `step` holds each lane's noise precision."""
    (gram, terms, matrix), (pull, noise, key), scale = batches, mix, simd.load(step, 0, LANES)
    for row in range(rank + 1):
        for at in range(row * stride, row * (stride + LANES) + 1, TILE * LANES):
            tile = simd.load_rows(gram, at, LANES, TILE, LANES) * scale
            simd.store_rows(matrix, at, LANES, tile + simd.load_rows(terms, at, LANES, TILE, LANES))
        simd.store(pivots, row * LANES, simd.load(matrix, row * (stride + LANES), LANES))
    factorise(matrix, stride, rank, pivots)
    for unit in range(rank):
        at, normals = rank * stride + unit * LANES, _normals(group, key + 2 * unit)
        simd.store(matrix, at, pull * simd.load(matrix, at, LANES) + noise * normals)
    solve_transposed(matrix, stride, rank, pivots, step)


@subroutine
def draw_groups(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    """Rows of one colour are independent, so a round draws a colour, in tasks of a few groups."""
    reals, words, longs, (first_row, count, rank, weighted, tasks), precision, mix = job
    floats, ints, wide = spans(reals, float32), spans(words, int32), spans(longs, int64)
    table, weights, values, errors, mean = floats[0], floats[1], floats[2], floats[3], floats[4]
    groups, slots, cuts, width = ints[1], wide[0], wide[1], mean.size
    source, rows = (table, width, weights, ints[0], values, weighted), table[first_row * width :]
    prior = wide[2], mean, floats[5], floats[6], count
    (vector, square, stride), gram = _sizes(rank), span(memory, float32)
    terms, matrix, current = gram[square:], gram[2 * square :], gram[3 * square :]
    step, spare, block = current[vector:], current[2 * vector :], current[_VECTORS * vector :]
    clear(gram, memory.size // 4)  # The tiles' excess must not hold slow denormals.
    ticket, known = FIRST, False
    while True:
        ticket = next_task(seat, (tasks, 0), (cuts.size - 1) // tasks, ticket)
        if ticket[0] < 0:
            return
        task = ticket[0] * tasks + ticket[2]
        for number in range(cuts[task], cuts[task + 1]):
            group = groups[number * GROUP_SIZE :]
            for lane in range(LANES):
                step[lane] = precision * weights[first_row + group[lane]] ** 2
                for top in range(0, width, LANES):
                    piece = simd.load(rows, group[lane] * width + top, LANES)
                    simd.store(current, (top + lane) * LANES, piece)
            into_lanes(current, LANES, width, 1)
            _sum_gram(source, slots[number], group, current, (gram, stride, rank + 1), block)
            # Away from the edges, all rows' priors have one curvature.
            fresh, known = group[AT_EDGE] != 0 or not known, group[AT_EDGE] == 0
            _sum_prior(prior, rows, group, fresh, (terms, stride, rank + 1), spare)
            _step((gram, terms, matrix), stride, rank, group, mix, step, spare)
            for at in range(0, rank * LANES, LANES):
                simd.add_to(current, at, simd.load(step, at, LANES))
            into_lanes(current, LANES, width, 1)
            if errors.size:
                simd.store(step, rank * LANES, simd.fill(float32(-1), 1, LANES))
                simd.store(spare, 0, quadratic_form(gram, stride, rank + 1, step))
            for lane in range(LANES - 1, -1, -1):  # Spare lanes repeat a row, and must not win.
                if errors.size:
                    errors[group[lane]] = 0 if spare[lane] < 0 else spare[lane]
                for top in range(0, width, LANES):
                    piece = simd.load(current, (top + lane) * LANES, LANES)
                    simd.store(rows, group[lane] * width + top, piece)
