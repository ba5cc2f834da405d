"""The small steps of CP-ALS on a full array, between its large matrix products, in float64.

`table` has a row for each component, which holds that column of every factor in turn. Mode m has
the places from `starts[m]` to `starts[m + 1]`.
"""

import numpy as np
from numpy.typing import NDArray

from fasttucker.kernels.cpu.runtime.jit import kernel, subroutine

Reals = NDArray[np.float64]
Wholes = NDArray[np.int64]
_DAMPING = 1e-13  # Of the diagonal. It leaves alone what a singular system does not determine.
_PASSES = 12  # Of coordinate descent, which cost little beside the products.


@subroutine
def _outer(row: Reals, starts: Wholes, first: int, end: int, out: Reals) -> int:
    """A component's outer product over some modes, the last fastest. Returns its size."""
    out[0] = 1
    size = 1
    for mode in range(end - 1, first - 1, -1):
        vector = row[starts[mode] : starts[mode + 1]]
        for i in range(len(vector) - 1, -1, -1):  # Backwards, as the start of `out` is the source.
            scale = vector[i]
            target = out[i * size : (i + 1) * size]
            for at in range(size):
                target[at] = scale * out[at]
        size *= len(vector)
    return size


@kernel
def khatri_rao(table: Reals, starts: Wholes, first: int, end: int, out: Reals) -> None:
    for r in range(len(table)):
        _outer(table[r], starts, first, end, out[r])


@subroutine
def _dot(left: Reals, right: Reals) -> float:
    total = 0.0
    for at in range(len(left)):
        total += left[at] * right[at]
    return total


@subroutine
def _add_scaled(target: Reals, scale: float, source: Reals) -> None:
    for at in range(len(target)):
        target[at] += scale * source[at]


@subroutine
def _contract(block: Reals, before: Reals, after: Reals, out: Reals) -> None:
    """out[i] = Σ block[b, i, a] before[b] after[a], for a flat block."""
    rows = len(out)
    for i in range(rows):
        out[i] = 0
    for b in range(len(before)):
        part = block[b * rows * len(after) :]
        if len(after) == 1:
            _add_scaled(out, before[b] * after[0], part)
        else:
            for i in range(rows):
                out[i] += before[b] * _dot(after, part[i * len(after) :])


@subroutine
def _gram(table: Reals, begin: int, end: int, out: Reals) -> None:
    for r in range(len(table)):
        for s in range(r + 1):
            out[r, s] = out[s, r] = _dot(table[r, begin:end], table[s, begin:end])


@subroutine
def _slope(gram: Reals, products: Reals, table: Reals, begin: int, r: int, out: Reals) -> None:
    """Minus half the gradient of the squared error, for a mode's column r."""
    for i in range(len(out)):
        out[i] = products[r, i]
    for s in range(len(gram)):
        _add_scaled(out, -gram[r, s], table[s, begin:])


@subroutine
def _solve(gram: Reals, products: Reals, table: Reals, begin: int) -> None:
    """Take a Newton step, by Gaussian elimination."""
    rank, rows = products.shape
    matrix = np.empty((rank, rank))
    steps = np.empty((rank, rows))
    for r in range(rank):
        _slope(gram, products, table, begin, r, steps[r])
        for s in range(rank):
            matrix[r, s] = gram[r, s]
        matrix[r, r] += _DAMPING * gram[r, r] + 1e-300
    for r in range(rank):
        for s in range(r + 1, rank):
            ratio = -matrix[s, r] / matrix[r, r]
            _add_scaled(matrix[s], ratio, matrix[r])
            _add_scaled(steps[s], ratio, steps[r])
    for r in range(rank - 1, -1, -1):
        _add_scaled(table[r, begin : begin + rows], 1 / matrix[r, r], steps[r])
        for s in range(r):
            _add_scaled(steps[s], -matrix[s, r] / matrix[r, r], steps[r])


@subroutine
def _descend(gram: Reals, products: Reals, table: Reals, begin: int) -> None:
    """Non-negative least squares by HALS (Cichocki and Phan, 2009)."""
    rank, rows = products.shape
    slope = np.empty(rows)
    for turn in range(_PASSES * rank):
        r = turn % rank
        if gram[r, r] > 0:
            _slope(gram, products, table, begin, r, slope)
            column = table[r, begin : begin + rows]
            # A column of zeros could never return, so it keeps a trace of its size.
            floor = 1e-12 * np.sqrt(_dot(column, column) / rows)
            inverse = 1 / gram[r, r]
            for i in range(rows):
                column[i] = max(column[i] + slope[i] * inverse, floor)


@kernel
def update_modes(
    table: Reals, starts: Wholes, first: int, end: int, partial: Reals, nonnegative: bool
) -> float:
    """Solve for these modes in turn. Returns how much of the array's squared norm is explained.

    Row r of `partial` is the array contracted with component r along all the other modes.
    """
    rank, size = partial.shape
    order = len(starts) - 1
    grams = np.empty((order, rank, rank))
    gram = np.empty((rank, rank))
    before = np.empty(size)
    after = np.empty(size)
    explained = 0.0
    for mode in range(order):
        _gram(table, starts[mode], starts[mode + 1], grams[mode])
    for mode in range(first, end):
        begin = starts[mode]
        # The normal equations: the other modes' Gram matrices multiply element by element.
        products = np.empty((rank, starts[mode + 1] - begin))
        for r in range(rank):
            leading = before[: _outer(table[r], starts, first, mode, before)]
            trailing = after[: _outer(table[r], starts, mode + 1, end, after)]
            _contract(partial[r], leading, trailing, products[r])
            for s in range(rank):
                gram[r, s] = 1
                for other in range(order):
                    gram[r, s] *= 1 if other == mode else grams[other, r, s]
        if nonnegative:
            _descend(gram, products, table, begin)
        else:
            _solve(gram, products, table, begin)
        # ‖X‖² − ‖X − M‖² = 2 ⟨X, M⟩ − ‖M‖²
        _gram(table, begin, starts[mode + 1], grams[mode])
        explained = 0.0
        for r in range(rank):
            explained += 2 * _dot(products[r], table[r, begin:]) - _dot(gram[r], grams[mode, r])
    return explained


@kernel
def balance(table: Reals, starts: Wholes) -> None:
    """Give each component the same norm in every mode, or momentum would drive them apart."""
    order = len(starts) - 1
    norms = np.empty(order)
    for row in table:
        mean = 1.0
        for mode in range(order):
            column = row[starts[mode] : starts[mode + 1]]
            norms[mode] = np.sqrt(_dot(column, column))
            mean *= norms[mode] ** (1 / order)
        for mode in range(order if mean > 0 else 0):
            scale = mean / norms[mode]
            for at in range(starts[mode], starts[mode + 1]):
                row[at] *= scale


@kernel
def list_known(array: Reals, shape: Wholes, indices: NDArray[np.int32], values: Reals) -> None:
    """List the flat array's entries that are not NaN. The lists have room for one more."""
    place = np.zeros(len(shape), np.int32)
    last = len(shape) - 1
    count = 0
    for start in range(0, len(array), shape[last]):
        first = count
        for i in range(shape[last]):  # Without a branch, which half of the time would be missed.
            values[count] = value = array[start + i]
            indices[count, last] = i
            count += value == value
        for mode in range(last):
            for entry in range(first, count):
                indices[entry, mode] = place[mode]
        for mode in range(last - 1, -1, -1):
            place[mode] = (place[mode] + 1) % shape[mode]
            if place[mode]:
                break


@kernel
def pull_to_known(array: Reals, model: Reals, step: float) -> float:
    """Move the model `step` times the way to each value that is not NaN. Returns Σ errors²."""
    squares = 0.0
    for at in range(len(array)):
        error = array[at] - model[at]
        error = error if error == error else 0.0
        squares += error * error
        model[at] += step * error
    return squares
