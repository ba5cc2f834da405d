"""A local correction for any model: its residuals, smoothed along one axis after another.

Each stage smooths the leave-one-out errors of the one before, so it adds only what is new. On a
full grid with a separable covariance, that sequence is exact kriging.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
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
from fasttucker.completion.validation.folds import Fold, Validation
from fasttucker.kernels.cpu.runtime.jobs import map_jobs

_MIN_GAIN = 0.002
# A fibre's covariance costs its length squared for each entry.
_MAX_ACROSS_ENTRIES = 64


class Direction(NamedTuple):
    """An axis, or with a `period` its steps of one phase. A `rough` fit serves a comparison."""

    axis: Axis
    period: int = 1
    rough: bool = False


def directions_of(structure: Structure) -> list[Direction]:
    """The axes, the smoothest first, and each mode that is not the fast end of one."""
    ends = {axis[-1] for axis in structure.axes}
    plain = [(mode,) for mode in range(len(structure.shape)) if mode not in ends]
    if len(plain) == 2 and not ends:  # A matrix's row effects already share a level down a column.
        plain = [min(plain[::-1], key=lambda axis: structure.shape[axis[0]])]
    return list(map(Direction, (*structure.axes, *plain)))


@dataclass(frozen=True)
class Stage:
    """A smoother, and the factor on its output in short gaps and in long ones."""

    smoother: AlongSeries | AcrossFibres
    gains: np.ndarray

    def passed_on(self, residuals: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """What the next stage smooths, given this one's leave-one-out errors."""
        return residuals + min(self.gains[0], 1) * (errors - residuals)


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
    structure = validation.structure
    first = validation.folds[0].known
    long = validation.long
    stages = []
    for axis, period, rough in directions:
        lengths = first.along(axis, period).lengths
        if lengths.mean() < 1.05:
            continue
        ordered = axis in structure.axes
        is_short = (
            structure.shape[axis[0]] <= MAX_ACROSS_ROWS and lengths.mean() <= _MAX_ACROSS_ENTRIES
        )
        smoother: AlongSeries | AcrossFibres = AcrossFibres(axis[0])
        if ordered or not is_short:
            rough |= not validation.options.budget.searches
            smoother = fit_along_series(
                first, residuals[0], axis, structure.variables, ordered, period, rough
            )
        outputs, left = zip(
            *map_jobs(partial(_smooth, smoother), zip(validation.folds, residuals, strict=True)),
            strict=True,
        )
        output = np.concatenate(outputs)
        scales = validation.scales(errors - output)
        gains = [
            _gain(scales * output * (long == x), scales * errors, validation.runs) for x in (0, 1)
        ]
        stage = Stage(smoother, np.array(gains))
        remaining = errors - stage.gains[long] * output
        before, after = np.square(validation.scales(errors) * [errors, remaining]).sum(axis=1)
        # Any stage removes about one entry's worth of error by chance.
        if after < before * (1 - _MIN_GAIN - 2 / len(errors)):
            stages.append(stage)
            residuals = list(map(stage.passed_on, residuals, left))
            errors = remaining
    return tuple(stages), errors


def _smooth(
    smoother: AlongSeries | AcrossFibres, job: tuple[Fold, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    fold, residuals = job
    smoothed, left = smoother.condition(fold.known, residuals)
    return smoothed(fold.queries), left


def _gain(output: np.ndarray, errors: np.ndarray, runs: np.ndarray) -> float:
    """The least-squares factor, drawn towards the likelihood's own factor of 1."""
    if not (energy := output @ output):
        return 1.0
    slope = output @ errors / energy
    variance = (np.bincount(runs, output * (errors - slope * output) / energy) ** 2).sum()
    return float(np.clip(1 + (slope - 1) / (1 + 4 * variance), 0, 3))
