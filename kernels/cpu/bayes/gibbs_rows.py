"""The kernel that draws a mode's rows from their conditionals, one row in each vector lane.

Each row takes a Newton step from where it is, plus noise. That is an exact draw, and float32 then
only has to resolve the residuals, not the values. The batches of matrices have one row more than
the rank: the residual is one more component in the Gram matrix, so that row is the gradient.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int32, int64

from fasttucker.kernels.cpu.bayes.gibbs_algebra import (
    LANES,
    TILE,
    add_products,
    add_transposed_product,
    clear,
    descend,
    factorise,
    filtered_row,
    into_lanes,
    quadratic_form,
    solve_transposed,
)
from fasttucker.kernels.cpu.bayes.gibbs_entries import AT_EDGE, DEPTH, GROUP_SIZE, SPREAD, Entries
from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import span
from fasttucker.kernels.cpu.runtime.simd.lanes import pick, sum_neighbours, uniform
from fasttucker.kernels.cpu.runtime.tasks import FIRST, next_task

_BLOCK = 16  # Entries of each lane that enter the Gram matrices at a time.
_BLOCK_STRIDE = (_BLOCK + 1) * LANES  # A power of two would use few of the cache's sets.
_VECTORS = 5
_SINE = tuple((-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6))


class Prior(NamedTuple):
    """Σ_j filters[g, j] ⊙ (x[t − lags[j]] − mean) ~ N(0, precisions[g]⁻¹), for every row t.

    `lags` rises from 0, and g indexes the last lag that row t can reach. An unordered mode has
    the single lag 0 and a filter of ones.
    """

    lags: np.ndarray  # int64 (G,)
    mean: np.ndarray  # float32 (width,)
    filters: np.ndarray  # float32 (G, G, width)
    precisions: np.ndarray  # float32 (G, width, width)


class Draw(NamedTuple):
    """A step is `pull` times that to the conditional mean, plus `noise` times its spread."""

    pull: float
    noise: float
    key: int


class Job(NamedTuple):
    """The arguments of `gibbs.draw_rows`. Arrays are contiguous, and empty where there are none."""

    table: np.ndarray
    weights: np.ndarray
    errors: np.ndarray
    entries: Entries
    prior: Prior
    rank: int
    is_weighted: bool  # Whether another mode has weights other than 1.
    nonnegative: bool
    precision: float
    draw: Draw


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
        value = simd.load(values, first + place, LANES)
        at = first + place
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
    lags, mean, filters, precisions, count = prior
    terms, stride, size = target
    width = mean.size
    rank = size - 1
    slope = terms[rank * stride :]
    pull = spare[width * LANES :]
    present = spare[2 * width * LANES :]
    clear(terms if fresh else slope, size * stride if fresh else stride)
    for reached in range(0 if group[AT_EDGE] else lags.size - 1, lags.size):
        # The innovations of the rows from `low` to `high` reach back by that many lags.
        low = lags[reached]
        high = min(lags[reached + 1], count) if reached + 1 < lags.size else count
        taps = filters[reached * lags.size * width :]
        precision = precisions[reached * width * width :]
        for position in range(reached + 1):
            found = False
            for lane in range(LANES):
                inside = low <= group[lane] + lags[position] < high
                present[lane] = inside
                found = found | inside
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
            gains = taps[position * width :]
            mask = simd.load(present, 0, LANES)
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
    turn = uniform(rows, key) - 0.5
    sine = simd.fill(float32(_SINE[5]), 1, LANES)
    for power in range(4, -1, -1):
        sine = sine * (turn * turn) + _SINE[power]
    return simd.sqrt(simd.absolute(2 * simd.log(uniform(rows, key + 1)))) * sine * turn


@subroutine
def _add_prior(gram: Any, terms: Any, precisions: Any, target: Any) -> None:
    """The normal equations: the Gram matrices times each lane's noise precision, plus the prior."""
    matrix, stride, size = target
    scale = simd.load(precisions, 0, LANES)
    for row in range(size):
        for at in range(row * stride, row * (stride + LANES) + 1, TILE * LANES):
            tile = simd.load_rows(gram, at, LANES, TILE, LANES) * scale
            simd.store_rows(matrix, at, LANES, tile + simd.load_rows(terms, at, LANES, TILE, LANES))


@subroutine
def _draw_step(
    matrix: Any, stride: int, rank: int, group: Any, draw: Draw, step: Any, pivots: Any
) -> None:
    """Solve the normal equations, with noise added between the two triangular solves."""
    pull, noise, key = draw
    for row in range(rank + 1):
        simd.store(pivots, row * LANES, simd.load(matrix, row * (stride + LANES), LANES))
    factorise(matrix, stride, rank, pivots)
    for unit in range(rank):
        at = rank * stride + unit * LANES
        normals = _normals(group, key + 2 * unit)
        simd.store(matrix, at, pull * simd.load(matrix, at, LANES) + noise * normals)
    solve_transposed(matrix, stride, rank, pivots, step)


@subroutine
def draw_groups(plan: Any, job: Job, seat: Any, memory: Any) -> None:
    """Rows of one colour are independent, so a round draws a colour, in tasks of a few groups."""
    entries = job.entries
    rank = job.rank
    width = job.prior.mean.size
    table = span(job.table, float32)
    weights = span(job.weights, float32)
    errors = span(job.errors, float32)
    groups = span(entries.groups, int32)
    slots = span(entries.slots, int64)
    cuts = span(entries.cuts, int64)
    rows = table[entries.first_row * width :]
    others = span(entries.others, int32)
    source = table, width, weights, others, span(entries.values, float32), job.is_weighted
    prior = (
        span(job.prior.lags, int64),
        span(job.prior.mean, float32),
        span(job.prior.filters, float32),
        span(job.prior.precisions, float32),
        entries.counts.size,
    )
    # Scratch memory holds three batches of matrices, then the vectors, then a block of entries.
    vector, square, stride = _sizes(rank)
    gram = span(memory, float32)
    terms = gram[square:]
    matrix = gram[2 * square :]
    current = gram[3 * square :]
    step = current[vector:]
    spare = current[2 * vector :]
    block = current[_VECTORS * vector :]
    clear(gram, memory.size // 4)  # The tiles' excess must not hold slow denormals.
    has_curvature = False
    ticket = FIRST
    while True:
        ticket = next_task(seat, (entries.tasks, 0), (cuts.size - 1) // entries.tasks, ticket)
        if ticket[0] < 0:
            return
        task = ticket[0] * entries.tasks + ticket[2]
        for number in range(cuts[task], cuts[task + 1]):
            # Load the group's rows, one in each lane, and their noise precisions.
            group = groups[number * GROUP_SIZE :]
            for lane in range(LANES):
                weight = weights[entries.first_row + group[lane]] if weights.size else float32(1)
                step[lane] = job.precision * weight**2
                for top in range(0, width, LANES):
                    piece = simd.load(rows, group[lane] * width + top, LANES)
                    simd.store(current, (top + lane) * LANES, piece)
            into_lanes(current, LANES, width, 1)
            # Sum the normal equations. Away from the edges, all rows' priors have one curvature.
            _sum_gram(source, slots[number], group, current, (gram, stride, rank + 1), block)
            fresh = group[AT_EDGE] != 0 or not has_curvature
            has_curvature = group[AT_EDGE] == 0
            _sum_prior(prior, rows, group, fresh, (terms, stride, rank + 1), spare)
            _add_prior(gram, terms, step, (matrix, stride, rank + 1))
            # Solve them, and take the step.
            if job.nonnegative:
                descend(matrix, stride, rank, current, step)
            else:
                _draw_step(matrix, stride, rank, group, job.draw, step, spare)
            for at in range(0, rank * LANES, LANES):
                simd.add_to(current, at, simd.load(step, at, LANES))
            into_lanes(current, LANES, width, 1)
            # The Gram matrix also gives the squared errors after the step.
            if errors.size:
                simd.store(step, rank * LANES, simd.fill(float32(-1), 1, LANES))
                simd.store(spare, 0, quadratic_form(gram, stride, rank + 1, step))
            for lane in range(LANES - 1, -1, -1):  # Spare lanes repeat a row, and must not win.
                if errors.size:
                    errors[group[lane]] = 0 if spare[lane] < 0 else spare[lane]
                for top in range(0, width, LANES):
                    piece = simd.load(current, (top + lane) * LANES, LANES)
                    simd.store(rows, group[lane] * width + top, piece)
