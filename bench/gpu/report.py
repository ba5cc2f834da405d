"""Run the GPU benchmarks and tests in child processes, and describe what came of them."""

import contextlib
import itertools
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import fasttucker as ft
from bench.contest import OURS
from bench.gpu.cases import BATCH

ROOT = Path(__file__).parents[2]
CAPTURED = f"{OURS} graphed"
TEST_FOLDERS = ["tests/kernels/gpu", "tests/ops", "tests/training", "tests/models"]


def run_child(arguments, deadline):
    """Python's exit status and output. At the deadline it is interrupted, then killed."""
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGINT)  # pytest then reports on the tests that have run.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        status = child.wait()
        output.seek(0)
        return status, output.read()


def run_benchmarks(count, deadline, worker):
    """Each case's {contender: record}, and the output of any process that died."""
    results, logs, first = [{} for _ in range(count)], [], 0
    while first < count and time.monotonic() < deadline:
        status, output = run_child([*worker, str(first)], deadline)
        for line in output.splitlines():
            if line.startswith('{"case"'):
                record = json.loads(line)
                results[record["case"]][record["contender"]] = record
                first = record["case"]
        first += 1
        if status:
            logs.append(output[-2000:])
    return results, logs


def run_tests(deadline):
    workers = min(8, len(os.sched_getaffinity(0)))
    options = ["-k", "cuda", "-q", "--tb=short", "-n", str(workers)]
    return run_child(["-m", "pytest", *TEST_FOLDERS, *options], deadline)


def describe_machine():
    import triton  # Without a GPU it may be absent, and the command should say what it needs.

    card = torch.cuda.get_device_properties(0)
    return (
        f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB), "
        f"CUDA {torch.version.cuda}, torch {torch.__version__}, Triton {triton.__version__}, "
        f"Python {platform.python_version()}, fasttucker {ft.__version__}"
    )


def _rows(case, records):
    """Where ours is also captured, the eager call has a row of its own, against the eager peers."""
    if CAPTURED not in case.peers:
        return [_row(case.name, OURS, case.peers, case.target, records)]
    peers = [peer for peer in case.peers if peer != CAPTURED]
    eager_peers = [peer for peer in peers if "graphed" not in peer]
    return [
        _row(f"{case.name}, captured", CAPTURED, peers, case.target, records),
        _row(f"{case.name}, eager", OURS, eager_peers, 1, records),
    ]


def _row(name, ours, peers, target, records):
    times = {name: record["seconds"] for name, record in records.items() if "seconds" in record}
    timed = [peer for peer in peers if peer in times]
    if ours not in times or not timed:
        return [name, "", "", "", "failed" if records else "not run"]
    best = min(timed, key=times.get)
    ratio = times[best] / times[ours]
    verdict = "met" if ratio >= target else "missed"
    if len(timed) < len(peers):
        verdict += ", with a contender missing"
    microseconds = f"{times[ours] * BATCH * 1e6:.3g}"
    return [name, microseconds, f"{ratio:.2f}x", best, f"{target:g}x: {verdict}"]


def describe_benchmarks(cases, results):
    header = ["Case", f"µs per {BATCH} entries", "To best", "Best peer", "Target"]
    rows = [header, ["---"] * len(header), *itertools.chain(*map(_rows, cases, results))]
    lines = [
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
        f"Every contender, per {BATCH} entries:",
        "",
    ]
    for case, records in zip(cases, results, strict=True):
        for name, record in records.items():
            outcome = record.get("error") or f"{record['seconds'] * BATCH * 1e6:.4g} µs"
            lines.append(f"- {case.name}; {name}: {outcome}")
    return "\n".join(lines)
