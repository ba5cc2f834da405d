"""A case is one job and its contenders. Each contender is one pytest-benchmark test."""

import ctypes
import gc
import re
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
import torch

OURS = "ours"
CORES = torch.get_num_threads()
THREAD_COUNTS = sorted({1, CORES})


@dataclass
class Entry:
    """`run` does `entries` entries' worth of the job. `evidence` must agree among contenders.

    A job that takes many seconds has a short `warm_up`, and is then run only once.
    """

    run: Callable[[], Any]
    entries: int
    evidence: Any = None
    warm_up: Callable[[], Any] | None = None


@dataclass
class Case:
    """`build(contender)` sets up `OURS` or one of `peers`. Peers run at each thread count."""

    name: str
    build: Callable[[str], Entry]
    peers: tuple[str, ...]
    target: float | None = None
    thread_counts: list[int] = field(default_factory=lambda: THREAD_COUNTS)
    evidence: Any = None


def contest(cases):
    """The test function that times `cases`."""
    parameters = [
        pytest.param(case, contender, threads, id=f"{case.name} | {contender} | {threads}")
        for case in cases
        for contender in (OURS, *case.peers)
        for threads in ([CORES] if contender == OURS else case.thread_counts)
    ]

    @pytest.mark.parametrize(("case", "contender", "threads"), parameters)
    def test(benchmark, case, contender, threads):
        torch.set_num_threads(threads)
        try:
            _time(benchmark, case, contender)
        finally:
            torch.set_num_threads(CORES)
            if "compiled" in contender:
                torch.compiler.reset()

    return test


def _time(benchmark, case, contender):
    entry = case.build(contender)
    if case.evidence is None:
        case.evidence = entry.evidence
    torch.testing.assert_close(entry.evidence, case.evidence, atol=2e-3, rtol=2e-3)
    (entry.warm_up or entry.run)()
    if benchmark.disabled:
        return
    benchmark.group, info = case.name, benchmark.extra_info
    info.update(contender=contender, entries=entry.entries, target=case.target)
    if entry.warm_up:
        info["memory"] = peak_memory(lambda: benchmark.pedantic(entry.run))
        return
    seconds = []
    info["memory"] = peak_memory(lambda: seconds.append(timeit.timeit(entry.run, number=1)))
    if seconds[0] < 0.1:  # That call paid for fresh memory.
        seconds.append(timeit.timeit(entry.run, number=1))
    rounds = 7 if seconds[-1] < 0.1 else 3 if seconds[-1] < 0.4 else 1
    benchmark.pedantic(entry.run, rounds=rounds, iterations=max(1, int(0.02 / seconds[-1])))


def _status(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(run):
    """How far one call raises the resident size, in bytes. Measured on Linux only."""
    if sys.platform != "linux":
        run()
        return None
    gc.collect(1)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    run()
    return _status("VmHWM") - before
