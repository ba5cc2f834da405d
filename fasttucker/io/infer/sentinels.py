"""Conventional codes, such as -9999, that stand for a missing value. Any other number is data."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import flat_keys
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions

_NINES = [(10**digits - 1) / 10**places for digits in range(2, 8) for places in range(digits)]
_LIMITS = [2**bits - less for bits in (15, 16, 31, 32) for less in (0, 1, 2)]
# The limits of a byte, those of 16 bits in tenths, Campbell loggers' marks, and well logs'.
_OTHERS = [127, 128, 255, 3276.7, 3276.8, 6553.5, 6999, 7999, 999.25]
_CODES = np.array([code for code in _NINES + _LIMITS + _OTHERS if code >= 9.99], np.float32)
# netCDF's and other formats' fill values start here.
_FILL_VALUES = np.float32(1e20)
_MOST_VARIABLES = 1000
_SAMPLE = 100_000
# The name under which the codes of all variables are kept, for those that come later.
_EVERY = ""


def drop_sentinels(data: Labelled, mode: int | None, layout: ReadOptions) -> np.ndarray:
    """Move the codes from the entries of `data` to its schema. Returns the mask of those entries.

    The rows of `mode` are the variables. Without one, the shortest mode that is not time stands in.
    """
    marked = np.zeros(len(data), bool)
    if not layout.sentinels or not len(data):
        return marked
    known = data.schema.sentinels
    axes = data.axes
    fitted = [m for m, axis in enumerate(axes) if axis.name == data.schema.sentinel_mode]
    modes = [m for m, axis in enumerate(axes) if not axis.time and 1 < len(axis) <= _MOST_VARIABLES]
    if fitted or mode is None:
        mode = min(fitted or modes[::-1], key=data.shape.__getitem__, default=None)
    # At this precision 999.9 is the same number in every file.
    with np.errstate(over="ignore"):
        values = data.values.astype(np.float32, copy=False)
    if (huge := np.isinf(values)).any():
        values = np.where(huge, data.values, values)
    rows = np.zeros(len(data), np.int8) if mode is None else data.indices[:, mode]
    # Most data has none, which a sample and the extremes show without sorting it all.
    extremes = np.array([values.argmin(), values.argmax()])
    extremes = extremes[_is_conventional(values[extremes]) | (values[extremes] % 1 == 0)]
    sample = np.r_[: len(data) : len(data) // _SAMPLE + 1, extremes.repeat(3)]
    own = rows[sample]
    ends = np.zeros((2, rows.max() + 1), values.dtype)
    np.minimum.at(ends[0], own, values[sample])
    np.maximum.at(ends[1], own, values[sample])
    never_negative = (
        np.bincount(own, (values[sample] < 0) & (values[sample] > -1), len(ends.T)) == 0
    )
    sample = sample[(_is_conventional(ends) | (ends <= -1) & never_negative).any(0)[own]]
    found = {}
    if len(sample) and _codes_by_row(rows[sample], values[sample], True):
        # What makes up most of a series, as the price of a dear product does, is no evidence.
        usual = np.zeros_like(marked)
        labelled = [[m] for m, axis in enumerate(axes) if axis.kind == "text" or m == mode]
        for modes in [data.series_modes] if data.time_modes else labelled:
            series = pd.Series(values).groupby(flat_keys(data.indices, data.shape, modes))
            usual |= (series.transform("median") == values) & (series.transform("size") > 2)
        found = _codes_by_row(rows, values, ~usual)
    if not (found or known):
        return marked
    names = [_EVERY] if mode is None else map(str, axes[mode].labels)
    codes = {}
    for row, name in enumerate(names):
        # A stretch of new data does not show a variable's range, so only plain codes are believed.
        own = [code for code in found.get(row, ()) if not (layout.fitted and -99 < code < 999)]
        codes[name] = sorted({*own, *known.get(name, known.get(_EVERY, ()))})
    for code in set().union(*codes.values()):
        marked |= (values == code) & np.array([code in own for own in codes.values()])[rows]
    if marked.any():
        seen = ", ".join(f"{code:.7g}" for code in np.unique(values[marked]))
        note = f"took {marked.sum():,} values of {seen} for missing; `sentinels=False` keeps them"
        data.notes.append(Assumption(note))
        data.keep(~marked)
    codes.setdefault(_EVERY, sorted(set.intersection(*map(set, codes.values()))))
    own_mode = None if mode is None else axes[mode].name
    data.schema = replace(data.schema, sentinels=codes, sentinel_mode=own_mode)
    return marked


def _codes_by_row(rows: np.ndarray, values: np.ndarray, evidence: Any) -> dict[int, list[float]]:
    """Each variable's codes, with those of the others that it could not hold either."""
    table = pd.DataFrame({"row": rows, "value": values, "repeats": evidence})
    row, value, repeats = table.groupby(["row", "value"]).sum().reset_index().to_numpy(float).T
    row = row.astype(int)
    huge = abs(value) >= _FILL_VALUES
    # Many different huge numbers are a unit, and no fill value.
    coded = _is_conventional(value) & (~huge | (np.bincount(row, huge) <= 3)[row])
    negatives = np.bincount(row, value < 0)[row]
    negative = (value <= -1) & (negatives <= np.where(value % 1, 1, 3))
    low, distance, count = _outside(row, value, coded | negative, row, value)
    # Prices end in nines.
    prices = 2 * np.bincount(row, np.isclose(value % 1, 0.99, atol=1e-3) | (value % 10 == 9))
    coded &= (value < 0) | (prices <= np.bincount(row))[row]
    sure = (value <= -999) | huge
    plain = coded & (distance > 1) & (sure | ((repeats > 1) & ((count > 1) | (value >= 9999))))
    # A light frost is no code: among whole numbers, -1 must stand apart, or be common with no -2.
    apart = (low - value > 5) | (np.bincount(row, value % 1 != 0)[row] > 0)
    apart |= (negatives == 1) & (repeats >= 10) & (count > 5)
    plain |= (negative | coded) & (value < 0) & (low >= 0) & apart & (repeats + coded > 2)
    if not plain.any():
        return {}
    # Beside other codes, one that is alone or usual is believed too, unless it is all there is.
    plain |= coded & (distance > 1) & (count > 0)
    codes = np.unique(value[plain])
    variables = np.unique(row)
    far = _outside(row, value, coded | np.isin(value, codes), variables[:, None], codes)[1] > 0.2
    far[variables.searchsorted(row[plain]), codes.searchsorted(value[plain])] = True
    return {own: codes[at].tolist() for own, at in zip(variables, far, strict=True)}


def _is_conventional(values: np.ndarray) -> np.ndarray:
    return np.isin(abs(values), _CODES) | (abs(values) >= _FILL_VALUES)


def _outside(
    row: np.ndarray, value: np.ndarray, aside: np.ndarray, at: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, ...]:
    """For the variables `at`, of the distinct values not `aside`: the least, how many times their
    range the codes lie outside them, and their number."""
    rest: Any = pd.Series(np.where(aside, np.nan, value)).groupby(row)
    ends = [*(rest.quantile(level, "nearest") for level in (0, 0.005, 0.995)), rest.count()]
    # One wild reading among many does not widen the range.
    least, low, high, count = (np.bincount(np.unique(row), end)[at] for end in ends)
    # A few values do not show their range, but their size hints at it.
    spread = np.maximum(high - low, np.maximum(abs(low), abs(high)) / 2 * (count < 10)) + 1e-30
    return least, np.nan_to_num(np.maximum(low - codes, codes - high) / spread, nan=np.inf), count
