"""The latest steps of every series, as one standardised table."""

from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.interventions import DAY, level_shifts
from fasttucker.completion.analysis.periods import find_periods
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
# A trend is judged by the rises between so many stretches.
_STRETCHES = 8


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
    seen = np.isfinite(values)
    entries = Observations(np.argwhere(seen), values[seen], values.shape, assume_unique=True)
    found = find_periods(SeriesIndex(entries, {}), (0,))
    found = (*found, 7 * found[0]) if len(found) == 1 else found
    return tuple(period for period in found if 1.3 * period < len(values))


def _steady_slopes(table: np.ndarray) -> np.ndarray:
    """Each series' slope, if its rises over its life average four standard errors, and else 0."""
    seen = np.isfinite(table)
    steps, series = np.nonzero(seen)
    stretches = ((seen.cumsum(axis=0) - 1) * _STRETCHES // seen.sum(axis=0).clip(1))[seen]
    counts, times, totals = (
        np.bincount(series * _STRETCHES + stretches, x, table.shape[1] * _STRETCHES).reshape(
            -1, _STRETCHES
        )
        for x in (None, steps, table[seen])
    )
    with np.errstate(all="ignore"):
        slopes = np.diff(totals / counts) / np.diff(times / counts)
        mean = slopes.mean(axis=1)
        spread = (slopes / mean[:, None]).std(axis=1, ddof=1)
    return np.where(4 * spread < np.sqrt(_STRETCHES - 1), mean, 0)


def _standardised(table: np.ndarray, settled: int) -> tuple[np.ndarray, ...]:
    """Only a steady trend is taken out, as it would drown the cycles."""
    slope = _steady_slopes(table[:settled])
    table = table - slope * np.arange(len(table))[:, None]
    counts = np.isfinite(table[:settled]).sum(axis=0).clip(1)
    centre = np.nansum(table[:settled], axis=0) / counts
    table -= centre
    # Dividing by the range first keeps squares from overflowing or vanishing.
    scale = np.fmax.reduce(np.abs(table[:settled]), axis=0, initial=0)
    scale += 1e-12 * (np.abs(centre) + np.abs(slope) * settled) + 1e-200
    scale *= np.sqrt(np.nansum((table[:settled] / scale) ** 2, axis=0) / counts) + 1e-3
    with np.errstate(over="ignore"):
        return (table / scale).astype(np.float32), centre, slope, scale
