"""Launchers for the Gibbs sampler: drawing one mode's CP rows, and predicting from them.

All modes' rows are stacked in one float32 table whose width is the rank padded with zeros to whole
vectors. Rank and order are run-time values, so one compilation serves them all.
"""

import math
from typing import Any

import numpy as np
from numba import float32, float64, int32

from fasttucker.kernels.cpu.bayes import gibbs_rows
from fasttucker.kernels.cpu.bayes.gibbs_algebra import LANES
from fasttucker.kernels.cpu.bayes.gibbs_entries import Entries
from fasttucker.kernels.cpu.bayes.gibbs_rows import Prior
from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import subroutine
from fasttucker.kernels.cpu.runtime.memory import address, aligned_zeros, span
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, MOST_TASKS, next_task
from fasttucker.kernels.cpu.runtime.team import run_team

_CALL_WORK = 2**28  # Entries × columns that one call predicts, since it cannot see Ctrl-C.


def padded(*shape: int) -> np.ndarray:
    """Aligned float32 zeros whose last size is rounded up to whole vectors."""
    return aligned_zeros((*shape[:-1], -(-shape[-1] // LANES) * LANES), np.float32)


_NOTHING = np.zeros(0, np.float32)
_DRAW = Plan(work=gibbs_rows.draw_groups)


def draw_rows(
    table: np.ndarray,
    rank: int,
    weights: np.ndarray | None,
    entries: Entries,
    prior: Prior,
    precision: float,
    key: int | None,
    overshoot: float = 0.0,
    errors: np.ndarray | None = None,
    nonnegative: bool = False,
) -> None:
    """Redraw the mode's rows in place, with the noise that the 2 × rank keys from `key` on give.

    None gives no noise, and so the rows of least squares. Those can be kept `nonnegative`.

    An entry's noise precision is `precision` times the squared product of its rows' `weights`,
    if there are any.
    The float32 `errors` receives each row's sum of squared errors, weighted by the other rows'.

    A row x with conditional mean m is drawn around m + overshoot × (m − x), with less noise to
    match. This is Adler's overrelaxation: it keeps the same distribution and mixes faster.
    """
    first = entries.first_row
    last = first + len(entries.counts)
    weighted = weights is not None and ((weights[:first] != 1).any() or (weights[last:] != 1).any())
    job = gibbs_rows.Job(
        table,
        _NOTHING if weights is None else weights,
        _NOTHING if errors is None else errors,
        entries,
        prior,
        rank,
        bool(weighted),
        nonnegative,
        float(precision),
        gibbs_rows.Draw(
            1.0 + overshoot, 0.0 if key is None else math.sqrt(1 - overshoot**2), key or 0
        ),
    )
    run_team(_DRAW, job, entries.tasks, gibbs_rows.scratch_bytes(rank))


@subroutine
def _sum_products(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    table = span(job[0], float32)
    rows = span(job[1], int32)
    out = span(job[2], float64)
    width, order, tasks = job[3]
    ticket = FIRST
    while True:
        ticket = next_task(seat, (tasks, 0), 1, ticket)
        if ticket[0] < 0:
            return
        for entry in range(ticket[2] * out.size // tasks, (ticket[2] + 1) * out.size // tasks):
            total = simd.fill(float32(0), 1, LANES)
            own = rows[entry * order :]
            for at in range(0, width, LANES):
                product = simd.load(table, own[0] * width + at, LANES)
                product *= simd.load(table, own[1] * width + at, LANES)
                for mode in range(2, order):
                    product *= simd.load(table, own[mode] * width + at, LANES)
                total += product
            out[entry] = simd.total(total)


_PREDICT = Plan(work=_sum_products)


def sum_of_products(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Σ_r Π_m table[rows[e, m], r] for each entry e. The table is padded, and of any width."""
    out = np.empty(len(rows))
    rows = np.ascontiguousarray(rows, np.int32)
    width = table.shape[1]
    size = max(1, _CALL_WORK // table.shape[1])
    for first in range(0, len(out), size):
        part = slice(first, first + size)
        tasks = min(MOST_TASKS, 1 + len(out[part]) * width // 2**18)
        job = address(table), address(rows[part]), address(out[part]), (width, rows.shape[1], tasks)
        run_team(_PREDICT, job, tasks, 0)
    return out
