"""The gaps that the data has: runs, shared outages and ends along time, and blocks elsewhere."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fasttucker.completion.analysis.series import Series, other_modes
from fasttucker.data.groups import flat_keys
from fasttucker.data.observations import Observations

# Missing cells count as clustered once runs explain this share of them.
_CLUSTERED_SHARE = 0.3
_PATTERN_ENTRIES = 5_000_000
# A series with this many times fewer entries than the usual one says nothing about its gaps.
SPARSE_RATIO = 12


class Runs(NamedTuple):
    """Stretches of series. Those with the same `event`, numbered from 0, went missing together."""

    series: np.ndarray
    start: np.ndarray
    length: np.ndarray
    event: np.ndarray


class Blocks(NamedTuple):
    """Runs of `length` rows along a mode, or `whole` fibres, and about how many cells they hold."""

    mode: int
    length: int
    whole: bool
    cells: float


class GapPattern:
    """The gaps of some series between the first step at which any has an entry and the last.

    `runs`, `outages` and `ends` hold those that are too long or too many for chance, or are None.
    """

    def __init__(self, series: Series) -> None:
        self.series = series
        busy = series.busy[0]
        self.first = int(busy[0])
        self.span = int(busy[-1] - busy[0] + 1)
        count = len(series.heads)
        lengths = series.lengths
        steps = series.steps
        self.density = len(steps) / (count * self.span)
        self.empty_cells = float(series.possible - count) * self.span
        # One gap before each entry and one after each series' last, in steps and in busy steps.
        number = np.append(series.numbers, np.arange(count))
        previous = np.append(np.roll(steps, 1), steps[series.starts[1:] - 1])
        previous[series.starts[:-1]] = self.first - 1
        following = np.append(steps, np.full(count, busy[-1] + 1))
        self.usual = usual = lengths > min(np.median(lengths), 255) / SPARSE_RATIO
        at = np.flatnonzero((following - previous > 1) & usual[number])
        number = number[at]
        start = previous[at] + 1
        stop = following[at]
        self.all = Runs(number, start, stop - start, at)
        own = np.searchsorted(busy, stop) - np.searchsorted(busy, start)
        is_end = (start == self.first) | (stop > busy[-1])
        entries = int(lengths[usual].sum())
        # How often a gap follows an entry, which is how often a cell is missing if cells go singly.
        self._rate = (np.count_nonzero(~is_end) + 1) / (entries - usual.sum() + 2)
        apart = np.diff(busy) - 1
        shared = _beyond_chance(apart, len(busy), self._rate ** usual.sum())
        if shared.any():
            self._rate = (np.count_nonzero(own[~is_end]) + 1) / (entries - usual.sum() + 2)
        length = own if shared.any() else stop - start
        runs = _beyond_chance(length * ~is_end, entries, self._rate)
        ends = _beyond_chance(length * is_end, 2 * count, self._rate)
        self.outages = _separate(0 * busy[1:][shared], busy[:-1][shared] + 1, apart[shared])
        self.ends = _separate(number[ends], start[ends], length[ends])
        self.runs = self._together(number[runs], start[runs], length[runs])
        self.cells = {
            "cells": float(length[~runs & ~ends].sum()),
            "runs": float(length[runs].sum()),
            "outages": float(apart[shared].sum() * usual.sum()),
            "ends": float(length[ends].sum()),
        }

    @cached_property
    def usual_distance(self) -> float:
        """The distance to an entry that cells which go missing singly seldom exceed."""
        return 1.2 / (1 - self._rate) if self._rate < 0.5 else 1.6 / (1 - self._rate)

    def typical(self, series: np.ndarray, rng: np.random.Generator) -> Runs:
        """Made-up runs, for a kind of gap that the data does not have."""
        longest = max(2, min(self.span / 20, 24 * self.usual_distance))
        lengths = np.rint(longest ** rng.random(len(series))).astype(np.int64)
        return Runs(
            series, rng.integers(self.span, size=len(series)), lengths, np.arange(len(series))
        )

    def missing(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The series and steps of `count` missing cells, evenly spread, or of all if fewer."""
        ends = np.cumsum(self.all.length)
        total = int(ends[-1]) if len(ends) else 0
        picks = np.arange(total) if total <= count else np.sort(rng.integers(total, size=count))
        gap = np.searchsorted(ends, picks, side="right")
        return self.all.series[gap], (self.all.start + self.all.length - ends)[gap] + picks

    def _together(self, series: np.ndarray, start: np.ndarray, length: np.ndarray) -> Runs | None:
        """Equal runs are one event, unless runs are so common that they coincide by chance."""
        if not len(series):
            return None
        teams = math.ceil(10 * length.sum() / (len(self.series.heads) * self.span))
        team = np.random.default_rng(0).integers(teams, size=len(series))
        columns = np.column_stack([start, length, team])
        keys = flat_keys(columns, columns.max(axis=0).astype(object) + 1)
        return Runs(series, start, length, np.unique(keys, return_inverse=True)[1])


def _separate(series: np.ndarray, start: np.ndarray, length: np.ndarray) -> Runs | None:
    return Runs(series, start, length, np.arange(len(series))) if len(series) else None


def _beyond_chance(lengths: np.ndarray, places: float, rate: float) -> np.ndarray:
    """The gaps from that length on at which there are clearly more than cells that each go
    missing at this rate would leave in so many places."""
    sizes, counts = np.unique(lengths[lengths > 0], return_counts=True)
    expected = places * rate ** sizes.astype(float)
    found = np.cumsum(counts[::-1])[::-1]
    clear = found > 2 * expected + 3 * np.sqrt(expected)
    return lengths >= sizes[clear.argmax()] if clear.any() else np.zeros(len(lengths), bool)


def find_blocks(data: Observations, choice: str) -> Blocks | None:
    """Find the mode along which an observed cell most often has an observed successor."""
    if len(data) > _PATTERN_ENTRIES:
        return None
    # Rows with no entry at all are no gap in any fibre.
    rows = [np.unique(column, return_inverse=True) for column in data.indices.T]
    indices = np.column_stack([ranks for _, ranks in rows])
    shape = [len(seen) for seen, _ in rows]
    runs = [_missing_runs(indices, shape, mode) for mode in range(data.order)]
    shares = [((lengths == 0).sum() / max(pairs, 1), max(pairs, 1)) for lengths, pairs in runs]
    # Two standard errors less, because a short mode offers few pairs.
    densities = [share - math.sqrt(share / pairs) for share, pairs in shares]
    mode = int(np.argmax(densities))
    density = max(densities[mode], 1e-9)
    missing = math.prod(shape) - len(data)
    scattered = len(data) * (1 / density - 1)
    if choice == "auto" and scattered >= (1 - _CLUSTERED_SHARE) * missing:
        return None
    lengths = np.sort(runs[mode][0])
    lengths = lengths[lengths > 5 / density - 4]
    fibres = math.prod(shape) // shape[mode]
    in_empty_fibres = (fibres - len(data) + len(runs[mode][0])) * shape[mode]
    if choice == "fibres" or (choice == "auto" and in_empty_fibres > lengths.sum()):
        return Blocks(mode, data.shape[mode], True, float(in_empty_fibres))
    cells = np.cumsum(lengths)
    typical = lengths[np.searchsorted(cells, cells[-1] / 2)] if len(lengths) else 0
    # Longer blocks would leave too few of them to validate on.
    length = int(max(2, min(typical, shape[mode] // 2, len(data) // 100)))
    return Blocks(mode, length, False, float(lengths.sum()))


def _missing_runs(indices: np.ndarray, shape: list[int], mode: int) -> tuple[np.ndarray, int]:
    """The cells between consecutive entries of a fibre, and how many entries have a next cell."""
    keys = np.sort(flat_keys(indices, shape, [*other_modes(len(shape), (mode,)), mode]))
    lengths = (np.diff(keys) - 1)[np.diff(keys // shape[mode]) == 0]
    return lengths, int((indices[:, mode] < shape[mode] - 1).sum())
