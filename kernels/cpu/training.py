"""Fused training on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fasttucker.kernels.cpu.graphs.graph_encoder import GraphEncoder, encode
from fasttucker.kernels.cpu.runtime import memory
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.scores.layout import cp_layout, tucker_layout
from fasttucker.kernels.cpu.train.shuffle import Shuffler
from fasttucker.kernels.cpu.train.steps import FIRST_LAYER_BACK, SCORE, no_encoder, train_steps
from fasttucker.kernels.spec import LOSSES, Score, StepSettings

FAMILIES = ("tucker", "cp", "tgl")
_CP_RANGES = 64  # CP has no groups, so finer ranges let it read the owner's table in order.
_LEAST_PART_SIZE = 2**17  # A table that fits one core's cache is best left there.
_LEAST_SHARED_GRAPH = 10_000  # Parameters.
_CALL_COST = 200_000_000  # Cycles for one call, which cannot see Ctrl-C.


def _zeros_like_all(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if t is None else memory.aligned_zeros(t.shape, t.dtype) for t in tensors]


def _task_counts(score: Score, size: int, shares: int, sparse: bool) -> tuple[int, ...]:
    """For each phase of `steps`."""
    modes = len(score.layers)
    layer_shares = 0 if not modes else 2 if size > _LEAST_SHARED_GRAPH else 1
    if sparse:
        parts = len(score.factors) + 1
    elif shares > 1:
        parts = shares  # Part i of the owner's table is then about the rows of share i.
    else:
        parts = min(16, max(1, layer_shares, size // _LEAST_PART_SIZE))
    return modes, layer_shares, modes, shares, modes, layer_shares, parts


def _ownership(
    rows: Sequence[int], grouped: bool, shares: int, owner: int
) -> tuple[np.ndarray, tuple[int, ...]]:
    """The rows at which the shares' ranges start and end, and the key for `sort_entries`."""
    ranges = shares if grouped else _CP_RANGES
    scale = (ranges << 32) // rows[owner] if shares > 1 else 0
    cuts = [-(-(ranges // shares * share << 32) // scale) for share in range(1, shares)]
    key = rows[0] if grouped else 1, max(owner, 0), ranges, scale
    return np.array([0, *cuts, rows[owner]], np.int64), key


def _step_plan(scoring: Plan, windows: Plan, encoder: GraphEncoder | None, family: str) -> Plan:
    widest_row = 1 << (max(scoring.ranks) - 1).bit_length()
    return Plan(
        work=train_steps,
        windows=windows,
        score=scoring.score,
        scoring=scoring,
        encode=encode if encoder else no_encoder,
        encoding=encoder.plan if encoder else 0,
        vectors=Plan(real=scoring.real, lanes=scoring.lanes),
        row_vectors=Plan(real=scoring.real, lanes=min(scoring.lanes, widest_row)),
        real=scoring.real,
        order=scoring.order,
        columns=tuple(range(scoring.order)),
        ranks=scoring.ranks,
        row_biases=family == "cp",
    )


class FusedTrainer:
    """See `spec.Trainer`."""

    def __init__(
        self, score: Score, indices: np.ndarray, values: np.ndarray, settings: StepSettings
    ) -> None:
        self._score, self._count = score, len(values)
        self._batch_size = batch_size = min(settings.batch_size, self._count)
        first, shape = score.factors[0], tuple(len(factor) for factor in score.factors)
        if score.core is None:
            layout = cp_layout(len(shape), first.shape[1], first.dtype)
        else:
            layout = tucker_layout(shape, tuple(score.core.shape), batch_size, first.dtype)
        self._layout, self._encoder, self._graphs = layout, None, memory.directory(())
        if score.layers:
            self._encoder = GraphEncoder(score.factors, len(score.layers[0]), layout.plan.real)
            shares, owner = 1, -1
        else:
            shares, owner = layout.step_shares(shape, batch_size, settings.sparse)
        rows = [shape[mode] for mode in layout.modes]
        size = sum(param.numel() for param in score.parameters if param.requires_grad)
        self._phases = _task_counts(score, size, shares, settings.sparse)
        cuts, sort_key = _ownership(rows, layout.plan.grouped, shares, owner)
        loss, flags = LOSSES.index(settings.loss), (int(score.nonnegative), int(settings.sparse))
        self._fixed = (
            tuple(map(memory.directory, self._allocate(rows, owner))),
            self._phases,
            (batch_size, layout.chunk, owner, loss, *flags),
            (settings.lr, settings.l2, settings.loss_scale),
            np.array([settings.smoothness[mode] for mode in layout.modes], float),
            cuts,
        )
        grouping = (layout.modes, sort_key) if layout.plan.grouped or shares > 1 else None
        self._shuffler = Shuffler(indices, values, first.dtype, settings, grouping)
        self._filled: int | None = None
        self._plan = _step_plan(layout.plan, self._shuffler.plan, self._encoder, score.family)
        users = layout, self._shuffler, self._encoder  # The shuffler's also holds a list of rows.
        self._scratch_bytes = max(user.scratch_bytes for user in users if user)
        upkeep = 0 if settings.sparse else size * (10 if self._encoder else 2)
        step_cost = batch_size * (layout.entry_cost + 50) + upkeep + 2000
        self._steps_per_call = max(1, int(_CALL_COST / step_cost))

    def _allocate(self, rows: Sequence[int], owner: int) -> Sequence[Sequence[Tensor | None]]:
        """The lists of tables that `train_steps` opens, which this object keeps alive."""
        params, encoder = self._arranged_parameters(), self._encoder
        trained = [p if p is not None and p.requires_grad else None for p in params]
        copies = max(self._phases[SCORE], self._phases[FIRST_LAYER_BACK])
        grads = _zeros_like_all(trained * copies)
        if owner >= 0:
            grads[owner :: len(trained)] = [grads[owner]] * copies
        self._moments = {"mean": _zeros_like_all(trained), "square": _zeros_like_all(trained)}
        scored = (encoder.outputs, encoder.output_grads) if encoder else (params, grads)
        marks = [memory.aligned_zeros((count,), torch.uint8) for count in rows]
        self._tables = params, grads, *self._moments.values(), *scored, marks
        return self._tables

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
        entries = self._shuffler.addresses(window, first, count)
        job = self._fixed, self._graphs, entries, step, losses, self._shuffler.job(fill)
        run_team(self._plan, job, max(2, *self._phases), self._scratch_bytes)
        self._filled = self._filled if fill is None else fill
        return float(losses.sum())
