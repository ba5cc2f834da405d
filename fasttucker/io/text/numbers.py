"""Numbers as people write them, in both directions."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.io.notes import Assumption
from fasttucker.io.text.cells import TEXT, as_text, cell_error, encode, matches, tidy

NOT_AVAILABLE = (
    r"|n\.?/?a\.?|<na>|[+-]?nan|null|\\n|none|nil|missing|no data|[-–—]+|\.+|\?|:"  # noqa: RUF001
    r"|#(n/?a|div/0!|value!|ref!|num!|null!|name\?)|\*+|(?-i:MM)|: [a-z]{1,3}"
)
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


def without_markers(values: np.ndarray, markers: Sequence[str]) -> np.ndarray:
    """With NaN for each number that the user named as missing."""
    for marker in markers:
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            # 999.9 is another number in single precision.
            named = (values == float(marker)) | (values == np.float32(marker))
            values = np.where(named, np.nan, values)
    return values


def parse_numbers(
    frame: pd.DataFrame,
    markers: Sequence[str] = (),
    decimal: str | None = None,
    separator: str = ",",
    notes: Any = None,
) -> tuple[np.ndarray, str]:
    """The cells as float64, NaN where missing, and the decimal mark that they use."""
    values = np.empty(frame.shape, order="F")
    # A kind at a time, as there may be thousands of columns.
    kinds = np.array([dtype.kind for dtype in frame.dtypes])
    plain = np.isin(kinds, list("biuf"))
    values[:, plain] = frame.iloc[:, plain].to_numpy(float, na_value=np.nan)
    for place in np.flatnonzero(kinds == "m").tolist():
        values[:, place] = frame.iloc[:, place].dt.total_seconds()
    if (texts := ~plain & (kinds != "m")).any():
        parsed, decimal = _parse_text(frame.iloc[:, texts], markers, decimal, separator, notes)
        values.T[texts] = parsed.reshape(texts.sum(), -1)
    values = without_markers(values, markers)
    _refuse(frame, np.isinf(values.T), "is infinite; leave a missing value empty")
    return values, decimal or "."


def _refuse(frame: pd.DataFrame, bad: np.ndarray, problem: str) -> None:
    """`bad` marks the cells of one column after another."""
    if bad.any():
        place = int(bad.argmax()) // len(frame)
        raise cell_error(frame.iloc[:, [place]], bad.reshape(-1, len(frame))[place], problem)


def _parse_text(
    frame: pd.DataFrame, markers: Sequence[str], decimal: str | None, separator: str, notes: Any
) -> tuple[np.ndarray, str]:
    # One decision covers all the columns: a file has one decimal mark.
    text = as_text(frame)
    if decimal == "." or (decimal is None and separator != ";"):
        with contextlib.suppress(ValueError):
            _cast_plain(text[:_SAMPLE])  # Arrow is slow to fail on millions of cells.
            return _cast_plain(text), "."
    codes, cells = encode(text)
    cells = tidy(cells)
    cells = pc.if_else(matches(cells, NOT_AVAILABLE, markers), "", cells)
    below = matches(cells, "[<≤][^-−]*")
    # What follows every number is a unit, and no flag.
    flags = FLAG if matches(cells, f"({LIMIT})?({ANY_NUMBER})").any() else "$^"
    for marked, mark, how in (
        (f"{LIMIT}({ANY_NUMBER}).*", f"^{LIMIT}", "as half of a lower limit, or as an upper one"),
        (f"({ANY_NUMBER})({flags})", f"({FLAG})$", "without their flags"),
    ):
        if (found := matches(cells, marked)).any():
            if notes is not None:
                note = f"read {found[codes].sum():,} numbers such as '{cells.filter(found)[0]}'"
                notes.append(Assumption(f"{note} {how}"))
            cells = pc.if_else(found, pc.replace_substring_regex(cells, mark, ""), cells)
    wrong = {mark: ~matches(cells, f"|{_NUMBER[mark]}") for mark in decimal or ".,"}
    decimal = min(wrong, key=lambda mark: wrong[mark].sum())
    problem = "is not a number; if it marks a gap, name it with `missing`"
    _refuse(frame, wrong.pop(decimal)[codes], problem)
    if wrong and not wrong.popitem()[1].any():
        problem = "may hold a decimal or a thousands mark; give `decimal='.'` or `decimal=','`"
        _refuse(frame, matches(cells, ".*[.,].*" if separator == ";" else ".*,.*")[codes], problem)
    for old, new in ((rf"[^\w+\-−{decimal}]", ""), (",", "."), ("−", "-")):
        cells = pc.replace_substring_regex(cells, old, new)
    return (_cast_plain(cells) / (1 + below))[codes], decimal


def _cast_plain(text: pa.ChunkedArray) -> np.ndarray:
    if np.any(blank := pc.is_in(text, pa.array(["", "NA"]))):
        text = pc.if_else(blank, None, text)
    return np.asarray(text.cast("float64"))


def decimal_places(values: np.ndarray) -> int | None:
    """The fewest places that write all the known values exactly, if there are few enough."""
    values = values[~np.isnan(values)]
    for places in range(_MAX_PLACES + 1) if np.all(abs(values) < 2**53) else ():
        if all(np.all(part.round(places) == part) for part in (values[:_SAMPLE], values)):
            return places
    return None


def spell_numbers(values: np.ndarray, places: int | str | None, decimal: str = ".") -> pd.Series:
    """Numbers as text, with NaN as an empty cell. `places` may also be a format, such as "g"."""
    known = ~np.isnan(values)
    form = f"{{:.{places}f}}" if isinstance(places, int) else f"{{:{places or ''}}}"
    # Adding zero turns -0.0 into 0.0.
    spelled = pa.array(map(form.format, (values[known] + 0.0).tolist()), "string")
    text = pc.replace_with_mask(pa.repeat("", len(values)), known, spelled)
    return pd.Series(pc.replace_substring(text, ".", decimal), dtype=TEXT)


def spell_like(numbers: np.ndarray, cells: pd.Series, places: int | str | None) -> pd.Series:
    """Numbers with the decimal mark and the leading zeros of some distinct cells."""
    text = spell_numbers(numbers, places, "," if matches(cells, ".*,.*").any() else ".")
    return text.str.pad(max(map(len, cells[matches(cells, r"0\d.*")]), default=0), fillchar="0")
