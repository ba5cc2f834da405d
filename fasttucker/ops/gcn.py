"""Sparse graph convolution."""

from typing import Any

import torch
from torch import Tensor

from fasttucker.ops import _backend, _checks
from fasttucker.ops.graph import Graph


def gcn_propagate(
    graph: Graph, h: Tensor, weight: Tensor | None = None, relu: bool = False
) -> Tensor:
    """R̂ h weight, then a ReLU if asked (Kipf and Welling, 2017).

    Args:
        graph: from `knn_graph` or `Graph.from_edges`, with n nodes.
        h: (n, features).
        weight: (features, outputs), or None to leave the product out.

    Returns:
        (n, outputs), or (n, features) without a weight.
    """
    if not isinstance(graph, Graph):
        raise TypeError("graph must come from knn_graph or Graph.from_edges")
    if not isinstance(h, Tensor) or not (weight is None or isinstance(weight, Tensor)):
        raise TypeError("h and weight must be tensors")
    if h.ndim != 2 or h.shape[0] != graph.size or h.shape[1] < 1:
        raise ValueError(f"h must have shape ({graph.size}, features), not {tuple(h.shape)}")
    if weight is not None and (
        weight.ndim != 2 or weight.shape[0] != h.shape[1] or weight.shape[1] < 1
    ):
        raise ValueError(f"weight must be ({h.shape[1]}, outputs), not {tuple(weight.shape)}")
    if graph.device != h.device:
        raise ValueError(f"the graph is on {graph.device} but h on {h.device}")
    tensors, dtype = _checks.kernel_inputs([h] if weight is None else [h, weight], "h and weight")
    matrix, transpose = graph.in_precision(dtype)
    weight = None if weight is None else tensors[1]
    if _backend.is_traced(h) or _backend.needs_autograd():
        output = GCNPropagate.apply(matrix, transpose, tensors[0], weight, relu)
    else:
        output = _forward(matrix, transpose, tensors[0], weight, relu)
    return output if output.dtype == dtype else output.to(dtype)


class GCNPropagate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Any, transpose: Any, h: Tensor, weight: Tensor | None, relu: bool
    ) -> Tensor:
        launch = torch.ops.fasttucker.gcn_propagate if _backend.is_traced(h) else _forward
        inputs = list(matrix), list(transpose), h, weight, relu
        output = launch(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, grad, list(ctx.needs_input_grad[2:4])), None


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, transpose, h, weight, relu = inputs
    ctx.save_for_backward(*transpose, h, weight, output if relu else None)


def _gradients(ctx: Any, grad: Tensor, needs: list[bool]) -> list[Tensor | None]:
    _backend.refuse_second_derivative("gcn_propagate")
    *transpose, h, weight, output = ctx.saved_tensors
    if not _backend.is_traced(grad):
        return _backward(grad, transpose, h, weight, output, needs)
    grads = torch.ops.fasttucker.gcn_propagate_backward(grad, transpose, h, weight, output, needs)
    return _backend.in_place_of_needs(grads, needs)


def _forward(matrix: Any, _: Any, h: Tensor, weight: Tensor | None, relu: bool) -> Tensor:
    weight = None if weight is None else weight.contiguous()
    return _backend.launchers("gcn", h.device).propagate(*matrix, h.contiguous(), weight, relu)


def _backward(
    grad: Tensor, transpose: Any, h: Tensor, weight: Tensor | None, output: Any, needs: list[bool]
) -> list[Tensor | None]:
    weight = None if weight is None else weight.contiguous()
    kernels = _backend.launchers("gcn", h.device)
    arguments = grad.contiguous(), *transpose, h.contiguous(), weight, output, tuple(needs)
    return list(kernels.backward(*arguments))


def _fake_forward(_: Any, __: Any, h: Tensor, weight: Tensor | None, relu: bool) -> Tensor:
    return h.new_empty(h.shape[0], (h if weight is None else weight).shape[1])


def _fake_backward(_: Any, __: Any, h: Any, weight: Any, output: Any, needs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip((h, weight), needs, strict=True) if need]


def _op_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    needs = [bool(need) for need in ctx.needs_input_grad[2:4]]
    return [None] * 3, [None] * 3, *_gradients(ctx, grad, needs), None


_backend.register_op(
    "gcn_propagate(Tensor[] matrix, Tensor[] transpose, Tensor h, Tensor? weight, bool relu) "
    "-> Tensor",
    _forward,
    _fake_forward,
    autograd=(_save, _op_gradients),
)
_backend.register_op(
    "gcn_propagate_backward(Tensor grad, Tensor[] transpose, Tensor h, Tensor? weight, "
    "Tensor? output, bool[] needs) -> Tensor[]",
    lambda *arguments: _backend.wanted(_backward(*arguments)),
    _fake_backward,
)
