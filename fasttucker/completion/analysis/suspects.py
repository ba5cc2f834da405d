"""Finding wild readings before they reach a fit."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fasttucker.completion.analysis.effects import fit_row_effects
from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.series import Series, steps_along
from fasttucker.completion.analysis.structure import Structure
from fasttucker.completion.analysis.variables import row_quantiles
from fasttucker.completion.options import NETWORKS, Options
from fasttucker.data.observations import Observations

_MIN_ENTRIES = 30
# An entry is doubtful beyond this many times the 97th percentile of the residuals' sizes, which
# is 9 deviations of a normal variable and is passed by one Laplace variable in a million.
_FENCE, _TAIL = 4.0, 0.97
_MIN_EVENT = 3


class Doubts(NamedTuple):
    """A mask of the entries far from their rows' added effects, and what those effects expect."""

    mask: np.ndarray
    expected: np.ndarray


def find_doubts(
    data: Observations, structure: Structure, meanings: VariableTypes, options: Options
) -> Doubts:
    is_robust = options.model not in NETWORKS if options.robust is None else options.robust
    if not is_robust or len(data) < _MIN_ENTRIES:
        return Doubts(np.zeros(len(data), bool), np.zeros(0))
    # A dry spell says nothing of how hard it can rain, and only plain numbers have a size.
    plain = (data.values != 0) | (structure.variables.spread(meanings.dry, data.indices) == 0)
    plain[meanings.of_kind(data.indices, "angle", "category", "cumulative")] = False
    if plain.all():
        return Doubts(*_far_from_effects(data, structure))
    mask, expected = _far_from_effects(data.take(plain), structure)
    plain[plain] = mask
    return Doubts(plain, expected)


def _far_from_effects(data: Observations, structure: Structure) -> tuple[np.ndarray, np.ndarray]:
    variables = structure.variables
    rows, values = variables.of(data.indices), data.values.astype(np.float64)
    if len(data) < _MIN_ENTRIES:
        return np.zeros(len(data), bool), values[:0]
    low, middle, high = row_quantiles(rows, values, variables.count, 1 - _TAIL, 0.5, _TAIL)
    nonzero = values != 0
    knee = row_quantiles(rows[nonzero], np.abs(values[nonzero]), variables.count, 0.1)[0]
    knee = np.nan_to_num(knee, nan=1.0)
    # Skewed data is judged on a scale that is linear near zero and logarithmic beyond.
    skewed = (high - middle > 2 * (middle - low))[rows]
    bent = np.where(skewed, np.arcsinh(values / knee[rows]), values)
    low, middle, high = row_quantiles(rows, bent, variables.count, 1 - _TAIL, 0.5, _TAIL)[:, rows]
    span = np.where(high > low, high - low, np.inf)
    scores = (bent - middle) / span
    # The second fit leaves out what the first found, which had dragged its rows along.
    trusted, doubtful = scores.clip(-2, 2), np.zeros(len(data), bool)
    for turn in range(2):
        expected = fit_row_effects(data.with_values(trusted).take(~doubtful)).predict(data.indices)
        sizes = np.abs(scores - expected)
        usual = row_quantiles(rows, sizes, variables.count, _TAIL)[0]
        doubtful = sizes > np.maximum(_FENCE * usual[rows], 0.1)
        doubtful &= (variables.counts(data.indices) >= _MIN_ENTRIES)[rows] & np.isfinite(span)
        if not doubtful.any():
            break
        # The others at its step look doubtful too, and without them the step would seem an event.
        if not turn and (is_far := doubtful & (scores != trusted)).any():
            doubtful = is_far
    expected = middle[doubtful] + expected[doubtful] * span[doubtful]
    unbent = np.sinh(expected, out=expected.copy(), where=skewed[doubtful]) * knee[rows[doubtful]]
    return doubtful, np.where(skewed[doubtful], unbent, expected)


def confirmed(
    data: Observations,
    doubts: Doubts,
    structure: Structure,
    predict: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the doubtful entries that stay suspects, and what a good model expects of them.

    One is cleared if the model comes a third of the way to it, or if it belongs to an event:
    doubtful entries that vary, as a stuck sensor's do not, in a run or in several series at once.
    """
    if not len(doubts.expected):
        return doubts
    doubtful = data.take(doubts.mask)
    values, predicted = doubtful.values, predict(doubtful.indices)
    suspect = np.abs(values - predicted) > 2 / 3 * np.abs(values - doubts.expected)
    if axis := structure.axis:
        series = Series(data, axis, structure.positions)
        places = np.flatnonzero(doubts.mask[series.order])
        runs = np.cumsum((np.diff(places, prepend=-2) != 1) | np.isin(places, series.starts))
        suspect &= _variety(runs[np.argsort(series.order[places])], values) < _MIN_EVENT
        # Among many doubtful entries, some share a step by chance.
        by_chance = 4 * len(values) / len(series.busy[0])
        suspect &= (
            _variety(steps_along(doubtful.indices, data.shape, axis), values)
            < _MIN_EVENT + by_chance // 1
        )
    wild = doubts.mask.copy()
    wild[wild] = suspect
    return wild, predicted[suspect]


def _variety(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """How many different values each one's group has."""
    groups = np.unique(groups, return_inverse=True)[1]
    readings = np.unique(np.column_stack([groups, values]), axis=0)
    return np.bincount(readings[:, 0].astype(int))[groups]
