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


@dataclass(frozen=True)
class Window:
    """`values[step, series]` is (value − centre) / scale, or NaN. The last step is `end`.

    Whatever is learnt comes from the `settled` steps. Those stay the same while a few more arrive,
    so it need not be learnt again after each update, and still depends on the entries alone.
    """

    values: np.ndarray
    centre: np.ndarray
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
        for settled in (len(table) - unsettled, len(table)):
            values, centre, scale = _standardised(table, settled)
            if not (np.abs(values[settled:]) > _SURPRISE).any():
                break
        return cls(values, centre, scale, Series(data.take(examples), axis, {}), end, settled)


def _standardised(table: np.ndarray, settled: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    counts = np.isfinite(table[:settled]).sum(axis=0).clip(1)
    centre = np.nansum(table[:settled], axis=0) / counts
    centred = table - centre
    # Dividing by the range first keeps squares from overflowing or vanishing.
    scale = np.fmax.reduce(np.abs(centred[:settled]), axis=0, initial=0)
    scale += 1e-12 * np.abs(centre) + 1e-200
    with np.errstate(over="ignore"):
        values = (centred / scale).astype(np.float32)
        deviation = np.sqrt(np.nansum(values[:settled] ** 2, axis=0) / counts) + np.float32(1e-3)
        values /= deviation.astype(np.float32)
    return values, centre, scale * deviation
