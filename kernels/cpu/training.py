"""Fused training on the CPU."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fasttucker.kernels.cpu import memory
from fasttucker.kernels.cpu.entries import describe
from fasttucker.kernels.cpu.graph_encoder import GraphEncoder, encode
from fasttucker.kernels.cpu.jit import Plan
from fasttucker.kernels.cpu.layout import cp_layout, tucker_layout
from fasttucker.kernels.cpu.shuffle import Shuffler
from fasttucker.kernels.cpu.steps import no_encoder, train_steps
from fasttucker.kernels.cpu.threads import new_counters, run_tasks
from fasttucker.kernels.spec import LOSSES, Score, StepSettings

FAMILIES = ("tucker", "cp", "tgl")
_LEAST_SHARE_COST = 25_000  # Cycles; handing a phase to another core costs a few thousand.
_LEAST_PART_SIZE = 16_384
_CALL_COST = 200_000_000  # Cycles for one call, which cannot see Ctrl-C.


def _zeros_like_all(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if t is None else memory.aligned_zeros(t.shape, t.dtype) for t in tensors]


class FusedTrainer:
    """See `spec.Trainer`."""

    def __init__(
        self, score: Score, indices: np.ndarray, values: np.ndarray, settings: StepSettings
    ) -> None:
        self._score, self._settings, self._count = score, settings, len(values)
        self._batch_size = batch_size = min(settings.batch_size, self._count)
        first, shape = score.factors[0], tuple(len(factor) for factor in score.factors)
        if score.core is None:
            layout = cp_layout(len(shape), first.shape[1], first.dtype)
        else:
            layout = tucker_layout(shape, tuple(score.core.shape), batch_size, first.dtype)
        self._layout, real = layout, layout.plan.real
        params = self._arranged_parameters()
        trained = [p if p is not None and p.requires_grad else None for p in params]
        size = sum(param.numel() for param in trained if param is not None)

        encoder = GraphEncoder(score.factors, len(score.layers[0]), real) if score.layers else None
        shares = 1 if encoder else layout.shares(batch_size, _LEAST_SHARE_COST, size)
        parts = min(16, max(shares, size // _LEAST_PART_SIZE))
        self._phases = len(score.layers), shares, len(shape) + 1 if settings.sparse else parts
        grads = _zeros_like_all(trained * shares)
        self._moments = {"mean": _zeros_like_all(trained), "square": _zeros_like_all(trained)}
        scored = (encoder.outputs, encoder.output_grads) if encoder else (params, grads)
        marks = [memory.aligned_zeros((shape[mode],), torch.uint8) for mode in layout.modes]
        self._tables = params, grads, *self._moments.values(), *scored, marks
        self._directories = tuple(memory.directory(tensors) for tensors in self._tables)
        self._encoder, self._graphs = encoder, memory.directory(())
        self._smoothness = np.array([settings.smoothness[mode] for mode in layout.modes], float)
        self._plan = Plan(
            score=layout.plan.score,
            scoring=layout.plan,
            encode=encode if encoder else no_encoder,
            encoding=encoder.plan if encoder else 0,
            vectors=Plan(real=real, lanes=layout.plan.lanes),
            real=real,
            order=len(shape),
            ranks=layout.plan.ranks,
            row_biases=score.family == "cp",
        )
        self._scratch_bytes = max(
            layout.scratch_bytes,
            encoder.scratch_bytes if encoder else 4 * batch_size + 2 * memory.CACHE_LINE,
        )
        upkeep = 0 if settings.sparse else size * (10 if encoder else 2)
        step_cost = batch_size * (layout.entry_cost + 50) + upkeep + 2000
        self._steps_per_call = max(1, int(_CALL_COST / step_cost))
        seed = settings.seed if settings.shuffle else None
        self._shuffler = Shuffler(indices, values, first.dtype, batch_size, seed)

    def _arranged_parameters(self) -> list[Tensor | None]:
        """In the layout's order of modes. The core is a copy if that is not the model's."""
        score, modes = self._score, self._layout.modes
        factors = [score.factors[mode] for mode in modes]
        if score.core is None:
            return [*factors, *score.row_biases, *score.layers]
        self._core = score.core.detach().permute(modes)
        self._arranged_core = self._core.contiguous()
        core = self._arranged_core.detach().requires_grad_(score.core.requires_grad)
        return [*factors, core, score.bias]

    def state(self) -> dict[str, Tensor]:
        layout = "".join(map(str, self._layout.modes))  # Another CPU may choose another.
        return {
            f"{name}.{layout}.{number}": tensor
            for name, tensors in self._moments.items()
            for number, tensor in enumerate(tensors)
            if tensor is not None
        }

    def run_epoch(self, epoch: int) -> float:
        if not self._layout.is_natural:
            self._arranged_core.copy_(self._core)
        for param in self._score.parameters if self._score.nonnegative else ():
            param.detach().abs_()
        steps, schedule = -(-self._count // self._batch_size), self._score.graphs
        period = (schedule and schedule.every) or steps
        step, loss = 0, 0.0
        for window in range(self._shuffler.windows):
            indices, values = self._shuffler.take(epoch, window)
            side_jobs = [functools.partial(self._shuffler.prepare_after, epoch, window)]
            while len(values):
                if schedule and self._encoder and step % period == 0:
                    self._graphs = self._encoder.use_graphs(schedule.rebuild())
                end = min(self._steps_per_call, period - step % period) * self._batch_size
                losses = self._run(indices[:end], values[:end], epoch * steps + step, side_jobs)
                step, loss = step + len(losses), loss + float(losses.sum())
                indices, values, side_jobs = indices[end:], values[end:], []
        if not self._layout.is_natural:
            self._core.copy_(self._arranged_core)
        return loss / self._count

    def _run(
        self, indices: Tensor, values: Tensor, step: int, side_jobs: Sequence[Callable[[], None]]
    ) -> np.ndarray:
        """Each step's and share's summed loss."""
        settings, (_, shares, _) = self._settings, self._phases
        losses = np.empty((-(-len(values) // self._batch_size), shares))
        arguments = (
            self._plan,
            self._directories,
            self._graphs,
            describe(indices, self._layout.modes),
            memory.address(values),
            (self._batch_size, step, self._layout.chunk, *self._phases),
            (LOSSES.index(settings.loss), int(self._score.nonnegative), int(settings.sparse)),
            (float(settings.lr), float(settings.l2), float(settings.loss_scale)),
            self._smoothness,
            losses.reshape(-1),
            new_counters(),
        )

        def train() -> None:
            train_steps(*arguments, memory.scratch(self._scratch_bytes))

        # This thread starts on the steps, and the others join it after shuffling the next window.
        helpers = min(max(self._phases), torch.get_num_threads()) - 1
        jobs = [train, *side_jobs, *itertools.repeat(train, helpers)]
        run_tasks(lambda number: jobs[number](), len(jobs))
        return losses
