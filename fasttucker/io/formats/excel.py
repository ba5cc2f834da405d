"""Workbooks. A filled one is a copy of the input, in which only the filled cells are set."""

import re
from contextlib import closing
from copy import copy
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import pandas as pd

from fasttucker.io.infer.header import HEAD_ROWS, Rows, find_header
from fasttucker.io.notes import decoding, require
from fasttucker.io.text import listing

_MOST_ROWS = 1_048_576
_MOST_COLUMNS = 16_384
_ROW = r"(?:^|(?<=[:! ]))(\$?[A-Z]{1,3}\$?|\$?)(\d+)(?=$|[: ])"
_MERGED_ROWS = rb'mergeCell ref="[A-Z]+(\d+):[A-Z]+(?!\1")\d'
_STYLES = ("font", "fill", "border", "alignment", "number_format", "protection")
_CONTROL = re.compile(r"[\0-\10\13\14\16-\37]")


class Sheet(NamedTuple):
    """Where in a workbook a table was read.

    Attributes:
        cells: The sheet's values, with a formula's last result, and where the `formulas` are.
        titles: The rows above the header, as text.
        names: Its own, and those of the other sheets that hold something.
    """

    path: Path
    names: list[str]
    cells: np.ndarray
    formulas: np.ndarray
    titles: Rows


def read_sheet(path: Path, name: str | None) -> tuple[pd.DataFrame, Sheet]:
    """The table of the named sheet or the fullest, indexed by row number."""
    require("openpyxl")
    with decoding(".xlsx"), ZipFile(path) as archive:
        source = b"".join(archive.read(part) for part in archive.namelist() if "sheets/" in part)
        # openpyxl's quick reader, which is half again as fast, does not tell of merged cells.
        written = sheets = _read_cells(path, not re.search(_MERGED_ROWS, source), True)
        if re.search(rb"<(\w+:)?f\b", source):
            written = _read_cells(path, True, False)
    name = name or max(sheets, key=lambda own: sheets[own].size)
    if name not in sheets:
        raise ValueError(f"`sheet` must be one of {listing(sheets)}, not {name!r}")
    if not (used := np.argwhere(pd.notna(written[name]))).size:
        raise ValueError(f"sheet {name!r} is empty")
    height, width = used.max(0) + 1
    cells, contents = (own[name][:height, :width] for own in (sheets, written))
    formulas = (cells != contents) & pd.notna(contents)
    head = np.where(pd.isna(cells[:HEAD_ROWS]), "", cells[:HEAD_ROWS])
    rows = [list(map(str, row)) for row in head]
    top = find_header(rows, width)
    for row in np.flatnonzero((formulas & pd.isna(cells))[top:, 0]):
        problem = "starts with a formula whose result was not saved"
        raise ValueError(f"row {top + row + 1} {problem}; open and save the file in a spreadsheet")
    frame = pd.DataFrame(cells[top + 1 :], range(top + 2, height + 1)).convert_dtypes()
    others = [own for own in sheets if own != name and sheets[own].size]
    sheet = Sheet(path, [name, *others], cells, formulas, rows[:top])
    return frame.set_axis(pd.Index(head[top], dtype=object), axis=1), sheet


def check_sheet_size(rows: int, columns: int) -> None:
    if rows > _MOST_ROWS or columns > _MOST_COLUMNS:
        raise ValueError(
            f"the result has {rows:,} rows and {columns:,} columns, but a sheet holds "
            f"{_MOST_ROWS:,} and {_MOST_COLUMNS:,}; write CSV or Parquet"
        )


def write_sheet(frame: pd.DataFrame, path: Path, origin: Sheet | None) -> None:
    """The frame's index has each row's number in the `origin`, or -1 for a new row."""
    openpyxl = require("openpyxl")
    check_sheet_size(len(frame) + 1, frame.shape[1])
    if origin:
        book = openpyxl.load_workbook(origin.path, rich_text=True)
        sheet = book[origin.names[0]]
        numbers = np.r_[len(origin.titles) + 1, frame.index]
        old = origin.cells
        formulas = origin.formulas
    else:
        book = openpyxl.Workbook()
        sheet = book.active
        numbers = np.arange(len(frame) + 1) + 1
        old = formulas = np.empty((1, 0))
    is_new = numbers < 0
    # A new row goes below the last old one before it, which is also where its style comes from.
    above = np.maximum.accumulate(numbers)
    rows = above + is_new.cumsum()
    if is_new.any():
        _insert_rows(sheet, above[is_new], openpyxl)
    models = rows[~is_new][np.cumsum(~is_new).clip(2) - 1]
    # In a column of formulas, a new row gets its neighbour's.
    computed = np.flatnonzero(formulas.mean(0) > 0.5).tolist()
    styles = {}
    lines = [frame.columns, *frame.to_numpy(object)]
    for row, number, model, line in zip(
        rows.tolist(), numbers, models.tolist(), lines, strict=True
    ):
        for place, value in enumerate(line):
            at = number - 1, place
            if number < 0:
                cell = sheet.cell(row, place + 1)
                like = sheet.cell(model, place + 1)
                if like.style_id not in styles:  # Copying is slow.
                    styles[like.style_id] = {x: copy(getattr(like, x)) for x in _STYLES}
                for name, style in styles[like.style_id].items() if like.has_style else ():
                    setattr(cell, name, style)
                if place in computed and like.data_type == "f" and isinstance(like.value, str):
                    formula = openpyxl.formula.translate.Translator(like.value, like.coordinate)
                    cell.value = formula.translate_formula(cell.coordinate)
                    continue
            if pd.isna(value) is True or str(value) == "":
                continue
            if number > 0 and place < old.shape[1] and (formulas[at] or old[at] == value):
                continue
            if not isinstance(cell := sheet.cell(row, place + 1), openpyxl.cell.MergedCell):
                _set(cell, value)
    book.save(path)


def _read_cells(path: Path, quick: bool, results: bool) -> dict[str, np.ndarray]:
    """Each sheet's cells, with formulas or with their last `results`."""
    sheets = {}
    with closing(require("openpyxl").load_workbook(path, quick, data_only=results)) as book:
        for sheet in book.worksheets:
            if quick:
                sheet.reset_dimensions()  # Some writers state them wrongly.
            cells = np.array(list(zip_longest(*sheet.values)), object, ndmin=2).T
            # A label that is merged over some rows is the label of each.
            for area in () if quick else sheet.merged_cells:
                column = cells[area.min_row - 1 : area.max_row, area.min_col - 1]
                column[:] = column[0]
            sheets[sheet.title] = cells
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


def _insert_rows(sheet: Any, above: np.ndarray, openpyxl: Any) -> None:
    """Add a row below each of these, and move all that refers to later rows, as Excel does."""

    def moved_row(found: Any) -> str:
        number = int(found[2])
        return f"{found[1]}{min(number + above.searchsorted(number), _MOST_ROWS)}"

    def moved(area: Any) -> str:
        return re.sub(_ROW, moved_row, str(area))

    def moved_formula(text: str, home: Any) -> str:
        tokens = openpyxl.formula.Tokenizer(text)
        for token in tokens.items:
            owner, mark, area = token.value.rpartition("!")
            if (
                token.subtype == "RANGE"
                and (owner.strip("'").replace("''", "'") or home) == sheet.title
            ):
                token.value = owner + mark + moved(area)
        return tokens.render()

    for own in sheet.parent:
        for cell in chain(*own):
            if text := getattr(value := cell.value, "text", None):  # An array formula.
                value.text = moved_formula(text, own.title)
                value.ref = moved(value.ref) if own is sheet else value.ref
            elif cell.data_type == "f" and isinstance(value, str):
                cell.value = moved_formula(value, own.title)
            if own is sheet and cell.hyperlink:
                cell.hyperlink.ref = moved(cell.coordinate)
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
    merged = list(map(str, sheet.merged_cells))
    for area in merged:
        sheet.unmerge_cells(area)
    # From the bottom up, so that each row moves once, and onto none that is still to move.
    last = openpyxl.utils.get_column_letter(sheet.max_column)
    for row in range(sheet.max_row, above[0], -1):
        sheet.move_range(f"A{row}:{last}{row}", int(above.searchsorted(row)))
    for area in merged:
        sheet.merge_cells(moved(area))
