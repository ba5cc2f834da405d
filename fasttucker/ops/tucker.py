"""The neural Tucker score."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fasttucker.ops import _backend, _checks


def tucker_dot(
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None = None,
    bias: Tensor | None = None,
    sigmoid: bool = False,
) -> Tensor:
    """z = Σ_pqr core[p, q, r] a[p] b[q] c[r] + bias, without building the outer product.

    Args:
        factors: 2 to 6 matrices, (rows of the mode, rank of the mode).
        core: one axis for each mode, as long as its rank; at most 2²⁰ elements.
        indices: (n, order) int32 or int64, picking a, b, c, … from the factors. None means that
            the factors already hold one row per sample.
        bias: one element, or None.
        sigmoid: return sigmoid(z), in the same pass.

    Returns:
        The (n,) scores.
    """
    factors = tuple(factors)
    ranks = _checks.factor_ranks(factors, indices)
    if not isinstance(core, Tensor) or not (bias is None or isinstance(bias, Tensor)):
        raise TypeError("core and bias must be tensors")
    if core.shape != ranks:
        raise ValueError(f"the core has shape {tuple(core.shape)} but the ranks are {ranks}")
    _checks.check_core_size(core.numel())
    if bias is not None and bias.shape != (1,):
        if bias.numel() != 1:
            raise ValueError(f"bias must have one element, not shape {tuple(bias.shape)}")
        bias = bias.reshape(1)
    given = (*factors, core) if bias is None else (*factors, core, bias)
    tensors, dtype = _checks.kernel_inputs(given, "factors, core and bias")
    order = len(factors)
    bias = None if bias is None else tensors[-1]
    if _backend.is_traced(core):
        scores = TuckerDot.apply(indices, False, tensors[order], bias, *tensors[:order])
        scores = scores.sigmoid() if sigmoid else scores
    elif _backend.needs_autograd():
        scores = TuckerDot.apply(indices, sigmoid, tensors[order], bias, *tensors[:order])
    else:
        scores = _forward(tensors[:order], tensors[order], indices, bias, sigmoid)
    return scores if scores.dtype == dtype else scores.to(dtype)


class TuckerDot(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        indices: Tensor | None,
        sigmoid: bool,
        core: Tensor,
        bias: Tensor | None,
        *factors: Tensor,
    ) -> Tensor:
        ctx.kept = {}
        if _backend.is_traced(core):
            scores = torch.ops.fasttucker.tucker_dot(factors, core, indices, bias)
        else:
            scores = _forward(factors, core, indices, bias, sigmoid, ctx.kept)
        ctx.save_for_backward(scores if sigmoid else None, indices, core, *factors)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        grads = _gradients(ctx, grad, [*needs[4:], *needs[2:4]])
        return None, None, *grads[-2:], *grads[:-2]


def _gradients(ctx: Any, grad: Tensor, needs: list[bool]) -> list[Tensor | None]:
    """For the factors, the core and the bias, in that order."""
    _backend.refuse_second_derivative("tucker_dot")
    squashed, indices, core, *factors = ctx.saved_tensors
    if not _backend.is_traced(grad):
        return _backward(grad, factors, core, indices, needs, squashed, ctx.kept)
    if squashed is not None:
        grad = torch.ops.aten.sigmoid_backward.default(grad, squashed)
    grads = torch.ops.fasttucker.tucker_dot_backward(grad, factors, core, indices, needs)
    return _backend.in_place_of_needs(grads, needs)


def _forward(
    factors: Sequence[Tensor],
    core: Tensor,
    indices: Tensor | None,
    bias: Tensor | None,
    sigmoid: bool = False,
    kept: dict[str, object] | None = None,
) -> Tensor:
    factors = [factor.contiguous() for factor in factors]
    kernels = _backend.launchers("tucker", core.device)
    return kernels.forward(factors, core.contiguous(), indices, bias, sigmoid, kept)


def _backward(
    grad: Tensor,
    factors: list[Tensor],
    core: Tensor,
    indices: Tensor | None,
    needs: list[bool],
    squashed: Tensor | None = None,
    kept: dict[str, object] | None = None,
) -> list[Tensor | None]:
    factors = [factor.contiguous() for factor in factors]
    kernels = _backend.launchers("tucker", core.device)
    return kernels.backward(grad, factors, core.contiguous(), indices, needs, squashed, kept)


def _fake_forward(factors: Any, core: Tensor, indices: Tensor | None, bias: Any) -> Tensor:
    return core.new_empty((factors[0] if indices is None else indices).shape[0])


def _fake_backward(grad: Tensor, factors: Any, core: Tensor, _: Any, needs: Any) -> list[Tensor]:
    shapes = [*(factor.shape for factor in factors), core.shape, (1,)]
    return [core.new_empty(shape) for shape, need in zip(shapes, needs, strict=True) if need]


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    factors, core, indices, bias = inputs
    ctx.save_for_backward(None, indices, core, *factors)
    ctx.kept = None
    ctx.needs = [tensor is not None and tensor.requires_grad for tensor in (*factors, core, bias)]


def _op_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *factor_grads, core_grad, bias_grad = _gradients(ctx, grad, ctx.needs)
    return factor_grads, core_grad, None, bias_grad


_backend.register_op(
    "tucker_dot(Tensor[] factors, Tensor core, Tensor? indices, Tensor? bias) -> Tensor",
    _forward,
    _fake_forward,
    autograd=(_save, _op_gradients),
)
_backend.register_op(
    "tucker_dot_backward(Tensor grad, Tensor[] factors, Tensor core, Tensor? indices, "
    "bool[] needs) -> Tensor[]",
    lambda *arguments: _backend.wanted(_backward(*arguments)),
    _fake_backward,
)
