"""Launchers for the Tucker op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttucker.kernels.gpu.passes import Batch


def forward(
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    bias: Tensor | None,
    sigmoid: bool = False,
    kept: dict[str, object] | None = None,
) -> Tensor:
    scores = Batch(indices, factors, core, bias).forward()
    return scores.sigmoid_() if sigmoid else scores


def backward(
    grad: Tensor,
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    needs: Sequence[bool],
    squashed: Tensor | None = None,
    kept: dict[str, object] | None = None,
) -> list[Tensor | None]:
    """The gradients of (*factors, core, bias), or None for those not needed."""
    if squashed is not None:
        grad = torch.ops.aten.sigmoid_backward.default(grad, squashed)
    shapes = (*(factor.shape for factor in factors), core.shape, (1,))
    return Batch(indices, factors, core).backward(grad, shapes, needs)
