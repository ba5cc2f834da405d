"""The jobs that are timed, each as a `Case` with its torch peers."""

import dataclasses
import itertools
import subprocess
import sys
import tempfile
import timeit

import numpy as np
import torch
from torch.nn import functional

import fasttucker as ft
from bench import baselines
from bench.contest import OURS, Case, Entry
from bench.workloads import TAXI, generated


def short(number):
    for size, suffix in ((10**6, "M"), (1000, "k")):
        if number % size == 0:
            return f"{number // size}{suffix}"
    return str(number)


def maybe_compiled(function, contender):
    return torch.compile(function, dynamic=False) if "compiled" in contender else function


def training_step(model, contender, sparse=False):
    """Forward, loss, backward and fused Adam, on one batch."""
    tables = [p for name, p in model.named_parameters() if sparse and "factors" in name]
    dense = [p for p in model.parameters() if all(p is not table for table in tables)]
    capturable = "graphed" in contender
    optimizers = [torch.optim.Adam(dense, fused=True, capturable=capturable)] if dense else []
    optimizers += [torch.optim.SparseAdam(tables)] if sparse else []
    loss = maybe_compiled(lambda batch, y: functional.mse_loss(model(batch), y), contender)

    def step(batch, targets):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss(batch, targets).backward()
        for optimizer in optimizers:
            optimizer.step()

    return step


@dataclasses.dataclass(frozen=True)
class Job:
    """A model and its data. Each method gives the case for one interface."""

    model: str
    rank: int | tuple
    batch: int = 1024
    shape: tuple = TAXI
    zipf: bool = False
    dtype: torch.dtype = torch.float32
    sparse: bool = False

    @property
    def ranks(self):
        return self.rank if isinstance(self.rank, tuple) else (self.rank,) * len(self.shape)

    def case(self, interface, build, target):
        notes = [f"{interface} {self.model}", f"rank {self.rank}", f"batch {short(self.batch)}"]
        notes += ["×".join(map(short, self.shape))] * (self.shape != TAXI)
        notes += ["Zipf"] * self.zipf + ["float64"] * (self.dtype == torch.float64)
        notes += ["sparse"] * self.sparse
        peers = baselines.CP_PEERS
        if self.model == "kabin":
            forms = baselines.tucker_forms(self.shape, self.ranks, self.batch)
            # The other forms need whole tables, and give them dense gradients.
            forms = forms[:1] if self.sparse or interface == "per-sample op" else forms
            peers = baselines.tucker_peers(forms, self.ranks, self.batch)
        if self.sparse:  # torch.compile has no sparse gradients.
            peers = tuple(peer for peer in peers if "compiled" not in peer)
        return Case(", ".join(notes), build, peers, target)

    def module_for(self, contender):
        kind = baselines.MODELS[self.model][contender.split()[0]]
        return kind(self.shape, self.rank, seed=0, sparse=self.sparse).to(self.dtype)

    def data(self):
        return generated(
            self.shape,
            self.batch * max(1, min(4096, 2**20 // self.batch, max(16, 100_000 // self.batch))),
            self.zipf,
        )

    def batches(self):
        data = self.data()
        indices, values = (
            torch.tensor(data.indices).long(),
            torch.tensor(data.values).to(self.dtype),
        )
        pairs = zip(indices.split(self.batch), values.split(self.batch), strict=True)
        return [(batch.clone(), targets.clone()) for batch, targets in itertools.islice(pairs, 64)]

    def _evidence(self, model):
        with torch.no_grad():
            return model(self.data().indices[:256])

    def _own_loop(self, contender):
        model, batches = self.module_for(contender), itertools.cycle(self.batches())
        evidence, step = self._evidence(model), training_step(model, contender, self.sparse)
        return Entry(lambda: step(*next(batches)), self.batch, evidence)

    def module(self, target=None):
        """A step in the user's own loop."""
        return self.case("module", self._own_loop, target)

    def fit(self, target=None, epochs=None, late=False):
        """Whole calls of `fit`, with its checks and shuffling, against bare torch steps."""

        def build(contender):
            if contender != OURS:
                return self._own_loop(contender)
            model, data = self.module_for(OURS), self.data()
            options = {"batch_size": self.batch, "sparse": self.sparse, "progress": False}
            evidence = self._evidence(model)
            ft.fit(model, data, epochs=1000 if late else 1, **options)
            seconds = timeit.timeit(lambda: ft.fit(model, data, epochs=1, **options), number=1)
            count = epochs or max(1, min(40, round(0.3 / seconds)))
            return Entry(
                lambda: ft.fit(model, data, epochs=count, **options), count * len(data), evidence
            )

        return self.case("fit (after 1000 epochs)" if late else "fit", build, target)

    def completer(self, target=None, command_line=False):
        """The whole task, from entries to a calibrated model, against bare torch steps."""
        epochs = 1000 if command_line else 200

        def build(contender):
            if contender != OURS:
                return dataclasses.replace(self._own_loop(contender), evidence=None)
            drawn, folder = self.data(), tempfile.TemporaryDirectory()
            data = ft.Observations(drawn.indices, drawn.values, self.shape)
            completer = ft.Completer(self.model, self.rank, epochs=epochs, patience=epochs)
            np.savez(
                f"{folder.name}/data", indices=data.indices, values=data.values, shape=self.shape
            )
            arguments = (
                f"fit data.npz -o model.safetensors --model {self.model} --rank {self.rank} "
                f"--epochs {epochs} --set patience={epochs}"
            )

            def run():
                if not command_line:
                    return completer.fit(data)
                command = [sys.executable, "-m", "fasttucker", *arguments.split()]
                return subprocess.check_output(command, cwd=folder.name)

            return Entry(run, int(0.9 * len(data)) * epochs)  # A tenth is held out.

        return self.case("command line" if command_line else "Completer", build, target)

    def predict(self, target=None):
        def build(contender):
            model, (indices, _) = self.module_for(contender), self.batches()[0]
            call = torch.no_grad()(maybe_compiled(model, contender))
            return Entry(lambda: call(indices), self.batch, call(indices)[:10_000])

        return self.case("predict", build, target)

    def op(self, target=None, per_sample=False):
        """Forward and backward."""

        def build(contender):
            model, (indices, upstream) = self.module_for(OURS), self.batches()[0]
            factors, shared = list(model.factors), [model.core] if self.model == "kabin" else []
            if per_sample:
                rows = zip(factors, indices.T, strict=True)
                factors, indices = [f[i].detach().requires_grad_() for f, i in rows], None
            op = maybe_compiled(baselines.OPS[self.model][contender.split()[0]], contender)

            def run():
                scores = op(factors, *shared, indices)
                return torch.autograd.grad(scores, factors + shared, upstream)

            return Entry(run, self.batch, [grad[:1000] / grad.abs().max() for grad in run()])

        return self.case("per-sample op" if per_sample else "op", build, target)
