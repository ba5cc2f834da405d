"""A case is one job and its contenders. Each contender is one pytest-benchmark test.

The peers are timed first. Ours is then timed in turns with the fastest of them and with the naive
one, because a shared machine's speed drifts from second to second. A ratio is their median.
"""

import ctypes
import gc
import operator
import re
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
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
    rivals: dict = field(default_factory=dict)


@dataclass
class Timed:
    contender: str
    entry: Entry
    threads: int
    repeats: int
    memory: int | None
    rate: float = 0
    is_short: bool = False

    def run(self):
        for _ in range(self.repeats):
            self.entry.run()

    @property
    def entries(self):
        return self.repeats * self.entry.entries

    def settle(self):
        """A short turn is first run untimed, to warm caches and let the other's threads sleep."""
        torch.set_num_threads(self.threads)
        if self.is_short:
            self.run()

    def rate_now(self):
        """A peer that takes seconds is not run again."""
        if self.entries / self.rate > 1.5:
            return self.rate
        self.settle()
        return self.entries / timeit.timeit(self.run, number=1)


def contest(cases):
    """The test function that times `cases`."""
    parameters = [
        pytest.param(case, contender, threads, id=f"{case.name} | {contender} | {threads}")
        for case in cases
        for contender in (*case.peers, OURS)
        for threads in ([CORES] if contender == OURS else case.thread_counts)
    ]

    @pytest.mark.parametrize(("case", "contender", "threads"), parameters)
    def test(benchmark, case, contender, threads):
        torch.set_num_threads(threads)
        try:
            _time(benchmark, case, contender)
        finally:
            torch.set_num_threads(CORES)
            if contender == OURS:
                case.rivals.clear()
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
    benchmark.group = case.name
    timed, rounds = Timed(contender, entry, torch.get_num_threads(), 1, None), 1
    if not entry.warm_up:
        seconds = []
        timed.memory = peak_memory(lambda: seconds.append(timeit.timeit(entry.run, number=1)))
        if seconds[0] < 0.1:  # That call paid for fresh memory.
            seconds.append(timeit.timeit(entry.run, number=1))
        timed.repeats = max(1, int(0.025 / seconds[-1]))
        turn = timed.repeats * seconds[-1]
        timed.is_short = turn < 0.05
        if contender == OURS:
            turn += sum(min(1.5, peer.entries / peer.rate) for peer in case.rivals.values())
        rounds = max(1, min(15, int(2 / turn))) if contender == OURS else 4 if turn < 0.1 else 1
    rates = {role: [] for role in case.rivals if contender == OURS}

    def time_rivals():
        for role, found in rates.items():
            found.append(case.rivals[role].rate_now())
        if rates:
            timed.settle()

    memory = peak_memory(lambda: benchmark.pedantic(timed.run, setup=time_rivals, rounds=rounds))
    timed.memory = memory if entry.warm_up else timed.memory
    own = [timed.entries / seconds for seconds in benchmark.stats.stats.data]
    if contender != OURS:
        timed.rate = max(own)
        for role in ("best", "naive") if contender == "naive" else ("best",):
            case.rivals[role] = max(case.rivals.get(role, timed), timed, key=lambda peer: peer.rate)
        return
    benchmark.extra_info.update(rate=median(own), target=case.target, memory=timed.memory)
    for role, found in rates.items():
        peer, ratio = case.rivals[role], median(map(operator.truediv, own, found))
        benchmark.extra_info[role] = {"name": peer.contender, "ratio": ratio, "memory": peer.memory}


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
