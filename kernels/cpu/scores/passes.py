"""One forward or backward pass of a score over a batch, shared by the Tucker and CP ops."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.runtime import memory
from fasttucker.kernels.cpu.runtime.jit import helper
from fasttucker.kernels.cpu.runtime.memory import carve, prefetch, span, spans
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, next_task, raise_flag
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.scores.entries import BACKWARD, PREDICT, call_score
from fasttucker.kernels.cpu.scores.grouping import SortKey, call_sort
from fasttucker.kernels.cpu.scores.indices import all_in_range, describe, pack_records
from fasttucker.kernels.cpu.scores.layout import Layout
from fasttucker.kernels.cpu.train.losses import apply_sigmoid
from fasttucker.kernels.spec import refuse_out_of_range

_LEAST_SHARD_COST = 60_000  # Cycles; a team whose threads have gone to sleep takes about as long.


@helper
def _clear(values: Any, begin: int, end: int) -> None:
    for at in range(begin, min(end, values.size)):
        values[at] = 0


@helper
def _sum_piece(grads: Any, stride: int, shards: int, number: int) -> None:
    """Add one piece of the other shards' gradients, which lie `stride` apart, to the first's."""
    piece = -(-grads[0].size // (16 * shards)) * 16
    begin = min(grads[0].size, number * piece)
    summed = grads[0][begin:]
    for shard in range(1, shards):
        part = grads[shard * stride][begin:]
        for at in range(min(piece, summed.size)):
            summed[at] += part[at]


@helper
def _score_chunk(plan: Any, task: int, scoring: Any, chunk: Any, part: Any, free: Any) -> float:
    """A grouped score takes one `part`, which is (number, of how many), of the sorted entries."""
    score, sort, sizes, params, grads, sigmoid = scoring
    records, count, per_entry = chunk
    items = per_entry
    sources = records
    if sort:
        records, free = carve(free, count * plan.order, types.int32)
        sources, free = carve(free, count, types.int32)
        items, free = carve(free, count, plan.real)
        carry = per_entry[per_entry.size if task == PREDICT else 0 :], items, sources
        key = SortKey(params[0].size // sizes[0], 0, 1, 0)
        call_sort(plan, sort, (chunk[0], count, key, records, carry, free))
    begin = part[0] * count // part[1]
    end = (part[0] + 1) * count // part[1]
    if begin == end:
        return 0.0
    entries = records[begin * plan.order :], plan.order
    objective = 0, 0.0, 0.0, 0, 0
    result = call_score(
        plan,
        score,
        (sizes, task, params, grads, entries, end - begin, items[begin:], objective, free),
    )
    if sigmoid:
        apply_sigmoid(items[begin:], end - begin)
    for place in range(begin, end if sort and task == PREDICT else begin):
        per_entry[sources[place]] = items[place]
    return result


@helper
def score_shards(plan: Any, job: Any, seat: Any, free: Any) -> None:
    """Score the shards, then sum their gradients into the first's.

    Each `parts` shards in turn sort the same stretch of entries, and take equal parts of it. The
    first `common` gradients have one row per entry, and all shards write to the same ones.
    """
    (score, sort, sizes_address), given, described, options = job
    task, shards, chunk, common, sigmoid, parts, tables = options
    params = spans(span((given[0][0], 2 * tables), types.int64), plan.real)
    all_grads = spans(span(given[0], types.int64), plan.real)[tables:]
    sizes = span(sizes_address, types.int64)
    per_entry = span(given[1], plan.real)
    phases = shards, shards if task == BACKWARD and shards > 1 else 0
    ticket = FIRST
    while True:
        ticket = next_task(seat, phases, 1, ticket)
        if ticket[0] < 0:
            return
        number = ticket[2]
        if ticket[1]:
            for table in range(common, tables):
                _sum_piece(all_grads[table:], tables, shards, number)
            continue
        grads = all_grads[number * tables if task == BACKWARD else 0 :]
        for table in range(common, tables if task == BACKWARD else 0):
            _clear(grads[table], 0, grads[table].size)
        stretch = number // parts
        stretches = shards // parts
        end = (stretch + 1) * per_entry.size // stretches
        for first in range(stretch * per_entry.size // stretches, end, chunk):
            count = min(chunk, end - first)
            records, rest = pack_records(plan, described, first, count, free)
            if described[3] and not all_in_range(plan, records, count, params, sizes, rest):
                raise_flag(seat)
                break
            for mode in range(common):  # Just before their use, while they stay in the cache.
                _clear(grads[mode], first * sizes[mode], (first + count) * sizes[mode])
                for at in range(first * sizes[mode], (first + count) * sizes[mode], 16):
                    prefetch(params[mode], at)
            scoring = score, sort, sizes, params, grads, sigmoid
            own = records, count, per_entry[first:]
            if _score_chunk(plan, task, scoring, own, (number % parts, parts), rest) != 0:
                raise_flag(seat)


@functools.cache
def _plan(scoring: Plan) -> Plan:
    return Plan(work=score_shards, real=scoring.real, order=scoring.order)


def _run(
    layout: Layout,
    task: int,
    params: Sequence[Any],
    grads: Sequence[Tensor | None],
    indices: Tensor | None,
    per_entry: Tensor,
    shards: int,
    common: int = 0,
    sigmoid: bool = False,
) -> bool:
    """False if the score function declined the job."""
    parts = 1
    if shards > 1 and layout.grouped and indices is not None:
        parts = layout.parts(params[0].shape[0], indices.shape[0], shards)
    words = memory.words((*params, *grads))
    options = task, shards, layout.chunk, common, int(sigmoid), parts, len(params)
    given = words.buffer_info(), (per_entry.data_ptr(), per_entry.numel())
    job = layout.handle, given, describe(indices, layout.modes), options
    sorting = layout.chunk * 4 * (2 * len(layout.modes) + 7) + 8 * memory.CACHE_LINE
    if run_team(_plan(layout.plan), job, shards, layout.scratch_bytes + sorting):
        if indices is not None:
            refuse_out_of_range(indices, [len(params[place]) for place in layout.places])
        return False
    return True


def forward_pass(
    layout: Layout, params: Sequence[Any], indices: Tensor | None, sigmoid: bool = False
) -> Tensor:
    """`params` is in the layout's order of modes, and `indices` in the caller's."""
    count = (params[0] if indices is None else indices).shape[0]
    scores = params[0].new_empty(count)
    if count:
        shards = layout.shards(count, 2 * _LEAST_SHARD_COST)
        _run(
            layout, PREDICT, params, [None] * len(params), indices, scores, shards, sigmoid=sigmoid
        )
    return scores


def backward_pass(
    layout: Layout,
    upstream: Tensor,
    params: Sequence[Any],
    indices: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """An empty list means that the layout's score function declined."""
    count = upstream.shape[0]
    wanted = [param if need else None for param, need in zip(params, needs, strict=True)]
    if not count:
        return [None if param is None else torch.zeros_like(param) for param in wanted]
    # Without indices each entry has its own rows, so shards cannot collide on the factors.
    common = len(layout.modes) if indices is None else 0
    grads = [None if param is None else torch.empty_like(param) for param in wanted]
    shards = 1
    if count * layout.entry_cost >= 2 * _LEAST_SHARD_COST:
        private = wanted[common:]
        size = sum(param.numel() for param in private if param is not None)
        shards = layout.shards(count, _LEAST_SHARD_COST, size)
        for _ in range(shards - 1):
            grads += grads[:common]
            grads += [None if param is None else torch.empty_like(param) for param in private]
    done = _run(layout, BACKWARD, params, grads, indices, upstream.contiguous(), shards, common)
    return grads[: len(params)] if done else []
