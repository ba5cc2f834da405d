"""Adam on a range of a table, and the penalties' gradients."""

import math
from typing import Any, NamedTuple

from numba import types

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import Span, prefetch
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.scores.entries import Entries, row_of
from fasttucker.kernels.spec import ADAM_BETAS, ADAM_EPSILON

_BETA1, _BETA2 = ADAM_BETAS
_NEGLIGIBLE = 1e-30  # Moments below this are dropped before they decay into slow denormals.
_TAIL = 8  # Lanes for the end of a row. A wider access would often reach into another cache line.
Vector = Any  # A `simd` tile, whose arithmetic exists only in kernels.
State = tuple[Vector, Vector, Vector]  # A vector of parameters, and its two moments.


class Tables(NamedTuple):
    """Each parameter, and its moments. `grads` has all its gradients for each shard in turn.

    An update sums the shards' gradients and leaves them zero. The shards have just one between them
    for a table whose bit is set in `common`. A frozen table's are empty.
    """

    params: Span
    grads: Span
    means: Span
    squares: Span
    common: int


class Rule(NamedTuple):
    """The constants of a step. `decay` is twice the L2 weight."""

    rate: float
    epsilon: float
    decay: float
    nonnegative: bool


RULE = types.NamedTuple([types.float64] * 3 + [types.boolean], Rule)


def tables_type(real: Any) -> Any:
    return types.NamedTuple([Span(Span(real))] * 4 + [types.int64], Tables)


@helper
def step_rule(lr: float, l2: float, nonnegative: bool, step: int, sparse: bool) -> Rule:
    """Steps are counted from 1. Only dense Adam corrects its epsilon for bias."""
    correction = math.sqrt(1 - math.pow(_BETA2, float(step)))
    rate = lr * correction / (1 - math.pow(_BETA1, float(step)))
    return Rule(rate, ADAM_EPSILON * (1 if sparse else correction), 2 * l2, nonnegative)


@helper
def load_state(tables: Tables, table: int, at: int, count: int, lanes: int) -> State:
    value = simd.load_first(tables.params[table], at, count, lanes)
    mean = simd.load_first(tables.means[table], at, count, lanes)
    return value, mean, simd.load_first(tables.squares[table], at, count, lanes)


@helper
def store_state(tables: Tables, table: int, at: int, count: int, state: State) -> None:
    value, mean, square = state
    mean = simd.if_less(simd.absolute(mean), _NEGLIGIBLE, 0, mean)
    simd.store_first(tables.params[table], at, count, value)
    simd.store_first(tables.means[table], at, count, mean)
    simd.store_first(tables.squares[table], at, count, simd.if_less(square, _NEGLIGIBLE, 0, square))


@helper
def mirrored(state: State, nonnegative: bool) -> State:
    """Such a model uses |value|, so mirroring a value and its momentum changes nothing."""
    value, mean, square = state
    if nonnegative:
        return simd.absolute(value), simd.if_less(value, 0, 0 - mean, mean), square
    return state


@helper
def advance(state: State, grad: Vector, rule: Rule) -> State:
    value, mean, square = state
    mean = mean * _BETA1 + grad * (1 - _BETA1)
    square = square * _BETA2 + grad * grad * (1 - _BETA2)
    value -= mean * rule.rate / (simd.sqrt(square) + rule.epsilon)
    return mirrored((value, mean, square), rule.nonnegative)


@helper
def _update_vector(
    plan: Plan, tables: Tables, table: int, at: int, count: int, rule: Rule, lanes: int
) -> None:
    grads = tables.grads
    state = load_state(tables, table, at, count, lanes)
    zero = simd.fill(plan.real(0), 1, lanes)
    grad = state[0] * rule.decay + simd.load_first(grads[table], at, count, lanes)
    simd.store_first(grads[table], at, count, zero)
    other = grads.size if tables.common >> table & 1 else table + tables.params.size
    while other < grads.size:  # A range with this step would divide for its length.
        grad += simd.load_first(grads[other], at, count, lanes)
        simd.store_first(grads[other], at, count, zero)
        other += tables.params.size
    store_state(tables, table, at, count, advance(state, grad, rule))


@helper
def update_range(plan: Plan, tables: Tables, table: int, begin: int, end: int, rule: Rule) -> None:
    while begin + plan.lanes <= end:
        _update_vector(plan, tables, table, begin, plan.lanes, rule, plan.lanes)
        begin += plan.lanes
    while begin < end:
        _update_vector(plan, tables, table, begin, end - begin, rule, _TAIL)
        begin += _TAIL


@helper
def update_part(plan: Plan, tables: Tables, table: int, part: int, parts: int, rule: Rule) -> None:
    """Update one of `parts` equal pieces of a table, unless it is frozen."""
    size = tables.grads[table].size
    piece = -(-size // (16 * parts)) * 16
    update_range(plan, tables, table, min(size, part * piece), min(size, (part + 1) * piece), rule)


@helper
def prefetch_range(plan: Plan, tables: Tables, table: int, begin: int, end: int) -> None:
    has_copies = tables.grads.size > tables.params.size and not tables.common >> table & 1
    while begin < end:
        prefetch(tables.params[table], begin)
        prefetch(tables.means[table], begin)
        prefetch(tables.squares[table], begin)
        prefetch(tables.grads[table], begin)
        if has_copies:
            prefetch(tables.grads[table + tables.params.size], begin)
        begin += plan.lanes


@helper
def touched_rows(entries: Entries, count: int, mode: int, marks: Span, rows: Span) -> int:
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
def add_smoothness(
    factor: Span, grad: Span, rank: int, weight: float, top: int, bottom: int
) -> None:
    """Add the gradient of weight × Σ ‖row[i + 1] − row[i]‖² for the rows from `top` to `bottom`."""
    for at in range(top * rank, min(bottom * rank, grad.size - rank)):
        grad[at] += (weight + weight) * (factor[at] - factor[at + rank])
    for at in range(max(top, 1) * rank, min(bottom * rank, grad.size)):
        grad[at] += (weight + weight) * (factor[at] - factor[at - rank])
