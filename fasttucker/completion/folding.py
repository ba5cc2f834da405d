"""Taking new entries into a fitted model: for one fill, or for good."""

from dataclasses import replace

import numpy as np

from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.metadata import digest_of
from fasttucker.completion.analysis.series import (
    Series,
    SeriesIndex,
    axis_length,
    steps_along,
)
from fasttucker.completion.analysis.shifts import Shifts
from fasttucker.completion.analysis.transforms import extremes
from fasttucker.completion.arrival import (
    Arrival,
    best_phase,
    compared,
    early_entries,
    fitted_span,
    matches,
    moved_indices,
    old_entries,
    usable,
    wild_mask,
    with_recent_wild,
)
from fasttucker.completion.forecasting.steady import Standstills, repeated_share
from fasttucker.completion.intervals import count_rows
from fasttucker.completion.new_data import NewData
from fasttucker.completion.predictor import Predictor
from fasttucker.data.observations import Observations

_WORTH_SPARING = 100_000
# Each time the record has grown by so many steps, at most so many before them are estimated again.
_REVIEW_EVERY, _MOST_REVIEWED = 24, 180
_NO_ROWS = slice(0)


def conditioned(
    fitted: Predictor, arrival: Arrival, cells: np.ndarray, unrelated: bool = False
) -> tuple[Predictor, np.ndarray, range]:
    """A predictor for the `cells` that knows the new entries, the cells in its coordinates, and
    its records that came after the fitted ones or in their place.

    It holds just the stretch of time around them, so its cost does not grow with the history.
    """
    data, metadata, axis = usable(fitted, arrival), fitted.metadata, fitted.gaps.axis
    records, later = metadata.records, int(bool(axis))
    others_stay = all(
        a == b or (later and m == records)
        for m, (a, b) in enumerate(zip(data.shape, fitted.shape, strict=True))
    )
    is_in_place = others_stay and all(rows is None for rows in arrival.moved)
    if is_in_place and (
        not len(data) or (not unrelated and digest_of(arrival.data) == metadata.digest)
    ):
        return fitted, cells, range(0)
    asked = np.append(data.indices[:, records], cells[:, records])
    first, stop = int(asked.min()), int(asked.max()) + 1
    if axis:
        reach = -(-metadata.reach // axis_length(data.shape, axis[1:]))
        steps = [steps_along(x, data.shape, axis).max(initial=-1) for x in (cells, data.indices)]
        # A forecast learns from the whole record.
        is_forecast = steps[0] > max(steps[1], metadata.span[1])
        window = 0 if is_forecast else max(first - reach, 0), min(stop + reach, data.shape[records])
    else:
        window = 0, data.shape[records]
    old = (
        old_entries(fitted, arrival, *window)
        if not (unrelated and len(data))
        else data.take(slice(0))
    )
    match, differs, is_other = compared(fitted, arrival, old, data)
    unrelated |= is_other
    if unrelated and len(data):
        old, changed, window = old.take(slice(0)), data, (first, stop)
    else:
        offered = data.take(differs | (match < 0))
        changed = offered.take(~wild_mask(fitted, offered))
        # After an update, the whole of a long record would have to be smoothed again.
        spared = len(fitted.known.data) - len(old) if fitted.known and not metadata.digest else 0
        if is_in_place and not len(changed) and spared < _WORTH_SPARING:
            return fitted, cells, range(0)
        # Where a record has other values now, what was known of its gaps no longer holds.
        stale = matches(old, cells[np.isin(cells[:, records], data.indices[differs, records])])
        old = _without(old, np.append(match[differs], stale))
    origin = window[0] * axis_length(data.shape, axis[1:])
    if unrelated and arrival.by_position and len(data):
        origin += best_phase(fitted, data)
    local = _carried(fitted, arrival, old, changed, window, origin, unrelated and len(data) > 0)
    news = range(*window) if unrelated else _later(fitted, arrival, changed)
    return (
        local,
        _shifted(cells, records, window[0]),
        range(news.start - window[0], news.stop - window[0]),
    )


def without_entries(fitted: Predictor, entries: np.ndarray) -> tuple[Predictor, np.ndarray]:
    """The model around some of its own entries, as if their series had ended before them, and
    their coordinates.

    It predicts values as they are kept, without the shifts.
    """
    assert fitted.known is not None
    data, records, arrival = fitted.known.data, fitted.metadata.records, _no_arrival(fitted)
    cells, each = data.indices[entries], axis_length(data.shape, fitted.gaps.axis[1:])
    first = _first_spoilt(fitted, cells)
    window = max(first + fitted.metadata.reach // -each, 0), int(cells[:, records].max()) + 1
    old = old_entries(fitted, arrival, *window)
    firsts = Series(data.take(entries), fitted.gaps.axis, {}).heads
    is_later = (
        Shifts(firsts, np.ones(len(firsts))).at(old.indices, data.shape, fitted.gaps.axis) > 0
    )
    old, spoilt = old.take(~is_later), slice(first - window[0], None)
    local = _carried(
        fitted, arrival, old, arrival.data, window, window[0] * each, False, spoilt, True
    )
    return replace(local, shifts=Shifts.none(data.order)), _shifted(cells, records, window[0])


def with_values(fitted: Predictor, entries: np.ndarray, values: np.ndarray) -> Predictor:
    """The model with other values for some of its own entries."""
    assert fitted.known is not None
    data, whole = fitted.known.data, (0, fitted.shape[fitted.metadata.records])
    changed = data.take(entries).with_values(values)
    old, spoilt = _without(data, entries), slice(_first_spoilt(fitted, changed.indices), None)
    return _carried(fitted, _no_arrival(fitted), old, changed, whole, 0, False, spoilt, True)


def _first_spoilt(fitted: Predictor, cells: np.ndarray) -> int:
    """The first record whose estimate wrong values at these cells may have swayed."""
    each = axis_length(fitted.shape, fitted.gaps.axis[1:])
    return max(int(cells[:, fitted.metadata.records].min()) + _REVIEW_EVERY // -each, 0)


def _no_arrival(fitted: Predictor) -> Arrival:
    assert fitted.known is not None
    nothing, stay = fitted.known.data.take(slice(0)), (None,) * len(fitted.shape)
    return Arrival(nothing, stay, fitted.known.positions, fitted.metadata.features, False)


def updated(fitted: Predictor, arrival: Arrival) -> tuple[Predictor, range]:
    """The model with the new entries as its own, and the records that they add at its end. The old
    entries are only copied if some are replaced or moved."""
    data, records = usable(fitted, arrival), fitted.metadata.records
    rows, every = data.indices[:, records], (0, data.shape[records])
    near = old_entries(
        fitted, arrival, int(rows.min(initial=every[1])), int(rows.max(initial=0)) + 1
    )
    match = matches(near, data.indices)
    same = (match >= 0) & np.isclose(np.append(near.values, 0)[match], data.values, 1e-12, 0)
    replaced, old = data.indices[(match >= 0) & ~same], None
    if len(replaced) or not fitted.known or any(x is not None for x in arrival.moved):
        old = old_entries(fitted, arrival, *every)
        at = np.flatnonzero(np.isin(old.indices[:, records], replaced[:, records]))
        old = _without(old, at[matches(old.take(at), replaced)])
    offered = with_recent_wild(fitted, arrival, data.take(~same))
    is_wild = wild_mask(fitted, offered)
    changed = offered.take(~is_wild)
    later = _later(fitted, arrival, changed)
    whole = _carried(fitted, arrival, old, changed, every, 0, False, _reviewed(fitted, later))
    table = np.column_stack([offered.indices[is_wild], offered.values[is_wild]])
    metadata = replace(whole.metadata, wild=tuple(map(tuple, table.tolist())))
    return replace(whole, early=None, metadata=metadata), later


def _carried(
    fitted: Predictor, arrival: Arrival, old: Observations | None, changed: Observations,
    window: tuple[int, int], origin: int, unrelated: bool, reviewed: slice = _NO_ROWS,
    afresh: bool = False,
) -> Predictor:  # fmt: skip
    """The model on a window of the records, with the rows of `changed` estimated again.

    `old` are the other entries in the window, or None for all the fitted ones. With `afresh`, the
    rows forget their estimates, which wrong values have spoilt.
    """
    metadata, axis, records = fitted.metadata, fitted.gaps.axis, fitted.metadata.records
    parts = [
        slice(*window) if mode == records else slice(0, size)
        for mode, size in enumerate(changed.shape)
    ]
    rows = tuple(
        _fitted_rows(*x)
        for x in zip(parts, arrival.moved, fitted.shape, changed.shape, strict=True)
    )
    if unrelated:
        rows[records].fill(-1)
    start = origin
    if axis and not unrelated and (moved := arrival.moved[records]) is not None:
        origin -= int(moved[0]) * axis_length(changed.shape, axis[1:])

    def placed(data: Observations) -> Observations:
        indices = _shifted(data.indices, records, window[0])
        return Observations(indices, data.values, tuple(map(len, rows)), assume_unique=True)

    changed, kept = placed(changed), fitted.known if old is None else SeriesIndex(placed(old), {})
    assert kept is not None
    known = kept.joined(changed, {mode: x[parts[mode]] for mode, x in arrival.positions.items()})
    data, free, counts = known.data, [], []
    for mode, added in enumerate(count_rows(changed)):
        had = np.where(rows[mode] < 0, 0, fitted.calibration.row_counts[mode][rows[mode]]).astype(
            int
        )
        # A station's row is settled by its history, unless that is shorter than the news
        # and is still at hand.
        is_young = (added >= had) & (had < (1 if unrelated else 255))
        free.append((rows[mode] < 0) | ((added > 0) & ((mode == records) | is_young)))
        counts.append(np.minimum(had + added, 255).astype(np.uint8))
    free[records][reviewed] = True
    new = NewData(known, _entries_of(known, free), rows, tuple(free), metadata.ordered, origin)
    meanings, blends = _meanings(fitted.meanings, new), []
    early = fitted.early
    if fitted.follows_series and len(recent := new.recent):
        still = Standstills(SeriesIndex(recent, {}), axis, meanings).entries
        # A stuck sensor would drag the others' fills along. A price always stands still.
        if len(still) and (early := early or early_entries(fitted, arrival)):
            stuck = still[repeated_share(early, axis, recent.indices[still]) < 0.5]
            new = replace(new, recent=_without(recent, stuck))
    # A row that had no entries until now is as good as new.
    forgotten = [
        afresh if m in metadata.ordered else fitted.calibration.row_counts[m][x] == 0
        for m, x in enumerate(rows)
    ]
    new = replace(
        new,
        rows=tuple(np.where(a & b, -1, x) for a, b, x in zip(free, forgotten, rows, strict=True)),
    )
    for channel, blend in enumerate(fitted.blends):
        recent = new.recent.with_values(meanings.encode(new.recent, channel))
        blends.append(
            blend.condition(replace(new, known=meanings.channel(known, channel), recent=recent))
        )
    span = [*steps_along(changed.indices, data.shape, axis).tolist()] if axis else [0]
    span += [] if unrelated else [step - start for step in fitted_span(fitted, arrival)]
    features = {mode: x[parts[mode]] for mode, x in arrival.features.items()}
    return replace(
        fitted,
        shape=data.shape,
        blends=tuple(blends),
        meanings=meanings,
        early=early,
        known=fitted.known and known,
        metadata=replace(metadata, span=(min(span), max(span)), features=features, digest=None),
        calibration=fitted.calibration.on(new, tuple(counts)),
        shifts=replace(
            fitted.shifts,
            cells=_shifted(moved_indices(fitted.shifts.cells, arrival.moved), records, window[0]),
        ),
        dependence=fitted.dependence and fitted.dependence.on(data.shape),
    )


def _later(fitted: Predictor, arrival: Arrival, changed: Observations) -> range:
    """From the fitted record's end to the last with a changed entry, if that lies later."""
    if not (axis := fitted.gaps.axis) or not len(changed):
        return range(0)
    last = fitted_span(fitted, arrival)[1]
    if steps_along(changed.indices, changed.shape, axis).max() <= last:
        return range(0)
    first = (last + 1) // axis_length(changed.shape, axis[1:])
    return range(first, int(changed.indices[:, axis[0]].max()) + 1)


def _reviewed(fitted: Predictor, later: range) -> slice:
    """The records before the `later` ones, which were estimated without them. Left so, a gap that
    crosses an update is filled from one side, and errors build on errors."""
    each = axis_length(fitted.shape, fitted.gaps.axis[1:])
    if (
        not fitted.known
        or later.start * each // _REVIEW_EVERY == later.stop * each // _REVIEW_EVERY
    ):
        return _NO_ROWS
    return slice(
        max(later.start + min(fitted.metadata.reach, _MOST_REVIEWED) // -each, 0), later.start
    )


def _entries_of(known: SeriesIndex, rows: list[np.ndarray]) -> Observations:
    """Those in any of the marked rows."""
    found = np.zeros(0, np.intp)
    for mode, marked in enumerate(rows):
        if len(ends := np.flatnonzero(marked)):
            at = known.in_rows(mode, ends[0], ends[-1] + 1)
            at = at[marked[known.data.indices[at, mode]]]
            found = np.union1d(found, at) if len(found) else at
    return known.data.take(found)


def _fitted_rows(part: slice, moved: np.ndarray | None, before: int, after: int) -> np.ndarray:
    if moved is None:
        rows = np.arange(part.start, part.stop)
        return np.where(rows < before, rows, -1)
    rows = np.full(after, -1)
    rows[moved] = np.arange(before)
    return rows[part]


def _without(data: Observations, entries: np.ndarray) -> Observations:
    entries = entries[entries >= 0]
    return data.take(np.delete(np.arange(len(data)), entries)) if len(entries) else data


def _shifted(indices: np.ndarray, mode: int, first: int) -> np.ndarray:
    return indices - np.int32(first) * (np.arange(indices.shape[1]) == mode).astype(np.int32)


def _meanings(fitted: VariableTypes, new: NewData) -> VariableTypes:
    """A new variable is of the kind that all the others are, and bounds that were only inferred
    give way to new values."""
    mode, variables = fitted.variables.mode, new.variables(fitted.variables)
    rows = np.zeros(1, int) if mode is None else new.rows[mode]
    alike = len(set(fitted.kinds)) == 1 and not fitted.categories
    kinds = tuple(fitted.kinds[row] if row >= 0 or alike else "number" for row in rows.tolist())
    low, high = (
        new.take(mode, fitted.low, new=fitted.low.min()),
        new.take(mode, fitted.high, new=fitted.high.max()),
    )
    learnt = new.take(mode, fitted.learnt, 1, new=fitted.learnt.any(axis=1))
    if len(new.recent):
        (least, greatest), seen = (
            extremes(new.recent, variables),
            variables.counts(new.recent.indices) > 0,
        )
        low = np.where(learnt[0] & seen & (least < low), np.where(least < 0, -np.inf, 0), low)
        high = np.where(learnt[1] & seen & (greatest > high), np.inf, high)
    categories = {
        at: fitted.categories[row]
        for at, row in enumerate(rows.tolist())
        if row in fitted.categories
    }
    return VariableTypes(
        variables, kinds, low, high, learnt, new.take(mode, fitted.dry, new=0), categories
    )
