"""Small float32 matrices of run-time size, for the Gibbs kernel.

A matrix is a span with `width` columns, a multiple of `LANES`, and zeros beyond its rank. Of a
symmetric one, only the square tiles on and above the diagonal are kept up to date.
"""

import math
from typing import Any

from numba import float32

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine

LANES = simd.VECTOR_BYTES // 4
# Rows that enter a Gram matrix at a time: at rank 64 they fill half of a 32 kB L1 cache.
BLOCK = 64
# A pivot below this share of its diagonal entry is mostly rounding error.
_PIVOT_FLOOR = 2e-6


@subroutine
def clear(target: Any, count: int) -> None:
    for at in range(0, count, LANES):
        simd.store(target, at, simd.fill(float32(0), 1, LANES))


@helper
def add_scaled(target: Any, source: Any, scale: Any, count: int) -> None:
    for at in range(0, count, LANES):
        total = simd.load(target, at, LANES) + scale * simd.load(source, at, LANES)
        simd.store(target, at, total)


@helper
def dot(left: Any, right: Any, count: int) -> Any:
    total = simd.fill(float32(0), 1, LANES)
    for at in range(0, count, LANES):
        rest = count - at
        total += simd.load_first(left, at, rest, LANES) * simd.load_first(right, at, rest, LANES)
    return simd.total(total)


@helper
def combine_rows(rows: Any, scales: Any, count: int, width: int) -> Any:
    """The first vector of Σ_i scales[i] rows[i], in four sums that do not wait for each other."""
    sums, whole = simd.fill(float32(0), 4, LANES), count & -4
    for i in range(0, whole, 4):
        sums += simd.column(scales, i, 1, 4) * simd.load_rows(rows, i * width, width, 4, LANES)
    total = simd.sum_rows(sums)
    for i in range(whole, count):
        total += scales[i] * simd.load(rows, i * width, LANES)
    return total


@subroutine
def filtered_row(
    rows: Any, row: int, width: int, lags: Any, count: int, mean: Any, taps: Any, out: Any
) -> None:
    """out = Σ_j taps[j] ⊙ (rows[row − lags[j]] − mean), over the first `count` lags."""
    for at in range(0, width, LANES):
        centre, total = simd.load(mean, at, LANES), simd.fill(float32(0), 1, LANES)
        for tap in range(count):
            past = simd.load(rows, (row - lags[tap]) * width + at, LANES) - centre
            total += past * simd.load(taps, tap * width + at, LANES)
        simd.store(out, at, total)


@subroutine
def add_gram(matrix: Any, rows: Any, count: int, width: int, top: int, sign: Any) -> None:
    """Add ± rowsᵀ rows to the band of tiles that starts at row `top`."""
    for at in range(top, width, LANES):
        tile = simd.fill(float32(0), LANES, LANES)
        for first in range(0, count * width, width):
            tile += simd.column(rows, first + top, 1, LANES) * simd.load(rows, first + at, LANES)
        corner = top * width + at
        tile = simd.load_rows(matrix, corner, width, LANES, LANES) + sign * tile
        simd.store_rows(matrix, corner, width, tile)


@subroutine
def factorise(matrix: Any, rank: int, width: int, inverse_pivots: Any) -> None:
    """Overwrite the matrix with U, where UᵀU is the matrix with its diagonal slightly raised."""
    for i in range(rank):
        inverse_pivots[i] = float32(_PIVOT_FLOOR) * matrix[i * width + i]
    for top in range(0, rank, LANES):
        add_gram(matrix, matrix, top, width, top, float32(-1))
        end = min(top + LANES, rank)
        # Each pivot waits for the last, so the diagonal tile goes first and roots are put off.
        for i in range(top, end):
            floor = inverse_pivots[i]
            inverse_pivots[i] = inverse = float32(1) / max(matrix[i * width + i] + floor, floor)
            row = inverse * simd.load(matrix, i * width + top, LANES)
            for below in range(i + 1, end):
                cell = below * width + top
                simd.store(
                    matrix, cell, simd.load(matrix, cell, LANES) - matrix[i * width + below] * row
                )
        for at in range(top + LANES, width, LANES):
            tile = matrix[top * width + at :]
            for i in range(LANES):
                row = inverse_pivots[top + i] * simd.load(tile, i * width, LANES)
                for below in range(i + 1, LANES):
                    multiple = matrix[(top + i) * width + top + below]
                    simd.store(
                        tile, below * width, simd.load(tile, below * width, LANES) - multiple * row
                    )
        for i in range(top, end):
            inverse_pivots[i] = scale = math.sqrt(inverse_pivots[i])
            for at in range(top, width, LANES):
                simd.store(matrix, i * width + at, scale * simd.load(matrix, i * width + at, LANES))


@subroutine
def perturbed_solve(
    factor: Any,
    rank: int,
    width: int,
    inverse_pivots: Any,
    gradient: Any,
    noise: Any,
    mix: Any,
    out: Any,
) -> None:
    """out = U⁻¹ (mix[0] U⁻ᵀ gradient + mix[1] noise). `inverse_pivots` has room for two rows."""
    halfway = inverse_pivots[width:]
    for i in range(rank):
        solved, top = gradient[i] * inverse_pivots[i], i & -LANES
        halfway[i] = mix[0] * solved + mix[1] * noise[i]
        add_scaled(gradient[top:], factor[i * width + top :], -solved, width - top)
    clear(out, width)
    for top in range((rank - 1) & -LANES, -1, -LANES):
        end = min(top + LANES, rank)
        for i in range(top, end):  # The solved tiles first, which is most of the work.
            halfway[i] -= dot(factor[i * width + end :], out[end:], rank - end)
        for i in range(end - 1, top - 1, -1):
            out[i] = solved = halfway[i] * inverse_pivots[i]
            for above in range(top, i):
                halfway[above] -= factor[above * width + i] * solved


@subroutine
def quadratic_form(matrix: Any, vector: Any, width: int) -> Any:
    total = simd.fill(float32(0), 1, LANES)
    for at in range(0, width, LANES):
        above = combine_rows(matrix[at:], vector, at, width)
        within = combine_rows(matrix[at * width + at :], vector[at:], LANES, width)
        total += (above + above + within) * simd.load(vector, at, LANES)
    return simd.total(total)
