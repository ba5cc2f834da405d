"""CP factorisation."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fasttucker.kernels.spec import Score
from fasttucker.models.base import Rank, TensorModel, generator_for
from fasttucker.ops import cp_dot

Matrix = TypeVar("Matrix", Tensor, np.ndarray)


def cp_bounds(order: int, rank: int) -> list[tuple[float, float]]:
    """Positive factors whose mean score is 1. Starting around 0 generalises far worse."""
    return [(0.0, 2 * rank ** (-1 / order))] * order


def khatri_rao(factors: Sequence[Matrix]) -> Matrix:
    """The product of one row from each factor, for every choice of rows, the last fastest."""
    product = factors[0]
    for factor in factors[1:]:
        product = (product[:, None] * factor).reshape(-1, factor.shape[1])
    return product


def balanced_cut(shape: Sequence[int]) -> int:
    """How many leading modes make the rows of the squarest unfolding."""
    return min(range(1, len(shape)), key=lambda n: math.prod(shape[:n]) + math.prod(shape[n:]))


def cp_product(factors: Sequence[Tensor]) -> Tensor:
    """The full tensor, as one matrix product."""
    shape = [len(factor) for factor in factors]
    cut = balanced_cut(shape)
    return (khatri_rao(factors[:cut]) @ khatri_rao(factors[cut:]).T).view(shape)


class CP(TensorModel):
    """prediction = Σ_r a_i[r] b_j[r] c_k[r], plus a bias for each of i, j and k if asked.

    CANDECOMP/PARAFAC, after Carroll and Chang (1970) and Harshman (1970).

    Args:
        shape: the size of each of 2 to 6 modes.
        rank: the number of components.
        biases: whether each row has a bias, in `row_biases`.
        nonnegative: use the absolute value of every parameter, so that the constraint holds under
            any optimiser. `fit` leaves the parameters themselves non-negative.
        seed: None draws from torch's global generator.
        sparse: give the tables sparse gradients, as `nn.Embedding` does.
    """

    def __init__(
        self,
        shape: Iterable[int],
        rank: Rank,
        biases: bool = False,
        nonnegative: bool = False,
        seed: int | None = None,
        sparse: bool = False,
    ) -> None:
        super().__init__(shape, rank, sparse)
        self.nonnegative = nonnegative
        bounds = cp_bounds(len(self.shape), self._single_rank())
        self.factors = self._tables(generator_for(seed), bounds)
        start = 0.01 if nonnegative else 0.0  # The absolute value has no gradient at 0.
        self.row_biases = self._table_list(torch.full((n, 1), start) for n in self.shape if biases)

    def predict(self, indices: Tensor) -> Tensor:
        if self.sparse:
            scores = cp_dot(self._signed(self._rows(self.factors, indices)))
        else:
            scores = cp_dot(self._signed(self.factors), indices)
        return scores + self._summed_biases(indices) if self.row_biases else scores

    def _signed(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [tensor.abs() if self.nonnegative else tensor for tensor in tensors]

    def _summed_biases(self, indices: Tensor) -> Tensor:
        first, *others = self._signed(self._rows(self.row_biases, indices))
        return sum(others, first)[:, 0]

    def _block(self, rows: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.factors, rows, strict=True)
        block = cp_product(self._signed(factor[own] for factor, own in pairs))
        for mode, bias in enumerate(self._signed(self.row_biases)):
            block += bias[rows[mode]].view(-1, *[1] * (block.ndim - 1 - mode))
        return block

    def to_tensorly(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """(weights, factors with unit columns) in NumPy, which TensorLy takes as a CP tensor."""
        if self.row_biases:
            raise ValueError("TensorLy's CP tensors have no biases")
        factors = [factor.numpy(force=True) for factor in self._signed(self.factors)]
        norms = [np.linalg.norm(factor, axis=0) for factor in factors]
        units = [x / np.where(norm > 0, norm, 1) for x, norm in zip(factors, norms, strict=True)]
        return np.prod(norms, axis=0), units

    def row_tables(self) -> list[list[nn.Parameter]]:
        tables = super().row_tables()
        for mode, bias in enumerate(self.row_biases):
            tables[mode].append(bias)
        return tables

    def fused_score(self) -> Score | None:
        factors = tuple(self.factors)
        biases = tuple(self.row_biases)
        rows, ranks = zip(*(factor.shape for factor in factors), strict=True)
        if len(set(ranks)) > 1 or tuple(bias.numel() for bias in biases) not in ((), rows):
            return None
        return Score("cp", factors, biases, nonnegative=self.nonnegative)
