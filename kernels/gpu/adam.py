"""Adam for all of a model's parameters in one launch, dense or by the rows of a batch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels import spec
from fasttucker.kernels.gpu.launch import launch
from fasttucker.kernels.gpu.losses import sign
from fasttucker.kernels.gpu.sinks import Sink
from fasttucker.kernels.gpu.tiles import load_widened, tile_count

BLOCK = 256
MEAN_DECAY, VARIANCE_DECAY = map(tl.constexpr, spec.ADAM_BETAS)
EPSILON = tl.constexpr(spec.ADAM_EPSILON)


class Slot(NamedTuple):
    """A parameter and its state. `gradient` is zero between steps, in copies `stride` apart."""

    parameter: Any
    gradient: Any
    stride: int
    mean: Any
    variance: Any


@dataclass(frozen=True)
class Layout:
    """Slot i follows the batch's rows of `modes[i]`, `widths[i]` wide; mode −1 means dense."""

    modes: tuple[int, ...]
    widths: tuple[int, ...]
    copies: tuple[int, ...]
    order: int
    nonnegative: bool
    block: int = BLOCK


@triton.jit
def _update(
    slot: Slot,
    cells: tl.tensor,
    mask: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    COPIES: tl.constexpr,
    SPARSE: tl.constexpr,
    NONNEGATIVE: tl.constexpr,
) -> None:
    parameter = load_widened(slot.parameter + cells, mask)
    gradient = load_widened(slot.gradient + cells, mask)
    for copy in tl.static_range(1, COPIES):
        gradient += load_widened(slot.gradient + copy * slot.stride + cells, mask)
    mean = load_widened(slot.mean + cells, mask)
    variance = load_widened(slot.variance + cells, mask)
    # In float32, 1 − 0.999 would be wrong in its fifth digit.
    mean_correction = (1 - tl.load(decays)).to(mean.dtype)
    root_correction = tl.sqrt((1 - tl.load(decays + 1)).to(mean.dtype))
    if NONNEGATIVE:
        gradient *= sign(parameter)
    gradient += 2 * tl.load(rates + 1) * parameter
    mean += (gradient - mean) * (1 - MEAN_DECAY)
    variance += (gradient * gradient - variance) * (1 - VARIANCE_DECAY)
    # SparseAdam adds epsilon before the bias correction, and Adam after it.
    if SPARSE:
        spread = (tl.sqrt(variance) + EPSILON) / root_correction
    else:
        spread = tl.sqrt(variance) / root_correction + EPSILON
    parameter -= tl.load(rates) / mean_correction * (mean / spread)
    # The thread that stores a cell need not be the one that loaded it.
    tl.debug_barrier()
    tl.store(slot.parameter + cells, parameter, mask=mask)
    for copy in tl.static_range(COPIES):
        tl.store(slot.gradient + copy * slot.stride + cells, 0.0, mask=mask)
    tl.store(slot.mean + cells, mean, mask=mask)
    tl.store(slot.variance + cells, variance, mask=mask)


@triton.jit
def _owned_cells(
    cells: tl.tensor,
    mask: tl.tensor,
    indices: tl.tensor,
    owners: tl.tuple,
    NUMBER: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From cells of the batch's rows to cells of the table. Only a row's owner updates it."""
    MODE: tl.constexpr = LAYOUT.modes[NUMBER]
    WIDTH: tl.constexpr = LAYOUT.widths[NUMBER]
    entries = cells // WIDTH
    rows = tl.load(indices + entries * LAYOUT.order + MODE, mask=mask, other=0)
    owner = tl.load(owners[MODE] + rows, mask=mask, other=-1)
    return rows.to(tl.int64) * WIDTH + cells % WIDTH, owner == entries


@triton.jit(do_not_specialize=["indices", "step"])
def _adam_kernel(
    slots: tl.tuple,
    firsts: tl.tuple,
    lengths: tl.tuple,
    owners: tl.tuple,
    indices: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    step: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """Slot i has `lengths[i]` cells to update, and the programs from `firsts[i]` on."""
    for number in tl.static_range(len(slots)):
        start = (tl.program_id(0) - firsts[number]).to(tl.int64) * LAYOUT.block
        if (start >= 0) & (start < lengths[number]):
            cells = start + tl.arange(0, LAYOUT.block)
            mask = cells < lengths[number]
            if LAYOUT.modes[number] >= 0:
                cells, mask = _owned_cells(cells, mask, indices, owners, number, LAYOUT)
            _update(
                slots[number], cells, mask, rates, decays + 2 * step, LAYOUT.copies[number],
                LAYOUT.modes[number] >= 0, LAYOUT.nonnegative,
            )  # fmt: skip


class Adam:
    """`torch.optim.Adam` with an L2 term, or `SparseAdam` for a parameter whose mode is not −1.

    With `nonnegative`, the gradients that it is given are by the parameters' absolute values.
    """

    def __init__(
        self,
        trained: Sequence[tuple[Tensor, Sink, int]],
        score: spec.Score,
        settings: spec.StepSettings,
        decays: Tensor,
    ) -> None:
        """`trained` has each parameter, its gradient and its mode.

        `decays` has a row for each step of a run: the betas to the power of Adam's step count.
        It is on the device, where the frozen arguments of a CUDA graph can see it change.
        """
        self.slots = tuple(
            Slot(
                parameter,
                sink.cells,
                sink.stride,
                *(sink.cells.new_zeros(parameter.shape) for _ in range(2)),
            )
            for parameter, sink, _ in trained
        )
        self._layout = Layout(
            modes=tuple(mode for _, _, mode in trained),
            widths=tuple(1 if mode < 0 else math.prod(p.shape[1:]) for p, _, mode in trained),
            copies=tuple(sink.copies for _, sink, _ in trained),
            order=len(score.factors),
            nonnegative=score.nonnegative,
        )
        # Triton would round Python's floats to float32.
        self._rates = self.slots[0].mean.new_tensor([settings.lr, settings.l2])
        self._decays = decays

    def step(self, step: int, indices: Tensor, owners: tuple[Tensor, ...]) -> None:
        """Take the run's step of that number, counted from 0, and clear the gradients."""
        layout = self._layout
        lengths = tuple(
            slot.parameter.numel() if mode < 0 else indices.shape[0] * width
            for slot, mode, width in zip(self.slots, layout.modes, layout.widths, strict=True)
        )
        *firsts, programs = itertools.accumulate((tile_count(n, BLOCK) for n in lengths), initial=0)
        tables = self.slots, tuple(firsts), lengths, owners, indices
        launch(
            _adam_kernel,
            (programs,),
            indices,
            (*tables, self._rates, self._decays, step),
            (layout,),
        )
