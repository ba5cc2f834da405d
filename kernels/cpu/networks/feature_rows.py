"""Training a SiLU perceptron on rows of features, and predicting with it, in float32.

A step scores the batch's shares, each into gradients of its own, and then sums those in Adam.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numba import float32, int64

from fasttucker.kernels.cpu.networks import layers
from fasttucker.kernels.cpu.networks.layers import BLOCK, STRIDE, Layer
from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.memory import (
    CACHE_LINE,
    aligned_zeros,
    carve,
    directory,
    prefetch,
    span,
    spans,
)
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import FIRST, next_task
from fasttucker.kernels.cpu.runtime.team import run_team
from fasttucker.kernels.cpu.train import adam
from fasttucker.kernels.cpu.train.losses import differentiate_loss
from fasttucker.kernels.spec import LOSSES

_CALL_WORK = 2**31  # Entries × parameters in one call, which cannot see Ctrl-C.
_LEAST_SHARE_WORK = 2**18
_MOST_SHARES = 16
_ROWS_AHEAD = 8


@helper
def _gather(features: Any, width: int, rows: Any, count: int, padded: int, values: Any) -> None:
    for entry in range(padded):  # The padding repeats the last row, and will get no slope.
        ahead = rows[min(entry + _ROWS_AHEAD, rows.size - 1)] * width
        for at in range(0, width + 15, 16):
            prefetch(features, ahead + at)
        row = features[rows[min(entry, count - 1)] * width :]
        for unit in range(width):
            values[unit * STRIDE + entry] = row[unit]


@subroutine
def _work(plan: Any, job: Any, seat: Any, memory: Any) -> None:
    """With no `parts` to update, write the rows' predictions over their targets."""
    layer_tables, adam_tables, wiring, reals, order, numbers, (loss_scale, decay) = job
    batch_size, shares, parts, first_step, loss_kind = numbers
    params = spans(layer_tables[0], float32)
    all_grads = spans(layer_tables[1], float32)
    pieces = spans(adam_tables[0], float32)
    piece_grads = spans(adam_tables[1], float32)
    means = spans(adam_tables[2], float32)
    state = adam.Tables(pieces, piece_grads, means, spans(adam_tables[3], float32), 0)
    data = spans(reals, float32)
    wires = span(wiring, int64)
    rows = span(order, int64)
    floors = data[0]
    features = data[1]
    targets = data[2]
    weights = data[3]
    rates = data[4]
    values, memory = carve(memory, (floors.size + layers.SPARE_UNITS) * STRIDE, float32)
    wanted, memory = carve(memory, 2 * BLOCK, float32)
    output = values[(floors.size - 1) * STRIDE :]
    ticket = FIRST
    while True:
        ticket = next_task(seat, (shares, parts), -(-rows.size // batch_size), ticket)
        step, phase, task, _ = ticket
        if step < 0:
            return
        if phase:
            piece = pieces[task]
            kept = float32(1 - rates[step] * decay)
            for at in range(piece.size):
                piece[at] *= kept
            rule = adam.step_rule(rates[step], 0.0, False, first_step + step + 1, False)
            adam.update_part(plan.vectors, state, task, 0, 1, rule)
            continue
        start = step * batch_size
        size = min(batch_size, rows.size - step * batch_size)
        end = start + (task + 1) * size // shares
        for first in range(start + task * size // shares, end, BLOCK):
            count = min(BLOCK, end - first)
            padded = -(-count // plan.layers.panel) * plan.layers.panel
            _gather(features, wires[0], rows[first:], count, padded, values)
            layers.forward(plan.layers, wires, floors, params, values, padded)
            for entry in range(count):
                row = rows[first + entry]
                if parts:
                    wanted[entry] = targets[row]
                    wanted[BLOCK + entry] = weights[row] if weights.size else float32(1)
                else:
                    targets[row] = output[entry]
            if parts:
                slopes = output[STRIDE:]
                objective = loss_kind, loss_scale, 1 / size, BLOCK, 0
                differentiate_loss(objective, output, wanted, slopes, count)
                for entry in range(padded):
                    output[entry] = slopes[entry] if entry < count else float32(0)
                tables = params, all_grads[task * params.size :]
                layers.backward(plan.layers, wires, floors, tables, values, padded, False)


_LAYERS = layers.layer_plan(float32)
_PLAN = Plan(work=_work, layers=_LAYERS, vectors=Plan(real=float32, lanes=_LAYERS.lanes))


class RowNetwork:
    """A copy of `tables`, which are a float32 weight matrix and a bias for each layer."""

    def __init__(self, tables: Sequence[np.ndarray]) -> None:
        self._shapes = [table.shape for table in tables]
        self._flat = aligned_zeros((sum(table.size for table in tables),), np.float32)
        np.concatenate([table.ravel() for table in tables], out=self._flat)
        self.tables = self._cut(self._flat)
        wiring = []
        source = 0
        units = self._shapes[0][1]
        for outputs, inputs in self._shapes[:-2:2]:
            wiring.append(Layer(inputs, outputs, source, units, gates=units + outputs))
            source = units
            units = units + 2 * outputs
        self._wiring = np.array([*wiring, Layer(self._shapes[-2][1], 1, source, units)])
        self._floors = np.full(units + 1, -np.inf, np.float32)

    def predict(self, features: np.ndarray) -> np.ndarray:
        out = np.empty(len(features), np.float32)
        size = max(BLOCK, _CALL_WORK // self._flat.size)
        tables = directory(self.tables), directory(())
        nothing = (directory(()),) * 4
        for first in range(0, len(out), size):
            rows = np.arange(first, min(first + size, len(out)))
            data = directory([self._floors, features, out, None, None])
            numbers = len(rows), self._shares(len(rows)), 0, 0, 0
            self._run((tables, nothing, self._wiring, data, rows, numbers, (0.0, 0.0)))
        return out

    def train(
        self,
        data: tuple[np.ndarray, np.ndarray, np.ndarray | None],
        epochs: Iterable[tuple[np.ndarray, np.ndarray]],
        batch_size: int,
        loss: tuple[str, float],
        weight_decay: float,
    ) -> None:
        """`data` is features, targets and weights. An epoch is an order of rows and step sizes."""
        shares = self._shares(batch_size)
        means, squares, *grads = (
            aligned_zeros(self._flat.shape, np.float32) for _ in range(shares + 2)
        )
        cuts = np.arange(1, shares) * self._flat.size // (16 * shares) * 16
        tables = directory(self.tables), directory(t for grad in grads for t in self._cut(grad))
        pieces = tuple(
            directory(piece for flat in flats for piece in np.split(flat, cuts))
            for flats in ([self._flat], grads, [means], [squares])
        )
        step = 0
        steps = max(1, _CALL_WORK // (self._flat.size * (batch_size + BLOCK)))
        for order, rates in epochs:
            for first in range(0, len(rates), steps):
                rows = order[first * batch_size : (first + steps) * batch_size]
                reals = directory([self._floors, *data, rates[first:]])
                numbers = batch_size, shares, shares, step + first, LOSSES[loss[0]].number
                scales = float(loss[1]), float(weight_decay)
                self._run((tables, pieces, self._wiring, reals, rows, numbers, scales))
            step += len(rates)

    def _cut(self, flat: np.ndarray) -> list[np.ndarray]:
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in self._shapes[:-1]]))
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _shares(self, count: int) -> int:
        """Two once there is work for two threads, and then one for each block of entries."""
        two = count > _LAYERS.panel and count * self._flat.size >= 2 * _LEAST_SHARE_WORK
        return min(_MOST_SHARES, max(1 + two, count // BLOCK))

    def _run(self, job: tuple[Any, ...]) -> None:
        size = (len(self._floors) + layers.SPARE_UNITS) * STRIDE + 2 * BLOCK
        run_team(_PLAN, job, job[5][1], 4 * size + 2 * CACHE_LINE)
