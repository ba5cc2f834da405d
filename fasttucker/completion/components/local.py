"""`local`: row effects off the smoothest axis, and the local correction, which follows trends."""

from dataclasses import replace

from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.components.correction import Direction, directions_of
from fasttucker.completion.components.means import Means
from fasttucker.completion.components.protocol import Candidate, Search


class Local(Means):
    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        validation, structure = search.validation, search.validation.structure
        if not search.options.corrects:
            return None
        smoothest, directions = (*structure.axes, ())[0], directions_of(structure)

        def loss(transform: Transform) -> float:
            trial = cls.of_effects(
                search,
                transform,
                smoothest,
                [Direction(smoothest, rough=True)] if smoothest else [],
            )
            return validation.loss(trial.predicted)

        transform = (
            min(search.transforms, key=loss) if search.transforms[1:] else search.transforms[0]
        )
        return replace(cls.of_effects(search, transform, smoothest, directions), stands_in=True)
