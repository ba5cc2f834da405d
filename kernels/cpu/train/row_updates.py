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
from fasttucker.kernels.cpu.scores.entries import ENTRIES
from fasttucker.kernels.cpu.train import adam
from fasttucker.kernels.cpu.train.catch_up import block_constants, catch_up
from fasttucker.kernels.spec import StepSettings

_ROWS_AHEAD = 16
_LEAST_WAIT = 5  # Steps between a block's uses.
_UNCACHED_SIZE = 2**19  # With an L2 term, catching up saves only trips to memory.


def _arguments(real: Any) -> tuple[Any, ...]:
    """(tables, (notes, widths, history), (entries, count, memory), (step, task, tasks), rule)."""
    whole, number = types.int64, types.float64
    own = types.Tuple([Span(whole), Span(whole), Span(real)])
    batch = types.Tuple([ENTRIES, whole, Span(types.uint8)])
    rule = types.Tuple([number, number, number, types.boolean])
    return adam.tables_type(real), own, batch, types.UniTuple(whole, 3), rule


_INTERFACE = Interface(_arguments)
call_row_update = _INTERFACE.call


@linked
def _update_touched(plan: Any, tables: Any, own: Any, batch: Any, place: Any, rule: Any) -> float:
    """Each task takes a mode, and moves the rows of this batch."""
    (notes, widths, _), (entries, count, memory), mode = own, batch, place[1]
    rows, _ = carve(memory, count + 1, types.int32)
    found = adam.touched_rows(entries, count, mode, spans(notes, types.uint8)[mode], rows)
    for table in range(mode, widths.size, plan.order):
        width = widths[table]
        for at in range(found if tables[1][table].size else 0):
            ahead, begin = rows[min(at + _ROWS_AHEAD, found - 1)] * width, rows[at] * width
            adam.prefetch_range(plan, tables, table, ahead, ahead + width)
            adam.update_range(plan, tables, table, begin, begin + width, rule)
    return 0.0


@linked
def _update_waiting(plan: Any, tables: Any, own: Any, batch: Any, place: Any, rule: Any) -> float:
    """Each task takes a part of every table that has stamps, and readies it for the next batch."""
    (notes, widths, history), (entries, count, memory), (step, task, tasks) = own, batch, place
    history[2 * step], history[2 * step + 1] = rule[0], rule[1]  # Alike in all tasks.
    for table in range(widths.size):
        stamps, coming = spans(notes, types.int32)[table], (entries, count, table % plan.order)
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


class RowUpdates:
    """`notes` has an array for each of `tables` that it updates: marks on rows, or stamps."""

    def __init__(
        self,
        tables: Sequence[Tensor],
        coupled: Sequence[bool],
        settings: StepSettings,
        scoring: Plan,
    ) -> None:
        """The first tables are the factors. Those `coupled` have a gradient in unread rows too."""
        plan = _plan(settings.sparse, scoring.order, scoring.real)
        self.widths = np.array([table.numel() // len(table) for table in tables], np.int64)
        self.notes: list[np.ndarray | None] = [None] * len(tables)
        self.waiting_size = 0
        for number, (table, width) in enumerate(zip(tables, self.widths, strict=True)):
            size = table.numel()
            gains = size > _LEAST_WAIT * settings.batch_size * (plan.block + width)
            gains &= not settings.l2 or size > _UNCACHED_SIZE
            if settings.sparse:
                self.notes[number] = np.zeros(len(table), np.uint8)
            elif gains and table.requires_grad and not coupled[number]:
                self.notes[number] = np.zeros(-(-size // plan.block), np.int32)
                self.waiting_size += size
        self.address = _INTERFACE.address(plan) if settings.sparse or self.waiting_size else 0
        self.scratch_bytes = (
            4 * (settings.batch_size + 16) * (int(self.widths.max()) // plan.block + 2)
        )
