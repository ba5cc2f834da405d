"""What every component can do, and what it is given to do it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.transforms import Transform, candidate_transforms
from fasttucker.completion.new_data import NewData
from fasttucker.completion.options import Options
from fasttucker.completion.state import State
from fasttucker.completion.validation.folds import Validation
from fasttucker.data.observations import Observations
from fasttucker.training.history import History
from fasttucker.training.progress import Report


@dataclass(frozen=True)
class Queries:
    """Coordinates, and the kind of gap that each lies in."""

    indices: np.ndarray
    kinds: np.ndarray


class Component(Protocol):
    """One way to predict, in the user's units."""

    @classmethod
    def fit(cls, search: "Search") -> "Candidate | None":
        """Tune on the held-out entries. None means that it cannot help with this data."""
        ...

    def predict(self, queries: Queries) -> np.ndarray:
        """float64 values, with NaN where it has no answer."""
        ...

    def condition(self, new: NewData) -> Self:
        """The same fitted component on other rows and entries. This one is not changed."""
        ...

    def state(self) -> State: ...

    @classmethod
    def from_state(cls, state: State, known: SeriesIndex | None, device: Any) -> Self:
        """`known` holds the observed entries, if the model kept them."""
        ...


@dataclass
class Candidate:
    """A tuned component, before it has a weight.

    Attributes:
        predicted: Its prediction for each held-out entry.
        in_fold: Builds it from a fold's known entries alone.
        final: Builds it from all the entries.
        choices: What it chose, for the report.
        looks_around: Whether it needs the observed entries to predict.
        stands_in: Whether it answers where another component cannot.
        incumbent: Whether it gives up weight only on clear evidence.
    """

    predicted: np.ndarray
    in_fold: Callable[[int], Component]
    final: Callable[[SeriesIndex], Component]
    choices: dict[str, Any] = field(default_factory=dict)
    looks_around: bool = True
    stands_in: bool = False
    incumbent: bool = False


@dataclass
class Search:
    """One fit in progress. `trusted` is `data` less its doubtful readings."""

    data: Observations
    trusted: Observations
    validation: Validation
    options: Options
    progress: bool | Report | None
    candidates: dict[str, Candidate] = field(default_factory=dict)
    history: History = field(default_factory=History)
    choices: dict[str, Any] = field(default_factory=lambda: {"rank": None, "lags": {}})

    @cached_property
    def transforms(self) -> list[Transform]:
        units = self.validation.structure.units
        return candidate_transforms(self.options.transform, self.trusted, units)
