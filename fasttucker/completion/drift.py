"""Following a series whose level has jumped, as when a sensor is replaced or a meter reset.

The jump is taken out of the entries that the model sees, and put back into its predictions.
"""

from dataclasses import replace

import numpy as np

from fasttucker.completion.analysis.series import axis_length, steps_along
from fasttucker.completion.analysis.shifts import Shifts
from fasttucker.completion.folding import with_values, without_entries
from fasttucker.completion.predictor import Predictor

# One in so many of the latest entries is hidden, over so many steps at least and at most.
_PROBES, _STEPS, _MOST_STEPS = 3, 12, 48
_LEVEL, _MOST_SHIFTS = 0.99, 3


def followed(predictor: Predictor, first: int, stop: int) -> Predictor:
    """The predictor, with any jumps within these new records taken into account."""
    axis, records = predictor.gaps.axis, predictor.outline.records
    if not predictor.follows_series:
        return predictor
    each = axis_length(predictor.shape, axis[1:])
    first = min(first, stop + _STEPS // -each)
    for _ in range(_MOST_SHIFTS):
        assert predictor.known is not None
        data = predictor.known.data
        recent = predictor.known.in_rows(records, first, stop)
        latest = recent[data.indices[recent, records] >= stop + _MOST_STEPS // -each]
        if (cell := _worst_series(predictor, latest)) is None:
            break
        own = recent[np.delete(data.indices[recent] == cell, axis, axis=1).all(axis=1)]
        own = own[np.argsort(steps_along(data.indices[own], data.shape, axis))]
        trial, cells = without_entries(predictor, own)
        errors = data.values[own] - trial.predict(cells)
        # The jump lies where the mean error from there on stands out most.
        cut = int((np.cumsum(errors[::-1]) ** 2 / np.arange(1, len(own) + 1))[::-1].argmax())
        size = float(np.median(errors[cut:]))
        later = np.flatnonzero(
            Shifts(data.indices[own[cut : cut + 1]], np.ones(1)).at(data.indices, data.shape, axis)
        )
        shifts = predictor.shifts.with_another(data.indices[own[cut]], size)
        predictor = replace(with_values(predictor, later, data.values[later] - size), shifts=shifts)
    return predictor


def _worst_series(predictor: Predictor, entries: np.ndarray) -> np.ndarray | None:
    """A cell of the series whose hidden entries lie mostly, and furthest, outside their intervals
    on one side, although a straight line would have come close."""
    assert predictor.known is not None
    data, axis = predictor.known.data, predictor.gaps.axis
    at = entries[data.indices[entries].sum(axis=1) % _PROBES == 0]
    at = np.delete(at, predictor.meanings.of_kind(data.indices[at], "angle", "category"))
    if not 2 <= len(at) < len(entries):
        return None
    trial, cells = without_entries(predictor, at)
    assert trial.known is not None
    predicted, low, high = trial.with_interval(cells, _LEVEL)
    errors = data.values[at] - predicted
    lines = np.abs(data.values[at] - trial.known.interpolate(axis, cells, flat_ends=True))
    failed = (np.abs(errors) > high - low) & (np.abs(errors) > 3 * lines)
    series = trial.known.along(axis).find(cells) + 1
    is_off = np.abs(np.bincount(series, failed * np.sign(errors))) > np.maximum(
        np.bincount(series) / 2, 1
    )
    sizes = np.bincount(series, np.abs(errors) / (high - low + 1e-300)) / np.bincount(series).clip(
        1
    )
    return (
        data.indices[at[np.argmax(series == (sizes * is_off).argmax())]] if is_off.any() else None
    )
