"""What a model keeps of its data's form, to read more data alike and to answer in kind."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io.text.cells import mixed_as_text


@dataclass(frozen=True, eq=False)
class Form:
    """Only `value` is needed: without the rest, the axes decide.

    Attributes:
        value: The name of the values.
        container: The type of object that held them.
        sentinels: The codes for a missing value that were found, by variable.
        categories: What the codes 0, 1, ... of a column stand for.
        others: A table's columns that were neither labels nor values, if that is known.
        details: What else it takes to build the container, as JSON.
        template: For a table, an Arrow stream of one row of each series, without its values.
    """

    value: str = "value"
    container: str = ""
    sentinels: dict[str, list[float]] = field(default_factory=dict)
    categories: dict[str, list[Any]] = field(default_factory=dict)
    others: list[str] | None = None
    details: dict[str, Any] = field(default_factory=dict)
    template: np.ndarray | None = None

    def updated(self, new: "Form") -> "Form":
        """This form, with what more data that was read like it has shown."""
        details, template = dict(self.details), self.template
        if "sentinel_mode" in new.details:
            details["sentinel_mode"] = new.details["sentinel_mode"]
        if measured := set(map(tuple, new.details.get("measured", []))):
            details["unmeasured"] = [x for x in details["unmeasured"] if tuple(x) not in measured]
        if template is not None and new.template is not None and details["keys"]:
            old, count, keys = unpacked(template), details["series"], details["keys"]
            more = unpacked(new.template)[: new.details["series"]]
            more = more[more.columns.intersection(old.columns[old.notna().any()])]
            seen, given = (pd.MultiIndex.from_frame(x[keys].astype(str)) for x in (old, more))
            if len(more := more[~given.isin(seen)]):
                kinds = {name: old[name].dtype for name in more if old[name].dtype != "category"}
                more = more.astype(kinds, errors="ignore")
                template = packed(pd.concat([old[:count], more, old[count:]], ignore_index=True))
                details["series"] += len(more)
        sentinels, categories = self.sentinels | new.sentinels, self.categories | new.categories
        return replace(
            self, sentinels=sentinels, categories=categories, details=details, template=template
        )

    def state(self) -> dict[str, Any]:
        """JSON values, and perhaps an array under "template", for a model file."""
        state = {
            "value": self.value,
            "container": self.container,
            "sentinels": self.sentinels,
            "categories": self.categories,
            "others": self.others,
            "details": self.details,
        }
        return state if self.template is None else state | {"template": self.template}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Form":
        return cls(
            state["value"], state["container"], state["sentinels"], state["categories"],
            state["others"], state["details"], state.get("template"),
        )  # fmt: skip


def packed(frame: pd.DataFrame) -> np.ndarray:
    """A frame as the bytes of an Arrow stream."""
    frame = mixed_as_text(frame)
    table, sink = pa.Table.from_pandas(frame, preserve_index=False), pa.BufferOutputStream()
    # pandas would take Arrow's own strings for another type of text.
    own = [name for name, x in frame.items() if isinstance(x.dtype, pd.ArrowDtype)]
    table = table.replace_schema_metadata(table.schema.metadata | {"arrow": json.dumps(own)})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return np.frombuffer(sink.getvalue(), np.uint8).copy()


def unpacked(content: np.ndarray) -> pd.DataFrame:
    table = pa.ipc.open_stream(content.tobytes()).read_all()
    table.validate(full=True)
    own = json.loads(table.schema.metadata[b"arrow"])
    frame = table.drop_columns(own).to_pandas()
    columns = {name: pd.Series(pd.arrays.ArrowExtensionArray(table[name])) for name in own}
    return pd.DataFrame({name: columns.get(name, frame.get(name)) for name in table.column_names})
