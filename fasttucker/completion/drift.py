"""Following a series whose level has jumped, as when a sensor is replaced or a meter reset.

The jump is taken out of the entries that the model sees, and put back into its predictions.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fasttucker.completion.analysis.gaps import ALONE, Queries
from fasttucker.completion.analysis.series import Series, at_steps, axis_length
from fasttucker.completion.analysis.shifts import Shifts
from fasttucker.completion.folding import with_values, without_entries
from fasttucker.completion.predictor import Predictor

# A jump is judged by so many entries after it, at least and at most.
_AFTER, _MOST_AFTER = 4, 24
# A move is looked into if it is this many times the root mean square of its series' others.
_SUDDEN = 4
_LEVEL, _FAR = 0.99, 2.5
_MOST_SUSPECTS, _MOST_ROUNDS = 8, 3


class _Jump(NamedTuple):
    """Where a sudden move took effect, and the first entries after it."""

    step: int
    entries: np.ndarray
    size: float
    is_reset: bool


def followed(predictor: Predictor, first: int, stop: int) -> Predictor:
    """The predictor, with any jumps in these new records, or just before, taken into account."""
    for _ in range(_MOST_ROUNDS if predictor.follows_series else 0):
        if not (jumps := _confirmed(predictor, _sudden_moves(predictor, first, stop))):
            break
        assert predictor.known is not None
        data, axis = predictor.known.data, predictor.gaps.axis
        cells = data.indices[[jump.entries[0] for jump in jumps]]
        cells = at_steps(cells, data.shape, axis, np.array([jump.step for jump in jumps]))
        found = Shifts(cells, np.array([jump.size for jump in jumps]))
        later = predictor.known.in_rows(axis[0], cells[:, axis[0]].min(), data.shape[axis[0]])
        sizes = found.at(data.indices[later], data.shape, axis)
        later, sizes = later[sizes != 0], sizes[sizes != 0]
        shifts = predictor.shifts.and_also(found)
        predictor = replace(
            with_values(predictor, later, data.values[later] - sizes), shifts=shifts
        )
    return predictor


def _sudden_moves(predictor: Predictor, first: int, stop: int) -> list[_Jump]:
    """In the series that moved most suddenly, the first move that is near the largest."""
    known, axis = predictor.known, predictor.gaps.axis
    assert known is not None
    each = axis_length(predictor.shape, axis[1:])
    first += _MOST_AFTER // -each
    at = known.in_rows(axis[0], first + 2 * _MOST_AFTER // -each, stop)
    if not len(at):
        return []
    series = Series(known.data.take(at), axis, {})
    at, starts = at[series.order], series.starts[:-1]
    moves = np.diff(known.data.values[at].astype(np.float64), prepend=0)
    moves[starts] = 0
    units = np.maximum.reduceat(np.abs(moves), starts)[series.numbers] + 1e-300
    squares, is_meter = (moves / units) ** 2, np.zeros(len(starts), bool)
    is_meter[predictor.meanings.of_kind(series.heads, "cumulative")] = True
    is_reset = is_meter & (np.add.reduceat(moves < 0, starts) == 1)
    remaining = series.starts[series.numbers + 1] - np.arange(len(at))
    is_open = np.where(is_meter[series.numbers], moves < 0, remaining >= _AFTER)
    recent = squares * (is_open & (series.steps >= first * each))
    largest, totals = np.maximum.reduceat(recent, starts), np.add.reduceat(squares, starts)
    scores = (
        largest * (series.lengths - _AFTER) / (totals - largest + 1e-9) * (is_meter == is_reset)
    )
    scores[predictor.meanings.of_kind(series.heads, "angle", "category")] = 0
    # Most series must stay in sight, to show whether all have moved.
    suspects, jumps = np.argsort(-scores)[: np.clip(len(starts) // 3, 1, _MOST_SUSPECTS)], []
    for number in suspects[scores[suspects] > _SUDDEN**2].tolist():
        own = slice(*series.starts[number : number + 2])
        cut = own.start + int(np.argmax(recent[own] > largest[number] / 2))
        size = float(moves[cut] - np.median(moves[own]))
        # The first readings after it may have been left out as wild, and left a short gap.
        before, step = series.steps[cut - 1 : cut + 1].tolist()
        step = before + 1 if step - before <= _AFTER + 1 and not is_reset[number] else step
        jumps.append(
            _Jump(step, at[cut : min(cut + _MOST_AFTER, own.stop)], size, is_reset[number])
        )
    return jumps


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
