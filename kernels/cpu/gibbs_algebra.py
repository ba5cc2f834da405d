"""Small float32 matrices of run-time size, for the Gibbs kernel.

A matrix is a span with `width` columns, a multiple of `LANES`, and zeros beyond its rank. Of a
symmetric one, only the square tiles on and above the diagonal are kept up to date.
"""

import math
from typing import Any

from numba import float32

from fasttucker.kernels.cpu import simd
from fasttucker.kernels.cpu.jit import helper, subroutine

LANES = simd.VECTOR_BYTES // 4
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
        for i in range(top, min(top + LANES, rank)):
            floor = inverse_pivots[i]
            scale = float32(1) / math.sqrt(max(matrix[i * width + i] + floor, floor))
            inverse_pivots[i] = scale
            for at in range(top, width, LANES):
                row = scale * simd.load(matrix, i * width + at, LANES)
                simd.store(matrix, i * width + at, row)
                for below in range(i + 1, min(top + LANES, rank)):
                    cell = below * width + at
                    reduced = simd.load(matrix, cell, LANES) - matrix[i * width + below] * row
                    simd.store(matrix, cell, reduced)


@subroutine
def perturbed_solve(
    factor: Any, rank: int, width: int, inverse_pivots: Any, gradient: Any, noise: Any, out: Any
) -> None:
    """out = U⁻¹ (U⁻ᵀ gradient + noise). `inverse_pivots` has `width` spare places at its end."""
    halfway = inverse_pivots[width:]
    for i in range(rank):
        solved, top = gradient[i] * inverse_pivots[i], i & -LANES
        halfway[i] = solved + noise[i]
        add_scaled(gradient[top:], factor[i * width + top :], -solved, width - top)
    clear(out, width)
    for i in range(rank - 1, -1, -1):
        total = halfway[i]
        for at in range(rank - 1, i, -1):
            total -= factor[i * width + at] * out[at]
        out[i] = total * inverse_pivots[i]


@subroutine
def quadratic_form(matrix: Any, vector: Any, rank: int, width: int) -> Any:
    total = simd.fill(float32(0), 1, LANES)
    for at in range(0, width, LANES):
        above = within = simd.fill(float32(0), 1, LANES)
        for i in range(at):
            above += vector[i] * simd.load(matrix, i * width + at, LANES)
        for i in range(at, min(at + LANES, rank)):
            within += vector[i] * simd.load(matrix, i * width + at, LANES)
        total += (above + above + within) * simd.load(vector, at, LANES)
    return simd.total(total)
