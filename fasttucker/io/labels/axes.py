"""Labels: the map between a mode's rows and what the user calls them."""

import calendar
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.data.groups import flat_keys
from fasttucker.io.labels import calendar_columns, steps
from fasttucker.io.options import ReadOptions
from fasttucker.io.text.cells import as_text, cell_error, distinct, first_rows, is_text, matches
from fasttucker.io.text.dates import Complaint, parse_dates, spell_dates, wall_clock
from fasttucker.io.text.numbers import decimal_places, spell_numbers

Kind = Literal["index", "text", "number", "date"]

# From coarse to fine.
TIME_WORDS = (
    *("year", "quarter", "month", "week", "date", "day", "datetime", "timestamp", "period"),
    *("hour", "minute", "second", "time", "timestep", "step", "slot", "t"),
)
_CALENDAR_NAMES = [
    [name.lower() for name in names if name]
    for names in (calendar.month_name, calendar.month_abbr, calendar.day_name, calendar.day_abbr)
]


@dataclass(frozen=True, eq=False)
class Axis:
    """One mode. Row i is called `labels[i]`; the labels of kind "index" just count.

    `columns` spell a label in a table. A `regular` time axis has a label for each step, and on an
    `even` one no label lies between steps. The labels of an axis `of_columns` name value columns.
    """

    name: str
    kind: Kind
    labels: pd.Index
    columns: tuple[str, ...] = ()
    time: bool = False
    regular: bool = False
    even: bool = True
    day_first: bool | None = None
    case_sensitive: bool = False
    of_columns: bool = False

    @classmethod
    def counting(cls, mode: int, size: int, start: int = 0) -> "Axis":
        return cls(f"mode{mode}", "index", pd.RangeIndex(start, start + size), regular=True)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def positions(self) -> np.ndarray:
        """Where each row lies along the axis, with the usual distance between rows as 1."""
        if self.even or len(self) < 2:
            return np.arange(len(self), dtype=np.float64)
        places = self.labels.to_numpy("M8[us]" if self.kind == "date" else np.float64)
        distances = (places - places[0]).astype(np.float64)
        return distances / np.median(np.diff(distances))

    def locate(self, frame: pd.DataFrame) -> np.ndarray:
        """The row that each line of this axis's columns names."""
        codes, cells, complain = _distinct_lines(frame)
        rows = self.find(cells, complain)
        if (rows < 0).any() and self.kind == "index":
            problem = f"is out of range for {self.name}, {self.labels[0]} to {self.labels[-1]}"
            raise IndexError(*complain(rows < 0, problem).args)
        if (rows < 0).any():
            raise complain(rows < 0, f"is not a label of {self.name!r} that was seen in fitting")
        return rows[codes]

    def find(self, cells: pd.DataFrame, complain: Complaint) -> np.ndarray:
        """The row of each of some tidy labels, or -1."""
        column = cells.iloc[:, 0]
        labels: pd.Index | None
        if self.kind == "text":
            return self._keys.get_indexer(_text_keys(column, self.case_sensitive))
        if self.kind == "date":
            found = _read_dates(cells, True, self.day_first, complain)
            labels = found and found[0]
            if found and (found[0].tz is None) != (getattr(self.labels, "tz", None) is None):
                problem = "has a time zone, unlike" if found[0].tz else "lacks the time zone of"
                raise complain(np.ones(len(cells), bool), f"{problem} the fitted labels")
            return np.full(len(cells), -1) if labels is None else self.labels.get_indexer(labels)
        numeric = _is_number(column, self.time or self.kind == "index")
        rows = np.full(len(cells), -1)
        rows[numeric] = self.labels.get_indexer(_read_numbers(column[numeric]))
        return rows

    def spell(self, rows: np.ndarray, like: pd.DataFrame, frame: pd.DataFrame) -> dict[str, Any]:
        """Cells for steps that `frame` has no line for, in the style of the lines `like`."""
        labels, name = self.labels[rows], self.columns[0]
        if isinstance(labels, pd.DatetimeIndex):
            if len(self.columns) > 1:
                return calendar_columns.separate(labels, like, frame, self.day_first)
            return {name: spell_dates(labels, like[name], frame[name], self.day_first)}
        if not is_text(like[name]):
            return {name: labels}
        numbers, seen = labels.to_numpy(np.float64), distinct(frame[name])[1]
        places = decimal_places(self.labels.to_numpy(np.float64))
        text = spell_numbers(numbers, places, "," if seen.str.contains(",").any() else ".")
        padded = seen[seen.str.match(r"0\d")]
        return {name: text.str.pad(len(padded.iloc[0]), fillchar="0") if len(padded) else text}

    @cached_property
    def _keys(self) -> pd.Index:
        return _text_keys(self.labels.to_series(), self.case_sensitive)


def time_rank(name: str) -> int | None:
    """A name's place in `TIME_WORDS`, if it is called like a time."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    ranks = [TIME_WORDS.index(word) for word in words if word in TIME_WORDS]
    return min(ranks) if ranks and (words == ["t"] or set(words) & set(TIME_WORDS[:-1])) else None


def build_axis(
    frame: pd.DataFrame,
    layout: ReadOptions,
    time: bool | None,
    encoded: tuple[np.ndarray, pd.Series] | None = None,
) -> tuple[Axis, np.ndarray]:
    """The axis that some columns spell, and each line's row on it.

    `time` says whether the axis is time, if the user did. `encoded` is a lone column's `distinct`.
    """
    name = "+".join(frame.columns)
    codes, cells, complain = _distinct_lines(frame, encoded)
    column = cells.iloc[:, 0]
    called_time = time or (time is None and time_rank(name) is not None)
    axis = Axis(name, "text", pd.Index([]), tuple(frame.columns), day_first=layout.day_first)
    if dates := _read_dates(cells, called_time, layout.day_first, complain):
        rows, labels = pd.factorize(dates[0], sort=True)
        axis = replace(axis, kind="date", labels=labels, time=time is not False, day_first=dates[1])
    elif (numeric := _is_number(column, called_time)).all() and _are_quantities(
        column, called_time
    ):
        rows, labels = pd.factorize(_read_numbers(column), sort=True)
        years = labels.dtype.kind == "i" and labels.min() >= 1800 and labels.max() <= 2100
        is_time = called_time or (time is None and years and not is_identifier(name))
        axis = replace(axis, kind="number", labels=labels, time=bool(is_time))
    elif called_time and numeric.mean() > 0.5:
        raise complain(~numeric, "is not a number, as the column's other labels are")
    else:
        rows, labels, in_calendar = _sorted_text(column, layout.case_sensitive)
        axis = replace(axis, labels=labels, time=bool(time) or (time is None and in_calendar))
        return replace(axis, case_sensitive=layout.case_sensitive), rows.astype(np.int32)[codes]
    if axis.time:
        axis, rows = _with_missing_steps(axis, rows, cells)
    else:
        axis = replace(axis, even=len(np.unique(np.diff(axis.labels.to_numpy()))) < 2)
    return axis, rows.astype(np.int32)[codes]


def is_identifier(name: str) -> bool:
    words = r"id|code|no|nr|station|site|sensor|location|user|item|zone|device|subject|[ijk]|mode\d"
    return bool(re.search(rf"(?i)(^|[\W_])({words})$|(?-i:[a-z]I[dD]$)", name.strip()))


def _distinct_lines(
    frame: pd.DataFrame, encoded: tuple[np.ndarray, pd.Series] | None = None
) -> tuple[np.ndarray, pd.DataFrame, Complaint]:
    if frame.shape[1] == 1:
        codes, column = encoded or distinct(frame.iloc[:, 0])
        cells = column.to_frame()
    else:
        parts = [distinct(column) for _, column in frame.items()]
        keys = flat_keys(np.stack([part[0] for part in parts], 1), [len(p[1]) for p in parts])
        codes, lines = pd.factorize(keys)
        cells = frame.iloc[first_rows(codes, len(lines))]

    def complain(bad: np.ndarray, problem: str) -> ValueError:
        row = int(np.argmax(bad[codes]))
        line = " ".join(str(column.iloc[row]) for _, column in frame.items())
        cell = pd.Series(line, index=frame.index[[row]], name="+".join(frame.columns))
        return cell_error(cell, 0, problem)

    return codes, cells, complain


def _read_dates(
    cells: pd.DataFrame, is_time: bool, day_first: bool | None, complain: Complaint
) -> tuple[pd.DatetimeIndex, bool | None] | None:
    if cells.shape[1] > 1:
        return calendar_columns.combine(cells, day_first)
    return parse_dates(cells.iloc[:, 0], is_time, day_first, complain)


def _is_number(cells: pd.Series, padded: bool) -> np.ndarray:
    """Outside of time, 007 is a name and not the number 7."""
    if not is_text(cells):
        real = cells.dtype.kind in "if" or (cells.dtype.kind == "u" and cells.max() < 2**63)
        return np.isfinite(cells.to_numpy()) if real else np.zeros(len(cells), bool)
    whole = r"\d{1,18}" if padded else r"0|[1-9]\d{0,17}"
    return matches(as_text(cells), rf"-?(?:{whole})(?:[.,]\d+)?")


def _read_numbers(cells: pd.Series) -> pd.Index:
    if is_text(cells):
        text = pc.replace_substring(as_text(cells), ",", ".")
        whole = not pc.any(pc.match_substring(text, ".")).as_py()
        cells = text.cast(pa.int64() if whole else pa.float64()).to_pandas()
    numbers = cells.to_numpy()
    if numbers.dtype.kind != "f" or np.all((numbers == numbers.round()) & (abs(numbers) < 2**53)):
        return pd.Index(numbers.astype(np.int64))
    # Through text, so that a float32 0.1 is the label 0.1.
    return pd.Index((numbers.astype(str) if numbers.itemsize < 8 else numbers).astype(np.float64))


def _are_quantities(cells: pd.Series, is_time: bool) -> bool:
    """Sections 1.1 and 1.10 are two names, though they are one number."""
    if is_time or not is_text(cells):
        return True
    return _read_numbers(cells).nunique() == cells.str.replace(r"[.,]0+$", "", regex=True).nunique()


def _text_keys(cells: pd.Series, case_sensitive: bool) -> pd.Index:
    if cells.dtype.kind == "f" and np.all(cells == cells.round()):
        cells = cells.astype(np.int64)
    text = pc.fill_null(as_text(cells), "")
    keys = text if case_sensitive else pc.utf8_rtrim(pc.utf8_lower(text), ".\0")
    return pd.Index(keys.to_numpy(), dtype=object)


def _sorted_text(cells: pd.Series, case_sensitive: bool) -> tuple[np.ndarray, pd.Index, bool]:
    """Merge spellings and sort the labels, so that the order of the lines does not matter."""
    codes, keys = pd.factorize(_text_keys(cells, case_sensitive))
    lowered = keys.str.lower()
    names = next((names for names in _CALENDAR_NAMES if lowered.isin(names).all()), None)
    if names and len(keys) > 2:
        order = np.argsort([names.index(key) for key in lowered])
    else:
        # Padding the digits puts "s2" before "s10".
        padded = pc.replace_substring_regex(pa.array(keys), r"(\d+)", "0" * 12 + r"\1")
        natural = pc.replace_substring_regex(padded, r"0*(\d{13,})", r"\1")
        keyed = pa.table({"natural": natural, "key": pa.array(keys)})
        order = pc.sort_indices(keyed, [("natural", "ascending"), ("key", "ascending")]).to_numpy()
    spellings = as_text(cells).take(first_rows(codes, len(keys))[order])
    labels = pd.Index(spellings.to_numpy(), dtype=object)
    return np.argsort(order)[codes], labels, bool(names and len(keys) > 2)


def _with_missing_steps(
    axis: Axis, rows: np.ndarray, cells: pd.DataFrame
) -> tuple[Axis, np.ndarray]:
    labels = axis.labels
    if isinstance(labels, pd.DatetimeIndex):
        spelled = cells.iloc[first_rows(rows, len(labels)), 0]
        wall = wall_clock(spelled, labels) if steps.spans_days(labels) else None
        found = steps.missing_moments(labels, wall)
    else:
        found = steps.missing_numbers(labels)
    if found is None:
        return replace(axis, even=False), rows
    shift = np.searchsorted(found.before, np.arange(len(labels)))
    labels = labels.append(found.labels).sort_values()
    return replace(axis, labels=labels, regular=True, even=found.even), rows + shift[rows]
