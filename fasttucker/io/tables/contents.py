"""What a table's columns hold, and so which of them are values."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io.gaps import is_determined
from fasttucker.io.labels.names import TIME_WORDS, is_identifier, time_rank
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
from fasttucker.io.text.numbers import ANY_NUMBER, FLAG, is_missing_text

_ROW_NUMBERS = r"Unnamed: \d+|__index_level_\d+__"
_WITH_UNIT = r"[$€£¥] ?-?[\d.,]+|-?[\d.,]+(?: ?[%°€]| [\pLµ])[\pL\d/]{0,6}"
_YEAR = r"(1[89]|20)\d\d"
_STAMP = r"(1[89]|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}"
_RECORD = r"record|recnbr|recno|row|index"
_SITE = r"lat(itude)?|lon(g|gitude)?|lng|elev(ation)?|alt(itude)?|height"
_SAMPLE_ROWS = 200


class Contents:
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

    def _describes(self, name: str, places: list[tuple[np.ndarray, int]]) -> bool:
        key = name_key(name)
        if key in TIME_WORDS[:-1] or is_identifier(name) or re.fullmatch(_RECORD, key):
            return name in self._whole
        if not places and re.fullmatch(_SITE, key):
            places = [(np.zeros(len(self._frame), np.int64), 1)]
        if not places:
            return False
        codes, cells = distinct(self._frame[name])
        return not is_blank(cells).any() and any(is_determined(codes, *place) for place in places)


def _is_year(name: str) -> bool:
    return re.fullmatch(DRESSED_YEAR, name) is not None
