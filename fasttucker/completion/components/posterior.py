"""What is kept of the Gibbs sampler: enough to predict, to take in new rows, and to draw from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fasttucker.completion.analysis.effects import fill_empty_rows
from fasttucker.completion.new_data import NewData
from fasttucker.data.growing import appended
from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.bayes.gibbs import Prior, padded, sum_of_products
from fasttucker.training.gibbs import settle

# Gauss-Seidel passes over rows that depend on each other: one a new row, as more rows may hold
# longer gaps, within these limits.
_PASSES = (32, 120)
_MIN_KEPT = 0.75


@dataclass(frozen=True)
class Hyperparameters:
    """The rest of the posterior.

    Attributes:
        priors: For each sample, each mode's prior, with its autoregressive terms.
        precision: Of the noise, which each entry's rows scale by the squares of their `weights`.
        deviations: How single sweeps differed from the first few samples, which are means.
    """

    priors: tuple[dict[int, Prior], ...]
    precision: float
    weights: np.ndarray
    deviations: np.ndarray

    def with_rows(self, kept: np.ndarray | None, count: int) -> "Hyperparameters":
        """For some or all of the rows, and then `count` new ones."""
        weights, deviations = (
            x if kept is None else x[kept] for x in (self.weights, self.deviations)
        )
        weights = appended(weights, np.ones(count, np.float32))
        deviations = appended(deviations, np.zeros((count, deviations.shape[1]), deviations.dtype))
        return Hyperparameters(self.priors, self.precision, weights, deviations)


@dataclass(frozen=True)
class Posterior:
    """The kept samples side by side, as one CP model. `rows[m][i]` is row i's place in `table`.

    The first mode's rows are divided by the number of samples.
    """

    rows: tuple[np.ndarray, ...]
    table: np.ndarray
    hyperparameters: Hyperparameters | None = None

    def __post_init__(self) -> None:
        if self.table.ndim != 2 or len(self.rows) < 2:
            raise ValueError("a posterior needs a table and at least two modes")
        for rows in self.rows:
            if rows.dtype != np.int32 or rows.min() < 0 or rows.max() >= len(self.table):
                raise ValueError("a posterior's rows lie outside its table")

    def predict(self, indices: np.ndarray) -> np.ndarray:
        return sum_of_products(self._padded, self._places(indices))

    def draws(self, indices: np.ndarray) -> np.ndarray:
        """(n, draws): how far single sweeps' predictions lay from those of the sweeps around."""
        if self.hyperparameters is None:
            return np.zeros((len(indices), 0))
        rank, places, found = self._rank(self.hyperparameters), self._places(indices), []
        for first in range(0, self.hyperparameters.deviations.shape[1], rank):
            mean, deviation = (
                x[:, first : first + rank] for x in (self.table, self.hyperparameters.deviations)
            )
            ends = [sum_of_products(pad(table), places) for table in (mean + deviation, mean)]
            found.append((ends[0] - ends[1]) * len(self.hyperparameters.priors))
        return np.column_stack(found)

    def folded_in(self, new: NewData, working: Observations) -> "Posterior":
        """The free rows are estimated again. If most rows stay, the table is only added to."""
        places = tuple(x[rows] for x, rows in zip(self.rows, new.rows, strict=True))
        every, is_free = np.concatenate(places), np.concatenate(new.free)
        if (hyperparameters := self.hyperparameters) is None and is_free.any():
            raise ValueError(
                "this model comes from a version 1 file, which lacks what new data needs; "
                "it needs refitting"
            )
        if hyperparameters is None or not is_free.any():
            found = self.table[:0]
        else:
            found = self._estimated(hyperparameters, places, new, working)
        kept = None
        if len(every) - len(found) < _MIN_KEPT * len(self.table):
            kept, every = every[~is_free], np.cumsum(~is_free, dtype=np.int32) - 1
        table = appended(self.table if kept is None else self.table[kept], found)
        every[is_free] = np.arange(len(table) - len(found), len(table))
        hyperparameters = hyperparameters and hyperparameters.with_rows(kept, len(found))
        return Posterior(
            tuple(np.split(every, np.cumsum(working.shape[:-1]))), table, hyperparameters
        )

    def _estimated(
        self,
        hyperparameters: Hyperparameters,
        places: tuple[np.ndarray, ...],
        new: NewData,
        working: Observations,
    ) -> np.ndarray:
        """Each sample's free rows at their conditional means, given the rows that bear on them."""
        parts = [
            _around(new.free[mode], working.indices[:, mode], int(prior.lags[-1]))
            for mode, prior in sorted(hyperparameters.priors[0].items())
        ]
        own, fitted, free = (
            [x[part] for x, part in zip(tables, parts, strict=True)]
            for tables in (places, new.rows, new.free)
        )
        indices = working.indices - np.array([part.start for part in parts], np.int32)
        working = Observations(indices, working.values, tuple(map(len, own)), assume_unique=True)
        every, is_free, count = (
            np.concatenate(own),
            np.concatenate(free),
            len(hyperparameters.priors),
        )
        starts = np.cumsum([0, *working.shape])
        samples = self.table[every].reshape(len(every), count, -1).swapaxes(0, 1)
        samples[:, : starts[1]] *= count
        for mode, rows in enumerate(fitted):
            priors = [by_mode[mode] for by_mode in hyperparameters.priors]
            _start(samples[:, starts[mode] : starts[mode + 1]], np.flatnonzero(rows < 0), priors)
        free_modes = {mode: mask for mode, mask in enumerate(free) if mask.any()}
        linked = len(free_modes) > 1 or (is_free.sum() > 1 and free_modes.keys() & set(new.ordered))
        noise = (
            hyperparameters.precision,
            np.where(is_free, np.float32(1), hyperparameters.weights[every]),
        )
        passes = int(np.clip(sum((rows < 0).sum() for rows in fitted), *_PASSES)) if linked else 1
        samples = settle(samples, working, hyperparameters.priors, *noise, free_modes, passes)
        samples[:, : starts[1]] /= count
        return samples[:, is_free].swapaxes(0, 1).reshape(-1, self.table.shape[1])

    @cached_property
    def _padded(self) -> np.ndarray:
        return pad(self.table)

    def _places(self, indices: np.ndarray) -> np.ndarray:
        places = np.empty((len(indices), len(self.rows)), np.int32)
        for mode, (rows, column) in enumerate(zip(self.rows, indices.T, strict=True)):
            places[:, mode] = rows[column]
        return places

    def _rank(self, hyperparameters: Hyperparameters) -> int:
        return int(self.table.shape[1]) // len(hyperparameters.priors)


def pad(table: np.ndarray) -> np.ndarray:
    wide = padded(*table.shape)
    wide[:, : table.shape[1]] = table
    return wide


def _around(free: np.ndarray, named: np.ndarray, lag: int) -> slice:
    """The rows within a lag of the free ones, and those that their entries name."""
    at = np.flatnonzero(free)
    rows = np.concatenate([named, at - lag, at + lag]).clip(0, len(free) - 1)
    return slice(int(rows.min()), int(rows.max()) + 1) if len(rows) else slice(0, 1)


def _start(samples: np.ndarray, unknown: np.ndarray, priors: Sequence[Prior]) -> None:
    """Give rows their priors' means, which for an ordered mode carry on from the rows before."""
    if not len(unknown):
        return
    lags, mean = priors[0].lags, np.array([prior.mean for prior in priors])
    samples[:, unknown] = mean[:, None]
    if len(lags) > 1:
        filters = np.array([prior.filters for prior in priors])
        for row in unknown[: 4 * lags[-1] + 16].tolist():
            group = int(np.searchsorted(lags, row, side="right"))
            past = samples[:, row - lags[1:group]] - mean[:, None]
            samples[:, row] = mean - (filters[:, group - 1, 1:group] * past).sum(axis=1)


class SampledRows:
    """The rows worth sampling. Any other borrows its nearest neighbour or the average row."""

    def __init__(self, data: Observations, ordered: Sequence[int]) -> None:
        self.places, sizes = [], []
        for mode, size in enumerate(data.shape):
            seen = np.bincount(data.indices[:, mode], minlength=size) > 0
            # Lags only make sense with every step in place.
            if mode in ordered and size <= 10 * seen.sum():
                seen[:] = True
            places = np.where(seen, np.cumsum(seen) - 1.0, seen.sum())
            if mode in ordered:
                fill_empty_rows(places, seen, ordered=True)
            self.places.append(np.rint(places).astype(np.int32))
            sizes.append(int(seen.sum()))
        self.shape = tuple(sizes)

    def renumber(self, data: Observations) -> Observations:
        if self.shape == data.shape:
            return data
        columns = [
            places[column] for places, column in zip(self.places, data.indices.T, strict=True)
        ]
        return Observations(np.column_stack(columns), data.values, self.shape, assume_unique=True)

    def with_average_rows(self, stacked: np.ndarray, first_divisor: int = 1) -> np.ndarray:
        """The sampler's stacked rows, with each mode's average row after its own."""
        modes = np.split(stacked, np.cumsum(self.shape[:-1]))
        modes[0] = modes[0] / np.float32(first_divisor)
        return np.concatenate([x for rows in modes for x in (rows, rows.mean(0, keepdims=True))])

    def posterior(
        self, samples: list[np.ndarray], hyperparameters: Hyperparameters | None = None
    ) -> Posterior:
        firsts = np.cumsum([0, *self.shape[:-1]]) + np.arange(len(self.shape))
        rows = (places + first for places, first in zip(self.places, firsts.tolist(), strict=True))
        return Posterior(
            tuple(rows), self.with_average_rows(np.hstack(samples), len(samples)), hyperparameters
        )
