import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from fasttucker.io.formats.tables import TableFile
from fasttucker.io.options import ReadOptions
from fasttucker.io.sources.tables import FloatFrameSource, TableSource
from tests.io.forms import CLEAN, GUESS, dense, filled, gappy, guessed, hourly, rewritten, saved


def test_the_table_comes_back_with_its_gaps_filled_and_marked(tmp_path):
    assert rewritten(tmp_path, CLEAN, interval=True).splitlines() == [
        "station,city,date,level,level_filled,level_low,level_high",
        "north,Oslo,2024-01-13,1.5,False,,",
        "north,Oslo,2024-01-14,7.3,True,6.2,8.3",
        "north,Oslo,2024-01-15,1234.5,False,,",
        "north,Oslo,2024-01-16,7.3,True,6.2,8.3",
        "north,Oslo,2024-01-17,-4.0,False,,",
        "south,Rome,2024-01-13,0.0,False,,",
        "south,Rome,2024-01-14,6.5,False,,",
        "south,Rome,2024-01-15,7.5,False,,",
        "south,Rome,2024-01-16,7.3,True,6.2,8.3",
        "south,Rome,2024-01-17,8.5,False,,",
    ]


def readings():
    rows = [(s, year) for s in ("a", "b", "c") for year in range(2000, 2006)]
    frame = pd.DataFrame(rows, columns=["site", "year"])
    return frame.assign(count=np.arange(len(frame)) * 3)


@pytest.mark.parametrize("keys", [["site", "year"], ["year", "site"]])
@pytest.mark.parametrize("ascending", [True, False])
def test_new_rows_stand_where_the_order_of_the_others_puts_them(keys, ascending):
    whole = readings().sort_values(keys, ascending=[k == "site" or ascending for k in keys])
    result = filled(whole.drop([0, 5, 6, 8, 9, 17]), modes=keys, value="count")
    assert result[keys].to_numpy().tolist() == whole[keys].to_numpy().tolist()
    assert result["count"].dtype == np.int64
    assert set(result["count"][result["count_filled"]]) == {7, 8}


def test_shuffled_rows_keep_their_order():
    frame = readings().drop([3, 9]).sample(frac=1, random_state=0)
    result = filled(frame, modes=["site", "year"], value="count")
    assert result["count"][~result["count_filled"]].tolist() == frame["count"].tolist()


def test_new_rows_copy_only_what_their_labels_determine():
    frame = readings()
    frame["height"] = frame["site"].map({"a": 10, "b": 20, "c": 30})
    frame["era"] = pd.Categorical(np.where(frame["year"] < 2003, "old", "new"))
    frame["serial"] = frame.index
    frame["flag"] = np.where(frame.index == 6, "suspect", None)
    frame["tags"] = [[k] for k in frame.index]
    new = filled(frame.drop(10), modes=["site", "year"], value="count").iloc[10]
    assert new[["site", "year", "height", "era"]].tolist() == ["b", 2004, 20, "new"]
    assert new[["serial", "flag", "tags"]].isna().all()


def test_series_are_not_invented(tmp_path):
    long = "site,gas,year,v\na,x,2000,1\na,x,2001,2\na,y,2000,3\nb,x,2001,4\n"
    assert "b,y" not in rewritten(tmp_path, long)
    assert rewritten(tmp_path, long).count("True") == 2
    assert rewritten(tmp_path, long, add_rows="all").count("b,y") == 2
    assert "True" not in rewritten(tmp_path, long, add_rows="none")
    wide = "site,year,x,y\na,2000,1,3\na,2001,2,\nb,2001,4,\n"
    assert rewritten(tmp_path, wide, marks=False).split() == [
        *("site,year,x,y", "a,2000,1,3", "a,2001,2,7", "b,2000,7,", "b,2001,4,")
    ]


def test_a_huge_grid_is_not_expanded():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2000, (3000, 3)), columns=["user", "item", "day"])
    frame["rating"] = np.where(frame.index == 5, np.nan, 3.5)
    source, fill = guessed(frame)
    assert len(fill.indices) == 1
    assert "added no rows" in source.data.notes[0]
    with pytest.raises(ValueError, match="over the limit of 100,000,000"):
        guessed(frame, add_rows="all")


def test_series_with_their_own_irregular_times_get_no_rows():
    times = pd.to_datetime([0, 7, 18, 31, 48, 67], unit="s")
    frame = pd.DataFrame({"site": list("ababab"), "time": times, "v": 1.5})
    assert len(filled(frame)) == len(frame)


@pytest.mark.parametrize(
    ("max_gap", "count"), [(0, 0), (1, 2), ("2", 4), ("2d", 4), ("71h", 4), (3, 7)]
)
def test_longer_gaps_stay_empty(max_gap, count):
    values = [np.nan, 1, np.nan, np.nan, 2, np.nan, np.nan, np.nan, 3, np.nan, 4]
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=11), "v": values})
    assert filled(frame.drop(6), max_gap=max_gap)["v_filled"].sum() == count


@pytest.mark.parametrize("max_gap", [-1, "soon", "1.5"])
def test_a_bad_max_gap_is_refused(tmp_path, max_gap):
    with pytest.raises(ValueError, match="number of steps"):
        guessed(saved(tmp_path, CLEAN), max_gap=max_gap)


def test_a_wide_table_has_its_columns_as_a_mode(tmp_path):
    text = ",101,102\n2024-01-01,1.5,2\n2024-01-02,,3\n2024-01-04,0.25,\n"
    assert list(ft.read(saved(tmp_path, text)).axes[1].labels) == ["101", "102"]
    assert rewritten(tmp_path, text).split() == [
        ",101,102,101_filled,102_filled",
        "2024-01-01,1.5,2,False,False",
        "2024-01-02,7.26,3,True,False",
        "2024-01-03,7.26,7,True,True",
        "2024-01-04,0.25,8,False,True",
    ]


def test_years_as_columns_are_time(tmp_path):
    text = "state,2003,2000,2001\nb,1,,3\na,4,5,6\nc,7,8,9\nTotal,12,13,18\n"
    data = ft.read(saved(tmp_path, text))
    assert data.time_modes == [1]
    np.testing.assert_array_equal(dense(data)[:2], [[5, 6, np.nan, 4], [np.nan, 3, np.nan, 1]])
    assert data.notes == ["left out as a total: row 5"]
    assert rewritten(tmp_path, text, marks=False) == text.replace(",,", ",7,")


def test_a_group_called_total_is_data(tmp_path):
    text = "ages,year,people\nyoung,2000,1\ntotal,2000,3\nyoung,2001,2\ntotal,2001,5\n"
    assert len(ft.read(saved(tmp_path, text))) == 4


def test_without_labels_the_rows_are_time(tmp_path):
    output = rewritten(tmp_path, "a,b\n1.5,2.5\n,\n3.5,4.5\n\n", marks=False)
    assert output == "a,b\n1.5,2.5\n7.3,7.3\n3.5,4.5\n"


def test_repeated_rows_are_averaged_for_the_fit_and_kept_in_the_output(tmp_path):
    text = CLEAN + "south,Rome,2024-01-17,9.5\n"
    data = ft.read(saved(tmp_path, text))
    assert (data.duplicates, dense(data)[1, -1]) == (1, 9)
    assert rewritten(tmp_path, text).endswith("17,8.5,False\nsouth,Rome,2024-01-17,9.5,False\n")


@pytest.mark.parametrize(
    ("columns", "modes", "value"),
    [
        (["site", "year", "count"], ["site", "year"], "count"),
        (["number", "year", "count", "temp"], ["number", "year", "variable"], "value"),
        (["No", "site", "lat", "remark", "year", "temp"], ["site", "year"], "temp"),
        (["step no", "site", "year", "temp"], ["site", "year"], "temp"),
        (["i", "j", "temp"], ["i", "j"], "temp"),
    ],
)
def test_columns_get_their_roles_unasked(columns, modes, value):
    frame = readings().eval("temp = count / 7").assign(No=range(18))
    frame["number"] = frame["i"] = frame["No"] // 6
    frame["j"], frame["lat"] = frame["No"] % 6, frame["number"] + 0.5
    frame["step no"] = frame["j"]
    frame["remark"] = [f"visit {k}" for k in frame["No"]]
    data = ft.read(frame[columns])
    assert ([axis.name for axis in data.axes], data.value) == (modes, value)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"a": [0, 0, 1], "b": [0, 1, 1], "c": [0.5, np.nan, 2]}), "name the `modes`"),
        (readings().drop(columns="site"), "many rows share their labels in 'year'"),
        (readings().assign(rain=[f"{k}.5 mm" for k in range(18)]), "'rain' has units in its cells"),
    ],
)
def test_unclear_roles_are_not_guessed(frame, message):
    with pytest.raises(ValueError, match=message):
        ft.read(frame)


def test_the_mode_that_decides_the_unit_holds_the_variables():
    frame = readings().assign(unit=lambda frame: frame["site"].map({"a": "m", "b": "m", "c": "s"}))
    assert ft.read(frame, modes=["year", "site"], value="count").variable_mode == 1
    assert ft.read(readings()).variable_mode is None


def test_a_frame_keeps_its_index_and_types_and_is_not_changed():
    index = pd.date_range("2024-01-01", periods=4, freq="h", tz="Asia/Tokyo", name="at")
    columns = {0: np.float32([1.5, np.nan, 3, 4]), 1: pd.array([1, 2, None, 4], "UInt8")}
    frame = pd.DataFrame(columns, index)
    before = frame.copy()
    expected = frame.fillna({0: np.float32(GUESS), 1: 7})
    pd.testing.assert_frame_equal(filled(frame, marks=False), expected)
    pd.testing.assert_frame_equal(frame, before)
    assert filled(frame.drop(index[2])).index.equals(index)


def test_labels_may_stand_in_a_multi_index():
    whole = readings().set_index(["site", "year"])
    assert filled(whole.drop(("b", 2002))).index.equals(whole.index)


def test_parquet_keeps_its_types(tmp_path):
    frame = readings().astype({"count": "Int32", "site": "category"}).set_index("year")
    frame["big"] = pd.array([2**60 + 1, None, 3] * 6, "Int64")
    frame.iloc[1:].to_parquet(tmp_path / "in.parquet")
    source, fill = guessed(tmp_path / "in.parquet", modes="site,year", value="count", marks=False)
    source.write(tmp_path / "out.parquet", fill)
    result = pd.read_parquet(tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(result.iloc[1:], frame.iloc[1:])
    assert result["count"].iloc[0] == 7


def test_text_becomes_numbers_in_parquet(tmp_path):
    source, fill = guessed(saved(tmp_path, CLEAN))
    source.write(tmp_path / "out.parquet", fill)
    assert pd.read_parquet(tmp_path / "out.parquet")["level"][:3].tolist() == [1.5, GUESS, 1234.5]


def test_a_second_run_overwrites_no_column(tmp_path):
    again = rewritten(tmp_path, rewritten(tmp_path, CLEAN), value="level")
    assert again.startswith("station,city,date,level,level_filled,level_filled_new\n")


def test_series_on_their_own_clocks_are_not_taken_for_one():
    times = pd.to_datetime([0, 7, 18, 31, 48, 67], unit="s")
    frame = pd.DataFrame({"site": list("ababab"), "time": times, "v": 1.5})
    assert ft.read(frame).shape == (2, 6)
    with pytest.raises(ValueError, match="whether 'town' names series"):
        ft.read(frame.rename(columns={"site": "town"}))


def test_years_and_weeks_get_no_steps_beyond_the_data_or_the_calendar():
    weeks = [(2020, 52), (2020, 53), (2021, 1), (2021, 2), (2022, 2)]
    result = filled(pd.DataFrame(weeks, columns=["year", "week"]).assign(v=1.5))
    expected = [*weeks[:2], *((2021, week) for week in range(1, 53)), (2022, 1), (2022, 2)]
    assert list(zip(result["year"], result["week"], strict=True)) == expected


def test_beside_dated_columns_a_latitude_is_not_a_value(tmp_path):
    text = "site,lat,2020-01-22,2020-01-23,2020-01-24\na,1.5,1,,3\nb,2.5,2,3,4\n"
    data = ft.read(saved(tmp_path, text))
    assert (data.shape, data.time_modes) == ((2, 3), [1])


def test_unknown_dates_are_pointed_out(tmp_path):
    data = ft.read(saved(tmp_path, "date,v\n1. Jänner,1\n2. Jänner,2\n"))
    assert data.notes == ["'date' holds no dates that are known, so it is not time"]


def test_numbers_held_as_objects_come_back_as_numbers():
    frame = readings().astype(object).drop(3)
    assert filled(frame)["count"][2:5].tolist() == [6, 7, 12]


@pytest.mark.parametrize("settings", [{"marks": False, "add_rows": "none"}, {"interval": True}])
def test_the_direct_route_gives_what_the_general_one_does(settings):
    frame = gappy(hourly()).iloc[[5, 0, 1, 2, 4]].astype("float32")
    direct, fill = guessed(frame, **settings)
    general = TableSource(TableFile(frame, indexed=True), ReadOptions())
    assert isinstance(direct, FloatFrameSource)
    assert direct.data.summary() == general.data.summary()
    np.testing.assert_array_equal(direct.data.indices, general.data.indices)
    pd.testing.assert_frame_equal(direct.filled(fill), general.filled(fill))
