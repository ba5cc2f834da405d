"""The kernel that runs many optimiser steps in one call.

A step scores the batch's shares and then updates the parameters; a graph model's encoder adds
phases around the scoring. A share is the entries in one range of rows of the owner mode, so the
shares can write to one gradient for that table, and its rows stay in one core's cache from step to
step.
"""

from typing import Any

from numba import types

from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import carve, prefetch, span, spans
from fasttucker.kernels.cpu.runtime.tasks import COUNTERS, FIRST, next_task
from fasttucker.kernels.cpu.scores.entries import TRAIN, open_entries, row_of
from fasttucker.kernels.cpu.scores.grouping import first_at_least
from fasttucker.kernels.cpu.train import adam
from fasttucker.kernels.cpu.train.shuffle import fill_window

LIST_ROWS, FIRST_LAYER, LATER_LAYERS, SCORE, LATER_LAYERS_BACK, FIRST_LAYER_BACK, UPDATE = range(7)
_CACHED_SIZE = 2**16  # Elements of a table that, with its gradient and moments, fit an L2 cache.


@helper
def no_encoder(plan: Any, state: Any, tables: Any, batch: Any, phase: int, task: int) -> None:
    pass


@subroutine
def _update(
    plan: Any, tables: Any, marks: Any, batch: Any, part: int, parts: int, settings: Any
) -> None:
    lr, l2, nonnegative, sparse, step = settings
    entries, count, memory = batch
    rule = adam.step_rule(lr, l2, nonnegative, step, sparse and part < plan.order)
    # The tables after the factors are row biases when there is one for each mode.
    row_tables = plan.order * (2 if plan.row_biases and tables[0].size > plan.order else 1)
    if not sparse or part == plan.order:
        first, part, parts = (row_tables, 0, 1) if sparse else (0, part, parts)
        for table in range(first, tables[0].size):
            adam.update_part(plan.vectors, tables, table, part, parts, rule)
        return
    rows, _ = carve(memory, count + 1, types.int32)
    found = adam.touched_rows(entries, count, part, marks[part], rows)
    for table in range(part, row_tables, plan.order):
        width = plan.ranks[part] if table == part else 1
        adam.update_rows(plan.row_vectors, tables, table, rows, found, width, rule)


@helper
def _prefetch_rows(plan: Any, params: Any, grads: Any, entries: Any, count: int) -> None:
    """Scoring is too busy to run far ahead, so it would wait for each row of a large table."""
    for mode in range(plan.order):
        rank = plan.ranks[mode]
        for entry in range(count if params[mode].size > _CACHED_SIZE else 0):
            row = row_of(entries, entry, mode) * rank
            for at in range(0, rank + plan.vectors.lanes - 1, plan.vectors.lanes):
                prefetch(params[mode], row + min(at, rank - 1))
                prefetch(grads[mode], row + min(at, rank - 1))


@helper
def _take_steps(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    fixed, encoder, window, first_step, losses, _ = job
    directories, phases, options, (lr, l2, loss_scale), smoothness, cuts = fixed
    batch_size, chunk, owner, loss_kind, nonnegative, sparse = options
    params, grads = spans(directories[0], plan.real), spans(directories[1], plan.real)
    means, squares = spans(directories[2], plan.real), spans(directories[3], plan.real)
    tables, shares = (params, grads, means, squares, owner), phases[SCORE]
    scored, score_grads = spans(directories[4], plan.real), spans(directories[5], plan.real)
    described, values = (window[0], plan.order, plan.columns), span(window[1], plan.real)
    total = window[0][1] // plan.order
    ticket, steps, weights_at = FIRST, -(-total // batch_size), values.size - total
    while True:
        ticket = next_task(seat, phases, steps, ticket)
        if ticket[0] < 0:
            return
        step, phase, task, _ = ticket
        start = step * batch_size
        entries, count = open_entries(described, start), min(batch_size, total - start)
        if phase == UPDATE:
            settings = lr, l2, nonnegative != 0, sparse != 0, first_step + step + 1
            marks = spans(directories[6], types.uint8)
            _update(plan, tables, marks, (entries, count, memory), task, phases[UPDATE], settings)
        elif phase == SCORE:
            own = score_grads[task * scored.size :]
            objective = loss_kind, loss_scale, 1 / count, weights_at
            begin, end, loss = start, start + count, 0.0
            if shares > 1:
                begin = start + first_at_least(entries, count, owner, cuts[task])
                end = start + first_at_least(entries, count, owner, cuts[task + 1])
            for first in range(begin, end, chunk):
                entries, size = open_entries(described, first), min(chunk, end - first)
                if plan.scoring.grouped:
                    _prefetch_rows(plan, scored, own, entries, size)
                loss += plan.score(
                    plan.scoring,
                    TRAIN,
                    scored,
                    own,
                    entries,
                    size,
                    values[first:],
                    objective,
                    memory,
                )
            losses[task * steps + step] = loss
            for mode in range(plan.order):
                if smoothness[mode] and (mode == owner or task == 0):
                    top, bottom = (cuts[task], cuts[task + 1]) if mode == owner else (0, 2**31)
                    weight, rank = plan.real(smoothness[mode]), plan.ranks[mode]
                    adam.add_smoothness(params[mode], grads[mode], rank, weight, top, bottom)
        else:
            batch = entries, count, memory
            plan.encode(plan.encoding, encoder, tables, batch, phase, task)


@helper
def train_steps(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    """Train on consecutive batches, writing each share's summed loss, and fill the next window.

    The first thread starts on the steps and the others on the window, and each then helps out.
    """
    counters, member, members = seat
    stepping = min(members, max(job[0][1]))
    for turn in range(int(member == 0), 3):  # A loop, so that each part is compiled once.
        if turn != 1:
            fill_window(plan.windows, job[5], (counters[COUNTERS:], member, members), memory)
        elif member < stepping:
            _take_steps(plan, job, (counters, member, stepping), memory)
