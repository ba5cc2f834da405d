"""The gradient of a training step: score, loss and backward pass, in one launch where that pays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu.contraction import Model, locate, score
from fasttucker.kernels.gpu.gradients import accumulate, flush, own_copy
from fasttucker.kernels.gpu.launch import zeros_for
from fasttucker.kernels.gpu.losses import loss_and_slope
from fasttucker.kernels.gpu.passes import BATCH_ARGUMENTS, Batch, block_entries
from fasttucker.kernels.gpu.plan import WIDEST_TILE, Roles

# Up to this many programs run at once on a large GPU. Each can then work out its own block's
# slopes at no cost in time, which saves a launch.
ONE_WAVE = 256


class Objective(NamedTuple):
    """`losses` gathers each position's loss over the steps, so that no two programs share a sum.

    `owners`, if not empty, has a table for each mode that receives, for each row in the batch,
    the position of one entry that uses it. `weights` is None, or one for each entry of the batch.
    """

    scale: Any
    losses: Any
    owners: Any
    weights: Any = None


@triton.jit
def _slopes(
    targets: tl.tensor,
    objective: Objective,
    model: Model,
    entries: tl.tensor,
    rows: tl.tuple,
    live: tl.tensor,
    records: tl.tensor,
    count: tl.tensor,
    LOSS: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The slope of the batch's mean loss at each entry's score."""
    expected = tl.load(targets + entries, mask=live, other=0.0)
    scale = tl.load(objective.scale)
    predictions = score(model, rows, live, PLAN)
    SQUASHED: tl.constexpr = model.core is not None and LOSS != "logistic"
    if SQUASHED:
        predictions = 1 / (1 + tl.exp(-predictions))
    losses, slopes = loss_and_slope(predictions, expected, scale, LOSS)
    if SQUASHED:
        slopes *= predictions * (1 - predictions)
    if objective.weights is not None:
        weights = tl.load(objective.weights + entries, mask=live, other=0.0)
        losses *= weights
        slopes *= weights
    if records:
        tl.atomic_add(objective.losses + entries, losses.to(tl.float64), mask=live, sem="relaxed")
        for mode in tl.static_range(len(objective.owners)):
            tl.store(objective.owners[mode] + rows[mode], entries.to(tl.int32), mask=live)
    return tl.where(live, slopes / count.to(slopes.dtype), 0.0)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _slopes_kernel(
    slopes: tl.tensor,
    targets: tl.tensor,
    objective: Objective,
    model: Model,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    LOSS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    entries = block_entries(tl.program_id(0), PLAN)
    rows, live = locate(model, indices, entry_stride, mode_stride, entries, count, PLAN)
    slope = _slopes(targets, objective, model, entries, rows, live, True, count, LOSS, PLAN)
    tl.store(slopes + entries, slope, mask=live)


@triton.jit
def _step_role(
    gradient: tl.tensor,
    model: Model,
    entries: tl.tensor,
    rows: tl.tuple,
    live: tl.tensor,
    slopes: tl.tensor,
    NUMBER: tl.constexpr,
    ROLES: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    ROLE: tl.constexpr = ROLES.each[NUMBER]
    part = tl.program_id(0) - ROLE.first
    if (part >= 0) & (part < ROLE.programs):
        target = own_copy(gradient, model, ROLE, ROLES, PLAN)
        total = zeros_for(target, ROLE.height, ROLE.tile)
        total = accumulate(
            total, target, model, entries, rows, live, slopes, part, ROLE, ROLES, PLAN
        )
        flush(total, target, model, part, ROLE, PLAN)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _step_kernel(
    gradients: tl.tuple,
    targets: tl.tensor,
    objective: Objective,
    model: Model,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    LOSS: tl.constexpr,
    ROLES: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """The grid is (tiles of all gradients, blocks of the batch)."""
    entries = block_entries(tl.program_id(1), PLAN)
    rows, live = locate(model, indices, entry_stride, mode_stride, entries, count, PLAN)
    records = tl.program_id(0) == 0
    slope = _slopes(targets, objective, model, entries, rows, live, records, count, LOSS, PLAN)
    for role in tl.static_range(len(gradients)):
        _step_role(gradients[role], model, entries, rows, live, slope, role, ROLES, PLAN)


def add_loss_gradients(
    gradients: Sequence[Tensor],
    roles: Roles,
    batch: Batch,
    targets: Tensor,
    objective: Objective,
    loss: str,
    slopes: Tensor,
) -> None:
    """Add the gradients of the batch's mean loss. `slopes` is scratch space, a value per entry."""
    # Both passes over a core's widest tiles do not fit in one kernel's registers.
    wide = batch.plan.others and WIDEST_TILE in batch.plan.tiles
    if not wide and 0 < roles.programs * batch.blocks <= ONE_WAVE:
        with batch.destinations(gradients, roles, batch.blocks) as buffers:
            grid = (roles.programs, batch.blocks)
            batch.launch(
                _step_kernel,
                grid,
                buffers,
                targets,
                objective,
                LOSS=loss,
                **batch.options_for(roles),
            )
    else:
        batch.launch(_slopes_kernel, (batch.blocks,), slopes, targets, objective, LOSS=loss)
        batch.add_gradients(gradients, slopes, roles)
