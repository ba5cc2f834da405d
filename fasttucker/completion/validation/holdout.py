"""Holding out observed entries in gaps like those that the data has."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fasttucker.completion.analysis.series import Axis, Positions, SeriesIndex
from fasttucker.completion.state import State
from fasttucker.data.groups import flat_keys, gap_groups, partition
from fasttucker.data.observations import Observations

_SHARE, _MAX_ENTRIES = 0.1, 50_000
# Small data is held out several times over, to reach about this many entries and runs.
_WANTED_ENTRIES, _WANTED_RUNS, _MAX_FOLDS = 2000, 300, 5
# Missing cells count as clustered once runs explain this share of them.
_CLUSTERED_SHARE = 0.3
_PATTERN_ENTRIES = 5_000_000


class Fold(NamedTuple):
    known: SeriesIndex
    valid: Observations
    long: np.ndarray  # whether each held-out entry lies in a long gap


@dataclass(frozen=True)
class GapPattern:
    """Missing cells come singly, or in runs of about `length` rows along `mode`.

    A series along `axis` that has no entry at all counts as a long gap too.
    """

    kind: str = "random"
    mode: int = 0
    length: int = 1
    axis: Axis = ()

    def runs(self, data: Observations) -> np.ndarray:
        """Number the run of this length that each entry falls into."""
        return gap_groups(data.indices, data.shape, "blocks", self.mode, self.length)

    def kinds(self, known: SeriesIndex | None, queries: np.ndarray) -> np.ndarray:
        """1 for a query in a long gap, else 0."""
        if known is None:
            return np.zeros(len(queries), np.int8)
        return self.is_long(known, queries).astype(np.int8)

    def state(self) -> State:
        return {"kind": self.kind, "mode": self.mode, "length": self.length, "axis": self.axis}

    @classmethod
    def from_state(cls, state: State) -> "GapPattern":
        return cls(state["kind"], state["mode"], state["length"], tuple(state["axis"]))

    def is_long(self, known: SeriesIndex, queries: np.ndarray) -> np.ndarray:
        """Whether each query lies in a long gap."""
        long = self._in_run(known, queries)
        return long | (known.along(self.axis).find(queries) < 0) if self.axis else long

    def _in_run(self, known: SeriesIndex, queries: np.ndarray) -> np.ndarray:
        if self.kind == "random":
            return np.zeros(len(queries), bool)
        series = known.along((self.mode,))
        if self.kind == "fibres":
            return series.find(queries) < 0
        # A run's edges are as easy to fill as a short gap.
        return series.neighbours(queries).distance > max(1, self.length / 8)


def gap_pattern(data: Observations, choice: str) -> GapPattern:
    """Find the mode along which an observed cell most often has an observed successor."""
    if choice == "random" or not 50 <= len(data) <= _PATTERN_ENTRIES:
        return GapPattern()
    # Rows with no entry at all are no gap in any series.
    rows = [np.unique(column, return_inverse=True) for column in data.indices.T]
    indices, shape = np.column_stack([ranks for _, ranks in rows]), [len(seen) for seen, _ in rows]
    runs = [_missing_runs(indices, shape, mode) for mode in range(data.order)]
    # Two standard errors less, because a short mode offers few pairs.
    densities = [
        (lengths == 0).sum() / pairs - 1 / math.sqrt(pairs) * ((lengths == 0).sum() / pairs) ** 0.5
        if pairs
        else 0
        for lengths, pairs in runs
    ]
    mode = int(np.argmax(densities))
    density, missing = max(densities[mode], 1e-9), math.prod(shape) - len(data)
    scattered = len(data) * (1 / density - 1)
    if choice == "auto" and scattered >= (1 - _CLUSTERED_SHARE) * missing:
        return GapPattern()
    lengths = np.sort(runs[mode][0])
    lengths = lengths[lengths > 5 / density - 4]
    fibres = math.prod(shape) // shape[mode]
    in_empty_fibres = (fibres - len(data) + len(runs[mode][0])) * shape[mode]
    if choice == "fibres" or (choice == "auto" and in_empty_fibres > lengths.sum()):
        return GapPattern("fibres", mode, data.shape[mode])
    cells = np.cumsum(lengths)
    typical = lengths[np.searchsorted(cells, cells[-1] / 2)] if len(lengths) else 0
    # Longer blocks would leave too few of them to validate on.
    return GapPattern("blocks", mode, int(max(2, min(typical, shape[mode] // 2, len(data) // 100))))


def _missing_runs(indices: np.ndarray, shape: list[int], mode: int) -> tuple[np.ndarray, int]:
    """The cells between consecutive entries of a fibre, and how many entries have a next cell."""
    others = [other for other in range(len(shape)) if other != mode]
    keys = np.sort(flat_keys(indices, shape, [*others, mode]))
    lengths = (np.diff(keys) - 1)[np.diff(keys // shape[mode]) == 0]
    return lengths, int((indices[:, mode] < shape[mode] - 1).sum())


def make_folds(
    data: Observations, pattern: GapPattern, positions: Positions, seed: int, repeat: bool
) -> list[Fold]:
    """Hold out single entries and, if the data has them, runs of entries."""
    if len(data) < 5:  # Too few to spare one, so errors are measured on the training entries.
        return [Fold(SeriesIndex(data, positions), data, np.zeros(len(data), bool))]
    share = max(min(_SHARE, _MAX_ENTRIES / len(data)), 1 / len(data))
    wanted = _WANTED_ENTRIES / (share * len(data))
    if pattern.kind != "random":
        wanted = max(wanted, _WANTED_RUNS / (share * (pattern.runs(data).max() + 1)))
    count = min(math.ceil(wanted), _MAX_FOLDS) if repeat else 1

    def deal(part: float, seed: int, *runs: Any) -> list[np.ndarray]:
        fractions = [*[part] * count, max(1 - part * count, 0)]
        return partition(data.indices, data.shape, fractions, seed, *runs)

    if pattern.kind == "random":
        deals = [deal(share, seed)]
    else:
        runs = deal(share, seed + 1, "blocks", pattern.mode, pattern.length)
        deals = [deal(max(share / 2, 1 / len(data)), seed), runs]
    folds = []
    for number in range(count):
        held = np.zeros(len(data), bool)
        for parts in deals:
            held[parts[number]] = True
        known, valid = SeriesIndex(data.take(~held), positions), data.take(held)
        folds.append(Fold(known, valid, pattern.is_long(known, valid.indices)))
    return folds


def all_held_out(folds: list[Fold]) -> Observations:
    """The folds' validation entries in order. One that two folds hold out appears twice."""
    indices = np.concatenate([fold.valid.indices for fold in folds])
    values = np.concatenate([fold.valid.values for fold in folds], dtype=np.float64)
    return Observations(indices, values, folds[0].valid.shape, assume_unique=True)
