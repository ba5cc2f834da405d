"""Linear algebra on factors, which the solvers for full and for partly known tensors share.

A table holds CP factors with a row for each component: that column of every mode in turn.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.linalg import lapack

from fasttucker.kernels.cpu.thin_product import thin_product

Factors = list[np.ndarray]


def first_places(shape: Sequence[int]) -> np.ndarray:
    """Where each mode starts in a table's rows, and where the last ends."""
    return np.cumsum([0, *shape], dtype=np.int64)


def as_table(factors: Sequence[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate(factors).T, np.float64)


def as_factors(table: np.ndarray, shape: Sequence[int]) -> Factors:
    return np.split(table.T, first_places(shape)[1:-1])


def overlaps(factors: Iterable[np.ndarray]) -> np.ndarray:
    """The inner products of the CP components, as tensors."""
    return functools.reduce(np.multiply, (factor.T @ factor for factor in factors))


def mode_product(
    array: np.ndarray, matrix: np.ndarray, mode: int, out: np.ndarray | None = None
) -> np.ndarray:
    """The array with each fibre along `mode` multiplied by the matrix. Nothing is transposed."""
    shape = array.shape
    if mode == array.ndim - 1:
        product = thin_product(array.reshape(-1, shape[mode]), matrix.T, out)
    else:
        product = thin_product(matrix, array.reshape(math.prod(shape[:mode]), shape[mode], -1), out)
    return product.reshape(*shape[:mode], len(matrix), *shape[mode + 1 :])


def unfold(array: np.ndarray, mode: int) -> np.ndarray:
    """A row for each of the mode's slices."""
    return array.swapaxes(0, mode).reshape(array.shape[mode], -1)


def orthonormal(matrix: np.ndarray) -> np.ndarray:
    """Q of a tall matrix's QR, with the signs that make it change smoothly with the matrix."""
    packed, reflectors, *_ = lapack.dgeqrf(matrix)
    return lapack.dorgqr(packed, reflectors)[0] * np.copysign(1, packed.diagonal())


def random_bases(shape: Sequence[int], ranks: Sequence[int], rng: np.random.Generator) -> Factors:
    return [orthonormal(rng.normal(size=size)) for size in zip(shape, ranks, strict=True)]


def leading_vectors(matrix: np.ndarray, count: int) -> np.ndarray:
    """The first left singular vectors, from the smaller Gram matrix."""
    rows, columns = matrix.shape
    if count > columns:  # Any other directions will do.
        spare = np.eye(rows, count - columns)
        return orthonormal(np.hstack([leading_vectors(matrix, columns), spare]))
    gram = matrix @ matrix.T if rows <= columns else matrix.T @ matrix
    vectors = lapack.dsyevr(gram, range="I", il=len(gram) - count + 1, iu=len(gram))[1]
    vectors = np.ascontiguousarray(vectors[:, count - 1 :: -1])
    return vectors if rows <= columns else orthonormal(matrix @ vectors)
