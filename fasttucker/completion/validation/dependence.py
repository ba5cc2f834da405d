"""How held-out errors move together, in time and across series, and noise that does the same."""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from fasttucker.completion.analysis.gaps import ALONE, Queries
from fasttucker.completion.analysis.series import Axis, other_modes, places
from fasttucker.completion.analysis.variables import ranks_of
from fasttucker.completion.validation.folds import Validation

_MAX_SERIES = 256
_MAX_ERRORS = 160_000


@dataclass(frozen=True)
class Dependence:
    """A normal score's correlations, first with other series present and then in an outage.

    Attributes:
        axis: Time, or else the longest mode.
        lasting: The share of the variance that carries over from one step to the next.
        reach: Over how many steps it fades, relative to the gap's length.
        across: Between series at one step. If the series are others, only the mean holds.
    """

    axis: Axis
    lasting: np.ndarray
    reach: np.ndarray
    across: np.ndarray

    @classmethod
    def of(cls, validation: Validation, ratios: np.ndarray) -> "Dependence":
        """From the held-out errors, each divided by its expected size."""
        truth = validation.truth
        axis = validation.structure.axis or (validation.structure.records,)
        count = _series_count(truth.shape, axis)
        steps, series = places(truth.indices, truth.shape, axis)
        # Errors of different folds are set far apart in time.
        for turn, own in enumerate(validation.split(steps)):
            own += turn << 32
        widths = np.concatenate([gap_widths(fold.queries) for fold in validation.folds])
        found = []
        for alone in (0, ALONE):
            at = np.flatnonzero(validation.kinds & ALONE == alone)[:_MAX_ERRORS]
            at = at[np.lexsort((steps[at], series[at]))]
            errors = (
                scipy.special.ndtri(ranks_of(ratios[at]) / (len(at) + 1)),
                steps[at],
                series[at],
            )
            found.append(
                (
                    *_in_time(*errors, widths[at]),
                    _across(*errors, count if count <= _MAX_SERIES else 16),
                )
            )
        return cls(axis, *(np.array(x, np.float32) for x in zip(*found, strict=True)))

    def noise(
        self, indices: np.ndarray, shape: tuple[int, ...], alone: np.ndarray, widths: np.ndarray,
        count: int, rng: np.random.Generator,
    ) -> np.ndarray:  # fmt: skip
        """(count, n) standard normal numbers for cells in gaps of these widths."""
        steps, series = places(indices, shape, self.axis)
        order = np.lexsort((series, steps))
        keys, number = np.unique(series, return_inverse=True)
        roots = [_root(x, keys, _series_count(shape, self.axis)) for x in self.across]
        state = np.zeros((len(keys), count))
        last = np.full(len(keys), -np.inf)
        noise = np.empty((len(indices), count))
        for at in np.split(order, np.flatnonzero(np.diff(steps[order])) + 1):
            kind = int(alone[at[0]])
            own = number[at]
            loadings, rest = (x[own] for x in roots[kind])
            shared, single = (rng.standard_normal((2, x, count)) for x in loadings.shape[::-1])
            slow, fast = loadings @ shared + rest * single
            kept = np.exp((last[own] - steps[at]) / (self.reach[kind] * widths[at]))[:, None]
            state[own] = kept * state[own] + np.sqrt(1 - kept**2) * slow
            last[own] = steps[at]
            noise[at] = (
                np.sqrt(self.lasting[kind]) * state[own] + np.sqrt(1 - self.lasting[kind]) * fast
            )
        return noise.T


def gap_widths(queries: Queries) -> np.ndarray:
    """The length of each query's gap. One that is open at an end counts twice its depth."""
    if not queries.in_time:
        return np.ones(len(queries))
    around = queries.neighbours(queries.gaps.axis)
    widths = around.since + around.until
    return np.where(np.isinf(widths), 2 * around.distance, widths).clip(1, 1000)


def _series_count(shape: tuple[int, ...], axis: Axis) -> int:
    return math.prod(shape[mode] for mode in other_modes(len(shape), axis))


def _root(correlation: np.ndarray, series: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """These series' loadings on shared factors, and the deviation of what is left to each."""
    if correlation.shape == (count, count):
        spectrum, basis = np.linalg.eigh(correlation)
        loadings = basis[series] * np.sqrt(spectrum.clip(1e-6))
        return loadings / np.linalg.norm(loadings, axis=1, keepdims=True), np.zeros(
            (len(series), 1)
        )
    shared = np.full((len(series), 1), np.append(correlation[correlation < 1], 0).mean()).clip(0)
    return np.sqrt(shared), np.sqrt(1 - shared)


def _in_time(
    scores: np.ndarray, steps: np.ndarray, series: np.ndarray, widths: np.ndarray
) -> tuple[float, float]:
    """The exponential decay that fits best. The errors come sorted by series and step."""
    later = np.arange(len(scores)) + 2 ** np.arange(6)[:, None]
    later %= max(len(scores), 1)
    apart = (steps[later] - steps) / widths
    near = (series == series[later]) & (apart > 0) & (apart < 1)
    reaches = np.geomspace(0.02, 8, 14)
    decays = np.exp(-np.outer(1 / reaches, apart[near]), dtype=np.float32)
    pull = decays @ (scores * scores[later])[near]
    energy = np.vecdot(decays, decays) + 1e-9
    lasting = (pull / energy).clip(0, 1)
    best = np.argmax(lasting * (2 * pull - lasting * energy))
    return lasting[best], reaches[best]


def _across(scores: np.ndarray, steps: np.ndarray, series: np.ndarray, count: int) -> np.ndarray:
    """Pairwise correlations, shrunk towards their mean. Further series share the `count` rows."""
    cells = np.unique(steps, return_inverse=True)[1], series % count
    tables = (scipy.sparse.csr_array((x, cells), (len(x) + 1, count)) for x in (scores, scores**0))
    eye = np.eye(count)
    products, pairs = ((x.T @ x).toarray() * (1 - eye) for x in tables)
    shared = products.sum() / (pairs.sum() + 10)
    return np.maximum((products + 20 * shared) / (pairs + 20), 2 * eye - 1).clip(max=0.999 + eye)
