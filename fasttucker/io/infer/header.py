"""Finding a table's separator and header among the first rows of a file."""

import contextlib
import csv
import io
import re
from typing import Any

import pandas as pd

from fasttucker.io.text import ANY_NUMBER, TIME_WORDS, matches, name_key
from fasttucker.io.time.formats import looks_like_dates
from fasttucker.io.time.parts import time_columns

HEAD_ROWS = 300
_NAMES_CHECKED = 6
# Commas, and then spaces, come last because they also stand inside cells.
_SEPARATORS = "\t;|,"
_AGREED = 0.8
_TITLES = 9
_ENOUGH_ROWS = 30
_ENOUGH_CELLS = 30_000
_RUNS_OF_BLANKS = re.compile(r'("[^"\r\n]*")|(?:^[ \t]+|[ \t]+(?=[ \t]|\r|$))', re.MULTILINE)
Rows = list[list[str]]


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

    def agreement(text: str, separator: str) -> float:
        width, share = usual_width(leading_rows(text, separator)[0])
        return share * (width > 1)

    shares = {(mark, False): min(agreement(text, mark), _AGREED) for mark in _SEPARATORS}
    if max(shares.values()) < _AGREED:
        # Between single spaces, two in a row enclose an empty cell.
        single = agreement(text, " ")
        if single < 1 or "   " in text:
            shares[" ", True] = min(agreement(single_spaced(text), " "), _AGREED)
        shares[" ", False] = min(single, _AGREED)
    return max(shares, key=shares.__getitem__) if any(shares.values()) else (",", False)


def leading_rows(text: str, separator: str) -> tuple[Rows, list[int]]:
    """Some rows, and the number of the line on which each ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    rows = []
    lines = []
    # With the wrong separator, a long line is one oversized field.
    with contextlib.suppress(csv.Error):
        for row in reader:
            rows.append(row)
            lines.append(reader.line_num)
            if len(rows) >= min(HEAD_ROWS, max(_ENOUGH_ROWS, _ENOUGH_CELLS / (len(row) + 1))):
                break
    return rows, lines


def usual_width(rows: Rows) -> tuple[int, float]:
    """The commonest number of fields in the later rows, past any titles, and its share."""
    widths = [len(row) for row in rows if _text(row) and not row[0].startswith("#")]
    later = widths[len(widths) // 3 :] or [1]
    count, width = max((later.count(width), width) for width in set(later))
    return width, count / len(later)


def names_time(row: list[str]) -> bool:
    return bool(time_columns(row)) or any(name_key(x).lstrip("# ") in TIME_WORDS[:-1] for x in row)


def find_header(rows: Rows, width: int) -> int:
    """The fullest row that stands above the numbers. The corner cell may be empty."""
    full = [row for row in rows if len(row) == width]
    used = sum(any(map(str.strip, column)) for column in zip(*full, strict=True))
    top = None
    most = (False, used / 2)
    for number, row in enumerate(rows):
        filled = 1 + sum(bool(cell.strip()) for cell in row[1:])
        if filled <= used / 2 or not _text(row) or any(row[width:]):
            continue
        if row[0].startswith("#") and len(row) != width:
            continue
        if _numbers(row).any():
            # A logger or a station describes itself, numbers and all, above the header.
            below = (x for x in rows[number + 1 :][:_TITLES] if len(x) == width)
            later = (names_time(x[:_NAMES_CHECKED]) and not _numbers(x).any() for x in below)
            if most[0] or names_time(row) or not any(later):
                # A header can hold numbers (years, sensors) only if nothing above it will do.
                top = number if top is None or most[1] < used - 1 else top
                break
        elif (merit := (filled >= used - 1 and names_time(row), filled)) > most:
            top = number
            most = merit
    if top is None:
        raise ValueError("found no header: the first rows differ in their number of fields")
    header, *rest = rows[top:]
    body = [row for row in rest if len(row) == width]
    if not any(map(_text, rest)):
        raise ValueError("the file has a header but no rows")
    if any(_text(row[len(header) :]) for row in body):
        raise ValueError(f"the header has {len(header)} names but the rows have {width} fields")
    if _numbers(header).all():
        raise ValueError(
            f"row {top + 1} is not column names; above bare entries, start text with #"
        )
    for name, *cells in zip(header[:_NAMES_CHECKED], *body[:3], strict=False):
        if looks_like_dates(pd.Series([name])) and looks_like_dates(pd.Series(cells)):
            raise ValueError(f"the first row holds the date {name!r}; add a row of column names")
    return top


def _text(row: list[str]) -> str:
    return "".join(row).strip()


def _numbers(row: list[str]) -> Any:
    return matches([row], rf"\s*({ANY_NUMBER})\s*")
