"""What each of a table's columns holds. Every column is typed once, from a sample of its rows."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from fasttucker.data.groups import flat_keys
from fasttucker.io.text import categories
from fasttucker.io.text.cells import (
    all_text,
    as_text,
    cell_codes,
    distinct,
    matches,
    name_key,
    tidy,
)
from fasttucker.io.text.names import is_identifier
from fasttucker.io.text.numbers import ANY_NUMBER, FLAG, LIMIT, is_missing_text
from fasttucker.io.time.formats import looks_like_dates

_ROW_NUMBERS = r"Unnamed: \d+|__index_level_\d+__"
_WITH_UNIT = r"[$€£¥] ?-?[\d.,]+|-?[\d.,]+(?: ?[%°€]| [\pLµ])[\pL\d/]{0,6}"
_STAMP = r"(1[89]|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}"
# A blank in such a column says that there was nothing to remark.
_REMARKS = r"(.*\W)?(flags?|qc|qa|quality|cd|attributes?|remarks?|comments?|notes?|units?|tz)"
_SAMPLE_ROWS = 200


class Columns:
    """The attributes below name the columns of each type, in the table's order.

    A `quick` sample is the first rows, since picking rows from an Arrow column copies all of it.

    Attributes:
        numeric: Mostly numbers. `numbers` leaves out row numbers and `stamps`, dates in digits.
        whole: Whole numbers, with no gaps.
        gappy: With gaps.
        with_units: Numbers that are written with their unit.
    """

    def __init__(
        self, frame: pd.DataFrame, markers: Sequence[str] = (), quick: bool = False
    ) -> None:
        self.frame = frame
        self.markers = markers
        self.sample = sample = (
            frame.iloc[:_SAMPLE_ROWS] if quick else frame.iloc[:: len(frame) // _SAMPLE_ROWS + 1]
        )
        self.codes = cache(lambda name: cell_codes(frame[str(name)]) + 1)
        self.are_dates = cache(self._are_dates)
        self._counts = {frozenset[str](): 1}
        # All are matched at once, as there may be thousands.
        cells = tidy(all_text(sample).combine_chunks().fill_null(""))

        def count(found: np.ndarray) -> np.ndarray:
            return found.reshape(frame.shape[1], -1).sum(axis=1)

        def columns(chosen: np.ndarray) -> dict[str, None]:
            return dict.fromkeys(frame.columns[chosen])

        known = count(~is_missing_text(cells, markers))
        is_number = matches(cells, f"({LIMIT})?({ANY_NUMBER})({FLAG})?")
        numbers = count(is_number)
        whole = count(matches(cells, r"-?\d+(\.0)?"))
        identifiers = frame.columns.map(is_identifier).to_numpy(bool)
        # Identifiers, and codes such as 007, are text if they are only partly numbers.
        codes = (count(matches(cells, r"0\d+")) > 0) & (numbers < known)
        codes |= identifiers & (numbers < known - 1)
        kinds = np.array([dtype.kind for dtype in frame.dtypes])
        durations = (kinds == "m") & (known < len(sample))
        self.numeric = columns(((2 * numbers >= known) & ~codes & (kinds != "b")) | durations)
        self.stamps = columns((count(matches(cells, _STAMP)) >= 0.9 * len(sample)) & ~identifiers)
        self.gappy = columns(known < len(sample) - 1)
        # One stray cell, such as "Total", does not make labels into measurements.
        self.whole = columns((whole == numbers) & (whole >= max(len(sample) - 1, 1)))
        self.with_units = columns(2 * count(matches(cells, _WITH_UNIT) & ~is_number) > known)
        self.numbers = [
            name
            for name in self.numeric
            if name not in self.stamps and not re.fullmatch(_ROW_NUMBERS, name)
        ]

    def count(self, *names: str) -> int:
        """How many rows these columns tell apart."""
        if (key := frozenset(names)) not in self._counts:
            codes = np.array([self.codes(name) for name in names]).T
            self._counts[key] = len(pd.unique(flat_keys(codes, (codes.max(axis=0) + 1).tolist())))
        return self._counts[key]

    def _are_dates(self, name: str) -> bool:
        if name in self.numeric:
            return name in self.stamps
        return looks_like_dates(self.sample[name].dropna())

    def are_categories(self, name: str) -> bool:
        """Whether a column is a few names that recur, as free text, IDs and flags are not."""
        column = self.frame[name]
        declared = categories.is_declared(column.dtype)
        if not declared and (
            name in self.numeric
            or name in self.with_units
            or is_identifier(name)
            or is_remark(name)
            or cell_codes(self.sample[name]).max() >= 32
            or self.are_dates(name)
        ):
            return False
        codes, found = categories.encode(column, self.markers)
        known = int(np.sum(~np.isnan(codes)))
        if declared:
            return 0 < len(found) <= max(32, known // 50)
        recur = 1 < len(found) <= min(32, known / 4)
        return recur and 2 * known >= len(codes) and max(map(len, found)) <= 40

    def has_gaps(self, name: str) -> bool:
        column = self.frame[name]
        if name in self.numeric:
            return bool(
                is_missing_text(as_text(distinct(column)[1]).fill_null(""), self.markers).any()
            )
        return bool(np.isnan(categories.encode(column, self.markers)[0]).any())


def is_remark(name: str) -> bool:
    return re.fullmatch(_REMARKS, name_key(name)) is not None
