"""Adam for the tables that a step does not pass over: row-sparse Adam, or `catch_up`.

Either is compiled only for a fit that needs it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import linked
from fasttucker.kernels.cpu.runtime.linking import Interface
from fasttucker.kernels.cpu.runtime.memory import Span, carve, spans
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.scores.entries import ENTRIES, Entries
from fasttucker.kernels.cpu.train import adam
from fasttucker.kernels.cpu.train.catch_up import block_constants, catch_up
from fasttucker.kernels.spec import StepSettings

_ROWS_AHEAD = 32
_LEAST_WAIT = 5  # Steps between a block's uses.
_UNCACHED_SIZE = 2**19  # With an L2 term, catching up saves only trips to memory.
_Own = tuple[Span, Span, Span]  # The notes, the widths and the history.
_Batch = tuple[Entries, int, Span]  # With their count, and scratch memory.
_Place = tuple[int, int, int]  # The step, the task or mode, and the number of tasks.


def _arguments(real: Any) -> tuple[Any, ...]:
    whole = types.int64
    own = types.Tuple([Span(whole), Span(whole), Span(real)])
    batch = types.Tuple([ENTRIES, whole, Span(types.uint8)])
    return adam.tables_type(real), own, batch, types.UniTuple(whole, 3), adam.RULE


_INTERFACE = Interface(_arguments)
call_row_update = _INTERFACE.call


@linked
def _update_touched(
    plan: Plan, tables: adam.Tables, own: _Own, batch: _Batch, place: _Place, rule: adam.Rule
) -> float:
    """Move the rows that these entries have in one mode, unless it has no marks."""
    notes, widths, _ = own
    entries, count, memory = batch
    mode = place[1]
    if spans(notes, types.uint8)[mode].size:
        rows, _ = carve(memory, count + 1, types.int32)
        found = adam.touched_rows(entries, count, mode, spans(notes, types.uint8)[mode], rows)
        for table in range(mode, widths.size, plan.order):
            width = widths[table]
            for at in range(found if tables.grads[table].size else 0):
                ahead = rows[min(at + _ROWS_AHEAD, found - 1)] * width
                start = rows[at] * width
                adam.prefetch_range(plan, tables, table, ahead, ahead + width)
                adam.update_range(plan, tables, table, start, start + width, rule)
    return 0.0


@linked
def _update_waiting(
    plan: Plan, tables: adam.Tables, own: _Own, batch: _Batch, place: _Place, rule: adam.Rule
) -> float:
    """Each task takes a part of every table that has stamps, and readies it for the next batch."""
    notes, widths, history = own
    entries, count, memory = batch
    step, task, tasks = place
    history[2 * step] = rule.rate
    history[2 * step + 1] = rule.epsilon  # Alike in all tasks.
    for table in range(widths.size):
        stamps = spans(notes, types.int32)[table]
        coming = entries, count, table % plan.order
        if stamps.size:
            part = stamps, history, widths[table], task, tasks
            catch_up(plan, tables, table, part, coming, step + 1, rule, memory)
    return 0.0


@functools.cache
def _plan(sparse: bool, order: int, real: Any) -> Plan:
    work = _update_touched if sparse else _update_waiting
    return Plan(
        work=work, real=real, order=order, lanes=simd.lanes_of(real), **block_constants(real)
    )


def waits(table: Tensor, settings: StepSettings, batch_size: int, real: Any) -> bool:
    """Whether the table so dwarfs a batch that its blocks had better catch up with dense Adam."""
    size = table.numel()
    gains = size > _LEAST_WAIT * batch_size * (block_constants(real)["block"] + size // len(table))
    gains &= not settings.l2 or size > _UNCACHED_SIZE
    return gains and table.requires_grad and not settings.sparse


class RowUpdates:
    """`notes` has an array for each table that is `chosen`: marks on rows, or stamps on blocks."""

    def __init__(
        self,
        tables: Sequence[Tensor],
        chosen: Sequence[bool],
        sparse: bool,
        batch_size: int,
        scoring: Plan,
    ) -> None:
        """The first tables are the factors."""
        plan = _plan(sparse, scoring.order, scoring.real)
        self.widths = np.array([table.numel() // len(table) for table in tables], np.int64)
        self.notes = [
            np.zeros(len(table) * is_chosen, np.uint8)
            if sparse
            else np.zeros(-(-table.numel() // plan.block) * is_chosen, np.int32)
            for table, is_chosen in zip(tables, chosen, strict=True)
        ]
        self.address = _INTERFACE.address(plan) if any(chosen) else 0
        self.scratch_bytes = 4 * (batch_size + 16) * (int(self.widths.max()) // plan.block + 2)
