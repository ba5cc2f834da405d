"""Workbooks. A filled one is a copy of the input, in which only the filled cells are set."""

import copy
import re
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasttucker.io.infer import header
from fasttucker.io.notes import decoding, require
from fasttucker.io.text.cells import listing

_MOST_ROWS = 1_048_576
_MOST_COLUMNS = 16_384
_ROW = re.compile(r"(?:^|(?<=[:! ]))(\$?[A-Z]{1,3}\$?|\$?)(\d+)(?=$|[: ])")
_CONTROL = re.compile(r"[\0-\10\13\14\16-\37]")


class Sheet(NamedTuple):
    """Where in a workbook a table was read.

    Attributes:
        cells: The sheet's values, with a formula's last result, and where the `formulas` are.
        titles: The rows above the header, as text.
        others: The names of the other sheets that hold something.
    """

    path: Path
    name: str
    cells: np.ndarray
    formulas: np.ndarray
    titles: list[list[str]]
    others: list[str]


def read_sheet(path: Path, name: str | None) -> tuple[pd.DataFrame, Sheet]:
    """The table of the named sheet or the fullest, indexed by row number."""
    with decoding(".xlsx"):
        sheets = _read_cells(path, results=True)
    name = max(sheets, key=lambda own: sheets[own][0].size) if name is None else name
    if name not in sheets:
        raise ValueError(f"`sheet` must be one of {listing(sheets)}, not {name!r}")
    cells, source = sheets[name]
    written = (
        _read_cells(path, results=False)[name][0] if re.search(rb"<(\w+:)?f\b", source) else cells
    )
    formulas = cells != written
    used = np.argwhere(pd.notna(written))
    if not len(used):
        raise ValueError(f"sheet {name!r} is empty")
    cells = cells[: used[:, 0].max() + 1, : used[:, 1].max() + 1]
    # A label that is merged over some rows is the label of each. openpyxl's quick reader, which is
    # half again as fast as its full one, does not tell of merges.
    for area in re.findall(rb'mergeCell ref="(.*?)"', source):
        left, first, _, last = require("openpyxl").utils.range_boundaries(area.decode())
        column = cells[first - 1 : last, left - 1 : left]
        column[:] = column[:1]
    rows = [["" if x is None else str(x) for x in row] for row in cells[: header.HEAD_ROWS]]
    top = header.find_header(rows, cells.shape[1])
    header.check_header(rows, top, cells.shape[1])
    for row in np.flatnonzero(formulas[top : len(cells), 0] & pd.isna(cells[top:, 0]))[:1]:
        problem = "starts with a formula whose result was not saved"
        raise ValueError(f"row {top + row + 1} {problem}; open and save the file in a spreadsheet")
    frame = pd.DataFrame(cells[top + 1 :], range(top + 2, len(cells) + 1)).convert_dtypes()
    frame.columns = pd.Index(["" if x is None else x for x in cells[top]], dtype=object)
    others = [own for own in sheets if own != name and sheets[own][0].size]
    return frame, Sheet(path, name, cells, formulas, rows[:top], others)


def check_sheet_size(rows: int, columns: int) -> None:
    if rows > _MOST_ROWS or columns > _MOST_COLUMNS:
        raise ValueError(
            f"the result has {rows:,} rows and {columns:,} columns, but a sheet holds "
            f"{_MOST_ROWS:,} and {_MOST_COLUMNS:,}; write CSV or Parquet"
        )


def write_sheet(frame: pd.DataFrame, path: Path, origin: Sheet | None) -> None:
    """The frame's index has each row's number in the `origin`, or -1 for a new row."""
    openpyxl = require("openpyxl")
    book = openpyxl.load_workbook(origin.path, rich_text=True) if origin else openpyxl.Workbook()
    sheet = book[origin.name] if origin else book.active
    top = len(origin.titles) + 1 if origin else 1
    old = origin.cells if origin else np.empty((1, 0))
    numbers = np.r_[top, frame.index if origin else np.full(len(frame), -1)]
    is_new = numbers < 0
    # A new row goes below the last old one before it, which is also where its style comes from.
    above = np.maximum.accumulate(numbers)
    rows = above + np.cumsum(is_new)
    check_sheet_size(len(old) + is_new.sum(), frame.shape[1])
    if origin and is_new.any():
        _insert_rows(sheet, above[is_new])
    models = rows[~is_new][np.maximum(np.cumsum(~is_new) - 1, 1)] if origin else rows
    for place, (name, column) in enumerate(frame.items()):
        for row, number, model, value in zip(
            rows.tolist(), numbers, models.tolist(), [name, *column], strict=True
        ):
            is_old = number > 0 and place < old.shape[1]
            if pd.isna(value) is True or str(value) == "":
                continue
            if is_old and (old[number - 1, place] == value or origin.formulas[number - 1, place]):  # type: ignore[union-attr]
                continue
            cell = sheet.cell(row, place + 1)
            if origin and number < 0:
                cell._style = copy.copy(sheet.cell(model, place + 1)._style)
            if not isinstance(cell, openpyxl.cell.MergedCell):
                _set(cell, value)
    book.save(path)


def _read_cells(path: Path, results: bool) -> dict[str, tuple[np.ndarray, bytes]]:
    """Each sheet's cells, with formulas or with their last `results`, and its XML."""
    sheets = {}
    with closing(require("openpyxl").load_workbook(path, True, data_only=results)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some writers state them wrongly.
            cells = pd.DataFrame(list(map(list, sheet.values)), dtype=object).to_numpy(copy=True)
            sheets[sheet.title] = cells, sheet._get_source().read()
    return sheets


def _set(cell: Any, value: Any) -> None:
    try:
        # A spreadsheet has no time zones, and holds control characters only as escapes.
        value = str(value) if getattr(value, "tzinfo", None) else value
        is_text = isinstance(value, str)
        cell.value = _CONTROL.sub(lambda x: f"_x{ord(x[0]):04X}_", value) if is_text else value
    except ValueError:  # Periods, lists and the like.
        return _set(cell, str(value))
    if is_text:
        cell.data_type = "s"  # Text that starts with "=" stays text.


def _insert_rows(sheet: Any, above: np.ndarray) -> None:
    """Add a row below each of these, and move all that refers to later rows, as Excel does."""
    openpyxl = require("openpyxl")

    def moved(area: Any) -> str:
        def row(found: re.Match[str]) -> str:
            number = int(found[2])
            return f"{found[1]}{min(number + above.searchsorted(number), _MOST_ROWS)}"

        return _ROW.sub(row, str(area))

    def moved_formula(text: str, home: Any) -> str:
        tokens = openpyxl.formula.Tokenizer(text)
        for token in (token for token in tokens.items if token.subtype == "RANGE"):
            owner, mark, area = token.value.rpartition("!")
            if (owner.strip("'").replace("''", "'") or home) == sheet.title:
                token.value = owner + mark + moved(area)
        return tokens.render()

    for own in sheet.parent.worksheets:
        for cell in (cell for cell in own._cells.values() if cell.data_type == "f"):
            if isinstance(cell.value, str):
                cell.value = moved_formula(cell.value, own.title)
            elif text := getattr(cell.value, "text", None):  # An array formula.
                cell.value.text = moved_formula(text, own.title)
                cell.value.ref = moved(cell.value.ref) if own is sheet else cell.value.ref
    for name in (*sheet.parent.defined_names.values(), *sheet.defined_names.values()):
        name.attr_text = moved_formula(f"={name.attr_text}", None)[1:]
    tables = sheet.tables.values()
    for part in (sheet.auto_filter, *tables, *(table.autoFilter for table in tables)):
        if part and part.ref:
            part.ref = moved(part.ref)
    for rule in sheet.data_validations.dataValidation:
        rule.sqref = moved(rule.sqref)
    formats = sheet.conditional_formatting
    sheet.conditional_formatting = type(formats)()
    for area in formats:
        for rule in area.rules:
            sheet.conditional_formatting.add(moved(area.sqref), rule)
    merged = [str(area) for area in sheet.merged_cells.ranges]
    for area in merged:
        sheet.unmerge_cells(area)
    for cell in sheet._cells.values():
        cell.row += int(above.searchsorted(cell.row))
        if cell.hyperlink:
            cell.hyperlink.ref = cell.coordinate
    sheet._cells = {(cell.row, cell.column): cell for cell in sheet._cells.values()}
    for area in merged:
        sheet.merge_cells(moved(area))
