"""Keeping running totals from falling."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.series import Axis, SeriesIndex, at_steps, ranges, steps_along


def rising(
    known: SeriesIndex, axis: Axis, indices: np.ndarray, predict: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(fills, least, greatest) for cells of series that have entries.

    Each gap is predicted whole, so that a cell's fill does not depend on what else is asked.
    """
    series = known.along(axis)
    steps, around, least, greatest = _gaps(known, axis, indices)
    has_before = np.isfinite(around.since)
    has_after = np.isfinite(around.until)
    start = np.where(has_before, series.steps[around.before], 0)
    stop = np.where(has_after, series.steps[around.after], steps + 1)
    _, firsts, gap = np.unique(np.where(has_before, around.before, -1 - around.after), True, True)
    lengths = np.zeros(len(firsts), np.int64)
    np.maximum.at(lengths, gap, stop - start)
    owner = np.repeat(firsts, lengths)
    cells = at_steps(indices[owner], known.data.shape, axis, ranges(start[firsts], lengths))
    fills = pd.Series(predict(cells).clip(least[owner], greatest[owner]))
    # A gap starts at the entry before it, whose own prediction must not raise all that follow.
    is_first = np.diff(owner, prepend=-1) != 0
    fills = fills.mask(is_first & np.isfinite(least[owner]), least[owner])
    upward = fills.groupby(owner).cummax()
    downward = fills[::-1].groupby(owner[::-1]).cummin()[::-1]
    steady = np.where(has_after[owner], (upward + downward) / 2, upward)
    places = (np.cumsum(lengths) - lengths)[gap] + steps - start
    return (
        np.where(np.isinf(least[owner]) & np.isinf(greatest[owner]), fills, steady)[places],
        least,
        greatest,
    )


def sorted_within_gaps(
    known: SeriesIndex, axis: Axis, indices: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Each row of the (k, n) values, rearranged to rise through every gap that holds no reset."""
    steps, around, least, greatest = _gaps(known, axis, indices)
    gap = np.where(np.isfinite(least), around.before, -1 - around.after)
    gap = np.where(np.isinf(least) & np.isinf(greatest), len(known.data) + np.arange(len(gap)), gap)
    in_time = np.argsort(np.lexsort((steps, gap)))
    return np.array([row[np.lexsort((row, gap))][in_time] for row in values])


def _gaps(known: SeriesIndex, axis: Axis, indices: np.ndarray) -> tuple[Any, ...]:
    """Each cell's step, its neighbours, and the totals that it must lie between."""
    series = known.along(axis)
    steps = steps_along(indices, known.data.shape, axis)
    around = series.neighbours(
        at_steps(indices, known.data.shape, axis, steps.clip(max=series.length - 1))
    )
    totals = known.data.values[series.order]
    least = np.where(np.isfinite(around.since), totals[around.before], -np.inf)
    greatest = np.where(np.isfinite(around.until), totals[around.after], np.inf)
    # Where the total was reset within the gap, nothing is known of it.
    return steps, around, *np.where(least > greatest, [[-np.inf], [np.inf]], [least, greatest])
