"""The GPU benchmark's cases. A contender's name says how it runs: "contracted compiled graphed"."""

import dataclasses
import functools
from unittest import mock

import torch
from torch.nn import functional

import fasttucker as ft
from bench import baselines
from bench.contest import OURS, Case, Entry
from bench.gpu.designs import DESIGN_FOR, forced
from bench.graph_jobs import features
from bench.jobs import maybe_compiled, short, training_step
from bench.workloads import TAXI, generated
from fasttucker.ops.knn import nearest_neighbors

WIDE = (100_000, 100_000, 1000)
NETFLIX = (480_189, 17_770, 2182)
YELP = (70_817, 15_579, 108)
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


def _peers(kind, rank, shape, count):
    """Each form eager, and compiled and captured. The first is also captured as it is."""
    forms = ["sparse"] if kind == "tgl" else ["naive"]
    if kind == "kabin":
        fits = count * rank ** len(shape) <= NAIVE_ELEMENTS
        forms = baselines.tucker_forms(shape, (rank,), count) + forms * fits
    compiled = [f"{form} compiled graphed" for form in forms if kind != "tgl"]
    return (*forms, f"{forms[0]} graphed", *compiled)


def _model(kind, contender, shape, rank, device, sparse=False):
    options = {"sparse": True} if sparse else {}
    with torch.device(device):
        model = baselines.MODELS[kind][contender.split()[0]](shape, rank, seed=0, **options)
    if hasattr(model, "started"):
        model.started.fill_(True)
    return model


def _tensors(data, device):
    indices = torch.tensor(data.indices, device=device).long()
    return indices, torch.tensor(data.values, device=device)


def _own_loop(model, data, batch, contender, device, sparse):
    indices, values = _tensors(data, device)
    batches = list(zip(indices.split(batch), values.split(batch), strict=True))[:GRAPHED_STEPS]
    step = training_step(model, contender, sparse)

    def steps():
        for pair in batches:
            step(*pair)

    return maybe_graphed(steps, contender), sum(len(targets) for _, targets in batches)


def _describe(kind, rank, shape, count):
    return f"{kind}, rank {rank}, {'×'.join(map(short, shape))}, batch {short(count)}"


def training(
    device, kind, rank, target, shape=TAXI, batch=BATCH, entries=2**20, epochs=40, sparse=False
):
    """Whole calls of `fit`, with its copies, shuffles and captures. No epochs: a user's loop."""

    def build(contender):
        data = generated(shape, entries)
        model = _model(kind, contender, shape, rank, device, sparse)
        evidence = model(data.indices[:256]).detach()
        if contender == OURS and epochs:
            run = functools.partial(
                ft.fit, model, data, None, epochs, batch, progress=False, sparse=sparse
            )
            return Entry(run, epochs * len(data), evidence)
        return Entry(*_own_loop(model, data, batch, contender, device, sparse), evidence)

    peers = _peers(kind, rank, shape, batch)
    if sparse:  # Sparse gradients can be neither compiled nor captured.
        peers = ("naive", "contracted")
    elif not epochs:
        peers = tuple(peer for peer in peers if "graphed" not in peer)
    job = "own loop" if not epochs else "fit, one epoch" if epochs == 1 else "fit"
    name = f"{job}{', sparse' * sparse}, {_describe(kind, rank, shape, batch)}"
    return Case(name, build, peers, target)


def op(device, kind, rank, shape, target, count=10**6):
    """Forward and backward."""

    def build(contender):
        model = _model(kind, OURS, shape, rank, device)
        indices, upstream = _tensors(generated(shape, count), device)
        factors = list(model.factors)
        shared = [model.core] if kind == "kabin" else []
        score = maybe_compiled(baselines.OPS[kind][contender.split()[0]], contender)

        def both_passes():
            return torch.autograd.grad(score(factors, *shared, indices), factors + shared, upstream)

        run = maybe_graphed(both_passes, contender)
        return Entry(run, count, [grad[:1000] / grad.abs().max() for grad in run()])

    peers = (f"{OURS} graphed", *_peers(kind, rank, shape, count))
    return Case(f"forward + backward, {_describe(kind, rank, shape, count)}", build, peers, target)


def choice(case, *designs):
    """Our own choice of Tucker design against each of these, which should not beat it."""

    def build(contender):
        ours = f"{OURS} graphed" if f"{OURS} graphed" in case.peers else OURS
        if contender == OURS:
            return case.build(ours)
        forcing = mock.patch(DESIGN_FOR, forced(contender))
        entry = forcing(case.build)(ours)
        return dataclasses.replace(entry, run=forcing(entry.run))

    return Case(f"design for {case.name}", build, designs, 0.9)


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
    return Case(name, build, ("CSR", f"{OURS} graphed", "CSR graphed"), 2.5)


def _choices(device):
    """Sizes on both sides of each limit in `tucker.design_for`."""
    scores = functools.partial(op, device, "kabin", target=None)
    fit = functools.partial(training, device, "kabin", target=None, epochs=10)
    for count in (4096, 8192):
        yield choice(scores(5, TAXI, count=count), "unrolled", "scalar")
        yield choice(scores(8, WIDE, count=count), "unrolled", "dense")
        yield choice(fit(5, batch=count), "unrolled", "scalar")
        yield choice(fit(8, batch=count), "unrolled", "grouped")
    yield choice(scores(5, WIDE), "scalar", "grouped")
    yield choice(scores(6, WIDE), "grouped", "dense")
    for rows in (2**15, 2**14):  # 8 and 16 entries a group.
        yield choice(scores(16, (rows,) * 3, count=2**18), "grouped", "dense")
        yield choice(fit(32, shape=(rows // 256,) * 3), "grouped", "dense")
    for count in (2**15, 2**16):  # Too few to pay for the sort, and enough.
        yield choice(scores(16, TAXI, count=count), "grouped", "dense")


def all_cases(device):
    """The most telling come first, in case time runs out."""
    fit = functools.partial(training, device)
    return [
        fit("kabin", 5, 4),
        *(op(device, "kabin", rank, WIDE, target) for rank, target in ((5, 2), (16, 8), (32, 15))),
        op(device, "kabin", 32, (10**6,) * 3, 3),
        *(fit("kabin", rank, 4, batch=batch) for batch in (BATCH, 65536) for rank in (16, 32)),
        *(fit(kind, 16, 5) for kind in ("ncf", "neumf", "costco")),
        fit("tgl", 16, 2, YELP, epochs=1),
        *(gcn(device, *size) for size in ((70_817, 0), (5000, 0), (70_817, 2))),
        *(op(device, "cp", 32, shape, 3) for shape in (TAXI, WIDE)),
        *(op(device, kind, 16, TAXI, 1, BATCH) for kind in ("kabin", "cp")),
        fit("kabin", 5, 1.5, epochs=0),
        fit("kabin", 5, 1, entries=2**17, epochs=1),
        *(knn(device, rows) for rows in (5000, 70_817)),
        *_choices(device),
        fit("kabin", 8, 10, NETFLIX, sparse=True),
        fit("cp", 10, 2),
        *(op(device, "kabin", rank, TAXI, 2) for rank in (5, 16, 32)),
    ]
