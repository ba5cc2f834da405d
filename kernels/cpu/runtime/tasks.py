"""How a team's threads share out a job's tasks.

A job is a repeating round of phases, each of some tasks. A task starts once all tasks of the phases
before it have finished. Each thread has its own tasks, the same every round so that its cache stays
warm, and takes those of a thread that is late or absent. How a job is cut into tasks never depends
on the thread count, so neither does its result.

A seat is (the team's counters, this thread's number, the number of threads).
"""

import os
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fasttucker.kernels.cpu.runtime.compiler import cgutils
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import element_pointer

MOST_TASKS = 32  # In one phase.
_LINE = 8  # Counters that threads write stand a cache line apart.
FLAG, _FINISHED, _CLAIMS = 0, _LINE, 2 * _LINE
COUNTERS = _CLAIMS + MOST_TASKS * _LINE
_SPINS_BEFORE_STEALING = 100
_SPINS_BEFORE_YIELDING = 2000  # Some microseconds; by then the awaited thread may need our core.


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, counters: Any, slot: Any, value: Any) -> Any:
        """Returns the counter's old value."""

        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            pointer = element_pointer(context, builder, counters, *arguments[:2])
            return builder.atomic_rmw(operation, pointer, arguments[2], "acq_rel")

        return types.int64(counters, types.int64, types.int64), emit

    return update


_atomic_add, _atomic_max = _atomic("add"), _atomic("max")


@intrinsic
def _load_acquire(_: Any, counters: Any, slot: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = element_pointer(context, builder, counters, *arguments)
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def _yield_core(_: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        name = "SwitchToThread" if os.name == "nt" else "sched_yield"
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return types.void(), emit


@helper
def _claim(counters: Any, task: int, stamp: int) -> bool:
    slot = _CLAIMS + task * _LINE
    return _load_acquire(counters, slot) < stamp and _atomic_max(counters, slot, stamp) < stamp


@subroutine
def next_task(seat: Any, phases: Any, rounds: int, previous: Any) -> Any:
    """Report the `previous` task done, and wait for another: (round, phase, task, stealing).

    `phases` holds each phase's task count. Start from `FIRST`; round −1 means the job is done.
    """
    counters, member, members = seat
    if previous[0] >= 0:
        _atomic_add(counters, _FINISHED, 1)
    stealing, spins, per_round = previous[3], 0, sum(phases)
    while True:
        finished = _load_acquire(counters, _FINISHED)
        number, done = divmod(finished, per_round)
        if number >= rounds:
            return FIRST
        phase = 0
        while done >= phases[phase]:
            done -= phases[phase]
            phase += 1
        stamp = finished - done + 1
        for task in range(member, phases[phase], members):
            if _claim(counters, task, stamp):
                return number, phase, task, stealing
        if stealing or spins == _SPINS_BEFORE_STEALING or spins > _SPINS_BEFORE_YIELDING:
            for task in range(phases[phase] - 1, -1, -1):
                if _claim(counters, task, stamp):
                    return number, phase, task, 1
            stealing = 0
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _yield_core()


FIRST = (-1, 0, 0, 0)


@helper
def raise_flag(seat: Any) -> None:
    _atomic_add(seat[0], FLAG, 1)
