"""Run the GPU benchmarks and tests, going on past failures, and write one results file."""

import argparse
import sys
import time
from pathlib import Path

import torch

from bench.contest import OURS
from bench.gpu import report
from bench.gpu.measure import chosen_cases

BENCHMARK_SHARE = 0.7


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.md"))
    parser.add_argument("--minutes", type=float, default=30, help="stop after this long")
    parser.add_argument("--only", help="time the cases whose names match this, and run no test")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU and a CUDA build of torch.")
    start = time.monotonic()
    seconds = options.minutes * 60
    cases = chosen_cases(options.only or "")
    sections = []

    def add(*paragraphs):
        sections.extend(paragraphs)
        options.output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        print(*paragraphs, sep="\n\n", end="\n\n", flush=True)

    add("# GPU results", report.describe_machine(), "## Benchmarks")
    deadline = start + seconds * (1 if options.only else BENCHMARK_SHARE)
    worker = "-m", "bench.gpu.measure", options.only or ""
    results, logs = report.run_benchmarks(len(cases), deadline, worker)
    add(report.describe_benchmarks(cases, results), *(f"```\n{log}\n```" for log in logs))
    status = 0
    if not options.only:
        status, output = report.run_tests(start + seconds)
        add("## Tests", f"pytest's exit status: {status}", f"```\n{output[-30_000:]}\n```")
    print(f"Wrote {options.output}")
    sys.exit(bool(status) or not all("seconds" in records.get(OURS, {}) for records in results))


if __name__ == "__main__":
    main()
