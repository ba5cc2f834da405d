"""Arrow tables, and polars frames by way of them."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import pyarrow as pa

from fasttucker.io.notes import require


def is_table(data: Any) -> bool:
    streams = hasattr(data, "__arrow_c_stream__") and not hasattr(data, "dims")
    return streams or isinstance(data, pd.DataFrame | pd.Series)


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """Each column keeps its own type, so that whole numbers with gaps stay exact."""

    def usable(kind: pa.DataType) -> pa.DataType:
        # Polars numbers its categories without a sign, which pyarrow converts only from version 23.
        if pa.types.is_dictionary(kind):
            return pa.dictionary(pa.int64(), usable(kind.value_type), kind.ordered)
        return pa.large_string() if kind == pa.string_view() else kind  # Few kernels take views.

    table = table.cast(pa.schema([own.with_type(usable(own.type)) for own in table.schema]))
    return table.to_pandas(
        types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind)
    )


def to_arrow(frame: pd.DataFrame, like: pa.Schema) -> pa.Table:
    """With the types and the metadata of `like`."""
    new = pa.Table.from_pandas(frame, preserve_index=False)
    old = {field.name: field for field in like if field.type != pa.null()}
    fields = [old.get(field.name, field).with_nullable(True) for field in new.schema]
    return new.cast(pa.schema(fields, like.metadata))


def as_frame(data: Any) -> tuple[pd.DataFrame, Callable[[pd.DataFrame], Any], str]:
    """A polars or Arrow table as a frame, the way back, and the name of its type."""
    if not type(data).__module__.startswith("polars"):
        table = pa.table(data)
        return from_arrow(table), lambda result: to_arrow(result, table.schema), "arrow"
    polars = require("polars")
    own = polars.DataFrame(data)
    table = own.to_arrow()
    types = {name: kind for name, kind in own.schema.items() if kind != polars.Null}

    def restore(result: pd.DataFrame) -> Any:
        frame = polars.from_arrow(to_arrow(result, table.schema)).cast(types)
        return frame.to_series() if isinstance(data, polars.Series) and frame.width == 1 else frame

    return from_arrow(table), restore, "polars"
