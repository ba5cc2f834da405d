"""Telling labels from values when the user has not named the columns."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io.gaps import is_determined, number_groups
from fasttucker.io.labels import calendar_columns
from fasttucker.io.labels.names import TIME_WORDS, is_identifier, time_rank
from fasttucker.io.options import ReadOptions
from fasttucker.io.tables import categories
from fasttucker.io.tables.columns import DRESSED_YEAR, names_variables
from fasttucker.io.text.cells import (
    as_text,
    distinct,
    encode,
    is_blank,
    is_text,
    listing,
    matches,
    name_key,
    tidy,
)
from fasttucker.io.text.dates import looks_like_dates
from fasttucker.io.text.numbers import ANY_NUMBER, FLAG, is_missing_text, parse_numbers

_ROW_NUMBERS = r"Unnamed: \d+|__index_level_\d+__"
_WITH_UNIT = r"[$€£¥] ?-?[\d.,]+|-?[\d.,]+(?: ?[%°€]| [\pLµ])[\pL\d/]{0,6}"
_YEAR = r"(1[89]|20)\d\d"
_STAMP = r"(1[89]|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}"
_ZONE = r"tz|tz cd|time ?zone"
_SAMPLE_ROWS = 200
_FEWEST_PLACES = 12
_MOST_NUMBER_LABELS = 8
# A column of numbers is taken for labels only if it tells this share of the rows apart.
_CLEARLY_LABELS = 0.25


class Guess:
    """What a sample of each column holds. All are matched at once, as there may be thousands."""

    def __init__(self, frame: pd.DataFrame, markers: Any) -> None:
        self._frame, self._markers = frame, markers
        self._encoded: dict[str, np.ndarray] = {}
        self._sample = sample = frame.iloc[:: len(frame) // _SAMPLE_ROWS + 1]
        chunks = [chunk for _, column in sample.items() for chunk in as_text(column).chunks]
        cells = tidy(pa.concat_arrays([chunk.cast(pa.string()) for chunk in chunks]).fill_null(""))

        def count(found: np.ndarray) -> pd.Series:
            return pd.Series(found.reshape(frame.shape[1], -1).sum(axis=1), frame.columns)

        def columns(chosen: pd.Series) -> dict[str, None]:
            return dict.fromkeys(chosen.index[chosen])

        known = count(~is_missing_text(cells, markers))
        flagged = f"({ANY_NUMBER})({FLAG})?"
        numbers, whole = (count(matches(cells, p)) for p in (flagged, r"-?\d+(\.0)?"))
        stamps = columns(count(matches(cells, _STAMP)) >= max(0.9 * len(sample), 1))
        self._stamps = [name for name in stamps if not is_identifier(name)]
        # Identifiers, and codes such as 007, are text if they are only partly numbers.
        codes = (count(matches(cells, r"0\d+")) > 0) & (numbers < known)
        codes |= (numbers < known - 1) & frame.columns.map(is_identifier).to_numpy(bool)
        kinds = frame.dtypes.map(lambda dtype: dtype.kind)
        durations = (kinds == "m") & (known < len(sample))
        self.numeric = columns(((2 * numbers >= known) & ~codes & (kinds != "b")) | durations)
        self._declared = columns(frame.dtypes.map(categories.is_declared))
        self._gappy = columns(known < len(sample) - 1)
        # One stray cell, such as "Total", does not make labels into measurements.
        self._whole = columns((whole == numbers) & (whole >= max(len(sample) - 1, 1)))
        self._years = columns(count(matches(cells, _YEAR)) == numbers)
        self._with_units = columns(
            2 * count(matches(cells, _WITH_UNIT) & ~matches(cells, flagged)) > known
        )

    def labels(self, values: Sequence[str], time: list[str], named: Sequence[str]) -> list[str]:
        """The fewest columns that tell the rows apart, given any `values` and `time` columns.

        The `named` columns hold categories.
        """
        given = {*values, *named}
        others = [name for name in self._frame.columns if name not in given]
        words = [
            n for n in others if n not in self.numeric and not re.fullmatch(_ZONE, name_key(n))
        ]
        # Unless it is named, some column has to be the values.
        numeric = [name for name in (others if given else others[:-1]) if name in self.numeric]
        dates = [n for n in others if (n in words and self._are_dates(n)) or n in self._stamps]
        spare = self._spare_dates(dates)
        parts = self._time_parts([name for name in others if name not in spare])
        timed = [name for name in numeric if name_key(name) in TIME_WORDS and name != "T"]
        whole = [name for name in numeric if name in self._whole and not name.isdecimal()]
        years = [name for name in whole if name in self._years and name == others[0]]
        dates = [name for name in dates if name not in spare]
        time = list(dict.fromkeys(dates + time + parts)) or timed or years
        words, whole = ([n for n in part if n not in time + spare] for part in (words, whole))
        if not time:
            words = [name for name in words if name not in self._gappy or is_identifier(name)]
            if all(name in self._declared for name in words + whole):
                words = words if 2 * self._told_apart(words) > len(self._frame) else []
        if not (words or time or values or any(map(is_identifier, whole))):
            if len(whole) > 1 and whole == others[:-1]:
                raise ValueError(
                    f"cannot tell whether {listing(whole)} are labels; name the `modes`"
                )
            return []
        whole = sorted(whole, key=lambda name: not is_identifier(name))[:_MOST_NUMBER_LABELS]
        chosen = {*words, *time, *whole}
        return self._needed([name for name in others if name in chosen], time, whole)

    def places(self, values: Sequence[str]) -> list[str]:
        """The first column, if it runs one way in uneven steps, as the depths of a core do."""
        name, (count, width) = self._frame.columns[0], self._frame.shape
        if name in values or name not in self.numeric or count < _FEWEST_PLACES or width < 2:
            return []
        steps = np.diff(
            parse_numbers(self._frame[[name]], ReadOptions(missing=self._markers))[0][:, 0]
        )
        one_way = np.all(steps > 0) or np.all(steps < 0)
        return [name] if one_way and not np.allclose(steps, steps[0], rtol=1e-6, atol=0) else []

    def numbers(self) -> list[str]:
        """The columns of numbers, less row numbers and dates in digits."""
        return [
            name
            for name in self.numeric
            if name not in self._stamps and not re.fullmatch(_ROW_NUMBERS, name)
        ]

    def values(self, labels: list[str], sure: list[str], named: list[str]) -> list[str]:
        """Columns of numbers, but not parts of the date or a station's latitude, and categories.

        The `sure` columns are values, and the `named` ones are categories.
        """
        frame = self._frame
        if not sure and (with_units := [n for n in self._with_units if n not in labels + named]):
            problem = "has units in its cells; drop them, or give `value`"
            raise ValueError(f"column {with_units[0]!r} {problem}")
        values = [name for name in self.numbers() if name not in labels]
        dated = len(values) > 1 and looks_like_dates(pd.Series(values))
        if labels and (dated or 2 * sum(map(_is_year, values)) > max(len(values), 2)):
            return [name for name in values if re.search(r"\d\D+\d|\d{4}", name)] or values
        places = [
            (codes, len(cells))
            for codes, cells in (distinct(frame[n]) for n in labels if time_rank(n) is None)
            if len(labels) > 1 and 2 * len(cells) <= len(frame)
        ]
        if len(values) > 1 and labels:
            values = [name for name in values if not self._describes(name, places)] or values
        if sure and places:
            # Beside the values of a long table, a full column is a weight or the like.
            values = [name for name in values if is_missing_text(self._cells(name)).any()]
        chosen = {*values, *sure, *named}
        if not any(map(names_variables, labels)):
            rest = [name for name in frame.columns if name not in {*chosen, *labels}]
            chosen |= {name for name in rest if self._has_gappy_categories(name, places)}
        if not chosen:
            raise ValueError(f"found no column of numbers to fill among {listing(frame.columns)}")
        return [name for name in frame.columns if name in chosen and name not in labels]

    def has_categories(self, name: str, named: bool) -> bool:
        """Whether a column of values holds categories and not numbers, however badly written."""
        if name in self._declared or name in self.numeric:
            return name in self._declared
        column = self._frame[name]
        coded = categories.encode(column, self._markers)
        return named or (
            name not in self._with_units and categories.looks_like_categories(column, *coded)
        )

    def _has_gappy_categories(self, name: str, places: list[tuple[np.ndarray, int]]) -> bool:
        column = self._frame[name]
        if name not in self._declared and (
            name in self.numeric
            or not is_text(column)
            or self._sample[name].astype(str).nunique() > _SAMPLE_ROWS // 4
            or self._are_dates(name)
        ):
            return False
        codes, found = categories.encode(column, self._markers)
        known = ~np.isnan(codes)
        return (
            not known.all()
            and categories.looks_like_categories(column, codes, found)
            and not any(is_determined(codes[known], rows[known], size) for rows, size in places)
        )

    def _cells(self, name: str) -> pa.Array:
        return tidy(encode(as_text(self._frame[name]))[1].cast(pa.string()))

    def _are_dates(self, name: str) -> bool:
        return looks_like_dates(distinct(self._sample[name])[1].dropna())

    def _told_apart(self, names: Sequence[str]) -> int:
        if not names:
            return 1
        codes = np.stack([self._codes(name) for name in names], axis=1)
        return number_groups(codes, (codes.max(axis=0) + 1).tolist(), range(len(names)))[1]

    def _codes(self, name: str) -> np.ndarray:
        if name not in self._encoded:
            codes, cells = distinct(self._frame[name])
            self._encoded[name] = pd.factorize(cells, use_na_sentinel=False)[0][codes]
        return self._encoded[name]

    def _spare_dates(self, dates: list[str]) -> list[str]:
        """Those that say the same as others, as the end of each period does beside its start."""
        kept, most = list(dates), self._told_apart(dates) if len(dates) > 1 else 0
        for name in dates[::-1]:
            rest = [other for other in kept if other != name]
            if rest and self._told_apart(rest) >= most:
                kept = rest
        return [name for name in dates if name not in kept]

    def _time_parts(self, names: list[str]) -> list[str]:
        """Columns such as year, day of year and hour, as far as they hold what their names say."""
        parts: list[str] = []
        for role, name in calendar_columns.time_columns(names).items():
            if not calendar_columns.holds_part(self._sample[name], role):
                break
            parts.append(name)
        if parts and name_key(parts[0]) in ("date", "yyyymmdd"):
            parts = parts if parts[0] in self._stamps or self._are_dates(parts[0]) else []
        # A last part that varies but adds nothing is a reading: "min" may be the least.
        while len(parts) > 1 and self._told_apart(parts[-1:]) > 1:
            if self._told_apart(parts) > self._told_apart(parts[:-1]):
                break
            if name_key(parts[-1]) in TIME_WORDS:
                break
            parts.pop()
        return parts if len(parts) > 1 else []

    def _needed(self, kept: list[str], time: list[str], whole: list[str]) -> list[str]:
        if not kept:
            return []
        codes = np.stack([self._codes(name) for name in kept], axis=1)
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
                raise ValueError(f"cannot tell whether column {name!r} is labels; name the `modes`")
        return kept

    def _describes(self, name: str, places: list[tuple[np.ndarray, int]]) -> bool:
        if name_key(name) in TIME_WORDS[:-1] or is_identifier(name):
            return name in self._whole
        if not places:
            return False
        codes, cells = distinct(self._frame[name])
        return not is_blank(cells).any() and any(is_determined(codes, *place) for place in places)


def _is_year(name: str) -> bool:
    return re.fullmatch(DRESSED_YEAR, name) is not None
