"""A weighted sum of components."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.components import component_class
from fasttucker.completion.components.protocol import Component, Queries
from fasttucker.completion.state import State


@dataclass(frozen=True)
class Blend:
    """`weights[name][kind, variable]` is a component's share. `stand_in` names the one that
    answers where another cannot."""

    components: dict[str, Component]
    weights: dict[str, np.ndarray]
    variables: Variables
    stand_in: str

    def predict(self, queries: Queries) -> np.ndarray:
        answers = {name: part.predict(queries) for name, part in self.components.items()}
        return self.combine(queries, answers)

    def combine(self, queries: Queries, answers: dict[str, np.ndarray]) -> np.ndarray:
        if len(self.weights) == 1:
            return answers[self.stand_in]
        total, at = (
            np.zeros(len(queries.indices)),
            (queries.kinds, self.variables.of(queries.indices)),
        )
        for name, weights in self.weights.items():
            total += weights[at] * with_stand_in(answers[name], answers[self.stand_in])
        return total

    def state(self) -> State:
        parts = [
            {"name": name, "weights": self.weights[name], "state": part.state()}
            for name, part in self.components.items()
        ]
        return {"components": parts, "variables": self.variables.state(), "stand_in": self.stand_in}

    @classmethod
    def from_state(cls, state: State, known: SeriesIndex | None, device: Any) -> "Blend":
        parts = {part["name"]: part for part in state["components"]}
        return cls(
            {n: component_class(n).from_state(x["state"], known, device) for n, x in parts.items()},
            {name: part["weights"] for name, part in parts.items()},
            Variables.from_state(state["variables"]),
            state["stand_in"],
        )


def with_stand_in(answers: np.ndarray, stand_in: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(answers), stand_in, answers)
