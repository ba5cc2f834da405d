"""The buffers that kernels add gradients to."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu.tiles import accumulator_dtype, tile_count

Shape = Sequence[int]
# Copies start at multiples of this many values, which lets Triton use vector atomics.
ALIGNMENT = 16


class Sink(NamedTuple):
    """Program i adds to copy i mod `copies`, and the gradient is the sum of the copies.

    Copies spread the atomics on a small table. With one for each program, the result does not
    depend on the programs' order. If `copies` is None, each entry has a row of its own.
    """

    cells: Any
    copies: Any
    stride: Any

    def __bool__(self) -> bool:
        return self.cells is not None

    def total(self, shape: Shape) -> Tensor:
        return self.cells[:, : prod(shape)].sum(0).view(shape) if self.stride else self.cells


# A frozen parameter's. Triton 3.6 cannot compare a tuple that holds None with None.
NO_SINK = Sink(None, None, None)


def zeroed_sinks(
    place: Tensor, shapes: Sequence[Shape | None], copies: Sequence[int | None]
) -> tuple[Sink, ...]:
    """A sink for each shape, or `NO_SINK` for None, all cleared by one launch."""
    dtype = accumulator_dtype(place.dtype)
    sinks: list[Sink] = []
    for shape, count in zip(shapes, copies, strict=True):
        if shape is None:
            sinks.append(NO_SINK)
        elif count is None or count == 1:
            sinks.append(Sink(place.new_empty(*shape, dtype=dtype), count, 0))
        else:
            stride = tile_count(prod(shape), ALIGNMENT) * ALIGNMENT
            sinks.append(Sink(place.new_empty((count, stride), dtype=dtype), count, stride))
    if buffers := [cells for cells, _, _ in sinks if cells is not None]:
        torch._foreach_zero_(buffers)
    return tuple(sinks)


@triton.jit
def add(
    sink: Sink, program: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    """A frozen parameter has no sink, and the compiler then drops the work on its `values`."""
    if sink.cells is not None:
        cells = sink.cells + (program % sink.copies).to(tl.int64) * sink.stride + offsets
        tl.atomic_add(cells, values, mask=mask, sem="relaxed")


@triton.jit
def add_to_rows(
    sink: Sink,
    entries: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    PARTIAL: tl.constexpr = False,
) -> None:
    """Add each entry's values to its row of a table. With `PARTIAL`, more are to follow."""
    mask = live & (columns < WIDTH)
    if sink.cells is not None:
        if sink.copies is not None:
            add(sink, tl.program_id(0), rows * WIDTH + columns, values, mask)
        elif PARTIAL:
            tl.atomic_add(sink.cells + entries * WIDTH + columns, values, mask=mask, sem="relaxed")
        else:
            tl.store(sink.cells + entries * WIDTH + columns, values, mask=mask)
