"""CSV and its relatives. Every cell is read as text, so that it can be written back unchanged."""

import codecs
import csv
import io
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fasttucker.io.text.cells import FORMULA_START, as_text, matches
from fasttucker.io.text.dates import looks_like_dates
from fasttucker.io.text.numbers import ANY_NUMBER

_HEAD_BYTES = 1 << 22
_HEAD_ROWS = 100
_NAMES_CHECKED = 6
_BLOCK_BYTES = 1 << 22
_CELLS_PER_WRITE = 1 << 21
# Commas and spaces come last because they also stand inside cells.
_SEPARATORS = "\t;|, "
_SIGNED = r"\s*(?:[+-][\d.,\s]*(?:e[+-]?\d+)?%?|[+-]+|[+-]?nan)\s*"


@dataclass(frozen=True)
class Dialect:
    """How a file was written. `titles` are the rows above the header."""

    separator: str = ","
    newline: str = "\n"
    encoding: str = "utf-8"
    bom: bool = False
    titles: list[list[str]] = field(default_factory=list)
    suffix: str = ""


def read_head(path: Path, encoding: str) -> str:
    """The first whole lines of a text file, which may be compressed."""
    try:
        decoder = codecs.getincrementaldecoder(encoding)()
        with pa.input_stream(str(path)) as stream:
            start = stream.read(_HEAD_BYTES)
        head = decoder.decode(start, final=len(start) < _HEAD_BYTES)
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding") from None
    except UnicodeError:
        raise not_text(encoding) from None
    if len(start) == _HEAD_BYTES:
        head = head[: max(head.rfind("\n"), head.rfind("\r")) + 1]
        if not head:
            raise ValueError(f"the first line is over the limit of {_HEAD_BYTES >> 20} MB")
    if not head.strip("\ufeff \t\r\n"):
        raise ValueError("the file is empty")
    return head


def line_end(head: str) -> str:
    return found[0] if (found := re.search(r"\r\n|\r|\n", head)) else "\n"


def read_delimited(path: Path, head: str, encoding: str) -> tuple[pd.DataFrame, Dialect]:
    """The table below any titles, indexed by row number as a spreadsheet shows it."""
    text = head.removeprefix("\ufeff")
    separator = _find_separator(text)
    rows, lines = _first_rows(text, separator)
    width = _usual_width(rows)[0]
    top = _find_header(rows, width)
    header = [name.strip('"') if name[:1] == '"' else name for name in rows[top]]
    _check_header(rows, top, width)
    header = (header + [""] * width)[:width]
    names = [str(column) for column in range(width)]
    ragged: list[Any] = []

    def skip_blank(row: Any) -> str:
        if row.text.strip(f"{separator} \t") and not row.text.startswith("# "):
            ragged.append(row)
            return "error"
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.input_stream(str(path)),
            pyarrow.csv.ReadOptions(
                skip_rows=lines[top], column_names=names, encoding=encoding, block_size=_BLOCK_BYTES
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=skip_blank,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except (pa.ArrowInvalid, UnicodeError) as error:
        if ragged:
            row = ragged[0]
            problem = f"has {row.actual_columns} fields where the others have {width}"
            raise ValueError(f"the row {row.text[:80]!r} {problem}") from None
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise not_text(encoding) from None
        raise
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    frame.columns = pd.Index(header, dtype=object)
    frame.index += top + 2
    return frame, Dialect(separator, line_end(head), encoding, text != head, rows[:top])


def write_delimited(frame: pd.DataFrame, path: Path, dialect: Dialect, header: bool = True) -> None:
    """Quote only where needed, and keep text from running as a spreadsheet formula."""
    encoder = codecs.getincrementalencoder(dialect.encoding)()
    top = [*dialect.titles, [str(name) for name in frame.columns]] if header else []
    with pa.output_stream(str(path)) as stream:
        stream.write(encoder.encode("\ufeff" * dialect.bom))
        for row in top:
            cells = _guarded(pa.array(row, pa.string()), dialect.separator).to_pylist()
            stream.write(encoder.encode(dialect.separator.join(cells) + dialect.newline))
        step = _CELLS_PER_WRITE // frame.shape[1] + 1
        for start in range(0, len(frame), step):
            columns = [
                _guarded(pc.fill_null(as_text(column), "").cast(pa.string()), dialect.separator)
                for _, column in frame.iloc[start : start + step].items()
            ]
            lines = pc.binary_join_element_wise(*columns, dialect.separator).to_pylist()
            stream.write(encoder.encode(dialect.newline.join([*lines, ""])))


def _guarded(cells: Any, separator: str) -> Any:
    special = f'["\r\n{separator}]'
    if not pc.any(pc.match_substring_regex(cells, f"^{FORMULA_START}|{special}")).as_py():
        return cells
    formula = matches(cells, f"(?s){FORMULA_START}.*") & ~matches(cells, _SIGNED)
    cells = pc.if_else(formula, pc.binary_join_element_wise("'", cells, ""), cells)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, special), quoted, cells)


def not_text(encoding: str) -> ValueError:
    return ValueError(f"the file is not {encoding} text; give its --encoding, such as cp1252")


def _first_rows(text: str, separator: str) -> tuple[list[list[str]], list[int]]:
    """Some rows, and the number of the line on which each ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    rows, lines = [], []
    try:
        for row in reader:
            rows.append(row)
            lines.append(reader.line_num)
            if len(rows) == _HEAD_ROWS:
                break
    except csv.Error:
        pass  # With the wrong separator, a long line is one oversized field.
    return rows, lines


def _usual_width(rows: list[list[str]]) -> tuple[int, float]:
    """The commonest number of fields in the later rows, past any titles, and its share."""
    widths = [len(row) for row in rows if "".join(row).strip() and not row[0].startswith("#")]
    later = widths[len(widths) // 3 :]
    width, count = max(Counter(later).items(), key=lambda item: item[::-1], default=(1, 0))
    return width, count / max(len(later), 1)


def _find_separator(text: str) -> str:
    widths = {mark: _usual_width(_first_rows(text, mark)[0]) for mark in _SEPARATORS}
    shares = {mark: min(share, 0.8) for mark, (width, share) in widths.items() if width > 1}
    return max(shares, key=lambda mark: shares[mark], default=",")


def _find_header(rows: list[list[str]], width: int) -> int:
    """The fullest row that stands above the numbers. The corner cell may be empty."""
    used = sum(any(row[k].strip() for row in rows if len(row) == width) for k in range(width))
    best, most = None, used / 2
    for number, row in enumerate(rows):
        filled = bool(row) + sum(bool(cell.strip()) for cell in row[1:])
        if filled <= used / 2 or not "".join(row).strip() or any(row[width:]):
            continue
        if row[0].startswith("#") and len(row) != width:
            continue
        if matches(pa.array([cell.strip() for cell in row]), ANY_NUMBER).any():
            # A header can hold numbers (years, sensors) only if nothing above it will do.
            return number if best is None or most < used - 1 else best
        if filled > most:
            best, most = number, filled
    if best is None:
        raise ValueError("found no header: the first rows differ in their number of fields")
    return best


def _check_header(rows: list[list[str]], top: int, width: int) -> None:
    header, below = rows[top], [row for row in rows[top + 1 :] if len(row) == width]
    if not any("".join(row).strip() for row in rows[top + 1 :]):
        raise ValueError("the file has a header but no rows")
    if any("".join(row[len(header) :]).strip() for row in below):
        raise ValueError(f"the header has {len(header)} names but the rows have {width} fields")
    if matches(pa.array([name.strip() for name in header]), ANY_NUMBER).all():
        raise ValueError(
            f"row {top + 1} is not column names; above bare entries, start text with #"
        )
    for column, name in enumerate(header[: min(width, _NAMES_CHECKED)]):
        cells = [row[column] for row in below[:3]]
        if name.strip() and all(looks_like_dates(pd.Series(part)) for part in ([name], cells)):
            raise ValueError(f"the first row holds the date {name!r}; add a row of column names")
