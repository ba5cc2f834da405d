"""What the perceptrons on embedding rows share: the choice between the kernel and their modules."""

import functools
from typing import Any

from torch import Tensor, nn

from fasttucker.kernels.spec import Network, Score
from fasttucker.models.base import TensorModel
from fasttucker.models.overrides import is_intercepted, overrides
from fasttucker.ops._entries import check_indices
from fasttucker.ops.network import fits_kernel, has_kernel_for, network_score

_AROUND_SCORE = frozenset({"__call__", "forward", "predict"})  # These still run, around the kernel.


class NetworkModel(TensorModel):
    """A subclass has its equation in `_through_modules`, and names its parts in `_parts`.

    The CPU kernel stands in for the modules unless one has been hooked, or replaced with another
    kind, or a subclass has changed the equation, or torch is tracing.
    """

    _convolved = False
    _part_types: tuple[type, ...]

    def _parts(self) -> list[Any]:
        raise NotImplementedError

    def _through_modules(self, indices: Tensor) -> Tensor:
        raise NotImplementedError

    def predict(self, indices: Tensor) -> Tensor:
        is_fused = has_kernel_for(next(iter(self.factors))) and overrides(self) <= _AROUND_SCORE
        score = NetworkModel.fused_score(self) if is_fused else None
        if score is None or not fits_kernel(score):
            return self._through_modules(indices)
        if not self.sparse:
            check_indices(indices, len(self.shape))
            return network_score((indices,), score.parameters, score.structure)
        sets = filter(None, (score.factors, score.row_tables))
        rows = [rows for tables in sets for rows in self._rows(tables, indices)]
        return network_score((), [*rows, *score.shared], score.structure)

    def fused_score(self) -> Score | None:
        parts = self._parts()
        if tuple(map(type, parts)) != self._part_types or is_intercepted(*parts):
            return None
        # Reading a module's attributes takes as long as scoring a small batch.
        layers = [part._parameters for part in parts if type(part) is nn.Linear]
        shared = tuple([layer.get(name) for layer in layers for name in ("weight", "bias")])
        factors = tuple(self.factors)
        products = self._product_tables()
        shapes = tuple([getattr(p, "shape", ()) for p in (*factors, *products, *shared)])
        network = _network(shapes, len(factors), len(products), self._convolved)
        sigmoid = not self._convolved
        return network and Score("network", factors, products, shared, network, sigmoid=sigmoid)

    def _product_tables(self) -> tuple[Tensor, ...]:
        return ()


@functools.lru_cache(maxsize=256)
def _network(shapes: Any, order: int, more_tables: int, convolved: bool) -> Network | None:
    """None if the parameters' shapes do not fit together, since the kernel would read past them."""
    factors = shapes[:order]
    products = shapes[order : order + more_tables]
    layers = shapes[order + more_tables :: 2]
    biases = shapes[order + more_tables + 1 :: 2]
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
