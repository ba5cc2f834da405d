"""Taking new entries into a fitted model: `append` for good, and `apply` for one fill."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.interventions import DAY, MIN_LEVEL, WEEK, Interventions
from fasttucker.completion.analysis.metadata import digest_of
from fasttucker.completion.analysis.series import places, steps_along
from fasttucker.completion.batch import Batch
from fasttucker.completion.options import Options
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.recalibration import recalibrated
from fasttucker.completion.reindex import around, reindex
from fasttucker.completion.screening import screened


def append(batch: Batch, options: Options) -> Predictor:
    """The model with the new entries as its own."""
    batch = screened(batch, options, lasting=True)
    rows = batch.rows

    def due(steps: int) -> int:
        """So many steps' records if the new ones cross a multiple of that number, and else 0."""
        period = batch.records_in(steps)
        return period * bool(batch.fitted.known and batch.axis and rows.stop % period < len(rows))

    # Once a day, the records before the new ones are estimated again. Left as they were, a gap that
    # crosses an update would be filled from one side, and errors would build on errors.
    reach = due(DAY) and batch.records_in(min(batch.fitted.metadata.reach, WEEK) + DAY)
    updated = reindex(batch, batch.all_rows, batch.all_rows[: rows.start][-reach:][:reach])
    if not (count := due(4 * DAY)):
        return updated
    again = Batch.empty(updated, updated.shape)
    recent = again.old(range(min(rows.start, rows.stop - count), rows.stop))
    # These weights last, so they take more evidence to move than for one fill.
    return recalibrated(updated, replace(again, data=recent, removed=recent.indices), caution=3)


def apply(
    batch: Batch, cells: np.ndarray, options: Options, by_position: bool, is_given: bool
) -> tuple[Predictor, np.ndarray]:
    """A predictor for the cells that knows the new entries, and the cells in its coordinates.

    It holds just the stretch of time around them, so its cost does not grow with the history.
    Records that come `by_position` may start anywhere in their cycle. With `is_given`, the entries
    are known ahead, and the other series are to be forecast.
    """
    fitted = batch.fitted
    digest = fitted.metadata.digest
    axis = batch.axis
    # The fitted model itself can answer for later steps.
    fits = batch.grows_only(*axis[:1])
    if not len(batch.data):
        batch = replace(batch, is_unrelated=False)
    elif fits and not batch.is_unrelated and digest_of(batch.data) == digest:
        return fitted, cells
    elif batch.is_unrelated or ((fitted.known or by_position) and batch.is_other_record()):
        none = Interventions.none(batch.data.order)
        batch = replace(batch, is_unrelated=True, shifts=none, outliers=none)
    if axis or not batch.is_unrelated:  # Unordered rows must not depend on their company.
        batch = screened(batch, options, lasting=False)
    data = batch.data
    origin = None
    is_ahead = False
    if axis and not (batch.moved or batch.is_unrelated):
        variables = batch.types.variables
        last = fitted.metadata.span[1]
        ends = np.full(variables.count, last)
        np.maximum.at(ends, variables.of(data.indices), steps_along(data.indices, data.shape, axis))
        is_ahead = steps_along(cells, data.shape, axis).max() > ends.max()
        # A column that stops for a day, or is blank throughout, is forecast from the others.
        stops = (ends.max() - ends >= DAY) | ((ends == last) & (batch.steps > MIN_LEVEL))
        origin = last if is_given else (ends * stops)[variables.of(cells)].max() or None
    # After an update, the whole of a long record would have to be smoothed again.
    if fits and not batch.rows and (digest or is_ahead or not fitted.known):
        return fitted, cells
    # Where a record has other values now, what was known of its gaps no longer holds.
    stale = cells[np.isin(cells[:, batch.records], batch.removed[:, batch.records])]
    batch = replace(batch, removed=np.vstack([batch.removed, stale]))
    # A forecast learns from the whole record.
    window, cells = (batch.all_rows, cells) if is_ahead or origin else around(batch, cells)
    phase = by_position and _best_phase(batch)
    local = reindex(batch, window, phase=phase)
    if axis and local.known and batch.steps > 1 and len(data):
        local = recalibrated(local, batch, 1.5, phase)
    return replace(local, origin=origin), cells


def _best_phase(batch: Batch) -> int:
    """The step of the cycle at which records that only count resemble the fitted ones most."""
    fitted = batch.fitted
    if not (batch.is_unrelated and fitted.metadata.periods and fitted.known):
        return 0
    period = fitted.metadata.periods[-1]
    spectra = []
    for part in (fitted.known.data, batch.data):
        part = part.take(slice(None, None, 1 + len(part) // 200_000))
        steps, series = places(part.indices, batch.data.shape, batch.axis)
        ranks = pd.Series(part.values).groupby(series).rank(pct=True) - 0.5
        # Series beyond the first thousand share their places, which bounds the memory.
        sums = np.bincount(series % 1000 * period + steps % period, ranks, 1000 * period)
        spectra.append(np.fft.rfft(sums.reshape(-1, period)).T)
    return int(np.fft.irfft(np.vecdot(spectra[1], spectra[0]), period).argmax())
