"""Launchers for the Tucker op.

Its `Score` is core · (a ∘ b ∘ …) + bias, and shares the core and a bias or None.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fasttucker.kernels.cpu.scores.layout import (
    Layout,
    cp_layout,
    grouped_layout,
    table_layout,
    tucker_layout,
)
from fasttucker.kernels.cpu.scores.passes import backward_pass, forward_pass
from fasttucker.kernels.spec import Score

# Cycles that Python's share of a call would hide. With them, a fit's small validation set is
# seldom the only reason to compile the grouped score.
_SLACK = 15_000
_WIDEST_EXPANDED = 16  # Elements of a slice that take less time than an entry's sorting.
_LEAST_EXPANDED = 2**16  # Entries, which repay NumPy's overhead.


def _arrange(
    factors: Sequence[Tensor], core: Tensor, indices: Tensor | None, grouped: bool = False
) -> tuple[Layout, list[Tensor]]:
    """The layout, and the factors and core in its order of modes."""
    shape = tuple([factor.shape[0] for factor in factors])
    count = shape[0] if indices is None else indices.shape[0]
    sizes = shape, tuple(core.shape), max(count, 1), core.dtype
    layout = grouped_layout(*sizes) if grouped or indices is None else tucker_layout(*sizes, _SLACK)
    if layout.is_natural:
        return layout, [*factors, core]
    return layout, [*(factors[m] for m in layout.modes), core.permute(layout.modes).contiguous()]


@functools.cache
def _bias_like(dtype: torch.dtype) -> Tensor:
    """Only the shape of the bias matters to the backward pass."""
    return torch.zeros(1, dtype=dtype, device="cpu")


def _as_cp(
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor,
    bias: Tensor | None,
    sliced: int,
    sigmoid: bool,
) -> Tensor:
    """Score without sorting, as a CP with a component for each element of a slice of the core.

    One mode's rows become their slices, and the others' columns are repeated to match.
    """
    slices = np.moveaxis(core.detach().numpy(), sliced, 0)
    columns = list(np.indices(slices.shape[1:]).reshape(core.ndim - 1, -1))
    tables = []
    for mode, factor in enumerate(factors):
        rows = factor.detach().numpy()
        if mode == sliced:  # BLAS might round differently for each thread count.
            tables.append(np.einsum("ip,ps->is", rows, slices.reshape(len(slices), -1), order="C"))
        else:
            tables.append(rows.take(columns.pop(0), axis=1))
    layout = cp_layout(core.ndim, tables[0].shape[1], core.dtype)
    biases = [] if bias is None else [bias.expand(len(factors[0])).contiguous()]
    return forward_pass(layout, [*map(torch.from_numpy, tables), *biases], indices, sigmoid)


def training_layouts(score: Score, batch_size: int) -> list[Layout]:
    shape, ranks = zip(*(factor.shape for factor in score.factors), strict=True)
    sizes = shape, ranks, batch_size, score.factors[0].dtype
    return list(filter(None, (grouped_layout(*sizes), table_layout(*sizes))))


def forward(
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    bias: Tensor | None,
    sigmoid: bool = False,
    kept: dict[str, object] | None = None,
) -> Tensor:
    layout, params = _arrange(factors, core, indices)
    if layout.grouped and indices is not None and indices.shape[0] >= _LEAST_EXPANDED:
        width = core.numel() // layout.ranks[0]
        if width <= _WIDEST_EXPANDED and len(indices) > width * sum(map(len, factors)):
            return _as_cp(factors, core, indices, bias, layout.modes[0], sigmoid)
    return forward_pass(layout, [*params, bias], indices, sigmoid)


def backward(
    grad: Tensor,
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    needs: Sequence[bool],
    squashed: Tensor | None = None,
    kept: dict[str, object] | None = None,
) -> list[Tensor | None]:
    """`squashed` is the forward's output, if that had the sigmoid."""
    for grouped in (False, True):
        layout, params = _arrange(factors, core, indices, grouped)
        arranged = [*(needs[mode] for mode in layout.modes), *needs[-2:]]
        params.append(_bias_like(core.dtype))
        if grads := backward_pass(layout, grad, params, indices, arranged, squashed):
            break
    if layout.is_natural:
        return grads
    *factor_grads, core_grad, bias_grad = grads
    if core_grad is not None:
        core_grad = core_grad.permute(layout.places).contiguous()
    return [*(factor_grads[place] for place in layout.places), core_grad, bias_grad]
