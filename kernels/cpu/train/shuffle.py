"""Shuffling an epoch's entries a window at a time, without storing a permutation.

Short runs of entries are permuted over the whole data set and copied into a window that fits the
cache. Memory is read a cache line at a time, and a memory-mapped file is never copied whole. The
window is sorted, and its entries are then dealt out to random batches, which so come out sorted.
Data that fits one window is copied and sorted only once.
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
from fasttucker.kernels.cpu.scores.entries import copy_record
from fasttucker.kernels.cpu.scores.grouping import call_sort, sort_address, sorting_bytes
from fasttucker.kernels.cpu.scores.layout import REALS
from fasttucker.kernels.cpu.train.permutation import keys_for, permute
from fasttucker.kernels.spec import StepSettings

_WINDOW = 2**18  # Entries: 4 MB for three modes.
_RUN = 16  # Sixteen float32 values fill a cache line.
_BLOCK = 512
_TASKS = 8
_AHEAD = 12  # Runs to prefetch ahead: enough to cover a trip to memory.
_SHIFT = 40  # A place in a window times 2⁴⁰ / batch size gives its batch exactly.


@helper
def open_window(plan: Any, addresses: Any) -> Any:
    """A window's indices, targets and any weights."""
    indices, values = span(addresses[0], types.int32), span(addresses[1], plan.real)
    return indices, values, values[indices.size // plan.order :]


@helper
def _copy_run(plan: Any, data: Any, pick: int, target: Any, place: int, count: int) -> None:
    """The data's values are there as float32 or as float64."""
    indices, singles, doubles, total, modes = data
    for entry in range(count):
        for mode in range(plan.order):
            target[0][(place + entry) * plan.order + mode] = indices[
                (pick + entry) * plan.order + modes[mode]
            ]
    for plane in range(2 if target[2].size else 1):
        out, at = target[2] if plane else target[1], plane * total + pick
        for entry in range(count):
            out[place + entry] = singles[at + entry] if singles.size else doubles[at + entry]


@subroutine
def _gather_runs(
    plan: Any, data: Any, target: Any, first: int, bounds: Any, shuffling: Any, memory: Any
) -> None:
    """Copy the window's entries within `bounds`. It starts at `first` once `runs` are permuted."""
    (begin, end), (runs, keys) = (first + bounds[0], first + bounds[1]), shuffling
    picks, last = carve(memory, _BLOCK + _AHEAD, types.uint32)[0], -(-end // _RUN)
    for start in range(begin // _RUN, last, _BLOCK):
        for at in range(picks.size):
            picks[at] = start + at
        permute(picks, min(picks.size, runs - start), runs, keys)
        for at in range(min(_BLOCK, last - start)):
            ahead = picks[at + _AHEAD] * _RUN
            for word in range(0, _RUN * plan.order + 1, 16):
                prefetch(data[0], ahead * plan.order + word)
            for entry in (ahead, ahead + _RUN - 1):
                prefetch(data[1], entry)
            low = max(begin, (start + at) * _RUN)
            size, pick = min(end, (start + at + 1) * _RUN) - low, picks[at] * _RUN + low % _RUN
            if size == _RUN:
                _copy_run(plan, data, pick, target, low - first, _RUN)
            else:
                _copy_run(plan, data, pick, target, low - first, size)


@subroutine
def _deal(
    plan: Any, source: Any, origins: Any, target: Any, sizes: Any, keys: Any, memory: Any
) -> None:
    """An entry's batch follows from its place before the sort, so the sort does not change it."""
    size, batch_size, pitch, shuffled = sizes
    places, memory = carve(memory, _BLOCK, types.uint32)
    cursors, _ = carve(memory, -(-size // batch_size), types.int32)
    for batch in range(cursors.size):
        cursors[batch] = batch * pitch
    scale = -(-(1 << _SHIFT) // batch_size) if cursors.size > 1 else 0
    for start in range(0, size, _BLOCK):
        count = min(_BLOCK, size - start)
        for at in range(count):
            places[at] = origins[start + at] if origins.size else start + at
        permute(places, count * shuffled, size, keys)
        for at in range(count):
            batch = places[at] * scale >> _SHIFT
            places[at] = place = cursors[batch]
            cursors[batch] = place + 1
        for at in range(count):
            place = places[at]
            prefetch(target[0], place * plan.order + 32)  # Too many streams for the hardware.
            prefetch(target[1], place + 16)
            copy_record(plan.order, target[0], place, source[0], start + at)
            target[1][place] = source[1][start + at]
        for at in range(count if source[2].size else 0):
            target[2][places[at]] = source[2][start + at]


@subroutine
def fill_window(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    """With a sort key, each batch comes out sorted."""
    fixed, target_addresses, (epoch, window, size, is_staged) = job
    sources, staged_addresses, origin_address, modes, sort_key, numbers = fixed
    seed, batch_size, pitch, full_size, total, sort = numbers
    data = (
        span(sources[0], types.int32),
        span(sources[1], types.float32),
        span(sources[2], types.float64),
        total,
        modes,
    )
    staged, target = (
        open_window(plan, staged_addresses),
        open_window(plan, target_addresses),
    )
    origins, ticket = span(origin_address, types.int32), FIRST
    while size:
        ticket = next_task(seat, (0 if is_staged else _TASKS, 1), 1, ticket)
        number, phase, task, _ = ticket
        if number < 0:
            return
        if phase == 0:
            runs = (
                total // _RUN if seed >= 0 and size < total else 0
            )  # A last, short run stays put.
            bounds = task * size // _TASKS, (task + 1) * size // _TASKS
            into, shuffling = target if origins.size else staged, (runs, keys_for(seed, epoch, -1))
            _gather_runs(plan, data, into, window * full_size, bounds, shuffling, memory)
            continue
        if origins.size and not is_staged:
            carry = target[1], staged[1], origins
            call_sort(plan, sort, (target[0], size, sort_key, staged[0], carry, memory))
            for at in range(size if staged[2].size else 0):
                staged[2][at] = target[2][origins[at]]
        sizes = size, batch_size, pitch, int(seed >= 0)
        _deal(plan, staged, origins, target, sizes, keys_for(seed, epoch, window), memory)


@functools.cache
def _plan(order: int, real: Any) -> Plan:
    return Plan(work=fill_window, order=order, real=real)


class Shuffler:
    """Windows of an epoch's entries, each a whole number of batches but for the last."""

    def __init__(
        self,
        indices: np.ndarray,
        values: np.ndarray,
        dtype: torch.dtype,
        settings: StepSettings,
        modes: tuple[int, ...] | None = None,
        sort_key: tuple[int, ...] | None = None,
        staggered: bool = False,
    ) -> None:
        """`modes` reorders the columns, and `sort_key` is one for `sort_entries`.

        Batches start `pitch` entries apart. `staggered` allows gaps, without which the batches that
        are being dealt may all share a few of the cache's sets.
        """
        self._data = np.ascontiguousarray(indices), np.ascontiguousarray(values.T)
        (self._count, self._order), planes = indices.shape, values.ndim
        batch_size = min(settings.batch_size, self._count)
        self._size = size = min(self._count, max(1, _WINDOW // batch_size) * batch_size)
        self.windows = -(-self._count // size)
        self.plan = _plan(self._order, REALS[dtype])
        dealing = 4 * (_BLOCK + _AHEAD + size // batch_size) + 3 * CACHE_LINE
        self.scratch_bytes = max(dealing, sorting_bytes(size, sort_key) if sort_key else 0)
        self.pitch = batch_size + _RUN * (staggered and batch_size % 128 == 0)
        room = -(-size // batch_size) * self.pitch
        # One block, which is then large enough for huge pages: faulting in small ones takes as
        # long as an epoch.
        shapes = 3 * [
            (room * self._order * 4, torch.int32),
            (room * planes * dtype.itemsize, dtype),
        ]
        shapes.append((4 * size if sort_key else 0, torch.int32))
        lengths = [-(-length // CACHE_LINE) * CACHE_LINE for length, _ in shapes]
        pieces = aligned_zeros((sum(lengths),), torch.uint8).split(lengths)
        *parts, self._origins = (
            piece[:length].view(kind) for piece, (length, kind) in zip(pieces, shapes, strict=True)
        )
        self._buffers = [
            (parts[at].view(room, -1), parts[at + 1].view(planes, room)) for at in (0, 2, 4)
        ]
        self._is_staged = False
        *self._targets, staged = (tuple(map(address, pair)) for pair in self._buffers)
        given = address(self._data[1]), (0, 0)
        sources = address(self._data[0]), *(given if values.itemsize == 4 else given[::-1])
        seed = settings.seed % 2**63 if settings.shuffle else -1
        sort = sort_address(self._order, self.plan.real) if sort_key else 0
        numbers = seed, batch_size, self.pitch, size, self._count, sort
        arrangement = modes or tuple(range(self._order)), sort_key or (0, 0, 0, 0)
        self._fixed = sources, staged, address(self._origins), *arrangement, numbers

    def size(self, number: int) -> int:
        """Windows are numbered through all the epochs."""
        return min(self._size, self._count - number % self.windows * self._size)

    def job(self, number: int | None) -> Any:
        """For `fill_window`, which must then run. Neighbouring windows have different buffers.

        None does nothing.
        """
        if number is None:
            return self._fixed, self._targets[0], (0, 0, 0, 0)
        place = *divmod(number, self.windows), self.size(number), int(self._is_staged)
        self._is_staged = self.windows == 1
        return self._fixed, self._targets[number % 2], place

    def addresses(self, number: int) -> Any:
        """For `open_window`."""
        return self._targets[number % 2]

    def fill(self, number: int) -> tuple[Tensor, Tensor]:
        """Fill a window now, and return its indices and values."""
        run_team(self.plan, self.job(number), _TASKS, self.scratch_bytes)
        (indices, values), size = self._buffers[number % 2], self.size(number)
        return indices[:size], values[:, :size].T.squeeze(1)
