"""The kernel that runs many optimiser steps in one call.

A step has four phases: encode each mode's rows (graph models only), score the batch's shares,
differentiate the encoders, and update the parameters. Threads claim the tasks of all steps from one
counter, and a task starts once every task of the phases before it has finished.
"""

from typing import Any

from numba import types

from fasttucker.kernels.cpu import adam
from fasttucker.kernels.cpu.entries import TRAIN, open_entries
from fasttucker.kernels.cpu.jit import helper, kernel, subroutine
from fasttucker.kernels.cpu.memory import carve, span, spans
from fasttucker.kernels.cpu.threads import await_finished, claim, finish


@helper
def no_encoder(plan: Any, state: Any, tables: Any, mode: int, batch: Any, forward: bool) -> None:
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
        adam.update_rows(plan.vectors, tables, table, rows, found, width, rule)


@kernel
def train_steps(
    plan: Any,
    directories: Any,
    encoder: Any,
    described: Any,
    values_address: Any,
    sizes: Any,
    options: Any,
    numbers: Any,
    smoothness: Any,
    losses: Any,
    counters: Any,
    scratch: Any,
) -> None:
    """Train on consecutive batches, writing each share's summed loss to `losses`."""
    batch_size, first_step, chunk, encoders, shares, parts = sizes
    loss_kind, nonnegative, sparse = options
    lr, l2, loss_scale = numbers
    params, grads = spans(directories[0], plan.real), spans(directories[1], plan.real)
    tables = params, grads, spans(directories[2], plan.real), spans(directories[3], plan.real)
    scored, score_grads = spans(directories[4], plan.real), spans(directories[5], plan.real)
    marks = spans(directories[6], types.uint8)
    values, memory = span(values_address, plan.real), span(scratch, types.uint8)
    scoring_end = encoders + shares
    tasks = scoring_end + encoders + parts
    while True:
        number = claim(counters)
        step, task = number // tasks, number % tasks
        start = step * batch_size
        if start >= values.size:
            return
        count = min(batch_size, values.size - start)
        batch = open_entries(described, start), count, memory
        if task >= tasks - parts:
            part = task - (tasks - parts)
            await_finished(counters, number - part)
            settings = lr, l2, nonnegative != 0, sparse != 0, first_step + step + 1
            _update(plan, tables, marks, batch, part, parts, settings)
        elif encoders <= task < scoring_end:
            share = task - encoders
            await_finished(counters, number - share)
            own, objective = score_grads[share * scored.size :], (loss_kind, loss_scale, 1 / count)
            loss, end = 0.0, start + (share + 1) * count // shares
            for first in range(start + share * count // shares, end, chunk):
                entries, size = open_entries(described, first), min(chunk, end - first)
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
            losses[step * shares + share] = loss
            for mode in range(share, plan.order, shares):
                if smoothness[mode]:
                    grad, weight = grads[share * params.size + mode], plan.real(smoothness[mode])
                    adam.add_smoothness(params[mode], grad, plan.ranks[mode], weight)
        else:
            mode = task % scoring_end
            await_finished(counters, number - mode)
            plan.encode(plan.encoding, encoder, tables, mode, batch, task < encoders)
        finish(counters)
