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
from fasttucker.completion.analysis.series import SeriesIndex, as_table, at_steps
from fasttucker.completion.batch import Batch, matches, values_at
from fasttucker.completion.options import Options
from fasttucker.completion.reindex import around, reindex


def screened(batch: Batch, options: Options, lasting: bool) -> Batch:
    """The change that is left once the recent readings have been judged again with the new ones.

    Its entries are those that the model lacks, less their level shifts and without outliers.
    """
    fitted = batch.fitted
    axis = batch.axis
    records = batch.records
    data = batch.data
    types = batch.types
    # For one fill, a value stored in two precisions is the same, and a row or two get a short look.
    tolerance = 1e-12 if lasting else 1e-6
    is_brief = not lasting and batch.steps < MIN_LEVEL
    start = min(batch.rows.start, fitted.shape[records])
    week = batch.records_in(DAY if is_brief else WEEK)
    rows = batch.all_rows[max(start - 2 * week, 0) : batch.rows.stop + week]
    before = batch.readings(rows)
    data = data.take(~np.isclose(values_at(before, data.indices), data.values, tolerance, 0))
    if not len(data):
        return replace(batch, data=data)
    before = before.take(matches(data.indices, before.indices) < 0)
    readings = SeriesIndex(before, {}).joined(data, {})
    cells = readings.data.indices
    values = readings.data.values
    if types.contradicted(readings, axis, options):
        # A total's constraint goes at once, and a fit is due, as other kinds change the codes.
        kinds = (
            options.kind_of(at) or x.replace("cumulative", "number")
            for at, x in enumerate(types.kinds)
        )
        outdated = replace(fitted, metadata=replace(fitted.metadata, fitted_entries=0))
        batch = replace(batch, fitted=outdated, types=replace(types, kinds=tuple(kinds)))
    # Verdicts stay open for a week, and the week before that shows what is usual.
    opened = data.indices[:, records].min() - week
    steps = range(rows.start * batch.steps_per_record, rows.stop * batch.steps_per_record)
    watches = options.is_robust and fitted.follows_series and rows.stop == len(batch.all_rows)
    if watches and not is_brief and (found := as_table(readings.data, axis, steps)):
        table, heads = found
        at, columns, sizes = level_shifts(table, alone=True)
        starts = at_steps(heads[columns], data.shape, axis, at + steps.start)
        is_open = starts[:, records] >= opened
        is_open[types.of_kind(starts, "angle", "category")] = False
        closed = batch.shifts.take(batch.shifts.cells[:, records] < opened)
        batch = replace(
            batch,
            shifts=closed + Interventions(starts, table[at, columns], sizes).take(is_open),
        )
    levelled = values - batch.shift_at(cells)
    readings = readings.with_values(levelled)
    old = values_at(batch.old(rows), cells)
    is_news = ~np.isclose(old, levelled, tolerance, 0) & (cells[:, records] >= opened)
    batch = replace(batch, removed=cells[is_news & ~np.isnan(old)])

    def trusted() -> Batch:
        return replace(batch, data=readings.data.take(is_news & np.isnan(expected)))

    def predict(asked: np.ndarray) -> np.ndarray:
        window, placed = around(trusted(), asked)
        return reindex(trusted(), window).predict(placed) - batch.shift_at(asked)

    # After a long silence a series may be at any level, and few readings cannot rule that out.
    leeway = (20 / batch.steps) ** 2 * (batch.rows.start - start > batch.records_in(DAY))
    expected = (
        outlier_candidates(readings.data, types, leeway) if options.is_robust else values * np.nan
    )
    # A new level that is constant has left its cycle behind.
    expected[np.isin(values, batch.shifts.values) & (values != levelled)] = np.nan
    if np.isfinite(expected[is_news]).any():
        expected = confirmed_outliers(readings, axis, expected, predict)
    # A category that the fit never saw has no code, so it waits for the next fit.
    for variable, seen in types.categories.items():
        is_unseen = (types.variables.of(cells) == variable) & ~np.isin(levelled, seen)
        expected[is_unseen] = levelled[is_unseen]
    outliers = batch.outliers.take(matches(cells[is_news], batch.outliers.cells) < 0)
    outliers += Interventions(cells, values, levelled - expected).take(
        is_news & ~np.isnan(expected)
    )
    return replace(trusted(), outliers=outliers)
