"""Sums and Wishart draws for the Gibbs sampler's priors.

These are too small for BLAS, whose threads would go on spinning beside the row kernel's.
"""

import math
from typing import Any

from numba import float32, int64

from fasttucker.kernels.cpu.bayes.gibbs_algebra import (
    LANES,
    PIVOT_FLOOR,
    add_transposed_product,
    clear,
    filtered_row,
)
from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, kernel
from fasttucker.kernels.cpu.runtime.memory import span, spans

BLOCK = 32  # Rows that are summed at a time. Short sums overlap in time, and round less.


@helper
def _lag_moments(rows: Any, mean: Any, lags: Any, out: Any) -> None:
    """out[a, b] = Σ_t (x[t − lags[a]] − mean) ⊙ (x[t − lags[b]] − mean), from t = lags[-1] on."""
    width = mean.size
    size = lags.size
    for start in range(lags[size - 1] * width, rows.size if size > 1 else 0, BLOCK * width):
        for a in range(size):
            for b in range(a + 1):
                for top in range(0, width, LANES):
                    centre = simd.load(mean, top, LANES)
                    total = simd.fill(float32(0), 1, LANES)
                    at = start + top
                    end = min(start + BLOCK * width, rows.size)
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


@kernel
def draw_hyperparameters(
    tables: Any, steps: Any, rank: int, scatter: float, early_rows: int
) -> None:
    """Fill in a `gibbs.Prior`, given as zeros but for each filter's first tap.

    Each precision is M B Bᵀ Mᵀ, a Wishart draw: M Mᵀ inverts `scatter` × I plus the innovations'
    scatter, and B is an upper triangle of Bartlett's. The shorter filters serve only the first
    rows, and see `early_rows` innovations at most. With no lag, the `normals` perturb the mean.
    """
    data = spans(tables, float32)
    lags = span(steps, int64)
    rows = data[0]
    mean = data[1]
    filters = data[2]
    precisions = data[3]
    bartlett = data[4]
    normals = data[5]
    work = data[6]
    width = mean.size
    count = rows.size // mean.size
    square = mean.size * mean.size
    root = work[square:]
    block = work[2 * square :]
    for start in range(0, count, BLOCK):
        for top in range(0, width, LANES):
            total = simd.fill(float32(0), 1, LANES)
            for row in range(start, min(start + BLOCK, count)):
                total += simd.load(rows, row * width + top, LANES)
            simd.add_to(mean, top, total / count)
    _lag_moments(rows, mean, lags, block)
    # One row's worth of shrinkage towards zero, and never less than the sums' rounding.
    _fit_filters(block, lags.size, width, 1 / (count - lags[lags.size - 1]) + 1e-4, filters)
    for group in range(lags.size):
        taps = filters[group * lags.size * width :]
        end = count
        if group + 1 < lags.size:
            end = min(count, lags[group] + early_rows)
        clear(work, square)
        for start in range(lags[group], end, BLOCK):
            for top in range(0, width, LANES):
                centre = simd.load(mean, top, LANES)
                for row in range(min(BLOCK, end - start)):
                    at = (start + row) * width + top
                    innovation = filtered_row(rows, at, width, lags, group + 1, centre, taps[top:])
                    simd.store(block, row * width + top, innovation)
            add_transposed_product(work, block, block, min(BLOCK, end - start), width, width)
        for i in range(rank):
            work[i * width + i] += scatter
            for at in range(0, width if normals.size else 0, LANES):
                pull = simd.load(mean, at, LANES) * (mean[i] * count / (count + 1))
                simd.add_to(work, i * width + at, pull)
        _invert_root(work, rank, width, root)
        clear(work, square)
        add_transposed_product(work, bartlett[group * square :], root, rank, width, width)
        add_transposed_product(precisions[group * square :], work, work, rank, width, width)
    clear(block, width)
    for i in range(normals.size):  # `work` is a lower triangle, and a root of the precision.
        known = simd.fill(float32(0), 1, LANES)
        for at in range(0, width, LANES):
            known += simd.load(work, i * width + at, LANES) * simd.load(block, at, LANES)
        block[i] = (normals[i] - simd.total(known)) / work[i * width + i]
        mean[i] = mean[i] * count / (count + 1) + block[i] / math.sqrt(count + 1)
