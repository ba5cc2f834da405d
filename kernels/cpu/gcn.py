"""Graph convolution: one kernel for act(R h W) and, on R's transpose, for its gradients."""

import functools
from typing import Any

import torch
from torch import Tensor

from fasttucker.kernels.cpu.graphs.convolution import SEGMENT, convolve, scratch_bytes
from fasttucker.kernels.cpu.graphs.sparse_rows import row_plan
from fasttucker.kernels.cpu.runtime import memory
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import MOST_TASKS
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.scores.layout import REALS

_WIDEST_FUSED = 64  # Beyond this the product dominates, and BLAS has nothing to lose.
_TASK_EDGES = 10_000


@functools.lru_cache(maxsize=256)
def _setup(
    rows: int, edges: int, width: int, out_width: int, has_weight: bool, dtype: torch.dtype
) -> tuple[Plan, int, int]:
    """The plan, the number of tasks, and the bytes of scratch memory."""
    plan = row_plan(convolve, width, REALS[dtype])
    tasks = max(1, min(MOST_TASKS, (edges + 8 * rows) * -(-width // 16) // _TASK_EDGES))
    return plan, tasks, scratch_bytes(plan, width, out_width, has_weight)


def _convolve(
    graph: tuple[Tensor, Tensor, Tensor],
    source: Tensor,
    weight: Tensor | None = None,
    relu: bool = False,
    gate: Tensor | None = None,
    partner: Tensor | None = None,
    wants_out: bool = True,
    transposed: bool = False,
) -> tuple[Any, Any]:
    row_starts, columns, edge_weights = graph
    count, width = source.shape
    out_width = width if weight is None else weight.shape[0 if transposed else 1]
    edges = columns.numel()
    plan, tasks, scratch = _setup(count, edges, width, out_width, weight is not None, source.dtype)
    out = source.new_empty(count, out_width) if wants_out else None
    masked = None if gate is None else torch.empty_like(source)
    products = None if partner is None else source.new_empty(out_width, width)
    sums = (tasks * out_width * (partner is not None) + edges // SEGMENT) * width
    shared = source.new_zeros(sums) if sums else None
    arrays = edge_weights, source, gate, masked, weight, out, partner, products, shared
    words = memory.words((*arrays, row_starts, columns))
    job = words.buffer_info(), (width, out_width, tasks, int(relu), int(transposed))
    run_team(plan, job, tasks, scratch)
    return out, products


def propagate(
    row_starts: Tensor,
    columns: Tensor,
    edge_weights: Tensor,
    h: Tensor,
    weight: Tensor | None,
    relu: bool,
) -> Tensor:
    if weight is not None and max(weight.shape) > _WIDEST_FUSED:
        with torch.autocast("cpu", enabled=False):
            h = h @ weight
            weight = None
    return _convolve((row_starts, columns, edge_weights), h, weight, relu)[0]


def backward(
    grad: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    edge_weights: Tensor,
    h: Tensor,
    weight: Tensor | None,
    output: Tensor | None,
    needs: tuple[bool, bool],
) -> tuple[Tensor | None, Tensor | None]:
    graph = row_starts, columns, edge_weights
    if weight is not None and max(weight.shape) <= _WIDEST_FUSED:
        partner = h if needs[1] else None
        return _convolve(graph, grad, weight, False, output, partner, needs[0], True)
    spread = _convolve(graph, grad, gate=output)[0]
    if weight is None:
        return spread, None
    with torch.autocast("cpu", enabled=False):
        return spread @ weight.T if needs[0] else None, h.T @ spread if needs[1] else None
