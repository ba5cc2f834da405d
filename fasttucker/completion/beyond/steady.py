"""A series that has stood still, as a stuck sensor or a shut valve does, goes on standing still.

It is too rare for held-out entries to teach, and the blend would fill in the usual cycle.
"""

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.series import Axis, Neighbours, SeriesIndex

_MIN_ENTRIES = 24


class Standstills:
    """The long runs of one value. A value that a series holds again and again is a habit, like a
    dry spell or a set point, which the blend has learnt."""

    def __init__(self, known: SeriesIndex, axis: Axis) -> None:
        series = known.along(axis)
        values = known.data.values[series.order]
        is_first = np.append(True, values[1:] != values[:-1])
        is_first[series.starts[:-1]] = True
        firsts = np.flatnonzero(is_first)
        lengths = np.diff(firsts, append=len(values))
        firsts, lengths = (x[lengths >= _MIN_ENTRIES] for x in (firsts, lengths))
        if len(firsts) > 1:
            held = pd.DataFrame({"series": series.numbers[firsts], "value": values[firsts]})
            is_once = ~held.duplicated(keep=False).to_numpy()
            firsts, lengths = firsts[is_once], lengths[is_once]
        self._firsts, self._lengths, self._values = firsts, lengths, values[firsts]

    def __len__(self) -> int:
        return len(self._firsts)

    def around(self, neighbours: Neighbours) -> tuple[np.ndarray, np.ndarray]:
        """The value that each cell's series held there, and the chance that the cell has it."""
        before, after, since, until = neighbours
        before, after = (
            np.where(np.isinf(since), after, before),
            np.where(np.isinf(until), before, after),
        )
        run = np.searchsorted(self._firsts, before, side="right") - 1
        length, distance = self._lengths[run], neighbours.distance
        is_within = (run >= 0) & (after < self._firsts[run] + length)
        # Past a series' end, it is as likely to go on for as long again as not.
        chances = np.where(np.isinf(since + until), length / (length + distance), distance < length)
        return self._values[run], chances * is_within
