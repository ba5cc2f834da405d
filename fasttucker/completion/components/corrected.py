"""What most components are made of: a transform, a model of the working values, and a local
correction of its residuals."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from fasttucker.completion.analysis.series import Axis, SeriesIndex
from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.components.correction import (
    Stage,
    Trial,
    condition_stages,
    fit_correction,
)
from fasttucker.completion.components.protocol import Candidate, Queries, Search
from fasttucker.completion.components.smoothers import Smoothed
from fasttucker.completion.new_data import NewData
from fasttucker.completion.state import State
from fasttucker.completion.validation.folds import Validation
from fasttucker.data.observations import Observations


class Base(Protocol):
    """A model of the working values."""

    def predict(self, indices: np.ndarray) -> np.ndarray: ...

    def state(self) -> State: ...


@dataclass(frozen=True)
class Corrected(ABC):
    """`variance[long, variable]` is the working variance allowed for when mapping back."""

    transform: Transform
    base: Base
    stages: tuple[Stage, ...]
    variables: Variables
    variance: np.ndarray
    known: SeriesIndex | None

    @classmethod
    @abstractmethod
    def fit(cls, search: Search) -> Candidate | None: ...

    @staticmethod
    @abstractmethod
    def read_base(state: State, device: Any) -> Base: ...

    def predict(self, queries: Queries) -> np.ndarray:
        indices, long = queries.indices, queries.kinds
        working = self.base.predict(indices)
        for stage, smoothed in zip(self.stages, self._smoothed, strict=True):
            working = working + stage.gains[long] * smoothed(indices)
        return self._map_back(indices, long, working)

    def condition(self, new: NewData) -> Self:
        return replace(self, known=new.known)

    def state(self) -> State:
        return {
            "transform": self.transform.state(),
            "base": self.base.state(),
            "stages": [stage.state() for stage in self.stages],
            "variables": self.variables.state(),
            "variance": self.variance,
        }

    @classmethod
    def from_state(cls, state: State, known: SeriesIndex | None, device: Any) -> Self:
        return cls(
            Transform.from_state(state["transform"]),
            cls.read_base(state["base"], device),
            tuple(map(Stage.from_state, state["stages"])),
            Variables.from_state(state["variables"]),
            state["variance"],
            known,
        )

    @classmethod
    def tuned(
        cls,
        validation: Validation,
        transform: Transform,
        bases: Sequence[Base],
        refit: Callable[[Observations], Base],
        axes: Sequence[Axis],
        unbias: bool = True,
    ) -> Candidate:
        """Validate one base a fold, and try a correction along each of the `axes`."""
        folds, structure, truth = validation.folds, validation.structure, validation.truth
        pairs = list(zip(bases, folds, strict=True))
        errors = [_residuals(base, transform, fold.valid) for base, fold in pairs]
        stages: tuple[Stage, ...] = ()
        remaining = np.concatenate(errors)
        if axes:
            trials = [
                Trial(known, _residuals(base, transform, known.data), valid.indices, wrong, long)
                for (base, (known, valid, long)), wrong in zip(pairs, errors, strict=True)
            ]
            stages, remaining = fit_correction(trials, structure, axes)
        working = transform.forward(truth).values - remaining
        variance = np.zeros((2, structure.variables.count))
        if unbias and transform.name != "none":
            variance = _variance(validation, transform, working, remaining)
        first = cls(transform, bases[0], stages, structure.variables, variance, folds[0].known)
        return Candidate(
            first._map_back(truth.indices, validation.kinds, working),
            lambda fold: replace(first, base=bases[fold], known=folds[fold].known),
            lambda known: replace(first, base=refit(known.data), known=known if stages else None),
            {"transform": transform.name, "correction": [list(x.smoother.axis) for x in stages]},
            looks_around=bool(stages),
        )

    @cached_property
    def _smoothed(self) -> list[Smoothed]:
        if not self.stages:
            return []
        if self.known is None:
            raise ValueError("a local correction needs the observed entries")
        residuals = _residuals(self.base, self.transform, self.known.data)
        return condition_stages(self.stages, self.known, residuals)

    def _map_back(self, indices: np.ndarray, long: np.ndarray, working: np.ndarray) -> np.ndarray:
        values = self.transform.inverse(indices, working)
        if self.variance.any():
            variance = self.variance[long, self.variables.of(indices)]
            values += variance * self.transform.lift(indices, values)
        return values


def _residuals(base: Base, transform: Transform, data: Observations) -> np.ndarray:
    return transform.forward(data).values - base.predict(data.indices)


def _variance(
    validation: Validation, transform: Transform, working: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """The lift that held-out errors ask for, up to what their working variance explains."""
    indices, means = validation.truth.indices, validation.structure.variables.means
    values = transform.inverse(indices, working)
    lift, shortfall = transform.lift(indices, values), validation.truth.values - values
    rows = []
    for part in (validation.kinds == 0, validation.kinds == 1):
        products, energy, limit = (
            means(indices[part], x[part]) for x in (lift * shortfall, lift**2, errors**2)
        )
        rows.append(np.clip(products / (energy + 1e-300), 0, limit))
    return np.array(rows)
