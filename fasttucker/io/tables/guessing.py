"""Telling labels from values when the user has not named the columns."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io.gaps import is_determined, number_groups
from fasttucker.io.labels.names import TIME_WORDS, is_identifier, time_rank
from fasttucker.io.text.cells import (
    as_text,
    distinct,
    is_blank,
    is_text,
    listing,
    matches,
    name_key,
    tidy,
)
from fasttucker.io.text.dates import looks_like_dates
from fasttucker.io.text.numbers import ANY_NUMBER, is_missing_text

_ROW_NUMBERS = r"Unnamed: \d+|__index_level_\d+__"
_WITH_UNIT = r"[$€£¥] ?-?[\d.,]+|-?[\d.,]+(?: ?[%°€]| [\pLµ])[\pL\d/]{0,6}"
_YEAR = r"(1[89]|20)\d\d"
_SAMPLE_ROWS = 200
_MOST_NUMBER_LABELS = 8
# A column of numbers is taken for labels only if it tells this share of the rows apart.
_CLEARLY_LABELS = 0.25


class Guess:
    """What a sample of each column holds. All are matched at once, as there may be thousands."""

    def __init__(self, frame: pd.DataFrame, markers: object) -> None:
        self._frame = frame
        self._sample = sample = frame.iloc[:: len(frame) // _SAMPLE_ROWS + 1]
        chunks = [chunk for _, column in sample.items() for chunk in as_text(column).chunks]
        cells = tidy(pa.concat_arrays([chunk.cast(pa.string()) for chunk in chunks]).fill_null(""))

        def count(found: np.ndarray) -> pd.Series:
            return pd.Series(found.reshape(frame.shape[1], -1).sum(axis=1), frame.columns)

        def columns(chosen: pd.Series) -> dict[str, None]:
            return dict.fromkeys(chosen.index[chosen])

        known = count(~is_missing_text(cells, markers))
        numbers, whole = (count(matches(cells, p)) for p in (ANY_NUMBER, r"-?\d+(\.0)?"))
        # Identifiers, and codes such as 007, are text if they are only partly numbers.
        codes = (count(matches(cells, r"0\d+")) > 0) & (numbers < known)
        codes |= (numbers < known - 1) & frame.columns.map(is_identifier).to_numpy(bool)
        self._numeric = columns((2 * numbers >= known) & ~codes)
        # One stray cell, such as "Total", does not make labels into measurements.
        self._whole = columns((whole == numbers) & (whole >= max(len(sample) - 1, 1)))
        self._years = columns(count(matches(cells, _YEAR)) == numbers)
        self._with_units = columns(2 * count(matches(cells, _WITH_UNIT)) > known)

    def labels(self, values: Sequence[str], time: list[str]) -> list[str]:
        """The fewest columns that tell the rows apart, given any `values` and `time` columns."""
        given = set(values)
        others = [name for name in self._frame.columns if name not in given]
        words = [name for name in others if name not in self._numeric]
        # Unless it is named, some column has to be the values.
        numeric = [name for name in (others if values else others[:-1]) if name in self._numeric]
        dates = [
            name for name in words if looks_like_dates(distinct(self._sample[name])[1].dropna())
        ]
        named = [name for name in numeric if name_key(name) in TIME_WORDS and name != "T"]
        whole = [name for name in numeric if name in self._whole and not name.isdecimal()]
        years = [name for name in whole if name in self._years and name == others[0]]
        time = list(dict.fromkeys(dates + time)) or named or years
        whole = [name for name in whole if name not in time]
        if not (words or time or values or any(map(is_identifier, whole))):
            if len(whole) > 1 and whole == others[:-1]:
                raise ValueError(
                    f"cannot tell whether {listing(whole)} are labels; name the --modes"
                )
            return []
        whole = sorted(whole, key=lambda name: not is_identifier(name))[:_MOST_NUMBER_LABELS]
        chosen = {*words, *time, *whole}
        return self._needed([name for name in others if name in chosen], time, whole)

    def values(self, labels: Sequence[str]) -> list[str]:
        """Columns of numbers, but not row numbers, parts of the date or a station's latitude."""
        frame = self._frame
        if with_units := [name for name in self._with_units if name not in labels]:
            problem = "has units in its cells; drop them, or give --value"
            raise ValueError(f"column {with_units[0]!r} {problem}")
        values = [n for n in self._numeric if n not in labels and not re.fullmatch(_ROW_NUMBERS, n)]
        if not values:
            raise ValueError(f"found no column of numbers to fill among {listing(frame.columns)}")
        if len(values) == 1 or not labels:
            return values
        if looks_like_dates(pd.Series(values)) or 2 * sum(map(_is_year, values)) > len(values):
            return [name for name in values if re.search(r"\d\D+\d|\d{4}", name)] or values
        places = [
            (codes, len(cells))
            for codes, cells in (distinct(frame[n]) for n in labels if time_rank(n) is None)
            if len(labels) > 1 and 2 * len(cells) <= len(frame)
        ]
        return [name for name in values if not self._describes(name, places)] or values

    def _needed(self, kept: list[str], time: list[str], whole: list[str]) -> list[str]:
        if not kept:
            return []
        codes = np.stack([_merged_codes(self._frame[name]) for name in kept], axis=1)
        sizes = dict(zip(kept, (codes.max(axis=0) + 1).tolist(), strict=True))
        counters = {name for name in kept if sizes[name] > 0.9 * len(codes)}

        def told_apart(*names: str) -> int:
            return number_groups(codes, [*sizes.values()], [[*sizes].index(n) for n in names])[1]

        def first_to_go(name: str) -> tuple[object, ...]:
            known = is_identifier(name) or time_rank(name) is not None
            measured = name in whole and not known
            size = -sizes[name] if measured else sizes[name]
            return (name not in counters, not measured, known, size, name)

        shared_time = told_apart(*time) <= 0.9 * len(codes)
        most, lost = told_apart(*kept), {}
        for name in sorted((name for name in kept if name not in time), key=first_to_go):
            rest = [other for other in kept if other != name]
            lost[name] = 1 - told_apart(*rest) / most
            # In a sparse table any column may be spare by chance, but one called "user" is a mode.
            own_mode = is_identifier(name) and name not in counters and sizes[name] > 1
            rivals = [[other] for other in rest if other not in time] + [time] * shared_time
            own_mode = own_mode and all(told_apart(name, *by) > told_apart(*by) for by in rivals)
            if rest and not lost[name] and not own_mode:
                kept = rest
        for name in kept if len(kept) > 1 else ():
            if name in whole and lost[name] < _CLEARLY_LABELS and not is_identifier(name):
                raise ValueError(f"cannot tell whether column {name!r} is labels; name the --modes")
        return kept

    def _describes(self, name: str, places: list[tuple[np.ndarray, int]]) -> bool:
        if name_key(name) in TIME_WORDS[:-1] or is_identifier(name):
            return name in self._whole
        if not places:
            return False
        codes, cells = distinct(self._frame[name])
        return not is_blank(cells).any() and any(is_determined(codes, *place) for place in places)


def _is_year(name: str) -> bool:
    return re.fullmatch(_YEAR, name) is not None


def _merged_codes(column: pd.Series) -> np.ndarray:
    codes, cells = distinct(column)
    return pd.factorize(cells.str.lower())[0][codes] if is_text(cells) else codes
