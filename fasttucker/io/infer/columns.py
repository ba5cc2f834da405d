"""What each of a table's columns holds. Every column is typed once, from a sample of its rows."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.groups import count_groups
from fasttucker.io.text import (
    ANY_NUMBER,
    FLAG,
    LIMIT,
    NOT_AVAILABLE,
    categories,
    cell_codes,
    distinct,
    is_identifier,
    matches,
    name_key,
    tidy,
)
from fasttucker.io.time.formats import looks_like_dates

_ROW_NUMBERS = r"Unnamed: \d+|__index_level_\d+__"
_WITH_UNIT = r"[$€£¥] ?-?[\d.,]+|-?[\d.,]+(?: ?[%°€]| [\pLµ])[\pL\d/]{0,6}"
_STAMP = r"(1[89]|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}"
# A blank in such a column says that there was nothing to remark.
_REMARKS = r"(.*\W)?(.*flags?|qc|qa|quality|cd|attributes?|remarks?|comments?|notes?|units?|tz)"
_SAMPLE_ROWS = 200


class Columns:
    """The attributes below name the columns of each type, in the table's order.

    A `quick` sample is the first rows, since picking rows from an Arrow column copies all of it.

    Attributes:
        numeric: Mostly numbers. `numbers` leaves out row numbers and `stamps`, dates in digits.
        whole: Whole numbers, with no gaps.
        gappy: With gaps.
        switches: True or false throughout, but for the marks of an earlier run.
        with_units: Numbers that are written with their unit.
    """

    def __init__(
        self, frame: pd.DataFrame, markers: Sequence[str] = (), quick: bool = False
    ) -> None:
        self.frame = frame
        self.markers = markers
        rows = slice(_SAMPLE_ROWS) if quick else slice(0, None, len(frame) // _SAMPLE_ROWS + 1)
        self.sample = sample = frame.iloc[rows]
        self.codes = cache(lambda name: cell_codes(frame[str(name)]) + 1)
        self.are_dates = cache(self._are_dates)
        self._count = cache(self._count_rows)
        # All are matched at once, as there may be thousands.
        cells = tidy(sample)
        names = frame.columns.astype(object)

        def count(pattern: str, exact: Any = ()) -> np.ndarray:
            return matches(cells, pattern, exact).reshape(len(names), -1).sum(1)

        known = len(sample) - count(NOT_AVAILABLE, markers)
        number = f"({LIMIT})?({ANY_NUMBER})({FLAG})?"
        numbers = count(number)
        whole = count(r"-?\d+(\.0)?")
        identifiers = names.map(is_identifier).to_numpy(bool)
        # Identifiers, and codes such as 007, are text if they are only partly numbers.
        codes = (count(r"0\d+") > 0) & (numbers < known) | identifiers & (numbers < known - 1)
        kinds = np.array([dtype.kind for dtype in frame.dtypes])
        durations = (kinds == "m") & (known < len(sample))
        self.numeric = names[(2 * numbers >= known) & ~codes & (kinds != "b") | durations]
        self.stamps = names[(count(_STAMP) >= 0.9 * len(sample)) & ~identifiers]
        self.gappy = names[known < len(sample) - 1]
        # One stray cell, such as "Total", does not make labels into measurements.
        self.whole = names[(whole == numbers) & (whole >= max(len(sample) - 1, 1))]
        self.switches = names[(count("true|false") == len(sample)) & ~names.str.contains("_filled")]
        self.with_units = names[2 * (count(f"{number}|{_WITH_UNIT}") - numbers) > known]
        self.numbers = [
            name
            for name in self.numeric
            if name not in self.stamps and not re.fullmatch(_ROW_NUMBERS, name)
        ]

    def count(self, *names: str) -> int:
        """How many rows these columns tell apart."""
        return self._count(frozenset(names)) if names else 1

    def _count_rows(self, names: frozenset[str]) -> int:
        return count_groups([self.codes(name) for name in names])

    def _are_dates(self, name: str) -> bool:
        if name in self.numeric:
            return name in self.stamps
        return looks_like_dates(self.sample[name].dropna())

    def are_categories(self, name: str) -> bool:
        """Whether a column is a few names that recur, as free text, IDs and flags are not."""
        declared = categories.is_declared(self.frame[name])
        if not declared and (
            name in self.numeric
            or name in self.with_units
            or is_identifier(name)
            or is_remark(name)
            or cell_codes(self.sample[name]).max() >= 32
            or self.are_dates(name)
        ):
            return False
        codes, found = categories.encode(self.frame[name], self.markers)
        known = np.isfinite(codes).sum()
        if declared:
            return 0 < len(found) <= max(32, known // 50)
        recur = 1 < len(found) <= min(32, known / 4)
        return recur and 2 * known >= len(codes) and max(map(len, found)) <= 40

    def has_gaps(self, name: str) -> Any:
        if name in self.numeric:
            return matches(distinct(self.frame[name])[1], NOT_AVAILABLE, self.markers).any()
        return np.isnan(categories.encode(self.frame[name], self.markers)[0]).any()


def is_remark(name: str) -> bool:
    return re.fullmatch(_REMARKS, name_key(name)) is not None
