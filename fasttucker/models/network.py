"""What the perceptrons on embedding rows share: the choice between the kernel and their modules."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fasttucker.kernels.spec import Network, Score
from fasttucker.models.base import TensorModel, is_intercepted
from fasttucker.ops.network import is_eager_on_cpu, network_score


class NetworkModel(TensorModel):
    """A subclass has its equation in `_through_modules`, and names its parts in `_parts`.

    The CPU kernel stands in for the modules unless one has been hooked, or replaced with another
    kind, or torch is tracing.
    """

    _convolved = False
    _part_types: tuple[type, ...]

    def _parts(self) -> list[Any]:
        raise NotImplementedError

    def _through_modules(self, indices: Tensor) -> Tensor:
        raise NotImplementedError

    def predict(self, indices: Tensor) -> Tensor:
        score = None if torch.compiler.is_compiling() else NetworkModel.fused_score(self)
        if score is None or not is_eager_on_cpu(score.parameters):
            return self._through_modules(indices)
        if not self.sparse:
            self._check_indices(indices)
            return network_score(score.structure, score.parameters, indices)
        sets = filter(None, (score.factors, score.row_tables))
        rows = [rows for tables in sets for rows in self._rows(tables, indices)]
        return network_score(score.structure, [*rows, *score.shared], None)

    def fused_score(self) -> Score | None:
        parts = self._parts()
        if tuple(map(type, parts)) != self._part_types or any(map(is_intercepted, parts)):
            return None
        shared = tuple(
            p for part in parts if type(part) is nn.Linear for p in (part.weight, part.bias)
        )
        factors, *more = zip(*self.row_tables(), strict=True)
        products = more[0] if more else ()
        shapes = (
            tuple(getattr(p, "shape", ()) for p in group) for group in (factors, products, shared)
        )
        network = _network(*shapes, self._convolved)
        return network and Score(
            "network", factors, products, shared, network, sigmoid=not self._convolved
        )


@functools.lru_cache(maxsize=256)
def _network(factors: Any, products: Any, shared: Any, convolved: bool) -> Network | None:
    """None if the parameters' shapes do not fit together, since the kernel would read past them."""
    layers, biases = shared[::2], shared[1::2]
    if any(len(shape) != 2 or not all(shape) for shape in (*factors, *layers)):
        return None
    ranks = tuple(shape[1] for shape in factors)
    inputs = [len(ranks) if convolved else sum(ranks), *(outputs for outputs, _ in layers)]
    inputs[1] *= ranks[0] if convolved else 1
    inputs[-2] += ranks[0] if products else 0
    fits = (
        inputs == [*(width for _, width in layers), 1]
        and biases == tuple(shape[:1] for shape in layers)
        and products in ((), factors)
        and (len(set(ranks)) == 1 or not (convolved or products))
    )
    return Network(ranks, tuple(map(tuple, layers)), convolved, bool(products)) if fits else None
