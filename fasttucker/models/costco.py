"""CoSTCo: a convolutional network over embedding rows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fasttucker.models.base import Rank, generator_for, linear, single_output
from fasttucker.models.network import NetworkModel


class CoSTCo(NetworkModel):
    """Liu, Li, Tsang and Liu, KDD 2019.

    An entry's rows are stacked to rank × order, and pass through a convolution across the modes,
    one across the rank, a dense layer and a one-unit output, all with ReLU and `rank` channels.
    Each convolution spans its whole axis, so it is a linear layer. Predictions are non-negative.
    Arguments are as for `CP`.
    """

    started: Tensor
    _convolved = True
    _part_types = (nn.Linear,) * 4

    def __init__(
        self, shape: Iterable[int], rank: Rank, seed: int | None = None, sparse: bool = False
    ) -> None:
        super().__init__(shape, rank, sparse)
        rank = self._single_rank()
        generator = generator_for(seed)
        self.factors = self._tables(generator, [(-0.05, 0.05)] * len(self.shape))
        self.across_modes = linear(len(self.shape), rank, generator)
        self.across_rank = linear(rank * rank, rank, generator)
        self.dense = linear(rank, rank, generator)
        self.output = linear(rank, 1, generator)
        # Positive biases keep the ReLUs from starting dead.
        for layer, bias in ((self.across_rank, 0.05), (self.dense, 0.05), (self.output, 1.0)):
            layer.bias.detach().fill_(bias)
        self.register_buffer("started", torch.tensor(False))

    def start_at(self, mean: float) -> None:
        """Put the output bias at the mean target. `fit` calls this unless `started` is set."""
        if self.output.bias.requires_grad:
            self.output.bias.detach().fill_(mean)
        self.started.fill_(True)

    def _parts(self) -> list[Any]:
        return [self.across_modes, self.across_rank, self.dense, self.output]

    def _through_modules(self, indices: Tensor) -> Tensor:
        hidden = self.across_modes(torch.stack(self._rows(self.factors, indices), 2)).relu()
        hidden = self.dense(self.across_rank(hidden.flatten(1)).relu()).relu()
        return single_output(self.output, hidden).relu()
