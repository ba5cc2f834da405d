"""Errors of predictions, in float64. Each function takes (actual, predicted), NumPy or torch."""

from typing import Any

import numpy as np

from fasttucker.data.observations import to_numpy


def mae(actual: Any, predicted: Any) -> float:
    """Mean absolute error."""
    return float(np.abs(_errors(actual, predicted)[1]).mean())


def rmse(actual: Any, predicted: Any) -> float:
    """Root mean square error."""
    return float(np.sqrt(np.square(_errors(actual, predicted)[1]).mean()))


def mre(actual: Any, predicted: Any) -> float:
    """Mean of |x − x̂| / |x| over the entries where x is not zero; NaN if there are none."""
    values, errors = _errors(actual, predicted)
    nonzero = values != 0
    return float(np.abs(errors[nonzero] / values[nonzero]).mean()) if nonzero.any() else np.nan


def nre(actual: Any, predicted: Any) -> float:
    """Normalised reconstruction error ‖x − x̂‖ / ‖x‖; NaN if x is all zero."""
    values, errors = _errors(actual, predicted)
    energy = np.square(values).sum()
    return float(np.sqrt(np.square(errors).sum() / energy)) if energy else np.nan


def score(actual: Any, predicted: Any) -> dict[str, float]:
    """All four errors by name."""
    return {metric.__name__: metric(actual, predicted) for metric in (mae, rmse, mre, nre)}


def _errors(actual: Any, predicted: Any) -> tuple[np.ndarray, np.ndarray]:
    values, estimates = (to_numpy(x).astype(np.float64, copy=False) for x in (actual, predicted))
    if values.shape != estimates.shape:
        raise ValueError(f"actual has shape {values.shape} but predicted has {estimates.shape}")
    if not values.size:
        raise ValueError("there are no entries to score")
    return values, estimates - values
