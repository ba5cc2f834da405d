"""New entries beside the fitted ones: which are known already, which differ, and which to trust."""

from dataclasses import dataclass, replace

import numpy as np

from fasttucker.completion.analysis.series import (
    Positions,
    SeriesIndex,
    at_steps,
    axis_length,
    other_modes,
    steps_along,
)
from fasttucker.completion.predictor import Predictor
from fasttucker.data.groups import flat_keys
from fasttucker.data.observations import Observations

# Values that differ by less than this share are one value, stored in two precisions.
_SAME = 1e-6
_MIN_EVENT, _WILD_RECORDS, _EARLY_ENTRIES = 3, 8, 50_000


@dataclass(frozen=True)
class Arrival:
    """New entries, on the fitted axes as they have grown to hold them.

    Attributes:
        moved: For each mode, the grown row of each fitted row, or None if they all stay.
        positions: Of the grown modes that are uneven.
        features: Side information for the grown modes that have any.
        by_position: Whether the records only count, so that they may be other records.
    """

    data: Observations
    moved: tuple[np.ndarray | None, ...]
    positions: Positions
    features: dict[int, np.ndarray]
    by_position: bool


def holds_other_records(fitted: Predictor, arrival: Arrival, is_shorter: bool) -> bool:
    """Whether the entries contradict the fitted ones at the same coordinates throughout. As many
    records with the very same gaps are the fitted ones, revised."""
    stop = int(arrival.data.indices[:, fitted.metadata.records].max(initial=0)) + 1
    match, _, is_other = compared(
        fitted, arrival, old_entries(fitted, arrival, 0, stop), arrival.data
    )
    return (
        (is_other or not len(match))
        if is_shorter
        else is_other and bool(fitted.known and (match < 0).any())
    )


def compared(
    fitted: Predictor, arrival: Arrival, old: Observations, data: Observations
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each entry's old one or −1, whether its value has changed, and whether most have."""
    match = matches(old, data.indices)
    differs = (match >= 0) & ~np.isclose(np.append(old.values, 0)[match], data.values, _SAME, 0)
    agrees = (match >= 0) & ~differs & (data.values != 0)  # Any two dry days agree.
    return match, differs, bool(differs.sum() > agrees.sum()) or _is_foreign(fitted, arrival)


def fitted_span(fitted: Predictor, arrival: Arrival) -> list[int]:
    """The fitted first and last steps, on the grown axes."""
    if not (axis := fitted.gaps.axis):
        return [0]
    ends = np.zeros((2, len(fitted.shape)), np.int32)
    ends = at_steps(ends, fitted.shape, axis, np.array(fitted.metadata.span))
    return list(steps_along(moved_indices(ends, arrival.moved), arrival.data.shape, axis).tolist())


def old_entries(fitted: Predictor, arrival: Arrival, first: int, stop: int) -> Observations:
    """The kept entries of these records, on the grown axes."""
    if fitted.known is None:
        return arrival.data.take(slice(0))
    records, data = fitted.metadata.records, fitted.known.data
    if (moved := arrival.moved[records]) is not None:
        first, stop = np.searchsorted(moved, [first, stop]).tolist()
    if first > 0 or stop < data.shape[records]:
        data = data.take(fitted.known.in_rows(records, first, stop))
    indices = moved_indices(data.indices, arrival.moved)
    return Observations(indices, data.values, arrival.data.shape, assume_unique=True)


def early_entries(fitted: Predictor, arrival: Arrival) -> SeriesIndex | None:
    """Some kept entries from the start of the record, on the grown axes."""
    assert fitted.known is not None
    axis, shape = fitted.gaps.axis, arrival.data.shape
    first = fitted_span(fitted, arrival)[0] // axis_length(shape, axis[1:])
    rows = 1 + _EARLY_ENTRIES * fitted.shape[axis[0]] // len(fitted.known.data)
    early = old_entries(fitted, arrival, first, first + rows)
    return SeriesIndex(early, {}) if len(early) else None


def matches(old: Observations, indices: np.ndarray) -> np.ndarray:
    """The old entry at each coordinate, or −1."""
    if not len(old) or not len(indices) or (indices.min(axis=0) > old.indices.max(axis=0)).any():
        return np.full(len(indices), -1)
    keys, asked = np.split(flat_keys(np.concatenate([old.indices, indices]), old.shape), [len(old)])
    order = np.argsort(keys, kind="stable")
    found = order[np.minimum(np.searchsorted(keys, asked, sorter=order), len(old) - 1)]
    return np.where(keys[found] == asked, found, -1)


def moved_indices(indices: np.ndarray, moved: tuple[np.ndarray | None, ...]) -> np.ndarray:
    if all(rows is None for rows in moved):
        return indices
    pairs = zip(moved, indices.T, strict=True)
    return np.column_stack([old if new is None else new[old] for new, old in pairs]).astype(
        np.int32
    )


def usable(fitted: Predictor, arrival: Arrival) -> Observations:
    """The new entries as the model keeps them: without its shifts, and without any category that
    the fit never saw, which has no code."""
    data, shifts = (
        arrival.data,
        replace(fitted.shifts, cells=moved_indices(fitted.shifts.cells, arrival.moved)),
    )
    if shifts:
        data = data.with_values(data.values - shifts.at(data.indices, data.shape, fitted.gaps.axis))
    rows, unknown = fitted.meanings.variables.of(data.indices), np.zeros(len(data), bool)
    for variable, seen in fitted.meanings.categories.items():
        unknown |= (rows == variable) & ~np.isin(data.values, seen)
    return data.take(~unknown) if unknown.any() else data


def with_recent_wild(fitted: Predictor, arrival: Arrival, data: Observations) -> Observations:
    """And the readings that were left out just before, so that a change that arrives one row at a
    time is believed, whole, once it has gone on for long enough."""
    if not fitted.metadata.wild:
        return data
    table, records = np.array(fitted.metadata.wild), fitted.metadata.records
    cells = moved_indices(table[:, :-1].astype(np.int32), arrival.moved)
    is_recent = (
        cells[:, records]
        >= data.indices[:, records].min(initial=data.shape[records]) - _WILD_RECORDS
    )
    kept = is_recent & (matches(data, cells) < 0)
    indices, values = (
        np.vstack([cells[kept], data.indices]),
        np.append(table[kept, -1], data.values),
    )
    return Observations(indices, values, data.shape, assume_unique=True)


def wild_mask(fitted: Predictor, data: Observations) -> np.ndarray:
    """The readings far beyond all that was fitted, unless they vary as a real change does."""
    transform = getattr(next(iter(fitted.blends[0].components.values())), "transform", None)
    if transform is None or fitted.model is not None or fitted.meanings.is_coded:
        return np.zeros(len(data), bool)
    rows = transform.variables.of(data.indices)
    is_fitted, rows = rows < len(transform.low), np.minimum(rows, len(transform.low) - 1)
    room = (transform.high - transform.low)[rows]
    beyond: np.ndarray = is_fitted & (
        (data.values > transform.high[rows]) | (data.values < transform.low[rows] - room / 3)
    )
    return beyond & (len(np.unique(data.values[beyond])) < _MIN_EVENT)


def _is_foreign(fitted: Predictor, arrival: Arrival) -> bool:
    """For a model that kept no entries: whether most lie far outside its intervals."""
    if fitted.known is not None or not arrival.by_position:
        return False
    data = arrival.data.take(slice(None, None, 1 + len(arrival.data) // 1000))
    data = data.take(np.flatnonzero((data.indices < fitted.shape).all(axis=1)))
    low, high = fitted.interval(data.indices, 0.9)
    return bool(np.count_nonzero((data.values < low) | (data.values > high)) > len(data) / 3)


def best_phase(fitted: Predictor, data: Observations) -> int:
    """The step of the cycle at which records that only count resemble the fitted ones most."""
    if not fitted.metadata.periods or fitted.known is None:
        return 0
    period, axis, spectra = fitted.metadata.periods[-1], fitted.gaps.axis, []
    others = other_modes(data.order, axis)
    for part in (fitted.known.data, data):
        part = part.take(slice(None, None, 1 + len(part) // 200_000))
        series = flat_keys(part.indices, data.shape, others)
        count, phases = (
            axis_length(data.shape, tuple(others)),
            steps_along(part.indices, data.shape, axis) % period,
        )
        if count * period > 1 << 24:
            return 0
        sizes = np.bincount(series, minlength=count) + 1e-9
        values = part.values - (np.bincount(series, part.values, count) / sizes)[series]
        values /= (np.bincount(series, np.abs(values), count) / sizes)[series] + 1e-300
        cells = series * period + phases
        profile = np.bincount(cells, values, count * period) / np.bincount(
            cells, minlength=count * period
        ).clip(1)
        spectra.append(np.fft.rfft(profile.reshape(count, period)))
    return int(np.fft.irfft((spectra[0] * spectra[1].conj()).sum(axis=0), period).argmax())
