"""An epoch's order of entries, and the fixed buffers from which a run of steps reads them."""

from collections.abc import Iterator

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu.entries import block_entries
from fasttucker.kernels.gpu.launch import launch
from fasttucker.kernels.gpu.tiles import tile_count
from fasttucker.kernels.spec import ADAM_BETAS, StepSettings

BLOCK = tl.constexpr(256)
# A run is one CUDA graph. So few steps are quick to record, and enough to hide the launch of one.
RUN_STEPS = 64
RUN_ENTRIES = 2**22


@triton.jit(do_not_specialize=["order", "count", "earlier_steps"])
def _stage_kernel(
    staged: tl.tuple,
    planes: tl.tuple,
    order: tl.tensor,
    count: tl.tensor,
    decays: tl.tensor,
    log_betas: tl.tensor,
    earlier_steps: tl.tensor,
    WIDTHS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    places = block_entries(tl.program_id(0), BLOCK)
    live = places < count
    entries = tl.load(order + places, mask=live, other=0).to(tl.int64)
    for plane in tl.static_range(len(planes)):
        for column in tl.static_range(WIDTHS[plane]):
            values = tl.load(planes[plane] + entries * WIDTHS[plane] + column, mask=live)
            tl.store(staged[plane] + places * WIDTHS[plane] + column, values, mask=live)
    steps = (earlier_steps + places // 2 + 1).to(tl.float64)
    powers = tl.exp(steps * tl.load(log_betas + places % 2))
    tl.store(decays + places, powers, mask=places < 2 * STEPS)


class Stage:
    """All entries on the device. `decays` has Adam's betas to the power of each staged step."""

    def __init__(
        self, indices: np.ndarray, values: np.ndarray, place: Tensor, settings: StepSettings
    ) -> None:
        self._settings = settings
        self.total = len(values)
        self.batch_size = min(settings.batch_size, self.total)
        self.run_steps = min(RUN_STEPS, tile_count(RUN_ENTRIES, self.batch_size))
        self.indices = torch.tensor(np.ascontiguousarray(indices), device=place.device)
        targets_and_weights = (np.ascontiguousarray(x) for x in np.atleast_2d(values.T))
        self._planes = self.indices, *map(place.new_tensor, targets_and_weights)
        room = self.run_steps * self.batch_size
        self._staged = tuple(torch.empty_like(plane[:room]) for plane in self._planes)
        self._log_betas = place.new_tensor(np.log(ADAM_BETAS), dtype=torch.float64)
        self.decays = self._log_betas.new_empty(self.run_steps, 2)
        self._generator = torch.Generator(place.device)

    def order(self, epoch: int, keys: Tensor | None) -> Tensor:
        """The epoch's entries, with each batch sorted by their `keys` if there are any."""
        dtype = torch.int32 if self.total < 2**31 else torch.int64
        device = self.indices.device
        if self._settings.shuffle:
            seeds = np.random.SeedSequence([self._settings.seed, epoch])
            self._generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
            order = torch.randperm(
                self.total, generator=self._generator, dtype=dtype, device=device
            )
        else:
            order = torch.arange(self.total, dtype=dtype, device=device)
        if keys is None:
            return order
        # One sort serves all batches, since a key is less than the batch's size.
        places = torch.arange(self.total, dtype=dtype, device=device)
        return order[(places - places % self.batch_size + keys[order]).argsort()]

    def fill(self, order: Tensor, earlier_steps: int) -> None:
        """Stage these entries, which are at most a run's."""
        arguments = self._staged, self._planes, order, len(order), self.decays, self._log_betas
        widths = self.indices.shape[1], 1, 1
        grid = (tile_count(len(order), BLOCK.value),)
        launch(_stage_kernel, grid, order, (*arguments, earlier_steps), (widths, self.run_steps))

    def batches(self, count: int) -> Iterator[tuple[Tensor, ...]]:
        """The indices, the targets and any weights of each batch in the first `count` entries."""
        return zip(*(plane[:count].split(self.batch_size) for plane in self._staged), strict=True)
