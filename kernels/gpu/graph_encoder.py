"""The graph convolutions in front of a score, for a training step.

Each step propagates whole factors. Every buffer stays in place, so that a recorded step goes on
working when the graphs are rebuilt.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fasttucker.kernels.gpu import gcn
from fasttucker.kernels.gpu.sinks import Sink
from fasttucker.kernels.spec import Score


def can_encode(score: Score) -> bool:
    return all(factor.shape[1] <= gcn.WIDEST_TILE for factor in score.factors)


class GraphEncoder:
    """One mode's layers. A score reads `output`, and adds its gradient to `output_sink`."""

    def __init__(self, factor: Tensor, weights: Tensor) -> None:
        self._weights = weights.detach().unbind()
        self._activations = [factor, *(torch.empty_like(factor) for _ in self._weights)]
        self._slopes = [torch.empty_like(factor) for _ in self._weights]  # At each layer's sums.
        self._graph: list[Tensor] = []
        self._span_sums: Tensor | None = None
        self._has_hubs = False
        self.output = self._activations[-1]
        self.output_sink = Sink(self._slopes[-1], 1, 0)

    def use_graph(self, graph: Sequence[Tensor]) -> Hashable:
        """Take a symmetric CSR matrix. Steps recorded under an equal result stay right."""
        row_starts, columns, edge_weights = graph
        if not self._graph or len(columns) > len(self._graph[1]):
            # The union of the neighbour lists has one to two times their edges.
            room = 2 * len(columns)
            self._graph = [
                row_starts.clone(),
                columns.new_empty(room),
                edge_weights.new_empty(room),
            ]
            self._span_sums = gcn.span_sums_for(self._graph[1], self.output)
        for kept, new in zip(self._graph, graph, strict=True):
            kept[: len(new)].copy_(new)
        self._has_hubs = gcn.has_hubs(row_starts)
        return len(self._graph[1]), self._has_hubs

    def forward(self) -> None:
        for number, weight in enumerate(self._weights):
            is_last = number == len(self._weights) - 1
            cleared = self._slopes[-1] if is_last else None
            layer = gcn.Layer(self._activations[number + 1], weight, cleared=cleared)
            gcn.aggregate(self._source(self._activations[number]), layer, relu=not is_last)

    def backward(self, factor_sink: Sink, weights_sink: Sink) -> None:
        """Set the factor's gradient and add to the weights', where they are not frozen."""
        results = [factor_sink.cells, *self._slopes]
        for number, weight in reversed(list(enumerate(self._weights))):
            sink = weights_sink and weights_sink._replace(
                cells=weights_sink.cells.view(-1)[number * weight.numel() :]
            )
            layer = gcn.Layer(results[number], weight, self._activations[number])
            gcn.aggregate(self._source(self._slopes[number]), layer, number > 0, sink)

    def _source(self, features: Tensor) -> gcn.Source:
        row_starts, columns, edge_weights = self._graph
        span_sums = self._span_sums if self._has_hubs else None
        return gcn.Source(row_starts, columns, edge_weights, features, span_sums)
