"""Letting a blend's weights and its intervals follow the errors on arriving entries."""

from dataclasses import replace

import numpy as np

from fasttucker.completion.analysis.gaps import KINDS, Queries
from fasttucker.completion.analysis.runs import GapPattern
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.batch import Batch
from fasttucker.completion.blend import Blend
from fasttucker.completion.components.linear import Linear
from fasttucker.completion.options import Options
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.reindex import around, reindex
from fasttucker.completion.validation.holdout import Holdouts
from fasttucker.completion.validation.mixture import Mixture

# Weights move only as far as a gain stands out by this many standard errors.
_SIGNIFICANCE = 3.0
# The intervals as they stand count for this many held-out entries.
_INERTIA = 80


def recalibrated(
    predictor: Predictor, rows: range, options: Options, tolerance: float
) -> Predictor:
    """Hide some entries of these records, in gaps like their own, and learn from the errors.

    The fit is given up where the mean error passes this `tolerance`, a share of a 90% interval.
    """
    axis = predictor.gaps.axis
    batch = Batch.empty(predictor, predictor.shape)
    recent = SeriesIndex(batch.old(rows.start, rows.stop), {})
    if not axis or len(recent.data) < 8:
        return predictor
    holdouts = Holdouts(recent, axis, 1, GapPattern(recent.along(axis)), None)
    # A few records must give up more of their entries, for every series to be tried.
    share = 0.15 + 2 / (len(rows) * batch.steps_per_record + 2)
    hidden, runs = holdouts.cut(share, options.seed, len(recent.data) + rows.stop)
    truth = recent.data.take(hidden)
    batch = replace(batch, removed=truth.indices)
    window, cells = around(batch, truth.indices)
    trial = reindex(batch, window)
    readings = truth.values + predictor.shifts.total(truth.indices, truth.shape, axis)
    is_plain = np.ones(len(cells))
    is_plain[predictor.types.of_kind(cells, "angle", "category")] = 0

    low, high = trial.interval(cells)
    if options.model in ("auto", "interpolate"):
        fallback = {"fallback": Linear(axis, flat_ends=True)}
        blend = trial.blends[0]
        queries = Queries(cells, trial.known, trial.gaps)
        replace(blend, components=blend.components | fallback).predict(queries)
        widths = high - low + blend.mixture.variables.spread(trial.calibration.unit, cells)
        # A constant run is filled whatever the weights, and would teach them nothing that lasts.
        scales = is_plain * (queries.answers["fallback"] != truth.values) / widths
        mixture = _reweighed(blend.mixture, queries, truth.values, scales, runs, tolerance)

        def reweighed(model: Predictor) -> Predictor:
            first, *others = model.blends
            components = first.components | (fallback if "fallback" in mixture.weights else {})
            return replace(model, blends=(Blend(components, mixture, first.known), *others))

        low, high = reweighed(trial).interval(cells)
        predictor = reweighed(predictor)

    # As in adaptive conformal inference: wider after more misses than a tenth, and else narrower.
    misses = (((readings < low) | (readings > high)) - 0.1) * is_plain
    variables = predictor.types.variables
    counts = variables.counts(cells)
    shared = misses.sum() / (len(misses) + _INERTIA)
    own = variables.means(cells, misses - shared) * counts / (counts + _INERTIA)
    # Near 90%, a hundredth more coverage takes about 4% more width.
    unit = predictor.calibration.unit * np.exp(4 * (shared + own))
    return replace(predictor, calibration=replace(predictor.calibration, unit=unit))


def _reweighed(
    mixture: Mixture,
    queries: Queries,
    truth: np.ndarray,
    scales: np.ndarray,
    runs: np.ndarray,
    tolerance: float,
) -> Mixture:
    """Move weight to each component as far as that clearly lowers the errors, for all variables and
    then for each. `scales` turn the errors into shares of their 90% intervals."""
    at = queries.kinds, mixture.variables.of(queries.indices)
    kinds, variables = np.indices((KINDS, mixture.variables.count))
    weights = {name: mixture.weights.get(name, 0.0 * kinds) for name in queries.answers}
    errors = {name: (truth - mixture.answer(queries.answers, name)) * scales for name in weights}

    def sums(table: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(table[at], values, table.max() + 1)[table] + 1e-30

    def move(name: str, shares: np.ndarray) -> np.ndarray:
        for other, own in weights.items():
            weights[other] = own + shares * ((other == name) - own)
        return np.sum([weights[x][at] * errors[x] for x in weights], axis=0)

    # Errors that mostly leave their intervals show that the series have drifted apart. Straight
    # lines, which need no fit, then take over in every kind of gap, if they do better.
    left = move("fallback", 0 * kinds)
    for table in (0 * kinds, variables):
        limit = np.maximum(
            sums(table, (scales > 0) * tolerance), sums(table, np.abs(errors["fallback"]))
        )
        left = move("fallback", sums(table, np.abs(left)) > limit)
    for table in (kinds % 2, 2 * variables + kinds % 2):
        # Each run of entries counts as one observation.
        freedom = sums(table, 1 / np.bincount(runs)[runs]) - 2
        for name, own in errors.items():
            energy, pull, total = (
                sums(table, x) for x in ((left - own) ** 2, (left - own) * left, left**2)
            )
            shares = (pull / energy).clip(0, 1)
            gain = shares * (2 * pull - shares * energy)
            evidence = gain * freedom / (total - gain + 1e-30)  # The square of Student's t.
            left = move(name, shares * (1 - _SIGNIFICANCE**2 / evidence.clip(_SIGNIFICANCE**2)))
    return replace(mixture, weights={name: x for name, x in weights.items() if x.any()})
