"""Exact nearest neighbours by dot product, with the similarities kept in registers.

Each vector lane serves one query and keeps its own sorted list. Candidates stream past in index
order, a tile at a time, and almost every tile fails one comparison with the lists' last entries.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, address, carve, span
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, MOST_TASKS, next_task
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.scores.layout import REALS

_HEIGHT = simd.REGISTERS // 4
_PARTS = 3  # Registers of queries: with _HEIGHT rows, three quarters of all accumulate.
_TASK_PRODUCTS = 2**25  # Under a millisecond.


@helper
def _insert(plan: Any, lists: Any, at: int, similarity: Any, candidate: Any) -> None:
    """Insert into one register's lists. Candidates travel as the bits of floats."""
    best, owners = lists
    carried = similarity
    owner = candidate
    for place in range(at, best.size, plan.width):
        held = simd.load(best, place, plan.lanes)
        holder = simd.load(owners, place, plan.lanes)
        simd.store(best, place, simd.if_less(held, similarity, carried, held))
        simd.store(owners, place, simd.if_less(held, similarity, owner, holder))
        carried = simd.if_less(held, similarity, held, similarity)
        owner = simd.if_less(held, similarity, holder, candidate)


@helper
def _search(plan: Any, arrays: Any, columns: int, bounds: Any, memory: Any) -> None:
    """Fill `out` for the queries within `bounds`. The rows are padded with NaN to whole tiles."""
    rows = span(arrays[0], plan.real)
    ids = span(arrays[1], plan.real)
    out = arrays[2]
    count, k = out.shape
    queries, memory = carve(memory, columns * plan.width, plan.real)
    best, memory = carve(memory, (k + 1) * plan.width, plan.real)  # The query finds itself too.
    owner_ids, _ = carve(memory, best.size, plan.integer)
    owners, memory = carve(memory, best.size, plan.real)
    spilled, memory = carve(memory, _HEIGHT * plan.width, plan.real)
    hits, memory = carve(memory, _HEIGHT * _PARTS + 1, types.int32)
    last = k * plan.width
    for first in range(bounds[0], bounds[1], plan.width):
        for lane in range(plan.width):
            row = rows[min(first + lane, count - 1) * columns :]
            for column in range(columns):
                queries[column * plan.width + lane] = row[column]
        for at in range(best.size):
            best[at] = -np.inf
        for top in range(0, count, _HEIGHT):
            tile = simd.fill(plan.real(0), _HEIGHT, plan.width)
            for column in range(columns):
                candidates = simd.column(rows, top * columns + column, columns, _HEIGHT)
                tile += candidates * simd.load(queries, column * plan.width, plan.width)
            if not simd.any_greater(tile, simd.load(best, last, plan.width)):
                continue
            simd.store_rows(spilled, 0, plan.width, tile)
            found = 0
            for register in range(_HEIGHT * _PARTS):
                worst = simd.load(best, last + register % _PARTS * plan.lanes, plan.lanes)
                hits[found] = register
                found += simd.any_greater(
                    simd.load(spilled, register * plan.lanes, plan.lanes), worst
                )
            for hit in range(found):
                register = hits[hit]
                similarity = simd.load(spilled, register * plan.lanes, plan.lanes)
                candidate = simd.fill(ids[top + register // _PARTS], 1, plan.lanes)
                _insert(plan, (best, owners), register % _PARTS * plan.lanes, similarity, candidate)
        for lane in range(min(plan.width, bounds[1] - first)):
            passed_self = 0
            for place in range(k):
                passed_self |= owner_ids[place * plan.width + lane] == first + lane
                out[first + lane, place] = owner_ids[(place + passed_self) * plan.width + lane]


@helper
def search_queries(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    arrays, (columns, first, end, step) = job
    ticket = FIRST
    while True:
        ticket = next_task(seat, (-(-(end - first) // step),), 1, ticket)
        if ticket[0] < 0:
            return
        start = first + ticket[2] * step
        _search(plan, arrays, columns, (start, min(end, start + step)), memory)


@functools.cache
def _plan(real: Any) -> Plan:
    lanes = simd.lanes_of(real)
    integer = types.Integer.from_bitwidth(real.bitwidth)
    return Plan(work=search_queries, real=real, integer=integer, lanes=lanes, width=_PARTS * lanes)


def nearest_neighbors(unit_rows: Tensor, k: int) -> Tensor:
    count, columns = unit_rows.shape
    plan = _plan(REALS[unit_rows.dtype])
    rows = torch.empty(count + _HEIGHT, columns, dtype=unit_rows.dtype, device="cpu")
    rows.numpy()[:count] = unit_rows.numpy()
    rows.numpy()[count:] = np.nan
    ids = np.arange(count, dtype=plan.integer.name)
    out = np.empty((count, k), np.int64)
    size = (columns + 2 * k + 3 + _HEIGHT) * _PARTS * simd.VECTOR_BYTES + 8 * CACHE_LINE
    step = plan.width * max(1, _TASK_PRODUCTS // (plan.width * count * (columns + 16)))
    for first in range(0, count, step * MOST_TASKS):  # Python sees Ctrl-C between the calls.
        end = min(count, first + step * MOST_TASKS)
        job = (address(rows), ids, out), (columns, first, end, step)
        run_team(plan, job, -(-(end - first) // step), size)
    return torch.from_numpy(out)
