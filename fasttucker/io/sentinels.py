"""Numbers such as -9999 that stand for a missing value."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fasttucker.io.form import Form
from fasttucker.io.labels.axes import Axis
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions
from fasttucker.io.text.cells import listing

_NINES = [(10**digits - 1) / 10**places for digits in range(2, 8) for places in range(digits)]
_OTHERS = [6999, 7999, 7777, 8888, 9998, 77777, 88888, 32766, 32767, 32768, 65535, 2**31]
_CODES = np.unique(np.array([code for code in _NINES + _OTHERS if code >= 9.99], np.float32))
_FILL_VALUES = 1e20
# The gap to the other values that makes a sentinel, as a multiple of their range: for any number,
# for one that looks like a code, and for a code that is a sentinel in another variable.
_ANY, _CODE, _CONFIRMED = 5.0, 1.0, 0.2
_VARIED, _OFTEN = 10, 3
_PER_END = 3
_MOST_VARIABLES = 1000
_SAMPLE = 100_000
_EVERY = ""


def find_sentinels(
    indices: np.ndarray,
    values: np.ndarray,
    axes: Sequence[Axis],
    mode: int | None,
    form: Form,
    layout: ReadOptions,
    notes: list[str],
) -> tuple[np.ndarray, Form]:
    """The positions of the entries that hold a sentinel, and `form` with the codes.

    The rows of `mode` are the variables. Without one, the shortest mode that is not time stands in.
    """
    nothing = np.zeros(0, np.int64)
    if not layout.sentinels or not len(values):
        return nothing, form
    fitted = layout.fitted.form if layout.fitted else Form()
    mode = _variable_mode(axes, mode, fitted)
    rows = np.broadcast_to(np.int32(0), len(values)) if mode is None else indices[:, mode]
    # Most data has none, which a sample and the extremes show without sorting it all.
    stride = len(values) // _SAMPLE + 1
    sample = np.r_[0 : len(values) : stride, [values.argmin(), values.argmax()] * _OFTEN]
    found = _codes_by_row(rows[sample], values[sample]) if stride > 1 else True
    found = _codes_by_row(rows, values) if found else {}
    if layout.fitted:
        # A stretch of new data does not show a variable's range, so only plain codes are believed.
        found = {row: list(filter(_is_plain_code, own)) for row, own in found.items()}
    if not found and not fitted.sentinels:
        return nothing, form
    names = [_EVERY] if mode is None else [str(label) for label in axes[mode].labels.tolist()]
    codes = {names[row]: own for row, own in found.items()}
    for name in names:
        known = fitted.sentinels.get(name, fitted.sentinels.get(_EVERY, []))
        codes[name] = sorted({*codes.get(name, []), *known})
    single = _single(values)
    marked = np.zeros(len(values), bool)
    seen = []
    for code in sorted({code for own in codes.values() for code in own}):
        at = np.flatnonzero(single == np.float32(code))
        at = at[np.array([code in codes[name] for name in names])[rows[at]]]
        marked[at] = True
        seen += [float(f"{code:.7g}")] * bool(len(at))
    if seen:
        spelled = listing(int(code) if code.is_integer() and code < 1e15 else code for code in seen)
        notes.append(
            Assumption(
                f"took {np.count_nonzero(marked):,} values of {spelled} for missing; "
                "`sentinels=False` keeps them"
            )
        )
    codes.setdefault(_EVERY, sorted(set.intersection(*map(set, codes.values()))))
    details = form.details | {"sentinel_mode": None if mode is None else axes[mode].name}
    return np.flatnonzero(marked), replace(form, sentinels=codes, details=details)


def _variable_mode(axes: Sequence[Axis], mode: int | None, fitted: Form) -> int | None:
    names = [axis.name for axis in axes]
    if (name := fitted.details.get("sentinel_mode")) in names:
        return names.index(name)
    if mode is not None:
        return mode
    modes = [m for m, axis in enumerate(axes) if not axis.time and len(axis) <= _MOST_VARIABLES]
    return min(modes, key=lambda m: (len(axes[m]) < 2, len(axes[m]), -m), default=None)


def _single(values: np.ndarray) -> np.ndarray:
    """At this precision 999.9 is the same number in every file."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False)


def _looks_like_code(values: np.ndarray) -> np.ndarray:
    size = np.abs(_single(values))
    nearest = _CODES[np.searchsorted(_CODES, size).clip(max=len(_CODES) - 1)]
    return (size == nearest) | (size >= np.float32(_FILL_VALUES))


def _is_plain_code(code: float) -> bool:
    is_round = code < 0 and code % 100 == 0
    return is_round or (not -99 < code < 999 and bool(_looks_like_code(np.array([code]))[0]))


def _codes_by_row(rows: np.ndarray, values: np.ndarray) -> dict[int, list[float]]:
    """Each variable's codes, with those of the others that it could not hold either."""
    counts = np.bincount(rows)
    if counts.max() < _VARIED and not _looks_like_code(values).any():
        return {}
    order = np.argsort(rows.astype(np.uint16) if len(counts) < 2**16 else rows, kind="stable")
    tables = {
        row: np.unique(part.astype(np.float64), return_counts=True)
        for row, part in enumerate(np.split(values[order], np.cumsum(counts)[:-1]))
        if len(part)
    }
    own = {row: _own_codes(*table) for row, table in tables.items()}
    shared = np.array(sorted({code for codes in own.values() for code in codes}))
    if not len(shared):
        return {}
    for row, (distinct, _) in tables.items():
        rest = distinct[~np.isin(_single(distinct), _single(shared))]
        far = _distances(shared, rest) > _CONFIRMED
        # An odd number that is a code in one variable may be a reading in another.
        far &= _looks_like_code(shared) | (shared < 0)
        own[row] = sorted({*own[row], *shared[far].tolist()})
    return own


def _distances(codes: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """How far each code lies outside some sorted values, in units of their range."""
    if not len(rest):
        return np.full(len(codes), np.inf)
    low, high = rest[0], rest[-1]
    gaps = np.maximum(low - codes, codes - high)
    # A few values do not show their range, but their size hints at it.
    spread = high - low if len(rest) >= _VARIED else max(high - low, abs(low) / 2, abs(high) / 2)
    with np.errstate(all="ignore"):
        return np.where((codes <= -9) & (low >= 0), np.maximum(gaps / spread, 2), gaps / spread)


def _own_codes(distinct: np.ndarray, counts: np.ndarray) -> list[float]:
    """The sentinels that one variable shows, from its sorted distinct values."""
    size = len(distinct)
    ends = np.arange(size) if size < 2 * _PER_END else np.arange(-_PER_END, _PER_END) % size
    values, often = distinct[ends], counts[ends]
    if often.max() < 2 and distinct[0] > -999:
        return []
    code = _looks_like_code(values)
    sure = code & ((values <= -999) | (np.abs(values) >= 9999))
    varied = size >= _VARIED + 1
    # Of the other numbers, those that are round and negative are the likeliest codes.
    needed = np.where(code | ((values <= -100) & (values % 100 == 0)), _CODE, _ANY)
    possible = (code & (often > 1)) | (sure & (values < 0))
    possible |= (often >= _OFTEN) & varied & ~np.isin(values, (0, 1, 100))
    possible &= varied | sure | (code & (size > 2))
    needed[(often < 2) | ~(varied | sure)] = _ANY
    if not possible.any():
        return []
    # Leave out the doubtful ends together, so that two codes do not hide each other.
    chosen = np.flatnonzero(possible)
    while len(chosen):
        rest = np.delete(distinct, ends[chosen])
        # One wild reading among many does not widen the range.
        inner = rest[1:-1] if len(rest) > 10 * _VARIED else rest
        ratios = _distances(values[chosen], inner) / needed[chosen]
        if ratios.min() > 1:
            prices = len(rest) and np.mean(np.isclose(rest % 1, 0.99) | (rest % 10 == 9)) > 0.5
            return [float(_single(x)) for x in values[chosen] if x < 0 or not prices]
        chosen = np.delete(chosen, ratios.argmin())
    return []
