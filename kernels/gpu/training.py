"""Fused training: the data stays on the device, and the steps replay as CUDA graphs."""

from collections.abc import Hashable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu import gcn, passes
from fasttucker.kernels.gpu.adam import Adam
from fasttucker.kernels.gpu.entries import Head, Job
from fasttucker.kernels.gpu.graph_encoder import GraphEncoder, can_encode
from fasttucker.kernels.gpu.replay import Replayer
from fasttucker.kernels.gpu.sinks import zeroed_sinks
from fasttucker.kernels.gpu.smoothness import add_smoothness_gradient
from fasttucker.kernels.gpu.staging import Stage
from fasttucker.kernels.gpu.tiles import tile_count
from fasttucker.kernels.spec import LOSSES, Score, StepSettings


def _design(score: Score, batch_size: int) -> Any:
    return import_module(f"fasttucker.kernels.gpu.{score.family}").training_design(
        score, batch_size
    )


def can_train(score: Score) -> bool:
    """Unless a layer is too wide for a program's registers."""
    return _design(score, 1) is not None and (score.graphs is None or can_encode(score))


class FusedTrainer:
    """See `spec.Trainer`."""

    def __init__(
        self, score: Score, indices: np.ndarray, values: np.ndarray, settings: StepSettings
    ) -> None:
        first = score.factors[0].detach()
        sizes = tuple(len(factor) for factor in score.factors)
        self._score = score
        self._stage = Stage(indices, values, first, settings)
        self._design: passes.Design = _design(score, self._stage.batch_size)
        self._keys = self._design.sort_keys(self._stage.indices, sizes)
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._tables = len(score.factors) + len(score.row_tables)
        self._scratch: passes.Scratch = {}
        self._replayer = Replayer(first)

        parameters = (*score.factors, *score.row_tables, *score.shared)
        self._sinks = self._sinks_for(parameters)
        trained = [
            (
                parameter,
                sink,
                number % len(sizes) if settings.sparse and number < self._tables else -1,
            )
            for number, (parameter, sink) in enumerate(zip(parameters, self._sinks, strict=True))
            if sink
        ]
        self._adam = Adam(trained, score, settings, self._stage.decays)
        self._smoothed = [
            (sink.cells, factor, first.new_tensor([weight]))
            for sink, factor, weight in zip(
                self._sinks, score.factors, settings.smoothness, strict=False
            )
            if sink and weight
        ]
        head = Head(
            sigmoid=int(score.sigmoid and not LOSSES[settings.loss].takes_logits),
            loss=tl.constexpr(settings.loss),
            scale=first.new_tensor([settings.loss_scale]),
            sums=first.new_zeros(self._stage.batch_size, dtype=torch.float64),
        )
        owners = tuple(self._stage.indices.new_zeros(size) for size in sizes if settings.sparse)
        self._job = Job(parameters, sizes, head, self._sinks, owners)
        self._encoders: list[GraphEncoder] = []
        if score.graphs:
            self._encoders = list(map(GraphEncoder, score.factors, score.shared))
            self._job = self._job._replace(
                parameters=tuple(encoder.output for encoder in self._encoders),
                gradients=tuple(encoder.output_sink for encoder in self._encoders),
            )

    def _sinks_for(self, parameters: tuple[Any, ...]) -> tuple[Any, ...]:
        first = parameters[0]
        shapes = [p.shape if p is not None and p.requires_grad else None for p in parameters]
        if not self._score.graphs:
            return passes.sinks_for(
                self._design, first, shapes, self._tables, self._stage.batch_size
            )
        copies = [gcn.writers(len(f)) if self._deterministic else 1 for f in self._score.factors]
        return zeroed_sinks(first, shapes, [1] * self._tables + copies)

    def moments(self, param: Tensor) -> list[Tensor]:
        """Adam's two for a trained parameter."""
        (slot,) = (slot for slot in self._adam.slots if slot.parameter is param)
        return [slot.mean, slot.variance]

    def state(self) -> dict[str, Tensor]:
        slots = list(enumerate(self._adam.slots))
        return {
            **{f"mean.{number}": slot.mean for number, slot in slots},
            **{f"variance.{number}": slot.variance for number, slot in slots},
        }

    @torch.no_grad()
    def run_epoch(self, epoch: int) -> float:
        stage = self._stage
        schedule = self._score.graphs
        steps = tile_count(stage.total, stage.batch_size)
        period = (schedule and schedule.every) or steps
        order = stage.order(epoch, self._keys)
        self._job.head.sums.zero_()
        graphs: Hashable = None
        step = 0
        while step < steps:
            if schedule and step % period == 0:
                graphs = tuple(map(GraphEncoder.use_graph, self._encoders, schedule.rebuild()))
            taken = min(stage.run_steps, period - step % period)
            chosen = order[step * stage.batch_size : (step + taken) * stage.batch_size]
            stage.fill(chosen, epoch * steps + step)
            if self._deterministic:  # Torch sums the gradients then, which cannot be recorded.
                self._run_steps(len(chosen))
            else:
                self._replayer.run((len(chosen), graphs), partial(self._run_steps, len(chosen)))
            step += taken
        return self._job.head.sums.sum().item() / stage.total

    def _run_steps(self, count: int) -> None:
        """Train on the first `count` staged entries."""
        for step, (indices, targets, *weights) in enumerate(self._stage.batches(count)):
            for encoder in self._encoders:
                encoder.forward()
            head = self._job.head._replace(targets=targets, weights=weights[0] if weights else None)
            batch = passes.Batch(self._job._replace(head=head), indices, self._scratch)
            passes.add_gradients(self._design, batch, self._tables, self._deterministic)
            for mode, encoder in enumerate(self._encoders):
                encoder.backward(self._sinks[mode], self._sinks[self._tables + mode])
            for gradient, factor, weight in self._smoothed:
                add_smoothness_gradient(gradient, factor, weight, self._score.nonnegative)
            self._adam.step(step, indices, self._job.owners)
