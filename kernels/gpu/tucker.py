"""Launchers for the Tucker op."""

from collections.abc import Sequence

from torch import Tensor

from fasttucker.kernels.gpu.passes import Batch


def forward(
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    bias: Tensor | None,
    sigmoid: bool = False,
) -> Tensor:
    scores = Batch(indices, factors, core, bias).forward()
    return scores.sigmoid_() if sigmoid else scores


def backward(
    grad: Tensor,
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of (*factors, core, bias), or None for those not needed."""
    shapes = (*(factor.shape for factor in factors), core.shape, (1,))
    return Batch(indices, factors, core).backward(grad, shapes, needs)
