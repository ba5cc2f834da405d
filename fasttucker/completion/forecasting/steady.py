"""A series that has stood still, as a stuck sensor or a shut valve does, goes on standing still.

It is too rare for held-out entries to teach, and the blend would fill in the usual cycle.
"""

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.series import Axis, Neighbours, SeriesIndex, ranges

_MIN_ENTRIES = 24


class Standstills:
    """The long runs of one number. Resting on a bound, or at one value again and again, is a habit
    like a dry spell or a set point, which the blend has learnt."""

    def __init__(self, known: SeriesIndex, axis: Axis, meanings: VariableTypes) -> None:
        series = known.along(axis)
        self._order, values = series.order, known.data.values[series.order]
        is_first = np.append(True, values[1:] != values[:-1])
        is_first[series.starts[:-1]] = True
        firsts = np.flatnonzero(is_first)
        lengths = np.diff(firsts, append=len(values))
        firsts, lengths = (x[lengths >= _MIN_ENTRIES] for x in (firsts, lengths))
        if len(firsts):
            held, cells = values[firsts], known.data.indices[series.order[firsts]]
            low, high = (meanings.variables.spread(x, cells) for x in (meanings.low, meanings.high))
            pairs = pd.DataFrame({"series": series.numbers[firsts], "value": held})
            is_odd = (low < held) & (held < high) & ~pairs.duplicated(keep=False).to_numpy()
            is_odd[meanings.of_kind(cells, "angle", "category")] = False
            firsts, lengths = firsts[is_odd], lengths[is_odd]
        self._firsts, self._lengths, self._values = firsts, lengths, values[firsts]

    def __len__(self) -> int:
        return len(self._firsts)

    @property
    def entries(self) -> np.ndarray:
        return self._order[ranges(self._firsts, self._lengths)]

    def held(self, neighbours: Neighbours, fills: np.ndarray) -> np.ndarray:
        """The fills, moved to their series' value there by the chance that it still holds."""
        before, after, since, until = neighbours
        left, right = (
            np.where(np.isinf(since), after, before),
            np.where(np.isinf(until), before, after),
        )
        run = np.searchsorted(self._firsts, left, side="right") - 1
        length, distance = self._lengths[run], neighbours.distance
        # Past a series' end, it is as likely to go on for as long again as not.
        chances = np.where(np.isinf(since + until), length / (length + distance), distance < length)
        chances *= (run >= 0) & (right < self._firsts[run] + length)
        return chances * self._values[run] + (1 - chances) * fills


def repeated_share(known: SeriesIndex, axis: Axis, cells: np.ndarray) -> np.ndarray:
    """The share of the entries of each cell's series that repeat the last; 1 without any."""
    series = known.along(axis)
    is_repeat = np.diff(known.data.values[series.order], prepend=np.nan) == 0
    return np.append(np.bincount(series.numbers, is_repeat) / series.lengths, 1)[series.find(cells)]
