"""Repeat a sequence of launches as a CUDA graph."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fasttucker.kernels.gpu.launch import Launch, record

_NON_BLOCKING = ctypes.c_uint(1)  # The stream does not wait for the default stream, nor it for us.
_RELAXED = ctypes.c_int(2)  # The capture forbids no call, in this thread or another.


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p(b"unknown error")
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{name} failed with CUDA error {status}: {text.value!r}")


class CapturedGraph:
    """The launches of one job on the current device, captured through the driver.

    `torch.cuda.CUDAGraph` would disturb other threads. Torch's streams come from a pool of 32 that
    all threads share, so another thread's work could be captured instead of run. And in torch 2.11
    any capture marks the device's default generator as capturing, for every thread.
    """

    def __init__(self, job: Callable[[], None]) -> None:
        self._job = job  # It keeps alive the tensors whose addresses the graph holds.
        self._ready = ctypes.c_void_p()
        stream = ctypes.c_void_p()
        graph = ctypes.c_void_p()
        _call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.value or 0)):
                _call("cuStreamBeginCapture_v2", stream, _RELAXED)
                try:
                    job()
                finally:
                    _call("cuStreamEndCapture", stream, ctypes.byref(graph))
            no_flags = ctypes.c_ulonglong(0)
            _call("cuGraphInstantiateWithFlags", ctypes.byref(self._ready), graph, no_flags)
        finally:
            if graph:
                _driver().cuGraphDestroy(graph)
            _driver().cuStreamDestroy_v2(stream)
        # The driver waits with this until a running graph is done.
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._ready).atexit = False

    def replay(self) -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        _call("cuGraphLaunch", self._ready, stream)


class Replayer:
    """Records each distinct job once, and runs it as a CUDA graph.

    A job may allocate, but whatever is to happen in every run must be a `launch`.
    """

    def __init__(self, place: Tensor) -> None:
        self._place = place
        self._replays: dict[Hashable, Launch] = {}

    def run(self, key: Hashable, job: Callable[[], None]) -> None:
        """Jobs with equal keys must make the same launches with the same arguments."""
        with torch.cuda.device(self._place.get_device()):
            if key not in self._replays:
                # Recording compiles and loads the kernels, which must not happen in a capture.
                launches = functools.partial(_launch_all, record(job))
                self._replays[key] = (
                    CapturedGraph(launches).replay if _has_graphs(self._place) else launches
                )
            self._replays[key]()


def _launch_all(launches: list[Launch]) -> None:
    for launch in launches:
        launch()


def _has_graphs(place: Tensor) -> bool:
    """A tensor on the CPU means that Triton's interpreter runs the kernels."""
    return place.is_cuda
