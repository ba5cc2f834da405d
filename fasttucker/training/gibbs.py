"""Bayesian CP by Gibbs sampling, after Chen and Sun (arXiv:1910.06366). It runs on the CPU."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.bayes import gibbs as kernels
from fasttucker.training.gibbs_priors import draw_prior

# Values have unit deviation, and float32 cannot resolve much less noise than this.
_MIN_NOISE_VARIANCE = 1e-7
# A row's own noise level counts for half once it has this many entries.
_NOISE_EVIDENCE = 20.0
# About halves the burn-in; values near 1 are slower again.
_OVERSHOOT = 0.6
# Rows start near a common value, so that each component is alive whatever the order.
_START_SPREAD = 0.3


class Sampler:
    """A Markov chain over CP factors, for values of about zero mean and unit deviation.

    `lags` maps each ordered mode to the rising lags of its autoregressive prior. Each row of the
    `noise_modes` has its own noise level. `losses` holds each sweep's weighted squared error.
    """

    def __init__(
        self,
        data: Observations,
        rank: int,
        seed: int,
        lags: Mapping[int, Sequence[int]] | None = None,
        noise_modes: Sequence[int] = (),
    ) -> None:
        self.shape, self.rank = data.shape, 0
        self.lags, self.noise_modes = dict(lags or {}), tuple(noise_modes)
        self.first_rows = np.cumsum([0, *data.shape])
        self.table = kernels.padded(self.first_rows[-1], 1)
        self.weights = np.ones(len(self.table), np.float32)
        self.precision = 10.0
        self.losses: list[float] = []
        self._rng = np.random.default_rng(seed)
        self._turns = sorted(range(data.order), key=lambda mode: -self.shape[mode])
        self.observe(data)
        self._widen(rank)

    def observe(self, data: Observations) -> None:
        """Condition the following sweeps on these entries."""
        self.entries = [self._sorted_by(data, mode) for mode in range(data.order)]
        self._tasks = [
            kernels.plan_tasks(entries.starts, max(self.lags.get(mode, ()), default=0))
            for mode, entries in enumerate(self.entries)
        ]

    def grown(self, rank: int) -> "Sampler":
        """A chain that goes on from this one with more components."""
        other = copy.copy(self)
        other.weights, other.losses = self.weights.copy(), self.losses.copy()
        other._widen(rank)
        return other

    def rows(self, mode: int) -> np.ndarray:
        """A view of the mode's rows, padded with zero columns."""
        return self.table[self.first_rows[mode] : self.first_rows[mode + 1]]

    def sweep(self) -> None:
        """Redraw every mode's prior and rows, and the noise."""
        for mode in self._turns:
            prior = draw_prior(self.rows(mode), self.rank, self.lags.get(mode, ()), self._rng)
            errors = self._draw_rows(mode, prior, _OVERSHOOT)
            weights = self.weights[self.first_rows[mode] : self.first_rows[mode + 1]]
            if mode in self.noise_modes:
                evidence = _NOISE_EVIDENCE + np.diff(self.entries[mode].starts)
                rates = _NOISE_EVIDENCE + self.precision * errors
                weights[:] = np.sqrt(self._rng.chisquare(evidence) / rates)
        count, squares = len(self.entries[0].values), float((errors * weights**2).sum())
        rate = squares + _MIN_NOISE_VARIANCE * count + 1e-2
        self.precision = self._rng.chisquare(count + 1) / rate
        self.losses.append(squares / count)

    def _widen(self, rank: int) -> None:
        """Add random components, and fit the longest mode's share of them to what is left."""
        table, fresh = kernels.padded(len(self.table), rank), slice(self.rank, rank)
        table[:, : self.rank] = self.table[:, : self.rank]
        shape = len(table), rank - self.rank
        table[:, fresh] = self._rng.normal(1, _START_SPREAD, shape) / rank ** (
            0.5 / len(self.shape)
        )
        self.table, self.rank, longest = table, rank, self._turns[0]
        rows = self.rows(longest)
        rows[:, fresh] = self._rng.normal(0, _START_SPREAD, rows[:, fresh].shape)
        self._draw_rows(longest, draw_prior(rows, rank, (), self._rng), 0.0)

    def _draw_rows(self, mode: int, prior: kernels.Prior, overshoot: float) -> np.ndarray:
        normals = self._rng.standard_normal((self.shape[mode], self.rank), np.float32)
        state = self.table, self.rank, self.weights, self.entries[mode], self._tasks[mode]
        return kernels.draw_rows(*state, prior, self.precision, normals, overshoot)

    def _sorted_by(self, data: Observations, mode: int) -> kernels.Entries:
        column = data.indices[:, mode]
        # NumPy sorts 16-bit keys by radix, in linear time.
        order = np.argsort(column.astype(np.min_scalar_type(self.shape[mode])), kind="stable")
        others = np.delete(data.indices + self.first_rows[:-1].astype(np.int32), mode, axis=1)
        starts = np.concatenate([[0], np.cumsum(np.bincount(column, minlength=self.shape[mode]))])
        values = data.values.astype(np.float32)[order]
        others = np.ascontiguousarray(others.take(order, axis=0))
        return kernels.Entries(int(self.first_rows[mode]), starts, others, values)
