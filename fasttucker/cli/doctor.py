"""`fasttucker doctor`: what this installation runs on, and whether its kernels are right."""

import platform
from importlib import metadata

import torch
import typer

import fasttucker
from fasttucker import selfcheck
from fasttucker.cli.summary import printable
from fasttucker.kernels.cpu.runtime import compiler, simd, team, threads

_LIBRARIES = ("torch", "numba", "llvmlite", "numpy", "triton")


def doctor() -> None:
    gpus = {f"cuda:{n}": torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())}
    installed = {name: each.version for name in _LIBRARIES for each in _distributions(name)}
    facts = {
        "fasttucker": fasttucker.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{name: installed.get(name, "not installed") for name in _LIBRARIES},
        "vectors": f"{simd.VECTOR_BYTES * 8} bits",
        "threads": f"{threads.thread_count()}, from {'OpenMP' if team.openmp() else 'Python'}",
        "cache": compiler.cache_folder() or "none is writable; set NUMBA_CACHE_DIR",
        **(gpus or {"cuda": "no device"}),
    }
    for name, fact in facts.items():
        print(f"{name:12}{printable(fact)}")
    print("\nLargest error against plain torch in float64 (a first run also compiles):", flush=True)
    passed = [
        _passes(device, *each) for device in ("cpu", *gpus) for each in selfcheck.checks(device)
    ]
    print(f"{sum(passed)} of {len(passed)} checks passed")
    if not all(passed):
        raise typer.Exit(1)


def _distributions(name: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=name))[:1]


def _passes(device: str, name: str, check: selfcheck.Check) -> bool:
    try:
        error = selfcheck.largest_error(check(device))
        passed = error <= selfcheck.TOLERANCE
        result = f"{error:.0e}  {'ok' if passed else 'MISMATCH'}"
    except Exception as failure:  # The other kernels' results help to find the cause.
        passed = False
        result = printable(f"FAILED with {type(failure).__name__}: {failure}")
    print(f"{device:8}{name:24}{result}", flush=True)
    return passed
