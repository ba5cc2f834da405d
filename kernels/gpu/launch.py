"""Launching a kernel with little Python, now or as part of a recording."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton._C.libtriton import native_specialize_impl
from triton.backends.nvidia.compiler import CUDABackend

Launch = Callable[[], None]
Runner = Callable[[tuple[int, ...], tuple[Any, ...]], None]  # Takes a grid and parameters.
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}
_runners: dict[Hashable, Runner] = {}
_recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    place: Tensor,
    arguments: tuple[Any, ...],
    constants: tuple[Hashable, ...],
    leaves: tuple[Any, ...] = (),
    **options: Hashable,
) -> None:
    """Run a kernel on the current stream of the device that holds `place`.

    The kernel's parameters are its `arguments` and then its compile-time `constants`. A tuple
    among the arguments holds either tuples only or none: in a mixed one, Triton 3.6 silently turns
    an inner 1 into None. `leaves` may give the arguments flattened, which is faster to look up.
    """
    if 0 in grid:
        return
    device = place.get_device()  # The interpreter's CPU tensors have −1, which changes nothing.
    with torch.cuda.device(device):
        run = _runner(kernel, device, leaves or arguments, arguments, constants, options)
        recording = _recording.get()
        if recording is None:
            run(grid, arguments + constants)
        else:
            recording.append(partial(run, grid, arguments + constants))


def record(job: Callable[[], None]) -> list[Launch]:
    """The launches that `job` makes, compiled and loaded but not run. They keep their tensors."""
    launches: list[Launch] = []
    token = _recording.set(launches)
    try:
        job()
    finally:
        _recording.reset(token)
    return launches


def as_constant(value: Any) -> Any:
    """Triton marks an argument as known at compile time, but not the things inside it."""
    if isinstance(value, tuple):
        return tuple(map(as_constant, value))
    if is_dataclass(type(value)):
        value = type(value)(**{name: as_constant(part) for name, part in vars(value).items()})
    return tl.constexpr(value)


def _runner(
    kernel: Any,
    device: int,
    leaves: tuple[Any, ...],
    arguments: tuple[Any, ...],
    constants: tuple[Any, ...],
    options: dict[str, Any],
) -> Runner:
    if not isinstance(kernel, triton.JITFunction):  # Under the interpreter.
        return lambda grid, parameters: kernel[grid](*parameters, **_OPTIONS, **options)
    # Triton's own look-up takes longer than the launch. This key has all that it compiles in:
    # types, alignments, and which integers are 1 or multiples of 16.
    types = native_specialize_impl(CUDABackend, leaves, False, True, True)
    key = kernel.fn, device, types, constants, *options.items()
    if runner := _runners.get(key):
        return runner
    try:
        parameters = arguments + as_constant(constants)
        compiled = kernel.warmup(*parameters, grid=(1,), **_OPTIONS, **options)
        return _runners.setdefault(key, _loaded(compiled, device))
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        if missing := _missing_build_tools():
            raise OSError(
                f"Triton builds its launcher at first use, and needs {missing}. On Debian and "
                f"Ubuntu: apt install gcc python3-dev. It failed with: {error}"
            ) from error
        raise


def _loaded(compiled: Any, device: int) -> Runner:
    """Triton's launcher, without the hooks for its profiler."""
    launcher = compiled.run  # Loads the kernel onto the device.
    handles = compiled.function, compiled.packed_metadata, None, None, None
    current_stream = triton.runtime.driver.active.get_current_stream

    def run(grid: tuple[int, ...], parameters: tuple[Any, ...]) -> None:
        x, y, *_ = *grid, 1
        launcher(x, y, 1, current_stream(device), *handles, *parameters)

    return run


def _missing_build_tools() -> str:
    missing = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        missing.append(f"a C compiler ({' or '.join(compilers)} was not found)")
    if not (header := Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")).exists():
        missing.append(f"Python's headers ({header} was not found)")
    return " and ".join(missing)
