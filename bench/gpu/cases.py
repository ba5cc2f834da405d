"""The GPU benchmark's cases. A contender's name says how it runs: "contracted compiled graphed"."""

import functools
import itertools

import torch
from torch.nn import functional

import fasttucker as ft
from bench import baselines
from bench.contest import OURS, Case, Entry
from bench.graph_jobs import features
from bench.jobs import maybe_compiled, short, training_step
from bench.workloads import TAXI, generated
from fasttucker.ops.knn import nearest_neighbors

WIDE = (100_000, 100_000, 1000)
NETFLIX = (480_189, 17_770, 2182)
BATCH = 1024
GRAPHED_STEPS = 16
# Naive's outer product and its gradients must fit in a 40 GB card.
NAIVE_ELEMENTS = 2**31


def maybe_graphed(run, contender):
    """Capture the whole of `run`, optimiser and all, which leaves torch no cost per launch."""
    if "graphed" not in contender:
        return run
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        results = run()

    def replay(_keep_alive=run):
        graph.replay()
        return results

    return replay


def _peers(model):
    fastest = "contracted" if model == "kabin" else "naive"
    return tuple(
        dict.fromkeys(("naive", fastest, f"{fastest} graphed", f"{fastest} compiled graphed"))
    )


def _model(kind, contender, shape, rank, device, sparse=False):
    return baselines.MODELS[kind][contender.split()[0]](shape, rank, seed=0, sparse=sparse).to(
        device
    )


def _tensors(data, device):
    return torch.tensor(data.indices, device=device).long(), torch.tensor(
        data.values, device=device
    )


def _own_loop(model, data, contender, device, sparse):
    indices, values = _tensors(data, device)
    batches = list(
        itertools.islice(zip(indices.split(BATCH), values.split(BATCH), strict=True), GRAPHED_STEPS)
    )
    step = training_step(model, contender, sparse)

    def steps():
        for batch in batches:
            step(*batch)

    return maybe_graphed(steps, contender), sum(len(targets) for _, targets in batches)


def training(device, kind, rank, target, shape=TAXI, steps=1024, fused=True, sparse=False):
    """Whole calls of `fit`, with its copies, shuffles and captures, or steps in a user's loop."""

    def build(contender):
        data, model = (
            generated(shape, steps * BATCH),
            _model(kind, contender, shape, rank, device, sparse),
        )
        evidence = model(data.indices[:256]).detach()
        if contender == OURS and fused:
            epochs = max(2, steps // 25)
            run = functools.partial(
                ft.fit, model, data, None, epochs, BATCH, progress=False, sparse=sparse
            )
            return Entry(run, epochs * len(data), evidence)
        return Entry(*_own_loop(model, data, contender, device, sparse), evidence)

    # Sparse gradients can be neither compiled nor captured.
    peers = ("naive",) if not fused else ("naive", "contracted") if sparse else _peers(kind)
    if fused and not sparse and kind == "kabin":
        peers += ("naive compiled graphed",)
    name = f"{'fit' if fused else 'own loop'}{', sparse' * sparse}, {_describe(kind, rank, shape)}"
    return Case(name, build, peers, target)


def _describe(kind, rank, shape):
    return f"{kind}, rank {rank}, {'×'.join(map(short, shape))}"


def op(device, kind, rank, shape, target, count=10**6):
    """Forward and backward."""

    def build(contender):
        model = _model(kind, OURS, shape, rank, device)
        indices, upstream = _tensors(generated(shape, count), device)
        factors, shared = list(model.factors), [model.core] if kind == "kabin" else []
        score = maybe_compiled(baselines.OPS[kind][contender.split()[0]], contender)

        def both_passes():
            return torch.autograd.grad(score(factors, *shared, indices), factors + shared, upstream)

        run = maybe_graphed(both_passes, contender)
        return Entry(run, count, [grad[:1000] / grad.abs().max() for grad in run()])

    fits = kind == "cp" or count * rank ** len(shape) <= NAIVE_ELEMENTS
    peers = (*(_peers(kind) if fits else _peers(kind)[1:]), f"{OURS} graphed")
    return Case(f"forward + backward, {_describe(kind, rank, shape)}", build, peers, target)


def knn(device, rows):
    """The neighbour lists alone."""

    def build(contender):
        x = features(rows, 16).to(device)
        blocked = functools.partial(baselines.blocked_neighbors, block=8192)
        search = nearest_neighbors if contender == OURS else blocked
        run, unit = maybe_graphed(lambda: search(x, 10), contender), functional.normalize(x)
        return Entry(run, rows, (unit[run()] * unit[:, None]).sum(2))

    return Case(f"neighbours, {rows:,} rows", build, ("blocked", "blocked graphed"), 2)


def gcn(device, rows, hubs=0):
    """One layer with its weight and ReLU, forward and backward."""

    def build(contender):
        neighbors = nearest_neighbors(features(rows, 16).to(device), 10)
        neighbors[:, :hubs] = torch.arange(hubs, device=device)
        graph, upstream = ft.ops.Graph.from_neighbors(neighbors), features(rows, 16, 3).to(device)
        h, weight = (features(n, 16, n).to(device).requires_grad_() for n in (rows, 16))
        if contender.startswith(OURS):
            layer = functools.partial(ft.ops.gcn_propagate, graph, h, weight, True)
        else:
            layer = functools.partial(baselines.csr_layer, baselines.as_csr(graph), h, weight, True)
        run = maybe_graphed(lambda: torch.autograd.grad(layer(), (h, weight), upstream), contender)
        return Entry(run, rows, layer().detach())

    name = f"GCN layer, {rows:,} rows" + f", {hubs} hubs" * bool(hubs)
    return Case(name, build, ("CSR", f"{OURS} graphed", "CSR graphed"), 2)


def all_cases(device):
    """The most telling come first, in case time runs out."""
    shapes_and_ranks = itertools.product((TAXI, WIDE), (5, 16, 32))
    return [
        training(device, "kabin", 5, 4),
        training(device, "kabin", 5, 1.5, fused=False),
        *(op(device, "kabin", rank, shape, 3) for shape, rank in shapes_and_ranks),
        *(knn(device, rows) for rows in (5000, 70_817)),
        *(gcn(device, *size) for size in ((5000, 0), (70_817, 0), (70_817, 2))),
        training(device, "kabin", 8, 10, NETFLIX, sparse=True),
        training(device, "cp", 10, 2),
        *(op(device, "cp", 32, shape, 2) for shape in (TAXI, WIDE)),
    ]
