"""A row with few or no entries, such as a new station, takes after the other rows of its mode.

With side information those donors are weighed by kriging, and otherwise equally. Every choice, and
the intervals, come from leaving out one donor at a time.
"""

import itertools
from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy

from fasttucker.completion.analysis.series import SeriesIndex, places
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.validation.scores import Scores

_SAMPLED_CELLS = 300_000
_TRIED_DONORS = 40
_BANDS = 5


class ColdStart:
    """Predicts the `sparse` rows of a mode from its `donors`, which `fill` predicts anywhere."""

    def __init__(
        self, known: SeriesIndex, mode: int, sparse: np.ndarray, donors: np.ndarray,
        features: np.ndarray | None, variables: Variables, fill: Callable[[np.ndarray], np.ndarray],
    ) -> None:  # fmt: skip
        self._known = known
        self._mode = mode
        self._sparse = sparse
        self._donors = donors
        self._features = features
        self._variables = Variables() if variables.mode == mode else variables
        self._fill = fill

    def claims(self, indices: np.ndarray) -> np.ndarray:
        return self._sparse[indices[:, self._mode]]

    def estimate(self, indices: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and how far from them the (k, n) signed levels lie."""
        rows, keys = places(indices, (indices.max(axis=0) + 1).tolist(), (self._mode,))
        _, firsts, fibre = np.unique(keys, return_index=True, return_inverse=True)
        values = self._donated(indices[firsts])
        predicted = np.empty(len(indices))
        offsets = np.empty(levels.shape)
        tried = np.linspace(0, len(self._donors) - 1, min(len(self._donors), _TRIED_DONORS)).astype(
            int
        )
        for row in np.unique(rows):
            at = np.flatnonzero(rows == row)
            weights, errors = self._fitted(row, tried)
            predicted[at] = (values @ weights)[fibre[at]]
            # The errors' size is learnt for each band of the prediction.
            guesses = self._sample[:, tried] - errors
            edges = np.quantile(guesses, np.arange(1, _BANDS) / _BANDS)
            bands = np.searchsorted(edges, guesses).ravel()
            sizes = (
                np.bincount(bands, np.abs(errors).ravel(), _BANDS) + np.abs(errors).mean() + 1e-30
            )
            sizes /= np.bincount(bands, minlength=_BANDS) + 1
            scores = Scores.of(errors.ravel() / sizes[bands], np.tile(tried, len(errors)))
            offsets[:, at] = sizes[np.searchsorted(edges, predicted[at])] * scores.at(levels[:, at])
        centre, unit = self._scaling[:, self._variables.of(indices)]
        return centre + unit * predicted, unit * offsets

    @cached_property
    def _scaling(self) -> np.ndarray:
        data = self._known.data
        centre = self._variables.means(data.indices, data.values)
        deviations = np.abs(data.values - self._variables.spread(centre, data.indices))
        return np.array([centre, self._variables.means(data.indices, deviations) + 1e-300])

    def _standardised(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        centre, unit = self._scaling[:, self._variables.of(cells)]
        return (values - centre) / unit

    def _donated(self, fibres: np.ndarray) -> np.ndarray:
        """(fibres, donors) standardised values: the entries, or else fills. A last column of ones
        lets a row have a level of its own."""
        cells = np.repeat(fibres, len(self._donors), axis=0)
        cells[:, self._mode] = np.tile(self._donors, len(fibres))
        across = self._known.along((self._mode,))
        around = across.neighbours(cells)
        values = self._known.data.values[across.order[around.before]].astype(np.float64)
        absent = (around.since != 0) | (cells >= self._known.data.shape).any(axis=1)
        values[absent] = self._fill(cells[absent])
        table = self._standardised(cells, values).reshape(len(fibres), -1)
        return np.column_stack([table, np.ones(len(table))])

    @cached_property
    def _sample(self) -> np.ndarray:
        heads = self._known.along((self._mode,)).heads
        wanted = min(len(heads), np.clip(_SAMPLED_CELLS // len(self._donors), 100, 3000))
        return self._donated(
            heads[np.random.default_rng(0).choice(len(heads), wanted, replace=False)]
        )

    @cached_property
    def _weights(self) -> np.ndarray:
        """Each row's weights on the donors and on a level. A donor's leave itself out."""
        donors = self._donors
        weights = np.ones((len(self._sparse), len(donors)))
        weights[donors] -= np.eye(len(donors))
        weights /= weights.sum(axis=1, keepdims=True)
        if self._features is not None:
            _krige(weights, self._features, donors, self._sample)
        # Rows that have little to do with each other give their level, but not all their swings.
        means = self._sample.mean(axis=0)[:-1]
        swings = self._sample[:, :-1] - means
        guesses = swings @ weights[donors].T
        slope = (guesses * swings).sum() / ((guesses**2).sum() + 1e-30)
        slope = max(slope, 0) if slope < 0.9 else 1
        return np.column_stack([slope * weights, (1 - slope) * weights @ means])

    def _fitted(self, row: int, tried: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row's weights, and the errors of the `tried` donors when given only its fibres.

        How a row departs from its kriged values is taken to be a mix of how the donors do.
        """
        data = self._known.data
        own = data.take(data.indices[:, self._mode] == row)
        sample = self._sample
        others = self._weights[self._donors]
        departures = np.eye(*others.shape) - others
        errors = sample @ departures[tried].T
        if not len(own):
            return self._weights[row], errors
        seen = self._donated(own.indices)
        size = np.sqrt(np.mean(errors**2)) + 1e-30
        level = np.eye(seen.shape[1])[-1]

        def adjusted(
            start: np.ndarray, rest: np.ndarray, values: np.ndarray, noise: float
        ) -> np.ndarray:
            """`start`, plus the likeliest mix of departures, a shift and a change of swing."""
            residuals = values - seen @ start
            swing = start - level * (sample @ start).mean()
            basis = np.vstack(
                [rest / np.sqrt(len(rest)), level * np.hypot(size, residuals.mean()), swing / 3]
            )
            design = basis @ seen.T
            gram = design @ design.T + noise * size**2 * np.eye(len(design))
            return start + basis.T @ np.linalg.solve(gram, design @ residuals)

        def left_out(at: int, noise: float) -> np.ndarray:
            # A donor's values are part of the others' departures, so they are taken out.
            rest = np.delete(departures - np.outer(departures[:, at], departures[at]), at, axis=0)
            return sample[:, at] - sample @ adjusted(others[at], rest, seen[:, at], noise)

        trials = {x: np.column_stack([left_out(at, x) for at in tried]) for x in (0.03, 0.2, 1, 5)}
        best = min(trials, key=lambda x: np.abs(trials[x]).mean())
        values = self._standardised(own.indices, own.values)
        return adjusted(self._weights[row], departures, values, best), trials[best]


def _krige(
    weights: np.ndarray, features: np.ndarray, donors: np.ndarray, sample: np.ndarray
) -> None:
    """Set the weights of the rows that have features, by the covariances that do best."""
    described = np.flatnonzero(np.isfinite(features).all(axis=1))
    placed = np.flatnonzero(np.isin(donors, described))
    if len(placed) < 4:
        return
    points = features - features[donors[placed]].mean(axis=0)
    deviations = points[donors[placed]].std(axis=0)
    unit = (deviations > 0) / (deviations + 1e-300)
    # Distance in the features as given, standardised, or less one of a few.
    metrics = [unit**0, unit, *(unit * (1 - np.eye(len(unit))) if 1 < len(unit) <= 6 else ())]

    def solved(setting: tuple, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Ordinary kriging. The sources' own rows of the result leave each out in closed form."""
        metric, reach, smooth, trend, nugget = setting
        scale = metric / (reach * np.linalg.norm(deviations * metric) + 1e-300)
        apart = scipy.spatial.distance.cdist(points[targets] * scale, points[sources] * scale)
        links = (1 + smooth * apart) * np.exp(-apart) + trend * (
            points[targets] * unit**2
        ) @ points[sources].T
        own = np.searchsorted(targets, sources)
        system = np.pad(links[own] + nugget * np.eye(len(own)), (0, 1), constant_values=1)
        system[-1, -1] = 0
        inverse = np.linalg.inv(system)[:, :-1]
        found = links @ inverse[:-1] + inverse[-1]
        found[own] = np.eye(len(own)) - inverse[:-1] / inverse.diagonal()[:, None]
        return found

    # Rough or smooth, and with or without a linear trend, as temperature has with height.
    settings = list(
        itertools.product(metrics, (0.2, 0.6, 2), (0, 1), (0, 1), (0.003, 0.05, 0.3, 3))
    )
    searched = placed[:: 1 + len(placed) // 200]
    root = np.transpose(np.linalg.qr(sample[:, searched], mode="r"))
    errors = (root - solved(x, donors[searched], donors[searched]) @ root for x in settings)
    losses = np.array([np.log(np.square(x).sum() + 1e-30) for x in errors])
    # Few rows cannot tell the covariances apart, so several have a say.
    best = np.argsort(losses)[:8]
    found = [solved(settings[at], donors[placed], described) for at in best]
    weights[described] = 0
    shares = np.exp(-len(searched) * (losses[best] - losses.min()))
    weights[np.ix_(described, placed)] = np.average(found, axis=0, weights=shares)
