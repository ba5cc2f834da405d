"""`means`: each mode's row effects, added up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fasttucker.completion.analysis.effects import RowEffects, fill_empty_rows, fit_row_effects
from fasttucker.completion.analysis.series import Axis
from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.components.corrected import Corrected
from fasttucker.completion.components.correction import Direction
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.new_data import NewData
from fasttucker.data.observations import Observations


@dataclass(frozen=True)
class Effects(RowEffects):
    def folded_in(self, new: NewData, working: Observations) -> "Effects":
        effects = [new.take(m, x, new=0) if len(x) else x for m, x in enumerate(self.effects)]
        found = replace(self, effects=tuple(effects))
        modes = [m for m, free in enumerate(new.free) if free.any() and len(effects[m])]
        for mode in modes * min(len(modes), 3):
            rows, own, free = working.indices[:, mode], effects[mode], new.free[mode]
            counts = np.bincount(rows, minlength=len(own))
            sums = np.bincount(rows, working.values - found.predict(working.indices), len(own))
            own[free] = (sums + counts * own)[free] / (counts[free] + self.shrinkage[mode] + 1e-9)
            if mode in new.ordered:
                fill_empty_rows(own, ~free | (counts > 0), ordered=True)
        return found


class Means(Corrected):
    base: Effects

    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        return cls.of_effects(search, search.transforms[0], (), ())

    @classmethod
    def of_effects(
        cls, search: Search, transform: Transform, without: Axis, directions: Sequence[Direction]
    ) -> Candidate:
        validation = search.validation

        def fit(data: Observations) -> Effects:
            ordered = validation.structure.ordered
            return Effects(**vars(fit_row_effects(transform.forward(data), ordered, without)))

        bases = [fit(fold.known.data) for fold in validation.folds]
        return cls.tuned(validation, transform, bases, fit, directions)
