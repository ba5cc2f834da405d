"""Adam on a range of a table, and the penalties' gradients.

`tables` is (parameters, every share's gradients, first moments, second moments, owner). An update
sums the shares' gradients and leaves them zero. All shares have one gradient for the owner.
"""

import math
from typing import Any

from numba import types

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import Span, prefetch
from fasttucker.kernels.cpu.scores.entries import row_of
from fasttucker.kernels.spec import ADAM_BETAS, ADAM_EPSILON

_BETA1, _BETA2 = ADAM_BETAS
_NEGLIGIBLE = 1e-30  # Moments below this are dropped before they decay into slow denormals.
_TAIL = 8  # Lanes for the end of a row. A wider access would often reach into another cache line.


def tables_type(real: Any) -> Any:
    return types.Tuple([*[Span(Span(real))] * 4, types.int64])


@helper
def step_rule(lr: float, l2: float, nonnegative: bool, step: int, sparse: bool) -> Any:
    """The constants of a step, counted from 1. Only dense Adam corrects its epsilon for bias."""
    correction = math.sqrt(1 - math.pow(_BETA2, float(step)))
    rate = lr * correction / (1 - math.pow(_BETA1, float(step)))
    return rate, ADAM_EPSILON * (1 if sparse else correction), 2 * l2, nonnegative


@helper
def load_state(tables: Any, table: int, at: int, count: int, lanes: int) -> Any:
    """A vector of parameters, and its two moments."""
    params, _, means, squares, _ = tables
    value, mean = (
        simd.load_first(params[table], at, count, lanes),
        simd.load_first(means[table], at, count, lanes),
    )
    return value, mean, simd.load_first(squares[table], at, count, lanes)


@helper
def store_state(tables: Any, table: int, at: int, count: int, state: Any) -> None:
    (params, _, means, squares, _), (value, mean, square) = tables, state
    simd.store_first(params[table], at, count, value)
    simd.store_first(
        means[table], at, count, simd.if_less(simd.absolute(mean), _NEGLIGIBLE, 0, mean)
    )
    simd.store_first(squares[table], at, count, simd.if_less(square, _NEGLIGIBLE, 0, square))


@helper
def mirrored(state: Any, nonnegative: bool) -> Any:
    """Such a model uses |value|, so mirroring a value and its momentum changes nothing."""
    value, mean, square = state
    if nonnegative:
        return simd.absolute(value), simd.if_less(value, 0, 0 - mean, mean), square
    return state


@helper
def advance(state: Any, grad: Any, rule: Any) -> Any:
    (value, mean, square), (rate, epsilon, _, nonnegative) = state, rule
    mean, square = mean * _BETA1 + grad * (1 - _BETA1), square * _BETA2 + grad * grad * (1 - _BETA2)
    return mirrored(
        (value - mean * rate / (simd.sqrt(square) + epsilon), mean, square), nonnegative
    )


@helper
def _update_vector(
    plan: Any, tables: Any, table: int, at: int, count: int, rule: Any, lanes: int
) -> None:
    params, grads, _, _, owner = tables
    state, zero = load_state(tables, table, at, count, lanes), simd.fill(plan.real(0), 1, lanes)
    grad = state[0] * rule[2] + simd.load_first(grads[table], at, count, lanes)
    simd.store_first(grads[table], at, count, zero)
    other = grads.size if table == owner else table + params.size
    while other < grads.size:  # A range with this step would divide for its length.
        grad += simd.load_first(grads[other], at, count, lanes)
        simd.store_first(grads[other], at, count, zero)
        other += params.size
    store_state(tables, table, at, count, advance(state, grad, rule))


@helper
def update_range(plan: Any, tables: Any, table: int, begin: int, end: int, rule: Any) -> None:
    while begin + plan.lanes <= end:
        _update_vector(plan, tables, table, begin, plan.lanes, rule, plan.lanes)
        begin += plan.lanes
    while begin < end:
        _update_vector(plan, tables, table, begin, end - begin, rule, _TAIL)
        begin += _TAIL


@helper
def update_part(plan: Any, tables: Any, table: int, part: int, parts: int, rule: Any) -> None:
    """Update one of `parts` equal pieces of a table, unless it is frozen."""
    size = tables[1][table].size
    piece = -(-size // (16 * parts)) * 16
    update_range(plan, tables, table, min(size, part * piece), min(size, (part + 1) * piece), rule)


@helper
def prefetch_range(plan: Any, tables: Any, table: int, begin: int, end: int) -> None:
    params, grads, means, squares, owner = tables
    while begin < end:
        prefetch(params[table], begin)
        prefetch(means[table], begin)
        prefetch(squares[table], begin)
        prefetch(grads[table], begin)
        if table != owner and grads.size > params.size:
            prefetch(grads[table + params.size], begin)
        begin += plan.lanes


@helper
def touched_rows(entries: Any, count: int, mode: int, marks: Any, rows: Any) -> int:
    """List the distinct rows of `mode` in a batch, and count them. `marks` is left zero."""
    found = 0
    for entry in range(count):
        row = row_of(entries, entry, mode)
        rows[found] = row
        found += 1 - marks[row]
        marks[row] = 1
    for at in range(found):
        marks[rows[at]] = 0
    return found


@subroutine
def add_smoothness(factor: Any, grad: Any, rank: int, weight: Any, top: int, bottom: int) -> None:
    """Add the gradient of weight × Σ ‖row[i + 1] − row[i]‖² for the rows from `top` to `bottom`."""
    for at in range(top * rank, min(bottom * rank, grad.size - rank)):
        grad[at] += (weight + weight) * (factor[at] - factor[at + rank])
    for at in range(max(top, 1) * rank, min(bottom * rank, grad.size)):
        grad[at] += (weight + weight) * (factor[at] - factor[at - rank])
