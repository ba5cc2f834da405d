"""Columns of cells. A column's index holds the row numbers that messages give."""

import contextlib
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.data.groups import first_rows

TEXT = pd.ArrowDtype(pa.string())
Text: TypeAlias = pa.Array | pa.ChunkedArray

_MANY_CELLS = 100_000
_SHOWN = 80
FORMULA_START = r"\s*[=+\-@]"


def is_text(column: pd.Series) -> bool:
    """Whether the cells are read by way of their text, as decimals and other objects are too."""
    return column.dtype.kind in "OSU" and not isinstance(column.dtype, pd.PeriodDtype)


def as_text(column: pd.Series | pd.Index) -> pa.ChunkedArray:
    """The cells as Arrow strings, without a copy if they are stored so."""
    text = pa.array(column if column.dtype == TEXT else column.astype("string[pyarrow]"))
    return pa.chunked_array(getattr(text, "chunks", [text]), text.type).cast(pa.string())


def all_text(frame: pd.DataFrame) -> pa.ChunkedArray:
    """The cells of one column after another."""
    chunks = [chunk for _, column in frame.items() for chunk in as_text(column).chunks]
    return pa.chunked_array(chunks, pa.string())


def text_column(text: Text) -> pd.Series:
    return pd.Series(pd.arrays.ArrowExtensionArray(text.cast(pa.string())))


def matches(text: Text, pattern: str) -> np.ndarray:
    """Whether each whole cell matches a regular expression, in any letter case."""
    found = pc.match_substring_regex(text, f"^(?:{pattern})$", ignore_case=True)
    return pc.fill_null(found, False).to_numpy(zero_copy_only=False)


def encode(text: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each cell's position among the distinct texts, and those. A null counts as ""."""
    if not len(text):
        return np.zeros(0, np.int32), text.combine_chunks()
    chunks = (pc.fill_null(text, "") if text.null_count else text).dictionary_encode().chunks
    return np.concatenate([chunk.indices for chunk in chunks]), chunks[-1].dictionary


def iso_moments(text: Text) -> Text | None:
    """Timestamps if every cell is an ISO date, all with a zone or all without."""
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:1].cast(pa.timestamp("us", zone))  # Arrow is slow to fail on many cells.
            return text.cast(pa.timestamp("us", zone))
    return None


def _encode_steps(text: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array] | None:
    """`encode` for times on a grid, by arithmetic: a hash table of millions misses the cache."""
    start = text[:_MANY_CELLS]
    if text.null_count or len(start.unique()) < len(start) // 2:
        return None
    if (moments := iso_moments(text)) is None:
        return None
    ticks = moments.cast(pa.int64()).to_numpy()
    ticks = ticks - ticks.min()
    step = max(np.gcd.reduce(ticks[:_MANY_CELLS]), 1)
    slots = ticks // step
    if slots.max() > 2 * len(text) or not np.array_equal(slots * step, ticks):
        return None
    rows = first_rows(slots, slots.max() + 1)
    codes = (np.cumsum(rows >= 0, dtype=np.int32) - 1)[slots]
    return codes, text.take(rows[rows >= 0]).combine_chunks()


def tidy(text: pa.Array) -> pa.Array:
    """Drop what does not tell labels apart: outer spaces, Unicode form, our own formula guard."""
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pa.array([unicodedata.normalize("NFKC", cell) for cell in text.to_pylist()])
    if pc.any(pc.starts_with(text, "'")).as_py():
        text = pc.replace_substring_regex(text, f"^'({FORMULA_START})", r"\1")
    return pc.utf8_trim_whitespace(text)


def distinct(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each cell's position among the distinct cells, and those, tidied and in plain types."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, cells = pd.factorize(column, use_na_sentinel=False)
        merged, labels = distinct(pd.Series(cells.tolist(), name=column.name))
        return merged[codes], labels
    if column.dtype == object and len(column) and hasattr(column.iloc[0], "calendar"):
        codes, moments = pd.factorize(column)
        return codes, pd.Series(moments, dtype=object, name=column.name)
    if pd.api.types.infer_dtype(column) in ("date", "datetime") and column.dtype == object:
        column = column.map(lambda moment: moment.isoformat(), na_action="ignore")
    if is_text(column):
        text = as_text(column)
        codes, text = (len(text) > _MANY_CELLS and _encode_steps(text)) or encode(text)
        return codes, pd.Series(text_column(tidy(text)), name=column.name)
    codes, cells = pd.factorize(column, use_na_sentinel=False)
    plain = pa.array(cells.array).to_pandas(date_as_object=False, integer_object_nulls=True)
    return codes, pd.Series(plain, name=column.name)


def cell_codes(column: pd.Series, markers: Sequence[str] | None = None) -> np.ndarray:
    """A number for each distinct cell, or -1 for a blank and, given `markers`, for NA and those."""
    try:
        codes, cells = distinct(column)
    except (TypeError, NotImplementedError):  # Lists and the like are never equal.
        return np.arange(len(column))
    blank = is_blank(cells) if markers is None else is_unknown(cells, markers)
    numbers = np.full(len(cells), -1)
    numbers[~blank] = pd.factorize(cells[~blank])[0]
    return numbers[codes]


def is_unknown(cells: pd.Series, markers: Sequence[str]) -> np.ndarray:
    """Blanks and marks for them, among cells that may be names, as "none" and "-" may."""
    text = as_text(cells)
    named = np.asarray(pc.is_in(text, pa.array(markers, pa.string())))
    return is_blank(cells) | named | matches(text, r"n/?a|nan|null|<na>|#n/a|\?")


def is_blank(cells: pd.Series) -> np.ndarray:
    if not is_text(cells):
        return cells.isna().to_numpy()
    text = as_text(cells)
    return np.asarray(pc.fill_null(pc.or_(pc.equal(text, ""), pc.utf8_is_space(text)), True))


def cell_error(column: pd.Series, row: int | np.integer, problem: str) -> ValueError:
    """An error that names a cell's row, column and content."""
    cell = str(column.iloc[int(row)])
    cell = cell if len(cell) <= _SHOWN else cell[:_SHOWN] + "..."
    return ValueError(f"row {column.index[int(row)]}, column {column.name!r}: {cell!r} {problem}")


def name_key(name: object) -> str:
    """Column names are the same whatever their case, spaces and word separators."""
    words = unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split()
    return " ".join(words)


def find_column(name: object, columns: Iterable[str]) -> str | None:
    columns = list(columns)
    if str(name) in columns:
        return str(name)
    found = [column for column in columns if name_key(column) == name_key(name)]
    return found[0] if len(found) == 1 else None


def require_column(name: object, columns: Iterable[str]) -> str:
    if (found := find_column(name, columns)) is None:
        raise ValueError(f"there is no column {name!r}; the columns are {listing(columns)}")
    return found


def fresh_name(name: str, taken: Container[str]) -> str:
    return fresh_name(name + "_new", taken) if name in taken else name


def listing(names: Iterable[object], limit: int = 12) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if shown[limit:] else "")


def with_text_names(frame: pd.DataFrame) -> pd.DataFrame:
    names = [str(name).strip() or f"Unnamed: {k}" for k, name in enumerate(frame.columns.tolist())]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two columns are called {repeated[0]!r}")
    if not names:
        raise ValueError("the table has no columns")
    return frame.set_axis(names, axis=1)


def mixed_as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Arrow has no type for a column of text and numbers."""
    mixed = [
        name
        for name, column in frame.items()
        if column.dtype == object and len({isinstance(x, str) for x in column.dropna()}) > 1
    ]
    return frame.astype(dict.fromkeys(mixed, "string"))


def empty_rows(frame: pd.DataFrame) -> np.ndarray:
    """The positions of the rows that have nothing in any column."""
    first = frame.iloc[:, 0]
    # Blank text sorts before "!", which is quicker to test than that it is all spaces.
    likely = pc.fill_null(pc.less(as_text(first), "!"), True) if is_text(first) else first.isna()
    rows = np.flatnonzero(likely)
    for place in range(frame.shape[1]):
        if len(rows):
            rows = rows[is_blank(frame.iloc[rows, place])]
    return rows


def taken(column: pd.Series, rows: np.ndarray) -> pd.Series:
    """The cells at `rows`, with an empty cell for -1. Whole numbers stay whole."""
    if column.dtype.kind in "biu" and isinstance(column.dtype, np.dtype) and (rows < 0).any():
        column = column.convert_dtypes()
    return pd.Series(column.array.take(rows, allow_fill=True), dtype=column.dtype)


def extended(column: pd.Series, cells: Any) -> pd.Series:
    """The column with more cells, in its own type if that can hold them."""
    new = pd.Series(cells)
    if isinstance(column.dtype, pd.CategoricalDtype):
        new = new.astype(column.cat.categories.dtype)
        column = column.cat.add_categories(pd.Index(new.unique()).difference(column.cat.categories))
    elif column.dtype.kind == "f" and new.dtype == object:
        column = column.astype(object)  # An empty column has no type to keep.
    elif column.dtype.kind in "iu" and new.dtype.kind == "f" and (new % 1).any():
        column = column.astype(np.float64)
    return pd.concat([column, new.astype(column.dtype)], ignore_index=True)


def is_numbered(frame: pd.DataFrame) -> bool:
    return frame.index.name is None and frame.index.dtype.kind in "iuf"


def index_as_columns(frame: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """A frame indexed by position, and how many of its first columns were labels in the index."""
    index = frame.index
    frame = frame.set_axis(frame.columns.to_flat_index(), axis=1)
    if is_numbered(frame) or any(
        name is not None and name in frame.columns for name in index.names
    ):
        return frame.reset_index(drop=True), 0
    return frame.reset_index(), index.nlevels
