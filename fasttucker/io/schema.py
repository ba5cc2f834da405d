"""What a model keeps of its data's layout, to read more data alike and to answer in kind."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io.text import mixed_as_text


@dataclass(frozen=True, eq=False)
class TableTemplate:
    """What it takes to build later rows of a table.

    Attributes:
        rows: An Arrow stream, without values: one row of each series, and then some examples.
        series: How many series there are.
        keys: The columns that name a series.
        by_series: Whether each series' rows stand together.
        header: Each column's name in text, and as it came.
        types: Those of the value columns.
        dated_columns: Whether the names of the value columns are timestamps.
        separator: That of a text file.
        index: The names of a pandas frame's index, as far as it holds labels.
        columns: The names of the levels of its columns.
    """

    rows: np.ndarray
    series: int
    keys: list[str]
    by_series: bool
    header: list[Any]
    types: dict[str, str]
    dated_columns: bool
    separator: str | None
    index: Any = None
    columns: Any = None

    def joined(self, new: "TableTemplate") -> "TableTemplate":
        """With the series that only `new` has."""
        old = unpacked(self.rows)
        more = unpacked(new.rows)[: new.series]
        more = more[more.columns.intersection(old.columns[old.notna().any()])]
        seen, given = (pd.MultiIndex.from_frame(x[self.keys].astype(str)) for x in (old, more))
        if not len(more := more[~given.isin(seen)]):
            return self
        kinds = {name: old[name].dtype for name in more if old[name].dtype != "category"}
        parts = [old[: self.series], more.astype(kinds, errors="ignore"), old[self.series :]]
        return replace(self, rows=packed(pd.concat(parts)), series=self.series + len(more))


@dataclass(frozen=True)
class ArrayTemplate:
    """What it takes to build later steps of an array.

    Attributes:
        dtype: That of a plain array, which has this many `dimensions`.
        variables: The type and the attributes of each labelled array.
        types: Those of their dimensions' labels.
        coords: The dimensions, values and attributes of each coordinate that is not of time.
    """

    dtype: str = "float64"
    dimensions: int | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)
    coords: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Schema:
    """Only `value` is needed: without the rest, the axes decide.

    Attributes:
        value: The name of the values.
        container: The type of object that held them, and `name` its own name.
        modes: The columns of each mode of a table. With none, the rows are in time order.
        time: The modes that the user called time.
        guessed: Whether the modes were worked out, and not named.
        coordinate: Whether the one mode is places, such as depths, that lie on no grid.
        values: The columns to fill.
        categories: For some of those, what the codes 0, 1, ... stand for.
        others: The columns that are neither labels nor values, if that is known.
        derived: The part of the time label that a column repeats, or "offset" for a later time.
        constants: For a column that has one value for each subject, the column of the subjects.
        missing: What the user named as missing.
        find_sentinels: Whether the user lets conventional codes count as missing.
        sentinels: Those that were found, for each row of the mode `sentinel_mode`.
        decimal: The decimal mark of numbers in text, and `places` each column's decimal places.
        unmeasured: The labels of the series that stay empty.
    """

    value: str = "value"
    container: str = ""
    name: Any = None
    modes: list[Any] = field(default_factory=list)
    time: list[Any] = field(default_factory=list)
    guessed: bool = False
    coordinate: bool = False
    values: list[str] = field(default_factory=list)
    categories: dict[str, list[Any]] = field(default_factory=dict)
    others: list[str] | None = None
    derived: dict[str, str] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)
    missing: list[str] | None = None
    find_sentinels: bool = True
    sentinels: dict[str, list[float]] = field(default_factory=dict)
    sentinel_mode: str | None = None
    decimal: str | None = None
    places: dict[str, int | None] = field(default_factory=dict)
    unmeasured: list[Any] = field(default_factory=list)
    table: TableTemplate | None = None
    array: ArrayTemplate = field(default_factory=ArrayTemplate)

    @property
    def labels(self) -> list[str]:
        return [name for mode in self.modes for name in mode]

    def updated(self, new: "Schema") -> "Schema":
        """This schema, with what more data that was read by it has shown."""
        table = self.table
        return replace(
            self,
            sentinels=self.sentinels | new.sentinels,
            sentinel_mode=new.sentinel_mode or self.sentinel_mode,
            categories=self.categories | new.categories,
            unmeasured=new.unmeasured,
            table=table.joined(new.table) if table and new.table and table.keys else table,
        )

    def state(self) -> dict[str, Any]:
        """JSON values, and one array in a table's template, for a model file."""
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Schema":
        table, array = (state.get(key, {}) for key in ("table", "array"))
        # Up to version 2 of the model file, all but a few fields were in one dict.
        if (old := state.get("details")) is not None:
            table = "template" in state and old | {"rows": state["template"]}
            array = dict(old)
            state = old | state
            state["name"] = old.get("series_name", old.get("name"))
            state["find_sentinels"] = old.get("sentinels", True)
            state["derived"] = dict.fromkeys(old.get("offsets", ()), "offset")
        parts = {
            "table": take_settings(TableTemplate, dict(table)) if table else None,
            "array": take_settings(ArrayTemplate, dict(array)),
        }
        return take_settings(cls, state | parts)


def take_settings(kind: Any, keywords: dict[str, Any]) -> Any:
    """Move the keywords that a dataclass knows out of `keywords`, and into one."""
    return kind(**{x.name: keywords.pop(x.name) for x in fields(kind) if x.name in keywords})


def packed(frame: pd.DataFrame) -> np.ndarray:
    """A frame as the bytes of an Arrow stream."""
    table = pa.Table.from_pandas(mixed_as_text(frame), preserve_index=False)
    # pandas would take Arrow's own strings for another type of text.
    own = [name for name, x in frame.items() if isinstance(x.dtype, pd.ArrowDtype)]
    table = table.replace_schema_metadata(table.schema.metadata | {"arrow": json.dumps(own)})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write(table)
    return np.frombuffer(sink.getvalue(), np.uint8).copy()


def unpacked(content: np.ndarray) -> pd.DataFrame:
    table = pa.ipc.open_stream(content.tobytes()).read_all()
    table.validate(full=True)
    own = json.loads(table.schema.metadata[b"arrow"])
    # pandas cannot parse the names of Arrow's nested types, which its own metadata lists.
    pandas = table.schema.pandas_metadata
    pandas["columns"] = [column for column in pandas["columns"] if column["name"] not in own]
    rest = table.drop_columns(own).replace_schema_metadata({"pandas": json.dumps(pandas)})
    columns = {name: pd.arrays.ArrowExtensionArray(table[name]) for name in own}
    return pd.DataFrame(dict(rest.to_pandas()) | columns, columns=table.column_names)


def plain_name(name: Any) -> Any:
    """A column's name, or several, as JSON holds it."""
    if isinstance(name, tuple | list):
        return list(map(plain_name, name))
    name = name.item() if isinstance(name, np.generic) and name.dtype.kind != "M" else name
    return name if isinstance(name, str | int | float | None) else str(name)
