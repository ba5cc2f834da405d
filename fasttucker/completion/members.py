"""One way to predict: a transform, a model of the working values, and a local correction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fasttucker.completion.bayes import Posterior
from fasttucker.completion.correction import Stage, Trial, condition_stages, fit_correction
from fasttucker.completion.holdout import Fold, all_held_out
from fasttucker.completion.networks import Network
from fasttucker.completion.rows import RowEffects
from fasttucker.completion.series import Known
from fasttucker.completion.structure import Structure
from fasttucker.completion.transforms import Transform
from fasttucker.completion.variables import Variables
from fasttucker.data.observations import Observations

Base = RowEffects | Posterior | Network
# Maps queries, and whether each lies in a long gap, to values in the user's units.
Forecast = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Member:
    """`variance[long, variable]` is the working variance allowed for when mapping back."""

    name: str
    transform: Transform
    base: Base
    stages: tuple[Stage, ...]
    variables: Variables
    variance: np.ndarray

    def forecast(self, known: Known | None) -> Forecast:
        """Condition the correction on the known entries."""
        predictors = []
        if self.stages:
            if known is None:
                raise ValueError("a local correction needs the observed entries")
            residuals = _residuals(self.base, self.transform, known.data)
            predictors = condition_stages(self.stages, known, residuals)

        def predict(queries: np.ndarray, long: np.ndarray) -> np.ndarray:
            working = self.base.predict(queries)
            for stage, predictor in zip(self.stages, predictors, strict=True):
                working = working + stage.gains[long] * predictor(queries)
            return self.map_back(queries, long, working)

        return predict

    def map_back(self, queries: np.ndarray, long: np.ndarray, working: np.ndarray) -> np.ndarray:
        values = self.transform.inverse(queries, working)
        if self.variance.any():
            variance = self.variance[long, self.variables.of(queries)]
            values += variance * self.transform.lift(queries, values)
        return values


class Candidate(NamedTuple):
    """A member as fitted in the first fold, and its predictions for every held-out entry."""

    member: Member
    predicted: np.ndarray


def _residuals(base: Base, transform: Transform, data: Observations) -> np.ndarray:
    return transform.forward(data).values - base.predict(data.indices)


@dataclass
class Bench:
    """The folds on which members are tuned."""

    folds: list[Fold]
    structure: Structure

    def __post_init__(self) -> None:
        self.truth = all_held_out(self.folds)
        self.kinds = np.concatenate([fold.long for fold in self.folds]).astype(np.intp)

    def loss(self, candidate: Candidate) -> float:
        return self.structure.variables.loss(self.truth, candidate.predicted, self.kinds)

    def tune(
        self,
        name: str,
        transform: Transform,
        bases: Sequence[Base],
        axes: str | None,
        unbias: bool = True,
    ) -> Candidate:
        """Validate one base a fold. `axes` is "all" or "main" for a correction, or None."""
        pairs = list(zip(bases, self.folds, strict=True))
        errors = [_residuals(base, transform, fold.valid) for base, fold in pairs]
        stages: tuple[Stage, ...] = ()
        remaining = np.concatenate(errors)
        if axes:
            trials = [
                Trial(known, _residuals(base, transform, known.data), valid.indices, wrong, long)
                for (base, (known, valid, long)), wrong in zip(pairs, errors, strict=True)
            ]
            stages, remaining = fit_correction(trials, self.structure, axes == "main")
        working = transform.forward(self.truth).values - remaining
        variables = self.structure.variables
        variance = np.zeros((2, variables.count))
        if unbias and transform.name != "none":
            variance = self._variance(transform, working, remaining)
        member = Member(name, transform, bases[0], stages, variables, variance)
        return Candidate(member, member.map_back(self.truth.indices, self.kinds, working))

    def _variance(
        self, transform: Transform, working: np.ndarray, errors: np.ndarray
    ) -> np.ndarray:
        """The lift that held-out errors ask for, up to what their working variance explains."""
        indices, means = self.truth.indices, self.structure.variables.means
        values = transform.inverse(indices, working)
        lift, shortfall = transform.lift(indices, values), self.truth.values - values
        rows = []
        for part in (self.kinds == 0, self.kinds == 1):
            products, energy, limit = (
                means(indices[part], x[part]) for x in (lift * shortfall, lift**2, errors**2)
            )
            rows.append(np.clip(products / (energy + 1e-300), 0, limit))
        return np.array(rows)
