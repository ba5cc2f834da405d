"""Taking new entries into a fitted model: `append` for good, and `apply` for one fill."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.interventions import (
    DAY,
    MIN_LEVEL,
    WEEK,
    Interventions,
)
from fasttucker.completion.analysis.metadata import digest_of
from fasttucker.completion.analysis.series import (
    places,
    steps_along,
)
from fasttucker.completion.batch import Batch
from fasttucker.completion.options import Options
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.recalibration import recalibrated
from fasttucker.completion.reindex import around, reindex
from fasttucker.completion.screening import screened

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
    fits = batch.is_in_place and batch.grown_modes <= set(axis[:1])
    if not len(batch.data):
        batch = replace(batch, is_unrelated=False)
    elif fits and not batch.is_unrelated and digest_of(batch.data) == metadata.digest:
        return fitted, cells
    elif batch.is_unrelated or ((fitted.known or by_position) and batch.is_other_record()):
        none = Interventions.none(len(shape))
        batch = replace(batch, is_unrelated=True, shifts=none, outliers=none)
    if axis or not batch.is_unrelated:  # Unordered rows must not depend on their company.
        batch = screened(batch, options, lasting=False)
    origin = None
    is_ahead = False
    if axis and batch.is_in_place and not batch.is_unrelated:
        ends = np.full(batch.types.variables.count, metadata.span[1])
        np.maximum.at(
            ends,
            batch.types.variables.of(batch.data.indices),
            steps_along(batch.data.indices, shape, axis),
        )
        is_ahead = steps_along(cells, shape, axis).max() > ends.max()
        asked = ends[batch.types.variables.of(cells)]
        # A column that stops for a day, or is blank throughout, is forecast from the others.
        is_blank = (asked == metadata.span[1]) & (
            len(batch.rows) * batch.steps_per_record > MIN_LEVEL
        )
        ended = asked[is_blank | (ends.max() - asked >= DAY)]
        origin = metadata.span[1] if is_given else max(ended, default=None)
    # After an update, the whole of a long record would have to be smoothed again.
    if fits and not batch.rows and (metadata.digest or is_ahead or not fitted.known):
        return fitted, cells
    # Where a record has other values now, what was known of its gaps no longer holds.
    stale = cells[np.isin(cells[:, records], batch.removed[:, records])]
    batch = replace(batch, removed=np.vstack([batch.removed, stale]))
    # A forecast learns from the whole record.
    window, cells = (range(shape[records]), cells) if is_ahead or origin else around(batch, cells)
    local = reindex(batch, window, phase=_best_phase(batch) if by_position else 0)
    if len(batch.rows) * batch.steps_per_record >= MIN_LEVEL:
        rows = range(batch.rows.start - window.start, batch.rows.stop - window.start)
        local = recalibrated(local, rows, options, tolerance=1 / 3)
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
        steps, series = places(part.indices, batch.data.shape, fitted.gaps.axis)
        ranks = pd.Series(part.values).groupby(series).rank(pct=True) - 0.5
        # Series beyond the first thousand share their places, which bounds the memory.
        sums = np.bincount(series % 1000 * period + steps % period, ranks, 1000 * period)
        spectra.append(np.fft.rfft(sums.reshape(-1, period)))
    return int(np.fft.irfft((spectra[0] * spectra[1].conj()).sum(axis=0), period).argmax())
