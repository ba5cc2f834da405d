"""Shuffling an epoch's entries a window at a time, without storing a permutation.

Short runs of entries are permuted over the whole data set and copied into a window that fits the
cache, and the window is then permuted entry by entry. Memory is read a cache line at a time, and a
memory-mapped file is never copied whole. Data that fits one window gets a plain full shuffle.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import (
    CACHE_LINE,
    address,
    aligned_zeros,
    carve,
    prefetch,
    span,
)
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, next_task
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.scores.grouping import sort_entries
from fasttucker.kernels.cpu.scores.layout import REALS
from fasttucker.kernels.spec import StepSettings

_WINDOW = 2**18  # Entries: 4 MB for three modes.
_RUN = 16  # Sixteen float32 values fill a cache line.
_BLOCK = 512
_TASKS = 8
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


@helper
def _keys(seed: int, epoch: int, window: int) -> Any:
    """Four round keys, from SplitMix64's finaliser."""
    state = previous = types.uint64(0)
    for part in (seed, epoch, window, 0):
        previous, state = state, state + types.uint64(part) + types.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> types.uint64(30)) * types.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> types.uint64(27)) * types.uint64(0x94D049BB133111EB)
        state ^= state >> types.uint64(31)
    half = types.uint64(32)
    return _u32(state), _u32(state >> half), _u32(previous), _u32(previous >> half)


@subroutine
def _pick(picks: Any, first: int, count: int, size: int, keys: Any) -> None:
    """Items `first` onwards of a permutation of range(size), and past its end the identity."""
    bits = _u32(0)
    while 1 << 2 * bits < size:
        bits = _u32(bits + 1)
    highs, known, largest = _u32(-(-size >> bits)), max(0, min(count, size - first)), _u32(0)
    for at in range(known):
        picks[at] = _feistel(_u32(first + at), bits, highs, keys)
        largest = max(largest, picks[at])
    for at in range(known if largest >= size else 0):
        while picks[at] >= size:  # The bijection's range is slightly too large.
            picks[at] = _feistel(picks[at], bits, highs, keys)
    for at in range(known, count):
        picks[at] = first + at


@helper
def _copy_entries(plan: Any, source: Any, pick: int, target: Any, place: int, count: int) -> None:
    """The source's values are (as float32, as float64), of which one is empty."""
    indices, (singles, doubles) = source
    for entry in range(count):
        target[1][place + entry] = singles[pick + entry] if singles.size else doubles[pick + entry]
    for word in range(count * plan.order):
        target[0][place * plan.order + word] = indices[pick * plan.order + word]


@helper
def _prefetch_entry(plan: Any, source: Any, entry: int) -> None:
    indices, (singles, doubles) = source
    prefetch(indices, entry * plan.order)
    if singles.size:
        prefetch(singles, entry)
    else:
        prefetch(doubles, entry)


@helper
def _gather_runs(
    plan: Any, source: Any, target: Any, first: int, end: int, keys: Any, picks: Any
) -> None:
    """Entries `first` to `end` once the whole runs are permuted. A last, short run stays put."""
    runs, last = source[0].size // plan.order // _RUN, -(-end // _RUN)
    for start in range(first // _RUN, last, _BLOCK):
        count = min(_BLOCK, last - start)
        _pick(picks, start, count + _AHEAD, runs, keys)
        for at in range(count):
            for entry in range(0, _RUN, 16 // plan.order):
                _prefetch_entry(plan, source, picks[at + _AHEAD // 4] * _RUN + entry)
            _prefetch_entry(plan, source, picks[at + _AHEAD // 4] * _RUN + _RUN - 1)
            begin = max(first, (start + at) * _RUN)
            size, pick = min(end, (start + at + 1) * _RUN) - begin, picks[at] * _RUN + begin % _RUN
            if size == _RUN:
                _copy_entries(plan, source, pick, target, begin - first, _RUN)
            else:
                _copy_entries(plan, source, pick, target, begin - first, size)


@helper
def _gather_entries(
    plan: Any, source: Any, target: Any, bounds: Any, keys: Any, picks: Any
) -> None:
    first, end, size = bounds
    for start in range(first, end, _BLOCK):
        count = min(_BLOCK, end - start)
        _pick(picks, start, count + _AHEAD, size, keys)
        for at in range(count):
            _prefetch_entry(plan, source, picks[at + _AHEAD])
            _copy_entries(plan, source, picks[at], target, start - first + at, 1)


@helper
def _open(plan: Any, addresses: Any, plane: int) -> Any:
    """Plane 1 is the weights, which are the second half of the values."""
    values = span(addresses[1], plan.real)
    return span(addresses[0], types.int32), values[plane * values.size // 2 :]


@helper
def _open_source(addresses: Any, plane: int) -> Any:
    singles, doubles = span(addresses[1], types.float32), span(addresses[2], types.float64)
    values = singles[plane * singles.size // 2 :], doubles[plane * doubles.size // 2 :]
    return span(addresses[0], types.int32), values


@helper
def _fill_part(plan: Any, job: Any, source: Any, plane: int, task: int, memory: Any) -> None:
    (_, _, _, unsorted, modes, numbers), target, (epoch, window, first, size) = job
    seed, batch_size, piece, sort_key, _ = numbers
    picks, memory = carve(memory, _BLOCK + _AHEAD, _u32)
    keys, (indices, values) = _keys(seed, epoch, window), _open(plan, target, plane)
    sorting, (own_indices, own_values) = sort_key[0] > 0, _open(plan, unsorted, 0)
    own = own_indices[task * piece * plan.order :], own_values[task * piece :]
    for start in range(task * piece, size, _TASKS * piece):
        count, out = min(piece, size - start), (indices[start * plan.order :], values[start:])
        into = own if sorting else out
        if seed >= 0:
            _gather_entries(plan, source, into, (start, start + count, size), keys, picks)
        else:
            _copy_entries(plan, source, first + start, into, 0, count)
        for at in range(0, count if sorting else 0, batch_size):
            entries = into[0][at * plan.order :], plan.order, modes
            carry, records = (into[1][at:], out[1][at:], indices), out[0][at * plan.order :]
            sort_entries(entries, min(batch_size, count - at), sort_key, records, carry, memory)


@subroutine
def fill_window(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    """With a sort key, each batch is also sorted, and its columns put in the layout's order.

    Weights take a second round, which moves the entries in the same way.
    """
    (data, staging, staged, _, _, numbers), _, (epoch, _, first, size) = job
    seed, planes, ticket = numbers[0], numbers[4], FIRST
    in_runs = seed >= 0 and size < data[0][1] // plan.order
    while size:
        ticket = next_task(seat, (_TASKS if in_runs else 0, _TASKS), planes, ticket)
        plane, phase, task, _ = ticket
        if plane < 0:
            return
        source = _open_source(staged, 0) if phase and in_runs else _open_source(data, plane)
        if phase:
            _fill_part(plan, job, source, plane, task, memory)
            continue
        begin, end = task * size // _TASKS, (task + 1) * size // _TASKS
        indices, values = _open(plan, staging, 0)
        picks, _ = carve(memory, _BLOCK + _AHEAD, _u32)
        target, keys = (indices[begin * plan.order :], values[begin:]), _keys(seed, epoch, -1)
        _gather_runs(plan, source, target, first + begin, first + end, keys, picks)


@functools.cache
def _plan(order: int, real: Any) -> Plan:
    return Plan(work=fill_window, order=order, real=real)


def _source(addresses: Any, itemsize: int) -> Any:
    indices, values = addresses
    return (indices, values, (0, 0)) if itemsize == 4 else (indices, (0, 0), values)


class Shuffler:
    """Windows of an epoch's entries, each a whole number of batches but for the last."""

    def __init__(
        self,
        indices: np.ndarray,
        values: np.ndarray,
        dtype: torch.dtype,
        settings: StepSettings,
        grouping: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
    ) -> None:
        """`grouping` is an order of modes and a key for `sort_entries`, to sort each batch by."""
        self._data = np.ascontiguousarray(indices), np.ascontiguousarray(values.T)
        (self._count, self._order), planes = indices.shape, values.ndim
        batch_size = min(settings.batch_size, self._count)
        self._size = min(self._count, max(1, _WINDOW // batch_size) * batch_size)
        self.windows = -(-self._count // self._size)
        self.plan = _plan(self._order, REALS[dtype])
        self.scratch_bytes = 16 * (_BLOCK + batch_size) + 4 * CACHE_LINE
        piece = max(1, 2 * _BLOCK // batch_size) * batch_size
        self._buffers = [
            (aligned_zeros((size, self._order), torch.int32), aligned_zeros((planes, size), dtype))
            for size in (self._size, self._size, self._size, min(self._size, _TASKS * piece))
        ]
        *self._targets, staging, unsorted = (tuple(map(address, pair)) for pair in self._buffers)
        modes, sort_key = grouping or (tuple(range(self._order)), (0, 0, 0, 0))
        data = _source([(a.ctypes.data, a.size) for a in self._data], values.itemsize)
        seed = settings.seed % 2**63 if settings.shuffle else -1
        numbers = seed, batch_size, piece, sort_key, planes
        self._fixed = data, staging, _source(staging, dtype.itemsize), unsorted, modes, numbers

    def size(self, number: int) -> int:
        """Windows are numbered through all the epochs."""
        return min(self._size, self._count - number % self.windows * self._size)

    def job(self, number: int | None) -> Any:
        """For `fill_window`. Neighbouring windows have different buffers; None does nothing."""
        if number is None:
            return self._fixed, self._targets[0], (0, 0, 0, 0)
        epoch, window = divmod(number, self.windows)
        place = epoch, window, window * self._size, self.size(number)
        return self._fixed, self._targets[number % 2], place

    def addresses(self, number: int, first: int, count: int) -> Any:
        """Of the indices and values of `count` entries in a filled window.

        The values reach further by the distance from a target to its weight, if there are weights.
        """
        (indices, _), (values, size) = self._targets[number % 2]
        indices += first * self._order * 4
        values += first * self.plan.real.bitwidth // 8
        return (indices, count * self._order), (values, count + size - self._size)

    def fill(self, number: int) -> tuple[Tensor, Tensor]:
        """Fill a window now, and return its indices and values."""
        run_team(self.plan, self.job(number), _TASKS, self.scratch_bytes)
        (indices, values), size = self._buffers[number % 2], self.size(number)
        return indices[:size], values[:, :size].T.squeeze(1)
