"""Letting a blend's weights and its intervals follow the errors on arriving entries."""

from dataclasses import replace

import numpy as np

from fasttucker.completion.analysis.gaps import KINDS, LONG, Queries
from fasttucker.completion.analysis.interventions import DAY
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.batch import Batch
from fasttucker.completion.components.linear import Linear
from fasttucker.completion.intervals import size_feature
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.reindex import around, reindex

# The mean error over the reach of its 90% interval, between Laplace's and the normal one.
_MEAN_ERROR = 0.45
_IS_SHORT = np.arange(KINDS)[:, None] & LONG == 0


def recalibrated(predictor: Predictor, batch: Batch, caution: float, phase: int = 0) -> Predictor:
    """Take in the batch that gave this predictor without some entries, and learn from the errors.

    Weight moves to straight lines as far as they gain by more than 1.5 standard errors, and to
    other components by more than three. The intervals' inertia grows with `caution`.
    """
    data = batch.data
    # No two are neighbours, and a small batch gives up a larger share.
    strides = np.random.default_rng(len(data)).integers(2, min(4 + len(data) // 30, 11), len(data))
    ranks = strides.cumsum() - 1
    hidden = SeriesIndex(data, {}).along(batch.axis).order[ranks[ranks < len(data)]]
    hidden = np.delete(hidden, batch.types.of_kind(data.indices[hidden], "angle", "category"))
    if not len(hidden):
        return predictor
    truth = data.values[hidden]
    window, cells = around(batch, data.indices[hidden])
    rest = data.take(np.delete(np.arange(len(data)), hidden))
    trial = reindex(replace(batch, data=rest), window, phase=phase, is_trial=True)
    queries = Queries(cells, trial.known, trial.gaps)
    answers = queries.answers
    blend, *others = predictor.blends
    trial.blends[0].predict(queries)
    components = blend.components | {"fallback": Linear(batch.axis, flat_ends=True)}
    answers["fallback"] = components["fallback"].predict(queries)
    mixture = blend.mixture
    variables = mixture.variables
    rows = variables.of(cells)
    unit = predictor.calibration.unit
    # First for all variables together, and then for each.
    groupings = np.outer([0, 1], np.arange(variables.count))

    def sums(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(groups[rows], values, len(groups))[groups]

    # A constant run is filled whatever the weights, and would teach nothing that lasts.
    misses = np.abs(truth - mixture.answer(answers, "fallback"))
    tells = misses + size_feature("roughness", queries, truth, ()) > 0
    tells &= queries.neighbours(batch.axis).distance < batch.steps
    scales = 2 * tells / (unit + variables.means(cells, misses * tells))[rows]
    weights = {"fallback": np.zeros((KINDS, variables.count))} | mixture.weights
    # Given a day to show it, lines earn their weight anew, or one bad spell would count for good.
    weights["fallback"] = weights["fallback"] * (batch.steps < DAY)
    weights = {name: x / sum(weights.values()) for name, x in weights.items()}
    errors = {name: (truth - mixture.answer(answers, name)) * scales for name in weights}
    for groups in groupings if predictor.model is None else ():
        for name, own in errors.items():
            left = sum(weights[x][queries.kinds, rows] * errors[x] for x in weights)
            change = left - own
            energy, pull, noise = (
                sums(groups, change * x) for x in (change, left, change * (1 + own**2) / 2)
            )
            # Where lines gain, the series have drifted apart, so they gain in long gaps too. They
            # take more than their share, as the remnant of a large error is large.
            bar, boost = (1.5, 1.5) if name == "fallback" else (3, _IS_SHORT)
            shares = boost * (pull - bar * np.sqrt(noise)) / (energy + 1e-9)
            shares = shares.clip(0, 1 - 1e-9)  # The others keep their proportions.
            weights = {x: share + shares * ((x == name) - share) for x, share in weights.items()}
    if not weights["fallback"].any():
        del weights["fallback"], components["fallback"], answers["fallback"]
    mixture = replace(mixture, weights=weights)

    fills = mixture.combine(cells, queries.kinds, answers)
    reach = trial.calibration.offsets(queries, fills, np.copysign(0.9, truth - fills))
    ratios = np.abs((truth - fills) / (reach + 1e-300)).clip(max=10) * tells / _MEAN_ERROR
    for groups in groupings:
        total, count = (sums(groups, x) + caution**4 for x in (ratios, tells))
        ratios /= (total / count)[rows]
        unit = unit * total / count
    blends = replace(blend, components=components, mixture=mixture), *others
    return replace(predictor, blends=blends, calibration=replace(predictor.calibration, unit=unit))
