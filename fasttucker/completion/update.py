"""Taking new entries into a fitted model: `append` for good, and `apply` for one fill."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.interventions import (
    DAY,
    MIN_LEVEL,
    WEEK,
    Interventions,
    confirmed_outliers,
    level_shifts,
    outlier_candidates,
)
from fasttucker.completion.analysis.metadata import digest_of
from fasttucker.completion.analysis.series import (
    SeriesIndex,
    as_table,
    at_steps,
    places,
    steps_along,
)
from fasttucker.completion.batch import Batch, matches, values_at
from fasttucker.completion.options import Options
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.recalibration import recalibrated
from fasttucker.completion.reindex import around, reindex

# Fewer steps would hold too few long gaps to judge by.
_RECALIBRATION_STEPS = 96


def append(batch: Batch, options: Options) -> Predictor:
    """The model with the new entries as its own."""
    fitted = batch.fitted
    batch = screened(batch, options, lasting=True)
    rows = batch.rows
    every = range(batch.data.shape[fitted.metadata.records])

    def is_due(steps: int) -> bool:
        period = batch.records_in(steps)
        return (
            bool(fitted.known and fitted.gaps.axis) and rows.start // period < rows.stop // period
        )

    # Once a day, the records before the new ones are estimated again. Left as they were, a gap that
    # crosses an update would be filled from one side, and errors would build on errors.
    reach = batch.records_in(min(fitted.metadata.reach, WEEK)) * is_due(DAY)
    updated = reindex(batch, every, every[max(rows.start - reach, 0) : rows.start])
    if not is_due(_RECALIBRATION_STEPS):
        return updated
    first = min(rows.start, rows.stop - batch.records_in(_RECALIBRATION_STEPS))
    # These weights last, so it takes far worse errors to give up the fit than for one fill.
    return recalibrated(updated, range(first, rows.stop), options, tolerance=1)


def apply(
    batch: Batch, cells: np.ndarray, options: Options, by_position: bool, is_given: bool
) -> tuple[Predictor, np.ndarray]:
    """A predictor for the cells that knows the new entries, and the cells in its coordinates.

    It holds just the stretch of time around them, so its cost does not grow with the history.
    Records that come `by_position` may start anywhere in their cycle. With `is_given`, the entries
    are known ahead, and the other series are to be forecast.
    """
    fitted = batch.fitted
    metadata = fitted.metadata
    axis = fitted.gaps.axis
    records = metadata.records
    shape = batch.data.shape
    # The fitted model itself can answer for later steps.
    grown = {mode for mode, size in enumerate(shape) if size != fitted.shape[mode]}
    fits = batch.is_in_place and grown <= set(axis[:1])
    if not len(batch.data):
        batch = replace(batch, is_unrelated=False)
    elif fits and not batch.is_unrelated and digest_of(batch.data) == metadata.digest:
        return fitted, cells
    elif batch.is_unrelated or ((fitted.known or by_position) and batch.is_other_record()):
        none = Interventions.none(len(shape))
        batch = replace(batch, is_unrelated=True, shifts=none, outliers=none)
    steps = steps_along(batch.data.indices, shape, axis or (records,))
    is_ahead = steps_along(cells, shape, axis or (records,)).max() > max(
        steps.max(initial=0), metadata.span[1]
    )
    if axis or not batch.is_unrelated:  # Unordered rows must not depend on their company.
        batch = screened(batch, options, lasting=False)
    # After an update, the whole of a long record would have to be smoothed again.
    if fits and not batch.rows and (metadata.digest or is_ahead or not fitted.known):
        return fitted, cells
    # Where a record has other values now, what was known of its gaps no longer holds.
    stale = cells[np.isin(cells[:, records], batch.removed[:, records])]
    batch = replace(batch, removed=np.vstack([batch.removed, stale]))
    window, placed = around(batch, cells)
    origin = None
    if axis and batch.is_in_place and not batch.is_unrelated:
        later = batch.data.indices[steps_along(batch.data.indices, shape, axis) > metadata.span[1]]
        variables = batch.types.variables
        is_blank = not np.isin(variables.of(cells), variables.of(later)).all()
        if len(later) and (is_given or (is_blank and steps.max() > metadata.span[1] + MIN_LEVEL)):
            origin = metadata.span[1]
        if is_ahead or origin:  # A forecast learns from the whole record.
            window = range(shape[records])
            placed = cells
    if batch.is_unrelated:
        window = range(shape[records])
        placed = cells
    phase = _best_phase(batch) if batch.is_unrelated and by_position else 0
    local = reindex(batch, window, phase=phase)
    if len(batch.rows) * batch.steps_per_record >= MIN_LEVEL:
        rows = range(batch.rows.start - window.start, batch.rows.stop - window.start)
        local = recalibrated(local, rows, options, tolerance=1 / 3)
    return replace(local, origin=origin), placed


def screened(batch: Batch, options: Options, lasting: bool) -> Batch:
    """The change that is left once the recent readings have been judged again with the new ones.

    Its entries are those that the model lacks, less their level shifts and without outliers.
    """
    fitted = batch.fitted
    axis = fitted.gaps.axis
    records = fitted.metadata.records
    data = batch.data
    # For one fill, a value stored in two precisions is the same, and a row or two get a short look.
    tolerance = 1e-12 if lasting else 1e-6
    is_brief = not lasting and len(batch.rows) * batch.steps_per_record < MIN_LEVEL
    week = batch.records_in(DAY if is_brief else WEEK)
    first = max(batch.rows.start - 2 * week, 0)
    stop = min(batch.rows.stop + week, data.shape[records])
    before = batch.readings(first, stop)
    data = data.take(~np.isclose(values_at(before, data.indices), data.values, tolerance, 0))
    if not len(data):
        return replace(batch, data=data)
    before = before.take(matches(data.indices, before.indices) < 0)
    readings = batch.entries(
        np.vstack([before.indices, data.indices]), np.append(before.values, data.values)
    )
    cells = readings.indices
    if batch.types.contradicted(SeriesIndex(readings, {}), axis, options):
        # A total's constraint goes at once, and a fit is due, as other kinds change the codes.
        kinds = [
            options.kind_of(at) or x.replace("cumulative", "number")
            for at, x in enumerate(batch.types.kinds)
        ]
        outdated = replace(fitted, metadata=replace(fitted.metadata, fitted_entries=0))
        batch = replace(batch, fitted=outdated, types=replace(batch.types, kinds=tuple(kinds)))
    # Verdicts stay open for a week, and the week before that shows what is usual.
    opened = batch.rows.start - week
    shifts = batch.shifts
    steps = range(first * batch.steps_per_record, stop * batch.steps_per_record)
    watches = options.is_robust and fitted.follows_series and stop == data.shape[records]
    if watches and not is_brief and (found := as_table(readings, axis, steps)):
        table, heads = found
        at, columns, sizes = level_shifts(table, alone=True)
        starts = at_steps(heads[columns], data.shape, axis, at + steps.start)
        is_open = starts[:, records] >= opened
        is_open[batch.types.of_kind(starts, "angle", "category")] = False
        shifts = shifts.take(shifts.cells[:, records] < opened)
        shifts += Interventions(starts, np.nan_to_num(table[at, columns]), sizes).take(is_open)
    levelled = readings.with_values(readings.values - shifts.total(cells, data.shape, axis))
    old = values_at(batch.old(first, stop), cells)
    is_news = ~np.isclose(old, levelled.values, tolerance, 0) & (cells[:, records] >= opened)

    def without(aside: np.ndarray) -> Batch:
        removed = cells[is_news & ~np.isnan(old)]
        return replace(batch, data=levelled.take(is_news & ~aside), removed=removed, shifts=shifts)

    expected = np.full(len(cells), np.nan)
    if options.is_robust:
        expected = outlier_candidates(levelled, batch.types)

    def predict(asked: np.ndarray) -> np.ndarray:
        trial = without(~np.isnan(expected))
        window, placed = around(trial, asked)
        return reindex(trial, window).predict(placed) - shifts.total(asked, data.shape, axis)

    if not np.isnan(expected[is_news]).all():
        expected = confirmed_outliers(SeriesIndex(levelled, {}), axis, expected, predict)
    # A category that the fit never saw has no code, so it waits for the next fit.
    for variable, seen in batch.types.categories.items():
        is_unseen = (batch.types.variables.of(cells) == variable) & ~np.isin(levelled.values, seen)
        expected[is_unseen] = levelled.values[is_unseen]
    aside = is_news & ~np.isnan(expected)
    outliers = batch.outliers.take(matches(cells[is_news], batch.outliers.cells) < 0)
    outliers += Interventions(cells, readings.values, levelled.values - expected).take(aside)
    return replace(without(aside), outliers=outliers)


def _best_phase(batch: Batch) -> int:
    """The step of the cycle at which records that only count resemble the fitted ones most."""
    fitted = batch.fitted
    if not (fitted.metadata.periods and fitted.known):
        return 0
    period = fitted.metadata.periods[-1]
    spectra = []
    for part in (fitted.known.data, batch.data):
        part = part.take(slice(None, None, 1 + len(part) // 200_000))
        steps, series = places(part.indices, batch.data.shape, fitted.gaps.axis)
        ranks = pd.Series(part.values).groupby(series).rank(pct=True) - 0.5
        # Series beyond the first thousand share their places, which bounds the memory.
        sums = np.bincount(series % 1000 * period + steps % period, ranks, 1000 * period)
        spectra.append(np.fft.rfft(sums.reshape(-1, period)))
    return int(np.fft.irfft((spectra[0] * spectra[1].conj()).sum(axis=0), period).argmax())
