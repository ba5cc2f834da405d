"""`linear`: straight lines along the main axis, with no answer beyond the ends of a series."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fasttucker.completion.analysis.series import Axis, SeriesIndex
from fasttucker.completion.components.protocol import Candidate, Queries, Search
from fasttucker.completion.new_data import NewData
from fasttucker.completion.state import State


@dataclass(frozen=True)
class Linear:
    axis: Axis
    known: SeriesIndex

    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        folds, axis = search.validation.folds, search.validation.structure.axis
        if not axis:
            return None
        return Candidate(
            np.concatenate([fold.known.interpolate(axis, fold.valid.indices) for fold in folds]),
            lambda fold: cls(axis, folds[fold].known),
            lambda known: cls(axis, known),
            incumbent=True,
        )

    def predict(self, queries: Queries) -> np.ndarray:
        return self.known.interpolate(self.axis, queries.indices)

    def condition(self, new: NewData) -> Self:
        return replace(self, known=new.known)

    def state(self) -> State:
        return {"axis": self.axis}

    @classmethod
    def from_state(cls, state: State, known: SeriesIndex | None, device: Any) -> Self:
        if known is None:
            raise ValueError("interpolation needs the observed entries")
        return cls(tuple(state["axis"]), known)
