"""One forward or backward pass of a score over a batch, shared by the Tucker and CP ops."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.runtime import memory
from fasttucker.kernels.cpu.runtime.jit import helper
from fasttucker.kernels.cpu.runtime.memory import carve, span, spans
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, next_task, raise_flag
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.scores.entries import (
    BACKWARD,
    PREDICT,
    all_in_range,
    describe,
    open_entries,
)
from fasttucker.kernels.cpu.scores.grouping import sort_entries
from fasttucker.kernels.cpu.scores.layout import Layout
from fasttucker.kernels.cpu.train.losses import apply_sigmoid
from fasttucker.kernels.spec import refuse_out_of_range

_LEAST_SHARE_COST = 60_000  # Cycles; a team whose threads have gone to sleep takes about as long.


@helper
def _clear(values: Any, begin: int, end: int) -> None:
    for at in range(begin, min(end, values.size)):
        values[at] = 0


@helper
def _score_chunk(
    plan: Any, task: int, tables: Any, entries: Any, count: int, per_entry: Any, free: Any
) -> None:
    params, grads = tables
    items, positions = per_entry, carve(free, 0, types.int32)[0]
    if plan.grouped:
        records, free = carve(free, count * plan.order, types.int32)
        positions, free = carve(free, count, types.int32)
        items, free = carve(free, count, plan.real)
        carry = per_entry[per_entry.size if task == PREDICT else 0 :], items, positions
        rows = params[0].size // plan.ranks[0]
        sort_entries(entries, count, (rows, 0, 1, 0), records, carry, free)
        entries = records, entries[1], entries[2]
    plan.score(plan, task, params, grads, entries, count, items, (0, 0.0, 0.0, 0), free)
    if plan.grouped and task == PREDICT:
        for place in range(count):
            per_entry[positions[place]] = items[place]


@helper
def score_shares(outer: Any, job: Any, seat: Any, free: Any) -> None:
    """Score the shares, then sum their gradients into the first's.

    The first `common` gradients have one row per entry, and all shares write to the same ones.
    """
    plan = outer.scoring
    directories, described, per_entry_address, (task, shares, chunk, common, sigmoid) = job
    params, all_grads = spans(directories[0], plan.real), spans(directories[1], plan.real)
    per_entry, tables = span(per_entry_address, plan.real), params.size
    phases = shares, tables - common if task == BACKWARD and shares > 1 else 0
    ticket = FIRST
    while True:
        ticket = next_task(seat, phases, 1, ticket)
        if ticket[0] < 0:
            return
        number = ticket[2]
        if ticket[1]:
            summed = all_grads[common + number]
            for share in range(1, shares):
                part = all_grads[share * tables + common + number]
                for at in range(summed.size):
                    summed[at] += part[at]
            continue
        grads = all_grads[number * tables :]
        for table in range(common, tables if task == BACKWARD else 0):
            _clear(grads[table], 0, grads[table].size)
        end = (number + 1) * per_entry.size // shares
        for first in range(number * per_entry.size // shares, end, chunk):
            count = min(chunk, end - first)
            if not all_in_range(plan, described, first, count, params):
                raise_flag(seat)
                break
            for mode in range(common):  # Just before their use, while they stay in the cache.
                _clear(grads[mode], first * plan.ranks[mode], (first + count) * plan.ranks[mode])
            entries = open_entries(described, first)
            _score_chunk(plan, task, (params, grads), entries, count, per_entry[first:], free)
            if sigmoid:
                apply_sigmoid(per_entry[first:], count)


@functools.cache
def _plan(scoring: Plan) -> Plan:
    return Plan(work=score_shares, scoring=scoring)


def _run(
    layout: Layout,
    task: int,
    params: Sequence[Any],
    grads: Sequence[Tensor | None],
    indices: Tensor,
    per_entry: Tensor,
    shares: int,
    common: int = 0,
    sigmoid: bool = False,
) -> None:
    job = (
        (memory.directory(params), memory.directory(grads)),
        describe(indices, layout.modes),
        memory.address(per_entry),
        (task, shares, layout.chunk, common, int(sigmoid)),
    )
    sorting = layout.chunk * 4 * (len(layout.modes) + 7) + 6 * memory.CACHE_LINE
    if run_team(_plan(layout.plan), job, shares, layout.scratch_bytes + sorting):
        refuse_out_of_range(indices, [len(params[place]) for place in layout.places])


def own_rows(count: int, order: int) -> Tensor:
    """The indices with which entry i reads row i of every factor."""
    return torch.arange(count, dtype=torch.int32, device="cpu")[:, None].expand(count, order)


def forward_pass(
    layout: Layout, params: Sequence[Any], indices: Tensor | None, sigmoid: bool = False
) -> Tensor:
    """`params` is in the layout's order of modes, and `indices` in the caller's."""
    if indices is None:
        indices = own_rows(params[0].shape[0], len(layout.modes))
    count = indices.shape[0]
    scores = params[0].new_empty(count)
    if count:
        shares = layout.shares(count, 2 * _LEAST_SHARE_COST)
        _run(layout, PREDICT, params, (), indices, scores, shares, sigmoid=sigmoid)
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
    grads = [None if param is None else torch.empty_like(param) for param in wanted]
    shares = 1
    if count * layout.entry_cost >= 2 * _LEAST_SHARE_COST:
        private = wanted[common:]
        size = sum(param.numel() for param in private if param is not None)
        shares = layout.shares(count, _LEAST_SHARE_COST, size)
        for _ in range(shares - 1):
            grads += grads[:common]
            grads += [None if param is None else torch.empty_like(param) for param in private]
    _run(layout, BACKWARD, params, grads, indices, upstream.contiguous(), shares, common)
    return grads[: len(params)]
