"""The latest steps of every series, as one table."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.series import (
    Axis,
    Series,
    SeriesIndex,
    axis_length,
    other_modes,
    steps_along,
)
from fasttucker.data.groups import flat_keys

_MAX_CELLS, _MAX_STEPS, _MIN_STEPS = 6_000_000, 20_000, 48
_MAX_CELLS_PER_ENTRY = 50
# At most one part in so many is unsettled, and none of a record that is shorter than its square.
_PARTS = 16
# An unsettled value this many deviations out shows that its series has yet to be learnt.
_SURPRISE = 30
# A jump is a move this many times larger than all but a few, with some entries after it.
_JUMP, _MOST_JUMPS, _MIN_AFTER = 3, 4, 3
# A trend is steady if the rises between so many stretches average so many standard errors.
_STRETCHES, _STEADY = 8, 4


@dataclass(frozen=True)
class Window:
    """`values[step, series]` is (value − centre − slope × step) / scale, or NaN. Its last step is
    `end` in the record. Only a steady trend is taken out, as it would drown the cycles.

    Whatever is learnt comes from the `settled` steps. Those stay the same while a few more arrive,
    so it need not be learnt again after each update, and still depends on the entries alone.
    """

    values: np.ndarray
    centre: np.ndarray
    slope: np.ndarray
    scale: np.ndarray
    series: Series
    end: int
    settled: int

    @classmethod
    def of(
        cls, known: SeriesIndex, axis: Axis, span: tuple[int, int], backward: bool
    ) -> "Window | None":
        """None if the entries are too sparse. `backward` negates the steps, to reverse time."""
        data, sign = known.data, -1 if backward else 1
        others, each = other_modes(data.order, axis), axis_length(data.shape, axis[1:])
        first, end = sorted((sign * np.clip(span, 0, axis_length(data.shape, axis) - 1)).tolist())
        count = math.prod(data.shape[mode] for mode in others)
        if count * (end - first) > 4 * len(data):
            count = len(known.along(axis).heads)
        if count * (end - first) > _MAX_CELLS_PER_ENTRY * len(data):
            return None
        length = min(end - first + 1, max(_MAX_CELLS // count, _MIN_STEPS), _MAX_STEPS)
        part = 2 ** int(math.log2(length / _PARTS)) if length >= _PARTS**2 else 1
        unsettled = (end - first + 1) % part
        start = max(first, end + 1 - unsettled - length)

        low, high = sorted((sign * start, sign * end))
        data = data.take(known.in_rows(axis[0], low // each, high // each + 1))
        steps = sign * steps_along(data.indices, data.shape, axis) - start
        if steps.min(initial=0) < 0:
            data, steps = data.take(steps >= 0), steps[steps >= 0]
        if not len(data):
            return None
        numbers, keys = pd.factorize(flat_keys(data.indices, data.shape, others), sort=True)
        examples, table = np.empty(len(keys), int), np.full((end - start + 1, len(keys)), np.nan)
        examples[numbers], table[steps, numbers] = np.arange(len(data)), data.values
        series = Series(data.take(examples), axis, {})
        _level_jumps(table)
        for settled in (len(table) - unsettled, len(table)):
            values, centre, slope, scale = _standardised(table, settled)
            if not (np.abs(values[settled:]) > _SURPRISE).any():
                break
        return cls(values, centre, slope, scale, series, end, settled)


def _level_jumps(table: np.ndarray) -> None:
    """Move what came before a repair or a meter's reset to the present level, in place."""
    moves = np.diff(pd.DataFrame(table, copy=False).ffill().to_numpy(), axis=0)
    sizes = np.abs(moves)
    is_jump = sizes > np.fmax.reduce(sizes, axis=0, initial=0) / _JUMP
    counts, lag = is_jump.sum(axis=0), len(table) // 8 + 1
    for series in np.flatnonzero((counts > 0) & (counts <= _MOST_JUMPS)).tolist():
        values, own = table[:, series], np.nan_to_num(moves[:, series])
        # A meter's fall is a reset at once.
        levelled, needed = (
            values.copy(),
            1 if (own < 0).sum() == 1 < (own > 0).sum() else _MIN_AFTER,
        )
        for at in np.flatnonzero(is_jump[:, series]).tolist():
            if np.isfinite(values[at + 1 :]).sum() >= needed:
                levelled[: at + 1] += own[at] - np.median(own[max(at - 2, 0) : at + 3])
        # A flood starts with a jump too, but it ebbs, and levelling would leave a step behind.
        changes = np.array([x[lag:] - x[:-lag] for x in (levelled, values)])
        changes = changes[:, np.isfinite(changes[1])] / np.abs(own).max()
        if changes.shape[1] >= 8 * _MOST_JUMPS and changes[0].var() < changes[1].var():
            values[:] = levelled


def _steady_slopes(table: np.ndarray) -> np.ndarray:
    """Each series' slope between some stretches of its life, or 0 if that is not steady."""
    seen, steps = np.isfinite(table), np.arange(len(table))[:, None]
    first, stop = seen.argmax(axis=0), len(table) - seen[::-1].argmax(axis=0)
    edges = first + np.arange(_STRETCHES + 1)[:, None] * (stop - first) // _STRETCHES
    totals = np.zeros((3, len(table) + 1, table.shape[1]))
    for total, terms in zip(totals, (seen, table, steps), strict=True):
        np.cumsum(np.where(seen, terms, 0), axis=0, out=total[1:])
    counts, *sums = np.diff(np.take_along_axis(totals, edges[None], 1), axis=1)
    with np.errstate(all="ignore"):
        slopes = np.ma.masked_invalid(np.divide(*np.diff(np.divide(sums, counts), axis=1)))
        mean, spread = slopes.mean(axis=0), (slopes / slopes.mean(axis=0)).std(axis=0, ddof=1)
    is_steady = (_STEADY * spread < np.sqrt(slopes.count(axis=0))) & (slopes.count(axis=0) > 3)
    return np.ma.filled(mean * is_steady, 0)


def _standardised(table: np.ndarray, settled: int) -> tuple[np.ndarray, ...]:
    slope = _steady_slopes(table[:settled])
    if slope.any():
        table = table - slope * np.arange(len(table))[:, None]
    counts = np.isfinite(table[:settled]).sum(axis=0).clip(1)
    centre = np.nansum(table[:settled], axis=0) / counts
    centred = table - centre
    # Dividing by the range first keeps squares from overflowing or vanishing.
    scale = np.fmax.reduce(np.abs(centred[:settled]), axis=0, initial=0)
    scale += 1e-12 * (np.abs(centre) + np.abs(slope) * settled) + 1e-200
    with np.errstate(over="ignore"):
        values = (centred / scale).astype(np.float32)
        deviation = np.sqrt(np.nansum(values[:settled] ** 2, axis=0) / counts) + np.float32(1e-3)
        values /= deviation.astype(np.float32)
    return values, centre, slope, scale * deviation
