"""Threads for `nogil` kernels, as many as torch uses.

Numba's own pool is unsafe after a fork and under concurrent callers, and it resets torch's thread
count. Here threads claim numbered tasks from a counter. How work is cut into tasks never depends on
the thread count, so neither does the result, and a thread that arrives late holds nobody up.
"""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fasttucker.kernels.cpu.jit import helper
from fasttucker.kernels.cpu.memory import element_pointer

_CLAIMED, _FINISHED = 0, 16  # On separate cache lines.
_SPINS_BEFORE_YIELD = 2000  # About a microsecond; after that the awaited thread may need our core.
_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fasttucker")


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def run_together(work: Callable[[], object], limit: int) -> None:
    """Call `work` here and on other threads, at most `limit` in all. It must claim its tasks."""
    futures = [_pool.submit(work) for _ in range(min(limit, torch.get_num_threads()) - 1)]
    try:
        work()
    finally:
        started = [future for future in futures if not future.cancel()]
        try:
            for future in started:
                future.result()
        except BaseException:  # Even on Ctrl-C, kernels must be done with the caller's memory.
            wait(started)
            raise


def run_tasks(task: Callable[[int], object], count: int) -> None:
    """Call `task(0)` to `task(count - 1)`, spread over the threads."""
    numbers = itertools.count()

    def work() -> None:
        nonlocal count
        try:
            while (number := next(numbers)) < count:
                task(number)
        except BaseException:
            count = 0
            raise

    run_together(work, count)


def new_counters() -> np.ndarray:
    """The state that `claim`, `finish` and `await_finished` share."""
    return np.zeros(2 * _FINISHED, np.int64)


@intrinsic
def _fetch_add(_: Any, counters: Any, slot: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = element_pointer(context, builder, counters, *arguments)
        return builder.atomic_rmw("add", pointer, ir.IntType(64)(1), "acq_rel")

    return types.int64(counters, types.int64), emit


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
def claim(counters: Any) -> int:
    """The number of the next task that no thread has taken."""
    return _fetch_add(counters, _CLAIMED)


@helper
def finish(counters: Any) -> None:
    _fetch_add(counters, _FINISHED)


@helper
def await_finished(counters: Any, count: int) -> None:
    """Wait for tasks 0 to count - 1. Running threads hold them all, so this cannot deadlock."""
    spins = 0
    while _load_acquire(counters, _FINISHED) < count:
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            _yield_core()
