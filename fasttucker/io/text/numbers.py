"""Numbers as people write them, in both directions."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.io.notes import Assumption
from fasttucker.io.text.cells import (
    Text,
    all_text,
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
# A reading beyond what the instrument can tell, as in <0.25.
LIMIT = r"(?:[<>]=?|[≤≥])\s*"


def is_missing_text(text: Text, markers: Sequence[str]) -> np.ndarray:
    named = pc.is_in(text, pa.array(markers, pa.string()))
    return matches(text, _NOT_AVAILABLE) | np.asarray(named)


def without_markers(values: np.ndarray, markers: Sequence[str]) -> np.ndarray:
    """With NaN for each number that the user named as missing."""
    for marker in markers:
        # A Python float compares at the array's own precision.
        with contextlib.suppress(ValueError):
            values = np.where(values == float(marker), np.nan, values)
    return values


def parse_numbers(
    frame: pd.DataFrame,
    markers: Sequence[str] = (),
    decimal: str | None = None,
    separator: str = ",",
    notes: list[str] | None = None,
) -> tuple[np.ndarray, str]:
    """The cells as float64, NaN where missing, and the decimal mark that they use."""
    values = np.empty(frame.shape, order="F")
    # A type at a time, as there may be thousands of columns.
    types, distinct_types = pd.factorize(frame.dtypes)
    texts = np.zeros(len(types), bool)
    for number, dtype in enumerate(distinct_types):
        part = frame.iloc[:, types == number]
        if is_text(part.iloc[:, 0]):
            texts |= types == number
            continue
        if dtype.kind == "m":
            part = part.apply(lambda column: column.dt.total_seconds())
        elif dtype.kind not in "biuf":
            raise TypeError(f"column {part.columns[0]!r} holds {dtype}, not numbers")
        precision = np.float32 if str(dtype).lower() == "float32" else np.float64
        values[:, types == number] = without_markers(
            part.to_numpy(precision, na_value=np.nan), markers
        )
    if texts.any():
        parsed, decimal = _parse_text(frame.iloc[:, texts], markers, decimal, separator, notes)
        values.T[texts] = without_markers(parsed, markers).reshape(texts.sum(), -1)
    if np.isinf(values).any():
        row, place = np.argwhere(np.isinf(values))[0]
        raise cell_error(frame.iloc[:, place], row, "is infinite; leave a missing value empty")
    return values, decimal or "."


def _parse_text(
    frame: pd.DataFrame,
    markers: Sequence[str],
    decimal: str | None,
    separator: str,
    notes: list[str] | None,
) -> tuple[np.ndarray, str]:
    # One decision covers all the columns: a file has one decimal mark.
    text = all_text(frame)
    if decimal == "." or (decimal is None and separator != ";"):
        with contextlib.suppress(pa.ArrowInvalid):
            _cast_plain(text[:_SAMPLE])  # Arrow is slow to fail on millions of cells.
            return _cast_plain(text), "."

    def error(bad: np.ndarray, problem: str) -> ValueError:
        place, row = divmod(int(np.argmax(bad[codes])), len(frame))
        return cell_error(frame.iloc[:, place], row, problem)

    def strip(pattern: str, marked: np.ndarray, how: str) -> Text:
        if not marked.any():
            return cells
        if notes is not None:
            count = np.count_nonzero(marked[codes])
            example = cells[int(marked.argmax())].as_py()
            notes.append(Assumption(f"read {count:,} numbers such as {example!r} {how}"))
        return pc.if_else(marked, pc.replace_substring_regex(cells, pattern, ""), cells)

    codes, cells = encode(text)
    cells = tidy(cells)
    missing = is_missing_text(cells, markers)
    below = matches(cells, "[<≤][^-−]*") & ~missing
    how = "as half of a lower limit, or as an upper one"
    cells = strip(f"^{LIMIT}", matches(cells, f"{LIMIT}({ANY_NUMBER}).*") & ~missing, how)
    flagged = matches(cells, f"({ANY_NUMBER})({FLAG})") & ~missing
    # What follows every number is a unit.
    cells = strip(f"({FLAG})$", flagged & ~(flagged | missing).all(), "without their flags")
    wrong = {mark: ~(matches(cells, _NUMBER[mark]) | missing) for mark in decimal or ".,"}
    decimal = min(wrong, key=lambda mark: wrong[mark].sum())
    if wrong[decimal].any():
        raise error(wrong[decimal], "is not a number; if it marks a gap, name it with `missing`")
    if len(wrong) == 2 and not (wrong["."] | wrong[","]).any():
        doubtful = matches(cells, ".*[.,].*" if separator == ";" else ".*,.*") & ~missing
        if doubtful.any():
            advice = "give `decimal='.'` or `decimal=','`"
            raise error(doubtful, f"may hold a decimal or a thousands mark; {advice}")
    cells = pc.replace_substring_regex(cells, rf"[^\w+\-−{decimal}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
    return (_cast_plain(pc.if_else(missing, "", cells)) / (1 + below))[codes], decimal


def _cast_plain(text: Text) -> np.ndarray:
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
