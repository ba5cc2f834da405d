"""Holding out observed entries in gaps like those that the data has."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fasttucker.completion.series import Known, Positions
from fasttucker.data.groups import flat_keys, partition
from fasttucker.data.observations import Observations

_SHARE, _MAX_ENTRIES = 0.1, 50_000
# Small data is held out several times over, to reach about this many validation entries.
_WANTED_ENTRIES, _MAX_FOLDS = 2000, 5
# Missing cells count as clustered once runs explain this share of them.
_CLUSTERED_SHARE = 0.3
_PATTERN_ENTRIES = 5_000_000


class Fold(NamedTuple):
    known: Known
    valid: Observations


@dataclass(frozen=True)
class GapPattern:
    """Missing cells come singly, or in runs of about `length` rows along `mode`."""

    kind: str = "random"
    mode: int = 0
    length: int = 1

    def is_long(self, known: Known, queries: np.ndarray) -> np.ndarray:
        """Whether each query lies inside such a run."""
        if self.kind == "random":
            return np.zeros(len(queries), bool)
        series = known.along((self.mode,))
        if self.kind == "fibres":
            return series.find(queries) < 0
        around = series.neighbours(queries)
        # At the end of a series the run's other edge is unknown.
        width = around.since + around.until
        return np.where(np.isinf(width), 2 * around.distance, width) > self.length / 2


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
    """Hold out single entries and, if the data has them, as many again in runs."""
    if len(data) < 5:  # Too few to spare one, so errors are measured on the training entries.
        return [Fold(Known(data, positions), data)]
    share = max(min(_SHARE, _MAX_ENTRIES / len(data)), 1 / len(data))
    count = min(math.ceil(_WANTED_ENTRIES / (share * len(data))), _MAX_FOLDS) if repeat else 1
    if pattern.kind != "random":
        share *= 0.7
    fractions = [*[share] * count, max(1 - share * count, 0)]
    parts = [partition(data.indices, data.shape, fractions, seed)]
    if pattern.kind != "random":
        run = "blocks", pattern.mode, pattern.length
        parts.append(partition(data.indices, data.shape, fractions, seed + 1, *run))  # type: ignore[arg-type]
    folds = []
    for number in range(count):
        held = np.zeros(len(data), bool)
        for part in parts:
            held[part[number]] = True
        folds.append(Fold(Known(data.take(~held), positions), data.take(held)))
    return folds


def all_held_out(folds: list[Fold]) -> Observations:
    """The folds' validation entries in order. One that two folds hold out appears twice."""
    indices = np.concatenate([fold.valid.indices for fold in folds])
    values = np.concatenate([fold.valid.values for fold in folds], dtype=np.float64)
    return Observations(indices, values, folds[0].valid.shape, assume_unique=True)
