"""The score of a perceptron on embedding rows."""

import functools
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from fasttucker.kernels.spec import Score
from fasttucker.ops import _backend
from fasttucker.ops._checks import FULL_PRECISION
from fasttucker.ops._entries import count_and_ranks, gather_rows, indices_in
from fasttucker.ops._fused import FusedOp, Gradients, Inputs, Kept, is_eager


def has_kernel_for(table: Tensor) -> bool:
    """If not, a model's own modules serve, as they are what tracing and autocast expect."""
    return (
        is_eager()
        and (table.is_cpu or table.is_cuda)
        and not torch.is_autocast_enabled(table.device.type)
        and table.dtype in FULL_PRECISION
    )


def fits_kernel(score: Score) -> bool:
    """A GPU's kernel keeps the layers in registers, which limits their widths."""
    table = score.factors[0]
    if _backend.backend_name(table.device) == "cpu":
        return True
    return _backend.launchers("network", table.device).can_score(score.structure, table)


class _NetworkScore(FusedOp):
    """The option is a `spec.Network`, which was read from the shapes of these parameters."""

    launchers = "network"
    names = "indices", "tables and layers"
    is_traceable = False

    def output_shape(self, inputs: Inputs) -> tuple[int, ...]:
        return count_and_ranks(inputs.constants, inputs.params[: len(inputs.option.ranks)])[:1]

    def contracted(self, inputs: Inputs) -> Tensor:
        constants, params, network = inputs
        order = len(network.ranks)
        layers = params[-2 * len(network.layers) :]
        rows = gather_rows(params[:order], indices_in(constants))
        hidden = torch.stack(rows, 2) if network.convolved else torch.cat(rows, 1)
        for weight, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
            hidden = functional.linear(hidden, weight, bias).relu().flatten(1)
        if network.product:
            rows = gather_rows(params[order : 2 * order], indices_in(constants))
            hidden = torch.cat([functools.reduce(torch.mul, rows), hidden], 1)
        scores = functional.linear(hidden, *layers[-2:])[:, 0]
        return scores.relu() if network.convolved else scores.sigmoid()

    def forward(self, kernels: ModuleType, inputs: Inputs, kept: Kept) -> Tensor:
        return kernels.forward(inputs.option, inputs.params, indices_in(inputs.constants))

    def backward(
        self,
        kernels: ModuleType,
        inputs: Inputs,
        grad: Tensor,
        needs: Sequence[bool],
        activated: Tensor | None,
        kept: Kept,
    ) -> Gradients:
        indices = indices_in(inputs.constants)
        return kernels.backward(grad, inputs.option, inputs.params, indices, needs)


network_score = _NetworkScore("network_score")
