"""Exact nearest neighbours by dot product, with the similarities kept in registers.

Each vector lane serves one query. Candidates stream past a tile at a time, and almost every tile
fails one comparison with the last entries of the queries' sorted lists.

With many rows, each pair of blocks is multiplied once and serves both blocks' lists. A round takes
the pairs whose numbers have one sum. So no two of its tasks share a list, and every list meets its
candidates in index order, which settles ties.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled, subroutine, trailing_zeros
from fasttucker.kernels.cpu.runtime.memory import (
    CACHE_LINE,
    Address,
    Span,
    address,
    carve,
    span,
)
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, MOST_TASKS, Seat, next_task
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.runtime.threads import thread_count
from fasttucker.kernels.cpu.scores.layout import REALS

_HEIGHT = simd.REGISTERS // 4
_PARTS = 3  # Registers of queries: with _HEIGHT rows, three quarters of all accumulate.
_TASK_PRODUCTS = 2**23  # Some tenths of a millisecond.
_CALL_PRODUCTS = 2**33  # Python sees Ctrl-C between the calls.
_LEAST_PAIRED = 1400  # Vector products for each place of a list. With fewer, the lists cost more.
_EARLY = 12  # One in so many blocks comes so early that lists change often, and is best not paired.
_TASK_BITS = MOST_TASKS.bit_length() - 1
_BLOCKS = 192  # When paired: enough that most rounds have a task for every thread.


class Search(NamedTuple):
    """`rows` are padded with NaN to whole blocks. `queries` has them transposed, in groups.

    `best` and `owners` have the lists, with a place for the row itself too: for each block, place
    after place. Candidates travel as the bits of floats, which `ids` has.
    """

    rows: Address
    queries: Address
    ids: Address
    best: Address
    owners: Address
    out: Address
    columns: int
    k: int
    block: int
    blocks: int
    is_paired: bool


@helper
def _list_of(job: Search, row: int) -> int:
    """Where its list starts. The places are a block apart."""
    return row + types.uint32(row) // types.uint32(job.block) * job.block * job.k


@helper
def _insert(plan: Plan, job: Search, first: int, similarity: Any, candidate: Any) -> None:
    """Into one register of lists, which starts at `first`."""
    best = span(job.best, plan.real)
    owners = span(job.owners, plan.real)
    carried = similarity
    owner = candidate
    for _ in range(job.k + 1):
        held = simd.load(best, first, plan.lanes)
        holder = simd.load(owners, first, plan.lanes)
        simd.store(best, first, simd.if_less(held, similarity, carried, held))
        simd.store(owners, first, simd.if_less(held, similarity, owner, holder))
        carried = simd.if_less(held, similarity, held, similarity)
        owner = simd.if_less(held, similarity, holder, candidate)
        first += job.block


@helper
def _insert_one(plan: Plan, job: Search, first: int, similarity: float, candidate: int) -> None:
    best = span(job.best, plan.real)
    owners = span(job.owners, plan.integer)
    at = first + job.k * job.block
    if best[at] < similarity:
        while at > first and best[at - job.block] < similarity:
            best[at] = best[at - job.block]
            owners[at] = owners[at - job.block]
            at -= job.block
        best[at] = similarity
        owners[at] = candidate


@subroutine
def _offer_candidates(
    plan: Plan, job: Search, tile: Span, first: int, top: int, hits: Span
) -> None:
    """To the queries from `first` on. `tile` has their similarities to the rows from `top` on."""
    lists = _list_of(job, first)
    worst = span(job.best, plan.real)[lists + job.k * job.block :]
    found = 0
    for register in range(_HEIGHT * _PARTS):
        limit = simd.load(worst, register % _PARTS * plan.lanes, plan.lanes)
        hits[found] = register
        found += simd.greater_lanes(simd.load(tile, register * plan.lanes, plan.lanes), limit) != 0
    for hit in range(found):
        register = hits[hit]
        similarity = simd.load(tile, register * plan.lanes, plan.lanes)
        candidate = simd.fill(span(job.ids, plan.real)[top + register // _PARTS], 1, plan.lanes)
        _insert(plan, job, lists + register % _PARTS * plan.lanes, similarity, candidate)


@subroutine
def _offer_queries(plan: Plan, job: Search, tile: Span, first: int, top: int, hits: Span) -> None:
    """The other way round."""
    lists = _list_of(job, top)
    worst = span(job.best, plan.real)[lists + job.k * job.block :]
    found = 0
    for row in range(_HEIGHT):
        lanes = 0
        for part in range(_PARTS):
            similarities = simd.load(tile, row * plan.width + part * plan.lanes, plan.lanes)
            lanes |= simd.greater_lanes(similarities, worst[row]) << part * plan.lanes
        hits[found] = lanes | row << plan.width
        found += lanes != 0
    for hit in range(found):
        row = hits[hit] >> plan.width
        lanes = hits[hit] & (1 << plan.width) - 1
        while lanes:
            lane = trailing_zeros(lanes)
            _insert_one(plan, job, lists + row, tile[row * plan.width + lane], first + lane)
            lanes &= lanes - 1


@subroutine
def _compare(
    plan: Plan, job: Search, block: int, begin: int, end: int, serves_both: bool, memory: Span
) -> None:
    """A block of queries with the rows of the blocks from `begin` to `end`."""
    columns = job.columns
    rows = span(job.rows, plan.real)
    # The lists' last places, by row.
    worst = span(job.best, plan.real)[(block + 1) * job.block * job.k :]
    others = span(job.best, plan.real)[(begin + 1) * job.block * job.k :]
    spilled, memory = carve(memory, _HEIGHT * plan.width, plan.real)
    hits, _ = carve(memory, _HEIGHT * _PARTS + 1, types.int64)
    for first in range(block * job.block, (block + 1) * job.block, plan.width):
        queries = span(job.queries, plan.real)[first * columns :]
        for top in range(begin * job.block, end * job.block, _HEIGHT):
            tile = simd.fill(plan.real(0), _HEIGHT, plan.width)
            for column in range(columns):
                candidates = simd.column(rows, top * columns + column, columns, _HEIGHT)
                tile += candidates * simd.load(queries, column * plan.width, plan.width)
            for_queries = simd.greater_lanes(tile, simd.load(worst, first, plan.width))
            for_rows = 0
            if serves_both:
                for_rows = simd.greater_lanes(tile, simd.column(others, top, 1, _HEIGHT))
            if for_queries | for_rows:
                simd.store_rows(spilled, 0, plan.width, tile)
                if for_queries:
                    _offer_candidates(plan, job, spilled, first, top, hits)
                if for_rows:
                    _offer_queries(plan, job, spilled, first, top, hits)


@helper
def _start(plan: Plan, job: Search, block: int) -> None:
    rows = span(job.rows, plan.real)
    for first in range(block * job.block, (block + 1) * job.block, plan.width):
        queries = span(job.queries, plan.real)[first * job.columns :]
        for lane in range(plan.width):
            column = 0
            while column < job.columns:
                queries[column * plan.width + lane] = rows[(first + lane) * job.columns + column]
                column = next_rolled(column)
        for place in range(job.k + 1):
            empty = simd.fill(plan.real(-np.inf), 1, plan.width)
            simd.store(span(job.best, plan.real), _list_of(job, first) + place * job.block, empty)


@helper
def _finish(plan: Plan, job: Search, block: int) -> None:
    owners = span(job.owners, plan.integer)
    out = span(job.out, types.int64)
    for row in range(block * job.block, min((block + 1) * job.block, out.size // job.k)):
        own = owners[_list_of(job, row) :]
        passed_self = 0
        for place in range(job.k):
            passed_self |= own[place * job.block] == row
            out[row * job.k + place] = own[(place + passed_self) * job.block]


@helper
def search_rounds(plan: Plan, call: tuple[Search, int, int], seat: Seat, memory: Span) -> None:
    """So many rounds from one on. A block starts before its first pair, and ends after its last."""
    job, first_round, rounds = call
    ticket = FIRST
    while True:
        ticket = next_task(seat, (MOST_TASKS,), rounds, ticket)
        if ticket[0] < 0:
            return
        number = first_round + ticket[0]
        lowest = max(0, number - job.blocks + 1) if job.is_paired else number * MOST_TASKS
        highest = number // 2 if job.is_paired else min(job.blocks, lowest + MOST_TASKS) - 1
        # With their bits reversed, a thread's tasks adjoin, so that few lists change cores.
        part = 0
        for bit in range(_TASK_BITS):
            part = 2 * part + (ticket[2] >> bit & 1)
        count = highest + 1 - lowest
        first = lowest - (-part * count >> _TASK_BITS)
        for block in range(first, lowest - (-(part + 1) * count >> _TASK_BITS)):
            other = number - block if job.is_paired else block
            if block == 0 or not job.is_paired:
                _start(plan, job, other)
            begin = other if job.is_paired else 0
            end = other + 1 if job.is_paired else job.blocks
            serves_both = job.blocks // _EARLY <= block < other
            _compare(plan, job, block, begin, end, serves_both, memory)
            if block < other and not serves_both:
                _compare(plan, job, other, block, block + 1, serves_both, memory)
            if end == job.blocks:
                _finish(plan, job, block)


@functools.cache
def _plan(real: Any) -> Plan:
    lanes = simd.lanes_of(real)
    integer = types.Integer.from_bitwidth(real.bitwidth)
    return Plan(work=search_rounds, real=real, integer=integer, lanes=lanes, width=_PARTS * lanes)


def nearest_neighbors(unit_rows: Tensor, k: int) -> Tensor:
    count, columns = unit_rows.shape
    plan = _plan(REALS[unit_rows.dtype])
    # The result is the same either way, and many threads need longer rounds.
    is_paired = count * columns >= _LEAST_PAIRED * plan.lanes * k * max(1, thread_count() // 4)
    unit = math.lcm(plan.width, _HEIGHT)
    wanted = count // _BLOCKS if is_paired else _TASK_PRODUCTS // (count * (columns + 16))
    block = unit * max(1, min(wanted, count) // unit)
    blocks = -(-count // block)
    size = blocks * block
    rows, queries = torch.empty(2, size, columns, dtype=unit_rows.dtype, device="cpu").numpy()
    rows[:count] = unit_rows.numpy()
    rows[count:] = np.nan
    ids = np.arange(size, dtype=plan.integer.name)
    best, owners = torch.empty(2, k + 1, size, dtype=unit_rows.dtype, device="cpu").numpy()
    out = np.empty((count, k), np.int64)
    arrays = map(address, (rows, queries, ids, best, owners, out))
    job = Search._make((*arrays, columns, k, block, blocks, is_paired))
    rounds = 2 * blocks - 1 if is_paired else -(-blocks // MOST_TASKS)
    step = max(1, _CALL_PRODUCTS * rounds // (size * size * (columns + 16)))
    scratch = _HEIGHT * _PARTS * (simd.VECTOR_BYTES + 8) + 4 * CACHE_LINE
    for first in range(0, rounds, step):
        run_team(plan, (job, first, min(step, rounds - first)), blocks, scratch)
    return torch.from_numpy(out)
