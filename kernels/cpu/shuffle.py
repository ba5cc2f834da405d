"""Shuffling an epoch's entries a window at a time, without storing a permutation.

Short runs of entries are permuted over the whole data set and copied into a window that fits the
cache, and the window is then permuted entry by entry. Memory is read a cache line at a time, and a
memory-mapped file is never copied whole. Data that fits one window gets a plain full shuffle.
"""

import functools
import hashlib
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.jit import Plan, helper, kernel
from fasttucker.kernels.cpu.layout import REALS
from fasttucker.kernels.cpu.memory import address, carve, prefetch, scratch, span

_WINDOW = 2**18  # Entries: 4 MB for three modes.
_RUN_BITS = 4  # Sixteen float32 values fill a cache line.
_BLOCK = 512
_AHEAD = 48  # Entries to prefetch ahead: enough to cover a trip to memory.
_u32 = types.uint32


@helper
def _mix(x: int, key: int) -> int:
    """Sixteen well-mixed bits."""
    x = _u32(_u32(x ^ key) * _u32(0x9E3779B1))
    return _u32(_u32(_u32(x ^ _u32(x >> _u32(15))) * _u32(0x85EBCA6B)) >> _u32(16))


@helper
def _feistel(x: int, bits: int, highs: int, keys: Any) -> int:
    """A keyed bijection on [0, highs × 2^bits), in 32-bit steps that LLVM vectorises."""
    mask = _u32((1 << bits) - 1)
    low, high = _u32(x & mask), _u32(x >> bits)
    for first, second in ((keys[0], keys[1]), (keys[2], keys[3])):
        low = _u32(_u32(low + _mix(high, _u32(first))) & mask)
        high = _u32(high + _u32(_u32(_mix(low, _u32(second)) * highs) >> _u32(16)))
        high = min(high, _u32(high - highs))
    return _u32(_u32(high << bits) | low)


@kernel
def copy_permuted(
    plan: Any, source: Any, target: Any, first: int, run_bits: int, keys: Any, memory: Any
) -> None:
    """Fill `target` with entries `first` onwards of `source`, once its whole runs are permuted."""
    indices, values = span(source[0], types.int32), span(source[1], plan.source)
    new_indices, new_values = span(target[0], types.int32), span(target[1], plan.real)
    picks, _ = carve(span(memory, types.uint8), _BLOCK + _AHEAD + 1, _u32)
    runs, bits = values.size >> run_bits, _u32(0)
    while 1 << 2 * bits < runs:
        bits = _u32(bits + 1)
    highs = _u32(-(-runs >> bits))
    end = first + new_values.size
    for start in range(first >> run_bits, -(-end >> run_bits), _BLOCK):
        count = min(_BLOCK, -(-end >> run_bits) - start)
        known = min(count + _AHEAD, runs - start)
        for at in range(known):
            picks[at] = _feistel(_u32(start + at), bits, highs, keys)
        for at in range(known):
            while picks[at] >= runs:  # The bijection's range is slightly too large.
                picks[at] = _feistel(picks[at], bits, highs, keys)
        for at in range(known, count + _AHEAD):
            picks[at] = start + at  # A last, short run stays in place.
        if not run_bits:
            for at in range(count):
                prefetch(indices, picks[at + _AHEAD] * plan.order)
                prefetch(values, picks[at + _AHEAD])
                place, pick = start + at - first, types.int64(picks[at])
                new_values[place] = values[pick]
                for mode in range(plan.order):
                    new_indices[place * plan.order + mode] = indices[pick * plan.order + mode]
            continue
        for at in range(count):
            ahead = types.int64(picks[at + _AHEAD // 4]) << run_bits
            for word in range(0, (plan.order << run_bits) + 1, 16):
                prefetch(indices, ahead * plan.order + word)
            prefetch(values, ahead)
            prefetch(values, ahead + (1 << run_bits) - 1)
            begin = max(first, start + at << run_bits)
            size = min(end, start + at + 1 << run_bits) - begin
            pick = (types.int64(picks[at]) << run_bits) + begin - (start + at << run_bits)
            for entry in range(size):
                new_values[begin - first + entry] = values[pick + entry]
            for word in range(size * plan.order):
                new_indices[(begin - first) * plan.order + word] = indices[pick * plan.order + word]


@functools.cache
def _plan(order: int, source: np.dtype, real: Any) -> Plan:
    return Plan(order=order, source=numba.from_dtype(source), real=real)


class Shuffler:
    """Windows of an epoch's entries, each a whole number of batches but for the last."""

    def __init__(
        self,
        indices: np.ndarray,
        values: np.ndarray,
        dtype: torch.dtype,
        batch_size: int,
        seed: int | None,
    ) -> None:
        """A `seed` of None keeps the given order."""
        self._indices, self._values = np.ascontiguousarray(indices), np.ascontiguousarray(values)
        self._seed, (self._count, order) = seed, indices.shape
        self.window_size = min(self._count, max(1, _WINDOW // batch_size) * batch_size)
        self.windows = -(-self._count // self.window_size)
        self._plans = [
            _plan(order, source, REALS[dtype])
            for source in (values.dtype, np.dtype(REALS[dtype].name))
        ]
        # One buffer is being trained on, one holds the next window, and one stages it.
        self._current, self._next, self._staging = (
            (
                torch.empty(self.window_size, order, dtype=torch.int32, device="cpu"),
                torch.empty(self.window_size, dtype=dtype, device="cpu"),
            )
            for _ in range(3)
        )
        self._prepared: tuple[int, int] | None = None

    def take(self, epoch: int, window: int) -> tuple[Tensor, Tensor]:
        """A window's indices and values, valid until the next `take`."""
        if self._prepared != (epoch, window):
            self._prepare(epoch, window)
        self._current, self._next, self._prepared = self._next, self._current, None
        size = self._size(window)
        return self._current[0][:size], self._current[1][:size]

    def prepare_after(self, epoch: int, window: int) -> None:
        """Build the following window. This may run while another thread trains on the given one."""
        self._prepare(*divmod(epoch * self.windows + window + 1, self.windows))

    def _size(self, window: int) -> int:
        return min(self.window_size, self._count - window * self.window_size)

    def _prepare(self, epoch: int, window: int) -> None:
        first, size = window * self.window_size, self._size(window)
        if self._seed is None:
            self._next[0].numpy()[:size] = self._indices[first : first + size]
            self._next[1].numpy()[:size] = self._values[first : first + size]
        else:
            source = tuple((a.ctypes.data, a.size) for a in (self._indices, self._values))
            plan = self._plans[0]
            if self.windows > 1:
                source = self._copy(plan, source, self._staging, first, size, _RUN_BITS, (epoch,))
                plan = self._plans[1]
            self._copy(plan, source, self._next, 0, size, 0, (epoch, window))
        self._prepared = epoch, window

    def _copy(
        self, plan: Plan, source: Any, buffers: Any, first: int, size: int, bits: int, key: Any
    ) -> Any:
        digest = hashlib.blake2s(repr((self._seed, key)).encode(), digest_size=16).digest()
        target = tuple(address(buffer[:size]) for buffer in buffers)
        keys = tuple(memoryview(digest).cast("i"))
        copy_permuted(plan, source, target, first, bits, keys, scratch(8 * _BLOCK))
        return target
