"""The same models in plain torch, as a careful user would write them."""

import math

import torch
from torch.nn import functional

import fasttucker as ft

TUCKER_PEERS = ("naive", "naive compiled", "contracted", "contracted compiled")
CP_PEERS = ("naive", "naive compiled")


def tucker_peers(batch, ranks):
    """Once its outer product leaves the cache, the naive model is never the fastest."""
    size = batch * math.prod(ranks)
    if size > 2**26:
        return TUCKER_PEERS[2:]
    return TUCKER_PEERS if size <= 2**20 else ("naive", *TUCKER_PEERS[2:])


def contracted_tucker_dot(factors, core, indices=None, bias=None):
    """The core times its widest factor as a matrix product, then a reduction per other mode."""
    rows = list(factors)
    if indices is not None:
        rows = [functional.embedding(indices[:, mode], table) for mode, table in enumerate(factors)]
    widest = list(core.shape).index(max(core.shape))  # torch.compile cannot trace max with a key.
    first = rows.pop(widest)
    partial = first @ core.movedim(widest, 0).flatten(1)
    for row in reversed(rows):
        partial = (partial.view(len(first), -1, row.shape[1]) * row[:, None]).sum(2)
    return partial[:, 0] if bias is None else partial[:, 0] + bias


class ContractedKaBiN(ft.KaBiN):
    def predict(self, indices):
        rows = self._rows(self.factors, indices)
        return contracted_tucker_dot(rows, self.core, None, self.bias).sigmoid()


def blocked_neighbors(x, k, block=512):
    unit, lists = functional.normalize(x.detach()), []
    for first in range(0, len(x), block):
        similarity = unit[first : first + block] @ unit.T
        similarity.diagonal(first).fill_(-torch.inf)
        lists.append(similarity.topk(min(k, len(x) - 1)).indices)
    return torch.cat(lists)


def faiss_neighbors(x, k):
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    unit = functional.normalize(x.detach()).numpy()
    index = faiss.IndexFlatIP(x.shape[1])
    index.add(unit)
    return torch.from_numpy(index.search(unit, min(k + 1, len(x)))[1][:, 1:])


def as_csr(graph, dtype=torch.float32):
    starts, columns, weights = graph.in_precision(dtype)[0]
    order = (torch.repeat_interleave(starts.diff()) * len(graph) + columns).argsort()
    parts = starts.int(), columns[order], weights[order]
    return torch.sparse_csr_tensor(*parts, (len(graph),) * 2, check_invariants=False)


class SymmetricProduct(torch.autograd.Function):
    """R̂ h in torch CSR, reusing R̂ as its own transpose."""

    @staticmethod
    def forward(ctx, matrix, h):
        ctx.matrix = matrix
        return matrix @ h

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.matrix @ grad


def csr_layer(matrix, h, weight, relu):
    h = SymmetricProduct.apply(matrix, h) @ weight
    return h.relu() if relu else h


class SparseTGL(ft.TGL):
    """Torch CSR layers, and the faster peer's neighbour search. It borrows our normalisation."""

    def _nearest(self, factor):
        search = faiss_neighbors if len(factor) > 8000 and factor.is_cpu else blocked_neighbors
        return search(factor, self.neighbors)

    def rebuild_graphs(self):
        super().rebuild_graphs()
        self.matrices = [as_csr(self.graph(mode)) for mode in range(len(self.shape))]

    def _convolve(self, mode, h, weight, relu):
        return csr_layer(self.matrices[mode], h, weight, relu)

    def predict(self, indices):
        return ft.reference.cp_dot(self.propagated_factors(), indices)


MODELS = {
    "kabin": {"ours": ft.KaBiN, "naive": ft.reference.KaBiN, "contracted": ContractedKaBiN},
    "cp": {"ours": ft.CP, "naive": ft.reference.CP},
    "tgl": {"ours": ft.TGL, "sparse": SparseTGL},
    **{
        name.lower(): {"ours": getattr(ft, name), "naive": getattr(ft.reference, name)}
        for name in ("CoSTCo", "NCF", "NeuMF")
    },
}
OPS = {
    "kabin": {
        "ours": ft.ops.tucker_dot,
        "naive": ft.reference.tucker_dot,
        "contracted": contracted_tucker_dot,
    },
    "cp": {"ours": ft.ops.cp_dot, "naive": ft.reference.cp_dot},
}
