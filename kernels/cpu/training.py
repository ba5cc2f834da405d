"""Fused training on the CPU."""

import dataclasses
import functools
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from torch import Tensor

from fasttucker.kernels.cpu.graphs.graph_encoder import GraphEncoder
from fasttucker.kernels.cpu.runtime import memory, simd
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.train.row_updates import RowUpdates
from fasttucker.kernels.cpu.train.shares import ownership, step_shares
from fasttucker.kernels.cpu.train.shuffle import Shuffler
from fasttucker.kernels.cpu.train.steps import (
    ENCODER,
    FIRST_LAYER,
    FIRST_LAYER_BACK,
    SCORE,
    train_steps,
)
from fasttucker.kernels.spec import LOSSES, Score, StepSettings

_LEAST_PART_SIZE = 2**17  # A table that fits one core's cache is best left there.
_LEAST_SHARED_GRAPH, _MOST_COPIED_GRAPH = 10_000, 2**19  # Parameters.
_CALL_COST = 200_000_000  # Cycles for one call, which cannot see Ctrl-C.


def _zeros_like_all(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if t is None else memory.aligned_zeros(t.shape, t.dtype) for t in tensors]


def _task_counts(score: Score, size: int, shares: int, sparse: bool) -> tuple[int, ...]:
    """For each phase of `steps`."""
    modes = len(score.factors) if score.graphs else 0
    layer_shares = 0 if not modes else 2 if size > _LEAST_SHARED_GRAPH else 1
    if sparse:
        parts = len(score.factors) + 1
    elif shares > 1:
        parts = shares  # Part i of the owner's table is then about the rows of share i.
    else:
        parts = min(16, max(1, layer_shares, size // _LEAST_PART_SIZE))
    copies = layer_shares if size < _MOST_COPIED_GRAPH else 1  # Of the factors' gradients.
    return modes, layer_shares, modes, shares, modes, (copies + 1) * modes, parts


@functools.cache
def _step_plan(windows: Plan) -> Plan:
    real, order = windows.real, windows.order
    return Plan(
        work=train_steps, windows=windows, real=real, lanes=simd.lanes_of(real), order=order
    )


def can_train(score: Score) -> bool:
    return True


class FusedTrainer:
    """See `spec.Trainer`."""

    def __init__(
        self, score: Score, indices: np.ndarray, values: np.ndarray, settings: StepSettings
    ) -> None:
        self._score, self._count = score, len(values)
        self._batch_size = batch_size = min(settings.batch_size, self._count)
        first, shape = score.factors[0], tuple(len(factor) for factor in score.factors)
        family = import_module(f"fasttucker.kernels.cpu.{score.family}")
        layout = family.training_layout(score, batch_size)
        self._layout, self._encoder, self._graphs = layout, None, memory.directory(())
        rows = [shape[mode] for mode in layout.modes]
        shares, owner = (
            (1, -1) if score.graphs else step_shares(layout, rows, batch_size, settings.sparse)
        )
        size = sum(param.numel() for param in score.parameters if param.requires_grad)
        self._phases = _task_counts(score, size, shares, settings.sparse)
        if score.graphs:
            self._encoder = GraphEncoder(score, self._phases[FIRST_LAYER], layout.plan.real)
        cuts, sort_key = ownership(layout, rows, batch_size, shares, owner)
        self._shuffler = Shuffler(
            indices, values, first.dtype, settings, layout.modes, sort_key, staggered=True
        )
        self._filled: int | None = None
        self._plan = _step_plan(self._shuffler.plan)
        smoothness, params = (
            [settings.smoothness[mode] for mode in layout.modes],
            self._arranged_parameters(),
        )
        coupled = [bool(score.graphs or weight) for weight in smoothness] + [False] * len(
            score.row_tables
        )
        by_rows = RowUpdates(
            params[: len(coupled)],
            coupled,
            dataclasses.replace(settings, batch_size=batch_size),
            layout.plan,
        )
        waiting = by_rows.waiting_size
        upkeep = 0 if settings.sparse else (size - 0.7 * waiting) * (5 if self._encoder else 2)
        step_cost = batch_size * (layout.entry_cost + 50) + layout.chunk_cost + upkeep + 2000
        self._steps_per_call = max(16 if waiting else 1, int(_CALL_COST / step_cost))
        history = first.new_empty(2 * self._steps_per_call if waiting else 0)
        self._arrays: list[Any] = [first.new_tensor(smoothness), history, cuts, by_rows.widths]
        loss = LOSSES[settings.loss]
        flags = int(score.nonnegative), int(settings.sparse)
        encoder = ENCODER.address(self._encoder.plan) if self._encoder else 0
        self._fixed = (
            layout.handle,
            tuple(map(memory.directory, self._allocate(params, owner, by_rows.notes))),
            self._phases,
            (
                batch_size,
                self._shuffler.pitch,
                layout.chunk,
                owner,
                loss.number,
                *flags,
                encoder,
                by_rows.address,
            ),
            (
                settings.lr,
                settings.l2,
                settings.loss_scale,
                int(score.sigmoid and not loss.takes_logits),
            ),
            tuple(map(memory.address, self._arrays)),
        )
        users = layout, self._shuffler, self._encoder, by_rows
        self._scratch_bytes = max(user.scratch_bytes for user in users if user)

    def _allocate(self, params: Any, owner: int, notes: Any) -> Sequence[Any]:
        """The lists of tables that `train_steps` opens, which this object keeps alive."""
        encoder = self._encoder
        trained = [p if p is not None and p.requires_grad else None for p in params]
        copies = max(
            self._phases[SCORE], self._phases[FIRST_LAYER_BACK] // len(self._layout.modes) - 1
        )
        grads = _zeros_like_all(trained * copies)
        if owner >= 0:
            grads[owner :: len(trained)] = [grads[owner]] * copies
        self._moments = {"mean": _zeros_like_all(trained), "square": _zeros_like_all(trained)}
        scored = (encoder.outputs, encoder.output_grads) if encoder else (params, grads)
        notes = notes + [None] * (len(params) - len(notes))
        # Aliases keep the memory, even if a callback gives the model other data.
        self._memory = [param.detach() for param in params if param is not None]
        self._tables = params, grads, *self._moments.values(), *scored, notes
        return self._tables

    def _arranged_parameters(self) -> list[Any]:
        """In the layout's order of modes. One that reorders them has a core first in `shared`."""
        score, modes = self._score, self._layout.modes
        factors = [score.factors[mode] for mode in modes]
        shared: list[Any] = list(score.shared)
        if not self._layout.is_natural:
            self._core = shared[0].detach().permute(modes)
            self._arranged_core = self._core.contiguous()
            shared[0] = self._arranged_core.detach().requires_grad_(shared[0].requires_grad)
        return [*factors, *score.row_tables, *shared]

    def moments(self, param: Tensor) -> list[Any]:
        """Adam's two for a trained parameter, other than a rearranged core."""
        number = [id(table) for table in self._tables[0]].index(id(param))
        return [tensors[number] for tensors in self._moments.values()]

    def state(self) -> dict[str, Tensor]:
        layout = self._layout
        state: dict[str, Tensor] = {}
        saved = layout.saved_modes or layout.modes
        order = [layout.places[mode] for mode in saved]
        for name, (*tensors,) in self._moments.items():
            tensors[: len(order)] = [tensors[place] for place in order]
            if saved != layout.modes and (core := tensors[len(order)]) is not None:
                tensors[len(order)] = core.permute(order)
            prefix = f"{name}.{''.join(map(str, saved))}"  # Another CPU may choose another order.
            state |= {f"{prefix}.{n}": x for n, x in enumerate(tensors) if x is not None}
        return state

    def run_epoch(self, epoch: int) -> float:
        if not self._layout.is_natural:
            self._arranged_core.copy_(self._core)
        for param in self._score.parameters if self._score.nonnegative else ():
            param.detach().abs_()
        steps, schedule = -(-self._count // self._batch_size), self._score.graphs
        period = (schedule and schedule.every) or steps
        shuffler, step, loss = self._shuffler, 0, 0.0
        for window in range(epoch * shuffler.windows, (epoch + 1) * shuffler.windows):
            if self._filled != window:
                self._run(window, 0, 0, 0, window)
            first, size = 0, shuffler.size(window)
            while first < size:
                if schedule and self._encoder and step % period == 0:
                    self._graphs = self._encoder.use_graphs(schedule.rebuild())
                taken = min(self._steps_per_call, period - step % period)
                count = min(taken * self._batch_size, size - first)
                ahead = None if first else window + 1
                loss += self._run(window, first, count, epoch * steps + step, ahead)
                first, step = first + count, step + -(-count // self._batch_size)
        if not self._layout.is_natural:
            self._core.copy_(self._arranged_core)
        return loss / self._count

    def _run(self, window: int, first: int, count: int, step: int, fill: int | None) -> float:
        """Train on `count` entries of a window while filling another. Returns the summed loss."""
        losses = np.empty(-(-count // self._batch_size) * self._phases[SCORE])
        entries, batches = (
            self._shuffler.addresses(window),
            (first // self._batch_size, count, step),
        )
        job = self._fixed, self._graphs, entries, batches, losses, self._shuffler.job(fill)
        run_team(self._plan, job, max(2, *self._phases), self._scratch_bytes)
        self._filled = self._filled if fill is None else fill
        return float(losses.sum())
