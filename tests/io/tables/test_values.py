"""What is filled in a table, and with what kind of value."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fasttucker as ft
from fasttucker.io.options import Extent, ReadOptions
from fasttucker.io.read import open_like, open_source
from fasttucker.io.source import Fill
from tests.io.forms import GUESS, dense, filled, gappy, guessed, hourly, rewritten, saved

FRAME = hourly()
SAME_SHAPE = {"marks": False, "add_rows": "none"}


def long(frame):
    return frame.melt(ignore_index=False, var_name="site", value_name="level").reset_index()


@pytest.mark.parametrize("form", [lambda f: f, long, lambda f: f.astype(object)])
def test_floats_that_happen_to_be_whole_are_not_rounded(form):
    given = form(gappy(FRAME.round()))
    assert (filled(given, **SAME_SHAPE) == GUESS).sum().sum() == given.isna().sum().sum()


def test_an_empty_column_is_not_whole(tmp_path):
    text = "site,2001,2002,2003\na,1,,3\nb,4,,\n"
    assert rewritten(tmp_path, text, marks=False).split()[1:] == ["a,1,7.26,3", "b,4,7.26,7"]


@pytest.mark.parametrize("index", [FRAME.index, range(len(FRAME)), FRAME.index.astype(str)])
def test_a_column_named_value_is_one_of_the_values(index):
    given = gappy(FRAME).set_axis(["value", "depth"], axis=1).set_axis(index)
    assert filled(given, **SAME_SHAPE).notna().all(axis=None)


def test_beside_a_long_table_s_values_only_a_column_with_gaps_is_filled():
    table = long(gappy(FRAME)).rename(columns={"level": "value"}).assign(weight=np.arange(480) / 7)
    assert ft.read(table).order == 2
    assert filled(table.assign(weight=table["value"]), **SAME_SHAPE).notna().all(axis=None)


@pytest.mark.parametrize(
    "convert", [pd.Categorical, np.array, lambda sky: pd.array(sky == "sun", "boolean")]
)
@pytest.mark.parametrize("index", [FRAME.index, range(len(FRAME))])
def test_categories_are_coded_and_come_back_in_their_type(convert, index):
    whole = FRAME.assign(sky=convert(np.where(FRAME["s0"] > 12, "sun", "fog"))).set_axis(index)
    source = open_source(whole.assign(sky=gappy(whole)["sky"]), ReadOptions())
    assert source.data.kinds == {2: "category"}
    cells = source.gaps(Extent("none"))
    codes = (FRAME["s0"] > 12).to_numpy(float)[cells[:, 0]]
    pd.testing.assert_frame_equal(source.filled(Fill(cells, codes, None, False)), whole)


def test_new_data_keeps_the_fitted_codes(tmp_path):
    fitted = ft.read(gappy(FRAME.assign(sky=np.where(FRAME["s0"] > 12, "sun", "fog"))))
    path = saved(tmp_path, "time,s0,s1,sky\n2023-06-01 00:00,1,2,sun\n2023-06-01 01:00,1,2,\n")
    source = open_like(path, ReadOptions(), fitted.axes, fitted.schema)
    assert source.data.values[2] == 1
    result = source.filled(Fill(source.gaps(Extent()), np.zeros(1), (np.zeros(1),) * 2, False))
    assert result["sky"].tolist() == ["sun", "fog"]
    assert "sky_low" not in result


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("remark", lambda rows: [f"visit {k}" for k in rows]),
        ("level_qc", lambda rows: np.array(["A", "P"])[rows % 2]),
        ("event", lambda rows: np.array(["hail", "frost", *[None] * 8])[rows % 10]),
        ("town", lambda rows: np.array(["Oslo", "Rome"])[rows // 240]),
    ],
)
def test_other_text_is_left_alone_unless_it_is_named(name, cells):
    table = long(FRAME).assign(**{name: cells(np.arange(480))})
    table[name] = table[name].mask(table.index % 9 == 3)
    assert ft.read(table).kinds == {}
    assert ft.read(table, categories=[name]).kinds == {1: "category"}


def test_durations_are_values_if_they_have_gaps():
    given = gappy(FRAME.assign(wait=pd.to_timedelta(FRAME["s0"], "s")))
    fills = filled(given, **SAME_SHAPE)["wait"][given["wait"].isna()]
    assert set(fills) == {pd.Timedelta(seconds=GUESS)}


@pytest.mark.parametrize("names", [["s0", "s1", "s2"], ["Oslo", "Rome", "Bern"]])
def test_an_empty_column_of_like_series_is_filled(names):
    given = FRAME.assign(s2=np.nan).set_axis(names, axis=1)
    assert filled(given, **SAME_SHAPE).notna().all(axis=None)


def test_a_quantity_that_was_never_measured_stays_empty_in_new_data_too():
    given = gappy(FRAME).assign(pressure=FRAME["s0"] + 1000, snow=np.nan)
    source, fill = guessed(given, **SAME_SHAPE)
    assert source.filled(fill).isna().sum().tolist() == [0, 0, 0, len(given)]
    new = open_like(given[:1] * np.nan, ReadOptions(), source.data.axes, source.schema())
    assert new.gaps(Extent())[:, 1].tolist() == [0, 1, 2]


def test_a_station_without_values_is_filled_and_keeps_its_features():
    table = long(FRAME.assign(s2=np.nan)).eval("rain = level / 3")
    table["height"] = table["site"].map({"s0": 10.5, "s1": 30, "s2": 20})
    source, fill = guessed(table, **SAME_SHAPE)
    assert source.filled(fill).notna().all(axis=None)
    assert {mode: x.tolist() for mode, x in source.data.features.items()} == {
        1: [[10.5], [30], [20]]
    }


def test_text_in_no_order_does_not_label_the_rows():
    colours = np.random.default_rng(0).choice(["red", "blue"], (2, len(FRAME)))
    table = gappy(FRAME.reset_index(drop=True).assign(roof=colours[0])).assign(door=colours[1])
    assert list(ft.read(table).axes[1].labels) == ["s0", "s1", "roof"]
    with pytest.raises(ValueError, match="many rows share their labels in 'door'"):
        ft.read(table.sort_values("door"))


def test_a_lone_station_s_place_is_copied_to_new_rows():
    table = FRAME.assign(Latitude=51.5, RECORD=range(len(FRAME))).reset_index()
    assert filled(table.drop(5), marks=False).iloc[5, 1:4].tolist() == [GUESS, GUESS, 51.5]


@pytest.mark.parametrize("limit", [8, 15], ids=["few", "most"])
@pytest.mark.parametrize("sign", ["<", "< ", "≤"])
def test_a_reading_below_the_detection_limit_is_kept_and_used(tmp_path, limit, sign):
    low = gappy(FRAME)["s0"] < limit
    given = gappy(FRAME).astype(object)
    given.loc[low, "s0"] = f"{sign}{limit}"
    data = ft.read(saved(tmp_path, given.to_csv()))
    np.testing.assert_array_equal(dense(data)[:, 0], gappy(FRAME)["s0"].mask(low, limit / 2))
    assert rewritten(tmp_path, given.to_csv(), marks=False) == given.fillna(7.3).to_csv()
    assert filled(given, **SAME_SHAPE)["s0"].tolist() == given["s0"].fillna(GUESS).tolist()


def test_a_column_with_too_few_values_to_validate_stays_empty():
    given = gappy(FRAME).assign(snow=np.where(np.arange(len(FRAME)) % 100 == 5, 3.5, np.nan))
    source, fill = guessed(given, **SAME_SHAPE)
    assert source.filled(fill).count().tolist() == [len(FRAME), len(FRAME), 3]
    assert "too few to validate, such as snow" in source.data.notes[0]
    assert filled(given.rename(columns={"snow": "s2"}), **SAME_SHAPE).notna().all(axis=None)
    assert filled(given, add_rows="all").notna().all(axis=None)


def test_land_on_a_map_stays_empty():
    sea = np.random.default_rng(0).normal(15, 1, (20, 4, 5))
    sea[3, 3] = sea[:, :2, :3] = np.nan
    coords = {"time": FRAME.index[:20], "lat": np.arange(4) / 2, "lon": np.arange(5) / 2}
    source, fill = guessed(xr.DataArray(sea, coords), marks=False)
    assert np.argwhere(source.filled(fill).isnull().any("time").values).max(axis=0).tolist() == [
        1,
        2,
    ]
    assert len(fill.indices) == len(source.wanted()) == 5


@pytest.mark.parametrize("level", [0.2, 3.3, 40.5])
def test_whole_fills_keep_each_series_total(level):
    given = gappy(FRAME.round().astype("Int64"), every=3)
    source = open_source(given, ReadOptions())
    cells = source.gaps(Extent())
    fills = source.filled(Fill(cells, np.full(len(cells), level), None, False))[given.isna()]
    np.testing.assert_allclose(fills.sum(), level * given.isna().sum(), atol=0.5, rtol=0)
    # A running total that stands still must not fall, and rare counts must not bunch.
    own = fills["s0"].dropna()
    assert own.is_monotonic_increasing if level > 1 else own.rolling(10).sum().max() <= 3


def test_new_data_may_have_one_of_the_fitted_value_columns():
    table = long(FRAME).eval("rain = level / 3")
    fitted = ft.read(table)
    new = open_like(table.drop(columns="level"), ReadOptions(), fitted.axes, fitted.schema)
    assert list(new.data.axes[2].labels) == ["rain"]


def test_rare_events_keep_their_total_across_short_series():
    given = pd.DataFrame(0, FRAME.index[:5], range(20)).astype("Int64")
    given.iloc[2] = None
    source = open_source(given, ReadOptions())
    cells = source.gaps(Extent())
    fills = source.filled(Fill(cells, cells[:, 1] / 50, None, False)).iloc[2]
    assert fills.tolist() == [0] * 16 + [1] * 4


def test_a_switch_beside_readings_is_a_value_and_an_earlier_mark_is_not(tmp_path):
    given = gappy(FRAME).assign(holiday=FRAME.index.day == 3, s0_filled=False)
    for data in (given, saved(tmp_path, given.to_csv())):
        assert list(ft.read(data).axes[1].labels) == ["s0", "s1", "holiday"]
    assert filled(given, **SAME_SHAPE)["holiday"].equals(given["holiday"])


def test_bytes_that_are_no_text_pass_through():
    given = gappy(FRAME).assign(shape=[bytes([255, k % 3]) for k in range(len(FRAME))])
    assert filled(given, **SAME_SHAPE).equals(given.fillna(GUESS))
