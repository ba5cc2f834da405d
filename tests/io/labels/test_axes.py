import datetime

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from fasttucker.io.labels.axes import Axis
from tests.io.forms import filled, rewritten, saved


def table(labels, name="when"):
    return pd.DataFrame({name: labels, "level": np.arange(len(labels)) + 0.5})


def axis_of(labels, name="when", **layout):
    return ft.read(table(labels, name), modes=name, value="level", **layout).axes[0]


# In each, the reader is not shown the third label and must spell it.
SERIES = [
    "2024-02-27|2024-02-28|2024-02-29|2024-03-01",
    "2024-01-01T22:00:00Z|2024-01-01T23:00:00Z|2024-01-02T00:00:00Z|2024-01-02T01:00:00Z",
    "2024-01-01 00:00+0530|2024-01-01 00:15+0530|2024-01-01 00:30+0530|2024-01-01 00:45+0530",
    "2024-03-10 00:00-05:00|2024-03-10 03:00-04:00|2024-03-10 05:00-04:00|2024-03-10 07:00-04:00",
    "2024-03-30 00:00+01:00|2024-03-31 00:00+01:00|2024-04-01 00:00+01:00|2024-04-02 00:00+02:00",
    "2024-01-01 00:00:00.00|2024-01-01 00:00:00.25|2024-01-01 00:00:00.50|2024-01-01 00:00:00.75",
    "2024-01-01 05:00 UTC|2024-01-01 06:00 UTC|2024-01-01 07:00 UTC|2024-01-01 08:00 UTC",
    "30/01/2024|31/01/2024|01/02/2024|02/02/2024",
    "12/30/23|12/31/23|1/1/24|1/2/24",
    "1/31/2024 10:00 AM|1/31/2024 11:00 AM|1/31/2024 12:00 PM|1/31/2024 1:00 PM",
    "1/30/2024 23:00|1/31/2024|1/31/2024 01:00|1/31/2024 02:00",
    "01.02.2024|02.02.2024|03.02.2024|04.02.2024",
    "30 Jan 2024|31 Jan 2024|1 Feb 2024|2 Feb 2024",
    "30-JAN-24|31-JAN-24|01-FEB-24|02-FEB-24",
    "Tue 30 Jan 2024|Wed 31 Jan 2024|Thu 01 Feb 2024|Fri 02 Feb 2024",
    "2023-11|2023-12|2024-01|2024-02",
    "March 2024|April 2024|May 2024|June 2024",
    "2023-12-31|2024-01-31|2024-02-29|2024-03-31",
    "2021-07-15|2022-07-15|2023-07-15|2024-07-15",
    "Nov-23|Dec-23|Jan-24|Feb-24",
    "11.2023|12.2023|01.2024|02.2024",
    "20240131T220000|20240131T230000|20240201T000000|20240201T010000",
    "31.01.2024 22.00|31.01.2024 23.00|01.02.2024 00.00|01.02.2024 01.00",
    "2023Q3|2023Q4|2024Q1|2024Q2",
    "Q3 2023|Q4 2023|Q1 2024|Q2 2024",
    "2020-W51|2020-W52|2020-W53|2021-W01",
    "20240130|20240131|20240201|20240202",
    "202311|202312|202401|202402",
    "08:30|08:45|09:00|09:15",
    "1998|1999|2000|2001",
    "06|07|08|09",
    "0.1|0.2|0.3|0.4",
]


@pytest.mark.parametrize("series", SERIES)
def test_a_missing_step_is_added_in_the_spelling_of_the_others(tmp_path, series):
    labels = series.split("|")
    text = "time,level\n" + "".join(f"{labels[k]},{k}.5\n" for k in (0, 1, 3))
    lines = rewritten(tmp_path, text, marks=False).splitlines()[1:]
    assert lines == [f"{label},{7.3 if k == 2 else k + 0.5}" for k, label in enumerate(labels)]


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2024-03-30", periods=5, freq="D", tz="Europe/Paris"),
        pd.date_range("2024-10-27", periods=5, freq="h", tz="Europe/Paris", unit="ns"),
        pd.date_range("2024-01-01", periods=5, freq="QS", unit="s"),
        pd.period_range("2023-11", periods=5, freq="M"),
        pd.Index([datetime.date(2024, 1, day) for day in range(1, 6)]),
        pd.date_range("2024-01-01", periods=5).astype("date32[pyarrow]"),
        pd.date_range("2024-01-01", periods=5, tz="UTC").astype("timestamp[ms, UTC][pyarrow]"),
        pd.Index([20240130, 20240131, 20240201, 20240202, 20240203]),
        pd.Index([0.1, 0.2, 0.3, 0.4, 0.5], dtype=np.float32),
        pd.Index(range(5), dtype="Int16"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_a_missing_step_is_added_in_the_type_of_the_others(labels):
    whole = table(labels, "time")
    result = filled(whole.drop(2), modes="time", value="level")
    pd.testing.assert_series_equal(result["time"], whole["time"])


@pytest.mark.parametrize(
    ("modes", "rows"),
    [
        ("year,month", "2023,11|2023,12|2024,1|2024,2"),
        ("Month,Year", "11,2023|12,2023|01,2024|02,2024"),
        ("year,month", "2023,Nov|2023,Dec|2024,Jan|2024,Feb"),
        ("year,quarter", "2023,Q3|2023,Q4|2024,Q1|2024,Q2"),
        ("jaar+maand", "2023,11|2023,12|2024,1|2024,2"),
        ("year,month,day,hour", "2024,2,29,22|2024,2,29,23|2024,3,1,0|2024,3,1,1"),
        ("Date,Time", "31/01/2024,20.00|31/01/2024,21.00|31/01/2024,22.00|31/01/2024,23.00"),
        ("day,slot", "1,1|1,2|2,1|2,2"),
        ("date,hour", "2024-01-01,23|2024-01-01,24|2024-01-02,1|2024-01-02,2"),
        ("Date,Time", "31/01/2024,22:00|31/01/2024,23:00|01/02/2024,00:00|01/02/2024,01:00"),
    ],
)
def test_time_may_span_several_columns(tmp_path, modes, rows):
    rows = rows.split("|")
    text = modes.replace("+", ",") + ",level\n" + "".join(f"{rows[k]},{k}.5\n" for k in (0, 1, 3))
    lines = rewritten(tmp_path, text, modes=modes, marks=False).splitlines()[1:]
    assert lines == [f"{row},{7.3 if k == 2 else k + 0.5}" for k, row in enumerate(rows)]


def test_an_impossible_day_is_named(tmp_path):
    path = saved(tmp_path, "year,month,day,level\n2023,2,28,1.5\n2023,2,29,2.5\n")
    with pytest.raises(ValueError, match="row 3, column 'day': '29' is not a day of that month"):
        ft.read(path)


def test_day_or_month_first_is_not_guessed():
    labels = ["01/02/2024", "01/03/2024"]
    with pytest.raises(ValueError, match="'01/02/2024' may start with the day or the month"):
        axis_of(labels)
    assert axis_of(labels, day_first=True).labels[0] == pd.Timestamp("2024-02-01")
    assert axis_of(labels, day_first=False).labels[0] == pd.Timestamp("2024-01-02")


def test_zones_name_instants_and_cannot_mix_with_local_times():
    assert len(axis_of(["2024-01-01 12:00Z", "2024-01-01 13:00+01:00"])) == 1
    with pytest.raises(ValueError, match="has no time zone"):
        axis_of(["2024-01-01 12:00Z", "2024-01-01 13:00"])


def test_working_days_get_no_weekends():
    days = pd.bdate_range("2024-01-01", periods=20)
    assert axis_of(days.delete(7)).labels.equals(days.as_unit("us"))


def test_a_stray_reading_or_a_mistyped_year_does_not_break_the_grid():
    hours = pd.date_range("2024-01-01", periods=30, freq="h")
    strays = pd.DatetimeIndex(["2024-01-01 04:20", "2042-01-01"])
    axis = axis_of(hours.delete(5).append(strays))
    assert axis.even and list(axis.labels) == [*hours, strays[1]]


def test_irregular_times_keep_their_distances():
    axis = axis_of(pd.to_datetime([0, 7, 18, 31], unit="s"))
    assert not axis.regular
    np.testing.assert_allclose(axis.positions, np.array([0, 7, 18, 31]) / 11)


def test_clock_times_as_numbers_get_no_sixtieth_minute():
    assert len(axis_of([h * 100 + m for h in range(8, 12) for m in range(0, 60, 10)], "time")) == 24


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["10", "9", "100"], [9, 10, 100]),
        (["7", "007", "10"], ["007", "7", "10"]),
        (["1.1", "1.10", "1.2"], ["1.1", "1.2", "1.10"]),
        (["12", "12.0", "3"], [3, 12]),
        (["s10", "s2", "NA"], ["NA", "s2", "s10"]),
        (["Mar", "Jan", "Feb"], ["Jan", "Feb", "Mar"]),
        (["9007199254740993", "9007199254740992"], [9007199254740992, 9007199254740993]),
        (["Café", "cafe\u0301 ", "b"], ["b", "Café"]),
        (["1001-02", "1001-01"], ["1001-01", "1001-02"]),
        (pd.Categorical(["b", "a"], ["c", "b", "a"]), ["a", "b"]),
    ],
)
def test_labels_are_ordered_by_value_and_identifiers_get_no_steps(labels, expected):
    frame = table(labels, "station").assign(year=range(2000, 2000 + len(labels)))
    assert list(ft.read(frame, modes=["station", "year"]).axes[0].labels) == expected


@pytest.mark.parametrize(
    ("gases", "years", "count"),
    [
        ("CO CO co CO", [1, 2, 3, 4], 1),
        ("CO co CO co", [1, 2, 3, 4], 1),
        ("CO CO Co CO", [1, 2, 2, 3], 2),
        ("CO CO Co Co", [1, 2, 3, 4], 2),
        ("CO CO Co CO", [1, 9, 14, 30], 2),
    ],
    ids=["a slip", "woven", "both have a row", "one after the other", "sparse"],
)
def test_spellings_are_one_label_only_where_they_make_one_series(gases, years, count):
    frame = pd.DataFrame({"gas": gases.split(), "year": np.add(years, 2000), "v": 1.5})
    columns = {"modes": ["gas", "year"], "value": "v"}
    data = ft.read(frame, **columns)
    assert (data.shape[0], len(data.notes)) == (count, count == 1)
    assert ft.read(frame, case_sensitive=True, **columns).shape[0] == 2


def test_without_time_labels_are_exact():
    frame = pd.DataFrame({"user": ["kL", "Kl", "z", "z"], "item": list("abab"), "stars": 1.5})
    axis = ft.read(frame, modes=["user", "item"], value="stars").axes[0]
    assert sorted(axis.labels) == ["Kl", "kL", "z"]
    with pytest.raises(ValueError, match="'KL' is not a label"):
        axis.locate(pd.DataFrame({"user": ["KL"]}))


def test_a_version_1_axis_matches_any_case():
    state = axis_of(["north", "south"], "site").state() | {"case_sensitive": False}
    assert Axis.from_state(state).locate(pd.DataFrame({"site": ["SOUTH."]})).tolist() == [1]


def test_later_steps_have_the_rows_after_the_last():
    axis = axis_of(pd.bdate_range("2024-01-01", periods=20))
    asked = pd.DataFrame({"when": ["2024-01-26", "2024-01-29", "2024-06-03"]})
    assert axis.locate(asked, ahead=True).tolist() == [19, 20, 110]
    with pytest.raises(ValueError, match=r"'2024-02-03' is not a label .* or one of the next"):
        axis.locate(pd.DataFrame({"when": ["2024-02-03"]}), ahead=True)


@pytest.mark.parametrize("last", ["2024-04-01T00:00:00", "2024-04-01T00:00:27", "1 April"])
def test_a_long_column_of_distinct_times_reads_like_a_short_one(last):
    minutes = np.random.default_rng(0).permutation(120_000)[:110_000]
    moments = np.datetime64("2024-01-01", "s") + 60 * minutes
    frame = table([*moments.astype(str), last])
    if last == "1 April":
        with pytest.raises(ValueError, match="row 110000, column 'when': '1 April' is not a date"):
            ft.read(frame, modes="when")
        return
    data = ft.read(frame, modes="when")
    np.testing.assert_array_equal(
        data.axes[0].labels[data.indices[:, 0]], np.append(moments, np.datetime64(last, "m"))
    )
