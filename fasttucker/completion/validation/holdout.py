"""Holding out observed entries in gaps like those that the data has."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fasttucker.completion.analysis.gaps import ANY_DISTANCE, Gaps
from fasttucker.completion.analysis.periods import find_rhythm
from fasttucker.completion.analysis.runs import Blocks, GapPattern, Runs, find_blocks
from fasttucker.completion.analysis.series import (
    Axis,
    SeriesIndex,
    at_steps,
    other_modes,
    ranges,
    steps_along,
)
from fasttucker.completion.analysis.structure import Structure, survey
from fasttucker.completion.options import Options
from fasttucker.data.groups import gap_groups
from fasttucker.data.observations import Observations

# Kinds of gap that the data lacks are still tried a little, as new data may have them.
_RARE = 0.12
_SINGLE = 0.5
_SAMPLED_GAPS = 20_000
_UNSEEN_SHARE = 0.1


class Cut(NamedTuple):
    """The entries to hide, and a number for each that those of one run share."""

    entries: np.ndarray
    runs: np.ndarray


@dataclass
class Holdouts:
    """Draws gaps for `known`: single entries, copies of its own runs, outages and ends along the
    `axis`, and `blocks` in another direction or else, if it has empty ones, `whole_series`.

    `wanted` are the cells to fill, if not all that are missing."""

    known: SeriesIndex
    axis: Axis
    period: int
    record: GapPattern | None
    blocks: Blocks | None
    whole_series: bool = False
    wanted: np.ndarray | None = None

    @classmethod
    def single_entries(cls, known: SeriesIndex, axis: Axis = ()) -> "Holdouts":
        return cls(known, axis, 1, None, None)

    @classmethod
    def like(
        cls, known: SeriesIndex, structure: Structure, choice: str, wanted: np.ndarray | None = None
    ) -> "Holdouts":
        axis = structure.axis
        data = known.data
        if choice == "random" or len(data) < 50:
            return cls.single_entries(known, axis)
        blocks = find_blocks(data, choice)
        record = GapPattern(known.along(axis)) if axis and choice == "auto" else None
        if record and blocks and blocks.mode in axis:
            blocks = blocks if blocks.whole and axis == (blocks.mode,) else None
        period = data.shape[axis[1]] if len(axis) > 1 else (*structure.periods, 1)[0]
        # In a matrix, an empty series borrows from the others, unless it has neighbours.
        others = other_modes(data.order, axis)
        whole_series = len(others) > 1 or not {*others}.isdisjoint(structure.ordered)
        holdouts = cls(known, axis, period, record, blocks, whole_series, wanted)
        # Empty series that stay empty, as land does in a map of the sea, are no gaps to imitate.
        if (
            blocks
            and axis == (blocks.mode,)
            and record
            and wanted is not None
            and not holdouts.empty_cells
        ):
            holdouts.blocks = None
        return holdouts

    @cached_property
    def real_gaps(self) -> tuple[np.ndarray, float]:
        """A sample of the cells to fill within the record's series, and their number."""
        record = self.record
        shape = self.known.data.shape
        assert record is not None
        if (cells := self.wanted) is None:
            number, steps = record.missing(_SAMPLED_GAPS, np.random.default_rng(0))
            return at_steps(record.series.heads[number], shape, self.axis, steps), float(
                record.all.length.sum()
            )
        sample = np.unique(cells[:: 1 + len(cells) // _SAMPLED_GAPS], axis=0)
        steps = steps_along(sample, shape, self.axis) - record.first
        number = record.series.find(sample)
        inside = (steps >= 0) & (steps < record.span) & (number >= 0) & record.usual[number]
        return sample[inside], len(cells) * float(inside.sum()) / max(len(sample), 1)

    @property
    def empty_cells(self) -> float:
        """The number of cells to fill in series with few or no entries, if folds imitate those."""
        if not self.record or not self.whole_series:
            return 0.0
        if self.wanted is None:  # In a sparse tensor most are combinations that do not exist.
            return min(self.record.empty_cells, len(self.known.data))
        number = self.record.series.find(self.wanted[:: 1 + len(self.wanted) // _SAMPLED_GAPS])
        is_empty = (number < 0) | ~self.record.usual[number]
        return len(self.wanted) * float(is_empty.sum()) / max(len(number), 1)

    def for_unseen_phases(self, structure: Structure) -> Structure:
        """If many gaps lie where their series is never observed, as every night, then no held-out
        entry can show what cycles say of them, and cycles must not be relied on."""
        if (
            not self.record
            or not len(cells := self.real_gaps[0])
            or not (rhythm := find_rhythm(self.known, self.axis))
        ):
            return structure
        series = self.known.along(self.axis)
        phases = self.known.along(self.axis, rhythm)
        unseen = (phases.find(cells) < 0) & (
            series.lengths[series.find(cells)] > 2 * rhythm * self.record.density
        )
        if unseen.mean() < _UNSEEN_SHARE or self.record.density < 0.02 or len(self.axis) > 1:
            return structure
        by_none = ~np.isin(cells[:, self.axis[0]] % rhythm, series.busy[0] % rhythm)
        is_sampled = bool(np.gcd.reduce(np.diff(series.busy[0])) > 1)
        has_unseen_steps = bool(by_none.mean() >= _UNSEEN_SHARE)
        return replace(
            structure, periods=(), has_unseen_steps=has_unseen_steps, is_sampled=is_sampled
        )

    @property
    def has_long_gaps(self) -> bool:
        return bool(self.record or self.blocks)

    def hides_whole(self, mode: int) -> bool:
        """Whether some of the gaps drawn are whole fibres along this mode."""
        if self.blocks:
            return self.blocks.whole and self.blocks.mode == mode
        return "series" in self.shares and mode in self.axis

    @property
    def pattern(self) -> tuple[str, int | None]:
        """The main kind of real gap, as the option `gaps` names it, and its mode."""
        if self.blocks:
            return "fibres" if self.blocks.whole else "blocks", self.blocks.mode
        if self.record and self.record.cells["cells"] < 0.7 * sum(self.record.cells.values()):
            return "blocks", self.axis[-1]
        return "random", None

    @cached_property
    def gaps(self) -> Gaps:
        limits = {self.axis: self.record.usual_distance if self.record else ANY_DISTANCE}
        if blocks := self.blocks:
            # A run's edges are as easy to fill as a short gap.
            limit = ANY_DISTANCE if blocks.whole else max(1, blocks.length / 8)
            limits[blocks.mode,] = min(limit, limits.get((blocks.mode,), limit))
        return Gaps(self.axis, tuple(item for item in limits.items() if item[0]))

    @cached_property
    def shares(self) -> dict[str, float]:
        """The share of the hidden entries that each way of cutting gets. The root of its share of
        the real gaps leaves enough of the rarer ones to learn from."""
        data = self.known.data
        record = self.record
        cells = record.cells if record else {"cells": float(len(data))}
        floors = dict.fromkeys(cells, _RARE) | {"cells": _SINGLE}
        if self.blocks:
            cells = cells | {"blocks": min(self.blocks.cells, len(data))}
            floors["blocks"] = 0.5
        elif self.empty_cells:
            cells = cells | {"series": min(self.empty_cells, len(data))}
            floors["series"] = _RARE
        total = sum(cells.values()) + 1e-9
        shares = {name: max(math.sqrt(cells[name] / total), floors[name]) for name in cells}
        return {name: share / sum(shares.values()) for name, share in shares.items()}

    def cut(self, share: float, seed: int, turn: int = 0, real_only: bool = False) -> Cut:
        """Hide about this share of the entries. Successive turns hide other single entries."""
        count = len(self.known.data)
        rng = np.random.default_rng([seed, turn])
        runs = np.full(count, -1)
        shares = self.shares
        if real_only and self.record and (total := sum(self.record.cells.values())):
            scale = sum(shares[name] for name in self.record.cells) / total
            shares = shares | {name: x * scale for name, x in self.record.cells.items()}
        singles = max(1, int(shares["cells"] * share * count + 1e-6))
        chosen = self._shuffled(seed).take(np.arange(singles) + turn * singles, mode="wrap")
        runs[chosen] = np.arange(singles)
        for name, part in shares.items():
            if name != "cells" and part:
                entries, numbers = self._cut(name, part * share * count, rng)
                # Gaps that recur every cycle would only ever be moved onto each other.
                if (
                    self.period > 1
                    and name in ("runs", "outages")
                    and len(entries) < part * share * count / 8
                ):
                    entries, numbers = replace(self, period=1)._cut(name, part * share * count, rng)
                # Whatever is drawn, most of the data must remain.
                if np.count_nonzero(runs >= 0) + len(entries) < max(0.4, 1.5 * share) * count:
                    runs[entries] = numbers + runs.max() + 1
        entries = np.flatnonzero(runs >= 0)
        return Cut(entries, runs[entries])

    def _shuffled(self, seed: int) -> np.ndarray:
        if seed not in self._orders:
            self._orders[seed] = np.random.default_rng(seed).permutation(len(self.known.data))
        return self._orders[seed]

    @cached_property
    def _orders(self) -> dict[int, np.ndarray]:
        return {}

    @cached_property
    def _groups(self) -> np.ndarray:
        """The block, or else the series, of each entry."""
        data = self.known.data
        if self.blocks:
            return gap_groups(data.indices, data.shape, "blocks", *self.blocks[:2])
        return self.known.along(self.axis).find(data.indices)

    def _cut(self, name: str, quota: float, rng: np.random.Generator) -> Cut:
        if name in ("blocks", "series"):
            order = rng.permutation(self._groups.max() + 1)
            sizes = np.cumsum(np.bincount(self._groups)[order])
            chosen = order[: np.abs(sizes - quota).argmin() + 1]
            entries = np.flatnonzero(np.isin(self._groups, chosen))
            return Cut(entries, self._groups[entries])
        assert self.record is not None
        draw = {"runs": self._runs, "outages": self._outages, "ends": self._ends}[name]
        runs = draw(self.record, quota / self.record.density, rng)
        series = self.record.series
        first, last = (
            np.searchsorted(series.keys, runs.series * series.length + step.clip(0, series.length))
            for step in (runs.start, runs.start + runs.length)
        )
        return Cut(series.order[ranges(first, last - first)], np.repeat(runs.event, last - first))

    def _runs(self, record: GapPattern, cells: float, rng: np.random.Generator) -> Runs:
        """Runs that series share, as the sensors of one station do, move together. Half move to
        other series, so that every series is tried."""
        real = record.runs or record.typical(rng.integers(len(record.series.heads), size=64), rng)
        runs = _drawn(real, cells, rng)
        events = runs.event.max(initial=-1) + 1
        shape = self.known.data.shape
        heads = record.series.heads[runs.series]
        others = set(range(len(shape))) - set(self.axis)
        if others:
            mode = max(others, key=shape.__getitem__)
            turns = rng.integers(shape[mode], size=events) * rng.integers(2, size=events)
            heads[:, mode] = (heads[:, mode] + turns[runs.event]) % shape[mode]
        found = record.series.find(heads)
        runs = runs._replace(series=np.where(found < 0, runs.series, found))
        return self._placed(runs, record, rng)

    def _outages(self, record: GapPattern, cells: float, rng: np.random.Generator) -> Runs:
        count = len(record.series.heads)
        real = record.outages or record.typical(np.zeros(64, int), rng)
        runs = self._placed(_drawn(real, cells / count, rng), record, rng)
        everywhere = Runs(*(np.repeat(column, count) for column in runs))
        return everywhere._replace(series=np.tile(np.arange(count), len(runs.start)))

    def _ends(self, record: GapPattern, cells: float, rng: np.random.Generator) -> Runs:
        series = record.series
        runs = _drawn(record.ends or record.typical(np.zeros(64, int), rng), cells, rng)
        # At most two fifths of the series lose an end, so that the others keep them company.
        chosen = rng.permutation(len(series.heads))[: len(runs.start)][
            : -(-2 * len(series.heads) // 5)
        ]
        first = series.steps[series.starts[chosen]]
        last = series.steps[series.starts[chosen + 1] - 1]
        length = np.minimum(runs.length[: len(chosen)], (last - first) * 0.9).astype(np.int64)
        start = np.where(rng.random(len(chosen)) < 0.5, first, last + 1 - length)
        return Runs(chosen, start, length, np.arange(len(chosen)))

    def _placed(self, runs: Runs, record: GapPattern, rng: np.random.Generator) -> Runs:
        """Moved to random places, at the same point of the cycle."""
        length = np.minimum(runs.length, max(record.span // 4, 1))
        period = self.period
        share = rng.random(runs.event.max(initial=-1) + 1)[runs.event]
        start = record.first + 1 + (share * (record.span - length - 1)).astype(np.int64)
        if 8 * period <= record.span:
            start += (runs.start - start + period // 2) % period - period // 2
        return runs._replace(start=start, length=length)


def _drawn(real: Runs, cells: float, rng: np.random.Generator) -> Runs:
    """Events at random, with replacement, that cover about this many cells."""
    members = np.bincount(real.event)
    wanted = cells * len(members) / real.length.sum()
    count = int(wanted + rng.random()) or int(rng.random() < 4 * wanted)
    # Each is drawn once before any is drawn twice, so that the few longest are not left to luck.
    events = np.resize(rng.permutation(len(members)), count)
    by_event = np.argsort(real.event, kind="stable")
    at = by_event[ranges((np.cumsum(members) - members)[events], members[events])]
    numbers = np.repeat(np.arange(count), members[events])
    return Runs(real.series[at], real.start[at], real.length[at], numbers)


def hide_like_gaps(
    data: Observations, share: float, seed: int, options: Options | None = None
) -> tuple[Observations, Observations]:
    """(kept, hidden), where about `share` of the entries are hidden in gaps like the data's own."""
    structure = survey(data, options or Options())[0]
    holdouts = Holdouts.like(SeriesIndex(data, structure.positions), structure, "auto")
    hidden = np.zeros(len(data), bool)
    hidden[holdouts.cut(share, seed, real_only=True).entries] = True
    return data.take(~hidden), data.take(hidden)
