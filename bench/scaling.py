"""Project the speed-up on many cores from a run on one: `python -m bench.scaling [PATTERN]`.

Every task of every phase is timed on one thread, and all else counts as serial. A phase's tasks are
then scheduled on more threads, with a barrier after it and a charge for the cache lines that change
cores. With two or more cores it also times two real threads, as a check.
"""

import argparse
import collections
import functools
import heapq
import re
import time
import timeit
from unittest import mock

import numpy as np
import torch
from numba import types

import fasttucker as ft
from bench.graph_jobs import features
from bench.test_bayes import LAGS, observed
from bench.workloads import TAXI, generated
from fasttucker.kernels.cpu import training
from fasttucker.kernels.cpu.runtime import tasks, team
from fasttucker.kernels.cpu.runtime.jit import helper, kernel
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, address, span
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.scores import passes
from fasttucker.kernels.cpu.train import shards
from fasttucker.ops.knn import nearest_neighbors
from fasttucker.training.gibbs import Sampler

THREADS = (2, 4, 8, 16)
BARRIER = 1e-6
NETFLIX = (480_189, 17_770, 2182)
SENSORS = (214, 61, 144)
LOG_SIZE = 2**22


@kernel
def _now():
    return tasks.cycle_count()


@functools.cache
def cycles_per_second():
    _now()
    start = time.perf_counter(), _now()
    time.sleep(0.05)
    return (_now() - start[1]) / (time.perf_counter() - start[0])


@helper
def _write_lines(plan, job, seat, memory):
    """Two tasks each write half of an array. With `swaps`, they change halves in every round."""
    data, rounds, swaps = job
    words = span(data, types.int64)
    ticket = tasks.FIRST
    while True:
        ticket = tasks.next_task(seat, (2,), rounds, ticket)
        if ticket[0] < 0:
            return
        half = words[(ticket[2] + ticket[0] * swaps) % 2 * (words.size // 2) :]
        for at in range(0, words.size // 2, CACHE_LINE // 8):
            half[at] += 1


def line_seconds(lines=4096, rounds=200):
    """What one of a stream of cache lines costs when another core wrote it."""
    torch.set_num_threads(2)
    words = np.zeros(2 * lines * CACHE_LINE // 8, np.int64)
    plan = Plan(work=_write_lines)
    runs = [
        functools.partial(team.run_team, plan, (address(words), rounds, swaps), 2, 0)
        for swaps in (0, 1)
    ]
    kept, moved = np.median([[timeit.timeit(run, number=1) for run in runs] for _ in range(41)], 0)
    return float(moved - kept) / (rounds * lines)


def phases_in(log):
    """The seconds of each task, for each phase in turn."""
    records = log[tasks.LOG_FIELDS :][: log[0] * tasks.LOG_FIELDS].reshape(-1, tasks.LOG_FIELDS)
    assert len(records) == log[0], "the log is too small"
    phases = collections.defaultdict(list)
    seconds = np.diff(records[:, 0]) / cycles_per_second()
    for (_, number, phase, _), duration in zip(records.tolist(), seconds.tolist(), strict=False):
        if number >= 0:
            phases[number, phase].append(duration)
    return list(phases.values())


def makespan(phases, threads):
    """Each task goes to the thread that is free first."""
    total = 0.0
    for durations in phases:
        ends = [0.0] * threads
        for duration in durations:
            heapq.heapreplace(ends, ends[0] + duration)
        total += max(ends) + BARRIER * (threads > 1 and len(durations) > 1)
    return total


def job_seconds(job, threads):
    """A job's second half, which fills the next window, runs beside the first where it can."""
    alone = [makespan(phases, threads) for phases in job]
    if all(len(phases[-1]) > 1 for phases in job if phases):
        return sum(alone)
    return max(*alone, sum(makespan(phases, 1) for phases in job) / threads)


def traced(run, is_short):
    """One call's serial seconds, its jobs, and the cache lines that a thread takes from others."""
    space = np.zeros((2, LOG_SIZE), np.int64)
    logs = []
    traffic = []

    def log_source():
        used = [(log[0] + 1) * tasks.LOG_FIELDS for log in logs[-1]] if logs else [0, 0]
        logs.append(
            [log[size:] for log, size in zip(logs[-1] if logs else space, used, strict=True)]
        )
        return [address(log) for log in logs[-1]]

    def run_steps(trainer, window, first, count, *rest, original=training.FusedTrainer._run):
        steps = -(-count // trainer._setup.batch_size)
        entry_lines = 4 * (len(trainer.schedule.layout.modes) + 1) * count / CACHE_LINE
        each = trainer.schedule.lines_for_each
        traffic.append(lambda n: steps * each(n) + entry_lines / min(n, trainer.schedule.shards))
        return original(trainer, window, first, count, *rest)

    def run_pass(layout, task, params, grads, indices, values, count, *rest, **options):
        size = sum(grad.nbytes for grad in grads if grad is not None) / CACHE_LINE
        traffic.append(lambda n: size / min(n, count) * (count > 1))
        return run_op(layout, task, params, grads, indices, values, count, *rest, **options)

    run_op = passes._run
    space += 0  # Touches the pages now.
    with (
        mock.patch.object(team, "log_source", log_source),
        mock.patch.object(training.FusedTrainer, "_run", run_steps),
        mock.patch.object(passes, "_run", run_pass),
    ):
        if is_short:  # Touching the log has emptied the caches.
            run()
            traffic.clear()
        first = len(logs)
        seconds = timeit.timeit(run, number=1)
    jobs = [[phases_in(log) for log in pair] for pair in logs[first:]]
    serial = seconds - sum(makespan(phases, 1) for job in jobs for phases in job)
    return seconds, serial, jobs, lambda threads: sum(lines(threads) for lines in traffic)


def fit(name, rank, shape, batch, entries, epochs, sparse=False):
    data = generated(shape, entries, zipf=sparse)
    model = getattr(ft, name)(shape, rank, seed=0)
    return lambda: ft.fit(model, data, None, epochs, batch, progress=False, sparse=sparse)


def op(name, rank, shape, backward):
    model = getattr(ft, name)(shape, rank, seed=0).requires_grad_(backward)
    indices = torch.tensor(generated(shape, 10**6).indices)
    upstream = torch.ones(len(indices))
    if not backward:
        return lambda: model(indices)
    return lambda: torch.autograd.grad(model(indices), list(model.parameters()), upstream)


def neighbors(rows):
    x = features(rows, 16)
    return lambda: nearest_neighbors(x, 10)


def sweep():
    return Sampler(observed(), 30, seed=0, lags={2: LAGS}).sweep


CASES = {
    "fit KaBiN, rank 16, batch 65536": (10, lambda: fit("KaBiN", 16, TAXI, 65536, 2**21, 20)),
    "fit CP, rank 32, batch 65536": (10, lambda: fit("CP", 32, TAXI, 65536, 2**21, 20)),
    "fit KaBiN, rank 16, batch 65536, Netflix's shape, Zipf, sparse": (
        10,
        lambda: fit("KaBiN", 16, NETFLIX, 65536, 2**23, 2, True),
    ),
    "fit CP, rank 32, the same": (10, lambda: fit("CP", 32, NETFLIX, 65536, 2**23, 2, True)),
    "fit NCF, rank 16, batch 1024": (6, lambda: fit("NCF", 16, SENSORS, 1024, 2**17, 8)),
    "fit KaBiN, rank 32, batch 1024": (4, lambda: fit("KaBiN", 32, TAXI, 1024, 2**17, 20)),
    "predict KaBiN, rank 16, 1M entries": (12, lambda: op("KaBiN", 16, TAXI, False)),
    "op KaBiN, rank 16, 1M entries": (12, lambda: op("KaBiN", 16, TAXI, True)),
    "op KaBiN, rank 16, 1M entries, 20k×9k×300": (
        12,
        lambda: op("KaBiN", 16, (20_000, 9000, 300), True),
    ),
    "op CP, rank 32, 1M entries": (12, lambda: op("CP", 32, TAXI, True)),
    "neighbours, 30,000 rows": (12, lambda: neighbors(30_000)),
    "Gibbs sweep, rank 30": (12, sweep),
}


def project(run, line):
    """The serial share, the speed-up on each of `THREADS`, and that of two real threads."""
    torch.set_num_threads(1)
    first = min(timeit.repeat(run, number=1, repeat=2))
    repeats = max(2, min(20, int(0.3 / first)))
    seconds, serial, jobs, lines = min(
        (traced(run, first < 0.1) for _ in range(2)), key=lambda run: run[0]
    )
    times = [serial + sum(job_seconds(job, n) for job in jobs) + lines(n) * line for n in THREADS]
    real = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        real.append(min(timeit.repeat(run, number=1, repeat=repeats)))
    return serial / seconds, [seconds / each for each in times], real[0] / real[1]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the cases to run")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=shards.TOLERANCE,
        help="how much longer a step may take on two threads, so that many gain",
    )
    options = parser.parse_args()
    shards.TOLERANCE = options.tolerance
    line = line_seconds()
    print(f"A cache line from another core takes {line * 1e9:.1f} ns. Projected speed-ups:")
    header = ["Case", "Serial", "2, real", *map(str, THREADS), "Target for 16"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, (target, build) in CASES.items():
        if re.search(options.pattern, name):
            serial, speed_ups, real = project(build(), line)
            verdict = f"{target}x" + " (missed)" * (speed_ups[-1] < target)
            cells = name, f"{serial:.1%}", *(f"{x:.1f}x" for x in (real, *speed_ups)), verdict
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
