"""What the models share: call forms, factor tables and seeded initialisation."""

import copy
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fasttucker.checks import MAX_MODE_SIZE, check_order, check_whole
from fasttucker.kernels.spec import Score, refuse_out_of_range
from fasttucker.ops._checks import check_indices

Rank = int | Sequence[int]
_SAMPLED_ROWS = 2048


class _Tables(nn.ParameterList):
    def __iter__(self) -> Iterator[Any]:
        """Torch's own iteration takes as long as scoring a small batch."""
        if len(self._parameters) != self._size:  # Some are parametrised or pruned.
            return super().__iter__()
        return iter([self._parameters[str(number)] for number in range(self._size)])


class _SparseEmbedding(nn.Embedding):
    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.sparse = True


class _SparseTables(_Tables, _SparseEmbedding):
    """`DistributedDataParallel` expects sparse gradients only from a sparse `nn.Embedding`."""


class TensorModel(nn.Module):
    """A model with one table of `factors` for each mode. A subclass defines `predict`."""

    sigmoid_output = False
    factors: nn.ParameterList

    def __init__(self, shape: Iterable[int], rank: Rank, sparse: bool = False) -> None:
        super().__init__()
        self.shape = _positive_ints(shape, "shape")
        check_order(len(self.shape))
        if max(self.shape) > MAX_MODE_SIZE:
            raise ValueError(f"a mode has at most {MAX_MODE_SIZE:,} rows, not {max(self.shape):,}")
        ranks: Any = rank if np.ndim(rank) else [rank] * len(self.shape)
        self.ranks = _positive_ints(ranks, "rank")
        if len(self.ranks) != len(self.shape):
            raise ValueError(f"rank {self.ranks} does not match the {len(self.shape)} modes")
        self.sparse = sparse

    def forward(self, *indices: Any) -> Tensor:
        """The (n,) predictions for `model(indices)` of shape (n, order), or `model(i, j, k)`."""
        if len(indices) == 1:
            return self.predict(self._as_tensor(indices[0]))
        if len(indices) != len(self.shape):
            raise ValueError(f"expected {len(self.shape)} index vectors, not {len(indices)}")
        columns = [self._as_tensor(column) for column in indices]
        columns = [column if column.ndim == 1 else _as_vector(column) for column in columns]
        for mode, column in enumerate(columns):
            if column.shape != columns[0].shape or column.device != columns[0].device:
                raise ValueError(
                    f"mode {mode} has {len(column)} indices on {column.device}, but mode 0 has "
                    f"{len(columns[0])} on {columns[0].device}"
                )
        return self.predict(torch.stack(columns).t())  # Stacking rows is a plain copy.

    def predict(self, indices: Tensor) -> Tensor:
        raise NotImplementedError

    def row_tables(self) -> list[list[nn.Parameter]]:
        """For each mode, the parameters that its indices pick rows from."""
        return [[factor] for factor in self.factors]

    def grow(self, mode: int, rows: int) -> range:
        """Add `rows` rows to a mode, each the mean of those it has, and return their numbers.

        The mode's tables are new parameters afterwards, so an optimiser must be built again.
        """
        mode = check_whole("mode", mode, -len(self.shape), len(self.shape) - 1) % len(self.shape)
        old = self.shape[mode]
        added = range(old, old + check_whole("rows", rows, 0, MAX_MODE_SIZE - old))
        if added:
            self._pick_rows(mode, np.append(np.arange(old), np.full(len(added), -1)))
        return added

    def take(self, rows: Sequence[np.ndarray]) -> Self:
        """A copy with these rows of each mode. −1 gives a new row, as `grow` does."""
        tables = {id(table): table for own in self.row_tables() for table in own}
        taken = copy.deepcopy(self, tables)
        for mode, picks in enumerate(rows):
            taken._pick_rows(mode, picks)
        return taken

    def _pick_rows(self, mode: int, picks: np.ndarray) -> None:
        tables, is_new = set(self.row_tables()[mode]), torch.from_numpy(picks < 0)
        places = [(name, table) for name, table in self.named_parameters() if table in tables]
        if len(places) < len(tables):
            raise ValueError("a table with a parametrisation cannot change its rows")
        for name, table in places:
            owner, _, key = name.rpartition(".")
            with torch.inference_mode(False):
                picked = table.detach()[torch.from_numpy(picks).long()]
                if is_new.any():
                    picked[is_new] = self._mean_row(table.detach())
                parameter = nn.Parameter(picked, table.requires_grad)
            self.get_submodule(owner).register_parameter(key, parameter)
        self.shape = (*self.shape[:mode], len(picks), *self.shape[mode + 1 :])

    def _mean_row(self, table: Tensor) -> Tensor:
        sample = table[sample_rows(len(table))].to("cpu", torch.float64).numpy()
        sample = np.abs(sample) if getattr(self, "nonnegative", False) else sample
        return table.new_tensor(sample.mean(0))  # Torch's own mean depends on the thread count.

    def fused_score(self) -> Score | None:
        """What a fused trainer needs, unless a parameter has a shape that kernels would overrun."""
        return None

    def extra_repr(self) -> str:
        return f"shape={self.shape}, ranks={self.ranks}"

    def _as_tensor(self, indices: Any) -> Tensor:
        if isinstance(indices, Tensor):
            return indices
        array = np.require(indices, requirements=("C", "W"))
        return torch.as_tensor(array, device=self.factors[0].device)

    def _single_rank(self) -> int:
        if len(set(self.ranks)) > 1:
            raise ValueError(f"{type(self).__name__} has one rank for all modes, not {self.ranks}")
        return self.ranks[0]

    def _tables(
        self, generator: torch.Generator | None, bounds: Sequence[tuple[float, float]]
    ) -> nn.ParameterList:
        sizes = zip(self.shape, self.ranks, bounds, strict=True)
        return self._table_list(uniform((n, rank), *b, generator) for n, rank, b in sizes)

    def _table_list(self, tables: Iterable[Tensor]) -> nn.ParameterList:
        return (_SparseTables if self.sparse else _Tables)(tables)

    def _check_indices(self, indices: Tensor) -> None:
        check_indices(indices, len(self.shape))
        device = next(iter(self.factors)).device
        if indices.device != device:
            raise ValueError(f"indices are on {indices.device}, the model on {device}")

    def _rows(self, tables: Iterable[Tensor], indices: Tensor) -> list[Tensor]:
        """One row per entry from each mode's table, with sparse gradients if the model has them."""
        self._check_indices(indices)
        pairs = zip(indices.unbind(1), tables, strict=True)
        try:
            return [nn.functional.embedding(i, table, sparse=self.sparse) for i, table in pairs]
        except IndexError:
            refuse_out_of_range(indices, self.shape)
            raise


def sample_rows(count: int) -> np.ndarray:
    """Enough rows for a mean and a covariance, at a cost that does not grow with the table."""
    if count <= _SAMPLED_ROWS:
        return np.arange(count)
    return np.random.default_rng(0).integers(
        count, size=_SAMPLED_ROWS
    )  # A stride may hit a period.


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call does more than run the class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
    )


def _as_vector(column: Tensor) -> Tensor:
    if column.ndim > 2 or (column.ndim == 2 and column.shape[1] != 1):
        raise ValueError(f"an index vector has shape (n,) or (n, 1), not {tuple(column.shape)}")
    return column.reshape(-1)


def _positive_ints(values: Iterable[int], name: str) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be whole numbers, not {values!r}") from None
    if any(number < 1 for number in numbers):
        raise ValueError(f"{name} must be at least 1 in every mode, not {numbers}")
    return numbers


def generator_for(seed: int | None) -> torch.Generator | None:
    """None stands for torch's global generator."""
    return None if seed is None else torch.Generator().manual_seed(operator.index(seed))


def uniform(
    size: Sequence[int], low: float, high: float, generator: torch.Generator | None
) -> nn.Parameter:
    # Drawn on the CPU, so that a seed gives the same model on every device.
    values = torch.empty(tuple(size), device="cpu").uniform_(low, high, generator=generator)
    return nn.Parameter(values.to(torch.get_default_device()))


def linear(inputs: int, outputs: int, generator: torch.Generator | None) -> nn.Linear:
    """A layer with Glorot weights and a zero bias."""
    layer, bound = nn.Linear(inputs, outputs, device="meta"), math.sqrt(6 / (inputs + outputs))
    layer.weight = uniform((outputs, inputs), -bound, bound, generator)
    layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


def single_output(layer: nn.Linear, hidden: Tensor) -> Tensor:
    """A one-unit layer's (n,) result. BLAS would round it differently for each thread count."""
    return (hidden * layer.weight).sum(1) + layer.bias
