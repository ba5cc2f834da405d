"""A local correction for any model: its residuals, smoothed along one axis after another.

Each stage smooths the leave-one-out errors of the one before, so it adds only what is new. On a
full grid with a separable covariance, that sequence is exact kriging.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasttucker.completion.analysis.series import Axis, SeriesIndex
from fasttucker.completion.analysis.structure import Structure
from fasttucker.completion.components.smoothers import (
    MAX_ACROSS_ROWS,
    AcrossFibres,
    AlongSeries,
    Smoothed,
    fit_along_series,
)
from fasttucker.completion.state import State

_MIN_GAIN = 0.002
# A fibre's covariance costs its length squared for each entry.
_MAX_ACROSS_ENTRIES = 64


@dataclass(frozen=True)
class Stage:
    """A smoother, and the factor on its output in short gaps and in long ones."""

    smoother: AlongSeries | AcrossFibres
    gains: np.ndarray

    def state(self) -> State:
        return {"gains": self.gains, **self.smoother.state()}

    @classmethod
    def from_state(cls, state: State) -> "Stage":
        kind: Any = {"along": AlongSeries, "across": AcrossFibres}[state["smoother"]]
        return cls(kind.from_state(state), state["gains"])


@dataclass(frozen=True)
class Trial:
    """A model's working residuals in one fold, with what judges a correction of them."""

    known: SeriesIndex
    residuals: np.ndarray
    queries: np.ndarray
    errors: np.ndarray
    long: np.ndarray


def condition_stages(
    stages: tuple[Stage, ...], known: SeriesIndex, residuals: np.ndarray
) -> list[Smoothed]:
    predictors = []
    for stage in stages:
        predictor, errors = stage.smoother.condition(known, residuals)
        residuals = _passed_on(residuals, errors, stage.gains)
        predictors.append(predictor)
    return predictors


def _passed_on(residuals: np.ndarray, errors: np.ndarray, gains: np.ndarray) -> np.ndarray:
    return residuals + min(gains[0], 1) * (errors - residuals)


def fit_correction(
    trials: list[Trial], structure: Structure, axes: Sequence[Axis]
) -> tuple[tuple[Stage, ...], np.ndarray]:
    """The stages that lower the held-out error, and the held-out errors that remain."""
    first = trials[0].known
    axes = [axis for axis in axes if _has_company(first, axis)]
    alone = {axis: _try_stage(trials, axis, structure) for axis in axes}
    stages: list[Stage] = []
    for axis in sorted(axes, key=lambda axis: -alone[axis][0]):
        gain, stage, corrected = _try_stage(trials, axis, structure) if stages else alone[axis]
        if gain > _MIN_GAIN:
            stages.append(stage)
            trials = corrected
    return tuple(stages), np.concatenate([trial.errors for trial in trials])


def _has_company(known: SeriesIndex, axis: Axis) -> bool:
    return len(known.along(axis).lengths) < 0.95 * len(known.data)


def _fit_smoother(trial: Trial, axis: Axis, structure: Structure) -> AlongSeries | AcrossFibres:
    known, ordered = trial.known, axis in structure.axes
    short = known.data.shape[axis[0]] <= MAX_ACROSS_ROWS
    if not ordered and short and known.along(axis).lengths.mean() <= _MAX_ACROSS_ENTRIES:
        return AcrossFibres(axis[0])
    return fit_along_series(known, trial.residuals, axis, structure.variables, ordered)


def _try_stage(
    trials: list[Trial], axis: Axis, structure: Structure
) -> tuple[float, Stage, list[Trial]]:
    """The share of the squared error that a stage removes, the stage, and what it leaves."""
    smoother = _fit_smoother(trials[0], axis, structure)
    outputs, left = [], []
    for trial in trials:
        predictor, errors = smoother.condition(trial.known, trial.residuals)
        outputs.append(predictor(trial.queries))
        left.append(errors)
    queries, errors, long = (
        np.concatenate([getattr(trial, name) for trial in trials])
        for name in ("queries", "errors", "long")
    )
    squares = structure.variables.means(queries, errors**2)
    weights = 1 / (structure.variables.spread(squares, queries) + 1e-3 * squares.mean() + 1e-200)
    output = np.concatenate(outputs)
    gains = np.array([_gain(output * part, errors, weights) for part in (~long, long)])
    before = (weights * errors**2).sum()
    after = (weights * (errors - gains[long.astype(int)] * output) ** 2).sum()
    corrected = [
        Trial(
            trial.known,
            _passed_on(trial.residuals, passed, gains),
            trial.queries,
            trial.errors - gains[trial.long.astype(int)] * output,
            trial.long,
        )
        for trial, output, passed in zip(trials, outputs, left, strict=True)
    ]
    # Any stage removes about one entry's worth of error by chance.
    return 1 - after / (before + 1e-200) - 2 / len(errors), Stage(smoother, gains), corrected


def _gain(output: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> float:
    """The least-squares factor, drawn towards the likelihood's own factor of 1."""
    energy = (weights * output**2).sum()
    if not energy:
        return 1.0
    slope = (weights * output * errors).sum() / energy
    variance = ((weights * output * (errors - slope * output) / energy) ** 2).sum()
    return float(np.clip(1 + (slope - 1) * 0.25 / (0.25 + variance), 0, 3))
