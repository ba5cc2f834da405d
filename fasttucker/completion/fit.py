"""The recipe of a fit: analyse, screen, validate, weigh, refit and calibrate."""

import dataclasses
import math
from typing import Any

import numpy as np

from fasttucker.completion.analysis import suspects
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.structure import survey
from fasttucker.completion.analysis.transforms import check_domain, extremes
from fasttucker.completion.blend import Blend, with_stand_in
from fasttucker.completion.components import component_class, components_of
from fasttucker.completion.components.protocol import Queries, Search
from fasttucker.completion.intervals import Calibration, calibrate, surroundings
from fasttucker.completion.options import NETWORKS, Options
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.report import describe_blend, describe_errors, describe_suspects
from fasttucker.completion.validation.folds import Validation
from fasttucker.completion.validation.holdout import GapPattern, gap_pattern, make_folds
from fasttucker.completion.validation.weights import fit_weights
from fasttucker.data.observations import Observations
from fasttucker.training.progress import Report

_KEPT_HELD_OUT = 5000
_MIN_LONG_ENTRIES = 10


def fit_predictor(
    data: Observations, options: Options, progress: bool | Report | None = None
) -> Predictor:
    """Fit `options.model` to the observed entries; `progress` is as in `fasttucker.fit`."""
    if not len(data):
        raise ValueError("there is no observed value to fit")
    options.check_against(data.shape)
    check_domain(options.transform, data)
    structure, is_network = survey(data, options), options.model in NETWORKS
    doubtful, expected = np.zeros(0, bool), np.zeros(0)
    if (not is_network) if options.robust is None else options.robust:
        doubtful, expected = suspects.doubtful_entries(data, structure)
    trusted = data.take(~doubtful) if doubtful.any() else data
    on_paper = is_network and options.gaps == "auto" and not options.correction
    pattern = GapPattern() if on_paper else gap_pattern(data, options.gaps)
    if len(components_of(options.model)) > 1:
        pattern = dataclasses.replace(pattern, axis=structure.axis)
    folds = make_folds(trusted, pattern, structure.positions, options.seed, not is_network)
    validation = Validation(folds, structure)
    search = Search(data, trusted, validation, options, progress)
    for name in components_of(options.model):
        if candidate := component_class(name).fit(search):
            search.candidates[name] = candidate
    weights, stand_in = _weigh(search, pattern)
    chosen = {name: search.candidates[name] for name in weights}
    variables, truth = structure.variables, validation.truth
    trial = Blend({n: x.in_fold(0) for n, x in chosen.items()}, weights, variables, stand_in)
    flagged = describe_suspects(data.take(slice(0)), np.zeros(0))
    if doubtful.any():
        at = data.indices[doubtful]
        predicted = trial.predict(Queries(at, pattern.kinds(folds[0].known, at)))
        predicted = predicted.clip(
            *(variables.spread(x, at) for x in _bounds(search, folds[0].known.data))
        )
        confirmed = suspects.confirm(data, doubtful, expected, predicted, structure)
        wild = doubtful.copy()
        wild[doubtful] = confirmed
        data, flagged = data.take(~wild), describe_suspects(data.take(wild), predicted[confirmed])
    known = SeriesIndex(data, structure.positions)
    blend = dataclasses.replace(trial, components={n: x.final(known) for n, x in chosen.items()})
    keeps = pattern != GapPattern() or any(x.looks_around for x in chosen.values())
    low, high = _bounds(search, data)
    answers = {name: candidate.predicted.copy() for name, candidate in chosen.items()}
    predicted = blend.combine(Queries(truth.indices, validation.kinds), answers)
    predicted = predicted.clip(*(variables.spread(x, truth.indices) for x in (low, high)))
    report: dict[str, Any] = {
        "model": options.model,
        **search.choices,
        **describe_blend(blend, chosen, pattern, validation),
        "validation": describe_errors(validation, predicted),
        **flagged,
    }
    step = -(-len(truth) // _KEPT_HELD_OUT)
    return Predictor(
        data.shape, blend, low, high, known if keeps else None, pattern, structure.axis,
        _calibrate(search, pattern, data, predicted, keeps), search.history,
        (truth.values[::step], predicted[::step]), report,
    )  # fmt: skip


def _weigh(search: Search, pattern: GapPattern) -> tuple[dict[str, np.ndarray], str]:
    """The weights of the candidates that earn any, and the name of the one that stands in."""
    validation, candidates = search.validation, search.candidates
    truth, structure, names = validation.truth, validation.structure, list(candidates)
    stand_in = next((name for name in names if candidates[name].stands_in), names[0])
    columns = [
        with_stand_in(x.predicted, candidates[stand_in].predicted) for x in candidates.values()
    ]
    errors, last = np.column_stack(columns) - truth.values[:, None], candidates[names[-1]]
    models = len(names) - last.incumbent
    weights = np.zeros((2, structure.variables.count, len(names)))
    for kind in range(2):
        own = validation.kinds == kind
        if kind and own.sum() < _MIN_LONG_ENTRIES:
            # With nothing to judge by, trust the best model that needs no neighbours.
            weights[kind, :, 0 if search.options.model == "interpolate" else models - 1] = 1
        elif last.incumbent and np.isnan(last.predicted[own]).sum() < 0.8 * own.sum():
            runs = pattern.runs(truth) if kind else np.arange(len(errors))
            weights[kind] = fit_weights(errors, truth.indices, own, structure.variables, runs)
        else:  # Interpolation does not compete where it mostly has no answer.
            weights[kind, :, :models] = fit_weights(
                errors[:, :models], truth.indices, own, structure.variables
            )
    others = math.prod(n for mode, n in enumerate(truth.shape) if mode not in structure.axis)
    first = validation.folds[0].known
    if not validation.kinds.any() and not (
        structure.axis and len(first.along(structure.axis).lengths) < others
    ):
        weights[1] = weights[0]
    used = {name: weights[..., at] for at, name in enumerate(names) if weights[..., at].any()}
    if last.incumbent and names[-1] in used:
        used = {n: weights[..., at] for at, n in enumerate(names) if n in used or n == stand_in}
    return used, stand_in if stand_in in used else next(iter(used))


def _bounds(search: Search, data: Observations) -> tuple[np.ndarray, np.ndarray]:
    least, _ = extremes(data, search.validation.structure.variables)
    low, high = (np.full(len(least), limit) for limit in search.options.limits)
    if search.options.bounds is None:
        low[least >= 0] = 0
    return low, high


def _calibrate(
    search: Search, pattern: GapPattern, data: Observations, predicted: np.ndarray, is_local: bool
) -> Calibration:
    validation, structure = search.validation, search.validation.structure
    around = [
        surroundings(known if is_local else None, structure.axis, valid.indices)
        for known, valid, _ in validation.folds
    ]
    local = [np.concatenate(parts) for parts in zip(*around, strict=True)]
    least, greatest = extremes(data, structure.variables)
    spans = np.where(greatest > least, greatest - least, np.abs(greatest) + (greatest == 0))
    plainest, truth = next(iter(search.candidates.values())).predicted, validation.truth
    return calibrate(
        data, truth, predicted, plainest, validation.kinds, local, structure.variables, spans,
        pattern.runs(truth),
    )  # fmt: skip
