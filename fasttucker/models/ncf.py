"""Neural collaborative filtering, for any number of modes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fasttucker.models.base import Rank, generator_for, linear, single_output
from fasttucker.models.network import NetworkModel

EMBEDDING_BOUNDS = (-0.1, 0.1)


def tower(inputs: int, generator: torch.Generator | None) -> tuple[nn.Sequential, int]:
    """Two ReLU layers, the second half as wide as the first, and the width of their output."""
    width = max(16, inputs)
    first = linear(inputs, 2 * width, generator)
    second = linear(2 * width, width, generator)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU()), width


class TowerModel(NetworkModel):
    sigmoid_output = True
    _part_types = (nn.Sequential, nn.Linear, nn.ReLU, nn.Linear, nn.ReLU, nn.Linear)
    tower: nn.Sequential
    output: nn.Linear

    def _parts(self) -> list[Any]:
        return [self.tower, *self.tower._modules.values(), self.output]


class NCF(TowerModel):
    """prediction = sigmoid(MLP([a_i, b_j, c_k])), after He et al., WWW 2017.

    Arguments are as for `KaBiN`.
    """

    def __init__(
        self, shape: Iterable[int], rank: Rank, seed: int | None = None, sparse: bool = False
    ) -> None:
        super().__init__(shape, rank, sparse)
        generator = generator_for(seed)
        self.factors = self._tables(generator, [EMBEDDING_BOUNDS] * len(self.shape))
        self.tower, width = tower(sum(self.ranks), generator)
        self.output = linear(width, 1, generator)

    def _through_modules(self, indices: Tensor) -> Tensor:
        hidden = self.tower(torch.cat(self._rows(self.factors, indices), 1))
        return single_output(self.output, hidden).sigmoid()
