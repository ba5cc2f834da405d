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
        trusted = data.take(~self.doubtful) if self.doubtful.any() else data
        on_paper = self.is_network and options.gaps == "auto" and not options.correction
        self.pattern = GapPattern() if on_paper else gap_pattern(data, options.gaps)
        self.blends = options.model in ("auto", "interpolate")
        if self.blends:
            self.pattern = dataclasses.replace(self.pattern, axis=self.axis)
        folds = make_folds(
            trusted, self.pattern, structure.positions, options.seed, not self.is_network
        )
        self.bench = Bench(folds, structure)
        self.selection = Selection(data, self.bench, options)

    def run(self, progress: bool | Report | None) -> Fitted:
        if self.is_network:
            self.selection.add_network(progress)
            return self._finish()
        with reporter(progress, PROGRESS_STEPS) as report:
            self.selection.add_statistical(report)
            return self._finish()

    def _finish(self) -> Fitted:
        bench, variables = self.bench, self.structure.variables
        candidates, weights, columns = self._weigh(self._interpolated(flat_ends=False))
        members = tuple(candidate.member for candidate in candidates)
        trial = Ensemble(
            members, weights, variables, *extremes(self.data, variables), bench.folds[0].known,
            self.pattern, self.axis,
        )  # fmt: skip
        trial = self._with_bounds(trial, bench.folds[0].known.data)
        data, flagged = self._without_suspects(trial)
        known = None
        if self.pattern != GapPattern() or any(member.stages for member in members):
            known = Known(data, self.structure.positions)
        members = tuple(self.selection.refitted(candidate, data) for candidate in candidates)
        ensemble = self._with_bounds(dataclasses.replace(trial, members=members, known=known), data)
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
        bench, candidates, variables = (
            self.bench,
            self.selection.candidates,
            self.structure.variables,
        )
        columns = [candidate.predicted.copy() for candidate in candidates]
        stand_in = stand_in_among([candidate.member for candidate in candidates])
        errors = np.column_stack([*columns, with_stand_in(interpolated, columns[stand_in])])
        columns.append(errors[:, -1].copy())
        errors -= bench.truth.values[:, None]
        weights = np.zeros((2, variables.count, len(columns)))
        for kind in range(2):
            own = bench.kinds == kind
            if kind and own.sum() < _MIN_LONG_ENTRIES:
                # With nothing to judge by, trust the best model that needs no neighbours.
                weights[kind, :, -2 if candidates[-1].member.name != "local" else 0] = 1
                continue
            # Interpolation competes only in the kind of gap where it mostly has an answer.
            lines = self.blends and np.isnan(interpolated[own]).sum() < 0.8 * own.sum()
            width = len(candidates) + lines
            runs = self.pattern.runs(bench.truth) if kind else np.arange(len(errors))
            weights[kind, :, :width] = fit_weights(
                errors[:, :width], bench.truth.indices, own, variables, runs if lines else None
            )
        if not bench.kinds.any() and not self._has_empty_series():
            weights[1] = weights[0]
        used = weights.any(axis=(0, 1))
        used[stand_in] |= used[-1]
        columns = list(itertools.compress(columns, used))
        return list(itertools.compress(candidates, used)), weights[..., [*used[:-1], True]], columns

    def _has_empty_series(self) -> bool:
        others = [size for mode, size in enumerate(self.data.shape) if mode not in self.axis]
        known = self.bench.folds[0].known
        return bool(self.axis) and len(known.along(self.axis).lengths) < math.prod(others)

    def _with_bounds(self, ensemble: Ensemble, data: Observations) -> Ensemble:
        least, _ = extremes(data, ensemble.variables)
        low, high = (np.full(len(least), limit) for limit in self.options.limits)
        if self.options.bounds is None:
            low[least >= 0] = 0
        return dataclasses.replace(ensemble, low=low, high=high)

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
