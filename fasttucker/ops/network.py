"""The score of a perceptron on embedding rows. Only the CPU has a kernel for it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fasttucker.kernels.spec import Network
from fasttucker.ops import _backend


def is_eager_on_cpu(tensors: Sequence[Tensor]) -> bool:
    """Whether the kernel can take these. Torch's own ops serve whatever traces or transforms."""
    dtype = tensors[0].dtype
    return (
        not _backend.is_traced(tensors[0])
        and dtype in (torch.float32, torch.float64)
        and all(tensor.is_cpu and tensor.dtype == dtype for tensor in tensors)
        and _backend.backend_name(tensors[0].device) == "cpu"
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def network_score(network: Network, params: Sequence[Tensor], indices: Tensor | None) -> Tensor:
    """The (n,) predictions, for checked `params`. Without indices the tables have n rows each."""
    params = [param.contiguous() for param in params]
    if _backend.needs_autograd():
        return NetworkScore.apply(network, indices, *params)
    return _backend.launchers("network", params[0].device).forward(network, params, indices)


class NetworkScore(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: Network, indices: Tensor | None, *params: Tensor) -> Tensor:
        ctx.network = network
        ctx.save_for_backward(indices, *params)
        return _backend.launchers("network", params[0].device).forward(network, params, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (indices, *params), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled() and is_eager_on_cpu([grad]):
            kernels = _backend.launchers("network", grad.device)
            return None, None, *kernels.backward(grad, ctx.network, params, indices, needs)
        with torch.enable_grad():  # A view tells the uses of a tied parameter apart.
            params = [param.view_as(param) for param in params]
            scores = _differentiable(ctx.network, params, indices)
        wanted = [param for param, need in zip(params, needs, strict=True) if need]
        grads = torch.autograd.grad(scores, wanted, grad, create_graph=torch.is_grad_enabled())
        return None, None, *_backend.in_place_of_needs(grads, needs)


def _differentiable(network: Network, params: Sequence[Tensor], indices: Tensor | None) -> Tensor:
    """The same score in torch's ops, which have second derivatives."""
    order, first = len(network.ranks), -2 * len(network.layers)
    rows = list(params[:first])
    if indices is not None:
        rows = [table[indices[:, number % order]] for number, table in enumerate(rows)]
    hidden = torch.stack(rows[:order], 2) if network.convolved else torch.cat(rows[:order], 1)
    for weight, bias in zip(params[first:-2:2], params[first + 1 : -2 : 2], strict=True):
        hidden = functional.linear(hidden, weight, bias).relu().flatten(1)
    if network.product:
        hidden = torch.cat([functools.reduce(torch.mul, rows[order:]), hidden], 1)
    scores = functional.linear(hidden, *params[-2:])[:, 0]
    return scores.relu() if network.convolved else scores.sigmoid()
