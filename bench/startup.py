"""Seconds to the first result, beyond importing torch and numba: `python -m bench.startup`."""

import os
import subprocess
import sys
import tempfile

CODE = """
import sys, time, numba, numpy, torch
start = time.perf_counter()
import fasttucker as ft
model, indices = ft.KaBiN((30, 30, 1464), int(sys.argv[2])), numpy.arange(90).reshape(30, 3) % 30
if sys.argv[1] == "fit":
    ft.fit(model, ft.Observations(indices, numpy.zeros(30)), epochs=1, progress=False)
else:
    model(indices).sum().backward()
print(time.perf_counter() - start)
"""
STAGES = {"empty cache": 5, "new rank": 16, "later process": 16}

if __name__ == "__main__":
    for interface in ("module", "fit"):
        with tempfile.TemporaryDirectory() as cache:
            for stage, rank in STAGES.items():
                command = [sys.executable, "-c", CODE, interface, str(rank)]
                seconds = subprocess.check_output(
                    command, env=os.environ | {"NUMBA_CACHE_DIR": cache}
                )
                print(f"{interface:8}{stage:16}{float(seconds):5.2f} s")
