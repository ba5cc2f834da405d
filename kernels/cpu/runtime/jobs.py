"""Running independent jobs, such as folds, chains and trials, side by side on Python threads."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from fasttucker.kernels.cpu.runtime import threads

Item = TypeVar("Item")
Result = TypeVar("Result")


@functools.lru_cache(maxsize=1)
def _libraries(modules: int) -> ThreadpoolController:
    """The search takes milliseconds, and only an import can change its result."""
    return ThreadpoolController()


def map_jobs(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[function(item) for item in items]`, on up to `thread_count()` threads.

    Jobs start in order, so put the longest first. Those that are running split the threads between
    them for their kernels and their own `map_jobs`. BLAS and torch's ops get one thread each.
    After an error or Ctrl-C, the other jobs stop at their next kernel, and it is raised here.
    """
    jobs = [functools.partial(contextvars.copy_context().run, function, item) for item in items]
    return _run_all(jobs)


def _run_all(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """`bench.scaling` replaces this, to time the jobs."""
    results: list[Any] = [None] * len(jobs)
    numbers = iter(range(len(jobs)))
    errors: dict[int, BaseException] = {}
    group = threads.JobGroup(len(jobs))
    libraries = _libraries(len(sys.modules))
    openmp = libraries.select(user_api="openmp")

    def work() -> None:
        with group.joined(), openmp.limit(limits=1):  # OpenMP's limit is for this thread alone.
            for number in numbers:
                try:
                    threads.stop_if_cancelled()
                    results[number] = jobs[number]()
                except BaseException as error:
                    errors[number] = error
                    group.is_cancelled = True
                    return

    # These threads end with the call, and any OpenMP teams of theirs with them.
    pool = ThreadPoolExecutor(max(1, group.workers - 1), "fasttucker-job", threads.unbind)
    blas = contextlib.nullcontext() if group.parent else libraries.limit(limits=1, user_api="blas")
    with blas, pool:
        try:
            futures = [pool.submit(work) for _ in range(group.workers - 1)]
            work()
            for future in futures:
                future.result()
        finally:
            group.is_cancelled = True
    if errors:
        raise errors[min(errors, key=lambda n: (isinstance(errors[n], threads.Cancelled), n))]
    return results
