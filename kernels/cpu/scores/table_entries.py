"""The dot products of `table_score`, each of a row of its table and one of the last factor."""

from typing import Any

from numba import types

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled, subroutine
from fasttucker.kernels.cpu.runtime.memory import carve
from fasttucker.kernels.cpu.scores.entries import (
    BACKWARD,
    PREDICT,
    TRAIN,
    finish_scores,
    prefetch_following,
)

RUN = 256  # Entries between the forward and the backward pass.
_TALL = simd.REGISTERS // 4
# After the ranks, `sizes` has these for each stage, that is, each mode but the last.
SIZE, STRIDE, INNER, ROWS, FIELDS = range(5)


@helper
def copy(plan: Any, target: Any, source: Any, count: int) -> None:
    at = 0
    while at < count:
        simd.store_first(
            target, at, count - at, simd.load_first(source, at, count - at, plan.lanes)
        )
        at = next_rolled(at + plan.lanes - 1)


@helper
def _both_rows(plan: Any, job: Any, entry: int, at: int) -> Any:
    (table, _, places), (factor, _, picks), width, _ = job
    firsts = simd.row_starts(places, entry, 1, 1, _TALL)
    lasts = simd.row_starts(picks, entry, 1, width, _TALL)
    first = simd.gather_rows(table, firsts, at, width - at, plan.lanes)
    return first, simd.gather_rows(factor, lasts, at, width - at, plan.lanes)


@subroutine
def _score_entries(plan: Any, job: Any, count: int) -> None:
    entry = types.int64(0)
    while entry < count:
        total = simd.fill(plan.real(0), _TALL, plan.lanes)
        at = types.int64(0)
        while True:
            first, last = _both_rows(plan, job, entry, at)
            total = total + first * last
            at = at + plan.lanes
            if plan.is_narrow or at >= job[2]:
                break
        simd.store(job[3], entry, simd.sum_each_row(total))
        entry += _TALL


@subroutine
def _differentiate_entries(plan: Any, job: Any, count: int) -> None:
    (_, table_grad, places), (_, grad, picks), width, slopes = job
    entry = types.int64(0)
    while entry < count:
        at = types.int64(0)
        slope = simd.column(slopes, entry, 1, _TALL)
        while True:
            first, last = _both_rows(plan, job, entry, at)
            firsts = simd.row_starts(places, entry, 1, 1, _TALL)
            simd.scatter_add(table_grad, firsts, at, width - at, last * slope)
            if grad.size:
                lasts = simd.row_starts(picks, entry, 1, width, _TALL)
                simd.scatter_add(grad, lasts, at, width - at, first * slope)
            at += plan.lanes
            if plan.is_narrow or at >= width:
                break
        entry += _TALL


@subroutine
def run_entries(
    plan: Any, task: int, sizes: Any, tables: Any, batch: Any, objective: Any, memory: Any
) -> float:
    """The dot products and their gradients. Copies of a run's last entry fill its last tile."""
    params, grads, table, table_grad = tables
    records, count, per_entry, first_row = batch
    last = plan.order - 1
    places, memory = carve(memory, RUN, types.int32)
    picks, memory = carve(memory, RUN, types.int32)
    scores, memory = carve(memory, RUN, plan.real)
    slopes = carve(memory, RUN, plan.real)[0]
    loss = 0.0
    sides = (table, table_grad, places), (params[last], grads[last], picks)
    fields = sizes[plan.order :]
    skipped = first_row * fields[INNER if last > 1 else STRIDE]
    for first in range(0, count, RUN):
        size = min(RUN, count - first)
        own = records[first * plan.order :]
        given = per_entry[first:]
        for entry in range(size):
            place = own[entry * plan.order + last - 1] * fields[(last - 1) * FIELDS + STRIDE]
            for mode in range(last - 1):
                place += own[entry * plan.order + mode] * fields[mode * FIELDS + INNER]
            places[entry] = place - skipped
            picks[entry] = own[entry * plan.order + last]
        prefetch_following(plan, own, given, size if task == TRAIN else 0)
        entry = size
        while entry % _TALL:
            places[entry] = places[size - 1]
            picks[entry] = picks[size - 1]
            slopes[entry] = 0
            entry = next_rolled(entry)
        if task == BACKWARD:
            copy(plan.slices, slopes, given, size)
        else:
            _score_entries(plan, (sides[0], sides[1], sizes[last], scores), size)
        finishing = objective, given, params[last + 2], grads[last + 2]
        loss += finish_scores(task, finishing, scores, slopes, size)
        if task == PREDICT:
            copy(plan.slices, given, scores, size)
        else:
            _differentiate_entries(plan, (sides[0], sides[1], sizes[last], slopes), size)
    return loss
