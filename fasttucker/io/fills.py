"""Values for gaps, and rounding them to what their column can hold."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import number_groups
from fasttucker.io.labels.labelled import Labelled


@dataclass(frozen=True)
class Fill:
    """Values for some coordinates, the ends of their intervals, and whether to mark them."""

    indices: np.ndarray
    values: np.ndarray
    interval: tuple[np.ndarray, np.ndarray] | None = None
    marks: bool = True

    @property
    def ends(self) -> dict[str, np.ndarray]:
        """The interval's ends, if there are any, by the suffix of their names."""
        return dict(zip(("low", "high"), self.interval or (), strict=False))

    def take(self, entries: np.ndarray) -> "Fill":
        ends = self.interval and (self.interval[0][entries], self.interval[1][entries])
        return Fill(self.indices[entries], self.values[entries], ends, self.marks)

    def rounded(self, data: Labelled, whole: Any = True) -> "Fill":
        """With whole numbers where `whole` says, rounded so that each series keeps its total.

        The largest remainders go up, which costs the least error and keeps a running total rising.
        Among fills under one that would bunch rare events together, so those go up in turn.
        """
        if not np.any(whole):
            return self
        series = number_groups(self.indices, data.shape, data.series_modes)[0]
        order = np.lexsort(self.indices.T[::-1])
        values = self.values[order]
        rest = pd.Series(values % 1)
        running = (rest * (values < 1)).groupby(series[order]).cumsum()
        due = (running.round() > (running - rest).round()) * 1.0
        priority = rest.where(values >= 1, due + rest - 0.5).where(rest > 0, -1)
        rank = priority.groupby(series[order]).rank("first")
        groups = rest.groupby(series[order])
        up = rank > groups.transform("size") - groups.transform("sum").round()
        rounded = np.empty_like(values)
        rounded[order] = np.floor(values) + up
        return replace(self, values=np.where(whole, rounded, self.values))


def round_into(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast, rounding to the nearest value that an integer or boolean type can hold."""
    if dtype.kind == "b":
        return values >= 0.5
    if dtype.kind == "f":
        return np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
    limits = np.iinfo(dtype)
    # The largest int64 is not a float64, so stay just below it.
    top = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max
    return np.clip(np.round(values, 0).astype(np.float64), limits.min, top).astype(dtype)
