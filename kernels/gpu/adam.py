"""Adam for all of a model's parameters in one launch, dense or by the rows of a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels import spec
from fasttucker.kernels.gpu.launch import accumulator_dtype, launch, load_widened, tile_count
from fasttucker.kernels.gpu.losses import sign

BLOCK = 256
MEAN_DECAY, VARIANCE_DECAY = map(tl.constexpr, spec.ADAM_BETAS)
LOG_MEAN_DECAY, LOG_VARIANCE_DECAY = (tl.constexpr(math.log(beta)) for beta in spec.ADAM_BETAS)
EPSILON = tl.constexpr(spec.ADAM_EPSILON)


class Slot(NamedTuple):
    """A parameter and its state. `gradient` is zero between steps."""

    parameter: Any
    gradient: Any
    mean: Any
    variance: Any


@dataclass(frozen=True)
class Layout:
    """Slot i follows the batch's rows of `modes[i]`, `widths[i]` wide, or is dense if that is −1."""

    modes: tuple[int, ...]
    widths: tuple[int, ...]
    order: int
    nonnegative: bool
    block: int = BLOCK


@triton.jit
def _update(
    slot: Slot,
    cells: tl.tensor,
    mask: tl.tensor,
    rates: tl.tensor,
    step: tl.tensor,
    SPARSE: tl.constexpr,
    NONNEGATIVE: tl.constexpr,
) -> None:
    parameter = load_widened(slot.parameter + cells, mask)
    gradient = load_widened(slot.gradient + cells, mask)
    mean = load_widened(slot.mean + cells, mask)
    variance = load_widened(slot.variance + cells, mask)
    # In float32, 1 − 0.999 would be wrong in its fifth digit.
    mean_correction = (1 - tl.exp(step * LOG_MEAN_DECAY)).to(mean.dtype)
    root_correction = tl.sqrt((1 - tl.exp(step * LOG_VARIANCE_DECAY)).to(mean.dtype))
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
    tl.store(slot.gradient + cells, 0.0, mask=mask)
    tl.store(slot.mean + cells, mean, mask=mask)
    tl.store(slot.variance + cells, variance, mask=mask)


@triton.jit(do_not_specialize=["indices", "steps_ahead"])
def _adam_kernel(
    slots: tl.tuple,
    firsts: tl.tuple,
    lengths: tl.tuple,
    owners: tl.tuple,
    indices: tl.tensor,
    rates: tl.tensor,
    clock: tl.tensor,
    steps_ahead: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """Slot i has `lengths[i]` cells to update, and the programs from `firsts[i]` on."""
    step = tl.load(clock) + steps_ahead.to(tl.float64)
    for number in tl.static_range(len(slots)):
        start = (tl.program_id(0) - firsts[number]).to(tl.int64) * LAYOUT.block
        if (start >= 0) & (start < lengths[number]):
            cells = start + tl.arange(0, LAYOUT.block)
            mask = cells < lengths[number]
            if LAYOUT.modes[number] >= 0:
                # Of the entries that share a row, only its owner updates it.
                entries = cells // LAYOUT.widths[number]
                rows = tl.load(indices + entries * LAYOUT.order + LAYOUT.modes[number], mask=mask)
                mask &= tl.load(owners[LAYOUT.modes[number]] + rows, mask=mask) == entries
                cells = rows.to(tl.int64) * LAYOUT.widths[number] + cells % LAYOUT.widths[number]
            _update(
                slots[number], cells, mask, rates, step,
                LAYOUT.modes[number] >= 0, LAYOUT.nonnegative,
            )  # fmt: skip


class Adam:
    """`torch.optim.Adam` with an L2 term, or `SparseAdam` for a parameter whose mode is not −1.

    With `nonnegative`, the gradients that it is given are by the parameters' absolute values.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        modes: Sequence[int],
        model: spec.Score,
        settings: spec.StepSettings,
    ) -> None:
        first = model.factors[0]
        dtype = accumulator_dtype(first.dtype)
        self.slots = tuple(
            Slot(parameter, *(torch.zeros_like(parameter, dtype=dtype) for _ in range(3)))
            for parameter in parameters
        )
        widths = tuple(
            1 if mode < 0 else math.prod(parameter.shape[1:])
            for parameter, mode in zip(parameters, modes, strict=True)
        )
        self._layout = Layout(tuple(modes), widths, len(model.factors), model.nonnegative)
        # Triton would round Python's floats to float32, and a CUDA graph would freeze the clock.
        self._rates = first.new_tensor([settings.lr, settings.l2], dtype=dtype)
        self.clock = first.new_zeros(1, dtype=torch.float64)

    def step(self, steps_ahead: int, indices: Tensor, owners: tuple[Tensor, ...]) -> None:
        """Take step number `clock + steps_ahead`, counted from 1, and clear the gradients."""
        layout = self._layout
        firsts, lengths, programs = [], [], 0
        for slot, mode, width in zip(self.slots, layout.modes, layout.widths, strict=True):
            firsts.append(programs)
            lengths.append(slot.parameter.numel() if mode < 0 else len(indices) * width)
            programs += tile_count(lengths[-1], BLOCK)
        launch(
            _adam_kernel, (programs,), indices,
            self.slots, tuple(firsts), tuple(lengths), owners, indices,
            self._rates, self.clock, steps_ahead, layout,
        )  # fmt: skip
