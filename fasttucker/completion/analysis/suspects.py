"""Finding wild readings before they reach a fit."""

import numpy as np

from fasttucker.completion.analysis.effects import fit_row_effects
from fasttucker.completion.analysis.series import Series
from fasttucker.completion.analysis.structure import Structure
from fasttucker.completion.analysis.variables import row_quantiles
from fasttucker.data.observations import Observations

_MIN_ENTRIES = 30
# An entry is doubtful beyond this many times the 97th percentile of the residuals' sizes, which
# is 9 deviations of a normal variable and is passed by one Laplace variable in a million.
_FENCE, _TAIL = 4.0, 0.97
_MIN_EVENT = 3


def doubtful_entries(data: Observations, structure: Structure) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the entries far from their rows' added effects, and what those effects expect."""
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
    for _ in range(2):
        expected = fit_row_effects(data.with_values(trusted).take(~doubtful)).predict(data.indices)
        sizes = np.abs(scores - expected)
        usual = row_quantiles(rows, sizes, variables.count, _TAIL)[0]
        doubtful = sizes > np.maximum(_FENCE * usual[rows], 0.1)
        doubtful &= (variables.counts(data.indices) >= _MIN_ENTRIES)[rows] & np.isfinite(span)
        if not doubtful.any():
            break
    expected = middle[doubtful] + expected[doubtful] * span[doubtful]
    unbent = np.sinh(expected, out=expected.copy(), where=skewed[doubtful]) * knee[rows[doubtful]]
    return doubtful, np.where(skewed[doubtful], unbent, expected)


def confirm(
    data: Observations,
    doubtful: np.ndarray,
    expected: np.ndarray,
    predicted: np.ndarray,
    structure: Structure,
) -> np.ndarray:
    """Which doubtful entries stay suspects, given a good model's predictions without them.

    One is cleared if the model comes a third of the way to it, or if it belongs to an event: a run
    of doubtful entries that vary, as a stuck sensor's do not.
    """
    values = data.values[doubtful]
    suspect = np.abs(values - predicted) > 2 / 3 * np.abs(values - expected)
    if structure.axes:
        series = Series(data, structure.axes[0], structure.positions)
        places = np.flatnonzero(doubtful[series.order])
        runs = np.cumsum((np.diff(places, prepend=-2) != 1) | np.isin(places, series.starts))
        readings = np.unique(np.column_stack([runs, data.values[series.order[places]]]), axis=0)
        in_event = np.bincount(readings[:, 0].astype(int))[runs] >= _MIN_EVENT
        suspect &= ~in_event[np.argsort(series.order[places])]
    return suspect
