"""A row with few or no entries, such as a new station, takes after the other rows of its mode.

With side information they are weighed by kriging, and otherwise equally. Every choice, and the
intervals, come from leaving out one of those rows at a time.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.validation.scores import Scores
from fasttucker.data.groups import flat_keys

_CELLS, _MAX_FIBRES, _TRIED_ROWS = 300_000, 3000, 40
# Kriging's settings are chosen on this many rows, and from at most this many features.
_SEARCHED_ROWS, _MAX_FEATURES = 200, 6
_NOISES = (0.03, 0.2, 1.0)
_BANDS, _FULL_SLOPE = 5, 0.9


class ColdStart:
    """Predicts the `sparse` rows of a mode from its other rows, which `fill` predicts anywhere."""

    def __init__(
        self, known: SeriesIndex, mode: int, sparse: np.ndarray, donors: np.ndarray,
        features: np.ndarray | None, variables: Variables, fill: Callable[[np.ndarray], np.ndarray],
    ) -> None:  # fmt: skip
        self.mode, self.sparse, self._lenders, self._fill = mode, sparse, donors, fill
        self._known, self._features = known, features
        self._variables = Variables() if variables.mode == mode else variables

    def claims(self, indices: np.ndarray) -> np.ndarray:
        return self.sparse[indices[:, self.mode]]

    def estimate(self, indices: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and how far from them the (k, n) signed levels lie."""
        others = [mode for mode in range(indices.shape[1]) if mode != self.mode]
        keys = flat_keys(indices, indices.max(axis=0).astype(object) + 1, others)
        _, firsts, fibre = np.unique(keys, return_index=True, return_inverse=True)
        values, rows = self._lent(indices[firsts]), indices[:, self.mode]
        centre, unit = (self._variables.spread(x, indices) for x in self._scaling)
        predicted, offsets = np.empty(len(indices)), np.empty(levels.shape)
        for row in np.unique(rows).tolist():
            at = np.flatnonzero(rows == row)
            weights, edges, sizes, scores = self._trials(row)
            predicted[at] = np.einsum("fr,r->f", values[fibre[at]], weights)
            offsets[:, at] = sizes[np.searchsorted(edges, predicted[at])] * scores.at(levels[:, at])
        return centre + unit * predicted, unit * offsets

    @cached_property
    def _scaling(self) -> tuple[np.ndarray, np.ndarray]:
        data, variables = self._known.data, self._variables
        centre = variables.means(data.indices, data.values)
        deviations = np.abs(data.values - variables.spread(centre, data.indices))
        return centre, variables.means(data.indices, deviations) + 1e-300

    def _lent(self, fibres: np.ndarray) -> np.ndarray:
        """(fibres, donors) standardised values: the entries, or else fills. A last
        column of ones lets a row have a level of its own."""
        cells = np.repeat(fibres, len(self._lenders), axis=0)
        cells[:, self.mode] = np.tile(self._lenders, len(fibres))
        across, values = self._known.along((self.mode,)), np.empty(len(cells))
        around = across.neighbours(cells)
        values[:] = self._known.data.values[across.order[around.before]]
        absent = (around.since != 0) | (cells >= self._known.data.shape).any(axis=1)
        values[absent] = self._fill(cells[absent])
        centre, unit = (self._variables.spread(x, cells) for x in self._scaling)
        lent = ((values - centre) / unit).reshape(len(fibres), -1)
        return np.column_stack([lent, np.ones(len(lent))])

    @cached_property
    def _sample(self) -> np.ndarray:
        heads = self._known.along((self.mode,)).heads
        wanted = min(len(heads), _MAX_FIBRES, max(_CELLS // len(self._lenders), 100))
        return self._lent(heads[np.random.default_rng(0).choice(len(heads), wanted, replace=False)])

    @cached_property
    def _weights(self) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """Each sparse row's weights on the donors, and each lender's on the others."""
        count, sparse = len(self._lenders), np.flatnonzero(self.sparse)
        equal = np.full((len(sparse), count), 1 / count), (1 - np.eye(count)) / (count - 1)
        if self._features is not None and count > 3:
            equal = _kriging(self._features, self._lenders, sparse, self._sample, equal)
        padded, sample = [np.pad(x, [(0, 0), (0, 1)]) for x in equal], self._sample
        # Rows that have little to do with each other lend their level, but not all their swings.
        means = sample.mean(axis=0)
        lent = (sample - means) @ padded[1].T
        slope = (lent * (sample - means)[:, :count]).sum() / ((lent**2).sum() + 1e-30)
        for weights in padded if slope < _FULL_SLOPE else ():
            levels = weights @ means
            weights *= max(slope, 0)
            weights[:, -1] = (1 - max(slope, 0)) * levels
        return dict(zip(sparse.tolist(), padded[0], strict=True)), padded[1]

    def _trials(self, row: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, Scores]:
        """The row's weights, and the errors of other rows that are given only its fibres.

        How a row departs from its borrowed values is taken to be a mix of how the others do.
        """
        data, count, sample = self._known.data, len(self._lenders), self._sample
        weights, others = self._weights[0][row], self._weights[1]
        own, spread = (
            data.take(data.indices[:, self.mode] == row),
            np.eye(count, count + 1) - others,
        )
        tried = np.linspace(0, count - 1, min(count, _TRIED_ROWS)).astype(int)
        errors = sample @ spread[tried].T
        if len(own):
            lent, size = self._lent(own.indices), np.sqrt(np.mean(errors**2)) + 1e-30
            level = np.eye(count + 1)[-1]

            def adjusted(
                start: np.ndarray, rest: np.ndarray, values: np.ndarray, settings: tuple
            ) -> np.ndarray:
                """`start`, plus the likeliest mix of departures, a shift and a change of swing."""
                (noise, trust), swing = settings, start - level * (sample @ start).mean()
                shift = np.hypot(size, (values - lent @ start).mean())
                basis = np.vstack([rest * trust / np.sqrt(len(rest)), level * shift, swing / 3])
                seen = lent @ basis.T
                gram = seen @ seen.T + noise * size**2 * np.eye(len(seen))
                return start + basis.T @ seen.T @ np.linalg.solve(gram, values - lent @ start)

            def left_over(settings: tuple) -> np.ndarray:
                found = []
                for at in tried:
                    # A lender's values are part of the others' departures, so they are taken out.
                    rest = np.delete(spread, at, axis=0)
                    rest -= np.outer(rest[:, at], spread[at])
                    found.append(
                        sample[:, at] - sample @ adjusted(others[at], rest, lent[:, at], settings)
                    )
                return np.column_stack(found)

            choices = {x: left_over(x) for x in itertools.product(_NOISES, (0, 1))}
            best = min(choices, key=lambda x: np.abs(choices[x]).mean())
            centre, unit = (self._variables.spread(x, own.indices) for x in self._scaling)
            weights, errors = (
                adjusted(weights, spread, (own.values - centre) / unit, best),
                choices[best],
            )
        predicted = (sample[:, tried] - errors).ravel()
        edges = np.quantile(predicted, np.linspace(0, 1, _BANDS + 1)[1:-1])
        bands, runs = np.searchsorted(edges, predicted), np.tile(tried, len(sample))
        totals = np.bincount(bands, np.abs(errors).ravel(), _BANDS) + np.abs(errors).mean() + 1e-30
        sizes = totals / (np.bincount(bands, minlength=_BANDS) + 1)
        return weights, edges, sizes, Scores.of(errors.ravel() / sizes[bands], runs)


def _kriging(
    features: np.ndarray, donors: np.ndarray, sparse: np.ndarray, sample: np.ndarray,
    equal: tuple[np.ndarray, np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """Weights as `equal` has them, averaged over the covariances that do best when tried."""
    is_described = np.isfinite(features).all(axis=1)
    placed = np.flatnonzero(is_described[donors])
    if len(placed) < 4:
        return equal
    points = np.nan_to_num(
        features[np.append(donors[placed], sparse)] - features[donors[placed]].mean(axis=0)
    )
    searched = np.linspace(0, len(placed) - 1, min(len(placed), _SEARCHED_ROWS)).astype(int)
    gram = sample[:, placed[searched]].T @ sample[:, placed[searched]]
    covariances, losses = list(_covariances(points[: len(placed)])), []
    for covariance in covariances:
        left = np.eye(len(searched)) - _solved(covariance(points[searched]), len(searched))[1]
        losses.append(np.log(((left @ gram) * left).sum() + 1e-30))
    # Few rows cannot tell the covariances apart, so several have a say.
    best = np.argsort(losses)[:8]
    shares = np.exp(-len(searched) * (np.take(losses, best) - min(losses)))
    solved = [_solved(covariances[at](points), len(placed)) for at in best]
    kriged = [np.average([x[part] for x in solved], axis=0, weights=shares) for part in (0, 1)]
    for weights, rows, found in zip(
        equal, (np.flatnonzero(is_described[sparse]), placed), kriged, strict=True
    ):
        weights[rows] = 0
        weights[np.ix_(rows, placed)] = found if weights is equal[1] else found[rows]
    return equal


def _covariances(points: np.ndarray) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Distance in the features as given, standardised, or less one of them; rough or smooth; and
    with or without a linear trend, as temperature has with height."""
    unit = (points.std(axis=0) > 0) / (points.std(axis=0) + 1e-300)
    width = points.shape[1]
    metrics = [
        np.ones(width),
        unit,
        *(unit * (np.arange(width) != x) for x in range(width) if 1 < width <= _MAX_FEATURES),
    ]
    for metric, reach, smooth, trend, nugget in itertools.product(
        metrics, (0.2, 0.6, 2.0), (0, 1), (0, 1), (0.003, 0.05, 0.3, 3.0)
    ):
        scale = metric / (reach * np.sqrt(((points * metric) ** 2).sum(axis=1).mean()) + 1e-300)

        def covariance(
            x: np.ndarray, settings: tuple = (scale, smooth, trend, nugget)
        ) -> np.ndarray:
            scale, smooth, trend, nugget = settings
            apart, linear = _distances(x * scale), (x * unit) @ (x * unit).T
            return (1 + smooth * apart) * np.exp(-apart) + trend * linear + nugget * np.eye(len(x))

        yield covariance


def _distances(points: np.ndarray) -> np.ndarray:
    return np.sqrt(sum(np.subtract.outer(column, column) ** 2 for column in points.T))


def _solved(covariance: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Ordinary kriging on the first `count` points: weights for the rest, and for each left out."""
    system = np.pad(covariance[:count, :count], (0, 1), constant_values=1)
    system[-1, -1] = 0
    inverse = np.linalg.inv(system)[:, :count]
    links = np.pad(covariance[count:, :count], [(0, 0), (0, 1)], constant_values=1)
    return links @ inverse, np.eye(count) - inverse[:count] / inverse.diagonal()[:, None]
