"""Each kernel against plain torch or NumPy in float64, on small seeded inputs.

A check takes a device and returns (found, expected) pairs of arrays.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasttucker import models, ops, reference
from fasttucker.data.observations import Observations, to_numpy
from fasttucker.training.gibbs import Sampler
from fasttucker.training.loop import fit
from fasttucker.training.perceptron import fit_perceptron

TOLERANCE = 1e-3  # Of the largest expected value. Rounding stays far below, and a fault far above.
_SHAPE = (7, 11, 90)
_RANK = 3
_WIDE_RANK = 12
Pairs = Iterable[tuple[Any, Any]]
Check = Callable[[str], Pairs]


def _normal(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]


def _entries(count: int) -> Observations:
    rng = np.random.default_rng(0)
    cells = rng.permutation(np.argwhere(np.ones(_SHAPE)))[:count]
    return Observations(cells, rng.uniform(0.1, 0.9, count), _SHAPE)


def _op(call: Callable[..., Tensor], tensors: list[Tensor], device: str) -> Pairs:
    """`call(library, *tensors)` and its gradients, for the fused library and the naive one."""
    results = []
    for library, place, dtype in ((ops, device, torch.float32), (reference, "cpu", torch.float64)):
        leaves = [tensor.to(place, dtype, copy=True).requires_grad_() for tensor in tensors]
        value = call(library, *leaves)
        results.append([value, *torch.autograd.grad(value.square().sum(), leaves)])
    return zip(*results, strict=True)


def _score(tucker: bool, device: str, rank: int = _RANK, count: int = 150) -> Pairs:
    def call(library: Any, a: Tensor, b: Tensor, c: Tensor, *core: Tensor) -> Tensor:
        indices = torch.tensor(_entries(count).indices, device=a.device)
        return (library.tucker_dot if tucker else library.cp_dot)((a, b, c), *core, indices)

    shapes = [(rows, rank) for rows in _SHAPE]
    return _op(call, _normal(*shapes, *[(rank,) * 3] * tucker), device)


def _neighbors(device: str) -> Pairs:
    (x,) = _normal((70, _RANK))
    unit = torch.nn.functional.normalize(x.double())
    lists: Any = ops.knn_graph(x.to(device), 10).neighbors, reference.nearest_neighbors(x, 10)
    # Similarities, since rounding may reorder near ties.
    found, expected = ((unit[each.cpu()] * unit[:, None]).sum(2) for each in lists)
    return [(found, expected)]


def _convolution(device: str) -> Pairs:
    h, weight = _normal((70, _RANK), (_RANK, _RANK))
    graph = reference.knn_graph(h, 10)

    def call(library: Any, h: Tensor, weight: Tensor) -> Tensor:
        return library.gcn_propagate(graph.to(h.device), h, weight, relu=True)

    return _op(call, [h, weight], device)


def _training(name: str, device: str, rank: int = _RANK) -> Pairs:
    """Three epochs, so that a GPU replays its steps more than once."""
    fused = getattr(models, name)(_SHAPE, rank, seed=0).to(device)
    naive = getattr(reference, name)(_SHAPE, rank, seed=0).double()
    options: Any = {"epochs": 3, "batch_size": 80, "shuffle": False, "progress": False}
    found = fit(fused, _entries(100), **options)
    expected = fit(naive, _entries(100), loss=lambda p, y: (p - y).square(), **options)
    tables = zip(fused.factors, naive.factors, strict=True)
    return [(found.train_loss, expected.train_loss), *tables]


def _perceptron(_: str) -> Pairs:
    """Its predictions, and its first Adam step, which moves each weight against its gradient."""
    features, targets = _normal((100, 20), (100,))
    start = fit_perceptron(features.numpy(), targets.numpy(), hidden=(24, 24), epochs=5)
    tables = [
        torch.tensor(table, dtype=torch.float64, requires_grad=True) for table in start.tables
    ]
    hidden = features.double()
    for weight, bias in zip(tables[:-2:2], tables[1:-2:2], strict=True):
        hidden = torch.nn.functional.silu(hidden @ weight.T + bias)
    predictions = hidden @ tables[-2][0] + tables[-1]
    yield start.predict(features.numpy()), predictions
    gradients = torch.autograd.grad((predictions - targets).square().mean(), tables)
    after = fit_perceptron(features.numpy(), targets.numpy(), epochs=1, weight_decay=0, start=start)
    for old, new, gradient in zip(start.tables, after.tables, gradients, strict=True):
        size = gradient.abs().numpy()
        yield np.sign(old - new) * size, gradient


def _gibbs(_: str) -> Pairs:
    """On a tensor of low rank and no noise, a correct chain closes in on the unseen entries."""
    cells = np.argwhere(np.ones(_SHAPE))
    seen = _entries(3000).indices
    factors = [1 + factor.double() / 2 for factor in _normal(*[(rows, 1) for rows in _SHAPE])]
    values = reference.cp_dot(factors, torch.tensor(seen)).numpy()
    sampler = Sampler(Observations(seen, values, _SHAPE), 1, seed=0, lags={2: (1, 2)})
    total = torch.zeros(len(cells), dtype=torch.float64)
    for sweep in range(150):
        sampler.sweep()
        rows = [torch.tensor(sampler.rows(mode)[:, :1]) for mode in range(3)]
        total += reference.cp_dot(rows, torch.tensor(cells)) * (sweep >= 100) / 50
    return [(total, reference.cp_dot(factors, torch.tensor(cells)))]


def checks(device: str) -> Iterator[tuple[str, Check]]:
    yield "tucker_dot", functools.partial(_score, True)
    yield "cp_dot", functools.partial(_score, False)
    yield "knn_graph", _neighbors
    yield "gcn_propagate", _convolution
    for name in ("KaBiN", "CP", "TGL", "NCF", "NeuMF", "CoSTCo"):
        yield f"fit of {name}", functools.partial(_training, name)
    if device == "cpu":
        yield "perceptron", _perceptron
        yield "Gibbs sampler", _gibbs
    else:  # Sizes at which the GPU's other Tucker designs serve.
        yield "tucker_dot, scalar", functools.partial(_score, True, count=5000)
        yield "tucker_dot, dense", functools.partial(_score, True, rank=_WIDE_RANK)
        yield "fit of KaBiN, grouped", functools.partial(_training, "KaBiN", rank=_WIDE_RANK)


def largest_error(pairs: Pairs) -> float:
    """Relative to the largest expected value of its pair. NaN if any result is."""
    errors = []
    for pair in pairs:
        found, expected = (to_numpy(x).astype(np.float64) for x in pair)
        errors.append(np.abs(found - expected).max() / np.abs(expected).max())
    return float(np.max(errors))
