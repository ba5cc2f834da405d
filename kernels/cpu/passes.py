"""One forward or backward pass of a score over a batch, shared by the Tucker and CP ops."""

from collections.abc import Sequence
from typing import Any

import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu import memory
from fasttucker.kernels.cpu.entries import BACKWARD, PREDICT, all_in_range, describe, open_entries
from fasttucker.kernels.cpu.jit import kernel
from fasttucker.kernels.cpu.layout import Layout
from fasttucker.kernels.cpu.memory import span, spans
from fasttucker.kernels.cpu.threads import (
    await_finished,
    claim,
    finish,
    new_counters,
    run_together,
)
from fasttucker.kernels.spec import refuse_out_of_range

_LEAST_SHARE_COST = 150_000  # Waking a thread from Python takes about as many cycles.
_FAILED = 1  # A free slot among the counters.


@kernel
def score_shares(
    plan: Any,
    param_directory: Any,
    grad_directory: Any,
    described: Any,
    per_entry_address: Any,
    job: Any,
    counters: Any,
    scratch: Any,
) -> None:
    """Score each share that this thread can claim, then sum their gradients into the first's.

    The first `common` gradients are zeroed already, and all shares write to the same ones.
    """
    task, shares, chunk, common = job
    params, all_grads = spans(param_directory, plan.real), spans(grad_directory, plan.real)
    per_entry = span(per_entry_address, plan.real)
    number = claim(counters)
    while number < shares:
        grads = all_grads[number * params.size :]
        for table in range(common, params.size if task == BACKWARD else 0):
            grad = grads[table]
            for at in range(grad.size):
                grad[at] = 0
        end = (number + 1) * per_entry.size // shares
        for first in range(number * per_entry.size // shares, end, chunk):
            count = min(chunk, end - first)
            if not all_in_range(plan, described, first, count, params):
                counters[_FAILED] = 1
                break
            entries, free = open_entries(described, first), span(scratch, types.uint8)
            unused = 0, 0.0, 0.0
            plan.score(plan, task, params, grads, entries, count, per_entry[first:], unused, free)
        finish(counters)
        number = claim(counters)
    while task == BACKWARD and number < shares + params.size - common:
        await_finished(counters, shares)
        table = common + number - shares
        summed = all_grads[table]
        for share in range(1, shares):
            part = all_grads[share * params.size + table]
            for at in range(summed.size):
                summed[at] += part[at]
        number = claim(counters)


def _run(
    layout: Layout,
    task: int,
    params: Sequence[Any],
    grads: Sequence[Tensor | None],
    indices: Tensor,
    per_entry: Tensor,
    shares: int,
    common: int = 0,
) -> None:
    counters = new_counters()
    arguments = (
        layout.plan,
        memory.directory(params),
        memory.directory(grads),
        describe(indices, layout.modes),
        memory.address(per_entry),
        (task, shares, layout.chunk, common),
        counters,
    )
    run_together(lambda: score_shares(*arguments, memory.scratch(layout.scratch_bytes)), shares)
    if counters[_FAILED]:
        refuse_out_of_range(indices, [len(params[place]) for place in layout.places])


def own_rows(count: int, order: int) -> Tensor:
    """The indices with which entry i reads row i of every factor."""
    return torch.arange(count, dtype=torch.int32, device="cpu")[:, None].expand(count, order)


def forward_pass(layout: Layout, params: Sequence[Any], indices: Tensor | None) -> Tensor:
    """`params` is in the layout's order of modes, and `indices` in the caller's."""
    if indices is None:
        indices = own_rows(params[0].shape[0], len(layout.modes))
    count = indices.shape[0]
    scores = params[0].new_empty(count)
    if count:
        shares = layout.shares(count, 3 * _LEAST_SHARE_COST)
        _run(layout, PREDICT, params, (), indices, scores, shares)
    return scores


def backward_pass(
    layout: Layout,
    upstream: Tensor,
    params: Sequence[Any],
    indices: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    count = upstream.shape[0]
    wanted = [param if need else None for param, need in zip(params, needs, strict=True)]
    if not count:
        return [None if param is None else torch.zeros_like(param) for param in wanted]
    common = 0
    if indices is None:  # Each entry has its own rows, so shares cannot collide on the factors.
        common = len(layout.modes)
        indices = own_rows(count, common)
    shared = [None if param is None else torch.zeros_like(param) for param in wanted[:common]]
    private_size = sum([param.numel() for param in wanted[common:] if param is not None])
    shares = layout.shares(count, _LEAST_SHARE_COST, private_size)
    grads: list[Tensor | None] = []
    for _ in range(shares):
        grads += shared
        grads += [None if param is None else torch.empty_like(param) for param in wanted[common:]]
    _run(layout, BACKWARD, params, grads, indices, upstream.contiguous(), shares, common)
    return grads[: len(params)]
