"""NeuMF: neural collaborative filtering joined with a product term."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fasttucker.models.base import Rank, generator_for, linear, single_output
from fasttucker.models.cp import cp_bounds
from fasttucker.models.ncf import EMBEDDING_BOUNDS, TowerModel, tower


class NeuMF(TowerModel):
    """prediction = sigmoid(w · [a'_i ⊙ b'_j ⊙ c'_k, MLP([a_i, b_j, c_k])] + bias).

    After He et al., WWW 2017. The product has tables of its own, `product_factors`. Arguments are
    as for `CP`.
    """

    def __init__(
        self, shape: Iterable[int], rank: Rank, seed: int | None = None, sparse: bool = False
    ) -> None:
        super().__init__(shape, rank, sparse)
        rank = self._single_rank()
        order = len(self.shape)
        generator = generator_for(seed)
        self.factors = self._tables(generator, [EMBEDDING_BOUNDS] * order)
        self.product_factors = self._tables(generator, cp_bounds(order, rank))
        self.tower, width = tower(order * rank, generator)
        self.output = linear(rank + width, 1, generator)

    def _through_modules(self, indices: Tensor) -> Tensor:
        product = functools.reduce(torch.mul, self._rows(self.product_factors, indices))
        hidden = self.tower(torch.cat(self._rows(self.factors, indices), 1))
        return single_output(self.output, torch.cat([product, hidden], 1)).sigmoid()

    def _product_tables(self) -> tuple[Tensor, ...]:
        return tuple(self.product_factors)

    def row_tables(self) -> list[list[nn.Parameter]]:
        return [list(pair) for pair in zip(self.factors, self.product_factors, strict=True)]
