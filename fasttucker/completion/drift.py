"""Following a series whose level has jumped, as when a sensor is replaced or a meter reset.

The jump is taken out of the entries that the model sees, and put back into its predictions.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fasttucker.completion.analysis.gaps import ALONE, Queries
from fasttucker.completion.analysis.series import Series, axis_length, steps_along
from fasttucker.completion.analysis.shifts import Shifts
from fasttucker.completion.folding import with_values, without_entries
from fasttucker.completion.predictor import Predictor

# A jump is judged by so many entries after it, at least and at most.
MIN_AFTER, _MOST_AFTER = 4, 24
# A move is looked into if it is this many times the root mean square of its series' others.
_SUDDEN = 6
# If a greater share of the series move with it, it is an event that they all tell of.
_MOST_COMPANY = 0.2
_LEVEL, _FAR = 0.99, 2.5
_MOST_SUSPECTS, _MOST_ROUNDS = 8, 3
# For so many steps, a shift is checked against every so many new entries.
_ON_PROBATION, _LATEST = 180, 6


class _Jump(NamedTuple):
    """The first entries after a sudden move."""

    entries: np.ndarray
    size: float
    is_reset: bool


def followed(predictor: Predictor, later: range) -> Predictor:
    """The predictor, with any jumps in these new records, or just before, taken into account."""
    if not (later and predictor.follows_series):
        return predictor
    for _ in range(_MOST_ROUNDS):
        if not (jumps := _confirmed(predictor, _sudden_moves(predictor, later))):
            break
        assert predictor.known is not None
        cells = predictor.known.data.indices[[jump.entries[0] for jump in jumps]]
        found = Shifts(cells, np.array([jump.size for jump in jumps]))
        predictor = replace(_lowered(predictor, found), shifts=predictor.shifts.and_also(found))
    if (number := _ebbed(predictor, later)) is None:
        return predictor
    cells, sizes = predictor.shifts.cells, predictor.shifts.sizes
    restored = _lowered(predictor, Shifts(cells[[number]], -sizes[[number]]))
    return replace(restored, shifts=Shifts(np.delete(cells, number, 0), np.delete(sizes, number)))


def _shifted_entries(predictor: Predictor, shifts: Shifts) -> tuple[np.ndarray, np.ndarray]:
    """The entries that the shifts move, and by how much."""
    known, axis = predictor.known, predictor.gaps.axis
    assert known is not None
    at = known.in_rows(axis[0], shifts.cells[:, axis[0]].min(), predictor.shape[axis[0]])
    sizes = shifts.at(known.data.indices[at], predictor.shape, axis)
    return at[sizes != 0], sizes[sizes != 0]


def _lowered(predictor: Predictor, shifts: Shifts) -> Predictor:
    assert predictor.known is not None
    at, sizes = _shifted_entries(predictor, shifts)
    return with_values(predictor, at, predictor.known.data.values[at] - sizes)


def _ebbed(predictor: Predictor, later: range) -> int | None:
    """The number of a recent shift whose series has crept back, as after a long traffic jam."""
    shifts, axis, known = predictor.shifts, predictor.gaps.axis, predictor.known
    start, stop = (x * axis_length(predictor.shape, axis[1:]) for x in (later.start, later.stop))
    steps = steps_along(shifts.cells, predictor.shape, axis)
    is_open = (steps > max(start - _ON_PROBATION, 0)) & (start // _LATEST < stop // _LATEST)
    is_open[predictor.meanings.of_kind(shifts.cells, "cumulative")] = False
    for number in np.flatnonzero(is_open)[-_MOST_SUSPECTS:].tolist():
        assert known is not None
        own = Shifts(shifts.cells[number : number + 1], shifts.sizes[number : number + 1])
        at = _shifted_entries(predictor, own)[0]
        at = at[np.argsort(steps_along(known.data.indices[at], predictor.shape, axis))]
        if len(at) > _LATEST:
            trial, cells = without_entries(predictor, at)
            errors = known.data.values[at[-_LATEST:]] - trial.predict(cells[-_LATEST:])
            if np.median(errors / own.sizes) < -0.5:
                return int(number)
    return None


def _sudden_moves(predictor: Predictor, later: range) -> list[_Jump]:
    """In the series that moved most suddenly, the first move that is near the largest."""
    known, axis = predictor.known, predictor.gaps.axis
    assert known is not None
    each = axis_length(predictor.shape, axis[1:])
    first = later.start * each - _MOST_AFTER
    at = known.in_rows(axis[0], (first - 2 * _MOST_AFTER) // each, later.stop)
    if not len(at):
        return []
    series = Series(known.data.take(at), axis, {})
    at, starts, numbers = at[series.order], series.starts[:-1], series.numbers
    values = known.data.values[at].astype(np.float64)
    moves, gaps = np.diff(values, prepend=0), np.diff(series.steps, prepend=0).clip(1)
    moves[starts] = 0
    scores = _suddenness(series, values, moves, gaps)
    is_meter = np.zeros(len(starts), bool)
    is_meter[predictor.meanings.of_kind(series.heads, "cumulative")] = True
    is_reset = (is_meter & (np.add.reduceat(moves < 0, starts) == 1))[numbers] & (moves < 0)
    # A trial is slow, and no interval would leave a small move far outside.
    errors = predictor.calibration.variables.spread(predictor.calibration.unit, series.heads)
    is_open = np.abs(moves) > np.where(is_meter, np.inf, 4 * _FAR * errors)[numbers]
    is_open &= series.starts[numbers + 1] - np.arange(len(at)) >= MIN_AFTER
    is_open = (is_open | is_reset) & (scores > _SUDDEN) & (series.steps >= first)
    largest = np.maximum.reduceat(scores * is_open, starts)
    largest[predictor.meanings.of_kind(series.heads, "angle", "category")] = 0
    # Most series must stay in sight, to show whether all have moved.
    suspects, jumps = np.argsort(-largest)[: np.clip(len(starts) // 3, 1, _MOST_SUSPECTS)], []
    for number in suspects[largest[suspects] > 0].tolist():
        own = slice(*series.starts[number : number + 2])
        cut = own.start + int(np.argmax(is_open[own] & (scores[own] > largest[number] / 2)))
        before, step = series.steps[cut - 1 : cut + 1].tolist()
        meanwhile = (series.steps > before) & (series.steps - gaps < step)
        company = len(np.unique(numbers[meanwhile & (scores > _SUDDEN)])) - 1
        # Across a gap, the others may have made the same move step by step.
        nets = np.abs(np.bincount(numbers, moves * meanwhile))
        nets /= np.bincount(numbers, np.abs(moves) * ~meanwhile) + 1e-6 * nets + 1e-300
        company = max(company, int(np.count_nonzero(nets > nets[number] / 3)) - 1)
        if is_reset[cut] or company <= _MOST_COMPANY * len(starts):
            size, entries = moves[cut] - np.median(moves[own]), at[cut : own.stop][:_MOST_AFTER]
            jumps.append(_Jump(entries, float(size), bool(is_reset[cut])))
    return jumps


def _suddenness(
    series: Series, values: np.ndarray, moves: np.ndarray, gaps: np.ndarray
) -> np.ndarray:
    """Each move over the root mean square of its series' others. Across a gap a series wanders
    further, but seldom by more than a third of its range so far."""
    starts, numbers = series.starts[:-1], series.numbers
    units = np.maximum.reduceat(np.abs(moves), starts)[numbers] + 1e-300
    squares, earlier = (moves / units) ** 2 / gaps, pd.Series(values / units).groupby(numbers)
    usual = (np.add.reduceat(squares, starts)[numbers] - squares) / (series.lengths - 1).clip(1)[
        numbers
    ]
    ranged = np.roll((earlier.cummax() - earlier.cummin()).to_numpy(), 1)
    reach = np.clip(ranged / 3, np.sqrt(usual), np.sqrt(usual * gaps))
    return np.abs(moves) / units / (reach + 1e-6) * (series.lengths > 2 * MIN_AFTER)[numbers]


def _confirmed(predictor: Predictor, jumps: list[_Jump]) -> list[_Jump]:
    """Those whose entries, when hidden, lie steadily and far outside their intervals, by about as
    much as the series moved, while other series show what it should have done."""
    found, open_ = ([x for x in jumps if x.is_reset == y] for y in (True, False))
    if not open_ or predictor.known is None:
        return found
    at = np.concatenate([jump.entries for jump in open_])
    trial, cells = without_entries(predictor, at)
    predicted, low, high = trial.with_interval(cells, _LEVEL)
    is_alone = Queries(cells, trial.known, trial.gaps).kinds & ALONE > 0
    results = np.array([predictor.known.data.values[at] - predicted, (high - low) / 2, is_alone])
    cuts = np.cumsum([len(jump.entries) for jump in open_])[:-1]
    for jump, (errors, reach, alone) in zip(open_, np.split(results, cuts, axis=1), strict=True):
        size = float(np.median(errors))
        is_steady = np.mean(np.abs(errors / jump.size - 1) < 0.5) > 0.8
        # A traffic jam is steady for a while too, so a short stretch must lie further out.
        least = _FAR * np.median(reach) * np.sqrt(_MOST_AFTER / len(errors))
        if is_steady and alone.mean() < 0.5 and abs(size) > least:
            found.append(jump._replace(size=size))
    return found
