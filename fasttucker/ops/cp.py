"""The CP score."""

import functools
from collections.abc import Iterable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from fasttucker.ops._entries import Indices, count_and_ranks, gather_rows, indices_in, score_entries
from fasttucker.ops._fused import FusedOp, Gradients, Inputs, Kept, register


def cp_dot(factors: Iterable[Tensor], indices: Indices | None = None) -> Tensor:
    """z = Σ_r a[r] b[r] c[r] …, without gathering the rows.

    Args:
        factors: 2 to 6 matrices, (rows of the mode, rank).
        indices: int32 or int64, picking a, b, c, … from the factors: one tensor of shape
            (…, order), or one for each mode, which broadcast together. None means that the factors
            already hold one row per sample, in shapes (…, rank) that broadcast together.

    Returns:
        The scores, of shape (…).
    """
    return score_entries(_CP_DOT, factors, indices)


class _CPDot(FusedOp):
    launchers = "cp"
    names = "indices", "factors"

    def output_shape(self, inputs: Inputs) -> tuple[int, ...]:
        count, ranks = count_and_ranks(inputs.constants, inputs.params)
        for rank in ranks:
            if rank != ranks[0]:
                raise ValueError(f"CP factors must have one rank, but the ranks are {ranks}")
        return (count,)

    def contracted(self, inputs: Inputs) -> Tensor:
        rows = gather_rows(inputs.params, indices_in(inputs.constants))
        return functools.reduce(torch.mul, rows).sum(1)

    def forward(self, kernels: ModuleType, inputs: Inputs, kept: Kept) -> Tensor:
        return kernels.forward(inputs.params, indices_in(inputs.constants))

    def backward(
        self,
        kernels: ModuleType,
        inputs: Inputs,
        grad: Tensor,
        needs: Sequence[bool],
        activated: Tensor | None,
        kept: Kept,
    ) -> Gradients:
        return kernels.backward(grad, inputs.params, indices_in(inputs.constants), needs)


_CP_DOT = _CPDot("cp_dot")
register("cp_dot(Tensor[] factors, Tensor? indices) -> Tensor", cp_dot)
