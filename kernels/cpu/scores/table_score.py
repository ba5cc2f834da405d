"""The Tucker score where all modes but the last have few rows between them.

The core is contracted with those whole factors, one after another. That gives a table with a row
for each combination of their indices, and a score is then the dot product of such a row with one of
the last factor. Nothing is sorted, and an entry costs as little as in CP.

Unlike `tucker_score`, it spreads a NaN in the table to the gradients of unrelated rows. The
backward pass then returns NaN, so that its caller can use the other score.
"""

import functools
import math
from typing import Any

from numba import types

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import linked, subroutine
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, carve
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.scores.entries import (
    BACKWARD,
    DERIVE,
    FOLD,
    PREDICT,
    TRAIN,
    row_lanes,
)
from fasttucker.kernels.cpu.scores.slices import (
    BLOCK,
    HEIGHT,
    fold_into_core,
    fold_into_rows,
    make_slices,
    pick_rows,
    slice_plan,
    slice_stride,
)
from fasttucker.kernels.cpu.scores.table_entries import (
    FIELDS,
    INNER,
    ROWS,
    RUN,
    SIZE,
    STRIDE,
    copy,
    run_entries,
)
from fasttucker.kernels.cpu.train.losses import sum_of


@functools.cache
def _plan(order: int, lanes: int, is_narrow: bool, real: Any) -> Plan:
    constants = {"real": real, "lanes": lanes, "is_narrow": is_narrow, "order": order}
    return Plan(work=table_score, slices=slice_plan(real), **constants)


def stage_sizes(shape: tuple[int, ...], ranks: tuple[int, ...]) -> list[int]:
    """How many elements each stage makes for a row of its mode."""
    return [math.prod(shape[:m]) * math.prod(ranks[m + 1 :]) for m in range(len(shape) - 1)]


def table_setup(
    shape: tuple[int, ...], ranks: tuple[int, ...], real: Any
) -> tuple[Plan, list[int], int]:
    """The plan, the sizes and the bytes of scratch memory."""
    lanes = row_lanes(ranks[-1], real)
    sizes = list(ranks)
    reals = 4 * RUN
    for mode, size in enumerate(stage_sizes(shape, ranks)):
        stride = slice_stride(size, real)
        sizes += size, stride, math.prod(shape[:mode]) * ranks[-1], shape[mode]
        reals += 2 * (shape[mode] + HEIGHT) * stride + 2 * ranks[mode] * (size + BLOCK)
    scratch = (reals + HEIGHT * BLOCK) * real.bitwidth // 8 + 32 * CACHE_LINE
    return _plan(len(shape), lanes, lanes < simd.lanes_of(real), real), sizes, scratch


@subroutine
def _swap_axes(plan: Any, slices: Any, core: Any, rows: int, fields: Any, back: bool) -> None:
    """Copy a stage's (rows, ranks to come, inner) to the next core, which has the ranks first."""
    inner = fields[INNER]
    place = 0
    for outer in range(0, fields[SIZE], inner):
        for row in range(rows):
            own = slices[row * fields[STRIDE] + outer :]
            other = core[place:]
            copy(plan, own if back else other, other if back else own, inner)
            place += inner


@subroutine
def _run_stage(
    plan: Any, core: Any, factor: Any, slices: Any, grads: Any, back: bool, memory: Any
) -> None:
    """Multiply the factor with the core, or fold the slices' gradients into both's."""
    values, stride, total = slices
    core_grad, factor_grad = grads
    depth = core[1]
    picks, memory = carve(memory, BLOCK, types.int32)
    rows, memory = carve(memory, (depth + HEIGHT) * BLOCK, plan.real)
    for first in range(0, total, BLOCK):
        count = min(BLOCK, total - first)
        for at in range(BLOCK):
            picks[at] = min(first + min(at, count - 1), factor.size // depth - 1)
        pick_rows(plan, rows, factor, depth, picks, count)
        block = values[first * stride :], stride, count
        if not back:
            make_slices(plan, core, rows, block)
        if back and core_grad.size:
            fold_into_core(plan, core_grad, depth, core[2], rows, block)
        if back and factor_grad.size:
            fold_into_rows(plan, core, factor_grad, picks, block, memory)


@subroutine
def _carve_stage(plan: Any, sizes: Any, params: Any, mode: int, memory: Any) -> Any:
    """A stage's fields, its core and its slices, with the memory of the next stage."""
    fields = sizes[plan.order + mode * FIELDS :]
    rows = fields[ROWS]
    core, memory = carve(memory, sizes[mode] * fields[SIZE] if mode else 0, plan.real)
    slices, memory = carve(memory, -(-rows // HEIGHT) * HEIGHT * fields[STRIDE], plan.real)
    return fields, rows, core if mode else params[plan.order], slices, memory


@subroutine
def _clear(values: Any) -> None:
    for at in range(values.size):
        values[at] = 0


@subroutine
def _rows_in_use(plan: Any, sizes: Any, factor: Any, records: Any, count: int) -> tuple[int, int]:
    """The first row of mode 0 in the table, and how many from there on may get a gradient.

    A table for only some rows is a shard's. Even adding zero to a row past the shard's entries
    could undo what that row's owner adds.
    """
    if sizes[plan.order + ROWS] * sizes[0] == factor.size:
        return 0, sizes[plan.order + ROWS]
    lowest = highest = records[0]
    for entry in range(count):
        lowest = min(lowest, records[entry * plan.order])
        highest = max(highest, records[entry * plan.order])
    return lowest, highest - lowest + 1


@linked
def table_score(
    plan: Any,
    sizes: Any,
    task: int,
    params: Any,
    grads: Any,
    entries: Any,
    count: int,
    per_entry: Any,
    objective: Any,
    memory: Any,
) -> float:
    """See `entries.SCORE`."""
    last = plan.order - 1
    derived = plan.order + 2
    if task == TRAIN and params.size > derived:
        tables = params, grads, params[derived], grads[derived]
        batch = entries[0], count, per_entry, 0
        return run_entries(plan, task, sizes, tables, batch, objective, memory)

    # Make the table, stage by stage.
    first_row, used_rows = _rows_in_use(plan, sizes, params[0], entries[0], count)
    skipped = first_row * sizes[0]
    free = memory
    nothing = per_entry[per_entry.size :]
    for mode in range(last):
        free = _carve_stage(plan, sizes, params, mode, free)[4]
    fields, rows, core, table, rest = _carve_stage(plan, sizes, params, 0, memory)
    for mode in range(last):
        if mode:
            before = fields, rows, table
            fields, rows, core, table, rest = _carve_stage(plan, sizes, params, mode, rest)
            _swap_axes(plan.slices, before[2], core, before[1], before[0], False)
        _run_stage(
            plan.slices,
            (core, sizes[mode], fields[SIZE]),
            params[mode][0 if mode else skipped :],
            (table, fields[STRIDE], rows),
            (nothing, nothing),
            False,
            free,
        )

    if task == DERIVE:
        copy(plan.slices, params[derived], table, params[derived].size)
        return 0.0

    # Find its gradient: from the entries, or from the first two shards.
    table_grad, free = carve(free, 0 if task == PREDICT else table.size, plan.real)
    _clear(table_grad)
    for shard in range(2 if task == FOLD else 0):
        part = grads[derived + shard * params.size]
        for at in range(part.size):
            table_grad[at] += part[at]
            part[at] = 0
    tables = params, grads, table, table_grad
    batch = entries[0], count, per_entry, first_row
    loss = run_entries(plan, task, sizes, tables, batch, objective, free)
    for row in range(rows if task == BACKWARD else 0):
        loss += 0 * sum_of(table[row * fields[STRIDE] :], fields[SIZE])

    # Fold that into the factors and the core, stage by stage.
    for mode in range(last - 1, -1 if task != PREDICT else last, -1):
        core_grad, rest = carve(free, core.size if mode else 0, plan.real)
        _clear(core_grad)
        factor_grad = grads[mode][0 if mode else min(skipped, grads[0].size) :]
        targets = core_grad if mode else grads[plan.order], factor_grad
        _run_stage(
            plan.slices,
            (core, sizes[mode], fields[SIZE]),
            params[mode][0 if mode else skipped :],
            (table_grad, fields[STRIDE], rows if mode else used_rows),
            targets,
            True,
            rest,
        )
        rest = memory
        for earlier in range(mode):  # That stage's slices give way to their gradients.
            fields, rows, core, table_grad, rest = _carve_stage(plan, sizes, params, earlier, rest)
        if mode:
            _swap_axes(plan.slices, table_grad, core_grad, rows, fields, True)
    return loss
