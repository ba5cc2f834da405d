"""The kernel that runs many optimiser steps in one call.

A step scores the batch's shares and then updates the parameters; a graph model's encoder adds
phases around the scoring. A share's rows of the owner mode stay in one core's cache from step to
step; see `shares`.
"""

from typing import Any

from numba import types

from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.linking import Interface
from fasttucker.kernels.cpu.runtime.memory import Span, prefetch, span, spans
from fasttucker.kernels.cpu.runtime.tasks import COUNTERS, FIRST, next_task
from fasttucker.kernels.cpu.scores.entries import (
    CACHED_SIZE,
    ENTRIES,
    TRAIN,
    call_score,
    row_of,
)
from fasttucker.kernels.cpu.scores.grouping import first_at_least
from fasttucker.kernels.cpu.train import adam
from fasttucker.kernels.cpu.train.row_updates import call_row_update
from fasttucker.kernels.cpu.train.shuffle import fill_window, open_window

LIST_ROWS, FIRST_LAYER, LATER_LAYERS, SCORE, LATER_LAYERS_BACK, FIRST_LAYER_BACK, UPDATE = range(7)
_AHEAD = 1024  # Entries.


def _encoder_arguments(real: Any) -> tuple[Any, ...]:
    """(state, tables, (entries, count, memory), phase, task, step), with the `tables` of `adam`."""
    tables = adam.tables_type(real)
    batch = types.Tuple([ENTRIES, types.int64, Span(types.uint8)])
    return Span(types.int64), tables, batch, types.int64, types.int64, types.int64


ENCODER = Interface(_encoder_arguments)
_call_encoder = ENCODER.call


@helper
def _records(plan: Any, indices: Any, first: int) -> Any:
    return indices[first * plan.order :], plan.order


@helper
def _prefetch_rows(
    plan: Any, params: Any, grads: Any, ranks: Any, entries: Any, count: int
) -> None:
    """Scoring is too busy to run far ahead, so it would wait for each row of a large table."""
    for mode in range(plan.order):
        for entry in range(count if params[mode].size > CACHED_SIZE else 0):
            at = row_of(entries, entry, mode) * ranks[mode]
            last = at + ranks[mode] - 1
            while at < last + plan.lanes:
                prefetch(params[mode], min(at, last))
                prefetch(grads[mode], min(at, last))
                at += plan.lanes


@helper
def _fetch_table(plan: Any, values: Any, grad: Any) -> None:
    """Other cores have just updated it, and lines cross far faster in order than when needed."""
    for at in range(0, grad.size, plan.lanes):
        prefetch(values, at)
        grad[at] = 0


@subroutine
def _take_steps(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    fixed, encoding, window, (first_batch, total, first_step), losses, _ = job
    scoring, directories, phases, options, (lr, l2, loss_scale, sigmoid), arrays = fixed
    batch_size, pitch, chunk, owner, loss_kind, nonnegative, sparse, encoder, by_rows = options
    score, grouped, sizes = scoring[0], scoring[1], span(scoring[2], types.int64)
    params, grads = spans(directories[0], plan.real), spans(directories[1], plan.real)
    means, squares = spans(directories[2], plan.real), spans(directories[3], plan.real)
    scored, score_grads = spans(directories[4], plan.real), spans(directories[5], plan.real)
    notes = span(directories[6], types.int64)
    noted = spans(notes, types.uint8)  # A table with notes is left to `row_updates`.
    smoothness, history = span(arrays[0], plan.real), span(arrays[1], plan.real)
    cuts, widths = span(arrays[2], types.int64), span(arrays[3], types.int64)
    indices, values, weights = open_window(plan, window)
    tables, weights_at = (params, grads, means, squares, owner), weights.size
    ticket, steps = FIRST, -(-total // batch_size)
    while True:
        ticket = next_task(seat, phases, steps, ticket)
        step, phase, task, _ = ticket
        if step < 0:
            return
        start, left = (first_batch + step) * pitch, total - step * batch_size
        entries, count = _records(plan, indices, start), min(batch_size, left)
        following = _records(plan, indices, start + pitch), min(batch_size, left - count), memory
        if phase == UPDATE:
            is_mode, parts = sparse != 0 and task < plan.order, 1 if sparse else phases[UPDATE]
            rule = adam.step_rule(lr, l2, nonnegative != 0, first_step + step + 1, is_mode)
            if is_mode or (by_rows and not sparse):
                own, batch = (
                    (notes, widths, history),
                    (entries, count, memory) if sparse else following,
                )
                call_row_update(plan, by_rows, (tables, own, batch, (step, task, parts), rule))
            for table in range(0 if is_mode else params.size):
                if not noted[table].size:
                    adam.update_part(plan, tables, table, task % parts, parts, rule)
        elif phase == SCORE:
            own_grads = score_grads[task * scored.size :]
            objective, loss = (loss_kind, loss_scale, 1 / count, weights_at, sigmoid), 0.0
            if owner < 0:
                begin = start + task * count // phases[SCORE]
                end = start + (task + 1) * count // phases[SCORE]
            else:
                begin = start + first_at_least(entries, count, owner, cuts[task])
                end = start + first_at_least(entries, count, owner, cuts[task + 1])
            for at in range(begin + pitch, min(end, begin + _AHEAD) + pitch, 16):
                prefetch(values, at)  # The next batch, which another core may have written.
                for line in range(plan.order):
                    prefetch(indices, at * plan.order + 16 * line)
            for table in range(scored.size if phases[SCORE] > 1 and not (sparse or encoder) else 0):
                if table != owner and scored[table].size <= CACHED_SIZE and not noted[table].size:
                    _fetch_table(plan, scored[table], own_grads[table])
            while begin < end:
                entries, size = _records(plan, indices, begin), min(chunk, end - begin)
                if grouped:
                    _prefetch_rows(plan, scored, own_grads, sizes, entries, size)
                y = values[begin:]
                arguments = sizes, TRAIN, scored, own_grads, entries, size, y, objective, memory
                loss += call_score(plan, score, arguments)
                begin += size
            losses[task * steps + step] = loss
            for mode in range(plan.order):
                if smoothness[mode] and (mode == owner or task == 0):
                    top, bottom = (cuts[task], cuts[task + 1]) if mode == owner else (0, 2**31)
                    adam.add_smoothness(
                        params[mode], grads[mode], sizes[mode], smoothness[mode], top, bottom
                    )
        else:
            if phase == FIRST_LAYER_BACK and task >= phases[phase] - plan.order:  # Fills idle time.
                entries, count, _ = following
                step, phase, task = step + 1, LIST_ROWS, task % plan.order
            elif phase == LIST_ROWS and step:
                continue
            state, batch = span(encoding, types.int64), (entries, count, memory)
            _call_encoder(plan, encoder, (state, tables, batch, phase, task, step))


@helper
def train_steps(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    """Train on consecutive batches, writing each share's summed loss, and fill the next window.

    The first thread starts on the steps and the others on the window, and each then helps out.
    """
    counters, member, members = seat
    stepping = min(members, max(job[0][2]))
    for turn in range(int(member == 0), 3):  # A loop, so that each part is compiled once.
        if turn != 1:
            fill_window(plan.windows, job[5], (counters[COUNTERS:], member, members), memory)
        elif member < stepping:
            _take_steps(plan, job, (counters, member, stepping), memory)
