import gzip
import re

import numpy as np
import pytest

import fasttucker as ft
from tests.io.forms import CLEAN, dense, rewritten, saved

EXPECTED = [[1.5, np.nan, 1234.5, np.nan, -4], [0, 6.5, 7.5, np.nan, 8.5]]
COLUMNS = {"modes": ["station", "date"], "value": "level"}
HEADER, _, BODY = CLEAN.partition("\n")
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "single spaces": CLEAN.replace(",", " "),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "minus sign": CLEAN.replace("-4.0", "\u22124.0"),
    "exponent": CLEAN.replace("1234.5", "1.2345E+03"),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "spaces": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "title": "River levels\n\n" + CLEAN,
    "padded title": "River levels,,,\nYear,2024,,\n,,,\n" + CLEAN,
    "comments": "# Exported: 2024-02-01\n# From: a, b, c, d, e\n" + CLEAN + "# end\n",
    "separator hint": "sep=;\n" + EUROPEAN,
    "group names": "Where,,,What\n" + CLEAN,
    "units": HEADER + "\n,,,cm\n" + BODY,
    "empty rows": CLEAN.replace("south", "\n,,,\n   \nsouth", 1) + "\n\n",
    "total": CLEAN + "Total,,,1254.5\n",
    "total under the dates": CLEAN + "north,Oslo,Total,1232.0\n",
    "footnote": CLEAN + "Source: the river board,,,\n",
    "header case": HEADER.upper() + "\n" + BODY,
    "label case": CLEAN.replace("north,Oslo,2024-01-15", " NORTH ,Oslo,2024-01-15"),
    "label with a full stop": CLEAN.replace("north,Oslo,2024-01-15", "north.,Oslo,2024-01-15"),
    "line break in a cell": CLEAN.replace("Oslo", '"Os\nlo"'),
    "reversed rows": "\n".join([HEADER, *BODY.splitlines()[::-1]]),
    **{
        f"NA as {blank}": CLEAN.replace("14,\n", f"14,{blank}\n")
        for blank in ("NA", "n/a", "NaN", "null", "-", "#DIV/0!", " ")
    },
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_files_as_people_save_them_read_alike(tmp_path, text):
    data = ft.read(saved(tmp_path, text), **COLUMNS)
    np.testing.assert_array_equal(dense(data), EXPECTED)
    assert list(data.axes[0].labels) == ["north", "south"]


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_they_read_alike_without_naming_the_columns(tmp_path, text):
    np.testing.assert_array_equal(dense(ft.read(saved(tmp_path, text))), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER + "\n", "header but no rows"),
        (BODY, "add a row of column names"),
        (CLEAN.replace("6.5", "about 6"), "row 7, column 'level': 'about 6' is not a number"),
        (CLEAN.replace("6.5", "inf"), "row 7, column 'level': 'inf' is infinite"),
        (CLEAN.replace("6.5", "1e999"), "is infinite"),
        (CLEAN.replace("6.5", "6,5"), "has 5 fields where the others have 4"),
        (CLEAN.replace("6.5", '"6,5"'), "row 7, column 'level': '6,5' is not a number"),
        (CLEAN.replace("south", "", 1), "row 6 has a value but no label in column 'station'"),
        (CLEAN.replace("01-17", "02-30", 1), "row 5, column 'date': '2024-02-30' is not a date"),
        (CLEAN.replace("city", "level"), "two columns are called 'level'"),
        (CLEAN.replace("level", "depth"), "no column 'level'; the columns are 'station', 'city'"),
        (CLEAN.replace("city,", ""), "the header has 3 names but the rows have 4"),
        (CLEAN.replace("Oslo", "Tromsø").encode("cp1252"), "not utf-8 text; give its `encoding`"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"in.csv: .*{message}"):
        ft.read(saved(tmp_path, text), **COLUMNS)


@pytest.mark.parametrize(
    ("cell", "point", "comma"), [("1.234", 1.234, 1234), ("1,234", 1234, 1.234)]
)
def test_a_mark_that_could_be_either_is_not_guessed(tmp_path, cell, point, comma):
    path = saved(tmp_path, f"year;a;b\n2020;{cell};5\n2021;7;8\n")
    with pytest.raises(ValueError, match=r"row 2, column 'a'.*`decimal="):
        ft.read(path)
    assert ft.read(path, decimal=".").values[0] == point
    assert ft.read(path, decimal=",").values[0] == comma


def test_one_column_settles_the_decimal_mark_for_all(tmp_path):
    data = ft.read(saved(tmp_path, "year;a;b\n2020;1.234;5,5\n2021;7;8\n"))
    assert data.values.tolist() == [1234, 5.5, 7, 8]


def test_named_markers_are_missing(tmp_path):
    path = saved(tmp_path, CLEAN.replace("6.5", "-999.0").replace("7.5", "broken"))
    data = ft.read(path, missing=[-999, "broken"], **COLUMNS)
    np.testing.assert_array_equal(dense(data)[1], [0, np.nan, np.nan, np.nan, 8.5])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_the_dialect_is_written_back(tmp_path, encoding):
    text = "Pegel für 2024\r\n\r\nJahr;a;b\r\n2020;1,50;2\r\n2021;;3\r\n2022;2,25;-1\r\n"
    output = rewritten(tmp_path, text.encode(encoding), encoding=encoding, marks=False)
    assert output == text.replace(";;", ";7,26;")


def test_the_suffix_changes_the_separator(tmp_path):
    tabs = rewritten(tmp_path, CLEAN, output="out.tsv")
    commas = rewritten(tmp_path, CLEAN.replace(",", "\t"), "in.tsv", output="out.csv")
    assert tabs.replace("\t", ",") == commas == rewritten(tmp_path, CLEAN) != tabs


def test_compressed_files(tmp_path):
    path = saved(tmp_path, gzip.compress(CLEAN.encode()), "in.csv.gz")
    np.testing.assert_array_equal(dense(ft.read(path)), EXPECTED)


def test_formulas_stay_text_and_read_back_as_the_same_labels(tmp_path):
    text = CLEAN.replace("north", "=1+1").replace("Rome", '"@x,""y""\rz"').replace("city", "+c")
    output = rewritten(tmp_path, text)
    assert output.startswith("station,'+c,date")
    assert "\n'=1+1,Oslo,2024-01-17,-4.0,False\n" in output
    assert '\nsouth,"\'@x,""y""\rz",2024-01-16,7.3,True\n' in output
    assert list(ft.read(tmp_path / "out-in.csv", **COLUMNS).axes[0].labels) == ["=1+1", "south"]
