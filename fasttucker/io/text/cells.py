"""Columns of cells. A column's index holds the row numbers that messages give."""

import contextlib
import unicodedata
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.data.groups import first_rows

TEXT = pd.ArrowDtype(pa.string())
FORMULA_START = r"\s*[=+\-@]"
MANY_CELLS = 100_000
# Each cell's position among a column's distinct cells, and those.
Encoded = tuple[np.ndarray, pd.Series]


class BadCells(ValueError):
    """A mask of some distinct cells and what is wrong with them, for `distinct_lines` to name."""


def is_text(column: pd.Series) -> bool:
    """Whether the cells are read by way of their text, as decimals and other objects are too."""
    return column.dtype.kind in "OSU" and not isinstance(column.dtype, pd.PeriodDtype)


def as_text(cells: Any) -> pa.ChunkedArray:
    """Arrow strings, with "" for null. A frame gives the cells of one column after another."""
    if isinstance(cells, pd.DataFrame):
        cells = [chunk for _, column in cells.items() for chunk in as_text(column).chunks]
    elif hasattr(cells, "dtype"):
        try:
            cells = pa.array(
                (cells if cells.dtype == TEXT else cells.astype("string[pyarrow]")).array
            )
        except ValueError:  # Bytes that are no text, such as a geometry's.
            cells = pa.array(map(str, cells))
        cells = cells.cast("string")
    text = pa.chunked_array(cells, "string")
    return text.fill_null("") if text.null_count else text


def matches(cells: Any, pattern: str, exact: Iterable[str] = ()) -> np.ndarray:
    """Whether each whole cell matches a regular expression in any letter case, or is `exact`."""
    pattern += "".join(rf"|(?-i:\Q{text}\E)" for text in exact)
    text = as_text(cells).combine_chunks()  # Arrow would compile the pattern for each chunk.
    return np.array(pc.match_substring_regex(text, f"(?i)^(?:{pattern})$"))


def encode(text: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each cell's position among the distinct texts, and those."""
    encoded = text.dictionary_encode().combine_chunks()
    return np.asarray(encoded.indices), encoded.dictionary


def iso_moments(text: pa.ChunkedArray) -> Any:
    """Timestamps if every cell is an ISO date, all with a zone or all without, and else None."""
    for zone in (None, "UTC"):
        with contextlib.suppress(ValueError):
            text[:1].cast(pa.timestamp("us", zone))  # Arrow is slow to fail on many cells.
            return text.cast(pa.timestamp("us", zone))


def _encode_steps(text: pa.ChunkedArray) -> Any:
    """`encode` for times on a grid, by arithmetic: a hash table of millions misses the cache."""
    if 2 * len(text[:MANY_CELLS].unique()) < MANY_CELLS or not (moments := iso_moments(text)):
        return None
    ticks = moments.cast("int64").to_numpy()
    ticks = ticks - ticks.min()
    step = np.gcd.reduce(ticks[:MANY_CELLS], initial=86_400_000_000)
    slots = ticks // step
    if slots.max() > 2 * len(text) or np.any(slots * step != ticks):
        return None
    rows = first_rows(slots)
    return (np.cumsum(rows >= 0, dtype=np.int32) - 1)[slots], text.take(rows[rows >= 0])


def tidy(cells: Any) -> pa.ChunkedArray:
    """Drop what does not tell labels apart: outer spaces, Unicode form, our own formula guard."""
    text = as_text(cells)
    if not np.all(pc.string_is_ascii(text)):
        text = as_text([[unicodedata.normalize("NFKC", cell) for cell in text.to_pylist()]])
    if np.any(pc.starts_with(text, "'")):
        text = pc.replace_substring_regex(text, f"^'({FORMULA_START})", r"\1")
    return pc.utf8_trim_whitespace(text)


def distinct(column: pd.Series) -> Encoded:
    """The distinct cells are tidied, and in plain types."""
    if column.dtype == object and pd.api.types.infer_dtype(column) in ("date", "datetime"):
        column = column.map(lambda moment: moment.isoformat(), na_action="ignore")
    is_cftime = column.dtype == object and hasattr(next(iter(column), None), "calendar")
    if is_text(column) and not is_cftime and column.dtype.name != "category":
        text = as_text(column)
        codes, text = (len(text) > MANY_CELLS and _encode_steps(text)) or encode(text)
        return codes, pd.Series(tidy(text), dtype=TEXT)
    codes, cells = pd.factorize(column, use_na_sentinel=False)
    if column.dtype.name == "category":
        merged, labels = distinct(pd.Series(cells.tolist()))
        return merged[codes], labels
    if is_cftime:
        return codes, pd.Series(cells, dtype=object)
    return codes, pa.array(cells.array).to_pandas(date_as_object=False, integer_object_nulls=True)


@contextlib.contextmanager
def distinct_lines(
    frame: pd.DataFrame, encoded: Encoded | None = None
) -> Iterator[tuple[np.ndarray, pd.DataFrame]]:
    """Each line's position among the distinct lines, and those. `BadCells` get their row's name."""
    if frame.shape[1] == 1:
        codes, column = encoded or distinct(frame.iloc[:, 0])
        cells = column.to_frame()
    else:
        codes = frame.groupby([distinct(x)[0] for _, x in frame.items()]).ngroup().to_numpy()
        cells = frame.iloc[first_rows(codes)]
    try:
        yield codes, cells
    except BadCells as error:
        bad, *problem = error.args
        raise cell_error(frame, np.resize(bad, len(cells))[codes], *problem) from None


def cell_error(cells: Any, bad: Any, problem: str, kind: Any = ValueError) -> Exception:
    """An error that names the row, columns and content of the first line that `bad` marks."""
    line = pd.DataFrame(cells).take([np.argmax(bad)])
    text = " ".join(map(str, line.to_numpy(object)[0]))
    return kind(f"row {line.index[0]}, column {'+'.join(line.columns)!r}: {text[:80]!r} {problem}")


def cell_codes(column: pd.Series, markers: Sequence[str] | None = None) -> np.ndarray:
    """A number for each distinct cell, or -1 for a blank and, given `markers`, for NA and those."""
    try:
        codes, cells = distinct(column)
    except (TypeError, NotImplementedError):  # Lists and the like are never equal.
        return np.arange(len(column))
    blank = is_blank(cells) if markers is None else is_unknown(cells, markers)
    return pd.factorize(cells.mask(blank))[0][codes]


def is_unknown(cells: pd.Series, markers: Sequence[str]) -> np.ndarray:
    """Blanks and marks for them, among cells that may be names, as "none" and "-" may."""
    return matches(cells, r"|n/?a|nan|null|<na>|#n/a|\?", markers)


def is_blank(cells: pd.Series) -> np.ndarray:
    if not is_text(cells):
        return cells.isna().to_numpy()
    text = as_text(cells)
    return np.asarray(pc.or_(pc.equal(text, ""), pc.utf8_is_space(text)))


def empty_rows(frame: pd.DataFrame) -> np.ndarray:
    """Whether each row has nothing in any column."""
    empty = np.array(is_blank(frame.iloc[:, 0]))
    for place in range(1, frame.shape[1]):
        if not empty.any():
            break
        empty[empty] = is_blank(frame.iloc[empty, place])
    return empty


@lru_cache(1 << 14)
def name_key(name: Hashable) -> str:
    """Column names are the same whatever their case, spaces and word separators."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split())


def find_column(name: object, columns: Any) -> str | None:
    if str(name) in columns:
        return str(name)
    found = [column for column in columns if name_key(column) == name_key(str(name))]
    return found[0] if len(found) == 1 else None


def require_column(name: object, columns: Any) -> str:
    if found := find_column(name, columns):
        return found
    raise ValueError(f"there is no column {name!r}; the columns are {listing(columns)}")


def fresh_name(name: str, taken: Container[str]) -> str:
    return fresh_name(name + "_new", taken) if name in taken else name


def listing(names: Iterable[object], limit: int = 12) -> str:
    shown = list(map(repr, names))
    return ", ".join(shown[:limit]) + f" and {len(shown) - limit} more" * (len(shown) > limit)


def with_text_names(frame: pd.DataFrame) -> pd.DataFrame:
    names = pd.Index([str(x).strip() or f"Unnamed: {k}" for k, x in enumerate(frame.columns)])
    if names.has_duplicates:
        raise ValueError(f"two columns are called {names[names.duplicated()][0]!r}")
    if names.empty:
        raise ValueError("the table has no columns")
    return frame.set_axis(names, axis=1)


def mixed_as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Arrow has no type for a column of text and numbers."""
    types = {
        name: "string"
        for name, column in frame.items()
        if column.dtype == object and len({isinstance(x, str) for x in column.dropna()}) > 1
    }
    return frame.astype(types)


def taken(column: pd.Series, rows: np.ndarray, more: Any = ()) -> pd.Series:
    """The cells at `rows` of the column and `more` cells after it, with an empty cell for -1.

    They have the column's type if that can hold them. Whole numbers stay whole.
    """
    if len(more):
        new = pd.Series(more)
        if column.dtype.name == "category":
            old = column.cat.categories
            new = new.astype(old.dtype)
            column = column.cat.add_categories(pd.Index(new).difference(old))
        elif column.dtype.kind + new.dtype.kind == "fO" or (
            column.dtype.kind in "iu" and new.dtype.kind == "f" and (new % 1).any()
        ):
            column = column.astype(new.dtype)  # An empty column has no type to keep.
        column = pd.concat([column, new.astype(column.dtype)])
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu" and -1 in rows:
        column = column.convert_dtypes()
    return pd.Series(column.array.take(rows, allow_fill=True), dtype=column.dtype)


def is_numbered(frame: pd.DataFrame) -> bool:
    return frame.index.name is None and frame.index.dtype.kind in "iuf"


def index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """A frame indexed by position, whose first columns are any labels that the index had."""
    frame = frame.set_axis(frame.columns.to_flat_index(), axis=1)
    repeats = any(name is not None and name in frame for name in frame.index.names)
    return frame.reset_index(drop=repeats or is_numbered(frame))
