"""Columns of cells. A column's index holds the row numbers that messages give."""

import contextlib
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_TEXT = pd.ArrowDtype(pa.string())
_MANY_CELLS = 100_000
_SHOWN = 80
FORMULA_START = r"\s*[=+\-@]"


def is_text(column: pd.Series) -> bool:
    return column.dtype.kind in "OSU" and not isinstance(column.dtype, pd.PeriodDtype)


def as_text(column: pd.Series | pd.Index) -> pa.ChunkedArray:
    """The cells as Arrow strings, without a copy if they are stored so."""
    if column.dtype != _TEXT:
        column = column.astype("string[pyarrow]")
    text = pa.array(column.array)
    return text if isinstance(text, pa.ChunkedArray) else pa.chunked_array([text])


def text_column(text: pa.Array | pa.ChunkedArray) -> pd.Series:
    return pd.Series(pd.arrays.ArrowExtensionArray(text.cast(pa.string())))


def matches(text: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Whether each whole cell matches a regular expression, in any letter case."""
    found = pc.match_substring_regex(text, f"^(?:{pattern})$", ignore_case=True)
    return pc.fill_null(found, False).to_numpy(zero_copy_only=False)


def encode(text: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each cell's position among the distinct texts, and those. A null counts as ""."""
    if not len(text):
        return np.zeros(0, np.int32), pa.array([], pa.string())
    chunks = (pc.fill_null(text, "") if text.null_count else text).dictionary_encode().chunks
    return np.concatenate([chunk.indices for chunk in chunks]), chunks[-1].dictionary


def iso_moments(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray | None:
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


def is_blank(cells: pd.Series) -> np.ndarray:
    blank = cells.isna().to_numpy()
    return blank | (cells == "").to_numpy(bool, na_value=True) if is_text(cells) else blank


def first_rows(codes: np.ndarray, size: int) -> np.ndarray:
    """The first row at which each code stands, or -1."""
    rows = np.full(size, -1)
    rows[codes[::-1]] = np.arange(len(codes))[::-1]
    return rows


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
    names = [str(name).strip() or f"Unnamed: {k}" for k, name in enumerate(frame.columns)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two columns are called {repeated[0]!r}")
    if not names:
        raise ValueError("the table has no columns")
    return frame.set_axis(names, axis=1)


def mixed_as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Arrow has no type for a column of text and numbers."""
    objects = frame.loc[:, [pd.api.types.is_object_dtype(kind) for kind in frame.dtypes]]
    mixed = [
        name
        for name, column in objects.items()
        if pd.api.types.infer_dtype(column) != "string" and any(isinstance(x, str) for x in column)
    ]
    return frame.astype(dict.fromkeys(mixed, "string")) if mixed else frame


def empty_rows(frame: pd.DataFrame) -> np.ndarray:
    """The positions of the rows that have nothing in any column."""
    rows = None
    for _, column in frame.items():
        cells = column if rows is None else column.iloc[rows]
        if is_text(cells):
            text = as_text(cells)
            blank = np.asarray(
                pc.fill_null(pc.or_(pc.equal(text, ""), pc.utf8_is_space(text)), True)
            )
        else:
            blank = cells.isna().to_numpy()
        rows = np.flatnonzero(blank) if rows is None else rows[blank]
        if not len(rows):
            break
    return np.asarray(rows)


def is_numbered(frame: pd.DataFrame) -> bool:
    return frame.index.name is None and frame.index.dtype.kind in "iuf"


def index_as_columns(frame: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """A frame indexed by position, and how many of its first columns were labels in the index."""
    index, frame = frame.index, frame.set_axis(frame.columns.to_flat_index(), axis=1)
    if is_numbered(frame) or any(
        name is not None and name in frame.columns for name in index.names
    ):
        return frame.reset_index(drop=True), 0
    return frame.reset_index(), index.nlevels
