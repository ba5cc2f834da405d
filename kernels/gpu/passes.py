"""The forward and backward passes over a batch, shared by the ops and by training."""

from collections.abc import Hashable, Sequence
from itertools import chain
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor

from fasttucker.kernels.gpu.entries import Head, Job
from fasttucker.kernels.gpu.launch import launch
from fasttucker.kernels.gpu.sinks import Shape, zeroed_sinks
from fasttucker.kernels.gpu.tiles import accumulator_dtype
from fasttucker.kernels.spec import refuse_out_of_range

Scratch = dict[Any, Any]
# Copies of a gradient paid at 680 entries a row. In a small batch, summing them costs more.
CROWDED_ROW = 400
CROWDED_BATCH = 2**15
LONGEST_COPIED = 2048
# The same for a parameter that each program adds to once.
CROWDED_WRITERS = 2048
LARGEST_COPIED = 8192


class Batch:
    """A job and its entries. What is in `scratch` lasts to the backward pass, or the next step."""

    def __init__(self, job: Job, indices: Tensor | None, scratch: Scratch | None) -> None:
        self.job = job
        self.indices = indices
        self.scratch = {} if scratch is None else scratch
        self.place: Tensor = job.parameters[0]
        self.count = (self.place if indices is None else indices).shape[0]
        if indices is not None and 0 in job.sizes:  # There is no row to stand in for a bad one.
            refuse_out_of_range(indices, job.sizes)
        self._strides = (0, 0) if indices is None else indices.stride()

    def buffer(self, name: str, size: int, zeroed: bool = False) -> Tensor:
        """Scratch space, the same for each call with this name and size."""
        if (name, size) not in self.scratch:
            make = self.place.new_zeros if zeroed else self.place.new_empty
            self.scratch[name, size] = make(size, dtype=accumulator_dtype(self.place.dtype))
        return self.scratch[name, size]

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        more: tuple[Any, ...],
        constants: tuple[Hashable, ...],
        **options: Hashable,
    ) -> None:
        job = self.job
        rest = self.indices, *self._strides, self.count, *more
        leaves = *job.parameters, *job.sizes, *job.head, *job.owners, *chain(*job.gradients), *rest
        # Triton compiles device assertions only with `debug`.
        asserts = not job.gradients and self.indices is not None
        launch(kernel, grid, self.place, (job, *rest), constants, leaves, debug=asserts, **options)


class Design:
    """One way to compute a score, with its tiles. Its kernels take it as a compile-time constant.

    Designs are cached and hashed by identity, which keeps a launch cheap. Triton's disk cache
    knows them by their `repr`, so each is a dataclass.
    """

    copies: ClassVar[int] = 32  # Of a crowded gradient.

    def run(self, batch: Batch) -> None:
        """Do the batch's job."""
        raise NotImplementedError

    def writers(self, count: int) -> int:
        """How many programs add to a cell of a parameter that all entries share."""
        return 1

    def sort_keys(self, indices: Tensor, sizes: Sequence[int]) -> Tensor | None:
        """What a training batch is best sorted by, if anything."""
        return None


def forward(
    design: Design,
    parameters: tuple[Any, ...],
    sizes: tuple[int, ...],
    indices: Tensor | None,
    sigmoid: bool = False,
    scratch: Scratch | None = None,
) -> Tensor:
    output = parameters[0].new_empty(sizes[0] if indices is None else indices.shape[0])
    design.run(Batch(Job(parameters, sizes, Head(int(sigmoid), output)), indices, scratch))
    return output


def backward(
    design: Design,
    job: Job,
    shapes: Sequence[Shape],
    needs: Sequence[bool],
    tables: int,
    indices: Tensor | None,
    scratch: Scratch | None = None,
) -> list[Tensor | None]:
    """The gradient of each parameter that `needs` one. Entries pick rows of the first `tables`."""
    place = job.parameters[0]
    needed = [shape if need else None for shape, need in zip(shapes, needs, strict=True)]
    sinks = sinks_for(
        design, place, needed, tables, job.head.upstream.shape[0], indices is not None
    )
    if any(sinks):
        batch = Batch(job._replace(gradients=sinks), indices, scratch)
        add_gradients(design, batch, tables, torch.are_deterministic_algorithms_enabled())
    totals = [s.total(shape) if s else None for s, shape in zip(sinks, shapes, strict=True)]
    if place.dtype.itemsize < 4:
        return [None if total is None else total.to(place.dtype) for total in totals]
    return totals


def sinks_for(
    design: Design,
    place: Tensor,
    shapes: Sequence[Shape | None],
    tables: int,
    count: int,
    indexed: bool = True,
) -> tuple[Any, ...]:
    copies: list[int | None] = [1] * len(shapes)
    if count >= CROWDED_BATCH and not torch.are_deterministic_algorithms_enabled():
        for number, shape in enumerate(shapes):
            if shape and number < tables:
                is_crowded = shape[0] <= min(LONGEST_COPIED, count // CROWDED_ROW)
            else:
                is_small = prod(shape or ()) <= LARGEST_COPIED
                is_crowded = is_small and design.writers(count) >= CROWDED_WRITERS
            copies[number] = design.copies if is_crowded else 1
    if not indexed:
        copies[:tables] = [None] * tables
    return zeroed_sinks(place, shapes, copies)


def add_gradients(design: Design, batch: Batch, tables: int, deterministic: bool) -> None:
    """In deterministic mode no two programs may add to one address.

    So each entry gets its own row of a table, and each program its own copy of anything else.
    Torch then sums those in a fixed order.
    """
    if not deterministic:
        design.run(batch)
        return
    sinks = batch.job.gradients
    shapes: list[Any] = [sink.cells.shape if sink else None for sink in sinks]
    shapes[:tables] = [shape and (batch.count, *shape[1:]) for shape in shapes[:tables]]
    copies = [None] * tables + [max(1, design.writers(batch.count))] * (len(sinks) - tables)
    private = zeroed_sinks(batch.place, shapes, copies)
    batch.job = batch.job._replace(gradients=private)
    design.run(batch)
    for number, (sink, part) in enumerate(zip(sinks, private, strict=True)):
        if sink and number < tables and batch.indices is not None:
            sink.cells.index_add_(0, batch.indices[:, number % len(batch.job.sizes)], part.cells)
        elif sink:
            sink.cells.add_(part.total(shapes[number]))
