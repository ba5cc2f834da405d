"""Neural collaborative filtering, for any number of modes."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fasttucker.models.base import Rank, TensorModel, generator_for, linear, single_output

EMBEDDING_BOUNDS = (-0.1, 0.1)


def tower(inputs: int, generator: torch.Generator | None) -> tuple[nn.Sequential, int]:
    """Two ReLU layers, the second half as wide as the first, and the width of their output."""
    width = max(16, inputs)
    first, second = linear(inputs, 2 * width, generator), linear(2 * width, width, generator)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU()), width


class NCF(TensorModel):
    """prediction = sigmoid(MLP([a_i, b_j, c_k])), after He et al., WWW 2017.

    Arguments are as for `KaBiN`.
    """

    sigmoid_output = True

    def __init__(
        self, shape: Iterable[int], rank: Rank, seed: int | None = None, sparse: bool = False
    ) -> None:
        super().__init__(shape, rank, sparse)
        generator = generator_for(seed)
        self.factors = self._tables(generator, [EMBEDDING_BOUNDS] * len(self.shape))
        self.tower, width = tower(sum(self.ranks), generator)
        self.output = linear(width, 1, generator)

    def predict(self, indices: Tensor) -> Tensor:
        hidden = self.tower(torch.cat(self._rows(self.factors, indices), 1))
        return single_output(self.output, hidden).sigmoid()
