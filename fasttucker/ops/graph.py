"""Normalised graphs, as `gcn_propagate` takes them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fasttucker.checks import MAX_MODE_SIZE, check_whole
from fasttucker.ops._checks import are_addressable


class SparseRows(NamedTuple):
    """A matrix in CSR form: int64 row starts, int32 columns, and weights."""

    row_starts: Tensor
    columns: Tensor
    weights: Tensor


@dataclass(frozen=True, eq=False)
class Graph:
    """R̂ = D̃^(−1/2) (R + I) D̃^(−1/2). Make one with `knn_graph` or a `from_` method.

    It is a snapshot: changing the tensors that it was made from does not change it.
    """

    matrix: SparseRows
    transpose: SparseRows
    neighbors: Tensor | None = None
    size: int = field(init=False)
    device: torch.device = field(init=False)
    _singles: tuple[SparseRows, SparseRows] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        matrix = transpose = self.matrix._replace(weights=self.matrix.weights.float())
        if self.transpose is not self.matrix:
            transpose = self.transpose._replace(weights=self.transpose.weights.float())
        size = len(matrix.row_starts) - 1
        device = matrix.weights.device
        vars(self).update(size=size, device=device, _singles=(matrix, transpose))

    def in_precision(self, dtype: torch.dtype) -> tuple[SparseRows, SparseRows]:
        """R̂ and its transpose with float64 weights for float64, and else float32."""
        return (self.matrix, self.transpose) if dtype == torch.float64 else self._singles

    def __len__(self) -> int:
        return self.size

    @classmethod
    def from_edges(cls, edge_index: Tensor, n: int, edge_weight: Tensor | None = None) -> "Graph":
        """Normalise edges as PyG's `GCNConv` does.

        `edge_index` is (2, edges), sources above targets; list both directions for an undirected
        graph. Repeated edges add up, and a node without a self-loop gets one of weight 1.
        """
        if not isinstance(edge_index, Tensor) or edge_index.dtype not in (torch.int32, torch.int64):
            raise TypeError("edge_index must be an int32 or int64 tensor")
        if edge_index.ndim != 2 or edge_index.shape[0] != 2:
            raise ValueError(
                f"edge_index must have shape (2, edges), not {tuple(edge_index.shape)}"
            )
        _check_nodes(edge_index, n, "edge_index")
        sources, targets = edge_index.long()
        weights = torch.ones(len(sources), dtype=torch.float64, device=sources.device)
        if edge_weight is not None:
            if edge_weight.shape != sources.shape or edge_weight.requires_grad:
                raise ValueError("edge_weight must hold one constant weight for each edge")
            weights = edge_weight.to(weights)
            if not ((weights >= 0) & weights.isfinite()).all():
                raise ValueError("edge_weight must be finite and non-negative")
        nodes = torch.arange(n, device=sources.device)
        is_loop = sources == targets
        loops = weights.new_ones(n).index_put_((sources[is_loop],), weights[is_loop])
        sources, targets = (torch.cat([ends[~is_loop], nodes]) for ends in (sources, targets))
        weights = torch.cat([weights[~is_loop], loops])
        scale = loops.new_zeros(n).index_add_(0, targets, weights).rsqrt().nan_to_num(posinf=0)
        weights *= scale[sources] * scale[targets]
        return cls(_compress(targets, sources, weights, n), _compress(sources, targets, weights, n))

    @classmethod
    def from_neighbors(cls, neighbors: Tensor) -> "Graph":
        """R links each row to its (n, k) `neighbors` and back, with weight 1."""
        n = len(neighbors)
        _check_nodes(neighbors, n, "neighbors")
        lists = neighbors.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
        # TGL does this every epoch, and the kernel needs no sort.
        if lists.is_cpu and are_addressable(lists):
            from fasttucker.kernels.cpu.graphs.union import normalised_union

            matrix = SparseRows(*normalised_union(lists))
            return cls(matrix, matrix, neighbors)
        rows = torch.arange(n, device=neighbors.device)[:, None]
        keys = torch.cat([rows * n + lists, lists * n + rows]).unique()
        matrix = cls.from_edges(torch.stack([keys // n, keys % n]), n).matrix
        return cls(matrix, matrix, neighbors)

    def to(self, device: torch.device | str) -> "Graph":
        matrix = transpose = SparseRows(*(part.to(device) for part in self.matrix))
        if self.transpose is not self.matrix:
            transpose = SparseRows(*(part.to(device) for part in self.transpose))
        neighbors = None if self.neighbors is None else self.neighbors.to(device)
        return Graph(matrix, transpose, neighbors)

    def to_dense(self) -> Tensor:
        """R̂ as an n × n float64 matrix."""
        row_starts, columns, weights = self.matrix
        rows = torch.repeat_interleave(row_starts.diff())
        dense = weights.new_zeros(len(self), len(self))
        return dense.index_put((rows, columns.long()), weights, accumulate=True)


def _check_nodes(nodes: Tensor, n: int, name: str) -> None:
    check_whole("the number of nodes", n, 0, MAX_MODE_SIZE)
    for node in map(int, nodes.aminmax() if nodes.numel() else ()):
        if not 0 <= node < n:
            raise IndexError(f"{name} holds node {node}, but the graph has {n} nodes")


def _compress(rows: Tensor, columns: Tensor, weights: Tensor, n: int) -> SparseRows:
    order = (rows * n + columns).argsort(stable=True)
    row_starts = torch.searchsorted(rows[order], torch.arange(n + 1, device=rows.device))
    return SparseRows(row_starts, columns[order].int(), weights[order])
