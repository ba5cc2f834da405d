"""A Python thread pool for `nogil` kernels, and the number of threads that kernels use.

Numba's own pool is unsafe after a fork and under concurrent callers, and it resets torch's thread
count. Waking a thread from Python is slow, so work of under a millisecond belongs in `team`.
"""

import itertools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fasttucker")


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def thread_count() -> int:
    """Torch's if it is loaded, and otherwise `OMP_NUM_THREADS` or this process's processors."""
    if ask_torch := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return int(ask_torch())
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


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

    futures = [_pool.submit(work) for _ in range(min(count, thread_count()) - 1)]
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
