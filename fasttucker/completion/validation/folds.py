"""The held-out entries on which components are tuned and weighed."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fasttucker.completion.analysis.gaps import DEPTHS, EMPTY, END, KINDS, LONG, Queries
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.structure import Structure
from fasttucker.completion.analysis.transforms import extremes
from fasttucker.completion.options import Options
from fasttucker.completion.validation.holdout import Holdouts
from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.runtime.jobs import map_jobs

_SHARE = 0.1
_LATER_SHARE = 0.14
_MAX_ENTRIES = 100_000
# Small data is held out several times over, to reach about this many entries and long runs.
_FULL_SIZE = 250_000
_WANTED_ENTRIES = 2000
_WANTED_RUNS = 200
_MAX_RELEVANCE = 12.0


class Fold(NamedTuple):
    """`hidden` gives the places of `valid` among all the entries, and `runs` numbers their runs."""

    known: SeriesIndex
    valid: Observations
    queries: Queries
    hidden: np.ndarray
    runs: np.ndarray


@dataclass
class Validation:
    """The arrays here list every fold's held-out entries in order. An entry may appear twice.

    Without `keeps_entries`, nothing asks what surrounds a held-out entry, which saves sorting.
    """

    holdouts: Holdouts
    structure: Structure
    options: Options
    folds: list[Fold]
    keeps_entries: bool = True

    @classmethod
    def of(
        cls,
        holdouts: Holdouts,
        structure: Structure,
        options: Options,
        most_folds: int,
        keeps_entries: bool = True,
    ) -> "Validation":
        first = cls(holdouts, structure, options, [], keeps_entries).with_folds(1)
        return first.with_folds(min(first.folds_wanted, most_folds, first.folds_afforded // 4))

    @property
    def folds_wanted(self) -> int:
        """How many folds would give enough entries, and enough runs of each kind that matters."""
        # A few long runs carry the information of only a few entries.
        independent = len(self.truth) ** 2 / (np.bincount(self.runs, self.relevance) ** 2).sum()
        wanted = max(_WANTED_ENTRIES / len(self.truth), _WANTED_RUNS / independent)
        return math.ceil(wanted * len(self.folds))

    @property
    def folds_afforded(self) -> int:
        """Each fold costs a pass over all the entries, so large data gets fewer."""
        most = self.options.budget.most_folds
        return max(2, most * _FULL_SIZE // len(self.holdouts.known.data))

    def with_folds(self, count: int) -> "Validation":
        more = map_jobs(self._fold, range(len(self.folds), count))
        wider = replace(self, folds=self.folds + more)
        wider._real = self._real
        return wider

    def with_values(self, values: np.ndarray) -> "Validation":
        """The same folds of other values, one for each of all the entries."""
        folds = []
        for fold in self.folds:
            kept = values if len(fold.known.data) == len(values) else np.delete(values, fold.hidden)
            known = fold.known.with_values(kept)
            valid = fold.valid.with_values(values[fold.hidden])
            queries = replace(fold.queries, known=fold.queries.known and known)
            folds.append(Fold(known, valid, queries, fold.hidden, fold.runs))
        holdouts = replace(self.holdouts, known=self.holdouts.known.with_values(values))
        return replace(self, holdouts=holdouts, folds=folds)

    @cached_property
    def truth(self) -> Observations:
        indices = np.concatenate([fold.valid.indices for fold in self.folds])
        values = np.concatenate([fold.valid.values for fold in self.folds], dtype=np.float64)
        return Observations(indices, values, self.folds[0].valid.shape, assume_unique=True)

    @cached_property
    def kinds(self) -> np.ndarray:
        return np.concatenate([fold.queries.kinds for fold in self.folds]).astype(np.intp)

    @cached_property
    def long(self) -> np.ndarray:
        return self.kinds & LONG

    @cached_property
    def runs(self) -> np.ndarray:
        """Numbers, from 0, that entries share if they were hidden together."""
        keys = [fold.runs * len(self.folds) + turn for turn, fold in enumerate(self.folds)]
        runs = np.concatenate(keys)
        axis = self.holdouts.axis
        truth = self.truth
        if len(at := np.flatnonzero((self.kinds >= END) & (self.long > 0))):
            # The end of a series is one event, however many folds hide it.
            is_late = 2 * truth.indices[at, axis[0]] >= truth.shape[axis[0]]
            series = self.holdouts.known.along(axis).find(truth.indices[at])
            runs[at] = -1 - 2 * series - (is_late & (self.kinds[at] < EMPTY))
        return np.unique(runs, return_inverse=True)[1]

    @cached_property
    def relevance(self) -> np.ndarray:
        """Weights of mean 1, under which the held-out entries resemble the real gaps in kind and
        in depth."""
        if self._real is None:
            return np.ones(len(self.truth))
        real = self._real[0].reshape(KINDS, DEPTHS)
        strata = self._strata
        held = np.bincount(strata, minlength=real.size).reshape(real.shape) / len(strata)
        ratios = np.minimum(real / (held + 1e-12), _MAX_RELEVANCE) + 1e-12
        ratios *= np.clip(real.sum(1) / ((ratios * held).sum(1) + 1e-12), 1e-2, 3)[:, None]
        return ratios.ravel()[strata] / (ratios * held).sum()

    @cached_property
    def importance(self) -> np.ndarray:
        """The weights for choices, which give the other kinds of gap some say too."""
        return 0.85 * self.relevance + 0.15

    def scales(self, errors: np.ndarray) -> np.ndarray:
        """Factors on errors like these, for least squares. Each variable counts alike, and a kind
        of gap that the data lacks keeps its small say however large its errors are."""
        variables = self.structure.variables
        indices = self.truth.indices
        sizes = np.abs(errors)
        real, shares = (variables.means(indices, self.relevance * x) for x in (sizes, 1))
        typical = variables.spread(np.where(real > 1e-140, real / (shares + 1e-300), 1), indices)
        worse = np.bincount(self._strata, sizes / typical) / np.bincount(self._strata).clip(1)
        return np.sqrt(0.85 * self.relevance + 0.15 / worse.clip(1)[self._strata] ** 2) / typical

    @cached_property
    def _strata(self) -> np.ndarray:
        return np.concatenate([_strata(fold.queries) for fold in self.folds])

    @property
    def gaps_by_variable(self) -> np.ndarray | None:
        """Each variable's share of the real gaps."""
        return None if self._real is None else self._real[1]

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Each fold's part of an array."""
        return np.split(values, np.cumsum([len(fold.valid) for fold in self.folds])[:-1])

    def loss(self, predicted: np.ndarray) -> float:
        """The mean log of each variable's RMSE × MAE, or MAE², in short and in long gaps, over as
        many entries as are predicted.

        No change of units reorders it, and the MAE steadies it against a few large errors.
        """
        part = slice(len(predicted))
        variables = self.structure.variables
        groups = 2 * variables.of(self.truth.indices[part]).astype(np.intp) + self.long[part]
        # The entries of one run tell less than as many single ones.
        weights = self.importance[part] / np.bincount(self.runs)[self.runs[part]] ** 0.25
        counts = np.bincount(groups, weights)
        errors = np.abs(predicted - self.truth.values[part])
        absolute, squared = (
            np.bincount(groups, weights * errors**x) / (counts + 1e-300) for x in (1, 2)
        )
        second = absolute if self.options.metric == "mae" else np.sqrt(squared)
        # Errors say nothing of a model in a variable whose held-out values are all the same.
        varies = np.less(*extremes(self.folds[0].valid, variables)).repeat(2)[: len(counts)]
        return float(
            np.average(np.log(absolute * second + 1e-300), weights=counts * (varies + 1e-9))
        )

    @cached_property
    def _real(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The real gaps' shares by stratum and by variable, or None if they are not known."""
        record = self.holdouts.record
        known = self.holdouts.known
        variables = self.structure.variables
        if record is None:
            return None
        cells, total = self.holdouts.real_gaps
        queries = Queries(cells, known, self.holdouts.gaps)
        each = total / max(len(cells), 1)
        strata = each * np.bincount(_strata(queries), minlength=KINDS * DEPTHS)
        strata[(EMPTY + LONG + 1) * DEPTHS - 1] += self.holdouts.empty_cells
        if not strata.any():
            strata[0] = 1
        by_variable = variables.counts(cells) + (self.holdouts.empty_cells > total or not total)
        return strata / strata.sum(), by_variable / by_variable.sum()

    def _fold(self, turn: int) -> Fold:
        data = self.holdouts.known.data
        if len(data) < 5:  # Too few to spare one, so errors are measured on the training entries.
            known = self.holdouts.known
            hidden = np.arange(len(data))
            runs = hidden
        else:
            share = min(_SHARE if turn == 0 else _LATER_SHARE, _MAX_ENTRIES / len(data))
            hidden, runs = self.holdouts.cut(share, self.options.seed, turn)
            known = self.holdouts.known.without(hidden)
        valid = data.take(hidden)
        return Fold(
            known,
            valid,
            Queries(valid.indices, known if self.keeps_entries else None, self.holdouts.gaps),
            hidden,
            runs,
        )


def _strata(queries: Queries) -> np.ndarray:
    return queries.kinds.astype(np.intp) * DEPTHS + queries.depth
