"""Labels: the map between a mode's rows and what the user calls them."""

import json
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.checks import MAX_MODE_SIZE, check_whole
from fasttucker.io.text import (
    BadCells,
    as_text,
    decimal_places,
    distinct,
    distinct_lines,
    matches,
    spell_like,
    tidy,
)
from fasttucker.io.time import calendars, parts
from fasttucker.io.time.formats import shifted_alike
from fasttucker.io.time.grid import TimeGrid, as_numbers, find_grid, without_strays

MAX_NEW_STEPS = 100_000
# This many of the last labels show how an axis goes on.
RECENT = 32
_WORDS = r"(?-i:\pL[\p{Ll}\p{Lo}]{3,}|[A-Z]{5,})([^\pL\d].*)?"


@dataclass(frozen=True, eq=False)
class Axis:
    """One mode. Row i is called `labels[i]`; the labels of kind "index" just count.

    `columns` spell a label in a table. A regular time axis has a label for each step of its `grid`,
    and on an `even` one no label lies between steps. An axis `of_columns` names value columns.
    `given` has the rows in the order of the array or wide table that was read, if that differs.
    Dates in a climate model's `calendar` are numbers, of seconds.
    """

    name: str
    kind: Literal["index", "text", "number", "date", "duration"]
    labels: Any
    columns: tuple[str, ...] = ()
    time: bool = False
    even: bool = True
    day_first: bool | None = None
    case_sensitive: bool = False
    of_columns: bool = False
    grid: TimeGrid | None = None
    given: Any = None
    calendar: str | None = None

    @classmethod
    def counting(cls, name: str, size: int, start: int = 0, **more: Any) -> "Axis":
        return cls(name, "index", pd.RangeIndex(start, start + size), **more)

    @classmethod
    def of_variables(cls, name: str, names: Any) -> "Axis":
        labels = pd.Index([*map(str, names)], dtype=object)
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
        places = np.arange(len(self)) if self.even else as_numbers(self.labels)
        return (places - places[0]) / np.median(np.diff(places) if len(self) > 1 else 1)

    @cached_property
    def body(self) -> slice:
        """The rows, less those of any stray times at the ends."""
        may_stray = self.grid or (self.time and not self.even)
        return without_strays(self.labels) if may_stray else slice(0, len(self))

    def given_as(self, rows: np.ndarray) -> "Axis":
        """This axis, knowing the order in which its rows came."""
        same = np.array_equal(rows, np.arange(len(self)))
        return self if same else replace(self, given=rows.astype(np.int32))

    def extended(self, steps: int) -> Any:
        """The labels of the next steps. Irregular times go on at their usual distance."""
        check_whole("steps", steps, 1, max(MAX_NEW_STEPS, len(self)))
        labels = self.labels[self.body][-RECENT - 1 :]
        last = labels[-1]
        if self.kind == "index":
            return pd.RangeIndex(last + 1, last + 1 + steps)
        if self.grid:
            return self.grid.following(labels, steps)
        if self.kind == "text" or len(labels) < 2:
            raise ValueError(f"cannot tell which {self.name!r} comes after {last!s}")
        gaps = (labels[1:] - labels[:-1]).sort_values()
        return last + gaps[[len(gaps) // 2] * steps] * np.arange(1, steps + 1)

    def rows_of(self, labels: Any) -> np.ndarray:
        """The row of each of some labels of this axis's kind, or -1."""
        if self.time and self.kind != "text":
            # They are sorted, and a search needs no table of all the labels.
            own, asked = map(as_numbers, (self.labels, labels))
            rows = own[:-1].searchsorted(asked)
            return np.where(own[rows] == asked, rows, -1)
        rows = self.labels.get_indexer(labels)
        if self.kind == "text" and -1 in rows:
            keys = text_keys(labels[rows < 0], self.case_sensitive)
            rows[rows < 0] = self._rows_by_key.reindex(keys, fill_value=-1)
        return rows

    def read(self, cells: pd.DataFrame) -> Any:
        """Distinct lines as labels of this axis's kind. Times are moved to their steps."""
        column = cells.iloc[:, 0]
        if self.kind == "text":
            return read_text(column)
        if self.calendar:
            return self.snap(calendars.to_seconds(column, self.calendar))
        if self.kind == "duration":
            durations = pd.TimedeltaIndex(pd.to_timedelta(column, errors="coerce"))
            if durations.hasnans or column.dtype.kind in "iuf":
                raise BadCells(durations.isna(), "is not a duration")
            return self.snap(durations.as_unit("us"))
        if self.kind == "date":
            if not (found := parts.read_dates(cells, True, self.day_first)):
                raise BadCells(True, f"is not a label of {self.name!r}, which holds dates")
            zone = self.labels.tz
            if bool(found[0].tz) != bool(zone):
                problem = "lacks the time zone of" if zone else "has a time zone, unlike"
                raise BadCells(True, f"{problem} the fitted labels")
            return self.snap(found[0].tz_convert(zone) if zone else found[0])
        if not (numeric := is_number(column, self.time or self.kind == "index")).all():
            raise BadCells(~numeric, f"is not a label of {self.name!r}, which holds numbers")
        return self.snap(read_numbers(column))

    def parse(self, lines: Any) -> Any:
        """The label of each line of a frame, or of each of another axis's labels."""
        with distinct_lines(lines if lines.ndim > 1 else lines.to_frame(name=self.name)) as found:
            return self.read(found[1])[found[0]]

    def snap(self, labels: Any) -> Any:
        """Times that are early or late, as the steps that they stand for."""
        if not self.grid:
            return labels
        # A label of the axis may lie off its step, if it was saved so.
        return labels.where(self.rows_of(labels) >= 0, self.grid.snap(labels))

    def locate(self, frame: pd.DataFrame, ahead: bool = False, unknown: bool = False) -> np.ndarray:
        """The row that each line of this axis's columns names, or `ahead` a later step's.

        With `unknown`, a label that was never seen gets -1, unless it is a time or a position.
        """
        with distinct_lines(frame) as (codes, cells):
            labels = self.read(cells)
            rows = self.rows_of(labels)
            if -1 in rows and self.kind == "text":
                # A word is the same word in any case, though a code such as aB or CO is not.
                alike = replace(self, case_sensitive=False).rows_of(labels)
                rows = np.where((rows < 0) & matches(self.labels[alike], _WORDS), alike, rows)
            elif -1 in rows and ahead and len(self) > 1:
                for count in (100, 3000, MAX_NEW_STEPS):
                    if (steps := self.extended(count))[-1] >= labels.max():
                        break
                later = steps.get_indexer(labels)
                rows = np.where((rows < 0) & (later >= 0), len(self) + later, rows)
            if -1 in rows and self.kind == "index":
                problem = f"is out of range for {self.name}, {self.labels[0]} to {self.labels[-1]}"
                raise BadCells(rows < 0, problem, IndexError)
            if -1 in rows and (self.time or not unknown):
                more = f", or one of the next {MAX_NEW_STEPS:,} steps" * ahead
                problem = f"is not a label of {self.name!r} that was seen in fitting{more}"
                raise BadCells(rows < 0, problem)
        return rows[codes]

    def spell(self, labels: Any, like: Any, seen: Any, derived: dict[str, str]) -> dict[str, Any]:
        """New steps' cells, in its columns and those `derived` from a date.

        They are spelled as in the lines `seen`, of which `like` are the nearest.
        """
        names = list(self.columns)
        if self.kind != "date":
            first = like[names[0]].iloc[0]
            if self.calendar:
                labels = calendars.from_seconds(labels, self.calendar, first)
            elif isinstance(first, str) and self.kind == "duration":
                labels = labels.astype(str)
            elif isinstance(first, str):
                places = decimal_places(np.r_[self.labels, labels, 0.0].round(9))
                labels = spell_like(labels.to_numpy(), distinct(seen[names[0]])[1], places)
            return {names[0]: labels}
        cells = parts.spell_lines(labels, like, seen[names], self.day_first)
        for name, role in derived.items():
            starts = parts.dates_of(like[names], self.day_first)[0]
            if role == "offset":
                ends = shifted_alike(labels, starts, parts.dates_of(like[name], self.day_first)[0])
                cells |= parts.spell_lines(ends, like, seen[[name]], self.day_first)
            else:
                cells[name] = parts.spell_held(role, labels, starts, like[name], seen[name])
        return cells

    def state(self) -> dict[str, Any]:
        """JSON values, and arrays under "labels" and perhaps "given", for a model file."""
        labels = self.labels
        zone = getattr(labels, "tz", None) and pa.array(labels[:0]).type.tz
        if self.kind == "text":
            array = np.frombuffer(json.dumps(labels.tolist()).encode(), np.uint8)
        else:
            array = np.r_[labels[0], len(labels)] if self.kind == "index" else as_numbers(labels)
        return {own.name: getattr(self, own.name) for own in fields(self)} | {
            "labels": array,
            "zone": zone,
            "grid": self.grid and asdict(self.grid),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Axis":
        """Version 1 of the model file lacks some fields, and version 2 has no grid."""
        labels = _labels(state)
        grid = state.get("grid") and TimeGrid(**state["grid"])
        known: Any = {own.name: state.get(own.name) for own in fields(cls)}
        axis = cls(**known | {"labels": labels, "columns": tuple(state["columns"]), "grid": grid})
        names = [axis.name, *axis.columns, *(labels if axis.kind == "text" else ())]
        if not labels.is_unique or set(map(type, names)) != {str} or (grid and not grid.step > 0):
            raise ValueError("a mode's labels are repeated or malformed")
        if axis.given is not None and not np.isin(axis.given, range(len(labels))).all():
            raise ValueError("a mode's order does not fit its labels")
        if "grid" not in state and axis.time and axis.kind not in ("index", "text"):
            closed, offset = (state.get("step") or [(), 0])[-2:]
            if grid := find_grid(recent := labels[axis.body][-RECENT:], axis.calendar, offset):
                grid = replace(grid, closed=closed or grid.closed)
                # Otherwise the model has no rows for its steps.
                if state["regular"] or grid.absent(recent, MAX_NEW_STEPS).empty:
                    return replace(axis, grid=grid)
        return axis

    @cached_property
    def _rows_by_key(self) -> pd.Series:
        keys = text_keys(self.labels, self.case_sensitive)
        return pd.Series(range(len(self)), keys)[~keys.duplicated(False)]


def is_even(labels: pd.Index) -> bool:
    gaps = np.diff(as_numbers(labels))
    return np.allclose(gaps, gaps[:1], 1e-9, 0)


def is_number(cells: pd.Series, padded: bool) -> np.ndarray:
    """Outside of time, 007 is a name and not the number 7."""
    if cells.dtype.kind in "if":
        return np.isfinite(cells.to_numpy())
    whole = r"\d{1,18}" if padded else r"0|[1-9]\d{0,17}"
    return matches(cells, rf"-?(?:{whole})(?:[.,]\d+)?")


def read_numbers(cells: Any) -> pd.Index:
    """Through text, a float32 0.1 is the label 0.1, and a long whole number stays exact."""
    if cells.dtype not in (int, float):
        text = pc.replace_substring(as_text(cells), ",", ".")
        cells = text.cast("int64" if matches(text, r"-?\d+").all() else "float64")
    numbers = np.asarray(cells)
    whole = np.all((numbers % 1 == 0) & (abs(numbers) < 2**53))
    return pd.Index(numbers.astype(np.int64) if whole else numbers)


def read_text(cells: Any) -> pd.Index:
    whole = cells.dtype.kind == "f" and np.all(cells % 1 == 0)
    return pd.Index(as_text(cells.astype(np.int64) if whole else cells).to_numpy(), dtype=object)


def text_keys(labels: pd.Index, case_sensitive: bool) -> pd.Index:
    """What the spellings of one label have in common."""
    text = tidy(labels)
    keys = text if case_sensitive else pc.utf8_rtrim(pc.utf8_lower(text), ".\0")
    return pd.Index(keys.to_numpy(), dtype=object)


def _labels(state: dict[str, Any]) -> pd.Index:
    kind = state["kind"]
    array = state["labels"]
    if kind == "text":
        return pd.Index(json.loads(array.tobytes()), dtype=object)
    if kind == "index":
        start, size = array.tolist()
        return pd.RangeIndex(start, start + min(size, MAX_MODE_SIZE))
    types = {"date": "M8[us]", "duration": "m8[us]", "number": np.result_type(array, np.int64)}
    labels: Any = pd.Index(array.astype(types[kind]))
    zone = state.get("zone") or (state.get("zoned") and "UTC")
    return labels.tz_localize("UTC").tz_convert(zone) if zone else labels
