"""A local correction for any model: its residuals, smoothed along one axis after another.

Each stage smooths the leave-one-out errors of the one before, so it adds only what is new. On a
full grid with a separable covariance, that sequence is exact kriging.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
from fasttucker.completion.validation.folds import Validation

_MIN_GAIN = 0.002
# A fibre's covariance costs its length squared for each entry.
_MAX_ACROSS_ENTRIES = 64


class Direction(NamedTuple):
    """An axis, or with a `period` its steps of one phase. One that `leads` is tried first,
    and a `rough` one only serves a comparison."""

    axis: Axis
    period: int = 1
    leads: bool = False
    rough: bool = False


def directions_of(structure: Structure) -> list[Direction]:
    """The axes, the smoothest first, and each mode that is not the fast end of one."""
    ends = {axis[-1] for axis in structure.axes}
    plain = [(mode,) for mode in range(len(structure.shape)) if mode not in ends]
    if len(plain) == 2 and not ends:  # A matrix's row effects already share a level down a column.
        plain = [min(plain, key=lambda axis: (structure.shape[axis[0]], -axis[0]))]
    return [Direction(axis) for axis in (*structure.axes, *plain)]


@dataclass(frozen=True)
class Stage:
    """A smoother, and the factor on its output in short gaps and in long ones."""

    smoother: AlongSeries | AcrossFibres
    gains: np.ndarray

    def passed_on(self, residuals: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """What the next stage smooths, given this one's leave-one-out errors."""
        return residuals + min(self.gains[0], 1) * (errors - residuals)


class _Attempt(NamedTuple):
    """The share of the squared error that a stage removes, and what it leaves."""

    gain: float
    stage: Stage
    residuals: list[np.ndarray]
    errors: np.ndarray


def condition_stages(
    stages: tuple[Stage, ...], known: SeriesIndex, residuals: np.ndarray
) -> list[Smoothed]:
    smoothed = []
    for stage in stages:
        result, errors = stage.smoother.condition(known, residuals)
        residuals = stage.passed_on(residuals, errors)
        smoothed.append(result)
    return smoothed


def fit_correction(
    validation: Validation,
    residuals: list[np.ndarray],
    errors: np.ndarray,
    directions: Sequence[Direction],
) -> tuple[tuple[Stage, ...], np.ndarray]:
    """The stages that lower a model's held-out errors, and the errors that remain. `residuals`
    are those of each fold's known entries."""
    first = validation.folds[0].known
    directions = [x for x in directions if len(first.along(*x[:2]).heads) < 0.95 * len(first.data)]
    stages: list[Stage] = []
    for leads in (True, False):
        alone = [
            (_attempt(validation, residuals, errors, x), x) for x in directions if x.leads == leads
        ]
        before = len(stages)
        for attempt, direction in sorted(alone, key=lambda pair: -pair[0].gain):
            if len(stages) > before:
                attempt = _attempt(validation, residuals, errors, direction)
            if attempt.gain > _MIN_GAIN:
                stages.append(attempt.stage)
                residuals = attempt.residuals
                errors = attempt.errors
    return tuple(stages), errors


def _attempt(
    validation: Validation, residuals: list[np.ndarray], errors: np.ndarray, direction: Direction
) -> _Attempt:
    structure = validation.structure
    first = validation.folds[0].known
    axis, period, _, rough = direction
    ordered = axis in structure.axes
    short = structure.shape[axis[0]] <= MAX_ACROSS_ROWS
    rough |= not validation.options.budget.searches
    smoother: AlongSeries | AcrossFibres
    if not ordered and short and first.along(axis).lengths.mean() <= _MAX_ACROSS_ENTRIES:
        smoother = AcrossFibres(axis[0])
    else:
        smoother = fit_along_series(
            first, residuals[0], axis, structure.variables, ordered, period, rough
        )
    outputs = []
    left = []
    for fold, own in zip(validation.folds, residuals, strict=True):
        smoothed, passed = smoother.condition(fold.known, own)
        outputs.append(smoothed(fold.queries))
        left.append(passed)
    long = validation.long
    output = np.concatenate(outputs)
    weights = validation.balanced(errors)
    after = validation.balanced(errors - output)
    gains = [_gain(output * (long == x), errors, after, validation.runs) for x in (0, 1)]
    stage = Stage(smoother, np.array(gains))
    remaining = errors - stage.gains[long] * output
    share = (weights * remaining**2).sum() / ((weights * errors**2).sum() + 1e-200)
    # Any stage removes about one entry's worth of error by chance.
    passed_on = [stage.passed_on(*pair) for pair in zip(residuals, left, strict=True)]
    return _Attempt(1 - share - 2 / len(errors), stage, passed_on, remaining)


def _gain(output: np.ndarray, errors: np.ndarray, weights: np.ndarray, runs: np.ndarray) -> float:
    """The least-squares factor, drawn towards the likelihood's own factor of 1."""
    energy = (weights * output**2).sum()
    if not energy:
        return 1.0
    slope = (weights * output * errors).sum() / energy
    variance = (np.bincount(runs, weights * output * (errors - slope * output) / energy) ** 2).sum()
    return float(np.clip(1 + (slope - 1) * 0.25 / (0.25 + variance), 0, 3))
