"""The CP score of a chunk of entries, and its gradients, with the rank along the vector lanes.

`params` and `grads` hold the factors and then any row biases. An empty gradient is not wanted.
"""

from typing import Any

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, carve, prefetch
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.scores.entries import BACKWARD, PREDICT, TRAIN, row_of
from fasttucker.kernels.cpu.train.losses import differentiate_loss


def cp_plan(order: int, rank: int, real: Any) -> Plan:
    lanes = simd.lanes_of(real)
    panel = 4 * lanes  # Longer rows are taken in pieces, so that they stay in registers.
    return Plan(
        score=cp_score,
        grouped=False,
        real=real,
        lanes=lanes,
        order=order,
        ranks=(rank,) * order,
        rank=rank,
        panel=panel,
        last_panel=(rank - 1) % panel + 1,
    )


def cp_scratch_bytes(plan: Plan, chunk: int) -> int:
    return 2 * (chunk * plan.real.bitwidth // 8 + CACHE_LINE)


@helper
def _row(plan: Any, params: Any, place: Any, mode: int, width: int) -> Any:
    """A piece of the entry's row in `mode`, or ones past the last mode."""
    entries, entry, at = place
    if mode >= plan.order:
        return simd.fill(plan.real(1), 1, width)
    return simd.load(params[mode], row_of(entries, entry, mode) * plan.rank + at, width)


@helper
def _score_piece(plan: Any, params: Any, place: Any, width: int) -> Any:
    product = _row(plan, params, place, 0, width)
    for mode in range(1, plan.order):
        product *= _row(plan, params, place, mode, width)
    return simd.total(product)


@helper
def _add_gradient(plan: Any, grads: Any, place: Any, mode: int, piece: Any) -> None:
    entries, entry, at = place
    if mode < plan.order and grads[mode].size:
        simd.add_to(grads[mode], row_of(entries, entry, mode) * plan.rank + at, piece)


@helper
def _differentiate_piece(
    plan: Any, params: Any, grads: Any, place: Any, slope: Any, width: int
) -> None:
    # Written out for six modes, so that each row is loaded once. LLVM folds the ones away.
    a, b = _row(plan, params, place, 0, width), _row(plan, params, place, 1, width)
    c, d = _row(plan, params, place, 2, width), _row(plan, params, place, 3, width)
    e, f = _row(plan, params, place, 4, width), _row(plan, params, place, 5, width)
    without_ab, without_cd = c * d * (e * f) * slope, a * b * (e * f) * slope
    without_ef = a * b * (c * d) * slope
    _add_gradient(plan, grads, place, 0, without_ab * b)
    _add_gradient(plan, grads, place, 1, without_ab * a)
    _add_gradient(plan, grads, place, 2, without_cd * d)
    _add_gradient(plan, grads, place, 3, without_cd * c)
    _add_gradient(plan, grads, place, 4, without_ef * f)
    _add_gradient(plan, grads, place, 5, without_ef * e)


@subroutine
def cp_score(
    plan: Any,
    task: int,
    params: Any,
    grads: Any,
    entries: Any,
    count: int,
    per_entry: Any,
    objective: Any,
    memory: Any,
) -> float:
    """Do `task` for `count` entries, adding to `grads`. Returns the summed loss when training."""
    scores = slopes = per_entry
    if task == TRAIN:
        scores, memory = carve(memory, count, plan.real)
        slopes, memory = carve(memory, count, plan.real)
    last = plan.rank - plan.last_panel
    biased_modes = params.size - plan.order
    if task != BACKWARD:
        for entry in range(count):
            score = _score_piece(plan, params, (entries, entry, last), plan.last_panel)
            for at in range(0, last, plan.panel):
                score += _score_piece(plan, params, (entries, entry, at), plan.panel)
            scores[entry] = score
            prefetch(entries[0], (entry + count) * entries[1])  # The next chunk's indices.
        for mode in range(biased_modes):
            for entry in range(count):
                scores[entry] += params[plan.order + mode][row_of(entries, entry, mode)]
    if task == PREDICT:
        return 0.0
    loss = 0.0
    if task == TRAIN:
        loss = differentiate_loss(objective, False, scores, per_entry, slopes, count)
    for entry in range(count):
        slope = slopes[entry]
        for at in range(0, last, plan.panel):
            _differentiate_piece(plan, params, grads, (entries, entry, at), slope, plan.panel)
        _differentiate_piece(plan, params, grads, (entries, entry, last), slope, plan.last_panel)
    for mode in range(biased_modes):
        bias_grad = grads[plan.order + mode]
        if bias_grad.size:
            for entry in range(count):
                bias_grad[row_of(entries, entry, mode)] += slopes[entry]
    return loss
