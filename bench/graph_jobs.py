"""The neighbour search, graph convolution and TGL jobs."""

import functools

import torch
from torch.nn import functional

import fasttucker as ft
from bench import baselines
from bench.contest import CORES, OURS, Case, Entry
from bench.jobs import training_step


def features(rows, columns, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


@functools.lru_cache(maxsize=1)
def _graph(rows, hubs):
    graph = ft.ops.knn_graph(features(rows, 16), 10)
    if not hubs:
        return graph
    neighbors = graph.neighbors.clone()
    neighbors[:, :hubs] = torch.arange(hubs)
    return ft.ops.Graph.from_neighbors(neighbors)


def knn(rows, columns=16, k=10, target=None, peers=("faiss", "blocked torch")):
    """Ours also builds the normalised graph, which the peers are spared."""
    searches = {
        OURS: lambda x, k: ft.ops.knn_graph(x, k).neighbors,
        "faiss": baselines.faiss_neighbors,
        "blocked torch": baselines.blocked_neighbors,
    }

    def build(contender):
        x, search = features(rows, columns), searches[contender]
        unit = functional.normalize(x[:2000])
        return Entry(lambda: search(x, k), rows, (unit[search(x[:2000], k)] * unit[:, None]).sum(2))

    name = f"knn_graph, {rows:,} rows, {columns} columns, k {k}"
    return Case(name, build, peers, target, thread_counts=[CORES])


def _pyg_layer(graph, weight):
    from torch_geometric.nn import GCNConv

    layer = GCNConv(*weight.shape, cached=True, bias=False)
    layer.lin.weight.detach().copy_(weight.detach().T)
    starts, columns, _ = graph.matrix
    edges = torch.stack([columns.long(), torch.repeat_interleave(starts.diff())])
    return lambda h: layer(h, edges).relu(), layer.lin.weight


def gcn(rows, width=16, target=None, peer="torch CSR", hubs=0):
    """One layer with its weight and ReLU, forward and backward."""

    def build(contender):
        graph, upstream = _graph(rows, hubs), features(rows, width, 3)
        h, weight = (
            features(rows, width, 1).requires_grad_(),
            features(width, width, 2).requires_grad_(),
        )
        if contender == "PyG":
            layer, weight = _pyg_layer(graph, weight)
        elif contender == OURS:
            layer = functools.partial(ft.ops.gcn_propagate, graph, weight=weight, relu=True)
        else:
            layer = functools.partial(
                baselines.csr_layer, baselines.as_csr(graph), weight=weight, relu=True
            )

        def run():
            return torch.autograd.grad(layer(h), (h, weight), upstream)

        return Entry(run, rows, layer(h).detach()[:1000])

    notes = f", {hubs} hubs" * bool(hubs) + ", against PyG" * (peer == "PyG")
    return Case(f"GCN layer, {rows:,} rows, width {width}{notes}", build, (peer,), target)


def tgl_epoch(load, label, rank, target=None, batch=1024, **options):
    """One epoch of joint training with its graph rebuild, from where the warm start left off."""

    def build(contender):
        data = load()
        start = ft.CP(data.shape, rank, seed=0)
        ft.fit(start, data, epochs=3, lr=0.01, progress=False)
        model = baselines.MODELS["tgl"][contender.split()[0]](data.shape, rank, seed=0)
        model.factors.load_state_dict(start.factors.state_dict())
        model.started.fill_(True)
        model.rebuild_graphs()
        evidence = model(data.indices[:5000]).detach().mean()
        if contender == OURS:
            return Entry(
                lambda: ft.fit(model, data, None, 1, batch, progress=False), len(data), evidence
            )
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
        arrays = torch.tensor(data.indices).long(), torch.tensor(data.values)
        batches = list(zip(*(array[order].split(batch) for array in arrays), strict=True))
        step = training_step(model, contender)

        def epoch():
            model.rebuild_graphs()
            for pair in batches:
                step(*pair)

        warm_up = (lambda: step(*batches[0])) if len(batches) > 500 else None
        return Entry(epoch, len(data), evidence, warm_up)

    return Case(f"TGL epoch, {label}, rank {rank}", build, ("sparse torch",), target, **options)
