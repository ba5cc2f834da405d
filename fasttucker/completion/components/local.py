"""`local`: row effects off the main axis, and the local correction, which continues trends."""

from dataclasses import replace

from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.components.means import Means
from fasttucker.completion.components.protocol import Candidate, Search


class Local(Means):
    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        validation, structure = search.validation, search.validation.structure
        if not search.options.corrects:
            return None

        def loss(transform: Transform) -> float:
            trial = cls.of_effects(search, transform, structure.axis, structure.axes[:1])
            return validation.loss(trial.predicted)

        transform = min(search.transforms, key=loss)
        candidate = cls.of_effects(search, transform, structure.axis, structure.directions)
        return replace(candidate, stands_in=True)
