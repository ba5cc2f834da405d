"""Sums and Wishart draws for the Gibbs sampler's priors.

These are too small for BLAS, whose threads would go on spinning beside the row kernel's.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int64

from fasttucker.kernels.cpu.bayes.gibbs_algebra import (
    LANES,
    PIVOT_FLOOR,
    add_transposed_product,
    clear,
    filtered_row,
)
from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import span
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, MOST_TASKS, next_task
from fasttucker.kernels.cpu.runtime.team import run_team

BLOCK = 32  # Rows that are summed at a time. Short sums overlap in time, and round less.
_PART_ROWS = 256  # Some microseconds of work, which is worth a task.


class Job(NamedTuple):
    """`mean`, `filters` and `precisions` are a `Prior`'s: zeros but for each filter's first tap.

    Each precision becomes M B Bᵀ Mᵀ, a Wishart draw: M Mᵀ inverts `scatter` × I plus the
    innovations' scatter, and B is an upper triangle of `bartlett`. The shorter filters serve only
    the first rows, and see `early_rows` innovations at most. With no lag, `normals` move the mean.
    """

    rows: np.ndarray
    lags: np.ndarray
    mean: np.ndarray
    filters: np.ndarray
    precisions: np.ndarray
    bartlett: np.ndarray
    normals: np.ndarray
    rank: int
    scatter: float
    early_rows: int


@helper
def _part(first: int, end: int, part: int, parts: int) -> tuple[int, int]:
    return first + (end - first) * part // parts, first + (end - first) * (part + 1) // parts


@subroutine
def _add_parts(sums: Any, stride: int, parts: int, size: int, out: Any) -> None:
    for part in range(parts):
        for at in range(0, size, LANES):
            simd.add_to(out, at, simd.load(sums, part * stride + at, LANES))


@helper
def _sum_mean(rows: Any, width: int, first: int, end: int, out: Any) -> None:
    """These rows' share of the mean of all."""
    for start in range(first, end, BLOCK):
        for top in range(0, width, LANES):
            total = simd.fill(float32(0), 1, LANES)
            for row in range(start, min(start + BLOCK, end)):
                total += simd.load(rows, row * width + top, LANES)
            simd.add_to(out, top, total / (rows.size // width))


@helper
def _lag_moments(rows: Any, mean: Any, lags: Any, first: int, last: int, out: Any) -> None:
    """out[a, b] = Σ_t (x[t − lags[a]] − mean) ⊙ (x[t − lags[b]] − mean), over these rows t."""
    width = mean.size
    size = lags.size
    for start in range(first * width, last * width, BLOCK * width):
        for a in range(size):
            for b in range(a + 1):
                for top in range(0, width, LANES):
                    centre = simd.load(mean, top, LANES)
                    total = simd.fill(float32(0), 1, LANES)
                    at = start + top
                    end = min(start + BLOCK * width, last * width)
                    while at < end:
                        left = simd.load(rows, at - lags[a] * width, LANES) - centre
                        total += left * (simd.load(rows, at - lags[b] * width, LANES) - centre)
                        at += width
                    simd.add_to(out, (a * size + b) * width + top, total)


@helper
def _fit_filters(moments: Any, size: int, width: int, shrinkage: Any, filters: Any) -> None:
    """Least squares for each component, by Gauss-Jordan: pivot g solves for the first g lags."""
    for top in range(0, width, LANES):
        own = moments[top:]
        taps = filters[top:]
        ridge = simd.load(own, 0, LANES) * shrinkage + 1e-12
        for a in range(1, size):
            simd.add_to(own, (a * size + a) * width, ridge)
            for b in range(a):
                simd.store(
                    own, (b * size + a) * width, simd.load(own, (a * size + b) * width, LANES)
                )
        for g in range(1, size):
            for a in range(1, size):
                factor = simd.load(own, (a * size + g) * width, LANES) / simd.load(
                    own, (g * size + g) * width, LANES
                )
                for b in range(size if a != g else 0):
                    simd.add_to(
                        own,
                        (a * size + b) * width,
                        (0 - factor) * simd.load(own, (g * size + b) * width, LANES),
                    )
                if a <= g:
                    tap = simd.load(own, a * size * width, LANES) / simd.load(
                        own, (a * size + a) * width, LANES
                    )
                    simd.store(taps, (g * size + a) * width, 0 - tap)


@helper
def _invert_root(matrix: Any, rank: int, width: int, out: Any) -> None:
    """out = L⁻¹, where L Lᵀ is the matrix, which is lost, with its diagonal slightly raised."""
    clear(out, width * width)
    for i in range(rank):
        out[i * width + i] = float32(PIVOT_FLOOR) * matrix[i * width + i]
    for i in range(rank):
        scale = float32(1) / math.sqrt(max(matrix[i * width + i], float32(0)) + out[i * width + i])
        out[i * width + i] = 1
        for at in range(0, width, LANES):
            row = scale * simd.load(matrix, i * width + at, LANES)
            inverse = scale * simd.load(out, i * width + at, LANES)
            simd.store(out, i * width + at, inverse)
            for below in range(i + 1, rank):
                factor = -scale * matrix[i * width + below]
                simd.add_to(matrix, below * width + at, factor * row)
                simd.add_to(out, below * width + at, factor * inverse)


@helper
def _sum_scatter(job: Job, group: int, part: int, parts: int, block: Any, out: Any) -> None:
    """A part of the scatter of the innovations that use this many lags."""
    rows = span(job.rows, float32)
    lags = span(job.lags, int64)
    mean = span(job.mean, float32)
    width = mean.size
    taps = span(job.filters, float32)[group * lags.size * width :]
    count = rows.size // width
    last = count if group + 1 == lags.size else min(count, lags[group] + job.early_rows)
    first, end = _part(lags[group], last, part, parts)
    for start in range(first, end, BLOCK):
        for top in range(0, width, LANES):
            centre = simd.load(mean, top, LANES)
            for row in range(min(BLOCK, end - start)):
                at = (start + row) * width + top
                innovation = filtered_row(rows, at, width, lags, group + 1, centre, taps[top:])
                simd.store(block, row * width + top, innovation)
        add_transposed_product(out, block, block, min(BLOCK, end - start), width, width)


@helper
def _draw_precision(job: Job, group: int, work: Any) -> None:
    """`work` starts with the scatter, and has room for another matrix."""
    mean = span(job.mean, float32)
    normals = span(job.normals, float32)
    rank = job.rank
    width = mean.size
    count = job.rows.size // width
    square = width * width
    root = work[square:]
    for i in range(rank):
        work[i * width + i] += job.scatter
        for at in range(0, width if normals.size else 0, LANES):
            pull = simd.load(mean, at, LANES) * (mean[i] * count / (count + 1))
            simd.add_to(work, i * width + at, pull)
    _invert_root(work, rank, width, root)
    clear(work, square)
    bartlett = span(job.bartlett, float32)[group * square :]
    add_transposed_product(work, bartlett, root, rank, width, width)
    precision = span(job.precisions, float32)[group * square :]
    add_transposed_product(precision, work, work, rank, width, width)
    # `work` is a lower triangle, and a root of the precision. Solving with it draws the mean.
    clear(root, width)
    for i in range(normals.size):
        known = simd.fill(float32(0), 1, LANES)
        for at in range(0, width, LANES):
            known += simd.load(work, i * width + at, LANES) * simd.load(root, at, LANES)
        root[i] = (normals[i] - simd.total(known)) / work[i * width + i]
        mean[i] = mean[i] * count / (count + 1) + root[i] / math.sqrt(count + 1)


@subroutine
def _draw(plan: Any, given: Any, seat: Any, memory: Any) -> None:
    """Three sums over the rows. Each is taken in parts, and then added up and used."""
    job, shared, parts, stride = given
    rows = span(job.rows, float32)
    lags = span(job.lags, int64)
    mean = span(job.mean, float32)
    sums = span(shared, float32)  # A `stride` for each part of each filter.
    work = span(memory, float32)
    width = mean.size
    count = rows.size // width
    size = lags.size
    has_lags = int(size > 1)
    scatters = min(size * parts, MOST_TASKS)
    phases = parts, 1, parts * has_lags, has_lags, scatters, min(size, MOST_TASKS)
    ticket = next_task(seat, phases, 1, FIRST)
    while ticket[0] >= 0:
        _, phase, task, _ = ticket
        own = sums[task * stride :]
        if phase == 0:
            clear(own, width)
            first, end = _part(0, count, task, parts)
            _sum_mean(rows, width, first, end, own)
        elif phase == 1:
            _add_parts(sums, stride, parts, width, mean)
        elif phase == 2:
            own = sums[task * size * stride :]
            clear(own, size * size * width)
            first, end = _part(lags[size - 1], count, task, parts)
            _lag_moments(rows, mean, lags, first, end, own)
        elif phase == 3:
            clear(work, size * size * width)
            _add_parts(sums, size * stride, parts, size * size * width, work)
            # One row's worth of shrinkage towards zero, and never less than the sums' rounding.
            shrinkage = 1 / (count - lags[size - 1]) + 1e-4
            _fit_filters(work, size, width, shrinkage, span(job.filters, float32))
        elif phase == 4:
            for piece in range(task, size * parts, scatters):
                own = sums[piece * stride :]
                clear(own, width * width)
                _sum_scatter(job, piece // parts, piece % parts, parts, work, own)
        else:
            for group in range(task, size, phases[5]):
                clear(work, width * width)
                _add_parts(sums[group * parts * stride :], stride, parts, width * width, work)
                _draw_precision(job, group, work)
        ticket = next_task(seat, phases, 1, ticket)


_DRAW = Plan(work=_draw)


def draw_hyperparameters(job: Job) -> None:
    count, width = job.rows.shape
    size = len(job.lags)
    parts = min(MOST_TASKS, 1 + count // _PART_ROWS)
    stride = width * max(width, size)
    shared = np.empty(size * parts * stride, np.float32)
    scratch = 4 * width * max(2 * width, BLOCK, size * size)
    run_team(
        _DRAW,
        (job, shared, parts, stride),
        min(MOST_TASKS, size * parts) if parts > 1 else 1,
        scratch,
    )
