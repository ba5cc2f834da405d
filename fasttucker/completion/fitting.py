"""The steps of a fit: survey, screen, hold out, fit, weigh, refit and calibrate."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from fasttucker.completion import suspects
from fasttucker.completion.bayes import PROGRESS_STEPS
from fasttucker.completion.blend import fit_weights
from fasttucker.completion.ensemble import Ensemble, stand_in_among, with_stand_in
from fasttucker.completion.holdout import GapPattern, gap_pattern, make_folds
from fasttucker.completion.intervals import Calibration, calibrate, surroundings
from fasttucker.completion.members import Bench, Candidate
from fasttucker.completion.options import NETWORKS, Options
from fasttucker.completion.report import describe_ensemble, describe_errors, describe_suspects
from fasttucker.completion.selection import Selection
from fasttucker.completion.series import Known
from fasttucker.completion.structure import survey
from fasttucker.completion.transforms import check_domain, extremes
from fasttucker.data.observations import Observations
from fasttucker.training.history import History
from fasttucker.training.progress import Report, reporter

# Above this, a paper's model is reported without interpolation's error, which costs a sort.
_MAX_COMPARED_ENTRIES = 5_000_000
_MIN_LONG_ENTRIES = 10


class Fitted(NamedTuple):
    ensemble: Ensemble
    calibration: Calibration
    report: dict[str, Any]
    history: History
    held_out: tuple[np.ndarray, np.ndarray]


class Fitting:
    """One fit of `data`. `run` does the work; `selection.interrupted` tells of a Ctrl-C."""

    def __init__(self, data: Observations, options: Options) -> None:
        if not len(data):
            raise ValueError("there is no observed value to fit")
        options.check_against(data.shape)
        check_domain(options.transform, data)
        self.data, self.options = data, options
        self.is_network = options.model in NETWORKS
        self.structure = structure = survey(data, options)
        self.axis = structure.axes[0] if structure.axes else ()
        self.doubtful, self.expected = np.zeros(0, bool), np.zeros(0)
        if (not self.is_network) if options.robust is None else options.robust:
            self.doubtful, self.expected = suspects.doubtful_entries(data, structure)
        self.trusted = data.take(~self.doubtful) if self.doubtful.any() else data
        on_paper = self.is_network and options.gaps == "auto" and not options.correction
        self.pattern = GapPattern() if on_paper else gap_pattern(data, options.gaps)
        self.blends = options.model in ("auto", "interpolate")
        if self.blends:
            self.pattern = dataclasses.replace(self.pattern, axis=self.axis)
        folds = make_folds(
            self.trusted, self.pattern, structure.positions, options.seed, not self.is_network
        )
        self.bench = Bench(folds, structure)
        self.selection = Selection(data, self.bench, options)

    def run(self, progress: bool | Report | None) -> Fitted:
        if self.is_network:
            self.selection.add_network(progress)
            return self._finish()
        with reporter(progress, PROGRESS_STEPS) as report:
            self.selection.add_statistical(self.trusted, report)
            return self._finish()

    def _finish(self) -> Fitted:
        bench, variables = self.bench, self.structure.variables
        candidates, weights, columns = self._weigh(self._interpolated(flat_ends=False))
        members = tuple(candidate.member for candidate in candidates)
        first = bench.folds[0].known
        bounds = self._bounds(first.data)
        trial = Ensemble(members, weights, variables, *bounds, first, self.pattern, self.axis)
        data, flagged = self._without_suspects(trial)
        known = None
        if self.pattern != GapPattern() or any(member.stages for member in members):
            known = Known(data, self.structure.positions)
        members = tuple(self.selection.refitted(candidate, data) for candidate in candidates)
        bounds = self._bounds(data)
        ensemble = Ensemble(members, weights, variables, *bounds, known, self.pattern, self.axis)
        predicted = ensemble.combine(bench.truth.indices, bench.kinds, columns)
        history = self.selection.history
        if not self.is_network:
            history.best_epoch = len(history.train_loss) - 1
        report = {
            "model": self.options.model,
            **self.selection.choices,
            **describe_ensemble(ensemble, self.structure, bench),
            "validation": describe_errors(bench, predicted, self._interpolated(flat_ends=True)),
            **flagged,
        }
        calibration = self._calibrate(data, predicted, known is not None)
        return Fitted(ensemble, calibration, report, history, (bench.truth.values, predicted))

    def _interpolated(self, flat_ends: bool) -> np.ndarray:
        """Linear interpolation's held-out predictions, with NaN where it has none."""
        if not self.axis or (self.is_network and len(self.data) > _MAX_COMPARED_ENTRIES):
            return np.full(len(self.bench.truth), np.nan)
        folds = self.bench.folds
        return np.concatenate(
            [known.interpolate(self.axis, valid.indices, flat_ends) for known, valid, _ in folds]
        )

    def _weigh(
        self, interpolated: np.ndarray
    ) -> tuple[list[Candidate], np.ndarray, list[np.ndarray]]:
        """The candidates that earn a weight, the weights, and their held-out predictions."""
        bench, candidates = self.bench, self.selection.candidates
        columns = [candidate.predicted.copy() for candidate in candidates]
        stand_in = stand_in_among([candidate.member for candidate in candidates])
        columns.append(with_stand_in(interpolated, columns[stand_in]))
        errors = np.column_stack(columns) - bench.truth.values[:, None]
        weights = np.array([self._weights_for(kind, errors, interpolated) for kind in range(2)])
        if not bench.kinds.any() and not self._has_empty_series():
            weights[1] = weights[0]
        used = np.asarray(weights.any(axis=(0, 1)))
        used[stand_in] |= used[-1]
        columns = list(itertools.compress(columns, used))
        return (
            list(itertools.compress(candidates, used)),
            weights[..., np.append(used[:-1], True)],
            columns,
        )

    def _weights_for(self, kind: int, errors: np.ndarray, interpolated: np.ndarray) -> np.ndarray:
        truth, own, variables = self.bench.truth, self.bench.kinds == kind, self.structure.variables
        weights = np.zeros((variables.count, errors.shape[1]))
        if kind and own.sum() < _MIN_LONG_ENTRIES:
            # With nothing to judge by, trust the best model that needs no neighbours.
            weights[:, 0 if self.options.model == "interpolate" else -2] = 1
        elif self.blends and np.isnan(interpolated[own]).sum() < 0.8 * own.sum():
            runs = self.pattern.runs(truth) if kind else np.arange(len(errors))
            weights[:] = fit_weights(errors, truth.indices, own, variables, runs)
        else:  # Interpolation does not compete where it mostly has no answer.
            weights[:, :-1] = fit_weights(errors[:, :-1], truth.indices, own, variables)
        return weights

    def _has_empty_series(self) -> bool:
        others = [size for mode, size in enumerate(self.data.shape) if mode not in self.axis]
        known = self.bench.folds[0].known
        return bool(self.axis) and len(known.along(self.axis).lengths) < math.prod(others)

    def _bounds(self, data: Observations) -> tuple[np.ndarray, np.ndarray]:
        least, _ = extremes(data, self.structure.variables)
        low, high = (np.full(len(least), limit) for limit in self.options.limits)
        if self.options.bounds is None:
            low[least >= 0] = 0
        return low, high

    def _without_suspects(self, trial: Ensemble) -> tuple[Observations, dict[str, Any]]:
        data, doubtful = self.data, self.doubtful
        if not doubtful.any():
            return data, describe_suspects(data.take(slice(0)), np.zeros(0))
        predicted = trial.predict(data.indices[doubtful])
        confirmed = suspects.confirm(data, doubtful, self.expected, predicted, self.structure)
        wild = doubtful.copy()
        wild[doubtful] = confirmed
        return data.take(~wild), describe_suspects(data.take(wild), predicted[confirmed])

    def _calibrate(self, data: Observations, predicted: np.ndarray, is_local: bool) -> Calibration:
        bench, variables = self.bench, self.structure.variables
        around = [
            surroundings(known if is_local else None, self.axis, valid.indices)
            for known, valid, _ in bench.folds
        ]
        local = [np.concatenate(parts) for parts in zip(*around, strict=True)]
        least, greatest = extremes(data, variables)
        spans = np.where(greatest > least, greatest - least, np.abs(greatest) + (greatest == 0))
        return calibrate(
            data,
            bench.truth,
            predicted,
            self.selection.candidates[0].predicted,
            bench.kinds,
            local,
            variables,
            spans,
            self.pattern.runs(bench.truth),
        )
