"""Fitted components and their weights."""

from dataclasses import dataclass, field, replace

import numpy as np

from fasttucker.completion.analysis.gaps import Queries
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.components.protocol import Component
from fasttucker.completion.new_data import NewData
from fasttucker.completion.validation.mixture import Mixture


@dataclass(frozen=True)
class Blend:
    """The components answer in order, so that each can read the answers before its own."""

    components: dict[str, Component]
    mixture: Mixture
    known: SeriesIndex | None = field(compare=False)

    def predict(self, queries: Queries) -> np.ndarray:
        """The blend. Each component's own answer is left in `queries`."""
        own = (
            queries
            if queries.known is self.known
            else replace(queries, known=self.known, answers={})
        )
        for name, component in self.components.items():
            queries.answers[name] = own.answers[name] = component.predict(own)
        if len(self.components) == 1:
            return own.answers[name]
        return self.mixture.combine(own.indices, own.kinds, own.answers)

    def condition(self, new: NewData) -> "Blend":
        components = {name: part.condition(new) for name, part in self.components.items()}
        return Blend(components, new.mixture(self.mixture), self.known and new.known)
