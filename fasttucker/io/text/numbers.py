"""Numbers as people write them, in both directions."""

import contextlib
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions, as_list
from fasttucker.io.text.cells import (
    as_text,
    cell_error,
    encode,
    is_text,
    matches,
    text_column,
    tidy,
)

_NOT_AVAILABLE = (
    r"|n\.?/?a\.?|<na>|[+-]?nan|null|\\n|none|nil|missing|no data|[-–—]+|\.+|\?|:"  # noqa: RUF001
    r"|#(n/?a|div/0!|value!|ref!|num!|null!|name\?)|\*+|(?-i:MM)|: [a-z]{1,3}"
)
_COMMON_BLANKS = pa.array(["", "NA"])
_SAMPLE = 1000
_MAX_PLACES = 12


def _number(point: str, thousands: str) -> str:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+"  # noqa: RUF001
    return rf"[+−-]?(?:(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:e[+-]?\d+)?|inf|infinity)"


_NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
ANY_NUMBER = "|".join(_NUMBER.values())
# Marks for provisional or estimated figures. No letter is among them that scales a number.
SPACED_FLAG = r"(?-i: [bcdefinprsuz]{1,3}| [EPR])| ?[*†‡#]+| ?[(\[]\pL{1,2}[)\]]"
FLAG = rf"{SPACED_FLAG}|(?-i:[eEpPrs])"


def is_missing_text(text: pa.Array, markers: Any = None) -> np.ndarray:
    named = pa.array([str(marker).strip() for marker in as_list(markers)], pa.string())
    return matches(text, _NOT_AVAILABLE) | np.asarray(pc.is_in(text, named))


def is_marker(values: np.ndarray, markers: Any) -> np.ndarray:
    """Where the values equal a number that the user named as missing."""
    found = np.zeros(values.shape, bool)
    for marker in as_list(markers):
        # A Python float compares at the array's own precision.
        with contextlib.suppress(ValueError):
            found |= values == float(marker)
    return found


def without_markers(values: np.ndarray, markers: Any) -> np.ndarray:
    if markers is None or values.dtype.kind not in "biuf":
        return values
    return np.where(is_marker(values, markers), np.nan, values)


def parse_numbers(
    frame: pd.DataFrame, layout: ReadOptions, separator: str = ",", notes: list[str] | None = None
) -> tuple[np.ndarray, str]:
    """The cells as float64, NaN where missing, and the decimal mark that they use."""
    values = np.empty(frame.shape, order="F")
    columns = [column for _, column in frame.items()]
    texts = [k for k, column in enumerate(columns) if is_text(column)]
    decimal = layout.decimal or "."
    if texts:
        parsed, decimal = _parse_text([columns[k] for k in texts], layout, separator, notes)
        values[:, texts] = without_markers(parsed, layout.missing).reshape(len(texts), -1).T
    for k in sorted(set(range(len(columns))) - set(texts)):
        if columns[k].dtype.kind == "m":
            columns[k] = columns[k].dt.total_seconds()
        if columns[k].dtype.kind not in "biuf":
            raise TypeError(f"column {columns[k].name!r} holds {columns[k].dtype}, not numbers")
        precision = np.float32 if str(columns[k].dtype).lower() == "float32" else np.float64
        typed = columns[k].to_numpy(precision, na_value=np.nan)
        values[:, k] = without_markers(typed, layout.missing)
    if np.isinf(values).any():
        row, k = np.argwhere(np.isinf(values))[0]
        raise cell_error(columns[k], row, "is infinite; leave a missing value empty")
    return values, decimal


def _parse_text(
    columns: list[pd.Series], layout: ReadOptions, separator: str, notes: list[str] | None
) -> tuple[np.ndarray, str]:
    # One decision covers all the columns: a file has one decimal mark.
    chunks = [chunk for column in columns for chunk in as_text(column).cast(pa.string()).chunks]
    text = pa.chunked_array(chunks, pa.string())
    if layout.decimal == "." or (layout.decimal is None and separator != ";"):
        with contextlib.suppress(pa.ArrowInvalid):
            _cast_plain(text[:_SAMPLE])  # Arrow is slow to fail on millions of cells.
            return _cast_plain(text), "."

    def error(bad: np.ndarray, problem: str) -> ValueError:
        k, row = divmod(int(np.argmax(bad[codes])), len(columns[0]))
        return cell_error(columns[k], row, problem)

    codes, cells = encode(text)
    cells = tidy(cells)
    missing = is_missing_text(cells, layout.missing)
    flagged = matches(cells, f"({ANY_NUMBER})({FLAG})") & ~missing
    # What follows every number is a unit.
    if flagged.any() and not (flagged | missing).all():
        if notes is not None:
            example = cells[int(flagged.argmax())].as_py()
            count = np.count_nonzero(flagged[codes])
            notes.append(Assumption(f"read {count:,} numbers without their flags, as {example!r}"))
        cells = pc.if_else(flagged, pc.replace_substring_regex(cells, f"({FLAG})$", ""), cells)
    wrong = {mark: ~(matches(cells, _NUMBER[mark]) | missing) for mark in layout.decimal or ".,"}
    decimal = min(wrong, key=lambda mark: wrong[mark].sum())
    if wrong[decimal].any():
        raise error(wrong[decimal], "is not a number; if it marks a gap, name it with `missing`")
    if len(wrong) == 2 and not (wrong["."] | wrong[","]).any():
        doubtful = matches(cells, ".*[.,].*" if separator == ";" else ".*,.*") & ~missing
        if doubtful.any():
            raise error(
                doubtful,
                "may hold a decimal or a thousands mark; give `decimal='.'` or `decimal=','`",
            )
    cells = pc.replace_substring_regex(cells, rf"[^\w+\-−{decimal}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
    return _cast_plain(pc.if_else(missing, "", cells))[codes], decimal


def _cast_plain(text: pa.Array | pa.ChunkedArray) -> np.ndarray:
    blank = pc.is_in(text, _COMMON_BLANKS)
    if pc.any(blank).as_py():
        text = pc.if_else(blank, None, text)
    return np.asarray(text.cast(pa.float64()))


def decimal_places(values: np.ndarray) -> int | None:
    """The fewest places that write all the known values exactly, if there are few enough."""
    values = values[~np.isnan(values)]
    if np.abs(values).max(initial=0) >= 2**53:
        return None
    for places in range(_MAX_PLACES + 1):
        if all(np.array_equal(part.round(places), part) for part in (values[:_SAMPLE], values)):
            return places
    return None


def spell_numbers(values: np.ndarray, places: int | None, decimal: str = ".") -> pd.Series:
    """Numbers as text, with NaN as an empty cell."""
    known = ~np.isnan(values)
    # Adding zero turns -0.0 into 0.0.
    numbers = (values[known] + 0.0).tolist()
    spelled = map(repr if places is None else f"{{:.{places}f}}".format, numbers)
    text = pc.replace_substring(pa.array(spelled, pa.string()), ".", decimal)
    return text_column(pc.replace_with_mask(pa.repeat("", len(values)), pa.array(known), text))
