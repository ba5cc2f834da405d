"""A fitted model on other rows and entries. Only the rows that change are estimated."""

from dataclasses import replace

import numpy as np

from fasttucker.completion.analysis.interventions import WEEK, ConstantRuns
from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.series import SeriesIndex, at_steps, steps_along
from fasttucker.completion.batch import Batch, move
from fasttucker.completion.intervals import MOST_COUNTED
from fasttucker.completion.new_data import NewData
from fasttucker.completion.predictor import Predictor
from fasttucker.data.observations import Observations


def reindex(
    batch: Batch, window: range, reviewed: range = range(0), phase: int = 0, is_trial: bool = False
) -> Predictor:
    """The model on a window of the records, which it numbers from 0, with the batch's change.

    The `reviewed` records are estimated again too. `phase` moves the records along their cycle.
    """
    fitted = batch.fitted
    metadata = fitted.metadata
    axis = batch.axis
    records = batch.records
    parts = [range(size) for size in batch.data.shape]
    parts[records] = window
    shape = tuple(map(len, parts))
    corner = np.array([part.start for part in parts], np.int32)
    rows = list(batch.fitted_rows)
    rows[records] = np.where(batch.is_unrelated, -1, rows[records][window.start : window.stop])
    is_whole = window == batch.all_rows

    def placed(data: Observations) -> Observations:
        return Observations(data.indices - corner, data.values, shape, assume_unique=True)

    changed = placed(batch.data)
    origin = window.start
    if axis:
        ends = changed.indices
        if not batch.is_unrelated:
            old = at_steps(
                np.zeros((2, len(shape)), int), fitted.shape, axis, np.array(metadata.span)
            )
            ends = np.vstack([ends, move(old, batch.moved) - corner])
            origin -= int(batch.moved.get(records, [0])[0])
        steps = steps_along(ends, shape, axis)
        metadata = replace(metadata, span=(int(steps.min()), int(steps.max())))

    # Rows that only count go on one step apart.
    positions = {
        mode: np.append(old, old[-1] + np.arange(1, batch.data.shape[mode]))[parts[mode]]
        for mode, old in {
            **(fitted.known.positions if fitted.known else {}),
            **batch.positions,
        }.items()
    }
    # The fitted entries are shared, and not copied, if they all stay as they are.
    kept = fitted.known
    if not (kept and is_whole) or batch.moved or len(batch.removed) or batch.is_unrelated:
        kept = SeriesIndex(placed(batch.old(window)), {})

    free = []
    counts = []
    estimated = []
    for mode, own in enumerate(rows):
        had = np.append(fitted.calibration.row_counts[mode], 0)[own].astype(int)
        added, lost = (
            np.bincount(x[:, mode] - corner[mode], minlength=len(own))
            for x in (batch.data.indices, batch.removed)
        )
        # A station's row is settled by its history, unless that is shorter than the news. A user's
        # is estimated again whenever its entries are few and at hand, or have few stand-ins.
        is_open = (added >= had) | (is_whole and not (axis and mode in metadata.donor_modes))
        is_open &= had < (1 if batch.is_unrelated else MOST_COUNTED + (not (axis or fitted.known)))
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
    types = _with_room_for(batch)
    recent = _entries_of(known, free)
    if fitted.follows_series and len(recent):
        recent = _without_stuck_sensors(batch, recent, types)
    origin = origin * batch.steps_per_record + phase
    new = NewData(tuple(estimated), known, recent, tuple(free), metadata.ordered, origin, is_trial)
    blends = tuple(
        blend.condition(
            replace(
                new,
                known=types.channel(known, at),
                recent=recent.with_values(types.encode(recent, at)),
            )
        )
        for at, blend in enumerate(fitted.blends)
    )
    features = {
        mode: np.take(np.vstack([x, x[0] * np.nan]), rows[mode], 0)
        for mode, x in metadata.features.items()
    }
    for mode, table in features.items():
        if (given := batch.features.get(mode)) is not None and given.shape[1] == table.shape[1]:
            np.copyto(table, given[parts[mode]], where=np.isnan(table))
    shifts, outliers = (replace(x, cells=x.cells - corner) for x in (batch.shifts, batch.outliers))
    return replace(
        fitted,
        shape=shape,
        blends=blends,
        types=types,
        known=fitted.known and known,
        metadata=replace(metadata, features=features, digest=None),
        calibration=fitted.calibration.on(new, tuple(counts)),
        shifts=shifts,
        outliers=outliers,
    )


def around(batch: Batch, cells: np.ndarray) -> tuple[range, np.ndarray]:
    """The records that bear on the cells and on the batch, and the cells as placed among them."""
    window = batch.all_rows
    if batch.axis or batch.is_unrelated:
        rows = np.vstack([cells, batch.data.indices, batch.removed])[:, batch.records]
        reach = batch.records_in(batch.fitted.metadata.reach) if batch.axis else 0
        window = window[max(rows.min() - reach, 0) : rows.max() + 1 + reach]
    cells = cells.copy()
    cells[:, batch.records] -= window.start
    return window, cells


def _with_room_for(batch: Batch) -> VariableTypes:
    """Bounds that were only inferred give way to new readings."""
    types = batch.types
    data = batch.data
    readings = data.values + batch.shift_at(data.indices)
    rows = types.variables.of(data.indices)
    below, negative, above = (
        np.bincount(rows, x, len(types.kinds)) > 0
        for x in (readings < types.low[rows], readings < 0, readings > types.high[rows])
    )
    low = np.where(types.learnt[0] & below, np.where(negative, -np.inf, 0), types.low)
    return replace(types, low=low, high=np.where(types.learnt[1] & above, np.inf, types.high))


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
    batch: Batch, recent: Observations, types: VariableTypes
) -> Observations:
    """They would drag the other series' fills along. A price, which always stands still, stays."""
    at = ConstantRuns(SeriesIndex(recent, {}), batch.axis, types).entries
    first = max(batch.fitted.metadata.span[0], 0) // batch.steps_per_record
    if not (len(at) and len(early := batch.old(range(first, first + batch.records_in(WEEK))))):
        return recent
    start = ConstantRuns(SeriesIndex(early, {}), batch.axis, types)
    shares = np.append(start.repeated_shares, 1)[start.series.find(recent.indices[at])]
    return recent.take(np.delete(np.arange(len(recent)), at[shares < 0.5]))
