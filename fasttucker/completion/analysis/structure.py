"""What the entries say about their modes: which are ordered, and which holds the variables."""

from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.effects import fit_row_effects
from fasttucker.completion.analysis.periods import find_periods
from fasttucker.completion.analysis.runs import find_blocks
from fasttucker.completion.analysis.series import (
    Axis,
    Positions,
    Series,
    SeriesIndex,
    axis_length,
    other_modes,
)
from fasttucker.completion.analysis.transforms import fit_transform
from fasttucker.completion.analysis.variables import Variables, mixed_unit_modes, ranks_of
from fasttucker.completion.options import NETWORKS, Options
from fasttucker.data.observations import Observations

_SURVEY_ENTRIES = 150_000
# Standard errors by which neighbouring rows must be more alike than others.
_SIGNIFICANCE = 3.0
_TABLE_COLUMNS = 32


@dataclass(frozen=True)
class Structure:
    """`axes` lists the ordered directions, the smoothest first, and `axis` is the one that is time,
    or () if nothing is ordered. `periods` are its cycles.

    Errors are judged by `variables`, and values are scaled by `units`. Rows of a mode in `alike`
    are in one unit. With `has_unseen_steps`, many gaps recur at steps that no series ever has,
    and if the data `is_sampled`, at all but every so many steps.
    """

    shape: tuple[int, ...]
    variables: Variables
    units: Variables
    alike: tuple[int, ...]
    ordered: tuple[int, ...]
    axes: tuple[Axis, ...]
    axis: Axis
    periods: tuple[int, ...]
    positions: Positions
    has_unseen_steps: bool = False
    is_sampled: bool = False

    @property
    def records(self) -> int:
        """The mode in which new data brings new rows: time, or else the longest."""
        modes = [mode for mode in range(len(self.shape)) if mode != self.variables.mode]
        return self.axis[0] if self.axis else max(modes, key=self.shape.__getitem__)


def thinned(data: Observations, size: int, seed: int) -> Observations:
    """At most `size` random entries."""
    if len(data) <= size:
        return data
    return data.take(np.sort(np.random.default_rng(seed).choice(len(data), size, replace=False)))


def survey(data: Observations, options: Options) -> list[Structure]:
    """The structure that the entries suggest, or two if the rules disagree about a mode.

    A sudden change of level looks like a change of units, but also happens over time.
    """
    sample = thinned(data, _SURVEY_ENTRIES, options.seed)
    mixed = mixed_unit_modes(sample, sorted({*range(data.order)} - options.known_ordered))
    if options.variable_mode is not None or not mixed:
        return [_structure(data, sample, options, options.variable_mode, mixed)]
    first, second = (_structure(data, sample, options, x, mixed) for x in (*mixed, None)[:2])
    return [second, first] if mixed[0] in second.ordered else [first]


def _structure(
    data: Observations, sample: Observations, options: Options, mode: int | None, mixed: list[int]
) -> Structure:
    rng = np.random.default_rng(options.seed)
    positions = {int(mode): in_steps(given) for mode, given in options.positions.items()}
    variables = Variables() if mode is None else Variables(int(mode), data.shape[mode])
    # Ranks within each variable, so that neither skew nor wild readings sway the tests.
    ranks = ranks_of(fit_transform("none", sample, variables).forward(sample).values)
    known = SeriesIndex(sample.with_values(ranks / len(sample)), positions)
    effects = fit_row_effects(known.data).effects
    slow_modes = set(range(data.order)) - {*options.unordered, variables.mode}
    ordered = [
        mode
        for mode in range(data.order)
        if mode in options.known_ordered
        or (
            mode in slow_modes
            and (_has_smooth_effects(effects[mode]) or _has_smooth_series(known, mode, rng))
        )
    ]
    # Series that are sorted by size also seem to run on, so a named time only joins another.
    joinable = [{*options.time} if mode in options.time else slow_modes for mode in ordered]
    axes = [_longest_axis(known.data, m, x - {m}) for m, x in zip(ordered, joinable, strict=True)]
    if (
        len(named := tuple(options.time[-2:])) == 2
        and not {named, named[::-1]} & {*axes}
        and not positions.keys() & {*named}
    ):
        axes = [named if axis == named[1:] else axis for axis in axes]
    axes.sort(key=lambda axis: _roughness(known.along(axis), known.data.values))
    if days := _repeated_profile(data, known, axes, slow_modes - {*positions}, options):
        axes = [days, *(axis for axis in axes if days[1] not in axis)]
    ordered = sorted({mode for axis in axes for mode in axis})
    # Time is what the labels say, or else the longest axis.
    axis = max(
        axes, key=lambda x: (len({*x} & {*options.time}), axis_length(data.shape, x)), default=()
    )
    across = other_modes(data.order, axis)
    is_table = data.order == 2 and len(across) == 1 and 1 < data.shape[across[0]] <= _TABLE_COLUMNS
    if (
        variables.mode is None
        and is_table
        and (across[0] not in ordered or data.shape[across[0]] <= 12)
    ):
        variables = Variables(across[0], data.shape[across[0]])  # As a table's columns would be.
    units = Variables() if options.scale_slices is False else variables
    if options.scale_slices and variables.mode is None:
        raise ValueError("scale_slices needs variable_mode, because no mode stands out")
    periods: tuple[int, ...] = ()
    if axis and axis[-1] not in positions and options.model not in NETWORKS:
        periods = find_periods(SeriesIndex(thinned(data, 10 * _SURVEY_ENTRIES, 0), {}), axis)
    alike = tuple(mode for mode in range(data.order) if mode not in mixed)
    return Structure(
        data.shape, variables, units, alike, tuple(ordered), tuple(axes), axis, periods, positions
    )


def in_steps(given: object) -> np.ndarray:
    places = np.asarray(given, np.float64)
    return (places - places[0]) / (np.median(np.diff(places)) if len(places) > 1 else 1)


def _consecutive(series: Series) -> np.ndarray:
    """The sorted entries that have a successor in their series."""
    return np.delete(np.arange(len(series.order)), series.starts[1:] - 1)


def _is_positive(samples: np.ndarray, rows: np.ndarray) -> bool:
    """Samples that share a row are not independent, so rows are the units of the test."""
    rows = np.unique(rows, return_inverse=True)[1]
    sums = np.bincount(rows, samples) / np.sqrt(np.bincount(rows))
    return len(sums) > 2 and bool(
        sums.mean() * np.sqrt(len(sums)) > _SIGNIFICANCE * sums.std(ddof=1)
    )


def _has_smooth_effects(effects: np.ndarray) -> bool:
    seen = effects[effects != 0]
    if len(seen) < 12 or not np.ptp(seen):
        return False
    ranks = ranks_of(seen) - (len(seen) + 1) / 2
    correlation = (ranks[1:] * ranks[:-1]).sum() / (ranks**2).sum()
    return bool(correlation > max(0.3, _SIGNIFICANCE / np.sqrt(len(seen))))


def _has_smooth_series(known: SeriesIndex, mode: int, rng: np.random.Generator) -> bool:
    """Whether an entry is nearer in value to its close successor than to others of its series."""
    series = known.along((mode,))
    values = known.data.values[series.order]
    first = _consecutive(series)
    if not len(first):
        return False
    steps = series.times[first + 1] - series.times[first]
    first = first[steps <= np.quantile(steps, 0.3)]
    number = series.numbers[first]
    other = series.starts[number] + rng.integers(series.lengths[number] - 1)
    other += other >= first
    near = np.abs(values[first] - values[first + 1])
    far = np.abs(values[first] - values[other])
    return bool(near.mean() < 0.93 * far.mean()) and _is_positive(far - near, series.times[first])


def _longest_axis(data: Observations, fast: int, slow_modes: set[int]) -> Axis:
    """(slow, fast) if the fast mode's end runs on into its start in the slow mode's next row."""
    best: Axis = (fast,)
    best_ratio = 0.9
    for slow in sorted(slow_modes):
        if data.shape[slow] * data.shape[fast] * len(data) >= 2**63:
            continue
        series = Series(data, (slow, fast), {})
        values = data.values[series.order]
        rows = data.indices[series.order, slow]
        number = series.numbers
        heads = np.flatnonzero(
            (np.diff(rows, prepend=-1) != 0) | (np.diff(number, prepend=-1) != 0)
        )
        tails = np.append(heads[1:], len(rows)) - 1
        joins = np.flatnonzero((np.diff(number[heads]) == 0) & (np.diff(rows[heads]) == 1))
        onward = np.abs(values[tails[joins]] - values[heads[joins + 1]])
        backward = np.abs(values[heads[joins]] - values[tails[joins + 1]])
        if (
            _is_positive(backward - onward, rows[heads[joins]])
            and onward.mean() < best_ratio * backward.mean()
        ):
            best = slow, fast
            best_ratio = onward.mean() / backward.mean()
    return best


def _repeated_profile(
    data: Observations, known: SeriesIndex, axes: list[Axis], slow_modes: set[int], options: Options
) -> Axis:
    """(slow, fast) if whole fibres are missing that repeat one profile, as days of opening hours
    do. They need not run on into each other for the days around to tell the most about them."""
    blocks = find_blocks(data, "auto") if data.order > 2 else None
    if not (blocks and blocks.whole and (fast := (blocks.mode,)) in axes):
        return ()
    modes = (slow_modes & {*options.time} or slow_modes) - {blocks.mode}
    if blocks.mode not in slow_modes - {*options.time} or not modes:
        return ()
    # Many weeks or years make it a calendar of its own. Two rush hours or a timetable do not.
    if any(7 <= x <= blocks.length / 6 for x in find_periods(known, fast)):
        return ()
    if len(data) < len(Series(data, fast, {}).heads) * blocks.length / 4:
        return ()  # A user's few ratings are no profile.
    values = known.data.values
    step, slow = min((_roughness(known.along((mode,)), values), mode) for mode in modes)
    # Products differ from each other by far more than each one's sales vary, unlike days.
    fibres = known.along(fast).find(known.data.indices)
    swings = values - (np.bincount(fibres, values) / np.bincount(fibres))[fibres]
    return (slow, blocks.mode) if step < 1.5 * np.abs(swings).mean() else ()


def _roughness(series: Series, values: np.ndarray) -> float:
    """The mean step between consecutive entries; one with no successor steps to a random entry."""
    first = _consecutive(series)
    ranked = values[series.order]
    alone = (len(values) - len(first)) * np.abs(values - values.mean()).mean()
    return float((np.abs(ranked[first + 1] - ranked[first]).sum() + alone) / len(values))
