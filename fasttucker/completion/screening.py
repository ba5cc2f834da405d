"""Intervention analysis of a batch, together with the readings just before it."""

from dataclasses import replace

import numpy as np

from fasttucker.completion.analysis.interventions import (
    DAY,
    MIN_LEVEL,
    WEEK,
    Interventions,
    confirmed_outliers,
    level_shifts,
    outlier_candidates,
)
from fasttucker.completion.analysis.series import (
    SeriesIndex,
    as_table,
    at_steps,
)
from fasttucker.completion.batch import Batch, matches, values_at
from fasttucker.completion.options import Options
from fasttucker.completion.reindex import around, reindex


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
    opened = data.indices[:, records].min() - week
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
