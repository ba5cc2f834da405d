"""Drawing one mode's CP rows from their Gaussian conditionals.

All modes' rows are stacked in one float32 table whose width is the rank padded with zeros to whole
vectors. Rank and order are run-time values, so one compilation serves them all.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import float32, int32, int64, uint8

from fasttucker.kernels.cpu import simd, threads
from fasttucker.kernels.cpu.gibbs_algebra import (
    LANES,
    add_gram,
    add_scaled,
    clear,
    dot,
    factorise,
    perturbed_solve,
    quadratic_form,
)
from fasttucker.kernels.cpu.jit import kernel, subroutine
from fasttucker.kernels.cpu.memory import aligned_zeros, carve, scratch, span

# Entries gathered at a time: at rank 64 they fill half of a 32 kB L1 cache.
_BLOCK = 64
_TASKS = 32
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
    return aligned_zeros((*shape[:-1], -(-shape[-1] // LANES) * LANES), torch.float32).numpy()


def plan_tasks(starts: np.ndarray, reach: int) -> np.ndarray:
    """Cut the rows into (first, last + 1, tasks to await), by cost and not by thread count.

    Rows within `reach` of each other are dependent, so then every other range is drawn first.
    """
    rows = len(starts) - 1
    cost = starts + _ROW_COST * np.arange(rows + 1)
    cuts = [0]
    for cut in np.searchsorted(cost, np.linspace(0, cost[-1], _TASKS + 1)[1:-1]):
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
) -> np.ndarray:
    """Redraw the mode's rows in place, and return each one's sum of weighted squared errors.

    An entry's noise precision is `precision` times the squared product of its rows' `weights`; the
    returned sums leave out the row's own weight. `normals` is float32 (rows, rank).
    """
    errors = np.empty(len(normals))
    counters = threads.new_counters()
    width = table.shape[1]
    size = 4 * width * (_BLOCK + 2 * width + 8) + 1024
    state = table, rank, weights, tuple(entries), tuple(prior), precision, normals

    def work() -> None:
        _draw_rows(*state, tasks, counters, errors, scratch(size))

    # Waking a thread costs about as much as gathering a few thousand entries.
    threads.run_together(work, 1 + (len(entries.values) + _ROW_COST * len(errors)) // 10_000)
    return errors


@subroutine
def _gather(
    table: Any, width: int, weights: Any, others: Any, order: int, values: Any, count: int,
    row: Any, block: Any, residuals: Any,
) -> None:  # fmt: skip
    """Fill `block` with products of the other modes' rows, and `residuals` with their errors."""
    for entry in range(count):
        first = entry * order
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
        residuals[entry] = weight * values[entry] - simd.total(fitted)


@subroutine
def _add_prior(
    rows: Any, count: int, row: int, rank: int, width: int, lags: Any, mean: Any, filters: Any,
    precisions: Any, matrix: Any, gradient: Any, innovation: Any,
) -> None:  # fmt: skip
    """Add the curvature and slope of every innovation that the row takes part in."""
    for position in range(lags.size):
        later = row + lags[position]
        if later >= count:
            break
        group = lags.size - 1
        while lags[group] > later:
            group -= 1
        taps, precision = filters[group * lags.size * width :], precisions[group * width * width :]
        own = taps[position * width :]
        for at in range(0, width, LANES):
            centre, total = simd.load(mean, at, LANES), simd.fill(float32(0), 1, LANES)
            for tap in range(group + 1):
                past = simd.load(rows, (later - lags[tap]) * width + at, LANES) - centre
                total += past * simd.load(taps, tap * width + at, LANES)
            simd.store(innovation, at, total)
        for at in range(0, width, LANES):
            gains, slope = simd.load(own, at, LANES), simd.load(gradient, at, LANES)
            for i in range(rank):
                scaled = gains * simd.load(precision, i * width + at, LANES)
                slope -= innovation[i] * scaled
                cell = i * width + at
                simd.store(matrix, cell, simd.load(matrix, cell, LANES) + own[i] * scaled)
            simd.store(gradient, at, slope)


@kernel
def _draw_rows(
    stacked: Any, rank: int, row_weights: Any, entries: Any, prior: Any, precision: float,
    normals: Any, tasks: Any, counters: Any, errors: Any, workspace: Any,
) -> None:  # fmt: skip
    # Each row takes a Newton step from where it is, plus noise. That is an exact draw, and
    # float32 then only has to resolve the residuals, not the values.
    first_row, starts, other_rows, targets = entries
    width, order = stacked.shape[1], other_rows.shape[1]
    table, weights = span(stacked, float32), span(row_weights, float32)
    others, values = span(other_rows, int32), span(targets, float32)
    lags, mean = span(prior[0], int64), span(prior[1], float32)
    filters, precisions = span(prior[2], float32), span(prior[3], float32)
    block, memory = carve(span(workspace, uint8), _BLOCK * width, float32)
    residuals, memory = carve(memory, _BLOCK, float32)
    gram, memory = carve(memory, width * (width + 1), float32)
    matrix, memory = carve(memory, width * (width + 1), float32)
    step, memory = carve(memory, width, float32)
    spare, memory = carve(memory, 2 * width, float32)
    moment, gradient = gram[width * width :], matrix[width * width :]
    rows, noise = table[first_row * width :], span(normals, float32)

    while True:
        task = threads.claim(counters)
        if task >= len(tasks):
            return
        threads.await_finished(counters, tasks[task, 2])
        for row in range(tasks[task, 0], tasks[task, 1]):
            current, squares = rows[row * width :], 0.0
            clear(gram, gram.size)
            for start in range(starts[row], starts[row + 1], _BLOCK):
                count = min(_BLOCK, starts[row + 1] - start)
                rest = others[start * order :]
                _gather(
                    table, width, weights, rest, order, values[start:], count, current, block,
                    residuals,
                )  # fmt: skip
                for top in range(0, width, LANES):
                    add_gram(gram, block, count, width, top, float32(1))
                    total = simd.load(moment, top, LANES)
                    for entry in range(count):
                        total += residuals[entry] * simd.load(block, entry * width + top, LANES)
                    simd.store(moment, top, total)
                squares += dot(residuals, residuals, count)

            own = weights[first_row + row]
            clear(matrix, matrix.size)
            add_scaled(matrix, gram, float32(precision) * own * own, gram.size)
            _add_prior(
                rows, len(errors), row, rank, width, lags, mean, filters, precisions, matrix,
                gradient, step,
            )  # fmt: skip
            factorise(matrix, rank, width, spare)
            perturbed_solve(matrix, rank, width, spare, gradient, noise[row * rank :], step)
            add_scaled(current, step, float32(1), width)
            change = quadratic_form(gram, step, rank, width) - 2 * dot(moment, step, width)
            errors[row] = max(squares + change, 0.0)
        threads.finish(counters)


def scatter_matrix(rows: np.ndarray) -> np.ndarray:
    """rowsᵀ rows for a padded table, without waking BLAS's threads, which would spin beside ours."""
    upper = padded(rows.shape[1], rows.shape[1])
    _scatter(np.ascontiguousarray(rows), upper)
    return np.triu(upper) + np.triu(upper, 1).T


@kernel
def _scatter(rows: Any, upper: Any) -> None:
    width = rows.shape[1]
    for start in range(0, len(rows), _BLOCK):
        block, count = span(rows, float32)[start * width :], min(_BLOCK, len(rows) - start)
        for top in range(0, width, LANES):
            add_gram(span(upper, float32), block, count, width, top, float32(1))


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
