"""`means`: each mode's row effects, added up."""

from collections.abc import Sequence
from typing import Any

from fasttucker.completion.analysis.effects import RowEffects, fit_row_effects
from fasttucker.completion.analysis.series import Axis
from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.components.corrected import Corrected
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.state import State
from fasttucker.data.observations import Observations


class Means(Corrected):
    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        return cls.of_effects(search, search.transforms[0], (), ())

    @classmethod
    def of_effects(
        cls, search: Search, transform: Transform, without: Axis, axes: Sequence[Axis]
    ) -> Candidate:
        validation = search.validation

        def fit(data: Observations) -> RowEffects:
            return fit_row_effects(transform.forward(data), validation.structure.ordered, without)

        bases = [fit(fold.known.data) for fold in validation.folds]
        return cls.tuned(validation, transform, bases, fit, axes)

    @staticmethod
    def read_base(state: State, device: Any) -> RowEffects:
        return RowEffects.from_state(state)
