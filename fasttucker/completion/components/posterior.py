"""What is kept of the Gibbs sampler: enough to predict, and to take in new rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fasttucker.completion.analysis.effects import fill_empty_rows
from fasttucker.completion.new_data import NewData
from fasttucker.data.growing import appended
from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.bayes.gibbs import Prior, padded, sum_of_products
from fasttucker.training.gibbs import settle


@dataclass(frozen=True)
class Hyperparameters:
    """The rest of the posterior.

    Attributes:
        priors: For each sample, each mode's prior, with its autoregressive terms.
        precision: Of the noise, which each entry's rows scale by the squares of their `weights`.
    """

    priors: tuple[dict[int, Prior], ...]
    precision: float
    weights: np.ndarray


@dataclass(frozen=True)
class Posterior:
    """The kept samples side by side, as one CP model. `rows[m][i]` is row i's place in `table`.

    The first mode's rows are divided by the number of samples. Now and then a chain goes far astray
    in a few fibres, so each cell's mean leaves out so many samples, `trimmed`, at either end.
    """

    rows: tuple[np.ndarray, ...]
    table: np.ndarray
    hyperparameters: Hyperparameters | None = None
    trimmed: int = 0

    def __post_init__(self) -> None:
        if self.table.ndim != 2 or len(self.rows) < 2:
            raise ValueError("a posterior needs a table and at least two modes")
        for rows in self.rows:
            if rows.dtype != np.int32 or rows.min() < 0 or rows.max() >= len(self.table):
                raise ValueError("a posterior's rows lie outside its table")

    def predict(self, indices: np.ndarray) -> np.ndarray:
        places = np.column_stack(list(map(np.take, self.rows, indices.T)))
        parts = [sum_of_products(table, places) for table in self._padded]
        return np.sort(parts, axis=0)[self.trimmed : len(parts) - self.trimmed].mean(0) * len(parts)

    def folded_in(self, new: NewData, working: Observations) -> "Posterior":
        """The free rows are estimated again. If most rows stay, the table is only added to."""
        places = [x[rows] for x, rows in zip(self.rows, new.rows, strict=True)]
        is_free = np.concatenate(new.free)
        if not is_free.any():
            return replace(self, rows=tuple(places))
        if (old := self.hyperparameters) is None:
            raise ValueError(
                "this model comes from a version 1 file, which lacks what new data needs; "
                "it needs refitting"
            )
        found = self._estimated(old, places, new, working)
        every = np.concatenate(places)
        kept: Any = slice(None)
        added = np.where(np.concatenate(new.rows) < 0, 1, old.weights[every])[is_free]
        if len(every) - len(found) < 0.75 * len(self.table):
            kept = every[~is_free]
            every = np.cumsum(~is_free, dtype=np.int32) - 1
        table = appended(self.table[kept], found)
        every[is_free] = np.arange(len(table) - len(found), len(table))
        rows = np.split(every, np.cumsum(working.shape[:-1]))
        hyperparameters = replace(old, weights=appended(old.weights[kept], added))
        return Posterior(tuple(rows), table, hyperparameters, self.trimmed)

    def _estimated(
        self, old: Hyperparameters, places: list[np.ndarray], new: NewData, working: Observations
    ) -> np.ndarray:
        """Each sample's free rows at their conditional means, given the rows that bear on them."""
        parts = list(map(_around, new.free, working.indices.T, old.priors[0].values()))
        own, fitted, free = (
            [x[part] for x, part in zip(tables, parts, strict=True)]
            for tables in (places, new.rows, new.free)
        )
        indices = working.indices - np.array([part.start for part in parts], np.int32)
        working = Observations(indices, working.values, tuple(map(len, own)), assume_unique=True)
        every, rows, is_free = map(np.concatenate, (own, fitted, free))
        count = len(old.priors)
        samples = self.table[every].reshape(len(every), count, -1).swapaxes(0, 1)
        samples[:, : len(own[0])] *= count
        for mode, part in enumerate(np.split(samples, np.cumsum(working.shape[:-1]), axis=1)):
            _start(part, np.flatnonzero(fitted[mode] < 0), [x[mode] for x in old.priors])
        masks = {mode: mask for mode, mask in enumerate(free) if mask.any()}
        # Rows that depend on each other take a Gauss-Seidel pass for each new one, as more rows may
        # hold longer gaps.
        linked = len(masks) > 1 or (is_free.sum() > 1 and masks.keys() & set(new.ordered))
        passes = np.clip((rows < 0).sum() // 2, 18, 120) // (1 + 2 * new.is_trial) if linked else 1
        weights = np.where(rows < 0, 1, old.weights[every])
        samples = settle(samples, working, old.priors, old.precision, weights, masks, passes)
        samples[:, : len(own[0])] /= count
        return samples[:, is_free].swapaxes(0, 1).reshape(-1, self.table.shape[1])

    @cached_property
    def _padded(self) -> list[np.ndarray]:
        count = len(self.hyperparameters.priors) if self.hyperparameters and self.trimmed else 1
        return list(map(pad, np.hsplit(self.table, count)))


def pad(table: np.ndarray) -> np.ndarray:
    wide = padded(*table.shape)
    wide[:, : table.shape[1]] = table
    return wide


def _around(free: np.ndarray, named: np.ndarray, prior: Prior) -> slice:
    """The rows within a lag of the free ones, and those that their entries name."""
    at = np.flatnonzero(free)
    rows = np.concatenate([named, at - prior.lags[-1], at + prior.lags[-1]]).clip(0, len(free) - 1)
    return slice(int(rows.min()), int(rows.max()) + 1) if len(rows) else slice(0, 1)


def _start(samples: np.ndarray, unknown: np.ndarray, priors: Sequence[Prior]) -> None:
    """Give rows their priors' means, which for an ordered mode carry on from the rows before."""
    if not len(unknown):
        return
    lags = priors[0].lags
    mean = np.array([prior.mean for prior in priors])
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
        self.places = []
        sizes = []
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
        table = self.with_average_rows(np.hstack(samples), len(samples))
        return Posterior(tuple(rows), table, hyperparameters, len(samples) // 4)
