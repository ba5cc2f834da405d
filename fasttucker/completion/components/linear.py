"""`linear`: straight lines along the smoothest axis, with no answer beyond the ends of a series."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasttucker.completion.analysis.gaps import Queries
from fasttucker.completion.analysis.series import Axis, SeriesIndex
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.new_data import NewData
from fasttucker.completion.state import State


@dataclass(frozen=True)
class Linear:
    axis: Axis

    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        if not (axes := search.validation.structure.axes):
            return None
        lines = cls(axes[0])
        predicted = np.concatenate([lines.predict(x.queries) for x in search.validation.folds])
        return Candidate(predicted, lambda *_: lines, lambda _: lines, incumbent=True)

    def predict(self, queries: Queries) -> np.ndarray:
        around, known = queries.neighbours(self.axis), queries.known
        assert known is not None
        return known.along(self.axis).interpolate(known.data.values, around, flat_ends=False)

    def condition(self, new: NewData) -> Self:
        return self

    def state(self) -> State:
        return {"axis": self.axis}

    @classmethod
    def from_state(cls, state: State, known: SeriesIndex | None, device: Any) -> Self:
        return cls(tuple(state["axis"]))
