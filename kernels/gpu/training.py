"""Fused training: the data stays on the device, and the steps replay as CUDA graphs."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from fasttucker.kernels.gpu.adam import Adam
from fasttucker.kernels.gpu.launch import accumulator_dtype, tile_count
from fasttucker.kernels.gpu.passes import Batch
from fasttucker.kernels.gpu.replay import replayer_for
from fasttucker.kernels.gpu.smoothness import add_smoothness_gradient
from fasttucker.kernels.gpu.step import Objective, add_loss_gradients
from fasttucker.kernels.spec import Score, StepSettings

# A longer epoch replays one graph many times, which bounds the time and memory of a capture.
GRAPH_STEPS = 256
GRAPH_ENTRIES = 1 << 22


def can_train(score: Score) -> bool:
    return score.family in ("tucker", "cp") and score.graphs is None


class FusedTrainer:
    """A `spec.Trainer`. Each run of steps reads its entries from one fixed staging buffer."""

    def __init__(
        self, score: Score, indices: np.ndarray, values: np.ndarray, settings: StepSettings
    ) -> None:
        first = score.factors[0]
        device, dtype = first.device, accumulator_dtype(first.dtype)
        self._score, self._settings = score, settings
        self._indices = torch.tensor(np.ascontiguousarray(indices), device=device)
        planes = np.ascontiguousarray(np.atleast_2d(values.T))  # The targets, and any weights.
        self._values = torch.tensor(planes, dtype=dtype, device=device)

        self._batch_size = min(settings.batch_size, len(values))
        run_steps = min(GRAPH_STEPS, tile_count(GRAPH_ENTRIES, self._batch_size))
        self._staged_indices = torch.empty_like(self._indices[: run_steps * self._batch_size])
        self._staged_values = torch.empty_like(self._values[:, : run_steps * self._batch_size])
        self._slopes = self._values.new_empty(self._batch_size)
        self._objective = Objective(
            scale=self._values.new_tensor([settings.loss_scale]),
            losses=self._values.new_zeros(self._batch_size, dtype=torch.float64),
            owners=tuple(self._indices.new_zeros(len(f)) for f in score.factors if settings.sparse),
        )

        modes = range(len(score.factors)) if settings.sparse else [-1] * len(score.factors)
        self._core, self._bias = score.shared or (None, None)
        candidates = [
            *zip(score.factors, modes, strict=True),
            (self._core, -1),
            (self._bias, -1),
            *zip(score.row_tables, modes, strict=False),
        ]
        self._needs = [tensor is not None and tensor.requires_grad for tensor, _ in candidates]
        trained = [(t, mode) for t, mode in candidates if t is not None and t.requires_grad]
        self._adam = Adam(
            [t for t, _ in trained], [mode for _, mode in trained], score, settings, run_steps
        )
        self._smoothed = [
            (slot, self._values.new_tensor([weight]))
            for factor, weight in zip(score.factors, settings.smoothness, strict=False)
            for slot in self._adam.slots
            if weight and slot.parameter is factor
        ]
        self._generator = torch.Generator(device)
        self._replayer = replayer_for(first)

    def state(self) -> dict[str, Tensor]:
        slots = list(enumerate(self._adam.slots))
        return {
            **{f"mean.{number}": slot.mean for number, slot in slots},
            **{f"variance.{number}": slot.variance for number, slot in slots},
        }

    @torch.no_grad()
    def run_epoch(self, epoch: int) -> float:
        total, run_length = len(self._indices), len(self._staged_indices)
        order = self._order(epoch)
        earlier_steps = epoch * tile_count(total, self._batch_size)
        self._objective.losses.zero_()
        for start in range(0, total, run_length):
            chosen = order[start : start + run_length]
            count = len(chosen)
            torch.index_select(self._indices, 0, chosen, out=self._staged_indices[:count])
            for plane, staged in zip(self._values, self._staged_values, strict=True):
                torch.index_select(plane, 0, chosen, out=staged[:count])
            self._adam.start_run(earlier_steps + start // self._batch_size)
            # Deterministic steps allocate and sort through torch, which a capture may not do.
            if self._replayer is None or torch.are_deterministic_algorithms_enabled():
                self._run_steps(count)
            else:
                self._replayer.run(count, partial(self._run_steps, count))
        return self._objective.losses.sum().item() / total

    def _order(self, epoch: int) -> Tensor:
        total, device = len(self._indices), self._values.device
        dtype = torch.int32 if total < 2**31 else torch.int64
        if not self._settings.shuffle:
            return torch.arange(total, dtype=dtype, device=device)
        seeds = np.random.SeedSequence([self._settings.seed, epoch])
        self._generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
        return torch.randperm(total, generator=self._generator, dtype=dtype, device=device)

    def _run_steps(self, count: int) -> None:
        """Train on the first `count` staged entries."""
        score = self._score
        gradients = [slot.gradient for slot in self._adam.slots]
        batches = zip(
            self._staged_indices[:count].split(self._batch_size),
            self._staged_values[:, :count].split(self._batch_size, dim=1),
            strict=True,
        )
        for step, (indices, (targets, *weights)) in enumerate(batches):
            objective = self._objective._replace(weights=weights[0] if weights else None)
            batch = Batch(
                indices, score.factors, self._core, self._bias, score.row_tables, score.nonnegative
            )
            roles = batch.roles(self._needs)
            add_loss_gradients(
                gradients, roles, batch, targets, objective, self._settings.loss, self._slopes
            )
            for slot, weight in self._smoothed:
                add_smoothness_gradient(slot.gradient, slot.parameter, weight, score.nonnegative)
            self._adam.step(step, indices, objective.owners)
