"""`linear`: straight lines along the smoothest axis. Beyond a series' ends it has no answer,
unless they are flat."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fasttucker.completion.analysis.gaps import Queries
from fasttucker.completion.analysis.series import Axis
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.new_data import NewData


@dataclass(frozen=True)
class Linear:
    axis: Axis
    flat_ends: bool = False

    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        if not (axes := search.validation.structure.axes):
            return None
        lines = cls(axes[0])
        predicted = np.concatenate([lines.predict(x.queries) for x in search.validation.folds])
        return Candidate(predicted, lambda *_: lines, lambda _: lines)

    def predict(self, queries: Queries) -> np.ndarray:
        around = queries.neighbours(self.axis)
        known = queries.known
        assert known is not None
        return known.along(self.axis).interpolate(known.data.values, around, self.flat_ends)

    def condition(self, new: NewData) -> Self:
        return self
