"""Triton's real compiler and launcher, on a stand-in for libcuda that reports what reaches it."""

import contextlib
import ctypes
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import mangle_type

from fasttucker.kernels.gpu import launch

USER_STREAM = 0x7700000000
_REPORT = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
_FORMATS = {"i1": "?", "u1": "?", "i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}


def _leaves(value, kind, path):
    if not isinstance(kind, tuple):
        yield value, kind, path
        return
    assert len({isinstance(part, tuple) for part in kind}) < 2, "see `launch`"
    for place, pair in enumerate(zip(value, kind, strict=True)):
        yield from _leaves(*pair, (*path, place))


def _expected_parameters(kernel, arguments):
    """As bytes. What the kernel has compiled in, such as an alignment, must hold for these too."""
    pairs = zip(kernel.src.signature.items(), arguments, strict=True)
    for place, ((name, kinds), argument) in enumerate(pairs):
        for value, kind, path in _leaves(argument, kinds, (place,)):
            number = value.data_ptr() if isinstance(value, torch.Tensor) else value
            assert not kernel.src.attrs.get(path) or number % 16 == 0, (kernel.name, name)
            if kind == "constexpr":
                compiled_in = launch.as_constant(kernel.src.constants[path])
                assert repr(compiled_in) == repr(launch.as_constant(value)), (kernel.name, name)
            elif isinstance(value, torch.Tensor):
                assert kind == mangle_type(value), (kernel.name, name)
                yield struct.pack("P", value.data_ptr())
            else:
                yield struct.pack(_FORMATS[kind], value)


class StandIn:
    """Fails a launch that differs from its Python call. It takes over Triton for the process."""

    def __init__(self, architecture):
        self.kernels, self.calls, self._streams = [], [], [USER_STREAM]
        self._folder = tempfile.TemporaryDirectory()
        path, source = (
            Path(self._folder.name, "libcuda.so.1"),
            Path(__file__).with_name("libcuda.c"),
        )
        options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
        subprocess.run(["cc", source, "-o", path, *options], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = self._folder.name
        self._callback = _REPORT(self._report)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "report")
        slot.value = ctypes.cast(self._callback, ctypes.c_void_p).value

        driver = nvidia.CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: self._streams[-1]
        driver.get_device_capability = lambda device: divmod(architecture, 10)
        triton.runtime.driver.set_active(driver)
        torch.cuda.ExternalStream, torch.cuda.stream = int, self._on_stream
        torch.cuda.current_stream = lambda: SimpleNamespace(cuda_stream=self._streams[-1])
        self._loaded = launch._loaded
        launch._loaded = self._checked_runner

    @contextlib.contextmanager
    def _on_stream(self, stream):
        self._streams.append(stream)
        yield
        self._streams.pop()

    def _report(self, call, first, second):
        if call == b"launch":
            shape, pointers = (
                ctypes.cast(x, ctypes.POINTER(ctypes.c_long)) for x in (first, second)
            )
            self._received = (
                shape[:5],
                list(map(ctypes.string_at, pointers[: len(self._sizes)], self._sizes)),
            )
            first, second = shape[5], 0
        self.calls.append((call.decode(), first or 0, second or 0))

    def _checked_runner(self, kernel, device):
        run = self._loaded(kernel, device)

        def checked(grid, arguments):
            declared = re.search(r"(?s)\.entry \w+\((.*?)\)", kernel.asm["ptx"])[1]
            bits = re.findall(r"\.param \.[a-z](\d+)", declared)
            self._sizes = [int(each) // 8 for each in bits]
            self._received = None
            run(grid, arguments)
            scratch = [bytes(8)] * 2  # Triton's own two buffers, which our kernels do not use.
            shape = [*(*grid, 1, 1)[:3], 32 * kernel.metadata.num_warps, kernel.metadata.shared]
            expected = shape, [*_expected_parameters(kernel, arguments), *scratch]
            assert self._received == expected, (kernel.name, self._received, expected)
            assert self.calls[-1] == ("launch", self._streams[-1], 0)
            self.kernels.append(kernel)

        return checked
