"""How held-out errors move together, in time and across series, and noise that does the same."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import scipy

from fasttucker.completion.analysis.gaps import ALONE, Queries
from fasttucker.completion.analysis.series import Axis, axis_length, places
from fasttucker.completion.analysis.variables import ranks_of
from fasttucker.completion.validation.folds import Validation

MAX_SERIES = 256
_MAX_ERRORS = 160_000


@dataclass(frozen=True)
class Dependence:
    """A normal score's correlations, first with other series present and then in an outage.

    Attributes:
        axis: Time, or else the longest mode.
        lasting: The share of the variance that carries over from one step to the next.
        reach: Over how many steps it fades, relative to the gap's length.
        across: Between series at one step: a matrix, or if they are many one number.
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
        count = math.prod(truth.shape) // axis_length(truth.shape, axis)
        steps, series = places(truth.indices, truth.shape, axis)
        # Errors of different folds are set far apart in time.
        turns = np.concatenate([np.full(len(x.valid), at) for at, x in enumerate(validation.folds)])
        steps += turns * (steps.max() + 1000)
        widths = np.concatenate([gap_widths(fold.queries) for fold in validation.folds])
        found = []
        for alone in (0, ALONE):
            at = np.flatnonzero(validation.kinds & ALONE == alone)[:_MAX_ERRORS]
            at = at[np.lexsort((steps[at], series[at]))]
            scores = scipy.special.ndtri(ranks_of(ratios[at]) / (len(at) + 1))
            moments = np.unique(steps[at], return_inverse=True)[1]
            timing = _in_time(scores, series[at], steps[at], widths[at])
            found.append((*timing, _across(scores, moments, series[at], count)))
        return cls(axis, *(np.array(x, np.float32) for x in zip(*found, strict=True)))

    def on(self, shape: tuple[int, ...]) -> "Dependence":
        """With other series, only their mean correlation is known."""
        count = math.prod(shape) // axis_length(shape, self.axis)
        if self.across.ndim == 1 or count == (size := self.across.shape[1]):
            return self
        shared = (self.across.sum(axis=(1, 2)) - size) / max(size * (size - 1), 1)
        return Dependence(self.axis, self.lasting, self.reach, shared.clip(0, 1))

    def noise(
        self, indices: np.ndarray, shape: tuple[int, ...], alone: np.ndarray, widths: np.ndarray,
        count: int, rng: np.random.Generator,
    ) -> np.ndarray:  # fmt: skip
        """(count, n) standard normal numbers for cells in gaps of these widths."""
        steps, series = places(indices, shape, self.axis)
        order = np.lexsort((series, steps))
        number = np.unique(series, return_inverse=True)[1]
        state = np.zeros((number.max() + 1, count))
        last = np.full(number.max() + 1, -np.inf)
        noise = np.empty((len(indices), count))
        for at in np.split(order, np.flatnonzero(np.diff(steps[order])) + 1):
            kind = int(alone[at[0]])
            own = number[at]
            step = steps[at[0]]
            fresh = rng.standard_normal((len(at), 2 * count))
            if self.across.ndim == 1:
                shared = self.across[kind]
                fresh = np.sqrt(1 - shared) * fresh + np.sqrt(shared) * rng.standard_normal(
                    2 * count
                )
            elif len(at) > 1:
                fresh = (
                    np.linalg.cholesky(self.across[kind][np.ix_(series[at], series[at])]) @ fresh
                )
            kept = np.exp((last[own] - step) / (self.reach[kind] * widths[at]))[:, None]
            state[own] = kept * state[own] + np.sqrt(1 - kept**2) * fresh[:, :count]
            last[own] = step
            lasting = self.lasting[kind]
            noise[at] = np.sqrt(lasting) * state[own] + np.sqrt(1 - lasting) * fresh[:, count:]
        return noise.T


def gap_widths(queries: Queries) -> np.ndarray:
    """The length of each query's gap. One that is open at an end counts twice its depth."""
    if not queries.in_time:
        return np.ones(len(queries))
    around = queries.neighbours(queries.gaps.axis)
    widths = around.since + around.until
    return np.where(np.isinf(widths), 2 * around.distance, widths).clip(1, 1000)


def _in_time(
    scores: np.ndarray, series: np.ndarray, steps: np.ndarray, widths: np.ndarray
) -> tuple[float, float]:
    """The errors come sorted by series and step."""
    one = np.arange(len(scores))
    other = (one + 2 ** np.arange(6)[:, None]) % max(len(scores), 1)
    apart = (steps[other] - steps) / widths
    near = (series == series[other]) & (apart > 0) & (apart < 1)
    bins = (np.sqrt(apart[near]) * 12).astype(int)
    counts = np.bincount(bins) + 1e-9
    products, apart = (np.bincount(bins, x[near]) / counts for x in (scores * scores[other], apart))
    return min(
        itertools.product(np.linspace(0, 1, 21), np.geomspace(0.02, 8, 14)),
        key=lambda x: (counts * (products - x[0] * np.exp(-apart / x[1])) ** 2).sum(),
    )


def _across(scores: np.ndarray, moments: np.ndarray, series: np.ndarray, count: int) -> np.ndarray:
    sums, squares, sizes = (np.bincount(moments, x) for x in (scores, scores**2, None))
    shared = (sums**2 - squares).sum() / ((sizes * (sizes - 1)).sum() + 10)
    if count > MAX_SERIES:
        return np.clip(shared, 0, 1)
    table = np.zeros((2, min(len(sums), (1 << 21) // count), count), np.float32)
    kept = moments < table.shape[1]
    table[0, moments[kept], series[kept]] = scores[kept]
    table[1, moments[kept], series[kept]] = 1
    products, pairs = (x.T @ x for x in table)
    matrix = (products + 20 * shared) / (pairs + 20.0)
    np.fill_diagonal(matrix, 1)
    spectrum, basis = np.linalg.eigh(matrix)
    matrix = (basis * np.maximum(spectrum, 0.01)) @ basis.T
    return matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
