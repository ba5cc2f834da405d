"""Convex weights on named predictions."""

from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.variables import Variables


@dataclass(frozen=True)
class Mixture:
    """`weights[name][kind, variable]` is a prediction's share. `stand_in` names the one that
    answers where another cannot."""

    weights: dict[str, np.ndarray]
    variables: Variables
    stand_in: str

    def answer(self, answers: dict[str, np.ndarray], name: str) -> np.ndarray:
        return np.where(np.isnan(answers[name]), answers[self.stand_in], answers[name])

    def combine(
        self, indices: np.ndarray, kinds: np.ndarray, answers: dict[str, np.ndarray]
    ) -> np.ndarray:
        total = np.zeros(len(indices))
        at = kinds, self.variables.of(indices)
        for name, weights in self.weights.items():
            total += weights[at] * self.answer(answers, name)
        return total
