"""A Python thread pool for `nogil` kernels, using as many threads as torch does.

Numba's own pool is unsafe after a fork and under concurrent callers, and it resets torch's thread
count. Waking a thread from Python is slow, so work of under a millisecond belongs in `team`.
"""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fasttucker")


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def run_tasks(task: Callable[[int], object], count: int) -> None:
    """Call `task(0)` to `task(count - 1)`, here and on whichever threads wake in time."""
    numbers = itertools.count()

    def work() -> None:
        nonlocal count
        try:
            while (number := next(numbers)) < count:
                task(number)
        except BaseException:
            count = 0
            raise

    futures = [_pool.submit(work) for _ in range(min(count, torch.get_num_threads()) - 1)]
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
