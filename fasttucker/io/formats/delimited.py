"""CSV and its relatives. Every cell is read as text, so that it can be written back unchanged."""

import codecs
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fasttucker.checks import MAX_MODES
from fasttucker.io.infer import header as headers
from fasttucker.io.text import FORMULA_START, as_text, empty_rows, matches
from fasttucker.io.time.parts import time_columns

MAX_ROW_BYTES = 1 << 22
# Python's reader, which finds the header, stops at a longer cell, so such cells are cut for it.
_LONGEST_CELL = 1 << 17
_LONG_CELL = re.compile(r'([^\r\n\t,;|"]{1000})[^\r\n\t,;|"]+')
_FIRST_LINES = re.compile(rf"(?:[^\r\n]*(?:\r\n?|\n|$)){{,{4 * headers.HEAD_ROWS}}}")
_TWO_NUMBERS = r'"?-?[\d.]+(?:e[+-]\d+)?"?(\s*[,;]\s*|\s+)"?-?[\d.]+(?:e[+-]\d+)?"?[,;\s]'
_YEARS_AND_NAME = r'("?(1[89]|20)\d\d"?\W+){3,}[^\W\d]'
_TOO_LONG = f"a row is over the limit of {MAX_ROW_BYTES >> 20} MB; is a quotation mark left open?"
_CELLS_PER_WRITE = 1 << 21
_MOST_CLOSING_ROWS = 100
_SIGNED = r"\s*(?:[+-][\d.,\s]*(?:e[+-]?\d+)?%?|[+-][\d.,]+(?:\s?\pL{1,3}|\*+)|[+-]+|[+-]?nan)\s*"


@dataclass(frozen=True)
class Dialect:
    """How a file was written, with the `titles` above its header and any `closing` rows."""

    separator: str = ","
    newline: str = "\n"
    encoding: str = "utf-8"
    bom: bool = False
    suffix: str = ""
    titles: Sequence[list[str]] = ()
    closing: Sequence[list[str]] = ()


@contextlib.contextmanager
def reading_text(encoding: str) -> Iterator[None]:
    """Put what the decoders and parsers complain of in the user's terms."""
    try:
        yield
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding") from None
    except ValueError as error:
        problem = str(error).rpartition("error: ")[2].strip()
        if isinstance(error, UnicodeError) or "UTF8" in problem:
            problem = f"the file is not {encoding} text; give its `encoding`, such as cp1252"
        raise ValueError(_TOO_LONG if "straddl" in problem else problem) from None


def read_text(path: Path, encoding: str, suffix: str) -> tuple[Any, Dialect]:
    """The table in a text file, which may be compressed, or None if the file lists entries."""
    with reading_text(encoding), pa.input_stream(path) as stream:
        start = stream.read(2 * MAX_ROW_BYTES)
        is_all = len(start) < 2 * MAX_ROW_BYTES
        head = codecs.getincrementaldecoder(encoding)().decode(start, is_all)
    end = len(head) if is_all else max(map(head.rfind, "\r\n")) + 1
    if 2 * end < len(head):
        raise ValueError(_TOO_LONG)
    text = next(_FIRST_LINES.finditer(head, 0, end))[0].removeprefix("\ufeff")
    if max(map(len, text.split("\n"))) > _LONGEST_CELL:
        text = _LONG_CELL.sub(r"\1", text)
    if not text.strip():
        raise ValueError("the file is empty")
    newline = re.findall(r"\r\n?|\n", text + "\n")[0]
    dialect = Dialect(",", newline, encoding, head[0] == "\ufeff", suffix)
    if separator := _entry_separator(text, suffix != ".tns"):
        return None, replace(dialect, separator=separator, bom=False)
    if suffix == ".tns":
        raise ValueError("a .tns file has only numbers, and comments that start with #")
    return _read_table(path, text, dialect)


def _entry_separator(text: str, may_be_table: bool) -> str | None:
    """That of a file whose first line, past any comments, is numbers and not a header."""
    comments = []
    for line in text.splitlines():
        first, _, comment = line.partition("#")
        if first := first.strip():
            break
        comments.append(comment)
    found = re.match(_TWO_NUMBERS, first + " ")
    if not found or (may_be_table and re.match(_YEARS_AND_NAME, first)):
        return None
    # Weather services write their header as a comment, and "#" may head a column of numbers.
    separator = found[1].strip() or None
    for line in comments[-3:] * may_be_table:
        names = line.split(separator)
        if len(names) == len(first.split(separator)) and (
            names[MAX_MODES + 1 :] or time_columns(names) or not names[0]
        ):
            return None
    return separator or found[1][0]


def _read_table(path: Path, text: str, dialect: Dialect) -> tuple[pd.DataFrame, Dialect]:
    """The table below any titles, indexed by row number as a spreadsheet shows it."""
    encoding = dialect.encoding
    separator, lined_up = headers.find_separator(text)
    rows, lines = headers.leading_rows(headers.single_spaced(text) if lined_up else text, separator)
    width = headers.usual_width(rows)[0]
    for row in rows:
        if row[:1] == ["#"] and len(row) == width + 1 and headers.names_time(row):
            row[:2] = ["#" + row[1]]
    top = headers.find_header(rows, width)
    header = [re.sub(r'^"+(.*?)"*$', r"\1", name) for name in rows[top]]
    content: Any = path
    with reading_text(encoding):
        # Arrow would recode in a thread of its own, which can outlive an error and abort Python.
        if lined_up or codecs.lookup(encoding).name != "utf-8":
            whole = pa.input_stream(path).read().decode(encoding)
            if lined_up:
                whole, width = headers.squared(headers.single_spaced(whole), lines[top], width)
                header += ["remark"]
            content = pa.py_buffer(whole.encode())
        frame, ragged = _read_rows(content, separator, lines[top], width)
    closing: list[list[str]] = []
    end = len(frame) - int(empty_rows(frame[-_MOST_CLOSING_ROWS:])[::-1].cumprod().sum())
    for skipped, row in enumerate(ragged):
        cells = (headers.leading_rows(row.text, separator)[0] or [[row.text]])[0]
        if not row.text.strip(f"{separator} \t"):
            continue
        last = row.number - lines[top] - skipped > end
        # A row that was cut short starts as the others do.
        cut = not last or re.match(r'"?\d', row.text) or (frame["0"] == cells[0]).any()
        if (cut or len(closing) >= _MOST_CLOSING_ROWS) and not row.text.startswith("# "):
            problem = f"has {row.actual_columns} fields where the others have {width}"
            raise ValueError(f"the row {row.text[:80]!r} {problem}")
        closing += [cells] * last
    frame.columns = pd.Index((header + [""] * width)[:width], dtype=object)
    frame.index += top + 2
    return frame, replace(dialect, separator=separator, titles=rows[:top], closing=closing)


def _read_rows(content: Any, separator: str, skip: int, width: int) -> tuple[pd.DataFrame, Any]:
    """The rows of `width` fields, and Arrow's records of the others."""
    names = list(map(str, range(width)))
    ragged = []

    def keep(row: Any) -> str:
        ragged.append(row)
        return "skip"

    def read(handler: Any) -> pd.DataFrame:
        return csv.read_csv(
            pa.input_stream(content),
            csv.ReadOptions(
                use_threads=not handler,
                skip_rows=skip,
                column_names=names,
                block_size=MAX_ROW_BYTES,
            ),
            csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handler,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, "string")),
        ).to_pandas(types_mapper=pd.ArrowDtype)

    with contextlib.suppress(ValueError):
        return read(None), []
    # One thread knows the number of each row.
    return read(keep), ragged


def write_delimited(frame: pd.DataFrame, path: Path, dialect: Dialect, header: bool = True) -> None:
    """Quote only where needed, and keep text from running as a spreadsheet formula."""
    encode = codecs.getincrementalencoder(dialect.encoding)().encode
    separator = dialect.separator

    def lines(rows: Any) -> list[str]:
        return [separator.join(_guarded([row], separator).to_pylist()) for row in rows]

    def write(text: list[str]) -> None:
        stream.write(encode(dialect.newline.join([*text, ""])))

    with pa.output_stream(path) as stream:
        stream.write(encode("\ufeff" * dialect.bom))
        write(lines([*dialect.titles, list(map(str, frame))] * header))
        step = _CELLS_PER_WRITE // frame.shape[1] + 1
        for start in range(0, len(frame), step):
            columns = [_guarded(x, separator) for _, x in frame.iloc[start : start + step].items()]
            write(pc.binary_join_element_wise(*columns, separator).to_pylist())
        write(lines(dialect.closing))


def _guarded(column: Any, separator: str) -> Any:
    cells = as_text(column)
    special = f'.*["\r\n{separator}].*'
    if not matches(cells, f"(?s){FORMULA_START}.*|{special}").any():
        return cells
    formula = matches(cells, f"(?s){FORMULA_START}.*") & ~matches(cells, _SIGNED)
    cells = pc.if_else(formula, pc.binary_join_element_wise("'", cells, ""), cells)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(matches(cells, f"(?s){special}"), quoted, cells)
