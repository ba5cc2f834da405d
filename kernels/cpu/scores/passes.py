"""One forward or backward pass of a score over a batch, shared by the Tucker and CP ops."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.runtime import memory
from fasttucker.kernels.cpu.runtime.jit import helper
from fasttucker.kernels.cpu.runtime.memory import Address, Span, carve, prefetch, span, spans
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, Seat, next_task, raise_flag
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.scores.entries import BACKWARD, PREDICT, call_score
from fasttucker.kernels.cpu.scores.grouping import SortKey, call_sort
from fasttucker.kernels.cpu.scores.indices import all_in_range, describe, pack_records
from fasttucker.kernels.cpu.scores.layout import Layout
from fasttucker.kernels.cpu.train.losses import apply_sigmoid
from fasttucker.kernels.spec import refuse_out_of_range

_LEAST_SHARD_COST = 60_000  # Cycles; a team whose threads have gone to sleep takes about as long.
_LINE = 16  # Elements.


class Cut(NamedTuple):
    """What follows from a call's sizes.

    Each `parts` shards in turn sort the same stretch of entries, and take equal parts of it. The
    first `common` gradients have one row per entry, and all shards write to the same ones. Each
    shard has a copy of the others, of `copy_size` elements in all.
    """

    score: int
    sort: int
    sizes: Address
    task: int
    shards: int
    parts: int
    chunk: int
    common: int
    sigmoid: int
    copy_size: int


class Job(NamedTuple):
    """`tables` is a directory of the parameters and then their gradients. The last two may be 0."""

    cut: Cut
    tables: Address
    indices: tuple[Any, ...]
    per_entry: Address
    squashed: int
    copies: int


@helper
def _clear(values: Any, begin: int, end: int) -> None:
    for at in range(begin, min(end, values.size)):
        values[at] = 0


@helper
def _open_grads(plan: Plan, job: Job, shard: int, results: Span, grads: Span) -> None:
    """The first shard adds to the results, and each other to its own stretch of `copies`."""
    start = (shard - 1) * job.cut.copy_size
    for table in range(results.size):
        grad = results[table]
        if table >= job.cut.common:
            if shard:
                grad = span((job.copies + start * plan.itemsize, grad.size), plan.real)
            start += grad.size + _LINE - 1 & -_LINE
            _clear(grad, 0, grad.size)
        grads[table] = grad


@helper
def _sum_piece(plan: Plan, job: Job, number: int, results: Span) -> None:
    """Add one piece of the other shards' gradients to the first's."""
    cut = job.cut
    copies = span((job.copies, (cut.shards - 1) * cut.copy_size), plan.real)
    for table in range(cut.common, results.size):
        size = results[table].size
        piece = -(-size // (_LINE * cut.shards)) * _LINE
        begin = min(size, number * piece)
        summed = results[table][begin:]
        for shard in range(cut.shards - 1):
            part = copies[shard * cut.copy_size + begin :]
            for at in range(min(piece, size - begin)):
                summed[at] += part[at]
        copies = copies[size + _LINE - 1 & -_LINE :]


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
def score_shards(plan: Plan, job: Job, seat: Seat, free: Span) -> None:
    """Score the shards, then sum their gradients into the first's."""
    cut = job.cut
    tables = job.tables[1] // 4
    params = spans(span((job.tables[0], 2 * tables), types.int64), plan.real)
    results = spans(span(job.tables, types.int64), plan.real)[tables:]
    words, free = carve(free, 2 * tables, types.int64)
    grads = spans(words, plan.real)
    sizes = span(cut.sizes, types.int64)
    per_entry = span(job.per_entry, plan.real)
    squashed = span((job.squashed, per_entry.size if job.squashed else 0), plan.real)
    phases = cut.shards, cut.shards if cut.task == BACKWARD and cut.shards > 1 else 0
    ticket = FIRST
    while True:
        ticket = next_task(seat, phases, 1, ticket)
        if ticket[0] < 0:
            return
        number = ticket[2]
        if ticket[1]:
            _sum_piece(plan, job, number, results)
            continue
        _open_grads(plan, job, number, results, grads)
        stretch = number // cut.parts
        stretches = cut.shards // cut.parts
        end = (stretch + 1) * per_entry.size // stretches
        for first in range(stretch * per_entry.size // stretches, end, cut.chunk):
            count = min(cut.chunk, end - first)
            records, rest = pack_records(plan, job.indices, first, count, free)
            if job.indices[3] and not all_in_range(plan, records, count, params, sizes, rest):
                raise_flag(seat)
                break
            for mode in range(cut.common):  # Just before their use, while they stay in the cache.
                _clear(results[mode], first * sizes[mode], (first + count) * sizes[mode])
                for at in range(first * sizes[mode], (first + count) * sizes[mode], 16):
                    prefetch(params[mode], at)
            items = per_entry[first:]
            if squashed.size:
                items, rest = carve(rest, count, plan.real)
                for at in range(count):
                    chance = squashed[first + at]
                    items[at] = per_entry[first + at] * (plan.real(1) - chance) * chance
            scoring = cut.score, cut.sort, sizes, params, grads, cut.sigmoid
            part = number % cut.parts, cut.parts
            if _score_chunk(plan, cut.task, scoring, (records, count, items), part, rest) != 0:
                raise_flag(seat)


@functools.cache
def _plan(real: Any, order: int) -> Plan:
    return Plan(work=score_shards, real=real, itemsize=real.bitwidth // 8, order=order)


@functools.lru_cache(maxsize=256)
def _launch(
    layout: Layout, task: int, count: int, rows: int, sigmoid: bool, sizes: tuple[int, ...]
) -> tuple[Plan, Cut, int]:
    """The plan, the cut and the bytes of scratch. `rows` are mode 0's, or 0 without indices."""
    common = 0 if rows else len(layout.modes)
    copy_size = sum(size + -size % _LINE for size in sizes[common:])
    shards = layout.shards(count, _LEAST_SHARD_COST * (2 if task == PREDICT else 1), copy_size)
    parts = layout.parts(rows, count, shards) if layout.grouped and rows else 1
    cut = Cut(*layout.handle, task, shards, parts, layout.chunk, common, int(sigmoid), copy_size)
    packing = layout.chunk * 4 * (2 * len(layout.modes) + 9) + 32 * memory.CACHE_LINE
    return _plan(layout.plan.real, layout.plan.order), cut, layout.scratch_bytes + packing


def _run(
    layout: Layout,
    task: int,
    params: Sequence[Any],
    grads: Sequence[Tensor | None],
    indices: Tensor | None,
    per_entry: Tensor,
    sigmoid: bool = False,
    squashed: Tensor | None = None,
) -> bool:
    """False if the score function declined the job."""
    words = memory.words((*params, *grads))
    count = per_entry.numel()
    rows = 0 if indices is None else params[0].shape[0] or 1
    sizes = tuple(words[2 * len(params) + 1 :: 2])
    plan, cut, scratch = _launch(layout, task, count, rows, sigmoid, sizes)
    copies = 0
    if cut.shards > 1 and cut.copy_size:
        room = np.empty((cut.shards - 1) * cut.copy_size * plan.itemsize + memory.CACHE_LINE, "B")
        copies = room.ctypes.data + -room.ctypes.data % memory.CACHE_LINE
    job = Job(
        cut,
        words.buffer_info(),
        describe(indices, layout.modes),
        (per_entry.data_ptr(), count),
        0 if squashed is None else squashed.data_ptr(),
        copies,
    )
    if not run_team(plan, job, cut.shards, scratch):
        return True
    if indices is not None:
        refuse_out_of_range(indices, [len(params[place]) for place in layout.places])
    return False


def forward_pass(
    layout: Layout, params: Sequence[Any], indices: Tensor | None, sigmoid: bool = False
) -> Tensor:
    """`params` is in the layout's order of modes, and `indices` in the caller's."""
    count = (params[0] if indices is None else indices).shape[0]
    scores = params[0].new_empty(count)
    if count:
        _run(layout, PREDICT, params, [None] * len(params), indices, scores, sigmoid)
    return scores


def backward_pass(
    layout: Layout,
    upstream: Tensor,
    params: Sequence[Any],
    indices: Tensor | None,
    needs: Sequence[bool],
    squashed: Tensor | None = None,
) -> list[Tensor | None]:
    """`squashed` is the output, if it ended in a sigmoid. No results mean the score declined."""
    make = torch.empty_like if upstream.numel() else torch.zeros_like
    grads = [make(param) if need else None for param, need in zip(params, needs, strict=True)]
    if upstream.numel() and not _run(
        layout, BACKWARD, params, grads, indices, upstream.contiguous(), squashed=squashed
    ):
        return []
    return grads
