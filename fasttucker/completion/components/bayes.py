"""The `bayes` model: choosing its transform, noise, lags and rank, and keeping its samples."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fasttucker.completion.analysis.effects import fill_empty_rows
from fasttucker.completion.analysis.lags import choose_lags
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.structure import Structure, thinned
from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.components.corrected import Corrected
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.options import Options
from fasttucker.completion.state import State
from fasttucker.completion.validation.holdout import Fold
from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.bayes.gibbs import padded, sum_of_products
from fasttucker.training.gibbs import Sampler
from fasttucker.training.history import History
from fasttucker.training.progress import reporter

_RANKS = (4, 16, 32, 64)
_PILOT_ENTRIES = 200_000
# Sweeps for a trial and for the final average, up to 100,000 entries. More entries need fewer.
_TRIAL_SWEEPS, _FINAL_SWEEPS = 32, 120
_MAX_SETTLING = 6
# The factors drift slowly, so a mean over consecutive sweeps predicts as well as its members do.
_KEPT_SAMPLES, _KEPT_BYTES = 10, 64 << 20
_MIN_GAIN = 0.01
# A log and per-row noise both discount the largest values. That flatters a short, low-rank trial
# and risks large errors later, so they must lower its error by about 6% and 4%.
_LOG_MARGIN, _NOISE_MARGIN = 0.12, 0.08
PROGRESS_STEPS = 400


@dataclass(frozen=True)
class Posterior:
    """The kept samples side by side, as one CP model. `rows[m][i]` is row i's place in `table`."""

    rows: tuple[np.ndarray, ...]
    table: np.ndarray

    def __post_init__(self) -> None:
        if self.table.ndim != 2 or len(self.rows) < 2:
            raise ValueError("a posterior needs a table and at least two modes")
        for rows in self.rows:
            if rows.dtype != np.int32 or rows.min() < 0 or rows.max() >= len(self.table):
                raise ValueError("a posterior's rows lie outside its table")

    @cached_property
    def _padded(self) -> np.ndarray:
        table = padded(*self.table.shape)
        table[:, : self.table.shape[1]] = self.table
        return table

    def state(self) -> State:
        return {"rows": self.rows, "table": self.table}

    def predict(self, indices: np.ndarray) -> np.ndarray:
        places = [rows[column] for rows, column in zip(self.rows, indices.T, strict=True)]
        return sum_of_products(self._padded, np.column_stack(places))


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

    def posterior(self, samples: list[np.ndarray]) -> Posterior:
        starts = np.cumsum([0, *self.shape[:-1]])
        modes = np.split(np.hstack(samples), starts[1:])
        modes[0] /= len(samples)
        table = np.vstack([part for rows in modes for part in (rows, rows.mean(axis=0))])
        firsts = starts + np.arange(len(modes))
        pairs = zip(self.places, firsts.tolist(), strict=True)
        return Posterior(tuple(places + first for places, first in pairs), table)


@dataclass
class Chain:
    """A sampler, the transform of its values, and how its latest sweeps did on held-out entries."""

    sampler: Sampler
    transform: Transform
    posterior: Posterior
    loss: float


class BayesSearch:
    """Chooses on the first fold, then serves the other folds and the whole data."""

    def __init__(
        self,
        data: Observations,
        folds: list[Fold],
        structure: Structure,
        options: Options,
        tick: Callable[[float], object],
    ) -> None:
        self.folds, self.structure, self.options, self._tick = folds, structure, options, tick
        self.rows = SampledRows(data, structure.ordered)
        self._effort = float(np.clip((1e5 / len(data)) ** (1 / 3), 0.4, 1))
        self._trial = round(_TRIAL_SWEEPS * self._effort)
        self._train = folds[0].known.data
        self._lags = self._choose_lags(self._train)
        self._samplers: list[Sampler] = []

    def search(self, transforms: list[Transform], rival_loss: float) -> Chain:
        """`rival_loss` is another model's loss; no rank is tried that could not approach it."""
        ranks, variable_mode = self._ranks(), self.structure.variables.mode
        pilot = thinned(self._train, _PILOT_ENTRIES, self.options.seed)
        start = ranks[min(1, len(ranks) - 1)]
        by_variable = [] if variable_mode is None else [variable_mode]
        chains = [self._start(pilot, transform, start, by_variable) for transform in transforms]
        best = min(chains, key=lambda x: x.loss + _LOG_MARGIN * (x.transform.name == "log"))
        every_row = self._start(pilot, best.transform, start, range(pilot.order))
        if every_row.loss < best.loss - _NOISE_MARGIN:
            best = every_row
        if pilot is not self._train:
            best.sampler.observe(self._working(self._train, best.transform))
            best = self._advance(best.sampler, best.transform)
        best = self._choose_rank(best, ranks, rival_loss)
        for _ in range(_MAX_SETTLING):
            last, best = best, self._advance(best.sampler, best.transform)
            if last.loss - best.loss < 4 * _MIN_GAIN:
                break
        self._samplers = [best.sampler]
        return best

    def fold_posteriors(self, chain: Chain) -> list[Posterior]:
        """The chosen model in each fold. Later folds start afresh: the chain saw their entries."""
        posteriors, model = [chain.posterior], chain.sampler
        for seed, fold in enumerate(self.folds[1:], self.options.seed + 1):
            data = self._working(fold.known.data, chain.transform)
            sampler = Sampler(data, model.rank, seed, model.lags, model.noise_modes)
            self._samplers.append(sampler)
            posteriors.append(
                self.rows.posterior(self._sample(sampler, self._trial, self._trial // 2, 2))
            )
        return posteriors

    def final_posterior(self, chain: Chain, data: Observations) -> Posterior:
        """Every fold's chain goes on with all the data, and their samples are pooled."""
        working, chains = self._working(data, chain.transform), len(self._samplers)
        sweeps = -(-(self.options.sweeps or round(_FINAL_SWEEPS * self._effort)) // chains)
        kept = min(_KEPT_SAMPLES, _KEPT_BYTES // chain.sampler.table.nbytes)
        samples = []
        for sampler in self._samplers[: max(kept, 1)]:
            sampler.observe(working)
            samples += self._sample(sampler, self._trial // 4, sweeps, max(kept // chains, 1))
        return self.rows.posterior(samples)

    def _ranks(self) -> list[int]:
        if self.options.rank is not None:
            rank = int(self.options.rank)  # type: ignore[arg-type]
            return [min(rank, 16)] * 2 + [rank] * (rank > 16)
        # No tensor's rank exceeds the product of its shorter modes, nor can few entries fix many.
        sizes = sorted(self.rows.shape)
        limit = min(np.prod(sizes[:-1], dtype=float), 4 * len(self._train) / sum(sizes))
        return [_RANKS[0], *(rank for low, rank in itertools.pairwise(_RANKS) if low < limit)]

    def _choose_lags(self, data: Observations) -> dict[int, tuple[int, ...]]:
        given, lags = self.options.lags or {}, {}
        known = SeriesIndex(
            self.rows.renumber(thinned(data, _PILOT_ENTRIES, self.options.seed)), {}
        )
        for mode in self.structure.ordered:
            steps = sorted(set(given[mode])) if mode in given else choose_lags(known, mode)
            lags[mode] = tuple(int(lag) for lag in steps if lag < self.rows.shape[mode])
        return {mode: steps for mode, steps in lags.items() if steps}

    def _choose_rank(self, best: Chain, ranks: list[int], rival_loss: float) -> Chain:
        pilot = best
        for rank in ranks[2:]:
            larger = self._advance(best.sampler.grown(rank), best.transform)
            gain = best.loss - larger.loss
            if gain < _MIN_GAIN and self.options.rank is None:
                break
            best = larger
            if best.loss - 2 * gain > rival_loss:
                break
        if best is pilot and ranks[0] < best.sampler.rank:
            small = self._start(self._train, best.transform, ranks[0], best.sampler.noise_modes)
            best = min(best, small, key=lambda chain: chain.loss)
        return best

    def _start(
        self, data: Observations, transform: Transform, rank: int, noise_modes: Sequence[int]
    ) -> Chain:
        working = self._working(data, transform)
        return self._advance(
            Sampler(working, rank, self.options.seed, self._lags, noise_modes), transform
        )

    def _advance(self, sampler: Sampler, transform: Transform) -> Chain:
        (_, valid, long), half = self.folds[0], self._trial // 2
        posterior = self.rows.posterior(self._sample(sampler, half, half, 2))
        predicted = transform.inverse(valid.indices, posterior.predict(valid.indices))
        return Chain(
            sampler, transform, posterior, self.structure.variables.loss(valid, predicted, long)
        )

    def _working(self, data: Observations, transform: Transform) -> Observations:
        return self.rows.renumber(transform.forward(data))

    def _sample(self, sampler: Sampler, burn_in: int, sweeps: int, kept: int) -> list[np.ndarray]:
        kept = max(1, min(kept, sweeps, _KEPT_BYTES // sampler.table.nbytes))
        samples = np.zeros((kept, len(sampler.table), sampler.rank), np.float32)
        slots = np.arange(sweeps) * kept // sweeps
        for slot in [None] * burn_in + slots.tolist():
            sampler.sweep()
            self._tick(sampler.losses[-1])
            if slot is not None:
                samples[slot] += sampler.table[:, : sampler.rank]
        samples /= np.bincount(slots)[:, None, None]
        return list(samples)


class Bayes(Corrected):
    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        validation, options, steps = search.validation, search.options, itertools.count()
        rivals = [x.predicted for x in search.candidates.values() if x.stands_in]
        with reporter(search.progress, PROGRESS_STEPS) as report:
            chains = BayesSearch(
                search.data, validation.folds, validation.structure, options,
                lambda loss: report(next(steps), loss, None),
            )  # fmt: skip
            chain = chains.search(
                search.transforms, min(map(validation.loss, rivals), default=np.inf)
            )
            posteriors = chains.fold_posteriors(chain)
        sampler = chain.sampler
        lags = {str(mode): list(lags) for mode, lags in sampler.lags.items()}
        search.choices |= {"rank": sampler.rank, "lags": lags}

        def refit(data: Observations) -> Posterior:
            posterior = chains.final_posterior(chain, data)
            search.history = History(sampler.losses, [], len(sampler.losses) - 1)
            return posterior

        axes = validation.structure.directions if options.corrects else ()
        return cls.tuned(validation, chain.transform, posteriors, refit, axes)

    @staticmethod
    def read_base(state: State, device: Any) -> Posterior:
        return Posterior(tuple(state["rows"]), state["table"])
