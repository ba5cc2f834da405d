"""What every component can do, and what it is given to do it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from fasttucker.completion.analysis.gaps import ALONE, KINDS, Queries
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.transforms import Transform, candidate_transforms
from fasttucker.completion.new_data import NewData
from fasttucker.completion.options import Options
from fasttucker.completion.validation.folds import Fold, Validation
from fasttucker.completion.validation.mixture import Mixture
from fasttucker.completion.validation.weights import fit_weights
from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.runtime.jobs import map_jobs
from fasttucker.training.history import History
from fasttucker.training.progress import Report

_MIN_SHARE = 0.012
# It gives up weight only on clear evidence.
_INCUMBENT = "linear"


class Component(Protocol):
    """One way to predict, in the user's units.

    It is a dataclass, and is saved by its fields. A field `known` gets the observed entries.
    """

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


@dataclass
class Candidate:
    """A tuned component, before it has a weight.

    Attributes:
        predicted: Its prediction for each held-out entry.
        in_fold: Builds it from the known entries of a fold, given with its number.
        final: Builds it from all the entries.
        transform: The scale that it works on, if any.
        choices: What it chose, for the report.
        needs: The components whose answers it reads.
    """

    predicted: np.ndarray
    in_fold: Callable[[int, Fold], Component]
    final: Callable[[SeriesIndex], Component]
    transform: Transform | None = None
    choices: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()


@dataclass
class Search:
    """One fit in progress. `data` has the doubtful readings too, which `validation` leaves out."""

    data: Observations
    validation: Validation
    options: Options
    progress: bool | Report | None
    candidates: dict[str, Candidate] = field(default_factory=dict)
    history: History = field(default_factory=History)
    choices: dict[str, Any] = field(default_factory=lambda: {"rank": None, "lags": {}})

    @cached_property
    def transforms(self) -> list[Transform]:
        trusted = self.validation.holdouts.known.data
        units = self.validation.structure.units
        return candidate_transforms(self.options.transform, trusted, units)

    @property
    def stand_in(self) -> str:
        """The first candidate answers where another cannot."""
        return next(iter(self.candidates))

    @property
    def answers(self) -> dict[str, np.ndarray]:
        return {name: candidate.predicted for name, candidate in self.candidates.items()}

    def widen(self, folds: int) -> None:
        """Hold out more entries, and have every candidate, as it was tuned, predict them."""
        folds = min(folds, self.validation.folds_afforded)
        if folds <= (first := len(self.validation.folds)):
            return
        # One that earns next to no weight is not worth the time.
        at = (
            self.validation.kinds,
            self.validation.structure.variables.of(self.validation.truth.indices),
        )
        shares = {
            n: np.mean(x[at] * self.validation.importance)
            for n, x in self.mixture().weights.items()
        }
        self.candidates = {
            name: x
            for name, x in self.candidates.items()
            if shares.get(name, 0) > _MIN_SHARE or name in (_INCUMBENT, self.stand_in)
        }
        self.validation = self.validation.with_folds(folds)

        def answers(number: int) -> list[np.ndarray]:
            fold = self.validation.folds[number]
            return [x.in_fold(number, fold).predict(fold.queries) for x in self.candidates.values()]

        found = map_jobs(answers, range(first, folds))
        for candidate, *parts in zip(self.candidates.values(), *found, strict=True):
            candidate.predicted = np.concatenate([candidate.predicted, *parts])

    def mixture(self) -> Mixture:
        """Weights for the candidates so far."""
        variables = self.validation.structure.variables
        names = list(self.candidates)
        mixture = Mixture({}, variables, self.stand_in)
        weights = np.ones((KINDS, variables.count, 1))
        if len(names) > 1:
            columns = np.column_stack([mixture.answer(self.answers, name) for name in names])
            incumbent = names.index(_INCUMBENT) if _INCUMBENT in names else None
            weights = fit_weights(self.validation, columns, incumbent)
            # Nothing can be held out between samples, so nothing there can beat the incumbent.
            if self.validation.structure.is_sampled and incumbent is not None:
                weights[np.arange(KINDS) & ALONE > 0] = np.eye(len(names))[incumbent]
        shares = zip(names, np.moveaxis(weights, 2, 0), strict=True)
        return replace(mixture, weights={name: x.copy() for name, x in shares if x.any()})
