"""Launchers for the Tucker op.

Its `Score` is sigmoid(core · (a ∘ b ∘ …) + bias), and shares the core and a bias or None.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fasttucker.kernels.cpu.scores.layout import Layout, tucker_layout
from fasttucker.kernels.cpu.scores.passes import backward_pass, forward_pass
from fasttucker.kernels.spec import Score


def _arrange(
    factors: Sequence[Tensor], core: Tensor, indices: Tensor | None
) -> tuple[Layout, list[Tensor]]:
    """The layout, and the factors and core in its order of modes."""
    shape = tuple([factor.shape[0] for factor in factors])
    count = shape[0] if indices is None else indices.shape[0]
    layout = tucker_layout(shape, tuple(core.shape), max(count, 1), core.dtype)
    if layout.is_natural:
        return layout, [*factors, core]
    return layout, [*(factors[m] for m in layout.modes), core.permute(layout.modes).contiguous()]


@functools.cache
def _bias_like(dtype: torch.dtype) -> Tensor:
    """Only the shape of the bias matters to the backward pass."""
    return torch.zeros(1, dtype=dtype, device="cpu")


def training_layout(score: Score, batch_size: int) -> Layout:
    shape, ranks = zip(*(factor.shape for factor in score.factors), strict=True)
    return tucker_layout(shape, ranks, batch_size, score.factors[0].dtype)


def forward(
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    bias: Tensor | None,
    sigmoid: bool = False,
) -> Tensor:
    layout, params = _arrange(factors, core, indices)
    return forward_pass(layout, [*params, bias], indices, sigmoid)


def backward(
    grad: Tensor,
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    layout, params = _arrange(factors, core, indices)
    params.append(_bias_like(core.dtype))
    if layout.is_natural:
        return backward_pass(layout, grad, params, indices, needs)
    arranged = [*(needs[mode] for mode in layout.modes), *needs[-2:]]
    *factor_grads, core_grad, bias_grad = backward_pass(layout, grad, params, indices, arranged)
    if core_grad is not None:
        core_grad = core_grad.permute(layout.places).contiguous()
    return [*(factor_grads[place] for place in layout.places), core_grad, bias_grad]
