"""Finding a table's separator and header among the first rows of a file."""

import csv
import io
import re
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.io.text.cells import matches, name_key
from fasttucker.io.text.names import TIME_WORDS
from fasttucker.io.text.numbers import ANY_NUMBER
from fasttucker.io.time.formats import looks_like_dates
from fasttucker.io.time.parts import time_columns

HEAD_ROWS = 300
_NAMES_CHECKED = 6
# Commas, and then spaces, come last because they also stand inside cells.
_SEPARATORS = "\t;|,"
_AGREED = 0.8
_TITLES = 10
_ENOUGH_ROWS = 30
_ENOUGH_CELLS = 30_000
_RUNS_OF_BLANKS = re.compile(r'("[^"\r\n]*")|(?:^[ \t]+|[ \t]+(?=[ \t]|\r|$))', re.MULTILINE)


def single_spaced(text: str) -> str:
    """Columns that are lined up with blanks, with one space between them."""
    return _RUNS_OF_BLANKS.sub(r"\1", text).replace("\t", " ")


def squared(text: str, skip: int, width: int) -> tuple[str, int]:
    """Single-spaced lines, and their width, with room for what blanks alone cannot show.

    Units may stand under the last columns only, and some rows may end in a word.
    """
    lines = text.splitlines()
    counts = [line.count(" ") + 1 for line in lines]
    if lines[skip:] and lines[skip] and counts[skip] < width and not lines[skip][0].isdecimal():
        lines[skip] = " " * (width - counts[skip]) + lines[skip]
        counts[skip] = width
    rows = [k for k in range(skip, len(lines)) if counts[k] == width + 1 and '"' not in lines[k]]
    if not rows or not all(lines[k].rpartition(" ")[2].isalpha() for k in rows):
        return "\n".join(lines), width
    ends = (" " * (k >= skip and count == width) for k, count in enumerate(counts))
    return "\n".join(map(str.__add__, lines, ends)), width + 1


def find_separator(text: str) -> tuple[str, bool]:
    """The separator, and whether it is any run of blanks."""
    shares = {(mark, False): _agreement(text, mark) for mark in _SEPARATORS}
    if max(shares.values()) < _AGREED:
        # Between single spaces, two in a row enclose an empty cell.
        single = _agreement(text, " ", 1)
        if single < 1 or "   " in text:
            shares[" ", True] = _agreement(single_spaced(text), " ")
        shares[" ", False] = min(single, _AGREED)
    return max(shares, key=lambda way: shares[way]) if max(shares.values()) else (",", False)


def _agreement(text: str, separator: str, most: float = _AGREED) -> float:
    width, share = usual_width(leading_rows(text, separator)[0])
    return min(share, most) * (width > 1)


def leading_rows(text: str, separator: str) -> tuple[list[list[str]], list[int]]:
    """Some rows, and the number of the line on which each ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    rows: list[list[str]] = []
    lines = []
    try:
        for row in reader:
            rows.append(row)
            lines.append(reader.line_num)
            plenty = len(rows) >= _ENOUGH_ROWS and len(rows) * len(row) > _ENOUGH_CELLS
            if plenty or len(rows) == HEAD_ROWS:
                break
    except csv.Error:
        pass  # With the wrong separator, a long line is one oversized field.
    return rows, lines


def usual_width(rows: list[list[str]]) -> tuple[int, float]:
    """The commonest number of fields in the later rows, past any titles, and its share."""
    widths = [len(row) for row in rows if "".join(row).strip() and not row[0].startswith("#")]
    later = widths[len(widths) // 3 :]
    width, count = max(Counter(later).items(), key=lambda item: item[::-1], default=(1, 0))
    return width, count / max(len(later), 1)


def names_time(row: list[str]) -> bool:
    return bool(time_columns(row)) or any(name_key(x).lstrip("# ") in TIME_WORDS[:-1] for x in row)


def find_header(rows: list[list[str]], width: int) -> int:
    """The fullest row that stands above the numbers. The corner cell may be empty."""
    used = sum(any(row[k].strip() for row in rows if len(row) == width) for k in range(width))
    best = None
    most = (False, used / 2)
    for number, row in enumerate(rows):
        filled = bool(row) + sum(bool(cell.strip()) for cell in row[1:])
        if filled <= used / 2 or not "".join(row).strip() or any(row[width:]):
            continue
        if row[0].startswith("#") and len(row) != width:
            continue
        if _numbers(row).any():
            # A logger or a station describes itself, numbers and all, above the header.
            below = [x for x in rows[number + 1 : number + _TITLES] if len(x) == width]
            if not (most[0] or names_time(row)) and any(map(_is_time_header, below)):
                continue
            # A header can hold numbers (years, sensors) only if nothing above it will do.
            return number if best is None or most[1] < used - 1 else best
        if (merit := (filled >= used - 1 and names_time(row), filled)) > most:
            best = number
            most = merit
    if best is None:
        raise ValueError("found no header: the first rows differ in their number of fields")
    return best


def check_header(rows: list[list[str]], top: int, width: int) -> None:
    header = rows[top]
    below = [row for row in rows[top + 1 :] if len(row) == width]
    if not any("".join(row).strip() for row in rows[top + 1 :]):
        raise ValueError("the file has a header but no rows")
    if any("".join(row[len(header) :]).strip() for row in below):
        raise ValueError(f"the header has {len(header)} names but the rows have {width} fields")
    if _numbers(header).all():
        raise ValueError(
            f"row {top + 1} is not column names; above bare entries, start text with #"
        )
    for column, name in enumerate(header[: min(width, _NAMES_CHECKED)]):
        cells = [row[column] for row in below[:3]]
        if name.strip() and all(looks_like_dates(pd.Series(part)) for part in ([name], cells)):
            raise ValueError(f"the first row holds the date {name!r}; add a row of column names")


def _is_time_header(row: list[str]) -> bool:
    return names_time(row[:_NAMES_CHECKED]) and not _numbers(row).any()


def _numbers(row: list[str]) -> np.ndarray:
    return matches(pa.array([cell.strip() for cell in row], pa.string()), ANY_NUMBER)
