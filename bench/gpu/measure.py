"""Time the cases from a given number on, printing a line of JSON for each contender."""

import faulthandler
import json
import re
import sys
import time

import torch

from bench.contest import OURS
from bench.gpu.cases import all_cases

CASE_SECONDS = 150


def _seconds(run, repeats, synchronize):
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize()
    return (time.perf_counter() - start) / repeats


def measure(case, contender, synchronize):
    """Seconds per entry in the fastest of three rounds, once the result agrees with the first's."""
    entry = case.build(contender)
    if case.evidence is None:
        case.evidence = entry.evidence
    torch.testing.assert_close(entry.evidence, case.evidence, atol=2e-3, rtol=2e-3)
    entry.run()
    repeats = max(1, int(0.05 / _seconds(entry.run, 1, synchronize)))
    return min(_seconds(entry.run, repeats, synchronize) for _ in range(3)) / entry.entries


def chosen_cases(pattern):
    return [case for case in all_cases("cuda") if re.search(pattern, case.name)]


def main(pattern, first):
    for number, case in list(enumerate(chosen_cases(pattern)))[first:]:
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        for contender in (OURS, *case.peers):
            record = {"case": number, "contender": contender}
            print(json.dumps(record | {"error": "crashed or ran out of time"}), flush=True)
            try:
                record["seconds"] = measure(case, contender, torch.cuda.synchronize)
            except Exception as error:
                record["error"] = repr(error)[:500]
            print(json.dumps(record), flush=True)
            # After a device fault this raises, and the next case gets a new process.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        torch.compiler.reset()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
