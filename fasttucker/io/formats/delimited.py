"""CSV and its relatives. Every cell is read as text, so that it can be written back unchanged."""

import codecs
import csv
import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fasttucker.io.infer import header as headers
from fasttucker.io.text.cells import FORMULA_START, as_text, empty_rows, matches

MAX_ROW_BYTES = 1 << 22
_LONG_CELL = re.compile(r'([^\r\n\t,;|"]{1000})[^\r\n\t,;|"]+')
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
    titles: list[list[str]] = field(default_factory=list)
    suffix: str = ""
    closing: list[list[str]] = field(default_factory=list)


def read_head(path: Path, encoding: str) -> str:
    """The first whole lines of a text file, which may be compressed."""
    try:
        decoder = codecs.getincrementaldecoder(encoding)()
        with pa.input_stream(str(path)) as stream:
            start = stream.read(2 * MAX_ROW_BYTES)
        head = decoder.decode(start, final=len(start) < 2 * MAX_ROW_BYTES)
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding") from None
    except UnicodeError:
        raise not_text(encoding) from None
    if len(start) == 2 * MAX_ROW_BYTES:
        end = max(head.rfind("\n"), head.rfind("\r")) + 1
        if 2 * end < len(head):
            raise _too_long()
        head = head[:end]
    if not head.strip("\ufeff \t\r\n"):
        raise ValueError("the file is empty")
    lines = itertools.islice(re.finditer(r"\r\n?|\n", head), 4 * headers.HEAD_ROWS, None)
    head = head[: last.end()] if (last := next(lines, None)) else head
    # Python's reader, which finds the header, stops at a long cell.
    longest = max(map(len, head.splitlines()))
    return _LONG_CELL.sub(r"\1", head) if longest > csv.field_size_limit() else head


def line_end(head: str) -> str:
    return found[0] if (found := re.search(r"\r\n|\r|\n", head)) else "\n"


def read_delimited(path: Path, head: str, encoding: str) -> tuple[pd.DataFrame, Dialect]:
    """The table below any titles, indexed by row number as a spreadsheet shows it."""
    text = head.removeprefix("\ufeff")
    separator, lined_up = headers.find_separator(text)
    rows, lines = headers.leading_rows(headers.single_spaced(text) if lined_up else text, separator)
    width = headers.usual_width(rows)[0]
    for row in rows:
        if row[:1] == ["#"] and len(row) == width + 1 and headers.names_time(row):
            row[:2] = ["#" + row[1]]
    top = headers.find_header(rows, width)
    header = [name.strip('"') if name[:1] == '"' else name for name in rows[top]]
    headers.check_header(rows, top, width)
    content: Any = str(path)
    # Arrow would recode in a thread of its own, which can outlive an error and abort Python.
    if lined_up or codecs.lookup(encoding).name != "utf-8":
        try:
            whole = pa.input_stream(content).read().decode(encoding)
        except UnicodeError:
            raise not_text(encoding) from None
        if lined_up:
            whole, width = headers.squared(headers.single_spaced(whole), lines[top], width)
            header += ["remark"]
        content = pa.py_buffer(whole.encode())
    try:
        frame, closing = _read_rows(content, separator, lines[top], width)
    except pa.ArrowInvalid as error:
        if "straddl" in str(error):
            raise _too_long() from None
        raise not_text(encoding) if "UTF8" in str(error) else ValueError(str(error)) from None
    frame.columns = pd.Index((header + [""] * width)[:width], dtype=object)
    frame.index += top + 2
    dialect = Dialect(separator, line_end(head), encoding, text != head, rows[:top], "", closing)
    return frame, dialect


def _read_rows(
    content: Any, separator: str, skip: int, width: int
) -> tuple[pd.DataFrame, list[list[str]]]:
    """The rows of `width` fields, and any others that close the file."""
    names = [str(column) for column in range(width)]
    ragged = []

    def read(handler: Any) -> pd.DataFrame:
        table = pyarrow.csv.read_csv(
            pa.input_stream(content),
            pyarrow.csv.ReadOptions(
                use_threads=not handler,
                skip_rows=skip,
                column_names=names,
                block_size=MAX_ROW_BYTES,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handler,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        return table.to_pandas(types_mapper=pd.ArrowDtype)

    def keep(row: Any) -> str:
        ragged.append(row)
        return "skip"

    try:
        return read(None), []
    except pa.ArrowInvalid as error:
        if "Expected" not in str(error):
            raise
    # One thread knows the number of each row.
    frame = read(keep)
    closing: list[list[str]] = []
    end = len(frame)
    for row in empty_rows(frame[-_MOST_CLOSING_ROWS:])[::-1]:
        end -= row + max(len(frame) - _MOST_CLOSING_ROWS, 0) == end - 1
    for skipped, row in enumerate(ragged):
        cells = (headers.leading_rows(row.text, separator)[0] or [[row.text]])[0]
        if not row.text.strip(f"{separator} \t"):
            continue
        comment = row.text.startswith("# ")
        last = row.number - skip - 1 - skipped >= end
        # A row that was cut short starts as the others do.
        cut = re.match(r'"?\d', row.text) or (last and (frame["0"] == cells[0]).any())
        if not comment and (cut or not last or len(closing) >= _MOST_CLOSING_ROWS):
            problem = f"has {row.actual_columns} fields where the others have {width}"
            raise ValueError(f"the row {row.text[:80]!r} {problem}")
        closing += [cells] if last else []
    return frame, closing


def _too_long() -> ValueError:
    return ValueError(
        f"a row is over the limit of {MAX_ROW_BYTES >> 20} MB; is a quotation mark left open?"
    )


def write_delimited(frame: pd.DataFrame, path: Path, dialect: Dialect, header: bool = True) -> None:
    """Quote only where needed, and keep text from running as a spreadsheet formula."""
    encoder = codecs.getincrementalencoder(dialect.encoding)()

    def line(row: list[str]) -> bytes:
        cells = _guarded(pa.array(row, pa.string()), dialect.separator).to_pylist()
        return encoder.encode(dialect.separator.join(cells) + dialect.newline)

    top = [*dialect.titles, [str(name) for name in frame.columns]] if header else []
    with pa.output_stream(str(path)) as stream:
        stream.write(encoder.encode("\ufeff" * dialect.bom))
        stream.write(b"".join(map(line, top)))
        step = _CELLS_PER_WRITE // frame.shape[1] + 1
        for start in range(0, len(frame), step):
            columns = [
                _guarded(pc.fill_null(as_text(column), ""), dialect.separator)
                for _, column in frame.iloc[start : start + step].items()
            ]
            lines = pc.binary_join_element_wise(*columns, dialect.separator).to_pylist()
            stream.write(encoder.encode(dialect.newline.join([*lines, ""])))
        stream.write(b"".join(map(line, dialect.closing)))


def _guarded(cells: Any, separator: str) -> Any:
    special = f'["\r\n{separator}]'
    if not pc.any(pc.match_substring_regex(cells, f"^{FORMULA_START}|{special}")).as_py():
        return cells
    formula = matches(cells, f"(?s){FORMULA_START}.*") & ~matches(cells, _SIGNED)
    cells = pc.if_else(formula, pc.binary_join_element_wise("'", cells, ""), cells)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, special), quoted, cells)


def not_text(encoding: str) -> ValueError:
    return ValueError(f"the file is not {encoding} text; give its `encoding`, such as cp1252")
