"""Repeat a sequence of launches as a CUDA graph."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fasttucker.kernels.gpu.launch import on_device_of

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
        stream, graph, self._ready = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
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
    """Runs each distinct job directly the first time, and as a CUDA graph from then on.

    The first run compiles and loads every kernel, which must not happen during a capture. A job
    may only launch kernels on tensors that outlive this object: no allocation, no copy to the host.
    """

    def __init__(self, place: Tensor) -> None:
        self._place = place
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, CapturedGraph] = {}

    def run(self, key: Hashable, job: Callable[[], None]) -> None:
        """Jobs with equal keys must make the same launches with the same arguments."""
        if key not in self._seen:
            job()
            self._seen.add(key)
            return
        with on_device_of(self._place):
            if key not in self._graphs:
                self._graphs[key] = CapturedGraph(job)
            self._graphs[key].replay()


def replayer_for(place: Tensor) -> Replayer | None:
    """None for a tensor on the CPU, where Triton's interpreter runs the kernels."""
    return Replayer(place) if place.is_cuda else None
