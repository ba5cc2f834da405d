"""Launchers for the CP op."""

from collections.abc import Sequence

from torch import Tensor

from fasttucker.kernels.gpu.passes import Batch


def forward(factors: Sequence[Tensor], indices: Tensor | None) -> Tensor:
    return Batch(indices, factors).forward()


def backward(
    grad: Tensor, factors: Sequence[Tensor], indices: Tensor | None, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradient of each factor, or None for those not needed."""
    return Batch(indices, factors).backward(grad, [factor.shape for factor in factors], needs)
