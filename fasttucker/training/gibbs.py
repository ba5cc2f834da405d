"""Bayesian CP by Gibbs sampling, after Chen and Sun (arXiv:1910.06366). It runs on the CPU."""

from collections.abc import Mapping, Sequence

import numpy as np

from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu import gibbs as kernels
from fasttucker.training.gibbs_priors import draw_prior

# Values have unit deviation, and float32 cannot resolve much less noise than this.
_MIN_NOISE_VARIANCE = 1e-7
# A row's own noise level counts for half once it has this many entries.
NOISE_EVIDENCE = 20.0
INIT = (1.0, 0.3)


class Sampler:
    """A Markov chain over CP factors, for values of about zero mean and unit deviation.

    `lags` maps each ordered mode to the lags of its autoregressive prior. Each row of the
    `noise_modes` has its own noise level. `lags` and the data may change between sweeps.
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
        self.observe(data)
        self.grow(rank)

    def observe(self, data: Observations) -> None:
        """Condition the following sweeps on these entries."""
        self._entries = [self._sorted_by(data, mode) for mode in range(data.order)]
        self._tasks: dict[tuple[int, int], np.ndarray] = {}

    def grow(self, rank: int) -> None:
        """Add components that at first change no prediction."""
        self.weights, self.losses = self.weights.copy(), self.losses.copy()
        table = kernels.padded(len(self.table), rank)
        table[:, : self.rank] = self.table[:, : self.rank]
        self.table, old, self.rank = table, self.rank, rank
        for mode in self._turns()[1:]:
            fresh = self.rows(mode)[:, old:rank]
            fresh[:] = self._rng.normal(*INIT, fresh.shape) / rank ** (0.5 / len(self.shape))
        self._fresh = old

    def rows(self, mode: int) -> np.ndarray:
        """A view of the mode's rows, padded with zero columns."""
        return self.table[self.first_rows[mode] : self.first_rows[mode + 1]]

    def sweep(self) -> None:
        """Redraw every mode's prior and rows, and the noise."""
        for mode in self._turns():
            errors = self._draw_mode(mode)
            entries = self._entries[mode]
            weights = self.weights[self.first_rows[mode] : self.first_rows[mode + 1]]
            if mode in self.noise_modes:
                evidence = NOISE_EVIDENCE + np.diff(entries.starts)
                rates = NOISE_EVIDENCE + self.precision * errors
                weights[:] = np.sqrt(self._rng.chisquare(evidence) / rates)
        count, squares = len(entries.values), float((errors * weights**2).sum())
        self.precision = self._rng.chisquare(count + 1) / (
            squares + _MIN_NOISE_VARIANCE * count + 1e-2
        )
        self.losses.append(squares / count)

    def _turns(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda mode: -self.shape[mode])

    def _draw_mode(self, mode: int) -> np.ndarray:
        rows, entries, lags = self.rows(mode), self._entries[mode], self.lags.get(mode, ())
        basis = rows
        if self._fresh < self.rank:  # Columns of zeros would get a prior that pins them there.
            basis = rows.copy()
            basis[:, self._fresh : self.rank] = self._rng.normal(
                0, 0.3, (len(rows), self.rank - self._fresh)
            )
            self._fresh = self.rank
        prior = draw_prior(basis, self.rank, lags, self._rng)
        key = mode, max(lags, default=0)
        if key not in self._tasks:
            self._tasks[key] = kernels.plan_tasks(entries.starts, key[1])
        normals = self._rng.standard_normal((len(rows), self.rank), np.float32)
        return kernels.draw_rows(
            self.table,
            self.rank,
            self.weights,
            entries,
            self._tasks[key],
            prior,
            self.precision,
            normals,
        )

    def _sorted_by(self, data: Observations, mode: int) -> kernels.Entries:
        column = data.indices[:, mode]
        # NumPy sorts 16-bit keys by radix, in linear time.
        order = np.argsort(column.astype(np.min_scalar_type(self.shape[mode])), kind="stable")
        counts = np.bincount(column, minlength=self.shape[mode])
        others = np.empty((len(data), data.order - 1), np.int32)
        for place, other in enumerate(m for m in range(data.order) if m != mode):
            others[:, place] = data.indices[:, other][order] + self.first_rows[other]
        starts = np.concatenate([[0], np.cumsum(counts)])
        values = data.values[order].astype(np.float32)
        return kernels.Entries(int(self.first_rows[mode]), starts, others, values)
