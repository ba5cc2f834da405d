"""A row with few or no entries, such as a new station, takes after the other rows of its mode.

With side information those donors are weighed by kriging, and otherwise equally. Every choice, and
the intervals, come from leaving out one donor at a time.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from fasttucker.completion.analysis.series import SeriesIndex, places
from fasttucker.completion.analysis.transforms import Transform, fit_transform
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.validation.scores import Scores

_SAMPLED_CELLS = 300_000
_BANDS = 5


@dataclass
class ColdStart:
    """Predicts the `sparse` rows of a mode from its `donors`, which `fill` predicts anywhere."""

    known: SeriesIndex
    mode: int
    sparse: np.ndarray
    donors: np.ndarray
    features: np.ndarray | None
    variables: Variables
    fill: Callable[[np.ndarray], np.ndarray]

    def claims(self, indices: np.ndarray) -> np.ndarray:
        return self.sparse[indices[:, self.mode]]

    def estimate(self, indices: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and how far from them the (k, n) signed levels lie."""
        rows, keys = places(indices, (indices.max(axis=0) + 1).tolist(), (self.mode,))
        _, firsts, fibre = np.unique(keys, True, True)
        values = self._donated(indices[firsts])
        predicted = np.empty(len(indices))
        offsets = np.empty(levels.shape)
        tried = np.arange(0, len(self.donors), 1 + len(self.donors) // 41)
        for row in np.unique(rows):
            at = rows == row
            weights = self._fitted(row, tried)
            predicted[at] = (values @ weights[-1])[fibre[at]]
            guesses = (self._sample @ weights[:-1].T).ravel()
            errors = self._sample[:, tried].ravel() - guesses
            # The errors' size is learnt for each band of the prediction.
            edges = np.quantile(guesses, np.arange(1, _BANDS) / _BANDS)
            bands = edges.searchsorted(guesses)
            sums, counts = (np.bincount(bands, x, _BANDS) for x in (np.abs(errors), None))
            sizes = (sums + np.abs(errors).mean() + 1e-30) / (counts + 1)
            scores = Scores.of(errors / sizes[bands], np.resize(tried, len(errors)))
            offsets[:, at] = sizes[edges.searchsorted(predicted[at])] * scores.at(levels[:, at])
        centre, unit = self._scaling(indices)
        return centre + unit * predicted, unit * offsets

    @cached_property
    def _transform(self) -> Transform:
        units = Variables() if self.variables.mode == self.mode else self.variables
        return fit_transform("none", self.known.data, units)

    def _scaling(self, cells: np.ndarray) -> np.ndarray:
        own = self._transform
        return np.array([own.centre, own.scale])[:, own.variables.of(cells)]

    def _donated(self, fibres: np.ndarray) -> np.ndarray:
        """(fibres, donors) standardised values: the entries, or else fills. A last column of ones
        lets a row have a level of its own."""
        cells = np.repeat(fibres, len(self.donors), axis=0)
        cells[:, self.mode] = np.tile(self.donors, len(fibres))
        across = self.known.along((self.mode,))
        around = across.neighbours(cells)
        values = self.known.data.values[across.order[around.before]].astype(float)
        absent = (around.since != 0) | (cells >= across.shape).any(axis=1)
        values[absent] = self.fill(cells[absent])
        table = self._transform.to_working(cells, values).reshape(len(fibres), -1)
        return np.column_stack([table, np.ones(len(table))])

    @cached_property
    def _sample(self) -> np.ndarray:
        heads = self.known.along((self.mode,)).heads
        wanted = np.clip(_SAMPLED_CELLS // len(self.donors), 100, 3000)
        return self._donated(np.random.default_rng(0).permutation(heads)[:wanted])

    @cached_property
    def _weights(self) -> np.ndarray:
        """Each row's weights on the donors and on a level. A donor's leave itself out."""
        donors = self.donors
        weights = 1.0 * (np.arange(len(self.sparse))[:, None] != donors)
        weights /= weights.sum(axis=1, keepdims=True)
        if self.features is not None:
            _krige(weights, self.features, donors, self._sample)
        # Rows that have little to do with each other give their level, but not all their swings.
        means = self._sample.mean(axis=0)[:-1]
        swings = self._sample[:, :-1] - means
        guesses = swings @ weights[donors].T
        slope = np.vdot(guesses, swings) / (np.vdot(guesses, guesses) + 1e-30)
        slope = max(slope, 0) if slope < 0.9 else 1
        return np.column_stack([slope * weights, (1 - slope) * weights @ means])

    def _fitted(self, row: int, tried: np.ndarray) -> np.ndarray:
        """The weights of the `tried` donors and then of the row, each given its values in just the
        fibres that the row has. A ridge regression moves them from where kriging put them."""
        data = self.known.data
        own = data.take(data.indices[:, self.mode] == row)
        weights = self._weights[[*self.donors[tried], row]]
        if not len(own):
            return weights
        seen = self._donated(own.indices)
        known = np.vstack([seen.T[tried], self._transform.forward(own).values])
        sample = self._sample
        count = len(self.donors)
        level = np.eye(count + 1)[-1]

        def loss(found: np.ndarray) -> float:
            return np.abs(sample[:, tried] - sample @ found[:-1].T).mean()

        size = loss(weights) + 1e-9
        # One set of weights for each level of noise.
        noises = np.multiply.outer([0.03, 0.3, 1.5, 8], size**2 * np.eye(count + 2))
        trials = np.array([weights] * len(noises))
        for at, (start, values) in enumerate(zip(weights, known, strict=True)):
            residuals = values - seen @ start
            # A row departs as a mix of the other donors do, and has its own level and swing.
            basis = (np.eye(count, count + 1) - start) / np.sqrt(count)
            basis[tried[at : at + 1]] = 0
            swing = start - level * (sample @ start).mean()
            basis = np.vstack([basis, level * np.hypot(size, residuals.mean()), swing / 3])
            design = seen @ basis.T
            trials[:, at] += np.linalg.solve(design.T @ design + noises, residuals @ design) @ basis
        return min(trials, key=loss)


def _krige(
    weights: np.ndarray, features: np.ndarray, donors: np.ndarray, sample: np.ndarray
) -> None:
    """Set the weights of the rows that have features, by the covariances that do best."""
    described = np.flatnonzero(np.isfinite(features).all(axis=1))
    placed = np.flatnonzero(np.isin(donors, described))
    if len(placed) < 4:
        return
    points = features[described] - features[donors[placed]].mean(axis=0)
    sources = described.searchsorted(donors[placed])
    deviations = points[sources].std(axis=0)
    unit = (deviations > 0) / (deviations + 1e-300)
    # Distance in the features as given, standardised, or less one of a few.
    metrics = [unit**0, unit, *(unit * (1 - np.eye(len(unit))))[: 6 * (len(unit) <= 6)]]

    def solved(setting: tuple, targets: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Ordinary kriging from the `own` targets, whose rows leave each out in closed form."""
        metric, reach, trend, nugget = setting
        scaled = targets * metric / (reach * np.linalg.norm(deviations * metric) + 1e-300)
        apart = scipy.spatial.distance.cdist(scaled, scaled[own])
        # Matérn's covariance. The large constant leaves the mean free.
        links = (1 + apart) * np.exp(-apart) + trend * targets * unit**2 @ targets[own].T + 1e5
        eye = np.eye(len(own))
        inverse = np.linalg.inv(links[own] + nugget * eye)
        found = links @ inverse
        found[own] = eye - inverse / inverse.diagonal()[:, None]
        return found

    searched = slice(None, None, 1 + len(placed) // 200)
    root = np.transpose(np.linalg.qr(sample[:, placed[searched]], "r"))
    # With or without a linear trend, as temperature has with height.
    settings = sorted(
        itertools.product(metrics, (0.1, 0.3, 1), (0, 1), (0.003, 0.05, 0.3, 3)),
        key=lambda x: np.linalg.norm(
            root - solved(x, points[sources[searched]], np.arange(len(root))) @ root
        ),
    )
    weights[described] = 0
    # Few rows cannot tell the covariances apart, so several have a say.
    weights[np.ix_(described, placed)] = sum(solved(x, points, sources) for x in settings[:4]) / 4
