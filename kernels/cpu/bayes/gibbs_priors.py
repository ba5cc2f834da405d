"""Sums and Wishart draws for the Gibbs sampler's priors.

These are too small for BLAS, whose threads would go on spinning beside the row kernel's.
"""

from typing import Any

from numba import float32, int64

from fasttucker.kernels.cpu.bayes.gibbs_algebra import (
    BLOCK,
    LANES,
    add_gram,
    clear,
    factorise,
    filtered_row,
)
from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import kernel
from fasttucker.kernels.cpu.runtime.memory import span


@kernel
def lag_moments(table: Any, mean: Any, lags: Any, out: Any) -> None:
    """out[a, b] = Σ_t (x[t − lags[a]] − mean) ⊙ (x[t − lags[b]] − mean), from t = lags[-1] on."""
    count, width = table.shape
    for a in range(len(lags)):
        for b in range(a + 1):
            for at in range(0, width, LANES):
                centre, total = simd.load(mean, at, LANES), simd.fill(float32(0), 1, LANES)
                for row in range(lags[-1], count):
                    left = simd.load(table, (row - lags[a]) * width + at, LANES) - centre
                    total += left * (simd.load(table, (row - lags[b]) * width + at, LANES) - centre)
                simd.store(out, (a * len(lags) + b) * width + at, total)
                simd.store(out, (b * len(lags) + a) * width + at, total)


@kernel
def draw_precision(
    table: Any, rank: int, lags: Any, mean: Any, taps: Any, bartlett: Any, work: Any, out: Any
) -> None:
    """Turn `out` from a prior scatter matrix into U⁻¹ B Bᵀ U⁻ᵀ, a Wishart draw.

    UᵀU is that scatter plus the innovations', and B is Bartlett's lower triangle, which is
    overwritten. `work` has max(BLOCK, width) rows.
    """
    count, width = table.shape
    rows, matrix, block = span(table, float32), span(out, float32), span(work, float32)
    steps, centre, filters = span(lags, int64), span(mean, float32), span(taps, float32)
    for start in range(lags[-1], count, BLOCK):
        size = min(BLOCK, count - start)
        for row in range(size):
            target = block[row * width :]
            filtered_row(rows, start + row, width, steps, len(lags), centre, filters, target)
        for top in range(0, width, LANES):
            add_gram(matrix, block, size, width, top, float32(1))
    factorise(matrix, rank, width, block)
    root = span(bartlett, float32)
    for i in range(rank - 1, -1, -1):
        for at in range(0, width, LANES):
            total = simd.load(root, i * width + at, LANES)
            for j in range(i + 1, rank):
                total -= matrix[i * width + j] * simd.load(root, j * width + at, LANES)
            simd.store(root, i * width + at, block[i] * total)
    clear(block, rank * width)
    clear(matrix, width * width)
    for i in range(rank):
        for j in range(rank):
            block[j * width + i] = root[i * width + j]
    for top in range(0, width, LANES):
        add_gram(matrix, block, rank, width, top, float32(1))
    for i in range(rank):
        for j in range(i):
            matrix[i * width + j] = matrix[j * width + i]
