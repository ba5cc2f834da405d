"""Repeat a sequence of launches as a CUDA graph."""

import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fasttucker.kernels.gpu.launch import on_device_of

# Torch allows a process one capture at a time.
_CAPTURING = threading.Lock()


class Replayer:
    """Runs each distinct job directly the first time, and as a CUDA graph from then on.

    The first run compiles and loads every kernel, which must not happen during a capture. A job
    may only launch kernels on tensors that outlive this object: no allocation, no copy to the host.
    """

    def __init__(self, place: Tensor) -> None:
        self._place = place
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, job: Callable[[], None]) -> None:
        """Jobs with equal keys must make the same launches with the same arguments."""
        if key not in self._seen:
            job()
            self._seen.add(key)
            return
        with on_device_of(self._place):
            if key not in self._graphs:
                self._graphs[key] = self._capture(job)
            self._graphs[key].replay()

    def _capture(self, job: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would synchronise the device and empty the allocator's cache.
        # The thread-local mode lets other threads go on using the device.
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                job()
            finally:
                graph.capture_end()
        return graph


def replayer_for(place: Tensor) -> Replayer | None:
    """None for a tensor on the CPU, where Triton's interpreter runs the kernels."""
    return Replayer(place) if place.is_cuda else None
