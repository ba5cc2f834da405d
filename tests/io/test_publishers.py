"""Made-up files in the layouts of data loggers, weather services and statistics offices."""

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from tests.io.forms import dense, gappy, hourly, rewritten, saved

FULL = hourly(days=4, step="30min")
TIMES, GAPPY = FULL.index, gappy(FULL)
ABSENT = 47  # The half hour before midnight has no row.


def lines(header, stamp, separator=",", blank="", number=str, suffix=""):
    """The file, and its row for the absent step once that is filled."""

    def line(moment, values):
        cells = [blank if np.isnan(x) else number(x) for x in values]
        return separator.join([*stamp(moment), *cells]) + suffix

    rows = [line(moment, values) for moment, values in zip(TIMES, GAPPY.to_numpy(), strict=True)]
    del rows[ABSENT]
    return "\n".join([header, *rows, ""]), line(TIMES[ABSENT], [7.3, 7.3])


def formats(*forms):
    return lambda moment: [moment.strftime(form) for form in forms]


def start_and_end(moment):
    return [f"{end:%Y%m%d%H%M}" for end in (moment, moment + pd.Timedelta("30min"))]


def year_day_hour(moment):
    return [str(moment.year), str(moment.day_of_year), f"{moment.hour + moment.minute / 60:g}"]


def logger_clock(moment):
    day = moment - pd.Timedelta("1s")
    return [str(day.year), str(day.day_of_year), str(int(f"{moment:%H%M}") or 2400)]


ISO = formats("%Y-%m-%d %H:%M")
LAYOUTS = {
    "start and end stamps": lines(
        "# Site: a\n# Version: 2\nTIMESTAMP_START,TIMESTAMP_END,s0,s1", start_and_end, blank="-9999"
    ),
    "year, day and hour": lines("Year\tDoY\tHour\ts0\ts1\n-\t-\t-\tK\tW m-2", year_day_hour, "\t"),
    "hours to 2400": lines("Year,JDay,HHMM,s0,s1", logger_clock, blank="-6999"),
    "a logger's four header rows": lines(
        "TOA5,mast,4021\nTIMESTAMP,s0,s1\nTS,Deg C,%\n,Avg,Smp", ISO, blank="NAN"
    ),
    "a logger without a serial number": lines("TOA5,mast,CR6\nTIMESTAMP,s0,s1\nTS,m,m", ISO),
    "a row of formats": lines(
        "# Provisional, may change\n#\nagency\tsite_no\tdatetime\ttz_cd\ts0\ts1\n"
        "5s\t15s\t20d\t6s\t14n\t14n",
        lambda moment: ["XX", "0123", *ISO(moment), "EST"],
        "\t",
    ),
    "a block of remarks": lines(
        "BEGIN\nDates (month/day/year): all\nPlace: 1.5, 2.5\nEND\nYEAR,MO,DY,HR,MN,s0,s1",
        lambda moment: [str(part) for part in moment.timetuple()[:5]],
        blank="-999.0",
    ),
    "a header in a comment": lines(
        "#YY MM DD hh mm s0 s1\n#yr mo dy hr mn m/s m",
        formats("%Y", "%m", "%d", "%H", "%M"),
        " ",
        "MM",
    ),
    "a dotted clock": lines(
        "Date;Time;s0;s1;;",
        formats("%d.%m.%Y", "%H.%M.%S"),
        ";",
        "-200",
        lambda x: str(x).replace(".", ","),
        ";;",
    ),
    "digits under any name": lines("WHEN;s0;s1;eor", formats("%Y%m%d%H%M"), ";", suffix=";eor"),
    "stars": lines("time,s0,s1", ISO, blank="****"),
}


@pytest.mark.parametrize(("text", "added"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_series_are_found_and_the_absent_step_is_spelled_alike(tmp_path, text, added):
    data = ft.read(saved(tmp_path, text))
    assert data.axes[0].labels.equals(TIMES.as_unit("us"))
    expected = GAPPY.to_numpy(copy=True)
    expected[ABSENT] = np.nan
    np.testing.assert_array_equal(dense(data), expected)
    output, given = rewritten(tmp_path, text, marks=False).splitlines(), text.splitlines()
    above = len(given) - len(TIMES) + 1
    assert output[:above] == given[:above]
    assert (output[above + ABSENT], len(output)) == (added, len(given) + 1)


def test_columns_lined_up_with_blanks(tmp_path):
    text = GAPPY.reset_index().to_string(index=False, formatters={"time": pd.Timestamp.isoformat})
    np.testing.assert_array_equal(dense(ft.read(saved(tmp_path, text))), GAPPY)


def test_a_station_s_report_with_units_and_remarks_in_the_margin(tmp_path):
    rows = [f"   2001  {month:2}   {month}.5    ---" for month in range(1, 13)]
    rows[0], rows[-1] = rows[0].replace("---", "2.5*"), rows[-1] + "  Provisional"
    top = ["Hilltop", "Height 25 m", "   yyyy  mm   tmax   rain", "              degC     mm"]
    text = "\n".join(top + rows)
    assert dense(ft.read(saved(tmp_path, text)))[0].tolist() == [1.5, 2.5]
    output = rewritten(tmp_path, text, marks=False)
    assert output.endswith("2001 11 11.5 7.3 \n2001 12 12.5 7.3 Provisional\n")
    assert len(ft.read(saved(tmp_path, output))) == 24


@pytest.mark.parametrize("ending", ["End\n", "End,,\n", "\nSource: us\nRevised, see, the, list\n"])
def test_closing_rows_are_kept_and_not_read(tmp_path, ending):
    text = GAPPY.to_csv() + ending
    np.testing.assert_array_equal(dense(ft.read(saved(tmp_path, text))), GAPPY)
    assert rewritten(tmp_path, text, marks=False).endswith(ending.lstrip())


@pytest.mark.parametrize("row", ["2023-05-05 00:00:00,1.5\n", "End\n2023-05-05 00:00:00,1.5,2\n"])
def test_a_short_row_of_data_is_no_closing_word(tmp_path, row):
    with pytest.raises(ValueError, match="fields where the others have 3"):
        ft.read(saved(tmp_path, GAPPY.to_csv() + row))


def test_a_header_that_comes_again_is_skipped(tmp_path):
    text = GAPPY[:90].to_csv() + GAPPY[90:].to_csv()
    np.testing.assert_array_equal(dense(ft.read(saved(tmp_path, text))), GAPPY)


@pytest.mark.parametrize("year", ["{} ", "Y{}", "{0} [YR{0}]"])
def test_years_across_with_flags(tmp_path, year):
    header = "\t".join(["unit,geo\\time", *map(year.format, range(2001, 2005))])
    rows = ["T,AA\t1.5 p\t: c\t3 bep\t4*", "T,BB\t5 \t: \t-7.5 e\t8 (r)", "T,CC\t:\t:\t:\t:"]
    text = "\n".join([header, *rows, "", "Source: an office\t\t\t\t", ""])
    data = ft.read(saved(tmp_path, text))
    assert list(data.axes[1].labels) == [2001, 2002, 2003, 2004]
    np.testing.assert_array_equal(dense(data)[:2], [[1.5, np.nan, 3, 4], [5, np.nan, -7.5, 8]])
    assert rewritten(tmp_path, text, marks=False).splitlines()[1:] == [
        "T,AA\t1.5 p\t7.3\t3 bep\t4*",
        "T,BB\t5 \t7.3\t-7.5 e\t8 (r)",
        "T,CC\t7.3\t7.3\t7.3\t7.3",
        "Source: an office\t\t\t\t",
    ]


@pytest.mark.parametrize("cell", ["5k", "5 m", "5 W"])
def test_what_may_change_a_number_is_no_flag(tmp_path, cell):
    with pytest.raises(ValueError, match=f"'{cell}' is not a number.*`missing`"):
        ft.read(saved(tmp_path, f"year,a\n2001,1\n2002,{cell}\n2003,3\n2004,4\n"))


@pytest.mark.parametrize("place", [1, 3000])
@pytest.mark.parametrize("cell", ["x" * (9 << 20), '"' + "x\n" * (7 << 20)], ids=["long", "open"])
def test_a_huge_cell_is_refused(tmp_path, cell, place):
    rows = [f"{k},1.5," for k in range(4000)]
    rows[place] += cell
    with pytest.raises(ValueError, match="a row is over the limit of 4 MB"):
        ft.read(saved(tmp_path, "\n".join(["step,v,note", *rows])))


def test_a_mistyped_index_is_refused(tmp_path):
    with pytest.raises(ValueError, match="mode 1 would have 2,000,000,000 rows, over the limit"):
        ft.read(saved(tmp_path, "1 1 1\n2 2000000000 2\n", "a.tns"))
