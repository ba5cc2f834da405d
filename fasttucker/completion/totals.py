"""Keeping running totals from falling."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.series import Axis, SeriesIndex, at_steps, ranges, steps_along


def rising(
    known: SeriesIndex, axis: Axis, indices: np.ndarray, predict: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(fills, least, greatest) for cells of series that have entries.

    Each gap is predicted whole, so that a cell's fill does not depend on what else is asked.
    """
    series, steps = known.along(axis), steps_along(indices, known.data.shape, axis)
    within = at_steps(indices, known.data.shape, axis, np.minimum(steps, series.length - 1))
    around, values = series.neighbours(within), known.data.values[series.order]
    has_before, has_after = np.isfinite(around.since), np.isfinite(around.until)
    start = np.where(has_before, series.steps[around.before], 0)
    stop = np.where(has_after, series.steps[around.after], steps + 1)
    least = np.where(has_before, values[around.before], -np.inf)
    greatest = np.where(has_after, values[around.after], np.inf)
    # Where the total was reset within the gap, nothing is known of it.
    is_reset = least > greatest
    least[is_reset], greatest[is_reset] = -np.inf, np.inf
    _, firsts, gap = np.unique(np.where(has_before, around.before, -1 - around.after), True, True)
    lengths = np.zeros(len(firsts), np.int64)
    np.maximum.at(lengths, gap, stop - start)
    owner = np.repeat(firsts, lengths)
    cells = at_steps(indices[owner], known.data.shape, axis, ranges(start[firsts], lengths))
    guesses = predict(cells).clip(least[owner], greatest[owner])
    # A gap starts at the entry before it, whose own prediction must not raise all that follow.
    is_entry = has_before[owner] & (np.diff(owner, prepend=-1) != 0)
    fills = pd.Series(np.where(is_entry, values[around.before[owner]], guesses))
    upward, downward = (
        fills.groupby(owner).cummax(),
        fills[::-1].groupby(owner[::-1]).cummin()[::-1],
    )
    steady = np.where(has_after[owner], (upward + downward) / 2, upward)
    places = (np.cumsum(lengths) - lengths)[gap] + steps - start
    return np.where(is_reset[owner], fills, steady)[places], least, greatest


def sorted_within_gaps(
    known: SeriesIndex, axis: Axis, indices: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Each row of the (k, n) values, rearranged to rise through every gap that holds no reset."""
    series = known.along(axis)
    within = np.minimum(indices, np.subtract(known.data.shape, 1))
    around, totals = series.neighbours(within), known.data.values[series.order]
    is_reset = np.isfinite(around.since + around.until) & (
        totals[around.before] > totals[around.after]
    )
    gap = np.where(np.isfinite(around.since), around.before, -1 - around.after)
    gap = np.where(is_reset | np.isinf(around.distance), len(totals) + np.arange(len(gap)), gap)
    in_time = np.argsort(np.lexsort((steps_along(indices, known.data.shape, axis), gap)))
    return np.array([row[np.lexsort((row, gap))][in_time] for row in values])
