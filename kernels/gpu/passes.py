"""The forward and backward passes over a batch, shared by the Tucker and CP ops and by training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu.contraction import Model, locate, score
from fasttucker.kernels.gpu.gradients import accumulate, flush, own_copy
from fasttucker.kernels.gpu.launch import (
    accumulator_dtype,
    exact_precision,
    launch,
    load_widened,
    matmul_precision,
    tile_count,
    zeros_for,
)
from fasttucker.kernels.gpu.plan import BLOCK, Plan, Roles, plan_for, reduced_height, roles_for

# Enough to fill the largest GPU several times. Beyond it programs loop, and so add less often.
MOST_PROGRAMS = 2048
# One compiled kernel serves every batch size and index layout.
BATCH_ARGUMENTS = ["indices", "entry_stride", "mode_stride", "count", "slopes", "targets"]


@triton.jit
def block_entries(block: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return block.to(tl.int64) * PLAN.block + tl.arange(0, PLAN.block)[:, None]


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _forward_kernel(
    output: tl.tensor,
    model: Model,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    entries = block_entries(tl.program_id(0), PLAN)
    rows, live = locate(model, indices, entry_stride, mode_stride, entries, count, PLAN)
    tl.store(output + entries, score(model, rows, live, PLAN), mask=entries < count)
    tl.device_assert(live | (entries >= count), "fasttucker: an index is out of range")


@triton.jit
def _backward_role(
    gradient: tl.tensor,
    slopes: tl.tensor,
    model: Model,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    NUMBER: tl.constexpr,
    ROLES: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    ROLE: tl.constexpr = ROLES.each[NUMBER]
    part = tl.program_id(0) - ROLE.first
    if (part >= 0) & (part < ROLE.programs):
        target = own_copy(gradient, model, ROLE, ROLES, PLAN)
        total = zeros_for(target, ROLE.height, ROLE.tile)
        block = tl.program_id(1).to(tl.int64)
        while block * PLAN.block < count:
            entries = block_entries(block, PLAN)
            rows, live = locate(model, indices, entry_stride, mode_stride, entries, count, PLAN)
            slope = load_widened(slopes + entries, live)
            total = accumulate(
                total, target, model, entries, rows, live, slope, part, ROLE, ROLES, PLAN
            )
            block += tl.num_programs(1)
        flush(total, target, model, part, ROLE, PLAN)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _backward_kernel(
    gradients: tl.tuple,
    slopes: tl.tensor,
    model: Model,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    ROLES: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """The grid is (tiles of all gradients, shares of the batch)."""
    for role in tl.static_range(len(gradients)):
        _backward_role(
            gradients[role], slopes, model, indices, entry_stride, mode_stride, count,
            role, ROLES, PLAN,
        )  # fmt: skip


class Batch:
    """A model and the entries to score, arranged for the kernels."""

    def __init__(
        self,
        indices: Tensor | None,
        factors: Sequence[Tensor],
        core: Tensor | None = None,
        bias: Tensor | None = None,
        row_biases: Sequence[Tensor] = (),
        nonnegative: bool = False,
    ) -> None:
        self.first = factors[0]
        self.indices = indices
        self.count = (self.first if indices is None else indices).shape[0]
        self.blocks = tile_count(self.count, BLOCK)
        sizes, ranks = zip(*(factor.shape for factor in factors), strict=True)
        self.sizes = () if indices is None else sizes
        model = Model(tuple(factors), self.sizes, core, bias, tuple(row_biases))
        strides = (0, 0) if indices is None else indices.stride()
        self.arguments = (model, indices, *strides, self.count)
        precision = matmul_precision(self.first.dtype)
        self.plan: Plan = plan_for(ranks, core is not None, precision, nonnegative)

    def roles(self, needs: Sequence[bool]) -> Roles:
        """`needs` has a flag for each of (*factors, core, bias, *row_biases)."""
        heights = tuple(map(reduced_height, self.sizes)) or None
        deterministic = torch.are_deterministic_algorithms_enabled()
        precision = exact_precision(self.first.dtype)
        return roles_for(self.plan, tuple(needs), heights, deterministic, precision)

    def options_for(self, roles: Roles) -> dict[str, Any]:
        return {"ROLES": roles, "maxnreg": self.plan.register_limit}

    def launch(self, kernel: Any, grid: tuple[int, ...], *leading: Any, **options: Any) -> None:
        launch(kernel, grid, self.first, *leading, *self.arguments, PLAN=self.plan, **options)

    def forward(self) -> Tensor:
        output = self.first.new_empty(self.count)
        # Triton compiles device assertions only with `debug`.
        self.launch(_forward_kernel, (self.blocks,), output, debug=self.indices is not None)
        return output

    def backward(
        self, grad: Tensor, shapes: Sequence[Sequence[int]], needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """A gradient of each given shape that is needed."""
        dtype = accumulator_dtype(self.first.dtype)
        sums = [self.first.new_zeros(shape, dtype=dtype) for shape in compress(shapes, needs)]
        self.add_gradients(sums, grad.contiguous(), self.roles(needs))
        gradients = (total.to(self.first.dtype) for total in sums)
        return [next(gradients) if needed else None for needed in needs]

    def add_gradients(self, gradients: Sequence[Tensor], slopes: Tensor, roles: Roles) -> None:
        """Add to one gradient for each role, given the slope of the loss at each entry's score."""
        if roles.each and self.count:
            shares = min(self.blocks, tile_count(MOST_PROGRAMS, roles.programs))
            with self.destinations(gradients, roles, shares) as buffers:
                grid = (roles.programs, shares)
                self.launch(_backward_kernel, grid, buffers, slopes, **self.options_for(roles))

    @contextmanager
    def destinations(
        self, gradients: Sequence[Tensor], roles: Roles, shares: int
    ) -> Iterator[tuple[Tensor, ...]]:
        """Where a kernel writes `gradients`.

        In deterministic mode no two programs may add to one address, so they get buffers of their
        own, which torch then sums in a fixed order.
        """
        if not roles.deterministic:
            yield tuple(gradients)
            return
        buffers = tuple(
            gradient.new_zeros(shares, *gradient.shape)
            if role.write == "reduce"
            else gradient.new_zeros(self.count, *gradient.shape[1:])
            for gradient, role in zip(gradients, roles.each, strict=True)
        )
        yield buffers
        for gradient, buffer, role in zip(gradients, buffers, roles.each, strict=True):
            if role.write == "reduce":
                gradient += buffer.sum(0)
            elif self.indices is None:
                gradient += buffer
            else:
                gradient.index_add_(0, self.indices[:, role.mode], buffer)
