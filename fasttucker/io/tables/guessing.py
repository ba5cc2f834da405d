"""Finding a table's labels when the user has not named the columns."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fasttucker.io.gaps import number_groups
from fasttucker.io.labels import calendar_columns
from fasttucker.io.labels.names import TIME_WORDS, is_identifier, time_rank
from fasttucker.io.options import ReadOptions
from fasttucker.io.tables.contents import Contents
from fasttucker.io.text.cells import (
    distinct,
    listing,
    name_key,
)
from fasttucker.io.text.numbers import parse_numbers

_ZONE = r"tz|tz cd|time ?zone"
_FEWEST_PLACES = 12
_MOST_NUMBER_LABELS = 8
# A column of numbers is taken for labels only if it tells this share of the rows apart.
_CLEARLY_LABELS = 0.25


class Guess(Contents):
    """Which columns are labels, on top of which could be values."""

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
            if 10 * self._told_apart(words) < len(self._frame) and all(map(self._is_trait, words)):
                words = words if any(map(is_identifier, whole)) or whole == others[:-1] else []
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
        if re.sub(r"\d+", "", name) == re.sub(r"\d+", "", self._frame.columns[1]):
            return []  # One of several like series.
        places = parse_numbers(self._frame[[name]], ReadOptions(missing=self._markers))[0]
        steps = np.diff(places[:, 0])
        one_way = np.all(steps > 0) or np.all(steps < 0)
        return [name] if one_way and not np.allclose(steps, steps[0], rtol=1e-6, atol=0) else []

    def _is_trait(self, name: str) -> bool:
        """Whether names fall on the rows in no order, as those of series would not."""
        codes = self._codes(name)
        lag = codes.max() + 1
        repeats = max(np.mean(codes[1:] == codes[:-1]), np.mean(codes[lag:] == codes[:-lag]))
        return name in self._declared or (repeats < 0.9 and not is_identifier(name))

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
