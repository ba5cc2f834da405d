"""The latest steps of every series, as one standardised table."""

from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.interventions import DAY, level_shifts
from fasttucker.completion.analysis.periods import periods_in
from fasttucker.completion.analysis.series import (
    Axis,
    Series,
    SeriesIndex,
    as_table,
    axis_length,
    steps_along,
)
from fasttucker.completion.forecasting.exogenous import explained
from fasttucker.data.observations import Observations

_MAX_CELLS = 6_000_000
_MAX_STEPS = 20_000


@dataclass(frozen=True)
class Window:
    """`values[step, series]` is (value − centre − slope × step) / scale − `explained`, or NaN.

    Whatever is learnt comes from the `settled` steps. Those stay the same while a few more arrive,
    so it need not be learnt again after each update, and still depends on the entries alone.

    Attributes:
        sign: −1 if time is reversed, to go back from the first entry.
        end: The last step's place in the record, times that sign.
        explained: The part that columns known ahead account for, with rows for their further steps.
    """

    values: np.ndarray
    centre: np.ndarray
    slope: np.ndarray
    scale: np.ndarray
    series: Series
    sign: int
    end: int
    settled: int
    explained: np.ndarray | None

    @classmethod
    def of(
        cls,
        known: SeriesIndex,
        axis: Axis,
        span: tuple[int, int],
        backward: bool,
        origin: int | None,
    ) -> "Window | None":
        """None if the entries are uneven or too sparse. With an `origin`, it holds the series that
        end there, and the others are known ahead."""
        data = known.data
        first, last = np.clip(span, 0, axis_length(data.shape, axis) - 1).tolist()
        length = (origin or last) - first + 1
        most = np.clip(_MAX_CELLS // len(known.along(axis).heads), 2 * DAY, _MAX_STEPS)
        # At most a sixteenth is unsettled, and none of a short record.
        unsettled = length % (1 << int(min(length, most)).bit_length() - 5) if length >= 256 else 0
        skipped = max(length - unsettled - most, 0)
        steps = range(first, last + 1 - skipped) if backward else range(first + skipped, last + 1)
        if axis[0] in known.positions or not (found := as_table(data, axis, steps)):
            return None
        sign = -1 if backward else 1
        table = found[0][::sign]
        # What came before a repair or a meter's reset is moved to the present level.
        for step, column, size in zip(*level_shifts(table, alone=bool(origin)), strict=True):
            table[:step, column] += size
        length -= skipped
        for settled in (length - unsettled, length):
            values, *scaling = _standardised(table, settled)
            # A value this many deviations out shows that its series has yet to be learnt.
            if not (np.abs(values[settled:length]) > 30).any():
                break
        own = np.isnan(values[length:]).all(axis=0)
        parts = None
        if origin:
            ahead = ~own
            own &= np.isfinite(values[max(length - 2 * DAY, 0) : length]).any(axis=0)
            if not own.any():
                return None
            parts = explained(values[:settled, own], values[:, ahead], periods_of(values[:settled]))
            values[:, own] -= parts
        heads = Observations(found[1][own], np.zeros(own.sum()), data.shape, assume_unique=True)
        centre, slope, scale = (x[own] for x in scaling)
        end = -first if backward else origin or last
        values = np.ascontiguousarray(values[:length, own])
        return cls(values, centre, slope, scale, Series(heads, axis, {}), sign, end, settled, parts)

    def horizons(self, indices: np.ndarray) -> np.ndarray:
        return self.sign * steps_along(indices, self.series.shape, self.series.axis) - self.end


def periods_of(values: np.ndarray) -> tuple[int, ...]:
    """Those of the first few series. A week is hard to tell from noisy ones, and costs next to
    nothing where there is none, so any cycle is tried seven at a time too."""
    fullest = np.argsort(np.isnan(values).sum(axis=0), kind="stable")
    values = values[:, fullest[: 1 + (1 << 17) // len(values)]]
    found = periods_in(values)
    found = (*found, 7 * found[0]) if len(found) == 1 else found
    return tuple(period for period in found if 1.3 * period < len(values))


def _standardised(table: np.ndarray, settled: int) -> tuple[np.ndarray, ...]:
    """Only a steady trend is taken out, as it would drown the cycles. It is steady if it stands out
    in the rises over a long lag or, in a series too young for that, a short one."""
    slope = np.zeros(table.shape[1])
    for lag in (1 + settled // 64, 1 + settled // 8):
        mean, spread, counts = _moments(table[lag:settled] - table[: settled - lag])
        slope = np.where(counts > 5, mean / lag * (np.abs(mean) > 2 * spread), slope)
    table = table - slope * np.arange(len(table))[:, None]
    centre, scale, _ = _moments(table[:settled])
    scale = 1.25 * scale + 1e-12 * (np.abs(centre) + np.abs(slope) * settled) + 1e-200
    with np.errstate(over="ignore"):
        return ((table - centre) / scale).astype(np.float32), centre, slope, scale


def _moments(table: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each column's mean, its mean absolute deviation, which cannot overflow, and its count."""
    counts = np.isfinite(table).sum(axis=0).clip(1)
    mean = np.nansum(table, axis=0) / counts
    return mean, np.nansum(np.abs(table - mean), axis=0) / counts, counts
