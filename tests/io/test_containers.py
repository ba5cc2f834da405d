"""Each type of data comes back as it came, filled or as its next steps."""

import json
import sys

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest
import torch
import xarray as xr

import fasttucker as ft
from fasttucker.io.features import mode_features
from fasttucker.io.future import blank_future
from fasttucker.io.labels.alignment import align
from fasttucker.io.labels.axes import Axis
from fasttucker.io.options import Extent, ReadOptions
from fasttucker.io.read import open_like, open_source
from fasttucker.io.schema import Schema
from fasttucker.io.source import Fill
from tests.completion.model_files.make import FOLDER
from tests.io.forms import GUESS, filled, gappy, guessed, hourly, saved

FRAME = hourly(days=3)[["s1", "s0"]]


def long(frame):
    table = frame.melt(ignore_index=False, var_name="site", value_name="level").reset_index()
    return table.assign(height=table["site"].map({"s0": 10, "s1": 20, "s2": 30}))


def years_across(frame):
    return frame.set_axis(
        1900 + (frame.index - FRAME.index[0]) // pd.Timedelta("1h")
    ).T.rename_axis(index="site", columns=None)


def in_parts(frame):
    parts = {name: getattr(frame.index, name) for name in ("year", "month", "day", "hour")}
    return pd.concat([pd.DataFrame(parts), frame.reset_index(drop=True)], axis=1)


def numbered(frame):
    return frame.set_axis(FRAME.index.get_indexer(frame.index)).set_axis([0, 1], axis=1)


FORMS = {
    "wide": lambda frame: frame,
    "zoned float32": lambda frame: frame.tz_localize("Asia/Tokyo").astype("float32"),
    "periods": lambda frame: frame.to_period("h"),
    "numbered": numbered,
    "two rows of names": lambda frame: pd.concat({"level": frame}, axis=1, names=["what", None]),
    "long": long,
    "multi-index": lambda frame: long(frame).set_index(["site", "time"]),
    "text dates": lambda frame: long(frame).astype({"time": str, "site": "category"}),
    "calendar columns": in_parts,
    "years across": years_across,
    "series": lambda frame: frame["s0"],
    "polars": lambda frame: pl.from_pandas(long(frame)).cast({"site": pl.Enum(["s1", "s0"])}),
    "arrow": lambda frame: pa.table(pl.from_pandas(frame.reset_index()).to_arrow()),
    "array": lambda frame: frame.to_numpy(np.float32),
    "one dimension": lambda frame: frame["s0"].to_numpy(),
    "torch": lambda frame: torch.tensor(frame.to_numpy()),
    "data array": lambda frame: xr.DataArray(frame.rename_axis(columns="site"), attrs={"u": "m"}),
    "dataset": lambda frame: frame.to_xarray(),
}


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, pd.DataFrame | pd.Series):
        pd.testing.assert_frame_equal(
            pd.DataFrame(actual), pd.DataFrame(expected), check_freq=False, check_index_type="equiv"
        )
    elif isinstance(expected, pl.DataFrame):
        polars.testing.assert_frame_equal(actual.cast(expected.schema), expected)
    elif isinstance(expected, pa.Table):
        assert actual.equals(expected)
    elif hasattr(expected, "dims"):
        xr.testing.assert_identical(actual, expected)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def reloaded(source):
    def stored(state):
        arrays = []
        text = json.dumps(state, default=lambda x: arrays.append(x) or {"array": len(arrays) - 1})
        return json.loads(
            text, object_hook=lambda x: arrays[x["array"]] if [*x] == ["array"] else x
        )

    axes = [Axis.from_state(stored(axis.state())) for axis in source.data.axes]
    return Schema.from_state(stored(source.schema().state())), axes


def forecast(form, axes, steps, interval=False):
    source = blank_future(form, axes, steps, mode=None if any(a.time for a in axes) else 0)
    cells = source.gaps(Extent("none"))
    values = np.full(len(cells), GUESS)
    return source, Fill(cells, values, (values - 1, values + 1) if interval else None, False)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_gaps_are_filled_in_the_same_type(form):
    result = filled(form(gappy(FRAME)), marks=False, add_rows="none")
    assert_same(result, form(gappy(FRAME).fillna(GUESS)))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("steps", [1, 3])
def test_the_next_steps_have_the_fitted_form(form, steps):
    fitted = open_source(form(gappy(FRAME[:-steps])), ReadOptions())
    source, fill = forecast(*reloaded(fitted), steps)
    assert_same(source.filled(fill), form(FRAME[-steps:] * 0 + GUESS))
    alignment = align(fitted.data.axes, source.data)
    along = fitted.data.shape.index(len(FRAME) - steps)
    assert alignment.coordinates(fill.indices)[:, along].min() == len(FRAME) - steps
    assert np.prod(alignment.shape) == len(FRAME) * np.prod(fitted.data.shape) / (
        len(FRAME) - steps
    )


@pytest.mark.parametrize("form", ["wide", "long", "calendar columns", "years across", "data array"])
def test_the_axes_alone_give_a_form(form):
    data = ft.read(FORMS[form](FRAME))
    source, fill = forecast(Schema(data.value), data.axes, 2)
    assert (source.filled(fill) == GUESS).sum().sum() == 4


def test_whole_numbers_and_intervals_in_a_forecast():
    source, fill = forecast(*reloaded(open_source(FRAME["s0"].astype(int), ReadOptions())), 1, True)
    result = source.filled(fill)
    assert result.to_dict("list") == {"s0": [7], "s0_low": [6], "s0_high": [9]}
    assert result["s0"].dtype == np.int64


def test_a_file_s_next_steps_are_spelled_as_it_was(tmp_path):
    text = (
        "site;start;end;v;note\n007;30.01.2024;31.01.2024;1,25;a\n007;31.01.2024;01.02.2024;2;b\n"
    )
    source, fill = forecast(*reloaded(open_source(saved(tmp_path, text), ReadOptions())), 1)
    source.write(tmp_path / "out.csv", fill)
    assert (tmp_path / "out.csv").read_text().split()[1] == "007;01.02.2024;02.02.2024;7,26;"
    assert source.filled(fill).iloc[0, [0, 1, 3]].tolist() == [
        "007",
        pd.Timestamp("2024-02-01"),
        7.26,
    ]


@pytest.mark.parametrize("form", [lambda frame: frame, long])
def test_series_that_came_with_an_update_are_forecast(form):
    old = open_source(form(FRAME[:-2]), ReadOptions())
    new = open_like(form(FRAME[-2:-1].assign(s2=1.5)), ReadOptions(), old.data.axes, old.schema())
    source, fill = forecast(
        old.schema().updated(new.schema()), align(old.data.axes, new.data).axes, 1
    )
    assert_same(source.filled(fill), form(FRAME[-1:].assign(s2=1.5) * 0 + GUESS))


@pytest.mark.parametrize(
    "index",
    [
        pd.period_range("2020-01", periods=6, freq="M", name="month"),
        pd.RangeIndex(2001, 2007, name="year"),
        pd.date_range("2020-01-01", periods=6, tz="Europe/Paris"),
        pd.Index([9, 3, 5, 1, 0, 7]),
    ],
    ids=lambda index: type(index).__name__,
)
def test_parquet_keeps_a_stored_index(tmp_path, index):
    frame = pd.DataFrame({"v": [1, np.nan, 3, 4, 5, 6]}, index)
    frame.to_parquet(tmp_path / "in.parquet")
    source, fill = guessed(tmp_path / "in.parquet", marks=False)
    source.write(tmp_path / "out.parquet", fill)
    assert source.data.shape == (6, 1)
    assert_same(pd.read_parquet(tmp_path / "out.parquet"), frame.fillna(GUESS))


@pytest.mark.parametrize(
    ("name", "library", "extra"), [("a.xlsx", "openpyxl", "excel"), ("a.nc", "netCDF4", "netcdf")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"fasttucker\[{extra}\]"):
        ft.read(saved(tmp_path, "", name))


PLACES = pd.DataFrame({"name": ["s9", "s0"], "x": [5, 1.5], "y": [6, 2.5]})


@pytest.mark.parametrize(
    "table", [PLACES, PLACES.set_index("name"), pl.from_pandas(PLACES), [[np.nan] * 2, [1.5, 2.5]]]
)
def test_features_follow_the_labels_or_the_given_order(table):
    data = ft.read(FORMS["data array"](FRAME))
    for mode in ("site", 1):
        expected = [[1.5, 2.5], [np.nan, np.nan]]
        np.testing.assert_array_equal(mode_features(data, {mode: table})[1], expected)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"town": PLACES}, "there is no mode 'town'"),
        ({"site": PLACES[:1]}, "none of the labels of 'site'"),
        ({"site": PLACES.assign(name="s0")}, "two rows for site s0"),
        ({"site": np.ones((3, 2))}, "must have 2 rows"),
    ],
)
def test_bad_features(features, message):
    with pytest.raises(ValueError, match=message):
        mode_features(ft.read(long(FRAME)), features)


@pytest.mark.parametrize("labels", [{}, {"site": ["s1", "s0"]}])
def test_a_forecast_keeps_the_coordinates_that_do_not_change(labels):
    coords = {"time": FRAME.index, "lat": ("site", [50.1, 51.7], {"units": "deg"}), "height": 2}
    whole = xr.DataArray(np.full(FRAME.shape, GUESS), coords | labels, ("time", "site"))
    source, fill = forecast(*reloaded(open_source(whole[:-2], ReadOptions())), 2)
    assert_same(source.filled(fill), whole[-2:])


def test_a_forecast_beside_a_list_column():
    given = pl.from_pandas(FRAME.reset_index()).with_columns(tags=pl.concat_list(1, 2))
    source, fill = forecast(*reloaded(open_source(given, ReadOptions())), 2)
    assert source.filled(fill).select("s0", "tags").rows() == [(GUESS, [1, 2])] * 2


def test_string_views_and_sparse_columns_keep_their_types():
    def viewed(frame):
        units = pa.array(["mm"] * len(frame), pa.string_view())
        return pa.table(pl.from_pandas(frame.reset_index()).to_arrow()).append_column("unit", units)

    for form in (viewed, lambda frame: frame.astype("Sparse[float]")):
        assert_same(filled(form(gappy(FRAME)), marks=False), form(gappy(FRAME).fillna(GUESS)))


@pytest.mark.parametrize("writer", ["polars", "pandas"])
def test_parquet_keeps_decimals(tmp_path, writer):
    def decimals(frame):
        return pl.from_pandas(frame.reset_index()).cast({"s0": pl.Decimal(6, 2)})

    given = decimals(gappy(FRAME))
    if writer == "polars":
        given.write_parquet(tmp_path / "in.parquet")
    else:
        given.to_pandas(use_pyarrow_extension_array=True).to_parquet(tmp_path / "in.parquet")
    source, fill = guessed(tmp_path / "in.parquet", marks=False)
    source.write(tmp_path / "out.parquet", fill)
    expected = decimals(gappy(FRAME).fillna(7.3))["s0"]
    polars.testing.assert_series_equal(pl.read_parquet(tmp_path / "out.parquet")["s0"], expected)


@pytest.mark.parametrize("name", ["calendar", "columns", "years"])
def test_a_version_2_model_still_builds_its_next_rows(name):
    model = ft.Completer.load(FOLDER / "version2" / f"{name}.safetensors")
    source, fill = forecast(model.schema, model.axes, 2)
    assert (source.filled(fill) == GUESS).sum().sum() == len(fill.values) > 0
    mode = source.data.time_modes[0]
    assert align(model.axes, source.data).shape[mode] == len(model.axes[mode]) + 2
