"""Drawing one mode's CP rows from their Gaussian conditionals.

All modes' rows are stacked in one float32 table whose width is the rank padded with zeros to whole
vectors. Rank and order are run-time values, so one compilation serves them all.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int32, int64

from fasttucker.kernels.cpu.bayes.gibbs_algebra import (
    BLOCK,
    LANES,
    add_gram,
    add_scaled,
    clear,
    combine_rows,
    dot,
    factorise,
    filtered_row,
    perturbed_solve,
    quadratic_form,
)
from fasttucker.kernels.cpu.runtime import simd, team, threads
from fasttucker.kernels.cpu.runtime.jit import helper, kernel, subroutine
from fasttucker.kernels.cpu.runtime.memory import aligned_zeros, carve, span
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, MOST_TASKS, next_task

# A row's factorisation and solves take about as long as gathering this many entries.
_ROW_COST = 100


class Entries(NamedTuple):
    """The entries sorted by one mode's rows."""

    first_row: int  # of this mode, in the stacked table
    starts: np.ndarray  # int64 (rows + 1,)
    others: np.ndarray  # int32 (n, order − 1): the other modes' rows in the stacked table
    values: np.ndarray  # float32 (n,)


class Prior(NamedTuple):
    """Σ_j filters[g, j] ⊙ (x[t − lags[j]] − mean) ~ N(0, precisions[g]⁻¹), for every row t.

    `lags` rises from 0, and g indexes the last lag that row t can reach. An unordered mode has
    the single lag 0 and a filter of ones.
    """

    lags: np.ndarray  # int64 (G,)
    mean: np.ndarray  # float32 (width,)
    filters: np.ndarray  # float32 (G, G, width)
    precisions: np.ndarray  # float32 (G, width, width)


def padded(*shape: int) -> np.ndarray:
    """Aligned float32 zeros whose last size is rounded up to whole vectors."""
    return aligned_zeros((*shape[:-1], -(-shape[-1] // LANES) * LANES), np.float32)


def plan_tasks(starts: np.ndarray, reach: int) -> np.ndarray:
    """Cut the rows into (first, last + 1, tasks to await), by cost and not by thread count.

    Rows within `reach` of each other are dependent, so then every other range is drawn first.
    """
    rows = len(starts) - 1
    cost = starts + _ROW_COST * np.arange(rows + 1)
    cuts = [0]
    for cut in np.searchsorted(cost, np.linspace(0, cost[-1], MOST_TASKS + 1)[1:-1]):
        if cuts[-1] + max(reach, 1) <= cut < rows:
            cuts.append(cut)
    tasks = np.column_stack([cuts, [*cuts[1:], rows], np.zeros(len(cuts), np.int64)])
    if reach:
        tasks[1::2, 2] = len(tasks[::2])
        tasks = np.concatenate([tasks[::2], tasks[1::2]])
    return tasks


def draw_rows(
    table: np.ndarray,
    rank: int,
    weights: np.ndarray,
    entries: Entries,
    tasks: np.ndarray,
    prior: Prior,
    precision: float,
    normals: np.ndarray,
    overshoot: float = 0.0,
) -> np.ndarray:
    """Redraw the mode's rows in place, and return each one's sum of weighted squared errors.

    An entry's noise precision is `precision` times the squared product of its rows' `weights`; the
    returned sums leave out the row's own weight. `normals` is float32 (rows, rank).

    A row x with conditional mean m is drawn around m + overshoot × (m − x), with less noise to
    match. This is Adler's overrelaxation: it keeps the same distribution and mixes faster.
    """
    errors = np.empty(len(normals))
    width = table.shape[1]
    job = table, rank, weights, tuple(entries), tuple(prior), precision, normals, overshoot
    # A second thread pays from about a few thousand entries on.
    limit = min(len(tasks), 1 + (len(entries.values) + _ROW_COST * len(errors)) // 5000)
    team.run_team(_PLAN, (*job, tasks, errors), limit, 4 * width * (BLOCK + 3 * width + 8) + 1024)
    return errors


@helper
def _gather(
    source: Any, order: int, start: int, count: int, row: Any, block: Any, residuals: Any
) -> None:
    """Fill `block` with products of the other modes' rows, and `residuals` with their errors."""
    table, width, weights, others, values = source
    for entry in range(count):
        first = (start + entry) * order
        weight = weights[others[first]]
        for mode in range(1, order):
            weight *= weights[others[first + mode]]
        fitted = simd.fill(float32(0), 1, LANES)
        for at in range(0, width, LANES):
            product = weight * simd.load(table, others[first] * width + at, LANES)
            for mode in range(1, order):
                product *= simd.load(table, others[first + mode] * width + at, LANES)
            simd.store(block, entry * width + at, product)
            fitted += product * simd.load(row, at, LANES)
        residuals[entry] = weight * values[start + entry] - simd.total(fitted)


@subroutine
def _accumulate(
    source: Any, order: int, first: int, last: int, row: Any, gram: Any, memory: Any
) -> float:
    """Sum the Gram matrix, and after it the residuals' moment. Returns their sum of squares."""
    width, squares = source[1], 0.0
    block, memory = carve(memory, BLOCK * width, float32)
    residuals, memory = carve(memory, BLOCK, float32)
    clear(gram, gram.size)
    for start in range(first, last, BLOCK):
        count = min(BLOCK, last - start)
        if order == 2:  # A constant lets LLVM unroll the commonest case.
            _gather(source, 2, start, count, row, block, residuals)
        else:
            _gather(source, order, start, count, row, block, residuals)
        for top in range(0, width, LANES):
            add_gram(gram, block, count, width, top, float32(1))
            moment = combine_rows(block[top:], residuals, count, width)
            simd.store(
                gram, width * width + top, simd.load(gram, width * width + top, LANES) + moment
            )
        squares += dot(residuals, residuals, count)
    return squares


@subroutine
def _prior_terms(
    prior: Any, rows: Any, count: int, row: int, rank: int, fresh: bool, terms: Any, innovation: Any
) -> None:
    """Sum the prior's curvature at the row, if `fresh`, and after it the slope."""
    lags, mean, filters, precisions = prior
    width = mean.size
    slope = terms[width * width :]
    clear(terms if fresh else slope, terms.size if fresh else width)
    for position in range(lags.size):
        later = row + lags[position]
        if later >= count:
            break
        group = lags.size - 1
        while lags[group] > later:
            group -= 1
        taps, precision = filters[group * lags.size * width :], precisions[group * width * width :]
        own = taps[position * width :]
        filtered_row(rows, later, width, lags, group + 1, mean, taps, innovation)
        for at in range(0, width, LANES):
            gains = simd.load(own, at, LANES)
            pull = gains * combine_rows(precision[at:], innovation, rank, width)
            simd.store(slope, at, simd.load(slope, at, LANES) - pull)
            for i in range(rank if fresh else 0):
                added = own[i] * gains * simd.load(precision, i * width + at, LANES)
                simd.store(terms, i * width + at, simd.load(terms, i * width + at, LANES) + added)


@subroutine
def _draw_tasks(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    # Each row takes a Newton step from where it is, plus noise. That is an exact draw, and
    # float32 then only has to resolve the residuals, not the values.
    stacked, rank, row_weights, entries, given, precision, normals, overshoot, tasks, errors = job
    first_row, starts, others, values = entries
    width, order, count = stacked.shape[1], others.shape[1], len(errors)
    table, weights, noise = (
        span(stacked, float32),
        span(row_weights, float32),
        span(normals, float32),
    )
    source = table, width, weights, span(others, int32), span(values, float32)
    lags = span(given[0], int64)
    prior = lags, span(given[1], float32), span(given[2], float32), span(given[3], float32)
    # Each of these three is a square matrix followed by a vector.
    gram, memory = carve(memory, width * (width + 1), float32)
    terms, memory = carve(memory, width * (width + 1), float32)
    matrix, memory = carve(memory, width * (width + 1), float32)
    step, memory = carve(memory, width, float32)
    pivots, memory = carve(memory, 2 * width, float32)
    rows, reach, square = table[first_row * width :], lags[lags.size - 1], width * width
    mix = float32(1 + overshoot), float32(math.sqrt(1 - overshoot * overshoot))

    early = 0
    while early < len(tasks) and tasks[early, 2] == 0:
        early += 1
    ticket = FIRST
    while True:
        ticket = next_task(seat, (early, len(tasks) - early, 0, 0), 1, ticket)
        if ticket[0] < 0:
            return
        task = ticket[1] * early + ticket[2]
        for row in range(tasks[task, 0], tasks[task, 1]):
            current = rows[row * width :]
            squares = _accumulate(
                source, order, starts[row], starts[row + 1], current, gram, memory
            )
            # Away from the ends, the prior's curvature is the previous row's.
            fresh = row == tasks[task, 0] or not reach < row < count - reach
            _prior_terms(prior, rows, count, row, rank, fresh, terms, step)
            scale = float32(precision) * weights[first_row + row] ** 2
            for at in range(0, matrix.size, LANES):
                simd.store(
                    matrix, at, simd.load(terms, at, LANES) + scale * simd.load(gram, at, LANES)
                )
            factorise(matrix, rank, width, pivots)
            perturbed_solve(
                matrix, rank, width, pivots, matrix[square:], noise[row * rank :], mix, step
            )
            add_scaled(current, step, float32(1), width)
            change = quadratic_form(gram, step, width) - 2 * dot(gram[square:], step, width)
            errors[row] = max(squares + change, 0.0)


_PLAN = Plan(work=_draw_tasks)


def sum_of_products(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Σ_r Π_m table[rows[e, m], r] for each entry e. The table is padded, and of any width."""
    out, chunk = np.empty(len(rows)), 4096

    def task(number: int) -> None:
        part = slice(number * chunk, (number + 1) * chunk)
        _sum_of_products(table, rows[part], out[part])

    threads.run_tasks(task, -(-len(rows) // chunk))
    return out


@kernel
def _sum_of_products(table: Any, rows: Any, out: Any) -> None:
    width = table.shape[1]
    for entry in range(len(rows)):
        total = simd.fill(float32(0), 1, LANES)
        first, second = rows[entry, 0] * width, rows[entry, 1] * width
        for at in range(0, width, LANES):
            product = simd.load(table, first + at, LANES) * simd.load(table, second + at, LANES)
            for mode in range(2, rows.shape[1]):
                product *= simd.load(table, rows[entry, mode] * width + at, LANES)
            total += product
        out[entry] = simd.total(total)
