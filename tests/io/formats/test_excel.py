"""A workbook comes back whole."""

import datetime as dt

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.formatting.rule import CellIsRule
from openpyxl.styles import Font
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.formula import ArrayFormula
from openpyxl.worksheet.table import Table

from fasttucker.io.options import Extent
from tests.io.forms import GUESS, gappy, guessed, hourly, saved


def day(row):
    return dt.datetime(2024, 1, 1) + dt.timedelta(row)


def workbook(first=day, absent=()):
    book = openpyxl.Workbook()
    book.active.title = "my data"
    book.active.append(["time", "a", "b"])
    for row, values in enumerate(gappy(hourly()[:30]).to_numpy().tolist()):
        if row not in absent:
            book.active.append([first(row), *(None if np.isnan(x) else x for x in values)])
    return book


def filled_file(folder, path, **keywords):
    source, fill = guessed(path, **keywords)
    source.write(folder / "out.xlsx", fill)
    return openpyxl.load_workbook(folder / "out.xlsx")


def filled_book(folder, book, **keywords):
    book.save(folder / "in.xlsx")
    return filled_file(folder, folder / "in.xlsx", **keywords)


def values(sheet):
    return [list(row) for row in sheet.values]


def test_titles_text_and_other_sheets_are_kept(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = "=1+1"
    rows = [["Levels"], ["site", "year", "v"], [None, None, "cm"], ["=a", 2001, 1.5]]
    rows += [["=a", 2002, "n/a"], ["=a", 2004, "<4"]]
    sheet = book.create_sheet("levels")
    for row in rows:
        sheet.append(row)
        sheet.cell(sheet.max_row, 1).data_type = "s"
    book = filled_book(tmp_path, book, marks=False)
    new = [["=a", 2002, GUESS], ["=a", 2003, GUESS]]
    assert values(book["levels"]) == [["Levels", None, None], *rows[1:4], *new, rows[5]]
    assert [book["levels"][at].data_type for at in ("A4", "A6")] == ["s", "s"]
    assert book["Sheet"]["A1"].data_type == "f"


@pytest.mark.parametrize("formula", ["=100+1", "=NA()"])
def test_a_formula_is_never_a_gap(tmp_path, formula):
    book = workbook()
    book.active["B5"] = formula
    sheet = filled_book(tmp_path, book).active
    assert [sheet[at].value for at in ("B5", "D5", "B3", "D3")] == [formula, False, GUESS, True]


def test_what_refers_to_rows_moves_with_them(tmp_path):
    book = workbook(absent=(4, 5))
    sheet = book.active
    sheet.add_table(Table(displayName="Readings", ref="A1:C29"))
    sheet.append(["Total", "=SUM(B2:B29)", '=C29&"B29"&LOG10($B$6)'])
    sheet["B5"].font = Font(bold=True)
    sheet.conditional_formatting.add("B2:B29", CellIsRule("greaterThan", ["15"], font=Font(b=True)))
    book.create_sheet("summary").append(
        ["=AVERAGE(Readings[a])", "='my data'!B6+B6", "=SUM('my data'!6:7)"]
    )
    book.defined_names["last"] = DefinedName("last", attr_text="'my data'!$B$29")
    book = filled_book(tmp_path, book, marks=False)
    sheet = book["my data"]
    assert [row[0] for row in values(sheet)[1:-1]] == [day(row) for row in range(30)]
    assert values(sheet)[-1] == ["Total", "=SUM(B2:B31)", '=C31&"B29"&LOG10($B$8)']
    assert values(book["summary"]) == [
        ["=AVERAGE(Readings[a])", "='my data'!B8+B6", "=SUM('my data'!8:9)"]
    ]
    assert sheet.tables["Readings"].ref == "A1:C31"
    assert book.defined_names["last"].attr_text == "'my data'!$B$31"
    assert [str(area.sqref) for area in sheet.conditional_formatting] == ["B2:B31"]
    assert [sheet.cell(row, 2).font.b for row in (5, 6, 8)] == [True, True, False]


def test_merged_labels(tmp_path):
    whole = hourly()[:30].rename_axis(columns="site").unstack().rename("level")
    whole.mask(np.arange(60) == 40).drop(whole.index[5]).to_excel(tmp_path / "in.xlsx")
    book = filled_file(tmp_path, tmp_path / "in.xlsx")
    assert sorted(map(str, book.active.merged_cells.ranges)) == ["A2:A31", "A32:A61"]
    result = pd.read_excel(tmp_path / "out.xlsx", index_col=[0, 1])["level"]
    assert result.to_dict() == whole.mask(np.isin(range(60), [5, 40]), GUESS).to_dict()


@pytest.mark.parametrize(
    "first",
    [lambda row: dt.time(row // 6, row % 6 * 10), lambda row: dt.timedelta(hours=row)],
    ids=["clock", "duration"],
)
def test_times_stay_times(tmp_path, first):
    sheet = filled_book(tmp_path, workbook(first, absent=[9])).active
    assert [row[0] for row in values(sheet)[1:]] == [first(row) for row in range(30)]


def test_rounded_serials_are_on_the_hour(tmp_path):
    book = workbook(lambda row: round(45292 + row / 24, 5), absent=[8])
    for cell in book.active["A"][1:]:
        cell.number_format = "yyyy-mm-dd hh:mm"
    sheet = filled_book(tmp_path, book).active
    assert (sheet.max_row, sheet["A10"].value) == (31, dt.datetime(2024, 1, 1, 8))
    assert sheet["A10"].number_format == "yyyy-mm-dd hh:mm"


def test_a_result_past_a_sheet_s_size_is_refused_before_the_fit(tmp_path):
    source = guessed(pd.DataFrame(np.ones((3, 8200)), hourly().index[:3]))[0]
    source.check_output(tmp_path / "out.xlsx", False)
    with pytest.raises(ValueError, match=r"16,401 columns, but a sheet holds .*16,384"):
        source.check_output(tmp_path / "out.xlsx", False, True, Extent())


def test_text_becomes_numbers_and_control_characters_escapes(tmp_path):
    path = saved(tmp_path, "year,v,note\n2001,1.5,a\x0bb\n2002,,=c\n2003,<2,\n")
    sheet = filled_file(tmp_path, path, marks=False, value="v").active
    assert [row[1:] for row in values(sheet)[1:]] == [
        [1.5, "a_x000B_b"],
        [GUESS, "=c"],
        ["<2", None],
    ]


def test_a_date_s_formula_without_a_result_is_named(tmp_path):
    book = workbook()
    book.active["A3"] = "=A2+1"
    with pytest.raises(ValueError, match="row 3 starts with a formula whose result was not saved"):
        filled_book(tmp_path, book)


def test_links_and_array_formulas_move_with_their_rows(tmp_path):
    book = workbook(absent=[2])
    book.active["A9"].hyperlink = "https://example.org"
    book.create_sheet("sums")["A1"] = ArrayFormula("A1", "=SUM('my data'!B2:B30*2)")
    book = filled_book(tmp_path, book)
    assert book["my data"]["A10"].hyperlink.target == "https://example.org"
    assert book["sums"]["A1"].value.text == "=SUM('my data'!B2:B31*2)"


def test_a_new_row_gets_the_formula_of_a_computed_column(tmp_path):
    book = workbook(absent=[4])
    for row in range(1, 31):
        book.active[f"D{row}"] = f"=B{row}+$C$2" if row > 1 else "sum"
    book.active["C5"] = "=100+1"
    sheet = filled_book(tmp_path, book, marks=False).active
    assert [cell.value for cell in sheet["D"][1:]] == [f"=B{row}+$C$2" for row in range(2, 32)]
    assert sheet["C6"].value == GUESS
