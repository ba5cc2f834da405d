"""The CP score."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fasttucker.ops import _backend, _checks


def cp_dot(factors: Sequence[Tensor], indices: Tensor | None = None) -> Tensor:
    """z = Σ_r a[r] b[r] c[r] …, without gathering the rows.

    Args:
        factors: 2 to 6 matrices, (rows of the mode, rank).
        indices: (n, order) int32 or int64, picking a, b, c, … from the factors. None means that
            the factors already hold one row per sample.

    Returns:
        The (n,) scores.
    """
    factors = tuple(factors)
    ranks = _checks.factor_ranks(factors, indices)
    for rank in ranks:
        if rank != ranks[0]:
            raise ValueError(f"CP factors must have one rank, but the ranks are {ranks}")
    tensors, dtype = _checks.kernel_inputs(factors, "factors")
    if _backend.is_traced(tensors[0]) or _backend.needs_autograd():
        scores = CPDot.apply(indices, *tensors)
    else:
        scores = _forward(tensors, indices)
    return scores if scores.dtype == dtype else scores.to(dtype)


class CPDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor | None, *factors: Tensor) -> Tensor:
        ctx.save_for_backward(indices, *factors)
        launch = torch.ops.fasttucker.cp_dot if _backend.is_traced(factors[0]) else _forward
        return launch(factors, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grad, list(ctx.needs_input_grad[1:]))


def _gradients(ctx: Any, grad: Tensor, needs: list[bool]) -> list[Tensor | None]:
    _backend.refuse_second_derivative("cp_dot")
    indices, *factors = ctx.saved_tensors
    if not _backend.is_traced(grad):
        return _backward(grad, factors, indices, needs)
    grads = torch.ops.fasttucker.cp_dot_backward(grad, factors, indices, needs)
    return _backend.in_place_of_needs(grads, needs)


def _forward(factors: Sequence[Tensor], indices: Tensor | None) -> Tensor:
    factors = [factor.contiguous() for factor in factors]
    return _backend.launchers("cp", factors[0].device).forward(factors, indices)


def _backward(
    grad: Tensor, factors: list[Tensor], indices: Tensor | None, needs: list[bool]
) -> list[Tensor | None]:
    factors = [factor.contiguous() for factor in factors]
    return _backend.launchers("cp", grad.device).backward(grad, factors, indices, needs)


def _fake_forward(factors: Any, indices: Tensor | None) -> Tensor:
    return factors[0].new_empty((factors[0] if indices is None else indices).shape[0])


def _fake_backward(grad: Tensor, factors: Any, _: Any, needs: Any) -> list[Tensor]:
    return [f.new_empty(f.shape) for f, need in zip(factors, needs, strict=True) if need]


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    factors, indices = inputs
    ctx.save_for_backward(indices, *factors)
    ctx.needs = [factor.requires_grad for factor in factors]


_backend.register_op(
    "cp_dot(Tensor[] factors, Tensor? indices) -> Tensor",
    _forward,
    _fake_forward,
    autograd=(_save, lambda ctx, grad: (_gradients(ctx, grad, ctx.needs), None)),
)
_backend.register_op(
    "cp_dot_backward(Tensor grad, Tensor[] factors, Tensor? indices, bool[] needs) -> Tensor[]",
    lambda *arguments: _backend.wanted(_backward(*arguments)),
    _fake_backward,
)
