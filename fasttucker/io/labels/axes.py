"""Labels: the map between a mode's rows and what the user calls them."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, NewType, get_args

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.checks import MAX_MODE_SIZE, check_whole
from fasttucker.io.labels import parsing
from fasttucker.io.text.cells import distinct, is_text
from fasttucker.io.text.numbers import decimal_places, spell_numbers
from fasttucker.io.time import calendars, parts
from fasttucker.io.time.formats import Complaint, spell_dates
from fasttucker.io.time.grid import TimeGrid, as_numbers, find_grid, without_strays

Kind = Literal["index", "text", "number", "date", "duration"]
# Both can be whole numbers, so only their types tell station 3 from the station in row 3.
Labels = NewType("Labels", pd.Index)
Rows = NewType("Rows", np.ndarray)

MAX_NEW_STEPS = 100_000
# This many of the last labels show how an axis goes on.
RECENT = 32
_PLAIN = (
    *("name", "kind", "columns", "time", "even", "day_first", "case_sensitive", "of_columns"),
    *("given", "calendar"),
)
_WORDS = r"(?:[^\W\d_][^\W\dA-Z_]{3,}|[A-Z]{5,})(?:[\W_].*)?"


@dataclass(frozen=True, eq=False)
class Axis:
    """One mode. Row i is called `labels[i]`; the labels of kind "index" just count.

    `columns` spell a label in a table. A regular time axis has a label for each step of its `grid`,
    and on an `even` one no label lies between steps. An axis `of_columns` names value columns.
    `given` has the rows in the order of the array or wide table that was read, if that differs.
    Dates in a climate model's `calendar` are numbers, of seconds.
    """

    name: str
    kind: Kind
    labels: Labels
    columns: tuple[str, ...] = ()
    time: bool = False
    even: bool = True
    day_first: bool | None = None
    case_sensitive: bool = False
    of_columns: bool = False
    grid: TimeGrid | None = None
    given: Rows | None = None
    calendar: str | None = None

    @classmethod
    def counting(cls, mode: int, size: int, start: int = 0) -> "Axis":
        return cls(f"mode{mode}", "index", Labels(pd.RangeIndex(start, start + size)))

    @classmethod
    def of_variables(cls, name: str, names: list[str]) -> "Axis":
        labels = Labels(pd.Index(names, dtype=object))
        return cls(name, "text", labels, (name,), case_sensitive=True, of_columns=True)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def regular(self) -> bool:
        """Whether it is known which steps there are."""
        return bool(self.grid) or self.kind in ("index", "text") or len(self) < 2

    @property
    def positions(self) -> np.ndarray:
        """Where each row lies along the axis, with the usual distance between rows as 1."""
        if self.even or len(self) < 2:
            return np.arange(len(self), dtype=np.float64)
        places = as_numbers(self.labels)
        distances = (places - places[0]).astype(np.float64)
        return distances / np.median(np.diff(distances))

    @cached_property
    def body(self) -> slice:
        """The rows, less those of any stray times at the ends."""
        return slice(0, len(self)) if self.even or not self.time else without_strays(self.labels)

    def given_as(self, rows: Rows) -> "Axis":
        """This axis, knowing the order in which its rows came."""
        same = len(rows) == len(self) and bool(np.all(rows[1:] > rows[:-1]))
        return self if same else replace(self, given=Rows(rows.astype(np.int32)))

    def extended(self, steps: int) -> Labels:
        """The labels of the next steps. Irregular times go on at their usual distance."""
        check_whole("steps", steps, 1, max(MAX_NEW_STEPS, len(self)))
        labels = self.labels[self.body]
        if self.kind == "index":
            return Labels(pd.RangeIndex(labels[-1] + 1, labels[-1] + 1 + steps))
        if self.grid:
            return Labels(self.grid.following(labels, steps))
        if self.kind == "text" or len(labels) < 2:
            raise ValueError(f"cannot tell which {self.name!r} comes after {labels[-1]!s}")
        gaps = (labels[1:] - labels[:-1])[-RECENT:].sort_values()
        return Labels(labels[-1] + gaps[[len(gaps) // 2] * steps] * np.arange(1, steps + 1))

    def rows_of(self, labels: Labels) -> Rows:
        """The row of each of some labels of this axis's kind, or -1."""
        if self.kind == "date" or (self.kind == "number" and self.time):
            # They are sorted, and a search needs no table of all the labels.
            own = as_numbers(self.labels)
            asked = as_numbers(labels)
            rows = np.searchsorted(own, asked).clip(max=len(own) - 1)
            return Rows(np.where(own[rows] == asked, rows, -1))
        rows = self.labels.get_indexer(labels)
        if self.kind == "text" and (rows < 0).any():
            keys = parsing.text_keys(labels[rows < 0], self.case_sensitive)
            rows[rows < 0] = self._rows_by_key.reindex(keys, fill_value=-1)
        return Rows(rows)

    def read(self, cells: pd.DataFrame, complain: Complaint) -> Labels:
        """Tidy cells as labels of this axis's kind."""
        column = cells.iloc[:, 0]
        every = np.ones(len(cells), bool)
        if self.kind == "text":
            return Labels(parsing.read_text(column))
        if self.calendar:
            return Labels(calendars.to_seconds(column, self.calendar))
        if self.kind == "duration":
            durations = pd.TimedeltaIndex(pd.to_timedelta(column, errors="coerce"))
            if (wrong := np.logical_or(durations.isna(), column.dtype.kind in "iuf")).any():
                raise complain(wrong, "is not a duration")
            return Labels(durations.as_unit("us"))
        if self.kind == "date":
            if (found := parsing.read_dates(cells, True, self.day_first, complain)) is None:
                raise complain(every, f"is not a label of {self.name!r}, which holds dates")
            zone = getattr(self.labels, "tz", None)
            if (found[0].tz is None) != (zone is None):
                problem = "has a time zone, unlike" if found[0].tz else "lacks the time zone of"
                raise complain(every, f"{problem} the fitted labels")
            return Labels(found[0].tz_convert(zone) if zone else found[0])
        if not (numeric := parsing.is_number(column, self.time or self.kind == "index")).all():
            raise complain(~numeric, f"is not a label of {self.name!r}, which holds numbers")
        return Labels(parsing.read_numbers(column))

    def parse(self, frame: pd.DataFrame) -> Labels:
        """Each line's label."""
        codes, cells, complain = parsing.distinct_lines(frame)
        return Labels(self.read(cells, complain)[codes])

    def snap(self, labels: Labels) -> Labels:
        """Times that are a little early or late, as the steps that they stand for."""
        if not self.grid:
            return labels
        # A label of the axis may lie off its step, if it was saved so.
        return Labels(labels.where(self.rows_of(labels) >= 0, self.grid.snap(labels)))

    def locate(self, frame: pd.DataFrame, ahead: bool = False, unknown: bool = False) -> Rows:
        """The row that each line of this axis's columns names, or `ahead` a later step's.

        With `unknown`, a label that was never seen gets -1, unless it is a time or a position.
        """
        codes, cells, complain = parsing.distinct_lines(frame)
        labels = self.snap(self.read(cells, complain))
        rows = self.rows_of(labels)
        if self.kind == "text" and (rows < 0).any():
            # A word is the same word in any case, though a code such as aB or CO is not.
            alike = replace(self, case_sensitive=False).rows_of(labels)
            words = np.asarray(self.labels[alike].str.fullmatch(_WORDS), bool)
            rows = Rows(np.where((rows < 0) & words, alike, rows))
        if ahead and (rows < 0).any() and self.kind != "text" and len(self) > 1:
            later = self._steps_up_to(labels.max()).get_indexer(labels)
            rows = Rows(np.where((rows < 0) & (later >= 0), len(self) + later, rows))
        if (rows < 0).any() and self.kind == "index":
            problem = f"is out of range for {self.name}, {self.labels[0]} to {self.labels[-1]}"
            raise IndexError(*complain(rows < 0, problem).args)
        if (rows < 0).any() and (self.time or not unknown):
            raise complain(
                rows < 0,
                f"is not a label of {self.name!r} that was seen in fitting"
                + f", or one of the next {MAX_NEW_STEPS:,} steps" * ahead,
            )
        return Rows(rows[codes])

    def spell(self, labels: Labels, like: pd.DataFrame, frame: pd.DataFrame) -> dict[str, Any]:
        """Cells for steps that `frame` has no line for, in the style of the lines `like`."""
        name = self.columns[0]
        if isinstance(labels, pd.DatetimeIndex):
            if len(self.columns) > 1:
                return parts.separate(labels, frame[list(self.columns)], like, self.day_first)
            return {name: spell_dates(labels, like[name], frame[name], self.day_first)}
        if self.calendar:
            return {name: calendars.from_seconds(labels, self.calendar, like[name].iloc[0])}
        if not is_text(like[name]):
            return {name: labels}
        if self.kind == "duration":
            return {name: labels.astype(str) if isinstance(like[name].iloc[0], str) else labels}
        numbers = labels.to_numpy(np.float64)
        seen = distinct(frame[name])[1]
        places = decimal_places(np.append(self.labels.to_numpy(np.float64), numbers.round(9)))
        text = spell_numbers(numbers, places, "," if seen.str.contains(",").any() else ".")
        padded = seen[seen.str.match(r"0\d")]
        return {name: text.str.pad(len(padded.iloc[0]), fillchar="0") if len(padded) else text}

    def state(self) -> dict[str, Any]:
        """JSON values, and arrays under "labels" and perhaps "given", for a model file."""
        zone = getattr(self.labels, "tz", None)
        return {name: getattr(self, name) for name in _PLAIN} | {
            "labels": _label_array(self.kind, self.labels),
            "zoned": zone is not None,
            "zone": zone and pa.array(self.labels[:0]).type.tz,
            "grid": self.grid and asdict(self.grid),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Axis":
        """Version 1 of the model file lacks some fields, and version 2 has no grid."""
        labels = Labels(_labels(state))
        plain = {name: state.get(name) for name in _PLAIN} | {"columns": tuple(state["columns"])}
        axis = cls(labels=labels, **plain)  # type: ignore[arg-type]
        names = [axis.name, *axis.columns, *(labels if axis.kind == "text" else ())]
        if not labels.is_unique or not all(isinstance(name, str) for name in names):
            raise ValueError("a mode's labels are repeated or malformed")
        if axis.given is not None and not 0 <= axis.given.min() <= axis.given.max() < len(labels):
            raise ValueError("a mode's order does not fit its labels")
        grid = state.get("grid") and TimeGrid(**state["grid"])
        if "grid" not in state and axis.time and axis.kind not in ("index", "text"):
            closed, offset = (state.get("step") or [(), 0])[-2:]
            grid = find_grid(recent := labels[axis.body][-RECENT:], axis.calendar, offset)
            grid = grid and replace(grid, closed=closed or grid.closed)
            if grid and not state["regular"] and len(grid.absent(recent, MAX_NEW_STEPS)[0]):
                grid = None  # The model has no rows for its steps.
        if grid and not grid.step > 0:
            raise ValueError("a mode's step is of no known kind")
        return replace(axis, grid=grid)

    def _steps_up_to(self, label: Any) -> Labels:
        count = 1
        while (steps := self.extended(count))[-1] < label and count < MAX_NEW_STEPS:
            count = min(16 * count, MAX_NEW_STEPS)
        return steps

    @cached_property
    def _rows_by_key(self) -> pd.Series:
        keys = parsing.text_keys(self.labels, self.case_sensitive)
        return pd.Series(np.arange(len(self)), keys)[~keys.duplicated(keep=False)]


def is_even(labels: pd.Index) -> bool:
    gaps = np.diff(as_numbers(labels))
    return bool(np.allclose(gaps, gaps[:1], rtol=1e-9, atol=0))


def _label_array(kind: Kind, labels: Labels) -> np.ndarray:
    if kind == "text":
        return np.frombuffer(json.dumps(labels.tolist()).encode(), np.uint8)
    if kind == "index":
        return np.array([labels[0], len(labels)], np.int64)
    return labels.to_numpy() if kind == "number" else as_numbers(labels)


def _labels(state: dict[str, Any]) -> pd.Index:
    kind = state["kind"]
    array = state["labels"]
    if kind not in get_args(Kind) or array.ndim != 1:
        raise ValueError("a mode is of no known kind")
    if kind == "text":
        return pd.Index(json.loads(array.tobytes()), dtype=object)
    if kind == "date":
        moments = pd.DatetimeIndex(array.astype("M8[us]"), tz="UTC" if state["zoned"] else None)
        return moments.tz_convert(state["zone"]) if state.get("zone") else moments
    if kind == "duration":
        return pd.TimedeltaIndex(array.astype("m8[us]"))
    if kind == "index":
        start, size = array.tolist()
        return pd.RangeIndex(start, start + min(size, MAX_MODE_SIZE))
    return pd.Index(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
