"""A fitted model on other rows and entries. Only the rows that change are estimated."""

from dataclasses import replace

import numpy as np

from fasttucker.completion.analysis.interventions import WEEK, ConstantRuns
from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.series import SeriesIndex, at_steps, steps_along
from fasttucker.completion.analysis.transforms import extremes
from fasttucker.completion.batch import Batch, move
from fasttucker.completion.intervals import MOST_COUNTED
from fasttucker.completion.new_data import NewData
from fasttucker.completion.predictor import Predictor
from fasttucker.data.observations import Observations


def reindex(batch: Batch, window: range, reviewed: range = range(0), phase: int = 0) -> Predictor:
    """The model on a window of the records, which it numbers from 0, with the batch's change.

    The `reviewed` records are estimated again too. `phase` moves the records along their cycle.
    """
    fitted = batch.fitted
    metadata = fitted.metadata
    axis = fitted.gaps.axis
    records = metadata.records
    parts = [
        window if mode == records else range(size) for mode, size in enumerate(batch.data.shape)
    ]
    shape = tuple(map(len, parts))
    corner = np.array([part.start for part in parts], np.int32)
    rows = [
        x[part.start : part.stop].copy() for x, part in zip(batch.fitted_rows, parts, strict=True)
    ]
    is_whole = shape == batch.data.shape

    def placed(data: Observations) -> Observations:
        return Observations(data.indices - corner, data.values, shape, assume_unique=True)

    changed = placed(batch.data)
    origin = window.start * batch.steps_per_record
    if batch.is_unrelated:
        rows[records].fill(-1)
    span = steps_along(changed.indices, shape, axis) if axis else np.zeros(1, int)
    if axis and not batch.is_unrelated:
        ends = at_steps(np.zeros((2, len(shape)), int), fitted.shape, axis, np.array(metadata.span))
        span = np.append(span, steps_along(move(ends, batch.moved) - corner, shape, axis))
        if (moved := batch.moved[records]) is not None:
            origin -= int(moved[0]) * batch.steps_per_record

    positions = {}
    for mode, old in {
        **(fitted.known.positions if fitted.known else {}),
        **batch.positions,
    }.items():
        # Rows that only count go on one step apart.
        more = old[-1] + 1 + np.arange(batch.data.shape[mode] - len(old))
        positions[mode] = np.append(old, more)[parts[mode]]
    # The fitted entries are shared, and not copied, if they all stay as they are.
    kept = fitted.known
    if not (kept and is_whole and batch.is_in_place) or len(batch.removed) or batch.is_unrelated:
        kept = SeriesIndex(placed(batch.old(window.start, window.stop)), {})

    free = []
    counts = []
    estimated = []
    for mode, own in enumerate(rows):
        had = np.append(fitted.calibration.row_counts[mode], 0)[own].astype(int)
        added = np.bincount(changed.indices[:, mode], minlength=len(own))
        lost = np.bincount(batch.removed[:, mode] - corner[mode], minlength=len(own))
        # A station's row is settled by its history, unless that is shorter than the news. A user's
        # is estimated again whenever all of its few entries are at hand.
        is_open = (added >= had) | (is_whole and mode not in metadata.donor_modes)
        is_open &= had < (1 if batch.is_unrelated else MOST_COUNTED)
        is_touched = np.where(mode == records, added + lost, added * is_open) > 0
        free.append((own < 0) | is_touched)
        counts.append(
            np.clip(had + added - lost * (had < MOST_COUNTED), 0, MOST_COUNTED).astype(np.uint8)
        )
        # An estimate is forgotten if it had no entries, or one that has since been removed.
        forgets = lost > 0 if mode in metadata.ordered else had == 0
        estimated.append(np.where(free[-1] & forgets, -1, own))
        if not fitted.known:
            # Other values for a step's entries replace them.
            stand_ins = (had - added * (mode in axis)).clip(0) * is_touched
            kept = kept.joined(_pseudo_entries(fitted, rows, mode, stand_ins), {})
    free[records][reviewed] = True

    known = kept.joined(changed, positions)
    new = NewData(
        tuple(rows), known, _entries_of(known, free), tuple(free), metadata.ordered, origin + phase
    )
    shifts = replace(batch.shifts, cells=batch.shifts.cells - corner)
    types = batch.types
    if len(changed):  # Bounds that were only inferred give way to new readings.
        readings = changed.with_values(changed.values + shifts.total(changed.indices, shape, axis))
        least, greatest = extremes(readings, types.variables)
        is_learnt = types.learnt & (types.variables.counts(changed.indices) > 0)
        low = np.where(
            is_learnt[0] & (least < types.low), np.where(least < 0, -np.inf, 0), types.low
        )
        high = np.where(is_learnt[1] & (greatest > types.high), np.inf, types.high)
        types = replace(types, low=low, high=high)
    features = {}
    for mode, old in metadata.features.items():
        table = new.take(mode, old, new=np.nan)
        if (given := batch.features.get(mode)) is not None and given.shape[1] == old.shape[1]:
            table = np.where(np.isnan(table), given[parts[mode]], table)
        features[mode] = table
    recent = _without_stuck_sensors(fitted, batch, new.recent, types)
    new = replace(new, rows=tuple(estimated))
    blends = []
    for channel, blend in enumerate(fitted.blends):
        coded = recent.with_values(types.encode(recent, channel))
        blends.append(
            blend.condition(replace(new, known=types.channel(known, channel), recent=coded))
        )
    span_ends = int(span.min()), int(span.max())
    return replace(
        fitted,
        shape=shape,
        blends=tuple(blends),
        types=types,
        known=fitted.known and known,
        metadata=replace(metadata, span=span_ends, features=features, digest=None),
        calibration=fitted.calibration.on(new, tuple(counts)),
        shifts=shifts,
        outliers=replace(batch.outliers, cells=batch.outliers.cells - corner),
        dependence=fitted.dependence and fitted.dependence.on(shape),
    )


def around(batch: Batch, cells: np.ndarray) -> tuple[range, np.ndarray]:
    """The records that bear on the cells and on the batch, and the cells as placed among them."""
    fitted = batch.fitted
    records = fitted.metadata.records
    window = range(batch.data.shape[records])
    if fitted.gaps.axis or batch.is_unrelated:
        rows = np.append(cells[:, records], [*batch.rows[:1], *batch.rows[-1:]]).astype(int)
        reach = batch.records_in(fitted.metadata.reach) if fitted.gaps.axis else 0
        window = window[max(rows.min() - reach, 0) : rows.max() + 1 + reach]
    cells = cells.copy()
    cells[:, records] -= window.start
    return window, cells


def _entries_of(known: SeriesIndex, rows: list[np.ndarray]) -> Observations:
    """Those in any of the marked rows."""
    found = [np.zeros(0, np.intp)]
    for mode, marked in enumerate(rows):
        if len(ends := np.flatnonzero(marked)):
            at = known.in_rows(mode, ends[0], ends[-1] + 1)
            found.append(at[marked[known.data.indices[at, mode]]])
    return known.data.take(np.unique(np.concatenate(found)))


def _pseudo_entries(
    fitted: Predictor, rows: list[np.ndarray], mode: int, counts: np.ndarray
) -> Observations:
    """For a model that kept no entries: so many of its own predictions in each row of a mode. They
    stand in for the row's history, so that a new entry moves it only by its share."""
    choices = [np.flatnonzero(own >= 0) for own in rows]
    own = np.repeat(np.arange(len(counts)), counts * all(map(len, choices)))
    rng = np.random.default_rng(0)
    cells = np.column_stack([rng.choice(x, len(own)) for x in choices])
    cells[:, mode] = own
    values = fitted.predict(np.column_stack(list(map(np.take, rows, cells.T))))
    return Observations(cells, values, tuple(map(len, rows)), assume_unique=True)


def _without_stuck_sensors(
    fitted: Predictor, batch: Batch, recent: Observations, types: VariableTypes
) -> Observations:
    """They would drag the other series' fills along. A price, which always stands still, stays."""
    axis = fitted.gaps.axis
    if not (fitted.follows_series and len(recent)):
        return recent
    at = ConstantRuns(SeriesIndex(recent, {}), axis, types).entries
    first = max(fitted.metadata.span[0], 0) // batch.steps_per_record
    if not (len(at) and len(early := batch.old(first, first + batch.records_in(WEEK)))):
        return recent
    start = SeriesIndex(early, {})
    shares = np.append(ConstantRuns(start, axis, types).repeated_shares, 1)
    stuck = at[shares[start.along(axis).find(recent.indices[at])] < 0.5]
    return recent.take(np.delete(np.arange(len(recent)), stuck))
