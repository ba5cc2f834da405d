"""`spectral`: dense series, kriged from each other at every time scale by their cross-spectrum."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from fasttucker.completion.analysis.series import Axis, axis_length, other_modes
from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.components.corrected import Corrected
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.new_data import NewData
from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.runtime.jobs import map_jobs
from fasttucker.training.spectrum import PaddedTable, Spectrum, SpectrumEstimator

# Each step costs the square of their number, and each band of frequencies the cube.
_MAX_SERIES = 400


@dataclass(frozen=True)
class Kriged:
    """`table` has every cell. `period` is the longest cycle, whose lines the spectrum holds."""

    table: np.ndarray
    axis: Axis
    period: int
    spectrum: Spectrum

    @classmethod
    def fit(
        cls, data: Observations, transform: Transform, axis: Axis, periods: tuple[int, ...],
        seed: int, draws: int,
    ) -> "Kriged":  # fmt: skip
        table = np.full(data.shape, np.nan, np.float32)
        table[*data.indices.T] = transform.forward(data).values
        series = _by_series(table, axis)
        is_empty = np.isnan(series).all(axis=1)
        means = _means(series)
        rest = series - means
        # A series with no entry gets noise, which tells the others nothing.
        rest[is_empty] = np.random.default_rng(seed).standard_normal(rest[is_empty].shape)
        padded = PaddedTable(rest, periods)
        spectrum = SpectrumEstimator(padded, periods[0], seed).advance(draws, draws * 2 // 3)
        found = spectrum.fill(padded) + means
        found[is_empty] = means.mean()
        return cls(_as_tensor(found, data.shape, axis), axis, periods[-1], spectrum)

    def predict(self, indices: np.ndarray) -> np.ndarray:
        return self.table[*indices.T].astype(np.float64)

    def folded_in(self, new: NewData, working: Observations) -> "Kriged":
        """The other rows' fills are taken as known. A new series takes after the average one."""
        axis = self.axis
        others = other_modes(working.order, axis)
        eyes = (new.take(m, np.eye(self.table.shape[m], dtype=np.float32)) for m in others)
        shares = reduce(np.kron, eyes)
        table = self.table
        for mode in (*axis, *others):
            table = new.take(mode, table, mode, new=np.nan)
            np.moveaxis(table, mode, 0)[new.free[mode]] = np.nan
        table[*working.indices.T] = working.values
        series = _by_series(table, axis)
        spectrum = self.spectrum.mixed(shares)
        if len(steps := np.flatnonzero(np.isnan(series).any(axis=0))):
            reach = 2 * self.period + 48
            window = series[:, max(steps[0] - reach, 0) : steps[-1] + reach]
            # The window's own means follow the series wherever they have drifted.
            means = _means(window)
            padded = PaddedTable(window - means, (self.period,))
            window[:] = spectrum.resampled(padded).fill(padded) + means
        return Kriged(_as_tensor(series, table.shape, axis), axis, self.period, spectrum)


def _means(series: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(series).mean(axis=1, keepdims=True).filled(0).astype(np.float32)


def _by_series(table: np.ndarray, axis: Axis) -> np.ndarray:
    ordered = table.transpose(*other_modes(table.ndim, axis), *axis)
    return ordered.reshape(-1, axis_length(table.shape, axis))


def _as_tensor(series: np.ndarray, shape: tuple[int, ...], axis: Axis) -> np.ndarray:
    modes = [*other_modes(len(shape), axis), *axis]
    return series.reshape(np.take(shape, modes)).transpose(np.argsort(modes)).astype(np.float32)


class Spectral(Corrected):
    base: Kriged

    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        validation = search.validation
        structure = validation.structure
        cells = math.prod(structure.shape)
        steps = axis_length(structure.shape, structure.axis)
        is_regular = steps >= 100 and not (structure.positions or structure.has_unseen_steps)
        # Its time follows the cells, and that of the others the entries.
        is_affordable = cells <= min(12 * len(search.data), 3 * len(search.data) + 400_000)
        if not (is_regular and is_affordable and cells / steps <= min(_MAX_SERIES, 4 * steps**0.5)):
            return None
        # A series with a few entries has no spectrum, and here no donors stand in for the blend.
        holdouts = validation.holdouts
        if holdouts.whole_series and holdouts.record and not holdouts.record.usual.all():
            return None
        periods = structure.periods or (1,)
        # A week is hard to tell from noise, and costs next to nothing where there is none.
        if len(periods) == 1 and 1 < periods[0] < steps / 21:
            periods += (7 * periods[0],)
        fit = partial(Kriged.fit, axis=structure.axis, periods=periods, seed=search.options.seed)
        draws = search.options.budget.draws
        known, valid = validation.folds[0][:2]

        def trial(transform: Transform) -> tuple[float, Transform, Kriged]:
            found = fit(known.data, transform, draws=draws)
            predicted = transform.inverse(valid.indices, found.predict(valid.indices))
            return validation.loss(predicted), transform, found

        _, transform, first = min(map_jobs(trial, search.transforms), key=lambda x: x[0])
        refit = partial(fit, transform=transform, draws=draws)
        final = partial(refit, draws=3 * draws)
        return cls.tuned(validation, transform, final, (), True, first, lambda _, x: refit(x))
